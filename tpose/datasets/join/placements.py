"""Gives a joined array one placement and one quantity, in which each position keeps its labels.

Three planes of one channel each, at 1.0, 1.1 and 1.2 GHz, become a row with a step of 0.1 GHz.
At 1.0, 1.1 and 1.5 GHz no row fits, and they become a `Listed` coordinate. Sources whose origin
is 0 in all of them have recorded none, and are laid end to end.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpose.axes.names import axis_label
from tpose.core.box import with_item
from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import Names
from tpose.core.placement import Linear, Listed, Placement
from tpose.core.quantity import PerPosition, Quantity
from tpose.datasets.compare.labels import DifferenceError, conformed, shown, tolerance
from tpose.datasets.join.ordering import Span

_NEUTRAL = {"unit": None, "scale": 1.0, "offset": 0.0}


class Labels(NamedTuple):
    """What one source says about its part of an array, in the axes of the whole."""

    length: int  # along the joined axis
    placement: Placement | None
    quantity: Quantity | None


class UnevenError(Exception):
    """No step gives the parts their coordinates. The first that is off has this `number`."""

    def __init__(self, number: int, cause: str, *, are_placed: bool = True) -> None:
        super().__init__(number, cause)
        self.number, self.cause = number, cause
        self.are_placed = are_placed  # whether the parts have origins, by which they can be sorted
        self.can_list = False  # whether a `Listed` coordinate would do
        # A coordinate that this part shares with those before it, as a message gives it.
        self.repeated: str | None = None
        self.restarts = False  # whether it begins where the first part does


class Course:
    """The placements of an array's `parts` along the joined `axis`, in the units of the first.

    With `like_first`, the rows of the first part go on through the others, whatever those say.
    """

    def __init__(
        self, parts: Sequence[Labels], axis: int, names: Names, *, like_first: bool
    ) -> None:
        self._axis, self._names, self._like_first = axis, names, like_first
        self._lengths = [part.length for part in parts]
        self._first = parts[0].placement or Placement(len(names))
        self._all = [self._conformed(part.placement) for part in parts]

    def _conformed(self, placement: Placement | None) -> Placement:
        first = self._first
        if placement == first:
            return first
        try:
            return conformed(first, placement, self._names)
        except DifferenceError:
            if not self._like_first:
                raise
        lists = placement.lists if placement else ()
        own = Placement(first.rank, (), tuple(e for e in lists if e.axis in (self._axis, None)))
        return replace(conformed(replace(first, rows=()), own, self._names), rows=first.rows)

    def _rows(self, number: int) -> list[Linear]:
        return [each.rows[number] for each in self._all]

    @property
    def has_no_origin(self) -> bool:
        """Whether the axis has a step, and starts at 0 in every part. On the sky, 0 is a place."""
        rows = [row for each in self._all for row in each.along(self._axis)]
        return bool(rows) and not any(row.origin or row.is_offset for row in rows)

    @property
    def starts_at_edge(self) -> bool:
        """Whether the first sample of every part has its edge at 0, and so its centre beyond."""
        rows = [row for each in self._all for row in each.along(self._axis)]
        return bool(rows) and all(np.isclose(r.origin / r.steps[self._axis], 0.5) for r in rows)

    def _moving(self) -> tuple[list[int], list[int]]:
        """The rows that place the parts along the axis, and the constant ones that differ."""
        rows, rank = self._first.rows, self._first.rank
        along = [number for number, row in enumerate(rows) if row.steps[self._axis]]
        if self.has_no_origin:
            along = []
        constant = (number for number, row in enumerate(rows) if not any(row.steps[:rank]))
        return along, [
            number
            for number in constant
            if np.ptp([row.origin for row in self._rows(number)]) > tolerance(rows[number])
        ]

    def spans(self) -> tuple[str, list[Span | None]] | None:
        """The name of the coordinate by which the parts can be sorted, and its span in each."""
        (along, gaining), rows, axis = self._moving(), self._first.rows, self._axis
        if along:
            return self._row_spans(max(along, key=lambda number: abs(rows[number].steps[axis])))
        for listed in (each for each in self._first.lists if each.is_numeric):
            if (every := self._lists(listed)) and (listed.axis == axis or len(set(every)) > 1):
                pieces = ([np.array(each.values)] if each.values else [] for each in every)
                return listed.name, list(map(Span.of, pieces))
        return self._row_spans(gaining[0]) if gaining else None

    def _row_spans(self, number: int) -> tuple[str, list[Span | None]]:
        steps = ((row.origin, row.steps[self._axis]) for row in self._rows(number))
        return self._name(self._first.rows[number]), [
            Span(origin, origin + step * (length - 1), step >= 0, step <= 0) if length else None
            for (origin, step), length in zip(steps, self._lengths, strict=True)
        ]

    def _name(self, row: Linear) -> str:
        own = self._names[self._axis] if row.steps[self._axis] else None
        return row.name or own or axis_label(self._names, self._axis).replace(" ", "_")

    def _lists(self, listed: Listed) -> list[Listed] | None:
        """A list in every part, if it can run along the joined axis and no part lacks it."""
        found = (next((e for e in own.lists if e.name == listed.name), None) for own in self._all)
        every = [each for each in found if each and each.axis in (self._axis, None)]
        return every if len(every) == len(self._all) else None

    def joined(self, warn: Warn, *, may_list: bool, end_to_end: bool) -> Placement | None:
        """The placement of the whole. Only if it `may_list` can a row give way to a list.

        If other arrays are laid `end_to_end`, so are parts that all have one origin. The smaller
        levels of a pyramid start at the centre of their first sample, and so not at 0.
        """
        first, axis = self._first, self._axis
        along, gaining = ([], []) if self._like_first else self._moving()
        if end_to_end and all(len({row.origin for row in self._rows(n)}) == 1 for n in along):
            along = []
        if not along and not self._like_first:
            self._check_steps()
        # An axis has one step, so only the rows of one frame can change along it together.
        together = [*first.along(axis), *(first.rows[number] for number in gaining)]
        is_one = len(together) < 2 or all(
            row.frame and row.frame == together[0].frame for row in together
        )
        rows, listed = dict(enumerate(first.rows)), {}
        for number in (*along, *gaining):
            try:
                rows[number] = self._even(number, may_change=is_one or number in along)
            except UnevenError as error:
                others = (
                    step for n, step in enumerate(rows[number].steps[: first.rank]) if n != axis
                )
                error.can_list = not any(others) and not rows[number].is_offset
                if not (may_list and error.can_list):
                    raise
                listed[number] = self._listed(number)
                # Marked as one that runs along the axis, so that `without` finds it.
                rows[number] = _with_step(rows[number], axis, 1.0)
        whole = Placement(first.rank, tuple(rows.values()))
        if gaining:  # the joined axis takes the place of the one that a slice has dropped
            kept = (
                n
                for n in range(first.rank, first.width)
                if not any(rows[g].steps[n] for g in gaining)
            )
            columns = [*range(first.rank), *kept]
            narrower = (
                replace(row, steps=tuple(row.steps[n] for n in columns)) for row in whole.rows
            )
            whole = replace(whole, rows=tuple(narrower))
        if listed:
            whole = _without_rows(whole, set(listed), axis, warn)
        whole = replace(whole, lists=(*self._joined_lists(warn), *listed.values()))
        return whole if whole.rows or whole.lists else None

    def _check_steps(self) -> None:
        """Parts that are laid end to end must have one step."""
        for number, first in enumerate(self._first.rows):
            for place, row in enumerate(self._rows(number)):
                steps = first.steps[self._axis], row.steps[self._axis]
                if abs(steps[0] - steps[1]) * max(1, self._lengths[place] - 1) > tolerance(first):
                    both = " and ".join(shown(step, first.unit) for step in steps)
                    label = axis_label(self._names, self._axis)
                    raise UnevenError(
                        place, f"differ in the voxel size along {label}: {both}", are_placed=False
                    )

    def _even(self, number: int, *, may_change: bool) -> Linear:
        """A row with the step that gives every position its coordinate."""
        first, rows, axis = self._first.rows[number], self._rows(number), self._axis
        lengths = np.array(self._lengths)
        starts, own = np.cumsum(lengths) - lengths, first.steps[axis]
        origins = np.array([row.origin for row in rows])
        ends = origins + np.array([row.steps[axis] for row in rows]) * (lengths - 1)
        origin, last = origins[np.argmax(lengths > 0)], ends[lengths > 0][-1:].sum()

        def off(step: float) -> Any:
            errors = origins - origin - step * starts, ends - origin - step * (starts + lengths - 1)
            slack = tolerance(_with_step(first, axis, step))
            return np.flatnonzero((np.maximum(*map(np.abs, errors)) > slack) & (lengths > 0))

        spread = float(last - origin) / max(1, int(lengths.sum()) - 1)
        for step in (own, spread) if may_change and spread else (own,):
            if not off(step).size:
                return replace(_with_step(first, axis, step), origin=float(origin))
        usual = own if lengths[0] > 1 or len(rows) < 3 else float(origins[1] - origin)
        place = max(1, int(next(iter(off(usual)), 1)))
        values = (shown(float(each), first.unit) for each in (ends[place - 1], origins[place]))
        steps = {shown(row.steps[axis], first.unit): None for row in (first, rows[place])}
        more = f", in steps of {' and '.join(steps)}" if own else ""
        cause = "are not evenly spaced in {}: one ends at {} and the other starts at {}"
        error = UnevenError(place, cause.format(self._name(first), *values) + more)
        slack = tolerance(_with_step(first, axis, usual))
        before, after = sorted([origin, ends[place - 1]]), sorted([origins[place], ends[place]])
        if (shared := max(before[0], after[0])) <= min(before[1], after[1]) + slack:
            error.repeated = f"{self._name(first)} {shown(float(shared), first.unit)}"
            error.restarts = bool(abs(origins[place] - origin) <= slack)
        raise error

    def _listed(self, number: int) -> Listed:
        first = self._first.rows[number]
        values = tuple(
            row.origin + position * row.steps[self._axis]
            for row, length in zip(self._rows(number), self._lengths, strict=True)
            for position in range(length)
        )
        return Listed(self._name(first), first.unit, self._axis, values)

    def _joined_lists(self, warn: Warn) -> Iterator[Listed]:
        known = {each.name: each for own in reversed(self._all) for each in own.lists}
        own = {each.name: each for each in self._first.lists}
        for name, listed in (own | known).items():
            if listed.axis not in (self._axis, None):
                yield from [listed] if name in own else []
            elif (every := self._lists(listed)) is None:
                warn(f"only some of the sources have the {name}, which is left out.")
            elif listed.axis is None and len(set(every)) == 1:
                yield listed
            else:
                pairs = zip(every, self._lengths, strict=True)
                values = (each.values * (n if each.axis is None else 1) for each, n in pairs)
                joined: Any = tuple(itertools.chain.from_iterable(values))
                yield replace(listed, axis=self._axis, values=joined)


def _with_step(row: Linear, axis: int, step: float) -> Linear:
    return replace(row, steps=with_item(row.steps, axis, step))


def _without_rows(whole: Placement, stale: set[int], axis: int, warn: Warn) -> Placement:
    """The placement without these rows. A frame holds only as a whole, but for a map's CRS."""
    frames = (whole.rows[number].frame for number in stale)
    broken = {frame.kind for frame in frames if frame} - {"map"}
    if broken - {"specimen"}:
        warn("the joined axis is not evenly spaced, so the affine is left out; coordinates remain.")
    if broken:
        return whole.without({axis})
    return replace(whole, rows=tuple(r for n, r in enumerate(whole.rows) if n not in stale))


def joined_quantity(parts: Sequence[Labels], axis: int) -> Quantity | None:
    """The first part's quantity, with all parts' values of what any has for each position."""
    whole, every = parts[0].quantity, [part.quantity or Quantity() for part in parts]
    for field, neutral in _NEUTRAL.items():
        own = [getattr(each, field) for each in every]
        if any(isinstance(each, PerPosition) and each.axis == axis for each in own):
            values = itertools.chain.from_iterable(
                each.values
                if isinstance(each, PerPosition)
                else [neutral if each is None else each] * part.length
                for each, part in zip(own, parts, strict=True)
            )
            changes: Any = {field: PerPosition(axis, tuple(values))}
            whole = replace(whole or Quantity(), **changes)
    return whole
