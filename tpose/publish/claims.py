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

# If two runs store their claims at once, the lower token wins. The winner waits this many rounds of
# this many seconds for the other run to withdraw.
_TIE_ROUNDS, _TIE_PAUSE = 20, 0.1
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
            with contextlib.suppress(TposeError):  # `confirm` reports a failure that persists
                self._renew()

    def _renew(self) -> None:
        started = time.time()
        self.verify()
        self._heartbeat()
        self._renewed = started

    def is_held(self) -> bool:
        """Check whether the claim is still stored. A claim that was once lost stays lost."""
        if not self.is_lost and not self._is_stored():
            self.is_lost = True
        return not self.is_lost

    def verify(self) -> None:
        """Fail unless the claim still stands."""
        if not self.is_held():
            raise busy(self._label)

    def confirm(self) -> None:
        """Do as `verify`, but skip the check if the last heartbeat is too recent for a takeover."""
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
        """The content of this claim, as JSON: which process holds it, and the time."""
        pid = os.getpid()
        process = {"host": host(), "pid": pid, "born": _start_time(pid)}
        return json.dumps({"token": self.token, **process, "time": time.time(), **more}).encode()

    def owner_of(self, record: bytes, heartbeat: float | None = None) -> Owner:
        """Judge from a claim's record whether its run is alive.

        A process on this host is looked up. One on another host is judged by its last `heartbeat`,
        which is the time in the record unless the storage keeps it elsewhere.
        """
        try:
            run = json.loads(record)
            if not run["time"]:
                return Owner.ENDED
            if run["host"] == host():
                if run["pid"] == os.getpid():
                    return Owner.ALIVE if run["token"] in _running else Owner.ENDED
                if run.get("born"):
                    return Owner.ALIVE if _start_time(run["pid"]) == run["born"] else Owner.ENDED
                with contextlib.suppress(PermissionError):
                    os.kill(run["pid"], 0)  # sends nothing; fails if there is no such process
            is_recent = time.time() - (heartbeat or run["time"]) < self._silence
            return Owner.ALIVE if is_recent else Owner.SILENT
        except (ValueError, KeyError, TypeError, OSError):
            return Owner.ENDED


def host() -> str:
    """The host's name and PID namespace. Containers may share a name, but not their PIDs."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """When a live process started, if `/proc` tells. This tells a reused PID from the old one."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
