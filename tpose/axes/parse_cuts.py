"""Parses `--slice`, `--range`, `--flip` and `--shuffle`. No other module sees their text.

Every spelling ends as a list of cuts, each for one axis. `--slice '::2, ..., 5' --flip lat` gives

    Cut(0, slice(None, None, 2)), Cut(-1, 5), Cut("lat", Flip())
"""

from __future__ import annotations

import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tpose.axes.cuts import MAX_CUTS, Cut, Flip, Interval, Nearest, NewAxis, Shuffle, Values
from tpose.axes.words import (
    MAX_TEXT,
    NEW,
    REST,
    Token,
    from_one,
    normalised,
    token,
    unbracketed,
    words,
)
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import replace
from tpose.core.model import MAX_RANK
from tpose.core.options import FLIP, RANGE, SEED, SHUFFLE, SLICE, Option

if TYPE_CHECKING:
    from tpose.axes.lists import Listing

_INTEGER = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,29}")
_LIST = re.compile(r"\[\s*[+-]?[0-9]+\s*(,\s*[+-]?[0-9]+\s*)+,?\s*\]")
_NEW_AXIS = ("None", "newaxis", "np.newaxis", NEW)
# Lists and paths are set aside before the rest is split at its commas. A mark stands in for each.
# These patterns are compiled only when they are used, since every job imports this module.
_MARK = "\0"
_SLICE_LIST = (
    r"(?s)(?:^|(?<=[=,]))\s*@(?P<path>.+?)(?=,\s*(?:[^,=/]+=|:|\.\.\.)|$)"
    r"|(?<==)\s*(?:c?\((?P<round>[^()]*)\))"
    r"|(?:^(?!\s*\[[^][]*]\s*$)|(?<=[=,[(]))\s*\[(?P<square>[^][:=]*)]"
)
_RANGE_LIST = r"(?s)(?<==)\s*\[(.*?)](?=\s*(?:,?\s*[^][,=]+=|,?$))"
_VALUE = r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)"""
_NEAR = r"(?i)near(?:est)? ?: ?(.+)"


def parse_cuts(
    slices: Any,
    ranges: Any,
    flips: Any,
    shuffles: Any = None,
    seed: Any = None,
    *,
    one_based: bool,
    memory: int = sys.maxsize,
) -> tuple[Cut, ...]:
    """The cuts that options or keywords ask for. A list must fit into the cap `memory`."""
    cuts: list[Cut] = []
    shuffled = _on_axes(shuffles, SHUFFLE, Shuffle(_seed(seed, shuffles), memory))
    for found in (
        _slices(slices, memory),
        _ranges(ranges),
        _on_axes(flips, FLIP, Flip()),
        shuffled,
    ):
        for cut in found:
            cuts.append(_from_one(replace(cut, one_based=True)) if one_based else cut)
            if len(cuts) > MAX_CUTS:
                raise UsageError(
                    f"{SLICE}, {RANGE}, {FLIP} and {SHUFFLE} name more than {MAX_CUTS} axes.",
                    "Name each axis once.",
                )
    return tuple(cuts)


def _seed(given: Any, shuffles: Any) -> int:
    if given is None:
        return 0
    if shuffles is None or (isinstance(shuffles, tuple) and not shuffles):
        raise UsageError(f"{SEED} is for a shuffle.", f"Add {SHUFFLE(0)}, or leave it out.")
    word = str(given).strip()
    if not re.fullmatch("[0-9]{1,80}", word):
        raise UsageError(f"{SEED(brief(word))} is no seed.", "Give a whole number from 0 on.")
    return int(word)


def _slice_example() -> str:
    return (
        f"Write it as in NumPy, like {SLICE('::2, :100', quoted=True)}, "
        f"or like {SLICE('time=0:100')}."
    )


def _range_example() -> str:
    return f"Write it like {RANGE('lat=30..60')} or {RANGE('time=2020-03-01..2020-03-31')}."


def _from_one(cut: Cut) -> Cut:
    if cut.least_rank or isinstance(cut.take, NewAxis):
        return cut
    return replace(cut, axis=from_one(cut.axis, cut.text))


def _texts(given: Any) -> list[str] | None:
    """The values of a repeated option, or None if `given` is not text."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return list(items) if all(isinstance(item, str) for item in items) else None


def _cleaned(
    given: str, option: Option, example: str, lists: str = ""
) -> tuple[str, str, Iterator[re.Match[str]]]:
    """An option's value without brackets, the option as messages show it, and the value's lists."""
    if len(given) > MAX_TEXT:
        in_file = f"Put a long list in a file, as in {SLICE('0=@positions.txt')}."
        remedy = in_file if option is SLICE else example
        raise UsageError(f"{option} is longer than {MAX_TEXT} characters.", remedy)
    given = given.replace(_MARK, "").strip().strip("'\"\u2018\u2019\u201c\u201d")
    shown, value = normalised(given), normalised(re.sub(lists, _MARK, given) if lists else given)
    inner = unbracketed(re.sub(r"^(np\.|numpy\.)?s_(?=\[)", "", value))
    if not inner:
        raise UsageError(f"{option} is empty.", example)
    text = option(brief(shown), quoted=" " in shown or "[" in shown)
    return " ".join(inner.split()), text, re.finditer(lists, given) if lists else iter(())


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


def _slices(given: Any, memory: int) -> Iterator[Cut]:
    if isinstance(given, Mapping):
        for key, taken in given.items():
            axis, word = _axis(key, SLICE), taken if isinstance(taken, str) else _spell(taken)
            text = SLICE(f"{brief(axis)}={brief(word.replace(_MARK, '[...]'))}")
            lists = _objects([taken], text, memory)
            if isinstance(taken, str) and (
                found := re.compile(_SLICE_LIST).fullmatch(f"={word.strip()}", 1)
            ):
                word, lists = _MARK, iter([_listing(found, text, memory)])
            yield Cut(axis, _index(normalised(word), text, lists), text)
        return
    if (texts := _texts(given)) is None:
        if isinstance(given, list):
            raise _ambiguous(SLICE(brief(given)), ",".join(map(str, given[:MAX_RANK])))
        items = given if isinstance(given, tuple) else (given,)
        words = list(map(_spell, items))
        text = SLICE(brief(",".join(words).replace(_MARK, "[...]")))
        yield from _by_position(words, text, _objects(items, text, memory))
    for each in texts or ():
        value, text, marked = _cleaned(each, SLICE, _slice_example(), _SLICE_LIST)
        lists = iter([_listing(found, text, memory) for found in marked])
        if _LIST.fullmatch(normalised(each)):
            raise _ambiguous(text, value.replace(" ", ""))
        if bare := re.search(r"([^,=]+)= ?(-?[0-9]+(?: ?, ?-?[0-9]+)+) ?(,|$)", value):
            listed = f"{brief(bare[1].strip())}=[{brief(bare[2])}]"
            raise UsageError(
                f"{text} has a list of positions without brackets.",
                f"Write {SLICE(listed, quoted=True)}.",
            )
        if "=" in value:
            pairs = _named_items(value, text, _slice_example())
            yield from (Cut(axis, _index(word, text, lists), text) for axis, word in pairs)
        else:
            words = [word.strip() for word in value.removesuffix(",").split(",")]
            yield from _by_position(words, text, lists)


def _ambiguous(text: str, numbers: str) -> UsageError:
    return UsageError(
        f"{text} is ambiguous: it may be a list of positions, or an index for each axis.",
        f"For an index for each axis, write {SLICE(brief(numbers))}; for a list, "
        f"{SLICE(f'0=[{brief(numbers)}]', quoted=True)}.",
    )


def _listing(found: re.Match[str], text: str, memory: int) -> Listing:
    from tpose.axes import lists

    if found["path"]:
        return lists.from_file(found["path"].strip().strip("'\""), text, memory)
    return lists.from_text(found["round"] or found["square"] or "", text, memory)


def _is_list(item: Any) -> bool:
    is_array = len(getattr(item, "shape", ())) > 0
    return is_array or isinstance(item, list | tuple | range | os.PathLike)


def _objects(items: Iterable[Any], text: str, memory: int) -> Iterator[Listing]:
    """The lists among the items of a Python index."""
    for item in filter(_is_list, items):
        from tpose.axes import lists

        if isinstance(item, os.PathLike):
            yield lists.from_file(os.fsdecode(item), text, memory)
        else:
            yield lists.from_object(item, text, memory)


def _spell(item: Any) -> str:
    """One item of a NumPy index, as the command takes it."""
    if item is None or item is ...:
        return "None" if item is None else REST
    if _is_list(item):
        return _MARK
    ends = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    if any(end is not None and _whole_number(end) is None for end in ends):
        kind = "a slice of other values" if isinstance(item, slice) else type(item).__name__
        raise UsageError(
            f"{SLICE} takes whole numbers, and slices and lists of them, and not {kind}.",
            f"Give an index such as np.s_[::2, :100]; to select by coordinate, use {RANGE}.",
        )
    spelled = ["" if end is None else str(_whole_number(end)) for end in ends]
    return ":".join(spelled if spelled[-1] else spelled[:2])


def _by_position(items: list[str], text: str, lists: Iterator[Listing]) -> Iterator[Cut]:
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
            yield Cut(axis, _index(item, text, lists), text, rank)
            axis += 1
    if items == [REST]:  # it selects everything, and still says that the axes keep their order
        yield Cut(REST, slice(None), text)


def _index(word: str, text: str, lists: Iterator[Listing]) -> slice | int | Listing:
    if word == _MARK and (listed := next(lists, None)):
        return listed
    word = word.replace(_MARK, "[...]")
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
            found = _interval_of(ends, text := RANGE(f"{brief(axis)}={brief(ends)}"))
            if isinstance(found, Interval):
                text = RANGE(brief(f"{axis}={found.first}..{found.last}"))
            yield Cut(axis, found, text)
        return
    if (texts := _texts(given)) is None:
        raise UsageError(
            f"{RANGE(brief(repr(given)))} does not name an axis.",
            "Give a mapping like {'lat': (30, 60)}, or text like 'lat=30..60'.",
        )
    for each in texts:
        value, text, lists = _cleaned(each, RANGE, _range_example(), _RANGE_LIST)
        if bare := re.fullmatch(r"([^,=]+)=([^,=]+(?:,[^,=]+)+)", value.replace(_MARK, "=")):
            listed = f"{brief(bare[1].strip())}=[{brief(bare[2].strip('() '))}]"
            raise UsageError(
                f"{text} has several values, and no square brackets.",
                f"For just those, write {RANGE(listed, quoted=True)}; for all between two, write "
                f"it like {RANGE('lat=30..60')}.",
            )
        for axis, word in _named_items(value, text, _range_example()):
            is_list = word == _MARK
            yield Cut(
                axis, _values(next(lists)[1], text) if is_list else _interval(word, text), text
            )


def _values(inner: str, text: str) -> Values:
    """Commas separate the values. Spaces do so too between numbers, as NumPy prints them."""
    inner = normalised(f"[{inner}]")[1:-1].strip()
    if "," not in inner and re.fullmatch(r"[-+0-9.eE\s]+", inner):
        return Values(tuple(inner.split()))
    texts = ["".join(groups) for groups in re.findall(_VALUE, inner)]
    return _listed_values(list(filter(None, texts)), text)


def _listed_values(texts: list[str], text: str) -> Values:
    if not texts:
        raise UsageError(f"{text} selects nothing.", "List at least one value.")
    return Values(tuple(texts))


def _interval_of(ends: Any, text: str) -> Interval | Values | Nearest:
    """Any pair is two ends. A list of values is text, since a list of two would be a pair."""
    if isinstance(ends, str) and (
        found := re.compile(_RANGE_LIST).fullmatch(f"={ends.strip()}", 1)
    ):
        return _values(found[1], text)
    if isinstance(ends, slice) and ends.step is None:
        ends = ends.start, ends.stop
    is_one = isinstance(ends, str) or getattr(ends, "shape", None) == ()
    if is_one or not isinstance(ends, Iterable | slice):
        return _interval(normalised(_end_text(ends)), text)
    is_listed = isinstance(ends, tuple | list) or getattr(ends, "shape", None) == (2,)
    pair = list(ends) if is_listed and isinstance(ends, Iterable) else []
    if len(pair) != 2:
        raise UsageError(
            f"{text} is not two ends.",
            "Give a pair like (30, 60) or (30, None), or values as text, like '[200, 500, 850]'.",
        )
    first, last = ("" if end is None else _end_text(end) for end in pair)
    return Interval(first, last)


def _end_text(end: Any) -> str:
    """A value as it would be typed. An array of rank 0, like `ds.lat.min()`, gives its item."""
    is_array = getattr(end, "shape", None) == () and hasattr(end, "__array__")
    return str(end.__array__()[()] if is_array else end)[:MAX_TEXT].strip()


def _interval(word: str, text: str) -> Interval | Nearest:
    """One value stands for both ends, so that `time=2020-03` is that month."""
    if near := re.fullmatch(_NEAR, word):
        return Nearest(normalised(near[1]))
    ends = [normalised(end) for end in word.split("..")]
    if not word or len(ends) > 2 or REST in word or _MARK in word:
        raise UsageError(f"{text} does not have two ends with .. between them.", _range_example())
    return Interval(ends[0], ends[-1])


def _on_axes(given: Any, option: Option, take: Flip | Shuffle) -> Iterator[Cut]:
    listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    if getattr(given, "shape", None) == ():
        listed = False
    for item in given if listed else () if given is None else (given,):
        if not isinstance(item, str):
            yield Cut(_axis(item, option), take, option(brief(item)))
            continue
        example = f"Write it like {option('lat')} or {option('0,2')}."
        value, text, _ = _cleaned(item, option, example)
        for word in words(value):
            if not word:
                raise UsageError(f"{text} has a comma with no axis beside it.", example)
            yield Cut(token(word), take, text)
