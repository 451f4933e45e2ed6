"""Reads a view of an array whose storage cannot be strided, such as a chunked one.

A *cover* is read: the smallest box around the wanted items. The items are then picked from it in
memory. For `a[10:20:3]` the cover is `a[10:20]`. Chunks that hold no wanted item are not read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tpose.core.access import Access, LazyArray, View, Workspace
from tpose.core.box import Array, Box, Shape, corner, part, shape_of, size_of, with_item
from tpose.core.collapse import dense_strides
from tpose.core.frozen import replace
from tpose.core.sizes import KIB, MIB, ceil_div

_COVER = 2 * MIB  # the largest cover that is read at once, unless one chunk is larger
_SHORT_ROW = 4 * KIB  # contiguous rows up to this size are read whole, many in one call
_WIDE_GAP = 64 * KIB  # in contiguous storage, a gap this wide is worth another call to skip


def grain(lengths: Shape, chunk: int) -> Shape:
    """The smallest box of an axis's parts that holds only whole chunks, wherever it is repeated.

    For parts (n, 16), chunks of 64 give (4, 16), chunks of 8 give (1, 8), and chunks of 24 give
    (3, 16), which is two chunks.
    """
    extents: list[int] = []
    for length in reversed(lengths[1:]):
        extents.append(chunk if length % chunk == 0 else length)
        chunk //= math.gcd(chunk, length)
    return (min(chunk, lengths[0]), *reversed(extents)) if lengths else ()


class CoverReader(LazyArray):
    """Reads a view of a stored array, by reading covers and picking the items from them."""

    def __init__(self, reader: LazyArray, view: View) -> None:
        info, self.info = reader.info, view.describe(reader.info)
        self._reader, self._shape, self._view = reader, info.shape, view
        self._stored = stored = reader.access
        itemsize = max(1, info.dtype.itemsize, stored.item_bytes)
        self._parts = [
            [number for number, axis in enumerate(view.axes) if axis.source == source]
            for source in range(info.ndim)
        ]
        usual_cover = min(_COVER // itemsize, math.prod(info.shape))
        self._largest_cover = max(usual_cover, math.prod(stored.chunks or ()))
        # Along each stored axis, a gap of this many positions is worth a call to skip.
        self._wide_gap = stored.chunks or tuple(
            ceil_div(_WIDE_GAP, stride)
            for stride in dense_strides(info.shape, stored.order, itemsize)
        )
        is_plain = not stored.chunks and stored.reduces == 1  # a short row of bins is a long read
        self._whole_axes = _short_axes(info.shape, stored, itemsize) if is_plain else set()
        working = stored.working + self._largest_cover * itemsize
        self._access = replace(
            stored,
            order=view.order(stored.order),
            working=working,
            shards=None,
            visits=stored.visits and tuple(stored.visits[axis.source] for axis in view.axes),
            uneven=tuple(n for n, axis in enumerate(view.axes) if axis.source in stored.uneven),
        )
        if stored.chunks:
            self._access = self._with_chunks(stored.chunks)

    @property
    def access(self) -> Access:
        return self._access

    def _with_chunks(self, chunks: Shape) -> Access:
        """Express the stored chunks in the view's axes.

        This steers only the plan, not the values.
        """
        extents: list[int] = []
        origin: list[int] = []
        for start, numbers, chunk in zip(self._view.start, self._parts, chunks, strict=True):
            if not numbers:
                continue
            if not self._is_even(numbers):
                parts = [self._view.axes[number] for number in numbers]
                extents += [min(each.length, ceil_div(chunk, abs(each.step))) for each in parts]
                origin += [0] * len(parts)
                continue
            lengths = tuple(self._view.axes[number].length for number in numbers)
            step = self._view.axes[numbers[-1]].step
            in_each = ceil_div(chunk, abs(step))
            in_first = ceil_div(chunk - start % chunk if step > 0 else start % chunk + 1, abs(step))
            own = grain(lengths, in_each)
            if math.prod(own) > 2 * in_each:  # better to read the chunks at the edges twice
                own = tuple(
                    min(length, ceil_div(in_each, math.prod(lengths[depth + 1 :])))
                    for depth, length in enumerate(lengths)
                )
            first_cut = in_first % in_each // math.prod(lengths[1:])
            extents += own
            origin += [first_cut if first_cut < lengths[0] else 0, *[0] * (len(own) - 1)]
        return replace(
            self._access,
            chunks=tuple(extents) or None,
            origin=tuple(origin) if any(origin) else None,
            overread=self._stored.overread * max(1, math.prod(chunks) / math.prod(extents)),
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        cover = self._cover(box)
        flips = tuple(number for number, axis in enumerate(self._view.axes) if axis.step < 0)
        forwards = np.flip(out, flips) if flips else out
        wider = tuple(
            slice(0, self._shape[axis]) if axis in self._whole_axes else side
            for axis, side in enumerate(cover)
        )
        if size_of(wider) == out.size and (merged := self._merged(forwards)) is not None:
            self._reader.read(cover, merged, work)
        elif (number := self._axis_to_halve(box, wider)) is not None:
            for half in self._halves(box, number):
                self.read(half, part(out, half, corner(box)), work)
        else:
            with work.borrowed(shape_of(wider), out.dtype, self._stored.order) as values:
                self._reader.read(wider, values, work)
                first = part(values, cover, corner(wider))
                strides = [first.strides[axis.source] * abs(axis.step) for axis in self._view.axes]
                work.copy(forwards, as_strided(first, out.shape, strides))

    def holds(self, box: Box) -> bool:
        return self._reader.holds(self._cover(box))

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes = self._reader.stored_boxes()
        if boxes is None:
            return None
        return (found for box in boxes if (found := self._around(box)) is not None)

    def _is_even(self, numbers: list[int]) -> bool:
        """Whether these parts of one stored axis take evenly spaced positions of it."""
        parts = itertools.pairwise(self._view.axes[number] for number in numbers)
        return all(outer.step == inner.length * inner.step for outer, inner in parts)

    def _cover(self, box: Box) -> Box:
        """The smallest stored box that holds a box of the view."""
        low, high = list(self._view.start), list(self._view.start)
        for side, axis in zip(box, self._view.axes, strict=True):
            first, last = sorted((side.start * axis.step, (side.stop - 1) * axis.step))
            low[axis.source] += first
            high[axis.source] += last
        return tuple(slice(first, last + 1) for first, last in zip(low, high, strict=True))

    def _around(self, stored: Box) -> Box | None:
        """The smallest box of the view with all the view's items that lie in `stored`, or None."""
        box: list[slice] = []
        for side, start, numbers in zip(stored, self._view.start, self._parts, strict=True):
            parts = [self._view.axes[number] for number in numbers]
            lengths = [each.length for each in parts]
            low, high = side.start - start, side.stop - 1 - start
            # Uneven parts are located by the slowest that has several positions, and the faster
            # parts are taken whole.
            located = len(parts) - 1
            if not self._is_even(numbers):
                located = next(depth for depth, length in enumerate(lengths) if length > 1)
            reaches = [(each.length - 1) * each.step for each in parts[located + 1 :]]
            low -= sum(reach for reach in reaches if reach > 0)
            high -= sum(reach for reach in reaches if reach < 0)
            step, within = parts[located].step if parts else 1, math.prod(lengths[located + 1 :])
            near, far = (low, high) if step > 0 else (high, low)
            first = max(0, ceil_div(near, step) * within)
            last = min(math.prod(lengths), (far // step + 1) * within) - 1
            if first > last:
                return None
            for depth in range(len(lengths)):
                inner = math.prod(lengths[depth + 1 :])
                box.append(slice(first // inner, last // inner + 1))
                same_row = first // inner == last // inner
                first, last = (first % inner, last % inner) if same_row else (0, inner - 1)
        return tuple(box)

    def _merged(self, out: Array) -> Array | None:
        """`out` with the parts of each stored axis as one axis, if strides can express that."""
        shape, strides = [], []
        for numbers in self._parts:
            extent, stride = 1, out.itemsize
            for number in reversed([n for n in numbers if out.shape[n] > 1]):
                if extent == 1:
                    stride = out.strides[number]
                elif out.strides[number] != extent * stride:
                    return None
                extent *= out.shape[number]
            shape.append(extent)
            strides.append(stride)
        return as_strided(out, shape, strides)

    def _axis_to_halve(self, box: Box, cover: Box) -> int | None:
        """An axis of the view with gaps worth skipping, or along which the cover is too large."""
        lengths, axes = shape_of(box), self._view.axes
        for numbers, wide in zip(self._parts, self._wide_gap, strict=True):
            span = 1
            for number in reversed(numbers):
                if lengths[number] > 1 and abs(axes[number].step) - span >= wide:
                    return number
                span += (lengths[number] - 1) * abs(axes[number].step)
        if size_of(cover) <= self._largest_cover:
            return None
        longer = [number for number in self._access.order if lengths[number] > 1]
        between_chunks = (number for number in longer if self._chunk_edge(box, number))
        return next(between_chunks, longer[0] if longer else None)

    def _chunk_edge(self, box: Box, number: int) -> int | None:
        """The edge between chunks that is nearest to the middle of a box, if the box has one."""
        side, access = box[number], self._access
        size = access.chunks[number] if access.chunks else 1
        middle = (side.start + side.stop) // 2
        below = middle - (middle - (access.origin[number] if access.origin else 0)) % size
        return next((edge for edge in (below, below + size) if side.start < edge < side.stop), None)

    def _halves(self, box: Box, number: int) -> Iterator[Box]:
        side = box[number]
        edge = self._chunk_edge(box, number) or (side.start + side.stop) // 2
        for half in (slice(side.start, edge), slice(edge, side.stop)):
            yield with_item(box, number, half)


def _short_axes(shape: Shape, access: Access, itemsize: int) -> set[int]:
    """The fastest axes of contiguous storage that together take at most `_SHORT_ROW` bytes."""
    strides = dense_strides(shape, access.order, itemsize)
    return {axis for axis in access.order if strides[axis] * shape[axis] <= _SHORT_ROW}
