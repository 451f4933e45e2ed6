"""Parses every way of writing an order of axes. Nothing below this module sees that text."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any

from tpose.axes.names import match_name
from tpose.axes.words import ARROW, MAX_TEXT, NEW, REST, Token, from_one, normalised, token, words
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_RANK
from tpose.core.options import AXES, INVERSE, RULE, SWAP

if TYPE_CHECKING:
    from tpose.axes.pattern import Pattern


@frozen
class Order:
    """An order of axes that is not yet tied to an array.

    It is a list of `tokens`, a `pattern` or some `swaps`. With none of them, it is a reversal.
    """

    typed: str  # the option as the user would type it; empty for the two defaults below
    tokens: tuple[Token, ...] | None = None  # numbers count from 0
    pattern: Pattern | None = None
    swaps: tuple[tuple[Token, Token], ...] = ()
    inverse: bool = False
    one_based: bool = False

    @property
    def text(self) -> str:
        """The order as messages show it."""
        return self.typed or AXES(REST if self.keeps else "reverse")

    @property
    def _mentioned(self) -> tuple[Token, ...]:
        return self.tokens or tuple(axis for pair in self.swaps for axis in pair)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """What a pattern calls the source's axes."""
        return self.pattern.labels if self.pattern else None

    @property
    def names(self) -> tuple[str, ...]:
        """The axis names that an array must supply."""
        return tuple(t for t in self._mentioned if isinstance(t, str) and t not in (REST, NEW))

    @property
    def numbers(self) -> tuple[int, ...]:
        """The axis numbers that the order mentions."""
        return tuple(axis for axis in self._mentioned if isinstance(axis, int))

    @property
    def rank(self) -> int | None:
        """The only rank that the order fits, or None if it fits several."""
        if self.labels is not None:
            return None if REST in self.labels else len(self.labels)
        if self.tokens is None or REST in self.tokens or self.names:
            return None
        return len(self.tokens) - self.tokens.count(NEW)

    @property
    def keeps(self) -> bool:
        """Whether the order is `...` alone, which moves no axis."""
        return self.tokens == (REST,)

    def resolved(self, known: Iterable[str | None]) -> tuple[Order, tuple[str, ...]]:
        """The order with its names spelled as the source has them, and the axes that it flips.

        `time,-LAT` becomes `time,lat` and flips `lat`. A flipped name alone keeps the order.
        """
        if not self.names:
            return self, ()
        names, flips = tuple(known), []

        def spelled(axis: Token, *, may_flip: bool) -> Token:
            if isinstance(axis, int) or axis in (REST, NEW):
                return axis
            if found := match_name(axis, names):
                return found
            if may_flip and axis.startswith("-") and (found := match_name(axis[1:], names)):
                flips.append(found)
            return found or axis

        tokens = tuple(spelled(axis, may_flip=True) for axis in self.tokens or ()) or None
        swaps = tuple(
            (spelled(a, may_flip=False), spelled(b, may_flip=False)) for a, b in self.swaps
        )
        if flips and len(tokens or ()) == 1:
            tokens = (REST,)
        return replace(self, tokens=tokens, swaps=swaps), tuple(flips)

    def without(self, names: Container[str]) -> Order:
        """The order for arrays that have lost these axes to an integer index."""
        if self.pattern:
            return replace(self, pattern=self.pattern.without(names))
        if not self.tokens or not any(name in names for name in self.names):
            return self
        tokens = tuple(t for t in self.tokens if isinstance(t, int) or t not in names)
        return replace(self, tokens=tokens if len(tokens) > 1 else (REST,))


REVERSE = Order("")
KEEP = Order("", (REST,))


def parse_order(
    axes: Any = None,
    swap: Any = (),
    *,
    inverse: bool = False,
    one_based: bool = False,
    glob: str | None = None,
) -> Order | None:
    """The order that these options spell, or None if they give none. A rule's has a `glob`."""
    pairs = _pairs(swap)
    if axes is not None and pairs:
        raise UsageError(f"{AXES} and {SWAP} each give a whole order.", "Use one of them.")
    if pairs:
        order = _swaps(pairs)
    elif axes is None:
        return None
    else:
        order = _from_text(axes, glob) if isinstance(axes, str) else _from_sequence(axes, glob)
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
                f"{SWAP(_show(tokens))} does not name two axes.", f"Write it like {SWAP('1,2')}."
            )
        swaps.append((tokens[0], tokens[1]))
    return Order(brief(" ".join(SWAP(_show(pair)) for pair in swaps)), swaps=tuple(swaps))


def _from_sequence(axes: Any, glob: str | None) -> Order:
    tokens = _items(axes)
    return _listed(_typed(_show(tokens) or "()", glob), tokens)


def _typed(value: str, glob: str | None) -> str:
    """The option that gave an order."""
    quoted = " " in value
    if glob is None:
        return AXES(value, quoted=quoted)
    return RULE(f"{brief(glob)}={repr(value) if quoted else value}")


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


def _from_text(given: str, glob: str | None) -> Order:
    if len(given) > MAX_TEXT:
        raise UsageError(
            f"the order of axes is longer than {MAX_TEXT} characters.",
            f"Write it like {AXES('0,2,3,1')}.",
        )
    value = normalised(given)
    text = _typed(brief(value), glob)
    if not value:
        raise UsageError(f"{AXES} is empty.", f"Write it like {AXES('0,2,3,1')}.")
    if value.lower() == "reverse":
        return Order(_typed("reverse", glob))
    if ARROW.search(value):
        from tpose.axes.pattern import parse_pattern

        return Order(text, pattern=parse_pattern(value, text))
    return _listed(text, _tokens(value))


def _tokens(text: str) -> tuple[Token, ...]:
    items = words(text)
    if "" in items:
        raise UsageError(
            f"{brief(text)} has a comma with no axis beside it.", "Write it like 0,2,3,1."
        )
    return tuple(map(token, items))


def _listed(text: str, tokens: tuple[Token, ...]) -> Order:
    if len(tokens) > MAX_RANK + 1:
        raise UsageError(f"{text} names more than {MAX_RANK} axes.", "No array has that many.")
    if tokens.count(REST) > 1:
        raise UsageError(f"{text} has ... twice.", "Keep one: it stands for all the other axes.")
    return Order(text, tokens)


def _from_one(order: Order) -> Order:
    tokens = order.tokens and tuple(from_one(axis, order.text) for axis in order.tokens)
    swaps = tuple((from_one(a, order.text), from_one(b, order.text)) for a, b in order.swaps)
    return replace(order, tokens=tokens, swaps=swaps, one_based=True)


def _inverted(order: Order) -> Order:
    adds = order.pattern.new_names if order.pattern else NEW in (order.tokens or ())
    if order.names or adds:
        cause = "adds an axis" if adds else "does not say what the order was before"
        raise UsageError(
            f"{INVERSE} cannot undo {order.text}, which {cause}.",
            "Give numbers, or both orders as in NCHW:NHWC; in a pattern, write 1 for a new axis.",
        )
    text = f"{order.text} {INVERSE}"
    if order.pattern:
        return replace(order, typed=text, pattern=order.pattern.inverse())
    return replace(order, typed=text, inverse=True)


def _show(tokens: Iterable[Token]) -> str:
    return brief(",".join(map(str, tokens)))
