"""Names the labels that end because an axis is listed, binned, split or merged.

`--slice 'x=[7,2,3]'` on a map leaves no affine, so the place on the map is left out by name.
`losses.py` names those that do follow the axes, but that the target's format cannot hold.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from tpose.axes.axis_map import AxisMap
from tpose.axes.names import axis_label
from tpose.core.errors import Warn, listing
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import SPACING
from tpose.core.placement import FRAME_LABELS, UNCALIBRATED, Placement
from tpose.metadata.protocol import AxisMaps, Change


def stranded(
    dataset: Dataset,
    axis_maps: AxisMaps,
    gone: Container[str],
    warn: Warn,
    among: Container[str] | None = None,
) -> set[str]:
    """The arrays with positions of their own that cannot follow, unless they are `gone` already."""
    found = {
        link.companion
        for link in dataset.relations.links
        if link.along and link.axis in (axis_map := axis_maps[link.array]).uneven_axes
        if link.companion not in gone and (among is None or link.companion in among)
        if link.along(axis_map.positions(dataset.arrays[link.array].shape)[link.axis]) is None
    }
    if found:
        warn(f"left out, since they cannot follow a list or a bin: {listing(sorted(found))}.")
    return found


def warn_of_ended_labels(change: Change, target: Dataset) -> None:
    """Name what a source's placement has, and the result's has not."""
    for path, info, axis_map in change.changed():
        _warn_of_regrouping(info, axis_map, change.warn)
        if info.placement and axis_map.uneven_axes:
            result = target.arrays[change.paths[path]].placement or Placement(0)
            axes = {
                n: axis_map.sources.index(n) for n in {*axis_map.uneven_axes} & {*axis_map.sources}
            }
            if ended := list(_ended(info, info.placement, result, axes)):
                of = f" of {path}" if len(change.axis_maps) > 1 else ""
                change.warn(
                    f"left out, since they cannot follow a list or a bin: {listing(ended)}{of}."
                )


def _ended(info: ArrayInfo, old: Placement, new: Placement, axes: dict[int, int]) -> Iterator[str]:
    """`axes` has the place in the result of each axis that is listed or binned."""
    kinds = dict.fromkeys(frame.kind for frame in old.frames if frame not in new.frames)
    yield from (FRAME_LABELS[kind] for kind in kinds if kind in FRAME_LABELS)
    for axis, place in axes.items():
        name = axis_label(info.names, axis)
        before = {each.label for each in old.lists if each.axis == axis}
        after = {each.label for each in new.lists if each.axis == place}
        yield from (f"the {each} at each position of {name}" for each in sorted(before - after))
        is_kept = after or (new.rows and new.along(place))
        if not is_kept and old.sampling(axis) not in (None, UNCALIBRATED):
            yield f"the spacing along {name}"


def _warn_of_regrouping(info: ArrayInfo, axis_map: AxisMap, warn: Warn) -> None:
    if not (info.geometry and axis_map.reshapes):
        return
    lengths = axis_map.selected_shape(info.shape)
    ended = [axis for axis in axis_map.regrouped_axes if lengths[axis] > 1]
    lost = [
        axis_label(info.names, axis)
        for axis in ended
        if info.geometry[axis] not in (None, UNCALIBRATED)
    ]
    if lost:
        is_scan = info.placement and info.placement.in_frame("anatomy")
        what = "the anatomical orientation, and " if is_scan else ""
        warn(
            f"{what}the spacing and the origin along {listing(lost)} end in a split or a merge; "
            f"{SPACING} gives the new axes sizes."
        )
