"""Chooses the shape of the `packed` kernel's tile: long runs on both sides, and little waste.

A *run* is a part of a tile that is contiguous in memory. For u1 images (n, 3, 50176) that become
(n, 50176, 3), a tile of (1, 3, 2048) is read as 3 runs of 2,048 bytes and written as one run.
"""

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

# The terms of a tile's cost, in which moving a word at full speed costs 1 on each side.
_IDLE_COST = 0.5  # of a slot (one step of one thread), which takes instructions even if unused
_RUN_COST = 16  # of starting a run, in bytes: memory serves long runs better than short ones
_SHIFT_COST = 0.5  # of a word that is not aligned: two loads, a shuffle and byte stores


class Side(NamedTuple):
    """The source or the target of a copy whose items are one unit long."""

    unit: int
    extents: Shape
    strides: Shape
    order: Shape  # the axes, fastest first
    # Bytes from one unit of a run to the next. This is the unit, except that every other byte of
    # a source counts as a run too: whole words are loaded, and half of each is dropped.
    spacing: int

    def run(self, sizes: Sequence[int]) -> int:
        """The units in each run of a tile of `sizes`. A flipped axis is as good as any other."""
        run = 1
        for axis in self.order:
            if abs(self.strides[axis]) != run * self.spacing:
                break
            run *= sizes[axis]
        return run

    def stretch(self, sizes: Sequence[int]) -> int:
        """The bytes that a run spans, together with those after it that skip no whole sector.

        With a step of 2 in the source, each run is one unit, but neighbours still share sectors.
        """
        span = self.unit
        for axis in self.order:
            stride = abs(self.strides[axis])
            if not 0 <= stride - span < SECTOR:
                break
            span = stride * sizes[axis]
            if sizes[axis] < self.extents[axis]:
                break
        return span

    def grain(self, sizes: Sequence[int]) -> int:
        """A divisor of the length of a tile's stretches, and of all but the last tile's offsets."""
        length = self.stretch(sizes)
        return math.gcd(length, *(stride for stride in self.strides if abs(stride) >= length))

    def lowest(self, sizes: Sequence[int]) -> int:
        """Bytes from a tile's first unit to its lowest address; 0 unless an axis is flipped."""
        return sum(min(0, stride) * (n - 1) for stride, n in zip(self.strides, sizes, strict=True))

    def covering(self, units: int, grain: int) -> Shape:
        """A box of about `units` over the fastest axes, in whole `grain`s of bytes if possible."""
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

    def side(strides: Shape, spacing: int) -> Side:
        order = sorted(range(len(axes)), key=lambda axis: abs(strides[axis]) or math.inf)
        return Side(unit, extents, strides, tuple(order), spacing)

    every_other_byte = unit == 1 and min(abs(stride) or math.inf for stride in source) == 2
    return side(source, 2 if every_other_byte else unit), side(target, unit)


def overlap(extents: Sequence[int], sizes: Sequence[int]) -> float:
    """How many times the array is moved, since the last tile on an axis overlaps the one before."""
    return math.prod(ceil_div(n, size) * size / n for n, size in zip(extents, sizes, strict=True))


def choose_box(source: Side, target: Side, variant: Variant) -> Shape:
    """The cheapest tile that fits a thread block. Each candidate joins a box from each side."""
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
            if volume // run * ceil_div(run, variant.word // side.spacing) > slots:
                return math.inf
            stretch = side.stretch(sizes)
            length = max(SECTOR, stretch)  # a shorter one still moves a whole sector
            total += length / stretch + _RUN_COST / length + (_SHIFT_COST if grain % 4 else 0)
            if grain % SECTOR:  # each request of a warp then touches a sector more
                total += SECTOR / min(length, 32 * variant.word)
        return total * overlap(source.extents, sizes)

    unions = {tuple(map(max, *pair)) for pair in itertools.product(*choices)}
    return min(sorted(box for box in unions if math.prod(box) <= slots * parts), key=cost)
