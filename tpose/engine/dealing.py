"""Moves a shuffled axis in two passes, so that each chunk of the source is decoded once.

The first pass reads the source from start to end, a group of rows at a time. It puts each group in
the order that its rows have in the target, and writes it to scratch. Any block of the target then
finds its rows in one run of each group, as a player gets a few cards from each round of a deal.

    target    [5, 0, 3, 1, 4, 2]    the list: the source's row at each position
    scratch   [0, 1, 2 | 5, 3, 4]   groups of 3, which `to_scratch` lists
    second    [3, 0, 4, 1, 5, 2]    where the target finds its rows in scratch: `from_scratch`

Both passes are lists of positions, so `indexed` reads them and the engine knows nothing more.
"""

from __future__ import annotations

import math

import numpy as np

from tpose.arrays.indexed import indexed
from tpose.axes.axis_map import AxisMap, unchanged
from tpose.core.access import LazyArray
from tpose.core.box import Array, Shape
from tpose.core.frozen import frozen, replace
from tpose.core.positions import Picked
from tpose.planning.passes import Pass


@frozen
class Deal:
    """The two lists for one listed axis of `axes`."""

    axes: AxisMap
    axis: int  # of the stored array
    parts: range  # those that the axis is split into
    group: int  # rows

    @classmethod
    def of(cls, axes: AxisMap, first: Pass) -> Deal:
        """The deal that a first pass plans."""
        assert first.dealt is not None
        axis = axes.part_sources[first.dealt]
        assert axis is not None
        start = axes.part_sources.index(axis)
        parts = range(start, start + axes.part_sources.count(axis))
        faster = math.prod(first.shape[first.dealt + 1 : parts.stop])
        return cls(axes, axis, parts, first.block[first.dealt] * faster)

    def to_scratch(self) -> AxisMap:
        """The map that the first pass reads the source by."""
        ranges = list(self.axes.ranges)
        ranges[self.axis] = Picked(self._listed[self._places()])
        return replace(self.axes, ranges=tuple(ranges))

    def from_scratch(self, scratch: LazyArray) -> LazyArray:
        """The parts as the target wants them, from those that the first pass has written."""
        places = self._places()
        found = np.empty_like(places)
        found[places] = np.arange(len(places))
        shape, parts = scratch.info.shape, self.parts
        before, after = parts.start, len(shape) - parts.stop
        every = unchanged((None,) * len(shape))
        merging = replace(
            every,
            names=(None,) * (before + 1 + after),
            groups=(*[1] * before, len(parts), *[1] * after),
        )
        lengths: Shape = shape[parts.start : parts.stop]
        picking = replace(
            every,
            ranges=(*[None] * before, Picked(found), *[None] * after),
            factors=(*[None] * before, lengths, *[None] * after),
        )
        return indexed(indexed(scratch, merging), picking)

    @property
    def _listed(self) -> Array:
        taken = self.axes.ranges[self.axis]
        assert isinstance(taken, Picked)
        return taken.array

    def _places(self) -> Array:
        """For each row of scratch, its position in the target."""
        listed, count = self._listed, len(self._listed)
        if (int(listed.max()) + 1) * count < 1 << 63:  # ten times as fast as a stable argsort
            places = listed * count
            places += np.arange(count)
            places.sort()
            places %= count
        else:
            places = np.argsort(listed, kind="stable")
        full = count - count % self.group
        places[:full].reshape(-1, self.group).sort()
        places[full:].sort()
        return places
