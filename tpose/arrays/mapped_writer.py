"""Applies a step to values on their way to a writer, where `mapped` does so as they are read.

A step that widens items belongs here. Images of uint8 that become float32 are then held, permuted
and kept in scratch at a quarter of the size, and each piece is written while it is in the cache.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Access, Inventory, View, ViewAxis, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, cut_on_grid, part
from tpose.core.frozen import frozen, replace
from tpose.core.in_file import InFile
from tpose.core.model import opaque
from tpose.core.sizes import MIB

PIECE_BYTES = 2 * MIB  # of the result, unless a chunk is larger


@frozen
class MappedWriter(Writer):
    """Takes items of `given`, and hands `stored` the items of `result` that `step` makes."""

    stored: Writer
    order: Shape  # of its axes in memory
    chunks: Shape | None
    step: ValueStep
    given: np.dtype[Any]
    result: np.dtype[Any]
    axes: Shape  # for each of the writer's axes, the axis of the array that the step has described

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        order, start = self.order, corner(box)
        back = sorted(range(len(order)), key=order.__getitem__)
        view = View((0,) * len(box), tuple(ViewAxis(self.axes[n], box[n].stop, 1) for n in order))
        grain = self.chunks or (1,) * len(box)
        for piece in cut_on_grid(box, grain, order, PIECE_BYTES // self.result.itemsize, start):
            items = part(data, piece, start).transpose(order)
            with work.borrowed(items.shape, opaque(self.result), ()) as out:
                at = Positions(view, tuple([piece[axis] for axis in order]))
                if self.step.in_place:
                    work.copy(out, items)
                self.step.apply(items.view(self.given), out.view(self.result), at, work)
                self.stored.write(piece, out.transpose(back), work)

    def reshaped(self, shape: Shape, order: Shape) -> Writer | None:
        """The other shape has other positions, which only a step that works in place ignores."""
        stored = self.stored.reshaped(shape, order) if self.step.in_place else None
        return stored and replace(self, stored=stored, order=order, axes=tuple(range(len(shape))))

    def in_file(self) -> InFile | None:
        stored = self.stored.in_file()
        return self.step.in_file(stored) if stored else None

    def inventory(self, file_length: int | None) -> Inventory | None:
        return self.stored.inventory(file_length)


def access_before(step: ValueStep, stored: Access, given: int, result: int) -> Access:
    """How such a writer writes, if its items grow from `given` bytes to `result`."""
    held = max(PIECE_BYTES, math.prod(stored.chunks or ()) * result)
    return replace(
        stored,
        byte_cost=(stored.byte_cost + step.byte_cost) * result / given,
        growth=stored.growth * result / given,
        working=stored.working + step.working + held + held * given // result,
    )
