"""Calls the compiled loops that normalise and cast numbers; `casts.py` generates them.

A loop takes evenly spaced items in *runs*, and finds what to subtract and to divide by in two
tables. For images of shape (3, 224, 224) with a mean for each channel, a run is one channel, and
has one vector in each table. For (224, 224, 3) the tables repeat the three means, and are as long
as a run.

A loop handles the ordinary case. If it meets any other, such as a value that does not fit, it says
so, and its caller does those items again in NumPy.
"""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tpose.core.box import Array, Shape
from tpose.core.sizes import ceil_div
from tpose.kernels import cpu
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu.cast_fields import LANES, Loop

_LONG_RUN = 128  # items; a shorter run would spend too long on its start and its end
_MOST_MISSING = 4


class Call(NamedTuple):
    """A loop with its tables, for items of one shape."""

    function: Callable[[int, int, int], int]
    address: int
    kept: object  # what `address` leads to

    def run(self, items: Array, out: Array) -> bool:
        """Fill `out`, and return whether all was ordinary. Both arrays are C-contiguous."""
        if out.size >= LANES:
            return not self.function(self.address, cpu.address(items), cpu.address(out))
        repeated = np.empty(LANES, out.dtype)
        is_ordinary = self.run(np.resize(items, LANES), repeated)
        out[...] = repeated[: out.size].reshape(out.shape)
        return is_ordinary


class _Table(NamedTuple):
    address: int


class Calls:
    """Calls that the driver's threads share. Each has its offsets in the source and the target."""

    def __init__(self, calls: Sequence[tuple[Call, int, int]], nbytes: int) -> None:
        self._calls, self._words = calls, array("q", [0] * f.FIRST_LOOP)
        self._words[f.TILES], self._words[f.ROUTE] = len(calls), f.CALLS
        self._words[f.TILE_BYTES] = ceil_div(nbytes, len(calls))
        self._most, self._worth_waking = nbytes // cpu.SHARE_BYTES, nbytes // cpu.THREAD_BYTES
        for call, source, target in calls:
            function = ctypes.cast(call.function, ctypes.c_void_p).value  # type: ignore[arg-type]
            self._words.extend([function or 0, call.address, source, target, 0])

    def run(self, out: Array, items: Array, threads: int | None) -> Sequence[int]:
        """Make the calls, and return for each whether it met a value that is not ordinary."""
        words = self._words[:]  # another thread may be making the same calls
        cpu.threads_module().prepared(
            _Table(words.buffer_info()[0]),
            threads,
            most=self._most,
            worth_waking=self._worth_waking,
        )(out, items)
        return words[f.FIRST_LOOP + f.RETURNED :: f.LOOP_LENGTH]


@functools.cache
def compiled(loop: Loop) -> Callable[[int, int, int], int] | None:
    """The function, which runs without the interpreter lock, or None if there can be none."""
    from tpose.kernels.cpu import casts, native, numbers

    has_types = numbers.can_load(loop.source) and numbers.can_round(loop.result)
    if not has_types or loop.missing > _MOST_MISSING:
        return None
    address = native.generated(loop.name, "cast", lambda: casts.assembly(loop))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)


def call_for(
    loop: Loop, shape: Shape, subtract: Array, divide: Array, missing: tuple[Array, Array]
) -> Call | None:
    """The call for items of `shape`, or None if NumPy must take them.

    `subtract` and `divide` have the rank of the items, and broadcast against them. `missing` has
    items of the source's type, and the items of the result's type that they become.
    """
    if not (count := math.prod(shape)):
        return None
    if count < LANES:  # `Call.run` repeats the items likewise, to fill one vector
        subtract, divide = (np.resize(np.broadcast_to(t, shape), LANES) for t in (subtract, divide))
        count, shape = LANES, (LANES,)
    pairs = enumerate(zip(subtract.shape, divide.shape, strict=True))
    varying = [axis for axis, lengths in pairs if max(lengths) > 1]
    first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
    run, period = math.prod(shape[last:]), math.prod(shape[first:last])
    per_run = run >= _LONG_RUN or not varying
    if (function := compiled(loop._replace(per_run=per_run))) is None:
        return None
    if per_run:
        repeats, times = LANES, 1
    else:
        repeats, times = run, min(ceil_div(8 * _LONG_RUN, run * period), count // (run * period))
        run, period = run * period * times, 1
    tables = np.empty((2, times, *shape[first:last], repeats), subtract.dtype)
    for table, values in zip(tables, (subtract, divide), strict=True):
        table[...] = values.reshape(*values.shape[first:last], 1)
    words = array("Q", [count, run, period, cpu.address(tables), tables.nbytes // 2])
    for pair in zip(*missing, strict=True):  # scalars are in this processor's byte order
        words.extend(int(np.array(item).view(f"u{item.itemsize}")) for item in pair)
    return Call(function, words.buffer_info()[0], (words, tables))
