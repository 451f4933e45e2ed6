"""Finds and opens files and stores. What a remote one needs is imported only for that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpose.core.errors import MissingError, brief
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.storage.stores import WritableStore


def matches_of(pattern: Location) -> list[str]:
    """The paths or the URLs that a glob matches, in any order. There must be one."""
    if pattern.is_remote:
        from tpose.storage.bucket.globs import matching

        found, remedy = list(matching(pattern)), "Check the pattern."
    else:
        import glob

        found = glob.glob(pattern.path, recursive=True)
        remedy = "Check the pattern and the working folder."
    if not found:
        raise MissingError(f"no file matches {brief(pattern.path)}.", remedy, pattern.path)
    return found


def open_bytes(location: Location) -> Bytes:
    """Open a local or a remote file for reading."""
    if not location.is_remote:
        return File.open(location.path)
    from tpose.storage.bucket.file import RemoteFile

    return RemoteFile(location.path)


def open_store(location: Location) -> WritableStore:
    """Open a local folder, or a prefix in a bucket."""
    if not location.is_remote:
        from tpose.storage.stores import Folder

        return Folder(location.path, location.path)
    from tpose.storage.bucket.store import Remote

    return Remote(location)
