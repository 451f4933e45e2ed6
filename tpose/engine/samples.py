"""Reads `view[i]` with one system call, where each sample is one run of bytes in a local file.

A data loader asks for millions of small samples, and `gather.py` takes many times as long to plan
such a read as the system takes to make it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.collapse import dense_strides
from tpose.core.in_file import InFile
from tpose.core.sizes import MIB
from tpose.storage.syscalls import limited_preadv

_LARGEST = 8 * MIB  # a larger sample gains nothing, and would be held twice if it is permuted

ReadSample = Callable[[int], Array | None]
"""Gives a sample in the file's layout, or None if the general road must read it or say why not."""


def sample_reader(
    stored: InFile | None, maps: Sequence[AxisMap], dtype: np.dtype[Any]
) -> ReadSample | None:
    """A reader for the first axis of the array that `maps` make of `stored`, if it qualifies."""
    if stored is None or stored.inverted or dtype.hasobject:
        return None
    for each in maps:
        if each.selects or each.reshapes or each.added:
            return None
        stored = stored.transpose(each.permutation.axes)
    if not stored.shape or 0 in stored.shape or not stored.itemsize:
        return None
    descriptor, offset = stored.descriptor, stored.offset
    count, step = stored.shape[0], stored.strides[0]
    shape, strides = stored.shape[1:], stored.strides[1:]
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    nbytes = stored.itemsize * math.prod(shape)
    if strides != dense_strides(shape, order, stored.itemsize) or nbytes > _LARGEST:
        return None

    def read(index: int) -> Array | None:
        if not -count <= index < count:
            return None
        memory = np.empty(nbytes, np.uint8)
        try:
            got = limited_preadv(descriptor, (memory.data,), offset + index % count * step)
        except OSError:
            return None
        return np.ndarray(shape, dtype, memory, 0, strides) if got == nbytes else None

    return read
