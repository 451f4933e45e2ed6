"""Where the values of an array lie in the world: the model that every format maps to and from.

A scene of shape (band: 3, y: 400, x: 500), with pixels of 30 m in UTM zone 33, has

    Linear("x", "meter", origin=500015, steps=(0, 0, 30), frame=utm33)
    Linear("y", "meter", origin=3999985, steps=(0, -30, 0), frame=utm33)
    Listed("wavelength", "nanometer", axis=0, values=(450, 550, 650))

Each `Linear` is one row of an affine from positions to the world, with a column for each axis, so
a rotation or a skew only fills in more of the zeros. It gives the centre of a sample, never its
corner. An order, a cut, a flip and a bin are affine too, so one matrix product makes all rows
follow. An uneven list of positions is not: it turns a step into a `Listed`, and ends a frame.

An axis that is dropped, as by `--slice band=1`, leaves its coordinates behind as constants. Its
column is kept after those of the array's own axes: one slice of a scan still has a thickness.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Literal

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.positions import (
    Binned,
    Positions,
    as_array,
    coordinates_at,
    means,
    stride_of,
    unbinned,
)
from tpose.core.units import is_length, is_time, unit_factor

FRAME_LABELS = {  # what messages call the kinds of frame that a reader would miss
    "map": "the place on the map",
    "anatomy": "the anatomical orientation",
    "sky": "the place on the sky",
}
CHANNEL_NAMES = "band_name"  # the `Listed` that names the channels, or the bands of a scene
BAND_WIDTHS = "fwhm"  # the `Listed` that ends in a bin, which is wider than any of its bands
TOLERANCE = 1e-3
"""Coordinates that differ by less than this share of a step are the same."""
EXACT = 1e-6
"""The share that counts where a step replaces coordinates which could be kept as they are."""
MOST_LISTED = 1 << 20  # values that a step turns into, at 32 bytes each


@frozen
class Sampling:
    """Along one axis, the centre of sample `i` lies at `origin + i * step`.

    It is what a format without an affine knows of an axis; `Placement.sampling` derives it.
    `--slice 10::2` turns `Sampling(2, "micrometer")` into `Sampling(4, "micrometer", origin=20)`.
    """

    step: float  # negative once the axis is flipped
    unit: str | None = None  # as `unit_name` gives it
    origin: float = 0.0

    @property
    def is_length(self) -> bool:
        """Whether the unit is one of length."""
        return is_length(self.unit)

    @property
    def is_time(self) -> bool:
        """Whether the unit is one of time."""
        return is_time(self.unit)

    def fits(self, values: Array, tolerance: float, positions: Array | None = None) -> bool:
        """Whether these are its coordinates, within a share of a step or their own rounding.

        They are those of the `positions`, or else of 0, 1, 2 and so on.
        """
        places = np.arange(len(values)) if positions is None else positions
        rounding = np.spacing(np.abs(values).max()) if values.dtype.kind == "f" else 0
        error = np.abs(self.origin + places * self.step - values).max()
        return bool(self.step and error <= max(tolerance * abs(self.step), 2 * rounding))

    def taken(self, positions: Positions) -> Sampling | None:
        """The sampling of the axis that holds only these positions; None if they are uneven."""
        if (stride := stride_of(positions)) is None:
            return None
        origin = self.origin + stride.start * self.step
        return replace(self, step=self.step * stride.step, origin=origin)

    def converted(self, unit: str) -> Sampling | None:
        """The same sampling in another unit, or None if that unit measures something else."""
        factor = unit_factor(self.unit, unit)
        return None if factor is None else Sampling(self.step * factor, unit, self.origin * factor)


def sampling_of(values: Array, tolerance: float, unit: str | None = None) -> Sampling | None:
    """The sampling that two or more numbers have, or None unless they are evenly spaced."""
    if values.dtype.kind not in "iuf" or len(values) < 2 or not np.isfinite(values).all():
        return None
    # In their shortest spelling, so that the float32 nearest to 0.1 is 0.1.
    first, last = float(str(values[0])), float(str(values[-1]))
    found = Sampling(float(f"{(last - first) / (len(values) - 1):.15g}"), unit, first)
    return found if found.fits(values, tolerance) else None


UNCALIBRATED = Sampling(1.0)
"""It only counts positions. Formats that must have a step write it where they know none."""

Geometry = tuple[Sampling | None, ...]
"""The sampling of each axis, or None for an axis that has none, such as a channel axis."""


@frozen
class Frame:
    """A system of coordinates, such as a map projection, that several rows share.

    map       The rows x (east) and y (north). `definition` is the CRS, or "" if none is known.
    anatomy   x, y and z point to the subject's right, front and top. `definition` names the space.
    curved    An offset that only a formula turns into the coordinate, as on an axis of logarithms.
    reference A linear coordinate, counted from a standard of rest or an epoch.
    sky       The two intermediate coordinates of FITS. `definition` is the projection.
    specimen  x, y and z are at right angles, and nothing says which way they point.
    """

    kind: Literal["map", "anatomy", "curved", "reference", "sky", "specimen"]
    definition: str = ""

    def matches(self, other: Frame) -> bool:
        """Whether both are one system. A subclass may know several spellings of a definition."""
        return (self.kind, self.definition) == (other.kind, other.definition)


@frozen
class Linear:
    """One coordinate of the world, which is `origin + sum(step * position)` over the axes."""

    name: str | None
    unit: str | None  # as `unit_name` gives it
    origin: float
    steps: tuple[float, ...]
    frame: Frame | None = None

    @property
    def is_offset(self) -> bool:
        """Whether only its frame's formula turns it into the coordinate, as on the sky."""
        return self.frame is not None and self.frame.kind in ("sky", "curved")

    def axes(self, rank: int) -> list[int]:
        """The axes along which it changes, in an array of this rank."""
        return [axis for axis in range(rank) if self.steps[axis]]

    def converted(self, unit: str | None) -> Linear | None:
        """The same coordinate in another unit, or None if that unit measures something else."""
        if (factor := unit_factor(self.unit, unit)) is None:
            return None
        steps = tuple(step * factor for step in self.steps)
        return replace(self, unit=unit, origin=self.origin * factor, steps=steps)


@frozen
class Listed:
    """A coordinate that has a number or a name for each position along one axis."""

    name: str  # "" if it has only the name of its axis
    unit: str | None
    axis: int | None  # None once the axis is dropped, which leaves one value
    values: tuple[float, ...] | tuple[str, ...]

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers, and not names."""
        return not any(isinstance(value, str) for value in self.values)

    @property
    def label(self) -> str:
        """What a message calls one of its values."""
        return "channel name" if self.name == CHANNEL_NAMES else self.name


@frozen
class Placement:
    """The coordinates of an array of `rank` axes. Every row has the same number of columns."""

    rank: int
    rows: tuple[Linear, ...] = ()
    lists: tuple[Listed, ...] = ()

    @classmethod
    def aligned(cls, geometry: Geometry | None) -> Placement | None:
        """The placement of axes that each have a step and an origin of their own, or nothing."""
        if not geometry or not any(geometry):
            return None
        rank = len(geometry)
        return cls(rank, tuple(_row(each, n, rank) for n, each in enumerate(geometry) if each))

    @property
    def width(self) -> int:
        """The number of columns: the array's axes, and then those that were dropped."""
        return len(self.rows[0].steps) if self.rows else self.rank

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The frames that the rows are in."""
        return tuple(dict.fromkeys(row.frame for row in self.rows if row.frame))

    def in_frame(self, kind: str) -> tuple[Linear, ...]:
        """The rows that are in a frame of this kind."""
        return tuple(row for row in self.rows if row.frame and row.frame.kind == kind)

    def along(self, axis: int) -> tuple[Linear, ...]:
        """The rows that change along an axis."""
        return tuple(row for row in self.rows if row.steps[axis])

    def sampling(self, axis: int) -> Sampling | None:
        """The step and the origin of one axis, for a format that knows no more than those.

        An oblique axis is measured along its own direction, so its step is positive. So is any axis
        of a scan, since a sign would mean left or right only to a reader who knows the frame.
        """
        rows = self.along(axis)
        if any(row.is_offset for row in rows):
            return None  # they would pass for the coordinates themselves
        if len(rows) == 1 and rows[0] in self.in_frame("anatomy") and rows[0].steps[axis] < 0:
            return Sampling(-rows[0].steps[axis], rows[0].unit, 0.0 - rows[0].origin)
        if len(rows) < 2:
            return Sampling(rows[0].steps[axis], rows[0].unit, rows[0].origin) if rows else None
        rows = tuple(row.converted(rows[0].unit) or row for row in rows)
        step = math.hypot(*(row.steps[axis] for row in rows))
        origin = sum(row.origin * row.steps[axis] for row in rows) / step
        return Sampling(step, rows[0].unit, origin)

    @property
    def geometry(self) -> Geometry | None:
        """The sampling of each axis, or None if no axis has one."""
        found = tuple(self.sampling(axis) for axis in range(self.rank))
        return found if any(found) else None

    def resized(self, axis: int, sampling: Sampling) -> Placement:
        """The placement with another step along an axis, as `--spacing` asks.

        Within a frame, the axis keeps its direction and the first sample its place.
        """
        rows, own = self.along(axis), self.sampling(axis)
        if own is None or not rows[0].frame:
            others = (row for row in self.rows if row not in rows)
            name = rows[0].name if rows else None
            return replace(
                self, rows=(*others, replace(_row(sampling, axis, self.width), name=name))
            )
        given = sampling.converted(own.unit) if own.unit else None
        factor = abs((given or sampling).step / own.step)

        def resized(row: Linear) -> Linear:
            if row.frame != rows[0].frame:
                return row
            steps = tuple(step * factor if n == axis else step for n, step in enumerate(row.steps))
            return replace(row, steps=steps, unit=row.unit if given else sampling.unit or row.unit)

        return replace(self, rows=tuple(map(resized, self.rows)))

    def without(self, axes: Container[int]) -> Placement:
        """The placement without all that depends on these axes, as when they are split or merged.

        A frame holds only as a whole. Its other axes keep their steps and origins, outside it.
        """
        lost = [n for n in range(self.rank) if n in axes]
        stale = [row for row in self.rows if any(row.steps[n] for n in lost)]
        broken = {row.frame for row in stale if row.frame}
        rows = [row for row in self.rows if row not in stale and row.frame not in broken]
        for axis in range(self.rank):
            was_framed = any(row.frame in broken for row in self.along(axis))
            if was_framed and axis not in lost and (sampling := self.sampling(axis)):
                rows.append(_row(sampling, axis, self.width))
        lists = tuple(each for each in self.lists if each.axis not in lost)
        return Placement(self.rank, tuple(rows), lists)

    def taken(
        self, positions: Sequence[Positions], sources: Sequence[int | None]
    ) -> Placement | None:
        """The placement of a result that takes these positions along each axis.

        `sources` has, for each axis of the result, the axis that it was; None for a new one.
        """
        even = [stride_of(each) for each in positions]
        uneven = [axis for axis, stride in enumerate(even) if stride is None]
        left = self.without(uneven) if uneven else self
        starts = [each.start if each else 0 for each in even]
        strides = [each.step if each else 1 for each in even] + [1] * (self.width - self.rank)
        absent = [n for n in range(self.width) if n not in sources and left.along(n)]
        columns = (*sources, *absent)

        def row_taken(row: Linear) -> Linear:
            origin = row.origin + sum(a * b for a, b in zip(row.steps, starts, strict=False))
            steps = tuple(0.0 if n is None else row.steps[n] * strides[n] + 0.0 for n in columns)
            return replace(row, origin=origin, steps=steps)

        def list_taken(each: Listed) -> Listed | None:
            if each.axis is None:
                return each
            if each.name == BAND_WIDTHS and isinstance(positions[each.axis], Binned):
                return None
            values = coordinates_at(each.values, positions[each.axis])
            return None if values is None else replace(each, values=tuple(values))

        found = (*map(list_taken, self.lists), *(self._listed(n, positions[n]) for n in uneven))
        lists = tuple(
            replace(each, axis=sources.index(each.axis) if each.axis in sources else None)
            for each in found
            if each
        )
        rows = tuple(map(row_taken, left.rows))
        return Placement(len(sources), rows, lists) if rows or lists else None

    def _listed(self, axis: int, taken: Positions) -> Listed | None:
        """The coordinate at uneven positions of an axis that has a step, and no list yet."""
        sampling, rows = self.sampling(axis), self.along(axis)
        if sampling is None or sampling == UNCALIBRATED or len(taken) > MOST_LISTED:
            return None
        is_own = len(rows) == 1 and len(rows[0].axes(self.rank)) == 1
        name = (rows[0].name or "") if is_own and rows[0] not in self.in_frame("anatomy") else ""
        if any(each.axis == axis and each.name == name for each in self.lists):
            return None
        places = as_array(unbinned(taken)).astype(float)
        places = means(places, taken.size) if isinstance(taken, Binned) else places
        values = sampling.origin + places * sampling.step
        return Listed(name, sampling.unit, axis, tuple(values.tolist()))


def _row(sampling: Sampling, axis: int, width: int) -> Linear:
    steps = tuple(sampling.step if n == axis else 0.0 for n in range(width))
    return Linear(None, sampling.unit, sampling.origin, steps)
