"""The numba kernel: walks the tiles of a copy, prefetches ahead, and writes whole cache lines.

It serves every item size and family, so it is compiled once for each machine. Run as a
program, this module prints its LLVM bitcode; `native` does that in a child process, which takes
numba's import time and memory with it when it ends.
"""

from __future__ import annotations

import sys
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu.movers import BYTES, I32, I64, MOVER_TYPE, load, store

_inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)
_BURST = 512  # bytes written between prefetches: few enough that reads and writes overlap


def _address(builder: Any, value: Any) -> Any:
    return builder.inttoptr(value, BYTES)


def _copier(width: int, *, stream: bool = False) -> Any:
    """An intrinsic that copies `width` bytes from one address to another."""

    @intrinsic
    def copy(_typing: Any, target: Any, source: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
            kind = ir.VectorType(I64, width // 8) if width > 8 else ir.IntType(8 * width)
            value = load(builder, _address(builder, args[1]), kind)
            written = store(builder, _address(builder, args[0]), value)
            if stream:
                written.align = width
                written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

        return types.void(types.int64, types.int64), emit

    return copy


_copy1, _copy4, _copy16, _copy64 = (_copier(width) for width in (1, 4, 16, 64))
_stream_line = _copier(f.LINE, stream=True)


@intrinsic
def _prefetch(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [BYTES, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_address(builder, args[0]), I32(0), I32(2), I32(1)])  # into L2

    return types.void(types.int64), emit


@intrinsic
def _fence(_typing: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        if llvm.get_process_triple().startswith("x86_64"):
            # The portable fence may become a locked add, which need not order streaming stores.
            kind = ir.FunctionType(ir.VoidType(), [])
            sfence = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence")
            builder.call(sfence, [])
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def _move(_typing: Any, mover: Any, arguments: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        values = [
            value if kind == I64 else builder.inttoptr(value, kind)
            for value, kind in zip(
                cgutils.unpack_tuple(builder, args[1]), MOVER_TYPE.args, strict=True
            )
        ]
        builder.call(builder.inttoptr(args[0], MOVER_TYPE.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(MOVER_TYPE.args))), emit


@intrinsic
def _words(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@_inline
def _copy_short(target: int, source: int, count: int) -> None:
    """Copy fewer than 64 bytes with overlapping moves."""
    if count >= 16:
        _copy16(target, source)
        if count > 32:
            _copy16(target + 16, source + 16)
            _copy16(target + count - 32, source + count - 32)
        _copy16(target + count - 16, source + count - 16)
    elif count >= 4:
        _copy4(target, source)
        if count > 8:
            _copy4(target + 4, source + 4)
            _copy4(target + count - 8, source + count - 8)
        _copy4(target + count - 4, source + count - 4)
    elif count > 0:
        _copy1(target, source)
        _copy1(target + (count >> 1), source + (count >> 1))
        _copy1(target + count - 1, source + count - 1)


@_inline
def _write(target: int, source: int, count: int, stream: int, ahead: Any) -> Any:
    """Copy one run, prefetching as many bytes of the next tile as are written."""
    done = min(count, -target & (f.LINE - 1))
    _copy_short(target, source, done)
    while count - done >= f.LINE:
        burst = min(_BURST, (count - done) & -f.LINE)
        ahead = _fetch(ahead, burst)
        end = done + burst
        if stream:
            while done < end:
                _stream_line(target + done, source + done)
                done += f.LINE
        else:
            while done < end:
                _copy64(target + done, source + done)
                done += f.LINE
    _copy_short(target + done, source + done, count - done)
    return ahead


@_inline
def _fetch(ahead: Any, budget: int) -> Any:
    """Prefetch `budget` more bytes of the next tile, and return where that stopped."""
    at, end, entry, last_entry, base, length = ahead
    while budget > 0:
        if at >= end:
            if entry >= last_entry:
                break
            at = base + _words(entry)[0]
            end = at + length
            at &= -f.LINE
            entry += 8
        _prefetch(at)
        at += f.LINE
        budget -= f.LINE
    return at, end, entry, last_entry, base, length


@_inline
def _tabulate(table: Any, digits: Any, side: Any, axes: int, first: int, count: int) -> None:
    """Fill `table` with the offsets of rows `first` onward; `side` is extents, then strides."""
    offset = 0
    for axis in range(axes):
        digits[axis] = first % side[axis]
        first //= side[axis]
        offset += digits[axis] * side[f.MAX_LOOPS + axis]
    for entry in range(count):
        table[entry] = offset
        for axis in range(axes):
            offset += side[f.MAX_LOOPS + axis]
            digits[axis] += 1
            if digits[axis] < side[axis]:
                break
            digits[axis] = 0
            offset -= side[axis] * side[f.MAX_LOOPS + axis]


@_inline
def _advance(p: Any, counters: Any, source: int, target: int) -> tuple[int, int]:
    """Step the loops to the next tile."""
    for loop in range(p[f.LOOPS]):
        source += p[f.LOOP_SOURCE + loop]
        target += p[f.LOOP_TARGET + loop]
        counters[loop] += 1
        if counters[loop] < p[f.LOOP_EXTENT + loop]:
            break
        source -= counters[loop] * p[f.LOOP_SOURCE + loop]
        target -= counters[loop] * p[f.LOOP_TARGET + loop]
        counters[loop] = 0
    return source, target


def run_tiles(table: int, work: int, source: int, target: int, first: int, last: int) -> None:
    """Copy tiles `first` to `last` of the tiling at `table`. Pointers come as integers."""
    p = _words(table)
    counters, digits = _words(work + 8 * f.COUNTERS), _words(work + 8 * f.DIGITS)
    columns_at = _words(work + 8 * f.COLUMN_TABLE)
    row_side, column_side = _words(table + 8 * f.ROW_EXTENT), _words(table + 8 * f.COLUMN_EXTENT)
    stage = work + 8 * f.STAGE
    mover, size, step, pitch = p[f.MOVER], p[f.SIZE], p[f.STEP], p[f.PITCH]
    mode, stream, strip = p[f.MODE], p[f.STREAM], p[f.STRIP]
    column_stride, reach = p[f.COLUMN_TARGET], p[f.TILE_ROWS] + p[f.OVERLAP]

    rest = first
    for loop in range(p[f.LOOPS]):
        counters[loop] = rest % p[f.LOOP_EXTENT + loop]
        rest //= p[f.LOOP_EXTENT + loop]
        source += counters[loop] * p[f.LOOP_SOURCE + loop]
        target += counters[loop] * p[f.LOOP_TARGET + loop]

    # A side of one axis has the same table in every tile; the loops carry its offset.
    rows_at = work + 8 * f.ROW_TABLES
    spare_rows_at = rows_at + 8 * f.TABLE
    row = counters[p[f.ROW_LOOP]] * p[f.TILE_ROWS]
    if mover:
        start = row if p[f.ROW_AXES] > 1 else 0
        _tabulate(_words(rows_at), digits, row_side, p[f.ROW_AXES], start, reach)
    tabulated = -1
    joined_at, joined = 0, 0

    for tile in range(first, last):
        column = counters[p[f.COLUMN_LOOP]] * p[f.TILE_COLUMNS]
        columns = min(p[f.TILE_COLUMNS], p[f.COLUMNS] - column)
        rows = min(reach, p[f.ROWS] - row)
        run = min(p[f.TILE_ROWS], rows) * size
        start = column if p[f.COLUMN_AXES] > 1 else 0
        if mode == f.SCATTERED and start != tabulated:
            _tabulate(columns_at, digits, column_side, p[f.COLUMN_AXES], start, p[f.TILE_COLUMNS])
            tabulated = start

        next_source, next_target = _advance(p, counters, source, target)
        next_row = counters[p[f.ROW_LOOP]] * p[f.TILE_ROWS]
        next_rows_at = rows_at
        if p[f.ROW_AXES] > 1 and next_row != row:
            next_rows_at, spare_rows_at = spare_rows_at, rows_at
            _tabulate(_words(next_rows_at), digits, row_side, p[f.ROW_AXES], next_row, reach)
        ahead = (0, 0, 0, 0, 0, 0)
        if p[f.FETCH] != f.NO_FETCH and tile + 1 < last:
            count = min(reach, p[f.ROWS] - next_row)
            length = p[f.COLUMNS] - counters[p[f.COLUMN_LOOP]] * p[f.TILE_COLUMNS]
            length = min(p[f.TILE_COLUMNS], length) * size
            if p[f.FETCH] == f.FETCH_RUN:
                ahead = (next_source, next_source + count * length, 0, 0, 0, 0)
            else:
                ahead = (0, 0, next_rows_at, next_rows_at + 8 * count, next_source, length)

        done = 0
        while done < columns:
            # The last strip takes the remainder too, so that none is narrower than a vector.
            width = strip if columns - done >= 2 * strip else columns - done
            into = target + done * column_stride
            staged, runs = stage, 0
            if not mover:
                staged, runs = source, 1
            elif mode == f.SCATTERED:
                runs = width
            elif mode == f.JOINED:
                if joined >= f.JOIN_BYTES or into != joined_at + joined:
                    ahead = _write(joined_at, stage, joined, stream, ahead)
                    joined_at, joined = into, 0
                staged += joined
                joined += width * run
            else:
                staged = into
            if mover:
                _move(
                    mover, (source + done * step, rows_at, step, width, rows, staged, pitch, size)
                )

            index = 0
            while index < runs:
                start, skip, length = index, 0, run
                index += 1
                if mover:
                    into = target + columns_at[done + start]
                    if p[f.OVERLAP]:
                        skip = -into & (f.LINE - 1) if row else 0
                        length = min(run + (-(into + run) & (f.LINE - 1)), rows * size)
                        length = max(length - skip, 0)
                    elif pitch == run:
                        while index < runs and target + columns_at[done + index] == into + length:
                            index += 1
                            length += run
                    if done + index + 4 < columns and not p[f.OVERLAP]:
                        # Lines that a run shares with its neighbours are read before they are
                        # written; asking early keeps the streaming stores from waiting for them.
                        soon = target + columns_at[done + index + 4]
                        if soon & (f.LINE - 1):
                            _prefetch(soon)
                        if (soon + run) & (f.LINE - 1):
                            _prefetch(soon + run)
                ahead = _write(into + skip, staged + start * pitch + skip, length, stream, ahead)
            done += width

        _fetch(ahead, 1 << 30)
        source, target, row, rows_at = next_source, next_target, next_row, next_rows_at

    _write(joined_at, stage, joined, stream, (0, 0, 0, 0, 0, 0))
    _fence()


def bitcode() -> bytes:
    """The driver as a module that exports `run_tiles` and needs nothing from numba's runtime."""
    compiled = numba.cfunc(types.void(*[types.int64] * 6), error_model="numpy")(run_tiles)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = "run_tiles"
        elif not value.is_declaration:
            value.linkage = "internal"
    return bytes(module.as_bitcode())


if __name__ == "__main__":
    sys.stdout.buffer.write(bitcode())
