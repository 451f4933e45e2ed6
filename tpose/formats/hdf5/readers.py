"""The three roads to an HDF5 dataset's values: its bytes, its raw chunks, or the library."""

from __future__ import annotations

import bisect
import math
import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5s, h5t

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, Shape, corner, part, shape_of
from tpose.core.model import ArrayInfo, opaque
from tpose.formats.chunked import (
    ChunkReader,
    chunked_access,
    chunks_in,
    decoding,
    fill_item,
    item_bytes,
)
from tpose.formats.codecs import Data, Step
from tpose.formats.files import File
from tpose.formats.hdf5.nodes import decoded
from tpose.formats.hdf5.references import detached, has_references


def spaces(item: Any, box: Box) -> tuple[Any, Any]:
    """The selections in memory and in the file for a box."""
    if not box:
        return h5s.ALL, h5s.ALL
    stored = item.id.get_space()
    stored.select_hyperslab(corner(box), shape_of(box))
    return h5s.create_simple(shape_of(box)), stored


def chunk_start(index: Shape, chunks: Shape) -> Shape:
    """HDF5 knows a chunk by its first point."""
    return tuple([place * size for place, size in zip(index, chunks, strict=True)])


class _Stored(NamedTuple):
    """Where a chunk lies in the file."""

    offset: int
    size: int
    skipped: int  # a bit for each filter that was not applied


class LibraryReader(Reader):
    """Anything that h5py can read, one call at a time.

    `raw` asks for the stored bytes. `grain` is the shape of the chunks that the values come from.
    """

    def __init__(
        self, item: Any, info: ArrayInfo, label: str, grain: Shape | None, *, raw: bool
    ) -> None:
        self._item, self._info, self._label = item, info, label
        self._grain, self._raw = grain, raw

    @cached_property
    def access(self) -> Access:
        info, held = self._info, item_bytes(self, self._info)
        chunk = math.prod(self._grain or ()) * max(held, info.dtype.itemsize)
        # HDF5 has the file to itself, and the other threads wait.
        cost, call = (8e-9, 100e-6) if self._grain else (1e-9, 4e-6)
        return Access(info.order, cost, call, self._grain, working=4 * chunk, item_bytes=held)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if self._info.is_text and self._info.chunks:
            for _, piece, _ in chunks_in(box, self._info.chunks):
                self._read(piece, part(out, piece, corner(box)), work)
        elif out.size:
            self._read(box, out, work)

    def _read(self, box: Box, out: Array, work: Workspace) -> None:
        item, dtype = self._item, self._info.dtype
        with decoding(self._label, f"the data at {corner(box)}"):
            # Zeros, because the library leaves alone what a file never stored or filled.
            values = np.zeros(out.shape, dtype)
            kind = item.id.get_type() if self._raw else h5t.py_create(item.dtype)
            try:
                item.id.read(*spaces(item, box), values, kind)
            except OSError as error:
                # To fill a chunk of strings that was never written, HDF5 wants to write.
                if not self._info.is_text or "no write intent" not in str(error):
                    raise
                values[...] = self._info.fill
        if not dtype.hasobject:
            work.copy(out, values.view(out.dtype))
        elif self._info.is_text:
            out[...] = np.frompyfunc(lambda text: decoded(text or ""), 1, 1)(values)
        elif has_references(item.id.get_type()):
            out[...] = detached(values, item.file, self._info.origin.paths)
        else:
            out[...] = values


class RawChunkReader(ChunkReader):
    """Chunks straight from the file, since h5py holds one lock while it decodes."""

    def __init__(
        self,
        item: Any,
        info: ArrayInfo,
        file: File,
        steps: list[Step],
        library: LibraryReader,
        label: str,
    ) -> None:
        super().__init__(info, info.order, label)
        self._item, self._file, self._steps, self._library = item, file, steps, library
        self._grid = [-(-n // size) for n, size in zip(info.shape, self.chunks, strict=True)]
        self._lock = threading.Lock()
        self._table: tuple[Sequence[int], ...] | None = None

    @property
    def access(self) -> Access:
        listing = 80 * self._item.id.get_num_chunks()  # four numbers a chunk, sorted once
        return replace(chunked_access(self.info, self._steps), resident=listing)

    def holds(self, box: Box) -> bool:
        stored = any(self._find(index) for index, _, _ in chunks_in(box, self.chunks))
        return stored or bool(self.absent() != fill_item(self.info))

    def stored(self, index: Shape) -> tuple[Data, Sequence[Step]] | None:
        if not (found := self._find(index)):
            return None
        return self._file.read_at(found.offset, found.size), self._applied(found.skipped)

    def _applied(self, skipped: int) -> list[Step]:
        return [step for bit, step in enumerate(self._steps) if not skipped >> bit & 1]

    def absent(self) -> Array:
        return self._absent

    @cached_property
    def _absent(self) -> Array:
        never = self._item.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
        return np.zeros((), opaque(self.info.dtype)) if never else fill_item(self.info)

    def read_chunk(
        self, index: Shape, piece: Box, origin: Shape, out: Array, work: Workspace
    ) -> None:
        if self._needs_library(index, origin):
            self._library.read(piece, out, work)
        else:
            super().read_chunk(index, piece, origin, out, work)

    def _needs_library(self, index: Shape, origin: Shape) -> bool:
        if (found := self._find(index)) is None:
            return not self.info.origin.exact  # then only the library knows the fill's stored form
        # A file may keep its edge chunks unfiltered, and neither the mask nor h5py says so.
        if not self._steps or found.size != self.info.chunk_bytes:
            return False
        sides = zip(origin, self.chunks, self.info.shape, strict=True)
        return any(start + size > extent for start, size, extent in sides)

    def _number(self, index: Sequence[int]) -> int:
        number = 0
        for place, count in zip(index, self._grid, strict=True):
            number = number * count + place
        return number

    def _find(self, index: Shape) -> _Stored | None:
        with self._lock, decoding(self.label, "its list of chunks"):
            self._table = self._table or self._list()
        numbers, offsets, sizes, masks = self._table
        at = bisect.bisect_left(numbers, number := self._number(index))
        found = at < len(numbers) and numbers[at] == number
        return _Stored(offsets[at], sizes[at], masks[at]) if found else None

    def _list(self) -> tuple[Sequence[int], ...]:
        """Four columns, sorted by the first: each stored chunk's number, offset, size and mask."""
        rows = array("q")

        def note(chunk: Any) -> None:
            index = [at // size for at, size in zip(chunk.chunk_offset, self.chunks, strict=True)]
            if all(place < count for place, count in zip(index, self._grid, strict=True)):
                rows.extend((self._number(index), chunk.byte_offset, chunk.size, chunk.filter_mask))

        self._item.id.chunk_iter(note)
        table = np.array(rows).reshape(-1, 4)
        del rows[:]
        order = table[:, 0].argsort()
        return tuple(table[order, column].data for column in range(4))


class AskingChunkReader(RawChunkReader):
    """The same, asking the library for each raw chunk. Every chunk must be there."""

    def _find(self, index: Shape) -> _Stored:
        return _Stored(0, self.info.chunk_bytes, 0)  # so that edge chunks take the library's road

    def stored(self, index: Shape) -> tuple[Data, Sequence[Step]]:
        skipped, data = self._item.id.read_direct_chunk(chunk_start(index, self.chunks))
        return data, self._applied(skipped)


class PaddedReader(Reader):
    """A netCDF variable that is shorter than its unlimited dimension, which reads as fill."""

    def __init__(self, reader: Reader, stored: Shape, info: ArrayInfo) -> None:
        self._reader, self._stored, self._info = reader, stored, info

    @property
    def access(self) -> Access:
        return self._reader.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        out[...] = fill_item(self._info)
        inside = tuple(
            slice(s.start, min(s.stop, n)) for s, n in zip(box, self._stored, strict=True)
        )
        if min(shape_of(inside)) > 0:
            self._reader.read(inside, part(out, inside, corner(box)), work)
