"""A lock for places that have none: a bucket, or a file system without `flock`.

A run stores a *claim* under a name of its own, and only then lists all claims. Of two runs that do
so at once, at least one sees the other, so at most one goes on. That needs no atomic operation.

The claim of a run that has ended is removed by the next run. So is the claim of a run on another
host that has given no heartbeat for a while, although that run may only be suspended. A claim is
never written twice, so a run that finds its own claim gone knows that it has lost the target.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import socket
import threading
import time
from abc import ABC, abstractmethod

from tpose.core.errors import TposeError, busy

_TIE_ROUNDS, _TIE_PAUSE = 20, 0.1  # how long the winner of a tie waits for the others to withdraw
_running: set[str] = set()  # the tokens of this process's claims


class Owner(enum.Enum):
    """What is known of the run that left a claim."""

    ALIVE = enum.auto()
    SILENT = enum.auto()  # taken for dead, but it may yet wake up and write
    ENDED = enum.auto()


class Claim(ABC):
    """One run's claim on a target. Subclasses say how claims are stored.

    A heartbeat is given every `beat` seconds, and a run is taken for dead after `silence` seconds.
    """

    def __init__(self, label: str, beat: float, silence: float) -> None:
        self.token, self._label = os.urandom(12).hex(), label
        self.displaced: dict[str, Owner] = {}  # the claims that this one has removed, by token
        self._beat, self._silence = beat, silence
        self._renewed, self.is_lost = 0.0, False
        self._stopped = threading.Event()
        self._beating: threading.Thread | None = None

    @abstractmethod
    def _store(self) -> None:
        """Store this claim."""

    @abstractmethod
    def _others(self) -> dict[str, Owner]:
        """The other claims, by token."""

    @abstractmethod
    def _remove(self, token: str) -> None:
        """Remove a claim, if it is there."""

    @abstractmethod
    def _is_stored(self) -> bool:
        """Whether this claim still stands."""

    @abstractmethod
    def _heartbeat(self) -> None:
        """Show that this run is alive, without bringing back a claim that was removed."""

    def acquire(self) -> None:
        """Become the only run with a claim, or fail. Either way, `withdraw` must follow."""
        if Owner.ALIVE in self._others().values():
            raise busy(self._label)
        _running.add(self.token)
        self._store()
        for _ in range(_TIE_ROUNDS):
            others = self._others()
            rivals = [token for token, owner in others.items() if owner is Owner.ALIVE]
            if not rivals or min(rivals) < self.token:
                break
            time.sleep(_TIE_PAUSE)
        if rivals:
            raise busy(self._label)
        for token in others:
            self._remove(token)
        self.displaced = others

    def keep_alive(self) -> None:
        """Give a heartbeat now, and then regularly."""
        self._renewed = time.time()
        self._heartbeat()
        self.verify()
        self._beating = threading.Thread(target=self._beat_until_stopped, daemon=True)
        self._beating.start()

    def _beat_until_stopped(self) -> None:
        while not self._stopped.wait(self._beat):
            with contextlib.suppress(TposeError):  # `confirm` reports what lasts
                self._renew()

    def _renew(self) -> None:
        started = time.time()
        self.verify()
        self._heartbeat()
        self._renewed = started

    def is_held(self) -> bool:
        """Look whether the claim still stands. Once lost, it stays lost."""
        if not self.is_lost and not self._is_stored():
            self.is_lost = True
        return not self.is_lost

    def verify(self) -> None:
        """Fail unless the claim still stands."""
        if not self.is_held():
            raise busy(self._label)

    def confirm(self) -> None:
        """As `verify`, but at no cost while the last heartbeat is too recent for a takeover."""
        if self.is_lost or time.time() - self._renewed > self._silence / 2:
            self._renew()

    def stop(self) -> None:
        """End the regular heartbeats."""
        self._stopped.set()
        if self._beating:
            self._beating.join()

    def withdraw(self) -> None:
        """Give up the claim."""
        self.stop()
        if self.token in _running:
            _running.discard(self.token)
            self._remove(self.token)

    def record(self, **more: object) -> bytes:
        """Says which process this run is, and when it was last alive."""
        pid = os.getpid()
        process = {"host": host(), "pid": pid, "born": _birth(pid)}
        return json.dumps({"token": self.token, **process, "time": time.time(), **more}).encode()

    def owner_of(self, record: bytes, heartbeat: float | None = None) -> Owner:
        """Judge another run by its record, and by its last heartbeat if that is kept apart."""
        try:
            run = json.loads(record)
            if not run["time"]:
                return Owner.ENDED
            if run["host"] == host():
                if run["pid"] == os.getpid():
                    return Owner.ALIVE if run["token"] in _running else Owner.ENDED
                if run.get("born"):
                    return Owner.ALIVE if _birth(run["pid"]) == run["born"] else Owner.ENDED
                with contextlib.suppress(PermissionError):
                    os.kill(run["pid"], 0)  # sends nothing; fails if there is no such process
            is_recent = time.time() - (heartbeat or run["time"]) < self._silence
            return Owner.ALIVE if is_recent else Owner.SILENT
        except (ValueError, KeyError, TypeError, OSError):
            return Owner.ENDED


def host() -> str:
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
