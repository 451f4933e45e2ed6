"""Parses every way of writing an order of axes. Nothing below this module sees that text."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from tpose.core.errors import UsageError, brief
from tpose.core.model import MAX_RANK

MAX_TEXT = 10_000
REST, NEW = "...", "new"

Token = int | str

_ARROW = re.compile("->|:")
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
# What word processors and web pages make of the characters that we read.
_TYPESET = str.maketrans({
    "\u2026": "...", "\u2212": "-", "\u2013": "-", "\u2192": "->", "\uff0c": ",",
    "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"',
})  # fmt: skip
_BRACKETED = re.compile(r"c?\((.*)\)|\[(.*)\]|\{(.*)\}", re.DOTALL)  # c(...) is R's
_NUMBERS_ONLY = re.compile(r"[-+0-9.,;\s]+")


@dataclass(frozen=True)
class Order:
    """An order of axes that is not yet tied to an array. With no tokens or swaps, a reversal."""

    text: str  # as the user would type it, for messages
    tokens: tuple[Token, ...] | None = None  # numbers count from 0
    labels: tuple[str, ...] | None = None  # the left side of a pattern
    swaps: tuple[tuple[Token, Token], ...] = ()
    inverse: bool = False
    one_based: bool = False

    @property
    def _mentioned(self) -> tuple[Token, ...]:
        return self.tokens or tuple(token for pair in self.swaps for token in pair)

    @property
    def names(self) -> tuple[str, ...]:
        """The axis names that an array must supply."""
        if self.labels is not None:
            return ()
        return tuple(t for t in self._mentioned if isinstance(t, str) and t not in (REST, NEW))

    @property
    def numbers(self) -> tuple[int, ...]:
        """The axis numbers that it mentions."""
        return tuple(token for token in self._mentioned if isinstance(token, int))

    @property
    def rank(self) -> int | None:
        """The only rank that it fits, if there is just one."""
        if self.labels is not None:
            return None if REST in self.labels else len(self.labels)
        if self.tokens is None or REST in self.tokens or self.names:
            return None
        return len(self.tokens) - self.tokens.count(NEW)

    @property
    def keeps(self) -> bool:
        """Whether it is `...` alone."""
        return self.tokens == (REST,)


REVERSE = Order("--axes reverse")


def parse_order(
    axes: Any = None, swap: Any = (), *, inverse: bool = False, one_based: bool = False
) -> Order | None:
    """The order that these options spell, or None if they give none."""
    pairs = _pairs(swap)
    if axes is not None and pairs:
        raise UsageError("--axes and --swap each give a whole order.", "Use one of them.")
    if pairs:
        order = _swaps(pairs)
    elif axes is None:
        return None
    else:
        order = _from_text(axes) if isinstance(axes, str) else _from_sequence(axes)
    if one_based:
        order = _from_one(order)
    return _inverted(order) if inverse else order


def _pairs(swap: Any) -> list[Any]:
    """Accept "1,2", (1, 2), ("lat", "lon"), and lists of those."""
    if swap is None:
        return []
    if isinstance(swap, str) or not isinstance(swap, Iterable):
        return [swap]
    items = list(swap)
    return [items] if len(items) == 2 and all(map(_is_one_axis, items)) else items


def _is_one_axis(item: Any) -> bool:
    return len(words(item)) == 1 if isinstance(item, str) else not isinstance(item, Iterable)


def _swaps(pairs: list[Any]) -> Order:
    swaps = []
    for pair in pairs:
        tokens = _tokens(pair) if isinstance(pair, str) else _items(pair)
        if len(tokens) != 2 or REST in tokens or NEW in tokens:
            raise UsageError(
                f"--swap {_show(tokens)} does not name two axes.", "Write it like --swap 1,2."
            )
        swaps.append((tokens[0], tokens[1]))
    return Order(brief(" ".join(f"--swap {_show(pair)}" for pair in swaps)), swaps=tuple(swaps))


def _from_sequence(axes: Any) -> Order:
    tokens = _items(axes)
    return _listed(f"--axes {_show(tokens) or '()'}", tokens)


def _item(axis: Any) -> Token:
    if axis is ...:
        return REST
    if axis is None:
        return NEW
    return axis if isinstance(axis, str) else operator.index(axis)


def _items(axes: Any) -> tuple[Token, ...]:
    try:
        if isinstance(axes, Set | Mapping | bytes):  # they iterate, but not as they were written
            raise TypeError
        return (REST,) if axes is ... else tuple(map(_item, axes))
    except TypeError:
        raise UsageError(
            f"{brief(repr(axes))} is not an order of axes.",
            "Give whole numbers or names, like (0, 2, 3, 1), or text like 'NCHW:NHWC'.",
        ) from None


def _from_text(given: str) -> Order:
    if len(given) > MAX_TEXT:
        raise UsageError(
            f"the order of axes is longer than {MAX_TEXT} characters.",
            "Write it like --axes 0,2,3,1.",
        )
    plain = given.translate(_TYPESET).strip().strip("'\"")
    text = f"--axes {brief(repr(plain) if ' ' in plain else plain)}"
    if not plain:
        raise UsageError("--axes is empty.", "Write it like --axes 0,2,3,1.")
    if plain.lower() == "reverse":
        return REVERSE
    sides = _ARROW.split(plain)
    return _pattern(text, sides) if len(sides) > 1 else _listed(text, _tokens(plain))


def words(text: str) -> list[str]:
    """The items of a list as people type one: with commas or spaces, in brackets or not."""
    text = text.translate(_TYPESET).strip()
    if inside := _BRACKETED.fullmatch(text):
        text = inside[inside.lastindex or 0].strip()
    if _NUMBERS_ONLY.fullmatch(text):  # no name can be cut in two, so any separator will do
        text = re.sub(r"\s*[,;]\s*|\s+", ",", text)
    # With commas, a name may hold spaces, and a gap between two commas is kept to be refused.
    parts = text.removesuffix(",").split(",") if "," in text else text.split()
    return [part.strip().strip("'\"") for part in parts]


def shape_words(text: str) -> list[str]:
    """The extents of a shape, which may also be written like 512x512."""
    return words(re.sub(r"(?<=[0-9])\s*[x\u00d7]\s*(?=[-0-9])", ",", text))


def _tokens(text: str) -> tuple[Token, ...]:
    items = words(text)
    if "" in items:
        raise UsageError(
            f"{brief(text)} has a comma with no axis beside it.", "Write it like 0,2,3,1."
        )
    return tuple(int(word) if _NUMBER.fullmatch(word) else word for word in items)


def _listed(text: str, tokens: tuple[Token, ...]) -> Order:
    if len(tokens) > MAX_RANK + 1:
        raise UsageError(f"{text} names more than {MAX_RANK} axes.", "No array has that many.")
    if tokens.count(REST) > 1:
        raise UsageError(f"{text} has ... twice.", "Keep one: it stands for all the other axes.")
    return Order(text, tokens)


def _pattern(text: str, sides: list[str]) -> Order:
    remedy = "Write it like NCHW:NHWC or 'n c h w -> n h w c'."
    if any(
        re.search(r"\(\s*\)|(?<!\S)1(?!\S)", side) for side in sides[1:]
    ):  # as einops adds an axis
        raise UsageError(
            f"{text} has an axis with no name.",
            "Give it one: a name on the right only is a new axis of length 1.",
        )
    if any("(" in side and "," not in side for side in sides):  # as einops groups axes
        raise UsageError(f"{text} merges or splits axes, and tpose only reorders them.", remedy)
    names = [words(side) for side in sides]
    if all(len(side) == 1 for side in names):
        names = [re.findall(r"\.\.\.|.", side[0]) for side in names]
    if len(names) != 2 or not all(names):
        raise UsageError(f"{text} needs names on each side of one colon or arrow.", remedy)
    for side in names:
        for word in side:
            if word != REST and not word.replace(" ", "_").isidentifier():
                raise UsageError(f"{brief(word)!r} in {text} is not an axis name.", remedy)
            if side.count(word) > 1:
                raise UsageError(f"{text} has {word} twice on one side.", remedy)
    left, right = map(tuple, names)
    if dropped := [word for word in left if word not in right]:
        raise UsageError(
            f"{text} drops {', '.join(dropped)}.", "Put every name of the left on the right too."
        )
    if REST in right and REST not in left:
        raise UsageError(f"{text} has ... on the right only.", "Put it on both sides.")
    return replace(_listed(text, right), labels=left)


def _from_one(order: Order) -> Order:
    if 0 in order.numbers:
        raise UsageError(
            f"{order.text} has a 0, but with --one-based the first axis is 1.",
            "Count from 1, or leave out --one-based.",
        )

    def lower(token: Token) -> Token:
        return token - 1 if isinstance(token, int) and token > 0 else token

    tokens = order.tokens and tuple(map(lower, order.tokens))
    swaps = tuple((lower(first), lower(second)) for first, second in order.swaps)
    return replace(order, tokens=tokens, swaps=swaps, one_based=True)


def _inverted(order: Order) -> Order:
    tokens = order.tokens or ()
    adds = NEW in tokens if order.labels is None else len(tokens) > len(order.labels)
    if order.names or adds:
        cause = "adds an axis" if adds else "does not say what the order was before"
        raise UsageError(
            f"--inverse cannot undo {order.text}, which {cause}.",
            "Give numbers, or both orders as in NCHW:NHWC, with no new axis.",
        )
    text = f"{order.text} --inverse"
    if order.labels is not None:
        return replace(order, text=text, tokens=order.labels, labels=tuple(map(str, tokens)))
    return replace(order, text=text, inverse=True)


def _show(tokens: Iterable[Token]) -> str:
    return brief(",".join(map(str, tokens)))
