"""Composes an `AxisMap` with a cut of its result, which gives the map of one piece of a split.

A cut of the result is a cut of the parts. With `(tp=2 o) i -> tp o i` on the shape (8, 5), position
1 of the result's first axis is position 1 of the part `tp`, and so the stored rows 4 to 7.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from tpose.axes.axis_map import AxisMap
from tpose.axes.part_cuts import PartCuts
from tpose.axes.permutation import Permutation
from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.positions import Binned, Positions


def stride_along(axes: AxisMap, shape: Shape, axis: int) -> int:
    """A run along an axis of the result must start at a multiple of this, if it merges parts."""
    lengths = axes.parts_shape(shape)
    return math.prod([lengths[part] for part in axes.target_parts[axis] if lengths[part] > 1][1:])


def parts_taken(axes: AxisMap, shape: Shape, axis: int, take: int | range) -> dict[int, range]:
    """For each part of an axis of the result, what one position or a run of them takes."""
    lengths, parts = axes.parts_shape(shape), axes.target_parts[axis]
    if isinstance(take, range):
        stride = stride_along(axes, shape, axis)
        slowest = next((part for part in parts if lengths[part] > 1), parts[0] if parts else None)
        return (
            {} if slowest is None else {slowest: range(take.start // stride, take.stop // stride)}
        )
    taken = {}
    for part in reversed(parts):
        take, position = divmod(take, lengths[part])
        taken[part] = range(position, position + 1)
    return taken


def stored_cut(axes: AxisMap, shape: Shape, axis: int, taken: Mapping[int, range]) -> PartCuts:
    """What is `taken` from the parts of one stored axis. Parts of length 1 do not count."""
    lengths = axes.parts_shape(shape)
    own = [p for p, source in enumerate(axes.part_sources) if source == axis and lengths[p] > 1]
    return PartCuts(
        tuple(lengths[p] for p in own), tuple(taken.get(p, range(lengths[p])) for p in own)
    )


def narrowed(axes: AxisMap, shape: Shape, axis: int, cut: PartCuts) -> AxisMap:
    """The map that takes only `cut` of what this one takes along a stored axis."""
    if not cut.lengths:
        return axes
    positions, rank = axes.positions(shape)[axis], len(shape)
    old = axes.part_cuts[axis] if axes.part_cuts else None
    is_one_part = not (axes.factors and axes.factors[axis] is not None) and old is None
    if is_one_part and (even := _within(positions, cut)) is not None:
        return with_positions(axes, rank, axis, even)
    axes = axes.split_as(axis, cut.lengths)
    counts = iter(map(len, cut.taken))
    factors = list(axes.factors or (None,) * rank)
    factors[axis] = tuple(next(counts) if n > 1 else n for n in axes.split(shape)[axis])
    if old:
        inner = iter(slice(each.start, each.stop) for each in cut.taken)
        cut = replace(old, taken=tuple(r[next(inner)] if len(r) > 1 else r for r in old.taken))
    cuts, even = list(axes.part_cuts or (None,) * rank), _within(positions, cut)
    cuts[axis] = cut if even is None else None
    axes = replace(axes, factors=tuple(factors), part_cuts=tuple(cuts))
    return axes if even is None else with_positions(axes, rank, axis, even)


def _within(positions: Positions, cut: PartCuts) -> Positions | None:
    """What a cut leaves of the positions, if that can be said without the cut."""
    if (even := cut.as_range()) is None:
        return None
    if not isinstance(positions, Binned):
        return positions[even.start : even.stop if even.stop >= 0 else None : even.step]
    size = positions.size
    taken = positions.taken[even.start * size : even.stop * size]
    return replace(positions, taken=taken) if even.step == 1 else None


def with_positions(axes: AxisMap, rank: int, axis: int, positions: Positions) -> AxisMap:
    """The same map with other positions along one stored axis."""
    ranges = list(axes.ranges or (None,) * rank)
    if isinstance(positions, Binned) and axes.reduction:
        positions = replace(positions, reduction=axes.reduction)
    ranges[axis] = positions
    return replace(axes, ranges=tuple(ranges))


def without_parts(axes: AxisMap, shape: Shape, gone: Collection[int]) -> AxisMap:
    """The map that drops these parts of length 1, and any axis that then has no part."""
    if not gone:
        return axes
    sources, lengths = axes.part_sources, axes.parts_shape(shape)
    kept = [part for part in range(len(sources)) if part not in gone]
    factors = (tuple(lengths[p] for p in kept if sources[p] == n) for n in range(len(shape)))
    groups: Sequence[list[int]] = [
        [kept.index(part) for part in parts if part not in gone] for parts in axes.target_parts
    ]
    stays = [bool(left or not parts) for left, parts in zip(groups, axes.target_parts, strict=True)]
    return replace(
        axes,
        permutation=Permutation(itertools.chain(*groups)),
        names=tuple(itertools.compress(axes.names, stays)),
        added=sum(sources[part] is None for part in kept),
        factors=tuple(factors),
        groups=tuple(map(len, itertools.compress(groups, stays))),
    )
