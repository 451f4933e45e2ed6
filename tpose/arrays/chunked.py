"""What reading and writing chunks have in common, and the writer of one chunk at a time."""

from __future__ import annotations

import math
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tpose.core.access import Access, LazyArray, Workspace, Writer, as_bytes
from tpose.core.box import Array, Box, Shape, corner, cut_box, part, relative, slab, whole
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import KIB

if TYPE_CHECKING:
    from tpose.storage.codecs import Data, Step

_SAMPLES = 16  # places at which `item_bytes` samples an array
_CHUNK_CALL = 60e-6  # seconds of overhead for each chunk
_INTERPRETER = 50e-6  # the share of `_CHUNK_CALL` that a batch saves
# One read and its list of chunks. Encoded chunks take the room that a plan has for a packed piece.
_BATCH_BYTES = 640 * KIB


def chunked_access(
    info: ArrayInfo, steps: Sequence[Step], order: Shape = (), *, writing: bool = False
) -> Access:
    """The time and the memory that it takes to handle such chunks one at a time."""
    cost = 0.4e-9 + sum(step.cost for step in steps)
    working = info.chunk_bytes + sum(step.memory(info.chunk_bytes, writing) for step in steps)
    chunks = info.chunks or ()
    return Access(order or info.order, cost, _CHUNK_CALL, chunks, info.shards, working=working)


def batched_access(access: Access, itemsize: int) -> Access:
    """The costs of `access` for an array whose chunks are handled in compiled batches."""
    if not access.chunks:  # the runs of a list of positions
        return replace(access, working=access.working + _BATCH_BYTES)
    # A thread holds the buffers of a batch or of one chunk, never both.
    working = max(access.working, _BATCH_BYTES + 3 * math.prod(access.chunks) * itemsize)
    return replace(access, call_cost=max(0, access.call_cost - _INTERPRETER), working=working)


def fill_item(info: ArrayInfo) -> Array:
    """The fill value as one opaque item; zeros if there is none."""
    kind = opaque(info.dtype)
    if kind.hasobject:
        return np.array(info.fill or (b"" if info.marks.get("vlen") is bytes else ""), object)
    if isinstance(info.fill, bytes):
        return np.frombuffer(info.fill, kind)[0, ...]
    return np.zeros((), kind)


def has_same_fill(one: ArrayInfo, other: ArrayInfo) -> bool:
    """Whether absent chunks read alike in two arrays with items of one size."""
    return bool(fill_item(one) == fill_item(other))


def chunks_in(box: Box, chunks: Shape) -> Iterator[tuple[Shape, Box, Shape]]:
    """For each chunk that a box touches: its index, their common part, and its first point."""
    for piece in cut_box(box, chunks):
        index = tuple([side.start // size for side, size in zip(piece, chunks, strict=True)])
        yield index, piece, tuple([n * size for n, size in zip(index, chunks, strict=True)])


class ChunkWriter(Writer):
    """Cuts boxes into chunks. With `sparse`, a chunk whose bytes are all fill is left out."""

    def __init__(self, info: ArrayInfo, steps: Sequence[Step], *, sparse: bool) -> None:
        self.info, self.steps, self.sparse = info, steps, sparse
        self.chunks = info.chunks or ()
        self.fill = fill_item(info)

    @abstractmethod
    def store(self, index: Shape, data: memoryview | None) -> None:
        """Store an encoded chunk. `data` is None for a chunk that is left out as all fill."""

    def serialised(self, chunk: Array) -> Data:
        """A whole chunk as bytes."""
        return as_bytes(chunk)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        from tpose.storage import codecs

        start = corner(box)
        for index, piece, _ in chunks_in(box, self.chunks):
            values = part(data, piece, start)
            if self.sparse and is_all(values, self.fill):
                self.store(index, None)
                continue
            if values.shape == self.chunks:
                chunk = work.contiguous("chunk", values)
            else:  # chunks at the edge are stored at full size
                chunk = work.array("chunk", self.chunks, values.dtype)
                chunk[...] = self.fill
                work.copy(chunk[whole(values.shape)], values)
            self.store(index, codecs.encode(self.steps, self.serialised(chunk), work))


def item_bytes(reader: LazyArray, info: ArrayInfo) -> int:
    """The memory that a variable-length item takes, judged by samples from all over the array."""
    if not info.dtype.hasobject or not info.nbytes:
        return 0
    extents = slab(tuple(map(min, info.chunks or info.shape, info.shape)), info.order, 32)
    largest = 0
    for sample in range(_SAMPLES):
        # Each axis advances at its own pace, so that no row or column speaks for all.
        shares = ((sample * (1 + 2 * axis)) % _SAMPLES for axis in range(info.ndim))
        sides = zip(shares, info.shape, extents, strict=True)
        starts = [(n - size) * share // (_SAMPLES - 1) for share, n, size in sides]
        values = np.empty(extents, object)
        reader.read(
            relative(whole(extents), [-start for start in starts]), values, Workspace(np.copyto)
        )
        largest = max(largest, sum(map(sys.getsizeof, values.flat)) // values.size)
        if info.nbytes <= values.nbytes:
            break
    return 4 * largest + 128  # copies: as read, decoded, encoded, and in the library


def is_all(values: Array, item: Array) -> bool:
    """Whether every opaque item equals `item`. For most chunks the first item settles that."""
    return bool(values[(0,) * values.ndim] == item) and bool((values == item).all())
