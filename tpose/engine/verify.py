"""Sets up `--verify` for one array: both sides are re-read through h5py, zarr-python or NumPy.

Each side is presented as the parts of the array's `AxisMap`, in its second opinion, and not by the
code that moved the data. `compare.py` then compares the two.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from tpose.arrays.indexed import parts_of
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import LazyArray
from tpose.core.box import Box, Shape
from tpose.core.model import opaque
from tpose.engine.compare import first_difference, least_memory
from tpose.engine.transfer import Transfer
from tpose.formats.base import Source


def memory_to_verify(source: Source, array: Transfer) -> int:
    """The least memory with which `find_difference` works in reasonable time."""
    shape, itemsize = array.axes.parts_shape(array.source.shape), array.target.dtype.itemsize
    return least_memory(shape, itemsize, _expected(source, array).access, array.target.chunks)


def find_difference(
    array: Transfer,
    source: Source,
    written: Source,
    name: str,
    memory: int,
    watch: Callable[[int], None],
    scratch: str | None = None,
) -> str | None:
    """Where the array `name` of `written` is not what it should be, or None if all is right."""
    found, permutation = written.dataset.arrays[name], array.axes.permutation
    merge = array.merge
    factors = _factors(found.shape, merge.lengths)
    if factors is None or found.dtype != array.target.dtype:
        return "its shape or type"
    unmerged = AxisMap(Permutation(range(len(permutation))), (), factors=factors)
    result = parts_of(written.array(name), unmerged)

    def stored_boxes() -> Iterable[Box] | None:
        is_sparse = not array.step or array.step.keeps_fill(array.source)
        if not (array.source.chunks and array.target.chunks and is_sparse):
            return None
        read = parts_of(array.stored(source), array.axes).stored_boxes()
        wrote = None if read is None else result.stored_boxes()
        if read is None or wrote is None:
            return None
        return itertools.chain(read, map(permutation.inverse().apply, wrote))

    index = first_difference(
        _expected(source, array, scratch),
        result.second_opinion(),
        array.axes.parts_shape(array.source.shape),
        opaque(array.target.dtype),
        permutation,
        memory,
        watch,
        stored_boxes,
    )
    if index is None:
        return None
    shape = array.target.shape
    flat = np.ravel_multi_index(index, merge.parts_shape) if array.axes.groups else None
    return str(index if flat is None else tuple(map(int, np.unravel_index(flat, shape))))


def _factors(found: Shape, lengths: tuple[Shape, ...]) -> tuple[Shape, ...] | None:
    """The parts of each axis that was written, or None if the shape is not that of `lengths`.

    A format may add axes of length 1, which have no parts: MATLAB stores shape (5,) as (1, 5).
    """
    waiting, factors = list(lengths), []
    for extent in found:
        if waiting and math.prod(waiting[0]) == extent:
            factors.append(waiting.pop(0))
        elif extent == 1:
            factors.append(())
        else:
            return None
    return None if waiting else tuple(factors)


def _expected(source: Source, array: Transfer, scratch: str | None = None) -> LazyArray:
    parts = parts_of(array.stored(source), array.axes, scratch)
    return array.converted(parts).second_opinion()
