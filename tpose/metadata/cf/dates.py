"""Converts between typed dates and the numbers of a time coordinate, in that coordinate's calendar.

With `units = "hours since 2020-01-01"` and `calendar = "noleap"`, the date 2020-03-01 is the period
from 1416 up to 1440. cftime knows the calendars; the division into units is exact.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.axes.reshape import Fail
from tpose.core.box import Array
from tpose.core.errors import brief
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo

_DATE = re.compile(
    r"(?P<year>-?[0-9]{4,6}(?=-)|[0-9]{4})(?:[-/](?P<month>[0-9]{1,2})(?:[-/](?P<day>[0-9]{1,2})"
    r"(?:[T ](?P<hour>[0-9]{1,2})(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})"
    r"(?:\.(?P<fraction>[0-9]{1,18}))?)?)?"
    r" ?(?:Z|UTC|(?P<zone>[+-][0-9]{2}):?(?P<zone_minutes>[0-9]{2})?)?)?)?)?"
)
_SINCE = re.compile(r"\s*(\w+)\s+since\s+(.+)", re.IGNORECASE)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_NANOSECONDS = ("nanoseconds", "nanosecond", "ns")  # which xarray writes, and cftime lacks
_MICROSECOND = timedelta(microseconds=1)
_FAILURES = (ValueError, TypeError, OverflowError)  # of cftime


def is_date(text: str) -> bool:
    """Whether text is a year, a month, a day or a time, as ISO 8601 writes them."""
    return _DATE.fullmatch(text) is not None


@frozen
class Calendar:
    """The meaning of the numbers of a time coordinate."""

    epoch: Any  # a `cftime.datetime`
    unit: Fraction  # in seconds

    def numbers(self, dates: Array) -> Array:
        """NumPy's dates as numbers of this unit."""
        return dates.astype(_even_type(dates.dtype)).view(np.int64)

    def period(self, text: str, fail: Fail) -> tuple[Fraction, Fraction]:
        """The start of what a date names, and of what follows: 2020-03 lasts until 2020-04-01."""
        found = _DATE.fullmatch(text)
        assert found is not None
        fields = ("year", "month", "day", "hour", "minute", "second")
        given = {field: int(found[field]) for field in fields if found[field]}
        last, (year, month) = list(given)[-1], (given["year"], given.get("month", 1))
        try:
            start = self._seconds({"month": 1, "day": 1} | given)
            if last in _SECONDS:
                stop = start + _SECONDS[last]
            else:
                year, month = (year + 1, 1) if last == "year" or month == 12 else (year, month + 1)
                year += year == 0 and not self.epoch.has_year_zero
                stop = self._seconds({"year": year, "month": month, "day": 1})
        except _FAILURES:
            fail(
                f"has the date {brief(text)}, which the {self.epoch.calendar} calendar lacks",
                "Give another date. A month alone, as in 2020-02, lasts until its last day.",
            )
        if digits := found["fraction"]:
            start += Fraction(f"0.{digits}")
            stop = start + Fraction(1, 10 ** len(digits))
        zone = found["zone"] or "0"
        ahead = 3600 * int(zone) + 60 * int(zone[0] + (found["zone_minutes"] or "0"))
        return (start - ahead) / self.unit, (stop - ahead) / self.unit

    def _seconds(self, fields: dict[str, int]) -> Fraction:
        import cftime

        with _quietly():
            kind = {"calendar": self.epoch.calendar, "has_year_zero": self.epoch.has_year_zero}
            return _in_seconds(cftime.datetime(**fields, **kind) - self.epoch)

    def show(self, value: Any) -> str | None:
        """A number as a date, or None if it is none."""
        with contextlib.suppress(*_FAILURES), _quietly():
            microseconds = round(Fraction(np.asarray(value).item()) * self.unit * 10**6)
            return str((self.epoch + microseconds * _MICROSECOND).isoformat())
        return None


def calendar_of(info: ArrayInfo) -> Calendar | None:
    """The calendar of an array of NumPy's dates or with CF's units of time; else None."""
    is_numpy = info.dtype.kind == "M"
    found = _SINCE.fullmatch(str(info.attrs.get("units"))[:200])
    if not found and not is_numpy:
        return None
    import cftime

    with contextlib.suppress(*_FAILURES), _quietly():
        if is_numpy:
            name, count = np.datetime_data(_even_type(info.dtype))
            step, second = np.timedelta64(count, name), np.timedelta64(1, "s")  # type: ignore[call-overload]
            unit = Fraction(int(step // second)) or Fraction(1, int(second // step))
            return Calendar(cftime.datetime(1970, 1, 1, calendar="proleptic_gregorian"), unit)
        assert found is not None
        calendar = str(info.attrs.get("calendar", "standard")).strip().lower()
        finest = found[1].lower() in _NANOSECONDS
        units = f"{'microseconds' if finest else found[1]} since {found[2]}"
        epoch, next_one = cftime.num2date([0, 1], units, calendar)
        return Calendar(epoch, _in_seconds(next_one - epoch) / (1000 if finest else 1))
    return None


def _even_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A type of dates in native byte order whose unit always has the same length."""
    return np.dtype("M8[D]") if np.datetime_data(dtype)[0] in "YM" else dtype.newbyteorder("=")


def _in_seconds(duration: timedelta) -> Fraction:
    return Fraction(duration // _MICROSECOND, 10**6)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """cftime warns of years before 1, and the library never prints."""
    with warnings.catch_warnings(action="ignore"):
        yield
