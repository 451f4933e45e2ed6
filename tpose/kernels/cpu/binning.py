"""Calls the compiled loops that reduce small bins; `bins.py` generates them.

A loop fills rows of the result, a vector at a time. It has a table with the offset of each item
within a bin, and one with the start of each row, so it knows no shapes. Where rows are short, as
with the three colours of a pixel, the items are first permuted into one long row.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Shape
from tpose.core.numbers import FLOAT32, FLOAT64, is_float
from tpose.core.reduction import Reduction
from tpose.kernels import cpu
from tpose.kernels.cpu.bin_fields import LANES, Loop

_MOST_ITEMS = 4096  # in a bin
_MOST_FOR_MODE = 127  # each item is compared with every other, and the tally may have 8 bits
_MOST_APART_FOR_MODE = 9  # more items are loaded so often that they are first put side by side
_EXACT_IN_FLOAT32 = 128  # a mean of this many 16-bit integers still rounds as the true one does
_MOST_STEP = 4
_MOST_MISSING = 4


@functools.cache
def _compiled(loop: Loop) -> Callable[..., int] | None:
    from tpose.kernels.cpu import bins, native, numbers

    if not (numbers.can_load(loop.source) and numbers.can_round(loop.result)):
        return None
    address = native.generated(loop.name, "reduce", lambda: bins.assembly(loop))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 10)(address)


def reduced(bins: Array, out: Array, how: Reduction, work: Workspace) -> bool:
    """Fill `out` from `bins`, whose first axes lie within a bin. False if NumPy must do it."""
    rank, size = out.ndim, bins.itemsize
    count, is_whole = math.prod(bins.shape[:rank]), not is_float(how.source)
    most = _MOST_FOR_MODE if is_whole and size <= 2 else _MOST_FOR_MODE // 2 + 1
    if count > (most if how.method == "mode" else _MOST_ITEMS) or out.size < LANES:
        return False
    if len(how.missing) > _MOST_MISSING or how.source.kind == "b":
        return False
    bins, order, step = _in_memory_order(bins, rank)
    out, in_rows = out.transpose(order), step > 0
    if how.method == "mode" and count > _MOST_APART_FOR_MODE and step > 1:
        in_rows = False
    is_wide = size > 2 or count > _EXACT_IN_FLOAT32 or is_float(how.result)
    arithmetic = FLOAT64 if size == 8 or (is_whole and is_wide) else FLOAT32
    step = step if in_rows else 1
    loop = Loop(how.method, how.source, how.result, arithmetic, step, len(how.missing))
    if (function := _compiled(loop)) is None:
        return False
    is_direct = out.strides[-1] == out.itemsize if in_rows else out.flags.c_contiguous
    into = result = out if is_direct else work.array("reduced", out.shape, out.dtype)
    if not in_rows:
        bins = work.contiguous("bins", bins).reshape(count, out.size)
        into = result.reshape(-1)
    if _run(function, bins, into, how):
        return False
    if not is_direct:
        work.copy(out, result)
    return True


def added(bins: Array, total: Array, count: Any, how: Reduction) -> tuple[Array, Array] | None:
    """The running totals of floats and their counts, after more items. None if NumPy must add.

    Where the bins do not lie in rows, as when each is a whole map, they are added one at a time.
    NumPy is faster at the extremes of those.
    """
    bins, order, step = _in_memory_order(bins, total.ndim)
    lanes, dtype = LANES if step else 1, total.dtype
    is_worth = step or (how.method in ("mean", "sum") and total.size <= _MOST_ITEMS)
    if not is_worth or len(how.missing) > _MOST_MISSING:
        return None
    loop = Loop(how.method, how.source, dtype, dtype, step or 1, len(how.missing), lanes, True)
    if (function := _compiled(loop)) is None:
        return None
    state = np.empty((4, *total.transpose(order).shape), dtype)
    views = state.transpose(0, *np.argsort(order) + 1)
    views[0], views[1] = total, count
    rows = (...,) if step else (..., None)  # or else each bin is a row of its own
    _run(function, bins[rows], state[0][rows], how)
    return views[2], views[3]


def _in_memory_order(bins: Array, rank: int) -> tuple[Array, list[int], int]:
    """The bins with the result's axes in a new order, that order, and the items between bins.

    The last is 0 unless a vector can be loaded from a row of bins.
    """
    shape, strides = bins.shape[rank:], bins.strides[rank:]
    order = sorted(range(rank), key=lambda n: (shape[n] > 1, -abs(strides[n])))
    bins = bins.transpose(*range(rank), *(rank + n for n in order))
    step, rest = divmod(bins.strides[-1], bins.itemsize)
    return (
        bins,
        order,
        step if bins.shape[-1] >= LANES and 0 < step <= _MOST_STEP and not rest else 0,
    )


def _run(function: Callable[..., int], bins: Array, out: Array, how: Reduction) -> int:
    inner = bins.ndim - out.ndim
    within = _offsets(bins.shape[:inner], bins.strides[:inner])
    rows = _offsets(out.shape[:-1], bins.strides[inner:-1])
    tables = bins, out, within, rows, _offsets(out.shape[:-1], out.strides[:-1]), _missing(how)
    return function(*map(cpu.address, tables), len(within), len(rows), out.shape[-1])


@functools.lru_cache(maxsize=16)
def _offsets(shape: Shape, strides: Shape) -> Array:
    """The offset of each point of a box, in C order."""
    found = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        found = np.add.outer(found, np.arange(length) * stride).ravel()
    return found


@functools.lru_cache(maxsize=16)
def _missing(how: Reduction) -> Array:
    """For each missing value, 8 bytes for its item in the source and 8 for that in the result."""
    pairs = zip(how.missing, how.marks, strict=True)
    items = (item for pair in pairs for item in map(np.array, pair, (how.source, how.result)))
    return np.frombuffer(b"".join(each.tobytes().ljust(8, b"\0") for each in items) + b"\0", "u1")
