"""Offsets and counts beyond 32 bits."""

import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array
from tpose.core.sizes import GIB, format_size
from tpose.kernels.gpu import geometry
from tpose.kernels.gpu.device import open_gpu
from tpose.kernels.gpu.variants import VARIANTS

TYPES = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


@pytest.fixture
def need_memory(cupy):
    def need(nbytes):
        if open_gpu(0).free_memory() < nbytes:
            pytest.skip(f"needs {format_size(nbytes)} of free device memory")

    cupy.get_default_memory_pool().free_all_blocks()
    yield need
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.far], ids=lambda v: v.name)
def test_a_tile_may_span_more_than_4_gib(cupy, need_memory, variant):
    """Three short planes, 2.5 GiB apart, are interleaved and then taken apart again."""
    need_memory(6 * GIB)
    size, apart = variant.unit, 5 * GIB // 2
    values = random_array((3, 12288 + variant.shifted), TYPES[size])
    memory = cupy.cuda.alloc(2 * apart + values[0].nbytes)
    planes = cupy.ndarray(values.shape, values.dtype, memory, (apart, size))
    pixels = cupy.empty(values.T.shape, values.dtype)
    for source, target in ((planes.T, pixels), (pixels.T, planes)):
        (launch,) = geometry.launches(source.shape, source.strides, target.strides, size, 0, 0)
        assert launch.variant == variant

    for number, plane in enumerate(values):
        planes[number].set(plane)
    assert_same(tpose.transpose(planes, out=pixels).get(), values.T)
    tpose.transpose(pixels[:, ::-1], out=planes)
    assert_same(np.stack([planes[number].get() for number in range(3)]), values[::-1])


@pytest.mark.parametrize("shape", [(300, 301), (66_000, 66_001), (3, 1_450_000_001)], ids=str)
def test_more_than_2_to_the_32_items(cupy, need_memory, shape):
    """Bands of the result are held against NumPy, and a second transpose must restore every byte.

    The small shape runs these lines where there is no room for the others.
    """
    count = shape[0] * shape[1]
    need_memory(2 * count + GIB)
    array = np.resize(random_array((1_000_003,), "u1"), count).reshape(shape)
    held = cupy.empty(shape, "u1")
    held.set(array)
    result = tpose.transpose(held)
    rows = min(shape[1], (1 << 21) // shape[0])
    for start in np.linspace(0, shape[1] - rows, 40).astype(int).tolist():
        assert np.array_equal(result[start : start + rows].get(), array.T[start : start + rows])
    held.data.memset_async(0, count)
    assert np.array_equal(tpose.transpose(result, out=held).get(), array)
