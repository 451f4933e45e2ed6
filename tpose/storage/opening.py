"""Opens a file by its location, without importing what a remote one needs unless it is remote."""

from __future__ import annotations

from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location


def open_bytes(location: Location) -> Bytes:
    """Open a local or a remote file for reading."""
    if not location.is_remote:
        return File.open(location.path)
    from tpose.storage.bucket.file import RemoteFile

    return RemoteFile(location.path)
