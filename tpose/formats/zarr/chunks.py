"""Writes the chunks and shards of one Zarr array, and says what reading or writing them costs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tpose.core.access import Access, Inventory, Workspace
from tpose.core.box import Array, Shape
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo
from tpose.core.sizes import ceil_div
from tpose.formats.zarr.layout import Layout
from tpose.formats.zarr.shards import ABSENT, CACHED_INDEXES
from tpose.storage import codecs
from tpose.storage.chunked import (
    ChunkWriter,
    chunked_access,
)
from tpose.storage.codecs import Data
from tpose.storage.files import File
from tpose.storage.stores import WritableStore

_WAITING, _LATENCY = 16, 0.03  # requests in flight to an object store, and the seconds of one
_NO_WORK = Workspace(np.copyto)  # checksums need no buffers

Keys = Callable[[Shape], str]


def store_access(info: ArrayInfo, layout: Layout, remote: bool, *, writing: bool = False) -> Access:
    """The costs of the fast road, with the store's own."""
    access = chunked_access(info, layout.steps or (), layout.order, writing=writing)
    if info.shards:
        index = 16 * math.prod(info.shards) // math.prod(info.chunks or ())
        shards = math.prod(
            ceil_div(n, size) for n, size in zip(info.shape, info.shards, strict=True)
        )
        # A thread holds an index, its bytes and their checksummed copy; a reader also keeps some.
        kept = min(shards, CACHED_INDEXES) * index
        access = replace(access, working=access.working + 3 * index, resident=kept)
    if not remote:
        return access
    return replace(
        access,
        waiting=_WAITING,
        call_cost=access.call_cost + _LATENCY / _WAITING,
        byte_cost=access.byte_cost + 5e-9,
        working=access.working + (12 << 20) * bool(info.shards),  # two parts of an upload
        resident=access.resident + (24 << 20),  # connections, and the client's threads
    )


def _place(index: Shape, info: ArrayInfo) -> tuple[Shape, Shape, Shape]:
    """A chunk's shard, its index there, and the shard's extents in chunks."""
    per = tuple(s // c for s, c in zip(info.shards or (), info.chunks or (), strict=True))
    shard, inner = zip(*map(divmod, index, per), strict=True)
    return shard, inner, per


@dataclass
class _Shard:
    """A shard that is being written: chunks in any order, then the index."""

    index: Array
    left: int
    file: File | None = None
    end: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class RawWriter(ChunkWriter):
    def __init__(
        self,
        store: WritableStore,
        keys: Keys,
        info: ArrayInfo,
        layout: Layout,
        kept: Inventory,
        *,
        sparse: bool,
    ) -> None:
        super().__init__(info, layout.steps or (), sparse=sparse)
        self._store, self._keys, self._layout = store, keys, layout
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

    def store(self, index: Shape, data: memoryview | None) -> None:
        if not self.info.shards:
            if data is not None:
                self._store.put(self._keys(index), data)
            return
        place, inner, per = _place(index, self.info)
        with self._lock:
            if place not in self._open:
                sides = zip(self.info.shape, self.chunks, place, per, strict=True)
                count = math.prod(min(p, ceil_div(n, size) - at * p) for n, size, at, p in sides)
                self._open[place] = _Shard(np.full((*per, 2), ABSENT, "<u8"), count)
            shard = self._open[place]
        with shard.lock:
            if data is not None:
                shard.file = shard.file or self._store.begin(self._keys(place))
                shard.file.write_at(shard.end, data)
                shard.index[inner] = shard.end, len(data)
                shard.end += len(data)
            shard.left -= 1
            if shard.left:
                return
        if shard.file:
            table = codecs.encode(self._layout.index_steps, shard.index.tobytes(), _NO_WORK)
            shard.file.write_at(shard.end, table)
            self._store.end(self._keys(place), shard.file)
        del self._open[place]

    def close(self) -> None:
        for shard in self._open.values():
            if shard.file:
                shard.file.close()
