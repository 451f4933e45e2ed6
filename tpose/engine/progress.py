"""Adds up a job's progress over all its arrays and passes, and reports it to a listener."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tpose.core.sizes import MIB, ceil_div
from tpose.engine.transfer import Transfer
from tpose.engine.units import Partition, Units


class Progress(NamedTuple):
    """What a `progress` callback is given. Each byte counts once in each pass."""

    done: int
    total: int
    stage: str


Listener = Callable[[Progress], object]

COMPILING = "compiling"
"""The stage in which a job waits for machine code that was neither installed nor cached."""


class Meter:
    """The progress of all passes of all arrays, and of verifying them."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._halves = 0  # the engine reports each byte as it is read, and again as it is written
        self.skipped = 0  # bytes that need no moving
        self.resumed = 0  # bytes that an earlier run moved
        self.total = 0
        self.stage = ""
        self._opened = self._expected = 0  # see `opening`

    def opening(self, opened: int, count: int, each: int) -> None:
        """Tell the listener how many sources of a join, of about `each` bytes, have been opened.

        Opening a file takes about as long as moving a MiB. The job has no plan yet, so the total
        expects one pass over the sources.
        """
        weight = max(1, min(each, MIB))
        self._opened, self._expected = opened * weight, count * max(1, each)
        if self._listener:
            total = count * weight + self._expected
            self._listener(Progress(self._opened, total, "opening files"))

    def compiling(self) -> None:
        """Tell the listener why nothing will move for some seconds."""
        self.stage = COMPILING
        self.watch(0)

    def begin(self, index: int, array: Transfer, wanted: Units, done: Units) -> None:
        """Start a pass, and count the units that it does not have to move."""
        each = array.passes[index]
        self.stage = f"pass {index + 1}/{len(array.passes)}"
        if not done.edges and wanted.edges == [0, each.units]:
            return
        partition = Partition.of(each)
        self.skipped += array.moved_bytes - partition.items(wanted) * each.itemsize
        self.resumed += partition.items(done & wanted) * each.itemsize

    def ends_with(self, moved: int) -> bool:
        """Whether the job is complete once these bytes are counted."""
        return (self._halves + moved) // 2 + self.skipped + self.resumed >= self.total

    def watch(self, moved: int) -> None:
        """Count bytes that were read or written, and tell the listener."""
        self._halves += moved
        if self._listener:
            done = self._halves // 2 + self.skipped + self.resumed
            # If there is more to move than was expected, opening keeps its share of the bar.
            before = max(self._opened, ceil_div(self._opened * self.total, self._expected or 1))
            self._listener(
                Progress(before + min(done, self.total), before + self.total, self.stage)
            )
