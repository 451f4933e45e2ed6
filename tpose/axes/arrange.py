"""Ties an order of axes to one array, which gives an `AxisMap` or says what is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from tpose.axes.axis_map import AxisMap
from tpose.axes.names import describe
from tpose.axes.parse import Order
from tpose.axes.permutation import Permutation
from tpose.axes.words import NEW, REST, Token
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK, Names
from tpose.core.options import AXES, FLIP, ONE_BASED


def arrange(
    order: Order, shape: Sequence[int], names: Names | None = None, subject: str = "the array"
) -> AxisMap:
    """Apply `order` to an array that messages call `subject`."""
    shape, names = tuple(shape), names or (None,) * len(shape)
    order, flips = order.resolved(names)
    array = _Array(order, shape, names, subject)
    if order.pattern:
        from tpose.axes.reshape import pattern_map

        return pattern_map(order.pattern, shape, names, subject, array.fail)
    axis_map = _permuted(array)
    if not flips:
        return axis_map
    index = [range(n)[:: -1 if name in flips else 1] for n, name in zip(shape, names, strict=True)]
    return axis_map.after(AxisMap.selecting(shape, names, index))


def _permuted(array: _Array) -> AxisMap:
    order, shape, subject, known = array.order, array.shape, array.subject, list(array.names)
    if order.tokens is not None:
        axes = array.by_list(order.tokens)
    elif order.swaps:
        axes = list(range(len(shape)))
        for pair in order.swaps:
            first, second = (array.find(token, [known[axis] for axis in axes]) for token in pair)
            axes[first], axes[second] = axes[second], axes[first]
    else:
        axes = list(range(len(shape)))[::-1]
    if len(axes) > MAX_RANK:
        array.fail(f"gives more than {MAX_RANK} axes to {subject}", "Add fewer new axes.")
    permutation = Permutation(axes).inverse() if order.inverse else Permutation(axes)
    known += [None] * (len(axes) - len(known))
    return AxisMap(permutation, permutation.apply(known), len(axes) - len(shape))


@frozen
class _Array:
    order: Order
    shape: tuple[int, ...]
    names: Names
    subject: str

    def fail(self, cause: str, remedy: str) -> NoReturn:
        raise UsageError(f"{self.order.text} {cause}: {describe(self.shape, self.names)}.", remedy)

    def find(self, token: Token, names: Sequence[str | None]) -> int:
        """The position of one axis, by number or name."""
        rank, base = len(self.shape), int(self.order.one_based)
        if isinstance(token, int):
            if -rank <= token < rank:
                return token % rank
            remedy = f"Its axes are {base} to {rank - 1 + base}." if rank else "It has no axes."
            if token == rank and not base and min(self.order.numbers) > 0:
                remedy += f" To count from 1, as Julia, MATLAB and R do, add {ONE_BASED}."
            elif len(self.order.numbers) == 1 and token > 9:
                remedy += " Put commas between the numbers."
            shown = token + base if token >= 0 else token
            self.fail(f"names axis {shown}, which {self.subject} does not have", remedy)
        if names.count(token) > 1:
            self.fail(f"is ambiguous, as {self.subject} has {token} twice", "Give numbers instead.")
        if token not in names:
            remedy = "Use the names shown, or numbers."
            if not any(names):
                remedy = "It records no names: give numbers, or both orders as in NCHW:NHWC."
                if token.startswith("-"):
                    remedy = f"It records no names: to reverse an axis, give {FLIP} its number."
            elif token.isupper() and self.order.tokens == (token,):
                remedy += " For a layout, give both orders, as in NCHW:NHWC."
            self.fail(f"names {brief(token)!r}, which is no axis of {self.subject}", remedy)
        return names.index(token)

    def by_list(self, tokens: tuple[Token, ...]) -> list[int]:
        rank = len(self.shape)
        markers = {REST, NEW} - set(self.names)
        found = {token: self.find(token, self.names) for token in tokens if token not in markers}
        if len(tokens) == 1 and self.order.names and rank != 1:
            name = brief(tokens[0])
            self.fail(
                f"does not say where {name} goes in {self.subject}",
                f"Write {AXES(f'{name},...')} to put it first, "
                f"or {AXES(f'...,{name}')} to put it last.",
            )
        given = [found[token] for token in tokens if token in found]
        if len(set(given)) < len(given):
            self.fail(f"names one axis of {self.subject} twice", "Name each axis once.")
        others = [axis for axis in range(rank) if axis not in given]
        if others and REST not in tokens:
            if self.order.numbers or len(given) < len(tokens) or not tokens:
                self._too_short(len(given))
            # As in ncpdq, the named axes fill their own slots in the new order, and the others
            # stay: lat,lon,time makes (time, lev, lat, lon) into (lat, lev, lon, time).
            places = iter(given)
            return [axis if axis in others else next(places) for axis in range(rank)]
        added = iter(range(rank, rank + len(tokens)))
        axes: list[int] = []
        for token in tokens:
            if token == REST:
                axes += others
            else:
                axes.append(found[token] if token in found else next(added))
        return axes

    def _too_short(self, count: int) -> NoReturn:
        numbers, base = sorted(self.order.numbers), int(self.order.one_based)
        tokens = self.order.tokens or ()
        spelled = [t + base if isinstance(t, int) and t >= 0 else t for t in tokens]
        longer = ",".join(map(str, [*spelled, REST]))
        remedy = f"Name all {len(self.shape)}, or write {AXES(longer)} to leave the rest in place."
        if not base and len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1)):
            remedy += f" To count from 1, add {ONE_BASED}."
        axes = "axis" if count == 1 else "axes"
        self.fail(f"names {count} {axes}, but {self.subject} has {len(self.shape)}", remedy)
