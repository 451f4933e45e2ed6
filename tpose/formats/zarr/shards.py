"""Fetches the stored bytes of a chunk, which is an object of its own or a part of a shard."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from tpose.arrays.chunked import chunks_in
from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, corner, shape_of, whole
from tpose.core.damage import report_as_damaged
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.zarr.grid import overlap
from tpose.formats.zarr.keys import ChunkKeys
from tpose.formats.zarr.layout import ChunkLayout
from tpose.storage import codecs
from tpose.storage.codecs import Data

ABSENT = 2**64 - 1  # the offset and the length of a chunk that a shard does not hold
CACHED_INDEXES = 32
_LARGE_SHARD = 64 * MIB  # below this, filling a shard's box costs little more than its index does
_NO_WORK = Workspace(np.copyto)  # checksums need no buffers


class OversizedChunkError(ValueError):
    """A chunk is stored in more bytes than the limit. It takes at least `size` bytes."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"it is stored in more than {limit} bytes, too many for one chunk")
        self.size = size


def index_range(counts: Shape, layout: ChunkLayout) -> tuple[int, int]:
    """The start and the length of the index of a shard of `counts` chunks, as for `Store.get`."""
    length = 16 * math.prod(counts) + 4 * len(layout.index_steps)
    return 0 if layout.index_at_start else -length, length


def decoded_index(data: Data, counts: Shape, layout: ChunkLayout) -> Array:
    """The offset and the length of each chunk, in an array of shape `(*counts, 2)`."""
    decoded = codecs.decode(layout.index_steps, data, 16 * math.prod(counts), _NO_WORK)
    return np.frombuffer(decoded, layout.index_type).reshape(*counts, 2)


class StoredChunks:
    """The chunks of one array. A shard whose index only the library can read counts as a chunk."""

    def __init__(self, keys: ChunkKeys, info: ArrayInfo, layout: ChunkLayout) -> None:
        self.keys, self._grid, self._info, self._layout = keys, keys.grid, info, layout
        self.in_shards = bool(info.shards and layout.index_type)
        self.largest = (info.chunks or ()) if self.in_shards else keys.grid.largest
        self._index = functools.lru_cache(CACHED_INDEXES)(self._read_index)

    def chunks_in(self, box: Box) -> Iterator[tuple[Shape, Box, Shape]]:
        """For each chunk that a box touches: its index, their common part, and its first point."""
        if not self.in_shards:
            return self._grid.objects_in(box)
        # Shard by shard, so that a box across many shards reads each index once.
        parts = (piece for _, piece, _ in self._grid.objects_in(box))
        return (chunk for piece in parts for chunk in chunks_in(piece, self.largest))

    def shape(self, index: Shape) -> Shape:
        """The extents of a chunk."""
        if self.in_shards or self._grid.is_regular:
            return self.largest
        return shape_of(self._grid.box(index))

    def get(self, index: Shape, limit: int) -> Data | None:
        """A chunk's bytes, or None if it was never written. No more than `limit` are read."""
        if not self.in_shards:
            data = self.keys.get_at_most(index, limit + 1)
            if data is not None and len(data) > limit:
                survey = self.keys.survey
                raise OversizedChunkError(survey.largest if survey else len(data), limit)
            return data
        shard, inner = self._place(index)
        table = self._index(shard)
        offset, length = (ABSENT, ABSENT) if table is None else table[inner].tolist()
        if offset == length == ABSENT:
            return None
        if length > limit:
            raise OversizedChunkError(length, limit)
        data = self.keys.get(shard, offset, length) if length else b""
        if data is None or len(data) != length:
            raise ValueError("its shard is shorter than its index says")
        return data

    def holds(self, box: Box) -> bool:
        """As `LazyArray.holds`."""
        if self.keys.store.remote or self.keys.are_all_stored:  # asking takes as long as reading
            return True
        return any(self.keys.get(i, 0, 1) is not None for i, _, _ in self._grid.objects_in(box))

    def boxes(self, label: str) -> Iterator[Box] | None:
        """As `LazyArray.stored_boxes`."""
        everything = whole(self._info.shape)
        object_bytes = math.prod(self._grid.largest) * self._info.dtype.itemsize
        look_inside = self.in_shards and object_bytes >= _LARGE_SHARD
        if self.keys.are_all_stored and not look_inside:
            return iter([everything])
        if (indexes := self.keys.stored()) is None:
            return None
        if look_inside:
            boxes = (box for shard in indexes for box in self._boxes_in(shard, label))
        else:
            boxes = (self._grid.box(index) for index in indexes)
        clipped = (overlap(box, everything) for box in boxes)
        return (box for box in clipped if all(side.start < side.stop for side in box))

    def _boxes_in(self, shard: Shape, label: str) -> Iterator[Box]:
        """The chunks that a shard holds, or the shard itself if it holds most of them."""
        with report_as_damaged(label, f"the index of shard {shard}"):
            table = self._index(shard)
        box = self._grid.box(shard)
        if table is None or 2 * (stored := (table != ABSENT).any(axis=-1)).sum() > stored.size:
            yield box
            return
        for number in np.flatnonzero(stored):
            inner = map(int, np.unravel_index(number, stored.shape))
            sides = zip(corner(box), inner, self.largest, strict=True)
            yield tuple(slice(at + n * size, at + (n + 1) * size) for at, n, size in sides)

    def _place(self, index: Shape) -> tuple[Shape, Shape]:
        """A chunk's shard, and its index within that shard."""
        grid, chunks = self._grid, self.largest
        if grid.is_regular:
            counts = [shard // chunk for shard, chunk in zip(grid.largest, chunks, strict=True)]
            shard, inner = zip(*map(divmod, index, counts), strict=True)
            return shard, inner
        shard = grid.index_at(tuple(n * size for n, size in zip(index, chunks, strict=True)))
        sides = zip(index, corner(grid.box(shard)), chunks, strict=True)
        return shard, tuple(n - start // size for n, start, size in sides)

    def _read_index(self, shard: Shape) -> Array | None:
        sides = zip(shape_of(self._grid.box(shard)), self.largest, strict=True)
        counts = tuple(extent // chunk for extent, chunk in sides)
        data = self.keys.get(shard, *index_range(counts, self._layout))
        return None if data is None else decoded_index(data, counts, self._layout)
