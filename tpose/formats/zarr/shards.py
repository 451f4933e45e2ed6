"""Says where a chunk lies: it is an object of its own, or a part of a shard."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Iterator

import numpy as np

from tpose.arrays.batches import can_batch
from tpose.arrays.chunk_reader import Cell, ChunkIndex
from tpose.arrays.chunked import chunks_in
from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, corner, shape_of, whole
from tpose.core.damage import report_as_damaged
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.zarr.grid import overlap
from tpose.formats.zarr.keys import ChunkKeys
from tpose.formats.zarr.layout import ChunkLayout
from tpose.kernels.batch import KeyedFiles, Sharding
from tpose.storage import codecs, fetching
from tpose.storage.codecs import Data
from tpose.storage.fetching import Fetched, Objects, OversizedChunkError, Places

ABSENT = 2**64 - 1  # the offset and the length of a chunk that a shard does not hold
CACHED_INDEXES = 32
_BEYOND = 1 << 62  # an offset or a length that no shard reaches
_LARGE_SHARD = 64 * MIB  # below this, filling a shard's box costs little more than its index does
_NO_WORK = Workspace(np.copyto)  # checksums need no buffers


def per_shard(info: ArrayInfo) -> Shape:
    """The shape of a shard in chunks."""
    return tuple(map(operator.floordiv, info.shards or (), info.chunks or ()))


def index_range(counts: Shape, layout: ChunkLayout) -> tuple[int, int]:
    """The start and the length of the index of a shard of `counts` chunks, as for `Store.get`."""
    length = 16 * math.prod(counts) + 4 * len(layout.index_steps)
    return 0 if layout.index_at_start else -length, length


def decoded_index(data: Data, counts: Shape, layout: ChunkLayout) -> Array:
    """The offset and the length of each chunk, in an array of shape `(*counts, 2)`."""
    decoded = codecs.decode(layout.index_steps, data, 16 * math.prod(counts), _NO_WORK)
    return np.frombuffer(decoded, layout.index_type).reshape(*counts, 2)


class StoredChunks(ChunkIndex, Objects):
    """The chunks of one array. A shard whose index only the library can read counts as a chunk."""

    noun = "shard"

    def __init__(self, keys: ChunkKeys, info: ArrayInfo, layout: ChunkLayout, label: str) -> None:
        self.keys, self._grid, self._info, self._layout = keys, keys.grid, info, layout
        self.remote, self._label = keys.store.remote, label
        self.in_shards = bool(info.shards and layout.index_type)
        self.largest = (info.chunks or ()) if self.in_shards else keys.grid.largest
        self._cached_index = functools.lru_cache(CACHED_INDEXES)(self._read_index)
        self._lock_of = functools.lru_cache(4 * fetching.IN_FLIGHT)(lambda _: threading.Lock())

    def cells(self, box: Box, chunks: Shape = ()) -> Iterator[Cell]:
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

    def locate(self, indices: Array) -> Places:
        zeros = np.zeros(len(indices), np.int64)
        if not self.in_shards:
            return Places(indices, zeros, zeros + fetching.WHOLE, zeros)
        shards, inner = self._in_shards(indices)
        order = np.lexsort(shards.T) if shards.size else np.arange(len(shards))
        edges = np.flatnonzero(np.diff(shards[order], axis=0).any(axis=1)) + 1
        members = {tuple(shards[rows[0]].tolist()): rows for rows in np.split(order, edges)}
        found = np.full((len(indices), 2), fetching.ABSENT, np.int64)

        def look_up(shard: Shape) -> None:
            rows = members[shard]
            with report_as_damaged(self._label, f"chunk {tuple(indices[rows[0]].tolist())}"):
                table = self._index(shard)
            if table is not None:  # ABSENT becomes -1, which is `fetching.ABSENT`
                at = rows if len(members) > 1 else slice(None)
                found[at] = table[tuple(inner[at].T)]

        if self.remote:
            fetching.in_flight(look_up, list(members))
        else:
            for shard in members:
                look_up(shard)
        if found.min() < 0:
            is_absent = (found == fetching.ABSENT).all(axis=1, keepdims=True)
            found[(found < 0) & ~is_absent] = _BEYOND
        return Places(shards, found[:, 0], found[:, 1], zeros)

    def part(self, key: Shape, offset: int, length: int) -> Data:
        return self.keys.get(key, offset, length) or b""

    def whole(self, key: Shape, limit: int) -> Fetched | None:
        if (data := self.keys.get_at_most(key, limit + 1)) is None:
            return None
        if len(data) > limit:
            survey = self.keys.survey
            raise OversizedChunkError(survey.largest if survey else len(data), limit)
        return data, 0

    def suits_batches(self) -> bool:
        layout = self._layout
        if self.in_shards and not self.remote:  # the compiled program reads a local index itself
            is_usual = layout.index_type == "<u8" and len(layout.index_steps) <= 1
            if not (is_usual and can_batch(self._info, layout.index_steps)):
                return False
        return self._grid.is_regular and (self.remote or self.keys.are_local_files)

    def files(self) -> tuple[KeyedFiles, bool] | None:
        """None until the spelling of the keys is known, which takes a listing or a first chunk."""
        if (files := self.keys.files()) is None:
            return None
        if self.in_shards:
            at_start, has_checksum = self._layout.index_at_start, bool(self._layout.index_steps)
            files = files._replace(sharding=Sharding(per_shard(self._info), at_start, has_checksum))
        return files, self.keys.are_surely_absent

    def holds(self, box: Box) -> bool:
        if self.keys.store.remote or self.keys.are_all_stored:  # asking takes as long as reading
            return True
        return any(self.keys.get(i, 0, 1) is not None for i, _, _ in self._grid.objects_in(box))

    def stored_boxes(self) -> Iterator[Box] | None:
        everything = whole(self._info.shape)
        object_bytes = math.prod(self._grid.largest) * self._info.dtype.itemsize
        look_inside = self.in_shards and object_bytes >= _LARGE_SHARD
        if self.keys.are_all_stored and not look_inside:
            return iter([everything])
        if (indexes := self.keys.stored()) is None:
            return None
        if look_inside:
            boxes = (box for shard in indexes for box in self._boxes_in(shard))
        else:
            boxes = (self._grid.box(index) for index in indexes)
        clipped = (overlap(box, everything) for box in boxes)
        return (box for box in clipped if all(side.start < side.stop for side in box))

    def _boxes_in(self, shard: Shape) -> Iterator[Box]:
        """The chunks that a shard holds, or the shard itself if it holds most of them."""
        with report_as_damaged(self._label, f"the index of shard {shard}"):
            table = self._index(shard)
        box = self._grid.box(shard)
        if table is None or 2 * (stored := (table != ABSENT).any(axis=-1)).sum() > stored.size:
            yield box
            return
        for number in np.flatnonzero(stored):
            inner = map(int, np.unravel_index(number, stored.shape))
            sides = zip(corner(box), inner, self.largest, strict=True)
            yield tuple(slice(at + n * size, at + (n + 1) * size) for at, n, size in sides)

    def _in_shards(self, indices: Array) -> tuple[Array, Array]:
        """Each chunk's shard, and its index within that shard."""
        grid, chunks = self._grid, self.largest
        if grid.is_regular:
            return np.divmod(indices, per_shard(self._info))
        shards = [grid.index_at(point) for point in (indices * chunks).tolist()]
        starts = np.array([corner(grid.box(shard)) for shard in shards])
        return np.array(shards), indices - starts // chunks

    def _index(self, shard: Shape) -> Array | None:
        with self._lock_of(shard):  # so that threads which want one index fetch it once
            return self._cached_index(shard)

    def _read_index(self, shard: Shape) -> Array | None:
        sides = zip(shape_of(self._grid.box(shard)), self.largest, strict=True)
        counts = tuple(extent // chunk for extent, chunk in sides)
        data = self.keys.get(shard, *index_range(counts, self._layout))
        return None if data is None else decoded_index(data, counts, self._layout)
