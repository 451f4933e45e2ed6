"""A map as CF has it: the coordinates `x` and `y`, and a grid mapping variable with the CRS.

GDAL adds its six numbers to that variable, as `GeoTransform`. They place a rotated grid, which has
no such coordinates. Where there are coordinates, those count, since xarray leaves the numbers
stale when it cuts an array.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import replace
from tpose.core.made import made
from tpose.core.model import ArrayInfo, Dataset, Node, leaf
from tpose.core.placement import CHANNEL_NAMES, TOLERANCE, Linear, Listed, Sampling, sampling_of
from tpose.core.relations import Relations
from tpose.core.units import unit_factor, unit_name
from tpose.metadata import coordinates
from tpose.metadata.cf.geotransform import (
    TRANSFORM,
    JoinedTransforms,
    has_coordinates,
    mapping_of,
    page_of,
    transform_in,
    transform_text,
)
from tpose.metadata.cf.longitudes import LATITUDE, LONGITUDE
from tpose.metadata.cf.references import axis_coordinates, named_by
from tpose.metadata.maps import bands
from tpose.metadata.maps.crs import WGS84, Crs
from tpose.metadata.maps.grid import Grid, map_axes, map_rows, off_the_map
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

_MAPPING, _GDAL_CRS = "crs", "_CRS"
REFERENCES = ("grid_mapping", "coordinates", _GDAL_CRS)  # the attributes that a placement replaces
_CLUES = {
    "x": re.compile(f"x|projection_x_coordinate|{LONGITUDE}", re.IGNORECASE),
    "y": re.compile(f"y|projection_y_coordinate|{LATITUDE}", re.IGNORECASE),
}
_GEOGRAPHIC = re.compile(r"degrees?_?[en]\w*|lon(gitude)?|lat(itude)?", re.IGNORECASE)


class GridMappings(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        """Only a grid without coordinates is a placement. Coordinates follow by themselves."""
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            if "grid_mapping" not in info.attrs or info.ndim < 2 or map_rows(info):
                continue
            attrs, page = _mapping_attributes(dataset, path), page_of(info)
            if not has_coordinates(dataset, path):
                grid = Grid(transform_in(attrs) or (0.0,) * 6, crs_in(attrs), None)
                changed |= {path: grid.given_to(info, page)} if grid.is_valid else {}
        mapped = frozenset(
            (p, "map") for p, i in dataset.arrays.items() if "grid_mapping" in i.attrs
        )
        return dataset.updated(changed).related(Relations(framed=mapped))

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        return JoinedTransforms.of(first, axes)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if change.format.keeps_geometry:
            return target
        # Within one format, the attributes that gave the map are as good as they were.
        may_add = change.source.format != change.format.name and coordinates.has_room(
            change, target
        )
        for source in change.axis_maps:
            info = target.arrays[path := change.paths[source]]
            is_said = change.keeps_groups and mapping_of(change.source, source) is not None
            if map_rows(info) and may_add and not is_said:
                target = _with_map(target, path, change)
        # No later convention is to take a map's pixels for voxels.
        return target.updated({p: off_the_map(i) for p, i in target.arrays.items() if map_rows(i)})


def _mapping_attributes(dataset: Dataset, path: str) -> dict[str, Any]:
    mapping = mapping_of(dataset, path)
    return {} if mapping is None else dict(dataset.arrays[mapping].attrs)


def crs_in(attrs: dict[str, Any]) -> Crs:
    """The CRS that the attributes of a grid mapping variable give."""
    if wkt := next((attrs[key] for key in ("crs_wkt", "spatial_ref") if key in attrs), None):
        return Crs(definition=str(wkt))
    if "grid_mapping_name" not in attrs:
        return Crs()
    plain = {k: np.asarray(v).tolist() for k, v in sorted(attrs.items()) if k != TRANSFORM}
    return Crs(definition=json.dumps(plain, default=str))


def _with_map(target: Dataset, path: str, change: Change) -> Dataset:
    """The target with one array's coordinates and grid mapping, if their names are free."""
    info, rows = target.arrays[path], map_rows(target.arrays[path])
    assert rows[0].frame is not None
    crs, axes = Crs(definition=rows[0].frame.definition), map_axes(info)
    along = {row.name: [axis for axis in axes if row.steps[axis]] for row in rows}
    is_aligned = all(len(own) < 2 for own in along.values())
    grid = Grid.of(info, (axes[0], axes[1])) if len(axes) == 2 else None
    names = {own[0]: str(name) for name, own in along.items() if own}
    arrays: dict[str, ArrayInfo] = {}
    if is_aligned and len(names) == len(axes) and sum(map(len, along.values())) == len(axes):
        for row in rows:
            own = along[row.name]
            values = coordinates.values_of(row, own[0], info) if own else np.array(row.origin)
            arrays[str(row.name)] = made(values, (row.name,) * len(own), _described(row, crs))
        for each in info.lists:
            # Scenes that are joined with a gap have one coordinate as a list.
            if each.name in {"x", "y"} - along.keys() and each.axis is not None:
                names[each.axis], attrs = (
                    each.name,
                    _described(replace(rows[0], name=each.name), crs),
                )
                arrays[each.name] = made(np.array(each.values), (each.name,), attrs)
    elif grid:
        names = dict(zip(axes, "yx", strict=True))
    else:
        return target
    attrs = crs.cf_attributes
    if crs.definition and not attrs:
        change.warn(f"the CRS is not understood, so {change.location} has it only as attributes.")
    attrs |= {"spatial_ref": attrs["crs_wkt"]} if attrs else {}
    # rioxarray takes the numbers' columns for x, wherever that axis lies.
    if grid and (grid.is_aligned or not arrays):
        attrs[TRANSFORM] = transform_text(grid.transform)
    arrays[_MAPPING] = made(np.zeros((), "i4"), (), attrs)
    own_attrs: dict[str, Any] = {"grid_mapping": _MAPPING}
    if change.format.has_json_attributes and "crs_wkt" in attrs:  # where GDAL looks in a Zarr store
        own_attrs[_GDAL_CRS] = {"wkt": attrs["crs_wkt"]}
    placed = off_the_map(info).with_attrs(own_attrs)
    return coordinates.attached(change, target, path, placed, names, arrays) or target


def _described(row: Linear, crs: Crs) -> dict[str, str]:
    name, unit = str(row.name), crs.unit or row.unit
    attrs = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
    if unit == "degree":
        standard, way = ("longitude", "east") if name == "x" else ("latitude", "north")
        is_rotated = crs.parsed is not None and crs.parsed.is_derived and crs.parsed.is_geographic
        standard, unit = (
            (f"grid_{standard}", "degrees") if is_rotated else (standard, f"degrees_{way}")
        )
        attrs["standard_name"] = standard
    unit = {"meter": "m", "us survey foot": "US_survey_foot"}.get(unit or "", unit)
    return attrs | ({"units": unit} if unit else {})


def placed(
    dataset: Dataset, path: str, values: Callable[[str], Array | None]
) -> tuple[ArrayInfo, set[str]]:
    """An array on the regular grid that its coordinates give, and the arrays that this replaces.

    `values` reads a coordinate. The array stays as it is if there is no such grid.
    """
    info, attrs = dataset.arrays[path], _mapping_attributes(dataset, path)
    found = {kind: (axis, own) for kind, axis, own in _map_coordinates(dataset, path)}
    used = set(filter(None, [mapping_of(dataset, path)]))
    if len(found) == 2 and found["x"][0] != found["y"][0]:
        (across, x), (down, y) = found["x"], found["y"]
        grid = _grid(dataset.arrays[x], leaf(x), [values(x), values(y)], attrs, info)
        if grid is None:
            return off_the_map(info), set()
        info, used = grid.given_to(info, (down, across)), used | {x, y}
    elif not map_rows(info):
        used = set()
    for own in (*named_by(dataset, path, "coordinates"), *_all_coordinates(dataset, path)):
        other, name = dataset.arrays[own], leaf(own)
        if name in (*bands.SPECTRAL, CHANNEL_NAMES) and other.ndim == 1:
            if other.names[0] in info.names and (listed := values(own)) is not None:
                unit = unit_name(str(other.attrs.get("units", ""))) or None
                axis = info.names.index(other.names[0])
                info = info.with_lists([Listed(name, unit, axis, tuple(listed.tolist()))])
            has_it = any(each.name == name for each in info.lists)
            used |= {own} if has_it else set()
    if not used and not map_rows(info):
        return info, used
    return info.without_attrs(REFERENCES), used


def _all_coordinates(dataset: Dataset, path: str) -> Iterator[str]:
    for axis in range(dataset.arrays[path].ndim):
        yield from filter(dataset.arrays.__contains__, axis_coordinates(dataset, path, axis))


def _clues(name: str, info: ArrayInfo) -> list[str]:
    return [str(info.attrs.get(key)) for key in ("standard_name", "units", "axis")] + [name]


def _map_coordinates(dataset: Dataset, path: str) -> Iterator[tuple[str, int, str]]:
    """Whether it is x or y, the axis, and the path of each such coordinate of an array.

    A bare `x` may be a microscope's, so it counts only beside a grid mapping.
    """
    info = dataset.arrays[path]
    has_mapping = mapping_of(dataset, path) is not None or _GDAL_CRS in info.attrs
    for axis, length in enumerate(info.shape):
        for own in axis_coordinates(dataset, path, axis):
            other = dataset.arrays.get(own)
            clues = _clues(leaf(own), other) if other and other.shape == (length,) else []
            if other and (
                has_mapping or any(map(_GEOGRAPHIC.fullmatch, clues)) or _is_projected(other)
            ):
                clues = [clue.removeprefix("grid_") for clue in clues]
                kinds = (
                    kind for clue in clues for kind, fits in _CLUES.items() if fits.fullmatch(clue)
                )
                if kind := next(kinds, None):
                    yield kind, axis, own


def _is_projected(info: ArrayInfo) -> bool:
    return str(info.attrs.get("standard_name")).startswith("projection_")


def _grid(
    x: ArrayInfo, name: str, both: list[Array | None], attrs: dict[str, Any], info: ArrayInfo
) -> Grid | None:
    """The grid of the coordinates x and y, whose values are `both`, if they are evenly spaced."""
    crs, given = crs_in(attrs), transform_in(attrs) or (0.0,) * 6
    if isinstance(of_gdal := info.attrs.get(_GDAL_CRS), dict) and not crs.definition:
        crs = Crs(definition=str(of_gdal.get("wkt", "")))
    own = next((row.frame for row in map_rows(info)), None)
    if own and (not crs.definition or crs.matches(own)):
        crs = Crs(definition=own.definition)
    is_geographic = any(map(_GEOGRAPHIC.fullmatch, _clues(name, x)))
    if is_geographic and not crs.definition and not own:
        crs = Crs(definition=WGS84)
    unit = unit_name(str(x.attrs.get("units", ""))).lower().replace("_", " ") or None
    unit = "degree" if is_geographic or (unit or "").startswith("degree") else unit
    factor = unit_factor(unit, crs.unit)
    is_angle = {unit, crs.unit} & {"degree", "rad", "radian", "radians"}
    if unit and crs.unit and factor is None and is_angle:  # as a geostationary satellite's are
        return None
    ends = [
        None if values is None else _corner_and_step(values, corner, step)
        for values, corner, step in zip(both, given[::3], given[1::4], strict=True)
    ]
    if ends[0] is None or ends[1] is None:
        return None
    (left, width), (top, height) = ends[0], ends[1]
    numbers = tuple(n * (factor or 1) for n in (left, width, 0.0, top, 0.0, height))
    return Grid(numbers, crs, crs.unit or unit)


def _corner_and_step(values: Array, corner: float, step: float) -> tuple[float, float] | None:
    """Those that are given if they fit, since they are exact; else those that the values have."""
    if values.dtype.kind not in "iuf" or not len(values):
        return None
    if Sampling(step, None, corner + step / 2).fits(values, TOLERANCE):
        return corner, step
    if len(values) == 1 and step and np.isfinite(values[0]):
        return float(str(values[0])) - step / 2, step
    found = sampling_of(values, TOLERANCE)
    return (found.origin - found.step / 2, found.step) if found else None
