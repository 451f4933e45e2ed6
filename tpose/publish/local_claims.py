"""Claims on a local target, as files in the folder `.x.tpose-claims` beside it.

The file `TOKEN` is a run's claim, and its modification time is the run's heartbeat. What the run
must not share with any other lies beside it, as `TOKEN.store` or `TOKEN.part`.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from tpose.core.errors import os_errors
from tpose.publish.claims import Claim, Owner, host
from tpose.storage.folders import remove

# Seconds between heartbeats, and without one until a run is taken for dead.
BEAT_SECONDS, _SILENCE = 15.0, 60.0


class LocalClaim(Claim):
    """A claim on a local target. `has_flock` says whether this run also holds the file lock."""

    def __init__(self, folder: str, label: str, *, has_flock: bool) -> None:
        super().__init__(label, BEAT_SECONDS, _SILENCE)
        self._folder, self._has_flock = Path(folder).absolute(), has_flock
        self._path = self._folder / self.token

    def private_path(self, kind: str) -> str:
        """A path that no other run will ever write to."""
        return f"{self._path}.{kind}"

    @property
    def displaced_a_silent_run(self) -> bool:
        """Whether the run before this one was only taken for dead, and may yet write."""
        return Owner.SILENT in self.displaced.values()

    def take_store(self, kept: str) -> str:
        """Move an earlier run's store to a private path, and clear that run's other private paths.

        A killed run's store lies beside its claim, and that of a run which ended lies at `kept`.
        """
        own = self.private_path("store")
        killed = [self._folder / f"{token}.store" for token in self.displaced]
        if found := next(filter(os.path.isdir, [*map(str, killed), kept]), None):
            os.rename(found, own)
        for name in self._names():
            if name.endswith((".store", ".part")) and not name.startswith(self.token):
                remove(str(self._folder / name))
        return own

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except FileNotFoundError:
            return []

    def _store(self) -> None:
        while not self._is_stored():
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)
            # A run that withdraws may remove the folder at any moment while it is empty.
            try:
                self._path.write_bytes(self.record(has_flock=self._has_flock))
            except FileNotFoundError:
                if self._folder.is_symlink():
                    raise

    def _others(self) -> dict[str, Owner]:
        found = {}
        for name in self._names():
            if "." not in name and name != self.token:
                with (
                    contextlib.suppress(FileNotFoundError),
                    open(self._folder / name, "rb") as file,
                ):
                    found[name] = self._judge(file.read(), os.fstat(file.fileno()).st_mtime)
        return found

    def _judge(self, record: bytes, heartbeat: float) -> Owner:
        owner = self.owner_of(record, heartbeat)
        if owner is Owner.ENDED or not self._has_flock:
            return owner
        run = json.loads(record)
        if run.get("has_flock") and (owner is Owner.SILENT or run["host"] != host()):
            return Owner.ENDED  # a live run would still hold the file lock that this run has
        return owner

    def _remove(self, token: str) -> None:
        (self._folder / token).unlink(missing_ok=True)

    def _is_stored(self) -> bool:
        # The file is opened, because NFS would answer a stat from its cache.
        with os_errors(f"write {self._label}"):
            try:
                os.close(os.open(self._path, os.O_RDONLY))
            except FileNotFoundError:
                return False
        return True

    def _heartbeat(self) -> None:
        with os_errors(f"write {self._label}"), contextlib.suppress(FileNotFoundError):
            os.utime(self._path)

    def withdraw(self) -> None:
        try:
            for kind in ("part", "store"):
                remove(self.private_path(kind))
        finally:
            super().withdraw()
        with contextlib.suppress(OSError):  # the folder may still hold another run's claim
            os.rmdir(self._folder)
