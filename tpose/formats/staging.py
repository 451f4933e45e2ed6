"""Builds a target under a temporary name, and publishes it whole or not at all.

Beside a target `x`, the file `.x.tpose-part` is the lock. It is also the new target itself when
that is a file, and is always the last of a run's files to go, so a run that has to create it
knows that no earlier run left anything.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
import stat
import sys

from tpose.core.errors import TposeError, attempt
from tpose.formats.files import File

_AT_CWD, _EXCHANGE = -100, 2  # Linux's AT_FDCWD; its RENAME_EXCHANGE, and macOS's RENAME_SWAP


class Stage:
    """The lock on one target, and the temporary files that go with it."""

    def __init__(self, target: str, label: str) -> None:
        # Write through a link, as cp does.
        self.target = os.path.realpath(target) if os.path.islink(target) else target
        self.label = label
        self.folder, name = os.path.split(self.target)
        self.folder = self.folder or "."
        if len(os.fsencode(name)) > 200:
            import hashlib

            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self._prefix = os.path.join(self.folder, f".{name}.tpose-")
        self.file: File | None = None
        self.fresh = True
        self._others = False  # whether any file but the lock may exist

    def path(self, role: str) -> str:
        """The name of a temporary file: part, store, old, journal or scratch."""
        self._others |= role != "part"
        return self._prefix + role

    def lock(self) -> None:
        """Take the lock, and put back a target that a killed run had moved aside."""
        part, flags = self.path("part"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with attempt(f"write {self.label}"):
            while self.file is None:
                try:
                    file = File(os.open(part, flags | os.O_EXCL, 0o666), self.label)
                except FileExistsError:
                    file, self.fresh = File(os.open(part, flags, 0o666), self.label), False
                try:
                    fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise TposeError(
                        f"another run of tpose is writing {self.label}.",
                        "Wait for it to end, or choose another target.",
                    ) from None
                except OSError:  # a file system without locks, as on some clusters
                    pass
                with contextlib.suppress(FileNotFoundError):  # its last holder just finished
                    if os.path.samestat(os.fstat(file.descriptor), os.lstat(part)):
                        self.file = file
            if not self.fresh:
                self._recover()

    def clear(self) -> None:
        """Remove what earlier runs left."""
        if not self.fresh and self.file:
            with attempt(f"clear what an earlier run left beside {self.label}"):
                self._remove_others()
                os.ftruncate(self.file.descriptor, 0)

    def publish_file(self, *, replace: bool) -> None:
        """Rename the part. A file that it replaces stays until the new one is on disk."""
        assert self.file is not None
        with attempt(f"write {self.label}"):
            if exists := self._occupied(self.target, replace):
                with contextlib.suppress(PermissionError):
                    os.fchmod(self.file.descriptor, stat.S_IMODE(os.stat(self.target).st_mode))
                self.file.sync()
            # Closing a copy reports late write errors, as on NFS, and keeps the lock.
            os.close(os.dup(self.file.descriptor))
            self._remove_others()
            os.rename(self.path("part"), self.target)
            file, self.file = self.file, None
            file.close()
            if exists:
                sync_folder(self.folder)

    def publish_folder(self, new: str, inner: str, *, replace: bool) -> None:
        """Move the folder `new` to the target, or to the path `inner` within it."""
        assert self.file is not None
        destination = os.path.join(self.target, inner) if inner else self.target
        with attempt(f"write {self.label}"):
            if not self._occupied(destination, replace):
                os.rename(new, destination)
                return
            shutil.copymode(destination, new)
            sync_disk(self.file)
            if not _exchange(new, destination):
                self.file.write_at(0, os.fsencode(inner))  # tells `_recover` where it belongs
                self.file.sync()
                os.rename(destination, self.path("old"))
                os.rename(new, destination)
            sync_folder(os.path.dirname(destination) or ".")

    def release(self, *, keep: bool) -> None:
        """Give up the lock and, unless `keep` is set, remove every temporary file."""
        if self.file is not None:
            with contextlib.suppress(OSError, TposeError):
                self._recover()
                if not keep:
                    self._remove_others()
                    os.unlink(self.path("part"))
            self.file.close()
            self.file = None

    def _occupied(self, path: str, replace: bool) -> bool:
        exists = os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path))
        if exists and not replace:
            raise TposeError(
                f"{self.label} appeared while tpose was working.", "Add -f to replace it."
            )
        return exists

    def _recover(self) -> None:
        assert self.file is not None
        if os.path.lexists(old := self._prefix + "old"):
            inner = os.fsdecode(self.file.read_at(0, 8192))
            destination = os.path.join(self.target, inner) if inner else self.target
            if os.path.lexists(destination):
                remove(old)
            else:
                os.rename(old, destination)

    def _remove_others(self) -> None:
        if self._others or not self.fresh:
            for role in ("journal", "store", "scratch"):
                remove(self._prefix + role)


def remove(path: str) -> None:
    """Remove a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def sync_folder(path: str) -> None:
    """Put a rename on disk, where the file system has a way to."""
    with contextlib.suppress(OSError, TposeError):
        folder = File.open(path)
        folder.sync()
        folder.close()


def sync_disk(file: File) -> None:
    """Put all that was written to this file's disk on it: one call instead of one a chunk."""
    if sys.platform != "linux":
        os.sync()
    elif ctypes.CDLL(None, use_errno=True).syncfs(file.descriptor):
        with attempt(f"write {file.label}"):
            raise OSError(ctypes.get_errno(), "syncfs")


def _exchange(first: str, second: str) -> bool:
    """Swap two folders atomically, if the system can."""
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_CWD, one, _AT_CWD, other, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(one, other, _EXCHANGE) == 0)
