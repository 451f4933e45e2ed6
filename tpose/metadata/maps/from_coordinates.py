"""Finds the grid on a map that CF's coordinate arrays give, for a target such as GeoTIFF.

With `x = [500015, 500045, ...]` and `y = [3999985, 3999955, ...]`, the grid has pixels of 30 m, and
its corner lies at (500000, 4000000). Coordinates that are not evenly spaced give no grid.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.model import ArrayInfo, Dataset, leaf
from tpose.core.placement import CHANNEL_NAMES, TOLERANCE, Listed, Sampling, sampling_of
from tpose.core.units import unit_factor, unit_name
from tpose.metadata.cf.geotransform import mapping_of, transform_in
from tpose.metadata.cf.longitudes import LATITUDE, LONGITUDE
from tpose.metadata.cf.references import axis_coordinates, named_by
from tpose.metadata.maps import bands
from tpose.metadata.maps.cf import GDAL_CRS, crs_in, mapping_attributes
from tpose.metadata.maps.crs import WGS84, Crs
from tpose.metadata.maps.grid import Grid, map_rows, off_the_map

REFERENCES = ("grid_mapping", "coordinates", GDAL_CRS)  # the attributes that a placement replaces
_CLUES = {
    "x": re.compile(f"x|projection_x_coordinate|{LONGITUDE}", re.IGNORECASE),
    "y": re.compile(f"y|projection_y_coordinate|{LATITUDE}", re.IGNORECASE),
}
_GEOGRAPHIC = re.compile(r"degrees?_?[en]\w*|lon(gitude)?|lat(itude)?", re.IGNORECASE)


def placed(
    dataset: Dataset, path: str, values: Callable[[str], Array | None]
) -> tuple[ArrayInfo, set[str]]:
    """An array on the regular grid that its coordinates give, and the arrays that this replaces.

    `values` reads a coordinate. The array stays as it is if there is no such grid.
    """
    info, attrs = dataset.arrays[path], mapping_attributes(dataset, path)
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
    has_mapping = mapping_of(dataset, path) is not None or GDAL_CRS in info.attrs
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
    if isinstance(of_gdal := info.attrs.get(GDAL_CRS), dict) and not crs.definition:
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
