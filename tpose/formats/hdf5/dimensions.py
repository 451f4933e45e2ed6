"""Reads a source's dimension scales, and netCDF's dimensions on top of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from h5py import h5a

from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, join, leaf, parent
from tpose.formats.hdf5 import stored_items
from tpose.formats.hdf5.nodes import DIMENSION, NETCDF_MARKS, Hdf5Details
from tpose.formats.hdf5.references import Form, parsed
from tpose.formats.hdf5.stored_attributes import StoredAttribute, encoded

# netCDF stores a variable under this prefix if it has a dimension's name but is not its coordinate.
NOT_COORDINATE = "_nc4_non_coord_"


def non_coordinate_path(path: str) -> str:
    """The path at which netCDF stores a variable whose own path is taken by a dimension."""
    return f"{parent(path)}/{NOT_COORDINATE}{leaf(path)}"


def resolve(found: dict[str, Node], paths: dict[Any, str]) -> Dataset:
    """Give each array the names and scales of its axes, and show a netCDF file as netCDF does."""
    all_details = {
        name: details for name, node in found.items() if (details := Hdf5Details.find(node))
    }
    file = next(iter(all_details.values())).file
    by_id = {o.dimension_id: o.path for o in all_details.values() if o.dimension_id is not None}
    netcdf = (
        bool(by_id)
        or any(mark in file.attrs for mark in NETCDF_MARKS)
        or any(isinstance(node, Extra) and node.kind == DIMENSION for node in found.values())
    )
    renamed = _shown_names(found) if netcdf else {}
    by_path = {details.path: renamed.get(name, name) for name, details in all_details.items()}
    for details in all_details.values():
        details.netcdf = netcdf
    arrays = {
        name: all_details[name] for name, node in found.items() if isinstance(node, ArrayInfo)
    }
    attached = {name: _scale_paths(details, paths, by_id) for name, details in arrays.items()}
    if "/" in by_path:  # the walk has met every variable of the file
        length: Callable[[str], int] = _lengths(all_details, attached).__getitem__
    else:
        length = functools.cache(functools.partial(_length, file))

    nodes: dict[str, Node] = {}
    for name, node in found.items():
        if isinstance(node, ArrayInfo):
            details, scales = all_details[name], attached[name]
            dimensions = _dimensions(details, scales)
            details.outer_scales = [p for axis in scales for p in axis if p not in by_path]
            node = replace(
                node,
                attrs=_netcdf_attributes(details) if netcdf else node.attrs,
                shape=_padded(node, dimensions, length) if netcdf else node.shape,
                names=tuple(
                    label or (leaf(dimension) if dimension else None)
                    for label, dimension in zip(node.names, dimensions, strict=True)
                ),
                scales=tuple(tuple(by_path[p] for p in axis if p in by_path) for axis in scales),
            )
        elif netcdf and not isinstance(node, Extra):
            node = replace(node, attrs=_netcdf_attributes(all_details[name]))
        nodes[renamed.get(name, name)] = node
    return Dataset("netcdf" if netcdf else "hdf5", nodes)


def _shown_names(found: Mapping[str, Node]) -> dict[str, str]:
    """Map stored names to the names that netCDF shows.

    `_nc4_non_coord_x` is shown as `x`, and the dimension that is stored at `x` as `x (dimension)`.
    """
    renamed: dict[str, str] = {}
    for name in found:
        if leaf(name).startswith(NOT_COORDINATE):
            shared = join(parent(name), leaf(name).removeprefix(NOT_COORDINATE))
            renamed |= {name: shared, shared: f"{shared} (dimension)"}
    return renamed


def _dimensions(details: Hdf5Details, scales: list[list[str]]) -> list[str | None]:
    """For each axis, the path of the scale that names it."""
    if details.is_scale and len(scales) == 1:
        return [details.path]
    return [axis[0] if axis else None for axis in scales]


def _padded(info: ArrayInfo, dimensions: list[str | None], length: Callable[[str], int]) -> Shape:
    """The shape of a variable, extended to the full length of its unlimited dimensions.

    netCDF shows a shorter variable that way. It must be written at full length too, because
    netCDF-C scrambles a short one once the unlimited axis is no longer its first.
    """
    sides = zip(info.shape, info.limits or info.shape, dimensions, strict=True)
    return tuple(
        max(extent, length(dimension)) if dimension and limit is None else extent
        for extent, limit, dimension in sides
    )


def _lengths(
    all_details: Mapping[str, Hdf5Details], attached: Mapping[str, list[list[str]]]
) -> dict[str, int]:
    """The length of each dimension: that of the longest variable along it."""
    lengths = {details.path: details.shape[0] for details in all_details.values() if details.shape}
    for name, scales in attached.items():
        for extent, axis in zip(all_details[name].shape, scales, strict=True):
            for path in axis:
                lengths[path] = max(lengths.get(path, 0), extent)
    return lengths


def _length(file: Any, path: str) -> int:
    """As `_lengths`, for one dimension whose variables may lie outside the walked group."""
    scale = file[encoded(path)]
    lengths = [scale.shape[0]]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        with contextlib.suppress(KeyError, ValueError, IndexError):  # a variable that is gone
            lengths.append(file[reference].shape[axis])
    return int(max(lengths))


def _netcdf_attributes(details: Hdf5Details) -> dict[str, Any]:
    """The attributes as netCDF shows them. It stores a single value as a list of one."""
    for name, value in details.attrs.items():
        if isinstance(value, (np.ndarray, list)) and len(value) == 1 == np.ndim(value):
            details.attrs[name] = value[0]
    for name in details.short_texts:
        details.attrs[name] = (
            StoredAttribute(details.identifier(), name).netcdf_text() or details.attrs[name]
        )
    return dict(details.attrs)


def _scale_paths(
    details: Hdf5Details, paths: dict[Any, str], by_id: dict[int, str]
) -> list[list[str]]:
    """For each axis, the scales that are attached to it."""
    axes: list[list[str]] = [[] for _ in details.shape]
    if details.scale_references is not None:
        owner, size = details.identifier(), Form.OBJECT.value
        for axis, data in zip(axes, details.scale_references, strict=False):
            each = (data[start : start + size] for start in range(0, len(data), size))
            axis += filter(None, [parsed(Form.OBJECT, one, owner, paths).path for one in each])
    elif details.has_scales:
        owner = details.identifier()
        listed = stored_items.of_attribute(h5a.open(owner, b"DIMENSION_LIST"), owner, paths)
        for axis, item in zip(axes, listed, strict=False):
            axis += [scale.path for scale in item.references() if scale.path]
    else:  # HDF5 lets no scale have scales, so netCDF lists dimension ids
        for axis, number in zip(axes, details.dimension_ids, strict=False):
            if number in by_id:
                axis.append(by_id[number])
    return axes
