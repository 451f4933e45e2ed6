"""Parses `--slice`, `--range` and `--flip`. Nothing below this module sees their text.

Every spelling ends as a list of cuts, each for one axis. `--slice '::2, ..., 5' --flip lat` gives

    Cut(0, slice(None, None, 2)), Cut(-1, 5), Cut("lat", Flip())
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tpose.axes.words import MAX_TEXT, NEW, REST, Token, normalised, token, unbracketed, words
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK
from tpose.core.options import CONCAT, FLIP, ONE_BASED, RANGE, SLICE, Option

MAX_CUTS = 4 * MAX_RANK  # in all three options together

_INTEGER = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,29}")
_LIST = re.compile(r"\[\s*[+-]?[0-9]+\s*(,\s*[+-]?[0-9]+\s*)+,?\s*\]")
_NEW_AXIS = ("None", "newaxis", "np.newaxis", NEW)


@frozen
class Interval:
    """The coordinate values between two ends, both included. An end of "" is open.

    The ends stay text, because only the coordinate tells whether 2020 is a number or a year.
    """

    first: str
    last: str


@frozen
class Flip:
    """Reverses an axis, after any other cut of it."""


@frozen
class NewAxis:
    """NumPy's `None`. It goes before the cut's axis, or after it if that counts from the end."""


@frozen
class Cut:
    """What is taken from one axis. Two cuts are different even if they are written alike."""

    axis: Token
    take: slice | int | Interval | Flip | NewAxis
    text: str  # the option as the user would type it, for messages
    least_rank: int = 0  # for a slice by position, the number of axes that it indexes
    one_based: bool = False  # whether the user counts from 1; `axis` never does

    __eq__, __hash__ = object.__eq__, object.__hash__


def parse_cuts(slices: Any, ranges: Any, flips: Any, *, one_based: bool) -> tuple[Cut, ...]:
    """The cuts that the command's options, or the library's keywords, ask for."""
    cuts: list[Cut] = []
    for found in (_slices(slices), _ranges(ranges), _flips(flips)):
        for cut in found:
            cuts.append(_from_one(replace(cut, one_based=True)) if one_based else cut)
            if len(cuts) > MAX_CUTS:
                raise UsageError(
                    f"{SLICE}, {RANGE} and {FLIP} name more than {MAX_CUTS} axes.",
                    "Name each axis once.",
                )
    return tuple(cuts)


def _slice_example() -> str:
    return (
        f"Write it as in NumPy, like {SLICE('::2, :100', quoted=True)}, "
        f"or like {SLICE('time=0:100')}."
    )


def _range_example() -> str:
    return f"Write it like {RANGE('lat=30..60')} or {RANGE('time=2020-03-01..2020-03-31')}."


def _from_one(cut: Cut) -> Cut:
    if cut.least_rank or isinstance(cut.take, NewAxis) or isinstance(cut.axis, str) or cut.axis < 0:
        return cut
    if cut.axis == 0:
        raise UsageError(
            f"{cut.text} names axis 0, but with {ONE_BASED} the first axis is 1.",
            f"Count from 1, or leave out {ONE_BASED}.",
        )
    return replace(cut, axis=cut.axis - 1)


def _texts(given: Any) -> list[str] | None:
    """The values of a repeated option, or None if `given` is not text."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return list(items) if all(isinstance(item, str) for item in items) else None


def _cleaned(given: str, option: Option, example: str) -> tuple[str, str]:
    """An option's value without brackets, and the option as messages show it."""
    if len(given) > MAX_TEXT:
        raise UsageError(f"{option} is longer than {MAX_TEXT} characters.", example)
    value = normalised(given)
    inner = unbracketed(re.sub(r"^(np\.|numpy\.)?s_(?=\[)", "", value))
    if not inner:
        raise UsageError(f"{option} is empty.", example)
    return " ".join(inner.split()), option(brief(value), quoted=" " in value)


def _named_items(value: str, text: str, example: str) -> Iterator[tuple[Token, str]]:
    """The items of `time=0:100,lat=::2`, which spaces may separate too."""
    for item in value.removesuffix(",").split(","):
        tight = re.sub(" ?= ?", "=", item.strip())
        for pair in re.split(r" (?=[^ =]+=)", tight) if tight.count("=") > 1 else [tight]:
            name, _, taken = (normalised(part) for part in pair.rpartition("="))
            if not name:
                raise UsageError(f"{text} does not name the axis of {brief(pair)!r}.", example)
            yield token(name), taken


def _axis(given: Any, option: Option) -> Token:
    if isinstance(given, str):
        return given
    if (number := _whole_number(given)) is None:
        raise UsageError(
            f"{option} has a value of the type {type(given).__name__}, which is no axis.",
            "Give the number of an axis, or its name.",
        )
    return number


def _whole_number(given: Any) -> int | None:
    try:
        number = operator.index(given)
    except TypeError:
        return None
    return None if isinstance(given, bool) or abs(number) >= 10**30 else number


def _slices(given: Any) -> Iterator[Cut]:
    if isinstance(given, Mapping):
        for key, taken in given.items():
            axis, word = _axis(key, SLICE), taken if isinstance(taken, str) else _spell(taken)
            text = SLICE(f"{brief(axis)}={brief(word)}")
            yield Cut(axis, _index(normalised(word), text), text)
        return
    texts = _texts(given)
    if texts is None:
        texts = [",".join(map(_spell, given if isinstance(given, tuple) else (given,)))]
    for each in texts:
        value, text = _cleaned(each, SLICE, _slice_example())
        if _LIST.fullmatch(normalised(each)):
            raise UsageError(
                f"{text} is ambiguous: it may be a list of positions, or an index for each axis.",
                f"For an index for each axis, write {SLICE(value.replace(' ', ''))}. A list is not "
                f"supported: take each run of it as START:STOP, and {CONCAT} them.",
            )
        if re.search(r"\[ ?-?[0-9]+ ?,|= ?-?[0-9]+ ?, ?-?[0-9]+ ?(,|$)", value):
            raise UsageError(
                f"{text} has a list of positions, which a slice cannot be.",
                f"Give evenly spaced ones as START:STOP:STEP, or take each run and {CONCAT} them.",
            )
        if "=" in value:
            pairs = _named_items(value, text, _slice_example())
            yield from (Cut(axis, _index(word, text), text) for axis, word in pairs)
        else:
            yield from _by_position([w.strip() for w in value.removesuffix(",").split(",")], text)


def _spell(item: Any) -> str:
    """One item of a NumPy index, as the command takes it."""
    if item is None or item is ...:
        return "None" if item is None else REST
    ends = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    if any(end is not None and _whole_number(end) is None for end in ends):
        kind = "a slice of other values" if isinstance(item, slice) else type(item).__name__
        raise UsageError(
            f"{SLICE} takes whole numbers and slices of them, and not {kind}.",
            f"Give an index such as np.s_[::2, :100]; to select by coordinate, use {RANGE}.",
        )
    spelled = ["" if end is None else str(_whole_number(end)) for end in ends]
    return ":".join(spelled if spelled[-1] else spelled[:2])


def _by_position(items: list[str], text: str) -> Iterator[Cut]:
    if items.count(REST) > 1:
        raise UsageError(f"{text} has ... twice.", "Keep one: it stands for all the other axes.")
    rank = sum(item != REST and item not in _NEW_AXIS for item in items)
    axis, from_end = 0, False
    for item in items:
        if item == REST:
            axis, from_end = axis - rank, True
        elif item in _NEW_AXIS:
            yield Cut(axis - from_end, NewAxis(), text, rank)
        else:
            yield Cut(axis, _index(item, text), text, rank)
            axis += 1
    if items == [REST]:  # it selects everything, and still says that the axes keep their order
        yield Cut(REST, slice(None), text)


def _index(word: str, text: str) -> slice | int:
    ends = [end.strip() for end in word.split(":")]
    if len(ends) == 1 and _INTEGER.fullmatch(word):
        return int(word)
    if not 1 < len(ends) <= 3 or not all(e in ("", "None") or _INTEGER.fullmatch(e) for e in ends):
        remedy = _slice_example()
        if "end" in ends:
            remedy = f"Leave an end out to mean the end of the axis, as in {SLICE('10:')}."
        elif re.search(r"[0-9]\.|\.[0-9]|[0-9]{4}-[0-9]", word):
            remedy = (
                f"Give positions as START:STOP; for coordinate values, use {RANGE('lat=30..60')}."
            )
        raise UsageError(f"{text} has {brief(word)!r}, which is no index or slice.", remedy)
    found = slice(*(None if end in ("", "None") else int(end) for end in ends))
    if found.step == 0:
        raise UsageError(f"{text} has a step of 0.", "Give another step, or none.")
    return found


def _ranges(given: Any) -> Iterator[Cut]:
    if isinstance(given, Mapping):
        for key, ends in given.items():
            axis = _axis(key, RANGE)
            found = _interval_of(ends, RANGE(f"{brief(axis)}={brief(ends)}"))
            yield Cut(axis, found, RANGE(brief(f"{axis}={found.first}..{found.last}")))
        return
    if (texts := _texts(given)) is None:
        raise UsageError(
            f"{RANGE(brief(repr(given)))} does not name an axis.",
            "Give a mapping like {'lat': (30, 60)}, or text like 'lat=30..60'.",
        )
    for each in texts:
        value, text = _cleaned(each, RANGE, _range_example())
        for axis, word in _named_items(value, text, _range_example()):
            yield Cut(axis, _interval(word, text), text)


def _interval_of(ends: Any, text: str) -> Interval:
    if isinstance(ends, slice) and ends.step is None:
        ends = ends.start, ends.stop
    is_one = isinstance(ends, str) or getattr(ends, "shape", None) == ()
    if is_one or not isinstance(ends, Iterable | slice):
        return _interval(normalised(_end_text(ends)), text)
    if not isinstance(ends, tuple | list) and getattr(ends, "shape", None) != (2,):
        ends = ()
    if len(ends) != 2:
        raise UsageError(f"{text} is not two ends.", "Give a pair like (30, 60) or (30, None).")
    first, last = ("" if end is None else _end_text(end) for end in ends)
    return Interval(first, last)


def _end_text(end: Any) -> str:
    """A value as it would be typed. An array of rank 0, like `ds.lat.min()`, gives its item."""
    is_array = getattr(end, "shape", None) == () and hasattr(end, "__array__")
    return str(end.__array__()[()] if is_array else end)[:MAX_TEXT].strip()


def _interval(word: str, text: str) -> Interval:
    """One value stands for both ends, so that `time=2020-03` is that month."""
    ends = [normalised(end) for end in word.split("..")]
    if not word or len(ends) > 2 or REST in word:
        raise UsageError(f"{text} does not have two ends with .. between them.", _range_example())
    return Interval(ends[0], ends[-1])


def _flips(given: Any) -> Iterator[Cut]:
    listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    if getattr(given, "shape", None) == ():
        listed = False
    for item in given if listed else () if given is None else (given,):
        if not isinstance(item, str):
            yield Cut(_axis(item, FLIP), Flip(), FLIP(brief(item)))
            continue
        value, text = _cleaned(item, FLIP, f"Write it like {FLIP('lat')} or {FLIP('0,2')}.")
        for word in words(value):
            if not word:
                raise UsageError(
                    f"{text} has a comma with no axis beside it.", f"Write it like {FLIP('0,2')}."
                )
            yield Cut(token(word), Flip(), text)
