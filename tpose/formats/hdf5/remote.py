"""An HDF5 file at a URL, which the library reads through a file object.

The library would open that same object again for any other file that this one names. So external
links are followed here, and only within the file's own folder.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import posixpath
import struct
from typing import Any

import h5py
from h5py import h5g, h5i, h5l, h5o

from tpose.formats.hdf5.links import identity
from tpose.formats.hdf5.opening import open_file
from tpose.storage.bucket.file import HeaderCursor
from tpose.storage.bytes import Bytes

_MOST_LINKS = 16  # on the way to one object, as in the library
# A node of a B-tree of chunks: a signature, a kind, a level and a count, then two siblings. After
# that, 65 keys alternate with 64 addresses of children.
_NODE, _CHILDREN = struct.Struct("<5sBH16x"), 64


class _Cursor(HeaderCursor):
    """When the library reads an inner node of a chunk index, all its children are fetched.

    The library would ask for them one at a time: 64 waits for 4,096 chunks.
    """

    def readinto(self, memory: Any) -> int:
        count = super().readinto(memory)
        key, odd = divmod(count - _NODE.size - 8 * _CHILDREN, _CHILDREN + 1)
        if key > 0 and not odd:
            signature, level, used = _NODE.unpack_from(memory)
            if signature == b"TREE\x01" and level and used <= _CHILDREN:
                self._prefetch(
                    struct.unpack_from("<" + f"{key}xQ" * used, memory, _NODE.size), count
                )
        return count

    def _prefetch(self, offsets: tuple[int, ...], size: int) -> None:
        # A thread that collected an h5py object would wait for h5py's lock, which is held here.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            self._data.prefetch(offsets, size)
        finally:
            if was_enabled:
                gc.enable()


class RemoteFiles:
    """A file at a URL, and those that its links have led to. `closing` closes the latter."""

    def __init__(self, data: Bytes, closing: contextlib.ExitStack, *, for_job: bool) -> None:
        self._data, self._closing, self._for_job = data, closing, for_job
        self._names: dict[Any, str] = {}  # by file number, the path from the first file's folder
        self.linked: dict[str, Bytes] = {}  # by that path
        self._opened: dict[str, Any] = {}
        self.first = self._open(data, "")

    def _open(self, data: Bytes, name: str) -> Any:
        cursor = (_Cursor if self._for_job else HeaderCursor)(data)  # a job lists all chunks
        file = open_file(io.BufferedReader(cursor, 1), data.label)
        self._names[identity(file["/"].id)[0]] = name
        return file

    def label_of(self, item: Any) -> str:
        """The URL of the file that holds an h5py object."""
        return self.linked.get(self._names[identity(item.id)[0]], self._data).label

    def find(self, path: bytes) -> Any:
        """The h5py group or dataset at a path of the first file. Raises KeyError."""
        item = self._resolved(self.first["/"].id, path, _MOST_LINKS)
        kinds = {h5i.GROUP: h5py.Group, h5i.DATASET: h5py.Dataset}
        return kinds[item and h5i.get_type(item)](item)

    def followed(self, group: Any, link: bytes) -> Any:
        """As `links.followed`."""
        return self._resolved(group, link, _MOST_LINKS)

    def _resolved(self, item: Any, path: bytes, links_left: int) -> Any:
        item = h5o.open(item, b"/") if path.startswith(b"/") else item
        for link in (each for each in path.split(b"/") if each not in (b"", b".")):
            if not (isinstance(item, h5g.GroupID) and links_left and item.links.exists(link)):
                return None
            kind = item.links.get_info(link).type
            if kind == h5l.TYPE_HARD:
                item = h5o.open(item, link)
            elif kind == h5l.TYPE_SOFT:
                item = self._resolved(item, item.links.get_val(link), links_left - 1)
            elif kind == h5l.TYPE_EXTERNAL:
                name, inner = item.links.get_val(link)
                root = self._root(item, os.fsdecode(name))
                item = root and self._resolved(root, inner, links_left - 1)
            else:
                return None
        return item

    def _root(self, holder: Any, name: str) -> Any:
        """The root group of the file that the file of `holder` calls `name`, if it is there."""
        name = posixpath.basename(name) if name.startswith("/") else name  # as HDF5 tries too
        folder = posixpath.dirname(self._names[identity(holder)[0]])
        name = posixpath.normpath(posixpath.join(folder, name))
        if name not in self._opened:
            if (data := self._data.beside([name])[0]) is None:
                return None
            self.linked[name], self._opened[name] = data, self._open(data, name)
            self._closing.callback(self._opened[name].close)
        return self._opened[name]["/"].id
