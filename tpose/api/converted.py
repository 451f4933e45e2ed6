"""`transpose` with a cast: each piece is permuted and converted while it is in the cache."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.mapped import Positions
from tpose.arrays.steps.cast import Cast
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import parse_order
from tpose.core.access import View, ViewAxis, Workspace
from tpose.core.box import Array, Shape, whole
from tpose.core.errors import UsageError
from tpose.core.ml_floats import described, numeric
from tpose.core.model import ArrayInfo
from tpose.core.options import DTYPE
from tpose.core.sizes import KIB, MIB
from tpose.datasets.casts import Axes, Wanted, step_for
from tpose.datasets.value_options import parse_values
from tpose.kernels import cpu, host_copy, reference
from tpose.kernels.cpu.casting import Call

_PIECE = MIB  # of the wider of the source and the result
_CACHED = 8 * MIB  # a smaller source is permuted whole, and is then still in the cache
_TINY = 16 * KIB  # items that NumPy converts in less time than loading the kernel would repay


class Conversion(NamedTuple):
    """A step, for items whose axes are in the order of the result."""

    step: Cast
    result: np.dtype[Any]  # as the user gets it
    pieces: list[tuple[Any, Positions]]
    call: Call | None  # for all items at once, if they are one piece

    def run(self, out: Array, items: Array, threads: int) -> None:
        """Fill `out`, which has the shape of `items`."""
        # A piece may be one channel, and the kernel is faster if it splits all three at once.
        if self.step.compiled and items.nbytes <= _CACHED and not items.flags.c_contiguous:
            cpu.copy(packed := np.empty(items.shape, items.dtype), items, threads, stream=False)
            items = packed
        if self.call and out.flags.c_contiguous and self.call.run(items, out):
            return
        shared = _Shared(self, out, items)
        if (helpers := min(threads, len(self.pieces)) - 1) > 0 and self.step.compiled:
            from tpose.kernels.cpu.threads import HELPERS

            HELPERS.call(shared, helpers)
        shared.finish()


class _Shared:
    """The pieces of one conversion, which any thread may take."""

    def __init__(self, conversion: Conversion, out: Array, items: Array) -> None:
        self._step, self._arrays = conversion.step, [items, out]
        self._waiting = enumerate(conversion.pieces)
        self._turns: list[threading.Lock] = []  # each is held while its thread takes pieces
        self._failures: dict[int, BaseException] = {}

    def help(self) -> None:
        """Convert pieces until none is left, or one has failed."""
        work, number = Workspace(host_copy if self._step.compiled else reference.copy), -1
        with (turn := threading.Lock()):
            self._turns.append(turn)
            try:
                while not self._failures and (piece := next(self._waiting, None)):
                    (number, (own, at)), (items, out) = piece, self._arrays
                    self._step.apply(items[own], out[own], at, work)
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
    axes: Any, axis_map: AxisMap, shape: Shape, dtype: np.dtype[Any], options: tuple[Any, ...]
) -> Conversion | None:
    """`options` are `dtype`, `subtract`, `divide` and `clip`. None if the values stay."""
    pattern = axes if isinstance(axes, str) else None  # only that may name parts
    try:
        key = tuple(map(_hashable, options))
        hash(key)
    except TypeError:
        return _conversion.__wrapped__(pattern, axis_map, shape, dtype, *options)
    return _conversion(pattern, axis_map, shape, dtype, *key)


def _hashable(value: Any) -> Any:
    """Numbers along an axis are given as a mapping of lists, anew in each call of a loop."""
    if type(value) is dict and len(value) == 1:
        ((axis, numbers),) = value.items()
        if isinstance(numbers, list | tuple | np.ndarray):
            return _Listed(axis, tuple(numbers))
    return value


class _Listed(NamedTuple):
    axis: Any
    numbers: tuple[Any, ...]


@functools.lru_cache(maxsize=64)
def _conversion(
    pattern: str | None, axis_map: AxisMap, shape: Shape, dtype: np.dtype[Any], *options: Any
) -> Conversion | None:
    *given, clip = ({e.axis: e.numbers} if isinstance(e, _Listed) else e for e in options)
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
    order, lengths, count = axis_map.permutation.axes, axes.lengths, math.prod(shape)
    view = View((0,) * len(order), tuple(ViewAxis(part, lengths[part], 1) for part in order))
    at = Positions(view, whole([lengths[part] for part in order]))
    pieces = list(at.pieces(_PIECE // max(step.source.itemsize, step.result.itemsize)))
    result = numeric(step.result)
    if count < _TINY:
        return Conversion(step.plain(), result, pieces, None)
    return Conversion(step, result, pieces, step.call(at.box, order) if len(pieces) == 1 else None)
