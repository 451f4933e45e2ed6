"""Builds a local target under a temporary name, and publishes it whole or not at all.

Beside a target `x`, the *part* file `.x.tpose-part` is the lock. If the target is a file, the part
is also the new target itself. A run always removes the part last, so a journal or a store that lies
there without a part was left by a deletion by hand, and is never trusted.

Some file systems have no locks, and on others a lock holds for one host only. So a run that cannot
lock the part, or that finds one already there, also takes a claim (see `claims.py`). The earlier
run may not be dead after all, so the two share nothing: the later run writes a new file, or a store
with a private name. The earlier run finds that the part is no longer its own, and stops.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
from typing import TYPE_CHECKING

from tpose.core.errors import TposeError, busy, os_errors
from tpose.core.model import ancestors
from tpose.publish.kept_scratch import KeptScratch
from tpose.publish.permissions import copy_permissions, copy_store_permissions
from tpose.publish.place import Place
from tpose.publish.protocol import Added, Staging
from tpose.publish.replacing import appeared
from tpose.storage.files import File
from tpose.storage.folders import remove, sync_disk, sync_folder
from tpose.storage.syscalls import exchange

if TYPE_CHECKING:
    from tpose.publish.local_claims import LocalClaim


class LocalStaging(Staging):
    """The staging of a local file or folder. The caller has resolved `target` if it was a link."""

    def __init__(self, target: str, label: str) -> None:
        self._target, self._label = target, label
        folder, name = os.path.split(target)
        self._folder = folder or "."
        if len(os.fsencode(name)) > 200:
            import hashlib

            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self._part = os.path.join(self._folder, f".{name}.tpose-part")
        prefix = self._part.removesuffix("part")
        self._kept_store = prefix + "store"  # where a later run looks for an unfinished store
        self._store = self._kept_store  # the new target, when that is a folder
        self._old = prefix + "old"  # the old store, if the two cannot be swapped at once
        self._journal = prefix + "journal"
        self._next = prefix + "next"  # the journal, while it is written
        self._scratch = KeptScratch(prefix + "scratch")
        self._claims = prefix + "claims"
        self._claim: LocalClaim | None = None
        self._file: File | None = None
        self._is_folder = False
        self._part_is_inherited = False  # whether an earlier run left the part
        self._has_other_files = False  # whether any file but the part may exist

    @property
    def _locked(self) -> File:
        assert self._file is not None
        return self._file

    def is_finished(self) -> bool:
        return _is_taken(self._target)

    def lock(self) -> None:
        """Take the lock, and put back a target that a killed run had moved aside."""
        with os_errors(f"write {self._label}"):
            while self._file is None:
                self._file = self._try_lock()
            if self._claim:
                self._take_over(self._claim)
            others = (self._journal, self._store, self._scratch.path)
            if self._part_is_inherited:
                self._recover()
            elif any(os.access(path, os.F_OK) for path in others):
                self._has_other_files = True
                self._remove_other_files()

    def _try_lock(self) -> File | None:
        """Open and lock the part. None means that another run has just renamed or removed it."""
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            file = File(os.open(self._part, flags | os.O_EXCL, 0o666), self._label)
        except FileExistsError:
            file = File(os.open(self._part, flags, 0o666), self._label)
            self._part_is_inherited = self._has_other_files = True
        has_flock = self._flock(file)
        needs_claim = self._part_is_inherited or not has_flock or os.access(self._claims, os.F_OK)
        if needs_claim and self._claim is None:
            from tpose.publish.local_claims import LocalClaim

            self._claim = LocalClaim(self._claims, self._label, has_flock=has_flock)
            self._claim.acquire()
            self._claim.keep_alive()
        return file if is_at(file, self._part) else None

    def _flock(self, file: File) -> bool:
        """Lock a file. False on a file system without locks, as some clusters have."""
        try:
            fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy(self._label) from None
        except OSError:
            return False
        return True

    def _take_over(self, claim: LocalClaim) -> None:
        """Put unfinished work out of reach of the run that began it."""
        # Without a lock, another run may have used the part since this run created it.
        self._part_is_inherited = self._part_is_inherited or bool(self._locked.size())
        self._has_other_files = True
        self._store = claim.take_store(self._kept_store)
        if claim.displaced_a_silent_run and os.path.exists(self._journal):
            self._renew_part(copy=True)
            self._scratch.detach()

    def _renew_part(self, *, copy: bool) -> None:
        """Put a new file in the part's place, since an earlier run may still write the old one."""
        assert self._claim is not None
        path = self._claim.private_path("part")
        if copy:
            shutil.copyfile(self._part, path)
        with contextlib.closing(File.open(path, os.O_RDWR | os.O_CREAT, self._label)) as new:
            self._flock(new)
            if copy:
                new.sync()
            self._require_lock()
            os.rename(path, self._part)
            # A place that was handed out holds the same `File`, so only its descriptor changes.
            self._locked.descriptor, new.descriptor = new.descriptor, self._locked.descriptor

    def confirm_lock(self) -> None:
        if self._claim:
            self._claim.confirm()
        else:
            self._require_lock()

    def _has_lock(self) -> bool:
        is_ours = self._claim.is_held() if self._claim else not os.access(self._claims, os.F_OK)
        with os_errors(f"write {self._label}"):
            return is_ours and is_at(self._locked, self._part)

    def _require_lock(self) -> None:
        if not self._has_lock():
            raise self._lost()

    def _lost(self) -> TposeError:
        """The error for a run whose lock has been taken."""
        return TposeError(
            f"another run of tpose, or another program, has taken the unfinished {self._label}.",
            "Run again once nothing else is writing to it, or choose another target.",
        )

    def clear(self) -> None:
        if self._part_is_inherited:
            with os_errors(f"clear what an earlier run left beside {self._label}"):
                self._require_lock()
                self._remove_other_files()
                self._renew_part(copy=False)

    def place(self, *, folder: bool, base: str | None) -> Place:
        if not folder:
            return Place(self._part, self._label, self._file, existing_container=base)
        self._is_folder = self._has_other_files = True
        return Place(self._store, self._label, existing_container=base)

    def scratch(self, folder: str) -> str:
        self._has_other_files = True
        with os_errors(f"write scratch in {folder}"):
            return self._scratch.make(folder, private=self._claim is not None)

    def sync(self) -> None:
        if self._is_folder:
            sync_disk(self._folder)
        else:
            self._locked.sync()
        self._scratch.sync()

    def read_journal(self) -> bytes | None:
        if not self._part_is_inherited or not os.path.exists(self._journal):
            return None
        if self._is_folder and not os.path.isdir(self._store):
            return None
        with os_errors(f"read the journal of {self._label}"), open(self._journal, "rb") as file:
            return file.read()

    def write_journal(self, content: bytes) -> None:
        self._require_lock()
        self._has_other_files = True
        label = f"the journal of {self._label}"
        with contextlib.closing(File.create(self._next, label)) as file:
            file.write_at(0, content)
            file.sync()
        with os_errors(f"write {label}"):
            os.rename(self._next, self._journal)

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        with os_errors(f"write {self._label}"):
            if place.file:
                self._publish_file(replace=replace or place.existing_container is not None)
            elif added is None or place.existing_container is None:
                self._publish_folder("", replace=replace)
            else:
                # Move in the array, or the first of its groups that the store lacks.
                name = added.name
                missing = (g for g in ancestors(name) if not os.path.exists(_in(self._target, g)))
                with added.around:
                    self._publish_folder(next(missing, name), replace=replace)

    def _publish_file(self, *, replace: bool) -> None:
        """Rename the part. A file that it replaces stays until the new one is on disk."""
        file = self._locked
        if exists := self._occupied(self._target, replace):
            copy_permissions(self._target, self._part)
            file.sync()
        # Closing a duplicate descriptor reports late write errors, as on NFS, and keeps the lock.
        os.close(os.dup(file.descriptor))
        self._require_lock()
        self._remove_other_files()
        source = self._part
        if self._claim:  # under a private name, no other file can take its place before the rename
            source = self._claim.private_path("part")
            os.rename(self._part, source)
            if not is_at(file, source):
                raise self._lost()
        os.rename(source, self._target)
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
        self._require_lock()
        # A swap puts the old store where the new one was, so the journal must go first, or a
        # resumed run could take the old store for its own work.
        if os.path.exists(self._journal):
            remove(self._journal)
            sync_folder(self._folder)
        if not exists:
            os.rename(new, destination)
            return
        if not exchange(new, destination):
            self._locked.write_at(0, os.fsencode(inner))  # tells `_recover` where it belongs
            self._locked.sync()
            os.rename(destination, self._old)
            os.rename(new, destination)
        sync_folder(os.path.dirname(destination) or ".")

    def release(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError, TposeError):
                if self._has_lock():
                    self._tidy()
        if self._claim:
            with contextlib.suppress(OSError):
                self._claim.withdraw()
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _tidy(self) -> None:
        """Remove this run's temporary files, unless a journal keeps them for `--resume`."""
        self._recover()
        if not os.path.exists(self._journal):
            self._remove_other_files()
            os.unlink(self._part)
        elif self._store != self._kept_store and os.path.isdir(self._store):
            remove(self._kept_store)
            os.rename(self._store, self._kept_store)

    def _occupied(self, path: str, replace: bool) -> bool:
        """Whether something is at `path`. That is an error unless it may be replaced."""
        exists = _is_taken(path)
        if exists and not replace:
            raise appeared(self._label, path)
        return exists

    def _recover(self) -> None:
        """Finish or undo a replacement that was killed between its two renames."""
        if os.path.lexists(self._old):
            destination = _in(self._target, os.fsdecode(self._locked.read_at(0, 8192)))
            if os.path.lexists(destination):
                remove(self._old)
            else:
                os.rename(self._old, destination)

    def _remove_other_files(self) -> None:
        if self._has_other_files:
            for path in (self._journal, self._next, self._store, self._kept_store):
                remove(path)
            self._scratch.remove()


def is_at(file: File, path: str) -> bool:
    """Whether a path still leads to an open file."""
    try:
        return os.path.samestat(os.fstat(file.descriptor), os.lstat(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # NFS gives the second
            raise
        return False


def _is_taken(path: str) -> bool:
    """Whether something is at `path`. An empty folder does not count."""
    with os_errors(f"read {path}"):
        return os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path))


def _in(store: str, inner: str) -> str:
    return os.path.join(store, inner) if inner else store
