"""Orders of axes: their spellings, their errors, and `Permutation`."""

import itertools
import pickle

import numpy as np
import pytest

from tpose import Permutation, TposeError
from tpose.axes.arrange import arrange
from tpose.axes.parse import parse_order
from tpose.core.options import spelled_as

SHAPE, NAMES = (2, 3, 4, 5), ("time", "level", "lat", "lon")


def arranged(axes=None, names=NAMES, **options):
    return arrange(parse_order(axes, **options), SHAPE, names)


@pytest.mark.parametrize(
    "axes",
    [
        "0,2,3,1", "(0, 2, 3, 1)", "[0,2,3,1]", "0 2 3 1", " 0, 2, 3, 1, ", "0,-2,-1,1",
        "0,\u22122,3,1", "0,...,1", "0,\u2026,1", "'0,2,3,1'", "0\t2\t3\t1\r\n", "NCHW:NHWC",
        "n c h w -> n h w c", "NCHW->NHWC", "n,c,h,w:n,h,w,c", "n c ... -> n ... c",
        "lat,lon,level", "time,...,level", "('lat', 'lon', 'level')", "0,lat,lon,1",
        (0, 2, 3, 1), [0, ..., 1], np.array([0, 2, 3, 1]), Permutation((0, 2, 3, 1)),
        ("lat", "lon", "level"), "c(0, 2, 3, 1)", "{0,2,3,1}", "0;2;3;1", "0 2, 3 1",
        "\u201c0,2,3,1\u201d",
    ],
)  # fmt: skip
def test_spellings_of_one_order(axes):
    assert arranged(axes).permutation == Permutation((0, 2, 3, 1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"axes": "reverse"}, (3, 2, 1, 0)),
        ({"axes": "..."}, (0, 1, 2, 3)),
        ({"axes": "...,0"}, (1, 2, 3, 0)),
        ({"axes": "lon,time"}, (3, 1, 2, 0)),
        ({"axes": "lon,time,..."}, (3, 0, 1, 2)),
        ({"axes": "0,new,2,1,3"}, (0, 4, 2, 1, 3)),
        ({"axes": "NCHW:NTHWC"}, (0, 4, 2, 3, 1)),
        ({"axes": "1,3,4,2", "one_based": True}, (0, 2, 3, 1)),
        ({"axes": "0,2,3,1", "inverse": True}, (0, 3, 1, 2)),
        ({"axes": "NCHW:NHWC", "inverse": True}, (0, 3, 1, 2)),
        ({"swap": ["1,2", "2,3"]}, (0, 2, 3, 1)),
        ({"swap": ["level,lat", "level,lon"]}, (0, 2, 3, 1)),
        ({"swap": ["1,2", "2,3"], "inverse": True}, (0, 3, 1, 2)),
        ({"swap": np.array([0, 3])}, (3, 1, 2, 0)),
        ({"swap": (0, -1)}, (3, 1, 2, 0)),
        ({"swap": "1,2", "one_based": True}, (1, 0, 2, 3)),
    ],
)
def test_swaps_inverses_and_other_options_give_their_order(options, expected):
    assert arranged(**options).permutation.axes == expected


def test_a_pattern_names_only_unnamed_axes():
    assert arranged("NCHW:NHWC", (None, "band", None, None)).names == ("N", "H", "W", "band")


@pytest.mark.parametrize(
    ("axes", "hint"),
    [
        ("0,2,1", "--axes 0,2,1,..."),
        ("1,3,4,2", "--one-based"),
        ("0,1,2,7", "0 to 3"),
        ("0231", "commas"),
        ("0,1,1,2", "twice"),
        ("0,1,2,-2", "twice"),
        ("lat", "lat,..."),
        ("NHWC", "NCHW:NHWC"),
        ("lat,depth", "depth"),
        ("CHW:HWC", "3 source axes"),
        ("level time lat lon -> time level lat lon", "disagrees"),
    ],
)
def test_errors_show_the_array_and_a_remedy(axes, hint):
    with spelled_as("flags"), pytest.raises(TposeError) as caught:
        arranged(axes)
    assert hint in str(caught.value)
    assert "shape (2, 3, 4, 5), axes (time, level, lat, lon)" in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"axes": text}
        for text in ("", "0,,1", "...,0,...", "NCHW:NHW", "a:b:c", "NCC:CCN", "a b -> (a b", 1.5)
    ]
    + [
        {"axes": "lat,lon", "inverse": True},
        {"axes": "0,new,...", "inverse": True},
        {"axes": "NC:NTC", "inverse": True},
        {"axes": "0,1", "one_based": True},
        {"axes": "1,0", "swap": ["0,1"]},
        {"swap": ["1"]},
        {"axes": {1, 0}},
        {"axes": "a b -> a 2 b"},
        {"axes": "0," * 10_000},
    ],
)
def test_orders_that_fit_no_array(options):
    with pytest.raises(TposeError):
        parse_order(**options)


def test_a_name_that_is_no_axis_is_not_offered_a_place():
    with pytest.raises(TposeError, match="records no names"):
        arranged("NHWC", None)


def test_permutations_follow_numpy():
    array = np.arange(120).reshape(SHAPE)
    for first, second in itertools.product(itertools.permutations(range(4)), repeat=2):
        p, moved = Permutation(first), array.transpose(first)
        assert np.array_equal(array.transpose(p.then(second).axes), moved.transpose(second))
        assert np.array_equal(moved.transpose(p.inverse()), array)
        assert np.array_equal(moved.ravel()[p.map_indices(array, SHAPE)], array)
    assert pickle.loads(pickle.dumps(p)) == p


def test_map_indices_is_64_bit_and_checked():
    assert Permutation((1, 0)).map_indices(np.int32(1), (2**31, 2**31)) == 2**31
    assert Permutation(()).map_indices(0, ()) == 0
    for flat in (-1, 6, 0.5):
        with pytest.raises(TposeError):
            Permutation((1, 0)).map_indices(flat, (2, 3))
