"""Attributes that sum up an array or an axis, and that a cut makes stale.

One such as `time_coverage_end` is worked out again from the cut coordinate. One that cannot be,
such as `actual_range` of a data variable, is left out and named.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.model import ArrayInfo, ancestors, leaf
from tpose.core.positions import Wrapped, stride_of, takes_all
from tpose.metadata.cf import references
from tpose.metadata.cf.geotransform import COLUMNS, ROWS
from tpose.metadata.cf.longitudes import LATITUDE, LONGITUDE
from tpose.metadata.protocol import Change

_OF_VALUES = re.compile(r"actual_(range|min|max)|data_(min|max)|STATISTICS_\w+")
_EXTENT = re.compile(r"geospatial_(lat|lon|vertical)_(min|max)|(time)_coverage_(start|end)")
# Other attributes of ACDD (the Attribute Convention for Data Discovery), with the kinds of axis
# that each sums up.
_SUMMARIES = {"geospatial_bounds": ("lat", "lon", "map"), "time_coverage_duration": ("time",)}
_RESOLUTION = re.compile(r"(?:geospatial_(lat|lon|vertical)|(time)_coverage)_resolution")
_KINDS = {
    "lat": re.compile(LATITUDE, re.IGNORECASE),
    "lon": re.compile(LONGITUDE, re.IGNORECASE),
    "time": re.compile(r"\s*\w+\s+since\s.*|time", re.IGNORECASE),
    "vertical": re.compile(r"Z|up|down|depth|height|altitude|p?lev(el)?", re.IGNORECASE),
    "map": re.compile(r"[XY]|projection_[xy]_coordinate", re.IGNORECASE),
}


def value_ranges(change: Change, path: str, stale: list[str]) -> dict[str, Any]:
    """The new values of attributes like `actual_range`.

    An attribute that cannot be recomputed gets the value None, and is named in `stale`.
    """
    info = change.source.arrays[path]
    changes: dict[str, Any] = {}
    for key in filter(_OF_VALUES.fullmatch, info.attrs):
        change.settle(path, [key])
        if _keeps_values(change, path):
            continue
        is_coordinate = key == "actual_range" and info.is_own_axis(path)
        extremes = change.extremes(path) if is_coordinate else None
        changes[key] = _like(info.attrs[key], list(extremes)) if extremes else None
        if changes[key] is None:
            stale.append(f"{key} of {path or 'the array'}")
    return changes


def _keeps_values(change: Change, path: str) -> bool:
    """Whether an array has the same values afterwards. Longitudes that wrap are relabelled."""
    info, axis_map = change.source.arrays[path], change.axis_maps[path]
    is_wrapped = info.ndim == 1 and isinstance(axis_map.positions(info.shape)[0], Wrapped)
    return axis_map.is_complete(info.shape) and not is_wrapped


def _like(old: Any, numbers: list[Any]) -> Any:
    """Numbers in the type of an attribute's old value, or None if that is not numbers."""
    before = np.asarray(old) if isinstance(old, list) and len(old) == 2 else old
    if isinstance(old, str):
        return str(numbers[0]) if len(numbers) == 1 else None
    if not isinstance(before, int | float | np.number | np.ndarray):
        return None
    dtype = np.asarray(before).dtype
    if dtype.kind not in "iuf" or np.size(before) != len(numbers):
        return None
    new = np.array(numbers, dtype if dtype.kind == "f" else None).reshape(np.shape(before))
    return new[()] if isinstance(old, np.ndarray | np.number) else new.tolist()


def _kind(path: str, info: ArrayInfo) -> str | None:
    """Which of ACDD's extents a coordinate gives."""
    clues = [info.attrs.get(key) for key in ("units", "standard_name", "positive")]
    texts = [each for each in (*clues, leaf(path), info.attrs.get("axis")) if isinstance(each, str)]
    return next(
        (k for text in texts for k, pattern in _KINDS.items() if pattern.fullmatch(text)), None
    )


def coverage(
    change: Change, group: str, attrs: Mapping[str, Any], stale: list[str]
) -> dict[str, Any]:
    """The new values of the attributes by which ACDD gives a group's extent in space and time."""
    keys = [k for k in attrs if k in _SUMMARIES or _EXTENT.fullmatch(k) or _RESOLUTION.fullmatch(k)]
    if not keys:
        return {}
    change.settle(group, keys)
    cut = _cut_coordinates(change, group)
    changes: dict[str, Any] = {}
    for key in keys:
        if found := _EXTENT.fullmatch(key):
            kind, end = filter(None, found.groups())
            if kind in cut:
                changes[key] = _extent(change, cut[kind], kind, end in ("max", "end"), attrs[key])
        elif found := _RESOLUTION.fullmatch(key):
            paths = cut.get(found[1] or found[2], ())
            taken = (at for path in paths for at in change.axis_maps[path].ranges if at)
            if any(not (stride := stride_of(at)) or abs(stride.step) > 1 for at in taken):
                changes[key] = None
        elif cut.keys() & set(_SUMMARIES[key]):
            changes[key] = None
    stale += [f"{key} of /{group}" for key, value in changes.items() if value is None]
    return changes


def _cut_coordinates(change: Change, group: str) -> dict[str, list[str]]:
    """By kind, the coordinates below a group that lose values.

    A kind that the source has no coordinate for may lie along any cut axis, as for a map
    projection with no latitudes. It is listed with no coordinates, so that its attributes go.
    """
    source, bounds = change.source, references.bounds(change.source)
    coordinates = source.relations.describers - bounds
    kinds: dict[str, list[str]] = {}
    explained = set[str | None]()
    for path, info in source.arrays.items():
        is_coordinate = path in coordinates or info.is_own_axis(path)
        if is_coordinate and group in ancestors(path) and (kind := _kind(path, info)):
            kinds.setdefault(kind, []).append(path)
            explained.update(() if kind == "map" else info.names)
    shortened = {
        info.names[axis]
        for path, info, axis_map in change.changed()
        if group in ancestors(path)
        for axis, new in enumerate(axis_map.selected_shape(info.shape))
        if new != info.shape[axis] or not takes_all(axis_map.positions(info.shape)[axis], new)
    }
    cut = {
        kind: paths
        for kind, paths in kinds.items()
        if not all(_keeps_values(change, path) for path in paths)
    }
    if shortened - explained:
        only_map = all(name and name.lower() in (*ROWS, *COLUMNS) for name in shortened - explained)
        cut |= {k: [] for k in (("lat", "lon") if only_map else _KINDS) if k not in kinds}
    return cut


def _extent(change: Change, paths: list[str], kind: str, upper: bool, old: Any) -> Any:
    """One end of the only coordinate of a kind: the outer edge of its cells, if it has bounds."""
    from tpose.metadata.cf.dates import calendar_of

    if len(paths) != 1:
        return None
    edges = next(references.named_by(change.source, paths[0], *references.BOUNDS), paths[0])
    if not (extremes := change.extremes(edges)):
        return None
    if kind != "time":
        return _like(old, [extremes[upper]])
    calendar = calendar_of(change.source.arrays[paths[0]])
    date = calendar.show(extremes[upper]) if calendar and isinstance(old, str) else None
    return f"{date}Z" if date else None
