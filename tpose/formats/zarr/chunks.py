"""Writes the chunks and shards of one Zarr array, and says what reading or writing them costs."""

from __future__ import annotations

import math
import operator
import threading
from dataclasses import dataclass, field

import numpy as np

from tpose.arrays.batches import BatchWriter
from tpose.arrays.chunked import chunked_access, chunks_in
from tpose.core.access import Access, Inventory, Workspace, as_bytes
from tpose.core.box import Array, Box, Shape, corner, cut_box, part
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, join
from tpose.core.sizes import ceil_div
from tpose.formats.zarr.layout import ChunkLayout
from tpose.formats.zarr.shards import CACHED_INDEXES, per_shard
from tpose.formats.zarr.spelling import Spell, standard_spellings
from tpose.kernels.batch import Encoded, KeyedFiles
from tpose.storage import codecs
from tpose.storage.bytes import behind_network
from tpose.storage.codecs import Data
from tpose.storage.files import File
from tpose.storage.stores import WritableStore

_NO_WORK = Workspace(np.copyto)  # checksums need no buffers


def store_access(
    info: ArrayInfo, layout: ChunkLayout, remote: bool, *, writing: bool = False
) -> Access:
    """The costs of an array's codecs, plus those of shard indexes and of a network."""
    access = chunked_access(info, layout.steps or (), layout.order, writing=writing)
    if info.shards:
        index = 16 * math.prod(info.shards) // math.prod(info.chunks or ())
        shards = math.prod(
            ceil_div(n, size) for n, size in zip(info.shape, info.shards, strict=True)
        )
        # A thread holds an index, its bytes and their checksummed copy; a reader also keeps some.
        kept = min(shards, CACHED_INDEXES) * index
        access = replace(access, working=access.working + 3 * index, resident=kept)
    access = replace(access, apart=not info.shards)
    if not remote:
        return access
    upload = (12 << 20) * bool(info.shards)  # two parts of it
    return behind_network(replace(access, working=access.working + upload))


@dataclass
class _Shard:
    """A shard that is being written: chunks in any order, then the index."""

    index: Array
    left: int  # chunks that have not been stored or left out yet
    file: File | None = None
    end: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class RawWriter(BatchWriter):
    """Writes the array whose objects lie in `folder`, under the keys that `spell` gives."""

    def __init__(
        self,
        store: WritableStore,
        folder: str,
        spell: Spell,
        info: ArrayInfo,
        layout: ChunkLayout,
        kept: Inventory,
    ) -> None:
        super().__init__(info, layout.steps or (), sparse=info.fill is not None)
        self._store, self._folder, self._spell, self._layout = store, folder, spell, layout
        self._per_shard = per_shard(info)
        self._open: dict[Shape, _Shard] = {}
        self._lock, self._kept = threading.Lock(), kept

    def inventory(self, file_length: int | None) -> Inventory:
        return self._kept

    def serialised(self, chunk: Array) -> Data:
        if not chunk.dtype.hasobject:
            return super().serialised(chunk)
        from numcodecs import VLenBytes, VLenUTF8

        try:
            return (VLenUTF8 if self.info.is_text else VLenBytes)().encode(chunk.ravel())
        except UnicodeError:
            raise TposeError(
                "the array holds strings that are not UTF-8, which Zarr cannot hold.",
                "Write HDF5 instead.",
            ) from None

    def chunk_files(self) -> KeyedFiles | None:
        ndim = self.info.ndim
        spelling = standard_spellings(ndim).get(self._spell(tuple(range(ndim))))
        if self.info.shards or spelling is None:
            return None
        return spelling.files(self._store, self._folder)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        if not self.info.shards:
            super().write(box, data, work)
            return
        for piece in cut_box(box, self.info.shards):  # so that a batch belongs to one shard
            super().write(piece, part(data, piece, corner(box)), work)

    def store(self, index: Shape, data: memoryview | None) -> None:
        if self.info.shards:
            place = np.array((-1, -1) if data is None else (0, len(data)))
            self._add_to_shard(index, data, place.reshape(*[1] * len(index), 2))
        elif data is not None:
            self._store.put(self._key(index), data)

    def store_batch(self, box: Box, encoded: Encoded) -> None:
        if self.info.shards:
            first = tuple(map(operator.floordiv, corner(box), self.chunks))
            self._add_to_shard(first, encoded.data, encoded.places)
            return
        for (index, _, _), data in zip(chunks_in(box, self.chunks), encoded.chunks(), strict=True):
            self.store(index, data)

    def _add_to_shard(self, first: Shape, data: memoryview | None, places: Array) -> None:
        """Append a box of chunks, whose first has the index `first`. See `Encoded`."""
        number, within = zip(*map(divmod, first, self._per_shard), strict=True)
        shard = self._shard(number)
        if data:
            with shard.lock:
                file = shard.file = shard.file or self._store.begin(self._key(number))
                start, shard.end = shard.end, shard.end + len(data)
            file.write_at(start, data)
            offsets = places[..., 0]
            np.add(offsets, start, out=offsets, where=offsets >= 0)
            shard.index[tuple(map(slice, within, map(operator.add, within, places.shape)))] = places
        with shard.lock:
            shard.left -= places.size // 2
            if shard.left:
                return
        if shard.file:
            table = codecs.encode(self._layout.index_steps, as_bytes(shard.index), _NO_WORK)
            shard.file.write_at(shard.end, table)
            self._store.end(self._key(number), shard.file)
        del self._open[number]

    def _shard(self, number: Shape) -> _Shard:
        with self._lock:
            if number not in self._open:
                sides = zip(self.info.shape, self.chunks, number, self._per_shard, strict=True)
                count = math.prod(min(p, ceil_div(n, size) - at * p) for n, size, at, p in sides)
                # In two's complement, -1 is the number with which an index marks an absent chunk.
                self._open[number] = _Shard(np.full((*self._per_shard, 2), -1, "<i8"), count)
            return self._open[number]

    def _key(self, index: Shape) -> str:
        return join(self._folder, self._spell(index))

    def close(self) -> None:
        for shard in self._open.values():
            if shard.file:
                shard.file.close()
