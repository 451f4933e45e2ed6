"""The metadata of every image in a store, once its levels have been cut and put in order."""

from __future__ import annotations

from dataclasses import replace

from tpose.core.geometry import Geometry, Sampling
from tpose.core.model import Dataset, Group, Node
from tpose.core.placement import Placement
from tpose.metadata.ome import channels, multiscales
from tpose.metadata.ome.images import MALFORMED, level_paths
from tpose.metadata.ome.multiscales import Entry
from tpose.metadata.ome.placement import UNCALIBRATED, geometry_of, placed, rescaled
from tpose.metadata.ome.pyramids import leaders
from tpose.metadata.protocol import Change


def in_new_order(change: Change, target: Dataset) -> dict[str, Node]:
    """The groups and levels of the target whose metadata changes, with their new metadata."""
    version = change.zarr_version if change.format.is_folder else None
    geometry = _Geometries(change, target)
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
            if any(map(geometry.changes, paths)):
                images[-1] = placed(images[-1], list(map(geometry.of, paths)))
            if version and first.moved:
                multiscales.check_order(images[-1], first, paths[0])
            for path in paths:
                own = None if version else _outside_store(change, geometry.of(path))
                changed[path] = replace(
                    target.arrays[path], placement=Placement.aligned(own), nested_keys=True
                )
        if images:
            metadata["multiscales"] = images
        if images and change.format.keeps_geometry:  # the levels now say what `multiscales` did
            lost = {key: metadata[key] for key in metadata.keys() - {"multiscales", "version"}}
            changed[name] = replace(node, attrs=others | lost)
        elif metadata:
            ours = multiscales.versioned(metadata, version or target.version or 3)
            changed[name] = replace(node, attrs=others | ours)
    return changed


def _outside_store(change: Change, geometry: Geometry) -> Geometry | None:
    """A level's own geometry in a target whose readers do not look at `multiscales`.

    HDF5 keeps that attribute as JSON text, so only the sizes in space are written a second time.
    """
    kept = tuple(None if each == UNCALIBRATED else each for each in geometry)
    if not change.format.keeps_geometry:
        in_space = (each if each and each.is_length else None for each in kept)
        kept = tuple(Sampling(abs(each.step), each.unit) if each else None for each in in_space)
    return kept if any(kept) else None


class _Geometries:
    """The geometry of each level of the target. `--spacing` has set that of full levels alone."""

    def __init__(self, change: Change, target: Dataset) -> None:
        self._change, self._target, self._leaders = change, target, leaders(change.source)
        self._recorded: dict[str, Geometry | None] = {}
        for name, node in change.source.nodes.items():
            metadata = multiscales.split(node.attrs)[0] if isinstance(node, Group) else {}
            for entry in multiscales.entries(metadata):
                for path, level in zip(level_paths(name, entry), entry["datasets"], strict=True):
                    try:
                        self._recorded[path] = geometry_of(entry, level)
                    except MALFORMED:
                        self._recorded[path] = None

    def changes(self, path: str) -> bool:
        """Whether more happens to a level than a permutation, which its own lists can follow."""
        axis_map, leader = self._change.axis_maps[path], self._leaders.get(path, path)
        is_respaced = self._change.source.arrays[leader].geometry != self._recorded[leader]
        return axis_map.selects or axis_map.reshapes or is_respaced

    def of(self, path: str) -> Geometry:
        info, leader = self._target.arrays[path], self._leaders.get(path, path)
        geometry = list(info.geometry or (None,) * info.ndim)
        if leader == path:
            return tuple(geometry)
        full = self._target.arrays[leader]
        recorded = replace(
            self._change.source.arrays[leader], placement=Placement.aligned(self._recorded[leader])
        )
        before = self._change.axis_maps[leader].apply(recorded).geometry or (None,) * full.ndim
        for name, old, new in zip(full.names, before, full.geometry or before, strict=True):
            if new and new != old and name in info.names:
                own = geometry[axis := info.names.index(name)]
                geometry[axis] = rescaled(own, old, new) if own and old else new
        return tuple(geometry)
