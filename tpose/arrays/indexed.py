"""Presents an array as an `AxisMap` leaves it: selected, split, with new axes, permuted and merged.

Contiguous storage takes a selection and a split as strides (`strided.py`), and a stream skips what
is not wanted (`sequential.py`). From any other storage, boxes around the wanted items are read
(`cover.py`). A list of positions is then taken from what the ranges leave (`picked.py`),
and bins are made of what both leave (`binned.py`).
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from tpose.arrays.deferred import decoded
from tpose.arrays.in_memory import InMemory
from tpose.arrays.mapped import ValueStep, mapped
from tpose.axes.axis_map import AxisMap, unchanged
from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray, View, ViewAxis, Workspace
from tpose.core.box import Array, Box, Shape
from tpose.core.frozen import replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo
from tpose.core.positions import Binned, Picked, positions_of, unbinned
from tpose.core.sizes import MIB

T = TypeVar("T")

_WORTH_DECODING = 8 * MIB  # `gather` reads a smaller array in a few calls


def indexed(
    array: LazyArray, axes: AxisMap, spool_folder: str | None = None, step: ValueStep | None = None
) -> LazyArray:
    """The result of `axes`. A stream that must be read out of order is copied to `spool_folder`.

    A `step` is applied to the parts, after the cuts and splits and before the permutation.
    """
    if step:
        array = mapped(parts_of(array, axes, spool_folder), step)
        axes = AxisMap(axes.permutation, axes.names, groups=axes.groups)
    if not axes.changes:
        return array
    info = array.info
    if not info.nbytes:
        return InMemory(b"", axes.apply(info))
    parts = _selected(array, axes, spool_folder)
    if not axes.groups:
        return _Indexed(array, axes, parts, spool_folder)
    from tpose.arrays.merged import AxisMerge, Merged

    unmerged = replace(axes, names=(None,) * len(axes.permutation), groups=())
    inner = _Indexed(array, unmerged, parts, spool_folder)
    return Merged(inner, axes.apply(info), AxisMerge.of(axes, info.shape))


def parts_of(array: LazyArray, axes: AxisMap, spool_folder: str | None = None) -> LazyArray:
    """The array as the permutation of `axes` finds it: selected, split and with new axes."""
    if not (axes.selects or axes.factors or axes.added):
        return array
    return indexed(array, _unpermuted(axes, axes.added), spool_folder)


def _unpermuted(axes: AxisMap, added: int) -> AxisMap:
    count = len(axes.permutation) - axes.added + added
    permutation = Permutation(range(count))
    return replace(axes, permutation=permutation, names=(None,) * count, added=added, groups=())


def _selected(array: LazyArray, axes: AxisMap, spool_folder: str | None) -> LazyArray:
    """The parts of the stored axes, in their stored order."""
    if axes.is_binned:
        return _binned(array, axes, spool_folder)
    if lists := _lists(axes):
        return _picked(array, axes, lists, spool_folder)
    cuts = axes.selects or axes.factors
    if (cuts or axes.groups) and array.access.ordered:
        from tpose.arrays.sequential import spooled, streamed

        view = _view_of(axes, array.info.shape)
        if axes.groups or any(axis.step < 0 for axis in view.axes):
            return spooled(array, view, spool_folder)
        return streamed(array, view)
    if not cuts:
        return array
    view = _view_of(axes, array.info.shape)
    if strided := array.strided(view):
        return strided
    from tpose.arrays.cover import CoverReader

    return CoverReader(array, view)


def _binned(array: LazyArray, axes: AxisMap, spool_folder: str | None) -> LazyArray:
    """Bins are made of what the cuts leave, and are then split like any other positions."""
    from tpose.arrays.binned import binned

    assert axes.reduction
    before, after = _steps(axes, ())
    before = replace(before, ranges=tuple(each and unbinned(each) for each in axes.ranges))
    if array.access.ordered:
        from tpose.arrays.sequential import spooled

        everything = _view_of(replace(before, ranges=()), array.info.shape)
        array = spooled(array, everything, spool_folder)
    taken = axes.positions_read(array.info.shape)
    if taken != tuple(map(range, array.info.shape)):
        array = indexed(array, before, spool_folder)
    sizes = tuple(each.size if isinstance(each, Binned) else 1 for each in axes.ranges)
    bins = binned(array, sizes, axes.reduction)
    return indexed(bins, after, spool_folder)


def _lists(axes: AxisMap) -> dict[int, Picked]:
    """The lists of positions, by stored axis. The longest is last, so a box sorts it once."""
    lists = {axis: each for axis, each in enumerate(axes.ranges) if isinstance(each, Picked)}
    return dict(sorted(lists.items(), key=lambda item: len(item[1])))


def _steps(axes: AxisMap, lists: Container[int]) -> tuple[AxisMap, AxisMap]:
    """The maps before and after the lists: one takes the ranges, and one splits what is left."""
    ranges = tuple(None if axis in lists else each for axis, each in enumerate(axes.ranges))
    before = replace(unchanged((None,) * axes.source_rank), ranges=ranges)
    return before, replace(_unpermuted(axes, 0), ranges=())


def _picked(
    array: LazyArray, axes: AxisMap, lists: dict[int, Picked], spool_folder: str | None
) -> LazyArray:
    from tpose.arrays.picked import PickedReader

    before, after = _steps(axes, lists)
    if array.access.ordered:
        from tpose.arrays.sequential import spooled

        array = spooled(array, _view_of(before, array.info.shape), spool_folder)
    else:
        array = _selected(array, before, spool_folder)
    for axis, picked in lists.items():
        array = PickedReader(array, axis, picked)
    return _selected(array, after, spool_folder)


def _gathered(stored: LazyArray, axes: AxisMap, spool_folder: str | None) -> LazyArray:
    """The parts, by `gather.py`. Chunks that a list would decode many times are decoded once."""
    from tpose.arrays.cover import CoverReader
    from tpose.arrays.gather import GatheringReader

    axes, lists = _unpermuted(axes, 0), _lists(axes)
    guide = (
        _selected(stored, axes, None)
        if lists
        else CoverReader(stored, _view_of(axes, stored.info.shape))
    )
    access, is_large = guide.access, guide.info.nbytes > _WORTH_DECODING
    if not (is_large and access.chunks and access.visits) or access.item_bytes:
        return GatheringReader(stored, axes, guide)

    before, after = _steps(axes, lists)
    ranges = list(before.ranges or (None,) * axes.source_rank)
    ranks: list[Picked | None] = [None] * len(ranges)
    for axis, picked in lists.items():
        rising = np.unique(picked.array)
        ranges[axis], ranks[axis] = positions_of(rising), Picked(rising.searchsorted(picked.array))
    copy = decoded(_gathered(stored, replace(before, ranges=tuple(ranges)), None), spool_folder)
    return _gathered(copy, replace(after, ranges=tuple(ranks)), None)


def _view_of(axes: AxisMap, shape: Shape) -> View:
    """The selection and the splits of a map, as steps along the stored axes."""
    strides = list(axes.strides(shape))
    return View(
        tuple(start for start, _ in strides),
        tuple(
            ViewAxis(source, length, step)
            for source, lengths in enumerate(axes.split(shape))
            for length, step in zip(lengths, strides[source][1], strict=True)
        ),
    )


class _Indexed(LazyArray):
    """Adds the new axes to `parts`, which are the selection from `stored`, and permutes them."""

    def __init__(
        self, stored: LazyArray, axes: AxisMap, parts: LazyArray, spool_folder: str | None
    ) -> None:
        self._stored, self._axes, self._parts, self._folder = stored, axes, parts, spool_folder
        # For each part, the axis that it becomes. The new parts come last.
        self._back = axes.permutation.inverse().axes
        self._count = len(self._back) - axes.added

    @cached_property
    def info(self) -> ArrayInfo:  # type: ignore[override]
        return self._axes.apply(self._stored.info)

    def _outer(self, values: Sequence[T], new: T) -> tuple[T, ...]:
        """From one value for each axis of `parts` to one for each of our own."""
        return self._axes.permutation.apply((*values, *[new] * self._axes.added))

    def _inner(self, box: Box) -> Box:
        return tuple([box[axis] for axis in self._back[: self._count]])

    @property
    def access(self) -> Access:
        inner = self._parts.access
        return replace(
            inner,
            order=(*self._back[self._count :], *(self._back[part] for part in inner.order)),
            chunks=self._outer(inner.chunks, 1) if inner.chunks else None,
            shards=self._outer(inner.shards, 1) if inner.shards else None,
            origin=self._outer(inner.origin, 0) if inner.origin else None,
            visits=self._outer(inner.visits, 1.0) if inner.visits else None,
            uneven=tuple(self._back[part] for part in inner.uneven),
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        own = out.transpose(self._back).squeeze(tuple(range(self._count, out.ndim)))
        self._parts.read(self._inner(box), own, work)

    def second_opinion(self) -> LazyArray:
        """`gather.py` works out the cuts and splits anew, with arithmetic of its own."""
        if self._axes.is_binned:  # its own steps each have their second opinion
            return _Indexed(self._stored, self._axes, self._parts.second_opinion(), self._folder)
        parts = stored = self._stored.second_opinion()
        if self._axes.selects or self._axes.factors:
            parts = _gathered(stored, self._axes, self._folder)
        return _Indexed(stored, self._axes, parts, self._folder)

    def in_file(self) -> InFile | None:
        if (own := self._parts.in_file()) is None:
            return None
        shape, strides = self._outer(own.shape, 1), self._outer(own.strides, own.itemsize)
        return own._replace(shape=shape, strides=strides)

    def prefetch(self, box: Box) -> None:
        self._parts.prefetch(self._inner(box))

    def holds(self, box: Box) -> bool:
        return self._parts.holds(self._inner(box))

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes = self._parts.stored_boxes()
        return None if boxes is None else (self._outer(box, slice(0, 1)) for box in boxes)
