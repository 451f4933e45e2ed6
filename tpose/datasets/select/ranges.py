"""Turns a `--range` of coordinate values into positions along its axis.

Because the coordinate is monotonic, two counts give the answer: how many of its values lie below
the range, and how many above. `values.py` finds single values, and `longitudes.py` crosses an edge.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.axes.cuts import Cut, Interval
from tpose.axes.names import axis_label
from tpose.axes.selection import Subject
from tpose.core.box import Array
from tpose.core.errors import brief
from tpose.core.frozen import replace
from tpose.core.options import CONCAT, RANGE, SLICE, SORT
from tpose.core.placement import Listed, Sampling
from tpose.core.positions import Picked
from tpose.datasets.coordinates import Coordinate, names_in, sampled_coordinate, stored_coordinate
from tpose.datasets.select.longitudes import around_the_globe
from tpose.datasets.select.named_arrays import check_readable
from tpose.datasets.select.placed import coordinate_along, is_called, names_along
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes, has_names
from tpose.datasets.select.values import (
    End,
    as_stored,
    by_names,
    by_values,
    has_words,
    parse_ends,
    texts_of,
)
from tpose.datasets.sources import Sources, in_whole_file
from tpose.formats.base import Source


class Ranges:
    """Looks ranges up in the coordinates of a source, each pair of the two only once."""

    def __init__(self, source: Source, sources: Sources, shared: SharedAxes) -> None:
        self._source, self._sources, self._shared = source, sources, shared
        self._found: dict[tuple[str, Cut], range | Picked] = {}

    def locate(self, subject: Subject, axis: AxisOf, cut: Cut) -> range | Picked:
        """The positions along an axis whose coordinate values lie in the cut's interval."""
        fail, (path, number) = subject.failure(cut.text), axis
        name = axis_label(subject.names, number)
        info, typed = self._source.dataset.arrays[path], str(cut.axis)
        placed, found = (
            coordinate_along(info, number, typed),
            _coordinate_path(self._shared, axis, cut),
        )
        listed, is_text = (
            names_along(info, number),
            found and has_names(self._source.dataset.arrays[found]),
        )
        if listed and not is_text and (has_words(cut) or {*texts_of(cut)} <= {*listed.values}):
            return by_names(list(map(str, listed.values)), name, cut, subject)
        # A coordinate array comes first, unless only the placement has one of the name typed.
        is_named = placed is not None and is_called(placed, typed) and typed.lower() != name.lower()
        if found and (not is_named or self._shared.coordinates_called(typed)):
            if (found, cut) not in self._found:
                self._found[found, cut] = self._in_stored(self._source, found, cut, subject)
            return self._found[found, cut]
        if not is_named and (taken := self._in_whole_file(subject, axis, cut)) is not None:
            return taken
        if isinstance(placed, Listed):
            coordinate = Coordinate(placed.name, lambda: iter([np.array(placed.values)]))
            return _positions(coordinate, cut, subject)
        if placed is None or info.placement is None:
            fail(
                f"needs a coordinate, and {brief(name)} of {subject.label} has none",
                f"Select by position instead, with {SLICE}.",
            )
        if info.placement.sampling(number) is None:
            fail(
                f"needs a linear coordinate, and {brief(name)} of {subject.label} is projected",
                f"Select by position instead, with {SLICE}.",
            )
        is_own = is_named or placed in info.placement.in_frame("map")
        if is_own and len(placed.axes(info.ndim)) > 1:
            fail(
                f"needs a coordinate that runs along one axis, and {subject.label} is rotated",
                f"Select by position instead, with {SLICE}.",
            )
        sampling = Sampling(placed.steps[number], placed.unit, placed.origin)
        sampling = sampling if is_own else info.placement.sampling(number) or sampling
        coordinate = sampled_coordinate(
            typed if is_named else name, sampling, subject.shape[number]
        )
        is_longitude = is_own and (placed.name, placed.unit) == ("x", "degree")
        return _positions(replace(coordinate, is_longitude=is_longitude), cut, subject)

    def _in_whole_file(self, subject: Subject, axis: AxisOf, cut: Cut) -> range | Picked | None:
        with in_whole_file(self._sources, self._source.dataset, axis[0]) as around:
            if not around:
                return None
            (source, path), arrays = around, around[0].dataset.arrays
            if (number := axis[1] + arrays[path].ndim - len(subject.shape)) < 0:
                return None
            found = _coordinate_path(SharedAxes(source.dataset), (path, number), cut)
            fits = found and arrays[found].shape[:1] == (subject.shape[axis[1]],)
            return self._in_stored(source, found, cut, subject) if found and fits else None

    def _in_stored(self, source: Source, path: str, cut: Cut, subject: Subject) -> range | Picked:
        fail = subject.failure(cut.text)
        check_readable(source.dataset.arrays[path], path)
        if has_names(source.dataset.arrays[path]):
            return by_names(names_in(source, path), path, cut, subject)
        if not (coordinate := stored_coordinate(source, path)):
            fail(
                f"needs numbers or dates, and the coordinate {brief(path)} of {subject.label} has "
                f"the type {source.dataset.arrays[path].type_label}",
                f"Select by position instead, with {SLICE}.",
            )
        joined = self._sources.join
        can_sort = joined is not None and joined.axis is not None and not joined.sort
        return _positions(coordinate, cut, subject, can_sort=can_sort)


def _coordinate_path(shared: SharedAxes, axis: AxisOf, cut: Cut) -> str | None:
    """The axis's own coordinate, unless the cut names another one, or has words for values."""
    own = shared.coordinate(axis)
    called = shared.coordinates_called(cut.axis) if isinstance(cut.axis, str) else []
    if called and own not in called:
        return next((path for path, _ in shared.same_as([axis]) if path in called), own)
    names = shared.names_along(axis) if has_words(cut) else []
    return own if own in names or not names else names[0]


def _positions(
    coordinate: Coordinate, cut: Cut, subject: Subject, *, can_sort: bool = False
) -> range | Picked:
    """The positions of the values in the cut's interval. `can_sort` is for an unsorted join."""
    if not isinstance(cut.take, Interval):
        return by_values(coordinate, cut, subject)
    ends, label, fail = (cut.take.first, cut.take.last), subject.label, subject.failure(cut.text)
    low, high = parse_ends(ends, coordinate, fail)
    if coordinate.is_longitude and low and high:
        values = np.concatenate([*coordinate.blocks()] or [np.empty(0)])
        if around := around_the_globe(values, low.start, high.start):
            return around
    backwards = low and high and low.start >= (high.stop or high.start) and low != high
    if backwards:
        low, high = high, low
    scan = _Scan()
    for values in coordinate.blocks():
        scan.add(values, low, high)
    name = brief(coordinate.name)
    if not scan.count:
        fail(f"selects nothing from {label}, whose {name} is empty", "Leave it out.")
    if not scan.rises and not scan.falls:
        fail(
            f"needs a monotonic coordinate, and {name} of {label} is not: its values lie from "
            f"{coordinate.show(scan.least)} to {coordinate.show(scan.most)}",
            f"Add {SORT}, or select by position with {SLICE}."
            if can_sort
            else f"Select by position instead, with {SLICE}.",
        )
    first, last = (scan.least, scan.most) if scan.rises else (scan.most, scan.least)
    extent = f"{name} of {label} runs from {coordinate.show(first)} to {coordinate.show(last)}"
    if backwards and coordinate.is_longitude and scan.rises:
        fail(
            f"would wrap around, and {extent}, which is not around the globe",
            "Put the smaller end first.",
        )
    before, after = (scan.below, scan.above) if scan.rises else (scan.above, scan.below)
    beyond = _beyond_the_edge(low, high, scan) if coordinate.is_longitude else None
    if not (taken := range(before, scan.count - after)):
        remedy = "Give a range that holds at least one of its values."
        if beyond:
            remedy = f"There, those longitudes are {RANGE(f'{name}={beyond}')}."
        elif coordinate.calendar and any(re.fullmatch("[0-9]{4}", text) for text in ends):
            remedy += " Four digits are a year; for a stored number, add .0 to it."
        elif coordinate.calendar and any(re.fullmatch("[0-9]{6,}", text) for text in ends):
            remedy += " Write a date with hyphens, as in 2020-03-01."
        fail(f"selects nothing, as {extent}", remedy)
    if beyond and len(taken) < scan.count:
        fail(
            f"crosses the edge of the longitudes, as {extent}",
            f"Take each side on its own, the other one with {RANGE(f'{name}={beyond}')}, and "
            f"{CONCAT} the two.",
        )
    return taken


def _beyond_the_edge(low: End | None, high: End | None, scan: _Scan) -> str | None:
    """The part of a range of longitudes that the coordinate counts from another meridian.

    Where longitudes run from 0 to 359, the range -20..40 has such a part: 340..359.
    """
    if not low or not high or not np.isfinite([scan.least, scan.most]).all():
        return None
    least, most = Fraction(scan.least.item()), Fraction(scan.most.item())
    for turn in (360, -360):
        first, last = max(low.start + turn, least), min(high.start + turn, most)
        if first <= last and (first or last):  # 180..360 is a hemisphere, and does not mean 0 too
            return f"{float(first):g}..{float(last):g}"
    return None


@dataclass
class _Scan:
    """What the blocks of a coordinate have shown so far."""

    count: int = 0
    below: int = 0
    above: int = 0
    rises: bool = True
    falls: bool = True
    least: Any = None
    most: Any = None
    last: Any = None

    def add(self, values: Array, low: End | None, high: End | None) -> None:
        run = np.append(values[0] if self.last is None else self.last, values)  # NaN fails both
        self.rises &= bool(np.all(run[:-1] <= run[1:]))
        self.falls &= bool(np.all(run[:-1] >= run[1:]))
        known = [] if self.last is None else [self.least, self.most]
        self.least = functools.reduce(np.fmin, known, np.fmin.reduce(values))
        self.most = functools.reduce(np.fmax, known, np.fmax.reduce(values))
        self.count, self.last = self.count + len(values), values[-1]
        if low:
            self.below += int(np.count_nonzero(values < as_stored(low.start, values, math.ceil)))
        if high and high.stop is not None:
            self.above += int(np.count_nonzero(values >= as_stored(high.stop, values, math.ceil)))
        elif high:
            self.above += int(np.count_nonzero(values > as_stored(high.start, values, math.floor)))
