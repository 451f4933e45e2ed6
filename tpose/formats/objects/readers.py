"""Reads boxes of array objects, holding only a little of a lazy or mapped array at a time."""

from __future__ import annotations

import copy
import functools
import math
import mmap
import threading
from typing import Any

import numpy as np

from tpose.arrays.chunked import item_bytes
from tpose.core.access import Access, Copy, LazyArray, Workspace
from tpose.core.box import Array, Box, corner, cut_on_grid, part, shape_of
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.objects.origins import is_instance

_PIECE = 8 * MIB  # asked of an object, or touched in a mapping, at one time


def array_of(values: Any, info: ArrayInfo, label: str) -> LazyArray:
    """An array object that `info` describes."""
    if isinstance(values, np.ndarray) and not info.dtype.hasobject:
        return _MemoryReader(values, info)
    return _IndexingReader(values, info, label)


class _MemoryReader(LazyArray):
    """A NumPy array with any strides, which the kernel reads where it lies."""

    def __init__(self, array: Array, info: ArrayInfo) -> None:
        self._array, self.info = np.asarray(array), info
        self._copier: Copy | None = None  # instead of the kernel
        self._mapping = _shared_mapping(array)

    @property
    def access(self) -> Access:
        strides = self._array.strides
        order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))
        if self._mapping is None:
            return Access(order, 0.15e-9, 0.05e-6)
        return Access(order, 0.5e-9, 8e-6, working=min(2 * _PIECE, len(self._mapping)))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._copy(out, self._array[box or ...].view(out.dtype), work)

    def second_opinion(self) -> LazyArray:
        other = copy.copy(self)
        other._copier = np.copyto
        return other

    def _copy(self, out: Array, values: Array, work: Workspace) -> None:
        """Mapped pages count as resident, so they are let go after each piece."""
        reaches = [
            (n - 1) * abs(step) for n, step in zip(values.shape, values.strides, strict=True)
        ]
        if self._mapping is not None and sum(reaches) > _PIECE:
            axis = max(range(values.ndim), key=lambda a: reaches[a] and abs(values.strides[a]))
            count = min(values.shape[axis], math.ceil(sum(reaches) / _PIECE))
            pieces = np.array_split(out, count, axis), np.array_split(values, count, axis)
            for target, source in zip(*pieces, strict=True):
                self._copy(target, source, work)
            return
        (self._copier or work.copy)(out, values)
        if self._mapping is not None and values.size:
            self._release(self._mapping, values)

    @staticmethod
    def _release(mapping: mmap.mmap, values: Array) -> None:
        """The system maps up to a huge page around each fault, so a margin is let go as well."""
        base = np.frombuffer(mapping, np.uint8).ctypes.data
        low, high = (address - base for address in np.lib.array_utils.byte_bounds(values))
        start = max(0, low - 2 * MIB) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, high + 2 * MIB - start)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The mapping behind a memmap, unless it is private: letting those pages go loses changes."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    shared = isinstance(array, np.memmap) and array.mode != "c"
    return array.base if shared and isinstance(array.base, mmap.mmap) else None


class _IndexingReader(LazyArray):
    """Any object that gives a box for a tuple of slices."""

    def __init__(self, values: Any, info: ArrayInfo, label: str) -> None:
        self._values, self.info, self._label = values, info, label
        # Few libraries promise that one object may be indexed by several threads at once.
        safe = isinstance(values, np.ndarray) or hasattr(values, "__dask_graph__")
        self._turns = threading.Semaphore(1 << 30 if safe else 1)

    @functools.cached_property
    def access(self) -> Access:
        info = self.info
        # A piece is held as the library reads it, as it joins its chunks, and as it returns it.
        working = 3 * min(max(_PIECE, info.chunk_bytes), max(info.nbytes, info.chunk_bytes))
        access = Access(info.order, 1e-9, 200e-6 if info.chunks else 5e-6, info.chunks)
        return replace(access, working=working, item_bytes=item_bytes(self, info))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        info = self.info
        unit = info.chunks or (1,) * info.ndim
        for piece in cut_on_grid(box, unit, info.order, _PIECE // max(1, out.itemsize)):
            target, values = part(out, piece, corner(box)), self._take(piece)
            if info.dtype.hasobject:
                target[...] = values
            else:
                work.copy(target, values.view(out.dtype))

    def _take(self, box: Box) -> Array:
        try:
            with self._turns:
                taken = self._values[box]
                if is_instance(taken, "dask.array", "Array"):  # `asarray` would hide a mask
                    taken = taken.compute()
                values = np.asarray(taken)
        except (TposeError, MemoryError):
            raise
        except Exception as error:
            raise TposeError(
                f"cannot read {self._label}: {type(error).__name__}: {brief(error)}.",
                "Check that it can be indexed, and that its file is still open.",
            ) from error
        if np.ma.is_masked(taken):
            raise UsageError(
                f"{self._label} has masked items, and its mask would be lost.",
                "Fill them first, as with dask.array.ma.filled, or give the path of its file.",
            )
        if self.info.dtype.hasobject:
            return self._texts(values.astype(object))
        if values.shape != shape_of(box) or not self._has_declared_type(values):
            raise TposeError(
                f"{self._label} gave shape {values.shape} of {values.dtype} for a box of shape "
                f"{shape_of(box)} of {self.info.type_label}.",
                "Give the path of its file, or correct the shape and the type that it declares.",
            )
        return values.astype(self.info.dtype, copy=False)

    def _has_declared_type(self, values: Array) -> bool:
        """Some libraries return the machine's byte order, whichever the array declares."""
        if values.dtype.kind in "SU":  # one string alone comes back without its padding
            return np.can_cast(values.dtype, self.info.dtype) and self.info.dtype.kind in "SU"
        return np.can_cast(values.dtype, self.info.dtype, "equiv")

    def _texts(self, values: Array) -> Array:
        if not all(isinstance(item, str) for item in values.flat):
            raise UsageError(
                f"{self._label} holds objects that are not strings, and tpose never pickles.",
                "Convert it to numbers or strings with astype.",
            )
        return values
