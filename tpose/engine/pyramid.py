"""Makes each level of a pyramid from the blocks of the level before, while those are in memory.

The writer of a level is wrapped, and bins each piece that it has written. One chunk of the next
level takes up to 8 chunks of this one, which are finished at different times. So the bins wait in
a `Waiting` array, from which the next level is then written like any other array, and so on.

Each level is also defined as a lazy array of the source. That serves where nothing can wait: on a
cluster, and after an interruption.
"""

from __future__ import annotations

import math

import numpy as np

from tpose.arrays import reducing
from tpose.arrays.binned import TILE_BYTES, binned_box, binned_shape
from tpose.arrays.contiguous import FileReader, FileWriter, contiguous_access
from tpose.core.access import Access, Inventory, LazyArray, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, cut_on_grid, grown, part, shape_of
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, opaque
from tpose.core.reduction import Reduction
from tpose.core.sizes import KIB
from tpose.storage.files import File

_SLAB = 256 * KIB  # a contiguous target is written in multiples of this


@frozen
class Halving:
    """How an array becomes the next level."""

    sizes: Shape  # of a bin: 2 along each axis that shrinks
    reduction: Reduction
    waits: bool = False  # whether its writer makes the next level
    waits_in_memory: bool = False

    def result(self, info: ArrayInfo) -> ArrayInfo:
        """The shape, the type and the fill value of the level after `info`."""
        shape = binned_shape(info.shape, self.sizes)
        return ArrayInfo(shape, info.dtype, (None,) * info.ndim, fill=info.fill)

    def writing(self, stored: Access, info: ArrayInfo) -> Access:
        """How the wrapped writer writes: in boxes that split no bin."""

        def whole_bins(extents: Shape) -> Shape:
            sides = zip(extents, self.sizes, info.shape, strict=True)
            return tuple(n if n >= length else math.lcm(n, size) for n, size, length in sides)

        slab = grown(self.sizes, info.shape, stored.order, _SLAB // info.dtype.itemsize)
        chunks = whole_bins(stored.chunks or slab)
        shards = stored.shards and tuple(map(math.lcm, stored.shards, chunks))
        held = self.result(info).nbytes * self.waits_in_memory
        working = stored.working + min(2 * TILE_BYTES + reducing.WORKING, 96 * info.nbytes)
        return replace(
            stored, chunks=chunks, shards=shards, working=working, resident=stored.resident + held
        )


class Waiting(LazyArray):
    """A level on its way to the target: in memory, or else in a scratch file in `folder`.

    What is never put there reads as zeros. With no `folder` it only serves for planning.
    """

    def __init__(self, before: ArrayInfo, halving: Halving, folder: str | None = None) -> None:
        self.info, self.halving = halving.result(before), halving
        self._values: Array | None = None
        self._file: File | None = None
        if folder is not None and halving.waits_in_memory:
            self._values = np.zeros(self.info.shape, opaque(self.info.dtype))
        elif folder is not None:
            self._file = File.temporary(folder)
            self._file.truncate(self.info.nbytes)

    @property
    def access(self) -> Access:
        if not self.halving.waits_in_memory:
            return contiguous_access(self.info, writing=False)
        return Access(self.info.order, 0.1e-9, 0, resident=self.info.nbytes)

    def put(self, box: Box, items: Array, work: Workspace) -> None:
        """Take the bins of a box of the level before."""
        sizes, how = self.halving.sizes, self.halving.reduction
        own = binned_box(box, sizes)
        if self._values is not None:
            reducing.reduce_bins(items, self._values[own], sizes, how, work, compiled=True)
            return
        assert self._file
        bins = work.array("level", shape_of(own), items.dtype)
        reducing.reduce_bins(items, bins, sizes, how, work, compiled=True)
        FileWriter(self._file, 0, self.info).write(own, bins, work)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if self._values is not None:
            work.copy(out, self._values[box])
            return
        assert self._file
        FileReader(self._file, 0, self.info).read(box, out, work)

    def close(self) -> None:
        """Give the memory or the file back."""
        self._values = None
        if self._file:
            self._file.close()


class HalvingWriter(Writer):
    """Writes one level, and puts the next into `waiting`."""

    def __init__(self, stored: Writer, waiting: Waiting) -> None:
        self._stored, self._waiting = stored, waiting

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        sizes, start = self._waiting.halving.sizes, corner(box)
        order = np.argsort([-abs(stride) for stride in data.strides]).tolist()
        for tile in cut_on_grid(box, sizes, order, TILE_BYTES // data.itemsize, start):
            self._waiting.put(tile, part(data, tile, start), work)
        self._stored.write(box, data, work)

    def inventory(self, file_length: int | None) -> Inventory | None:
        return self._stored.inventory(file_length)
