"""Copies the awkward parts of a join to scratch, so that each is decoded once.

A store of time series has chunks like (lat 16, lon 16, time 3650), and the month that is added to
it has one map a chunk. The job's blocks suit the store, so every block would decode every map.
Instead the month is read once, in tiles of whole chunks. Each tile goes to a temporary file with
its axes in the store's order, from where any box of it is a few runs.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from tpose.arrays.contiguous import FileReader
from tpose.core.access import Access, Reader, Workspace, as_bytes, laid_out
from tpose.core.box import Array, Box, Shape, corner, cut_box, grown, part, relative, shape_of
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import MIB
from tpose.storage.files import File

_TILE = 16 * MIB
_READ = 2 * MIB  # of a tile at a time, as a reader's own buffers are sized for


class StagedParts:
    """The temporary file of one array, which is filled as its tiles are first asked for."""

    def __init__(
        self, reader: Reader, dtype: np.dtype[Any], order: Shape, folder: str | None
    ) -> None:
        self.reader, self.order, self._dtype, self._folder = reader, order, opaque(dtype), folder
        self.memory = 0  # of the tile that is being filled
        self._lock = threading.Lock()
        self._file: File | None = None
        self._length = 0
        self._tiles: dict[Shape, Reader] = {}  # by their first point

    def stretch(self, box: Box, grain: Shape, axis: int) -> Reader:
        """A reader of the parts in `box`, which are read in multiples of `grain`."""
        shape, size = shape_of(box), self._dtype.itemsize
        order = [*(each for each in self.order if each != axis), axis]
        # Along the joined axis first, since the usual boxes are long there.
        tile = grown(grain, shape, order if self.order[0] != axis else self.order, _TILE // size)
        self.memory = max(self.memory, int(np.prod(tile)) * size)
        return _Stretch(self, box, tile, grown(grain, tile, self.order, _READ // size))

    def tile(self, box: Box, step: Shape, work: Workspace) -> Reader:
        """A reader of a tile, whose axes are in `order`. It is filled in boxes of `step`."""
        with self._lock:
            if corner(box) not in self._tiles:
                buffer = np.empty(self.memory, np.uint8)
                values = laid_out(buffer, shape_of(box), self._dtype, self.order)
                for piece in cut_box(box, step, corner(box)):
                    self.reader.read(piece, part(values, piece, corner(box)), work)
                stored = values.transpose(self.order)
                self._file = self._file or File.temporary(self._folder)
                self._file.write_at(self._length, as_bytes(stored))
                info = ArrayInfo(stored.shape, self._dtype, (None,) * stored.ndim)
                self._tiles[corner(box)] = FileReader(self._file, self._length, info)
                self._length += stored.nbytes
            return self._tiles[corner(box)]


@frozen
class _Stretch(Reader):
    staged: StagedParts
    box: Box
    tile: Shape
    step: Shape

    @property
    def access(self) -> Access:
        return self.staged.reader.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        order = self.staged.order
        for piece in cut_box(box, self.tile, corner(self.box)):
            tile = self._tile_around(piece)
            own = relative(piece, corner(tile))
            into = part(out, piece, corner(box)).transpose(order)
            self.staged.tile(tile, self.step, work).read(tuple(own[a] for a in order), into, work)

    def _tile_around(self, piece: Box) -> Box:
        sides = []
        for side, outer, size in zip(piece, self.box, self.tile, strict=True):
            start = side.start - (side.start - outer.start) % size
            sides.append(slice(start, min(start + size, outer.stop)))
        return tuple(sides)
