"""Arranges sources that form a grid as joins of joins.

With `--concat time --concat step`, six forecasts of two start times and three lead times become a
join along `time` of two joins along `step`. A path with fields gives its grid by the files' names.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import replace
from tpose.core.options import CONCAT
from tpose.core.placement import TOLERANCE
from tpose.datasets.compare import times
from tpose.datasets.compare.agreement import pieces
from tpose.datasets.join import Opening
from tpose.datasets.join.axes import Join, roles
from tpose.datasets.join.helpers import OpenOne
from tpose.datasets.join.inspection import is_coordinate
from tpose.datasets.join.ordering import Span
from tpose.datasets.tree import Branch
from tpose.formats.base import Source
from tpose.storage.locations import Location

Cell = tuple[Hashable, ...]
"""A source's place along each axis of a grid."""


def by_coordinates(
    locations: Sequence[Location], join: Join, open_one: OpenOne, opening: Opening | None
) -> Branch:
    """The grid of several `--concat`. Each of its joins sorts its own sources."""
    joins = [replace(join, axis=each, others=(), sort=True) for each in (join.axis, *join.others)]
    known, shown = [dict[Hashable, Any]() for _ in joins], dict[tuple[int, Hashable], str]()
    cells = []
    for number, location in enumerate(locations, 1):
        with contextlib.closing(open_one(location)) as source:
            starts = [_start(source, each) for each in joins]
            nbytes = sum(info.nbytes for info in source.dataset.arrays.values())
        cells.append(tuple(_near(own, *s[:2]) for own, s in zip(known, starts, strict=True)))
        for axis, (place, start) in enumerate(zip(cells[-1], starts, strict=True)):
            shown.setdefault((axis, place), f"{joins[axis].axis} {start[2]}")
        if opening:
            opening(number, len(locations), nbytes)
    return nested(locations, cells, joins, lambda axis, place: shown[axis, place])


def nested(
    locations: Sequence[Location],
    cells: Sequence[Cell],
    joins: Sequence[Join],
    show: Callable[[int, Hashable], str],
    if_crowded: str = "Leave one of them out.",
) -> Branch:
    """The tree of sources that fill a grid. Along each axis, places keep their first order.

    `if_crowded` is the remedy for two sources in one place.
    """

    def label(cell: Cell) -> str:
        return " and ".join(itertools.starmap(show, enumerate(cell)))

    at: dict[Cell, Location] = {}
    for cell, location in zip(cells, locations, strict=True):
        if cell in at:
            raise TposeError(f"{at[cell]} and {location} both lie at {label(cell)}.", if_crowded)
        at[cell] = location
    places = [list(dict.fromkeys(each)) for each in zip(*cells, strict=True)]
    if (size := math.prod(map(len, places))) > len(at):
        hole = next(cell for cell in itertools.product(*places) if cell not in at)
        raise TposeError(
            f"the sources fill {len(at)} of the {size} places of a grid; none lies at "
            f"{label(hole)}.",
            "Add the files that are missing, or leave out those of an incomplete row.",
        )

    def branch(cell: Cell) -> Branch:
        depth = len(cell)
        below = ((*cell, place) for place in places[depth])
        members = [at[each] if depth + 1 == len(joins) else branch(each) for each in below]
        return Branch.of(members, replace(joins[depth], peers=math.prod(map(len, places[:depth]))))

    return branch(())


def _near(known: dict[Hashable, Any], value: Any, slack: float) -> Hashable:
    """The first value that was seen within about `slack` of this one."""
    if not slack:
        return known.setdefault(value, value)  # type: ignore[no-any-return]
    near = round(value / slack)
    found = next((known[n] for n in (near, near - 1, near + 1) if n in known), value)
    return known.setdefault(near, found)  # type: ignore[no-any-return]


def _start(source: Source, join: Join) -> tuple[Any, float, str]:
    """Where a source starts along an axis, how far another may be off, and the value as text."""
    dataset, label = source.dataset, source.label
    axes = roles(dataset, join, label).axes
    for path, axis in axes.items():
        info = dataset.arrays[path]
        is_scalar = axis is None and not info.ndim and info.dtype.kind in "iufmM"
        if not (is_scalar or is_coordinate(path, info)):
            continue
        span = Span.of(values.view(info.dtype).ravel() for values in pieces(source.array(path)))
        if span and span.first == span.first:
            time = times.time_encodings(dataset).get(path)
            text = brief(f"{span.first} {info.attrs.get('units', '')}".strip())
            if time or info.dtype.kind != "f":
                return (span.as_instants(time) if time else span).first, 0, text
            step = abs(span.last - span.first) / max(1, math.prod(info.shape) - 1)
            return span.first, _slack(step), text
    for path, axis in axes.items():
        placement = dataset.arrays[path].placement
        if placement and axis is not None and (rows := placement.along(axis)):
            row = max(rows, key=lambda each: abs(each.steps[axis]))
            if sum(map(bool, row.steps)) == 1:
                return row.origin, _slack(abs(row.steps[axis])), f"{row.origin:.12g}"
            # In a rotated grid, tiles of one row share only their distance in samples.
            steps, origins = zip(*((e.steps, e.origin) for e in placement.rows), strict=True)
            distance = float(np.linalg.lstsq(steps, origins, rcond=None)[0][axis])
            return distance, 0.25, f"{distance:.0f}"
    raise UsageError(
        f"{label} has no coordinate along {brief(join.axis)}, by which a grid places its sources.",
        f"Join along one axis at a time, each with one {CONCAT}.",
    )


def _slack(step: float) -> float:
    """A power of two, so that sources whose steps differ by rounding have the same."""
    return 2.0 ** round(math.log2(step * TOLERANCE)) if 0 < step * TOLERANCE < math.inf else 0
