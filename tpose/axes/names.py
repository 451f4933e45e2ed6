"""Matches the axis names that a user types to those that an array has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tpose.core.errors import brief
from tpose.core.model import Names


def match_name(typed: str, known: Iterable[str | None]) -> str | None:
    """The name that is typed exactly, or else the only one that differs from it just in case."""
    names = {name for name in known if name}
    if typed in names:
        return typed
    alike = [name for name in names if name.casefold() == typed.casefold()]
    return alike[0] if len(alike) == 1 else None


def describe(shape: Sequence[int], names: Names) -> str:
    """An array's shape and names, as every message about axes shows them."""
    named = f", axes ({', '.join(brief(name or '?') for name in names)})" if any(names) else ""
    return f"shape {tuple(shape)}{named}"


def axis_label(names: Names, axis: int) -> str:
    """An axis in a message."""
    return names[axis] or f"axis {axis}"
