"""Stages a target in a bucket, where nothing can be renamed or locked.

Chunks go straight to their keys, and the metadata is held back until all is well. An object
`.tpose-run` marks the prefix as unfinished, and says which process is at work on it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import socket
import threading
import time
from contextlib import AbstractContextManager

from zarr.storage import ObjectStore

from tpose.core.errors import TposeError, UsageError, attempt
from tpose.core.model import ancestors, join, parent
from tpose.formats.base import Place
from tpose.formats.locations import Location
from tpose.formats.staging import SCRATCH, Staging, busy, remove, sync_disk
from tpose.formats.zarr.remote import Remote
from tpose.formats.zarr.sink import consolidate
from tpose.formats.zarr.source import is_consolidated, read_document

MARK, _JOURNAL = ".tpose-run", ".tpose-journal"
_BEAT, _SILENCE = 15.0, 60.0  # seconds between signs of life, and without one before a run is dead
_running: set[str] = set()


class RemoteStage(Staging):
    def __init__(self, location: Location, scratch: str) -> None:
        self._location, self._label, self._top = location, str(location), location.name or ""
        self._store = Remote(location)
        if self._store.read_only:
            raise UsageError(f"{location} can only be read.", "Write to a bucket or a folder.")
        self._mark, self._journal = join(self._top, MARK), join(self._top, _JOURNAL)
        digest = hashlib.sha256(os.fsencode(self._label)).hexdigest()  # the same for each run
        self._scratch = os.path.join(scratch, SCRATCH + digest[:24])
        self._token, self._ended = os.urandom(12).hex(), threading.Event()
        self._beating: threading.Thread | None = None
        self._held: dict[str, bytes] = {}
        self._offered: list[str] = []  # those of its own documents that may be stored by now
        self._fresh = True  # no earlier run left a mark
        self._kept = False  # there is a journal
        self._published = False
        self._lost = False  # another run has taken the mark

    def is_finished(self) -> bool:
        return read_document(self._store, self._top, self._label) is not None

    def check(self) -> bytes | None:
        """Refuse a target that exists. Returns the mark of an unfinished one."""
        mark = self._store.get(self._mark)
        finished = mark is not None and self.is_finished()
        if finished or (mark is None and next(self._store.listing(self._top), None)):
            raise TposeError(
                f"{self._label} already exists, and a bucket has no safe way to replace it.",
                "Choose another target, or remove this one first.",
            )
        for group in ancestors(self._top):
            document = read_document(self._store, group, self._label)
            if document and document["node_type"] == "array":
                raise TposeError(f"/{group} in {self._label} is no group.", "Choose another name.")
            # Our metadata would make that store look finished, and clearing it would take ours.
            if not document and self._store.get(join(group, MARK)) is not None:
                raise TposeError(
                    f"{self._label} would lie within the unfinished target of another run.",
                    "Finish that run first, or choose another target.",
                )
        return None if mark is None else bytes(mark)

    def lock(self) -> None:
        if (mark := self.check()) is not None:
            if _alive(mark):
                raise busy(self._label)
            self._fresh, self._kept = False, self.read_journal() is not None
            self._store.put(self._mark, self._sign())
        else:
            self._store.create(self._mark, self._sign())
        self._require_mark()
        _running.add(self._token)
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def _sign(self, alive: bool = True) -> bytes:
        pid, now = os.getpid(), time.time() if alive else 0
        owner = {"token": self._token, "host": _host(), "pid": pid}
        return json.dumps({**owner, "born": _birth(pid), "time": now}).encode()

    def _require_mark(self) -> None:
        if self._token.encode() not in bytes(self._store.get(self._mark) or b""):
            self._lost = True
        self.confirm_lock()

    def confirm_lock(self) -> None:
        if self._lost:
            raise busy(self._label)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT):
            with contextlib.suppress(TposeError):
                self._require_mark()
                self._store.put(self._mark, self._sign())

    def clear(self) -> None:
        if not self._fresh:
            self._empty()

    def _empty(self) -> None:
        # Metadata goes first, so that what is half cleared does not open.
        for key in reversed(self._offered):
            if self._store.get(key) is not None:
                self._store.delete([key])
        self._drop_journal()
        with attempt(f"clear scratch in {self._scratch}"):
            remove(self._scratch)
        keys = (key for key, _, _ in self._store.listing(self._top) if key != self._mark)
        while batch := list(itertools.islice(keys, 1000)):
            self._store.delete(batch)

    def place(self, *, folder: bool, base: str | None) -> Place:
        return Place(self._location.path, self._label, held=self._held, spool=parent(self._scratch))

    def read_journal(self) -> bytes | None:
        stored = None if self._fresh else self._store.get(self._journal)
        return None if stored is None else bytes(stored)

    def write_journal(self, content: bytes) -> None:
        self.confirm_lock()
        self._kept = True
        self._store.put(self._journal, content)

    def _drop_journal(self) -> None:
        if self._kept:
            self._store.delete([self._journal])
            self._kept = False

    def scratch(self, folder: str) -> str:
        with attempt(f"write scratch in {folder}"):
            os.makedirs(self._scratch, exist_ok=True)
        return self._scratch

    def sync(self) -> None:
        if os.path.isdir(self._scratch):
            sync_disk(self._scratch)

    def publish(
        self,
        place: Place,
        name: str | None,
        around: AbstractContextManager[object],
        *,
        replace: bool,
    ) -> None:
        self._require_mark()
        groups = {g: read_document(self._store, g, self._label) for g in ancestors(self._top)}
        for key, content in self._held.items():
            if parent(key) not in groups:
                self._offered.append(key)
            if not groups.get(parent(key)):
                self._store.put(key, content)
        self._published = True
        for group, document in reversed(groups.items()):
            if document and is_consolidated(self._store, group, document):
                with self._store.requesting("write", group):
                    consolidate(ObjectStore(self._store.objects), group, document["zarr_format"])

    def release(self) -> None:
        if self._beating is None:
            return
        self._ended.set()
        self._beating.join()
        _running.discard(self._token)
        with contextlib.suppress(TposeError, OSError):  # the next run clears what is left
            if not self._lost and (self._published or not self._kept):
                remove(self._scratch)
            self._require_mark()
            if self._published:
                self._drop_journal()
            elif self._kept:
                self._store.put(self._mark, self._sign(alive=False))
                return
            else:
                self._empty()
            self._store.delete([self._mark])


def _alive(mark: bytes) -> bool:
    """Whether the run that left a mark may still write."""
    try:
        owner = json.loads(mark)
        if owner["time"] and owner["host"] == _host():
            if owner["pid"] == os.getpid():
                return owner["token"] in _running
            if owner.get("born"):  # a run that is suspended is silent too, and would go on writing
                return bool(_birth(owner["pid"]) == owner["born"])
            with contextlib.suppress(PermissionError):
                os.kill(owner["pid"], 0)  # sends nothing; fails if there is no such process
        return bool(time.time() - owner["time"] < _SILENCE)
    except (ValueError, KeyError, TypeError, OSError):
        return False


def _host() -> str:
    """Where a process's number has its meaning. Containers may share a host's name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _birth(pid: int) -> str | None:
    """When a living process began, where the system tells. Its number alone may be used again."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
