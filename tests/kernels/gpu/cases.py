"""Copies that reach each kernel, beyond those of the contract that all kernels share."""

import math
import os

import numpy as np

from tests.support import random_array

ON_HARDWARE = bool(os.environ.get("TPOSE_TEST_GPU"))


def tile_cases():
    """(shape, axes, item size) that square tiles cover exactly, or with a little overlap."""
    for size in (1, 2, 4, 8, 16):
        side = {1: 128, 2: 64, 4: 64}.get(size, 32)
        yield (2 * side, 3 * side), (1, 0), size
        yield (2, 2 * side - 4, side), (0, 2, 1), size
        yield (2 * side - 1, 3, 2 * side - 3), (2, 1, 0), size


def variant_cases():
    """(shape, axes, item size) that between them reach every variant but the `far` ones."""
    yield from tile_cases()
    for size in (1, 2, 4, 8, 16):
        yield (2, 3, 8192 // size), (0, 2, 1), size
        yield (2, 8209, 3), (0, 2, 1), size
        yield (9, 20, 129), (1, 0, 2), size


def cut_cases():
    """(shape, index, axes) for flips and steps, on each side of the kernels' fastest axes."""
    matrix, planes, pixels = (256, 384), (2, 3, 64, 96), (2, 64, 96, 3)
    yield matrix, np.s_[::-1], (1, 0)
    yield matrix, np.s_[:, ::-1], (1, 0)
    yield matrix, np.s_[::-1, ::-1], (1, 0)
    yield matrix, np.s_[:, -2::-1], (1, 0)
    yield matrix, np.s_[:, ::-1], (0, 1)
    yield matrix, np.s_[::2, ::2], (1, 0)
    yield matrix, np.s_[:, ::-2], (0, 1)
    yield matrix, np.s_[1:, 1::3], (1, 0)
    yield planes, np.s_[..., ::-1], (0, 2, 3, 1)
    yield planes, np.s_[:, ::-1, ::2, ::2], (0, 2, 3, 1)
    yield pixels, np.s_[..., ::-1], (0, 1, 2, 3)
    yield pixels, np.s_[..., ::-1], (0, 3, 1, 2)
    yield pixels, np.s_[:, :, ::-1], (0, 1, 2, 3)
    yield (2, 64, 96, 4), np.s_[..., :3], (0, 3, 1, 2)


def aligned_bytes(nbytes):
    raw = np.zeros(nbytes + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


def aligned_pair(shape, axes, size, index=...):
    """An empty target and a cut, permuted source, placed as a device would allocate them."""
    source = aligned_bytes(math.prod(shape) * size)
    source[:] = random_array(source.shape, "u1")
    source = np.ndarray(shape, f"V{size}", source)[index].transpose(axes)
    return np.ndarray(source.shape, source.dtype, aligned_bytes(source.nbytes)), source
