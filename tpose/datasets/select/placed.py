"""Finds the coordinate of a placement that a `--range` means, by its name or by its axis."""

from __future__ import annotations

from tpose.core.model import ArrayInfo
from tpose.core.placement import Linear, Listed


def is_called(coordinate: Linear | Listed, typed: str) -> bool:
    """Whether a coordinate has this name, in any letter case."""
    return (coordinate.name or "").casefold() == typed.casefold()


def axis_of_coordinate(info: ArrayInfo, typed: str, axis_name: str | None) -> int | None:
    """The axis along which the coordinate of this name runs, or changes most.

    If an axis has the name too, as `axis_name`, only a map's x and y come before that axis.
    """
    for row in info.rows:
        is_first = not axis_name or (row.frame is not None and row.frame.kind == "map")
        if is_first and is_called(row, typed) and any(row.steps[: info.ndim]):
            return max(range(info.ndim), key=lambda axis: abs(row.steps[axis]))
    lists = () if axis_name else info.lists
    return next((each.axis for each in lists if is_called(each, typed)), None)


def names_along(info: ArrayInfo, axis: int) -> Listed | None:
    """The names that a placement has for the positions of an axis, as of channels."""
    lists = (each for each in info.lists if each.axis == axis)
    return next((each for each in lists if all(isinstance(v, str) for v in each.values[:1])), None)


def coordinate_along(info: ArrayInfo, axis: int, typed: str) -> Linear | Listed | None:
    """The coordinate of this name along an axis; else its one row, or its first list of numbers."""
    if info.placement is None:
        return None
    rows = info.placement.along(axis)
    lists = [each for each in info.lists if each.axis == axis and each.is_numeric]
    both: list[Linear | Listed] = [*rows, *lists]
    return next((each for each in both if is_called(each, typed)), both[0] if both else None)
