"""Emits LLVM IR that rearranges the items of vectors in an order known at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from tpose.kernels.cpu.emit import I8, I32, at, load
from tpose.kernels.cpu.microtiles import LANE


def shuffle(builder: Any, x: Any, y: Any, mask: Sequence[int]) -> Any:
    """The items of `x` followed by `y` at the positions in `mask`."""
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(mask)), list(mask)))


def pick(builder: Any, values: list[Any], order: Sequence[int]) -> Any:
    """As `shuffle`, for any number of vectors."""
    while len(values) > 2:
        values = values + [ir.Constant(values[0].type, ir.Undefined)] * (len(values) % 2)
        both = range(2 * values[0].type.count)
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [shuffle(builder, x, y, both) for x, y in pairs]
    return shuffle(builder, values[0], values[-1], order)


def gather(builder: Any, address: Any, offsets: Sequence[int], wanted: slice) -> Any:
    """A vector of the bytes at `offsets[wanted]` from an address.

    The bytes are loaded a lane at a time, since every vector unit shuffles within a lane cheaply.
    No load reaches below the lowest of all `offsets` or above the highest.
    """
    end = max(offsets) + 1
    width = min(LANE, 1 << ((end - min(offsets)).bit_length() - 1))
    starts: list[int] = []
    places = {}
    for offset in sorted(offsets[wanted]):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, end - width))
        places[offset] = (len(starts) - 1) * width + offset - starts[-1]
    lanes = [load(builder, at(builder, address, n), ir.VectorType(I8, width)) for n in starts]
    return pick(builder, lanes, [places[offset] for offset in offsets[wanted]])
