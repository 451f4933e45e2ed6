"""The seam between formats and the engine: lazy arrays, writers, and what using them costs.

The engine knows an array only as a `LazyArray` or a `Writer` of boxes, and the planner only as an
`Access`. Neither knows the format. A method that has a body here is optional, and a format may
leave it as it is. `mapped`, `indexed` and `concatenated` in `tpose/arrays` make new lazy arrays
from others, and pass those methods on.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpose.core.box import Array, Box, Shape
from tpose.core.frozen import frozen
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo

WAITING, LATENCY = 16, 0.03
"""The threads that wait for an object store, and the seconds that a request takes."""

Copy = Callable[[Array, Array], None]
"""A kernel: `copy(target, source)` for two arrays of one shape and item size, with any strides."""

Relay = Callable[["Array | InFile", "Array | InFile", "Workspace"], None]
"""`relay(target, source, work)` is a compiled copy of which one end or both lie in files."""

POSITIONS_AT_ONCE = 1 << 17
"""The most positions of a list that one read sorts, and so takes from each chunk together."""


@frozen
class Access:
    """How an array is stored, as far as the planner needs to know. Costs are in seconds."""

    order: Shape  # the axes in memory, slowest first
    byte_cost: float
    call_cost: float  # for each chunk, or each run of contiguous storage
    chunks: Shape | None = None  # a chunk can only be read or written whole
    shards: Shape | None = None  # a shard is complete only when all its chunks are written
    ordered: bool = False  # as in a pipe, the items come once and from start to end
    working: int = 0  # bytes that a thread holds while it handles one chunk
    resident: int = 0  # bytes held for as long as the array is open
    item_bytes: int = 0  # for variable-length items, an estimate of their size in memory
    sparse: bool = False  # a target need not store chunks that hold only the fill value
    waiting: int = 0  # the requests to keep in flight, for a store behind a network
    gathered: int = 1  # the chunks that one read from behind a network can fetch together
    apart: bool = False  # each chunk is an object of its own, so no two share a request
    origin: Shape | None = None  # a corner of a chunk, where a slice has moved it from zero
    overread: float = 1  # items decoded for each item of `chunks`, where a slice skips some
    batched: bool = False  # many chunks are handled in one compiled call
    # For each axis, how many separate times a list of positions comes back to the same chunk.
    # The other fields describe the sorted list, which reads each once.
    visits: tuple[float, ...] | None = None
    uneven: Shape = ()  # the axes along which a list has made `chunks` a mere average
    growth: float = 1  # bytes stored for each byte of a block, where items are cast or binned
    reduces: int = 1  # the items that a read handles for each that it gives, as with bins
    gain: float = 1  # what compiled code saves on each of those items, where 1 is the usual


class ViewAxis(NamedTuple):
    """An axis of a `View`, which takes `length` steps of `step` along a stored axis."""

    source: int
    length: int
    step: int


class View(NamedTuple):
    """A strided view of a stored array. A split axis has several axes here, a dropped one none."""

    start: Shape  # the stored position of its first item
    axes: tuple[ViewAxis, ...]

    @classmethod
    def of_all(cls, shape: Shape) -> View:
        """The view that is all of an array, as it is."""
        return cls((0,) * len(shape), tuple(ViewAxis(n, size, 1) for n, size in enumerate(shape)))

    def order(self, stored: Shape) -> Shape:
        """How its axes lie in memory, if the stored axes lie in the order `stored`."""
        return tuple(sorted(range(len(self.axes)), key=lambda n: stored.index(self.axes[n].source)))

    def describe(self, stored: ArrayInfo) -> ArrayInfo:
        """Its shape and its items, without the metadata of the stored array."""
        shape = tuple(axis.length for axis in self.axes)
        return ArrayInfo(shape, stored.dtype, (None,) * len(shape), fill=stored.fill)


class Workspace:
    """One thread's kernel and its reusable buffers.

    `stopped` is set when the thread's pass has failed. A call that may wait for ever watches it.
    """

    def __init__(
        self, copy: Copy, stopped: threading.Event | None = None, relay: Relay | None = None
    ) -> None:
        self.copy, self.stopped, self.relay = copy, stopped, relay
        self._buffers: dict[str, Array] = {}
        self._borrowed = 0

    def array(
        self, slot: str, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int] = ()
    ) -> Array:
        """An uninitialised array, valid until the same `slot` is asked for again."""
        needed = math.prod(shape) * dtype.itemsize
        if slot not in self._buffers or self._buffers[slot].size < needed:
            self._buffers.pop(slot, None)
            self._buffers[slot] = allocate(needed)
        return laid_out(self._buffers[slot], shape, dtype, order)

    @contextmanager
    def borrowed(
        self, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int]
    ) -> Iterator[Array]:
        """An uninitialised array for a lazy array that reads from another, which may borrow too."""
        self._borrowed += 1
        try:
            yield self.array(f"borrowed {self._borrowed}", shape, dtype, order)
        finally:
            self._borrowed -= 1

    def contiguous(self, slot: str, data: Array) -> Array:
        """`data` itself if it is C-contiguous, and otherwise a copy in the buffer `slot`."""
        if data.flags.c_contiguous:
            return data
        packed = self.array(slot, data.shape, data.dtype)
        self.copy(packed, data)
        return packed


class LazyArray(Protocol):
    """An array whose values are read on demand, as `model.opaque` items, by any thread."""

    info: ArrayInfo  # its shape, type and fill value hold; the metadata is that of the `Dataset`

    @property
    def access(self) -> Access:
        """How the array is stored."""

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        """Fill `out`, which has the shape of `box` and any strides."""

    def second_opinion(self) -> LazyArray:
        """The same array through the format's own library or NumPy, and not through our fast paths.

        `--verify` reads this one, so that a fault in a fast path cannot hide.
        """
        return self

    def strided(self, view: View) -> LazyArray | None:
        """A view of the array, if the storage has a better way than reading boxes that cover it."""
        return None

    def in_file(self) -> InFile | None:
        """The array, if `read` does nothing but fetch its bytes from one open file."""
        return None

    def prefetch(self, box: Box) -> None:
        """Start to fetch `box` from disk, since it will be read soon."""
        return

    def holds(self, box: Box) -> bool:
        """False only if nothing is stored in `box`, so that all of it is the fill value."""
        return True

    def stored_boxes(self) -> Iterable[Box] | None:
        """Boxes that together cover every stored value, or None where that is not known.

        Everything outside the boxes is the fill value. A sparse array gives one box for each
        stored chunk or shard, in any order, so that a job need not ask about every other one.
        """
        return None


class Inventory(Protocol):
    """What an unfinished target holds, asked in boxes that split no chunk or shard."""

    def has(self, box: Box) -> bool:
        """Whether all of `box` is stored. A chunk that was left out as fill may count as lost."""

    def fingerprint(self, box: Box) -> int | None:
        """A number that changes when a part of `box` is lost, or None if `has` must decide."""
        return None


class Writer(Protocol):
    """Takes the values of one array, each once, in boxes that split no chunk."""

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        """Store `data`, which has the shape of `box` and any strides."""

    def reshaped(self, shape: Shape, order: Shape) -> Writer | None:
        """If the storage is one run of bytes, a writer of that run as an array of another shape."""
        return None

    def in_file(self) -> InFile | None:
        """The array, if `write` does nothing but put its bytes in one open file.

        A caller that writes to that file itself asks again before each part.
        """
        return None

    def inventory(self, file_length: int | None) -> Inventory | None:
        """What is left of the work of earlier runs, or None if such work cannot be found again.

        `file_length` is the length of the target's file before this run reserved room in it.
        """
        return None

    def close(self) -> None:
        """Release what the writer holds, whether or not all was written."""
        return


def allocate(nbytes: int) -> Array:
    """Uninitialised bytes that start on a cache line, which the kernels write fastest."""
    if nbytes < 1 << 16:
        return np.empty(nbytes, np.uint8)
    raw = np.empty(nbytes + 63, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes]


def laid_out(
    buffer: Any, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int] = ()
) -> Array:
    """An array over `buffer` whose axes lie in memory in `order`. Object arrays are allocated."""
    stored = [shape[axis] for axis in order] or shape
    array = np.empty(stored, dtype) if dtype.hasobject else np.ndarray(stored, dtype, buffer)
    return array.transpose(sorted(range(len(order)), key=order.__getitem__)) if order else array


def as_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data
