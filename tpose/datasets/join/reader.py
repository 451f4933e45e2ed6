"""Reads an array whose parts lie in many sources."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tpose.arrays.concatenated import Concatenated, concatenated
from tpose.arrays.mapped import mapped
from tpose.axes.axis_map import AxisMap
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, grown, slab, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, MIB
from tpose.datasets.compare.fitting import fitted, matching
from tpose.datasets.compare.times import Rebasing, TimeEncoding
from tpose.datasets.join.limits import StaysMasked
from tpose.datasets.join.parts import MOST_OPEN, OpenSources, Part, PartStorage
from tpose.datasets.join.scratch import TileFile, ViaScratch
from tpose.datasets.unpack import valid_limits

_REOPEN_CHUNKED, _REOPEN_PLAIN = 1e-3, 100e-6  # seconds, for a source
_REOPEN_FILE = 50e-6  # for a part whose place in its file is known
_USUAL_READ, _USUAL_RUN = MIB, 16 * KIB
_CHUNK_COPIES = 4  # that a thread may hold while it decodes one
_USUAL_COMPRESSION = 8
_WORTH_COPYING = 4  # times that a part's chunks would be decoded otherwise


@frozen
class JoinedArray:
    """The parts that make up the array `info` along `axis`, one from each source."""

    info: ArrayInfo
    axis: int
    parts: list[Part]
    lengths: list[int]  # of each along the axis; a part that lacks the axis is repeated
    time: TimeEncoding | None = None  # that the parts are rebased to, if any is

    @cached_property
    def maps(self) -> dict[PartStorage, AxisMap]:
        """How the axes of each kind of part lie in the whole."""
        maps = {}
        for layout in {part.layout: None for part in self.parts}:
            lacking = self.axis if layout.info.ndim < self.info.ndim else None
            axes = matching(self.info.names, layout.info.names, lacking)
            assert axes is not None  # the survey has checked it
            maps[layout] = axes
        return maps

    @cached_property
    def edges(self) -> list[int]:
        """Part `n` spans `edges[n]` to `edges[n + 1]` of the axis."""
        return [0, *itertools.accumulate(self.lengths)]

    @cached_property
    def _valid(self) -> tuple[Any, Any]:
        return valid_limits(self.info)

    def limits_check(self, sources: OpenSources, number: int) -> StaysMasked | None:
        """The step for a part whose limits are not those of the whole."""
        part = self.parts[number]
        if part.valid in ((None, None), self._valid):
            return None
        source = str(sources.visits[number].location)
        return StaysMasked(part.valid, self.info, source, part.layout.name)

    @property
    def stored_bytes(self) -> int:
        """A guess at the room that the parts take on disk."""
        infos = (part.layout.info for part in self.parts)
        return sum(each.nbytes // (_USUAL_COMPRESSION if each.chunks else 1) for each in infos)

    def shape_of(self, layout: PartStorage) -> Shape:
        """The shape of a part, in the axes of the whole."""
        return self.maps[layout].follow(layout.info.shape, 1)


@frozen
class _Reading:
    """Reads each part as it is stored. Its `access` is that of the layout with the most bytes."""

    sources: OpenSources
    array: JoinedArray
    second: bool  # whether it takes the second opinion of each part

    @contextlib.contextmanager
    def opened(self, number: int) -> Iterator[LazyArray]:
        """A part in the axes and the type of the whole."""
        array, part = self.array, self.array.parts[number]
        dtype = array.info.dtype
        with self.sources.reader(number, part, self.second) as own:
            if check := array.limits_check(self.sources, number):
                own = mapped(own, check)
            if array.time and part.time and (own.info.dtype != dtype or part.time != array.time):
                own = mapped(own, Rebasing(part.time, array.time, dtype))
            own, length = fitted(own, array.maps[part.layout], dtype), array.lengths[number]
            yield (
                own if own.info.shape[array.axis] == length else _Repeated(own, array.axis, length)
            )

    @cached_property
    def second_opinion(self) -> _Reading:
        """One for all stretches of the array, so that they share its `access`."""
        return replace(self, second=True)

    @cached_property
    def access(self) -> Access:
        array, axis = self.array, self.array.axis
        sizes: collections.Counter[object] = collections.Counter()
        for layout, count in collections.Counter(part.layout for part in array.parts).items():
            sizes[_kind(array, layout)] += count * layout.info.nbytes
        usual = sizes.most_common(1)[0][0]
        number = next(n for n, part in enumerate(array.parts) if _kind(array, part.layout) == usual)
        with self.opened(number) as reader:
            inner = reader.access
        if chunks := inner.chunks:
            longest = max(1, min(chunks[axis], array.edges[number + 1] - array.edges[number]))
            chunks = with_item(chunks, axis, longest)
        reopened = sum(
            part.kept is None or (self.second and not isinstance(part.kept, bytes))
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
                inner.working, _CHUNK_COPIES * max(each.info.chunk_bytes for each in array.maps)
            ),
            resident=most_open * (inner.resident + MIB) + self.sources.index_memory(most_open),
        )


class _Repeated(LazyArray):
    """An array of length 1 along an axis, such as a scalar coordinate, repeated along it."""

    def __init__(self, once: LazyArray, axis: int, length: int) -> None:
        self._once, self._axis, shape = once, axis, once.info.shape
        self.info = replace(once.info, shape=with_item(shape, axis, length))

    @property
    def access(self) -> Access:
        return self._once.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        first = out[(*[slice(None)] * self._axis, slice(1))]
        self._once.read(with_item(box, self._axis, slice(0, 1)), first, work)
        out[...] = first


class _Stretch(Concatenated):
    """The parts with these numbers."""

    def __init__(self, reading: _Reading, numbers: range) -> None:
        array, self._reading, self._numbers = reading.array, reading, numbers
        edges = array.edges[numbers.start : numbers.stop + 1]
        super().__init__(array.info, array.axis, [edge - edges[0] for edge in edges])

    @property
    def access(self) -> Access:
        return self._reading.access

    def part(self, number: int) -> contextlib.AbstractContextManager[LazyArray]:
        return self._reading.opened(self._numbers[number])

    def is_worth_asking(self, number: int) -> bool:
        return self._reading.array.parts[self._numbers[number]].is_sparse

    def second_opinion(self) -> LazyArray:
        return _Stretch(self._reading.second_opinion, self._numbers)


def _kind(array: JoinedArray, layout: PartStorage) -> tuple[Shape, Shape | None]:
    """The memory order and the chunks of a part, in the axes of the whole."""
    info, axes = layout.info, array.maps[layout]
    new = [array.axis] if axes.added else []
    chunks = axes.follow(info.chunks, 1) if info.chunks else None
    if chunks and chunks[array.axis] == array.shape_of(layout)[array.axis] > 1:
        chunks = with_item(chunks, array.axis, -1)  # months differ in length
    return (*new, *map(axes.sources.index, info.order)), chunks


def joined(sources: OpenSources, array: JoinedArray, scratch: str | None) -> LazyArray:
    """The whole array. A part that is chunked along other axes than most is copied to scratch."""
    reading, info = _Reading(sources, array, second=False), array.info
    every = _Stretch(reading, range(len(array.parts)))
    if info.dtype.hasobject or info.nbytes <= _WORTH_COPYING * _USUAL_READ or len(array.maps) < 2:
        return every
    access = reading.access
    usual = grown(
        access.chunks or (1,) * info.ndim,
        info.shape,
        access.order,
        _USUAL_READ // info.dtype.itemsize,
    )
    grains = {layout: _awkward_grain(array, layout, usual) for layout in array.maps}
    if not any(grains.values()):
        return every
    tiles, stretches, first = TileFile(scratch), list[LazyArray](), 0
    for grain, run in itertools.groupby(grains[part.layout] for part in array.parts):
        numbers = range(first, first := first + len(list(run)))
        stretch = _Stretch(reading, numbers)
        stretches.append(ViaScratch(stretch, grain, array.axis, tiles) if grain else stretch)
    return concatenated(stretches, array.axis)


def _awkward_grain(array: JoinedArray, layout: PartStorage, usual: Shape) -> Shape | None:
    """The smallest box to read from one source; None unless `usual` boxes would repeat reads."""
    shape, info = array.shape_of(layout), layout.info
    if not info.nbytes:
        return None
    if info.chunks:
        grain = tuple(map(min, array.maps[layout].follow(info.chunks, 1), shape))
    else:
        grain = slab(shape, _kind(array, layout)[0], _USUAL_RUN // info.dtype.itemsize)
    reads = math.prod(max(1, own / size) for own, size in zip(grain, usual, strict=True))
    return grain if reads > _WORTH_COPYING else None
