"""A map as CF has it: the coordinates `x` and `y`, and a grid mapping variable with the CRS.

GDAL adds its six numbers to that variable, as `GeoTransform`. They place a rotated grid, which has
no such coordinates. Where there are coordinates, those count, since xarray leaves the numbers
stale when it cuts an array.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tpose.core.frozen import replace
from tpose.core.made import made
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.placement import Linear
from tpose.core.relations import Relations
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
from tpose.metadata.maps.crs import Crs
from tpose.metadata.maps.grid import Grid, map_axes, map_rows, off_the_map
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

_MAPPING, GDAL_CRS = "crs", "_CRS"


class GridMappings(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        """Only a grid without coordinates is a placement. Coordinates follow by themselves."""
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            if "grid_mapping" not in info.attrs or info.ndim < 2 or map_rows(info):
                continue
            attrs, page = mapping_attributes(dataset, path), page_of(info)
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


def mapping_attributes(dataset: Dataset, path: str) -> dict[str, Any]:
    """The attributes of an array's grid mapping variable, if it has one."""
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
        own_attrs[GDAL_CRS] = {"wkt": attrs["crs_wkt"]}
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
