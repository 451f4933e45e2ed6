"""Applies a step to the values of an array as they are read.

A `ValueStep` says what becomes of an array's description and of its items, and knows no format.
`mapped` does the rest: it buffers the stored items, tells the planner what that costs, and keeps
the fast paths of the array below. The steps themselves are in `steps/`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpose.core.access import Access, LazyArray, View, Workspace
from tpose.core.box import Array, Box, Shape, corner, cut_box, relative, shape_of, slab
from tpose.core.frozen import frozen, replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import MIB

_USUAL_READ = 2 * MIB  # one call reads about this much of the result, or one chunk


class Positions(NamedTuple):
    """Where the items that a step is given lie in the array that the step has described.

    The items may have been cut, flipped and split since, and come with their axes in memory order.
    So a step with one factor for each channel, along axis 1, takes `factors[at.along(1)]`.
    """

    view: View
    box: Box

    def along(self, axis: int) -> Array:
        """The position of each item along an axis, in a shape that broadcasts against the items."""
        positions = np.full((1,) * len(self.box), self.view.start[axis])
        sides = np.ix_(*(range(side.start, side.stop) for side in self.box))
        for side, each in zip(sides, self.view.axes, strict=True):
            if each.source == axis:
                positions = positions + each.step * side
        return positions

    def of(self, index: Shape) -> Shape:
        """The position of `items[index]`, for a message."""
        position = list(self.view.start)
        for number, side, each in zip(index, self.box, self.view.axes, strict=True):
            position[each.source] += each.step * (side.start + int(number))
        return tuple(position)

    def pieces(self, most: int) -> Iterator[tuple[Any, Positions]]:
        """Parts of at most `most` items, each with its index into the items."""
        box, start = self.box, corner(self.box)
        for piece in cut_box(box, slab(shape_of(box), range(len(box)), most), start):
            yield relative(piece, start) or ..., Positions(self.view, piece)


class ValueStep(Protocol):
    """A change to each item of an array. Any thread may apply it, and it must survive pickling."""

    in_place: bool = False  # the items keep their size, and `apply` finds them in `out` already
    most_items: int | None = None  # given to `apply` at once, so that they stay in the cache
    byte_cost: float = 0  # seconds for each byte of the result
    working: int = 0  # bytes that a thread needs beside `items` and `out`

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        """The array after the step. Its shape stays, and its type may change."""

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        """Fill `out` from `items`, or raise a `TposeError`. Both are typed, with any strides."""

    def plain(self) -> ValueStep:
        """The same step in plain NumPy, for `--verify`, if `apply` is compiled."""
        return self

    def keeps_fill(self, info: ArrayInfo) -> bool:
        """Whether the fill value becomes that of `describe(info)`, as sparse arrays need."""
        return False

    def in_file(self, stored: InFile) -> InFile | None:
        """The result as the compiled relay takes it, if the relay can do the step."""
        return None


def mapped(array: LazyArray, step: ValueStep) -> LazyArray:
    """The array whose items have passed `step`."""
    info = array.info
    return _Mapped(array, step, step.describe(info), step.keeps_fill(info))


@frozen
class _Mapped(LazyArray):
    stored: LazyArray
    step: ValueStep
    info: ArrayInfo
    keeps_fill: bool
    view: View | None = None  # that `stored` is of the array which the step has described

    @property
    def access(self) -> Access:
        inner, have, want = self.stored.access, self.stored.info.dtype, self.info.dtype
        if want.hasobject and not have.hasobject:
            # Text is held as read, as decoded and as encoded, each in an object of its own.
            inner = replace(inner, item_bytes=3 * have.itemsize + 256)
        shrunk = have.itemsize / max(1, want.itemsize, inner.item_bytes)
        held = max(int(_USUAL_READ * shrunk), math.prod(inner.chunks or ()) * have.itemsize)
        return replace(
            inner,
            byte_cost=inner.byte_cost * (1 if want.hasobject else shrunk) + self.step.byte_cost,
            growth=inner.growth * (1 if want.hasobject else shrunk),
            working=inner.working + self.step.working + (0 if self.step.in_place else held),
        )

    @cached_property
    def _layout(self) -> tuple[Shape, View]:
        """The memory order of the stored items, and the view with its axes in that order."""
        order = self.stored.access.order
        start, axes = self.view or View.of_all(self.info.shape)
        return order, View(start, tuple(axes[axis] for axis in order))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if self.step.in_place:
            self._read(box, out, out, work)
            return
        with work.borrowed(out.shape, opaque(self.stored.info.dtype), self._layout[0]) as items:
            self._read(box, items, out, work)

    def _read(self, box: Box, items: Array, out: Array, work: Workspace) -> None:
        self.stored.read(box, items, work)
        (order, view), step = self._layout, self.step
        items = _typed(items, self.stored.info.dtype).transpose(order)
        out = _typed(out, self.info.dtype).transpose(order)
        at = Positions(view, tuple([box[axis] for axis in order]))
        if step.most_items is None or items.size <= step.most_items:
            step.apply(items, out, at, work)
            return
        for own, piece in at.pieces(step.most_items):
            step.apply(items[own], out[own], piece, work)

    def second_opinion(self) -> LazyArray:
        return replace(self, stored=self.stored.second_opinion(), step=self.step.plain())

    def strided(self, view: View) -> LazyArray | None:
        if self.view or (stored := self.stored.strided(view)) is None:
            return None
        return replace(self, stored=stored, info=view.describe(self.info), view=view)

    def in_file(self) -> InFile | None:
        stored = self.stored.in_file()
        return self.step.in_file(stored) if stored else None

    def prefetch(self, box: Box) -> None:
        self.stored.prefetch(box)

    def holds(self, box: Box) -> bool:
        return not self.keeps_fill or self.stored.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self.stored.stored_boxes() if self.keeps_fill else None


def _typed(items: Array, dtype: np.dtype[Any]) -> Array:
    return items if dtype.hasobject else items.view(dtype)
