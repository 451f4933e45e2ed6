"""What a format provides: a source to read, a sink to write, and the rules of what it can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tpose.core.access import Access, Reader, Writer
from tpose.core.errors import TposeError, listing
from tpose.core.model import ArrayInfo, Dataset, Group, Node, leaf
from tpose.core.storage import Storage
from tpose.formats.files import File
from tpose.formats.locations import Location

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Reading:
    """How a source is to be opened."""

    target_format: str | None = None  # a target of the same format takes stored bytes as they are
    raw: str | None = None
    offset: int = 0
    spool: bool = False  # whether a pipe must be readable twice
    scratch: str | None = None


class Source(Protocol):
    """An open file. Where its location names an array, the dataset is that array alone."""

    location: Location
    dataset: Dataset

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        """An array's values; `plain` asks for the road through the format's own library."""

    def stamp(self) -> str:
        """Text that changes whenever the stored data does."""

    def close(self) -> None:
        """Release the file."""

    @property
    def warnings(self) -> list[str]:
        """What the user should know about the file."""
        return []

    def other_files(self, name: str) -> list[str]:
        """The paths outside the source that an array's values come from."""
        return []

    def following(self) -> Source | None:
        """For a pipe whose array has been read, the next array in it."""
        return None


@dataclass(frozen=True)
class Place:
    """Where a sink writes: a temporary name, which is published once all is well."""

    path: str
    label: str
    file: File | None = None  # open for writing; None for a folder
    piped: bool = False
    base: str | None = None  # an existing target whose other arrays are kept
    resuming: bool = False  # holds part of the same job


class Sink(Protocol):
    """A target that is being written. Arrays are taken one at a time, in the dataset's order."""

    def writer(self, name: str) -> Writer:
        """Begin an array."""

    def finish(self) -> None:
        """Write whatever comes last."""
        return

    def close(self) -> None:
        """Release the target, finished or not."""
        return


@dataclass(frozen=True)
class Losses:
    """Collects what a target cannot hold, so that it is named in one warning."""

    metadata: list[str]
    warn: Warn


class Format(Protocol):
    """One file format."""

    name: str
    holds_many: bool = False
    is_folder: bool = False
    can_pipe: bool = False
    resumable: bool = True  # whether what was written survives a kill
    options: tuple[str, ...] = ()  # the storage options that it takes

    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        """Open a source. It owns `file`, which is None for a folder."""

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        """The dataset as this format will store it; refuses what it cannot."""

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        """How an adapted array will be written."""

    def create(self, place: Place, dataset: Dataset) -> Sink:
        """Start writing an adapted dataset."""


def missing_array(location: Location, present: list[str]) -> TposeError:
    """The error for a name that a file does not have."""
    return TposeError(
        f"{location.file_label} has no array named {location.name}.",
        f"It has {listing(present)}." if present else "It has no arrays at all.",
    )


def scoped(dataset: Dataset, location: Location) -> Dataset:
    """The part of a dataset that a location names: one array, or a group as the root."""
    name = location.name
    if name is None:
        return dataset
    if name in dataset.arrays:
        return Dataset(dataset.format, {leaf(name): dataset.arrays[name]}, dataset.version)
    inside: dict[str, Node] = {
        path.removeprefix(f"{name}/"): node
        for path, node in dataset.nodes.items()
        if path.startswith(f"{name}/")
    }
    if not inside:
        raise missing_array(location, [path for path in dataset.arrays if path])
    return Dataset(
        dataset.format, {"": dataset.nodes.get(name, Group()), **inside}, dataset.version
    )
