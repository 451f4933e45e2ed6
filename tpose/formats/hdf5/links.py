"""Tells objects apart across links, and decides which external links a walk follows.

A detector's master file holds its frames behind such links, in files beside it. But a link may
name any path, so one that leaves the source's folder is read only if the user names that link.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from h5py import h5f, h5g, h5i, h5l, h5o

from tpose.formats.hdf5.stored_attributes import decoded


def identity(item: Any) -> tuple[Any, Any]:
    """A key that is equal for all hard links to the object with this low-level identifier."""
    status = h5g.get_objinfo(item)
    return status.fileno, status.objno


def path_of(item: Any, paths: dict[Any, str]) -> str:
    """An object's path. `paths` has those that were walked, which spares HDF5 a search.

    Any other object in a linked file gets that file's name too, as in `data.h5:/x`.
    """
    if path := paths.get(key := identity(item)):
        return path
    path, walked = decoded(h5i.get_name(item) or ""), next(iter(paths), key)
    return path if key[0] == walked[0] or not path else f"{_file_name(item)}:{path}"


def folder_of(item: Any) -> str:
    """The folder of the file that holds the object with this low-level identifier."""
    return os.path.dirname(_file_name(item))


def _file_name(item: Any) -> str:
    return os.path.abspath(os.fsdecode(h5f.get_name(item)))


def followed(group: Any, link: bytes, kind: int, folder: str) -> Any:
    """The object that a link leads to, or None unless it lies in a file in or below `folder`."""
    if kind == h5l.TYPE_EXTERNAL:
        name, beside = os.fsdecode(group.links.get_val(link)[0]), folder_of(group)
        path = os.path.join(beside, name)
        if os.path.isabs(name) and not os.path.exists(path):  # HDF5 then looks beside the file
            path = os.path.join(beside, os.path.basename(name))
        if not _is_file_in(path, folder):
            return None
    with contextlib.suppress(KeyError, OSError, RuntimeError):
        item = h5o.open(group, link)
        if _is_file_in(_file_name(item), folder):  # one link may lead to another
            return item
    return None


def _is_file_in(path: str, folder: str) -> bool:
    """The file itself may be a symbolic link, as in a cache that stores files by their hashes."""
    inside, folder = os.path.realpath(os.path.dirname(path)), os.path.realpath(folder)
    return os.path.isfile(path) and os.path.commonpath([inside, folder]) == folder
