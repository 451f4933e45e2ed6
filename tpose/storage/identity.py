"""Tells whether two paths lead to the same stored bytes, however each is spelled.

What exists is known by its device and inode, which sees through links and letter case. What does
not exist yet is known by the nearest folder that does, and by its name from there. A URL is known
by its normalised text.
"""

from __future__ import annotations

import enum
import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import field

from tpose.core.frozen import frozen, replace
from tpose.storage.locations import Location

Identity = tuple[int, int, str]
"""A device, an inode, and the path from there, which is empty for something that exists."""

_REMOTE = (-1, -1)  # in place of a device and an inode


class Role(enum.Enum):
    """What a file, a folder or a node is to the source that reads it."""

    WHOLE = "a file or store that holds the source and nothing else"
    PART = "a file that holds more than the source, or that other files depend on"
    ARRAY = "one array of the source, within its file or store"
    OUTSIDE = "another file, or a node there, from which the source draws values"
    LINKED = "another file, or a node there, that a link leads to which is not followed"
    SIDECAR = "a file beside the source that describes it"


@frozen
class Footprint:
    """A file, a folder or a URL, or one node within a file, that a job reads or replaces."""

    path: str = field(compare=False)
    identity: Identity
    node: str | None = None  # None is the whole file; `Format.node` resolves a name
    role: Role = Role.WHOLE
    array: str | None = None  # the one array of the source that needs it, if not all do

    @classmethod
    def of(cls, path: str, role: Role = Role.WHOLE, array: str | None = None) -> Footprint:
        """The footprint of a whole file or folder. "-" is standard input."""
        return cls(path, _identity(path), None, role, array)

    @classmethod
    def at(cls, location: Location, role: Role = Role.WHOLE, array: str | None = None) -> Footprint:
        """The footprint of a location. In a store, `a.zarr:/x` is the folder `a.zarr/x`."""
        path, name = location.file_label, location.name
        if name and is_folder(location):
            return cls.of(f"{path}/{name}", role, array)
        return cls(path, _identity(path), name, role, array)

    @property
    def exists(self) -> bool:
        """Whether the file or folder was there. A URL is not asked, and counts as there."""
        return not self.identity[2] or self.identity[:2] == _REMOTE

    def by_name(self) -> Footprint:
        """The same place, known by its folder and name, so that hard links to one file differ."""
        if is_folder(Location(self.path)) or not self.exists:
            return self
        return replace(self, identity=_entry(self.path))


def outside(footprints: Iterable[Footprint]) -> dict[str | None, list[str]]:
    """The paths of the other files that values come from, by the array that needs them."""
    found: dict[str | None, dict[str, None]] = {}
    for each in footprints:
        if each.role is Role.OUTSIDE:
            found.setdefault(each.array, {})[each.path] = None
    return {array: list(paths) for array, paths in found.items()}


def is_folder(location: Location, *, if_url: bool = True) -> bool:
    """Whether the nodes of a location are folders. A URL does not show that, so `if_url` says."""
    return if_url if location.is_remote else os.path.isdir(location.path)


def _identity(path: str) -> Identity:
    if (location := Location(path)).is_remote:
        scheme, _, rest = location.file_label.partition("://")
        host, *parts = [part for part in rest.split("/") if part not in ("", ".")] or [""]
        scheme = {"s3a": "s3", "gcs": "gs"}.get(scheme.lower(), scheme.lower())
        return *_REMOTE, "/".join([f"{scheme}:{host.lower()}", *parts])
    try:
        status = os.fstat(0) if path == "-" else os.stat(path)
    except OSError:
        return _entry(path)
    return status.st_dev, status.st_ino, ""


def _entry(path: str) -> Identity:
    # Links among the folders are followed below. Resolving them here would take a call for each.
    is_plain = ".." not in path and not os.path.islink(plain := os.path.abspath(path))
    folder, name = os.path.split(plain if is_plain else os.path.realpath(path))
    if not name:
        return _identity(folder)
    device, inode, above = _identity(folder)
    # Most file systems that ignore letter case also take both of Unicode's spellings of an accent.
    return device, inode, os.path.join(above, unicodedata.normalize("NFC", name).casefold())


def overlaps(
    firsts: Iterable[Footprint], seconds: Iterable[Footprint]
) -> Iterator[tuple[Footprint, Footprint]]:
    """Each pair of one of `firsts` and one of `seconds` that are the same, or one within the other.

    Two nodes of one file do not overlap. The time is linear in the number of footprints.
    """
    at: dict[Identity, list[Footprint]] = {}
    nodes: dict[tuple[Identity, str | None], list[Footprint]] = {}
    below: dict[Identity, list[Footprint]] = {}
    known: dict[str, tuple[Identity, ...]] = {}
    for second in seconds:
        at.setdefault(second.identity, []).append(second)
        nodes.setdefault((second.identity, second.node), []).append(second)
        for folder in _folders_around(second, known):
            below.setdefault(folder, []).append(second)
    for first in firsts if at else ():
        if first.node is None:
            found = list(at.get(first.identity, ()))
        else:
            found = [
                e for node in (None, first.node) for e in nodes.get((first.identity, node), ())
            ]
        found += below.get(first.identity, ())
        found += [each for folder in _folders_around(first, known) for each in at.get(folder, ())]
        yield from ((first, second) for second in found if not _differ_in_case(first, second))


def covers(outer: Footprint, inner: Footprint) -> bool:
    """Of two footprints that overlap, whether the first has all of the second."""
    if outer.identity == inner.identity:
        return outer.node in (None, inner.node)
    return outer.identity in _folders_around(inner, {})


def _folders_around(
    footprint: Footprint, known: dict[str, tuple[Identity, ...]]
) -> tuple[Identity, ...]:
    """The identities of all folders above a footprint. `known` has those of folders seen before."""
    if footprint.identity[:2] == _REMOTE:
        parts = footprint.identity[2].split("/")
        return tuple((*_REMOTE, "/".join(parts[:end])) for end in range(1, len(parts)))
    path = footprint.path
    if path == "-":
        return ()
    if os.path.islink(path) or os.path.basename(path) in ("", ".", ".."):
        path = os.path.realpath(path)
    if (folder := os.path.dirname(path)) not in known:
        reals = [os.path.realpath(folder)]
        while (above := os.path.dirname(reals[-1])) != reals[-1]:
            reals.append(above)
        known[folder] = tuple(map(_identity, reals))
    return known[folder]


def _differ_in_case(first: Footprint, second: Footprint) -> bool:
    """Whether two names that are equal but for letter case are two files on their file system."""
    if first is second or first.exists or second.exists:
        return False
    paths = [os.path.realpath(each.path).split(os.sep) for each in (first, second)]
    if all(one == other for one, other in zip(*paths, strict=False)):
        return False
    return not _ignores_case(os.sep.join(paths[0]))


def _ignores_case(path: str) -> bool:
    """Ask the file system, by looking up the nearest name that exists in another letter case."""
    while (above := os.path.dirname(path)) != path:
        path = above
        try:
            with os.scandir(path) as entries:
                name = next((e.name for e in entries if e.name != e.name.swapcase()), None)
        except OSError:
            continue
        if name:
            other = os.path.join(path, name.swapcase())
            own = os.lstat(os.path.join(path, name))
            return os.path.lexists(other) and os.path.samestat(own, os.lstat(other))
    return False
