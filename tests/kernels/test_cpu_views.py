"""Flipped, stepped and cut sources, and targets at every place in a cache line."""

import ctypes
import mmap

import numpy as np
import pytest

from tests.support import assert_same, random_array
from tpose.kernels import cpu
from tpose.kernels.cpu import tables, tiling

AT = np.s_
PLANES, PIXELS, MATRIX = (2, 3, 333), (2, 333, 4), (70, 333)
VIEWS = {
    "BGR to RGB": ((2, 333, 3), AT[..., ::-1], (0, 1, 2), "pick"),
    "mirrored pixels": ((2, 333, 3), AT[:, ::-1], (0, 1, 2), "pick"),
    "alpha dropped": (PIXELS, AT[..., :3], (0, 1, 2), "pick"),
    "BGRA to RGB": (PIXELS, AT[..., 2::-1], (0, 1, 2), "pick"),
    "reversed rows": (MATRIX, AT[:, ::-1], (0, 1), "pick"),
    "every third, backwards": (MATRIX, AT[:, ::-3], (0, 1), "pick"),
    "BGR planes to pixels": (PLANES, AT[:, ::-1], (0, 2, 1), "interleave"),
    "mirrored planes to pixels": (PLANES, AT[..., ::-1], (0, 2, 1), "interleave"),
    "halved planes to pixels": (PLANES, AT[..., ::2], (0, 2, 1), "interleave"),
    "BGR pixels to planes": ((2, 333, 3), AT[..., ::-1], (0, 2, 1), "split"),
    "mirrored pixels to planes": ((2, 333, 3), AT[:, ::-1], (0, 2, 1), "split"),
    "BGRA to RGB planes": (PIXELS, AT[..., 2::-1], (0, 2, 1), "split"),
    "rotated": (MATRIX, AT[:, ::-1], (1, 0), "square"),
    "stepped and transposed": (MATRIX, AT[::-1, ::-2], (1, 0), "square"),
    "BGR frames to series": ((70, 50, 3), AT[..., ::-1], (1, 2, 0), "square"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_bytes_is_moved_by_vectors(name):
    shape, index, axes, kind = VIEWS[name]
    source = np.empty(shape, "u1")[index].transpose(axes)
    strides = source.strides, np.empty(source.shape, "u1").strides
    tiles = tiling.tile(source.shape, *strides, 1, stream=False, phase=None)
    assert tables.TileTable(tiles, lambda microtile: 0).microtiles[0].kind == kind


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_contract_on_views_between_pages_that_cannot_be_read(size):
    page, length = mmap.PAGESIZE, 1 << 18
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    memory[...] = random_array(memory.shape, "u1")
    for fence in (0, page + length):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    for shape, index, axes, _ in VIEWS.values():
        view = np.empty(shape, f"V{size}")[index].transpose(axes)
        reach = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        below, above = sum(min(0, n) for n in reach), sum(max(0, n) for n in reach)
        for first in (page - below, page + length - size - above):
            source = np.ndarray(view.shape, view.dtype, memory, first, view.strides)
            target = np.empty(view.shape, view.dtype)
            cpu.copy(target, source, stream=first == page - below)
            assert_same(target, source)


@pytest.mark.parametrize("size", [1, 4, 12])
@pytest.mark.parametrize("shape", [(1088, 70), (48, 20, 70), (320, 3, 40)])
def test_contract_on_rows_that_all_start_at_one_place_in_a_line(shape, size):
    source = random_array(shape, f"V{size}").T
    for phase in (0, 1, 16, 40, 63):
        memory = np.zeros(source.nbytes + 256, "u1")
        start = 64 + (phase - memory.ctypes.data) % 64
        expected = memory.copy()
        np.ndarray(source.shape, source.dtype, expected, start)[...] = source
        cpu.copy(np.ndarray(source.shape, source.dtype, memory, start), source, stream=True)
        assert np.array_equal(memory, expected), phase
