"""Which chunks of a dataset are stored, and where.

HDF5 finds one chunk quickly only by reading it. Counting or listing chunks walks the whole index,
so a job does that once, and a view never does.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import math
import threading
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5d
from h5py._objects import phil

from tpose.arrays.chunk_reader import chunk_numbers
from tpose.core.box import Array, Box, Shape
from tpose.core.damage import report_as_damaged
from tpose.core.sizes import KIB, ceil_div
from tpose.core.symptoms import Symptom
from tpose.formats.hdf5.datatypes import is_pointer, nested_types
from tpose.kernels.batch import Chunks
from tpose.kernels.batch.libraries import functions_in
from tpose.storage.fetching import ABSENT, Fetched, Places

_LISTED_CHUNK = 80  # bytes of memory: four numbers, and their copies while they are sorted


def chunk_start(index: Shape, chunks: Shape) -> Shape:
    """A chunk's first point, by which HDF5 addresses it."""
    return tuple([place * size for place, size in zip(index, chunks, strict=True)])


def chunk_grid(shape: Shape, chunks: Shape) -> Shape:
    """How many chunks lie along each axis."""
    return tuple([ceil_div(extent, size) for extent, size in zip(shape, chunks, strict=True)])


def listing_is_right(limits: Sequence[int | None], file: Any) -> bool:
    """Whether HDF5 lists the chunks of a dataset with this `maxshape` without a known fault."""
    # With one unlimited axis that is not the first, HDF5 2.0 may list the wrong places.
    misplaced = limits.count(None) == 1 and limits[0] is not None
    # Before 2.0, the addresses are wrong in a file that has a user block.
    misaddressed = h5py.version.hdf5_version_tuple < (2, 0) and file.userblock_size
    return not misplaced and not misaddressed


class DatasetChunks:
    """The chunks of the h5py dataset `item`, which messages call `label`."""

    def __init__(self, item: Any, label: str) -> None:
        self._item, self._label = item, label
        self._shape, self._chunks = item.shape, item.chunks
        self._grid = chunk_grid(self._shape, self._chunks)
        stored = item.id.get_type()
        # A pointer in memory is a heap address of twice its size in the file.
        itemsize = stored.get_size() * (2 if any(map(is_pointer, nested_types(stored))) else 1)
        # No filter doubles the size of a chunk, so what is larger is refused before it is read.
        self._largest = 2 * math.prod(self._chunks) * itemsize + 64 * KIB
        self._lock = threading.Lock()
        self._table: Array | None = None
        self._listed_columns: tuple[Sequence[int], ...] | None = None

    @cached_property
    def count(self) -> int:
        """The number of stored chunks."""
        with report_as_damaged(self._label, "its list of chunks"):
            return int(self._item.id.get_num_chunks())

    @property
    def is_sparse(self) -> bool:
        """Whether some chunks were never written."""
        return self.count < math.prod(self._grid)

    @property
    def listing_bytes(self) -> int:
        """The memory that `locate`, `holds` and `boxes` need."""
        return _LISTED_CHUNK * self.count

    @cached_property
    def can_find(self) -> bool:
        """Whether HDF5 lists the true places and addresses of this dataset's chunks."""
        return self._can_list and listing_is_right(self._item.maxshape, self._item.file)

    @cached_property
    def knows_places(self) -> bool:
        """Whether `holds` and `boxes` can be used.

        If HDF5's listing may be wrong (see `can_find`), each listed chunk is looked up to confirm
        it.
        """
        if self.can_find or not self._can_list:
            return self.can_find
        numbers = self._columns()[0]
        complete = len(np.unique(numbers)) == self.count
        return complete and all(self._is_stored(self._index(number)) for number in numbers)

    @property
    def _can_list(self) -> bool:
        return hasattr(self._item.id, "chunk_iter") and math.prod(self._shape) < 2**63

    def locate(self, indices: Array) -> Places:
        """As `ChunkIndex.locate`, from the listing."""
        table, numbers = self.table(), chunk_numbers(indices, self._grid)
        # NumPy's own search would first copy the column, which is not contiguous.
        at = map(functools.partial(bisect.bisect_left, self._columns()[0]), numbers.tolist())
        if not len(table):
            table = np.full((1, 4), ABSENT)
        rows = table.take(list(at), 0, mode="clip")
        rows[rows[:, 0] != numbers, 2] = ABSENT
        return Places(indices[:, :0], *rows.T[1:])

    def fetch(self, index: Shape) -> Fetched | None:
        """A chunk's bytes and skipped filters, without a listing; None if it was never written."""
        try:
            return self._read(index, np.empty(self._largest, np.uint8))
        except ValueError:  # the buffer is too small
            raise ValueError(f"it takes more than {self._largest} bytes in the file") from None

    def holds(self, box: Box) -> bool:
        """Whether any stored chunk touches a box."""
        first = [side.start // size for side, size in zip(box, self._chunks, strict=True)]
        last = [(side.stop - 1) // size for side, size in zip(box, self._chunks, strict=True)]
        numbers = self._columns()[0]
        low = bisect.bisect_left(numbers, self._number(first))
        found = np.asarray(numbers[low : bisect.bisect_right(numbers, self._number(last))])
        for count, start, end in zip(self._grid[::-1], first[::-1], last[::-1], strict=True):
            found, place = np.divmod(found, count)
            found = found[(start <= place) & (place <= end)]
        return bool(found.size)

    def boxes(self) -> Iterator[Box]:
        """The part of the array that each stored chunk holds."""
        for number in self._columns()[0]:
            start = chunk_start(self._index(number), self._chunks)
            sides = zip(start, self._chunks, self._shape, strict=True)
            yield tuple([slice(at, min(at + size, extent)) for at, size, extent in sides])

    def check_sizes(self) -> None:
        """Refuse a chunk that is far larger than it can be, which HDF5 would read in full."""
        if self._can_list:
            with report_as_damaged(self._label, "its list of chunks"):
                self._item.id.chunk_iter(lambda c: self._check_size(c.chunk_offset, c.size))

    def _check_size(self, start: Shape, size: int) -> None:
        if size > self._largest:
            raise ValueError(
                f"the chunk at {start} takes {size} bytes in the file, far more than its values can"
            )

    def _is_stored(self, index: Shape) -> bool:
        try:
            return self._read(index, np.empty(1, np.uint8)) is not None
        except ValueError:  # the chunk is there, and the buffer is too small for it
            return True

    def _read(self, index: Shape, buffer: Array) -> Fetched | None:
        if self._is_empty:  # HDF5 then reports a random size
            return None
        try:
            with phil:  # before 3.16, h5py makes this call without its lock
                skipped, data = self._item.id.read_direct_chunk(
                    chunk_start(index, self._chunks), out=buffer
                )
        except (RuntimeError, OSError) as error:
            if Symptom.CHUNK_NOT_STORED.shown_by(error):
                return None
            raise
        return data, skipped

    @cached_property
    def _is_empty(self) -> bool:
        if hasattr(self._item.id, "chunk_iter"):
            return not self._item.id.chunk_iter(lambda _: True)  # stops at the first chunk
        return not self.count

    def _number(self, index: Sequence[int]) -> int:
        number = 0
        for place, count in zip(index, self._grid, strict=True):
            number = number * count + place
        return number

    def _index(self, number: int) -> Shape:
        places = []
        for count in reversed(self._grid):
            number, place = divmod(number, count)
            places.append(place)
        return tuple(reversed(places))

    def _columns(self) -> tuple[Sequence[int], ...]:
        """The four columns of `table`, whose items are Python's integers."""
        if self._listed_columns is None:
            self._listed_columns = tuple(column.data for column in self.table().T)
        return self._listed_columns

    def table(self, batches: Chunks | None = None) -> Array:
        """Each stored chunk's number, offset, size and mask, in rows that are sorted by number.

        With `batches`, compiled code makes the listing, which is ten times as fast.
        """
        if self._table is None:
            with self._lock, report_as_damaged(self._label, "its list of chunks"):
                if self._table is None:
                    table = self._list_compiled(batches) if batches else None
                    self._table = self._checked(self._list() if table is None else table)
        return self._table

    def _list_compiled(self, batches: Chunks) -> Array | None:
        found = functions_in(h5d.__name__, ("H5Dchunk_iter",))
        if found is None:
            return None
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)
        walk, default_transfer = signature(found["H5Dchunk_iter"]), 0
        with phil:  # HDF5 is not thread-safe, and this is the lock that h5py takes
            iterate = functools.partial(walk, self._item.id.id, default_transfer)
            return batches.list_with(iterate, self.count)

    def _list(self) -> Array:
        rows = array("q")

        def note(chunk: Any) -> None:
            index = [at // size for at, size in zip(chunk.chunk_offset, self._chunks, strict=True)]
            if all(place < count for place, count in zip(index, self._grid, strict=True)):
                rows.extend((self._number(index), chunk.byte_offset, chunk.size, chunk.filter_mask))

        self._item.id.chunk_iter(note)
        return np.array(rows).reshape(-1, 4)

    def _checked(self, table: Array) -> Array:
        """Sort a table by chunk number, and refuse a chunk that is far larger than it can be."""
        numbers, _, sizes, _ = table.view(np.uint64).T
        if len(table) and sizes[at := sizes.argmax()] > self._largest:
            start = chunk_start(self._index(int(numbers[at])), self._chunks)
            self._check_size(start, int(sizes[at]))
        return table if (numbers[:-1] < numbers[1:]).all() else table[numbers.argsort()]
