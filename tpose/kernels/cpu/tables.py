"""Lists the offsets of a tiling in the tables that `fields` describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.collapse import Axis
from tpose.kernels.cpu import blocks
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu.tiling import Tiling, source_run

_ORIGIN = np.zeros(1, np.int64)


class Table:
    """A tiling as the driver reads it. `address` is valid while this object lives."""

    def __init__(self, tiling: Tiling, mover: Callable[[blocks.Block], int]) -> None:
        self._tiling, self._mover = tiling, mover
        self._kept: list[Array] = []
        self.blocks: list[blocks.Block] = []
        cuts = tiling.cuts
        extents = [cut.extents for cut in cuts]
        numbers = itertools.product(*(range(len(choices)) for choices in extents[::-1]))
        shapes = [self._shape(chosen[::-1]) for chosen in numbers]

        loops, place = [], 1
        for cut, choices in zip(cuts, extents, strict=True):
            if cut.tiles > 1:
                steps = cut.step * cut.axis.source, cut.step * cut.axis.target
                loops.append((cut.tiles, *steps, place * (len(choices) - 1), cut.overlap))
            place *= len(choices)
        # In the source's order: reads need the help of neighbours, and streaming writes do not.
        loops.sort(key=lambda loop: abs(loop[f.SOURCE_STEP]))

        self.tiles = math.prod(cut.tiles for cut in cuts)
        head = [0] * f.FIRST_LOOP
        head[f.TILES] = self.tiles
        head[f.LOOPS] = len(loops)
        head[f.ROUTE] = tiling.route
        head[f.STREAM] = tiling.stream
        head[f.OVERLAP_LOOP] = next((index for index, loop in enumerate(loops) if loop[-1]), -1)
        head[f.TILE_BYTES] = math.prod(cut.step for cut in cuts) * tiling.size
        head[f.SHAPES] = self._keep(shapes)[0]
        self.address = self._keep(head + [value for loop in loops for value in loop[:-1]])[0]

    @property
    def nbytes(self) -> int:
        """The memory that its lists take."""
        return sum(kept.nbytes + 256 for kept in self._kept)

    def _keep(self, values: Any) -> tuple[int, int]:
        """The address and length of a list."""
        self._kept.append(kept := np.ascontiguousarray(values, np.int64))
        return kept.__array_interface__["data"][0], len(kept)

    def _shape(self, chosen: Sequence[int]) -> list[int]:
        """The record of the tiles that have the chosen one of each cut's extents."""
        size, cuts, route, _ = self._tiling
        box = [Axis(cut.extents[n], *cut.axis[1:]) for cut, n in zip(cuts, chosen, strict=True)]
        record = [0] * f.SHAPE_LENGTH
        record[f.SIZE] = size

        run, inside = size, 0
        for axis in box[: 1 if route == f.UNMOVED else None]:
            if axis.target != run:
                break
            run, inside = run * axis.extent, inside + 1
        needed = run // size  # of the run's items; the rest of an overlap is never written
        record[f.RUN_BYTES] = run
        if inside and (cut := cuts[inside - 1]).overlap and not chosen[inside - 1]:
            needed = min(needed, -(-(cut.step * cut.axis.target + f.LINE) // size))

        lines = _lines(box, inside, needed, size)
        record[f.LINES : f.LINES + 2] = self._keep(lines)[0], len(lines) - f.SPARE_LINES
        if route != f.DIRECT:
            outer = box[inside:]
            if route == f.STAGED:
                box = box[:inside] + _on_stage(outer, run)
            taken = _offsets(box[inside:], "target" if route == f.STAGED else "source")
            runs = np.column_stack([taken, _offsets(outer, "target")])
            record[f.RUNS : f.RUNS + 2] = self._keep(runs)
        if route != f.UNMOVED:
            self._list_blocks(record, box, inside, needed)
        return record

    def _list_blocks(self, record: list[int], box: list[Axis], inside: int, needed: int) -> None:
        size = self._tiling.size
        block, rows, columns = blocks.choose(box, size)
        rest = [axis for axis in box if axis.extent > 1 and axis not in (*rows, *columns)]
        rest.sort(key=lambda axis: abs(axis.source))
        row_offsets = _offsets(rows, "source")
        if list(rows) == box[:inside]:
            row_offsets = row_offsets[: max(needed, block.rows)]
        bands = _windows(row_offsets, block.rows, size)[:, : 1 + block.listed_rows]
        across = _windows(_offsets(columns, "target"), block.columns, size)
        across = across[:, : 1 + block.listed_columns]
        if rest:
            moved = np.repeat(_offsets(rest, "target"), across.shape[1]).reshape(
                -1, across.shape[1]
            )
            moved[:, 0] = _offsets(rest, "source")
            across = (moved[:, None] + across).reshape(-1, across.shape[1])
        record[f.MOVER] = self._mover(block)
        record[f.ROWS : f.ROWS + 2] = self._keep(bands)
        record[f.COLUMNS : f.COLUMNS + 2] = self._keep(across)
        steps = 1 if block.size else -(-size // blocks.VECTOR)
        record[f.MOVE_STEPS] = len(bands) * len(across) * steps
        record[f.MOVE_FETCHES] = block.fetches
        self.blocks.append(block)


def _offsets(axes: Sequence[Axis], stride: str) -> Array:
    """Of each point of a box, whose fastest axis is first."""
    found = _ORIGIN
    for axis in axes:
        if axis.extent > 1:
            along = np.arange(axis.extent) * getattr(axis, stride)
            found = along if found is _ORIGIN else (along[:, None] + found).ravel()
    return found


def _windows(offsets: Array, width: int, size: int) -> Array:
    """For each window of a side, where it starts along that side, then its items' offsets.

    The last window is moved back to overlap the one before, so all have the same width.
    """
    starts = np.arange(0, len(offsets), width)
    starts[-1] = len(offsets) - width
    found = np.empty((len(starts), 1 + width), np.int64)
    found[:, 0] = starts * size
    found[:, 1:] = offsets[starts[:, None] + np.arange(width)]
    return found


def _on_stage(axes: Sequence[Axis], run: int) -> list[Axis]:
    """Runs lie an odd number of lines apart, so that they spread over the cache's sets."""
    pitch = -(-run // f.LINE) * f.LINE | f.LINE
    placed = []
    for axis in axes:
        placed.append(Axis(axis.extent, axis.source, pitch))
        pitch *= axis.extent
    if pitch > f.STAGE_BYTES:
        raise AssertionError("a tile is larger than the stage")
    return placed


def _lines(box: Sequence[Axis], inside: int, needed: int, size: int) -> Array:
    """An offset into each cache line of the source that a tile reads."""
    along, span = source_run(box, size)
    starts = _offsets([axis for axis in box if axis not in along], "source")
    if not any(axis in along for axis in box[:inside]):
        starts = starts.reshape(-1, blocks.length(box[:inside]))[:, :needed].ravel()
    lowest = sum((axis.extent - 1) * min(axis.source, 0) for axis in along)
    # A run that may start anywhere in a line can reach into one more.
    in_phase = not any(axis.source % f.LINE for axis in box if axis not in along)
    within = np.minimum(np.arange(0, span + (f.LINE - 1) * (not in_phase), f.LINE), span - 1)
    lines = np.zeros(len(starts) * len(within) + f.SPARE_LINES, np.int64)
    lines[: -f.SPARE_LINES] = (np.sort(starts)[:, None] + (within + lowest)).ravel()
    return lines
