"""Sets of unit numbers, and the units that the stored parts of a sparse array lie in."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from tpose.core.access import LazyArray
from tpose.core.box import Box, Shape, size_of, whole
from tpose.core.frozen import frozen
from tpose.core.sizes import ceil_div
from tpose.planning import costs
from tpose.planning.passes import Pass


class Units:
    """A run-length set of unit numbers: `edges = [start0, stop0, start1, ...]`."""

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = list(edges)

    @classmethod
    def of(cls, units: Iterable[int]) -> Units:
        """The set of these numbers."""
        found = cls()
        for unit in units:
            found.add(unit)
        return found

    def add(self, unit: int) -> None:
        """Add one number."""
        at = bisect.bisect_right(self.edges, unit)
        if at % 2:
            return
        joins_before = at > 0 and self.edges[at - 1] == unit
        joins_after = at < len(self.edges) and self.edges[at] == unit + 1
        if joins_before and joins_after:
            del self.edges[at - 1 : at + 1]
        elif joins_before:
            self.edges[at - 1] = unit + 1
        elif joins_after:
            self.edges[at] = unit
        else:
            self.edges[at:at] = unit, unit + 1

    def __len__(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __contains__(self, unit: int) -> bool:
        return bisect.bisect_right(self.edges, unit) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        for first, end in zip(self.edges[::2], self.edges[1::2], strict=True):
            yield from range(first, end)

    def __and__(self, other: Units) -> Units:
        if not self.edges:
            return Units()
        return self._combined(other, lambda ours, theirs: ours and theirs)

    def __sub__(self, other: Units) -> Units:
        if not other.edges:
            return Units(self.edges)
        return self._combined(other, lambda ours, theirs: ours and not theirs)

    def _combined(self, other: Units, keep: Callable[[bool, bool], bool]) -> Units:
        edges: list[int] = []
        for edge in sorted({*self.edges, *other.edges}):
            if keep(edge in self, edge in other) != (len(edges) % 2 == 1):
                edges.append(edge)
        return Units(edges)

    def missing(self, count: int) -> Iterator[int]:
        """The numbers below `count` that the set lacks now."""
        return iter(Units([0, count]) - self)


@frozen
class Partition:
    """An array cut into numbered boxes of shape `step`. The last axis of `order` runs fastest."""

    shape: Shape
    step: Shape
    order: Shape

    @classmethod
    def of(cls, plan: Pass) -> Partition:
        """The units of a pass."""
        return cls(plan.shape, plan.unit, plan.visit)

    @property
    def count(self) -> int:
        """How many boxes there are."""
        return costs.count(self.shape, self.step)

    def every(self) -> Units:
        """The numbers of all boxes."""
        return Units([0, self.count])

    def box(self, number: int) -> Box:
        """Where the box of this number lies."""
        box = list(whole(self.shape))
        for axis in reversed(self.order):
            extent, size = self.shape[axis], self.step[axis]
            number, place = divmod(number, self._along(axis))
            box[axis] = slice(place * size, min(extent, (place + 1) * size))
        return tuple(box)

    def number(self, box: Box) -> int:
        """The number of the box that holds the first point of `box`."""
        number = 0
        for axis in self.order:
            number = number * self._along(axis) + box[axis].start // self.step[axis]
        return number

    def items(self, units: Units) -> int:
        """How many items these boxes hold together."""
        if len(units) == self.count:
            return math.prod(self.shape)
        return sum(size_of(self.box(number)) for number in units)

    def touching(self, boxes: Iterable[Box]) -> Units:
        """The numbers of the boxes that overlap any of `boxes`."""
        axes, count = [], 1
        for axis in reversed(self.order):
            axes.append((axis, self.step[axis], self.shape[axis], count))
            count *= self._along(axis)
        found: set[int] = set()
        for box in boxes:
            terms = [
                range(
                    box[axis].start // size * stride,
                    (min(box[axis].stop, extent) - 1) // size * stride + 1,
                    stride,
                )
                for axis, size, extent, stride in axes
            ]
            found.update(map(sum, itertools.product(*terms)))
            if len(found) == count:
                return self.every()
        return Units.of(sorted(found))

    def _along(self, axis: int) -> int:
        return ceil_div(self.shape[axis], self.step[axis])


def stored_units(plan: Pass, reader: LazyArray) -> Units:
    """The units of a pass in which the source stores anything. All others hold only fill."""
    partition = Partition.of(plan)
    if (boxes := reader.stored_boxes()) is not None:
        return partition.touching(boxes)
    return Units.of(unit for unit in partition.every() if reader.holds(partition.box(unit)))
