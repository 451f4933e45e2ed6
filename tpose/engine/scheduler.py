"""Runs one pass. Every thread takes pieces to read or write from the blocks in flight."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpose.axes.permutation import Permutation
from tpose.core.access import Reader, Workspace, Writer, laid_out
from tpose.core.box import Array, Box, corner, part, shape_of, size_of, whole
from tpose.core.errors import TposeError
from tpose.kernels import Backend, Host, Lane
from tpose.planning.passes import Pass

Watch = Callable[[int, list[int]], None]
"""Hears, on the calling thread, the bytes moved and the units finished since it last heard."""


@dataclass(frozen=True)
class Pace:
    """How the threads of a pass take turns."""

    tick: float = 0.1  # seconds between reports
    cached_block: int = 16 << 20  # a thread stays with a block of up to this many bytes


@dataclass(frozen=True)
class Route:
    """The two ends of a pass. `permutation` leads from the reader's axes to the writer's."""

    reader: Reader
    writer: Writer
    permutation: Permutation
    dtype: np.dtype[Any]


def run_pass(
    plan: Pass, route: Route, backend: Backend, units: Iterable[int], watch: Watch, pace: Pace
) -> None:
    """Move the given units. When this returns or raises, no thread touches the writer any more."""
    whole_pieces = plan.reads.shape == plan.writes.shape == plan.block == plan.shape
    if not whole_pieces or not isinstance(backend, Host):
        _Run(plan, route, backend, units, pace).run(watch)
        return
    for unit in units:  # an array of one piece takes less time to move than to schedule
        box, work, permutation = whole(plan.shape), Workspace(backend.copy), route.permutation
        data = work.array("block", plan.shape, route.dtype, plan.source.order)
        route.reader.read(box, data, work)
        route.writer.write(permutation.apply(box), data.transpose(permutation.axes), work)
        watch(2 * plan.block_bytes, [unit])


class _Flight:
    """A block in memory, and the pieces of it that are still to be read, or to be written."""

    def __init__(self, unit: int, box: Box, lane: Lane, data: Array, reads: Iterator[Box]) -> None:
        self.unit, self.box, self.lane, self.data = unit, box, lane, data
        self.origin = corner(box)
        self.writing = False
        self.busy = 0
        self.start(reads)

    def start(self, pieces: Iterator[Box]) -> None:
        self.pieces = pieces
        self.next = next(pieces, None)

    def take(self) -> Box:
        piece, self.next = self.next, next(self.pieces, None)
        assert piece is not None
        self.busy += 1
        return piece


class _Run:
    def __init__(
        self, plan: Pass, route: Route, backend: Backend, units: Iterable[int], pace: Pace
    ) -> None:
        self.plan, self.route, self.backend, self.pace = plan, route, backend, pace
        self.blocks = ((unit, box) for unit in units for box in plan.blocks(unit))
        self.upcoming = next(self.blocks, None)
        self.lanes: list[Lane] = []
        self.free: list[Lane] = []
        self.flights: deque[_Flight] = deque()  # oldest first
        # Taken directly: a signal can leave a lock held that is taken through its condition.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.working: list[threading.Event] = []  # for each thread that began: set when it ends
        self.failure: BaseException | None = None
        self.stopped = threading.Event()  # set with `failure`
        # A writer permutes a single chunk straight into its own buffer.
        chunks = plan.target.chunks
        self.single_chunks = bool(chunks) and all(map(operator.le, plan.writes.shape, chunks or ()))
        self.moved = 0
        self.finished: list[int] = []
        self.back = sorted(range(len(plan.shape)), key=plan.target.order.__getitem__)

    def run(self, watch: Watch) -> None:
        plan = self.plan
        # Once glibc has seen an allocation this large freed, it keeps such memory for the next,
        # where it would hand it back and fault it in again for every chunk that a codec makes.
        np.empty(min(max(plan.source.working, plan.target.working), 8 << 20), np.uint8)
        try:
            for _ in range(plan.lanes):
                self.lanes.append(self.backend.lane(plan.block_bytes))
            self.free = list(self.lanes)
            self._run_threads(watch)
            if self.failure:
                with contextlib.suppress(Exception):  # finished units are still worth keeping
                    self._report(watch)
                raise self.failure
            self._report(watch)
        finally:
            self.flights.clear()
            for lane in self.lanes:
                lane.close()

    def _run_threads(self, watch: Watch) -> None:
        # Events rather than Thread.join, which can lose track of a thread when interrupted.
        try:
            for ended in self._start_threads():
                while not ended.wait(self.pace.tick) and not self.failure:
                    self._report(watch)
        except BaseException as error:
            self._fail(error)
        finally:
            self._wait_for_threads()

    def _wait_for_threads(self) -> None:
        """Wait, however long a disk takes and however many signals come.

        The caller closes the files next, and a late write would land in whichever file then has
        the descriptor's number. A thread that waits for a pipe gives up once `stopped` is set.
        """
        while True:
            try:
                for ended in self.working:
                    ended.wait()
                return
            except BaseException as signal:
                self._fail(signal)
                self.failure = signal

    def _start_threads(self) -> list[threading.Event]:
        """As many of the plan's threads as the system allows."""
        events: list[threading.Event] = []
        with contextlib.suppress(RuntimeError):
            for _ in range(self.plan.threads):
                ended = threading.Event()
                threading.Thread(target=self._work, args=(ended,), daemon=True).start()
                events.append(ended)
        if not events:
            raise TposeError(
                "cannot start a thread.", "Raise the limit on processes (ulimit -u) or on memory."
            )
        return events

    def _report(self, watch: Watch) -> None:
        with self.lock:
            moved, finished = self.moved, self.finished
            self.moved, self.finished = 0, []
        watch(moved, finished)

    def _fail(self, error: BaseException) -> None:
        with self.lock:
            self.failure = self.failure or error
            self.stopped.set()
            self.changed.notify_all()

    def _work(self, ended: threading.Event) -> None:
        work = Workspace(self.backend.copy, self.stopped)
        flight = None
        self.working.append(ended)  # by itself, since a signal may cut its starter short
        try:
            while True:
                with self.lock:
                    while not self.failure and not (chosen := self._choose(flight)):
                        if not self.flights:
                            return
                        self.changed.wait()
                    if self.failure or not chosen:
                        return
                    flight, piece = chosen, chosen.take()
                (self._write if flight.writing else self._read)(flight, piece, work)
        except BaseException as error:
            self._fail(error)
        finally:
            ended.set()

    def _choose(self, own: _Flight | None) -> _Flight | None:
        """The block that a thread takes its next piece from."""
        if self.plan.block_bytes <= self.pace.cached_block:  # its own block is in its cache
            if own and self._ready(own):
                return own
            return self._begin() or next(filter(self._ready, self.flights), None)
        # Large blocks are staggered, so that some threads read while others write: the disk
        # is kept busy, and fewer threads queue at the lock that a file's writes share.
        ready = list(filter(self._ready, self.flights))
        writers = sum(flight.busy for flight in self.flights if flight.writing)
        should_write = 2 * writers < self.plan.threads
        wanted = (flight for flight in ready if should_write or not flight.writing)
        return next(wanted, None) or self._begin() or next(iter(ready), None)

    def _begin(self) -> _Flight | None:
        """The next block, if it has a lane and may be read now."""
        reading = any(not flight.writing for flight in self.flights)
        if not (self.free and self.upcoming) or (self.plan.source.ordered and reading):
            return None
        (unit, box), self.upcoming = self.upcoming, next(self.blocks, None)
        lane = self.free.pop()
        data = laid_out(lane.buffer, shape_of(box), self.route.dtype, self.plan.source.order)
        self.flights.append(_Flight(unit, box, lane, data, self.plan.reads.of(box)))
        return self.flights[-1]

    def _ready(self, flight: _Flight) -> bool:
        if flight.next is None:
            return False
        if not flight.writing:
            return not (self.plan.source.ordered and flight.busy)
        return not self.plan.target.ordered or (flight is self.flights[0] and not flight.busy)

    def _read(self, flight: _Flight, piece: Box, work: Workspace) -> None:
        self.route.reader.read(piece, part(flight.data, piece, flight.origin), work)
        with self.lock:
            flight.busy -= 1
            self.moved += size_of(piece) * self.plan.itemsize
            if flight.busy or flight.next is not None:
                return
        permuted = flight.lane.permute(flight.data.transpose(self.plan.target.order))
        with self.lock:
            flight.data, flight.writing = permuted.transpose(self.back), True
            flight.start(self.plan.writes.of(flight.box))
            self.changed.notify_all()

    def _write(self, flight: _Flight, piece: Box, work: Workspace) -> None:
        data = part(flight.data, piece, flight.origin)
        if not self.single_chunks:
            packed = work.contiguous("piece", data.transpose(self.plan.target.order))
            data = packed.transpose(self.back)
        permutation = self.route.permutation
        self.route.writer.write(permutation.apply(piece), data.transpose(permutation.axes), work)
        with self.lock:
            flight.busy -= 1
            self.moved += size_of(piece) * self.plan.itemsize
            if flight.busy or flight.next is not None:
                return
            self.flights.remove(flight)
            self.free.append(flight.lane)
            unfinished = [other.unit for other in self.flights]
            if self.upcoming:
                unfinished.append(self.upcoming[0])
            if flight.unit not in unfinished:
                self.finished.append(flight.unit)
            self.changed.notify_all()
