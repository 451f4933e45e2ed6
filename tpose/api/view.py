"""`open`: a lazy view of a stored array."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from tpose import formats
from tpose.api.in_memory import transpose
from tpose.api.options import parse_reading
from tpose.api.target import is_pipe
from tpose.core.access import Access, Reader, Workspace
from tpose.core.arrangement import Names, arrange
from tpose.core.box import Array, Shape, grown, part, shape_of, whole
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.model import opaque
from tpose.core.sizes import KIB, MIB
from tpose.core.spelling import REVERSE, parse_order
from tpose.datasets import conventions
from tpose.datasets.choice import check_readable, only_array
from tpose.formats.base import Reading
from tpose.formats.locations import Location
from tpose.kernels import SMALL_JOB, Host

Picks = range | Array  # ascending positions along one axis


class _Span(NamedTuple):
    """What one read covers along one axis."""

    side: slice  # in the stored array
    place: slice  # in the result
    taken: Array | None  # the wanted positions within `side`, unless all are


class _IndexError(TposeError, IndexError):
    """An index that NumPy would refuse too."""


def open(
    source: Any, *, raw: str | None = None, offset: int = 0, forbidden_as_fill: bool = False
) -> ArrayView:
    """A view of the array at `source`. Values are read only when it is indexed."""
    location = formats.source_location(source)
    reading = replace(parse_reading(raw, offset), forbidden_as_fill=forbidden_as_fill, spool=True)
    stored = _StoredArray(location, reading)
    return ArrayView(stored, tuple(range(stored.info.ndim)), stored.names)


class _StoredArray:
    """An open array, which the views made from one `open` call share.

    A copy opens the file again, since a descriptor's number means nothing once it is closed,
    or in another process.
    """

    def __init__(self, location: Location, reading: Reading, expected: object = None) -> None:
        self._location, self._reading = location.absolute(), reading
        self.is_pipe, self._closed = is_pipe(location), False
        self.label = str(location)
        self._source = formats.open_source(location, reading)
        try:
            name = only_array(self._source.dataset, self.label)
            self.info = self._source.dataset.arrays[name]
            self.names = conventions.with_names(self._source.dataset).arrays[name].names
            check_readable(self.info, self.label)
            if expected is not None and self._fingerprint != expected:
                raise TposeError(
                    f"{self.label} has changed since this view of it was made.",
                    "Open it again with tpose.open.",
                )
            self._reader = self._source.reader(name)
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def _fingerprint(self) -> object:
        """Computed at the first copy, because for a store this lists every chunk."""
        return self._source.stamp(), self.info.shape, str(self.info.dtype)

    @property
    def reader(self) -> Reader:
        self._require_open()
        return self._reader

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(
                f"the view of {self.label} is closed.", "Open it again with tpose.open."
            )

    def close(self) -> None:
        self._closed = True
        self._source.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        if self.is_pipe:
            raise UsageError(
                f"{self.label} is a pipe, which a copy of its view cannot open again.",
                "Save it to a file first.",
            )
        return _StoredArray, (self._location, self._reading, self._fingerprint)


class ArrayView:
    """A stored array in some order of axes. Indexing follows NumPy, and returns NumPy arrays."""

    def __init__(self, array: _StoredArray, axes: tuple[int, ...], names: Names) -> None:
        self._array, self._info = array, array.info
        self._axes = axes  # stored axes; numbers past the last stand for new ones
        stored = self._info.shape + (1,) * (len(axes) - self._info.ndim)
        self.shape: Shape = tuple(stored[axis] for axis in axes)
        self.dtype: np.dtype[Any] = self._info.dtype
        self.names: Names = names
        self.attrs: Mapping[str, Any] = self._info.attrs
        self.ndim: int = len(axes)
        self.size: int = math.prod(stored)
        self.nbytes: int = self._info.nbytes

    def transpose(self, *axes: Any) -> ArrayView:
        """Another view. Takes axes one by one, as a sequence, or spelled as for the command."""
        spelled: Any = axes or None
        if len(axes) == 1 and (isinstance(axes[0], np.ndarray) or not hasattr(axes[0], "__int__")):
            spelled = axes[0]
        order = parse_order(spelled) or REVERSE
        how = arrange(order, self.shape, self.names, self._array.label)
        longer = (*self._axes, *range(self.ndim, self.ndim + how.added))
        return ArrayView(self._array, how.permutation.apply(longer), how.names)

    @property
    def T(self) -> ArrayView:
        """The view with its axes reversed."""
        return self.transpose()

    def close(self) -> None:
        """Close the file, for this view and for those made from it."""
        self._array.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayView, (self._array, self._axes, self.names)

    def __copy__(self) -> ArrayView:
        array = self._array if self._array.is_pipe else copy.copy(self._array)
        return ArrayView(array, self._axes, self.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<tpose view of {self._array.label}: {self.shape} {self._info.type_label}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("a stored array cannot be used without a copy.", "Allow the copy.")
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> Any:
        picks, rest = _split_key(key if isinstance(key, tuple) else (key,), self.shape)
        stored = [picks[self._axes.index(axis)] for axis in range(self.ndim)]
        values = self._read(stored[: self._info.ndim])
        values = values[(..., *[None] * (self.ndim - values.ndim))]
        values = part(values, whole([len(pick) for pick in stored]), [0] * self.ndim)
        values = values.transpose(self._axes)
        return (values if values.flags.c_contiguous else transpose(values, "..."))[rest]

    def _read(self, picks: list[Picks]) -> Array:
        info, reader = self._info, self._array.reader
        out = np.empty([len(pick) for pick in picks], opaque(info.dtype))
        if out.nbytes:
            access, work = reader.access, Workspace(Host(out.nbytes >= SMALL_JOB).copy)
            for cell in itertools.product(*_spans(picks, info.shape, access, out.itemsize)):
                box = tuple(span.side for span in cell)
                into = out[tuple(span.place for span in cell) or ...]
                if all(span.taken is None for span in cell):
                    reader.read(box, into, work)
                    continue
                values = work.array("view", shape_of(box), out.dtype, access.order)
                reader.read(box, values, work)
                for axis, span in enumerate(cell):
                    if span.taken is not None:
                        values = values.take(span.taken, axis)
                into[...] = values
        return out if info.dtype.hasobject else np.ndarray(out.shape, info.dtype, out)


def _spans(picks: list[Picks], shape: Shape, access: Access, itemsize: int) -> list[list[_Span]]:
    """For each axis, the spans to read. Every combination of them is one box of a few MiB."""
    grain = list(access.chunks or [1] * len(shape))
    read_whole, stride = set(), itemsize
    if not access.chunks:
        for axis in reversed(access.order):
            stride *= shape[axis]
            if stride <= 4 * KIB:  # reading across so small a gap is quicker than another call
                read_whole.add(axis)
                grain[axis] = shape[axis]
    step = grown(grain, list(map(_reach, picks, grain)), access.order, 4 * MIB // itemsize)
    return [
        list(_cut(pick, step[axis], shape[axis] if axis in read_whole else None))
        for axis, pick in enumerate(picks)
    ]


def _reach(pick: Picks, grain: int) -> int:
    """How far one read may extend along an axis: over all the positions, if they lie close."""
    extent = int(pick[-1] - pick[0]) + 1
    return -(-extent // grain) * grain if extent <= 4 * len(pick) else grain


def _cut(pick: Picks, step: int, whole_extent: int | None) -> Iterator[_Span]:
    """Group the positions that share a cell of `step`."""
    start = 0
    while start < len(pick):
        stop = bisect.bisect_left(pick, (pick[start] // step + 1) * step, start)
        low, high = (
            (0, whole_extent) if whole_extent else (int(pick[start]), int(pick[stop - 1]) + 1)
        )
        taken = None if high - low == stop - start else np.asarray(pick[start:stop]) - low
        yield _Span(slice(low, high), slice(start, stop), taken)
        start = stop


def _split_key(key: tuple[Any, ...], shape: Shape) -> tuple[list[Picks], tuple[Any, ...]]:
    """The positions to read along each axis, and the key that NumPy then applies to them."""
    used = sum(item is not None and item is not ... for item in key)
    if used > len(shape) or sum(item is ... for item in key) > 1:
        raise _IndexError(f"too many indices for shape {shape}.", "Give one for each axis at most.")
    picks: list[Picks] = []
    rest: list[Any] = []
    for item in key:
        if item is ...:
            picks += map(range, shape[len(picks) : len(picks) + len(shape) - used])
        elif isinstance(item, slice):
            wanted = range(*item.indices(shape[len(picks)]))
            picks.append(wanted[:: 1 if wanted.step > 0 else -1])
            item = slice(None, None, 1 if wanted.step > 0 else -1)
        elif item is not None:
            positions = _positions(item, shape[len(picks)])
            unique, places = np.unique(positions, return_inverse=True)
            picks.append(unique)
            item = places.reshape(positions.shape) if positions.ndim else 0
        rest.append(item)
    return [*picks, *map(range, shape[len(picks) :])], tuple(rest)


def _positions(item: Any, extent: int) -> Array:
    given = np.asarray(item)
    if given.dtype == bool and given.shape == (extent,):
        return np.flatnonzero(given)
    if given.size and (
        given.dtype.kind not in "iu" or given.min() < -extent or given.max() >= extent
    ):
        raise _IndexError(
            f"{brief(item)} is not an index of an axis of length {extent}.",
            "Use whole numbers within the axis, slices, or a mask of its length.",
        )
    return np.asarray(given.astype(np.int64) % max(1, extent))
