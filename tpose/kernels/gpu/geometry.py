"""Turns a strided copy into kernel launches. Integers in, values out: no GPU is needed."""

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

_WIDEST = 16  # bytes in one access
_LONG_ROW = 128  # a row this long fills a warp's request without help from shared memory
_SMALL = 16 * KIB  # one tile's worth: not worth a table
_MOST_OVERLAP = 1.125  # beyond this, a tile cut to fit does better than the square one

LAUNCH_BYTES = GIB
"""The most in one launch, so that counts take 32 bits and only offsets take 64."""


class Launch(NamedTuple):
    """One call of a kernel."""

    variant: Variant
    blocks: int
    nest: Array
    table: bytes = b""
    source: int = 0  # bytes from the first item of the whole copy
    target: int = 0

    def grid(self, processors: int) -> int:
        """The blocks to start. Those of `packed` stay, and share the tiles out."""
        if self.variant.kernel == "packed":
            return min(self.blocks, processors * self.variant.resident)
        return self.blocks


def alignment(*addresses: int) -> int:
    """The widest access that these addresses allow."""
    return math.gcd(_WIDEST, *addresses)


@functools.lru_cache(maxsize=64)
def launches(
    shape: Shape, source: Shape, target: Shape, itemsize: int, aligned: int
) -> tuple[Launch, ...]:
    """The launches for a copy with these strides, between addresses of that `alignment`."""
    planned = functools.cache(_launch)  # most parts of a large copy are alike
    return tuple(
        planned(part, alignment(aligned, start, end))._replace(source=start, target=end)
        for part, start, end in split(collapse(shape, source, target, itemsize))
    )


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


def _launch(copy: Collapsed, aligned: int) -> Launch:
    itemsize, axes = copy
    unit = alignment(aligned, itemsize, *(stride for axis in axes for stride in axis[1:]))
    if itemsize >= _LONG_ROW or itemsize * math.prod(axis.extent for axis in axes) <= _SMALL:
        return _rows(copy, unit)
    if itemsize > unit:
        return _packed((*axes, Axis(itemsize // unit, unit, unit)), unit, aligned)
    return _tile(axes, unit, aligned) or _packed(axes, unit, aligned)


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


def _tile(axes: tuple[Axis, ...], unit: int, aligned: int) -> Launch | None:
    """None unless each side has a gapless axis that square tiles cover well."""
    variant = Variant("tile", unit)
    side, down = variant.side * variant.parts, axes[-1]
    across = next((axis for axis in axes[:-1] if axis.source == unit), None)
    if across is None or down.target != unit or min(across.extent, down.extent) < side:
        return None
    if overlap((across.extent, down.extent), (side, side)) > _MOST_OVERLAP:
        return None
    loops = tile_loops(axes, [side if axis is across or axis is down else 1 for axis in axes])
    pitches = down.source, across.target
    shifted = alignment(aligned, *pitches, *(loop.grain for loop in loops)) < 4
    return Launch(variant._replace(shifted=shifted), points(loops), pack(loops, pitches=pitches))


def _packed(axes: tuple[Axis, ...], unit: int, aligned: int) -> Launch:
    variant, ends = Variant("packed", unit), sides(axes, unit)
    sizes = choose_box(*ends, variant)
    loops, table = tile_loops(axes, sizes), build_table(*ends, sizes, variant)
    shifted = not table.aligned or alignment(aligned, *(loop.grain for loop in loops)) < 4
    variant = variant._replace(shifted=shifted, far=table.far)
    return Launch(variant, points(loops), pack(loops), table.data)
