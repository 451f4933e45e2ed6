"""Chooses the sides, tiles, loop order and mover for a copy. Integers in, integers out."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpose.core.collapse import Axis, Collapsed
from tpose.kernels.cpu import fields as f

# Speed is flat within a factor of two of each of these, for every item size.
_TILE_BYTES = 64 << 10  # this tile, the prefetched one and the stage share a level 2 cache
_TARGET_RUN = 512  # shorter runs spend their time on address translation
_SOURCE_RUN = 256
_SIDE_BYTES = 4096  # a side stops taking axes here, so that its last tile wastes little
_THIN_BYTES = 8 << 10  # a tile with a narrow side streams best from the level 1 cache
_LONG_ITEM = 1024  # past this, an item is a run of its own and needs no stage
_TINY_MATRIX = 128  # bytes in a matrix that costs more to set up than to move

_SQUARE_SIDES = {1: 16, 2: 8, 3: 4, 4: 4, 6: 2, 8: 2, 12: 1, 16: 1}  # by item size
_MOST_CHANNELS = {1: 15, 2: 7, 4: 4, 8: 4}

_Values = dict[int, int | list[int]]


class Mover(NamedTuple):
    """Which generated function transposes a strip."""

    kind: str  # square, interleave, split, items or runs
    size: int  # of an item; for runs, of the vector that moves it
    channels: int = 0


@dataclass(frozen=True)
class Tiling:
    """A copy cut into numbered tiles, as the table that `fields` describes."""

    mover: Mover | None
    tiles: int
    table: array[int]


def tile(copy: Collapsed, *, stream: bool, aligned: bool) -> Tiling:
    """`stream` writes around the cache; `aligned` says that the target starts on a line."""
    size = copy.itemsize
    if size > _LONG_ITEM or not copy.axes:
        return _long_rows(copy, stream)
    mover, columns, rows = _matrix(copy)
    width, height = _length(columns), _length(rows)
    step = columns[0].source if columns else size
    first = columns[0].target if columns else 0

    tile_columns, tile_rows = _tile_shape(width, height, size, gathered=step != size)
    run = tile_rows * size
    across = Axis(-(-width // tile_columns), tile_columns * step, tile_columns * first)
    down = Axis(-(-height // tile_rows), tile_rows * rows[0].source if rows else 0, run)
    outer = [axis for axis in copy.axes if axis not in columns and axis not in rows]
    # In the source's order: reads need the help of neighbours, and streaming writes do not.
    order = sorted([*outer, across, down], key=lambda loop: abs(loop.source))

    aligned = aligned and all(axis.target % f.LINE == 0 for axis in (*outer, *columns, down))
    overlap = -(-f.LINE // size) if stream and not aligned and down.extent > 1 else 0
    adjacent = first == run and down.extent == 1
    # Rows a multiple of 1 KiB apart would compete for a few sets of the level 1 cache.
    if len(columns) <= 1 and not stream and (first % 1024 or width <= 8):
        mode, pitch = f.DIRECT, first
    elif len(columns) <= 1 and adjacent:
        mode, pitch = f.JOINED, run
    elif adjacent and run < _TARGET_RUN:
        mode, pitch = f.SCATTERED, run
    else:
        mode, pitch = f.SCATTERED, _round_up(run + overlap * size, f.LINE) | f.LINE
    strip = tile_columns
    if mode != f.DIRECT:
        strip = min(strip, (f.STAGE_BYTES - f.JOIN_BYTES) // (2 * pitch))

    fetch = f.FETCH_ROWS
    if not stream or step != size:
        fetch = f.NO_FETCH
    elif len(rows) == 1 and rows[0].source == width * size and across.extent == 1:
        fetch = f.FETCH_RUN

    # A side of several axes finds its own offsets, so its loop adds none.
    loops = [
        loop._replace(target=0)
        if loop is across and len(columns) > 1
        else loop._replace(source=0)
        if loop is down and len(rows) > 1
        else loop
        for loop in order
    ]
    places = {id(loop): index for index, loop in enumerate(order)}
    values: _Values = {
        f.SIZE: size,
        f.STEP: step,
        f.COLUMNS: width,
        f.ROWS: height,
        f.TILE_COLUMNS: tile_columns,
        f.TILE_ROWS: tile_rows,
        f.OVERLAP: overlap,
        f.STRIP: strip,
        f.PITCH: pitch,
        f.MODE: mode,
        f.STREAM: stream,
        f.FETCH: fetch,
        f.COLUMN_AXES: len(columns),
        f.ROW_AXES: len(rows),
        f.COLUMN_LOOP: places[id(across)],
        f.ROW_LOOP: places[id(down)],
        f.COLUMN_EXTENT: [axis.extent for axis in columns],
        f.COLUMN_TARGET: [axis.target for axis in columns],
        f.ROW_EXTENT: [axis.extent for axis in rows],
        f.ROW_SOURCE: [axis.source for axis in rows],
    }
    return _tiling(mover, loops, values)


def _matrix(copy: Collapsed) -> tuple[Mover, list[Axis], list[Axis]]:
    """The mover, and the axes that make up the columns and the rows, fastest first."""
    size = copy.itemsize
    columns: list[Axis] = []
    rows: list[Axis] = []
    while True:  # the shorter side takes the axis that continues it, if the other has not
        free = [axis for axis in copy.axes if axis not in columns and axis not in rows]
        width, height = _length(columns) * size, _length(rows) * size
        choices = [(height, rows, axis) for axis in free if axis.target == height]
        choices += [(width, columns, axis) for axis in free if axis.source == width]
        if not (choices := [choice for choice in choices if choice[0] < _SIDE_BYTES]):
            break
        _, side, axis = min(choices, key=lambda choice: choice[0])
        side.append(axis)

    items = Mover("items", size) if size <= 32 else Mover("runs", 32)
    if not rows:
        return items, columns, rows
    width, height = _length(columns), _length(rows)
    joinable = bool(columns) and columns[0].target == height * size
    gapless = width > 1 and rows[0].source == width * size
    channels = _MOST_CHANNELS.get(size, 0)
    if height <= channels and joinable and columns[0].extent * size >= 32:
        return Mover("interleave", size, height), columns[:1], rows
    if width <= channels and gapless and rows[0].extent * size >= 32:
        return Mover("split", size, width), columns, rows[:1]
    if joinable and height * size < f.LINE and columns[0].extent * size >= 32:
        columns, width = columns[:1], columns[0].extent  # so that short rows are written as one
    elif height * size < 32:
        return items, *_gather(copy)
    if width * height * size < _TINY_MATRIX and len(copy.axes) > 2:
        return items, *_gather(copy)
    if min(width, height) >= _SQUARE_SIDES.get(size, math.inf):
        return Mover("square", size), columns, rows
    return items, columns, rows


def _gather(copy: Collapsed) -> tuple[list[Axis], list[Axis]]:
    """Sides for axes too short to transpose: all of them rows, repeated along the next axis."""
    rows: list[Axis] = []
    for axis in reversed(copy.axes):
        length = _length(rows) * copy.itemsize
        if axis.target != length or (rows and length * axis.extent > _SIDE_BYTES):
            return [axis], rows
        rows.append(axis)
    return [], rows


def _tile_shape(width: int, height: int, size: int, *, gathered: bool) -> tuple[int, int]:
    unit = f.LINE // math.gcd(size, f.LINE) if size <= 4 else max(1, f.LINE // size)
    most = max(_TARGET_RUN // size, _THIN_BYTES // (size * width), 4)
    if gathered or height <= 2 * most:
        most = min(height, 2 * _THIN_BYTES // size)
    rows = _even_part(height, most, unit)
    budget = _TILE_BYTES if rows * size > f.LINE else _THIN_BYTES
    return _even_part(width, max(_SOURCE_RUN // size, budget // (rows * size)), unit), rows


def _even_part(length: int, most: int, unit: int) -> int:
    """The part, near `most` and a multiple of `unit`, that cuts `length` most evenly."""
    most = min(most, f.MAX_SIDE)
    if length <= most:
        return length
    return min(f.MAX_SIDE, _round_up(-(-length // -(-length // most)), unit))


def _long_rows(copy: Collapsed, stream: bool) -> Tiling:
    """Rows go straight from source to target, a page at a time."""
    part = _even_part(copy.itemsize, f.MAX_SIDE, f.LINE)
    loops = [Axis(-(-copy.itemsize // part), part, part), *reversed(copy.axes), Axis(1, 0, 0)]
    values: _Values = {
        f.SIZE: 1,
        f.COLUMNS: 1,
        f.ROWS: copy.itemsize,
        f.TILE_COLUMNS: 1,
        f.TILE_ROWS: part,
        f.STRIP: 1,
        f.MODE: f.DIRECT,
        f.STREAM: stream,
        f.FETCH: f.FETCH_RUN if stream else f.NO_FETCH,
        f.COLUMN_LOOP: len(loops) - 1,
        f.ROW_LOOP: 0,
    }
    return _tiling(None, loops, values)


def _tiling(mover: Mover | None, loops: list[Axis], values: _Values) -> Tiling:
    extents, sources, targets = map(list, zip(*loops, strict=True))
    values |= {f.LOOP_EXTENT: extents, f.LOOP_SOURCE: sources, f.LOOP_TARGET: targets}
    table = array("q", bytes(8 * f.LENGTH))
    table[f.LOOPS] = len(loops)
    for field, value in values.items():
        numbers = value if isinstance(value, list) else [value]
        table[field : field + len(numbers)] = array("q", numbers)
    return Tiling(mover, math.prod(extents), table)


def _length(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
