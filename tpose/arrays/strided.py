"""Reads a strided view of contiguous storage: a slice, a flip or a split, as NumPy would stride it.

Small gaps between wanted items are read too, and dropped in memory. So the first 384 of 385
channels cost one system call for a thousand rows, and not one for each row.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tpose.core.access import Access, LazyArray, View, Workspace, as_bytes
from tpose.core.box import Array, Box, Shape, corner, even_step
from tpose.core.collapse import dense_strides
from tpose.core.frozen import replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, MIB
from tpose.storage import syscalls
from tpose.storage.bytes import Bytes

ReadRuns = Callable[[memoryview, Iterable[int], int, Workspace], None]
"""`read(memory, offsets, run, work)` fills memory from runs of `run` bytes."""

_SMALL_GAP = 8 * KIB  # copying this much from the page cache takes as long as one more call
_BUFFER = MIB // 2  # stays in the level 2 cache between the read and the copy that drops the gaps


def runs_of(file: Bytes) -> ReadRuns:
    """The function that reads runs from a file."""
    return lambda memory, offsets, run, _: file.read_runs(memory, offsets, run)


class StridedReader(LazyArray):
    """`view` of the array `info`, which lies at `offset` with `strides`, which count bytes."""

    def __init__(
        self,
        read_runs: ReadRuns,
        offset: int,
        strides: Shape,
        view: View,
        info: ArrayInfo,
        stored: Access,
    ) -> None:
        self._read_runs, self.info = read_runs, view.describe(info)
        self._offset = offset + sum(map(operator.mul, view.start, strides))
        self._strides = [strides[each.source] * each.step for each in view.axes]
        self._access = replace(
            stored, order=view.order(stored.order), working=stored.working + _BUFFER
        )

    @property
    def access(self) -> Access:
        return self._access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        offset = self._offset + sum(map(operator.mul, corner(box), self._strides))
        for axis, stride in enumerate(self._strides):
            if stride < 0:  # the file is read forwards, into `out` backwards
                offset += (out.shape[axis] - 1) * stride
                out = np.flip(out, axis)
        order = self._access.order
        strides = [abs(self._strides[axis]) for axis in order]
        self._read_forwards(offset, strides, out.transpose(order), work)

    def _read_forwards(self, offset: int, strides: list[int], out: Array, work: Workspace) -> None:
        shape, run, outer = out.shape, out.itemsize, out.ndim
        is_packed = True  # whether a run holds each wanted item once, and nothing else
        while outer and (shape[outer - 1] == 1 or strides[outer - 1] - run <= _SMALL_GAP):
            outer -= 1
            is_packed = is_packed and (shape[outer] == 1 or strides[outer] == run)
            run += (shape[outer] - 1) * strides[outer]
        nbytes = run * math.prod(shape[:outer])
        offsets = run_offsets(offset, shape[:outer], strides[:outer])
        if is_packed and out.flags.c_contiguous:
            self._read_runs(as_bytes(out), offsets, run, work)
        elif nbytes <= _BUFFER or out.size == 1:
            buffer = work.array("runs with gaps", (nbytes,), np.dtype(np.uint8))
            self._read_runs(buffer.data, offsets, run, work)
            in_buffer = (*dense_strides(shape[:outer], range(outer), run), *strides[outer:])
            work.copy(out, np.ndarray(shape, out.dtype, buffer, 0, in_buffer))
        else:
            axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
            step = even_step(shape[axis], max(1, shape[axis] * _BUFFER // nbytes))
            for start in range(0, shape[axis], step):
                part = out[(*[slice(None)] * axis, slice(start, start + step))]
                self._read_forwards(offset + start * strides[axis], strides, part, work)


class StridedFileReader(StridedReader):
    """`view` of an array in a file. `cold` says that the file is not in the page cache."""

    def __init__(
        self,
        read_runs: ReadRuns,
        stored: InFile,
        view: View,
        info: ArrayInfo,
        access: Access,
        *,
        cold: bool,
    ) -> None:
        super().__init__(read_runs, stored.offset, stored.strides, view, info, access)
        shape, strides = self.info.shape, tuple(self._strides)
        self._in_file = stored._replace(offset=self._offset, shape=shape, strides=strides)
        self._cold = cold

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self.prefetch(box)
        if work.relay:
            work.relay(out, self._in_file.part(box), work)
        else:
            super().read(box, out, work)

    def in_file(self) -> InFile:
        return self._in_file

    def prefetch(self, box: Box) -> None:
        if self._cold:
            prefetch(self._in_file.part(box))


def prefetch(values: InFile) -> None:
    """Start to fetch the runs of an array from disk; read one by one, each would wait its turn."""
    start, run = values.offset, values.itemsize
    counts: list[int] = []
    steps: list[int] = []
    for extent, stride in sorted(
        zip(values.shape, values.strides, strict=True), key=lambda axis: abs(axis[1])
    ):
        start += (extent - 1) * min(0, stride)
        if not counts and abs(stride) - run <= _SMALL_GAP:
            run += (extent - 1) * abs(stride)
        elif extent > 1:
            counts.insert(0, extent)
            steps.insert(0, abs(stride))
    if counts:  # the system reads ahead of a single run by itself
        syscalls.will_need(values.descriptor, run_offsets(start, tuple(counts), steps), run)


def run_offsets(start: int, shape: Shape, strides: list[int]) -> Iterator[int]:
    """The offset of each point of a strided array, in C order."""
    if not shape:
        yield start
        return
    firsts = range(start, start + shape[0] * strides[0], strides[0])
    if len(shape) == 1:
        yield from firsts
        return
    for first in firsts:
        yield from run_offsets(first, shape[1:], strides[1:])
