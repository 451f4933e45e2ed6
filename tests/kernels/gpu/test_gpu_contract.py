"""The kernel contract, through the calls that the product makes of CuPy."""

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tests.kernels.contract import GUARD, check_copy, family_cases, random_cases
from tests.kernels.gpu.cases import aligned_pair, cut_cases, tile_cases, variant_cases
from tests.kernels.gpu.host import launches_for
from tests.support import assert_same
from tpose.kernels.gpu.device import open_gpu
from tpose.kernels.gpu.variants import VARIANTS


def copy_on_gpu(target, source, guard=GUARD):
    """Mirrors both arrays at the same alignment, with the guard bytes around the target."""
    gpu = open_gpu(0)
    if not target.size:
        guard = 0
    with gpu.current(), gpu.stream() as stream:
        ends, held = [], []
        for array, margin in ((source, 0), (target, guard)):
            low, high = byte_bounds(array)
            low, nbytes = low - margin, high - low + 2 * margin
            held.append(gpu.allocate(low % 256 + nbytes + 1))
            start = held[-1].ptr + low % 256
            gpu.upload(start, low, nbytes, stream)
            ends.append((start + array.ctypes.data - low, array.strides))
        gpu.copy(*ends[::-1], source.shape, source.itemsize)
        gpu.download(low, start, nbytes, stream)
        stream.synchronize()


def test_every_variant_copies_exactly(cupy):
    """`test_gpu_large.py` runs the `far` variants."""
    seen = set()
    for case in variant_cases():
        target, source = aligned_pair(*case)
        seen.update(launch.variant for launch in launches_for(target, source))
        copy_on_gpu(target, source, guard=0)
        assert_same(target, source)
    assert seen == {variant for variant in VARIANTS if not variant.far}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_flipped_and_stepped_views_are_copied_exactly(cupy, size):
    for shape, index, axes in cut_cases():
        target, source = aligned_pair(shape, axes, size, index)
        copy_on_gpu(target, source, guard=0)
        assert_same(target, source)
        # And back, so that the target has the flips and gaps, which must keep their bytes.
        whole, expected = np.zeros((2, *shape), source.dtype)
        expected[index].transpose(axes)[...] = source
        copy_on_gpu(whole[index].transpose(axes), target, guard=0)
        assert_same(whole, expected)


@pytest.mark.parametrize("part", range(4))
def test_every_family_and_item_size(cupy, part):
    for seed, case in list(enumerate([*family_cases(), *tile_cases()]))[part::4]:
        check_copy(copy_on_gpu, *case, seed)


def test_random_shapes_with_any_strides(cupy):
    for seed, case in enumerate(random_cases(150, seed=4)):
        check_copy(copy_on_gpu, *case, seed, odd_source=seed % 2, odd_target=seed % 3 == 0)


def test_broadcast_and_overlapping_sources(cupy):
    values = np.arange(3000, dtype="u2")
    windows = np.lib.stride_tricks.sliding_window_view(values, 11)
    for source in (np.broadcast_to(values[:, None], (5, 3000, 3)), windows, windows.T):
        target = np.zeros(source.shape, "u2")
        copy_on_gpu(target, source, guard=0)
        assert_same(target, source)
