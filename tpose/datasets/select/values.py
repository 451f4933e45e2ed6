"""Finds single values in a coordinate: `level=[200,850]`, `station=[Oslo,Rome]`, `near:48.85`.

Unlike a range, these need no monotonic coordinate. A date stands for all the steps of its period,
and a value that the coordinate has twice gives both positions.
"""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.axes.cuts import Cut, Interval, Nearest, Values
from tpose.axes.names import match_name
from tpose.axes.reshape import Fail
from tpose.axes.selection import Subject
from tpose.axes.words import normalised
from tpose.core.box import Array
from tpose.core.errors import brief, listing
from tpose.core.frozen import frozen
from tpose.core.options import RANGE, SLICE
from tpose.core.positions import Picked, positions_of
from tpose.datasets.coordinates import Coordinate
from tpose.metadata.cf.dates import is_date

_NUMBER = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][+-]?[0-9]{1,3})?")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


@frozen
class End:
    """What one end of a range stands for: one number, or the period from `start` up to `stop`."""

    start: Fraction
    stop: Fraction | None = None


def parse_ends(texts: Sequence[str], coordinate: Coordinate, fail: Fail) -> list[End | None]:
    """None stands for an open end. Beside a number such as 240, 1000 is no year."""
    numeric = any(_NUMBER.fullmatch(each) and not is_date(each) for each in texts)
    return [_end(text, coordinate, numeric, fail) for text in texts]


def _end(text: str, coordinate: Coordinate, numeric: bool, fail: Fail) -> End | None:
    if not text or _INFINITY.fullmatch(text):
        return None
    if _NUMBER.fullmatch(text) and (numeric or not coordinate.calendar):
        return End(Fraction(text))
    name = brief(coordinate.name)
    if not is_date(text):
        fail(
            f"has {brief(text)!r}, which is no number or date",
            f"Write it like {RANGE(f'{name}=2020-03-01..2020-03-31T12:00')}."
            if coordinate.calendar
            else f"Write it like {RANGE(f'{name}=30..60')}, with two dots and no units.",
        )
    if not coordinate.calendar:
        fail(
            f"has a date, but {name} has no units such as 'days since 2000-01-01'",
            "Give its values as numbers.",
        )
    return End(*coordinate.calendar.period(text, fail))


def as_stored(number: Fraction, values: Array, rounded: Callable[[Fraction], int]) -> Any:
    """An end as the coordinate would store it, so that 30.1 finds the float32 nearest to it."""
    if values.dtype.kind != "f":
        return rounded(number)
    largest = Fraction(np.finfo(float).max)
    with np.errstate(over="ignore"):
        return values.dtype.type(float(max(-largest, min(number, largest))))


def texts_of(cut: Cut) -> tuple[str, ...]:
    """The values that a `--range` spells out."""
    if isinstance(cut.take, Interval):
        return tuple(dict.fromkeys((cut.take.first, cut.take.last)))
    assert isinstance(cut.take, Values | Nearest)
    return cut.take.texts if isinstance(cut.take, Values) else (cut.take.text,)


def has_words(cut: Cut) -> bool:
    """Whether a `--range` has a value that can only be a name."""
    numbers = (_NUMBER, _INFINITY)
    texts = filter(None, texts_of(cut))
    return any(not (is_date(text) or any(n.fullmatch(text) for n in numbers)) for text in texts)


def by_names(names: Sequence[str], name: str, cut: Cut, subject: Subject) -> range | Picked:
    """The positions that have the cut's names, in a coordinate of text that is called `name`."""
    fail, texts, places = subject.failure(cut.text), texts_of(cut), dict[str, list[int]]()
    for place, each in enumerate(names):
        places.setdefault(normalised(each), []).append(place)
    if isinstance(cut.take, Nearest) or (isinstance(cut.take, Interval) and len(texts) > 1):
        example = RANGE(f"{brief(cut.axis)}=[{','.join(map(brief, names[:2]))}]", quoted=True)
        fail(
            f"needs numbers or dates, and {brief(name)} of {subject.label} has names",
            f"List those, as in {example}, or select by position with {SLICE}.",
        )
    found: list[int] = []
    for text in map(normalised, texts):
        if (known := text if text in places else match_name(text, places)) is None:
            fail(
                f"has {brief(text)!r}, which {brief(name)} of {subject.label} lacks",
                f"Its values are {listing(list(map(brief, places)), 12)}.",
            )
        found += places[known]
    return positions_of(np.array(found))


def by_values(coordinate: Coordinate, cut: Cut, subject: Subject) -> range | Picked:
    """The positions of the cut's values, or that of the value nearest to its own."""
    fail, texts = subject.failure(cut.text), texts_of(cut)
    name = f"{brief(coordinate.name)} of {subject.label}"
    values = np.concatenate([*coordinate.blocks()] or [np.empty(0)])
    order = np.argsort(values, kind="stable")
    order = order[np.isfinite(values[order])]
    if not len(rising := values[order]):
        fail(f"selects nothing, as {name} has no values", "Leave it out.")
    turns = (0, 360, -360) if coordinate.is_longitude else (0,)
    found = []
    for text, end in zip(texts, parse_ends(texts, coordinate, fail), strict=True):
        if end is None:
            fail(f"has {brief(text)!r}, which is no value", "Give numbers or dates.")
        runs = (_equal(rising, End(end.start + turn, end.stop)) for turn in turns)
        if not isinstance(cut.take, Nearest) and (run := next(filter(None, runs), None)):
            found.append(np.sort(order[run.start : run.stop]))
            continue
        nearest = min(_nearest(rising, end.start + turn) for turn in turns)[-1]
        if not isinstance(cut.take, Nearest):
            fail(
                f"has {brief(text)}, which {name} lacks",
                f"Give values that it has; the nearest is {coordinate.show(rising[nearest])}.",
            )
        found.append(order[nearest : nearest + 1])
    return positions_of(np.concatenate(found))


def _equal(rising: Array, end: End) -> range:
    first = bisect.bisect_left(rising, as_stored(end.start, rising, math.ceil))
    if end.stop is not None:
        return range(first, bisect.bisect_left(rising, as_stored(end.stop, rising, math.ceil)))
    return range(first, bisect.bisect_right(rising, as_stored(end.start, rising, math.floor)))


def _nearest(rising: Array, number: Fraction) -> tuple[Fraction, int, int]:
    """The distance, a tie-breaker and the place. As in xarray, a tie goes to the larger value."""
    above = bisect.bisect_left(rising, as_stored(number, rising, math.ceil))
    places = (max(0, above - 1), min(above, len(rising) - 1))
    return min((abs(Fraction(rising[n].item()) - number), -n, n) for n in places)
