"""Reads an array whose parts lie in many sources."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, Shape, grown, slab, whole
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, MIB
from tpose.datasets.join.fitting import AxisOrder, axis_order, fitted_reader, follow
from tpose.datasets.join.parts import MOST_OPEN, Layout, OpenSources, Part
from tpose.datasets.join.staging import StagedParts
from tpose.datasets.join.times import Rebasing, RebasingReader, TimeEncoding

_REOPEN_CHUNKED, _REOPEN_PLAIN = 1e-3, 100e-6  # seconds, for a source
_REOPEN_FILE = 50e-6  # for a part whose place in its file is known
_USUAL_READ, _USUAL_RUN = MIB, 16 * KIB
_CHUNK_COPIES = 4  # that a thread may hold while it decodes one
_USUAL_COMPRESSION = 8
_WORTH_STAGING = 4  # times that a part's chunks would be decoded otherwise


@frozen
class JoinedArray:
    """The parts that make up the array `info` along `axis`, one from each source."""

    info: ArrayInfo
    axis: int
    parts: list[Part]
    time: TimeEncoding | None = None  # that the parts are rebased to, if any is

    @cached_property
    def orders(self) -> dict[Layout, AxisOrder]:
        """How the axes of each kind of part lie in the whole."""
        orders = {}
        for layout in {part.layout: None for part in self.parts}:
            lacking = self.axis if layout.info.ndim < self.info.ndim else None
            order = axis_order(self.info.names, layout.info.names, lacking)
            assert order is not None  # the survey has checked it
            orders[layout] = order
        return orders

    @cached_property
    def edges(self) -> list[int]:
        """Part `n` spans `edges[n]` to `edges[n + 1]` of the axis."""
        lengths = {layout: self.shape_of(layout)[self.axis] for layout in self.orders}
        return [0, *itertools.accumulate(lengths[part.layout] for part in self.parts)]

    @property
    def stored_bytes(self) -> int:
        """A guess at the room that the parts take on disk."""
        infos = (part.layout.info for part in self.parts)
        return sum(each.nbytes // (_USUAL_COMPRESSION if each.chunks else 1) for each in infos)

    def shape_of(self, layout: Layout) -> Shape:
        """The shape of a part, in the axes of the whole."""
        return follow(layout.info.shape, self.orders[layout], 1)


class _PartsReader(Reader):
    """Reads each part as it is stored. The planner is told of the kind that holds the most."""

    def __init__(self, sources: OpenSources, array: JoinedArray, by_library: bool) -> None:
        self._sources, self._array, self._by_library = sources, array, by_library

    @contextlib.contextmanager
    def _part(self, number: int) -> Iterator[Reader]:
        array, part = self._array, self._array.parts[number]
        own, dtype = part.layout.info, array.info.dtype
        with self._sources.reader(number, part, self._by_library) as reader:
            if array.time and part.time and (own.dtype != dtype or part.time != array.time):
                reader = RebasingReader(reader, own.dtype, Rebasing(part.time, array.time, dtype))
                own = replace(own, dtype=dtype)
            yield fitted_reader(reader, own, array.orders[part.layout], dtype)

    @cached_property
    def access(self) -> Access:
        array, axis = self._array, self._array.axis
        sizes: collections.Counter[object] = collections.Counter()
        for layout, count in collections.Counter(part.layout for part in array.parts).items():
            sizes[_kind(array, layout)] += count * layout.info.nbytes
        usual = sizes.most_common(1)[0][0]
        number = next(n for n, part in enumerate(array.parts) if _kind(array, part.layout) == usual)
        with self._part(number) as reader:
            inner = reader.access
        if chunks := inner.chunks:
            longest = max(1, min(chunks[axis], array.edges[number + 1] - array.edges[number]))
            chunks = (*chunks[:axis], longest, *chunks[axis + 1 :])
        reopened = sum(
            part.kept is None or (self._by_library and not isinstance(part.kept, bytes))
            for part in array.parts
        )
        reopening = _REOPEN_CHUNKED if chunks else _REOPEN_PLAIN
        most_open = min(reopened, MOST_OPEN)
        return replace(
            inner,
            chunks=chunks,
            shards=None,
            call_cost=inner.call_cost + (reopening if reopened > MOST_OPEN else _REOPEN_FILE),
            working=max(
                inner.working, _CHUNK_COPIES * max(each.info.chunk_bytes for each in array.orders)
            ),
            resident=most_open * (inner.resident + MIB) + self._sources.index_memory(most_open),
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        axis, edges = self._array.axis, self._array.edges
        for number, side, into in _cut(box, out, axis, edges):
            own = slice(side.start - edges[number], side.stop - edges[number])
            with self._part(number) as reader:
                reader.read((*box[:axis], own, *box[axis + 1 :]), into, work)


def _cut(box: Box, out: Array, axis: int, edges: list[int]) -> Iterator[tuple[int, slice, Array]]:
    """Each stretch between `edges` that a box touches: its number, the overlap, and its `out`."""
    side, before = box[axis], (slice(None),) * axis
    for number in range(bisect.bisect(edges, side.start) - 1, bisect.bisect_left(edges, side.stop)):
        start, stop = max(side.start, edges[number]), min(side.stop, edges[number + 1])
        if start < stop:
            into = out[(*before, slice(start - side.start, stop - side.start))]
            yield number, slice(start, stop), into


def _kind(array: JoinedArray, layout: Layout) -> tuple[Shape, Shape | None]:
    """The memory order and the chunks of a part, in the axes of the whole."""
    info, order = layout.info, array.orders[layout]
    new = [array.axis] if None in order else []
    chunks = follow(info.chunks, order, 1) if info.chunks else None
    if chunks and chunks[array.axis] == array.shape_of(layout)[array.axis] > 1:
        chunks = (*chunks[: array.axis], -1, *chunks[array.axis + 1 :])  # months differ in length
    return (*new, *map(order.index, info.order)), chunks


class _MixedReader(Reader):
    """Stretches of the joined axis, each with a reader of boxes of the whole array."""

    def __init__(self, access: Access, axis: int, edges: list[int], readers: list[Reader]) -> None:
        self._access, self._axis, self._edges, self._readers = access, axis, edges, readers

    @property
    def access(self) -> Access:
        return self._access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        axis = self._axis
        for number, side, into in _cut(box, out, axis, self._edges):
            self._readers[number].read((*box[:axis], side, *box[axis + 1 :]), into, work)


def joined_reader(
    sources: OpenSources, array: JoinedArray, scratch: str | None, *, by_library: bool
) -> Reader:
    """A reader of the whole array. Parts whose chunks lie across the usual ones are staged."""
    parts, info, axis = _PartsReader(sources, array, by_library), array.info, array.axis
    if info.dtype.hasobject or info.nbytes <= _WORTH_STAGING * _USUAL_READ or len(array.orders) < 2:
        return parts
    access = parts.access
    usual = grown(
        access.chunks or (1,) * info.ndim,
        info.shape,
        access.order,
        _USUAL_READ // info.dtype.itemsize,
    )
    grains = {layout: _awkward_grain(array, layout, usual) for layout in array.orders}
    if not any(grains.values()):
        return parts
    edges, readers = [0], []
    staged = StagedParts(parts, info.dtype, access.order, scratch)
    numbered = itertools.groupby(enumerate(array.parts), lambda each: grains[each[1].layout])
    for grain, run in numbered:
        edges.append(array.edges[max(number for number, _ in run) + 1])
        box = whole(info.shape)
        box = (*box[:axis], slice(edges[-2], edges[-1]), *box[axis + 1 :])
        readers.append(staged.stretch(box, grain, axis) if grain else parts)
    access = replace(access, resident=access.resident + staged.memory)
    return _MixedReader(access, axis, edges, readers)


def _awkward_grain(array: JoinedArray, layout: Layout, usual: Shape) -> Shape | None:
    """The least that is worth reading of a part, if `usual` boxes would read it many times."""
    shape, info = array.shape_of(layout), layout.info
    if not info.nbytes:
        return None
    if info.chunks:
        grain = tuple(map(min, follow(info.chunks, array.orders[layout], 1), shape))
    else:
        grain = slab(shape, _kind(array, layout)[0], _USUAL_RUN // info.dtype.itemsize)
    reads = math.prod(max(1, own / size) for own, size in zip(grain, usual, strict=True))
    return grain if reads > _WORTH_STAGING else None
