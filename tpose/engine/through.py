"""Runs a pass of small blocks between two files, many blocks to one call of the compiled relay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tpose.core.access import Workspace
from tpose.core.box import Box, flat_boxes, size_of
from tpose.core.sizes import ceil_div
from tpose.engine.crew import Crew, Pace, Route
from tpose.kernels import Backend
from tpose.planning.passes import Pass
from tpose.planning.relayed import bytes_in_a_call


class StraightThrough(Crew):
    """Each thread takes a range of units at a time. No block is ever held whole."""

    def __init__(
        self, plan: Pass, route: Route, backend: Backend, units: Iterable[int], pace: Pace
    ) -> None:
        super().__init__(plan, route, backend, pace)
        nbytes = bytes_in_a_call(plan.units * plan.block_bytes, plan.threads)
        self._ranges = _ranges(units, max(1, nbytes // plan.block_bytes))

    def _move(self, work: Workspace) -> None:
        reader, writer = self.route.reader, self.route.writer
        back = self.route.permutation.inverse()
        while True:
            with self.lock:
                if self.failure or not (units := next(self._ranges, None)):
                    return
            items = 0
            for box in _boxes(self.plan, units):
                reader.prefetch(box)
                source, target = reader.in_file(), writer.in_file()
                assert source and target and work.relay
                work.relay(target.transpose(back.axes).part(box), source.part(box), work)
                items += size_of(box)
            with self.lock:
                self.moved += 2 * items * self.plan.itemsize
                self.finished += units


def _ranges(units: Iterable[int], most: int) -> Iterator[range]:
    """Group consecutive unit numbers into ranges of at most `most`."""
    found = range(0)
    for unit in units:
        if found and (unit != found.stop or len(found) == most):
            yield found
            found = range(0)
        found = range(found.start if found else unit, unit + 1)
    if found:
        yield found


def _boxes(plan: Pass, units: range) -> Iterator[Box]:
    """The few boxes that a range of units makes up."""
    counts = tuple(ceil_div(plan.shape[axis], plan.unit[axis]) for axis in plan.visit)
    for places in flat_boxes(units.start, units.stop, counts):
        along = (places[plan.visit.index(axis)] for axis in range(len(counts)))
        yield tuple(
            slice(side.start * size, min(extent, side.stop * size))
            for side, size, extent in zip(along, plan.unit, plan.shape, strict=True)
        )
