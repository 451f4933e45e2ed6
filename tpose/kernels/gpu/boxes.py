"""Chooses the shape of the `packed` kernel's tile: long runs on both sides, and little waste."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tpose.core.box import Shape, even_step
from tpose.core.collapse import Axis
from tpose.core.sizes import ceil_div
from tpose.kernels.gpu.variants import Variant

SECTOR = 32
"""The bytes that a GPU's memory moves at a time."""

_IDLE_COST = 0.5  # a slot costs instructions whether it is used or not; a moved word costs 2
_RUN_COST = 16  # bytes: memory serves long runs better than short ones
_SHIFT_COST = 0.5  # of words that are not aligned: two loads, a shuffle and byte stores


class Side(NamedTuple):
    """The source or the target of a copy whose items are one unit long."""

    unit: int
    extents: Shape
    strides: Shape
    order: Shape  # fastest first

    def run(self, sizes: Sequence[int]) -> int:
        """How many units of a tile lie together in memory."""
        run = 1
        for axis in self.order:
            if self.strides[axis] != run * self.unit:
                break
            run *= sizes[axis]
        return run

    def grain(self, sizes: Sequence[int]) -> int:
        """A divisor of the length of a tile's runs, and of all but the last tile's offsets."""
        run = self.run(sizes) * self.unit
        return math.gcd(run, *(stride for stride in self.strides if not 0 < stride < run))

    def covering(self, units: int, grain: int) -> Shape:
        """A box over the fastest axes with about so many units, cutting its last axis evenly."""
        sizes, covered = [1] * len(self.order), 1
        for axis in self.order:
            extent, wanted = self.extents[axis], units // covered
            if wanted < extent:
                if wanted > 1:
                    multiple = grain // math.gcd(grain, covered * self.unit)
                    even = even_step(extent, wanted)
                    sizes[axis] = min(extent, ceil_div(even, multiple) * multiple)
                break
            sizes[axis] = extent
            covered *= extent
        return tuple(sizes)


def sides(axes: Sequence[Axis], unit: int) -> tuple[Side, Side]:
    """The source and the target. An axis with no stride, as in a broadcast, counts as slowest."""
    extents, source, target = zip(*axes, strict=True)

    def side(strides: Shape) -> Side:
        order = sorted(range(len(axes)), key=lambda axis: abs(strides[axis]) or math.inf)
        return Side(unit, extents, strides, tuple(order))

    return side(source), side(target)


def overlap(extents: Sequence[int], sizes: Sequence[int]) -> float:
    """Items moved over items there, given that the last tile on an axis overlaps another."""
    return math.prod(ceil_div(n, size) * size / n for n, size in zip(extents, sizes, strict=True))


def choose_box(source: Side, target: Side, variant: Variant) -> Shape:
    """The cheapest tile that fits a block, among the unions of a box from each side."""
    parts, slots = variant.parts, variant.slots
    lengths = [n << k for k in range((slots * parts).bit_length()) for n in (2, 3)]
    choices = [
        sorted({side.covering(n, grain) for n in (1, *lengths) for grain in (4, SECTOR)})
        for side in (source, target)
    ]

    def cost(sizes: Shape) -> float:
        volume = math.prod(sizes)
        total = _IDLE_COST * slots * parts / volume
        for side in (source, target):
            run, grain = side.run(sizes), side.grain(sizes)
            if volume // run * ceil_div(run, parts) > slots:
                return math.inf
            length = max(SECTOR, run * side.unit)
            total += 1 + _RUN_COST / length + (_SHIFT_COST if grain % 4 else 0)
            if grain % SECTOR:  # each request of a warp then touches a sector more
                total += SECTOR / min(length, 32 * variant.word)
        return total * overlap(source.extents, sizes)

    unions = {tuple(map(max, *pair)) for pair in itertools.product(*choices)}
    return min(sorted(box for box in unions if math.prod(box) <= slots * parts), key=cost)
