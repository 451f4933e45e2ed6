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
from collections.abc import Iterable
from typing import Any

import h5py
from h5py import h5, h5a, h5g, h5i, h5l, h5o

from tpose.core.sizes import KIB
from tpose.formats.hdf5.links import identity
from tpose.formats.hdf5.opening import open_file
from tpose.storage.bucket.file import HeaderCursor
from tpose.storage.bytes import Bytes

_MOST_LINKS = 16  # on the way to one object, as in the library
# A node of a B-tree of chunks: a signature, a kind, a level and a count, then two siblings. After
# that, 65 keys alternate with 64 addresses of children.
_NODE, _CHILDREN = struct.Struct("<5sBH16x"), 64
# Rehearsals fetch pieces of this size, and no more than the cache keeps until they are read.
_PIECE, _MOST_PIECES, _REHEARSALS = 8 * KIB, 512, 8
_SMALL = 16 * KIB  # the values of such an array, as of a coordinate, are read like a header


class _Cursor(HeaderCursor):
    """When the library reads an inner node of a chunk index that it `lists`, all its children are
    fetched. The library would ask for them one at a time: 64 waits for 4,096 chunks.
    """

    def __init__(self, data: Bytes, *, lists: bool) -> None:
        super().__init__(data)
        self._lists = lists

    def readinto(self, memory: Any) -> int:
        # A fetching thread that collected an h5py object would wait for h5py's lock, held here.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            count = super().readinto(memory)
            key, odd = divmod(count - _NODE.size - 8 * _CHILDREN, _CHILDREN + 1)
            if self._lists and key > 0 and not odd:
                signature, level, used = _NODE.unpack_from(memory)
                if signature == b"TREE\x01" and level and used <= _CHILDREN:
                    children = struct.unpack_from("<" + f"{key}xQ" * used, memory, _NODE.size)
                    self._data.prefetch(children, count)
            return count
        finally:
            if was_enabled:
                gc.enable()


class _Rehearsal(Bytes):
    """The cached parts of a file. A read of another part fails, and its pieces are `missed`."""

    def __init__(self, data: Bytes) -> None:
        self._data, self.label, self.missed = data, data.label, set[int]()
        self._seen: set[Any] = set()

    def size(self) -> int | None:
        return self._data.size()

    def fingerprint(self) -> str:
        return self._data.fingerprint()

    def read_at(self, offset: int, count: int) -> bytes:
        if not self._data.is_cached(offset, count):
            self.prefetch([offset], count)
            raise OSError("not fetched yet")
        return self._data.read_at(offset, count)

    def prefetch(self, offsets: Iterable[int], run: int) -> None:
        for at in offsets:
            if not self._data.is_cached(at, run):
                self.missed.update(range(at - at % _PIECE, at + run, _PIECE)[:_MOST_PIECES])

    def visit(self, group: Any, path: bytes, *, lists: bool) -> None:
        """Read what hard links lead to. Each step goes as far as the cache allows."""
        item, links = h5o.open(group, path), list[bytes]()
        if identity(item) in self._seen or len(self.missed) > _MOST_PIECES:
            return
        self._seen.add(identity(item))
        with contextlib.suppress(Exception):
            h5a.iterate(item, lambda _: None)
        with contextlib.suppress(Exception):
            if isinstance(item, h5g.GroupID):
                item.links.iterate(links.append, order=h5.ITER_NATIVE)
            elif lists and item.get_storage_size() <= _SMALL:  # which walks a chunk index
                if offset := item.get_offset():
                    self.prefetch([offset], item.get_storage_size())
                else:
                    item.chunk_iter(lambda chunk: self.prefetch([chunk.byte_offset], chunk.size))
        for link in links:
            with contextlib.suppress(Exception):
                if item.links.get_info(link).type == h5l.TYPE_HARD:
                    self.visit(item, link, lists=lists)


def fetch_structure(data: Bytes, name: str, *, lists: bool) -> None:
    """Bring the headers at and below the node `name` into the cache, many at a time.

    The library reads one header after the other, and holds its lock while it waits, so the files
    of a join would wait in turn too. Here it walks only what is cached, and all that it has missed
    is then fetched without the lock. Failures are left to the reading that follows.
    """
    left = _MOST_PIECES
    for _ in range(_REHEARSALS):
        rehearsal = _Rehearsal(data)
        stream = io.BufferedReader(_Cursor(rehearsal, lists=lists), 1)
        with contextlib.suppress(Exception), h5py.File(stream, "r") as file:
            rehearsal.visit(file.id, os.fsencode(name or "/"), lists=lists)
        if not (missed := sorted(rehearsal.missed)[:left]):
            return
        data.prefetch(missed, _PIECE)
        left -= len(missed)


class RemoteFiles:
    """A file at a URL, and those that its links have led to. `closing` closes the latter."""

    def __init__(self, data: Bytes, closing: contextlib.ExitStack, *, for_job: bool) -> None:
        self._data, self._closing, self._for_job = data, closing, for_job
        self._names: dict[Any, str] = {}  # by file number, the path from the first file's folder
        self.linked: dict[str, Bytes] = {}  # by that path
        self._opened: dict[str, Any] = {}
        self.first = self._open(data, "")

    def _open(self, data: Bytes, name: str) -> Any:
        cursor = _Cursor(data, lists=self._for_job)  # a job lists all chunks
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
