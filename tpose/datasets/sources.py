"""Says where a job's sources are and how they are read, so that any process can open them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose import formats
from tpose.core.errors import UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset, leaf
from tpose.core.model import join as join_path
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


@contextlib.contextmanager
def in_whole_file(
    sources: Sources, dataset: Dataset, path: str
) -> Iterator[tuple[Source, str] | None]:
    """For an array of `FILE:NAME`, the open file, where its coordinates lie, and its path there.

    `dataset` is what the `sources` open to. None if they name no array within a file. Of a stack
    it is the first file, whose array lacks the new first axes.
    """
    locations, naming, joined = sources.locations, sources.naming, sources.join
    if sources.merge:  # only the sources of this array
        locations = tuple(each for each in locations if leaf(each.name or "") == path)
    if not locations or not (name := locations[0].name) or any(e.is_pipe for e in locations):
        yield None
        return
    import glob

    # The files' other arrays need not agree.
    is_concat = joined and joined.axis is not None
    joined = replace(joined, extract=(glob.escape(name),)) if joined and is_concat else None
    files = tuple(replace(each, name=None) for each in locations[: None if joined else 1])
    naming = naming and replace(naming, must_match=False)
    if naming and path != leaf(name) and "" not in dataset.nodes:  # it has been renamed
        name = path
    whole = Sources(files, sources.reading, joined, sources.unpack, naming)
    with contextlib.closing(whole.open()) as source:
        own = name if name in source.dataset.arrays else join_path(name, path)
        yield (source, own) if own in source.dataset.arrays else None


def _whole(location: Location) -> Location:
    """For `FILE:NAME`, the whole files. In a join, their other arrays need not agree."""
    if not isinstance(location, Branch):
        return replace(location, name=None)
    import glob

    join = replace(location.join, extract=(glob.escape(location.name or ""),))
    return Branch.of(list(map(_whole, location.members)), join)
