"""Finds a unit and a type that hold every time of a join exactly, before any work starts.

The first source's unit is tried with its own type, then with int64 and float64. If none will do,
so is each finer unit: xarray saves hourly files as 0 "days since" that very hour, and no float is
1/24 of a day.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tpose.core.errors import TposeError, brief
from tpose.datasets.compare import times
from tpose.datasets.compare.agreement import LEAVE_OUT, pieces
from tpose.datasets.compare.times import CalendarError, InexactError, Rebasing, TimeEncoding
from tpose.datasets.join.parts import OpenSources, Part


class Rebased(NamedTuple):
    """An array of times in one encoding and type. The kept values of its parts have those."""

    time: TimeEncoding
    dtype: np.dtype[Any]
    parts: list[Part]
    changes_numbers: bool  # False where the sources only spell their units or calendar differently


class _NoTypeError(TposeError):
    """No type holds the times in the unit that was tried."""


def rebase(sources: OpenSources, arrays: Mapping[str, list[Part]]) -> dict[str, Rebased]:
    """Rebase the parts of a coordinate and of its bounds, which must end up in one unit."""
    own = {name: _encoding(parts[0]) for name, parts in arrays.items()}
    finer = (tuple(time.in_unit(unit) for time in own.values()) for unit in times.FINER_UNITS)
    failures = []
    for attempt in dict.fromkeys([tuple(own.values()), *finer]):
        try:
            return {
                name: _in_some_type(sources, name, arrays[name], wanted)
                for name, wanted in zip(own, attempt, strict=True)
            }
        except _NoTypeError as error:
            failures.append(error)
    raise TposeError(failures[0].cause, failures[0].remedy)


def _encoding(part: Part) -> TimeEncoding:
    assert part.time  # the survey has checked that an array holds times in every source or in none
    return part.time


def _in_some_type(
    sources: OpenSources, name: str, parts: list[Part], wanted: TimeEncoding
) -> Rebased:
    def both(number: int) -> str:
        return f"{sources.visits[0].location} and {sources.visits[number].location}"

    failures = []
    for dtype in times.wider_types(parts[0].layout.dtype):
        rebased: list[Part] = []
        try:
            for number, part in enumerate(parts):
                rebased.append(_rebased(sources, number, part, wanted, dtype))
        except InexactError as error:
            failures.append((len(rebased), error.args[0]))
        except CalendarError:
            raise TposeError(
                f"{both(len(rebased))} differ in the attribute calendar of {name}: "
                f"{wanted.calendar} and {_encoding(parts[len(rebased)]).calendar}, which give "
                "times before 1582-10-15 different dates.",
                LEAVE_OUT,
            ) from None
        else:
            kinds = {_numbering(_encoding(part), part.layout.dtype) for part in parts}
            return Rebased(wanted, dtype, rebased, kinds != {_numbering(wanted, dtype)})
    number, value = max(failures)  # of the type that got furthest
    raise _NoTypeError(
        f"{both(number)} differ in the units of {name}, and {value} "
        f"{brief(_encoding(parts[number]).units)} is no exact number of {brief(wanted.units)}, "
        "or of a finer unit.",
        "Round the times, or give them one epoch first.",
    )


def _numbering(time: TimeEncoding, dtype: np.dtype[Any]) -> object:
    """Equal for parts that give an instant the same number."""
    return time.scale, time.missing, dtype.str[1:]


def _rebased(
    sources: OpenSources, number: int, part: Part, wanted: TimeEncoding, dtype: np.dtype[Any]
) -> Part:
    """A part whose values were not kept is only checked here, and rebased when it is read."""
    layout, rebasing = part.layout, Rebasing(_encoding(part), wanted, dtype)
    if part.time == wanted and layout.dtype == dtype:
        return part
    if isinstance(part.kept, bytes):
        values = rebasing.rebased(np.frombuffer(part.kept, layout.dtype))
        return Part(layout._replace(dtype=dtype), values.tobytes(), wanted)
    with sources.reader(number, part, False) as reader:
        for values in pieces(reader):
            rebasing.rebased(values.view(layout.dtype))
    return part
