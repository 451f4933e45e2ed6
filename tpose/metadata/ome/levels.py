"""One array on its way into a new OME-Zarr image, or out of the image that it was a level of."""

from __future__ import annotations

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Group, Names
from tpose.core.options import SPACING
from tpose.metadata.imaging import CHANNELS, Kind, axis_kinds, lower_names
from tpose.metadata.ome import channels
from tpose.metadata.ome.images import LEVEL, MALFORMED, image_around
from tpose.metadata.ome.multiscales import (
    SPACE,
    check_order,
    reordered,
    target_names,
    versioned,
)
from tpose.metadata.ome.placement import calibrated, geometry_of, is_oblique, placed
from tpose.metadata.protocol import Change
from tpose.metadata.voxel_sizes import with_recorded_sizes

_MOST_SPACE_AXES = 3


def new_image(change: Change, target: Dataset) -> Dataset:
    """An image of one level. A level of another image brings its axes and its channels."""
    ((path, axis_map),) = change.axis_maps.items()
    info, source = target.arrays[LEVEL], change.source.arrays[path]
    metadata = image_around(info)
    known = [axis["name"] for axis in metadata["multiscales"][0]["axes"]] if metadata else []
    if metadata and set(known) <= set(source.names):
        info = replace(info, names=_names(info, known))
        entry = reordered(metadata["multiscales"][0], info.names)
        metadata = channels.followed(metadata, source, axis_map, change.warn)
    else:
        info = with_recorded_sizes(change, path, info)
        axes = new_axes(info)
        info = replace(info, names=tuple(axis["name"] or None for axis in axes))
        entry = {"name": "image", "axes": axes, "datasets": [{"path": LEVEL}]}
        metadata, info = channels.as_omero(info)
    named = zip(axis_map.follow(source.names, None), target.arrays[LEVEL].names, strict=True)
    typed = tuple(old if old == new else None for old, new in named)
    check_order(entry, info, path, source.names, typed)
    pairs = zip(entry["axes"], info.samplings, strict=True)
    if unknown := [
        axis["name"] for axis, size in pairs if axis.get("type") == "space" and not size
    ]:
        change.warn(
            f"the pixel sizes along {', '.join(unknown)} are unknown, and are recorded as 1; "
            f"{SPACING} gives them."
        )
    if info.placement and is_oblique(info.placement) and not known:
        change.warn(
            "the scan is oblique, which OME-Zarr cannot say, so its axes get no anatomical "
            "orientation; the affine is kept in the nifti_* attributes."
        )
    metadata = metadata | {"multiscales": [placed(entry, [info])]}
    level = replace(info, placement=None, is_level=True)
    return replace(
        target, nodes={"": Group(versioned(metadata, change.zarr_version)), LEVEL: level}
    )


def _names(info: ArrayInfo, known: list[str]) -> Names:
    """Axis names that viewers know. The axis `s` becomes `c`, and one unnamed axis `z` or `t`.

    Axes of space, such as a scan's i, j and k, take what is left of z, y and x, in that order.
    """
    names = list(target_names(info.names, known))
    space = [axis for axis, kind in enumerate(axis_kinds(info)) if kind is Kind.SPACE]
    if len(space) <= _MOST_SPACE_AXES:
        free = [name for name in SPACE if name not in names]
        for axis in reversed(space):
            if names[axis] not in (*SPACE, *known) and free:
                names[axis] = free.pop(0)
    if "s" in names and "c" not in names and "s" not in known:
        names[names.index("s")] = "c"
    unknown = [n for n, name in enumerate(names) if n not in space and not lower_names(info)[n]]
    if len(unknown) == 1 and {"y", "x"} <= set(names):
        before_channels = "c" in names[unknown[0] :] and names[-1] != "c"
        names[unknown[0]] = "t" if "z" in names or before_channels else "z"
    return tuple(names)


def new_axes(info: ArrayInfo) -> list[dict[str, str]]:
    """Each axis with its name and type. Beside z, y and x, no other axis can be one of space."""
    info = replace(info, names=_names(info, []))
    axes = []
    for name, kind in zip(info.names, axis_kinds(info), strict=True):
        is_typed = kind in (Kind.TIME, Kind.CHANNEL) or (kind is Kind.SPACE and name in SPACE)
        axes.append({"name": name or ""} | ({"type": kind.value} if is_typed else {}))
    return axes


def out_of_image(change: Change, target: Dataset) -> Dataset:
    """A level that leaves its image takes its geometry along, and its channels as an attribute."""
    ((path, axis_map),) = change.axis_maps.items()
    level, name = change.source.arrays[path], change.paths[path]
    if (metadata := image_around(level)) is None:
        return target
    info, entry = target.arrays[name], metadata["multiscales"][0]
    if change.in_place:
        return target.updated({name: replace(info, placement=None)})
    try:
        geometry_of(entry, entry["datasets"][0])
    except MALFORMED:
        change.warn("the transformations of the image cannot be read, and are left out.")
    info = replace(info, placement=calibrated(info.placement))
    table = channels.as_table(channels.followed(metadata, level, axis_map, change.warn), info)
    if table and CHANNELS not in info.attrs:
        change.settle(path, [CHANNELS])
        info = info.with_attrs({CHANNELS: table.attribute})
    return target.updated({name: info})
