"""What tpose asks of a metadata convention.

A convention is a way in which programs describe axes beside the values, such as CF's coordinates
or OME-Zarr's `multiscales`. Every method has a default that does nothing, so a convention
overrides only what concerns it. Each method is called for any dataset, and finds out for itself
whether the dataset uses the convention.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import field
from typing import Any, NamedTuple, Protocol

from tpose.axes.axis_map import AxisMap
from tpose.core.capabilities import Capabilities
from tpose.core.errors import Warn
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset
from tpose.storage.locations import Location

AxisMaps = Mapping[str, AxisMap]
"""What happens to the axes of each array, by the array's path in the source."""

JoinedAxes = Mapping[str, int | None]
"""The axis along which each array is joined. None stands for a new first axis."""


class AxisLink(NamedTuple):
    """Says that an axis of `array` is an axis of `companion` too, and has the same length there.

    A cut by number is meant for `array`, and reaches `companion` through the link.
    """

    array: str
    axis: int
    companion: str
    companion_axis: int = 0
    is_coordinate: bool = True  # whether the companion has one axis, and gives its positions values


@frozen
class Change:
    """What a job does to a source. The conventions take turns to make their metadata follow."""

    source: Dataset
    axis_maps: AxisMaps  # for every array that goes to the target
    paths: dict[str, str]  # where each of those arrays goes; a convention may move one elsewhere
    keeps_groups: bool  # False if one array leaves the groups around it behind
    in_place: bool  # whether the target has the very name of the source
    format: Capabilities  # the target's
    location: Location  # the target's
    zarr_version: int  # of the target, if the target is a store
    warn: Warn
    # The least and the greatest value that the job takes from a coordinate, unpacked, if known.
    extremes: Callable[[str], tuple[Any, Any] | None] = lambda _path: None
    # The attributes, as (source path, name), that a convention has updated, warned about, or
    # knows not to depend on the order of axes. The name None stands for a whole node.
    settled: set[tuple[str, str | None]] = field(default_factory=set)

    def settle(self, path: str, names: Iterable[str | None]) -> None:
        """Keep later conventions away from these attributes of a node of the source."""
        self.settled.update((path, name) for name in names)

    def moved(self) -> Iterator[tuple[str, ArrayInfo, AxisMap]]:
        """Each array whose axes are reordered, split, merged or dropped, as the source has it."""
        return (each for each in self.changed() if each[2].moves)

    def changed(self) -> Iterator[tuple[str, ArrayInfo, AxisMap]]:
        """Each array that is moved, cut or flipped, as the source has it."""
        for path, axis_map in self.axis_maps.items():
            if axis_map.changes:
                yield path, self.source.arrays[path], axis_map


class JoinedMetadata(Protocol):
    """Metadata that grows when sources are joined, such as a list of channels."""

    def add(self, dataset: Dataset) -> None:
        """Take the next source's part."""

    def hidden(self, dataset: Dataset) -> Dataset:
        """A source without this metadata, so that the rest can be compared with other sources."""

    def joined(self, first: Dataset) -> Dataset:
        """The first source, with the metadata of all."""


class Convention(Protocol):
    """The methods are in the order in which a job calls them."""

    def with_names(self, dataset: Dataset) -> Dataset:
        """The dataset with the axis names that this convention records outside the arrays."""
        return dataset

    def constant_along(self, dataset: Dataset, axes: JoinedAxes) -> set[str]:
        """The arrays that have the joined axis, but hold for all of it and are written once."""
        return set()

    def joined_metadata(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        """A collector for the metadata that grows in a join, if there is any."""
        return None

    def coordinates(self, dataset: Dataset) -> set[str]:
        """The arrays that only describe other arrays."""
        return set()

    def needed(self, dataset: Dataset, paths: set[str]) -> set[str]:
        """The nodes that `--extract` must bring along with these."""
        return set()

    def path_in_new_target(
        self, source: Dataset, file_format: Capabilities, target: Location
    ) -> str | None:
        """Where the one array goes, if the target's name asks for this convention around it."""
        return None

    def trimmed(self, dataset: Dataset) -> Dataset:
        """The dataset without references to nodes that were left out."""
        return dataset

    def axis_links(self, dataset: Dataset) -> Iterable[AxisLink]:
        """The axes that different arrays share, other than by name alone. They are cut together."""
        return ()

    def cut_followers(self, dataset: Dataset) -> set[str]:
        """The arrays that `--slice`, `--range` and `--flip` pass over, such as smaller levels."""
        return set()

    def with_companion_cuts(self, dataset: Dataset, selections: AxisMaps) -> AxisMaps:
        """The selections (see `AxisMap.selecting`), with those of the `cut_followers`."""
        return selections

    def pinned(self, dataset: Dataset) -> set[str]:
        """The arrays whose last axis stays last, unless a `--rule` names the array."""
        return set()

    def followers(self, dataset: Dataset) -> set[str]:
        """The arrays that `--axes` passes over, because they take another array's order."""
        return set()

    def with_companions(
        self, dataset: Dataset, axis_maps: AxisMaps, ruled: Container[str]
    ) -> AxisMaps:
        """Add maps for the arrays that must match the others. `--rule` named those in `ruled`.

        The dataset is as the selection leaves it, and the maps are of the order alone.
        """
        return axis_maps

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        """The arrays that cannot follow a cut or a reshape. A warning must name them."""
        return set()

    def carried(self, dataset: Dataset) -> set[tuple[str, str]]:
        """The attributes of groups, as (path, name), that an array's geometry stands in for."""
        return set()

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """The target, with this convention's metadata in the new order of axes."""
        return target

    def describes_axes(self, group: Dataset) -> bool:
        """Whether a group describes its arrays' axes, so that none can be replaced alone."""
        return False
