"""Keeps a label from staying as it was under a list of positions or a bin.

`--slice 'x=[7,2,3]'` on a map leaves no affine, so the place on the map is left out by name. A
convention that knows no lists loses its attributes in the same way, until it sets `follows_lists`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from tpose.core.errors import Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, ancestors
from tpose.core.placement import FRAME_LABELS, UNCALIBRATED, Placement
from tpose.metadata.protocol import AxisMaps, Change, Convention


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
        name = info.names[axis] or f"axis {axis}"
        before = {each.name for each in old.lists if each.axis == axis}
        after = {each.name for each in new.lists if each.axis == place}
        for each in sorted(before - after):
            from tpose.metadata.imaging import CHANNEL_NAMES

            what = "channel name" if each == CHANNEL_NAMES else each
            yield f"the {what} at each position of {name}"
        is_kept = after or (new.rows and new.along(place))
        if not is_kept and old.sampling(axis) not in (None, UNCALIBRATED):
            yield f"the spacing along {name}"


def followed_safely(convention: Convention, change: Change, target: Dataset) -> Dataset:
    """The convention's `follow`, without the attributes that it may have left false."""
    uneven = [path for path, axis_map in change.axis_maps.items() if axis_map.uneven_axes]
    if convention.follows_lists or not uneven:
        return convention.follow(change, target)
    before = set(change.settled)
    target = convention.follow(change, target)
    holders = {holder for path in uneven for holder in (path, *ancestors(path))}
    changed: dict[str, Node] = {}
    for holder in sorted(holders):
        keys = {key for path, key in change.settled - before if path == holder}
        node = target.nodes.get(path := change.paths.get(holder, holder))
        if node is None or isinstance(node, Extra):
            continue
        if lost := [key for key in node.attrs if key in keys or None in keys]:
            change.warn(f"left out, since they cannot follow a list or a bin: {listing(lost)}.")
            changed[path] = replace(
                node, attrs={k: v for k, v in node.attrs.items() if k not in lost}
            )
    return target.updated(changed)
