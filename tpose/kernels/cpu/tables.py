"""Lists the offsets of a tiling in the tables that `fields` describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpose.core.box import Array
from tpose.core.collapse import Axis
from tpose.core.sizes import ceil_div
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu import microtiles, strips
from tpose.kernels.cpu.tiling import Cut, Tiling, source_run

_ORIGIN = np.zeros(1, np.int64)
_LONG_BAND = 512  # microtiles; past this, the shorter list grows, so that neither is huge
_STREAMS = 4  # places in a tile that the prefetch takes turns among
_ARRAY_BYTES = 256  # what Python and NumPy add to a list


class _Loop(NamedTuple):
    """From tile to tile along one axis: the fields of the table, and whether the tiles overlap."""

    extent: int
    source_step: int
    target_step: int
    last_shape: int
    first_shape: int
    overlaps: bool


class TileTable:
    """A tiling as the driver reads it. `address` is valid while this object lives.

    Tiles follow the source's order, since reads gain from neighbouring reads, whereas non-temporal
    stores are as fast in any order. But long rows of a source that `is_near`, in the cache, are
    copied a fifth faster in the target's order and without prefetching.
    """

    def __init__(
        self, tiling: Tiling, mover: Callable[[microtiles.Microtile], int], *, is_near: bool = False
    ) -> None:
        self._tiling, self._mover = tiling, mover
        has_rows = tiling.route == f.UNMOVED or tiling.size > 2 * f.LINE
        self._leader = "target" if is_near and has_rows else "source"
        self._kept: list[Array] = []
        self.microtiles: list[microtiles.Microtile] = []
        self.tiles = math.prod(cut.tiles for cut in tiling.cuts)

        # Shapes are numbered by their choices of extents, with the first cut's as the lowest digit.
        choices = itertools.product(*(range(len(cut.extents)) for cut in reversed(tiling.cuts)))
        shapes = [self._shape(chosen[::-1]) for chosen in choices]
        loops = sorted(
            _loops(tiling.cuts), key=lambda loop: abs(getattr(loop, f"{self._leader}_step"))
        )

        head = [0] * f.FIRST_LOOP
        head[f.TILES] = self.tiles
        head[f.LOOPS] = len(loops)
        head[f.ROUTE] = tiling.route
        head[f.STREAM] = tiling.stream
        head[f.OVERLAP_LOOP] = next((n for n, loop in enumerate(loops) if loop.overlaps), -1)
        head[f.TILE_BYTES] = math.prod(cut.step for cut in tiling.cuts) * tiling.size
        head[f.SOURCE_ORIGIN], head[f.TARGET_ORIGIN] = tiling.origin
        head[f.SHAPES], _ = self._keep(shapes)
        self.address, _ = self._keep(head + [n for loop in loops for n in loop[: f.LOOP_LENGTH]])

    @property
    def nbytes(self) -> int:
        """The memory that its lists take."""
        return sum(kept.nbytes + _ARRAY_BYTES for kept in self._kept)

    def _keep(self, values: Any) -> tuple[int, int]:
        """Keep a list alive for the compiled code, and return its address and its length."""
        self._kept.append(kept := np.ascontiguousarray(values, np.int64))
        return kept.__array_interface__["data"][0], len(kept)

    def _shape(self, chosen: Sequence[int]) -> list[int]:
        """Build the record of one shape of tile. `chosen` picks from each cut's `extents`."""
        size, cuts, inside, route, stream, _ = self._tiling
        box = [Axis(cut.extents[n], *cut.axis[1:]) for cut, n in zip(cuts, chosen, strict=True)]
        run, outer = box[:inside], box[inside:]
        record = [0] * f.SHAPE_LENGTH
        needed = range(microtiles.length(run))  # the items of a run that the tile writes
        if run and (cut := cuts[inside - 1]).overlap:
            start, stop = cut.written(chosen[inside - 1])
            needed = needed[start // size : ceil_div(stop, size)]

        lines = _lines(run, outer, needed, size) if self._leader == "source" else _ORIGIN[:0]
        record[f.LINES], _ = self._keep(np.concatenate([lines, np.zeros(f.SPARE_LINES, np.int64)]))
        record[f.LINES + 1] = len(lines)
        is_cut = route == f.STAGED and stream
        parts = strips.cut(run, outer, size) if is_cut else strips.whole(run, outer)
        entries = np.concatenate([self._strips(part, needed) for part in parts])
        record[f.STRIPS], record[f.STRIPS + 1] = self._keep(entries)
        return record

    def _strips(self, part: strips.Strips, needed: range) -> Array:
        """The entries for strips of one shape, which point to one record."""
        address, _ = self._keep(self._strip(part.run, part.outer, needed))
        entries = np.empty((microtiles.length(part.repeats), 3), np.int64)
        entries[:, 0] = address
        entries[:, 1] = part.origin[0] + _offsets(part.repeats, "source")
        entries[:, 2] = part.origin[1] + _offsets(part.repeats, "target")
        return entries

    def _strip(self, run: list[Axis], outer: list[Axis], needed: range) -> list[int]:
        """Build the record of one shape of strip."""
        size, route = self._tiling.size, self._tiling.route
        record = [0] * f.STRIP_LENGTH
        record[f.SIZE], record[f.RUN_BYTES] = size, microtiles.length(run) * size
        placed = _in_staging_buffer(outer, record[f.RUN_BYTES]) if route == f.STAGED else outer
        # In the buffer, the first needed item starts a line, so that no store straddles two.
        shift = -needed.start * size % f.LINE if route == f.STAGED else 0
        if route != f.DIRECT:
            taken = shift + _offsets(placed, "target" if route == f.STAGED else "source")
            runs = np.column_stack([taken, _offsets(outer, "target")])
            record[f.RUNS], record[f.RUNS + 1] = self._keep(runs)
        if route != f.UNMOVED:
            self._list_microtiles(record, run, placed, needed, shift)
        return record

    def _list_microtiles(
        self, record: list[int], run: list[Axis], outer: list[Axis], needed: range, shift: int
    ) -> None:
        size = self._tiling.size
        microtile, rows, columns = microtiles.choose(run + outer, size)
        row_offsets, skipped = _offsets(rows, "source"), 0
        if list(rows) == run:
            skipped = min(needed.start, len(row_offsets) - microtile.rows)
            row_offsets = row_offsets[skipped : max(needed.stop, skipped + microtile.rows)]
        bands = _windows(row_offsets, microtile.rows, size)[:, : 1 + microtile.listed_rows]
        bands[:, 0] += skipped * size + shift
        across = _columns(microtile, columns, size)
        rest = [axis for axis in run + outer if axis.extent > 1 and axis not in (*rows, *columns)]
        # The axes that neither side has taken repeat the microtiles of a band, and then the bands.
        for axis in sorted(rest, key=lambda axis: abs(getattr(axis, self._leader))):
            if len(across) * axis.extent <= _LONG_BAND or len(across) <= max(4, len(bands)):
                across = _repeated(across, axis.extent, axis.source, axis.target)
            else:
                bands = _repeated(bands, axis.extent, axis.target, axis.source)

        self.microtiles.append(microtile)
        record[f.MOVER] = self._mover(microtile)
        record[f.ROWS], record[f.ROWS + 1] = self._keep(bands)
        record[f.COLUMNS], record[f.COLUMNS + 1] = self._keep(across)
        steps = 1 if microtile.size else ceil_div(size, microtiles.VECTOR)
        record[f.MOVE_STEPS] = len(bands) * len(across) * steps
        record[f.MOVE_FETCHES] = microtile.fetches


def _columns(microtile: microtiles.Microtile, axes: Sequence[Axis], size: int) -> Array:
    """The list of a band's microtiles. Listed columns are taken in the order of their addresses."""
    flipped = [axis for axis in axes if axis.source < 0 and microtile.step >= 0]
    forwards = [Axis(a.extent, -a.source, -a.target) if a in flipped else a for a in axes]
    across = _windows(_offsets(forwards, "target"), microtile.columns, microtile.step or size)
    for axis in flipped:
        across[:, 0] += (axis.extent - 1) * axis.source
        across[:, 1:] += (axis.extent - 1) * axis.target
    return across[:, : 1 + microtile.listed_columns]


def _loops(cuts: Sequence[Cut]) -> list[_Loop]:
    """The loops from tile to tile."""
    loops, digit = [], 1
    for cut in cuts:
        shapes = len(cut.extents)
        if cut.tiles > 1:
            steps = cut.step * cut.axis.source, cut.step * cut.axis.target
            loops.append(
                _Loop(
                    cut.tiles,
                    *steps,
                    digit * (shapes > 1),
                    digit * 2 * (shapes > 2),
                    cut.overlap > 0,
                )
            )
        digit *= shapes
    return loops


def _offsets(axes: Sequence[Axis], stride: str) -> Array:
    """The "source" or "target" offset of each point of a box, whose fastest axis is first."""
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


def _repeated(entries: Array, count: int, first_step: int, other_step: int) -> Array:
    """Repeat a list `count` times. The first offset of each entry moves by a step of its own."""
    steps = np.full(entries.shape[1], other_step)
    steps[0] = first_step
    repeated: Array = np.arange(count)[:, None, None] * steps + entries
    return repeated.reshape(-1, len(steps))


def _in_staging_buffer(axes: Sequence[Axis], run: int) -> list[Axis]:
    """The axes with their strides in the staging buffer.

    Runs lie an odd number of lines apart, so that they spread over the cache's sets.
    """
    pitch = ceil_div(run, f.LINE) * f.LINE | f.LINE
    placed = []
    for axis in axes:
        placed.append(Axis(axis.extent, axis.source, pitch))
        pitch *= axis.extent
    if pitch + f.LINE > f.STAGE_BYTES:
        raise AssertionError("a strip is larger than the staging buffer")
    return placed


def _lines(run: list[Axis], outer: list[Axis], needed: range, size: int) -> Array:
    """An offset into each cache line of the source that a tile reads."""
    along, span = source_run(run + outer, size)
    between = [axis for axis in run + outer if axis not in along]
    starts = _offsets(between, "source")
    if not any(axis in along for axis in run):
        starts = starts.reshape(-1, microtiles.length(run))[:, needed.start : needed.stop].ravel()
    lowest = sum((axis.extent - 1) * min(axis.source, 0) for axis in along)
    # A run that may start anywhere in a line can reach into one more.
    within = np.minimum(np.arange(0, span + f.LINE - 1, f.LINE), span - 1)
    return _interleaved(np.sort(starts)[:, None] + (within + lowest))


def _interleaved(runs: Array) -> Array:
    """The lines of some runs, in an order that takes turns among several places.

    The processor's own prefetcher follows each page that is read in sequence. With a few pages
    under way at once, an Intel core fetches up to half again as much as it does run by run. The
    places lie far apart, since two within one page would upset its sequence.
    """
    lines = runs.ravel()
    even = len(lines) - len(lines) % _STREAMS
    return np.concatenate([lines[:even].reshape(_STREAMS, -1).T.ravel(), lines[even:]])
