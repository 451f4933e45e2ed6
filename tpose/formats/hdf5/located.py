"""Two fast paths to a dataset's values, for a join of many small files.

Opening and describing an HDF5 file takes longer than reading a small dataset from it. So a join
notes where the bytes of each dataset lie, and later reads them without the library.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np
from h5py import h5s

from tpose.arrays.chunk_reader import Chunked, Codec, ListedChunks
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box
from tpose.core.damage import report_as_damaged
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, MIB
from tpose.formats.base import Located
from tpose.formats.file_source import ByteRun
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.chunk_index import chunk_grid, listing_is_right
from tpose.formats.hdf5.nodes import Hdf5Details
from tpose.storage.bytes import Bytes
from tpose.storage.codecs import Step
from tpose.storage.fetching import OneFile
from tpose.storage.inflation import largest_encoding

_SMALL = 64 * KIB
# Many small chunks are read faster in batches, which repays opening the file again.
_FEW_CHUNKS, _MOST_CHUNKS = 64, 1 << 16
_PLACE = struct.Struct("qq")  # a chunk's offset and size


def _is_ordinary(info: ArrayInfo) -> bool:
    """Whether an array holds numbers that are all stored, unconverted, in this very file."""
    details = Hdf5Details.of(info)
    is_whole = details.shape == info.shape and info.nbytes > 0 and not details.is_elsewhere
    return is_whole and details.exact and info.dtype.kind in "biufc"


def locate(info: ArrayInfo) -> Located | None:
    """Where an array's bytes lie, or None if it takes one of the readers that use the library."""
    if not _is_ordinary(info):
        return None
    details = Hdf5Details.of(info)
    identifier = details.identifier()
    if info.chunks:
        places = _chunk_places(identifier, info, details)
        return _LocatedChunks(_shared(details.pipeline), places) if places else None
    offset = identifier.get_offset()  # None for compact storage
    is_stored = offset is not None and identifier.get_storage_size() == info.nbytes
    return ByteRun(offset) if is_stored else None


def _chunk_places(identifier: Any, info: ArrayInfo, details: Hdf5Details) -> bytes | None:
    """The place of each chunk in C order, if all are stored and have passed all filters."""
    chunks, pipeline = info.chunks or (), details.pipeline
    grid = chunk_grid(info.shape, chunks)
    count = math.prod(grid)
    if count > (_MOST_CHUNKS if info.chunk_bytes >= _SMALL else _FEW_CHUNKS):
        return None
    if _steps(pipeline, info.dtype.itemsize) is None or not hasattr(identifier, "chunk_iter"):
        return None
    if not listing_is_right(info.limits or info.shape, details.file):
        return None
    found: list[Any] = []

    def note(chunk: Any) -> bool | None:
        found.append(chunk)
        return len(found) > count or None  # True ends the listing

    identifier.chunk_iter(note)
    found.sort()  # by their first field, which is the chunk's first point
    starts = (
        [tuple(np.multiply(index, chunks)) for index in np.ndindex(grid)] if count > 1 else None
    )
    if [chunk.chunk_offset for chunk in found] != (starts or [(0,) * info.ndim]):
        return None
    has_edges = any(extent % size for extent, size in zip(info.shape, chunks, strict=True))
    for chunk in found:
        # A file may keep its edge chunks unfiltered, and only the library knows if it does.
        is_doubtful = pipeline and has_edges and chunk.size == info.chunk_bytes
        is_usual = 0 < chunk.size <= largest_encoding(info.chunk_bytes)
        if chunk.filter_mask or is_doubtful or not is_usual:
            return None
    return b"".join([_PLACE.pack(chunk.byte_offset, chunk.size) for chunk in found])


@functools.lru_cache(maxsize=64)
def _shared(pipeline: tuple[filters.Filter, ...]) -> tuple[filters.Filter, ...]:
    """One object for equal pipelines, which thousands of parts then refer to."""
    return pipeline


@functools.lru_cache(maxsize=64)
def _steps(pipeline: tuple[filters.Filter, ...], itemsize: int) -> list[Step] | None:
    return filters.steps(list(pipeline), itemsize)


@frozen
class _LocatedChunks(Located):
    pipeline: tuple[filters.Filter, ...]
    places: bytes

    @property
    def memory(self) -> int:
        return 320 + len(self.places)

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        steps = _steps(self.pipeline, info.dtype.itemsize) or []
        offsets, lengths = np.frombuffer(self.places, np.int64).reshape(-1, 2).T
        counts = chunk_grid(info.shape, info.chunks or ())
        index = ListedChunks(counts, offsets, lengths, batches=False)
        return Chunked(OneFile(file), index, Codec(info, steps), file.label)


def small_reader(info: ArrayInfo, label: str) -> LazyArray | None:
    """A reader through the library that needs no preparation, if the array is small."""
    if max(info.nbytes, info.chunk_bytes) > _SMALL or not _is_ordinary(info):
        return None
    details = Hdf5Details.of(info)
    if info.chunks and math.prod(chunk_grid(info.shape, info.chunks)) > _FEW_CHUNKS:
        return None
    if _steps(details.pipeline, info.dtype.itemsize) is None:
        return None
    if not all(filters.available(each.id) for each in details.pipeline):
        return None
    identifier = details.identifier()
    return _SmallReader(identifier, info, label) if identifier.get_storage_size() < MIB else None


class _SmallReader(LazyArray):
    def __init__(self, identifier: Any, info: ArrayInfo, label: str) -> None:
        self._identifier, self.info, self._label = identifier, info, label

    @property
    def access(self) -> Access:
        return Access(self.info.order, 8e-9, 50e-6, self.info.chunks, working=4 * _SMALL)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        # Zeros, because the library leaves alone what a file never stored or filled.
        values = np.zeros(self.info.shape, out.dtype)
        with report_as_damaged(self._label, "its data"):
            self._identifier.read(h5s.ALL, h5s.ALL, values, self._identifier.get_type())
        out[...] = values[box]
