"""Ties cuts to one array, which gives the positions that are taken along each of its axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.axes.cuts import Bin, Cut, Flip, Nearest, NewAxis, Shuffle
from tpose.axes.lists import Listing, check_room
from tpose.axes.names import describe
from tpose.axes.part_cuts import PartCuts
from tpose.axes.pattern import Parts, Pattern
from tpose.axes.reshape import Fail, expanded, part_lengths
from tpose.core.box import Shape
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_RANK, Names
from tpose.core.options import ONE_BASED, SLICE
from tpose.core.positions import Binned, Picked, as_array, positions_of, span_of, within

Index = list[range | Picked | Binned | int | None]
"""As in NumPy: an integer drops its axis, and None adds one."""


@frozen
class Subject:
    """The array that is cut. Messages call it `label`."""

    label: str
    shape: Shape
    names: Names

    def failure(self, text: str) -> Fail:
        """Raises errors about the option `text`."""

        def fail(cause: str, remedy: str) -> NoReturn:
            raise UsageError(f"{text} {cause}: {describe(self.shape, self.names)}.", remedy)

        return fail

    def has_axis_of(self, cut: Cut) -> bool:
        """Whether the array has the axes that a cut by number or by position needs."""
        rank = len(self.shape)
        if isinstance(cut.take, NewAxis) or cut.least_rank:
            return cut.least_rank <= rank
        return isinstance(cut.axis, int) and -rank <= cut.axis < rank

    def axis_of(self, cut: Cut) -> int:
        """The axis of a cut by number or by position; for a new axis, the one that it precedes."""
        rank, fail = len(self.shape), self.failure(cut.text)
        if cut.least_rank > rank:
            fail(
                f"indexes {cut.least_rank} {'axis' if cut.least_rank == 1 else 'axes'}, but "
                f"{self.label} has {rank}",
                "Give at most one index for each axis.",
            )
        if not self.has_axis_of(cut):
            fail(
                f"names an axis that {self.label} does not have",
                f"Its axes are 0 to {rank - 1}, or 1 to {rank} with {ONE_BASED}."
                if rank
                else "It has no axes.",
            )
        return int(cut.axis) % (rank + isinstance(cut.take, NewAxis))


@frozen
class Placed:
    """A cut on one axis of one array, or on one of the `parts` that a pattern splits it into."""

    cut: Cut
    axis: int
    part: str | None = None
    parts: Parts = ()
    lengths: tuple[tuple[str, int], ...] = ()  # the pattern's


def place_labels(
    subject: Subject, cuts: Iterable[Cut], pattern: Pattern, text: str, others: Sequence[Placed]
) -> list[Placed]:
    """Place cuts that use the names on the left of a pattern, which messages call `text`.

    The pattern describes the axes that the `others` leave.
    """
    rank = len(subject.shape)
    dropped = {each.axis for each in others if each.cut.drops_axis}
    added = [each.axis for each in others if isinstance(each.cut.take, NewAxis)]
    axes: list[int | None] = []
    for axis in range(rank + 1):
        axes += [None] * added.count(axis) + [axis] * (axis < rank and axis not in dropped)
    left, _ = expanded(pattern, len(axes), subject.label, subject.failure(text))
    placed = []
    for cut in cuts:
        for stored, parts in zip(axes, left, strict=True):
            if cut.axis not in parts:
                continue
            if stored is None:
                subject.failure(cut.text)(
                    f"cuts an axis that {subject.label} gains", "Leave it out."
                )
            part = str(cut.axis) if len(parts) > 1 else None
            placed.append(Placed(cut, stored, part, parts, pattern.lengths))
    return placed


def selection(
    subject: Subject, placed: Sequence[Placed], locate: Callable[[int, Cut], range | Picked]
) -> AxisMap:
    """The map that does these cuts. `locate` gives the positions of a range on an axis."""
    index: Index = []
    uneven: list[PartCuts | None] = [None] * len(subject.shape)
    for axis in range(len(subject.shape) + 1):
        own = [each for each in placed if each.axis == axis]
        index += [None for each in own if isinstance(each.cut.take, NewAxis)]
        if axis == len(subject.shape):
            break
        bins = [each for each in own if isinstance(each.cut.take, Bin)]
        cuts = [each.cut for each in own if not each.part and each not in bins]
        taken = _taken(subject, subject.shape[axis], cuts, functools.partial(locate, axis))
        if (of_parts := [each for each in own if each.part]) and bins:
            subject.failure(bins[0].cut.text)(
                f"is for an axis of {subject.label} that is also cut or binned by its parts",
                "Split the axis in one command, and bin the result in a second.",
            )
        if of_parts:
            assert not isinstance(taken, int)  # a pattern does not describe an axis that is dropped
            taken, uneven[axis] = _within_parts(subject, taken, of_parts)
        index.append(_binned(subject, taken, [each.cut for each in bins]) if bins else taken)
    if len(index) > MAX_RANK:
        fail = subject.failure(placed[0].cut.text)
        fail(f"gives more than {MAX_RANK} axes to {subject.label}", "Add fewer new axes.")
    return replace(AxisMap.selecting(subject.shape, subject.names, index), part_cuts=tuple(uneven))


def _binned(
    subject: Subject, taken: range | Picked | int, cuts: Sequence[Cut]
) -> range | Picked | Binned:
    fail, wanted = subject.failure(cuts[0].text), cuts[0].take
    assert isinstance(wanted, Bin)
    if any(cut.take != wanted for cut in cuts):
        fail(f"bins one axis of {subject.label} twice", "Give each axis one length.")
    if isinstance(taken, int):
        fail(f"bins an axis of {subject.label} of which one position is taken", "Leave it out.")
    if wanted.size is None and not taken:
        fail(f"reduces an axis of {subject.label} that is empty", "Leave it out.")
    if wanted.size == 1 or not taken:
        return taken
    return Binned(taken, wanted.size or len(taken), drops=wanted.size is None)


def _taken(
    subject: Subject, extent: int, cuts: Sequence[Cut], locate: Callable[[Cut], range | Picked]
) -> range | Picked | int:
    """A range comes first, and a slice counts within it. What is left is flipped and shuffled."""
    ranges = [cut for cut in cuts if cut.is_by_value]
    slices = [
        c for c in cuts if isinstance(c.take, slice | int | Listing) and c.take != slice(None)
    ]
    is_point = bool(ranges) and isinstance(ranges[0].take, Nearest)
    for same in (ranges + slices,) if is_point else (ranges, slices):
        if len(same) > 1 and any(cut.take != same[0].take for cut in same):
            texts = " with ".join(dict.fromkeys(cut.text for cut in same))
            subject.failure(brief(texts))(
                f"cuts one axis of {subject.label} twice", "Write one cut that does both."
            )
    taken = locate(ranges[0]) if ranges else range(extent)
    if is_point or not cuts:
        return next(iter(taken), 0) if is_point else taken
    key, remembered = (extent, taken, *cuts), cuts[-1].remembered
    if key not in remembered:
        left = _sliced(subject, taken, slices[0], is_range=bool(ranges)) if slices else taken
        remembered.clear()
        remembered[key] = left if isinstance(left, int) else _reordered(left, extent, cuts)
    found: range | Picked | int = remembered[key]
    return found


def _sliced(
    subject: Subject, taken: range | Picked, cut: Cut, *, is_range: bool
) -> range | Picked | int:
    fail, count = subject.failure(cut.text), len(taken)
    what = f"{'a range' if is_range else 'an axis'} of length {count} in {subject.label}"
    if isinstance(cut.take, Listing):
        return within(taken, _checked(cut.take, count, what, fail))
    if isinstance(cut.take, int):
        if not -count <= cut.take < count:
            fail(
                f"has the position {cut.take}, which is beyond {what}",
                f"Give 0 to {count - 1}, or -1 for the last." if count else "Leave it out.",
            )
        return taken[cut.take]
    assert isinstance(cut.take, slice)
    taken = taken[cut.take]
    if count and not taken:
        fail(
            f"selects nothing from {what}",
            f"Give START:STOP with START below both STOP and {count}; STOP is not included."
            if (cut.take.step or 1) > 0
            else "With a negative step, START must be above STOP, as in 9:4:-1.",
        )
    return taken


def _checked(listed: Listing, count: int, what: str, fail: Fail) -> range | Picked:
    """The positions on an axis of `count`, none of them counted from its end."""
    positions, span = listed.positions, span_of(listed.positions)
    if listed.mask_length not in (None, count):
        fail(
            f"has a mask of length {listed.mask_length}, for {what}",
            "Give True or False for each position, or list the positions.",
        )
    if listed.may_be_mask and len(positions) == count:
        fail(
            f"has only 0 and 1, so it may be a mask or positions for {what}",
            "Save a mask as booleans, with .astype(bool), or as the words True and False.",
        )
    least, most = sorted((span[0], span[-1]))
    if least < -count or most >= count:
        from_one = " If the list counts from 1, subtract 1." * (least > 0 and most == count)
        fail(
            f"has the position {most if most >= count else least}, which is beyond {what}",
            f"Give 0 to {count - 1}, or -1 for the last.{from_one}" if count else "Leave it out.",
        )
    return positions_of(as_array(positions) % count) if least < 0 else positions


def _reordered(taken: range | Picked, extent: int, cuts: Sequence[Cut]) -> range | Picked:
    if isinstance(taken, range) and abs(taken.step) > extent:  # it would overflow as a stride
        taken = range(taken.start, taken.start + len(taken))
    if any(isinstance(cut.take, Flip) for cut in cuts):
        taken = taken[::-1]
    for cut in cuts:
        if isinstance(cut.take, Shuffle) and taken:
            check_room(len(taken), cut.take.memory, cut.text)
            order = np.random.default_rng(cut.take.seed).permutation(len(taken))
            return within(taken, positions_of(order))
    return taken


def _within_parts(
    subject: Subject, taken: range | Picked, placed: Sequence[Placed]
) -> tuple[range | Picked | int, PartCuts | None]:
    """Cut the parts of an axis, of which the positions `taken` are left.

    With `(t z=5 c=2)`, `t=:3` narrows those to 0:30, and `c=1` to 1::2. No range expresses `z=:2`,
    so that cut is returned beside them. With a list anywhere, the result is one list.
    """
    first = placed[0]

    def no_coordinate(cut: Cut) -> NoReturn:
        subject.failure(cut.text)(
            f"is for a part of a split axis of {subject.label}, which has no coordinate",
            f"Use {SLICE}, or give the range for the whole axis.",
        )

    fail = subject.failure(first.cut.text)
    lengths = part_lengths(first.parts, len(taken), dict(first.lengths), subject.label, fail)
    index = [
        _taken(subject, length, [each.cut for each in placed if each.part == name], no_coordinate)
        for name, length in zip(first.parts, lengths, strict=True)
    ]
    own = [range(i, i + 1) if isinstance(i, int) else i for i in index]
    if not taken:
        return taken, None
    cuts = PartCuts(lengths, tuple(each for each in own if isinstance(each, range)))
    if isinstance(taken, Picked) or len(cuts.taken) < len(own):
        flat = np.ravel_multi_index(np.ix_(*map(as_array, own)), lengths).reshape(-1)
        listed = within(taken, positions_of(flat))
        return listed[0] if all(isinstance(each, int) for each in index) else listed, None
    if (even := cuts.as_range()) is None:
        return taken, cuts
    start, step = taken[even.start], taken.step * even.step
    if all(isinstance(each, int) for each in index):
        return start, None
    return range(start, start + len(even) * step, step), None
