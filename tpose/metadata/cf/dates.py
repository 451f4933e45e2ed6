"""CF's units of time: the one parser of them, and typed dates as the numbers of a coordinate.

With `units = "hours since 2020-01-01"` and `calendar = "noleap"`, the date 2020-03-01 is the period
from 1416 up to 1440. cftime knows the calendars; the division into units is exact.

Epochs are read by the grammar of UDUNITS, to which CF refers. cftime's own parser silently drops
what it does not know, such as the hour in "2020-01-01 12" or the zone "-6:00" of CF's example.
"""

from __future__ import annotations

import contextlib
import functools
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
_SINCE = re.compile(r"\s*([a-z_]+)\s+since\s+(\S.*)", re.IGNORECASE)
_EPOCH = re.compile(
    r"(?:(?P<packed>[0-9]{5,8})(?!-)|(?P<date>[+-]?[0-9]{1,4}|[+-]?[0-9]{1,6}(?:-[0-9]{1,2}){1,2}))"
    r"(?:(?:T|\s+)(?:(?P<digits>[0-9]{4}(?:[0-9]{2}(?:\.[0-9]{0,18})?)?)"
    r"|(?P<clock>[0-9]{1,2}(?::[0-9]{1,2}(?::[0-9]{1,2}(?:\.[0-9]{0,18})?)?)?)))?"
    r"\s*(?:Z|UTC|GMT)?"
    r"(?:\s*(?P<sign>[+-])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?|\s+0?0:00)?\s*",
    re.IGNORECASE,
)
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_DAY = _SECONDS["day"]
_UNITS = {
    word: Fraction(seconds)
    for words, seconds in {
        "ns nanosecond": Fraction(1, 10**9),
        "us microsec microsecond": Fraction(1, 10**6),
        "ms msec millisec millisecond": Fraction(1, 10**3),
        "s sec second": Fraction(1),
        "min minute": Fraction(60),
        "h hr hour": Fraction(3600),
        "d day": Fraction(_DAY),
        "week": Fraction(7 * _DAY),
    }.items()
    for word in words.split()
}
# Months and years have a length only where they are all alike.
_IN_CALENDAR = {
    ("month", "360_day"): Fraction(30 * _DAY),
    ("common_year", "noleap"): Fraction(365 * _DAY),
}
_MICROSECOND = timedelta(microseconds=1)
_FAILURES = (ValueError, TypeError, OverflowError)  # of cftime


def is_date(text: str) -> bool:
    """Whether text is a year, a month, a day or a time, as ISO 8601 writes them."""
    return _DATE.fullmatch(text) is not None


@frozen
class Calendar:
    """The meaning of the numbers of a time coordinate."""

    day: Any  # the `cftime.datetime` at which the day of the epoch starts
    clock: Fraction  # the seconds from then to the epoch, in UTC
    unit: Fraction  # in seconds

    @property
    def epoch(self) -> Fraction:
        """The seconds since day 0 of the Julian day numbers, which the real calendars share."""
        return int(self.day.toordinal()) * _DAY + self.clock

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
                year += year == 0 and not self.day.has_year_zero
                stop = self._seconds({"year": year, "month": month, "day": 1})
        except _FAILURES:
            fail(
                f"has the date {brief(text)}, which the {self.day.calendar} calendar lacks",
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
            kind = {"calendar": self.day.calendar, "has_year_zero": self.day.has_year_zero}
            return _in_seconds(cftime.datetime(**fields, **kind) - self.day) - self.clock

    def date(self, value: Any) -> Any:
        """A number as one of cftime's dates, or None if it is none."""
        with contextlib.suppress(*_FAILURES), _quietly():
            seconds = Fraction(np.asarray(value).item()) * self.unit + self.clock
            return self.day + round(seconds * 10**6) * _MICROSECOND
        return None

    def show(self, value: Any) -> str | None:
        """A number as a date in ISO 8601, or None if it is none."""
        return None if (date := self.date(value)) is None else str(date.isoformat())


def split_units(units: object) -> tuple[str, str] | None:
    """The unit and the epoch in "hours since 2020-01-01", or None if the units count no time."""
    found = _SINCE.fullmatch(units) if isinstance(units, str) and len(units) <= 200 else None
    return (found[1], found[2]) if found else None


def duration(unit: object, calendar: str = "standard") -> Fraction | None:
    """The seconds in a unit such as "hours", or None. A symbol keeps its case: "S" is siemens."""
    word = unit.strip() if isinstance(unit, str) else ""
    if len(word) > 2:
        word = word.lower().removesuffix("s")
    return _UNITS.get(word) or _IN_CALENDAR.get((word, calendar))


def calendar_name(attribute: object) -> str:
    """The attribute `calendar`, or None for its default, as the one name of that calendar."""
    name = ("standard" if attribute is None else str(attribute)).strip().lower()
    return _CALENDARS.get(name, name)


@functools.lru_cache(maxsize=64)
def parse(units: str, calendar: str) -> Calendar | None:
    """What the numbers in these units mean in a `calendar_name`; None if that is not certain."""
    if not (parts := split_units(units)) or not (epoch := _EPOCH.fullmatch(parts[1])):
        return None
    import cftime

    # Without separators, 202002 is February 2020, and 1230 after a date is 12:30.
    packed, digits = epoch["packed"], epoch["digits"]
    date = [packed[:4], packed[4:6], packed[6:]] if packed else re.split(r"\b-", epoch["date"])
    time = [digits[:2], digits[2:4], digits[4:]] if digits else (epoch["clock"] or "").split(":")
    year, month, day = [*map(int, filter(None, date)), 1, 1][:3]
    hours, minutes, seconds = (Fraction(each or 0) for each in [*time, "", ""][:3])
    ahead = 3600 * int(epoch["hours"] or 0) + 60 * int(epoch["minutes"] or 0)
    clock = 3600 * hours + 60 * minutes + seconds + (ahead if epoch["sign"] == "-" else -ahead)
    unit = duration(parts[0].lower(), calendar)
    if unit and calendar and hours <= 24 and minutes < 60 and seconds < 61 and ahead < _DAY:
        with contextlib.suppress(*_FAILURES), _quietly():
            return Calendar(cftime.datetime(year, month, day, calendar=calendar), clock, unit)
    return None


def calendar_of(info: ArrayInfo) -> Calendar | None:
    """The calendar of an array of NumPy's dates or with CF's units of time; else None."""
    if info.dtype.kind != "M":
        units, calendar = info.attrs.get("units"), calendar_name(info.attrs.get("calendar"))
        return parse(units, calendar) if isinstance(units, str) else None
    import cftime

    with contextlib.suppress(*_FAILURES), _quietly():
        name, count = np.datetime_data(_even_type(info.dtype))
        step, second = np.timedelta64(count, name), np.timedelta64(1, "s")  # type: ignore[call-overload]
        unit = Fraction(int(step // second)) or Fraction(1, int(second // step))
        day = cftime.datetime(1970, 1, 1, calendar="proleptic_gregorian")
        return Calendar(day, Fraction(0), unit)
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
