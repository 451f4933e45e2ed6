"""`transpose` with a cast: each piece is permuted and converted while it is in the cache."""

from __future__ import annotations

import contextvars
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
from tpose.core.model import ArrayInfo
from tpose.core.options import DTYPE
from tpose.core.sizes import KIB, MIB
from tpose.datasets.casts import Axes, Wanted, step_for
from tpose.datasets.value_options import parse_values
from tpose.kernels import host_copy, reference
from tpose.kernels.cpu.casting import Call

_PIECE = 2 * MIB  # of the wider of the source and the result
_TINY = 16 * KIB  # items that NumPy converts in less time than loading the kernel would repay


class Conversion(NamedTuple):
    """A step, for items whose axes are in the order of the result."""

    step: Cast
    at: Positions
    call: Call | None  # for all items at once, if they are one piece

    def run(self, out: Array, items: Array, threads: int) -> None:
        """Fill `out`, which has the shape of `items`."""
        if self.call and out.flags.c_contiguous:
            packed = items
            if not items.flags.c_contiguous:
                host_copy(packed := np.empty(items.shape, items.dtype), items)
            if self.call.run(packed, out):
                return
        if not items.size:
            return
        pieces = list(self.at.pieces(_most_items(self.step)))
        copy, count = host_copy if self.step.compiled else reference.copy, min(threads, len(pieces))
        failures: dict[int, BaseException] = {}
        waiting = iter(enumerate(pieces))

        def move() -> None:
            work, number = Workspace(copy), -1
            try:
                for number, (own, at) in waiting:  # noqa: B007
                    self.step.apply(items[own], out[own], at, work)
                    if failures:
                        return
            except BaseException as error:
                failures[number] = error

        runs = (contextvars.copy_context().run for _ in range(count - 1))
        helpers = [threading.Thread(target=run, args=(move,), daemon=True) for run in runs]
        for helper in helpers:
            helper.start()
        move()
        for helper in helpers:
            helper.join()
        if failures:
            raise failures[min(failures)]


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
    info = ArrayInfo(shape, dtype, (None,) * len(shape))
    axes = Axes(axis_map, info, parse_order(pattern))
    if (step := step_for(info, wanted, values, axes, "the array")) is None:
        return None
    order, lengths, count = axis_map.permutation.axes, axes.lengths, math.prod(shape)
    view = View((0,) * len(order), tuple(ViewAxis(part, lengths[part], 1) for part in order))
    at = Positions(view, whole([lengths[part] for part in order]))
    if count < _TINY:
        return Conversion(step.plain(), at, None)
    return Conversion(step, at, step.call(at.box, order) if count <= _most_items(step) else None)


def _most_items(step: Cast) -> int:
    return _PIECE // max(step.source.itemsize, step.result.itemsize)
