"""The directory of a zip file, which is a Zarr store, a PyTorch checkpoint or `.npz`."""

from __future__ import annotations

import struct
import zipfile

from tpose.core.errors import brief, damaged
from tpose.storage.bytes import Bytes
from tpose.storage.locations import STORE_DOCUMENTS


def open_zip(file: Bytes) -> zipfile.ZipFile:
    """A file's list of members. The file stays the caller's."""
    try:
        return zipfile.ZipFile(file.stream())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise damaged(f"{file.label} is a damaged or truncated zip file: {brief(error)}.") from None


def zarr_root(file: Bytes) -> str | None:
    """The folder in a zip file that is a Zarr store, if there is one."""
    with open_zip(file) as archive:
        parts = [name.rpartition("/") for name in archive.namelist()]
    nodes = (folder for folder, _, name in parts if name in STORE_DOCUMENTS)
    return min(nodes, key=len, default=None)


def pickle_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    """The `data.pkl` of a PyTorch checkpoint, whose folder may have any name."""
    found = (m for m in archive.infolist() if m.filename.partition("/")[2] == "data.pkl")
    return next(found, None)


def data_offset(file: Bytes, member: zipfile.ZipInfo) -> int:
    """Where a member's data starts. Its local header's extra field is not the central one's."""
    lengths: tuple[int, int] = struct.unpack("<2H", file.read_at(member.header_offset + 26, 4))
    return member.header_offset + 30 + sum(lengths)
