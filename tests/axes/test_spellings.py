"""How patterns, slices and flips may be written, and what a bad one is told."""

import numpy as np
import pytest

import tpose
from tests.axes.cases import rearranged
from tests.support import assert_same, random_array

ARRAY = random_array((2, 3, 4, 6), "u2")


@pytest.fixture(autouse=True)
def _source(_in_empty_folder):
    np.save("in.npy", ARRAY)


def converted(axes=None, **keywords):
    tpose.convert("in.npy", "out.npy", axes, overwrite=True, verify=True, **keywords)
    return np.load("out.npy")


@pytest.mark.parametrize(
    "pattern",
    [
        "n c h (w p=2) -> n (h w) (p c)", "n c h(w p = 2)->n(h w)(p c)", "NCH(WP=2):N(HW)(PC)",
        "n c h (w p) -> n (h w) (p=2 c)", "n (c=3) h (w=3 p=2 1) \u2192 n (h w) (p c)",
        "'... c h (w p=2) : ... (h w) (p c)'", "n c h\t(w p=2)\n-> n (h w) (p c)",
    ],
)  # fmt: skip
def test_spellings_of_one_pattern(pattern):
    expected = rearranged(ARRAY, "n c h (w p) -> n (h w) (p c)", {"p": 2})
    assert_same(converted(pattern), expected)


@pytest.mark.parametrize(
    ("pattern", "shape"),
    [
        ("(0,2,1,3)", (2, 4, 3, 6)),
        ("(a, b, c, d) -> (d, a, b, c)", (6, 2, 3, 4)),
        ("abcd -> dabc", (6, 2, 3, 4)),
        ("a b c d -> a e b c d", (2, 1, 3, 4, 6)),
        ("a ... -> (...) () a", (72, 1, 2)),
    ],
)
def test_released_spellings_keep_their_meaning(pattern, shape):
    assert converted(pattern).shape == shape


def test_one_word_on_both_sides_is_one_axis_if_the_array_has_only_one():
    assert tpose.transpose(np.arange(3), "time -> time").tolist() == [0, 1, 2]
    assert tpose.transpose(np.arange(3), "level->level").tolist() == [0, 1, 2]
    assert tpose.transpose(np.eye(2), "hw->(hw)").tolist() == [1, 0, 0, 1]


def test_inverse_undoes_a_pattern_that_has_the_lengths_of_both_sides():
    pattern = "n c h (w p=2) -> n 1 (h=4 w) (p c)"
    tpose.convert("in.npy", "patches.npy", pattern)
    tpose.convert("patches.npy", "back.npy", pattern, inverse=True)
    assert_same(np.load("back.npy"), ARRAY)


def test_parts_and_merged_axes_are_named():
    plan = tpose.plan("in.npy", "out.zarr", "n ... (w p=2) -> (p n) w (...) 1")
    assert plan.arrays[0].target.names == ("p_n", "w", None, None)


def test_a_rule_is_split_at_its_last_equals_sign_outside_parentheses():
    weight = random_array((16, 3))
    np.savez("in.npz", **{"a=1.q_proj.weight": weight, "other": weight})
    tpose.convert("in.npz", "out.npz", rule="a=1.*=(h two=2 d=4) i -> (h d two) i")
    with np.load("out.npz") as file:
        assert_same(
            file["a=1.q_proj.weight"], weight.reshape(2, 2, 4, 3).swapaxes(1, 2).reshape(16, 3)
        )
        assert_same(file["other"], weight)


def test_transpose_merges_into_a_strided_or_overlapping_out():
    array, pattern = random_array((64, 48, 40), "u4"), "(a p=8) b c -> (c a) (b p)"
    expected = rearranged(array, pattern.replace("=8", ""), {"p": 8})
    out = np.empty(expected.shape[::-1], "u4").T
    assert tpose.transpose(array, pattern, out=out) is out
    assert_same(out, expected)
    assert_same(tpose.transpose(array, pattern, out=array.reshape(expected.shape)), expected)


@pytest.mark.parametrize(
    "given",
    [
        "..., 1:3, :", ":,:,1:3", "[:, :, 1:3]", "np.s_[:, :, 1:3]", "2=1:3", "-2 = 1 : \u22121",
        "\u2026,1:3:1,None:None", ["0=:", "2=1:3"], "0=: 2=1:3", np.s_[:, :, 1:3], {2: slice(1, 3)},
        {np.int8(-2): "1:3"}, (..., slice(np.int64(1), 3), slice(10**20)),
    ],
)  # fmt: skip
def test_spellings_of_one_slice(given):
    assert_same(converted(slice=given), ARRAY[:, :, 1:3])


@pytest.mark.parametrize("given", ["0,2", "0 -2", (0, 2), ["0", "2"], np.array([2, 0]), "(0, 2)"])
def test_spellings_of_one_flip(given):
    assert_same(converted(flip=given), ARRAY[::-1, :, ::-1])


def test_zero_is_a_slice_and_a_flip():
    assert_same(converted(slice=0), ARRAY[0])
    assert_same(converted(flip=0), ARRAY[::-1])


def test_one_based_counts_axes_and_never_positions():
    assert_same(converted(slice=["1", "3=1:"], flip=4, one_based=True), ARRAY[1, :, 1:, ::-1])


def test_the_left_of_a_pattern_names_the_sources_axes():
    assert_same(converted("NCHW:NHWC", flip="c"), ARRAY[:, ::-1].transpose(0, 2, 3, 1))
    assert_same(converted("NCHW:WHCN", slice="C=1"), ARRAY[:, 1].T)
    assert_same(converted("CHW:HWC", slice=["1", "W=::2"]), ARRAY[1, ..., ::2].transpose(1, 2, 0))
    assert_same(converted("... (w=6) -> w ...", slice="w=:2"), np.moveaxis(ARRAY[..., :2], 3, 0))


@pytest.mark.parametrize(
    ("keywords", "index"),
    [
        ({"slice": "t=1:"}, np.s_[1:]),
        ({"slice": "c=1"}, np.s_[:, :, 1]),
        ({"slice": "t=-1,z=1:"}, np.s_[-1, 1:]),
        ({"slice": "t=0,z=2,c=1"}, np.s_[0, 2, 1]),
        ({"flip": "t,z,c"}, np.s_[::-1, ::-1, ::-1]),
    ],
)
def test_parts_of_a_split_axis_can_be_cut(keywords, index):
    frames = random_array((24, 5))
    np.save("in.npy", frames)
    found = converted("(t z=3 c=2) x -> t z c x", **keywords)
    assert_same(found, frames.reshape(4, 3, 2, 5)[index])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--axes", "n c h (w p=4) -> n c h w p"], "4 does not divide 6"),
        (["--axes", "n c h (w p) -> n c h w p"], "(w p=N)"),
        (["--axes", "n c h (w=2 p=2) -> n c h w p"], "makes 4"),
        (["--axes", "n c h (w p=0) -> n c h w p"], "0 does not divide"),
        (["--axes", "n 1 h w -> n h w"], "1 for an axis of length 3"),
        (["--axes", "n c (h w) -> n c h w"], "names 3 source axes"),
        (["--axes", "n c h (...) -> n c h ..."], "Name each part"),
        (["--axes", "n c h (w p=2) -> n c h w p", "--range", "w=0..1"], "no coordinate"),
        (["--slice", "1:1"], "selects nothing"),
        (["--slice", "5:"], "selects nothing"),
        (["--slice", "0:1:-1"], "negative step"),
        (["--slice", ":, 3"], "0 to 2"),
        (["--slice", ":, -4"], "0 to 2"),
        (["--slice", "0,0,0,0,0"], "indexes 5 axes"),
        (["--slice", "4=:1"], "0 to 3"),
        (["--slice", "time=:1"], "records no names"),
        (["--slice", "None," * 61], "more than 64 axes"),
        (["--flip", "-5"], "0 to 3"),
        (["--flip", "lat"], "records no names"),
        (["--axes", "-lat"], "--flip"),
        (["--range", "0=0..1"], "--slice"),
    ],
)
def test_a_request_that_does_not_fit_shows_itself_and_the_shape(flags, words, refused):
    message = refused("in.npy", "out.npy", *flags, status=2)
    assert words in message and "shape (2, 3, 4, 6)" in message and flags[-1][:100] in message


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--axes", "a (b 2) -> a b", "(h p=2)"),
        ("--axes", "a ((b c)) -> a b c", "outer pair"),
        ("--axes", "a (b c -> a b c", "does not close"),
        ("--axes", "a b=2 -> b a", "(b=2)"),
        ("--axes", "(a b) -> b a, b=2", "(h b=2)"),
        ("--slice", "1=0,2", "list of positions"),
        ("--slice", ":, [0, 2.5]", "no position"),
        ("--axes", "(a b=2) -> a (b=3)", "two lengths"),
        ("--axes", "(a b=-1) -> a b", "whole number"),
        ("--axes", "a, (b c) -> a, b, c", "no commas"),
        ("--axes", "a b -> a (b c=2)", "repeat"),
        ("--axes", "a b -> a", "--slice"),
        ("--axes", "a b -> b -a", "--flip a"),
        ("--axes", f"({' '.join(f'a{n}' for n in range(70))}) -> a0", "more than 64"),
        ("--rule", "(a b=2) -> a b", "which arrays"),
        ("--slice", "::0", "step of 0"),
        ("--slice", "1:end", "10:"),
        ("--slice", "0..1", "--range"),
        ("--slice", "1,,2", "no index"),
        ("--slice", "0=1:,2", "does not name the axis"),
        ("--slice", "...,0,...", "twice"),
        ("--slice", "", "empty"),
        ("--slice", ":," * 300, "more than 256"),
        ("--slice", "0" * 10_001, "10000 characters"),
        ("--range", "30..60", "does not name the axis"),
        ("--range", "lat=30...60", "two ends"),
        ("--flip", "0,,1", "comma"),
    ],
    ids=lambda text: text[:20],
)
def test_a_request_that_fits_no_array_is_refused_before_any_is_opened(
    option, value, words, refused
):
    assert words in refused("missing.npy", "out.npy", option, value, status=2)


@pytest.mark.parametrize(
    "keywords",
    [
        {"slice": [0, 1]}, {"slice": np.eye(2)}, {"slice": True}, {"slice": slice(0.5, 2)},
        {"slice": {0: None}}, {"slice": {None: 0}}, {"slice": 10**5000}, {"flip": True},
        {"flip": 1.5}, {"flip": [10**5000]}, {"range": (30, 60)}, {"range": {0: (1, 2, 3)}},
    ],
    ids=range(12),
)  # fmt: skip
def test_keywords_that_are_no_cuts(keywords):
    with pytest.raises(tpose.UsageError):
        converted(**keywords)


def test_messages_allow_for_the_selection_and_the_pattern(refused):
    message = refused("in.npy", "out.npy", "--slice", "0", "-a", "NCHW:NHWC", status=2)
    assert "the selection from in.npy has 3" in message
    assert "N, C, H, W" in refused("in.npy", "out.npy", "--flip", "HW", "-a", "NCHW:NHWC", status=2)


def test_a_default_reversal_is_pointed_out_only_when_the_format_changes():
    (warning,) = tpose.plan("in.npy", "out.zarr").warnings
    assert "reversed" in warning and "axes='...'" in warning
    assert not tpose.plan("in.npy", "out.npy").warnings
    assert not tpose.plan("in.npy", "out.zarr", "reverse").warnings
    np.save("row.npy", np.arange(3))
    assert not tpose.plan("row.npy", "out.zarr").warnings
