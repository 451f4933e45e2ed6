"""Reads an HDF5 dataset through the library, or chunk by chunk with our own codecs."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from tpose.arrays.chunk_reader import Chunk, Chunked, ChunkIndex, Codec
from tpose.arrays.chunked import (
    fill_item,
    item_bytes,
)
from tpose.core.access import Access, LazyArray, View, Workspace
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    cut_box,
    cut_on_grid,
    part,
    shape_of,
)
from tpose.core.damage import report_as_damaged
from tpose.core.frozen import replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import KIB
from tpose.core.symptoms import Symptom
from tpose.formats.hdf5 import library, memory, stored_items
from tpose.formats.hdf5.chunk_index import DatasetChunks, chunk_grid
from tpose.formats.hdf5.chunk_index import chunk_start as chunk_start
from tpose.formats.hdf5.nodes import Hdf5Details, decoded
from tpose.formats.hdf5.references import detached, has_references
from tpose.kernels import batch
from tpose.storage.bytes import Bytes
from tpose.storage.codecs import Step
from tpose.storage.fetching import WHOLE, Fetched, OneFile, Places

# HDF5 keeps a selection of some kilobytes for every chunk that one call touches.
_CHUNKS_PER_CALL, _SELECTION = 128, 8 * KIB


def dataspaces(item: Any, box: Box) -> tuple[Any, Any]:
    """HDF5's selections of a box: in memory, and in the file."""
    if not box:
        return h5s.ALL, h5s.ALL
    stored = item.id.get_space()
    stored.select_hyperslab(corner(box), shape_of(box))
    return h5s.create_simple(shape_of(box)), stored


def reads_as_fill(item: Any, info: ArrayInfo) -> bool:
    """Whether the parts of a dataset that were never written read as `fill_item(info)`."""
    creation = item.id.get_create_plist()
    if info.dtype.hasobject and not info.is_text:
        return False
    if creation.get_fill_time() == h5d.FILL_TIME_NEVER:  # they read as zeros
        return not info.fill or (isinstance(info.fill, bytes) and not any(info.fill))
    return info.fill is not None or creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED


class LibraryReader(LazyArray):
    """Anything that h5py can read, one call at a time.

    `raw` asks for the stored bytes. `grain` is the shape of the chunks that the values come from.
    With `file`, the lengths of variable-length items are read from it instead of being sampled.
    A job sets `null_text`, which gives the item that stands for a null string.
    """

    null_text: Callable[[], str] | None = None

    def __init__(
        self,
        item: Any,
        info: ArrayInfo,
        label: str,
        grain: Shape | None,
        *,
        raw: bool,
        file: Bytes | None = None,
    ) -> None:
        self._item, self.info, self._label = item, info, label
        self._grain, self.raw, self._file = grain, raw, file
        self._finest = grain  # the smallest chunks, where there are several kinds

    @cached_property
    def access(self) -> Access:
        info, item_size, resident = self.info, 0, 0
        if info.dtype.hasobject and info.nbytes:
            measured = memory.item_memory(self._item, self._file) if self._file else None
            item_size, excess = measured or (item_bytes(self, info), 0)
            resident = excess + min(memory.HEAP_CACHE, item_size * math.prod(info.shape))
        working = 4 * math.prod(self._grain or ()) * max(item_size, info.dtype.itemsize)
        if self._grain:
            chunks = math.prod(chunk_grid(info.shape, self._grain))
            resident += min(chunks, _CHUNKS_PER_CALL) * _SELECTION + memory.index_cache(chunks)
        # These costs are high because h5py's lock lets only one thread read at a time.
        cost, call = (8e-9, 100e-6) if self._grain else (1e-9, 4e-6)
        return Access(
            info.order,
            cost,
            call,
            self._grain,
            working=working,
            resident=resident,
            item_bytes=item_size,
        )

    def stored_boxes(self) -> Iterable[Box] | None:
        creation = self._item.id.get_create_plist()
        in_one_run = creation.get_layout() == h5d.CONTIGUOUS and not creation.get_external_count()
        unwritten = in_one_run and not self._item.id.get_storage_size()
        return [] if unwritten and reads_as_fill(self._item, self.info) else None

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if out.size:
            for piece in self._calls(box):
                into = part(out, piece, corner(box))
                if self.raw and self.info.dtype.hasobject:
                    self._read_items(piece, into)
                else:
                    self._read(piece, into, work)

    def _calls(self, box: Box) -> Iterator[Box]:
        """The parts of a box that are each read with one call."""
        if not (chunks := self._finest):
            return iter([box])
        info = self.info
        is_filled = info.is_text or (info.dtype.hasobject and Hdf5Details.of(info).declares_fill)
        if is_filled and info.chunks:  # a read of an absent one fails, and gives the fill value
            return cut_box(box, chunks)
        return cut_on_grid(box, chunks, info.order, _CHUNKS_PER_CALL * math.prod(chunks))

    def _read_items(self, box: Box, out: Array) -> None:
        item, paths = self._item.id, Hdf5Details.of(self.info).paths
        kind, spaces = item.get_type(), dataspaces(self._item, box)

        def into(buffer: Array) -> None:
            try:
                library.call("H5Dread", item, kind, *spaces, library.DEFAULT, buffer)
            except OSError:
                item.read(*spaces, buffer, kind)  # h5py gives the cause
                raise

        with report_as_damaged(self._label, f"the data at {corner(box)}"):
            try:
                out[...] = stored_items.read(kind, out.shape, into, item, paths)
            except OSError as error:
                if not Symptom.NEEDS_TO_WRITE.shown_by(error):
                    raise
                out[...] = stored_items.fill_value(item, paths)

    def _read(self, box: Box, out: Array, work: Workspace) -> None:
        item, dtype = self._item, self.info.dtype
        with report_as_damaged(self._label, f"the data at {corner(box)}"):
            # Zeros, because the library leaves alone what a file never stored or filled.
            values = np.zeros(out.shape, dtype)
            kind = item.id.get_type() if self.raw else h5t.py_create(item.dtype)
            try:
                item.id.read(*dataspaces(item, box), values, kind)
            except OSError as error:
                if not self.info.is_text or not Symptom.NEEDS_TO_WRITE.shown_by(error):
                    raise
                out[...] = self.info.fill or ""
                return
        if not dtype.hasobject:
            work.copy(out, values.view(out.dtype))
        elif self.info.is_text:
            out[...] = np.frompyfunc(lambda text: decoded(text or ""), 1, 1)(values)
            if self.null_text and (out == "").any():
                with report_as_damaged(self._label, f"the data at {corner(box)}"):
                    nulls = stored_items.nulls(item.id, out.shape, dataspaces(item, box))
                if nulls.any():  # assigning the string itself would make a plain one of it
                    out[nulls] = np.fromiter([self.null_text()], object)
        elif has_references(item.id.get_type()):
            out[...] = detached(values, item.file, Hdf5Details.of(self.info).paths)
        else:
            out[...] = values


class Filters(Codec):
    """Decodes chunks on the calling thread, since h5py holds one lock while it decodes."""

    def __init__(self, item: Any, steps: list[Step], fallback: LibraryReader) -> None:
        super().__init__(fallback.info, steps)
        self._item, self._library = item, fallback
        # Unless the type is exact, only the library knows the stored form of the fill value.
        self.fills_absent = Hdf5Details.of(self.info).exact

    @cached_property
    def fill(self) -> Array:
        never = self._item.id.get_create_plist().get_fill_time() == h5d.FILL_TIME_NEVER
        return np.zeros((), opaque(self.info.dtype)) if never else fill_item(self.info)

    def limit(self) -> int:
        return sys.maxsize  # `DatasetChunks` has its own

    def decode(self, chunk: Chunk, out: Array, work: Workspace) -> None:
        if self._needs_library(chunk):
            self._library.read(chunk.piece, out, work)
        else:
            super().decode(chunk, out, work)

    def _needs_library(self, chunk: Chunk) -> bool:
        if chunk.data is None:
            return not self.fills_absent
        if not self.steps or len(chunk.data) != self.info.chunk_bytes:
            return False
        # A file may keep its edge chunks unfiltered, and neither the mask nor h5py says so.
        sides = zip(chunk.origin, self.info.chunks or (), self.info.shape, strict=True)
        return any(at + size > n for at, size, n in sides)


class FileChunks(OneFile, ChunkIndex):
    """A dataset's chunks in `file`.

    If they are `listed`, many threads read them at a time. Otherwise the library is asked for each,
    as if it were an object. `batches` make a listing in either case.
    """

    def __init__(self, file: Bytes, chunks: DatasetChunks, *, listed: bool, batches: bool) -> None:
        super().__init__(file)
        self._chunks, self._listed, self._batches = chunks, listed, batches
        self.makes_listing = listed or batches

    def locate(self, indices: Array) -> Places:
        if self._listed:
            return self._chunks.locate(indices)
        zeros = np.zeros(len(indices), np.int64)
        return Places(indices, zeros, zeros + WHOLE, zeros)

    def whole(self, key: Shape, limit: int) -> Fetched | None:
        return self._chunks.fetch(key)

    def suits_batches(self) -> bool:
        return self._batches

    def listing(self, batches: batch.Chunks) -> Array:
        return self._chunks.table(batches)


class ChunkedDataset(Chunked):
    """A chunked dataset, whose costs include the library's cache of its index."""

    def decoding_costs(self) -> Access:
        chunks = math.prod(chunk_grid(self.info.shape, self.info.chunks or ()))
        return replace(super().decoding_costs(), resident=memory.index_cache(chunks))


class JobReader(LazyArray):
    """A reader with what a job needs to know: its memory, and which chunks are stored.

    `resident` is added to the reader's own. `sparse` is the index of a dataset whose absent chunks
    read as fill. `library` gives the same dataset as h5py reads it.
    """

    def __init__(
        self,
        reader: LazyArray,
        resident: int,
        sparse: DatasetChunks | None,
        library: Callable[[], LazyArray],
    ) -> None:
        self._reader, self._resident, self._sparse = reader, resident, sparse
        self.info, self._library = reader.info, library

    @property
    def access(self) -> Access:
        inner = self._reader.access
        return replace(inner, resident=inner.resident + self._resident)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._reader.read(box, out, work)

    def second_opinion(self) -> LazyArray:
        return self._library()

    def strided(self, view: View) -> LazyArray | None:
        found = self._reader.strided(view)
        return found and JobReader(found, self._resident, None, found.second_opinion)

    def in_file(self) -> InFile | None:
        return self._reader.in_file()

    def prefetch(self, box: Box) -> None:
        self._reader.prefetch(box)

    def holds(self, box: Box) -> bool:
        return not (self._sparse and self._sparse.knows_places) or self._sparse.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        if self._sparse and self._sparse.knows_places:
            return self._sparse.boxes()
        return self._reader.stored_boxes()
