"""Where a Zarr store's keys live: the protocol, a folder, and a zip file."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from tpose.core.damage import report_as_damaged
from tpose.core.errors import os_errors
from tpose.core.model import join
from tpose.storage.bytes import Bytes
from tpose.storage.files import File

PARTIAL = ".tpose-partial"  # in a shared store, the folder of values that are being written
UNREADABLE = -1  # the size of an entry such as a broken link

Entry = tuple[str, int, object]
"""A key, the size of its value, and a token that changes with the value, such as an ETag."""


class KeyFilter(Protocol):
    """Says which keys a listing may leave out."""

    def wants(self, key: str) -> bool:
        """Whether this key is wanted or, for a folder, any key within that folder."""

    def resume_after(self, key: str) -> str:
        """The key after which a sorted listing that has reached `key` should go on.

        No wanted key lies in between, so the listing may skip ahead.
        """


class Store(Protocol):
    """Bytes by key. Only "not found" means that a key is absent; other failures raise."""

    remote: bool = False

    def get(self, key: str, start: int = 0, count: int | None = None) -> Any | None:
        """A value or a part of it; a negative `start` counts from its end."""

    def get_at_most(self, key: str, limit: int) -> Any | None:
        """A whole value, or only its start if it is longer than `limit`."""
        return self.get(key, 0, limit)

    def children(self, key: str) -> list[tuple[str, bool]] | None:
        """The names below a key and whether each is a folder; None if it cannot be listed."""

    def listing(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        """An entry for every value below `key`."""

    def entries(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        """As `listing`, but with unreadable things such as broken links, of size `UNREADABLE`."""
        return self.listing(key, only)

    def local_folder(self) -> str | None:
        """The folder in which each key is a file that may be opened directly, if there is one."""
        return None

    def for_library(self, key: str) -> tuple[Any, str]:
        """The store and path that zarr-python opens a node by."""

    def close(self) -> None:
        """Release the store."""
        return


class WritableStore(Store, Protocol):
    """A store that a target is built in."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Set a value."""

    def begin(self, key: str) -> File:
        """A file for a value that is written in several parts, as a shard is."""

    def end(self, key: str, file: File) -> None:
        """Store the file from `begin` under its key."""


def names_below(key: str, paths: Iterable[str]) -> list[tuple[str, bool]]:
    """The result of `Store.children`, worked out from a list of all keys."""
    prefix = f"{key}/" if key else ""
    below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return sorted({(name.partition("/")[0], "/" in name) for name in below if name})


def fingerprint_of(entries: Iterable[Entry]) -> str:
    """A digest that changes when any value does, whatever the order of the listing."""
    total = 0
    for entry in entries:
        # A target may be built within the source's folder.
        if ".tpose-" not in entry[0] and entry[1] != UNREADABLE:
            total += int.from_bytes(hashlib.blake2b(repr(entry).encode(), digest_size=16).digest())
    return f"{total:x}"


class Folder(WritableStore):
    """A store in a local folder.

    If it is `shared` between processes, each value is written under a temporary name and then
    renamed, so that two processes may write the same key at once.
    """

    def __init__(self, path: str, label: str, *, shared: bool = False) -> None:
        self._path, self._label, self._shared = os.path.abspath(path), label, shared
        self._partial: dict[str, str] = {}

    def get(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        path = f"{self._path}/{key}"
        with os_errors(f"read {self._label}/{key}"):
            try:
                file = File(os.open(path, os.O_RDONLY), f"{self._label}/{key}")
            except (FileNotFoundError, NotADirectoryError):
                if _is_behind_broken_link(path):
                    raise
                return None
        with contextlib.closing(file):
            size = file.size() or 0
            start = max(0, size + start) if start < 0 else min(start, size)
            return file.read_at(start, size - start if count is None else min(count, size - start))

    def children(self, key: str) -> list[tuple[str, bool]]:
        with (
            os_errors(f"read {join(self._label, key)}"),
            os.scandir(f"{self._path}/{key}") as found,
        ):
            return sorted((entry.name, entry.is_dir()) for entry in found)

    def listing(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        return (entry for entry in self.entries(key, only) if entry[1] != UNREADABLE)

    def entries(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        """Walk the folder. Links are followed, except those that lead back to a folder above."""
        folders: list[tuple[str, tuple[object, ...]]] = [(key, ())]  # each with its ancestors
        while folders:
            folder, above = folders.pop()
            prefix = f"{folder}/" if folder else ""
            with os_errors(f"read {join(self._label, folder)}"):
                # With a descriptor, the system looks up one name for each file, not a whole path.
                descriptor = os.open(f"{self._path}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
                with contextlib.closing(File(descriptor, folder)), os.scandir(descriptor) as found:
                    status = os.fstat(descriptor)
                    if (identity := (status.st_dev, status.st_ino)) in above:
                        continue
                    above = (*above, identity)
                    for entry in found:
                        name = prefix + entry.name
                        if only and not only.wants(name):
                            continue
                        if entry.is_file():
                            status = entry.stat()
                            yield name, status.st_size, status.st_mtime_ns
                        elif entry.is_dir():
                            folders.append((name, above))
                        else:
                            yield name, UNREADABLE, None

    def local_folder(self) -> str | None:
        return None if self._shared else self._path

    def for_library(self, key: str) -> tuple[Any, str]:
        from zarr.storage import LocalStore

        return LocalStore(os.path.join(self._path, key), read_only=True), ""

    def put(self, key: str, data: bytes | memoryview) -> None:
        with contextlib.closing(self.begin(key)) as file:
            file.write_at(0, data)
            self.end(key, file)

    def begin(self, key: str) -> File:
        path, flags = f"{self._path}/{key}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if self._shared:
            path = self._partial[key] = f"{self._path}/{PARTIAL}/{os.urandom(12).hex()}"
        with os_errors(f"write {self._label}"):
            try:
                return File(os.open(path, flags, 0o666), self._label)
            except FileNotFoundError:
                self._make_parent(path)
                return File(os.open(path, flags, 0o666), self._label)

    def end(self, key: str, file: File) -> None:
        file.close()
        if self._shared:
            with os_errors(f"write {self._label}"):
                self._make_parent(f"{self._path}/{key}")
                os.replace(self._partial.pop(key), f"{self._path}/{key}")

    def _make_parent(self, path: str) -> None:
        os.stat(self._path)  # a late writer must not bring back a store that is gone
        os.makedirs(os.path.dirname(path), exist_ok=True)


def _is_behind_broken_link(missing: str) -> bool:
    """Whether a missing path lies at or behind a dangling link, as git-annex leaves them."""
    while not os.access(missing, os.F_OK):
        if os.path.islink(missing):
            return True
        missing = os.path.dirname(missing)
    return False


class Zipped(Store):
    """A store in a zip file, perhaps inside one top folder. Closing it closes the file."""

    def __init__(self, file: Bytes, path: str, root: str) -> None:
        import zipfile

        self._file, self._path, self._root = file, path, root
        self._zip = zipfile.ZipFile(file.stream())
        top = f"{root}/" if root else ""
        self._members = {
            member.filename.removeprefix(top): member
            for member in self._zip.infolist()
            if member.filename and not member.is_dir() and member.filename.startswith(top)
        }
        self._library: Any = None

    def get(self, key: str, start: int = 0, count: int | None = None) -> bytes | None:
        if (member := self._members.get(key)) is None:
            return None
        with report_as_damaged(self._path, key), self._zip.open(member) as value:
            value.seek(max(0, member.file_size + start) if start < 0 else start)
            return value.read(-1 if count is None else count)

    def children(self, key: str) -> list[tuple[str, bool]]:
        return names_below(key, self._members)

    def listing(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        for name, member in self._members.items():
            if (not key or name.startswith(f"{key}/")) and (only is None or only.wants(name)):
                yield name, member.file_size, member.CRC

    def for_library(self, key: str) -> tuple[Any, str]:
        from zarr.storage import ZipStore

        if self._file.is_remote:
            from tpose.storage.bucket.for_zarr import ZarrAdapter

            return ZarrAdapter(self), key
        self._library = self._library or ZipStore(self._path, mode="r")
        return self._library, join(self._root, key)

    def close(self) -> None:
        self._zip.close()
        self._file.close()
        if self._library:
            self._library.close()
