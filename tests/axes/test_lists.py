"""Lists of positions and shuffles, as users spell and save them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import tpose
from tests.support import assert_same, random_array

ARRAY = random_array((6, 5, 4), "u2")
ROWS = [3, 1, 2, 1]


@pytest.fixture(autouse=True)
def source(tmp_path):
    np.save(tmp_path / "in.npy", ARRAY)


def taken(**keywords):
    tpose.convert("in.npy", "out.npy", overwrite=True, verify=True, **keywords)
    return np.load("out.npy")


@pytest.mark.parametrize(
    "given",
    [
        *["0=[3,1,2,1]", "0 = [3, 1, 2, 1,]", "0=[3 1 2 1]", "0=(3,1,2,1)", "0=[-3,1,2,\u22125]"],
        *["[3,1,2,1],:", "[[3,1,2,1]]", "np.s_[[3,1,2,1], ...]", "1=:,0=[3,1,2,1]"],
        *[{0: ROWS}, {0: "[3,1,2,1]"}, {0: np.array(ROWS, ">u8")}, np.array(ROWS), np.s_[ROWS, :]],
    ],
    ids=str,
)
def test_spellings(given):
    assert_same(taken(slice=given), ARRAY[ROWS])


def test_lists_on_several_axes_are_independent():
    found = taken(slice="0=[3,1,2],1=::-2,2=[0,0,3]", flip=2, axes="2,0,1")
    assert_same(found, ARRAY[np.ix_([3, 1, 2], [4, 2, 0], [3, 0, 0])].transpose(2, 0, 1))


def test_a_list_of_one_keeps_its_axis():
    assert_same(taken(slice="1=[2]"), ARRAY[:, [2]])


def test_a_list_for_a_part_of_a_split_axis():
    found = taken(slice="z=[2,0,0,1]", axes="(t z=3) y x -> z t y x")
    assert_same(found, ARRAY.reshape(2, 3, 5, 4)[:, [2, 0, 0, 1]].swapaxes(0, 1))


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


def npy(values):
    def save(path):
        with path.open("wb") as file:
            np.save(file, values)

    return save


FILES = {
    "lines": text("3\n1\n2\n1"),
    "excel": text("channel\r\n3\r\n1\r\n2\r\n1\r\n\r\n", "utf-8-sig"),
    "powershell": text("3\r\n1\r\n2\r\n1\r\n", "utf-16"),
    "r": text('"x"\n3\n1\n2\n1\n'),
    "one line": text("3, 1, 2, 1\n"),
    "json": text(json.dumps(ROWS, indent=1)),
    "printed": text("[3 1\n 2 1]"),
    "savetxt": lambda path: np.savetxt(path, ROWS, header="good channels"),
    "npy": npy(np.array(ROWS, "i4")),
    "column of doubles": npy(np.array(ROWS, ">f8")[:, None]),
}


@pytest.mark.parametrize("kind", FILES)
def test_files(kind):
    FILES[kind](path := Path("my map, v2.dat"))
    assert_same(taken(slice=f"0=@{path},2=1:"), ARRAY[ROWS, :, 1:])
    assert_same(taken(slice={0: path}), ARRAY[ROWS])


def test_masks():
    mask = np.array([True, False, True, True, False])
    np.save("mask.npy", mask)
    np.savetxt("mask.txt", mask, "%s")
    for given in ("1=@mask.npy", ":,@mask.txt", {1: mask}, {1: mask.tolist()}):
        assert_same(taken(slice=given), ARRAY[:, mask])


def test_a_text_file_of_many_blocks():
    rows = np.random.default_rng(1).integers(0, 6, 400_000)
    np.save("in.npy", np.arange(6, dtype="u1"))
    for separator in ("\n", ", "):
        Path("rows.txt").write_text(separator.join(map(str, rows.tolist())))
        assert_same(taken(slice="0=@rows.txt"), rows.astype("u1"))


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (text("1\n6\n"), "counts from 1"),
        (text("-7\n"), "position -7"),
        (text("1\n2.5\n"), "'2.5'"),
        (text("1\nnan\n"), "'nan'"),
        (text("1\ntwo\n"), "'two'"),
        (text("# nothing\n"), "selects nothing"),
        (text(",0\n0,3\n1,1\n"), "several columns"),
        (text("1\n0\n0\n1\n1\n0\n"), "may be a mask"),
        (npy(np.ones(5, bool)), "mask of length 5"),
        (npy(np.zeros(6, bool)), "selects nothing"),
        (npy(np.ones((2, 2), int)), "one axis"),
        (npy(np.array([None])), "no list"),
        (npy(np.array([2**64 - 1], "u8")), "no position"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\x09\x00{'shape'"), "damaged"),
        (lambda path: scipy.io.savemat(path, {"map": ROWS}, appendmat=False), "neither"),
    ],
)
def test_bad_files(refused, save, words):
    save(Path("map"))
    assert words in refused("in.npy", "out.npy", "--slice", "0=@map", status=2)


def test_bad_options(refused, command):
    assert "map.npy" in refused("in.npy", "out.npy", "--slice", "0=@map.npy")
    assert "'0=[3,1,2]'" in refused("in.npy", "out.npy", "--slice", "[3,1,2]", status=2)
    assert "'0=[3,1]'" in refused("in.npy", "out.npy", "--slice", "0=3,1", status=2)
    assert "--shuffle" in refused("in.npy", "out.npy", "--seed", "1", status=2)
    assert "no seed" in refused("in.npy", "out.npy", "--shuffle", "0", "--seed", "-1", status=2)


def test_a_shuffle_that_the_cap_cannot_list_is_refused_at_once(refused):
    np.lib.format.open_memmap("long.npy", "w+", "u1", (50_000_000,))
    with pytest.raises(tpose.UsageError, match=r"50,000,000 positions(.|\n)*memory="):
        tpose.plan("long.npy", "out.npy", shuffle=0, memory="256M")


def test_random_text_gives_a_plan_or_a_message():
    rng, pieces = random.Random(0), [*"[]()=,:@-. 013\0\"'", "near:", "0=", "True", "1e9", "..."]
    for _ in range(400):
        given = "".join(rng.choices(pieces, k=rng.randint(1, 9)))
        for keyword in ("slice", "range"):
            try:
                assert tpose.plan("in.npy", "out.npy", **{keyword: given}).arrays
            except tpose.TposeError as error:
                assert error.cause


@pytest.mark.parametrize(("options", "seed"), [((), 0), (("--seed", "42"), 42)])
def test_a_shuffle_comes_after_the_other_cuts(command, options, seed):
    command("in.npy", "out.npy", "--shuffle", "0", "--slice", "1:", "--flip", "0", *options)
    assert_same(np.load("out.npy"), ARRAY[:0:-1][np.random.default_rng(seed).permutation(5)])


def test_labels_are_shuffled_with_their_images():
    np.savez("in.npz", images=ARRAY, labels=np.arange(6))
    tpose.convert("in.npz", "out.npz", "NHW:NWH", shuffle="N", seed=7)
    with np.load("out.npz") as found:
        assert_same(found["labels"], np.random.default_rng(7).permutation(6))
        assert_same(found["images"], ARRAY[found["labels"]].swapaxes(1, 2))
