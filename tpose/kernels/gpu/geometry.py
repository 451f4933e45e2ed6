"""Turns a strided copy into kernel launches. This is plain arithmetic, and needs no GPU.

the copy, once its axes are merged            kernel    example
unmoved rows of 128 bytes or more, or tiny    rows      (time, y, x) to (y, time, x)
a long, gapless axis on each side             tile      a large matrix, flipped or not
anything else                                 packed    NCHW to NHWC with 3 channels
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tpose.core.box import Array, Shape
from tpose.core.collapse import Axis, Collapsed, collapse
from tpose.core.sizes import GIB, KIB, ceil_div
from tpose.kernels.gpu.boxes import choose_box, overlap, sides
from tpose.kernels.gpu.nest import Loop, pack, points, tile_loops
from tpose.kernels.gpu.table import build_table
from tpose.kernels.gpu.variants import Variant

_LONG_ROW = 128  # a row this long fills a warp's request without help from shared memory
_SMALL = 16 * KIB  # a copy of about one tile does not repay the building of a table
_MOST_OVERLAP = 1.125  # if square tiles would move more than this, `packed` fits one to the shape

WIDEST = 16
"""The most bytes that a thread loads or stores at once."""

LAUNCH_BYTES = GIB
"""The most that one launch moves, so that counts take 32 bits and only offsets take 64."""


class Launch(NamedTuple):
    """One call of a kernel."""

    variant: Variant
    blocks: int
    nest: Array
    table: bytes = b""
    source: int = 0  # the kernel's source and target, in bytes from each array's first item
    target: int = 0

    def grid(self, processors: int) -> int:
        """How many thread blocks to start. A block of `packed` loops over many tiles."""
        if self.variant.kernel == "packed":
            return min(self.blocks, processors * self.variant.resident)
        return self.blocks


def alignment(*offsets: int) -> int:
    """The widest access that these addresses or offsets allow."""
    return math.gcd(WIDEST, *offsets)


@functools.lru_cache(maxsize=64)
def launches(
    shape: Shape, source: Shape, target: Shape, itemsize: int, source_at: int, target_at: int
) -> tuple[Launch, ...]:
    """The launches for a copy with these strides, between addresses given modulo `WIDEST`."""
    # An axis may be walked from either end. With the target ascending, an axis that is flipped on
    # both sides merges with its neighbours as an unflipped one does.
    axes, source_start, target_start = [], 0, 0
    for axis in map(Axis, shape, source, target):
        if axis.target < 0:
            axis, source_offset, target_offset = _reversed(axis)
            source_start, target_start = source_start + source_offset, target_start + target_offset
        axes.append(axis)
    copy = collapse(shape, [a.source for a in axes], [a.target for a in axes], itemsize)

    planned = functools.cache(_launch)  # most parts of a large copy are alike
    found = []
    for part, start, to in split(copy, source_start, target_start):
        launch = planned(part, (source_at + start) % WIDEST, (target_at + to) % WIDEST)
        found.append(launch._replace(source=launch.source + start, target=launch.target + to))
    return tuple(found)


def _reversed(axis: Axis) -> tuple[Axis, int, int]:
    """The axis walked from its other end, and the offsets of that end in the source and target."""
    extent, source, target = axis
    return Axis(extent, -source, -target), (extent - 1) * source, (extent - 1) * target


def split(
    copy: Collapsed, source: int = 0, target: int = 0
) -> Iterator[tuple[Collapsed, int, int]]:
    """Parts of at most `LAUNCH_BYTES`, with their offsets, by halving the longest axis."""
    axes = [*copy.axes, Axis(copy.itemsize, 1, 1)]
    extents, sources, targets = map(list, zip(*axes, strict=True))
    if math.prod(extents) <= LAUNCH_BYTES:
        if copy.itemsize:
            yield copy, source, target
        return
    longest = extents.index(max(extents))
    axis = axes[longest]
    half = 1 << (axis.extent - 1).bit_length() - 1  # a power of two keeps the alignment
    for start, extent in ((0, half), (half, axis.extent - half)):
        extents[longest] = extent
        part = collapse(extents[:-1], sources[:-1], targets[:-1], extents[-1])
        yield from split(part, source + start * axis.source, target + start * axis.target)


def _launch(copy: Collapsed, source_at: int, target_at: int) -> Launch:
    itemsize, axes = copy
    strides = (stride for axis in axes for stride in (axis.source, axis.target))
    unit = alignment(source_at, target_at, itemsize, *strides)
    if itemsize >= _LONG_ROW or itemsize * math.prod(axis.extent for axis in axes) <= _SMALL:
        return _rows(copy, unit)
    if itemsize > unit:  # the units of an item are one more axis
        return _packed((*axes, Axis(itemsize // unit, unit, unit)), unit, source_at, target_at)
    return _tile(axes, unit, source_at, target_at) or _packed(axes, unit, source_at, target_at)


def _rows(copy: Collapsed, unit: int) -> Launch:
    if unit < 4:
        # A row may start three bytes into a word.
        variant, row = Variant("rows", 4, shifted=True), Axis((copy.itemsize + 6) // 4, 0, 0)
    else:
        variant, row = Variant("rows", unit), Axis(copy.itemsize // unit, unit, unit)
    loops = [Loop(axis) for axis in (row, *reversed(copy.axes))]
    return Launch(
        variant, ceil_div(points(loops), variant.slots), pack(loops, row_bytes=copy.itemsize)
    )


def _tile(axes: tuple[Axis, ...], unit: int, source_at: int, target_at: int) -> Launch | None:
    """None unless each side has a gapless axis that square tiles cover well.

    A tile is read in rows along the axis `across`, and written in rows along the axis `down`.
    """
    variant = Variant("tile", unit)
    side, (*outer, down) = variant.side * variant.parts, axes
    across = next((axis for axis in outer if abs(axis.source) == unit), None)
    if across is None or down.target != unit or min(across.extent, down.extent) < side:
        return None
    if overlap((across.extent, down.extent), (side, side)) > _MOST_OVERLAP:
        return None
    place, start, to = outer.index(across), 0, 0
    if across.source < 0:  # read forwards, and write the target's rows from last to first
        across, start, to = _reversed(across)
        outer[place] = across
    sizes = [side if number == place else 1 for number in range(len(outer))]
    loops = tile_loops([*outer, down], [*sizes, side])
    pitches = down.source, across.target
    grains = (loop.grain for loop in loops)
    shifted = alignment(source_at + start, target_at + to, *pitches, *grains) < 4
    nest = pack(loops, pitches=pitches)
    return Launch(variant._replace(shifted=shifted), points(loops), nest, source=start, target=to)


def _packed(axes: tuple[Axis, ...], unit: int, source_at: int, target_at: int) -> Launch:
    variant, (source, target) = Variant("packed", unit), sides(axes, unit)
    sizes = choose_box(source, target, variant)
    loops, table = tile_loops(axes, sizes), build_table(source, target, sizes, variant)
    start = source.lowest(sizes)  # the table counts from here; the target's strides are positive
    grains = (loop.grain for loop in loops)
    shifted = not table.aligned or alignment(source_at + start, target_at, *grains) < 4
    variant = variant._replace(shifted=shifted, far=table.far)
    return Launch(variant, points(loops), pack(loops), table.data, source=start)
