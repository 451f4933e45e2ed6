"""Records a resumable job's progress in its journal, at checkpoints.

A unit may count as done only once its data is on disk. Syncing after each unit would be slow, so
finished units wait for the next checkpoint, which syncs the target and then writes the journal.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tpose.core.access import Workspace, Writer
from tpose.core.box import Array, Box
from tpose.core.in_file import InFile
from tpose.engine.units import Units

# The time between checkpoints is a twentieth of the time so far, which bounds the share of the work
# that a kill loses. A long job makes one every 30 seconds.
_SHARE, _LONGEST = 0.05, 30.0


class Checkpoints:
    """Decides when to make a checkpoint, and makes it.

    `sync` flushes all that was written to the disk, and `record` then stores the journal.
    `shortest` is the least number of seconds between two checkpoints.
    """

    def __init__(
        self, sync: Callable[[], None], record: Callable[[], None], shortest: float
    ) -> None:
        self._sync, self._record, self._shortest = sync, record, shortest
        self._started = self._last = time.monotonic()
        self._waiting: list[tuple[Units, list[int]]] = []
        self._not_syncing = threading.Event()
        self._not_syncing.set()

    def finished(self, done: Units, units: list[int]) -> None:
        """Note units that have been written. The next checkpoint adds them to `done`."""
        if units:
            self._waiting.append((done, units))
        now = time.monotonic()
        if now - self._last >= min(_LONGEST, max(self._shortest, _SHARE * (now - self._started))):
            self.save()

    def save(self) -> None:
        """Make a checkpoint now."""
        waiting, self._waiting = self._waiting, []  # if the sync fails, these are redone
        if not waiting:
            return
        try:
            self._not_syncing.clear()
            self._sync()
        finally:
            self._not_syncing.set()
        for done, units in waiting:
            for unit in units:
                done.add(unit)
        self._record()
        self._last = time.monotonic()

    def gated(self, writer: Writer) -> Writer:
        """A writer that pauses during a sync, which new writes would otherwise prolong."""
        return _Gated(writer, self._not_syncing)


class _Gated(Writer):
    def __init__(self, writer: Writer, gate: threading.Event) -> None:
        self._writer, self._gate = writer, gate

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        self._gate.wait()
        self._writer.write(box, data, work)

    def in_file(self) -> InFile | None:
        self._gate.wait()
        return self._writer.in_file()
