"""The kernel contract, through the calls that the product makes of CuPy."""

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tests.kernels.contract import GUARD, check_copy, family_cases, random_cases
from tests.kernels.gpu.cases import aligned_pair, tile_cases
from tests.support import assert_same
from tpose.kernels.gpu.device import Strided, open_gpu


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
            ends.append(Strided(start + array.ctypes.data - low, array.strides))
        gpu.copy(*ends[::-1], source.shape, source.itemsize)
        gpu.download(low, start, nbytes, stream)
        stream.synchronize()


@pytest.mark.parametrize("part", range(4))
def test_every_family_and_item_size(cupy, part):
    for seed, case in list(enumerate([*family_cases(), *tile_cases()]))[part::4]:
        check_copy(copy_on_gpu, *case, seed)


def test_random_shapes_with_any_strides(cupy):
    for seed, case in enumerate(random_cases(150, seed=4)):
        check_copy(copy_on_gpu, *case, seed, odd_source=seed % 2, odd_target=seed % 3 == 0)


def test_aligned_tiles(cupy):
    for case in tile_cases():
        target, source = aligned_pair(*case)
        copy_on_gpu(target, source, guard=0)
        assert_same(target, source)


def test_broadcast_and_overlapping_sources(cupy):
    values = np.arange(3000, dtype="u2")
    windows = np.lib.stride_tricks.sliding_window_view(values, 11)
    for source in (np.broadcast_to(values[:, None], (5, 3000, 3)), windows, windows.T):
        target = np.zeros(source.shape, "u2")
        copy_on_gpu(target, source, guard=0)
        assert_same(target, source)
