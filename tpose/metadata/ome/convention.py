"""OME-Zarr as a convention: whole images, new images, and levels that leave their image."""

from __future__ import annotations

import contextlib

from tpose.core.capabilities import Capabilities
from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import replace
from tpose.core.model import Dataset, Extra
from tpose.core.relations import Relations
from tpose.metadata.marks import asks_for_image
from tpose.metadata.ome import pyramids
from tpose.metadata.ome.channels import OF_ONE_SOURCE, Channels
from tpose.metadata.ome.following import in_new_order, is_respaced
from tpose.metadata.ome.images import (
    LEVEL,
    described_groups,
    from_text,
    images,
    is_image,
    with_names,
    xml_files,
)
from tpose.metadata.ome.levels import new_image, out_of_image
from tpose.metadata.ome.multiscales import entries, split
from tpose.metadata.ome.references import rewritten
from tpose.metadata.protocol import AxisMaps, Change, Convention, JoinedAxes
from tpose.storage.locations import Location


class OmeZarr(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        dataset = with_names(from_text(dataset))
        if not is_image(dataset):
            return dataset
        groups = {path: group.attrs for path, group in described_groups(dataset)}
        own = {path: attrs.keys() - split(attrs)[1].keys() for path, attrs in groups.items()}
        images = frozenset(path for path, attrs in groups.items() if entries(split(attrs)[0]))
        found = Relations(
            references=tuple((path, rewritten) for path in groups if own[path]),
            listing_axes=images,
            in_placements=frozenset((path, key) for path in images for key in own[path]),
        )
        with contextlib.suppress(TposeError):  # `follow` says what is wrong
            found |= pyramids.relations(dataset)
        return dataset.related(found)

    def join(self, first: Dataset, axes: JoinedAxes) -> Channels:
        list(images(first))  # metadata that we cannot use would be wrong for the whole
        return Channels(first, axes)

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        return pyramids.left_out(dataset, axis_maps, warn)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups:
            if path_in_new_image(change.source, change.format, change.location):
                return new_image(change, target)
            return out_of_image(change, target)
        if not is_image(target):
            return target
        for path, group in described_groups(target):
            change.settle(path, group.attrs.keys() - split(group.attrs)[1].keys())
        try:
            list(images(change.source))
        except TposeError:
            if _is_copy(change, target):  # metadata that we cannot use stays as true as it was
                return target
            raise
        return _without_stale_xml(change, target.updated(in_new_order(change, target)))


def _without_stale_xml(change: Change, target: Dataset) -> Dataset:
    """Bio-Formats would believe the sizes in the XML, and not those of the arrays."""
    files = xml_files(target)
    is_joined = any(target.nodes[name] == Extra(OF_ONE_SOURCE) for name in files)
    if not files or not (is_joined or any(change.changed()) or is_respaced(change)):
        return target
    for name in files:
        change.warn(f"{name} is left out, since its OME-XML gives the source's axes and sizes.")
    return replace(target, nodes={k: v for k, v in target.nodes.items() if k not in files})


def _is_copy(change: Change, target: Dataset) -> bool:
    """Whether a job changes only how the arrays are stored, and not the version of Zarr."""
    has_sizes = any(info.placement for info in target.arrays.values())
    is_same_version = (
        not change.format.has_json_attributes or change.zarr_version == change.source.version
    )
    return is_same_version and not has_sizes and not any(change.changed())


def path_in_new_image(source: Dataset, file_format: Capabilities, target: Location) -> str | None:
    """Where the one array goes, if the target's name asks for an image around it."""
    return LEVEL if asks_for_image(file_format, target) and not is_image(source) else None
