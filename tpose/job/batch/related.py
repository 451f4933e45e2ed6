"""Keeps track of the files of a folder job that belong together, so that each is written once.

An ENVI header and its data file are a *pair*, and the files of an OME-TIFF are a *set*; each is one
source. A *sidecar*, such as a `.bvec` file, is written by the job of the array that it describes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tpose import formats
from tpose.core.errors import listing
from tpose.formats import file_names
from tpose.formats.base import Source
from tpose.formats.sidecars import KINDS
from tpose.job.batch.steps import Conversion, Copy, Failure, Step
from tpose.job.batch.tree import Tree
from tpose.job.options import Options
from tpose.storage.identity import Role, outside
from tpose.storage.locations import Location


class _Member(NamedTuple):
    """A file as a member of a set. In a hub's cache, links in several folders lead to one file."""

    folder: str
    real_path: str
    array: str | None

    @classmethod
    def of(cls, source: Location, path: str | None = None) -> _Member:
        """The source's own file, or the file at `path` that it names."""
        folder = os.path.dirname(os.path.abspath(source.path))
        return cls(folder, os.path.realpath(path or source.path), source.name)


class RelatedFiles:
    """The other files of each source that has been opened."""

    def __init__(self) -> None:
        self.pairs: dict[str, Sequence[str]] = {}  # by source, its header and its data file
        self.drawn_from: dict[str, list[str]] = {}  # by source, the other files with its values
        self._sets: dict[_Member, str] = {}  # the source through which each member is read
        self._sidecars: dict[str, list[str]] = {}  # for each, the sources that it describes

    def note(self, source: Location, opened: Source) -> None:
        """Take in the files that a source reads."""
        dataset, footprints = opened.dataset, opened.footprints()
        if file_names.is_pair(dataset.format):
            self.pairs[source.path] = [each.path for each in footprints]
        for each in footprints if dataset.format in KINDS else ():
            if each.role is Role.SIDECAR:
                self._sidecars.setdefault(each.path, []).append(source.path)
        others = {path: None for paths in outside(footprints).values() for path in paths}
        if formats.traits(dataset).file_sets:
            self._sets |= {_Member.of(source, path): str(source) for path in others}
        elif others:
            self.drawn_from[source.path] = list(others)

    def data_files(self, sources: Sequence[str]) -> list[str]:
        """The data file of each of these sources that is the header of a pair."""
        return [os.path.normpath(self.pairs[each][-1]) for each in sources if each in self.pairs]

    def without_header(
        self, headers: dict[Location, str], steps: Sequence[Step]
    ) -> tuple[list[str], list[Location]]:
        """Of the files whose names fit `headers`, those that are not converted through one.

        The first list has those whose header has failed. Beside `scene.hdr`, the second may have
        `scene.png`, or `scene.img` if the header is only copied.
        """
        if not headers:
            return [], []
        copied = _copied(steps)
        failed = {os.path.normpath(str(s.source)) for s in steps if isinstance(s, Failure)}
        taken = set(self.data_files(list(self.pairs))) - set(self.data_files(list(copied)))
        orphans, others = [], []
        for source, header in headers.items():
            if os.path.normpath(header) in failed:
                orphans.append(source.path)
            elif os.path.normpath(source.path) not in taken:
                others.append(source)
        return orphans, others

    def first_of_set(self, source: Location) -> str | None:
        """The earlier source that stands for this file too."""
        return self._sets.get(_Member.of(source)) if self._sets else None

    def one_step_a_set(
        self, steps: list[Step], members: list[Location]
    ) -> tuple[list[Step], list[str], list[str]]:
        """The steps that remain, the warnings, and the files of sets that are not converted.

        Converting each file of a set would write the whole set once for each of them. So the other
        files of a set share the fate of its first: they are copied only if it is. `members` are
        those that have no step.
        """
        if not self._sets:
            return steps, [], []
        targets = {str(s.source): s.target for s in steps if isinstance(s, Conversion)}
        copied, members, kept = _copied(steps), list(members), list[Step]()
        for step in steps:
            source = Location(step.source) if isinstance(step, Copy) else step.source
            first = self.first_of_set(source)
            if first is None or first in copied:
                kept.append(step)
            else:
                members.append(source)
        by_first: dict[str | None, list[str]] = {}
        for member in members:
            by_first.setdefault(self.first_of_set(member), []).append(str(member))
        warnings = [
            f"{first} is one file of a set, all of which goes to {target}; its other files get no "
            f"target of their own: {listing(by_first[first], 3)}."
            for first, target in targets.items()
            if first in by_first
        ]
        idle = [path for first, paths in by_first.items() if first not in targets for path in paths]
        return kept, warnings, idle

    def without_written_sidecars(
        self, steps: list[Step], copy: Callable[[str], Copy]
    ) -> list[Step]:
        """A sidecar is copied if all that it describes are. Otherwise their own jobs write it."""
        if not self._sidecars:
            return steps
        copied, kept = _copied(steps), list[Step]()
        for step in steps:
            path = step.source if isinstance(step, Copy) else step.source.path
            if path not in self._sidecars:
                kept.append(step)
            elif copied.issuperset(self._sidecars[path]):  # an overview is itself a TIFF
                kept.append(copy(path))
        return kept


def _copied(steps: Sequence[Step]) -> set[str]:
    return {step.source for step in steps if isinstance(step, Copy)}


def header_of(source: Location, options: Options) -> str | None:
    """The header of a source that is the data file of a pair."""
    if options.reading.raw or source.is_remote or file_names.promises_arrays(source.path):
        return None
    return None if source.is_pipe else file_names.header_beside(source.path)


def headers_in(tree: Tree) -> dict[str, str | None]:
    """For each file, the header that its name fits. Asking opens it, so few are asked in vain."""
    formats_named = {formats.split_suffix(name)[1] for name in tree.files}
    has_pairs = any(map(file_names.is_pair, filter(None, formats_named)))
    return {
        name: file_names.header_beside(tree.path(name))
        if has_pairs or not file_names.promises_arrays(tree.path(name))
        else None
        for name in tree.files
    }
