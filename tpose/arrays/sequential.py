"""Strided views of an array that can be read only from start to end, as in a pipe or a zip file."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import partial

import numpy as np

from tpose.arrays.strided import StridedReader
from tpose.core.access import LazyArray, View, Workspace
from tpose.core.box import flat_boxes, shape_of, size_of
from tpose.core.collapse import dense_strides
from tpose.core.frozen import replace
from tpose.core.model import opaque
from tpose.core.sizes import MIB
from tpose.storage.files import File, spool


def streamed(reader: LazyArray, view: View) -> LazyArray:
    """A reader of a view that has no negative step. It reads and drops what lies in between."""
    access, info = reader.access, reader.info
    strides = dense_strides(info.shape, access.order, info.dtype.itemsize)
    last = sum(start * stride for start, stride in zip(view.start, strides, strict=True))
    last += sum((axis.length - 1) * axis.step * strides[axis.source] for axis in view.axes)
    stream = _Stream(reader)

    def read_runs(memory: memoryview, offsets: Iterable[int], run: int, work: Workspace) -> None:
        for number, offset in enumerate(offsets):
            stream.skip_to(offset, work)
            stream.fill(memory[number * run : (number + 1) * run], work)
        if stream.position > last:  # a checksum or another array may follow the rest
            stream.skip_to(info.nbytes, work)

    return StridedReader(
        read_runs, 0, strides, view, info, replace(access, working=access.working + MIB)
    )


def spooled(reader: LazyArray, view: View, folder: str | None) -> LazyArray:
    """A reader of any view. Its first read copies the whole array to a file in `folder`."""
    access, info, lock = reader.access, reader.info, threading.Lock()
    copies: list[File] = []

    def read_runs(memory: memoryview, offsets: Iterable[int], run: int, work: Workspace) -> None:
        with lock:
            if not copies:
                copies.append(spool(partial(_Stream(reader).receive, work=work), folder, "scratch"))
        copies[0].read_runs(memory, offsets, run)

    strides = dense_strides(info.shape, access.order, info.dtype.itemsize)
    in_file = replace(access, ordered=False, working=access.working + MIB)
    return StridedReader(read_runs, 0, strides, view, info, in_file)


class _Stream:
    """The bytes of an array in the order in which its reader gives them."""

    def __init__(self, reader: LazyArray) -> None:
        self._reader, self._dtype = reader, opaque(reader.info.dtype)
        self._shape = tuple(reader.info.shape[axis] for axis in reader.access.order)
        self._back = np.argsort(reader.access.order).tolist()
        self.position, self._held = 0, memoryview(b"")

    def fill(self, memory: memoryview, work: Workspace) -> None:
        items = np.frombuffer(memory, self._dtype)
        first, done = self.position // items.itemsize, 0
        for box in flat_boxes(first, first + items.size, self._shape):
            out = items[done : done + size_of(box)].reshape(shape_of(box))
            done += out.size
            stored = tuple(box[place] for place in self._back)
            self._reader.read(stored, out.transpose(self._back), work)
        self.position += len(memory)

    def receive(self, memory: memoryview, work: Workspace) -> int:
        """As `File.receive`, in any unit: what does not fit of an item waits for the next call."""
        if not self._held:
            self._held = self._next(self._reader.info.nbytes, work)
        count = min(len(memory), len(self._held))
        memory[:count], self._held = self._held[:count], self._held[count:]
        return count

    def skip_to(self, offset: int, work: Workspace) -> None:
        assert offset >= self.position
        while self.position < offset:
            self._next(offset, work)

    def _next(self, stop: int, work: Workspace) -> memoryview:
        """About a MiB of whole items, and none from the offset `stop` on."""
        most = max(1, MIB // self._dtype.itemsize) * self._dtype.itemsize
        memory = work.array("stream", (min(most, stop - self.position),), np.dtype(np.uint8)).data
        if memory:
            self.fill(memory, work)
        return memory
