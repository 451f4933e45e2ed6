"""Cuts a copy into tiles whose runs are long in the source and in the target alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

from tpose.core.box import Shape, even_step
from tpose.core.collapse import Axis, collapse
from tpose.core.sizes import ceil_div
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu.microtiles import VECTOR

# The bytes that a tile's runs aim at, in the source and in the target. Each item of a target's
# run comes from another row of the source, and an Intel core that waits for memory slows down by a
# third once it reads more than 64 rows at a time. So a large copy has shorter runs in the target,
# and shorter still where its rows would evict each other.
_RUNS_IN_CACHE, _RUNS_IN_MEMORY, _RUNS_IF_CROWDED = (256, 512), (1024, 256), (1024, 128)
_WAY_BYTES, _FREE_WAYS = 128 << 10, 8  # of a level 2 cache of 2 MiB, half of which a tile may take
_TILE_BYTES = 12 << 10  # runs grow until a tile is this large
_SLACK = 2  # a run may be this many times its goal, if it then takes all of an axis
_LONG_ITEM = 1024  # past this, an item is a run of its own and needs no staging buffer
_LONG_RUN = 4096  # past this, the lines that a run shares with others cost next to nothing
_FOLLOWED_RUNS = 16  # runs of the target that the processor prefetches by itself
_MOST_OVERLAP = 192  # bytes that cost as much to move twice as those lines do


_LAST, _FIRST = 1, 2  # places in `Cut.extents`


class Cut(NamedTuple):
    """How one axis is shared out among the tiles."""

    axis: Axis
    step: int
    overlap: int = 0  # indices that a tile takes beyond its own
    lead: int | None = None  # bytes from a run's start to the next line, if the same for all runs

    @property
    def tiles(self) -> int:
        """How many tiles lie along the axis."""
        return ceil_div(self.axis.extent - self.overlap, self.step)

    @property
    def extents(self) -> tuple[int, ...]:
        """The extent of a tile; then those of the last and the first tile, where they differ."""
        last = self.axis.extent - (self.tiles - 1) * self.step
        if last == self.step and not self.overlap:
            return (last,)
        usual = self.step + self.overlap
        return (usual, last) if self.lead is None else (usual, last, usual)

    def written(self, shape: int) -> tuple[int, int]:
        """The bytes of a run that may be written by an overlapping tile with `extents[shape]`."""
        start = 0 if shape == _FIRST else self.lead or 0
        if shape == _LAST:
            return start, self.extents[_LAST] * self.axis.target
        return start, self.step * self.axis.target + (self.lead or f.LINE)


class Tiling(NamedTuple):
    """A copy's axes as they are cut, in the target's order, fastest first."""

    size: int
    cuts: tuple[Cut, ...]
    inside: int  # how many of the first axes make up a run of the target
    route: int
    stream: bool
    origin: tuple[int, int]  # offsets of the first tile in the source and in the target


def tile(
    shape: Shape,
    source: Shape,
    target: Shape,
    itemsize: int,
    *,
    stream: bool,
    phase: int | None,
    is_far: bool = False,
) -> Tiling:
    """The tiles of a copy between these strides. `stream` asks for non-temporal stores.

    `phase` is the target's address modulo the size of a cache line, if that is known. `is_far`
    says that the target lies beyond the fast caches, so that its lines are worth prefetching.
    """
    # An axis that runs backwards in the target is walked from its other end.
    signs = [-1 if stride < 0 else 1 for stride in target]
    turned = [(extent - 1) * (sign < 0) for extent, sign in zip(shape, signs, strict=True)]
    origin = sum(map(mul, turned, source)), sum(map(mul, turned, target))
    copy = collapse(shape, list(map(mul, signs, source)), list(map(abs, target)), itemsize)
    size, axes = copy.itemsize, copy.axes[::-1]
    if unmoved := size > _LONG_ITEM or not axes:
        size, axes = 1, (Axis(size, 1, 1), *axes)
    cuts = _cuts(axes, size, stream, _RUNS_IN_MEMORY if stream else _RUNS_IN_CACHE)
    if stream and _rows_are_crowded(cuts):
        cuts = _cuts(axes, size, stream, _RUNS_IF_CROWDED)

    run, inside = size, 0
    for cut in cuts:
        if cut.axis.target != run or (unmoved and inside):
            break
        run, inside = run * cut.step, inside + 1
        if cut.tiles > 1:
            break

    is_scattered = is_far and math.prod(cut.step for cut in cuts[inside:]) > _FOLLOWED_RUNS
    if unmoved:
        route = f.UNMOVED
    elif run >= 2 * f.LINE and (stream or is_scattered or (size < f.LINE and _runs_collide(cuts))):
        route = f.STAGED
    else:
        return Tiling(size, tuple(cuts), inside, f.DIRECT, False, origin)

    starts = [cut.axis.target for cut in cuts[inside:]]
    lead = None
    if phase is not None and math.gcd(run, *starts) % f.LINE == 0:
        lead = -(phase + origin[1]) % f.LINE
    if stream and inside and lead != 0 and run < _LONG_RUN:
        cuts[inside - 1] = _with_overlap(cuts, inside - 1, size, lead)
    return Tiling(size, tuple(cuts), inside, route, stream, origin)


def source_run(axes: Sequence[Axis], size: int) -> tuple[list[Axis], int]:
    """The axes along which the source skips no cache line, and the bytes that they span."""
    found = []
    for axis in sorted(axes, key=lambda axis: abs(axis.source)):
        if abs(axis.source) >= size + f.LINE:
            break
        found.append(axis)
        size += (axis.extent - 1) * abs(axis.source)
    return found, size


def _rows_are_crowded(cuts: Sequence[Cut]) -> bool:
    """Whether a tile's source rows would evict each other from the level 2 cache.

    Addresses that lie a multiple of a way's size apart share a set, so this befalls strides with a
    large power of two in them: 256 rows that are 16 KiB apart use only 8 sets.
    """
    spacings = [(math.gcd(cut.axis.source, _WAY_BYTES), cut.step) for cut in cuts]
    rows = 1
    for spacing, count in sorted(spacings, reverse=True):
        rows *= count
        if rows * spacing > _FREE_WAYS * _WAY_BYTES:
            return True
    return False


def _cuts(axes: Sequence[Axis], size: int, stream: bool, goals: tuple[int, int]) -> list[Cut]:
    """A tile's extent along each axis. An axis that is fast on both sides serves both runs."""
    by_target = range(len(axes))
    by_source = sorted(by_target, key=lambda index: abs(axes[index].source))
    source_unit = _unit(axis.source for axis in axes)
    target_unit = _unit(axis.target for axis in axes)
    # The gaps of a stepped source are fetched along with its items.
    fetched = max(size, min(abs(axes[by_source[0]].source), f.LINE))
    source_goal, target_goal = goals
    while True:
        for_source = _reach(axes, by_source, fetched, source_goal, source_unit)
        for_target = _reach(axes, by_target, size, target_goal, target_unit)
        steps = list(map(max, for_source, for_target))
        if math.prod(steps) * size >= _TILE_BYTES or target_goal > _TILE_BYTES:
            return list(map(Cut, axes, steps))
        if source_goal <= target_goal * (4 if stream else 1):
            source_goal *= 2
        else:
            target_goal *= 2


def _reach(
    axes: Sequence[Axis], order: Sequence[int], size: int, goal: int, unit: int
) -> list[int]:
    """Extents that take about `goal` bytes from the first axes of `order`."""
    steps = [1] * len(axes)
    for index in order:
        extent = axes[index].extent
        if extent * size > goal * _SLACK:
            wanted = ceil_div(goal, size)
            whole = unit // math.gcd(size, unit)
            whole = whole if whole <= wanted else 1
            even = even_step(extent, wanted)
            steps[index] = min(extent, ceil_div(even, whole) * whole)
            break
        steps[index] = extent
        size *= extent
    return steps


def _unit(strides: Iterable[int]) -> int:
    """The bytes that a run is a multiple of: a line, if the slowest axis keeps to lines too."""
    return f.LINE if max(strides, key=abs) % f.LINE == 0 else VECTOR


def _with_overlap(cuts: Sequence[Cut], index: int, size: int, lead: int | None) -> Cut:
    """The cut that ends the target's run, with a cache line of overlap if that comes cheap."""
    cut = cuts[index]
    overlap = ceil_div(f.LINE, cut.axis.target)
    if cut.step + overlap >= cut.axis.extent:
        return cut
    box = [other.axis._replace(extent=other.step) for other in cuts]
    # Where the runs have no axis in common, all but a line of the extra index is left out.
    apart = set(source_run(box, size)[0]).isdisjoint(box[: index + 1]) and size <= f.LINE
    cheap = apart or overlap * cut.axis.target <= _MOST_OVERLAP
    return cut._replace(overlap=overlap, lead=lead) if cheap else cut


def _runs_collide(cuts: Sequence[Cut]) -> bool:
    """Whether a tile's runs would compete for a few sets of the level 1 cache."""
    return math.prod(cut.step for cut in cuts if cut.axis.target % 1024 == 0) > 8
