"""The loop nest that a kernel gets as its argument.

A kernel has a flat index: of a tile, or in `rows` of a word. It splits that index into one position
for each loop of the nest, and sums the positions times the strides to find its two addresses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpose.core.box import Array
from tpose.core.collapse import Axis
from tpose.core.sizes import ceil_div

_DEPTH = 32
_LOOP = np.dtype(
    [(name, "i8") for name in ("source", "target")]
    + [(name, "u4") for name in ("count", "magic", "shift", "step", "last", "unused")]
)
NEST = np.dtype(
    [(name, "i8") for name in ("source_pitch", "target_pitch")]
    + [(name, "u4") for name in ("count", "depth", "row_bytes", "unused")]
    + [("loops", _LOOP, _DEPTH)]
)
"""`Nest` in `kernels.cu`."""


class Loop(NamedTuple):
    """An axis walked `step` items at a time: 10 items in steps of 4 start at 0, 4 and 6."""

    axis: Axis
    step: int = 1

    @property
    def turns(self) -> int:
        """How many steps cover the axis."""
        return ceil_div(self.axis.extent, self.step)

    @property
    def last(self) -> int:
        """Where the last step starts."""
        return self.axis.extent - self.step

    @property
    def grain(self) -> int:
        """A divisor of every offset that the loop reaches, on either side."""
        return math.gcd(self.step, self.last) * math.gcd(self.axis.source, self.axis.target)


def tile_loops(axes: Sequence[Axis], sizes: Sequence[int]) -> list[Loop]:
    """Loops over tiles, ordered so that tiles that run together lie close in memory."""
    loops = [Loop(axis, size) for axis, size in zip(axes, sizes, strict=True) if size < axis.extent]
    return sorted(loops, key=lambda loop: loop.step * min(map(abs, loop.axis[1:])))


def points(loops: Sequence[Loop]) -> int:
    """How many positions the whole nest visits."""
    return math.prod(loop.turns for loop in loops)


def reciprocal(divisor: int) -> tuple[int, int]:
    """`(magic, shift)` with `n // divisor == ((n * magic >> 32) + n) >> shift` below 2**31."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


def pack(loops: Sequence[Loop], *, pitches: tuple[int, int] = (0, 0), row_bytes: int = 0) -> Array:
    """The nest as an array of one `NEST` record, which CuPy passes to the kernel by value."""
    nest = np.zeros(1, NEST)
    nest["source_pitch"], nest["target_pitch"] = pitches
    nest["count"], nest["depth"], nest["row_bytes"] = points(loops), len(loops), row_bytes
    for level, loop in enumerate(loops):
        fields = (*loop.axis[1:], loop.turns, *reciprocal(loop.turns), loop.step, loop.last, 0)
        nest["loops"][0, level] = fields
    return nest
