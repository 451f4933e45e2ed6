"""Turns a source's dataset into the target's: which arrays go, under what names, in what order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpose.core.arrangement import Arrangement, arrange, unchanged
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.core.spelling import NEW, REVERSE, Order
from tpose.core.storage import Storage
from tpose.datasets import cf, nexus, ome
from tpose.datasets.choice import check_has_arrays, check_readable, extracted, only_array, subset
from tpose.datasets.matching import Rule, arrange_all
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
    makes_image = _asks_for_image(target, form) and not ome.is_image(source)
    version = request.storage.zarr_format or (source.format == "zarr" and source.version) or 3

    if source.format == "npy" and len(source.arrays) > 1:
        if form.name != "npy":
            raise several_in_a_row(label)
        moves = [Move(name, name, _alone(source, name, label, request)) for name in source.arrays]
        result = _moved(source, moves, source.nodes, label)
    elif target.name or not form.holds_many or makes_image or _is_lone(source, form):
        source = ome.with_names(source)
        name = wanted[0] if len(wanted) == 1 else only_array(subset(source, wanted), label)
        _note_left_out(source, name, label, losses, quiet=bool(request.extract))
        new_name = ome.LEVEL if makes_image else _lone_name(name, form, target)
        moves = [Move(name, new_name, _alone(source, name, label, request))]
        result = _moved(source, moves, {}, label)
        if makes_image:
            nodes = ome.image(result.arrays[new_name], source.format, version, losses.warn)
            result = replace(result, nodes=nodes)
    else:
        source = ome.trimmed(subset(source, wanted))
        hows = _together(source, label, request, losses.warn)
        moves = [Move(name, name, how) for name, how in hows.items()]
        result = _moved(source, moves, source.nodes, label)
        result = result.updated(nexus.follow(source, hows, losses.warn))
        result = result.updated(ome.follow(result, version if form.is_folder else None))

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


def _asks_for_image(target: Location, form: Format) -> bool:
    return target.path.lower().endswith(".ome.zarr") and form.is_folder and not target.name


def _lone_name(name: str, form: Format, target: Location) -> str:
    """One array keeps its name where the target has names; in Zarr it becomes the root."""
    return target.name or (name if form.holds_many and not form.is_folder else "")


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
        rules = [*request.rules, *([Rule(None, order)] if order else [])]
        return arrange_all(source, rules, label).get(name) or unchanged(info.names)
    if order is None and (request.storage.given or request.needs_order):
        raise _no_order(label)
    if order and source.format == "matlab":
        order = _with_trailing_axes(order, info.ndim)
    subject = label if not name or label.endswith(name) else f"{label}:{name}"
    check_readable(info, subject)
    names = None if info.packed_shape else info.names
    return arrange(order or REVERSE, info.packed_shape or info.shape, names, subject)


def _with_trailing_axes(order: Order, rank: int) -> Order:
    """In MATLAB every array has any number of last axes of length 1."""
    if order.inverse or order.rank is None or sorted(order.numbers) != list(range(order.rank)):
        return order
    tokens = [NEW if isinstance(t, int) and t >= rank else t for t in order.tokens or ()]
    while order.rank > rank and tokens[-1] == NEW:
        tokens.pop()
    return replace(order, tokens=tuple(tokens))


def _together(source: Dataset, label: str, request: Request, warn: Warn) -> dict[str, Arrangement]:
    if len(source.arrays) == 1:
        hows = {name: _alone(source, name, label, request) for name in source.arrays}
    elif not request.order and not request.rules:
        raise _no_order(label)
    else:
        last = [Rule(None, request.order)] if request.order else []
        hows = arrange_all(source, [*request.rules, *last], label, ome.labels(source))
    hows = ome.with_companions(source, nexus.with_companions(source, hows))
    cf.check_vertices(source, hows, warn)
    return {name: hows.get(name) or unchanged(info.names) for name, info in source.arrays.items()}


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
