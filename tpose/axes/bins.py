"""Parses `--bin`, `--reduce` and `--levels`. Each bin is a cut, which follows the others."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tpose.axes.cuts import MAX_CUTS, Bin, Cut
from tpose.axes.words import MAX_TEXT, Token, from_one, normalised, token, unbracketed
from tpose.core.errors import UsageError, brief
from tpose.core.options import BIN, LEVELS, REDUCE
from tpose.core.reduction import METHODS, Method

_OTHER_NAMES = {"average": "mean", "avg": "mean", "minimum": "min", "maximum": "max"}
_MOST_LEVELS = 64


def _example() -> str:
    return f"Write it like {BIN('z=2,y=2,x=2')}, or like {BIN('0=-1')} for a whole axis."


def parse_bins(given: Any, reduce: Any, *, one_based: bool) -> tuple[Cut, ...]:
    """The cuts that `--bin` asks for."""
    if given is None:
        raise UsageError(f"{REDUCE} is given, but no {BIN}.", _example())
    method, cuts = _method(reduce), []
    for axis, size, text in _pairs(given):
        if not re.fullmatch(r"-1|\+?0*[1-9][0-9]{0,17}", size):
            raise UsageError(
                f"{text} has {brief(size)!r}, which is no length of a bin.", _example()
            )
        own = from_one(axis, text) if one_based else axis
        take = Bin(None if size == "-1" else int(size), method)
        cuts.append(Cut(own, take, text, one_based=one_based))
        if len(cuts) > MAX_CUTS:
            raise UsageError(f"{BIN} names more than {MAX_CUTS} axes.", "Name each axis once.")
    return tuple(cuts)


def _pairs(given: Any) -> Iterator[tuple[Token, str, str]]:
    """Each axis with its size as text, and the option as messages show it."""
    if isinstance(given, Mapping):
        for axis, size in given.items():
            yield token(str(axis)), str(size), BIN(f"{brief(axis)}={brief(size)}")
        return
    for each in given if isinstance(given, list | tuple) else [given]:
        text = BIN(brief(each))
        value = re.sub(r"\s*=\s*", "=", unbracketed(normalised(str(each)[:MAX_TEXT]))).strip()
        for item in re.split(r"\s*,\s*|(?<=[0-9])\s+(?=[^=,]+=)", value.removesuffix(",")):
            name, _, size = item.rpartition("=")
            if not name:
                raise UsageError(f"{text} does not name the axis of {brief(item)!r}.", _example())
            yield token(normalised(name)), size, text


def _method(given: Any) -> Method:
    word = "mean" if given is None else str(given).strip().lower()
    for method in METHODS:
        if method == _OTHER_NAMES.get(word, word):
            return method
    raise UsageError(f"{REDUCE(brief(given))} is not known.", f"Use one of {', '.join(METHODS)}.")


def parse_levels(given: Any) -> int | str:
    """The number of levels, of which the full image is one, or "auto"."""
    word = str(given).strip().lower()
    if word == "auto":
        return word
    if not re.fullmatch("[0-9]{1,9}", word) or not 1 <= int(word) <= _MOST_LEVELS:
        raise UsageError(
            f"{LEVELS(brief(given))} is not a number of levels.",
            f"Give 1 to {_MOST_LEVELS}, which counts the full image, or {LEVELS('auto')}.",
        )
    return int(word)
