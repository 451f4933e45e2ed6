"""Merges the permuted parts of an `AxisMap` into the target's axes.

Usually the writer is wrapped, and blocks are boxes of the parts. Such a block must hold whole
chunks of the target. If chunks of 1009 lie on an axis merged from (5000, 1000), the smallest such
box is (1009, 1000), and may not fit in memory. Then the reader is wrapped instead, and blocks are
boxes of the target.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tpose.arrays.indexed import grain
from tpose.axes.axis_map import AxisMap
from tpose.core.access import Access, Inventory, Reader, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, flat_boxes, part, shape_of, whole
from tpose.core.frozen import frozen
from tpose.core.sizes import ceil_div

_LONGEST_SPREAD = 1 << 21  # items
_MOST_READS = 32  # of one stored chunk; beyond that, a larger cap or other chunks are the remedy


@frozen
class Merge:
    """For each target axis, the lengths of its parts."""

    lengths: tuple[Shape, ...]

    @classmethod
    def of(cls, axes: AxisMap, shape: Shape) -> Merge:
        """The merge that a map does to a stored array of this shape."""
        lengths = axes.parts_shape(shape)
        return cls(tuple(tuple(lengths[n] for n in parts) for parts in axes.target_parts))

    @property
    def parts_shape(self) -> Shape:
        """The shape of the parts, in the target's order."""
        return tuple(itertools.chain(*self.lengths))

    def parts_order(self, order: Shape) -> Shape:
        """How the parts lie in memory, if the target's axes lie in `order`."""
        starts = [0, *itertools.accumulate(map(len, self.lengths))]
        return tuple(n for axis in order for n in range(starts[axis], starts[axis + 1]))

    def access(self, target: Access) -> Access:
        """How the target is written, in terms of the parts."""
        chunks = self._grain(target.chunks) if target.chunks else None
        shards = self._grain(target.shards) if target.shards else None
        if chunks and shards:
            shards = tuple(ceil_div(s, c) * c for s, c in zip(shards, chunks, strict=True))
        return replace(target, order=self.parts_order(target.order), chunks=chunks, shards=shards)

    def _grain(self, chunks: Shape) -> Shape:
        return tuple(itertools.chain(*map(grain, self.lengths, chunks)))

    def target_boxes(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Cut a box of the parts into pieces that are also boxes of the target.

        Each piece is given twice: in the axes of the parts, then in those of the target.
        """
        sides = iter(box)
        rows = [list(_rows(tuple(itertools.islice(sides, len(n))), n)) for n in self.lengths]
        for cell in itertools.product(*rows):
            yield tuple(itertools.chain(*(own for own, _ in cell))), tuple(row for _, row in cell)

    def part_boxes(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Cut a box of the target into pieces that are also boxes of the parts, given likewise."""
        cuts = [
            [(own, _span(own, lengths)) for own in flat_boxes(side.start, side.stop, lengths)]
            for side, lengths in zip(box, self.lengths, strict=True)
        ]
        for cell in itertools.product(*cuts):
            yield tuple(itertools.chain(*(own for own, _ in cell))), tuple(row for _, row in cell)

    def around(self, box: Box) -> Box:
        """The smallest box of the target that holds a box of the parts."""
        sides = iter(box)
        return tuple(_span(tuple(itertools.islice(sides, len(n))), n) for n in self.lengths)


def _span(box: Box, lengths: Shape) -> slice:
    """From the first to the last position that a box of one axis's parts has on that axis."""
    first = last = 0
    for side, length in zip(box, lengths, strict=True):
        first, last = first * length + side.start, last * length + side.stop - 1
    return slice(first, last + 1)


def _rows(box: Box, lengths: Shape) -> Iterator[tuple[Box, slice]]:
    """The unbroken runs that a box of one axis's parts has on that axis."""
    partial = [depth for depth, n in enumerate(lengths) if box[depth].stop - box[depth].start < n]
    outer = max(partial, default=0)
    for point in itertools.product(*(range(side.start, side.stop) for side in box[:outer])):
        row = (*(slice(n, n + 1) for n in point), *box[outer:])
        yield row, _span(row, lengths)


def merging_writer(writer: Writer, merge: Merge, order: Shape) -> Writer:
    """A writer that takes boxes of the parts. The target's axes lie in memory in `order`."""
    contiguous = writer.reshaped(merge.parts_shape, merge.parts_order(order))
    return contiguous or _MergingWriter(writer, merge)


class _MergingWriter(Writer):
    def __init__(self, writer: Writer, merge: Merge) -> None:
        self._writer, self._merge = writer, merge

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        packed = work.contiguous("merged", data)
        for parts, target in self._merge.target_boxes(box):
            values = part(packed, parts, corner(box)).reshape(shape_of(target))
            self._writer.write(target, values, work)

    def inventory(self, file_length: int | None) -> Inventory | None:
        found = self._writer.inventory(file_length)
        return _MergedInventory(found, self._merge) if found else None


class _MergedInventory(Inventory):
    def __init__(self, inventory: Inventory, merge: Merge) -> None:
        self._inventory, self._merge = inventory, merge

    def has(self, box: Box) -> bool:
        return all(self._inventory.has(target) for _, target in self._merge.target_boxes(box))

    def fingerprint(self, box: Box) -> int | None:
        total = 0
        for _, target in self._merge.target_boxes(box):
            if (found := self._inventory.fingerprint(target)) is None:
                return None
            total += found
        return total


class MergingReader(Reader):
    """The target's array, read from a reader of the parts."""

    def __init__(self, parts: Reader, axes: AxisMap, merge: Merge) -> None:
        self._parts, self._axes, self._merge = parts, axes, merge
        self._back = axes.permutation.inverse()

    @property
    def access(self) -> Access:
        inner, groups = self._parts.access, self._axes.target_parts
        speed = [max(map(inner.order.index, group)) for group in groups]
        order = tuple(sorted(range(len(groups)), key=speed.__getitem__))
        if not (chunks := inner.chunks):
            return replace(inner, order=order)
        # A stored chunk counts as the stretch of the target that it is spread over. Where that
        # is too long to hold, it counts as several shorter ones, each of which reads it again.
        extents, reads = list(chunks), 1
        for number in (number for group in groups for number in group[:-1]):
            is_long = math.prod(self._spread(extents)) > _LONGEST_SPREAD
            if is_long and reads * extents[number] <= _MOST_READS:
                reads, extents[number] = reads * extents[number], 1
        spread, overread = self._spread(extents), inner.overread * reads
        return replace(
            inner, order=order, chunks=spread, shards=None, origin=None, overread=overread
        )

    def _spread(self, extents: Sequence[int]) -> Shape:
        """The shape of the smallest box of the target that holds a box of the parts."""
        return shape_of(self._merge.around(whole(self._axes.permutation.apply(extents))))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        for parts, target in self._merge.part_boxes(box):
            split = part(out, target, corner(box)).reshape(shape_of(parts))  # always a view
            self._parts.read(self._back.apply(parts), split.transpose(self._back.axes), work)

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes = self._parts.stored_boxes()
        if boxes is None:
            return None
        return (self._merge.around(self._axes.permutation.apply(box)) for box in boxes)
