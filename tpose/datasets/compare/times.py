"""Rewrites times to the units and the epoch of the first source, exactly or not at all.

12 "hours since 2020-01-03" are 2.5 "days since 2020-01-01". `metadata/cf/dates.py` reads the units,
and the rest is arithmetic on whole numbers of attoseconds. An instant is counted from day 0 of the
Julian day numbers, which the real calendars share.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.numbers import is_among
from tpose.core.quantity import SCALING
from tpose.core.sizes import MIB
from tpose.metadata.cf import dates
from tpose.metadata.cf.quantities import MISSING, RANGES, UNSIGNED, numbers
from tpose.metadata.cf.references import BOUNDS, named_by

DURATION = "none"
"""The calendar of times that have no epoch, such as a forecast's lead time."""

_DAY = 86400
_FEW = 64  # times that Python converts faster than NumPy does
_PIECE = 1 << 14  # times that are Python objects at one moment
_SECOND, _MICROSECOND = 10**18, 10**12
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
        since, finer = dates.split_units(self.units), dates.duration(word)
        if not (finer and self.scale) or self.scale[0] <= finer * _SECOND:
            return self
        return _shared(f"{word} since {since[1]}" if since else word, self.calendar, self.missing)

    def converts_to(self, other: TimeEncoding) -> bool:
        """Whether times can be brought to the other units and calendar."""
        are_known = self.units == other.units or bool(self.scale and other.scale)
        return are_known and self.shares_dates_with(other)

    def shares_dates_with(self, other: TimeEncoding) -> bool:
        """Whether the calendars agree, at least since 1582. `Rebasing` refuses earlier times."""
        if self.calendar == other.calendar:
            return True
        return {self.calendar, other.calendar} == _GREGORIAN and bool(self.scale and other.scale)


def time_encodings(dataset: Dataset) -> dict[str, TimeEncoding]:
    """Those of a dataset's arrays of times. Bounds inherit what they lack from their coordinate."""
    found: dict[str, TimeEncoding] = {}
    for name, info in dataset.arrays.items():
        # An amount of time, such as a day's sunshine, is data like any other.
        is_label = name in dataset.relations.coordinates or info.is_own_axis(name)
        if name not in found and (own := _encoding(info, info, is_label=is_label)):
            found[name] = own
            for path in named_by(dataset, name, *BOUNDS):
                if inherited := _encoding(dataset.arrays[path], info, is_label=True):
                    found[path] = inherited
    return found


def _encoding(info: ArrayInfo, coordinate: ArrayInfo, *, is_label: bool) -> TimeEncoding | None:
    units = info.attrs.get("units", coordinate.attrs.get("units"))
    if not isinstance(units, str):
        return None
    may_last = is_label or str(info.attrs.get("dtype")).startswith(
        "timedelta"
    )  # as xarray marks it
    is_duration = may_last and dates.duration(units) is not None
    if not is_duration and not dates.split_units(units):
        return None
    if info.dtype.kind not in "iuf" or info.attrs.keys() & {*SCALING, UNSIGNED}:
        return None
    calendar = dates.calendar_name(info.attrs.get("calendar", coordinate.attrs.get("calendar")))
    rows = [numbers(info.attrs[key]) for key in MISSING if key in info.attrs]
    missing = [each for row in rows if row is not None for each in row.tolist() if each == each]
    return _shared(units, DURATION if is_duration else calendar, tuple(dict.fromkeys(missing)))


@functools.lru_cache(maxsize=64)
def _shared(units: str, calendar: str, missing: tuple[Any, ...]) -> TimeEncoding:
    if calendar == DURATION and (seconds := dates.duration(units)):
        return TimeEncoding(units, calendar, missing, (int(seconds * _SECOND), 0))
    found = dates.parse(units, calendar)
    scale = (int(found.unit * _SECOND), int(found.epoch * _SECOND)) if found else None
    return TimeEncoding(units, calendar, missing, scale)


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
        is_missing = is_among(values, self.own.missing) | is_among(result, self.wanted.missing)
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
    info = replace(info, quantity=None)  # it is read again from the attributes
    changed = ", ".join(filter(None, [info.changed, f"rebased to {time.units}"]))
    if dtype == info.dtype:
        return replace(info, attrs=attrs, changed=changed)
    for key in MISSING:
        if (row := numbers(attrs.pop(key, None))) is not None:
            row = (row if dtype.kind == "f" else row[row == row]).astype(dtype)
            attrs |= {key: row[0] if row.size == 1 else row} if row.size else {}
    fill = attrs["_FillValue"].tobytes() if "_FillValue" in attrs else None
    changed += f" as {dtype}"
    return info.retyped(dtype=dtype, attrs=attrs, fill=fill, changed=changed)
