"""Turns a CF variable's coordinates into steps, for a target that has those in place of arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tpose import formats
from tpose.core.box import Array
from tpose.core.frozen import replace
from tpose.core.made import LONGEST
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.placement import TOLERANCE, Placement, Sampling, sampling_of
from tpose.core.units import is_length, is_time, unit_name
from tpose.datasets.sources import Sources, in_whole_file
from tpose.formats.base import Source
from tpose.metadata.cf.references import axis_coordinates
from tpose.metadata.imaging import Kind, axis_kinds


def with_grid(
    dataset: Dataset, path: str, opened: Source, sources: Sources, *, on_map: bool
) -> Dataset:
    """The dataset whose array at `path` has its even coordinates as a placement, not as arrays.

    `on_map` says whether the target can hold a place on the map.
    """
    info = dataset.arrays[path]
    if info.ndim < 2 or not any(info.names):
        return dataset
    # A set of images has no coordinate arrays, and its pages may be readable though it is not.
    if not formats.traits(dataset).file_sets:
        with in_whole_file(sources, dataset, path) as around:
            if around:
                found = placed_by_coordinates(*around, on_map)[0]
                fits = found.shape == info.shape[-found.ndim :]
                return dataset.updated({path: _like(info, found)}) if fits else dataset
    placed, used = placed_by_coordinates(opened, path, on_map)
    nodes = {name: node for name, node in dataset.nodes.items() if name not in used}
    return replace(dataset, nodes=nodes | {path: placed})


def _like(info: ArrayInfo, found: ArrayInfo) -> ArrayInfo:
    """The array with the placement of `found`, before whose axes a stack may have put one."""
    if not found.placement or not found.rows:
        return info
    from tpose.metadata.maps import from_coordinates
    from tpose.metadata.maps.grid import map_rows

    sources = [*[None] * (info.ndim - found.ndim), *range(found.ndim)]
    placement = found.placement.taken([range(length) for length in found.shape], sources)
    return replace(
        info.without_attrs(from_coordinates.REFERENCES if map_rows(found) else ()),
        placement=placement,
    )


def placed_by_coordinates(source: Source, path: str, on_map: bool) -> tuple[ArrayInfo, set[str]]:
    """An array with the placement that its coordinates give, and the paths of those used up."""

    def values(own: str) -> Array | None:
        info = source.dataset.arrays[own]
        if info.problem or not 0 < info.shape[0] <= LONGEST:
            return None
        from tpose.datasets.coordinates import stored_coordinate, taken_values

        if coordinate := stored_coordinate(source, own):
            return np.concatenate(list(coordinate.blocks()))
        return taken_values(source, own) if info.is_text else None

    dataset = source.dataset
    info, used = dataset.arrays[path], set[str]()
    if on_map and (len(dataset.arrays) > 1 or (info.placement and info.placement.in_frame("map"))):
        from tpose.metadata.maps import from_coordinates

        info, used = from_coordinates.placed(dataset, path, values)
    if on_map and "grid_mapping" in info.attrs:  # half a grid would make a scene a microscope's
        return info, used
    for axis, kind in enumerate(axis_kinds(info)):
        if kind not in (Kind.SPACE, Kind.TIME):  # a wavelength is a length, but no voxel size
            continue
        placement = info.placement or Placement(info.ndim)
        own = next(axis_coordinates(dataset, path, axis), "")
        if own in used or own not in dataset.arrays or any(r.frame for r in placement.along(axis)):
            continue
        if sampling := _sampling(dataset.arrays[own], info.shape[axis], partial(values, own)):
            # A falling coordinate gives only a size, since the target would mirror its positions.
            is_whole = sampling.step > 0 or sampling.is_time
            sampling = sampling if is_whole else Sampling(-sampling.step, sampling.unit)
            info = replace(info, placement=placement.resized(axis, sampling))
            used |= {own} if is_whole else set()
    return info, used


def _sampling(info: ArrayInfo, length: int, values: Callable[[], Array | None]) -> Sampling | None:
    """The step and the origin of a coordinate of lengths or durations, if it is evenly spaced."""
    unit = unit_name(str(info.attrs.get("units", "")))
    if info.shape != (length,) or not (is_length(unit) or is_time(unit)):
        return None

    return None if (found := values()) is None else sampling_of(found, TOLERANCE, unit)
