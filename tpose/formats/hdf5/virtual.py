"""Reads a virtual dataset through the library, with only a few of its source files open at a time.

HDF5 keeps every source that a read has touched open, each with caches of its own, until the virtual
dataset is closed. So reads are cut to touch few sources, and the dataset is opened anew in between.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from tpose.core.access import Access, Workspace
from tpose.core.box import Array, Box, corner, part, size_of, with_item
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB, ceil_div
from tpose.formats.hdf5.nodes import Hdf5Details
from tpose.formats.hdf5.outside import Outside
from tpose.formats.hdf5.readers import LibraryReader, reads_as_fill

OPEN_SOURCES_MEMORY = 32 * MIB  # the memory that open sources may take, unless one read needs more


class VirtualReader(LibraryReader):
    """Reads a virtual dataset. `behind` lists its mappings and the memory of their sources."""

    def __init__(
        self, item: Any, info: ArrayInfo, label: str, behind: Outside, *, raw: bool
    ) -> None:
        super().__init__(item, info, label, behind.chunks, raw=raw)
        self._behind, self._finest = behind, behind.finest_chunks
        sides = [[(side.start, side.stop) for side in box] for box, _ in behind.mappings]
        bounds = np.array(sides, np.int64).reshape(len(sides), info.ndim, 2)
        self._starts, self._stops = bounds[..., 0], bounds[..., 1]
        self._sources = np.array([source for _, source in behind.mappings], np.intp)
        self._costs = np.array(behind.source_bytes, np.int64)
        self._open = np.zeros(len(self._costs), bool)
        self._lock = threading.Lock()
        # Sources whose frames are interleaved have bounds that overlap, and cannot be told apart.
        covered = sum(size_of(box) for box, _ in behind.mappings)
        overlap = ceil_div(covered, max(1, math.prod(info.shape)))
        self._allowed = max(OPEN_SOURCES_MEMORY, overlap * int(self._costs.max(initial=0)))

    @cached_property
    def access(self) -> Access:
        inner = super().access
        return replace(
            inner,
            working=max(inner.working, 4 * self._behind.largest_chunk),
            resident=inner.resident + min(self._allowed, int(self._costs.sum())),
        )

    def stored_boxes(self) -> Iterable[Box] | None:
        if not reads_as_fill(self._item, self.info):
            return None
        return [box for box, _ in self._behind.mappings]

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with self._lock:
            self._read_halving(box, out, work)

    def _read_halving(self, box: Box, out: Array, work: Workspace) -> None:
        needed = self._touched(box)
        if self._costs[needed].sum() > self._allowed and (halves := self._halves(box, needed)):
            for half in halves:
                self._read_halving(half, part(out, half, corner(box)), work)
            return
        if self._costs[needed | self._open].sum() > self._allowed and (needed > self._open).any():
            self._item = None  # closes the dataset, and with it the sources
            self._item, self._open[:] = Hdf5Details.of(self.info).open(), False
        self._open |= needed
        super().read(box, out, work)

    def _touched(self, box: Box) -> Array:
        """For each source, whether a box overlaps one of its mappings."""
        stops = [side.stop for side in box]
        overlapping = ((self._starts < stops) & (self._stops > corner(box))).all(axis=1)
        touched = np.zeros(len(self._costs), bool)
        touched[self._sources[overlapping]] = True
        return touched

    def _halves(self, box: Box, needed: Array) -> list[Box]:
        """The box cut in two so that a half needs fewer sources; empty if no cut does that."""
        for axis, side in enumerate(box):
            middle = (side.start + side.stop) // 2
            sides = slice(side.start, middle), slice(middle, side.stop)
            halves = [with_item(box, axis, each) for each in sides]
            if middle > side.start and any((self._touched(h) < needed).any() for h in halves):
                return halves
        return []
