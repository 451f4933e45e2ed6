"""Compares a finished target with its source, with code that shares little with the engine's.

Usually a box is loaded from each side, and the two are compared. But if the source's chunks are
(1, 4000, 4000) and the target's are (4000, 1, 4000), every box that fits in memory cuts through
thousands of chunks, and each would be decoded thousands of times. Then each side is read once, in
boxes of its own. The two grids cut the array into cells, and the cells' digests are compared.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray, Workspace, as_bytes
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    cut_box,
    cut_on_grid,
    grown,
    part,
    shape_of,
    size_of,
    slab,
)
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.options import VERIFY
from tpose.core.sizes import MIB, ceil_div
from tpose.engine.units import Partition, Units
from tpose.kernels import reference
from tpose.planning import costs

_PIECE = 4 * MIB  # bytes that a library is asked for in one call
# The most chunks in one call, since the libraries allocate kilobytes for each chunk.
_PIECE_CHUNKS = 256
CACHED_BYTES = MIB // 4  # bytes that stay in the cache, whatever their strides
# With little memory, a chunk is loaded in about this many parts, and decoded again for each.
_PARTS = 4
_LIBRARY_COPIES = 5  # copies of a chunk that h5py or zarr-python holds while decoding it
_LIBRARY_BUFFERS = 16 * MIB  # the most that a reader's `working` sets aside for large calls
DIGEST_BYTE, _DIGEST_CELL = 3e-9, 60e-6  # seconds a byte and a cell, for both sides together


def least_memory(shape: Shape, itemsize: int, source: Access, target_chunks: Shape | None) -> int:
    """The memory with which `first_difference` decodes no chunk more than a few times.

    Buffers for large calls do not count, since with little memory the calls are small.
    """
    if 0 in shape:
        return 0
    item_memory = max(itemsize, source.item_bytes)
    chunks = [math.prod(each or ()) * item_memory for each in (source.chunks, target_chunks)]
    working = max(source.working - _LIBRARY_BUFFERS, _LIBRARY_COPIES * chunks[1])
    return source.resident + working + 3 * max(item_memory, max(chunks) // _PARTS)


def first_difference(
    source: LazyArray,
    target: LazyArray,
    shape: Shape,
    dtype: np.dtype[Any],
    permutation: Permutation,
    memory: int,
    watch: Callable[[int], None],
    stored: Callable[[], Iterable[Box] | None],
) -> Shape | None:
    """The target's index of an item that differs, or None if all are equal.

    `stored` lists boxes, in the source's axes, outside which both sides hold only their fill.
    """
    if 0 in shape or dtype.itemsize == 0:
        return None
    sides = _Side.of(source, Permutation(range(len(shape)))), _Side.of(target, permutation)
    ends = [side.access for side in sides]
    item_memory = max(dtype.itemsize, *(end.item_bytes for end in ends))
    spare = memory - max(end.working for end in ends) - sum(end.resident for end in ends)
    chunk = max(math.prod(map(min, end.chunks or (), shape)) for end in ends)
    # Each side has a box, and the third is room for what the allocator keeps.
    items = max(spare // (3 * item_memory), ceil_div(chunk, _PARTS), CACHED_BYTES // item_memory, 1)
    boxes = stored() if math.prod(shape) > items else None
    sparse = boxes is not None and 2 * sum(map(size_of, boxes)) < math.prod(shape)
    if sparse:
        items = min(items, chunk)  # larger boxes would hold mostly fill
    work = Workspace(reference.copy)
    comparison = _Comparison(
        *sides, shape, dtype, item_memory, work, stored if sparse else lambda: None
    )

    common = _common_box(ends, shape, items)
    own = [_own_box(end, shape, items) for end in ends]
    directly = sum(costs.storage_cost(shape, common, end, item_memory) for end in ends)
    by_digests = (
        sum(
            costs.storage_cost(shape, box, end, item_memory)
            for box, end in zip(own, ends, strict=True)
        )
        + costs.cells(shape, *own) * _DIGEST_CELL
        + math.prod(shape) * item_memory * DIGEST_BYTE
    )
    suspects: Iterable[Box]
    if by_digests < directly and not dtype.hasobject:
        suspects = comparison.boxes_with_other_digests(own[0], own[1], watch)
    else:
        suspects = comparison.boxes(common, watch)
    return next((i for box in suspects if (i := comparison.difference(box)) is not None), None)


@frozen
class _Side:
    """The source or the target, seen in the source's axes."""

    reader: LazyArray
    permutation: Permutation  # from the source's axes to the reader's
    access: Access

    @classmethod
    def of(cls, reader: LazyArray, permutation: Permutation) -> _Side:
        own = reader.access
        order = tuple(permutation[axis] for axis in own.order)
        chunks = permutation.inverse().apply(own.chunks) if own.chunks else None
        return cls(reader, permutation, replace(own, order=order, chunks=chunks, shards=None))

    def load(self, box: Box, slot: str, dtype: np.dtype[Any], work: Workspace) -> Array:
        """Read a box into the workspace's buffer `slot`, in pieces of a few MiB."""
        access = self.access
        values = work.array(slot, shape_of(box), dtype, access.order)
        items = max(1, _PIECE // max(dtype.itemsize, access.item_bytes))
        if access.chunks:
            items = min(items, _PIECE_CHUNKS * math.prod(access.chunks))
        for piece in cut_on_grid(box, access.chunks or (1,) * len(box), access.order, items):
            out = part(values, piece, corner(box)).transpose(self.permutation.axes)
            self.reader.read(self.permutation.apply(piece), out, work)
        return values


@frozen
class _Comparison:
    """Finds where two arrays differ. Boxes and shapes are in the source's axes."""

    source: _Side
    target: _Side
    shape: Shape
    dtype: np.dtype[Any]
    item_memory: int  # the memory that an item takes
    work: Workspace
    stored: Callable[[], Iterable[Box] | None]

    def difference(self, box: Box) -> Shape | None:
        """The target's index of an item in `box` that differs."""
        expected = self.source.load(box, "source", self.dtype, self.work)
        found = self.target.load(box, "target", self.dtype, self.work)
        for piece in self._pieces(box):
            wanted = self._packed(part(expected, piece, corner(box)), "expected")
            stored = self._packed(part(found, piece, corner(box)), "found")
            if (index := _differs(wanted, stored)) is not None:
                origin = self.target.permutation.apply(corner(piece))
                return tuple(start + int(i) for start, i in zip(origin, index, strict=True))
        return None

    def boxes(self, step: Shape, watch: Callable[[int], None]) -> Iterator[Box]:
        """Every box that holds stored values, and one that holds only fill."""
        partition, units = self._select(step, self.target)
        for box in map(partition.box, units):
            yield box
            watch(size_of(box) * self.dtype.itemsize)
        yield from self._sample_of_fill(partition, units, watch)

    def boxes_with_other_digests(
        self, source_step: Shape, target_step: Shape, watch: Callable[[int], None]
    ) -> Iterator[Box]:
        """Yield the target's boxes whose digests differ from the source's, and one box of fill.

        For each box of the target, the digests of its cells in the source are added up, and those
        of its cells in the target are subtracted. A box that is right comes to 0.
        """
        sources, source_units = self._select(source_step, self.source)
        targets, target_units = self._select(target_step, self.target)
        sums = dict.fromkeys(target_units, 0)
        nbytes = targets.items(target_units) * self.dtype.itemsize
        loads = len(source_units) + len(target_units)
        share, remainder = divmod(nbytes, max(1, loads))  # of the progress, for each box
        for box in map(sources.box, source_units):
            values = self.source.load(box, "source", self.dtype, self.work)
            for cell in cut_box(box, target_step):
                if (number := targets.number(cell)) in sums:
                    sums[number] += self._digest(cell, part(values, cell, corner(box)))
            watch(share)
        for number in sums:
            box = targets.box(number)
            values = self.target.load(box, "target", self.dtype, self.work)
            for cell in cut_box(box, source_step):
                if sources.number(cell) in source_units:
                    sums[number] -= self._digest(cell, part(values, cell, corner(box)))
            if sums[number]:
                yield box  # the caller asks for no more boxes once it has found the item
                raise TposeError(
                    f"{VERIFY} read the same place twice, and got other values the second time.",
                    "Check the disk and the memory, and start again.",
                )
            watch(share)
        watch(remainder)
        yield from self._sample_of_fill(targets, target_units, watch)

    def _select(self, step: Shape, side: _Side) -> tuple[Partition, Units]:
        partition, boxes = Partition(self.shape, step, side.access.order), self.stored()
        return partition, partition.every() if boxes is None else partition.touching(boxes)

    def _sample_of_fill(
        self, partition: Partition, units: Units, watch: Callable[[int], None]
    ) -> Iterator[Box]:
        """Yield one item that neither side stores, which shows whether the fill values agree."""
        for number in itertools.islice(units.missing(partition.count), 1):
            yield tuple(slice(start, start + 1) for start in corner(partition.box(number)))
            watch((math.prod(self.shape) - partition.items(units)) * self.dtype.itemsize)

    def _digest(self, cell: Box, values: Array) -> int:
        digest = hashlib.sha256(repr(corner(cell)).encode())
        for piece in self._pieces(cell):
            digest.update(as_bytes(self._packed(part(values, piece, corner(cell)), "found")))
        return int.from_bytes(digest.digest())

    def _pieces(self, box: Box) -> Iterator[Box]:
        return cut_box(box, _cube(shape_of(box), CACHED_BYTES // self.item_memory), corner(box))

    def _packed(self, values: Array, slot: str) -> Array:
        """Copy values into a contiguous buffer, in the target's order of axes."""
        return self.work.contiguous(slot, values.transpose(self.target.permutation.axes))


def _own_box(end: Access, shape: Shape, items: int) -> Shape:
    """The shape, of at most `items`, that one side reads best: whole chunks, or a part of one."""
    chunk = tuple(map(min, end.chunks or (1,) * len(shape), shape))
    if math.prod(chunk) > items:
        return slab(chunk, end.order, items)
    return grown(chunk, shape, end.order, items)


def _common_box(ends: Sequence[Access], shape: Shape, items: int) -> Shape:
    """A shape to read from both sides, found by doubling each side's runs in turn.

    The job's own plan is not used, so that a fault in that plan is not repeated here.
    """
    source, target = ends
    box = _own_box(target, shape, min(items, math.prod(target.chunks or ())))
    source_chunk = map(min, source.chunks or box, shape)
    for limit in (tuple(map(max, box, source_chunk)), shape):
        while True:
            before = box
            for end in ends:
                box = grown(box, limit, end.order, min(items, 2 * math.prod(box)))
            if box == before:
                break
    return box


def _cube(shape: Shape, items: int) -> Shape:
    """Halve the longest side of a shape until the shape has at most `items`."""
    sides = list(shape)
    while math.prod(sides) > max(1, items):
        longest = sides.index(max(sides))
        sides[longest] = ceil_div(sides[longest], 2)
    return tuple(sides)


def _differs(expected: Array, found: Array) -> tuple[Any, ...] | None:
    """The index of the first item that differs, or None."""
    if expected.dtype.hasobject:
        equal = np.array(list(map(_same, expected.flat, found.flat)))
    else:
        equal = (expected == found).reshape(-1)  # opaque items, so by bytes
    return None if equal.all() else np.unravel_index(equal.argmin(), expected.shape)


def _same(first: Any, second: Any) -> bool:
    """Whether two variable-length items are equal: text, sequences, or records that hold them."""
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, str | bytes):
        return bool(first == second)
    if isinstance(first, np.ndarray) and first.dtype.hasobject:
        return _same(tuple(first.astype(object).flat), tuple(second.astype(object).flat))
    if isinstance(first, np.ndarray | np.generic | float | complex):  # a NaN equals nothing
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return bool(first == second)
