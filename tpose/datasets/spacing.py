"""Gives a job's arrays the geometry that `--spacing` asks for.

A size is that of the source's axis, so `--spacing z=2um --slice z=::3` leaves planes 6 um apart.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from tpose.axes.axis_map import AxisMap
from tpose.axes.names import describe, match_name
from tpose.axes.pattern import Pattern
from tpose.axes.spacing import Spacing
from tpose.axes.words import REST
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import AXES
from tpose.core.placement import UNCALIBRATED, Placement, Sampling
from tpose.datasets.request import Request
from tpose.metadata.protocol import Change


def with_spacing(
    change: Change, target: Dataset, request: Request, label: str, passed_over: Container[str]
) -> tuple[Change, Dataset]:
    """Both sides with the sizes in every array that has the axes and is not `passed_over`."""
    source = dict(change.source.arrays)
    rank = max(source[path].ndim for path in change.axis_maps)
    paths = [p for p in change.axis_maps if p not in passed_over and source[p].ndim >= min(2, rank)]
    arrays = {path: target.arrays[change.paths[path]] for path in paths}
    pattern = request.order.pattern if request.order else None
    for spacing in request.spacing:
        is_used = False
        for path in paths:
            info, axis_map = source[path], change.axis_maps[path]
            if isinstance(spacing.axis, int) and info.ndim < rank:
                continue
            stored, axis = _find(spacing, info, axis_map, pattern)
            is_used = is_used or (stored, axis) != (None, None)
            if axis is not None:
                sampling = _sampling(spacing, info, stored)
                if stored is not None:
                    source[path] = _resized(info, stored, sampling)
                    if not (taken := sampling.taken(axis_map.positions(info.shape)[stored])):
                        raise UsageError(
                            f"{spacing.text} is for an axis whose positions are not evenly spaced "
                            "in the result.",
                            "Give the spacing in one command, and take the list in a second.",
                        )
                    sampling = taken
                arrays[path] = _resized(arrays[path], axis, sampling)
            elif stored is not None and axis_map.selected_shape(info.shape)[stored] > 1:
                raise UsageError(
                    f"{spacing.text} is for an axis that {label} loses in a split or a merge.",
                    f"Name an axis of the result: {describe(arrays[path].shape, axis_map.names)}.",
                )
        if not is_used:
            raise _unknown(spacing, {path: source[path] for path in paths}, label)
    target = target.updated({change.paths[path]: info for path, info in arrays.items()})
    return replace(change, source=change.source.updated(source)), target


def _find(
    spacing: Spacing, info: ArrayInfo, axis_map: AxisMap, pattern: Pattern | None
) -> tuple[int | None, int | None]:
    """The axis in the source and in the target. A part of a split axis is only in the target."""
    typed, stored, axis = spacing.axis, None, None
    if isinstance(typed, int):
        stored = typed % info.ndim if -info.ndim <= typed < info.ndim else None
    elif name := match_name(typed, info.names):
        stored = info.names.index(name)
    if stored is not None and stored in axis_map.sources:
        return stored, axis_map.sources.index(stored)
    if isinstance(typed, str):
        if name := match_name(typed, axis_map.names):
            axis = axis_map.names.index(name)
        elif pattern and stored is None:
            axis = _labelled(typed, pattern, len(axis_map.names))
    return (stored, None) if axis is None else (axis_map.sources[axis], axis)


def _labelled(typed: str, pattern: Pattern, rank: int) -> int | None:
    """The target's axis that a pattern calls by another name than the one recorded."""
    right = pattern.right
    label = (match_name(typed, pattern.source_names),)
    if label not in right or (REST not in right and len(right) != rank):
        return None
    place = right.index(label)
    axis = place + rank - len(right) if REST in right[:place] else place
    return axis if 0 <= axis < rank else None


def _sampling(spacing: Spacing, info: ArrayInfo, stored: int | None) -> Sampling:
    """An axis keeps its direction, and its origin in the world or else in samples."""
    if stored is None:
        return Sampling(spacing.size, spacing.unit)
    old = (info.geometry[stored] if info.geometry else None) or UNCALIBRATED
    unit = spacing.unit or old.unit
    if unit and (converted := old.converted(unit)):
        origin = converted.origin
    else:
        origin = old.origin / abs(old.step or 1) * spacing.size
    return Sampling(math.copysign(spacing.size, old.step), unit, origin)


def _resized(info: ArrayInfo, axis: int, sampling: Sampling) -> ArrayInfo:
    return replace(info, placement=(info.placement or Placement(info.ndim)).resized(axis, sampling))


def _unknown(spacing: Spacing, arrays: Mapping[str, ArrayInfo], label: str) -> UsageError:
    shown = [f"{path} {describe(i.shape, i.names)}".strip() for path, i in arrays.items()]
    return UsageError(
        f"{spacing.text} names {brief(spacing.axis)!r}, which is no axis of {label}: "
        f"{listing(shown, 6)}.",
        f"Use the names shown or numbers, or name the axes as in {AXES('ZYX:ZYX')}.",
    )
