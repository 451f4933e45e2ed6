"""The loops that reduce bins, generated as LLVM IR; `binning.py` calls them.

Each lane of a vector is one bin. Like a cast, a loop compiles in milliseconds and has no scalar
tail: the last vector of a row overlaps the one before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from tpose.core.numbers import is_float, limits
from tpose.kernels.cpu.bin_fields import Loop
from tpose.kernels.cpu.emit import BYTES, I64, at, load, loop, store
from tpose.kernels.cpu.numbers import Numbers, Vector

# The source and the target; tables of the offsets within a bin, of the rows in the source and in
# the target, and of the missing values; the items in a bin, the rows, and the bins in a row.
# It returns 0 if every bin was ordinary.
_TYPE = ir.FunctionType(I64, [BYTES] * 6 + [I64] * 3)
_EXACT_IN_FLOAT64 = 2.0**38  # a mean of 4096 such integers still rounds as the true one does


def assembly(wanted: Loop) -> str:
    """A module that exports the loop as `reduce`."""
    function = ir.Function(ir.Module(), _TYPE, "reduce")
    function.attributes.add("nounwind")
    b = ir.IRBuilder(function.append_basic_block())
    source, target, within, rows, starts, missing, count, row_count, length = function.args
    n = Numbers(b, wanted.lanes)
    bins, last = _Bins(n, wanted, within, count, missing), b.sub(length, I64(n.lanes))
    found = b.alloca(n.nowhere.type)
    b.store(n.nowhere, found)
    with loop(b, row_count) as row:
        first, into = at(b, source, _entry(b, rows, row)), at(b, target, _entry(b, starts, row))
        with loop(b, length, n.lanes) as index:
            index_in_row = b.select(b.icmp_signed("<", index, last), index, last)
            offset = b.mul(index_in_row, I64(wanted.step * wanted.source.itemsize))
            place = at(b, into, b.mul(index_in_row, I64(wanted.result.itemsize)))
            if wanted.running:
                bins.add(at(b, first, offset), place, b.mul(row_count, length))
            else:
                bits, odd = bins.vector(at(b, first, offset))
                n.store_bits(place, bits, wanted.result)
                b.store(b.or_(b.load(found), odd), found)
    b.ret(b.zext(b.bitcast(b.load(found), ir.IntType(n.lanes)), I64))
    return str(b.module)


def _entry(b: Any, table: Any, index: Any) -> Any:
    return load(b, at(b, table, b.mul(index, I64(8))), I64)


class _Bins:
    def __init__(self, numbers: Numbers, wanted: Loop, within: Any, count: Any, table: Any) -> None:
        self.n, self.b, self.loop, self.within, self.count = (
            numbers,
            numbers.b,
            wanted,
            within,
            count,
        )

        def item(word: int, dtype: np.dtype[Any]) -> Any:
            bits = load(self.b, at(self.b, table, 8 * word), ir.IntType(8 * dtype.itemsize))
            return self._native(numbers.spread(bits), dtype)

        words = range(0, 2 * wanted.missing, 2)
        self.missing = [numbers.decoded(item(at, wanted.source), wanted.source) for at in words]
        self.marks = [item(at + 1, wanted.result) for at in words]
        self.may_miss = bool(wanted.missing) or is_float(wanted.source)

    def _native(self, bits: Any, dtype: np.dtype[Any]) -> Any:
        return bits if dtype.isnative else self.n.intrinsic("bswap", bits)

    @contextmanager
    def _items(self, address: Any, *starts: Any) -> Iterator[tuple[Vector, list[Any]]]:
        """Repeat for each item of the bins. The body updates the list, which begins as `starts`."""
        b, before = self.b, self.b.block
        with loop(b, self.count) as index:
            carried = [b.phi(start.type) for start in starts]
            state = list(carried)
            item = at(b, address, _entry(b, self.within, index))
            yield self.n.load(item, self.loop.source, self.loop.step), state
            for phi, start, following in zip(carried, starts, state, strict=True):
                phi.add_incoming(start, before)
                phi.add_incoming(following, b.block)

    def _compare(self, how: str, first: Vector, second: Any) -> Any:
        b = self.b
        compare = b.icmp_signed if first.dtype.kind == "i" else b.icmp_unsigned
        return (b.fcmp_ordered if is_float(first.dtype) else compare)(how, first.value, second)

    def _is_present(self, items: Vector) -> Any:
        found = self.n.is_nan(items)
        for each in self.missing:
            found = self.b.or_(found, self._compare("==", items, each.value))
        return self.b.not_(found)

    def vector(self, address: Any) -> tuple[Any, Any]:
        """Emit the work on one vector of bins. Returns its items, and the lanes that are odd."""
        n, b, wanted = self.n, self.b, self.loop
        adds = wanted.method in ("mean", "sum")
        reduce = self._total if adds else self._mode if wanted.method == "mode" else self._extreme
        found, has_any = reduce(address)
        bits, odd = n.rounded(found, wanted.result, n.is_infinite(found)).bits, n.nowhere
        if adds and (is_float(wanted.source) or wanted.source.itemsize == 8):
            odd = b.and_(n.is_nan(found), has_any)
        for mark in self.marks if adds else ():
            value = n.decoded(bits, wanted.result)
            clashes = self._compare("==", value, n.decoded(mark, wanted.result).value)
            odd = b.or_(odd, b.and_(clashes, has_any))
        if self.marks:
            bits = b.select(has_any, bits, self.marks[0])
        elif self.may_miss:
            nan = np.array(math.nan, wanted.result.type).view(f"u{wanted.result.itemsize}")
            bits = b.select(has_any, bits, n.all(bits.type, int(nan)))
        return bits, odd

    def add(self, address: Any, place: Any, size: Any) -> None:
        """Four arrays of `size` items follow each other: totals and counts, before and after."""
        b, dtype = self.b, self.loop.arithmetic
        places = [at(b, place, b.mul(size, I64(n * dtype.itemsize))) for n in range(4)]
        total, count = (load(b, each, self.n.type_of(dtype)) for each in places[:2])
        if self.loop.method in ("mean", "sum"):
            total, count = self._added(address, total, count)
        else:  # all that matters of the count is whether it is 0
            (total, _), has_any = self._extreme(address, total)
            count = b.fadd(count, b.uitofp(has_any, count.type))
        store(b, places[2], total)
        store(b, places[3], count)

    def _added(self, address: Any, total: Any, count: Any) -> tuple[Any, Any]:
        n, b, dtype = self.n, self.b, self.loop.arithmetic
        zero = n.all(n.type_of(dtype), 0.0)
        with self._items(address, total, count, n.nowhere) as (items, state):
            value, one = n.as_float(items, dtype).value, n.all(zero.type, 1.0)
            if self.may_miss:
                is_present = self._is_present(items)
                value, one = b.select(is_present, value, zero), b.select(is_present, one, zero)
            state[:2] = b.fadd(state[0], value), b.fadd(state[1], one)
            if items.dtype.itemsize == 8 and not is_float(items.dtype):
                limit = n.all(zero.type, _EXACT_IN_FLOAT64)
                state[2] = b.or_(state[2], b.fcmp_ordered(">", n.intrinsic("fabs", value), limit))
        total, count, is_inexact = state
        return b.select(is_inexact, n.all(zero.type, math.nan), total), count  # NaN is handed back

    def _total(self, address: Any) -> tuple[Vector, Any]:
        n, b, dtype = self.n, self.b, self.loop.arithmetic
        zero = n.all(n.type_of(dtype), 0.0)
        total, count = self._added(address, zero, zero)
        if not self.may_miss:
            count = n.spread(b.sitofp(self.count, zero.type.element))
        total = b.fdiv(total, count) if self.loop.method == "mean" else total
        return Vector(total, dtype), b.fcmp_ordered(">", count, zero)

    def _start(self, *, is_highest: bool) -> Vector:
        """The highest or the lowest value, in the type in which items are loaded."""
        n, source = self.n, self.loop.source
        dtype = self.loop.arithmetic if is_float(source) else np.dtype(source.type)
        ends = (-math.inf, math.inf) if is_float(dtype) else limits(dtype)
        return Vector(n.all(n.type_of(dtype), ends[is_highest]), dtype)

    def _extreme(self, address: Any, so_far: Any = None) -> tuple[Vector, Any]:
        b, is_least = self.b, self.loop.method == "min"
        start = self._start(is_highest=is_least)
        with self._items(address, so_far or start.value, self.n.nowhere) as (items, state):
            is_present = self._is_present(items)
            wins = b.and_(is_present, self._compare("<" if is_least else ">", items, state[0]))
            state[:] = b.select(wins, items.value, state[0]), b.or_(state[1], is_present)
        return Vector(state[0], start.dtype), state[1]

    def _mode(self, address: Any) -> tuple[Vector, Any]:
        n, b, start = self.n, self.b, self._start(is_highest=True)
        never = n.all(n.integers(start.dtype.itemsize), 0)
        with self._items(address, start.value, never) as (items, state):
            with self._items(address, never) as (others, tally):
                is_same = self._compare("==", items, others.value)
                tally[0] = b.sub(tally[0], b.sext(is_same, never.type))
            is_smaller = self._compare("<", items, state[0])
            ties = b.and_(b.icmp_signed("==", tally[0], state[1]), is_smaller)
            wins = b.or_(b.icmp_signed(">", tally[0], state[1]), ties)
            wins = b.and_(wins, self._is_present(items))
            state[:] = b.select(wins, items.value, state[0]), b.select(wins, tally[0], state[1])
        best = state[0]
        if is_float(start.dtype):  # -0 counts as 0
            best = b.fadd(best, n.all(best.type, 0.0))
        return Vector(best, start.dtype), b.icmp_signed(">", state[1], never)
