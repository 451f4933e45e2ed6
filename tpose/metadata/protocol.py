"""What tpose asks of a metadata convention.

A convention is a way in which programs describe axes beside the values, such as CF's coordinates
or OME-Zarr's `multiscales`. Every method has a default that does nothing, so a convention
overrides only what concerns it. Each method is called for any dataset, and finds out for itself
whether the dataset uses the convention.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, Protocol

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.capabilities import Capabilities
from tpose.core.errors import Warn
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset
from tpose.storage.locations import Location

AxisMaps = Mapping[str, AxisMap]
"""What happens to the axes of each array, by the array's path in the source."""

JoinedAxes = Mapping[str, int | None]
"""The axis along which each array is joined. None stands for a new first axis."""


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
    extremes: Callable[[str], tuple[Any, Any] | None]
    # The stored values that the job takes from a small array of the source, in the result's order.
    values: Callable[[str], Array]
    whole: Callable[[str], Array]  # all of that array, as the source has it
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

    warnings: Sequence[str] = ()  # that `joined` has found

    def add(self, dataset: Dataset) -> None:
        """Take the next source's part."""

    def hidden(self, dataset: Dataset) -> Dataset:
        """A source without this metadata, so that the rest can be compared with other sources."""

    def joined(self, first: Dataset) -> Dataset:
        """The first source, with the metadata of all."""


class Convention(Protocol):
    """The methods are in the order in which a job calls them."""

    def read(self, dataset: Dataset) -> Dataset:
        """The dataset with the axis names, placements, quantities and relations that are recorded.

        It is called for every source of a join, so it reads no values and must be quick. It is
        called again on a dataset that has been joined or has lost nodes, and then starts with no
        relations. Metadata that cannot be used is passed over, since a job may not need it.
        """
        return dataset

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        """A collector for the metadata that grows in a join, if there is any."""
        return None

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        """The nodes that cannot follow a cut or a reshape. A warning must name them."""
        return set()

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """The target, with this convention's metadata in the new order of axes.

        An axis may be taken by a list of positions, or binned (see `core/positions.py`).
        """
        return target
