"""`transpose` with a cast: each slab is permuted and converted while it is in the cache.

A conversion is prepared once for each shape, so that a loop over images pays only for the calls.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.mapped import Positions
from tpose.arrays.steps.cast import Cast
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import REVERSE, parse_order
from tpose.core.access import View, ViewAxis, Workspace
from tpose.core.box import Array, Shape, corner, shape_of, size_of, whole
from tpose.core.collapse import dense_strides
from tpose.core.errors import UsageError
from tpose.core.ml_floats import described, numeric
from tpose.core.model import ArrayInfo
from tpose.core.options import DTYPE
from tpose.core.sizes import KIB, MIB
from tpose.datasets.cast_steps import Axes, Wanted, step_for
from tpose.datasets.value_options import parse_values
from tpose.kernels import cpu, host_copy, reference
from tpose.kernels.cpu.cast_fields import LANES
from tpose.kernels.cpu.casting import Calls

_SLAB = 8 * MIB  # of the wider of the source and the result; it stays in the cache
_PIECES, _LEAST_PIECE = 16, 128 * KIB  # in a slab, for threads to share
_TINY = KIB  # items; so few do not repay the loading of the kernel
_LONG_RUN = 2 * KIB  # items that repay a call of their own
_MOST_STEP = 4
_SCALARS = int, float, str


class _Slab(NamedTuple):
    own: Any  # its index into all items
    pieces: list[tuple[Any, Positions]]
    calls: Calls | None  # one for each piece, unless NumPy must convert them


class Conversion(NamedTuple):
    """A step, for items of certain strides whose axes are in the order of the result."""

    step: Cast
    result: np.dtype[Any]  # as the user gets it
    permutes_first: bool
    slabs: list[_Slab]

    def run(self, out: Array, items: Array, threads: int | None) -> None:
        """Fill `out`, which has the shape of `items`."""
        for own, pieces, calls in self.slabs:
            given, into = (items, out) if len(self.slabs) == 1 else (items[own], out[own])
            if self.permutes_first:
                cpu.copy(permuted := np.empty(given.shape, given.dtype), given, threads, False)
                given = permuted
            packed = into if into.flags.c_contiguous else np.empty(into.shape, into.dtype)
            are_left = calls.run(packed, given, threads) if calls else [1] * len(pieces)
            if any(are_left):
                work = Workspace(host_copy if self.step.compiled else reference.copy)
                for part, at in itertools.compress(pieces, are_left):
                    self.step.apply(given[part], packed[part], at, work)
            if packed is not into:
                into[...] = packed


def conversion(
    order: Hashable, a: Array, view: Array, options: tuple[Any, ...]
) -> Conversion | None:
    """`options` are `dtype`, `subtract`, `divide` and `clip`. None if the values stay.

    `view` has the items of `a` in the order of the result. `order` is the user's spelling of that,
    or else its `AxisMap`, which takes longer to hash.
    """
    dtype, subtract, divide, clip = options
    given = order, a.shape, view.dtype, view.strides
    try:
        return _conversion(*given, dtype, _as_key(subtract), _as_key(divide), bool(clip))
    except (TypeError, ValueError, OverflowError):  # an option has no hash, or is not numbers
        return _conversion.__wrapped__(*given, *options)


class _Numbers(tuple[Any, ...]):
    """An operand as the key of a cache: the axis that it names, if any, its shape and its bytes."""

    def operand(self) -> Any:
        axes, shape, data = self
        numbers = np.frombuffer(data).reshape(shape)
        return dict.fromkeys(axes, numbers) or numbers


def _as_key(operand: Any) -> Any:
    """A list has no hash, and that of a tensor stays the same when its values change."""
    if operand is None or isinstance(operand, _SCALARS):
        return operand
    axes = tuple(operand) if type(operand) is dict and len(operand) == 1 else ()
    numbers = np.asarray(operand[axes[0]] if axes else operand, np.float64)
    return _Numbers((axes, numbers.shape, numbers.tobytes()))


@functools.lru_cache(maxsize=64)
def _conversion(
    order: Any,
    shape: Shape,
    dtype: np.dtype[Any],
    strides: Shape,
    *options: Any,
) -> Conversion | None:
    *given, clip = (e.operand() if isinstance(e, _Numbers) else e for e in options)
    values = parse_values(*given, clip=bool(clip))
    if named := [each.text for each in values.types if each.glob is not None]:
        raise UsageError(
            f"{named[0]} is for some arrays of a file, and arrays in memory have no names.",
            f"Give just the type, as in {DTYPE('float32')}.",
        )
    wanted = Wanted(values.types[0].dtype if values.types else None, bool(values.operands))
    info = ArrayInfo(shape, described(dtype), (None,) * len(shape))
    axis_map = (
        order if isinstance(order, AxisMap) else arrange(parse_order(order) or REVERSE, shape)
    )
    axes = Axes(axis_map, info, parse_order(order if isinstance(order, str) else None))
    if (step := step_for(info, wanted, values, axes, "the array")) is None:
        return None
    return _in_pieces(step, axis_map.permutation.axes, axes.lengths, strides)


def _in_pieces(step: Cast, order: Shape, lengths: Shape, strides: Shape) -> Conversion:
    shape, size = tuple(lengths[part] for part in order), step.source.itemsize
    count, wider = math.prod(shape), max(size, step.result.itemsize)
    step = step if count >= _TINY else step.plain()
    run, stride = _last_run(shape, strides)
    apart, rest = divmod(stride, size)
    # The loop picks one channel out of interleaved pixels by itself.
    in_place = run >= min(count, _LONG_RUN) and 0 < apart <= _MOST_STEP and not rest
    view = View((0,) * len(order), tuple(ViewAxis(part, lengths[part], 1) for part in order))
    slabs = []
    for own, slab in Positions(view, whole(shape)).pieces(_SLAB // wider):
        nbytes = size_of(slab.box) * wider
        most = max(_LEAST_PIECE, nbytes // _PIECES) // wider
        pieces, calls = list(slab.pieces(min(most, run) if in_place else most)), []
        dense = dense_strides(shape_of(slab.box), range(len(shape)), 1)
        for _, at in pieces if step.compiled else ():
            if size_of(at.box) >= LANES and (
                call := step.call(at.box, order, apart if in_place else 1)
            ):
                start = tuple(map(operator.sub, corner(at.box), corner(slab.box)))
                first, item = (sum(map(operator.mul, start, each)) for each in (strides, dense))
                calls.append(
                    (call, first if in_place else item * size, item * step.result.itemsize)
                )
        slabs.append(
            _Slab(own, pieces, Calls(calls, nbytes) if len(calls) == len(pieces) else None)
        )
    return Conversion(step, numeric(step.result), step.compiled and not in_place, slabs)


def _last_run(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How many items at the end of C order lie evenly spaced, and the bytes between them."""
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    run, stride = axes.pop() if axes else (1, 0)
    while axes and axes[-1][1] == run * stride:
        run *= axes.pop()[0]
    return run, stride
