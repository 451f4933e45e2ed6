"""A buffer of whole chunks, end to end, for a box whose memory shares only short runs with them.

The compiled program copies between a chunk and a box run by run. That is slow if the box is a
transposed view, or if the chunks have a shape like (1000, 2, 2). The chunks then wait in slots,
where the codecs work on them in place, and the CPU kernel moves all of them in one copy, for which
each axis of the box is split in two: (64, 48) in chunks of (32, 16) is (2, 32, 3, 16).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape
from tpose.core.model import MAX_RANK

_SHORT_RUN = 32  # bytes; from here on, the program's own copy is as fast as the kernel's


def are_needed(data: Array, chunks: Shape, order: Shape) -> bool:
    """Whether `data` shares only short runs with chunks whose axes lie in memory in `order`."""
    run = data.itemsize
    for axis in reversed(order):
        if run >= _SHORT_RUN:
            return False
        if chunks[axis] > 1 and data.strides[axis] != run:
            return 2 * data.ndim <= MAX_RANK
        run *= chunks[axis]
    return False


class Slots:
    """Room for the chunks that `box` touches. `data` holds the values of the box."""

    def __init__(self, box: Box, data: Array, chunks: Shape, order: Shape, work: Workspace) -> None:
        self._box, self._data, self._chunks, self._work = box, data, chunks, work
        counts = chunks_touched(box, chunks)
        shape = [*itertools.chain(*zip(counts, chunks, strict=True))]
        layout = [*range(0, len(shape), 2), *(2 * axis + 1 for axis in order)]
        self.array = work.array("slots", shape, data.dtype, layout)

    def gather(self) -> None:
        """Copy the box into the slots."""
        for slots, values in self._views():
            self._work.copy(slots, values)

    def scatter(self) -> None:
        """Copy the slots into the box."""
        for slots, values in self._views():
            self._work.copy(values, slots)

    def _views(self) -> Iterator[tuple[Array, Array]]:
        """Pairs of equal shape. There is only one, unless the box cuts through chunks."""
        for stretches in itertools.product(*map(_stretches, self._box, self._chunks)):
            in_box, which, within = zip(*stretches, strict=True)
            slots = self.array[tuple(itertools.chain(*zip(which, within, strict=True)))]
            yield slots, self._data[in_box].reshape(slots.shape)  # splitting axes never copies


def chunks_touched(box: Box, chunks: Shape) -> Shape:
    """How many chunks a box touches along each axis."""
    sides = zip(box, chunks, strict=True)
    return tuple([(side.stop - 1) // size + 1 - side.start // size for side, size in sides])


def _stretches(side: slice, size: int) -> list[tuple[slice, slice, slice]]:
    """Cut a side into up to three: the end of a chunk, whole chunks, and the start of one.

    Each stretch is given by its place in the box, its slots, and its place within those.
    """
    found, length = [], side.stop - side.start
    done, slot, first = 0, 0, side.start % size
    while done < length:
        extent = min(size - first, length - done)
        count = (length - done) // size if extent == size else 1
        stop = done + count * extent
        found.append((slice(done, stop), slice(slot, slot + count), slice(first, first + extent)))
        done, slot, first = stop, slot + count, 0
    return found
