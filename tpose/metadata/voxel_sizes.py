"""Voxel sizes in formats that have attributes but no geometry of their own: HDF5 and plain Zarr.

Fiji and ilastik record them as `element_size_um`, with an entry for each space axis. That attribute
becomes geometry on the way to an imaging format, and geometry becomes that attribute on the way
back. A warning names the geometry that it cannot hold, and that which a split or a merge ends.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import listing
from tpose.core.geometry import Sampling
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.options import SPACING
from tpose.core.placement import Placement
from tpose.metadata.imaging import Kind, axis_kinds
from tpose.metadata.protocol import Change, Convention

_SIZES = "element_size_um"
_USUAL_ORDER = ("z", "y", "x")
_UNCALIBRATED = Sampling(1.0)


class VoxelSizes(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        file_format = change.format
        for path, axis_map in change.axis_maps.items():
            name = change.paths[path]
            info = target.arrays[name]
            _warn_of_regrouping(change, path, axis_map)
            if file_format.keeps_geometry or (info.geometry and file_format.keeps_attributes):
                info = with_recorded_sizes(change, path, info)
                changed[name] = (
                    info if file_format.keeps_geometry else _as_attribute(change, path, info)
                )
        return target.updated(changed) if changed else target


def _warn_of_regrouping(change: Change, path: str, axis_map: AxisMap) -> None:
    info = change.source.arrays[path]
    if not (info.geometry and axis_map.reshapes):
        return
    lengths = axis_map.selected_shape(info.shape)
    lost = [
        info.names[axis] or f"axis {axis}"
        for axis, sampling in enumerate(info.geometry)
        if sampling not in (None, _UNCALIBRATED)
        and axis not in axis_map.sources
        and lengths[axis] > 1
    ]
    if lost:
        change.warn(
            f"the spacing and the origin along {listing(lost)} end in a split or a merge; "
            f"{SPACING} gives the new axes sizes."
        )


def with_recorded_sizes(change: Change, path: str, result: ArrayInfo) -> ArrayInfo:
    """The `result` of a source's array, with that array's `element_size_um` as its geometry."""
    info, axis_map = change.source.arrays[path], change.axis_maps[path]
    listed = np.ravel(np.array(info.attrs.get(_SIZES, []), object))
    if len(listed) not in (2, 3) or not all(isinstance(n, int | float) and n > 0 for n in listed):
        return result
    # A pattern may have named the axes that the source leaves unnamed.
    given = dict(zip(axis_map.sources, result.names, strict=True))
    names = tuple(name or given.get(axis) for axis, name in enumerate(info.names))
    sizes = _by_axis(replace(info, names=names), list(map(float, listed)), change)
    if not sizes:
        return result
    recorded = tuple(
        Sampling(sizes[axis], "micrometer") if axis in sizes else None for axis in range(info.ndim)
    )
    moved = (
        axis_map.apply(replace(info, placement=Placement.aligned(recorded))).geometry
        or (None,) * result.ndim
    )
    pairs = zip(result.geometry or moved, moved, strict=True)
    geometry = tuple(own or default for own, default in pairs)
    change.settle(path, [_SIZES])
    attrs = {key: value for key, value in result.attrs.items() if key != _SIZES}
    return replace(result, attrs=attrs, placement=Placement.aligned(geometry))


def _by_axis(info: ArrayInfo, sizes: list[float], change: Change) -> dict[int, float]:
    names = [(name or "").lower() for name in info.names]
    space = [name for name in names if name in _USUAL_ORDER]
    if space and space == [name for name in _USUAL_ORDER if name in space]:
        by_name = dict(zip(_USUAL_ORDER[::-1], sizes[::-1], strict=False))
        if len(space) > 1 and (len(space) >= len(sizes) or info.ndim == len(space)):
            return {names.index(name): by_name[name] for name in space if name in by_name}
    axes = _space_axes(info)
    found = dict(zip(axes[::-1], sizes[::-1], strict=False)) if len(axes) >= len(sizes) else {}
    if len(space) == len(found) and len(set(sizes)) > 1:
        shown = ", ".join(f"{names[axis]} {found[axis]:g}" for axis in sorted(found))
        change.warn(f"{_SIZES} is read in the order of the source's axes: {shown}.")
    return found


def _space_axes(info: ArrayInfo) -> list[int]:
    kinds = axis_kinds(info)
    return [axis for axis, kind in enumerate(kinds) if kind not in (Kind.TIME, Kind.CHANNEL)]


def _as_attribute(change: Change, path: str, info: ArrayInfo) -> ArrayInfo:
    """The array with as much of its geometry as `element_size_um` can hold."""
    geometry = info.geometry or ()
    sizes = {axis: s.converted("micrometer") if s else None for axis, s in enumerate(geometry)}
    known = {axis: abs(sampling.step) for axis, sampling in sizes.items() if sampling}
    if len(known) not in (2, 3) or list(known) != _space_axes(info)[-len(known) :]:
        known = {}
    lost = []
    for axis, sampling in enumerate(geometry):
        name = info.names[axis] or f"axis {axis}"
        if sampling and axis not in known:
            lost.append(f"the spacing along {name}")
        elif sampling:
            lost += [f"the origin along {name}"] * bool(sampling.origin)
            lost += [f"the direction of {name}"] * (sampling.step < 0)
    if lost:
        change.warn(
            f"{change.location} has no place for {listing(lost)}; a target that ends in .ome.zarr "
            "keeps all of that."
        )
    change.settle(path, [_SIZES] if known else [])
    attrs = {**info.attrs, _SIZES: list(known.values())} if known else info.attrs
    return replace(info, attrs=attrs, placement=None)
