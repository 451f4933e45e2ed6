"""What a cut, a flip or a reshape does to CF metadata, beyond the coordinates that are cut along.

An attribute that sums up an axis, such as `time_coverage_end`, is worked out again from the cut
coordinate. One that cannot be, such as `actual_range` of a data variable, is left out and named.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors, leaf
from tpose.datasets.conventions import cf_references as references
from tpose.datasets.conventions.protocol import AxisMaps, Change
from tpose.formats.base import Warn

_OF_VALUES = re.compile(r"actual_(range|min|max)|data_(min|max)|STATISTICS_\w+")
_EXTENT = re.compile(r"geospatial_(lat|lon|vertical)_(min|max)|(time)_coverage_(start|end)")
# Other attributes of ACDD, with the kinds of axis that each sums up.
_SUMMARIES = {"geospatial_bounds": ("lat", "lon", "map"), "time_coverage_duration": ("time",)}
_RESOLUTION = re.compile(r"(?:geospatial_(lat|lon|vertical)|(time)_coverage)_resolution")
_KINDS = {
    "lat": re.compile(r"degrees?_?n(orth)?|lat(itude)?", re.IGNORECASE),
    "lon": re.compile(r"degrees?_?e(ast)?|lon(gitude)?", re.IGNORECASE),
    "time": re.compile(r"\s*\w+\s+since\s.*|time", re.IGNORECASE),
    "vertical": re.compile(r"Z|up|down|depth|height|altitude|p?lev(el)?", re.IGNORECASE),
    "map": re.compile(r"[XY]|projection_[xy]_coordinate", re.IGNORECASE),
}
_ROWS, _COLUMNS = ("y", "lat", "latitude"), ("x", "lon", "longitude")


def left_out(dataset: Dataset, hows: AxisMaps, warn: Warn) -> set[str]:
    """The coordinates of axes that are split or merged in every array that they describe."""
    describers = references.describers(dataset)
    useful, useless = set[str](), set[str]()
    for holder in dataset.arrays.keys() - describers:
        for path in references.with_their_support(dataset, holder):
            (useless if _is_detached(dataset, hows, holder, path) else useful).add(path)
    if gone := useless - useful:
        warn(f"left out, as coordinates of a split or merged axis: {listing(sorted(gone))}.")
    if shared := useless & useful:
        warn(
            f"{listing(sorted(shared))}: kept for other arrays, but no coordinates of those whose "
            "axes are split or merged."
        )
    return gone


def _is_detached(dataset: Dataset, hows: AxisMaps, holder: str, path: str) -> bool:
    """Whether the array at `path` has an axis that `holder` regroups, and does not do the same."""
    info, how, own = dataset.arrays[holder], hows[holder], hows[path]
    regrouped = how.regrouped_axes
    if any(path in info.scales[axis] for axis in regrouped if info.scales):
        return True
    names = {info.names[axis] for axis in regrouped} - {None}
    if not names.intersection(dataset.arrays[path].names):
        return False
    new_names = {name for name, axis in zip(own.names, own.sources, strict=True) if axis is None}
    return not own.regrouped_axes or not new_names <= set(how.names)


def follow_cuts(change: Change, target: Dataset) -> Dataset:
    """The target without the CF metadata that a cut or a reshape has made wrong."""
    if not any(how.selects or how.reshapes for how in change.hows.values()):
        return target
    nodes = dict(target.nodes)
    stale: list[str] = []
    describers = references.describers(change.source)
    for path, info, how in change.changed():
        array, attrs = target.arrays[change.paths[path]], _own_attributes(change, path, stale)
        if change.keeps_groups and how.reshapes and path not in describers:
            attrs |= _listed_coordinates(change, path)
        # A format's record that the array is a dimension must go with the array's first axis.
        was_dimension = info.names[:1] == (leaf(path),) and 0 not in how.sources
        array = replace(array, details=None) if was_dimension else array
        nodes[change.paths[path]] = replace(array, attrs=_updated(array.attrs, attrs))
        for axis, scales in enumerate(info.scales or ()):
            if axis not in how.sources or len(how.positions(info.shape)[axis]) != info.shape[axis]:
                for scale in (each for each in scales if isinstance(nodes.get(each), Extra)):
                    del nodes[scale]  # a bare dimension is made again where needed, at its length
    if change.keeps_groups:
        for path, node in change.source.nodes.items():
            if isinstance(node, Group) and isinstance(group := nodes.get(path), Group):
                attrs = _coverage(change, path, node.attrs, stale)
                nodes[path] = replace(group, attrs=_updated(group.attrs, attrs))
        _warn_of_bounds(change)
        _warn_of_indexes(change)
    if stale and change.format.keeps_attributes:
        change.warn(
            f"left out, since they describe the source's whole extent: {listing(stale, 20)}."
        )
    return replace(target, nodes=nodes)


def _updated(attrs: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to None removes the attribute."""
    merged = {**attrs, **changes}
    return {key: value for key, value in merged.items() if value is not None or key not in changes}


def _own_attributes(change: Change, path: str, stale: list[str]) -> dict[str, Any]:
    info, how = change.source.arrays[path], change.hows[path]
    changes: dict[str, Any] = {}
    for key in filter(_OF_VALUES.fullmatch, info.attrs):
        change.settle(path, [key])
        if how.is_complete(info.shape):
            continue
        is_coordinate = key == "actual_range" and info.names == (leaf(path),)
        extremes = change.extremes(path) if is_coordinate else None
        changes[key] = extremes and _like(info.attrs[key], list(extremes))
        if changes[key] is None:
            stale.append(f"{key} of {path or 'the array'}")
    return changes


def _listed_coordinates(change: Change, holder: str) -> dict[str, Any]:
    """`coordinates` gains those that an integer has made scalar, as xarray would list them."""
    source, how = change.source, change.hows[holder]
    info = source.arrays[holder]
    before = info.attrs.get("coordinates", "")
    if not isinstance(before, str):
        return {}
    regrouped = bool(how.regrouped_axes)
    listed = [
        word
        for word in before.split()
        if not regrouped
        or (
            (path := references.find(source, holder, word))
            and not _is_detached(source, change.hows, holder, path)
        )
    ]
    for name in filter(None, info.names):
        path = references.find(source, holder, name)
        if path and source.arrays[path].names == (name,) and not change.hows[path].sources:
            listed += [name] * (name not in listed)
    return {} if listed == before.split() else {"coordinates": " ".join(listed) or None}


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
    return next((k for text in texts for k, form in _KINDS.items() if form.fullmatch(text)), None)


def _coverage(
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
            if any(at and abs(at.step) > 1 for path in paths for at in change.hows[path].ranges):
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
    coordinates = references.describers(source) - bounds
    kinds: dict[str, list[str]] = {}
    explained = set[str | None]()
    for path, info in source.arrays.items():
        is_coordinate = path in coordinates or info.names == (leaf(path),)
        if is_coordinate and group in ancestors(path) and (kind := _kind(path, info)):
            kinds.setdefault(kind, []).append(path)
            explained.update(() if kind == "map" else info.names)
    shortened = {
        name
        for path, info, how in change.changed()
        if group in ancestors(path)
        for name, old, new in zip(
            info.names, info.shape, how.selected_shape(info.shape), strict=True
        )
        if old != new
    }
    cut = {
        kind: paths
        for kind, paths in kinds.items()
        if not all(change.hows[path].is_complete(source.arrays[path].shape) for path in paths)
    }
    if shortened - explained:
        only_map = all(
            name and name.lower() in (*_ROWS, *_COLUMNS) for name in shortened - explained
        )
        cut |= {k: [] for k in (("lat", "lon") if only_map else _KINDS) if k not in kinds}
    return cut


def _extent(change: Change, paths: list[str], kind: str, upper: bool, old: Any) -> Any:
    """One end of the only coordinate of a kind: the outer edge of its cells, if it has bounds."""
    from tpose.datasets.dates import calendar_of

    if len(paths) != 1:
        return None
    edges = next(references.named_by(change.source, paths[0], *references.BOUNDS), paths[0])
    if not (extremes := change.extremes(edges)):
        return None
    if kind != "time":
        return _like(old, [extremes[upper]])
    calendar = calendar_of(change.source.arrays[paths[0]])
    date = calendar.show(extremes[upper]) if calendar and isinstance(old, str) else None
    return date and f"{date}Z"


def _warn_of_bounds(change: Change) -> None:
    """CF wants the edges of each cell in the direction of its coordinate."""
    turned = []
    for path in sorted(references.bounds(change.source)):
        shape = change.source.arrays[path].shape
        flipped = [at.step < 0 and len(at) > 1 for at in change.hows[path].positions(shape)]
        if any(flipped[:-1]) and not (flipped[-1] and len(shape) == 2):
            turned.append(path)
    if turned:
        change.warn(
            f"the cells of {listing(turned)} are flipped with their axis, but each keeps its "
            "vertices in the source's order, as with xarray and NCO; CF would reverse those too."
        )


def _warn_of_indexes(change: Change) -> None:
    """Counts and indexes refer to positions, which a cut shifts."""
    source = change.source
    cut = {
        info.names[axis]
        for _, info, how in change.changed()
        for axis, at in enumerate(how.positions(info.shape))
        if at != range(info.shape[axis]) or axis in how.regrouped_axes
    } - {None}
    wrong = [path for path, axes in _indexed_axes(source) if cut.intersection(axes)]
    if wrong:
        change.warn(
            f"{listing(list(dict.fromkeys(wrong)))}: the values count or index positions of the "
            "source, and are not renumbered for the selection."
        )


def _indexed_axes(dataset: Dataset) -> Iterator[tuple[str, Iterable[str | None]]]:
    """Each array of counts or indexes, with the axes whose positions its values depend on."""
    for path, info in dataset.arrays.items():
        for key in ("compress", "instance_dimension", "sample_dimension"):
            if isinstance(names := info.attrs.get(key), str):
                yield path, [*names.split(), *(info.names if key == "sample_dimension" else ())]
        nodes = references.named_by(dataset, path, "node_coordinates")
        axes = [name for each in nodes for name in dataset.arrays[each].names]
        for key in (k for k in info.attrs if k.endswith("_connectivity") or k == "node_count"):
            for table in references.named_by(dataset, path, key):
                by_node = key.endswith("node_connectivity")
                yield table, [*axes, *(() if by_node else dataset.arrays[table].names)]


def follow_geotransforms(change: Change, target: Dataset) -> Dataset:
    """GDAL adds a matrix to the grid mapping, which takes column and row numbers to the map."""
    grids: dict[str, set[tuple[range, range] | None]] = {}
    for holder, info in change.source.arrays.items():
        for path in references.named_by(change.source, holder, "grid_mapping"):
            if info.ndim > 1 and "GeoTransform" in change.source.arrays[path].attrs:
                grids.setdefault(path, set()).add(_grid(change, holder))
    changed: dict[str, Node] = {}
    for path, found in grids.items():
        info, grid = target.arrays[change.paths[path]], next(iter(found))
        if all(each and all(at.start == 0 and at.step == 1 for at in each) for each in found):
            continue
        matrix = _matrix(info.attrs["GeoTransform"], *grid) if grid and len(found) == 1 else None
        if matrix is None:
            change.warn(f"GeoTransform of {path} is for the source's order of rows and columns.")
        else:
            changed[change.paths[path]] = replace(
                info, attrs={**info.attrs, "GeoTransform": matrix}
            )
    return target.updated(changed)


def _grid(change: Change, path: str) -> tuple[range, range] | None:
    """The rows and the columns that are taken, or None if they are no rows and columns any more."""
    info, how = change.source.arrays[path], change.hows[path]
    names = [(name or "").lower() for name in info.names]
    named = [next((n for n, name in enumerate(names) if name in k), -1) for k in (_ROWS, _COLUMNS)]
    axes = [info.ndim - 2, info.ndim - 1] if -1 in named else named
    if [axis for axis in how.sources if axis in axes] != sorted(axes):
        return None
    taken = how.positions(info.shape)
    return taken[axes[0]], taken[axes[1]]


def _matrix(old: Any, rows: range, columns: range) -> Any:
    """The transform of the cut grid. It gives the outer corner of the first pixel."""
    try:
        matrix = np.array(old.split() if isinstance(old, str) else old, float).reshape(2, 3)
    except (TypeError, ValueError):
        return None
    corner = [at.start + (1 - at.step) / 2 for at in (columns, rows)]
    matrix[:, 0] += matrix[:, 1:] @ corner
    matrix[:, 1:] *= [columns.step, rows.step]
    numbers = (matrix.ravel() + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    if isinstance(old, str):
        return " ".join(map(repr, numbers))
    return np.array(numbers) if isinstance(old, np.ndarray) else numbers
