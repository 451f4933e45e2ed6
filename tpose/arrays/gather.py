"""Reads chosen positions of a stored array, and applies an `AxisMap` to them with NumPy alone.

Views and `--verify` read this way. It shares no index arithmetic with the readers and writers that
move a job's data, so a fault in those cannot hide from `--verify`.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.axes.part_cuts import PartCuts
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, corner, grown, part, shape_of, whole, with_item
from tpose.core.collapse import dense_strides
from tpose.core.frozen import replace
from tpose.core.model import opaque
from tpose.core.positions import Picked
from tpose.core.sizes import KIB, MIB, ceil_div

Picks = range | Array
"""Ascending positions along one axis."""

Take = Callable[[Sequence[Picks]], Array]
"""Gives the items at every combination of positions, as `a[np.ix_(*picks)]` does."""

_READ = 4 * MIB  # bytes in one read
_MOST_POSITIONS = 1 << 17  # positions of one axis that are listed at once, at 8 bytes each


class _Span(NamedTuple):
    """What one read covers along one axis."""

    side: slice  # in the stored array
    place: slice  # in the result
    taken: slice | Array | None  # the wanted positions within `side`; None means all


def gather(reader: LazyArray, work: Workspace, picks: Sequence[Picks]) -> Array:
    """Read the items at every combination of `picks`, as opaque bytes.

    With its first two arguments bound, this function is a `Take` for the stored array.
    """
    out = np.empty([len(pick) for pick in picks], opaque(reader.info.dtype))
    if not out.nbytes:
        return out
    access = reader.access
    for cell in itertools.product(*_spans(picks, reader.info.shape, access, out.itemsize)):
        box = tuple(span.side for span in cell)
        into = out[tuple(span.place for span in cell) or ...]
        if all(span.taken is None for span in cell):
            reader.read(box, into, work)
            continue
        with work.borrowed(shape_of(box), out.dtype, access.order) as values:
            reader.read(box, values, work)
            for axis, span in enumerate(cell):
                if span.taken is not None:
                    values = values[(*[slice(None)] * axis, span.taken)]
            into[...] = values
    return out


def _spans(
    picks: Sequence[Picks], shape: Shape, access: Access, itemsize: int
) -> list[list[_Span]]:
    """For each axis, the spans to read. Every combination of them is one box of a few MiB."""
    grain = list(access.chunks or [1] * len(shape))
    read_whole, stride = set(), itemsize
    if not access.chunks:
        for axis in reversed(access.order):
            stride *= shape[axis]
            if stride <= 4 * KIB:  # reading across so small a gap is quicker than another call
                read_whole.add(axis)
                grain[axis] = shape[axis]
    strides = dense_strides(shape, access.order, itemsize)
    gaps = [4 if access.chunks else max(4, 4 * KIB // stride) for stride in strides]
    step = grown(grain, list(map(_reach, picks, grain, gaps)), access.order, _READ // itemsize)
    return [
        list(_cut(pick, step[axis], shape[axis] if axis in read_whole else None))
        for axis, pick in enumerate(picks)
    ]


def _reach(pick: Picks, grain: int, gap: int) -> int:
    """How far one read may extend along an axis: over all the positions, if they lie close."""
    extent = int(pick[-1] - pick[0]) + 1
    return ceil_div(extent, grain) * grain if extent <= gap * len(pick) else grain


def _cut(pick: Picks, step: int, whole_extent: int | None) -> Iterator[_Span]:
    """Group the positions into spans that cross no multiple of `step`."""
    start = 0
    while start < len(pick):
        stop = bisect.bisect_left(pick, (pick[start] // step + 1) * step, start)
        first, last = int(pick[start]), int(pick[stop - 1])
        low, high = (0, whole_extent) if whole_extent else (first, last + 1)
        taken: slice | Array | None = None
        if high - low > stop - start:
            if isinstance(pick, range):
                taken = slice(first - low, last - low + 1, pick.step)
            else:
                taken = np.asarray(pick[start:stop]) - low
        yield _Span(slice(low, high), slice(start, stop), taken)
        start = stop


def take_parts(take: Take, shape: Shape, axes: AxisMap, picks: Sequence[Picks]) -> Array:
    """Pick from the selected and split array, given a `take` for the stored array of `shape`."""
    remaining = iter(picks)
    stored: list[Picks] = []
    shuffled: dict[int, Array] = {}  # for a list or cut parts, where each pick is in `stored`
    flips: list[int] = []
    for axis, (taken, lengths) in enumerate(
        zip(axes.positions_read(shape), axes.split(shape), strict=True)
    ):
        flat = _flat(list(itertools.islice(remaining, len(lengths))), lengths)
        if axes.part_cuts and (cuts := axes.part_cuts[axis]):
            flat, shuffled[axis] = np.unique(_before_cuts(flat, cuts), return_inverse=True)
        if isinstance(taken, Picked):
            listed = taken.array[np.asarray(flat, np.int64)]
            unique, places = np.unique(listed, return_inverse=True)
            shuffled[axis] = places[shuffled[axis]] if axis in shuffled else places
            stored.append(unique)
            continue
        flips += [axis] * (taken.step < 0)
        if isinstance(flat, range):
            positions: Picks = taken[flat.start : flat.stop : flat.step] if flat else range(0)
        else:
            positions = taken.start + taken.step * flat
        stored.append(positions[:: 1 if taken.step > 0 else -1])
    values = take(stored)
    values = np.flip(values, tuple(flips)) if flips else values
    for axis, places in shuffled.items():
        values = values.take(places, axis)
    extents = [len(pick) for pick in picks]
    values = values.reshape(extents[: len(extents) - axes.added] + [1] * axes.added)
    return part(values, whole(extents), [0] * len(extents))  # a new axis may be picked empty


def _before_cuts(positions: Picks, cuts: PartCuts) -> Array:
    """Positions on an axis whose parts are cut, as they were numbered before the cuts."""
    digits = np.unravel_index(np.asarray(positions, np.int64), [len(own) for own in cuts.taken])
    before = [own.start + own.step * digit for own, digit in zip(cuts.taken, digits, strict=True)]
    return np.ravel_multi_index(before, cuts.lengths)


def _flat(picks: Sequence[Picks], lengths: Shape) -> Picks:
    """The positions on an axis of every combination of positions in its parts."""
    if len(picks) == 1:
        return picks[0]
    if not all(map(len, picks)):
        return range(0)
    first, last = (np.ravel_multi_index([p[end] for p in picks], lengths) for end in (0, -1))
    if last - first + 1 == math.prod(map(len, picks)):
        return range(int(first), int(last) + 1)
    return np.ravel_multi_index(np.ix_(*picks), lengths).reshape(-1)


def take_target(take: Take, shape: Shape, axes: AxisMap, picks: Sequence[Picks]) -> Array:
    """Pick from the final result of `axes`, given a `take` for the stored array of `shape`."""
    lengths = axes.parts_shape(shape)
    in_parts: dict[int, Picks] = {}
    within: dict[int, Array] = {}  # for a merged axis, where the picks are among its parts' picks
    for axis, (pick, parts) in enumerate(zip(picks, axes.target_parts, strict=True)):
        own = [lengths[number] for number in parts]
        if len(parts) == 1:
            in_parts[parts[0]] = pick
        elif len(pick) == math.prod(own):
            in_parts |= zip(parts, map(range, own), strict=True)
        else:
            digits = np.unravel_index(np.asarray(pick, np.int64), own)
            unique = [np.unique(digit, return_inverse=True) for digit in digits]
            in_parts |= zip(parts, (values for values, _ in unique), strict=True)
            counts = [max(1, len(values)) for values, _ in unique]
            within[axis] = np.ravel_multi_index([places for _, places in unique], counts)
    values = take_parts(take, shape, axes, [in_parts[number] for number in range(len(lengths))])
    merged = [math.prod(values.shape[number] for number in parts) for parts in axes.target_parts]
    values = values.transpose(axes.permutation.axes).reshape(merged)
    for axis, places in within.items():
        values = values.take(places, axis)
    return values


class GatheringReader(LazyArray):
    """Reads the selected and split array through `gather`.

    `guide` is the engine's reader of the same array. It is asked where the chunks lie, and never
    for values.
    """

    def __init__(self, reader: LazyArray, axes: AxisMap, guide: LazyArray) -> None:
        self._reader, self._axes, self._guide = reader, axes, guide
        self._shape, self.info = reader.info.shape, guide.info

    @property
    def access(self) -> Access:
        access = self._guide.access
        return replace(access, working=access.working + 3 * _READ)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if (number := self._too_scattered(box)) is not None:
            side = box[number]
            middle = (side.start + side.stop) // 2
            for half in (slice(side.start, middle), slice(middle, side.stop)):
                piece = with_item(box, number, half)
                self.read(piece, part(out, piece, corner(box)), work)
            return
        take = functools.partial(gather, self._reader, work)
        picks = [range(side.start, side.stop) for side in box]
        work.copy(out, take_parts(take, self._shape, self._axes, picks))

    def _too_scattered(self, box: Box) -> int | None:
        """The axis along which to halve a box whose positions are too many to list, or None."""
        first, extents = 0, shape_of(box)
        for axis, lengths in enumerate(self._axes.split(self._shape)):
            own = extents[first : first + len(lengths)]
            if math.prod(own) > _MOST_POSITIONS:
                depth = next(depth for depth, extent in enumerate(own) if extent > 1)
                is_listed = self._axes.part_cuts or axis in self._axes.uneven_axes
                if is_listed or own[depth + 1 :] != lengths[depth + 1 :]:
                    return first + depth
            first += len(lengths)
        return None

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._guide.stored_boxes()
