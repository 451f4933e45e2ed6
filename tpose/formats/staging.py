"""Builds a target under a temporary name, and publishes it whole or not at all.

Beside a target `x`, the file `.x.tpose-part` is the lock. It is also the new target itself when
that is a file, and is always the last of a run's files to go. So whatever lies there without it
is the remainder of a deletion by hand, and is never trusted.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
from contextlib import AbstractContextManager
from typing import Protocol

from tpose.core.errors import TposeError, attempt
from tpose.core.model import ancestors
from tpose.formats.base import Place
from tpose.formats.files import File
from tpose.formats.permissions import copy_permissions, copy_store_permissions
from tpose.formats.syscalls import exchange as _exchange
from tpose.formats.syscalls import sync_file_system

SCRATCH = ".tpose-scratch-"


class Staging(Protocol):
    """The lock on one target, and the temporary things that go with it."""

    def check(self) -> object:
        """Refuse, without writing, what `lock` would refuse for good."""
        return None

    def is_finished(self) -> bool:
        """Whether the target has been published."""

    def lock(self) -> None:
        """Take the lock, or fail at once."""

    def confirm_lock(self) -> None:
        """Fail if another run has taken the lock, which is possible only in a bucket."""
        return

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


class Stage(Staging):
    """For a local file or folder. `target` is no link."""

    def __init__(self, target: str, label: str) -> None:
        self._target, self._label = target, label
        folder, name = os.path.split(target)
        self._folder = folder or "."
        if len(os.fsencode(name)) > 200:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self._part = os.path.join(self._folder, f".{name}.tpose-part")
        prefix = self._part.removesuffix("part")
        self._store = prefix + "store"  # the new target, when that is a folder
        self._old = prefix + "old"  # the former one, where two folders cannot be exchanged
        self._journal = prefix + "journal"
        self._next = prefix + "next"  # the journal, while it is written
        self._scratch = prefix + "scratch"
        self._file: File | None = None
        self._is_folder = False
        self._inherited = False  # whether an earlier run left the part
        self._others = False  # whether anything but the part may exist

    @property
    def _locked(self) -> File:
        assert self._file is not None
        return self._file

    def is_finished(self) -> bool:
        return _is_taken(self._target)

    def lock(self) -> None:
        """Take the lock, and put back a target that a killed run had moved aside."""
        with attempt(f"write {self._label}"):
            while self._file is None:
                self._file = self._try_lock()
            if self._inherited:
                self._recover()
            elif any(os.access(p, os.F_OK) for p in (self._journal, self._store, self._scratch)):
                self._others = True
                self._remove_others()

    def _try_lock(self) -> File | None:
        """None if the part's last holder has just finished with it."""
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            file = File(os.open(self._part, flags | os.O_EXCL, 0o666), self._label)
        except FileExistsError:
            file = File(os.open(self._part, flags, 0o666), self._label)
            self._inherited = self._others = True
        try:
            fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy(self._label) from None
        except OSError:  # a file system without locks, as on some clusters
            pass
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.descriptor), os.lstat(self._part)):
                return file
        return None

    def clear(self) -> None:
        if self._inherited:
            with attempt(f"clear what an earlier run left beside {self._label}"):
                self._remove_others()
                os.ftruncate(self._locked.descriptor, 0)

    def place(self, *, folder: bool, base: str | None) -> Place:
        if not folder:
            return Place(self._part, self._label, self._file, base=base)
        self._is_folder = self._others = True
        return Place(self._store, self._label, base=base)

    def scratch(self, folder: str) -> str:
        """Reached through a link beside the target, so that any later run can clear it."""
        self._others = True
        with attempt(f"write scratch in {folder}"):
            if not os.path.isdir(self._scratch):
                self._remove_scratch()
                real = self._scratch
                if not os.path.samefile(folder, self._folder):
                    # At random, since targets on two machines may have one path and one scratch.
                    real = os.path.join(os.path.realpath(folder), SCRATCH + os.urandom(12).hex())
                    os.symlink(real, self._scratch)
                os.mkdir(real)
            return os.path.realpath(self._scratch)

    def sync(self) -> None:
        if self._is_folder:
            sync_disk(self._folder)
        else:
            self._locked.sync()
        if os.path.isdir(self._scratch):
            sync_disk(self._scratch)

    def read_journal(self) -> bytes | None:
        if not self._inherited or not os.path.exists(self._journal):
            return None
        if self._is_folder and not os.path.isdir(self._store):
            return None
        with attempt(f"read the journal of {self._label}"), open(self._journal, "rb") as file:
            return file.read()

    def write_journal(self, content: bytes) -> None:
        self._others = True
        flags, label = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, f"the journal of {self._label}"
        with contextlib.closing(File.open(self._next, flags, label)) as file:
            file.write_at(0, content)
            file.sync()
        with attempt(f"write {label}"):
            os.rename(self._next, self._journal)

    def publish(
        self,
        place: Place,
        name: str | None,
        around: AbstractContextManager[object],
        *,
        replace: bool,
    ) -> None:
        with attempt(f"write {self._label}"):
            if place.file:
                self._publish_file(replace=replace or place.base is not None)
            elif name is None or place.base is None:
                self._publish_folder("", replace=replace)
            else:
                # Move in the array, or the first of its groups that the store lacks.
                missing = (g for g in ancestors(name) if not os.path.exists(_in(self._target, g)))
                with around:
                    self._publish_folder(next(missing, name), replace=replace)

    def _publish_file(self, *, replace: bool) -> None:
        """Rename the part. A file that it replaces stays until the new one is on disk."""
        file = self._locked
        if exists := self._occupied(self._target, replace):
            copy_permissions(self._target, self._part)
            file.sync()
        # Closing a copy reports late write errors, as on NFS, and keeps the lock.
        os.close(os.dup(file.descriptor))
        self._remove_others()
        os.rename(self._part, self._target)
        self._file = None
        file.close()
        if exists:
            sync_folder(self._folder)

    def _publish_folder(self, inner: str, *, replace: bool) -> None:
        """Move the new store, or the folder `inner` of it, to the same place in the target."""
        new, destination = _in(self._store, inner), _in(self._target, inner)
        if exists := self._occupied(destination, replace):
            copy_store_permissions(destination, new)
            sync_disk(self._folder)
        # An exchange leaves the old store in the new one's place, where no journal may lead.
        if os.path.exists(self._journal):
            remove(self._journal)
            sync_folder(self._folder)
        if not exists:
            os.rename(new, destination)
            return
        if not _exchange(new, destination):
            self._locked.write_at(0, os.fsencode(inner))  # tells `_recover` where it belongs
            self._locked.sync()
            os.rename(destination, self._old)
            os.rename(new, destination)
        sync_folder(os.path.dirname(destination) or ".")

    def release(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError, TposeError):
                self._recover()
                if not os.path.exists(self._journal):
                    self._remove_others()
                    os.unlink(self._part)
            file, self._file = self._file, None
            file.close()

    def _occupied(self, path: str, replace: bool) -> bool:
        exists = _is_taken(path)
        if exists and not replace:
            raise TposeError(
                f"{self._label} appeared while tpose was working.", "Add -f to replace it."
            )
        return exists

    def _recover(self) -> None:
        if os.path.lexists(self._old):
            destination = _in(self._target, os.fsdecode(self._locked.read_at(0, 8192)))
            if os.path.lexists(destination):
                remove(self._old)
            else:
                os.rename(self._old, destination)

    def _remove_others(self) -> None:
        if self._others:
            for path in (self._journal, self._next, self._store):
                remove(path)
            self._remove_scratch()

    def _remove_scratch(self) -> None:
        link = self._scratch
        if os.path.islink(link) and os.path.basename(os.readlink(link)).startswith(SCRATCH):
            remove(os.readlink(link))
        remove(link)


def _is_taken(path: str) -> bool:
    """An empty folder is room for a store."""
    with attempt(f"read {path}"):
        return os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path))


def _in(store: str, inner: str) -> str:
    return os.path.join(store, inner) if inner else store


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
    with contextlib.closing(File.open(folder)) as file, attempt(f"write in {folder}"):
        sync_file_system(file.descriptor)
