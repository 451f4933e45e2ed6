"""The plan of one pass, which takes an array through memory once, in the source's axes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from tpose.core.access import Access
from tpose.core.box import Box, Shape, corner, cut_box, whole
from tpose.core.frozen import frozen
from tpose.core.sizes import ceil_div
from tpose.planning import costs


@frozen
class Pieces:
    """How a block is cut into single calls.

    The block is first cut at multiples of `boundaries`, counted from `origin`: the edges of chunks,
    shards or scratch cells. Each part is then cut into pieces of `shape`.
    """

    boundaries: Shape
    shape: Shape
    order: Shape
    origin: Shape | None = None

    def of(self, block: Box) -> Iterator[Box]:
        """The pieces of a block, in the order of storage."""
        for cell in cut_box(block, self.boundaries, self.origin, self.order):
            yield from cut_box(cell, self.shape, corner(cell), self.order)


@frozen
class Pass:
    """Blocks are grouped into numbered units, which are independent of each other.

    A unit is one block, unless the target's shards are larger than a block can be.
    """

    shape: Shape
    itemsize: int
    source: Access
    target: Access
    block: Shape
    unit: Shape
    reads: Pieces
    writes: Pieces
    lanes: int  # blocks in flight
    threads: int
    block_bytes: int
    memory: int
    buffer_bytes: int  # `memory` has room for two buffers of this size on each thread
    dealt: int | None = None  # the listed axis that two passes reorder; see `engine/dealing.py`

    @property
    def visit(self) -> Shape:
        """The order in which blocks are taken: the last of these axes runs fastest."""
        return (self.source if self.source.ordered else self.target).order

    @cached_property
    def units(self) -> int:
        """How many units there are."""
        return costs.count(self.shape, self.unit)

    @property
    def bytes_read(self) -> int:
        """The bytes that the pass reads. A chunk counts in full, uncompressed, at each read."""
        items = costs.traffic(self.shape, self.block, self.source)[1]
        return round(items * self.itemsize * self.source.growth)

    @property
    def bytes_written(self) -> int:
        """Counted like `bytes_read`."""
        items = costs.traffic(self.shape, self.block, self.target)[1]
        return items * round(self.itemsize * self.target.growth)

    def unit_box(self, number: int) -> Box:
        """The box of the unit with this number."""
        box = list(whole(self.shape))
        for axis in reversed(self.visit):
            extent, size = self.shape[axis], self.unit[axis]
            number, place = divmod(number, ceil_div(extent, size))
            box[axis] = slice(place * size, min(extent, (place + 1) * size))
        return tuple(box)

    def blocks(self, number: int) -> Iterator[Box]:
        """The blocks of a unit."""
        return cut_box(self.unit_box(number), self.block, order=self.visit)
