"""Rewrites times to the units and the epoch of the first source, exactly or not at all.

12 "hours since 2020-01-03" are 2.5 "days since 2020-01-01". cftime counts the days between the
epochs in their calendar, and the rest is arithmetic on whole numbers of attoseconds. An instant is
counted from day 0 of the Julian day numbers, which the real calendars share.
"""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB
from tpose.datasets.unpack import MISSING, RANGES, is_packed, numbers
from tpose.metadata.cf.references import BOUNDS, named_by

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
_FEW = 64  # times that Python converts faster than NumPy does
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
_SECOND, _MICROSECOND = 10**18, 10**12
_UNITS = {word: n * 10**9 for words, n in _NANOSECONDS.items() for word in words.split()}
# Months and years have a length only where they are all alike.
_IN_CALENDAR = {
    ("month", "360_day"): 30 * _DAY * _SECOND,
    ("common_year", "noleap"): 365 * _DAY * _SECOND,
}
FINER_UNITS = ("hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds")
"""Those to try in turn for times that are no exact number of the first source's unit."""

# The two calendars give the same dates from 1582-10-15 on. xarray writes the second for the first.
_GREGORIAN = {"standard", "proleptic_gregorian"}
_GREGORIAN_START = 2299161 * _DAY * _SECOND
_NOT_A_TIME = -(2**63)  # NumPy's NaT, which xarray stores in int64 without a _FillValue


@frozen
class TimeEncoding:
    """What the numbers of an array of times mean."""

    units: str
    calendar: str
    missing: tuple[Any, ...]  # besides NaN
    scale: tuple[int, int] | None  # the unit and the epoch, if the units are understood

    def in_unit(self, word: str) -> TimeEncoding:
        """The same epoch with one of `FINER_UNITS`, unless the present unit is as fine."""
        since = _SINCE.fullmatch(self.units)
        if not since or not self.scale or self.scale[0] <= _UNITS[word.removesuffix("s")]:
            return self
        return _shared(f"{word} since {since[2]}", self.calendar, self.missing)

    def shares_dates_with(self, other: TimeEncoding) -> bool:
        """Whether the calendars agree, at least since 1582. `Rebasing` refuses earlier times."""
        if self.calendar == other.calendar:
            return True
        return {self.calendar, other.calendar} == _GREGORIAN and bool(self.scale and other.scale)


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


@functools.lru_cache(maxsize=64)
def _shared(units: str, calendar: str, missing: tuple[Any, ...]) -> TimeEncoding:
    return TimeEncoding(units, calendar, missing, _scale(units, calendar))


def _scale(units: str, calendar: str) -> tuple[int, int] | None:
    import cftime

    since = _SINCE.fullmatch(units)
    if not since or not (epoch := _EPOCH.fullmatch(since[2])):
        return None
    word = since[1].lower()
    singular = word if word in _UNITS else word.removesuffix("s")
    unit = _UNITS.get(singular) or _IN_CALENDAR.get((singular, calendar))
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
    seconds, _, digits = seconds.partition(".")
    return (unit, (whole + int(seconds)) * _SECOND + int(digits.ljust(18, "0"))) if unit else None


class InexactError(ValueError):
    """A time cannot be written in the wanted units and type. The argument is its number."""


class CalendarError(ValueError):
    """A time is so early that its date differs between the two Gregorian calendars."""


@frozen
class Rebasing(ValueStep):
    """Takes times from `own` to `wanted`, as numbers of `dtype`."""

    own: TimeEncoding
    wanted: TimeEncoding
    dtype: np.dtype[Any]
    working = 6 * MIB

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        return replace(info, dtype=self.dtype, fill=None)

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        out[...] = self.rebased(items)

    def rebased(self, values: Array) -> Array:
        """The same instants, or an `InexactError`."""
        flat = values.ravel()
        if flat.size <= _FEW:
            return np.array(self._converted(flat), self.dtype).reshape(values.shape)
        result = np.empty(flat.size, self.dtype)
        for start in range(0, flat.size, _PIECE):  # a field of times has few different ones
            piece = flat[start : start + _PIECE]
            if (converted := self._whole_numbers(piece)) is None:
                distinct, places = np.unique(piece, return_inverse=True)
                converted = np.array(self._converted(distinct), self.dtype)[places]
            result[start : start + _PIECE] = converted
        return result.reshape(values.shape)

    def _whole_numbers(self, values: Array) -> Array | None:
        """The fast path, for whole numbers that stay whole. None leaves the times to `_one`."""
        (own_unit, own_epoch), (unit, epoch) = self.own.scale or (1, 0), self.wanted.scale or (1, 0)
        common = math.gcd(own_unit, own_epoch - epoch, unit)
        factor, shift, divisor = own_unit // common, (own_epoch - epoch) // common, unit // common
        least, most = values.min().item(), values.max().item()
        if not max(abs(least), abs(most), 1) * factor + abs(shift) + divisor < 2**62:  # or NaN
            return None
        whole = values.astype(np.int64)
        quotients, remainders = np.divmod(whole * factor + shift, divisor)
        with np.errstate(all="ignore"):
            result: Array = quotients.astype(self.dtype)
            is_exact = (whole == values) & (remainders == 0) & (result.astype("i8") == quotients)
        is_missing = np.isin(values, self.own.missing) | np.isin(result, self.wanted.missing)
        if not is_exact.all() or is_missing.any():
            return None
        self._one(least)  # checks the calendar
        return result

    def _converted(self, values: Array) -> list[float]:
        return [self._one(value) for value in values.tolist()]

    def _one(self, value: float) -> float:
        is_float, wanted = self.dtype.kind == "f", self.wanted
        if value != value or value in self.own.missing or value == _NOT_A_TIME:
            return self._missing(value)
        if math.isinf(value):
            if not is_float:
                raise InexactError(value)
            return value
        # Units that are not understood are equal, and only the type changes.
        (own_unit, own_epoch), (unit, epoch) = self.own.scale or (1, 0), wanted.scale or (1, 0)
        top, bottom = value.as_integer_ratio()
        top = top * own_unit + (own_epoch - epoch) * bottom  # top / bottom is after `epoch`
        if self.own.calendar != wanted.calendar and top < (_GREGORIAN_START - epoch) * bottom:
            raise CalendarError
        try:
            result: float = _nearest(top, bottom * unit, self.dtype)
            found_top, found_bottom = result.as_integer_ratio()
        except OverflowError:
            raise InexactError(value) from None
        is_exact = found_top * unit * bottom == top * found_bottom
        if not is_exact and is_float:
            # 1/24 of a day is no float, so a source that counts so has itself rounded the hour
            # that it means. cftime reads that to the microsecond, which must stay the same.
            meant = Fraction(top, bottom * _MICROSECOND)
            found = Fraction(found_top * unit, found_bottom * _MICROSECOND)
            is_exact = meant.denominator > 1000 and round(meant) == round(found)
        if not is_exact or result in wanted.missing:
            raise InexactError(value)
        return result

    def _missing(self, value: float) -> float:
        """What stands for a missing time in the result."""
        if self.wanted.missing:
            fill: float = self.wanted.missing[0]
            return fill
        if self.dtype.kind == "f":
            return math.nan
        if value == _NOT_A_TIME and self.dtype.str[1:] == "i8":
            return value
        raise InexactError(value)


def _nearest(top: int, bottom: int, dtype: np.dtype[Any]) -> Any:
    """A quotient as a type holds it, or an `OverflowError`."""
    if dtype.kind != "f":
        return dtype.type(top // bottom).item()
    if dtype.itemsize == 8:
        return top / bottom
    with np.errstate(all="ignore"):
        return float(dtype.type(top / bottom))


def wider_types(dtype: np.dtype[Any]) -> Iterator[np.dtype[Any]]:
    """The types to try for rebased times, in turn."""
    yield dtype
    for code in ("f8", "i8") if dtype.kind == "f" else ("i8", "f8"):
        if dtype.str[1:] != code:
            yield np.dtype(code)


def rebased_info(info: ArrayInfo, time: TimeEncoding, dtype: np.dtype[Any]) -> ArrayInfo:
    """The first source's array once others have been rebased to it. Its limits hold no longer."""
    attrs = {key: value for key, value in info.attrs.items() if key not in RANGES}
    if "units" in attrs:  # bounds may inherit theirs
        attrs["units"] = time.units
    changed = ", ".join(filter(None, [info.changed, f"rebased to {time.units}"]))
    if dtype == info.dtype:
        return replace(info, attrs=attrs, changed=changed)
    for key in MISSING:
        if (row := numbers(attrs.pop(key, None))) is not None:
            row = (row if dtype.kind == "f" else row[row == row]).astype(dtype)
            attrs |= {key: row[0] if row.size == 1 else row} if row.size else {}
    fill = attrs["_FillValue"].tobytes() if "_FillValue" in attrs else None
    changed += f" as {dtype}"
    details = info.details.retyped() if info.details else None
    return replace(info, dtype=dtype, attrs=attrs, fill=fill, details=details, changed=changed)
