"""The conventions by which programs describe axes in their metadata.

A new convention is one module with a `Convention` (see `protocol.py`), and one entry in
`CONVENTIONS`. The functions here ask every convention in turn, so no other code names one.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from tpose.core.box import Array
from tpose.core.errors import Warn
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.relations import Relations, Taken
from tpose.core.renaming import Renaming
from tpose.metadata import uneven
from tpose.metadata.axis_attributes import AxisAttributes
from tpose.metadata.bins import Bins
from tpose.metadata.cf.convention import CF
from tpose.metadata.coordinates import with_coordinates
from tpose.metadata.data_exchange import DataExchange
from tpose.metadata.envi.convention import Envi
from tpose.metadata.fits.convention import Fits
from tpose.metadata.geotiff.convention import GeoTiff
from tpose.metadata.hyperspy import HyperSpy
from tpose.metadata.maps.cf import GridMappings
from tpose.metadata.mrc.convention import Mrc
from tpose.metadata.nexus.convention import NeXus
from tpose.metadata.nifti.convention import Nifti
from tpose.metadata.ome.convention import OmeZarr
from tpose.metadata.protocol import (
    AxisMaps,
    Change,
    Convention,
    JoinedAxes,
    JoinedMetadata,
)
from tpose.metadata.records import Records
from tpose.metadata.sidecars.convention import Sidecars
from tpose.metadata.unknown.clues import Permuted
from tpose.metadata.unknown.clues import describes_axes as describes
from tpose.metadata.unknown.convention import Unknown, suspects_around
from tpose.metadata.voxel_sizes import VoxelSizes

# `Unknown` is last, because it warns of whatever the others have left.
CONVENTIONS: tuple[Convention, ...] = (
    Bins(),
    CF(),
    NeXus(),
    Records(),
    GeoTiff(),
    Sidecars(),
    Nifti(),
    Mrc(),
    Fits(),
    Envi(),
    OmeZarr(),
    GridMappings(),
    HyperSpy(),
    DataExchange(),
    AxisAttributes(),
    VoxelSizes(),
    Unknown(),
)


def read(dataset: Dataset) -> Dataset:
    """The dataset with the axis names, placements, quantities and relations that it records."""
    dataset = replace(dataset, relations=Relations())
    for convention in CONVENTIONS:
        dataset = convention.read(dataset)
    return dataset


def unpacked(info: ArrayInfo) -> ArrayInfo:
    """An array that has been unpacked, without what any header says about its packed items."""
    for convention in CONVENTIONS:
        info = convention.unpacked(info)
    return info


def read_again(dataset: Dataset) -> Dataset:
    """`read`, for a dataset that has changed. The attributes cannot undo what a join has done."""
    found = read(dataset)
    if not dataset.is_joined:
        return found
    restored: dict[str, Node] = {
        path: replace(info, placement=old.placement, quantity=old.quantity or info.quantity)
        for path, info in found.arrays.items()
        if (old := dataset.arrays.get(path))
    }
    return found.updated(restored)


def only(dataset: Dataset, kept: Container[str]) -> Dataset:
    """These nodes of a dataset that has been `read`, with no references to any others."""
    left = Renaming(dataset, {path: path for path in dataset.nodes if path in kept}).result()
    return dataset if left is dataset else read_again(left)


def join(first: Dataset, axes: JoinedAxes) -> list[JoinedMetadata]:
    """A collector for each kind of metadata that grows in a join."""
    return [found for each in CONVENTIONS if (found := each.join(first, axes))]


def implied_cuts(
    dataset: Dataset, selections: AxisMaps, read: Callable[[str], Array]
) -> list[tuple[str, int, Taken]]:
    """The further cuts that these selections imply, each as an array, an axis and positions."""
    return [cut for each in CONVENTIONS for cut in each.implied_cuts(dataset, selections, read)]


def left_out(dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
    """The arrays that cannot follow a cut or a reshape. A warning names them."""
    gone = {path for each in CONVENTIONS for path in each.left_out(dataset, axis_maps, warn)}
    return gone | uneven.stranded(dataset, axis_maps, gone, warn)


def follow(change: Change, target: Dataset) -> Dataset:
    """The target with its metadata in the new order of axes. A warning names what cannot follow."""
    placements = ((path, target.arrays[change.paths[path]].placement) for path in change.axis_maps)
    intended = {path: placement for path, placement in placements if placement}
    uneven.warn_of_ended_labels(change, target)
    for convention in CONVENTIONS:
        target = uneven.followed_safely(convention, change, target)
    return with_coordinates(change, intended, target, read)


def describes_axes(group: Dataset) -> bool:
    """Whether a group describes its arrays' axes, so that none can be replaced alone."""
    return "" in read(group).relations.listing_axes


def left_stale(group: Dataset, name: str) -> list[str]:
    """What in a group seems to describe the axes of its array `name`, which is being replaced."""
    return suspects_around(group, name) if name in group.arrays else []


def own_suspects(info: ArrayInfo) -> list[str]:
    """The attributes of an array that seem to describe its axes."""
    array = Permuted.of(info, None)
    return [key for key, value in info.attrs.items() if describes(key, value, array, own=True)]
