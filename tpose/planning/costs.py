"""Counts what a pass with some block shape reads and writes, and estimates its time in seconds.

The estimates only rank block shapes against each other, so their constants need not be exact.
"""

from __future__ import annotations

import math

from tpose.core.access import LATENCY, POSITIONS_AT_ONCE, Access
from tpose.core.box import Shape
from tpose.core.frozen import frozen, replace
from tpose.core.sizes import MIB, ceil_div

_BLOCK_COST = 200e-6  # the interpreter's work for one block
_FRESH_BYTE = 0.4e-9  # the system's work to hand over new memory
_UNCACHED_BYTE = 0.15e-9  # a block that has left the cache before it is permuted
_CACHED_BLOCK = 2 * MIB
_ROW_COST = 10e-9  # a cache line that is fetched for only a part of it


@frozen
class CostModel:
    """The prices, in seconds, that decide between one pass and two."""

    scratch_byte: float = 0.8e-9  # writing or reading it, with the copy that goes with that
    scratch_call: float = 60e-6


def cells(shape: Shape, first: Shape, second: Shape) -> int:
    """The number of cells that an array is cut into by boxes of two shapes together."""
    return math.prod(
        ceil_div(n, a) + ceil_div(n, b) - ceil_div(n, math.lcm(a, b))
        for n, a, b in zip(shape, first, second, strict=True)
    )


def count(shape: Shape, block: Shape) -> int:
    """The number of blocks."""
    return math.prod(ceil_div(n, b) for n, b in zip(shape, block, strict=True))


def runs(shape: Shape, block: Shape, order: Shape) -> int:
    """The number of contiguous runs that all blocks together have in contiguous storage."""
    for depth in reversed(range(len(order))):
        axis = order[depth]
        if block[axis] < shape[axis]:
            return math.prod(shape[a] for a in order[:depth]) * ceil_div(shape[axis], block[axis])
    return 1


def sweeps(shape: Shape, block: Shape) -> Shape:
    """For each axis, how often the blocks would go through the source if it were shuffled."""
    return tuple(ceil_div(n, min(b, POSITIONS_AT_ONCE)) for n, b in zip(shape, block, strict=True))


def traffic(shape: Shape, block: Shape, access: Access) -> tuple[int, int]:
    """The calls made and the items moved. A chunk counts in full each time that it is touched."""
    if access.visits:
        calls, items = traffic(shape, block, replace(access, visits=None))
        times = math.prod(map(min, access.visits, sweeps(shape, block)))
        return round(calls * times), round(items * times)
    if access.chunks is None:
        return runs(shape, block, access.order), math.prod(shape)
    if access.origin is None:
        calls = cells(shape, block, access.chunks)
    else:
        calls = math.prod(map(_shifted_cells, shape, block, access.chunks, access.origin))
    return calls, round(calls * math.prod(access.chunks) * access.overread)


def _shifted_cells(extent: int, block: int, chunk: int, origin: int) -> int:
    """The parts that blocks and chunks cut one axis into, if a chunk starts at `origin`."""
    chunks = ceil_div(extent + -origin % chunk, chunk)
    shared_edges = 0 if origin % math.gcd(block, chunk) else (extent - 1) // math.lcm(block, chunk)
    return ceil_div(extent, block) + chunks - 1 - shared_edges


def storage_cost(shape: Shape, block: Shape, access: Access, itemsize: int) -> float:
    """The time to read or write every block."""
    calls, items = traffic(shape, block, access)
    seconds = calls * access.call_cost + items * itemsize * access.byte_cost
    if access.waiting and access.gathered > 1:  # `call_cost` has a request for each chunk
        saved = calls - min(calls, requests(shape, block, access))
        seconds -= saved * min(LATENCY / access.waiting, access.call_cost)
    return seconds


def requests(shape: Shape, block: Shape, access: Access) -> int:
    """The runs of neighbouring chunks, in a file or in shards, that all blocks together have."""
    if access.apart or not access.chunks:
        return traffic(shape, block, access)[0]
    holder = tuple(map(min, access.shards or shape, shape))
    grid, taken = (tuple(map(ceil_div, each, access.chunks)) for each in (holder, block))
    return count(shape, holder) * runs(grid, taken, access.order)


def holding_cost(shape: Shape, block: Shape, itemsize: int) -> float:
    """The overhead of a block size: calls if it is small, and page and cache misses if large."""
    nbytes = math.prod(block) * itemsize
    uncached = max(0.0, 1 - _CACHED_BLOCK / nbytes) * math.prod(shape) * itemsize
    return count(shape, block) * _BLOCK_COST + nbytes * _FRESH_BYTE + uncached * _UNCACHED_BYTE


def cutting_cost(shape: Shape, block: Shape, part: Shape, order: Shape) -> float:
    """The time lost to short rows, when blocks laid out in `order` are copied in parts."""
    return math.prod(shape) / math.prod(block) * runs(block, part, order) * _ROW_COST
