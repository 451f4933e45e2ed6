"""Runs one pass. Every thread takes pieces to read or write from the blocks in flight.

A block goes through three states. Its pieces are read into a lane, which is a buffer of the
kernel's back end. The thread that reads the last piece has the lane permute the block. Then its
pieces are written, and the lane is free for the next block. A pipe at either end is *ordered*: it
takes one piece at a time, in order.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from tpose.core.access import Workspace, laid_out
from tpose.core.box import Array, Box, corner, part, shape_of, size_of, whole
from tpose.engine.crew import Crew, Pace, Route, Watch
from tpose.engine.through import StraightThrough
from tpose.kernels import Backend, Host, Lane
from tpose.planning.passes import Pass
from tpose.planning.relayed import needs_no_block, permuted_on_reading


def run_pass(
    plan: Pass, route: Route, backend: Backend, units: Iterable[int], watch: Watch, pace: Pace
) -> None:
    """Move the given units. When this returns or raises, no thread touches the writer any more."""
    is_one_piece = plan.reads.shape == plan.writes.shape == plan.block == plan.shape
    if not is_one_piece and _between_files(route, backend) and needs_no_block(plan):
        StraightThrough(plan, route, backend, units, pace).run(watch)
    elif not is_one_piece or not isinstance(backend, Host):
        _BlockScheduler(plan, route, backend, units, pace).run(watch)
    else:
        _run_at_once(plan, route, backend, units, watch)


def _between_files(route: Route, backend: Backend) -> bool:
    """Whether the compiled relay can serve both ends."""
    compiled = isinstance(backend, Host) and backend.compiled
    source, target = route.reader.in_file(), route.writer.in_file()
    return bool(compiled and source and target and source.inverted == target.inverted)


def _run_at_once(
    plan: Pass, route: Route, backend: Backend, units: Iterable[int], watch: Watch
) -> None:
    for unit in units:  # an array of one piece takes less time to move than to schedule
        box, work, permutation = whole(plan.shape), Workspace(backend.copy), route.permutation
        data = work.array("block", plan.shape, route.dtype, plan.source.order)
        route.reader.read(box, data, work)
        route.writer.write(permutation.apply(box), data.transpose(permutation.axes), work)
        watch(2 * plan.block_bytes, [unit])


class _BlockInFlight:
    """A block in memory, and the pieces of it that are still to be read, or to be written."""

    def __init__(self, unit: int, box: Box, lane: Lane, data: Array, reads: Iterator[Box]) -> None:
        self.unit, self.box, self.lane, self.data = unit, box, lane, data
        self.origin = corner(box)
        self.writing = False
        self.busy = 0  # pieces that threads are working on
        self.start(reads)

    def start(self, pieces: Iterator[Box]) -> None:
        self.pieces = pieces
        self.next = next(pieces, None)

    def take(self) -> Box:
        piece, self.next = self.next, next(self.pieces, None)
        assert piece is not None
        self.busy += 1
        return piece


class _BlockScheduler(Crew):
    """Shares the pieces of the blocks in flight among the threads."""

    def __init__(
        self, plan: Pass, route: Route, backend: Backend, units: Iterable[int], pace: Pace
    ) -> None:
        super().__init__(plan, route, backend, pace)
        self.layout = plan.source.order  # of a block in memory
        if _between_files(route, backend):
            self.plan, self.layout = permuted_on_reading(plan), plan.target.order
        self.blocks = ((unit, box) for unit in units for box in plan.blocks(unit))
        self.upcoming = next(self.blocks, None)
        self.lanes: list[Lane] = []
        self.free: list[Lane] = []
        self.flights: deque[_BlockInFlight] = deque()  # oldest first
        # A writer permutes a single chunk, or a batch of them, straight into its own buffer.
        chunks = plan.target.chunks
        single_chunks = bool(chunks) and all(map(operator.le, plan.writes.shape, chunks or ()))
        self.writer_permutes = single_chunks or plan.target.batched
        self.from_target_order = sorted(range(len(plan.shape)), key=plan.target.order.__getitem__)

    def run(self, watch: Watch) -> None:
        plan = self.plan
        # Allocating and freeing a large buffer raises glibc's mmap threshold. Otherwise each buffer
        # that a codec allocates would be mapped, faulted in and unmapped again for every chunk.
        np.empty(min(max(plan.source.working, plan.target.working), 8 << 20), np.uint8)
        try:
            for _ in range(plan.lanes):
                self.lanes.append(self.backend.lane(plan.block_bytes))
            self.free = list(self.lanes)
            super().run(watch)
        finally:
            self.flights.clear()
            for lane in self.lanes:
                lane.close()

    def _move(self, work: Workspace) -> None:
        flight = None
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

    def _choose(self, own: _BlockInFlight | None) -> _BlockInFlight | None:
        """The block that a thread takes its next piece from.

        `own` is the block of its last piece.
        """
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

    def _begin(self) -> _BlockInFlight | None:
        """Put the next block in flight, if a lane is free and the source may be read now."""
        reading = any(not flight.writing for flight in self.flights)
        if not (self.free and self.upcoming) or (self.plan.source.ordered and reading):
            return None
        (unit, box), self.upcoming = self.upcoming, next(self.blocks, None)
        lane = self.free.pop()
        data = laid_out(lane.buffer, shape_of(box), self.route.dtype, self.layout)
        self.flights.append(_BlockInFlight(unit, box, lane, data, self.plan.reads.of(box)))
        return self.flights[-1]

    def _ready(self, flight: _BlockInFlight) -> bool:
        """Whether a block has a piece that a thread may take now."""
        if flight.next is None:
            return False
        if not flight.writing:
            return not (self.plan.source.ordered and flight.busy)
        return not self.plan.target.ordered or (flight is self.flights[0] and not flight.busy)

    def _read(self, flight: _BlockInFlight, piece: Box, work: Workspace) -> None:
        self.route.reader.read(piece, part(flight.data, piece, flight.origin), work)
        with self.lock:
            flight.busy -= 1
            self.moved += size_of(piece) * self.plan.itemsize
            if flight.busy or flight.next is not None:
                return
        permuted = flight.lane.permute(flight.data.transpose(self.plan.target.order))
        with self.lock:
            flight.data, flight.writing = permuted.transpose(self.from_target_order), True
            flight.start(self.plan.writes.of(flight.box))
            self.changed.notify_all()
            upcoming = self.upcoming
        if upcoming:  # the disk fetches the next block while this one is written
            self.route.reader.prefetch(upcoming[1])

    def _write(self, flight: _BlockInFlight, piece: Box, work: Workspace) -> None:
        data = part(flight.data, piece, flight.origin)
        if not self.writer_permutes:
            packed = work.contiguous("piece", data.transpose(self.plan.target.order))
            data = packed.transpose(self.from_target_order)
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
