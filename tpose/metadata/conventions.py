"""The conventions by which programs describe axes in their metadata.

A new convention is one module with a `Convention` (see `protocol.py`), and one entry in
`CONVENTIONS`. The functions here ask every convention in turn, so no other code names one.
"""

from __future__ import annotations

from collections.abc import Container

from tpose.core.capabilities import Capabilities
from tpose.core.errors import Warn
from tpose.core.model import ArrayInfo, Dataset
from tpose.metadata.axis_attributes import AxisAttributes
from tpose.metadata.cf.convention import CF
from tpose.metadata.data_exchange import DataExchange
from tpose.metadata.envi.convention import Envi
from tpose.metadata.fits.convention import Fits
from tpose.metadata.geotiff import GeoTiff
from tpose.metadata.headers.geometry import HeaderGeometry
from tpose.metadata.hyperspy import HyperSpy
from tpose.metadata.mrc.convention import Mrc
from tpose.metadata.nexus.convention import NeXus
from tpose.metadata.nifti.convention import Nifti
from tpose.metadata.ome.convention import OmeZarr
from tpose.metadata.protocol import (
    AxisLink,
    AxisMaps,
    Change,
    Convention,
    JoinedAxes,
    JoinedMetadata,
)
from tpose.metadata.records import Records
from tpose.metadata.unknown.clues import Permuted
from tpose.metadata.unknown.clues import describes_axes as describes
from tpose.metadata.unknown.convention import Unknown, suspects_around
from tpose.metadata.voxel_sizes import VoxelSizes
from tpose.storage.locations import Location

# `HeaderGeometry` may take away a geometry, so it comes after the conventions that use one.
# `Unknown` is last, because it warns of whatever the others have left.
CONVENTIONS: tuple[Convention, ...] = (
    CF(),
    NeXus(),
    Records(),
    GeoTiff(),
    Nifti(),
    Mrc(),
    Fits(),
    Envi(),
    OmeZarr(),
    HeaderGeometry(),
    HyperSpy(),
    DataExchange(),
    AxisAttributes(),
    VoxelSizes(),
    Unknown(),
)


def with_names(dataset: Dataset) -> Dataset:
    """The dataset with the axis names that are recorded outside its arrays."""
    for convention in CONVENTIONS:
        dataset = convention.with_names(dataset)
    return dataset


def constant_along(dataset: Dataset, axes: JoinedAxes) -> set[str]:
    """The arrays that have the joined axis, but hold for all of it and are written once."""
    return {path for each in CONVENTIONS for path in each.constant_along(dataset, axes)}


def joined_metadata(first: Dataset, axes: JoinedAxes) -> list[JoinedMetadata]:
    """A collector for each kind of metadata that grows in a join."""
    return [found for each in CONVENTIONS if (found := each.joined_metadata(first, axes))]


def coordinates(dataset: Dataset) -> set[str]:
    """The arrays that only describe other arrays."""
    return {path for each in CONVENTIONS for path in each.coordinates(dataset)}


def with_needed(dataset: Dataset, paths: set[str]) -> set[str]:
    """These nodes, and all that they need in order to be understood."""
    while more := {path for each in CONVENTIONS for path in each.needed(dataset, paths)} - paths:
        paths = paths | more
    return paths


def path_in_new_target(source: Dataset, file_format: Capabilities, target: Location) -> str | None:
    """Where the one array goes, if the target's name asks for a convention around it."""
    paths = (each.path_in_new_target(source, file_format, target) for each in CONVENTIONS)
    return next((path for path in paths if path is not None), None)


def trimmed(dataset: Dataset) -> Dataset:
    """The dataset without references to nodes that were left out."""
    for convention in CONVENTIONS:
        dataset = convention.trimmed(dataset)
    return dataset


def axis_links(dataset: Dataset) -> list[AxisLink]:
    """The axes that different arrays share, and that are therefore cut together."""
    return [link for each in CONVENTIONS for link in each.axis_links(dataset)]


def cut_followers(dataset: Dataset) -> set[str]:
    """The arrays that a cut passes over, because they take theirs from another array."""
    return {path for each in CONVENTIONS for path in each.cut_followers(dataset)}


def with_companion_cuts(dataset: Dataset, selections: AxisMaps) -> AxisMaps:
    """The selections, with those of the `cut_followers`."""
    for convention in CONVENTIONS:
        selections = convention.with_companion_cuts(dataset, selections)
    return selections


def pinned(dataset: Dataset) -> set[str]:
    """The arrays whose last axis stays last, unless a `--rule` names the array."""
    return {path for each in CONVENTIONS for path in each.pinned(dataset)}


def followers(dataset: Dataset) -> set[str]:
    """The arrays that `--axes` passes over, because they take another array's order."""
    return {path for each in CONVENTIONS for path in each.followers(dataset)}


def with_companions(dataset: Dataset, axis_maps: AxisMaps, ruled: Container[str]) -> AxisMaps:
    """Add maps for the arrays that must match the others. `--rule` named those in `ruled`."""
    for convention in CONVENTIONS:
        axis_maps = convention.with_companions(dataset, axis_maps, ruled)
    return axis_maps


def left_out(dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
    """The arrays that cannot follow a cut or a reshape. A warning names them."""
    return {path for each in CONVENTIONS for path in each.left_out(dataset, axis_maps, warn)}


def carried(dataset: Dataset) -> set[tuple[str, str]]:
    """The attributes of groups, as (path, name), that an array's geometry stands in for."""
    return {key for each in CONVENTIONS for key in each.carried(dataset)}


def follow(change: Change, target: Dataset) -> Dataset:
    """The target with its metadata in the new order of axes. A warning names what cannot follow."""
    for convention in CONVENTIONS:
        target = convention.follow(change, target)
    return target


def describes_axes(group: Dataset) -> bool:
    """Whether a group describes its arrays' axes, so that none can be replaced alone."""
    return any(each.describes_axes(group) for each in CONVENTIONS)


def left_stale(group: Dataset, name: str) -> list[str]:
    """What in a group seems to describe the axes of its array `name`, which is being replaced."""
    return suspects_around(group, name) if name in group.arrays else []


def own_suspects(info: ArrayInfo) -> list[str]:
    """The attributes of an array that seem to describe its axes."""
    array = Permuted.of(info, None)
    return [key for key, value in info.attrs.items() if describes(key, value, array, own=True)]
