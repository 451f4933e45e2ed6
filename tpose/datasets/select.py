"""Turns a source's dataset into the target's: which arrays go, under what names, in what order.

The conventions are imported where they apply, so that a job on one plain array starts sooner.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpose.core.arrangement import Arrangement, arrange, unchanged
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.core.spelling import NEW, REVERSE, Order
from tpose.core.storage import Storage
from tpose.datasets.choice import check_has_arrays, check_readable, extracted, only_array, subset
from tpose.datasets.rules import Rule, arrange_all
from tpose.formats.base import Format, Losses, Warn
from tpose.formats.locations import Location

_NOT_BY_AXIS = {"valid_range", "actual_range", "flag_values", "flag_masks", "missing_value"}


@dataclass(frozen=True)
class Request:
    """The options that shape the result."""

    order: Order | None
    storage: Storage
    rules: tuple[Rule, ...] = ()
    extract: tuple[str, ...] = ()
    needs_order: bool = False  # whether even a lone array gets no default

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """The rules, and then `--axes` as one for any array."""
        return (*self.rules, Rule(None, self.order)) if self.order else self.rules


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
    check_has_arrays(source, label)
    wanted = extracted(source, request.extract, label)
    if source.format == "npy" and len(source.arrays) > 1:
        if form.name != "npy":
            raise several_in_a_row(label)
        moves = [Move(name, name, _alone(source, name, label, request)) for name in source.arrays]
        result = _moved(source, moves, source.nodes, label)
    elif _makes_image(source, form, target):
        moves, result = _new_image(source, wanted, label, request, losses)
    elif target.name or not form.holds_many or _is_lone(source, form):
        # With no name from the target, it keeps its own; in Zarr it becomes the root.
        new_name = target.name or (None if form.holds_many and not form.is_folder else "")
        moves, result = _one_array(source, wanted, new_name, label, request, losses)
    else:
        moves, result = _whole(subset(source, wanted), label, request, form, losses.warn)

    if form.keeps_attributes:
        _warn_of_axis_attributes(result, losses.warn)
    complete = not request.extract and len(moves) == len(source.arrays)
    carried = tuple(_as_stored(move, source.arrays[move.source]) for move in moves)
    return Selection(_stored(result, request.storage, target), carried, complete)


def several_in_a_row(label: str) -> TposeError:
    """The error for `cat *.npy` and a target that is not `.npy`."""
    return TposeError(
        f"{label} holds several arrays in a row, which only a .npy target can take.",
        "Write to .npy, or give the files one by one with --stack or -t.",
    )


def _one_array(
    source: Dataset,
    wanted: list[str],
    new_name: str | None,
    label: str,
    request: Request,
    losses: Losses,
) -> tuple[list[Move], Dataset]:
    if source.format == "zarr":
        from tpose.datasets.conventions.ome import images as ome

        source = ome.with_names(source)
    name = wanted[0] if len(wanted) == 1 else only_array(subset(source, wanted), label)
    _note_left_out(source, name, label, losses, quiet=bool(request.extract))
    moves = [
        Move(name, name if new_name is None else new_name, _alone(source, name, label, request))
    ]
    return moves, _moved(source, moves, {}, label)


def _new_image(
    source: Dataset, wanted: list[str], label: str, request: Request, losses: Losses
) -> tuple[list[Move], Dataset]:
    from tpose.datasets.conventions.ome import images as ome

    moves, result = _one_array(source, wanted, ome.LEVEL, label, request, losses)
    nodes = ome.image(
        result.arrays[ome.LEVEL], source.format, _zarr_version(source, request), losses.warn
    )
    return moves, replace(result, nodes=nodes)


def _whole(
    source: Dataset, label: str, request: Request, form: Format, warn: Warn
) -> tuple[list[Move], Dataset]:
    """Every node, with the metadata of each convention made to follow the arrays."""
    from tpose.datasets.conventions import cf, nexus
    from tpose.datasets.conventions.ome import images as ome

    source = ome.trimmed(source)
    hows = _together(source, label, request, followers=ome.labels(source))
    hows = ome.with_companions(source, nexus.with_companions(source, hows))
    cf.check_vertices(source, hows, warn)
    hows = {name: hows.get(name) or unchanged(info.names) for name, info in source.arrays.items()}
    moves = [Move(name, name, how) for name, how in hows.items()]
    result = _moved(source, moves, source.nodes, label).updated(nexus.follow(source, hows, warn))
    version = _zarr_version(source, request) if form.is_folder else None
    if form.is_folder:
        ome.check_xml(result, warn)
    return moves, result.updated(ome.follow(result, version))


def _zarr_version(source: Dataset, request: Request) -> int:
    own = source.version if source.format == "zarr" else None
    return request.storage.zarr_format or own or 3


def _makes_image(source: Dataset, form: Format, target: Location) -> bool:
    if not target.path.lower().endswith(".ome.zarr") or not form.is_folder or target.name:
        return False
    from tpose.datasets.conventions.ome import images as ome

    return not ome.is_image(source)


def _is_lone(source: Dataset, form: Format) -> bool:
    """Whether the source is one array with nothing around it that the target should keep."""
    if not isinstance(source.nodes.get(""), Group):
        return True
    if len(source.arrays) > 1 or not form.is_folder or source.format.startswith(("zarr", "netcdf")):
        return False
    (name,) = source.arrays
    others = (node for path, node in source.nodes.items() if path != name)
    return all(isinstance(node, Group) and not node.attrs for node in others)


def _note_left_out(source: Dataset, name: str, label: str, losses: Losses, *, quiet: bool) -> None:
    others = [other for other in source.arrays if other != name]
    if others and not quiet:
        losses.warn(f"only {name} of {label} is written; left out: {listing(others)}.")
    for path, node in source.nodes.items():
        if isinstance(node, Extra) and node.kind != "dimension":
            losses.metadata.append(f"the {node.kind} {path}")
        elif isinstance(node, Group) and node.attrs:
            losses.metadata.append(f"attributes of /{path} ({listing(list(node.attrs), 6)})")


def _no_order(label: str) -> UsageError:
    return UsageError(
        f"no order of axes is given for {label}.",
        "Give --axes: an order like 0,2,3,1, or reverse, or ... to keep the order.",
    )


def _alone(source: Dataset, name: str, label: str, request: Request) -> Arrangement:
    """One array by itself must fit the order that is given."""
    info, order = source.arrays[name], request.order
    if request.rules:
        return arrange_all(source, request.all_rules, label).get(name) or unchanged(info.names)
    if order is None and (request.storage.given or request.needs_order):
        raise _no_order(label)
    if order and source.format == "matlab":
        order = _with_trailing_axes(order, info.ndim)
    subject = label if not name or label.endswith(name) else f"{label}:{name}"
    check_readable(info, subject)
    names = info.names if info.packed_shape is None else None
    return arrange(order or REVERSE, info.true_shape, names, subject)


def _with_trailing_axes(order: Order, rank: int) -> Order:
    """In MATLAB every array has any number of last axes of length 1."""
    if order.inverse or order.rank is None or sorted(order.numbers) != list(range(order.rank)):
        return order
    tokens = [NEW if isinstance(t, int) and t >= rank else t for t in order.tokens or ()]
    while order.rank > rank and tokens[-1] == NEW:
        tokens.pop()
    return replace(order, tokens=tuple(tokens))


def _together(
    source: Dataset, label: str, request: Request, followers: set[str]
) -> dict[str, Arrangement]:
    """In a dataset, an order is for the arrays that it fits."""
    if len(source.arrays) == 1:
        return {name: _alone(source, name, label, request) for name in source.arrays}
    if not request.all_rules:
        raise _no_order(label)
    return arrange_all(source, request.all_rules, label, followers)


def _moved(source: Dataset, moves: list[Move], kept: Mapping[str, Node], label: str) -> Dataset:
    """The nodes that are `kept`, with the arrays under their new names and in their new orders."""
    nodes = dict(kept)
    for move in moves:
        info = source.arrays[move.source]
        subject = f"{label}:{move.source}" if move.source else label
        check_readable(info, subject)
        if info.packed_shape is not None and move.how.moves:
            raise TposeError(
                f"{subject} has the type {info.type_name}, whose items may not be whole bytes.",
                "Leave it out of the order with a --rule that ends in =...",
            )
        nodes[move.target] = info.arranged(move.how)
    return replace(source, nodes=nodes)


def _as_stored(move: Move, info: ArrayInfo) -> Move:
    """Packed items are copied as one row of bytes."""
    return move if info.packed_shape is None else replace(move, how=unchanged((None,)))


def _warn_of_axis_attributes(dataset: Dataset, warn: Warn) -> None:
    suspects = [
        f"{key} of {name or 'the array'}"
        for name, info in dataset.arrays.items()
        if info.moved
        for key, value in info.attrs.items()
        if key not in _NOT_BY_AXIS and _is_sequence(value) and len(value) == info.ndim
    ]
    if suspects:
        warn(f"{listing(suspects)}: one entry for each axis, but left in the source's order.")


def _is_sequence(value: object) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _stored(dataset: Dataset, storage: Storage, target: Location) -> Dataset:
    for grid in filter(None, (storage.chunks, storage.shards)):
        grid.check(list(dataset.arrays.values()), str(target))
    nodes: dict[str, Node] = {n: storage.apply(i) for n, i in dataset.arrays.items()}
    return dataset.updated(nodes)
