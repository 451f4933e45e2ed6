"""A placement on a map as raster formats have it: six numbers for the rows and the columns."""

from __future__ import annotations

import math

from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.placement import Linear, Placement
from tpose.metadata.maps.crs import Crs

ROWS = ("y", "lat", "latitude", "line")  # their usual names
COLUMNS = ("x", "lon", "longitude", "sample")

Page = tuple[int | None, int | None]
"""The axis that counts the rows, and that of the columns. None stands for a dropped axis."""


@frozen
class Grid:
    """With GDAL's `GeoTransform` t, the corner of the pixel in some row and column lies at

    x = t[0] + column * t[1] + row * t[2]
    y = t[3] + column * t[4] + row * t[5]
    """

    transform: tuple[float, ...]
    crs: Crs
    unit: str | None

    @classmethod
    def of(cls, info: ArrayInfo, page: Page | None) -> Grid | None:
        """The array's place on a map, or None unless that depends on these two axes alone."""
        rows = {row.name: row for row in map_rows(info)}
        if page is None or rows.keys() != {"x", "y"}:
            return None
        used = [n for n in range(len(rows["x"].steps)) if any(r.steps[n] for r in rows.values())]
        others = [n for n in used if n not in page]
        if len(used) != 2 or len(others) != page.count(None) or min(others or [99]) < info.ndim:
            return None
        if len(others) == 2 and rows["x"].steps[others[0]] and not rows["x"].steps[others[1]]:
            others.reverse()
        down, across = (others.pop(0) if axis is None else axis for axis in page)
        numbers: list[float] = []
        for row in (rows["x"], rows["y"]):
            steps = row.steps[across], row.steps[down]
            numbers += [row.origin - sum(steps) / 2, *steps]
        frame = rows["x"].frame
        assert frame is not None
        return cls(
            tuple(n + 0.0 for n in numbers), Crs(definition=frame.definition), rows["x"].unit
        )

    @property
    def is_valid(self) -> bool:
        """Whether the pixels have an area."""
        _, a, b, _, c, d = self.transform
        return all(map(math.isfinite, self.transform)) and a * d != b * c

    @property
    def is_aligned(self) -> bool:
        """Whether x runs along the rows and y down the columns, either way."""
        return not self.transform[2] and not self.transform[4]

    def lies_as(self, other: Grid | None) -> bool:
        """Whether both have the same numbers, but for rounding."""
        return other is not None and all(
            math.isclose(a, b, rel_tol=1e-14, abs_tol=1e-12 * abs(self.transform[1]))
            for a, b in zip(self.transform, other.transform, strict=True)
        )

    def given_to(self, info: ArrayInfo, page: Page) -> ArrayInfo:
        """The array on this grid, in place of any other steps along its rows and columns."""
        old = info.placement or Placement(info.ndim)
        kept = tuple(r for r in old.rows if not any(r.steps[n] for n in page if n is not None))
        width = len(kept[0].steps) if kept else info.ndim
        spare = iter(range(width, width + 2))
        down, across = (next(spare) if axis is None else axis for axis in page)
        more = page.count(None)
        rows = [replace(row, steps=row.steps + (0.0,) * more) for row in kept]
        for name, (corner, a, b) in (("x", self.transform[:3]), ("y", self.transform[3:])):
            steps = tuple({across: a, down: b}.get(n, 0.0) for n in range(width + more))
            rows.append(Linear(name, self.unit, corner + (a + b) / 2, steps, self.crs))
        return replace(info, placement=replace(old, rows=tuple(rows)))


def map_rows(info: ArrayInfo) -> tuple[Linear, ...]:
    """The coordinates x and y of an array that lies on a map."""
    return info.placement.in_frame("map") if info.placement else ()


def map_axes(info: ArrayInfo) -> list[int]:
    """The axes along which the place on the map changes."""
    return [n for n in range(info.ndim) if any(row.steps[n] for row in map_rows(info))]


def off_the_map(info: ArrayInfo) -> ArrayInfo:
    """The array without its coordinates on a map."""
    if not info.placement or not (gone := map_rows(info)):
        return info
    rest = replace(info.placement, rows=tuple(r for r in info.placement.rows if r not in gone))
    return replace(info, placement=rest if rest.rows or rest.lists else None)


def named_page(info: ArrayInfo) -> tuple[int, int] | None:
    """The two axes that have the names of a map's, in the array's order: rows come first."""
    axes = [n for n, name in enumerate(info.names) if (name or "").lower() in ROWS + COLUMNS]
    return (axes[0], axes[1]) if len(axes) == 2 else None


def page_names(info: ArrayInfo) -> set[str]:
    """The names of those two axes, by which a header finds them."""
    return {str(info.names[axis]) for axis in named_page(info) or ()}
