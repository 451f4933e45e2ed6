"""Reads and writes the chunks and shards of one Zarr array."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, Shape, corner
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo
from tpose.formats import codecs
from tpose.formats.chunked import (
    ChunkReader,
    ChunkWriter,
    chunked_access,
    chunks_in,
    decoding,
    fill_item,
    item_bytes,
)
from tpose.formats.codecs import Data, Step
from tpose.formats.files import File
from tpose.formats.zarr.layout import Layout
from tpose.formats.zarr.stores import Store, WritableStore

_ABSENT = 2**64 - 1
_WAITING, _LATENCY = 16, 0.03  # requests in flight to an object store, and the seconds of one
_INDEXES = 32  # shard indexes that a reader keeps
_NO_WORK = Workspace(np.copyto)  # checksums need no buffers

Keys = Callable[[Shape], str]


def store_access(info: ArrayInfo, layout: Layout, remote: bool, *, writing: bool = False) -> Access:
    """The costs of the fast road, with the store's own."""
    access = chunked_access(info, layout.steps or (), layout.order, writing=writing)
    per_shard = math.prod(info.shards) // math.prod(info.chunks or ()) if info.shards else 0
    access = replace(access, resident=_INDEXES * 16 * per_shard)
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


class RawReader(ChunkReader):
    """zarr-python spends most of a millisecond on each chunk, so common ones are decoded here."""

    def __init__(
        self, store: Store, keys: Keys, info: ArrayInfo, layout: Layout, label: str
    ) -> None:
        super().__init__(info, layout.order, label)
        self._store, self._keys, self._layout = store, keys, layout
        self._index = functools.lru_cache(_INDEXES)(self._read_index)

    @property
    def access(self) -> Access:
        return store_access(self.info, self._layout, self._store.remote)

    def absent(self) -> Array:
        return fill_item(self.info)

    def holds(self, box: Box) -> bool:
        if self._store.remote:  # asking would take as long as reading
            return True
        keys = (self._keys(i) for i, _, _ in chunks_in(box, self.info.shards or self.chunks))
        return any(self._store.get(key, 0, 1) is not None for key in keys)

    def stored(self, index: Shape) -> tuple[Data, Sequence[Step]] | None:
        if not self.info.shards:
            data = self._store.get(self._keys(index))
            return None if data is None else (data, self._layout.steps or ())
        shard, inner, per = _place(index, self.info)
        table = self._index(shard, per)
        offset, length = (_ABSENT, _ABSENT) if table is None else table[inner].tolist()
        if offset == length == _ABSENT:
            return None
        data = self._store.get(self._keys(shard), offset, length)
        if data is None or len(data) != length:
            raise ValueError("its shard is shorter than its index says")
        return data, self._layout.steps or ()

    def _read_index(self, shard: Shape, per: Shape) -> Array | None:
        size, steps = 16 * math.prod(per), self._layout.index_steps
        length = size + 4 * len(steps)
        data = self._store.get(
            self._keys(shard), 0 if self._layout.index_at_start else -length, length
        )
        if data is None:
            return None
        return np.frombuffer(codecs.decode(steps, data, size, _NO_WORK), "<u8").reshape(*per, 2)


class LibraryReader(Reader):
    """Anything that zarr-python can read."""

    def __init__(
        self, array: Any, info: ArrayInfo, layout: Layout, store: Store, label: str
    ) -> None:
        self._array, self._info, self._label = array, info, label
        self._access = store_access(info, replace(layout, order=info.order), store.remote)
        self._access = replace(self._access, chunks=info.chunks)

    @functools.cached_property
    def access(self) -> Access:
        info, held = self._info, item_bytes(self, self._info)
        chunk = math.prod(info.chunks or ()) * max(held, info.dtype.itemsize)
        return replace(
            self._access,
            call_cost=self._access.call_cost + 500e-6,
            byte_cost=self._access.byte_cost + 3e-9,
            working=5 * chunk + (8 << 20),
            item_bytes=held,
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with decoding(self._label, f"the chunks at {corner(box)}"):
            values = self._array[box]
        if out.dtype.hasobject:
            out[...] = values
        else:  # the library has swapped the bytes of a big-endian array in Zarr 3
            work.copy(out, np.asarray(values, self._info.dtype).view(out.dtype))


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
        self, store: WritableStore, keys: Keys, info: ArrayInfo, layout: Layout, *, sparse: bool
    ) -> None:
        super().__init__(info, layout.steps or (), sparse=sparse)
        self._store, self._keys, self._layout = store, keys, layout
        self._open: dict[Shape, _Shard] = {}
        self._lock = threading.Lock()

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
                count = math.prod(min(p, -(-n // size) - at * p) for n, size, at, p in sides)
                self._open[place] = _Shard(np.full((*per, 2), _ABSENT, "<u8"), count)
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
