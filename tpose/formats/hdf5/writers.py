"""Writes a chunked or variable-length dataset, as raw chunks or through the library."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5t

from tpose.arrays.batches import BatchWriter
from tpose.arrays.chunked import chunks_in, fill_item, is_all
from tpose.core.access import Inventory, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, part
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB
from tpose.formats.hdf5 import library, stored_items
from tpose.formats.hdf5.chunk_log import ChunkLog
from tpose.formats.hdf5.disk import Disk
from tpose.formats.hdf5.nodes import Hdf5Details, encoded
from tpose.formats.hdf5.readers import chunk_start, dataspaces
from tpose.formats.hdf5.references import Linker
from tpose.formats.key_set import KeySet
from tpose.kernels.batch import Encoded
from tpose.storage.codecs import Step


def can_skip_fill(info: ArrayInfo) -> bool:
    """Whether all-fill chunks can be left out, which needs the stored bytes of the fill value."""
    details = Hdf5Details.find(info)
    return not info.dtype.hasobject and (details is None or details.exact)


class _Logged(Inventory):
    """The chunks that a log held when it was replayed."""

    def __init__(self, chunks: Shape, indices: KeySet) -> None:
        self._chunks, self._indices = chunks, indices

    def has(self, box: Box) -> bool:
        return all(index in self._indices for index, _, _ in chunks_in(box, self._chunks))


class RawChunkWriter(BatchWriter):
    """Hands HDF5 encoded chunks. It starts with those in `log`, and adds its own to it."""

    def __init__(
        self, item: Any, info: ArrayInfo, steps: list[Step], disk: Disk, log: ChunkLog | None
    ) -> None:
        super().__init__(info, steps, sparse=can_skip_fill(info))
        self._item, self._disk, self._name, self._log = item.id, disk, str(item.name), log
        self._logged = _Logged(self.chunks, KeySet(self._replay(log) if log else ()))

    def _replay(self, log: ChunkLog) -> Iterator[Shape]:
        # No codec doubles a chunk's size, apart from a header on a tiny chunk.
        for index, data in log.replay(2 * self.info.chunk_bytes + 64 * KIB):
            if data:
                self._put(index, data)
            yield index

    def inventory(self, file_length: int | None) -> Inventory:
        return self._logged

    def store(self, index: Shape, data: memoryview | None) -> None:
        if data is not None:
            self._put(index, data)
        if self._log:
            self._log.add([(index, data)])

    def store_batch(self, box: Box, encoded: Encoded) -> None:
        sides = zip(box, self.chunks, strict=True)
        starts = itertools.product(*[range(side.start, side.stop, size) for side, size in sides])
        chunks, write = encoded.chunks(), self._item.write_direct_chunk
        # HDF5 takes one chunk a call. One thread at a time makes all its calls, and the others
        # go on encoding instead of queueing at h5py's lock for each chunk.
        with self._disk.checked(self._name), self._disk.gathering():
            for start, data in zip(starts, chunks, strict=True):
                if data is not None:
                    write(start, data)
        if self._log:
            indexes = (index for index, _, _ in chunks_in(box, self.chunks))
            self._log.add(zip(indexes, chunks, strict=True))

    def _put(self, index: Shape, data: bytes | memoryview) -> None:
        with self._disk.checked(self._name), self._disk.gathering():
            self._item.write_direct_chunk(chunk_start(index, self.chunks), data)

    def close(self) -> None:
        if self._log:
            self._log.close()


class LibraryWriter(Writer):
    """Anything that h5py can write, one call at a time."""

    def __init__(self, item: Any, info: ArrayInfo, disk: Disk, linker: Linker) -> None:
        self._item, self._info, self._disk, self._linker = item, info, disk, linker
        self._name = str(item.name)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        with self._disk.checked(self._name):
            if self._info.is_text:
                self._write_text(box, data)
            elif self._info.dtype.hasobject:
                self._write_items(box, list(data.flat))
            else:
                self._write_bytes(box, data, work)

    def _write_items(self, box: Box, items: list[stored_items.StoredItem]) -> None:
        item, kind = self._item, self._item.id.get_type()
        with stored_items.packed(kind, items, self._linker, self._name) as buffer:
            library.call("H5Dwrite", item.id, kind, *dataspaces(item, box), library.DEFAULT, buffer)

    def _write_text(self, box: Box, data: Array) -> None:
        item = self._item
        if any("\0" in text for text in data.flat):
            raise TposeError(
                f"{self._name} has a string with a NUL in it, which HDF5 cannot hold.",
                "Write Zarr instead.",
            )
        if any(text is stored_items.NULL for text in data.flat):  # h5py cannot write one
            self._write_items(box, list(map(stored_items.of_text, data.flat)))
            return
        values = np.empty(data.shape, item.dtype)
        values[...] = np.frompyfunc(encoded, 1, 1)(data)
        item.id.write(*dataspaces(item, box), values, h5t.py_create(item.dtype))

    def _write_bytes(self, box: Box, data: Array, work: Workspace) -> None:
        item, info = self._item, self._info
        for _, piece, _ in chunks_in(box, info.chunks or info.shape):
            values = work.contiguous("chunk", part(data, piece, corner(box)))
            if not (can_skip_fill(info) and is_all(values, fill_item(info))):
                item.id.write(*dataspaces(item, piece), values, item.id.get_type())
