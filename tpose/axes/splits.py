"""Parses `--split`. Nothing below this module sees its text.

--split C                      Split("C", None)       a piece for each position; the axis goes
--split 0=10000                Split(0, 10000)        pieces of that many positions
--split 0=train:90%,val:10%    Split(0, Shares(...))
--split 0=q:64,k:16,v:16       Split(0, Shares(..., total=96))
--split time=year              Split("time", "year")
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

from tpose.axes.words import MAX_TEXT, Token, from_one, normalised, token, words
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK
from tpose.core.options import SPLIT

PERIODS = ("year", "month", "day")

_SHARE = re.compile(r"(.*\S) ?: ?([0-9]{1,3}(?:\.[0-9]{1,12})?) ?%")
_LENGTH = r"[1-9](?:_?[0-9]){0,17}"
_NAMED_LENGTH = re.compile(rf"(.*\S) ?: ?({_LENGTH})")


@frozen
class Shares:
    """Named parts of an axis. Each has the fraction of the axis at which it ends."""

    names: tuple[str, ...]
    ends: tuple[Fraction, ...]
    total: int | None = None  # if they are given as lengths, the length that the axis must have


@frozen
class Split:
    """How one axis of the result is shared among targets."""

    axis: Token
    into: int | Shares | str | None  # a string is one of `PERIODS`
    text: str  # the option as the user would type it, for messages
    one_based: bool = False  # whether the user counts from 1; `axis` never does


def parse_splits(given: object, *, one_based: bool) -> tuple[Split, ...]:
    """The splits that the command's option, or the library's keyword, asks for."""
    pairs = list(itertools.islice(_pairs(given), MAX_RANK + 1))
    if len(pairs) > MAX_RANK:
        raise UsageError(f"{SPLIT} names more than {MAX_RANK} axes.", "Name each axis once.")
    return tuple(_split(axis, how, one_based) for axis, how in pairs)


def _pairs(given: object) -> Iterator[tuple[str, str | None]]:
    if isinstance(given, Mapping):
        for axis, how in given.items():
            if isinstance(how, Mapping):
                how = ",".join(f"{name}:{share}" for name, share in how.items())
            yield str(axis), None if how is None else str(how)
        return
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if len(text := normalised(str(item))) > MAX_TEXT:
            raise UsageError(f"{SPLIT} is longer than {MAX_TEXT} characters.", _example())
        if "=" not in text:
            yield from ((word, None) for word in words(text) or [""])
            continue
        for each in re.split(r",(?=[^,:]*=)", text):  # a comma between shares has no = after it
            axes, equals, how = each.partition("=")
            *alone, axis = axes.split(",")
            yield from ((word, None) for word in alone)
            yield axis, how if equals else None


def _split(name: str, how: str | None, one_based: bool) -> Split:
    text = SPLIT(brief(name if how is None else f"{name}={how}"))
    if (axis := token(normalised(name))) == "":
        raise UsageError(f"{text} names no axis.", _example())
    axis = from_one(axis, text) if one_based else axis
    return Split(axis, None if how is None else _into(normalised(how), text), text, one_based)


def _into(how: str, text: str) -> int | Shares | str:
    if how.lower() in PERIODS:
        return how.lower()
    if re.fullmatch(_LENGTH, how):
        return int(how)
    spelling = _SHARE if "%" in how else _NAMED_LENGTH
    items = [spelling.fullmatch(each.strip()) for each in how.removesuffix(",").split(",")]
    if len(shares := [each for each in items if each]) < len(items):
        raise UsageError(f"{text} gives no length, shares or period.", _example())
    total = None if spelling is _SHARE else sum(int(each[2]) for each in shares)
    ends = tuple(itertools.accumulate(Fraction(each[2]) / (total or 100) for each in shares))
    if ends[-1] != 1:
        raise UsageError(
            f"the shares of {text} add up to {float(100 * ends[-1]):g}%.",
            "Make them add up to 100%, with a share for any rest.",
        )
    return Shares(tuple(each[1] for each in shares), ends, total)


def _example() -> str:
    return (
        f"Write it like {SPLIT('C')}, {SPLIT('0=10000')}, {SPLIT('0=train:90%,val:10%')}, "
        f"{SPLIT('0=q:64,k:16,v:16')} or {SPLIT('time=year')}."
    )
