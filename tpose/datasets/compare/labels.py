"""Compares the labels of two arrays: their placements, their quantities and their coordinates.

The comparison knows no format, and nothing of how the arrays are combined afterwards. Both arrays
have the same axes in the same order. Along the `free` axis, such as the one that is joined, each
may have coordinates of its own; in everything else they must agree, or a `DifferenceError` says how
they do not. Coordinates agree within a thousandth of a step, after their units are converted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpose.axes.names import axis_label
from tpose.core.box import Array
from tpose.core.errors import brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Names
from tpose.core.placement import CHANNEL_NAMES, TOLERANCE, Frame, Linear, Listed, Placement
from tpose.core.quantity import PerPosition, Quantity
from tpose.core.units import unit_factor, unit_name

_FLOAT32, _FLOAT64 = 2.0**-23, 2.0**-44  # relative errors; the second allows for some arithmetic
_FRAMES = {"map": "map projection", "anatomy": "anatomical space", "sky": "projection of the sky"}
_OTHER_FRAME = "system of coordinates"
_SYNONYMS = {"t": "time"}


class DifferenceError(Exception):
    """Two arrays differ in `what`, such as "the origin along y"."""

    def __init__(self, what: str, mine: object, theirs: object) -> None:
        super().__init__(what, mine, theirs)
        self.what = what
        self.mine, self.theirs = ("none" if each is None else each for each in (mine, theirs))


def compare_placements(first: ArrayInfo, other: ArrayInfo, free: int | None) -> None:
    """Check that two arrays lie in the same place, but for their positions along `free`.

    With a free axis, a coordinate that is constant over each array may differ too.
    """
    if first.placement == other.placement:
        return
    mine, names = first.placement or Placement(first.ndim), first.names
    theirs = conformed(mine, other.placement, names)
    fixed = [axis for axis in range(first.ndim) if axis != free]
    for row, own in zip(mine.rows, theirs.rows, strict=True):
        slack = tolerance(row)
        is_aligned = free is None or bool(row.steps[free]) == bool(own.steps[free])
        for axis in fixed if is_aligned else range(first.ndim):
            step, error = row.steps[axis], abs(row.steps[axis] - own.steps[axis])
            if error > _FLOAT32 * abs(step) and error * max(1, first.shape[axis] - 1) > slack:
                is_turned = step * own.steps[axis] <= 0
                what = f"the {'direction' if is_turned else 'voxel size'} along"
                steps = (shown(each.steps[axis], row.unit) for each in (row, own))
                raise DifferenceError(f"{what} {axis_label(names, axis)}", *steps)
        may_move = free is not None and (row.steps[free] or not any(row.steps[: first.ndim]))
        if not may_move and abs(row.origin - own.origin) > slack:
            origins = (shown(each.origin, row.unit) for each in (row, own))
            raise DifferenceError(f"the origin along {row_label(row, names)}", *origins)
    found, known = ({each.name: each for each in side.lists} for side in (theirs, mine))
    for name, either in (found | known).items():
        if free is None or either.axis not in (free, None):
            _compare_lists(name, known.get(name), found.get(name))


def conformed(first: Placement, other: Placement | None, names: Names) -> Placement:
    """`other` with the rows of `first`, in their order, and with all in the units of `first`."""
    left, rows, rank = list(other.rows if other else ()), [], first.rank
    for row in first.rows:
        own = _counterpart(row, left, rank)
        if own is None and _is_uncalibrated(row):
            rows.append(row)
            continue
        if own is None:
            raise _unmatched(row, left, names)
        left.remove(own)
        frames = _frame(row), _frame(own)
        if frames[0] != frames[1] and not (
            frames[0] and frames[1] and frames[0].matches(frames[1])
        ):
            kind = next(each.kind for each in frames if each)
            texts = (each and brief(each.definition or "unknown") for each in frames)
            raise DifferenceError(f"the {_FRAMES.get(kind, _OTHER_FRAME)}", *texts)
        if (converted := own.converted(row.unit)) is None:
            raise DifferenceError(f"the unit along {row_label(row, names)}", row.unit, own.unit)
        rows.append(converted)
    if extra := next((row for row in left if not _is_uncalibrated(row)), None):
        error = _unmatched(extra, [], names)
        raise DifferenceError(error.what, error.theirs, error.mine)
    units = {each.name: each.unit for each in first.lists}
    lists = (
        (_in_unit(each, units.get(each.name, each.unit)) for each in other.lists) if other else ()
    )
    return Placement(rank, tuple(rows), tuple(lists))


def tolerance(row: Linear) -> float:
    """How far two values of a coordinate may be apart and still be the same."""
    return max(TOLERANCE * max(map(abs, row.steps), default=0), _FLOAT64 * abs(row.origin))


def _counterpart(row: Linear, others: Sequence[Linear], rank: int) -> Linear | None:
    """The row of the same name or, where a format names none, the one along the same axes."""
    unnamed = (each for each in others if not (each.name and row.name))
    alike = [each for each in others if row.name and _name(each) == _name(row)]
    axes = row.axes(rank)
    return next((each for each in (*alike, *unnamed) if each.axes(rank) == axes), None) or next(
        iter(alike), None
    )


def _unmatched(row: Linear, others: Sequence[Linear], names: Names) -> DifferenceError:
    label, rank = row_label(row, names), len(names)
    if frame := _frame(row):
        return DifferenceError(
            f"the {_FRAMES.get(frame.kind, _OTHER_FRAME)}", brief(frame.definition or "known"), None
        )
    if other := next((each for each in others if each.axes(rank) == row.axes(rank)), None):
        return DifferenceError(f"the coordinate along {label}", row.name, other.name)
    if not row.axes(rank):
        return DifferenceError(f"the coordinate {label}", shown(row.origin, row.unit), None)
    return DifferenceError(
        f"the voxel size along {label}", shown(max(row.steps, key=abs), row.unit), None
    )


def _name(row: Linear) -> str:
    name = (row.name or "").casefold()
    return _SYNONYMS.get(name, name)


def _frame(row: Linear) -> Frame | None:
    """The frame of a specimen says no more than its rows do."""
    return row.frame if row.frame and row.frame.kind != "specimen" else None


def _is_uncalibrated(row: Linear) -> bool:
    """Whether a row only counts positions, as a format writes it that must write something."""
    return not (row.unit or row.origin or _frame(row)) and set(row.steps) <= {0, 1}


def _in_unit(listed: Listed, unit: str | None) -> Listed:
    if listed.unit == unit:
        return listed
    if (factor := unit_factor(listed.unit, unit)) is None or not listed.is_numeric:
        raise DifferenceError(f"the unit of the {listed.name}", unit, listed.unit)
    # Rounded, so that 1.001 um is 1001 nm and not 1000.9999999999999.
    values = tuple(float(f"{float(value) * factor:.15g}") for value in listed.values)
    return replace(listed, unit=unit, values=values)


def _compare_lists(name: str, mine: Listed | None, theirs: Listed | None) -> None:
    if mine and theirs and mine.axis == theirs.axis:
        if mine.values == theirs.values:
            return
        are_numbers = mine.is_numeric and theirs.is_numeric
        if are_numbers and coordinates_agree(np.array(mine.values), np.array(theirs.values)):
            return
    what = "the names of the channels" if name == CHANNEL_NAMES else f"the {name}"
    raise DifferenceError(what, *(each and list(each.values) for each in (mine, theirs)))


def coordinates_agree(mine: Array, theirs: Array) -> bool:
    """Whether two arrays of numbers differ by no more than the tolerance, or float32's rounding."""
    if mine.shape != theirs.shape:
        return False
    is_rounded = [each.dtype.str[1:] for each in (mine, theirs)].count("f4") == 1
    with np.errstate(all="ignore"):
        if "f" not in (mine.dtype.kind, theirs.dtype.kind):  # float64 would round long integers
            return bool((mine == theirs).all())
        mine, theirs = mine.astype(float), theirs.astype(float)
        gaps = (np.abs(np.diff(mine, axis=axis)) for axis in range(mine.ndim))
        steps = [np.fmin.reduce(each, None) for each in gaps if each.size]
        slack = TOLERANCE * max((step for step in steps if np.isfinite(step)), default=0)
        slack = np.maximum(slack, is_rounded * _FLOAT32 * np.abs(np.nan_to_num(mine)))
        is_same = (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
        return bool((is_same | (np.abs(mine - theirs) <= slack)).all())


def compare_quantities(first: ArrayInfo, other: ArrayInfo, free: int | None) -> None:
    """Check that equal items stand for equal values, except where each position says its own."""
    if first.quantity == other.quantity:
        return
    mine, theirs = first.quantity or Quantity(), other.quantity or Quantity()
    for field, neutral in ("unit", None), ("scale", 1), ("offset", 0):
        both = getattr(mine, field), getattr(theirs, field)
        if {each.axis for each in both if isinstance(each, PerPosition)} == {free}:
            continue
        if _normal(both[0], neutral) != _normal(both[1], neutral):
            listed = (list(each.values) if isinstance(each, PerPosition) else each for each in both)
            raise DifferenceError(f"the {field}", *listed)
    if mine.item_type(first.dtype).kind != theirs.item_type(other.dtype).kind and (
        mine.kind or theirs.kind
    ):
        raise DifferenceError(
            "the sign", mine.item_type(first.dtype), theirs.item_type(other.dtype)
        )
    missing = _missing(mine, first), _missing(theirs, other)
    if missing[0] != missing[1]:
        texts = (", ".join(map(str, each.missing)) or None for each in (mine, theirs))
        raise DifferenceError("the missing value", *texts)


def _normal(value: Any, neutral: int | None) -> object:
    """A unit, a scale or an offset, as a value that is equal for all its spellings."""
    if isinstance(value, PerPosition):
        values = [_normal(each, neutral) for each in value.values]
        return values[0] if len(set(values)) == 1 else (value.axis, values)
    if isinstance(value, str):
        return unit_name(value)
    return neutral if value is None else float(value)


def _missing(quantity: Quantity, info: ArrayInfo) -> set[Any]:
    """NaN is missing whether or not a file says so. 1e20 means the item that is nearest to it."""
    items = [each for each in quantity.missing if each == each]
    with np.errstate(all="ignore"):
        return {info.dtype.type(each).item() if info.dtype.kind == "f" else each for each in items}


def shown(value: float, unit: str | None) -> str:
    """A coordinate or a step in a message."""
    return f"{value + 0.0:.12g} {unit or ''}".strip()


def row_label(row: Linear, names: Names) -> str:
    """A coordinate in a message: the name of its one axis, or else its own."""
    axes = row.axes(len(names))
    own = names[axes[0]] if len(axes) == 1 else None
    return own or row.name or (f"axis {axes[0]}" if axes else "the dropped axis")
