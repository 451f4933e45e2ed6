"""The way of each array from the source to the target, once `result.py` has chosen the arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tpose.axes.axis_map import AxisMap, unchanged
from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import frozen, replace
from tpose.core.made import Made
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.options import RULE
from tpose.datasets.request import Request
from tpose.datasets.select.named_arrays import check_readable
from tpose.formats.base import Source

if TYPE_CHECKING:
    from tpose.arrays.steps.cast import Cast


@frozen
class Move:
    """One array's way from the source to the target."""

    source: str
    target: str
    axis_map: AxisMap
    made: ArrayInfo | None = None  # an array that has no source; see `core/made.py`
    intended: ArrayInfo | None = None  # the result, if it has a placement or a quantity to keep
    step: Cast | None = None  # on the values, after the cuts; see `indexed`


@frozen
class Selection:
    """The target's dataset, before the target's format has adapted it."""

    dataset: Dataset
    moves: tuple[Move, ...]
    complete: bool  # whether it carries all that the source has


def moved(source: Dataset, moves: list[Move], kept: Mapping[str, Node], label: str) -> Dataset:
    """The nodes that are `kept`, with the arrays under their new names and in their new orders."""
    nodes = dict(kept)
    for move in moves:
        info = source.arrays[move.source]
        subject = f"{label}:{move.source}" if move.source else label
        check_readable(info, subject)
        if info.packed_shape is not None and move.axis_map.moves:
            raise TposeError(
                f"{subject} has the type {info.type_name}, whose items may not be whole bytes.",
                f"Keep it as it is with {RULE(f'{move.source}=...', quoted=True)}, "
                "before any other rule.",
            )
        nodes[move.target] = move.axis_map.apply(info)
    return replace(source, nodes=nodes)


def as_intended(result: ArrayInfo, source: ArrayInfo) -> ArrayInfo:
    """What the target should record. A crop has no origin to lose if its source recorded none."""
    if result.placement is None or any(row.origin for row in source.rows):
        return result
    rows = tuple(replace(row, origin=0.0) for row in result.placement.rows)
    return replace(result, placement=replace(result.placement, rows=rows))


def with_made_arrays(moves: list[Move], result: Dataset) -> list[Move]:
    """The moves of all arrays of the result, in its order. A made array may replace another."""
    made = {
        path: Move(path, path, unchanged(info.names), info)
        for path, info in result.arrays.items()
        if Made.find(info)
    }
    by_target = {move.target: move for move in moves} | made
    return [by_target[path] for path in result.arrays] if made else moves


def with_value_steps(
    source: Dataset,
    moves: list[Move],
    result: Dataset,
    request: Request,
    label: str,
    warn: Warn,
    *,
    into_netcdf: bool,
) -> tuple[list[Move], Dataset]:
    """The moves with their steps on values, and the result with its new types."""
    from tpose.datasets.casts import quantity_after, with_casts

    own = {move.source: (move.target, move.axis_map) for move in moves if not move.made}
    steps, result = with_casts(source, result, own, request, label, warn, into_netcdf=into_netcdf)

    def with_step(move: Move, step: Cast) -> Move:
        if old := move.intended:
            quantity = quantity_after(old.quantity, step)
            move = replace(move, intended=replace(old, dtype=step.result, quantity=quantity))
        return replace(move, step=step)

    found = ((move, None if move.made else steps.get(move.source)) for move in moves)
    return [with_step(move, step) if step else move for move, step in found], result


def as_stored(move: Move, info: ArrayInfo) -> Move:
    """The move as the engine does it. Items of under a byte are copied as one row of bytes."""
    return move if info.packed_shape is None else replace(move, axis_map=unchanged((None,)))


def measured(result: Dataset, moves: list[Move], source: Source) -> Dataset:
    """The result with the size of variable-length items, on which their chunks depend."""
    arrays = result.arrays
    sized: dict[str, Node] = {
        move.target: replace(
            arrays[move.target], item_bytes=source.array(move.source).access.item_bytes
        )
        for move in moves
        if arrays[move.target].dtype.hasobject and not move.made
    }
    return result.updated(sized)
