"""Reduces the bins of an array in memory, with the values of TensorStore's `downsample`.

Bins of (2, 2) make [[1, 2, 9], [3, 4, 8]] into the means [[2, 8]]: a short last bin is reduced over
what it has, and ties go to the even number. Floats are added one by one in the C order of the bin,
so their sum does not depend on how the array is stored or cut.

`Totals` and `_modes` define every case in NumPy. The compiled loop (`kernels/cpu/binning.py`) gives
the same bits for small bins and for floats, and hands back any piece that is not ordinary.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, cut_box, slab, whole
from tpose.core.errors import TposeError
from tpose.core.model import opaque
from tpose.core.numbers import FLOAT32, FLOAT64, is_among, is_float, limits
from tpose.core.options import REDUCE
from tpose.core.reduction import Reduction
from tpose.core.sizes import MIB
from tpose.kernels import batch

WORKING = 6 * MIB
"""The most that NumPy's temporary arrays take, unless one bin is sorted for its mode."""

_AT_ONCE = 1 << 16  # items, so that those arrays stay in the cache
_LONG_SUM = 1 << 16  # items; beyond it, a running total in float32 would lose whole digits
_LONG_ROW = 128  # items; with fewer, NumPy spends its time between its inner loops
_LOW = (1 << 32) - 1


def reduce_bins(
    items: Array, out: Array, sizes: Shape, how: Reduction, work: Workspace, *, compiled: bool
) -> None:
    """Fill `out` with the bins of `items`. Both are opaque, with any strides."""
    compiled = compiled and batch.runs_in(work)
    for bins, into in regions(items, sizes):
        own, count = out[into], math.prod(sizes)
        if compiled:
            from tpose.kernels.cpu import binning

            if binning.reduced(bins, own, how, work):
                continue
        order = np.argsort([-abs(stride) for stride in own.strides]).tolist()
        most = _AT_ONCE // (math.prod(bins.shape[: own.ndim]) if how.method == "mode" else 1)
        for box in cut_box(whole(own.shape), slab(own.shape, order, max(1, most))):
            part = bins[(*whole(bins.shape[: own.ndim]), *box)]
            if how.method == "mode":
                own[box] = _modes(part.reshape(-1, *own[box].shape), how).view(out.dtype)
            else:
                totals = Totals(own[box].shape, how, count, compiled=compiled)
                totals.add(part)
                own[box] = totals.result()


def regions(items: Array, sizes: Shape) -> Iterator[tuple[Array, Box]]:
    """The whole bins and the short ones, each as a view with the box of the result that it gives.

    A view has the axes within a bin first: shape (6, 8) in bins of (3, 2) gives (3, 2, 2, 4).
    """
    sides = []
    for extent, size in zip(items.shape, sizes, strict=True):
        count, rest = divmod(extent, size)
        found = ((0, count, size), (count, 1, rest))
        sides.append([each for each in found if each[1] and each[2]])
    axes = (*range(1, 2 * items.ndim, 2), *range(0, 2 * items.ndim, 2))
    for cell in itertools.product(*sides):
        pairs = zip(cell, sizes, strict=True)
        part = items[tuple(slice(at * size, at * size + n * k) for (at, n, k), size in pairs)]
        bins = part.reshape([length for _, n, k in cell for length in (n, k)]).transpose(axes)
        yield bins, tuple(slice(at, at + n) for at, n, _ in cell)


def has_long_rows(shape: Shape, sizes: Shape, order: Shape) -> bool:
    """Whether NumPy reduces such bins in long loops: across many bins, or within a large one."""
    binned, row = None, 1
    for axis in (axis for axis in reversed(order) if shape[axis] > 1):
        if binned == (sizes[axis] == 1):
            break
        binned = sizes[axis] > 1
        row *= sizes[axis] if binned else shape[axis]
        if binned and sizes[axis] < shape[axis]:
            break
    return row >= _LONG_ROW


def _has_long_rows(bins: Array, rank: int) -> bool:
    """The same for a view from `regions`, whose first `rank` axes lie within a bin."""
    sizes = (*bins.shape[:rank], *(1,) * (bins.ndim - rank))
    return has_long_rows(bins.shape, sizes, tuple(np.argsort(bins.strides)[::-1]))


def empty_item(how: Reduction) -> Array:
    """What a bin gets that has only missing values."""
    usual = math.nan if is_float(how.result) else 0
    return np.array(how.marks[0] if how.marks else usual, how.result)


def _are_missing(values: Array, how: Reduction) -> Array | None:
    """Which values are NaN or marked as missing, or None if no value is."""
    found = values != values if is_float(values.dtype) else None
    for each in np.array(how.missing, values.dtype):
        found = values == each if found is None else found | (values == each)
    return found if found is not None and found.any() else None


def _has_minus_zero(floats: Array) -> bool:
    bits = floats.view(f"{floats.dtype.str[0]}i{floats.itemsize}")
    return bool(bits.min() == np.iinfo(bits.dtype).min)


def _numbers(items: Array, how: Reduction) -> Array:
    values = items.view(how.source)
    if is_float(how.source) and how.source.itemsize < 4:
        return values.astype(FLOAT32)
    return (values != 0).view("u1") if how.source.kind == "b" else values


class Totals:
    """The running results of bins of `size` items, which may come a few at a time."""

    def __init__(self, shape: Shape, how: Reduction, size: int, *, compiled: bool = False) -> None:
        self._how, self._shape = how, shape
        self._adds = how.method in ("mean", "sum")
        # NumPy is fast with integers, which may come in any order and are never NaN.
        self._compiled = compiled and is_float(how.source)
        own = _numbers(np.empty(0, opaque(how.source)), how).dtype.newbyteorder("=")
        start: Any = 0
        if not self._adds:
            ends = (-math.inf, math.inf) if is_float(own) else limits(own)
            start = ends[how.method == "min"]
        elif not is_float(own):
            own = np.dtype("i8")
        elif size > _LONG_SUM:
            own = FLOAT64
        self._start, self._total = np.array(start, own), np.full(shape, start, own)
        # The upper 32 bits of long integers are added by themselves, so that nothing overflows.
        is_long = self._adds and own.kind == "i" and how.source.itemsize > 2
        self._high = np.zeros(shape, "i8") if is_long else None
        self._count: Any = 0

    def add(self, bins: Array) -> None:
        """Take more items of each bin. The last axes of `bins` are those of the result."""
        within, count = bins.shape[: bins.ndim - len(self._shape)], self._total.size
        if self._compiled and self._add_compiled(bins, within):
            return
        step = slab(within, range(len(within)), max(1, _AT_ONCE // count))
        with np.errstate(all="ignore"):
            if self._add_whole(bins, within):
                return
            for box in cut_box(whole(within), step):
                self._add(_numbers(bins[box], self._how).reshape(-1, *self._shape))

    def _add_compiled(self, bins: Array, within: Shape) -> bool:
        from tpose.kernels.cpu import binning

        for box in cut_box(whole(within), slab(within, range(len(within)), _AT_ONCE // 2)):
            if (found := binning.added(bins[box], self._total, self._count, self._how)) is None:
                return False  # as for the first box, since all have the same bins
            self._total, self._count = found
        return True

    def _add_whole(self, bins: Array, within: Shape) -> bool:
        """Reduce the items where they lie, in one call. False if some need more care."""
        how, axes, count = self._how, tuple(range(len(within))), math.prod(within)
        values = bins.view(how.source)
        is_plain = how.source.kind in ("iuf" if how.source.itemsize >= 4 else "iu")
        if not is_plain or not _has_long_rows(bins, len(within)):
            return False
        if not self._adds:
            found = values.min(axes) if how.method == "min" else values.max(axes)
            has_zero = is_float(how.source) and not found.all()
            if _are_missing(found, how) is not None or (has_zero and _has_minus_zero(values)):
                return False
        elif is_float(how.source) or how.missing or how.source.itemsize == 8:
            return False
        else:  # the narrower the type, the faster the sum
            least, most = limits(how.source)
            found = values.sum(axes, np.min_scalar_type(count * (least or most))).astype("i8")
        self._add(found[None])
        self._count = self._count + count - 1
        return True

    def _add(self, values: Array) -> None:
        total, self._count = self._total, self._count + len(values)
        if (missing := _are_missing(values, self._how)) is not None:
            absent = missing.view("u1").sum(0, np.min_scalar_type(len(values)))
            self._count = self._count - absent.astype("i8")
            values = np.where(missing, self._start.astype(values.dtype), values)
        if not self._adds:
            self._take_extremes(values)
        elif self._high is not None:
            wide = values.astype(f"{values.dtype.kind}8")
            self._high += (wide >> 32).sum(0, "i8")
            total += (wide & _LOW).sum(0, "i8")
            self._high += total >> 32
            total &= _LOW
        elif total.dtype.kind == "i":
            total += values.sum(0, "i8") if len(values) > 1 else values[0]
        elif len(values) <= 64:
            for each in values:
                total += each
        else:  # `sum` would add in pairs
            total[...] = np.add.accumulate(np.concatenate([total[None], values]))[-1]

    def _take_extremes(self, values: Array) -> None:
        total, is_least = self._total, self._how.method == "min"
        pick = np.minimum if is_least else np.maximum
        if not is_float(values.dtype) or not (_has_minus_zero(values) or _has_minus_zero(total)):
            pick(total, pick.reduce(values) if len(values) > 1 else values[0], out=total)
            return
        first = values.argmin(0) if is_least else values.argmax(0)  # of two zeros, the first stays
        best = np.take_along_axis(values, first[None], 0)[0]
        np.copyto(total, best, where=best < total if is_least else best > total)

    def result(self) -> Array:
        """The opaque items of the result."""
        how, count = self._how, np.maximum(self._count, 1)
        total = exact = self._total
        if self._high is not None:
            is_small = np.abs(self._high).max() < 1 << 29
            total = exact = (self._high.astype("i8" if is_small else object) << 32) + total
        with np.errstate(all="ignore"):
            if how.method == "mean" and is_float(how.result):
                kind = total.dtype if total.dtype.kind == "f" else FLOAT64
                total = exact = total.astype(kind) / np.asarray(count, kind)
            elif how.method == "mean":
                count = np.asarray(count).astype(total.dtype)
                below = total // count
                exact = total / count if how.missing else total
                total = below + ((total - below * count) * 2 + (below & 1) > count)
            elif how.method == "sum" and not is_float(how.result):
                self._check_fits(total)
            result = total.astype(how.result)
        if is_float(how.result) and self._adds:  # processors differ in the sign of inf - inf
            result[result != result] = math.nan
        if self._adds and how.missing:
            _step_aside(result, exact, how)
        if not np.all(self._count):
            result[np.broadcast_to(self._count == 0, result.shape)] = empty_item(how)
        return result.view(opaque(how.result))

    def _check_fits(self, total: Array) -> None:
        least, most = limits(self._how.result)
        if int(total.min()) < least or int(total.max()) > most:
            raise TposeError(
                f"the sum of a bin of {self._how.subject} does not fit {self._how.result}.",
                f"Use smaller bins, or {REDUCE('mean')}.",
            )


def _step_aside(result: Array, exact: Array, how: Reduction) -> None:
    """A mean that would read as missing takes the nearest other value, as in GDAL's overviews."""
    missing = np.array(how.marks, result.dtype)
    if not (clashes := is_among(result, missing)).any():
        return
    found, least, most = result[clashes], *limits(how.result)
    rises = ((exact[clashes] >= found) | (found == least)) & (found != most)
    for _ in missing:
        if is_float(how.result):
            moved = np.nextafter(found, np.where(rises, most, least).astype(found.dtype))
        else:
            moved = np.where(rises, found + 1, found - 1)
        found = np.where(is_among(found, missing), moved, found)
    result[clashes] = found


def _modes(items: Array, how: Reduction) -> Array:
    """The most frequent value along the first axis, and the smallest of several such."""
    values = _numbers(items, how)
    values = values + 0 if is_float(values.dtype) else values  # -0 counts as 0
    # NumPy's vectorised sort takes contiguous rows, and on most processors 32 bits or more.
    values = np.moveaxis(values, 0, -1).astype(f"{values.dtype.kind}{max(4, values.itemsize)}", "C")
    values.sort()
    length, flat = values.shape[-1], values.ravel()
    is_start = np.ones(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:-1])
    is_start[::length] = True
    edges = np.flatnonzero(is_start)
    starts, counts = edges[:-1], np.diff(edges)
    if (missing := _are_missing(flat[starts], how)) is not None:
        counts[missing] = 0
    # The greatest score of a bin is that of its longest run, and of the first among equals.
    firsts = np.searchsorted(starts, np.arange(0, flat.size, length))
    most, back = np.divmod(
        np.maximum.reduceat((counts + 1) * flat.size - 1 - starts, firsts), flat.size
    )
    result: Array = flat[flat.size - 1 - back].astype(how.result)
    result[most == 0] = empty_item(how)
    return result.reshape(values.shape[:-1])
