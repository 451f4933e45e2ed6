"""Finds the other files that a dataset's values come from. HDF5 reads a missing one as fill."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import h5py

from tpose.core.errors import TposeError
from tpose.formats.hdf5.filters import load_plugins
from tpose.formats.hdf5.nodes import decoded
from tpose.formats.hdf5.opening import open_to_read

_DEEPEST = 16  # virtual datasets made of virtual datasets


@dataclass
class Outside:
    """What lies behind a dataset."""

    files: dict[str, None] = field(default_factory=dict)
    chunks: tuple[int, ...] | None = None  # of a virtual dataset's sources, as a hint for planning


def trace(item: Any, label: str) -> Outside:
    """Check that all of a dataset's values are there, and say where."""
    found = Outside()
    _trace(item, label, found, 0)
    return found


def _trace(item: Any, label: str, found: Outside, depth: int) -> None:
    creation = item.id.get_create_plist()
    if creation.get_external_count():
        _trace_external(item, creation, label, found)
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        _trace_virtual(item, creation, label, found, depth)


def _trace_external(item: Any, creation: Any, label: str, found: Outside) -> None:
    left, folder = item.size * item.id.get_type().get_size(), external_prefix(item)
    for number in range(creation.get_external_count()):
        name, offset, size = creation.get_external(number)
        path, needed = os.path.join(folder, decoded(name)), min(size, left)
        if needed and (not os.path.isfile(path) or os.path.getsize(path) < offset + needed):
            raise _gone(label, f"{path} is missing or too short")
        left -= needed
        found.files[path] = None


def _trace_virtual(item: Any, creation: Any, label: str, found: Outside, depth: int) -> None:
    if depth > _DEEPEST:
        raise _gone(label, "its virtual sources lead back to it")
    load_plugins()
    mapped = {
        (creation.get_virtual_filename(number), creation.get_virtual_dsetname(number)): None
        for number in range(creation.get_virtual_count())
    }
    for file_name, name in mapped:
        if "%b" in file_name + name:  # a pattern: the dataset is as long as the files that exist
            found.files[file_name] = None
            continue
        path = _virtual_path(item.file.filename, file_name.replace("%%", "%"))
        try:
            with open_to_read(path) as file:
                source = file[name.replace("%%", "%")]
                found.chunks = found.chunks or (source.chunks if source.ndim == item.ndim else None)
                _trace(source, label, found, depth + 1)
        except (OSError, KeyError, AttributeError):
            raise _gone(label, f"its source {path}:{name} is missing or cannot be opened") from None
        if file_name != ".":
            found.files[path] = None


def external_prefix(item: Any) -> str:
    """The folder for external storage: the current one, as in HDF5, or else the file's own."""
    given = decoded(item.id.get_access_plist().get_efile_prefix())
    if given or os.path.exists(item.id.get_create_plist().get_external(0)[0]):
        return given
    return os.path.dirname(os.path.abspath(str(item.file.filename)))


def _virtual_path(holder: str, name: str) -> str:
    """The places that HDF5 tries, in its order."""
    if name == ".":
        return holder
    if os.path.isabs(name) and os.path.exists(name):
        return name
    beside, short = os.path.dirname(holder), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", beside or ".").split(":")
    folders = [*filter(None, prefixes), beside, "", os.path.dirname(os.path.realpath(holder))]
    paths = (os.path.join(folder, short) for folder in folders)
    return next(filter(os.path.exists, paths), os.path.join(beside, name))


def _gone(label: str, cause: str) -> TposeError:
    return TposeError(
        f"{label} keeps its data in other files, and {cause}.",
        "Put those files back where it expects them.",
    )
