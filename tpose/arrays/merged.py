"""Merges neighbouring axes, the *parts*, into one: the last step of an `AxisMap`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from tpose.arrays.cover import grain
from tpose.axes.axis_map import AxisMap
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, corner, flat_boxes, part, shape_of, whole
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import ceil_div

_LONGEST_SPREAD = 1 << 21  # items
_MOST_READS = 32  # of one stored chunk; beyond that, a larger cap or other chunks are the remedy


@frozen
class AxisMerge:
    """For each target axis, the lengths of its parts."""

    lengths: tuple[Shape, ...]

    @classmethod
    def of(cls, axes: AxisMap, shape: Shape) -> AxisMerge:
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


@frozen
class Merged(LazyArray):
    """The array `info`, read from its permuted `parts`."""

    parts: LazyArray
    info: ArrayInfo
    merge: AxisMerge

    @property
    def access(self) -> Access:
        inner = replace(self.parts.access, visits=None, uneven=())
        groups = [self.merge.parts_order((axis,)) for axis in range(self.info.ndim)]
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
        return shape_of(self.merge.around(whole(extents)))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        for parts, target in self.merge.part_boxes(box):
            split = part(out, target, corner(box)).reshape(shape_of(parts))  # always a view
            self.parts.read(parts, split, work)

    def second_opinion(self) -> LazyArray:
        return replace(self, parts=self.parts.second_opinion())

    def holds(self, box: Box) -> bool:
        return any(self.parts.holds(parts) for parts, _ in self.merge.part_boxes(box))

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes = self.parts.stored_boxes()
        return None if boxes is None else map(self.merge.around, boxes)
