"""Refuses a job that would lose source data by replacing its target.

Converting a file in place is allowed if the job is *complete*: the target gets every array, value
and label that the source has. Otherwise the target must be neither the source, nor a folder around
it, nor one of its `others`: the files that it draws values from, as an HDF5 virtual dataset does.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpose import formats
from tpose.core.errors import TposeError, UsageError
from tpose.core.links import resolve
from tpose.core.model import join
from tpose.formats.base import Reading, Source
from tpose.job.target import Target
from tpose.storage.locations import Location, ObjectLocation


class OverlapError(TposeError):
    """Replacing the target would lose a part of the source."""


def refuse_sources_as_targets(sources: Sequence[Location], targets: Sequence[Location]) -> None:
    """Refuse a target that is among several sources, as when a glob matches an earlier result."""
    existing = {os.path.realpath(t.path): t for t in targets if os.path.exists(t.path)}
    for source in (each for given in sources if existing for each in _in_files(given)):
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
    """Refuse a target that replaces the source or a file behind it, unless nothing is lost."""
    if target.piped or source.is_remote or not target.exists:
        return
    loses = _store_loses if os.path.isdir(target.path) else _file_loses
    if isinstance(source, ObjectLocation):  # it may be any part of the arrays behind it
        for origin in source.origins:
            if loses(target.location, origin, (), False):
                raise _would_lose(target.label)
            check_not_own_part(target, origin, "")
    elif loses(target.location, source, others, complete):
        unnamed = source.name and not target.location.name
        raise _would_lose(target.label, f", or name the array, as in {source}" if unnamed else "")


def check_not_own_part(target: Target, source: Location, name: str) -> None:
    """Refuse to replace the source's array `name` with a selection from that same array.

    The two ends may be spelled differently: `a.h5` stands for its only array `a.h5:/x`, and so does
    a link `a.h5:/y` that leads there.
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
        raise _would_lose(target.label)


def check_pairs(target: Target, source: Source, others: Iterable[str], *, complete: bool) -> None:
    """Do `check_overlap` for a job with a header file and a data file at either end.

    Such a pair may be replaced only by a complete conversion of itself into the same two files.
    """
    read, written = source.own_files or [source.location.path], target.pair or [target.path]
    if not target.pair:
        check_overlap(target, source.location, [*others, *read], complete=False)
        return
    is_same_pair = len(read) == len(written) and all(map(_is_same, read, written))
    if complete and is_same_pair:
        return
    for path in written:
        if any(_is_same(each, path) for each in [*read, *others]):
            raise _would_lose(path)


def _would_lose(target: str, other_way: str = "") -> OverlapError:
    return OverlapError(
        f"{target} holds the source, and more of it than this job would write back.",
        f"Choose another target{other_way}.",
    )


def _in_files(source: Location) -> Sequence[Location]:
    return source.origins if isinstance(source, ObjectLocation) else (source,)


def _file_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    """Whether replacing a file, or an array in that file, would lose source data."""
    if target.name is not None:  # the rest of the file is kept
        return source.name == target.name and not complete and _is_same(source.path, target.path)
    if any(_is_same(path, target.path) for path in others):
        return True
    return _is_same(source.path, target.path) and not (complete and source.name is None)


def _store_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    """Whether replacing a store, or an array in that store, would lose source data.

    An array is a folder in its store, so `a.zarr:/x` and `a.zarr/x` are the same place.
    """
    replaced, read = _resolved(target), _resolved(source)
    paths = [read, *(Path(os.path.realpath(path)) for path in others)]
    if any(_is_same(folder, replaced) for path in paths for folder in path.parents):
        return True
    # A named target replaces only that one array, and the user has agreed to lose it.
    holders = [replaced] if target.name else [replaced, *replaced.parents]
    return not complete and any(_is_same(read, folder) for folder in holders)


def _resolved(location: Location) -> Path:
    return Path(os.path.realpath(os.path.join(location.path, location.name or "")))


def _is_same(first: str | Path, second: str | Path) -> bool:
    try:
        return os.path.samestat(os.fstat(0) if first == "-" else os.stat(first), os.stat(second))
    except OSError:
        return False
