"""Reduces a strided copy to its fewest axes, and names the family that it belongs to.

Axes that stay neighbours in both arrays act as one. So (1000, 3, 224, 224) permuted by
(0, 2, 3, 1) is the same copy as (1000, 3, 50176) permuted by (0, 2, 1).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

NARROW = 16
"""An axis shorter than this is a set of channels rather than a side of a tile."""


class Axis(NamedTuple):
    """One loop of a copy. Strides are in bytes."""

    extent: int
    source: int
    target: int


class Collapsed(NamedTuple):
    """A copy of `itemsize` bytes at each point of `axes`, listed in the target's order."""

    itemsize: int
    axes: tuple[Axis, ...]

    @property
    def family(self) -> str:
        """The kind of kernel that the copy needs, as a plan shows it.

        "copy" moves no axis, and "rows" moves long runs whole. "tile" transposes matrices, and
        "narrow" does so where one side is a few channels. Any other copy is "general", or "empty".
        """
        axes = self.axes
        if self.itemsize == 0:
            return "empty"
        if not axes:
            return "copy"
        if self.itemsize > NARROW:
            return "rows"
        fastest = min(axes, key=lambda axis: abs(axis.source))
        if len(axes) == 1 or fastest is not axes[-2] or len(axes) > 3:
            return "general"
        return "narrow" if min(fastest.extent, axes[-1].extent) < NARROW else "tile"


def collapse(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], itemsize: int
) -> Collapsed:
    """Drop axes of length 1, merge neighbours, and fold an unmoved last axis into the item."""
    if 0 in shape or itemsize == 0:
        return Collapsed(0, ())
    moving = [Axis(*axis) for axis in zip(shape, source, target, strict=True) if axis[0] > 1]
    axes: list[Axis] = []
    for axis in sorted(moving, key=lambda axis: -abs(axis.target)):
        if axes and axes[-1][1:] == (axis.source * axis.extent, axis.target * axis.extent):
            axis = axis._replace(extent=axis.extent * axes.pop().extent)
        axes.append(axis)
    if axes and axes[-1].source == axes[-1].target == itemsize:
        itemsize *= axes.pop().extent
    return Collapsed(itemsize, tuple(axes))


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides of a gapless array whose axes lie in memory in `order`, slowest first."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)
