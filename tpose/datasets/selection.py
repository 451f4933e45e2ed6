"""Turns a source's dataset into the target's: which arrays go, under what names, in what order."""

from __future__ import annotations

from dataclasses import dataclass

from tpose.core.arrangement import Arrangement, arrange
from tpose.core.errors import TposeError, UsageError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.spelling import REVERSE, Order
from tpose.core.storage import Storage
from tpose.formats.base import Format, Losses
from tpose.formats.locations import Location


@dataclass(frozen=True)
class Request:
    """The options that shape the result."""

    order: Order | None
    storage: Storage


@dataclass(frozen=True)
class Move:
    """One array's way from the source to the target."""

    source: str
    target: str
    how: Arrangement


@dataclass(frozen=True)
class Selection:
    """The target's dataset, before its format has had its say."""

    dataset: Dataset
    moves: tuple[Move, ...]
    complete: bool  # whether it carries all that the source has


def select(
    source: Dataset, label: str, request: Request, form: Format, target: Location, losses: Losses
) -> Selection:
    """Apply a request to the dataset of the source called `label`."""
    order = request.order
    if order is None and request.storage.given:
        raise UsageError(
            f"no order of axes is given for {label}.",
            "Give --axes: an order like 0,2,3,1, or reverse, or ... to keep the order.",
        )
    if not source.arrays:
        raise TposeError(f"{label} holds no arrays.", "Check that it is the right file.")
    nodes: dict[str, ArrayInfo] = {}
    moves = []
    for name, info in source.arrays.items():
        how = arrange(
            order or REVERSE, info.shape, info.names, f"{label}:{name}" if name else label
        )
        nodes[name] = info.arranged(how)
        moves.append(Move(name, name, how))
    return Selection(Dataset(source.format, nodes), tuple(moves), True)


def only_array(dataset: Dataset, label: str) -> str:
    """The array that stands for a whole source."""
    if len(dataset.arrays) != 1:
        raise TposeError(f"{label} holds several arrays.", f"Name one, as in {label}:0.")
    return next(iter(dataset.arrays))
