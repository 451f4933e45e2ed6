"""One array on its way into a new OME-Zarr image, or out of the image that it was a level of."""

from __future__ import annotations

from dataclasses import replace

from tpose.core.geometry import Geometry
from tpose.core.model import ArrayInfo, Dataset, Group, Names, Placeholder
from tpose.core.options import SPACING
from tpose.core.placement import Placement
from tpose.metadata.imaging import CHANNELS, Kind, axis_kinds
from tpose.metadata.nifti.fields import NiftiHeader
from tpose.metadata.ome import channels
from tpose.metadata.ome.images import LEVEL, MALFORMED, image_around
from tpose.metadata.ome.multiscales import (
    check_order,
    reordered,
    target_names,
    versioned,
)
from tpose.metadata.ome.placement import UNCALIBRATED, geometry_of, placed
from tpose.metadata.protocol import Change
from tpose.metadata.voxel_sizes import with_recorded_sizes

_MOST_SPACE_AXES = 3


def new_image(change: Change, target: Dataset) -> Dataset:
    """An image of one level. A level of another image brings its axes and its channels."""
    ((path, axis_map),) = change.axis_maps.items()
    info, source = target.arrays[LEVEL], change.source.arrays[path]
    metadata = image_around(change.source, info)
    known = [axis["name"] for axis in metadata["multiscales"][0]["axes"]] if metadata else []
    info = replace(info, names=_names(info, known))
    if metadata and set(known) <= set(source.names):
        entry = reordered(metadata["multiscales"][0], info.names)
        metadata = channels.followed(metadata, source, axis_map, change.warn)
    else:
        info = with_recorded_sizes(change, path, info)
        entry = {"name": "image", "axes": _axes(info), "datasets": [{"path": LEVEL}]}
        metadata, info = channels.as_omero(info)
    named = zip(axis_map.follow(source.names, None), target.arrays[LEVEL].names, strict=True)
    check_order(entry, info, path, tuple(old if old == new else None for old, new in named))
    geometry: Geometry = info.geometry or (None,) * info.ndim
    pairs = zip(entry["axes"], geometry, strict=True)
    if unknown := [
        axis["name"] for axis, size in pairs if axis.get("type") == "space" and not size
    ]:
        change.warn(
            f"the pixel sizes along {', '.join(unknown)} are unknown, and are recorded as 1; "
            f"{SPACING} gives them."
        )
    if (header := NiftiHeader.find(source)) and header.is_turned and not known:
        change.warn(
            "OME-Zarr measures each axis along its own direction; the rotation or mirroring of "
            "the scan is kept only in the nifti_* attributes."
        )
    metadata = metadata | {"multiscales": [placed(entry, [geometry])]}
    level = replace(info, placement=None, nested_keys=True)
    return replace(
        target, nodes={"": Group(versioned(metadata, change.zarr_version)), LEVEL: level}
    )


def _names(info: ArrayInfo, known: list[str]) -> Names:
    """Axis names that viewers know. The axis `s` becomes `c`, and one unnamed axis `z` or `t`."""
    names = list(target_names(info.names, known))
    if "s" in names and "c" not in names and "s" not in known:
        names[names.index("s")] = "c"
    unknown = [n for n, name in enumerate(info.names) if not name or isinstance(name, Placeholder)]
    if len(unknown) == 1 and {"y", "x"} <= set(names):
        before_channels = "c" in names[unknown[0] :] and names[-1] != "c"
        names[unknown[0]] = "t" if "z" in names or before_channels else "z"
    return tuple(names)


def _axes(info: ArrayInfo) -> list[dict[str, str]]:
    """Each axis with its type. Beside z, y and x, no other axis can be one of space."""
    kinds, axes = axis_kinds(info), []
    is_crowded = kinds.count(Kind.SPACE) > _MOST_SPACE_AXES
    for name, kind in zip(info.names, kinds, strict=True):
        is_typed = kind in (Kind.TIME, Kind.CHANNEL) or (
            kind is Kind.SPACE and (name in ("z", "y", "x") or not is_crowded)
        )
        axes.append({"name": name or ""} | ({"type": kind.value} if is_typed else {}))
    return axes


def out_of_image(change: Change, target: Dataset) -> Dataset:
    """A level that leaves its image takes its geometry along, and its channels as an attribute."""
    ((path, axis_map),) = change.axis_maps.items()
    level, name = change.source.arrays[path], change.paths[path]
    if (metadata := image_around(change.source, level)) is None:
        return target
    info, entry = target.arrays[name], metadata["multiscales"][0]
    if change.in_place:
        return target.updated({name: replace(info, placement=None)})
    try:
        geometry_of(entry, entry["datasets"][0])
    except MALFORMED:
        change.warn("the transformations of the image cannot be read, and are left out.")
    if info.geometry and level.geometry:
        pairs = zip(info.geometry, axis_map.follow(level.geometry, None), strict=True)
        geometry = tuple(None if before == UNCALIBRATED else now for now, before in pairs)
        info = replace(info, placement=Placement.aligned(geometry))
    table = channels.as_table(channels.followed(metadata, level, axis_map, change.warn), info)
    if table and CHANNELS not in info.attrs:
        change.settle(path, [CHANNELS])
        info = replace(info, attrs={**info.attrs, CHANNELS: table.attribute})
    return target.updated({name: info})
