"""`transpose` remembers how it has copied a small array, and each call is still checked."""

import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array

SHAPE, AXES = (40, 40, 40), (2, 0, 1)


@pytest.fixture
def array():
    """An array whose copy `transpose` has remembered."""
    made = random_array(SHAPE, "u4")
    for _ in range(3):
        tpose.transpose(made, AXES)
    return made


@pytest.mark.parametrize(
    "axes", [AXES, list(AXES), np.array(AXES), tuple(map(np.array, AXES)), "2,0,1", None], ids=str
)
def test_arrays_of_one_shape_differ_in_values_strides_and_type(axes):
    for seed in range(4):
        base = random_array((40, 40, 80), "u4", seed)
        for each in base[..., :40], base[::-1, :, ::2], base[..., 40:].view(">i4"):
            assert_same(tpose.transpose(each, axes), each.transpose(None if axes is None else AXES))


def test_a_pattern_splits_and_merges_each_time():
    for seed in range(4):
        each = random_array((300, 400), "u2", seed)
        expected = each.reshape(30, 10, 400).transpose(1, 2, 0).reshape(10, -1)
        assert_same(tpose.transpose(each, "(a b=10) c -> b (c a)"), expected)


@pytest.mark.parametrize("dtype", ["f8", np.dtype("u1, u4", align=True)], ids=str)
@pytest.mark.parametrize("axes", [(1, 0, 2), (2, 1, 0)], ids=str)
def test_copies_that_suit_numpy_keep_every_bit(dtype, axes):
    for seed in range(4):
        bits = random_array((70, 3, 70), "u8", seed)
        result = tpose.transpose(bits.view(dtype), axes)
        assert result.flags.c_contiguous
        assert_same(result.view("u8"), bits.transpose(axes))


def test_out_may_be_strided_or_overlap(array):
    expected = array.transpose(AXES).copy()
    for _ in range(2):
        own = array.copy()
        for out in np.empty(SHAPE, "u4", order="F"), np.empty(SHAPE, "u4"), own:
            assert tpose.transpose(own, AXES, out=out) is out
            assert_same(out, expected)
    assert_same(tpose.transpose(array, AXES), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"axes": (2.0, 0, 1)},
        {"threads": 0},
        {"out": np.empty(SHAPE, "f4")},
        {"out": np.empty((40, 40, 39), "u4")},
        {"out": np.frombuffer(bytes(4 * 40**3), "u4").reshape(SHAPE)},
        {"out": np.ma.zeros(SHAPE, "u4")},
    ],
    ids=["float", "threads", "type", "shape", "read-only", "masked"],
)
def test_a_wrong_call_is_still_refused(array, options):
    with pytest.raises(tpose.UsageError):
        tpose.transpose(array, **{"axes": AXES, **options})
