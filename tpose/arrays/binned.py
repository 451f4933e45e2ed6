"""Presents an array with each bin of its items reduced to one.

A box of the result is cut into *tiles*, whose source is a few MiB of whole chunks and whole bins.
With chunks of 64 and bins of 2, a tile is a multiple of 32 long; with bins of 3, of 64.

A bin that is too large for that, such as all 8760 maps of a year, is *streamed*: its tile has
running totals, and is read in slabs, in the order of the bin.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpose.arrays import reducing
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import (
    Array,
    Box,
    Shape,
    corner,
    cut_box,
    grid_around,
    grown,
    part,
    shape_of,
    slab,
    whole,
)
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, opaque
from tpose.core.reduction import Reduction
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.kernels import batch

TILE_BYTES = 2 * MIB
"""What a tile usually reads. To take whole chunks and whole bins, it may read 8 times as much."""

_STREAMED = 128 * KIB  # an item for each bin of a streamed tile, unless one chunk has more
_TOTALS_BYTES = 64  # for each of those bins
_SORTING_BYTES = 48  # for each item of a bin whose mode is sought
_PIECES = 16  # the most usual pieces that the source of one piece should fill
_LARGE_BIN = 16  # items
_SHORT_RUN = 32 * KIB  # contiguous storage is streamed rather than read in runs below this


def binned(array: LazyArray, sizes: Shape, how: Reduction) -> LazyArray:
    """The array in bins of `sizes`, which has a 1 for each axis that is not binned."""
    sizes = tuple(map(min, sizes, array.info.shape))
    kind = _OuterBounds if how.method == "outer" else _Binned
    return kind(array, sizes, how, compiled=True)


def binned_shape(shape: Shape, sizes: Shape) -> Shape:
    """The number of bins along each axis: 10 items in bins of 4 make 3."""
    return tuple(map(ceil_div, shape, sizes))


class _Tiling(NamedTuple):
    grain: Shape  # the least tile
    origin: Shape  # a corner of a tile
    slab: Shape | None  # if tiles are streamed, the least that is read of one at a time
    overread: float = 1
    streamed: Shape = ()  # the axes along which a slab is less than its tile


class _Binned(LazyArray):
    def __init__(self, stored: LazyArray, sizes: Shape, how: Reduction, *, compiled: bool) -> None:
        self._stored, self._sizes, self._how, self._compiled = stored, sizes, how, compiled
        info, self._own = stored.info, stored.access
        shape, names = binned_shape(info.shape, sizes), (None,) * info.ndim
        self.info = ArrayInfo(shape, info.dtype, names, fill=info.fill).reduced(how)
        self._chunks = tuple(map(min, self._own.chunks or (1,) * info.ndim, info.shape))
        self._usual = max(1, TILE_BYTES // info.dtype.itemsize)  # items

    def _items(self, tile: Shape) -> Shape:
        """What a tile covers of the source."""
        sides = zip(tile, self._sizes, self._stored.info.shape, strict=True)
        return tuple(min(n * size, extent) for n, size, extent in sides)

    def _source(self, box: Box) -> Box:
        sides = zip(box, self._sizes, self._stored.info.shape, strict=True)
        return tuple(slice(s.start * size, min(s.stop * size, end)) for s, size, end in sides)

    def _bins_of(self, nbytes: int) -> Shape:
        """The least tile whose source lies in runs of about `nbytes`, in contiguous storage."""
        info = self._stored.info
        run = slab(info.shape, self._own.order, max(1, nbytes // info.dtype.itemsize))
        return binned_shape(run, self._sizes)

    @cached_property
    def _tiling(self) -> _Tiling:
        sizes, chunks, shape = self._sizes, self._chunks, self.info.shape
        starts = self._own.origin or (0,) * len(sizes)
        most = max(8 * self._usual, 2 * math.prod(chunks))
        origin = tuple(map(_first_shared_edge, starts, chunks, sizes))
        aligned = (
            chunk // math.gcd(chunk, size) for chunk, size in zip(chunks, sizes, strict=True)
        )
        grain, loose = tuple(map(min, aligned, shape)), binned_shape(chunks, sizes)
        binned_axes = [axis for axis, size in enumerate(sizes) if size > 1]
        is_scattered = not self._own.chunks and math.prod(self._bins_of(_SHORT_RUN)) > (
            self._usual // math.prod(sizes)
        )
        if not is_scattered or self._how.method == "mode":
            for each, overread in (grain, 1), (loose, 2):
                if math.prod(self._items(each)) <= most:
                    return _Tiling(each, origin, None, overread)
        if self._how.method == "mode" or not binned_axes:
            few = grown((1,) * len(sizes), loose, self._own.order, most // math.prod(sizes))
            return _Tiling(few, origin, None, math.prod(loose) / math.prod(few))
        # A bin may be cut along an axis only where its earlier axes are taken one position at a
        # time. Otherwise its items would be added in another order.
        tile, least, overread = list(loose), list(self._items(loose)), 1
        for axis in binned_axes:
            tile[axis], least[axis] = 1, min(chunks[axis], sizes[axis])
            if math.prod(least) <= most or axis == binned_axes[-1]:
                break
            least[axis], overread = 1, overread * chunks[axis]
        streamed = tuple(binned_axes[: binned_axes.index(axis) + 1])
        return _Tiling(tuple(tile), origin, tuple(least), overread, streamed)

    @cached_property
    def access(self) -> Access:
        own, tiling, count = self._own, self._tiling, math.prod(self._sizes)
        size = self._stored.info.dtype.itemsize
        held = max(self._usual, math.prod(tiling.slab or self._items(tiling.grain)))
        held = min(held, math.prod(self._stored.info.shape))
        if tiling.slab:
            working = held * size + _TOTALS_BYTES * max(_STREAMED // size, math.prod(tiling.grain))
        else:  # the items, a permuted copy of them, and the result
            working = held * 2 * size + held // count * self.info.dtype.itemsize
        working += _SORTING_BYTES * count * (self._how.method == "mode")
        chunks_in_tile = math.prod(map(ceil_div, self._items(tiling.grain), self._chunks))
        # Threads share a small result in small pieces, as long as those are read in long runs.
        in_long_runs = self._usual // math.prod(self._bins_of(_STREAMED))
        return replace(
            own,
            byte_cost=own.byte_cost * count * tiling.overread * size / self.info.dtype.itemsize,
            call_cost=own.call_cost * (chunks_in_tile if own.chunks else 1),
            growth=own.growth * self._stored.info.nbytes / max(1, self.info.nbytes),
            chunks=tiling.grain if own.chunks else None,
            shards=None,
            reduces=min(count, max(_PIECES, min(count // _PIECES, in_long_runs))),
            gain=self._gain,
            origin=tiling.origin if own.chunks and any(tiling.origin) else None,
            working=own.working + working + min(reducing.WORKING, 96 * held),
        )

    @cached_property
    def _gain(self) -> float:
        """See `Access.gain`. NumPy is as fast as our loops with large bins of plain integers."""
        how, sizes = self._how, self._sizes
        has_rows = reducing.has_long_rows(self._stored.info.shape, sizes, self._own.order)
        if not has_rows or math.prod(sizes) < _LARGE_BIN or how.method == "mode":
            return 1
        if how.source.kind in "iu" and how.source.itemsize < 8 and not how.missing:
            return 0
        return 1 / 4 if how.source.itemsize > 2 else 1

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        tiling, order, start = self._tiling, self._own.order, corner(box)
        zero, reach = grid_around(box, tiling.grain, tiling.origin)
        most = self._usual // math.prod(self._sizes)
        compiled = self._compiled and bool(self._gain or self._how.method in ("mean", "sum"))
        if tiling.slab:
            reach = tuple(1 if axis in tiling.streamed else n for axis, n in enumerate(reach))
            most = self._usual * math.prod(tiling.grain) // math.prod(tiling.slab)
            most = min(most, _STREAMED // self._how.source.itemsize)
            if not self._own.chunks:  # more bins would make the runs no longer
                most = min(most, math.prod(self._bins_of(TILE_BYTES)))
        for tile in cut_box(box, grown(tiling.grain, reach, order, most), zero, order):
            source, into = self._source(tile), part(out, tile, start)
            if tiling.slab:
                into[...] = self._totals(source, into.shape, tiling.slab, work)
                continue
            with work.borrowed(shape_of(source), opaque(self._how.source), order) as items:
                self._stored.read(source, items, work)
                reducing.reduce_bins(items, into, self._sizes, self._how, work, compiled=compiled)

    def _totals(self, source: Box, shape: Shape, least: Shape, work: Workspace) -> Array:
        """The items of a streamed tile, which has `shape`."""
        *outer, axis = self._tiling.streamed
        step = [1 if n in outer else extent for n, extent in enumerate(shape_of(source))]
        row = math.prod(step) // step[axis]
        step[axis] = least[axis] * max(1, self._usual // (row * least[axis]))
        zero = list(corner(source))
        zero[axis] = self._own.origin[axis] if self._own.origin else 0
        compiled = self._compiled and batch.runs_in(work)
        totals: dict[Shape, tuple[Box, reducing.Totals]] = {}
        for box in cut_box(source, step, zero):
            with work.borrowed(shape_of(box), opaque(self._how.source), self._own.order) as items:
                self._stored.read(box, items, work)
                for bins, into in reducing.regions(items, self._sizes):
                    if corner(into) not in totals:
                        count = math.prod(self._sizes)
                        totals[corner(into)] = (
                            into,
                            reducing.Totals(shape_of(into), self._how, count, compiled=compiled),
                        )
                    totals[corner(into)][1].add(bins)
        result = np.empty(shape, opaque(self._how.result))
        for into, each in totals.values():
            result[into] = each.result()
        return result

    def second_opinion(self) -> LazyArray:
        return type(self)(self._stored.second_opinion(), self._sizes, self._how, compiled=False)

    def prefetch(self, box: Box) -> None:
        if math.prod(shape_of(source := self._source(box))) <= 64 * self._usual:
            self._stored.prefetch(source)

    @cached_property
    def _keeps_fill(self) -> bool:
        """Whether bins of nothing but the fill value give it again, as sparse arrays need."""
        fill = self.info.fill or bytes(self.info.dtype.itemsize)
        is_zero = isinstance(fill, bytes) and not any(fill) and 0 not in self._how.missing
        is_empty = self._how.missing or self._how.result.kind == "f"
        return is_zero or bool(is_empty and fill == reducing.empty_item(self._how).tobytes())

    def holds(self, box: Box) -> bool:
        return not self._keeps_fill or self._stored.holds(self._source(box))

    def stored_boxes(self) -> Iterable[Box] | None:
        if not self._keeps_fill or (boxes := self._stored.stored_boxes()) is None:
            return None
        return (binned_box(box, self._sizes) for box in boxes)


def binned_box(box: Box, sizes: Shape) -> Box:
    """The bins that a box touches."""
    sides = zip(box, sizes, strict=True)
    return tuple(slice(side.start // size, ceil_div(side.stop, size)) for side, size in sides)


def _first_shared_edge(start: int, chunk: int, size: int) -> int:
    """The number of a bin that begins where a chunk does, or else as near to that as any bin.

    A chunk begins at `start`. With chunks of 4 from position 2 and bins of 3, it is bin 2, at 6.
    """
    common = math.gcd(chunk, size)
    return start // common * pow(size // common, -1, chunk // common) % (chunk // common)


class _OuterBounds(LazyArray):
    """The bounds of cells, (..., 2). Two cells [0, 1] and [1, 2] become [0, 2]."""

    def __init__(self, stored: LazyArray, sizes: Shape, how: Reduction, *, compiled: bool) -> None:
        self._arguments = sizes, how
        self._stored, self._type = stored, how.source
        self._least, self._most = (
            _Binned(stored, sizes, each, compiled=compiled)
            for each in (replace(how, method="min"), replace(how, method="max"))
        )
        self.info = self._least.info

    @property
    def access(self) -> Access:
        own = self._least.access
        return replace(own, working=own.working + min(8 * self.info.nbytes, 32 * MIB))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        both = (*box[:-1], *whole(self.info.shape[-1:]))
        least, most = np.empty((2, *shape_of(both)), out.dtype)
        self._least.read(both, least, work)
        self._most.read(both, most, work)
        rises = least.view(self._type)[..., :1] <= least.view(self._type)[..., -1:]
        out[...] = np.where(rises == (np.arange(least.shape[-1]) == 0), least, most)[..., box[-1]]

    def second_opinion(self) -> LazyArray:
        return _OuterBounds(self._stored.second_opinion(), *self._arguments, compiled=False)
