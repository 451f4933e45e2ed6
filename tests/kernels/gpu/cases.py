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


def aligned_bytes(nbytes):
    raw = np.zeros(nbytes + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


def aligned_pair(shape, axes, size):
    """An empty target and a permuted source, placed as a device would allocate them."""
    nbytes = math.prod(shape) * size
    source = aligned_bytes(nbytes)
    source[:] = random_array((nbytes,), "u1")
    source = np.ndarray(shape, f"V{size}", source).transpose(axes)
    return np.ndarray(source.shape, source.dtype, aligned_bytes(nbytes)), source
