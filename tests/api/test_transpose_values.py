"""`transpose` with `dtype`, `subtract`, `divide` and `clip`, against NumPy."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tpose
from tests.support import assert_same

MEAN = [123.7, 116.3, 103.5]


@pytest.mark.parametrize("shape", [(0, 4, 3), (5, 4, 3), (224, 224, 3), (800, 900, 3)])
@pytest.mark.parametrize("threads", [1, 3])
def test_an_image_is_normalised(shape, threads):
    image = np.random.default_rng(0).integers(0, 256, shape, "u1")
    expected = (image.astype("f4") - np.float32(MEAN)) / np.float32(255)
    options = {"subtract": {"C": MEAN}, "divide": 255, "threads": threads}
    assert_same(tpose.transpose(image, "HWC:CHW", **options), expected.transpose(2, 0, 1))
    assert_same(tpose.transpose(image[::-1], "HWC:HWC", **options), expected[::-1])
    out = np.zeros((shape[1], 2 * shape[0], 3), ml_dtypes.bfloat16)[:, ::2]
    assert tpose.transpose(image, "HWC:WHC", dtype="bfloat16", out=out, **options) is out
    assert_same(out, expected.swapaxes(0, 1).astype(ml_dtypes.bfloat16))


def test_the_first_misfit_is_named_unless_it_is_clipped():
    values = np.zeros((900, 1500), "f4")
    values[5, 1000] = values[3, 1400] = 300
    with pytest.raises(tpose.TposeError, match=r"(?s)300.0 at \(1000, 5\).*clip=True"):
        tpose.transpose(values, dtype=np.uint8, threads=3)
    assert_same(tpose.transpose(values, dtype="u1", clip=True), values.T.clip(0, 255).astype("u1"))


def test_callers_that_share_a_conversion_each_learn_of_their_own_misfits():
    good, bad = np.ones((2, 400, 400), "f4")
    bad[300, 7] = 300

    def fails(values):
        try:
            assert (tpose.transpose(values, "HW:HW", dtype="u1", threads=2) == 1).all()
        except tpose.TposeError:
            return True
        return False

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fails, [good, bad] * 20)) == [False, True] * 20


def test_the_result_may_replace_the_array():
    values = np.arange(200 * 200, dtype="f4").reshape(200, 200)
    expected = values.T / np.float32(3)
    assert_same(tpose.transpose(values, divide=3, out=values), expected)


def test_other_kinds_of_items():
    assert_same(tpose.transpose(np.array(2.5), dtype="i2"), np.array(2, "i2"))
    assert_same(tpose.transpose(np.array([True, False]), dtype="f4"), np.float32([1, 0]))
    assert_same(tpose.transpose(np.array([0.1 + 2j]), dtype="c8"), np.complex64([0.1 + 2j]))
    assert_same(tpose.transpose(np.array([3]), dtype="c8"), np.complex64([3]))
    for items in np.array([1j]), np.array(["1"]), np.zeros(1, "M8[s]"), np.zeros(1, "i4,i4"):
        with pytest.raises(tpose.TposeError, match="cannot be cast"):
            tpose.transpose(items, dtype="f4")
    with pytest.raises(tpose.TposeError, match="no names"):
        tpose.transpose(np.ones(2), dtype={"w": "f4"})


@pytest.mark.parametrize("channels", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4"])
def test_channels_are_split_and_interleaved_as_they_are_normalised(channels, dtype):
    rng = np.random.default_rng(channels)
    images = rng.integers(0, 256, (2, 3, 43691, channels)).astype(dtype)  # 1 more than a piece
    mean, spread = rng.uniform(1, 200, (2, channels)).astype("f4")
    options, expected = {"subtract": {"C": mean}, "divide": {"C": spread}}, (images - mean) / spread
    planes = expected.transpose(0, 3, 1, 2)
    assert_same(tpose.transpose(images, "NHWC:NCHW", **options), planes)
    assert_same(tpose.transpose(images[:, ::2, 9:], "NHWC:NCHW", **options), planes[:, :, ::2, 9:])
    given = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    assert_same(tpose.transpose(given, "NCHW:NHWC", **options), expected)


def test_an_operand_that_has_changed_in_place_is_read_again():
    class Running:  # hashed by its identity, as a tensor of PyTorch is
        mean = 1.0

        def __array__(self, dtype=None, copy=None):
            return np.array(self.mean, dtype)

    values, running = np.arange(6, dtype="f4").reshape(2, 3), Running()
    for running.mean in 1.0, 5.0:
        assert_same(tpose.transpose(values, subtract=running), values.T - np.float32(running.mean))
