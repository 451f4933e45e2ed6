"""Rewrites times to the units and the epoch of the first source, exactly or not at all.

12 "hours since 2020-01-03" are 2.5 "days since 2020-01-01". cftime counts the days between the
epochs in their calendar, and the rest is arithmetic on fractions.
"""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import ArrayInfo, Dataset, opaque
from tpose.core.sizes import MIB
from tpose.datasets.conventions.cf_references import BOUNDS, named_by
from tpose.datasets.unpack import MISSING, RANGES, is_packed, numbers

ATTRIBUTES = ("units", "calendar", *MISSING)
"""Those that a `TimeEncoding` stands for."""

_SINCE = re.compile(r"\s*([a-z_]+)\s+since\s+(\S.*)", re.IGNORECASE)
# cftime's own parser drops what it does not know, such as the zone "-6:00" of CF's example.
_EPOCH = re.compile(
    r"(?:(?P<compact>[0-9]{8})|(?P<date>[+-]?[0-9]{1,6}(?:-[0-9]{1,2}){0,2}))"
    r"(?:(?:T|\s+)(?P<clock>[0-9]{1,2}(?::[0-9]{1,2}(?::[0-9]{1,2}(?:\.[0-9]{0,18})?)?)?))?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?|0?0:00)?\s*",
    re.IGNORECASE,
)
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_DAY = 86400
_FEW = 64
_PIECE = 1 << 14  # times that are Python objects at one moment
_NANOSECONDS = {
    "ns nanosecond": 1,
    "us microsec microsecond": 10**3,
    "ms msec millisec millisecond": 10**6,
    "s sec second": 10**9,
    "min minute": 60 * 10**9,
    "h hr hour": 3600 * 10**9,
    "d day": _DAY * 10**9,
    "week": 7 * _DAY * 10**9,
}
_SECONDS = {word: Fraction(n, 10**9) for words, n in _NANOSECONDS.items() for word in words.split()}
# Months and years have a length only where they are all alike.
_IN_CALENDAR = {
    ("month", "360_day"): Fraction(30 * _DAY),
    ("common_year", "noleap"): Fraction(365 * _DAY),
}


@dataclass(frozen=True, slots=True)
class TimeEncoding:
    """What the numbers of an array of times mean."""

    units: str
    calendar: str
    missing: tuple[Any, ...]  # besides NaN

    def scale(self) -> tuple[Fraction, Fraction] | None:
        """The unit and the epoch in seconds, or None if the units are not understood."""
        return _scale(self.units, self.calendar)


def time_encodings(dataset: Dataset) -> dict[str, TimeEncoding]:
    """Those of a dataset's arrays of times. Bounds inherit what they lack from their coordinate."""
    found: dict[str, TimeEncoding] = {}
    for name, info in dataset.arrays.items():
        if name not in found and (own := _encoding(info, info)):
            found[name] = own
            for path in named_by(dataset, name, *BOUNDS):
                if inherited := _encoding(dataset.arrays[path], info):
                    found[path] = inherited
    return found


def _encoding(info: ArrayInfo, coordinate: ArrayInfo) -> TimeEncoding | None:
    units = info.attrs.get("units", coordinate.attrs.get("units"))
    if not isinstance(units, str) or not _SINCE.fullmatch(units[:200]):
        return None
    if info.dtype.kind not in "iuf" or is_packed(info) or "_Unsigned" in info.attrs:
        return None
    calendar = str(info.attrs.get("calendar", coordinate.attrs.get("calendar", "standard")))
    calendar = calendar.strip().lower()
    rows = [numbers(info.attrs[key]) for key in MISSING if key in info.attrs]
    missing = [each for row in rows if row is not None for each in row.tolist() if each == each]
    return _shared(units, _CALENDARS.get(calendar, calendar), tuple(dict.fromkeys(missing)))


_shared = functools.lru_cache(maxsize=64)(TimeEncoding)


@functools.lru_cache(maxsize=1024)
def _scale(units: str, calendar: str) -> tuple[Fraction, Fraction] | None:
    import cftime

    since = _SINCE.fullmatch(units)
    if not since or not (epoch := _EPOCH.fullmatch(since[2])):
        return None
    word = since[1].lower()
    singular = word if word in _SECONDS else word.removesuffix("s")
    unit = _SECONDS.get(singular) or _IN_CALENDAR.get((singular, calendar))
    compact = epoch["compact"]
    date = f"{compact[:4]}-{compact[4:6]}-{compact[6:]}" if compact else epoch["date"]
    year, month, day = [*map(int, re.split(r"(?<=[0-9])-", date)), 1, 1][:3]
    try:
        with warnings.catch_warnings(action="ignore"):  # of years before 1
            days = cftime.datetime(year, month, day, calendar=calendar).toordinal()
    except (ValueError, TypeError, OverflowError):
        return None
    hours, minutes, seconds = [*(epoch["clock"] or "0").split(":"), "0", "0"][:3]
    whole = days * _DAY + 3600 * int(hours) + 60 * int(minutes)
    ahead = 3600 * int(epoch["hours"] or 0) + 60 * int(epoch["minutes"] or 0)
    whole += ahead if epoch["sign"] == "-" else -ahead
    return (unit, whole + Fraction(seconds)) if unit else None


class InexactError(ValueError):
    """A time cannot be written in the wanted units and type. The argument is its number."""


@dataclass(frozen=True)
class Rebasing:
    """Takes times from `own` to `wanted`, as numbers of `dtype`."""

    own: TimeEncoding
    wanted: TimeEncoding
    dtype: np.dtype[Any]

    def apply(self, values: Array) -> Array:
        """The same instants, or an `InexactError`."""
        flat = values.ravel()
        if flat.size <= _FEW:
            return np.array(self._converted(flat), self.dtype).reshape(values.shape)
        result = np.empty(flat.size, self.dtype)
        for start in range(0, flat.size, _PIECE):  # a field of times has few different ones
            distinct, places = np.unique(flat[start : start + _PIECE], return_inverse=True)
            result[start : start + _PIECE] = np.array(self._converted(distinct), self.dtype)[places]
        return result.reshape(values.shape)

    def _converted(self, values: Array) -> list[int | float]:
        terms = _terms(self.own, self.wanted)
        return [self._one(value, *terms) for value in values.tolist()]

    def _one(self, value: float, factor: int, shift: int, divisor: int, unit: Fraction) -> float:
        is_float = self.dtype.kind == "f"
        if value != value or value in self.own.missing:
            if self.wanted.missing or is_float:
                fill: float = (*self.wanted.missing, math.nan)[0]
                return fill
            raise InexactError(value)
        if math.isinf(value):
            if is_float:
                return value
            raise InexactError(value)
        top, bottom = value.as_integer_ratio()
        top, bottom = top * factor + shift * bottom, bottom * divisor
        if is_float:
            with np.errstate(all="ignore"):
                result = float(self.dtype.type(top / bottom))
        else:
            result, limits = top // bottom, np.iinfo(self.dtype)
            result = min(max(result, limits.min), limits.max)
        if math.isinf(result) or result in self.wanted.missing:
            raise InexactError(value)
        found_top, found_bottom = result.as_integer_ratio()
        if found_top * bottom == top * found_bottom:
            return result
        # 1/24 of a day is no float, so a source that counts so has itself rounded the hour that
        # it means. cftime reads it to the nearest microsecond, and that must stay the same.
        meant, found = (each * unit * 10**6 for each in (Fraction(top, bottom), Fraction(result)))
        if is_float and meant.denominator > 1000 and round(meant) == round(found):
            return result
        raise InexactError(value)


@functools.lru_cache(maxsize=64)
def _terms(own: TimeEncoding, wanted: TimeEncoding) -> tuple[int, int, int, Fraction]:
    """A number n becomes `(n * factor + shift) / divisor` of the wanted unit, which comes last."""
    mine, theirs = own.scale(), wanted.scale()
    if mine is None or theirs is None:  # then the units are equal, and only the type changes
        return 1, 0, 1, Fraction(_DAY)
    ratio, shift = mine[0] / theirs[0], (mine[1] - theirs[1]) / theirs[0]
    divisor = math.lcm(ratio.denominator, shift.denominator)
    return int(ratio * divisor), int(shift * divisor), divisor, theirs[0]


def wider_types(dtype: np.dtype[Any]) -> Iterator[np.dtype[Any]]:
    """The types to try for rebased times, in turn."""
    yield dtype
    for code in ("f8", "i8") if dtype.kind == "f" else ("i8", "f8"):
        if dtype.str[1:] != code:
            yield np.dtype(code)


def rebased_info(info: ArrayInfo, time: TimeEncoding, dtype: np.dtype[Any]) -> ArrayInfo:
    """The first source's array once others have been rebased to it. Its limits hold no longer."""
    attrs = {key: value for key, value in info.attrs.items() if key not in RANGES}
    changed = ", ".join(filter(None, [info.changed, f"rebased to {time.units}"]))
    if dtype == info.dtype:
        return replace(info, attrs=attrs, changed=changed)
    for key in MISSING:
        if (row := numbers(attrs.pop(key, None))) is not None:
            row = (row if dtype.kind == "f" else row[row == row]).astype(dtype)
            attrs |= {key: row[0] if row.size == 1 else row} if row.size else {}
    fill = attrs["_FillValue"].tobytes() if "_FillValue" in attrs else None
    changed += f" as {dtype}"
    details = info.details and info.details.retyped()
    return replace(info, dtype=dtype, attrs=attrs, fill=fill, details=details, changed=changed)


class RebasingReader(Reader):
    """A reader of items of the type `stored`, rebased."""

    def __init__(self, reader: Reader, stored: np.dtype[Any], rebasing: Rebasing) -> None:
        self._reader, self._stored, self._rebasing = reader, stored, rebasing

    @property
    def access(self) -> Access:
        inner = self._reader.access
        return replace(inner, working=inner.working + 8 * MIB)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        stored = work.array("times", out.shape, opaque(self._stored))
        self._reader.read(box, stored, work)
        out.view(self._rebasing.dtype)[...] = self._rebasing.apply(stored.view(self._stored))
