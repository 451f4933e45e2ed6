"""Arrays that follow each other along one axis, as one array."""

from __future__ import annotations

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from tpose.arrays.chunked import has_same_fill
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, whole, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo


def concatenated(parts: Sequence[LazyArray], axis: int) -> LazyArray:
    """The parts have one type, and differ in length only along `axis`. The first describes all."""
    return _OfOpenParts(parts, axis)


def padded(array: LazyArray, shape: Shape, fill: Array) -> LazyArray:
    """The array, extended to `shape` at the end of each axis with the item `fill`."""
    for axis, extent in enumerate(shape):
        if missing := extent - array.info.shape[axis]:
            info = replace(array.info, shape=with_item(array.info.shape, axis, missing))
            array = concatenated([array, _Padding(info, fill, array)], axis)
    return array


@frozen
class _Padding(LazyArray):
    info: ArrayInfo
    fill: Array
    padded: LazyArray

    @property
    def access(self) -> Access:
        return self.padded.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        out[...] = self.fill

    def holds(self, box: Box) -> bool:
        return False

    def stored_boxes(self) -> Iterable[Box]:
        return ()


class Concatenated(LazyArray):
    """Part `n` spans `edges[n]` to `edges[n + 1]` of the axis.

    A subclass opens a part when it is needed, since a join may have more than can be open at once.
    """

    def __init__(self, info: ArrayInfo, axis: int, edges: Sequence[int]) -> None:
        shape = with_item(info.shape, axis, edges[-1])
        self.info, self.axis, self.edges = replace(info, shape=shape), axis, edges

    @abstractmethod
    def part(self, number: int) -> AbstractContextManager[LazyArray]:
        """A part, open for as long as the context lasts."""

    def is_worth_asking(self, number: int) -> bool:
        """Whether to open a part only to prefetch from it, or to learn what it stores."""
        return True

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        before, start = (slice(None),) * self.axis, box[self.axis].start
        for number, own in self._cut(box):
            side, shift = own[self.axis], self.edges[number] - start
            with self.part(number) as part:
                part.read(own, out[(*before, slice(side.start + shift, side.stop + shift))], work)

    def prefetch(self, box: Box) -> None:
        for number, own in self._cut(box) if self._asks_any else ():
            if self.is_worth_asking(number):
                with self.part(number) as part:
                    part.prefetch(own)

    def holds(self, box: Box) -> bool:
        for number, own in self._cut(box):
            if not self.is_worth_asking(number):
                return True
            with self.part(number) as part:
                if not has_same_fill(part.info, self.info) or part.holds(own):
                    return True
        return False

    def stored_boxes(self) -> Iterable[Box] | None:
        if not self._asks_any:
            return None
        return itertools.chain.from_iterable(map(self._stored_in, range(len(self.edges) - 1)))

    @cached_property
    def _asks_any(self) -> bool:
        return any(map(self.is_worth_asking, range(len(self.edges) - 1)))

    def _stored_in(self, number: int) -> Iterator[Box]:
        start, stop = self.edges[number : number + 2]
        if self.is_worth_asking(number):
            with self.part(number) as part:
                # The absent chunks of a part with another fill value must be written out.
                boxes = part.stored_boxes() if has_same_fill(part.info, self.info) else None
                if boxes is not None:
                    for box in boxes:
                        side = box[self.axis]
                        yield self._with(box, start + side.start, start + side.stop)
                    return
        if start < stop:
            yield self._with(whole(self.info.shape), start, stop)

    def _cut(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The number of each part that a box touches, and what the box takes of that part."""
        side, edges = box[self.axis], self.edges
        first = bisect.bisect(edges, side.start) - 1
        for number in range(first, bisect.bisect_left(edges, side.stop)):
            start, stop = max(side.start, edges[number]), min(side.stop, edges[number + 1])
            if start < stop:
                yield number, self._with(box, start - edges[number], stop - edges[number])

    def _with(self, box: Box, start: int, stop: int) -> Box:
        return with_item(box, self.axis, slice(start, stop))


class _OfOpenParts(Concatenated):
    def __init__(self, parts: Sequence[LazyArray], axis: int) -> None:
        edges = [0, *itertools.accumulate(part.info.shape[axis] for part in parts)]
        super().__init__(parts[0].info, axis, edges)
        self._parts = parts

    def part(self, number: int) -> AbstractContextManager[LazyArray]:
        return nullcontext(self._parts[number])

    @cached_property
    def access(self) -> Access:
        """The costs of the largest part, with the memory of the part that needs most."""
        every = [part.access for part in self._parts]
        return replace(
            max(self._parts, key=lambda part: part.info.nbytes).access,
            shards=None,
            working=max(each.working for each in every),
            resident=max(each.resident for each in every),
            item_bytes=max(each.item_bytes for each in every),
        )

    def second_opinion(self) -> LazyArray:
        return _OfOpenParts([part.second_opinion() for part in self._parts], self.axis)
