"""Opens a file or a store by its location. What a remote one needs is imported only for that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.storage.stores import WritableStore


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
