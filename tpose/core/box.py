"""Rectangular parts of an array, and ways to cut them up.

Several functions take an `order`: the axes as they lie in memory, slowest first. It is (0, 1, 2)
for an array of three axes in C order, and (2, 1, 0) in Fortran order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tpose.core.sizes import ceil_div

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""One slice for each axis, with a start and a stop inside the array and no step."""

Array = np.ndarray[Any, np.dtype[Any]]
T = TypeVar("T")


def with_item(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    """A shape or a box with another value for one axis."""
    return (*values[:axis], value, *values[axis + 1 :])


def whole(shape: Sequence[int]) -> Box:
    """The box that is all of an array."""
    return tuple([slice(0, extent) for extent in shape])


def shape_of(box: Box) -> Shape:
    """The extents of a box."""
    return tuple([side.stop - side.start for side in box])


def size_of(box: Box) -> int:
    """The number of items in a box."""
    return math.prod(shape_of(box))


def corner(box: Box) -> Shape:
    """The first point of a box."""
    return tuple([side.start for side in box])


def relative(box: Box, origin: Sequence[int]) -> Box:
    """The box in coordinates that count from `origin`."""
    return tuple([slice(s.start - o, s.stop - o) for s, o in zip(box, origin, strict=True)])


def part(array: Array, box: Box, origin: Sequence[int]) -> Array:
    """The view of `box` in an array whose first item lies at `origin`."""
    return array[relative(box, origin) or ...]


def cut_box(
    box: Box,
    step: Sequence[int],
    origin: Sequence[int] | None = None,
    order: Sequence[int] | None = None,
) -> Iterator[Box]:
    """Cut a box into boxes of shape `step`, aligned so that one has its corner at `origin`.

    With a step of 4, the box 2:11 becomes 2:4, 4:8 and 8:11. The last axis of `order` runs fastest.
    """
    if any(side.start >= side.stop for side in box):
        return
    first = [
        slice(side.start, min(side.stop, side.start + size - (side.start - zero) % size))
        for side, size, zero in zip(box, step, origin or [0] * len(box), strict=True)
    ]
    moving = [a for a in reversed(order or range(len(box))) if first[a].stop < box[a].stop]
    current = list(first)
    while True:
        yield tuple(current)
        for axis in moving:
            start, stop = current[axis].stop, box[axis].stop
            if start < stop:
                current[axis] = slice(start, min(stop, start + step[axis]))
                break
            current[axis] = first[axis]
        else:
            return


def flat_boxes(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """The few boxes that make up the items from `start` to `stop` of an array in C order."""
    if not shape:
        yield ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        number, within = divmod(start, row)
        if rows := 0 if within else (stop - start) // row:
            yield (slice(number, number + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - number * row)
            for inner in flat_boxes(within, end, shape[1:]):
                yield (slice(number, number + 1), *inner)
            start += end - within


def even_step(extent: int, most: int) -> int:
    """A step of at most `most` that cuts `extent` evenly: 100 by at most 45 is 34, 34 and 32."""
    parts = ceil_div(extent, most)
    return ceil_div(extent, parts)


def grown(start: Sequence[int], limit: Sequence[int], order: Sequence[int], items: int) -> Shape:
    """A multiple of the shape `start` that has about `items` items, and fits within `limit`.

    The fastest axis of `order` grows first. In C order, (1, 8) within (100, 64) grows to (4, 64)
    for 256 items.
    """
    shape = [max(1, min(size, most)) for size, most in zip(start, limit, strict=True)]
    for axis in reversed(order):
        count = max(1, ceil_div(limit[axis], shape[axis]))
        room = max(1, items // math.prod(shape))
        if room < count:
            shape[axis] *= even_step(count, room)
            break
        shape[axis] = max(1, limit[axis])
    return tuple(shape)


def cut_on_grid(
    box: Box, grain: Shape, order: Sequence[int], items: int, origin: Sequence[int] | None = None
) -> Iterator[Box]:
    """Cut a box into boxes of about `items` items, but only between the cells of a grid.

    The cells have the shape `grain`, and one has its corner at `origin`. With cells of 4 and 8
    items, the box 2:15 becomes 2:8 and 8:15. So no chunk is decoded for two of the boxes.
    """
    start, reach = grid_around(box, grain, origin)
    return cut_box(box, grown(grain, reach, order, items), start, order)


def grid_around(box: Box, grain: Shape, origin: Sequence[int] | None = None) -> tuple[Shape, Shape]:
    """The first point and the shape of all the cells of such a grid that a box touches."""
    sides = zip(box, grain, origin or [0] * len(box), strict=True)
    start = tuple([side.start - (side.start - zero) % size for side, size, zero in sides])
    sides = zip(box, grain, start, strict=True)
    return start, tuple([ceil_div(side.stop - at, size) * size for side, size, at in sides])


def slab(limit: Sequence[int], order: Sequence[int], items: int) -> Shape:
    """The shape of a contiguous part, of at most `items` items, of an array of shape `limit`."""
    return grown([1] * len(limit), limit, order, items)
