"""Copies the awkward parts of a join to scratch, so that each is decoded once.

A store of time series has chunks like (lat 16, lon 16, time 3650), and the month that is added to
it has one map a chunk. The job's blocks suit the store, so every block would decode every map.
Instead the month is read once, in tiles of whole chunks. Each tile goes to a temporary file with
its axes in the store's order, from where any box of it is a few runs.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tpose.arrays.chunked import chunks_in
from tpose.arrays.contiguous import FileReader
from tpose.core.access import Access, LazyArray, Workspace, as_bytes, laid_out
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    cut_box,
    grown,
    part,
    relative,
    shape_of,
)
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import MIB
from tpose.storage.files import Appender, File

_TILE = 16 * MIB
_READ = 2 * MIB  # of a tile at a time, as a reader's own buffers are sized for


class TileFile:
    """The temporary file of one array. Its lock lets one tile at a time take memory."""

    def __init__(self, folder: str | None) -> None:
        self.lock, self._folder = threading.Lock(), folder
        self._tiles: Appender | None = None

    def add(self, values: Array) -> LazyArray:
        """Append a C-contiguous array."""
        self._tiles = self._tiles or Appender(File.temporary(self._folder))
        info = ArrayInfo(values.shape, values.dtype, (None,) * values.ndim)
        return FileReader(self._tiles.file, self._tiles.append(as_bytes(values)), info)

    @cached_property
    def second_opinion(self) -> TileFile:
        """The file for `--verify`, which reads the parts anew."""
        return TileFile(self._folder)


class ViaScratch(LazyArray):
    """`parts`, which are joined along `axis` and best read in multiples of `grain`."""

    def __init__(self, parts: LazyArray, grain: Shape, axis: int, file: TileFile) -> None:
        self.info, self._parts, self._file = parts.info, parts, file
        self._grain, self._axis, self._order = grain, axis, parts.access.order
        order, size = self._order, self.info.dtype.itemsize
        # Along the joined axis first, since the usual boxes are long there.
        growth = order if order[0] == axis else [*(each for each in order if each != axis), axis]
        self._tile = grown(grain, self.info.shape, growth, _TILE // size)
        self._step = grown(grain, self._tile, order, _READ // size)
        self._tile_bytes = math.prod(self._tile) * size
        self._stored: dict[Shape, LazyArray] = {}  # the tiles by their first point

    @property
    def access(self) -> Access:
        inner = self._parts.access
        return replace(inner, resident=inner.resident + self._tile_bytes)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        order = self._order
        for _, piece, origin in chunks_in(box, self._tile):
            own, into = relative(piece, origin), part(out, piece, corner(box)).transpose(order)
            self._tile_at(origin, work).read(tuple(own[axis] for axis in order), into, work)

    def _tile_at(self, origin: Shape, work: Workspace) -> LazyArray:
        """A tile with its axes in memory order. It is filled when it is first asked for."""
        with self._file.lock:
            if origin not in self._stored:
                sides = zip(origin, self._tile, self.info.shape, strict=True)
                box = tuple(slice(start, min(start + size, n)) for start, size, n in sides)
                buffer = np.empty(self._tile_bytes, np.uint8)
                values = laid_out(buffer, shape_of(box), opaque(self.info.dtype), self._order)
                for piece in cut_box(box, self._step, origin):
                    self._parts.read(piece, part(values, piece, origin), work)
                self._stored[origin] = self._file.add(values.transpose(self._order))
            return self._stored[origin]

    def second_opinion(self) -> LazyArray:
        parts = self._parts.second_opinion()
        return ViaScratch(parts, self._grain, self._axis, self._file.second_opinion)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._parts.stored_boxes()
