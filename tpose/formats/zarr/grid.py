"""How an array is cut into stored objects: on a regular grid, or on a rectilinear one.

An object is a shard if the array is sharded, and otherwise a chunk. On a rectilinear grid the
extents vary along an axis: `[2, [5, 3]]` is one object of 2 items, then three objects of 5.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tpose.arrays.chunked import chunks_in
from tpose.core.box import Box, Shape
from tpose.core.sizes import ceil_div

Run = tuple[int, int]  # an extent, and how many objects in a row have it


class _Axis:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.extents = [extent for extent, _ in runs]
        self._starts = [0, *itertools.accumulate(extent * count for extent, count in runs)]
        self._numbers = [0, *itertools.accumulate(count for _, count in runs)]

    def number_at(self, position: int) -> int:
        run = bisect.bisect_right(self._starts, position) - 1
        return self._numbers[run] + (position - self._starts[run]) // self.extents[run]

    def side(self, number: int) -> slice:
        run = bisect.bisect_right(self._numbers, number) - 1
        start = self._starts[run] + (number - self._numbers[run]) * self.extents[run]
        return slice(start, start + self.extents[run])


class Grid:
    """The objects of an array of `shape`. `counts` says how many lie along each axis."""

    def __init__(self, shape: Shape, runs: Sequence[Sequence[Run]], *, is_regular: bool) -> None:
        self.shape, self.is_regular = shape, is_regular
        self._axes = [_Axis(each) for each in runs]
        self.largest = tuple(max(axis.extents) for axis in self._axes)
        sides = zip(self._axes, shape, strict=True)
        self.counts = tuple(axis.number_at(n - 1) + 1 if n else 0 for axis, n in sides)

    def index_at(self, point: Shape) -> Shape:
        """The object that holds a point."""
        return tuple([axis.number_at(at) for axis, at in zip(self._axes, point, strict=True)])

    def box(self, index: Shape) -> Box:
        """Where an object lies. At the edge, it reaches beyond the array."""
        return tuple([axis.side(n) for axis, n in zip(self._axes, index, strict=True)])

    def objects_in(self, box: Box) -> Iterator[tuple[Shape, Box, Shape]]:
        """For each object that a box touches: its index, their common part, and its first point."""
        if self.is_regular:
            yield from chunks_in(box, self.largest)
            return
        if any(side.start >= side.stop for side in box):
            return
        first = self.index_at(tuple(side.start for side in box))
        last = self.index_at(tuple(side.stop - 1 for side in box))
        for index in itertools.product(*map(range, first, (n + 1 for n in last))):
            full = self.box(index)
            yield index, overlap(full, box), tuple(side.start for side in full)


def overlap(first: Box, second: Box) -> Box:
    """The common part of two boxes that meet."""
    sides = zip(first, second, strict=True)
    return tuple([slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides])


def grid_of(document: dict[str, Any], array: Any) -> Grid:
    """The grid of a metadata document, whose `Header` is `array`."""
    runs = _rectilinear_runs(document)
    if runs is None:
        sides = zip(array.shape, array.shards or array.chunks, strict=True)
        return Grid(array.shape, [_runs(max(1, size), n) for n, size in sides], is_regular=True)
    for axis, chunk in zip(runs, array.chunks, strict=True):
        if array.shards and any(extent % chunk for extent, _ in axis):
            raise ValueError("its shards do not hold a whole number of chunks")
    return Grid(array.shape, runs, is_regular=False)


def on_regular_grid(document: dict[str, Any]) -> dict[str, Any] | None:
    """For a rectilinear grid, the same document with every object as large as the largest.

    Every version of zarr-python can open that document, and so tell the type and the fill value.
    """
    if (runs := _rectilinear_runs(document)) is None:
        return None
    return document | {"chunk_grid": regular([max(axis)[0] for axis in runs])}


def regular(extents: Sequence[int]) -> dict[str, Any]:
    """A regular grid, as Zarr 3 declares one."""
    return {"name": "regular", "configuration": {"chunk_shape": list(extents)}}


def _rectilinear_runs(document: dict[str, Any]) -> list[list[Run]] | None:
    grid = document.get("chunk_grid")
    if document["zarr_format"] == 2 or not isinstance(grid, dict) or grid["name"] != "rectilinear":
        return None
    if grid["configuration"].get("kind") != "inline":
        raise ValueError("its rectilinear grid is not of the kind 'inline'")
    sides = zip(grid["configuration"]["chunk_shapes"], document["shape"], strict=True)
    return [_runs(edges, length) for edges, length in sides]


def _runs(edges: Any, length: int) -> list[Run]:
    """One axis of `chunk_shapes`: a single extent, or a list of extents and of runs."""
    if not isinstance(edges, list):
        edges = [[edges, max(1, ceil_div(length, edges))]]
    runs = [tuple(edge) if isinstance(edge, list) else (edge, 1) for edge in edges]
    if not runs or not all(type(number) is int and number > 0 for run in runs for number in run):
        raise ValueError("the extents of its chunks are not positive whole numbers")
    if sum(extent * count for extent, count in runs) < length:
        raise ValueError("its chunks do not cover its shape")
    return [(extent, count) for extent, count in runs]
