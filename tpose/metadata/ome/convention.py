"""OME-Zarr as a convention: whole images, new images, and levels that leave their image."""

from __future__ import annotations

from collections.abc import Container

from tpose.core.capabilities import Capabilities
from tpose.core.errors import Warn
from tpose.core.model import Dataset
from tpose.metadata.ome import pyramids
from tpose.metadata.ome.channels import Channels
from tpose.metadata.ome.following import in_new_order
from tpose.metadata.ome.images import (
    LEVEL,
    check_xml,
    described_groups,
    is_image,
    label_levels,
    trimmed,
    with_names,
)
from tpose.metadata.ome.levels import new_image, out_of_image
from tpose.metadata.ome.multiscales import entries, split
from tpose.metadata.protocol import AxisMaps, Change, Convention, JoinedAxes
from tpose.storage.locations import Location


class OmeZarr(Convention):
    def with_names(self, dataset: Dataset) -> Dataset:
        return with_names(dataset)

    def constant_along(self, dataset: Dataset, axes: JoinedAxes) -> set[str]:
        """A label image of length 1 along an axis holds for all of that axis."""
        lengths = {n: dataset.arrays[n].shape[axis] for n, axis in axes.items() if axis is not None}
        own = label_levels(dataset) & lengths.keys()
        longest = max((length for name, length in lengths.items() if name not in own), default=1)
        return {name for name in own if lengths[name] == 1 < longest}

    def joined_metadata(self, first: Dataset, axes: JoinedAxes) -> Channels:
        return Channels(first, axes)

    def path_in_new_target(
        self, source: Dataset, file_format: Capabilities, target: Location
    ) -> str | None:
        asked = (
            target.path.lower().endswith(".ome.zarr") and file_format.is_folder and not target.name
        )
        return LEVEL if asked and not is_image(source) else None

    def trimmed(self, dataset: Dataset) -> Dataset:
        return trimmed(dataset)

    def cut_followers(self, dataset: Dataset) -> set[str]:
        return set(pyramids.leaders(dataset))

    def with_companion_cuts(self, dataset: Dataset, selections: AxisMaps) -> AxisMaps:
        return pyramids.with_companion_cuts(dataset, selections)

    def followers(self, dataset: Dataset) -> set[str]:
        return set(pyramids.leaders(dataset, selected=True))

    def with_companions(
        self, dataset: Dataset, axis_maps: AxisMaps, ruled: Container[str]
    ) -> AxisMaps:
        return pyramids.with_one_order(dataset, axis_maps)

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        return pyramids.left_out(dataset, axis_maps, warn)

    def carried(self, dataset: Dataset) -> set[tuple[str, str]]:
        keys: set[tuple[str, str]] = set()
        for path, group in described_groups(dataset):
            metadata, others = split(group.attrs)
            if entries(metadata):
                keys |= {(path, key) for key in group.attrs if key not in others}
        return keys

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups:
            if self.path_in_new_target(change.source, change.format, change.location):
                return new_image(change, target)
            return out_of_image(change, target)
        if not is_image(target):
            return target
        for path, group in described_groups(target):
            change.settle(path, group.attrs.keys() - split(group.attrs)[1].keys())
        if change.format.is_folder:
            check_xml(target, change.warn)
        return target.updated(in_new_order(change, target))

    def describes_axes(self, group: Dataset) -> bool:
        return is_image(group)
