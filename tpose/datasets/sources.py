"""Says where a job's sources are and how they are read, so that any process can open them."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose import formats
from tpose.core.errors import UsageError
from tpose.core.frozen import frozen
from tpose.core.model import Dataset
from tpose.formats.base import Reading, Source
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.datasets.join import Opening
    from tpose.datasets.join.axes import Join
    from tpose.datasets.naming import Naming


def has_no_metadata(source: Dataset) -> bool:
    """Whether the source is one bare array, as in a `.npy` file, with no groups around it."""
    bare = not any(
        a.attrs or a.sidecars or a.geometry or any(a.names) for a in source.arrays.values()
    )
    return bare and len(source.nodes) == 1 and not formats.traits(source).store


def understood(source: Source) -> Source:
    """A newly opened source, with what the conventions read in its metadata."""
    if not has_no_metadata(source.dataset):  # a plain job starts sooner without the conventions
        from tpose.metadata import conventions

        return replace(source, dataset=conventions.read(source.dataset))
    return source


@frozen
class Sources:
    """One source, or several with the way in which they are joined."""

    locations: tuple[Location, ...]
    reading: Reading
    join: Join | None
    unpack: np.dtype[Any] | None = None
    naming: Naming | None = None

    def absolute(self) -> Sources:
        """The same sources, as seen from any working directory."""
        scratch = os.path.abspath(self.reading.scratch) if self.reading.scratch else None
        return replace(
            self,
            locations=tuple(location.absolute() for location in self.locations),
            reading=replace(self.reading, scratch=scratch),
        )

    def open(self, opening: Opening | None = None, cores: int = 1) -> Source:
        """Open them as one source."""
        if self.join and self.naming and self.naming.must_match:
            self._check_names(self.naming)
            return replace(self, naming=replace(self.naming, must_match=False)).open(opening, cores)
        if self.join:
            from tpose.datasets.join.source import OpenJoin

            return OpenJoin(
                self.locations, self._open_part, self.join, self.reading, opening, cores
            ).source()
        return self._open_one(self.locations[0])

    def _check_names(self, naming: Naming) -> None:
        """In a join, a name to leave out or to change need only be in one of the sources."""
        from tpose.datasets.naming import check_matched, named

        def look(location: Location) -> tuple[Dataset, frozenset[str]]:
            with contextlib.closing(replace(self, naming=None)._open_part(location)) as source:
                return source.dataset, named(source.dataset, naming, source.label).matched

        check_matched(naming, map(look, self.locations), "any of the sources")

    def _open_part(self, location: Location) -> Source:
        if location.is_pipe:
            raise UsageError(
                f"{location} is a pipe, and sources that are joined are read more than once.",
                "Save it to a file first.",
            )
        return self._open_one(location)

    def _open_one(self, location: Location) -> Source:
        source = understood(formats.open_source(location, self.reading))
        if self.naming:  # before unpacking, so that an array which is left out need not allow that
            from tpose.datasets.naming import with_naming

            source = with_naming(source, self.naming)
        if self.unpack is None:
            return source
        from tpose.datasets.unpack import unpacked

        return unpacked(source, self.unpack)
