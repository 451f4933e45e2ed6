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

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Shape
from tpose.core.numbers import FLOAT32, FLOAT64, is_float
from tpose.core.reduction import Reduction
from tpose.kernels import cpu
from tpose.kernels.cpu.bin_fields import LANES, Loop

_MOST_ITEMS = 4096  # in a bin
_MOST_FOR_MODE = 64  # each item is compared with every other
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
    count, adds = math.prod(bins.shape[:rank]), how.method in ("mean", "sum")
    is_whole = not is_float(how.source)
    if count > (_MOST_FOR_MODE if how.method == "mode" else _MOST_ITEMS) or out.size < LANES:
        return False
    if (adds and is_whole and size == 8) or len(how.missing) > _MOST_MISSING:
        return False
    if how.source.kind == "b":
        return False
    order = sorted(range(rank), key=lambda n: (out.shape[n] > 1, -abs(bins.strides[rank + n])))
    bins, out = bins.transpose(*range(rank), *(rank + n for n in order)), out.transpose(order)
    step, rest = divmod(bins.strides[-1], size)
    in_rows = out.shape[-1] >= LANES and 0 < step <= _MOST_STEP and not rest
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
        into, rank = result.reshape(-1), 1
    within = _offsets(bins.shape[:rank], bins.strides[:rank])
    rows = _offsets(into.shape[:-1], bins.strides[rank:-1])
    starts = _offsets(into.shape[:-1], into.strides[:-1])
    missing = _missing(how)
    tables = map(cpu.address, (bins, into, within, rows, starts, missing))
    if function(*tables, count, len(rows), into.shape[-1]):
        return False
    if not is_direct:
        work.copy(out, result)
    return True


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
