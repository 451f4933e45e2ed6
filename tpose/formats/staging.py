"""Builds a target under a temporary name, and publishes it whole or not at all.

Beside a target `x`, the file `.x.tpose-part` is the lock. It is also the new target itself when
that is a file, and is always the last of a run's files to go, so a run that has to create it
knows that no earlier run left anything.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import stat
import sys
from contextlib import AbstractContextManager
from typing import Protocol

from tpose.core.errors import TposeError, attempt
from tpose.core.model import ancestors
from tpose.formats.base import Place
from tpose.formats.files import File

_SCRATCH = ".tpose-scratch-"
_AT_CWD, _EXCHANGE = -100, 2  # Linux's AT_FDCWD; its RENAME_EXCHANGE, and macOS's RENAME_SWAP


class Staging(Protocol):
    """The lock on one target, and the temporary things that go with it."""

    def check(self) -> object:
        """Refuse, without writing, what `lock` would refuse for good."""
        return None

    def lock(self) -> None:
        """Take the lock, or fail at once."""

    def clear(self) -> None:
        """Remove what earlier runs left."""

    def place(self, *, folder: bool, base: str | None) -> Place:
        """Where the sink writes."""

    def scratch(self, folder: str) -> str:
        """A folder, made within `folder`, that goes when the rest does."""

    def sync(self) -> None:
        """Make the place and the scratch folder durable."""

    def read_journal(self) -> bytes | None:
        """What an earlier run recorded, if its work is still there."""

    def write_journal(self, content: bytes) -> None:
        """Replace the journal. While there is one, `release` keeps everything."""

    def publish(
        self,
        place: Place,
        name: str | None,
        around: AbstractContextManager[object],
        *,
        replace: bool,
    ) -> None:
        """Make the place the target. `around` is entered if `name` joins an existing store."""

    def release(self) -> None:
        """Give up the lock, and remove all that is not kept."""


def busy(label: str) -> TposeError:
    """The error for a target that is locked."""
    return TposeError(
        f"another run of tpose is writing {label}.", "Wait for it to end, or choose another target."
    )


def scratch_name(target: str) -> str:
    """The same for each run on one target."""
    return _SCRATCH + hashlib.sha256(os.fsencode(target)).hexdigest()[:24]


class Stage(Staging):
    """For a local file or folder."""

    def __init__(self, target: str, label: str) -> None:
        # Write through a link, as cp does.
        self.target = os.path.realpath(target) if os.path.islink(target) else target
        self.label = label
        self.folder, name = os.path.split(self.target)
        self.folder = self.folder or "."
        if len(os.fsencode(name)) > 200:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self._prefix = os.path.join(self.folder, f".{name}.tpose-")
        self.file: File | None = None
        self.fresh, self._is_folder = True, False
        self._others = False  # whether any file but the lock may exist

    def path(self, role: str) -> str:
        """The name of a temporary file: part, store, old, journal, next or scratch."""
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
                    raise busy(self.label) from None
                except OSError:  # a file system without locks, as on some clusters
                    pass
                with contextlib.suppress(FileNotFoundError):  # its last holder just finished
                    if os.path.samestat(os.fstat(file.descriptor), os.lstat(part)):
                        self.file = file
            if not self.fresh:
                self._recover()

    def clear(self) -> None:
        assert self.file is not None
        # Whoever deletes the part by hand may leave the rest.
        if not self.fresh or os.access(self._prefix + "journal", os.F_OK):
            self._others = True
            with attempt(f"clear what an earlier run left beside {self.label}"):
                self._remove_others()
                os.ftruncate(self.file.descriptor, 0)

    def place(self, *, folder: bool, base: str | None) -> Place:
        self._is_folder = folder
        path = self.path("store" if folder else "part")
        return Place(path, self.label, None if folder else self.file, base=base)

    def scratch(self, folder: str) -> str:
        """Reached through a link beside the target, so that any later run can clear it."""
        link = self.path("scratch")
        with attempt(f"write scratch in {folder}"):
            if not os.path.isdir(link):
                self._remove_scratch()
                real = os.path.join(
                    os.path.abspath(folder), scratch_name(os.path.abspath(self.target))
                )
                if os.path.samefile(folder, self.folder):
                    os.mkdir(link)
                else:
                    os.symlink(real, link)
                    remove(real)
                    os.mkdir(real)
            return os.path.realpath(link)

    def sync(self) -> None:
        assert self.file is not None
        sync_disk(self.folder) if self._is_folder else self.file.sync()
        if os.path.isdir(scratch := self._prefix + "scratch"):
            sync_disk(scratch)

    def read_journal(self) -> bytes | None:
        if self.fresh or not os.path.exists(journal := self.path("journal")):
            return None
        if self._is_folder and not os.path.isdir(self.path("store")):
            return None
        with attempt(f"read the journal of {self.label}"), open(journal, "rb") as file:
            return file.read()

    def write_journal(self, content: bytes) -> None:
        flags, label = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, f"the journal of {self.label}"
        with contextlib.closing(File.open(self.path("next"), flags, label)) as file:
            file.write_at(0, content)
            file.sync()
        with attempt(f"write {label}"):
            os.rename(self.path("next"), self.path("journal"))

    def publish(
        self,
        place: Place,
        name: str | None,
        around: AbstractContextManager[object],
        *,
        replace: bool,
    ) -> None:
        if place.file:
            self._publish_file(replace=replace or place.base is not None)
            return
        # An exchange leaves the old store in the new one's place, where no journal may lead.
        if os.path.exists(self.path("journal")):
            remove(self.path("journal"))
            sync_folder(self.folder)
        if name is None or place.base is None:
            self._publish_folder(place.path, "", replace=replace)
            return
        # Move in the array, or the first of its groups that the store lacks.
        missing = (g for g in ancestors(name) if not os.path.exists(os.path.join(self.target, g)))
        inner = next(missing, name)
        with around:
            self._publish_folder(os.path.join(place.path, inner), inner, replace=replace)

    def _publish_file(self, *, replace: bool) -> None:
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

    def _publish_folder(self, new: str, inner: str, *, replace: bool) -> None:
        """Move the folder `new` to the target, or to the path `inner` within it."""
        assert self.file is not None
        destination = os.path.join(self.target, inner) if inner else self.target
        with attempt(f"write {self.label}"):
            if not self._occupied(destination, replace):
                os.rename(new, destination)
                return
            shutil.copymode(destination, new)
            sync_disk(self.folder)
            if not _exchange(new, destination):
                self.file.write_at(0, os.fsencode(inner))  # tells `_recover` where it belongs
                self.file.sync()
                os.rename(destination, self.path("old"))
                os.rename(new, destination)
            sync_folder(os.path.dirname(destination) or ".")

    def release(self) -> None:
        if self.file is not None:
            with contextlib.suppress(OSError, TposeError):
                self._recover()
                if not os.path.exists(self._prefix + "journal"):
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
            for role in ("journal", "next", "store"):
                remove(self._prefix + role)
            self._remove_scratch()

    def _remove_scratch(self) -> None:
        link = self._prefix + "scratch"
        if os.path.islink(link) and os.path.basename(os.readlink(link)).startswith(_SCRATCH):
            remove(os.readlink(link))
        remove(link)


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


def sync_disk(folder: str) -> None:
    """Put all that was written to a folder's disk on it: one call instead of one a chunk."""
    if sys.platform != "linux":
        os.sync()
        return
    with contextlib.closing(File.open(folder)) as file, attempt(f"write in {folder}"):
        if ctypes.CDLL(None, use_errno=True).syncfs(file.descriptor):
            raise OSError(ctypes.get_errno(), "syncfs")


def _exchange(first: str, second: str) -> bool:
    """Swap two folders atomically, if the system can."""
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_CWD, one, _AT_CWD, other, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(one, other, _EXCHANGE) == 0)
