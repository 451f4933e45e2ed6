"""The uncompressed file between two passes.

The two passes' grids cut the array into cells. Each cell is stored whole, in the target's memory
order, and the cells of one first-pass block lie together. So the first pass writes from start to
end, and the second reads one long run for each cell.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tpose.core.access import Access, Reader, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, part, relative, shape_of, tiles, whole
from tpose.formats.contiguous import Extent
from tpose.formats.files import File
from tpose.planning.passes import Pass


class Scratch(Reader, Writer):
    """Written by the first pass and read by the second."""

    def __init__(self, file: File, first: Pass, second: Pass) -> None:
        self._file, self._first, self._second = file, first, second

    @property
    def access(self) -> Access:
        return self._second.source

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        for piece, extent, origin in self._cells(box):
            extent.read(relative(piece, origin), part(out, piece, corner(box)), work)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        for piece, extent, origin in self._cells(box):
            extent.write(relative(piece, origin), part(data, piece, corner(box)), work)

    def sync(self) -> None:
        self._file.sync()

    def _cells(self, box: Box) -> Iterator[tuple[Box, Extent, Shape]]:
        first, second, order = self._first, self._second, self.access.order
        everything = whole(first.shape)
        for in_block in tiles(box, first.block):
            block = _around(in_block, first.block, everything)
            for piece in tiles(in_block, second.block):
                cell = _around(piece, second.block, block)
                items = _before(block, everything, first.visit) + _before(cell, block, order)
                extent = Extent(self._file, items * first.itemsize, shape_of(cell), order)
                yield piece, extent, corner(cell)


def _around(box: Box, grid: Shape, within: Box) -> Box:
    """The cell of `grid` that holds `box`, cut to `within`."""
    starts = (side.start // size * size for side, size in zip(box, grid, strict=True))
    return tuple(
        slice(max(start, limit.start), min(start + size, limit.stop))
        for start, size, limit in zip(starts, grid, within, strict=True)
    )


def _before(tile: Box, outer: Box, order: Shape) -> int:
    """The items in all earlier tiles, when a grid's tiles are stored one after another."""
    own, full = ([shape_of(box)[axis] for axis in order] for box in (tile, outer))
    return sum(
        math.prod(own[:depth])
        * (tile[axis].start - outer[axis].start)
        * math.prod(full[depth + 1 :])
        for depth, axis in enumerate(order)
    )
