"""What tpose asks of a metadata convention.

A convention is a way in which programs describe axes beside the values, such as CF's coordinates
or OME-Zarr's `multiscales`. Every method has a default that does nothing, so a convention
overrides only what concerns it. Each method is called for any dataset, and finds out for itself
whether the dataset uses the convention.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tpose.axes.axis_map import AxisMap
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.base import Format, Warn
from tpose.storage.locations import Location

AxisMaps = Mapping[str, AxisMap]
"""What happens to the axes of each array, by the array's path in the source."""

JoinedAxes = Mapping[str, int | None]
"""The axis along which each array is joined. None stands for a new first axis."""


@dataclass(frozen=True)
class Change:
    """What a job does to a source. The conventions take turns to make their metadata follow."""

    source: Dataset
    hows: AxisMaps  # for every array that goes to the target
    paths: dict[str, str]  # where each of those arrays goes; a convention may move one elsewhere
    keeps_groups: bool  # False if one array leaves the groups around it behind
    in_place: bool  # whether the target has the very name of the source
    format: Format  # the target's
    location: Location  # the target's
    zarr_version: int  # of the target, if the target is a store
    warn: Warn
    # The attributes, as (source path, name), that a convention has updated, warned about, or
    # knows not to depend on the order of axes. The name None stands for a whole node.
    settled: set[tuple[str, str | None]] = field(default_factory=set)

    def settle(self, path: str, names: Iterable[str | None]) -> None:
        """Keep later conventions away from these attributes of a node of the source."""
        self.settled.update((path, name) for name in names)

    def moved(self) -> Iterator[tuple[str, ArrayInfo, AxisMap]]:
        """Each array whose axes change, as the source has it."""
        for path, how in self.hows.items():
            if how.moves:
                yield path, self.source.arrays[path], how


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

    def path_in_new_target(self, source: Dataset, form: Format, target: Location) -> str | None:
        """Where the one array goes, if the target's name asks for this convention around it."""
        return None

    def trimmed(self, dataset: Dataset) -> Dataset:
        """The dataset without references to nodes that were left out."""
        return dataset

    def pinned(self, dataset: Dataset) -> set[str]:
        """The arrays whose last axis stays last, unless a `--rule` names the array."""
        return set()

    def followers(self, dataset: Dataset) -> set[str]:
        """The arrays that `--axes` passes over, because they take another array's order."""
        return set()

    def with_companions(self, dataset: Dataset, hows: AxisMaps, ruled: Container[str]) -> AxisMaps:
        """`hows`, extended to arrays that must match them. A `--rule` has named the `ruled`."""
        return hows

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """The target, with this convention's metadata in the new order of axes."""
        return target

    def describes_axes(self, group: Dataset) -> bool:
        """Whether a group describes its arrays' axes, so that none can be replaced alone."""
        return False
