"""Reads the values of a coordinate in blocks, so that it may be longer than memory allows."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose.arrays.indexed import indexed
from tpose.axes.axis_map import AxisMap
from tpose.core.access import LazyArray, Workspace
from tpose.core.box import Array, Box, shape_of, whole
from tpose.core.encoding import decode_text
from tpose.core.frozen import frozen
from tpose.core.model import leaf, opaque
from tpose.core.placement import Sampling
from tpose.core.positions import Binned, Picked, as_array
from tpose.datasets.unpack import values_of
from tpose.formats.base import Source
from tpose.kernels import reference

if TYPE_CHECKING:
    from tpose.metadata.cf.dates import Calendar

VALUES_PER_READ = 1 << 18  # values that are read at once


@frozen
class Coordinate:
    """The values along one axis."""

    name: str
    blocks: Callable[[], Iterator[Array]]
    calendar: Calendar | None = None
    is_longitude: bool = False

    def show(self, value: Any) -> str:
        """A value as it would be typed in a range."""
        date = self.calendar.show(value) if self.calendar else None
        return date or str(value)


def stored_coordinate(source: Source, path: str) -> Coordinate | None:
    """An array of one axis as a coordinate, unpacked; None unless it holds numbers or dates."""
    from tpose.metadata.cf.dates import calendar_of
    from tpose.metadata.cf.longitudes import is_longitude

    info = source.dataset.arrays[path]
    if info.dtype.kind not in "iufM" or info.problem:
        return None
    calendar = calendar_of(info)

    def blocks() -> Iterator[Array]:
        for _, values in _unpacked_rows(source, path):
            yield calendar.numbers(values) if calendar and info.dtype.kind == "M" else values

    return Coordinate(leaf(path), blocks, calendar, is_longitude(path, info))


def _unpacked_rows(source: Source, path: str) -> Iterator[tuple[int, Array]]:
    """An array in blocks along its first axis, each with the position at which it starts."""
    info, reader, work = source.dataset.arrays[path], source.array(path), Workspace(reference.copy)
    row = info.shape[1:]
    step = max(1, VALUES_PER_READ // max(1, math.prod(row)))
    for start in range(0, info.shape[0], step):
        box = slice(start, min(start + step, info.shape[0])), *whole(row)
        yield start, values_of(info, values_in(reader, box, work))


def values_in(array: LazyArray, box: Box, work: Workspace | None = None) -> Array:
    """The stored values of a small box, in the array's own type."""
    items = np.empty(shape_of(box), opaque(array.info.dtype))
    array.read(box, items, work or Workspace(reference.copy))
    return items.view(array.info.dtype)


def taken_values(source: Source, path: str, axis_map: AxisMap | None = None) -> Array:
    """The stored values of a small array: all, or those that a map takes, in its order."""
    array = indexed(source.array(path), axis_map) if axis_map else source.array(path)
    return values_in(array, whole(array.info.shape))


def names_in(source: Source, path: str) -> list[str]:
    """The strings of an array of text. Classic netCDF has a row of characters for each."""
    values = taken_values(source, path)
    items = [b"".join(row) for row in values.tolist()] if values.ndim > 1 else values.tolist()
    return [decode_text(item) if isinstance(item, bytes) else str(item) for item in items]


def extremes(source: Source, path: str, axis_map: AxisMap) -> tuple[Any, Any] | None:
    """The least and the greatest value that a map takes from a coordinate or its bounds."""
    info = source.dataset.arrays[path]
    too_wide = math.prod(info.shape[1:]) > VALUES_PER_READ
    if info.dtype.kind not in "iuf" or not info.ndim or not info.nbytes or too_wide:
        return None
    if any(isinstance(at, Binned) for at in axis_map.ranges):
        return None
    rows, *others = (
        at[:: 1 if at.step > 0 else -1] if isinstance(at, range) else Picked(np.unique(at.array))
        for at in axis_map.positions_read(info.shape)
    )
    found = []
    for start, values in _unpacked_rows(source, path):
        own = rows[bisect.bisect_left(rows, start) : bisect.bisect_left(rows, start + len(values))]
        if own:
            taken = values[np.ix_(as_array(own) - start, *map(as_array, others))]
            found += [np.fmin.reduce(taken, None), np.fmax.reduce(taken, None)]
    least, most = np.fmin.reduce(found), np.fmax.reduce(found)
    is_missing = info.quantity and not {least, most}.isdisjoint(info.quantity.missing)
    return None if is_missing or np.isnan(least) else (least, most)


def sampled_coordinate(name: str, sampling: Sampling, length: int) -> Coordinate:
    """The coordinate that a voxel size and an origin imply."""

    def blocks() -> Iterator[Array]:
        # Rounded, so that the fourth sample at a step of 0.1 lies at 0.3.
        digits = 9 - math.floor(math.log10(abs(sampling.step) or 1))
        for start in range(0, length, VALUES_PER_READ):
            positions = np.arange(start, min(length, start + VALUES_PER_READ), dtype=float)
            yield np.round(sampling.origin + positions * sampling.step, digits)

    return Coordinate(name, blocks)
