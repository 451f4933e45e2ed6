"""Cuts one axis of the result into the portions that `--split` asks for, and labels them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from tpose.axes import pieces
from tpose.axes.splits import PERIODS, Shares
from tpose.core.box import Array
from tpose.core.errors import UsageError, brief
from tpose.core.options import SORT, SPLIT
from tpose.core.positions import values_at
from tpose.core.sizes import ceil_div
from tpose.datasets.coordinates import names_in, stored_coordinate
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes, has_names
from tpose.datasets.select.values import as_stored
from tpose.datasets.sources import Sources, in_whole_file
from tpose.datasets.split.division import Division, SplitAxis, Take
from tpose.formats.base import Source
from tpose.metadata.cf.dates import Calendar

MAX_TARGETS = 100_000


class Date(str):
    """A date as ISO 8601 writes it, which also takes a specification such as `%Y%m%d`."""

    date: Any

    @classmethod
    def of(cls, date: Any, text: str) -> Self:
        """`date` is one of cftime's."""
        made = cls(text)
        made.date = date
        return made

    def __format__(self, specification: str) -> str:
        is_for_date = "%" in specification
        return (
            self.date.strftime(specification) if is_for_date else format(str(self), specification)
        )


def too_many(count: int) -> UsageError:
    """The error for a split beyond the limit."""
    return UsageError(
        f"{SPLIT} would make {count:,} targets, and the limit is {MAX_TARGETS:,}.",
        f"Make longer pieces, as with {SPLIT('0=1000')}.",
    )


class Portions:
    """The portions of one axis. Its coordinate is read only if they, or their labels, need it."""

    def __init__(self, division: Division, axis: SplitAxis, sources: Sources) -> None:
        self._division, self.axis, self._sources = division, axis, sources
        self.takes: Sequence[Take]
        self.names: Sequence[str | int]  # what `{}` stands for
        into, length = axis.split.into, axis.length
        if not length:
            self._fail("names an empty axis", "Leave it out.")
        if isinstance(into, Shares):
            if into.total not in (None, length):
                self._fail(
                    f"has lengths that add up to {into.total}, but the axis has {length}",
                    f"Make them add up to {length}, or give shares, as in train:90%,val:10%.",
                )
            ends = [math.floor(end * length) for end in into.ends]
            self.takes, self.names = _runs([0, *ends]), into.names
        elif isinstance(into, str):
            self.takes, self.names = self._periods(into)
        elif (count := ceil_div(length, into or 1)) > MAX_TARGETS:
            raise too_many(count)
        else:
            self.takes = _runs([*range(0, length, into), length]) if into else range(length)
            self.names = range(count)
        if into is not None:
            self._check_runs()

    def _fail(self, cause: str, remedy: str) -> NoReturn:
        raise UsageError(f"{self.axis.split.text} {cause}.", remedy)

    def _check_runs(self) -> None:
        division, runs = self._division, [each for each in self.takes if isinstance(each, range)]
        for name, run in zip(self.names, runs, strict=True):
            if not run:
                self._fail(
                    f"leaves {brief(name)} none of the {self.axis.length} positions",
                    "Give it a larger share, or leave it out.",
                )
        shapes = {path: division.dataset.arrays[path].true_shape for path in self.axis.axes}
        strides = (
            pieces.stride_along(division.whole[path], shapes[path], axis)
            for path, axis in self.axis.axes.items()
        )
        stride = math.lcm(*strides)
        if (end := next((run.stop for run in runs if run.stop % stride), None)) is not None:
            self._fail(
                f"ends a piece at {end}, within a run of {stride} that the pattern merges",
                f"Make pieces of a multiple of {stride}, or split the result in a second command.",
            )

    def _periods(self, period: str) -> tuple[list[range], list[Date]]:
        values, calendar = self._coordinate or (None, None)
        if values is None or calendar is None:
            self._fail(
                "needs dates, and its axis has no coordinate with units such as "
                "'days since 2000-01-01'",
                f"Give a number of positions, as in {SPLIT(f'{self.axis.split.axis}=12')}.",
            )
        falls = bool(values[0] > values[-1])
        rising = values[::-1] if falls else values
        if not np.all(rising[:-1] <= rising[1:]) or None in map(calendar.show, rising[[0, -1]]):
            self._fail(
                "needs dates that are all there and in order",
                f"Join the sources with {SORT}, or give a number of positions.",
            )
        edges, names = [0], list[Date]()
        while edges[-1] < len(rising):
            date = calendar.date(rising[edges[-1]])
            fields = f"{date.year:0{4 + (date.year < 0)}}", f"{date.month:02}", f"{date.day:02}"
            names.append(Date.of(date, "-".join(fields[: PERIODS.index(period) + 1])))
            stop = as_stored(calendar.period(names[-1], self._fail)[1], rising, math.ceil)
            edges.append(bisect.bisect_left(rising, stop, edges[-1] + 1))
            if len(names) > MAX_TARGETS:
                raise too_many(len(names))
        if falls:
            return _runs([len(rising) - edge for edge in reversed(edges)]), names[::-1]
        return _runs(edges), names

    @cached_property
    def labels(self) -> Sequence[object]:
        """What `{AXIS}` stands for: the period, or the first position's value, name or number."""
        if isinstance(self.axis.split.into, str):
            return self.names
        firsts = [each if isinstance(each, int) else each.start for each in self.takes]
        if self._coordinate is None:
            return firsts
        values, calendar = self._coordinate[0][firsts], self._coordinate[1]
        if calendar and all(texts := [calendar.show(each) or "" for each in values]):
            are_days = all(text.endswith("T00:00:00") for text in texts)
            shown = (text.partition("T")[0] if are_days else text for text in texts)
            return [Date.of(calendar.date(v), text) for v, text in zip(values, shown, strict=True)]
        # By way of text, float32's 30.1 stays 30.1.
        return [float(str(v)) for v in values] if values.dtype.kind == "f" else values.tolist()

    @cached_property
    def _coordinate(self) -> tuple[Array, Calendar | None] | None:
        """The value or the name of each position of the result, if it has any."""
        division = self._division
        for path, number in self.axis.axes.items():
            axes, info = division.whole[path], division.dataset.arrays[path]
            if (axis := axes.sources[number]) is None or (axes.part_cuts and axes.part_cuts[axis]):
                continue
            found = self._stored(division.source, division.shared, (path, axis))
            found = found or self._in_whole_file(path, axis)
            if not found and (lists := [each for each in info.lists if each.axis == axis]):
                # Names come before numbers, as a channel's before its wavelength.
                listed = max(lists, key=lambda each: isinstance(each.values[0], str))
                found = np.array(listed.values), None
            if found and len(found[0]) == info.shape[axis]:
                return values_at(found[0], axes.positions(info.shape)[axis]), found[1]
        return None

    def _stored(
        self, source: Source, shared: SharedAxes, axis: AxisOf
    ) -> tuple[Array, Calendar | None] | None:
        called = shared.coordinates_called(str(self.axis.split.axis))
        same = [path for path, _ in shared.same_as([axis])] if called else []
        path = next((each for each in called if each in same), None) or shared.coordinate(axis)
        if path is None or source.dataset.arrays[path].problem:
            return None
        if has_names(source.dataset.arrays[path]):
            return np.array(names_in(source, path)), None
        found = stored_coordinate(source, path)
        return (np.concatenate(list(found.blocks())), found.calendar) if found else None

    def _in_whole_file(self, path: str, axis: int) -> tuple[Array, Calendar | None] | None:
        """The coordinate of `FILE:NAME` lies beside that array."""
        dataset = self._division.source.dataset
        with in_whole_file(self._sources, dataset, path) as around:
            if not around:
                return None
            source, own = around
            axis += source.dataset.arrays[own].ndim - dataset.arrays[path].ndim
            if axis < 0:
                return None
            return self._stored(source, SharedAxes(source.dataset), (own, axis))


def _runs(edges: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(edges)))
