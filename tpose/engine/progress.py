"""Adds up how far a job is."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tpose.engine.transfer import Transfer
from tpose.engine.units import Tiling, Units


class Progress(NamedTuple):
    """What a `progress` callback is given. Each byte counts once in each pass."""

    done: int
    total: int
    stage: str


Listener = Callable[[Progress], object]


class Meter:
    """The progress of all passes of all arrays, and of verifying them."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._halves = 0  # the engine reports each byte as it is read, and again as it is written
        self.skipped = 0  # bytes that need no moving
        self.resumed = 0  # bytes that an earlier run moved
        self.total = 0
        self.stage = ""

    def begin(self, index: int, array: Transfer, wanted: Units, done: Units) -> None:
        """Start a pass, and count the units that it does not have to move."""
        each = array.passes[index]
        tiling = Tiling.of(each)
        self.stage = f"pass {index + 1}/{len(array.passes)}"
        self.skipped += array.target.nbytes - tiling.items(wanted) * each.itemsize
        self.resumed += tiling.items(done & wanted) * each.itemsize

    def watch(self, moved: int) -> None:
        """Count bytes that were read or written, and tell the listener."""
        self._halves += moved
        if self._listener:
            done = self._halves // 2 + self.skipped + self.resumed
            self._listener(Progress(min(done, self.total), self.total, self.stage))
