"""Says where a job's sources are and how they are read, so that any process can open them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose import formats
from tpose.core.errors import UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset
from tpose.datasets.tree import Branch, Index, Merge, WithFields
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


def opened(location: Location, reading: Reading) -> Source:
    """A file or a store, or all the shards of a checkpoint's index."""
    if not isinstance(location, Index):
        return understood(formats.open_source(location, reading))
    from tpose.datasets.merge.shards import open_shards

    return open_shards(location, lambda shard: opened(shard, reading))


@frozen
class Sources:
    """One source, or several with the way in which they are put together (see `tree.py`)."""

    locations: tuple[Location, ...]
    reading: Reading
    join: Join | None
    unpack: np.dtype[Any] | None = None
    naming: Naming | None = None
    merge: Merge | None = None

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
        if not (self.join or self.merge):
            return self._open_one(self.locations[0])
        if self.naming and self.naming.must_match:
            self._check_names(self.naming)
            return replace(self, naming=replace(self.naming, must_match=False)).open(opening, cores)
        if self.merge:
            return self._open_merged(self.merge, opening, cores)
        assert self.join
        if with_fields := [each for each in self.locations if isinstance(each, WithFields)]:
            from tpose.datasets.join.fields import by_fields, with_values

            tree, values = by_fields(with_fields, self.join)
            stack = self._open_part(tree, opening, cores)
            return with_values(stack, values, may_list=self.join.may_list)
        return self._open_part(self._joined(self.locations, self.join, opening), opening, cores)

    def _joined(self, locations: Sequence[Location], join: Join, opening: Opening | None) -> Branch:
        if not join.others:
            return Branch.of(locations, join)
        from tpose.datasets.join.grid import by_coordinates

        return by_coordinates(locations, join, self._open_part, opening)

    def _open_merged(self, merge: Merge, opening: Opening | None, cores: int) -> Source:
        from tpose.datasets.merge.agreement import check_merged
        from tpose.datasets.merge.groups import groups
        from tpose.datasets.merge.source import merged

        members = self.locations
        if self.join:
            found = list(groups(members, self.join, self._open_part, opening))
            members = tuple(
                self._joined(own, replace(join, peers=len(found)), opening) if join else own[0]
                for own, join in found
            )
        elif self.naming and self.naming.excluded:  # `--merge '*.npy' --exclude masks`
            members = tuple(filter(self._keeps_arrays, members)) or members

        def around(number: int) -> Source | None:
            return self._open_part(_whole(members[number])) if members[number].name else None

        return merged(
            (self._open_part(each, opening, cores) for each in members),
            lambda every: check_merged(every, around, merge.extract, like_first=merge.like_first),
        )

    def _keeps_arrays(self, location: Location) -> bool:
        from tpose.datasets.naming import named

        assert self.naming
        with contextlib.closing(
            replace(self, naming=None, unpack=None)._open_part(location)
        ) as own:
            arrays = named(own.dataset, self.naming, own.label).dataset.arrays
            return bool(arrays or not own.dataset.arrays)

    def _check_names(self, naming: Naming) -> None:
        """A name to leave out or to change need only be in one of several sources."""
        from tpose.datasets.naming import check_matched, named

        def look(location: Location) -> tuple[Dataset, frozenset[str]]:
            with contextlib.closing(replace(self, naming=None)._open_part(location)) as source:
                return source.dataset, named(source.dataset, naming, source.label).matched

        check_matched(naming, map(look, self.locations), "any of the sources")

    def _open_part(
        self, location: Location, opening: Opening | None = None, cores: int = 1
    ) -> Source:
        if isinstance(location, Branch):
            from tpose.datasets.join.source import OpenJoin

            members, join = location.members, location.join
            return OpenJoin(members, self._open_part, join, self.reading, opening, cores).source()
        if location.is_pipe:
            raise UsageError(
                f"{location} is a pipe, and sources that are joined are read more than once.",
                "Save it to a file first.",
            )
        return self._open_one(location)

    def _open_one(self, location: Location) -> Source:
        source = opened(location, self.reading)
        if self.merge:
            from tpose.datasets.merge.source import with_stem

            source = replace(with_stem(source), may_have_twins=False)  # its name counts
        if self.naming:  # before unpacking, so that an array which is left out need not allow that
            from tpose.datasets.naming import with_naming

            source = with_naming(source, self.naming)
        if self.unpack is None:
            return source
        from tpose.datasets.unpack import unpacked

        return unpacked(source, self.unpack)


def _whole(location: Location) -> Location:
    """For `FILE:NAME`, the whole files. In a join, their other arrays need not agree."""
    if not isinstance(location, Branch):
        return replace(location, name=None)
    import glob

    join = replace(location.join, extract=(glob.escape(location.name or ""),))
    return Branch.of(list(map(_whole, location.members)), join)


def whole_file(sources: Sources) -> Sources | None:
    """For `FILE:NAME`, the whole file, where its coordinates lie. Of a stack, the first file."""
    locations = sources.locations
    if not (name := locations[0].name) or any(each.is_pipe for each in locations):
        return None
    whole = tuple(replace(each, name=None) for each in locations)
    if sources.naming:
        sources = replace(sources, naming=replace(sources.naming, must_match=False))
    if not sources.join or sources.join.axis is None:
        return replace(sources, locations=whole[:1], join=None)
    import glob

    # The files' other arrays need not agree.
    return replace(
        sources, locations=whole, join=replace(sources.join, extract=(glob.escape(name),))
    )
