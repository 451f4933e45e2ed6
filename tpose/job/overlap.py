"""Refuses a target that would replace a source, or a part of one, that the job does not carry."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpose import formats
from tpose.core.errors import TposeError, UsageError
from tpose.core.model import join
from tpose.datasets.links import resolve
from tpose.formats.base import Reading, Source
from tpose.job.target import Target
from tpose.storage.locations import Location, ObjectLocation


class OverlapError(TposeError):
    """Replacing the target would lose a part of the source."""


def refuse_sources_as_targets(sources: Sequence[Location], targets: Sequence[Location]) -> None:
    """With several sources, a glob may have caught an earlier result."""
    existing = {os.path.realpath(t.path): t for t in targets if os.path.exists(t.path)}
    for source in sources if existing else ():
        if isinstance(source, ObjectLocation):
            continue
        real = os.path.realpath(source.path)
        for path in (real, *map(str, Path(real).parents)):
            if path in existing:
                raise UsageError(
                    f"the target {existing[path]} is one of the sources, or holds {source}.",
                    "Choose another target, or leave it out of the sources.",
                )


def check_overlap(
    target: Target, source: Location, others: Iterable[str], *, complete: bool
) -> None:
    """A target may replace its source, or a file behind it, only if nothing is left behind."""
    if target.piped or source.is_remote or not target.exists:
        return
    if isinstance(source, ObjectLocation):  # its path is only a label
        source = Location(os.devnull)
    loses = _store_loses if os.path.isdir(target.path) else _file_loses
    if loses(target.location, source, others, complete):
        unnamed = source.name and not target.location.name
        other_way = f", or name the array, as in {source}" if unnamed else ""
        raise OverlapError(
            f"{target.label} holds the source, and more of it than this job would write back.",
            f"Choose another target{other_way}.",
        )


def check_not_own_part(target: Target, source: Location, name: str) -> None:
    """Refuse to replace the source's array `name`, which is cut, under another spelling of it.

    `a.h5` stands for its only array `a.h5:/x`, and so does a link `a.h5:/y` that leads there.
    """
    container, replaced = target.existing_container, target.location.name
    if not (container and replaced) or isinstance(source, ObjectLocation):
        return
    if not _is_same(source.path, container):
        return
    with contextlib.closing(formats.open_source(Location(container), Reading())) as whole:
        dataset = whole.dataset
    paths = (source.name or "", join(source.name or "", name))  # of an array, or of its group
    if resolve(dataset, replaced) in (resolve(dataset, path) for path in paths):
        raise OverlapError(
            f"{target.label} holds the source, and more of it than this job would write back.",
            "Choose another target.",
        )


def check_pairs(target: Target, source: Source, others: Iterable[str], *, complete: bool) -> None:
    """Where either end is a header and a data file, only a whole pair may replace itself."""
    read, written = source.own_files or [source.location.path], target.pair or [target.path]
    if not target.pair:
        check_overlap(target, source.location, [*others, *read], complete=False)
        return
    is_same_pair = len(read) == len(written) and all(map(_is_same, read, written))
    if complete and is_same_pair:
        return
    for path in written:
        if any(_is_same(each, path) for each in [*read, *others]):
            raise OverlapError(
                f"{path} holds the source, and more of it than this job would write back.",
                "Choose another target.",
            )


def _file_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    if target.name is not None:  # the rest of the file is kept
        return source.name == target.name and not complete and _is_same(source.path, target.path)
    if any(_is_same(path, target.path) for path in others):
        return True
    return _is_same(source.path, target.path) and not (complete and source.name is None)


def _store_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    """A name in a store is a folder in it, so either spelling comes to the same."""
    replaced, read = _resolved(target), _resolved(source)
    paths = [read, *(Path(os.path.realpath(path)) for path in others)]
    if any(_is_same(folder, replaced) for path in paths for folder in path.parents):
        return True
    # A target with a name is one array, which the user has given up.
    holders = [replaced] if target.name else [replaced, *replaced.parents]
    return not complete and any(_is_same(read, folder) for folder in holders)


def _resolved(location: Location) -> Path:
    return Path(os.path.realpath(os.path.join(location.path, location.name or "")))


def _is_same(first: str | Path, second: str | Path) -> bool:
    try:
        return os.path.samestat(os.fstat(0) if first == "-" else os.stat(first), os.stat(second))
    except OSError:
        return False
