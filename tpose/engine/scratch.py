"""The uncompressed file between two passes.

The two passes' grids cut the array into cells. Each cell is stored whole, in the target's memory
order, and the cells of one first-pass block lie together. So the first pass writes from start to
end, and the second reads one long run for each cell.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace, Writer
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    part,
    relative,
    shape_of,
    size_of,
    tiles,
    whole,
)
from tpose.core.model import opaque
from tpose.core.permutation import Permutation
from tpose.engine.scheduler import Route
from tpose.formats.contiguous import Extent
from tpose.formats.files import File
from tpose.planning.passes import Pass


class Scratch(Reader, Writer):
    """Written by the first pass and read by the second."""

    def __init__(self, file: File | None, folder: str, first: Pass, second: Pass) -> None:
        self._file, self._folder, self._first, self._second = file, folder, first, second

    @classmethod
    @contextmanager
    def unnamed(cls, folder: str, *passes: Pass) -> Iterator[Scratch]:
        """One file, which vanishes with the process."""
        with closing(File.temporary(folder)) as file:
            file.reserve(math.prod(passes[0].shape) * passes[0].itemsize)
            yield cls(file, folder, *passes)

    @classmethod
    def in_folder(cls, folder: str, *passes: Pass) -> Scratch:
        """A file for each first-pass block: it outlives a kill, and no two hosts share a page."""
        return cls(None, folder, *passes)

    @property
    def access(self) -> Access:
        return self._second.source

    def has(self, unit: int) -> bool:
        """Whether the file of a first-pass unit is there."""
        block = self._first.unit_box(unit)
        try:
            return os.path.getsize(self._path(block)) == size_of(block) * self._first.itemsize
        except OSError:
            return False

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        for piece, extent, origin in self._cells(box, os.O_RDONLY):
            extent.read(relative(piece, origin), part(out, piece, corner(box)), work)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        for piece, extent, origin in self._cells(box, os.O_WRONLY | os.O_CREAT):
            extent.write(relative(piece, origin), part(data, piece, corner(box)), work)

    def _path(self, block: Box) -> str:
        return f"{self._folder}/{_before(block, whole(self._first.shape), self._first.visit)}"

    def _cells(self, box: Box, flags: int) -> Iterator[tuple[Box, Extent, Shape]]:
        first, second, order = self._first, self._second, self.access.order
        everything = whole(first.shape)
        for in_block in tiles(box, first.block):
            block = _around(in_block, first.block, everything)
            start = _before(block, everything, first.visit) if self._file else 0
            file = self._file or File.open(self._path(block), flags, f"scratch in {self._folder}")
            for piece in tiles(in_block, second.block):
                cell = _around(piece, second.block, block)
                offset = (start + _before(cell, block, order)) * first.itemsize
                yield piece, Extent(file, offset, shape_of(cell), order), corner(cell)
            if file is not self._file:
                file.close()


def route_for(
    index: int,
    reader: Reader,
    writer: Writer,
    scratch: Scratch | None,
    permutation: Permutation,
    dtype: np.dtype[Any],
) -> Route:
    """The two ends of an array's first or second pass."""
    if scratch and index == 0:
        return Route(reader, scratch, Permutation(range(len(permutation))), opaque(dtype))
    return Route(scratch or reader, writer, permutation, opaque(dtype))


def _around(box: Box, grid: Shape, within: Box) -> Box:
    """The cell of `grid` that holds `box`, cut to `within`."""
    starts = (side.start // size * size for side, size in zip(box, grid, strict=True))
    return tuple(
        slice(max(start, limit.start), min(start + size, limit.stop))
        for start, size, limit in zip(starts, grid, within, strict=True)
    )


def _before(tile: Box, outer: Box, order: Shape) -> int:
    """The items in all earlier tiles, when a grid's tiles are stored one after another."""
    own, full = ([shape[axis] for axis in order] for shape in (shape_of(tile), shape_of(outer)))
    items = 0
    for depth, axis in enumerate(order):
        passed = tile[axis].start - outer[axis].start
        items += math.prod(own[:depth]) * passed * math.prod(full[depth + 1 :])
    return items
