"""Parses `--spacing z=2um,y=0.5um,x=0.5um`, which gives the distance between samples."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from tpose.axes.words import from_one, token
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK
from tpose.core.options import SPACING
from tpose.core.units import is_length, is_time, unit_name

_MOST_TEXT = 4096
_ITEM = re.compile(
    r"""\s*['"]?(?P<axis>[^=:,;'"]+?)['"]?\s*[=:]\s*['"]?"""
    r"""(?P<size>\+?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"""
    r"""(?:\ ?(?P<unit>[^\W\d_]+)\b(?!\s*[=:]))?['"]?(?:\s*[,;]|\s+|$)"""
)
_EXAMPLE = "Write it like z=2um,y=0.5um,x=0.5um, with a name or a number for each axis."


@frozen
class Spacing:
    """The distance between the samples along one of the source's axes."""

    axis: int | str
    size: float
    unit: str | None  # None keeps the source's unit
    text: str  # as messages show it


def parse_spacing(value: Any, *, one_based: bool) -> tuple[Spacing, ...]:
    """The command's text, several such texts, or a mapping such as `{"z": "2um", "t": 0.5}`."""
    if isinstance(value, Mapping):
        value = [f"{axis}={_joined(size)}" for axis, size in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    text, found, position = text.strip().strip("{}"), list[Spacing](), 0
    while position < len(text) or not found:
        match = _ITEM.match(text, position) if len(text) <= _MOST_TEXT else None
        if not match or len(found) >= MAX_RANK:
            raise UsageError(f"{SPACING(brief(text))} is not a list of sizes.", _EXAMPLE)
        found.append(_spacing(match, one_based))
        position = match.end()
    return tuple(found)


def _joined(size: Any) -> str:
    """A size may be a pair such as `(0.5, "um")`."""
    return "".join(map(str, size)) if isinstance(size, tuple | list) else str(size)


def _spacing(match: re.Match[str], one_based: bool) -> Spacing:
    axis, size = token(match["axis"].strip()), float(match["size"])
    text = SPACING(brief(match[0].strip(" ,;")))
    if not 0 < size < math.inf:
        raise UsageError(f"{text} is no size.", "Give a number above 0.")
    unit = unit_name(match["unit"]) if match["unit"] else None
    if unit and not (is_length(unit) or is_time(unit)):
        raise UsageError(
            f"{text} has a unit that tpose does not know.",
            "Use pm, A, nm, um, mm, cm, m or km; ns, us, ms, s, min, h or d; or no unit.",
        )
    return Spacing(from_one(axis, text) if one_based else axis, size, unit, text)
