"""Reads and writes arrays that are stored as one run of bytes, in a file or a pipe."""

from __future__ import annotations

import copy
import functools
import math
import mmap
import operator
from collections.abc import Callable, Iterator
from threading import Event

import numpy as np

from tpose.arrays.strided import StridedFileReader, StridedReader, prefetch, run_offsets, runs_of
from tpose.core import machine
from tpose.core.access import Access, Inventory, LazyArray, View, Workspace, Writer, as_bytes
from tpose.core.box import Array, Box, Shape, corner, cut_box, part, shape_of, slab
from tpose.core.collapse import dense_strides
from tpose.core.errors import TposeError, damaged, os_errors
from tpose.core.frozen import frozen, replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.storage.bytes import Bytes
from tpose.storage.files import File, Receive

# A smaller array is taken to be in the page cache, since its plan hardly depends on that.
WORTH_SAMPLING = 64 * MIB
# For less than either, Python makes the calls in less time than it takes to set up the relay.
_FEW_RUNS, _WORTH_A_RELAY = 16, MIB // 4


def contiguous_access(
    info: ArrayInfo, *, writing: bool, ordered: bool = False, cold: bool = False
) -> Access:
    """The costs of contiguous storage. `cold` says that it is not in the page cache.

    Short runs cost many times as much from the disk as from the page cache. An array of more than a
    quarter of the machine's memory always counts as cold.
    """
    cold = cold or info.nbytes > machine.total_memory() // 4
    if writing:
        return Access(info.order, 0.6e-9, 24e-6 if cold else 8e-6, ordered=ordered)
    return Access(
        info.order, 0.5e-9 if cold else 0.2e-9, 50e-6 if cold else 1.5e-6, ordered=ordered
    )


def truncated(label: str, info: ArrayInfo, present: int) -> TposeError:
    """The error for a header that claims more than the file holds."""
    return damaged(
        f"{label} is truncated: shape {info.shape} of {info.type_label} needs {info.nbytes} "
        f"bytes of data, and it has {present}."
    )


@frozen
class Extent:
    """An array at `offset` in a file, whose axes lie in `order`."""

    file: Bytes
    offset: int
    shape: Shape
    order: Shape
    pitch: int = 0  # the slowest axis's stride, where other data lies in between

    def strides(self, itemsize: int) -> Shape:
        """The array's strides in the file, in bytes."""
        dense = dense_strides(self.shape, self.order, itemsize)
        slowest = self.order[0] if self.pitch else None
        return tuple([self.pitch if axis == slowest else step for axis, step in enumerate(dense)])

    def in_file(self, itemsize: int) -> InFile | None:
        """The same array, as the compiled relay takes it, if the file is local."""
        if (descriptor := self.file.local_descriptor()) is None:
            return None
        strides = self.strides(itemsize)
        return InFile(descriptor, self.file.label, self.offset, self.shape, strides, itemsize)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        """As `LazyArray.read`."""
        stored = out.transpose(self.order)
        direct = stored.flags.c_contiguous
        offsets, run = self._runs(box, out.itemsize)
        is_large = out.nbytes > (_FEW_RUNS * run if direct else _WORTH_A_RELAY)
        if work.relay and is_large and (in_file := self.in_file(out.itemsize)):
            work.relay(out, in_file.part(box), work)
            return
        packed = stored if direct else work.array("runs", stored.shape, stored.dtype)
        self.file.read_runs(as_bytes(packed), offsets, run)
        if not direct:
            work.copy(stored, packed)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        """As `Writer.write`."""
        offsets, run = self._runs(box, data.itemsize)
        assert isinstance(self.file, File)
        if work.relay and data.nbytes > _FEW_RUNS * run and (to := self.in_file(data.itemsize)):
            work.relay(to.part(box), data, work)
            return
        packed = work.contiguous("runs", data.transpose(self.order))
        self.file.write_runs(as_bytes(packed), offsets, run)

    def _runs(self, box: Box, itemsize: int) -> tuple[Iterator[int], int]:
        """Where the runs of a box start in the file, and their length."""
        if shape_of(box) == self.shape and not self.pitch:
            return iter([self.offset]), math.prod(self.shape) * itemsize
        start, strides, run = self.offset, self.strides(itemsize), itemsize
        counts: list[int] = []
        steps: list[int] = []
        for axis in reversed(self.order):
            side, stride = box[axis], strides[axis]
            start += side.start * stride
            if run == stride:
                run *= side.stop - side.start
            elif side.stop - side.start > 1:
                counts.insert(0, side.stop - side.start)
                steps.insert(0, stride)
        return run_offsets(start, tuple(counts), steps), run


class FileReader(LazyArray):
    """An array in a file."""

    def __init__(self, file: Bytes, offset: int, info: ArrayInfo, pitch: int = 0) -> None:
        self._extent, self.info = Extent(file, offset, info.shape, info.order, pitch), info
        self._descriptor = file.local_descriptor()

    @property
    def access(self) -> Access:
        return self._extent.file.priced(
            contiguous_access(self.info, writing=False, cold=self._cold)
        )

    @functools.cached_property
    def _cold(self) -> bool:
        extent, nbytes = self._extent, self.info.nbytes
        return nbytes >= WORTH_SAMPLING and not extent.file.is_cached(extent.offset, nbytes)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self.prefetch(box)
        self._extent.read(box, out, work)

    def second_opinion(self) -> LazyArray:
        if self._descriptor is None:
            return self
        return _MappedReader(self._extent.file, self._extent.offset, self.info, self._extent.pitch)

    def in_file(self) -> InFile | None:
        return self._extent.in_file(self.info.dtype.itemsize)

    def prefetch(self, box: Box) -> None:
        if self._cold and (stored := self._extent.in_file(self.info.dtype.itemsize)):
            prefetch(stored.part(box))

    def strided(self, view: View) -> LazyArray:
        extent, info, size = self._extent, self.info, self.info.dtype.itemsize
        read_runs = runs_of(extent.file)
        if stored := extent.in_file(size):
            return StridedFileReader(read_runs, stored, view, info, self.access, cold=self._cold)
        return StridedReader(
            read_runs, extent.offset, extent.strides(size), view, info, self.access
        )


class _MappedReader(FileReader):
    """Reads through NumPy's own indexing of a memory map."""

    def in_file(self) -> None:
        return None

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        extent = self._extent
        assert self._descriptor is not None
        strides = extent.strides(out.itemsize)
        # Mapped pages count as resident, so map only a window at a time.
        spread = extent.pitch * extent.shape[0] // self.info.nbytes if extent.pitch else 1
        window = slab(extent.shape, extent.order, max(1, 4 * MIB // (out.itemsize * spread)))
        for piece in cut_box(box, window, order=extent.order):
            first = extent.offset + sum(map(operator.mul, corner(piece), strides))
            span = sum((n - 1) * stride for n, stride in zip(shape_of(piece), strides, strict=True))
            skip = first % mmap.ALLOCATIONGRANULARITY
            with os_errors(f"read {extent.file.label}"):
                mapping = mmap.mmap(
                    self._descriptor,
                    skip + span + out.itemsize,
                    access=mmap.ACCESS_READ,
                    offset=first - skip,
                )
            values = np.ndarray(shape_of(piece), out.dtype, mapping, skip, strides)
            part(out, piece, corner(box))[...] = values


class FileWriter(Writer):
    """An array in a file that someone else opens and closes."""

    def __init__(self, file: File, offset: int, info: ArrayInfo) -> None:
        self._extent = Extent(file, offset, info.shape, info.order)
        self._itemsize = info.dtype.itemsize

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        self._extent.write(box, data, work)

    def in_file(self) -> InFile | None:
        return self._extent.in_file(self._itemsize)

    def reshaped(self, shape: Shape, order: Shape) -> Writer:
        other = copy.copy(self)
        other._extent = replace(self._extent, shape=shape, order=order)
        return other

    def inventory(self, file_length: int | None) -> Inventory:
        return _FilePrefix(self._extent, self._itemsize, file_length or 0)


class _FilePrefix(Inventory):
    """The boxes of an extent that lie within the first `length` bytes of its file."""

    def __init__(self, extent: Extent, itemsize: int, length: int) -> None:
        self._strides = extent.strides(itemsize)
        self._last_start = length - extent.offset - itemsize

    def has(self, box: Box) -> bool:
        last_item = (side.stop - 1 for side in box)
        return sum(map(operator.mul, last_item, self._strides)) <= self._last_start


class StreamReader(LazyArray):
    """An array that arrives in order, from a pipe or from a function such as a decompressor."""

    def __init__(self, stream: File | Receive, info: ArrayInfo, label: str) -> None:
        self._stream, self.info, self._label, self._received = stream, info, label, 0

    @property
    def access(self) -> Access:
        return contiguous_access(self.info, writing=False, ordered=True)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        stored = out.transpose(self.info.order)
        direct = stored.flags.c_contiguous
        packed = stored if direct else work.array("runs", stored.shape, stored.dtype)
        stream, memory = self._stream, as_bytes(packed)
        count = stream.receive(memory, work.stopped) if isinstance(stream, File) else stream(memory)
        self._received += count
        if count < out.nbytes:
            raise TposeError(
                f"{self._label} is truncated: it ended after {self._received} bytes of data, "
                f"but shape {self.info.shape} of {self.info.type_label} "
                f"needs {self.info.nbytes}.",
                "Check the program that writes it.",
            )
        if not direct:
            work.copy(stored, packed)


class StreamWriter(Writer):
    """Writes `head` and then an array from start to end, to a pipe or to a function."""

    def __init__(
        self, stream: File | Callable[[memoryview], object], info: ArrayInfo, head: bytes
    ) -> None:
        self._stream, self._order = stream, info.order
        self._send(memoryview(head), None)

    def reshaped(self, shape: Shape, order: Shape) -> Writer:
        other = copy.copy(self)
        other._order = order
        return other

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        self._send(as_bytes(work.contiguous("runs", data.transpose(self._order))), work.stopped)

    def _send(self, memory: memoryview, stopped: Event | None) -> None:
        if isinstance(self._stream, File):
            self._stream.send(memory, stopped)
        else:
            self._stream(memory)
