"""Tells a zipped Zarr store, a PyTorch checkpoint and a `.npz` file apart."""

from __future__ import annotations

import zipfile

from tpose.core.errors import TposeError, brief
from tpose.storage.bytes import Bytes


def open_zip(file: Bytes) -> zipfile.ZipFile:
    """A file's list of members. The file stays the caller's."""
    try:
        return zipfile.ZipFile(file.stream())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise TposeError(
            f"{file.label} is a damaged or truncated zip file: {brief(error)}.",
            "Fetch it or save it again.",
        ) from None


def zarr_root(file: Bytes) -> str | None:
    """The folder in a zip file that is a Zarr store, if there is one."""
    with open_zip(file) as archive:
        parts = [name.rpartition("/") for name in archive.namelist()]
    nodes = (folder for folder, _, name in parts if name in ("zarr.json", ".zarray", ".zgroup"))
    return min(nodes, key=len, default=None)


def pickle_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    """The `data.pkl` of a PyTorch checkpoint, whose folder may have any name."""
    found = (m for m in archive.infolist() if m.filename.partition("/")[2] == "data.pkl")
    return next(found, None)
