"""Voxel sizes in formats that have attributes but no geometry of their own: HDF5 and plain Zarr.

Fiji and ilastik record them as `element_size_um`, with an entry for each space axis. That attribute
is read into the placement, and written from it.
"""

from __future__ import annotations

import numpy as np

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Names, Node
from tpose.core.placement import Geometry, Placement, Sampling
from tpose.metadata.imaging import Kind, axis_kinds
from tpose.metadata.protocol import Change, Convention

_SIZES = "element_size_um"
_USUAL_ORDER = ("z", "y", "x")


class VoxelSizes(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        """Where only a pattern can say which axes the sizes are for, `follow` reads them."""
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            if _SIZES in info.attrs and (all(info.names) or len(_listed(info)) == info.ndim):
                changed[path] = _with_sizes(info, _by_axis(info))
        return dataset.updated(changed)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path in change.axis_maps:
            info = target.arrays[name := change.paths[path]]
            if change.format.keeps_geometry:
                changed[name] = with_recorded_sizes(change, path, info)
            elif change.format.keeps_attributes and _needs_writing(change, path, info):
                changed[name] = _as_attribute(change, path, info)
        return target.updated(changed)


def _needs_writing(change: Change, path: str, result: ArrayInfo) -> bool:
    """Whether the sizes of a `result` are known, and its attribute does not have them yet."""
    source = change.source.arrays[path]
    is_stale = change.axis_maps[path].changes and (path, _SIZES) not in change.settled
    if is_stale and _SIZES in source.attrs and all(_names(change, path, result)):
        return True
    if not result.geometry or _is_in_header(result):
        return False
    return is_stale or source.geometry != _as_listed(source)


def _listed(info: ArrayInfo) -> list[float]:
    listed = np.ravel(np.array(info.attrs.get(_SIZES, []), object))
    is_sound = len(listed) in (2, 3) and all(isinstance(n, int | float) and n > 0 for n in listed)
    return list(map(float, listed)) if is_sound else []


def _as_listed(info: ArrayInfo) -> Geometry | None:
    return _with_sizes(replace(info, placement=None), _by_axis(info)).geometry


def _with_sizes(info: ArrayInfo, sizes: dict[int, float]) -> ArrayInfo:
    """The array with these sizes along the axes that have no coordinates yet."""
    placement = info.placement or Placement(info.ndim)
    for axis, size in sizes.items():
        if not placement.along(axis) and all(each.axis != axis for each in placement.lists):
            placement = placement.resized(axis, Sampling(size, "micrometer"))
    return replace(info, placement=placement) if sizes else info


def _is_in_header(info: ArrayInfo) -> bool:
    """Whether other attributes say it all: those of a header, or of a map projection."""
    from tpose.metadata.mrc.fields import MrcHeader
    from tpose.metadata.nifti.fields import NiftiHeader

    is_framed = info.placement and {"map", "sky"} & {frame.kind for frame in info.placement.frames}
    return bool(is_framed or NiftiHeader.find(info) or MrcHeader.find(info))


def _names(change: Change, path: str, result: ArrayInfo) -> Names:
    """Those of a source's axes. A pattern may have named the axes that it leaves unnamed."""
    given = dict(zip(change.axis_maps[path].sources, result.names, strict=True))
    own = change.source.arrays[path].names
    return tuple(name or given.get(axis) for axis, name in enumerate(own))


def with_recorded_sizes(change: Change, path: str, result: ArrayInfo) -> ArrayInfo:
    """The `result` of a source's array, with that array's `element_size_um` in its placement."""
    info, axis_map = change.source.arrays[path], change.axis_maps[path]
    names = _names(change, path, result)
    if not (sizes := _by_axis(replace(info, names=names))):
        return result
    space = [name.lower() for axis in sorted(sizes) if (name := names[axis])]
    if (
        len(set(sizes.values())) > 1
        and set(space) <= {*_USUAL_ORDER}
        and space != sorted(space)[::-1]
    ):
        shown = ", ".join(
            f"{n} {sizes[axis]:g}" for n, axis in zip(space, sorted(sizes), strict=False)
        )
        change.warn(f"{_SIZES} is read in the order of the source's axes: {shown}.")
    placement = result.placement or Placement(result.ndim)
    moved = axis_map.apply(_with_sizes(replace(info, placement=None), sizes)).geometry
    for axis, sampling in enumerate(moved or ()):
        if sampling and not placement.along(axis):
            placement = placement.resized(axis, sampling)
    change.settle(path, [_SIZES])
    return replace(result.without_attrs([_SIZES]), placement=placement)


def _by_axis(info: ArrayInfo) -> dict[int, float]:
    if not (sizes := _listed(info)):
        return {}
    names = [(name or "").lower() for name in info.names]
    space = [name for name in names if name in _USUAL_ORDER]
    if space and space == [name for name in _USUAL_ORDER if name in space]:
        by_name = dict(zip(_USUAL_ORDER[::-1], sizes[::-1], strict=False))
        if len(space) > 1 and (len(space) >= len(sizes) or info.ndim == len(space)):
            return {names.index(name): by_name[name] for name in space if name in by_name}
    axes = _space_axes(info)
    return dict(zip(axes[::-1], sizes[::-1], strict=False)) if len(axes) >= len(sizes) else {}


def _space_axes(info: ArrayInfo) -> list[int]:
    kinds = axis_kinds(info)
    return [axis for axis, kind in enumerate(kinds) if kind not in (Kind.TIME, Kind.CHANNEL)]


def _as_attribute(change: Change, path: str, info: ArrayInfo) -> ArrayInfo:
    """The array with as much of its geometry as `element_size_um` can hold."""
    before, info = info, with_recorded_sizes(change, path, info)
    sizes = (each.converted("micrometer") if each else None for each in info.geometry or ())
    known = {axis: abs(sampling.step) for axis, sampling in enumerate(sizes) if sampling}
    if len(known) not in (2, 3) or list(known) != _space_axes(info)[-len(known) :]:
        # Sizes that the source's placement has are named with its other labels, if they are lost.
        if info is not before and not change.source.arrays[path].geometry:
            subject = f"{_SIZES} of {path or 'the array'}"
            change.warn(f"{subject} cannot follow its axes, and is left out.")
        return info
    change.settle(path, [_SIZES])
    return info.with_attrs({_SIZES: list(known.values())})
