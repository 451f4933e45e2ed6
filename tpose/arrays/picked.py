"""Reads a list of positions along one axis, from storage of any kind.

The positions of a box are sorted and grouped into *spans* of neighbours. Each span is read once,
and its rows are put in their places. With chunks of 10 rows, the list [31, 2, 35, 4] reads the
spans 2:5 and 31:36, and never the chunks between them.

Each box of a shuffled axis has rows from all over the source, so it reads every chunk. The reader
tells the planner that in `Access.visits`, and `engine/dealing.py` is the way around it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tpose.core.access import POSITIONS_AT_ONCE, Access, LazyArray, Workspace
from tpose.core.box import (
    Array,
    Box,
    corner,
    cut_box,
    grid_around,
    grown,
    part,
    shape_of,
    whole,
    with_item,
)
from tpose.core.collapse import dense_strides
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.positions import Picked
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.kernels import batch
from tpose.kernels.batch import fields as f

_COVER = 2 * MIB  # the most that is read at once, unless one chunk is larger
_SMALL_GAP = 16 * KIB  # in contiguous storage, reading across this is quicker than another span
_PYTHON_CALL = 64 * KIB  # moving this many bytes takes as long as the interpreter's work for a span
_INDEX_BYTES = 64  # of NumPy's working arrays, for each position that is handled at once
_FEW_SPANS = 16
_MOST_RUNS = 1 << 13  # in one compiled call, whose table takes the room of a cover


class _Span(NamedTuple):
    """One read along the listed axis."""

    side: slice  # in the stored array
    rows: Array  # the wanted positions, counted from the start of `side`
    places: Array | slice  # where those go in the result
    is_whole: bool  # whether `rows` are all of `side`, in order


class PickedReader(LazyArray):
    """The positions `picked` along `axis` of a stored array."""

    def __init__(self, stored: LazyArray, axis: int, picked: Picked) -> None:
        self._stored, self._axis, self._picked = stored, axis, picked
        info, self._own = stored.info, stored.access
        shape = with_item(info.shape, axis, len(picked))
        self.info = ArrayInfo(shape, info.dtype, (None,) * len(shape), fill=info.fill)
        self._itemsize = max(1, info.dtype.itemsize, self._own.item_bytes)
        self._chunks = self._own.chunks or (1,) * info.ndim
        self._origin = self._own.origin or (0,) * info.ndim
        # The bytes that are read for each position: within one chunk, or within one run.
        self._row = dense_strides(info.shape, self._own.order, self._itemsize)[axis]
        if self._own.chunks:
            self._row = math.prod(self._chunks) // self._chunks[axis] * self._itemsize

    @cached_property
    def access(self) -> Access:
        own, axis, count = self._own, self._axis, len(self._picked)
        file = None if own.chunks else self._stored.in_file()
        in_runs = file is not None and not file.inverted and count > _FEW_SPANS
        in_runs = in_runs and batch.serves((1,), (1,), 1, ())
        worth_a_call = max(own.call_cost / own.byte_cost, 0 if in_runs else _PYTHON_CALL)
        chunk = self._chunks[axis]
        grain = chunk * max(1, int(worth_a_call) // (chunk * self._row))
        entered, touched = self._picked.visits(grain)
        visits = list(own.visits or (1.0,) * len(own.order))
        visits[axis] = entered / touched if entered > 1.5 * touched else 1.0
        chunk_bytes = math.prod(self._chunks) * self._itemsize
        cover = min(max(_COVER, chunk_bytes), math.prod(self._stored.info.shape) * self._itemsize)
        access = replace(
            own,
            working=own.working + 2 * cover + _INDEX_BYTES * min(count, POSITIONS_AT_ONCE),
            shards=None,
            visits=tuple(visits) if max(visits) > 1 else None,
            batched=own.batched or in_runs,
        )
        if not own.chunks:
            return access
        # As the sorted list has them. Their edges are uneven, so a piece takes many at a time.
        in_each = ceil_div(count, self._picked.visits(chunk)[1])
        origin = with_item(self._origin, axis, 0)
        return replace(
            access,
            chunks=with_item(self._chunks, axis, min(in_each, chunk)),
            origin=origin if any(origin) else None,
            overread=own.overread * chunk / min(in_each, chunk),
            uneven=tuple(sorted({*own.uneven, axis})) if chunk > 1 else own.uneven,
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        axis, side = self._axis, box[self._axis]
        for start in range(side.start, side.stop, POSITIONS_AT_ONCE) if out.size else ():
            wanted = self._picked.array[start : min(side.stop, start + POSITIONS_AT_ONCE)]
            first = start - side.start
            self._read(box, wanted, _along(out, axis, slice(first, first + len(wanted))), work)

    def _read(self, box: Box, wanted: Array, out: Array, work: Workspace) -> None:
        axis, order = self._axis, self._own.order
        places = np.argsort(wanted)
        rising = wanted[places]
        box = with_item(box, axis, slice(int(rising[0]), int(rising[-1]) + 1))
        zero, reach = grid_around(box, self._chunks, self._origin)
        step = grown(self._chunks, reach, order, _COVER // self._itemsize)
        if self._own.chunks:
            is_apart = np.diff((rising - zero[axis]) // self._chunks[axis]) > 1
        else:
            is_apart = np.diff(rising) > 1 + _SMALL_GAP // self._row
        is_apart |= np.diff((rising - zero[axis]) // step[axis]) > 0
        edges = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(wanted)]
        is_scattered = len(edges) > max(_FEW_SPANS, out.nbytes // _PYTHON_CALL)
        if is_scattered and self._read_runs(box, wanted, out, work):
            return
        across = list(cut_box(with_item(box, axis, slice(0, 1)), step, zero, order))
        for span in _spans(wanted, rising, places, edges):
            for piece in across:
                into = part(
                    out,
                    with_item(piece, axis, slice(0, len(wanted))),
                    with_item(corner(box), axis, 0),
                )
                self._read_span(with_item(piece, axis, span.side), span, into, step[axis], work)

    def _read_span(self, box: Box, span: _Span, out: Array, most: int, work: Workspace) -> None:
        """`most` rows are copied at a time, since a list may repeat one position without end."""
        axis, order = self._axis, self._own.order
        if span.is_whole and isinstance(span.places, slice):
            self._stored.read(box, _along(out, axis, span.places), work)
            return
        with work.borrowed(shape_of(box), out.dtype, order) as values:
            self._stored.read(box, values, work)
            values, out, axis = values.transpose(order), out.transpose(order), order.index(axis)
            for first in range(0, len(span.rows), most):
                own = slice(first, first + most)
                rows = values if span.is_whole else values.take(span.rows[own], axis, mode="clip")
                if isinstance(span.places, slice):
                    work.copy(_along(_along(out, axis, span.places), axis, own), rows)
                else:
                    index: tuple[Any, ...] = (*[slice(None)] * axis, span.places[own])
                    out[index] = rows

    def _read_runs(self, box: Box, wanted: Array, out: Array, work: Workspace) -> bool:
        """Hand the runs of a file to compiled code, as if each were a chunk that has no codec.

        That code sorts them, and reads neighbours together. False if Python must do it instead.
        """
        if self._own.chunks or not (self.access.batched and batch.runs_in(work)):
            return False
        if (file := self._stored.in_file()) is None:
            return False
        file, order = file.part(with_item(box, self._axis, slice(0, 1))), self._own.order
        chunks, run = [1] * out.ndim, out.itemsize
        for axis in reversed(order):
            if axis == self._axis or (file.strides[axis] != run and out.shape[axis] > 1):
                break
            chunks[axis], run = out.shape[axis], run * out.shape[axis]
        most = _MOST_RUNS * run * len(wanted) // out.nbytes
        if not most or run > batch.LARGEST_CHUNK:
            return False
        for first in range(0, len(wanted), most):
            into = _along(out, self._axis, slice(first, first + most))
            counts = tuple(np.arange(n // size) for n, size in zip(into.shape, chunks, strict=True))
            positions = np.ix_(*with_item(counts, self._axis, wanted[first : first + most]))
            table = np.zeros((into.nbytes // run, f.ROW), np.int64)
            table[:, f.NUMBER], table[:, f.SIZE] = np.arange(len(table)), run
            table[:, f.OFFSET] = file.offset + np.ravel(
                sum(map(np.multiply, positions, file.strides))
            )
            runs = batch.Chunks(into.shape, tuple(chunks), order, bytes(out.itemsize), ())
            if not runs.read_listed(
                whole(into.shape), into, work, file.descriptor, table, sparse=False
            ):
                return False
        return True

    def holds(self, box: Box) -> bool:
        wanted = self._picked.array[box[self._axis]]
        around = slice(int(wanted.min()), int(wanted.max()) + 1)
        return self._stored.holds(with_item(box, self._axis, around))

    def stored_boxes(self) -> Iterable[Box] | None:
        """These are known only for a short list, since each box is compared with all of it."""
        if len(self._picked) > 4 * KIB or (boxes := self._stored.stored_boxes()) is None:
            return None
        return (found for box in boxes if (found := self._around(box)))

    def _around(self, stored: Box) -> Box | None:
        side, listed = stored[self._axis], self._picked.array
        places = np.flatnonzero((listed >= side.start) & (listed < side.stop)).tolist()
        return with_item(stored, self._axis, slice(places[0], places[-1] + 1)) if places else None


def _spans(wanted: Array, rising: Array, places: Array, edges: list[int]) -> Iterator[_Span]:
    """`rising` is `wanted[places]`, and `edges` cuts it into spans."""
    for first, end in itertools.pairwise(edges):
        low, high = int(rising[first]), int(rising[end - 1]) + 1
        rows, into = rising[first:end] - low, places[first:end]
        least, count = int(into.min()), end - first
        if is_together := int(into.max()) - least + 1 == count:
            rows = wanted[least : least + count] - low
        is_whole = high - low == count and bool((rows[1:] > rows[:-1]).all())
        yield _Span(
            slice(low, high), rows, slice(least, least + count) if is_together else into, is_whole
        )


def _along(array: Array, axis: int, side: slice) -> Array:
    return array[(*[slice(None)] * axis, side)]
