"""Finds the cheapest block shape that fits in memory."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tpose.core.box import Shape, with_item
from tpose.core.sizes import ceil_div

Cost = Callable[[Shape], float]
Choices = Sequence[Sequence[int]]

_EXHAUSTIVE = 2000  # up to this many shapes are all tried, in a few hundredths of a second


def sizes(extent: int, grain: int, other: int) -> list[int]:
    """The block extents worth trying along one axis.

    All are multiples of `grain`, one end's chunk extent. Some are also multiples or even parts of
    `other`, the other end's, since those read no chunk more often than they must.
    """
    found = {extent, *(ceil_div(other, parts * grain) * grain for parts in (2, 3, 4))}
    for unit in {grain, math.lcm(grain, other)}:
        units, parts = ceil_div(extent, unit), 1
        while parts < units:
            found.add(ceil_div(units, parts) * unit)
            parts = max(parts + 1, parts * 9 // 8)
        found.update(unit * small for small in range(1, 5))
    return sorted(size for size in found if size <= extent)


def divisors(extent: int, grain: int, shard: int) -> list[int]:
    """The multiples of `grain` that cut a shard evenly."""
    units = shard // grain
    small = [d for d in range(1, math.isqrt(units) + 1) if units % d == 0]
    return sorted({min(extent, grain * d) for d in (*small, *(units // d for d in small))})


def cheapest(choices: Choices, cost: Cost, items: int) -> Shape | None:
    """The shape of at most `items` with the least cost; None if even the smallest is too large."""
    block = tuple(options[0] for options in choices)
    if math.prod(block) > items:
        return None
    few = list(itertools.islice(_fitting(choices, items), _EXHAUSTIVE + 1))
    if len(few) <= _EXHAUSTIVE:
        return min(few, key=cost)
    cost = functools.cache(cost)

    def gain(larger: Shape) -> float:
        return (cost(block) - cost(larger)) / math.log(math.prod(larger) / math.prod(block))

    # Grow where memory buys the most, then trade one axis against another.
    while (step := max(_larger(block, choices, items), key=gain, default=None)) and gain(step) > 0:
        block = step
    for _ in range(32):
        step = min(_trades(block, choices, items), key=cost, default=block)
        if cost(step) >= cost(block) * 0.999:
            break
        block = step
    return block


def cheapest_slab(choices: Choices, order: Shape, cost: Cost, items: int) -> Shape | None:
    """Like `cheapest`, for a pipe: only shapes that are contiguous in `order` are tried."""
    block = [options[-1] for options in choices]
    slabs = [tuple(block)]
    for axis in order:
        slabs += [with_item(block, axis, size) for size in choices[axis]]
        if choices[axis][0] > 1:
            break
        block[axis] = 1
    return min((slab for slab in slabs if math.prod(slab) <= items), key=cost, default=None)


def _fitting(choices: Choices, items: int) -> Iterator[Shape]:
    if not choices:
        yield ()
        return
    for rest in _fitting(choices[1:], items // choices[0][0]):
        room = bisect.bisect_right(choices[0], items // math.prod(rest))
        yield from ((size, *rest) for size in choices[0][:room])


def _larger(block: Shape, choices: Choices, items: int) -> Iterator[Shape]:
    """Shapes with one axis longer: a little, about twice, or as far as there is room."""
    room = items / math.prod(block)
    for axis, (size, options) in enumerate(zip(block, choices, strict=True)):
        now = bisect.bisect_left(options, size)
        last = bisect.bisect_right(options, int(size * room)) - 1
        for index in {now + 1, bisect.bisect_left(options, 2 * size), last}:
            if now < index <= last:
                yield with_item(block, axis, options[index])


def _trades(block: Shape, choices: Choices, items: int) -> Iterator[Shape]:
    for axis, (size, options) in enumerate(zip(block, choices, strict=True)):
        now = bisect.bisect_left(options, size)
        few = {0, now - 1, bisect.bisect_right(options, size // 2) - 1}
        for index in few if len(block) > 4 else range(now):
            if 0 <= index < now:
                smaller = with_item(block, axis, options[index])
                yield smaller
                yield from _larger(smaller, choices, items)
