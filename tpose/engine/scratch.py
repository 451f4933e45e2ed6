"""The uncompressed file between two passes.

The blocks of the two passes cut the array into cells. Each cell is stored whole, in the target's
memory order, and the cells of one first-pass block lie together. So the first pass writes from
start to end, and the second reads one long run for each cell. Of a sparse source, only the blocks
that hold stored values are written, and the others read as fill.
"""

from __future__ import annotations

import bisect
import math
import operator
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import accumulate

import numpy as np

from tpose.arrays.contiguous import Extent
from tpose.core.access import Access, LazyArray, Workspace, Writer
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    cut_box,
    part,
    relative,
    shape_of,
    size_of,
    whole,
)
from tpose.core.frozen import frozen
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.engine.units import Partition, Units
from tpose.planning.passes import Pass
from tpose.storage.files import File

_CHECKSUM = 4  # bytes


@frozen
class ScratchContents:
    """The first-pass units that scratch holds, and the bytes of the item that fills the others."""

    units: Units
    fill: bytes

    def nbytes(self, first: Pass) -> int:
        """The room that these units take."""
        return Partition.of(first).items(self.units) * first.itemsize


class Scratch(LazyArray, Writer):
    """Written by the first pass and read by the second."""

    def __init__(
        self, file: File | None, folder: str, contents: ScratchContents, first: Pass, second: Pass
    ) -> None:
        self._file, self.folder, self._first, self._second = file, folder, first, second
        item = np.dtype(f"V{first.itemsize}")
        self.info = ArrayInfo(first.shape, item, (None,) * len(first.shape))
        self._contents, self._partition = contents, Partition.of(first)
        # One file holds the stored units back to back. For each run of consecutive units, this
        # lists how many items of earlier blocks are left out of the file.
        self._left_out: list[int] = []
        if file:
            edges = [0, *contents.units.edges[:-1]]
            starts = [self._start(self._partition.box(edge)) for edge in edges]
            self._left_out = list(accumulate(map(operator.sub, starts[1::2], starts[::2])))

    @classmethod
    @contextmanager
    def unnamed(cls, folder: str, contents: ScratchContents, *passes: Pass) -> Iterator[Scratch]:
        """Scratch in one unnamed file, which vanishes with the process."""
        with closing(File.temporary(folder)) as file:
            file.reserve(contents.nbytes(passes[0]))
            yield cls(file, folder, contents, *passes)

    @classmethod
    def in_folder(cls, folder: str, contents: ScratchContents, *passes: Pass) -> Scratch:
        """Scratch in one file for each first-pass block, for `--resume` and for Dask.

        Named files outlive a killed process, and no two hosts ever write to the same page.
        """
        return cls(None, folder, contents, *passes)

    @property
    def access(self) -> Access:
        return self._second.source

    def in_file(self) -> InFile | None:
        """Where both passes cut only the slowest axis, the cells lie as one plain array.

        A shuffle takes a few rows from each of very many cells, and compiled batches read those.
        """
        first, order = self._first, self.access.order
        blocks = first.block, self._second.block
        is_plain = all(block[n] == first.shape[n] for block in blocks for n in order[1:])
        is_whole = len(self._contents.units) == self._partition.count
        if not (self._file and first.source.batched and is_plain and is_whole):
            return None
        return Extent(self._file, 0, first.shape, order).in_file(first.itemsize)

    def seal(self, unit: int) -> None:
        """Append a checksum to the file of a finished first-pass unit, for `has` to check."""
        block = self._partition.box(unit)
        length = size_of(block) * self._first.itemsize
        with closing(self._open(block, os.O_RDWR)) as file:
            append_checksum(file, length)

    def has(self, unit: int) -> bool:
        """Whether the file of a first-pass unit is there, whole and undamaged."""
        block = self._partition.box(unit)
        length = size_of(block) * self._first.itemsize
        if not os.path.isfile(self._path(block)):
            return False
        with closing(self._open(block, os.O_RDONLY)) as file:
            is_whole = file.size() == length + _CHECKSUM
            return is_whole and file.read_at(length, _CHECKSUM) == _checksum(file, length)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        for in_block in cut_box(box, self._first.block):
            if self._partition.number(in_block) not in self._contents.units:
                fill = np.frombuffer(self._contents.fill, out.dtype)[0]
                part(out, in_block, corner(box))[...] = fill
                continue
            for piece, extent, origin in self._cells(in_block, os.O_RDONLY):
                extent.read(relative(piece, origin), part(out, piece, corner(box)), work)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        for in_block in cut_box(box, self._first.block):
            for piece, extent, origin in self._cells(in_block, os.O_WRONLY | os.O_CREAT):
                extent.write(relative(piece, origin), part(data, piece, corner(box)), work)

    def _start(self, block: Box) -> int:
        """The items in all blocks before this one."""
        return _before(block, whole(self._first.shape), self._first.visit)

    def _path(self, block: Box) -> str:
        return f"{self.folder}/{self._start(block)}"

    def _open(self, block: Box, flags: int) -> File:
        return File.open(self._path(block), flags, f"scratch in {self.folder}")

    def _cells(self, in_block: Box, flags: int) -> Iterator[tuple[Box, Extent, Shape]]:
        """For each cell that a part of one block touches: the overlap, the cell and its corner."""
        first, second, order = self._first, self._second, self.access.order
        block, start = _around(in_block, first.block, whole(first.shape)), 0
        if self._file:
            run = (
                bisect.bisect_right(self._contents.units.edges, self._partition.number(block)) // 2
            )
            start = self._start(block) - self._left_out[run]
        file = self._file or self._open(block, flags)
        for piece in cut_box(in_block, second.block):
            cell = _around(piece, second.block, block)
            offset = (start + _before(cell, block, order)) * first.itemsize
            yield piece, Extent(file, offset, shape_of(cell), order), corner(cell)
        if file is not self._file:
            file.close()


def append_checksum(file: File, length: int) -> None:
    """Write the checksum of a file's first `length` bytes after them."""
    file.write_at(length, _checksum(file, length))


def _checksum(file: File, length: int) -> bytes:
    """The CRC-32 of the first `length` bytes of a file."""
    import deflate

    memory, crc = memoryview(bytearray(min(length, MIB))), 0
    for offset in range(0, length, MIB):
        data = memory[: length - offset]
        file.read_runs(data, (offset,), len(data))
        crc = deflate.crc32(data, crc)
    return int(crc).to_bytes(_CHECKSUM, "little")


def _around(box: Box, step: Shape, within: Box) -> Box:
    """Round `box` outwards to multiples of `step`, and clip the result to `within`."""
    starts = (side.start // size * size for side, size in zip(box, step, strict=True))
    return tuple(
        slice(max(start, limit.start), min(start + size, limit.stop))
        for start, size, limit in zip(starts, step, within, strict=True)
    )


def _before(inner: Box, outer: Box, order: Shape) -> int:
    """The items that come before `inner`, if `outer` is stored box by box in `order`."""
    own, full = ([shape[axis] for axis in order] for shape in (shape_of(inner), shape_of(outer)))
    items = 0
    for depth, axis in enumerate(order):
        passed = inner[axis].start - outer[axis].start
        items += math.prod(own[:depth]) * passed * math.prod(full[depth + 1 :])
    return items
