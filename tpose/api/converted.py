"""`transpose` with a cast: each piece is permuted and converted while it is in the cache.

A conversion is prepared once for each shape, so that a loop over images pays only for the calls.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.mapped import Positions
from tpose.arrays.steps.cast import Cast
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import parse_order
from tpose.core.access import View, ViewAxis, Workspace
from tpose.core.box import Array, Shape, corner, size_of, whole
from tpose.core.errors import UsageError
from tpose.core.ml_floats import described, numeric
from tpose.core.model import ArrayInfo
from tpose.core.options import DTYPE
from tpose.core.sizes import KIB, MIB
from tpose.datasets.cast_steps import Axes, Wanted, step_for
from tpose.datasets.value_options import parse_values
from tpose.kernels import cpu, host_copy, reference
from tpose.kernels.cpu.cast_fields import LANES
from tpose.kernels.cpu.casting import Call

_PIECE = 512 * KIB  # of the wider of the source and the result
_CACHED = 8 * MIB  # a smaller source is permuted whole, and is then still in the cache
_TINY = KIB  # items; so few do not repay the loading of the kernel
_LONG_RUN = 2 * KIB  # items that repay a call of their own
_MOST_STEP = 4


class _Piece(NamedTuple):
    own: Any
    at: Positions
    call: Call | None  # if the loop can read the piece where it lies
    source: int  # bytes from the first item of all to the piece's
    target: int


class Conversion(NamedTuple):
    """A step, for items of certain strides whose axes are in the order of the result."""

    step: Cast
    result: np.dtype[Any]  # as the user gets it
    permutes_first: bool
    pieces: list[_Piece]

    def run(self, out: Array, items: Array, threads: int) -> None:
        """Fill `out`, which has the shape of `items`."""
        if self.permutes_first:
            cpu.copy(packed := np.empty(items.shape, items.dtype), items, threads, stream=False)
            items = packed
        if threads == 1 or not self.step.compiled:
            self.convert(self.pieces, out, items)
            return
        from tpose.kernels.cpu.threads import HELPERS

        HELPERS.call(shared := _Shared(self, out, items), min(threads, len(self.pieces)) - 1)
        shared.finish()

    def convert(self, pieces: Iterable[_Piece], out: Array, items: Array) -> None:
        """Fill these pieces of `out`."""
        source, target, work = cpu.address(items), cpu.address(out), None
        is_direct = out.flags.c_contiguous
        for own, at, call, first, into in pieces:
            if (
                is_direct
                and call
                and not call.function(call.address, source + first, target + into)
            ):
                continue
            work = work or Workspace(host_copy if self.step.compiled else reference.copy)
            self.step.apply(items[own], out[own], at, work)


class _Shared:
    """The pieces of one conversion, which any thread may take."""

    def __init__(self, conversion: Conversion, out: Array, items: Array) -> None:
        self._conversion, self._arrays = conversion, [out, items]
        self._waiting = enumerate(conversion.pieces)
        self._turns: list[threading.Lock] = []  # each is held while its thread takes pieces
        self._failures: dict[int, BaseException] = {}

    def help(self) -> None:
        """Convert pieces until none is left, or one has failed."""
        number = -1

        def taken() -> Iterator[_Piece]:
            nonlocal number
            while not self._failures and (piece := next(self._waiting, None)):
                number = piece[0]
                yield piece[1]

        with (turn := threading.Lock()):
            self._turns.append(turn)
            try:
                if arrays := self._arrays[:]:
                    self._conversion.convert(taken(), *arrays)
            except BaseException as error:
                self._failures[number] = error

    def finish(self) -> None:
        """Help, wait for the others, and raise the failure that comes first in the result."""
        self.help()
        for turn in self._turns:
            with turn:
                pass
        self._arrays.clear()  # a late helper still holds this object
        if self._failures:
            raise self._failures[min(self._failures)]


def conversion(
    axes: Any, axis_map: AxisMap, shape: Shape, view: Array, options: tuple[Any, ...]
) -> Conversion | None:
    """`options` are `dtype`, `subtract`, `divide` and `clip`. None if the values stay.

    `view` has the items of an array of `shape`, in the order of the result.
    """
    pattern = axes if isinstance(axes, str) else None  # only that may name parts
    dtype, subtract, divide, clip = options
    given = pattern, axis_map, shape, view.dtype, view.strides
    try:
        return _conversion(*given, dtype, _as_key(subtract), _as_key(divide), bool(clip))
    except (TypeError, ValueError, OverflowError):  # an option has no hash, or is not numbers
        return _conversion.__wrapped__(*given, *options)


class _Numbers(NamedTuple):
    """A copy of an operand, as the key of a cache."""

    axes: tuple[Any, ...]  # the one that the user has named, if any
    shape: Shape
    data: bytes

    def operand(self) -> Any:
        numbers = np.frombuffer(self.data).reshape(self.shape)
        return dict.fromkeys(self.axes, numbers) or numbers


def _as_key(operand: Any) -> Any:
    """A list has no hash, and that of a tensor stays the same when its values change."""
    if operand is None or isinstance(operand, int | float | str):
        return operand
    axes = tuple(operand) if type(operand) is dict and len(operand) == 1 else ()
    numbers = np.asarray(operand[axes[0]] if axes else operand, np.float64)
    return _Numbers(axes, numbers.shape, numbers.tobytes())


@functools.lru_cache(maxsize=64)
def _conversion(
    pattern: str | None,
    axis_map: AxisMap,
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
    axes = Axes(axis_map, info, parse_order(pattern))
    if (step := step_for(info, wanted, values, axes, "the array")) is None:
        return None
    return _in_pieces(step, axis_map.permutation.axes, axes.lengths, strides)


def _in_pieces(step: Cast, order: Shape, lengths: Shape, strides: Shape) -> Conversion:
    shape, size = tuple(lengths[part] for part in order), step.source.itemsize
    count, most = math.prod(shape), _PIECE // max(size, step.result.itemsize)
    step = step if count >= _TINY else step.plain()
    run, stride = _last_run(shape, strides)
    apart, rest = divmod(stride, size)
    # The loop picks one channel out of interleaved pixels by itself.
    in_place = run >= min(count, _LONG_RUN) and 0 < apart <= _MOST_STEP and not rest
    permutes_first = step.compiled and not in_place and count * size <= _CACHED
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if permutes_first:
        apart, strides = 1, tuple(each * size for each in dense)
    view = View((0,) * len(order), tuple(ViewAxis(part, lengths[part], 1) for part in order))
    pieces = []
    for own, at in Positions(view, whole(shape)).pieces(min(most, run) if in_place else most):
        is_direct = step.compiled and (in_place or permutes_first) and size_of(at.box) >= LANES
        first, into = (sum(map(operator.mul, corner(at.box), each)) for each in (strides, dense))
        call = step.call(at.box, order, apart) if is_direct else None
        pieces.append(_Piece(own, at, call, first, into * step.result.itemsize))
    return Conversion(step, numeric(step.result), permutes_first, pieces)


def _last_run(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How many items at the end of C order lie evenly spaced, and the bytes between them."""
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    run, stride = axes.pop() if axes else (1, 0)
    while axes and axes[-1][1] == run * stride:
        run *= axes.pop()[0]
    return run, stride
