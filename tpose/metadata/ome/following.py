"""The metadata of every image in a store, once its levels have been cut and put in order."""

from __future__ import annotations

import contextlib

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Group, Node, parent
from tpose.core.placement import Placement, Sampling
from tpose.metadata.headers.fields import same_size
from tpose.metadata.ome import channels, multiscales
from tpose.metadata.ome.images import MALFORMED, entries_in, level_paths
from tpose.metadata.ome.multiscales import Entry
from tpose.metadata.ome.placement import calibrated, placed, placement_of, rescaled
from tpose.metadata.ome.pyramids import leaders
from tpose.metadata.protocol import Change

_AXES = "_ARRAY_DIMENSIONS"


def in_new_order(change: Change, target: Dataset) -> dict[str, Node]:
    """The groups and levels of the target whose metadata changes, with their new metadata."""
    version = change.zarr_version if change.format.has_json_attributes else None
    levels = _Levels(change, target)
    changed: dict[str, Node] = {}
    for name, node in target.nodes.items():
        if not isinstance(node, Group):
            continue
        metadata, others = multiscales.split(node.attrs)
        images: list[Entry] = []
        for entry in multiscales.entries(metadata):
            paths = level_paths(name, entry)
            first = target.arrays[paths[0]]
            if not images:
                source, axis_map = change.source.arrays[paths[0]], change.axis_maps[paths[0]]
                metadata = channels.followed(metadata, source, axis_map, change.warn)
            images.append(multiscales.reordered(entry, first.names))
            if any(map(levels.changes, paths)):
                whole = levels.of(levels.leader(paths[0]))
                images[-1] = placed(images[-1], list(map(levels.of, paths)), whole)
            if version and first.moved:
                multiscales.check_order(images[-1], first, paths[0])
            for path in paths:
                own = None if version else _outside_store(change, levels.of(path))
                changed[path] = replace(target.arrays[path], placement=own, is_level=True)
                changed |= _own_group(change, target, path)
        if images:
            metadata["multiscales"] = images
        if images and change.format.keeps_geometry:  # the levels now say what `multiscales` did
            lost = {key: metadata[key] for key in metadata.keys() - {"multiscales", "version"}}
            changed[name] = replace(node, attrs=others | lost)
        elif metadata:
            ours = multiscales.versioned(metadata, version or (3 if "ome" in node.attrs else 2))
            changed[name] = replace(node, attrs=others | ours)
    return changed


def _own_group(change: Change, target: Dataset, level: str) -> dict[str, Node]:
    """ngff-zarr puts each level into a group of its own, which lists the level's axes again."""
    path, names = parent(level), target.arrays[level].names
    group = target.nodes.get(path)
    if not (isinstance(group, Group) and _AXES in group.attrs and all(names)):
        return {}
    if multiscales.split(group.attrs)[0]:  # the image's own group, whose attributes are rewritten
        return {}
    change.settle(path, [_AXES])
    return {path: group.with_attrs({_AXES: list(names)})}


def is_respaced(change: Change) -> bool:
    """Whether `--spacing` has given any level other sizes than its image records."""
    arrays = change.source.arrays
    return any(own != arrays[path].placement for path, own in _recorded(change.source).items())


def _recorded(source: Dataset) -> dict[str, Placement | None]:
    """The placement of each level, as it was read."""
    found = {}
    for name, _, entry in entries_in(source):
        for path, level in zip(level_paths(name, entry), entry["datasets"], strict=True):
            found[path] = own = source.arrays[path].placement
            with contextlib.suppress(*MALFORMED):
                found[path] = placement_of(entry, level, own and replace(own, rows=()))
    return found


def _outside_store(change: Change, level: ArrayInfo) -> Placement | None:
    """A level's own placement in a target whose readers do not look at `multiscales`.

    HDF5 keeps that attribute as JSON text, so only the sizes in space are written a second time.
    """
    if change.format.keeps_geometry:
        return calibrated(level.placement)
    in_space = (each if each and each.is_length else None for each in level.geometry or ())
    return Placement.aligned(tuple(e and Sampling(abs(e.step), e.unit) for e in in_space))


class _Levels:
    """The levels of the target. `--spacing` has set the sizes of full levels alone."""

    def __init__(self, change: Change, target: Dataset) -> None:
        self._change, self._target, self._leaders = change, target, leaders(change.source)
        self._recorded = _recorded(change.source)

    def leader(self, path: str) -> str:
        return self._leaders.get(path, path)

    def changes(self, path: str) -> bool:
        """Whether more happens to a level than a permutation, which its own lists can follow."""
        axis_map, leader = self._change.axis_maps[path], self.leader(path)
        source = self._change.source.arrays
        is_negative = any(each and each.step < 0 for each in source[path].geometry or ())
        is_moved = source[leader].placement != self._recorded[leader]
        return axis_map.selects or axis_map.reshapes or is_negative or is_moved

    def of(self, path: str) -> ArrayInfo:
        info, leader = self._target.arrays[path], self.leader(path)
        if leader == path:
            return info
        full, placement = self._target.arrays[leader], info.placement or Placement(info.ndim)
        recorded = replace(self._change.source.arrays[leader], placement=self._recorded[leader])
        before = self._change.axis_maps[leader].apply(recorded).geometry or (None,) * full.ndim
        for name, old, new in zip(full.names, before, full.geometry or before, strict=True):
            if new and not same_size(new, old) and name in info.names:
                axis = info.names.index(name)
                placement = (
                    rescaled(placement, axis, old, new) if old else placement.resized(axis, new)
                )
        return replace(info, placement=placement)
