"""Turns a source's dataset into the target's: which arrays go, under what names, in what order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tpose.core.arrangement import Arrangement, arrange, unchanged
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors
from tpose.core.spelling import NEW, REVERSE, Order
from tpose.core.storage import Storage
from tpose.datasets import cf, nexus, ome
from tpose.datasets.matching import Rule, arrange_all, matching, resolve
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
    if not source.arrays:
        raise TposeError(f"{label} holds no arrays.", "Check that it is the right file.")
    wanted = _extracted(source, request.extract, label)
    makes_image = target.path.lower().endswith(".ome.zarr") and form.is_folder and not target.name
    makes_image = makes_image and not ome.is_image(source)
    version = request.storage.zarr_format or (source.version if source.format == "zarr" else 3)

    if source.format == "npy" and len(source.arrays) > 1:
        if form.name != "npy":
            raise several_in_a_row(label)
        hows = {name: _alone(source, name, label, request) for name in source.arrays}
        names, nodes = {n: n for n in hows}, dict(source.nodes)
    elif target.name or not form.holds_many or makes_image or _is_lone(source, form):
        name = wanted[0] if len(wanted) == 1 else only_array(_subset(source, wanted), label)
        _note_left_out(source, name, label, losses, quiet=bool(request.extract))
        hows = {name: _alone(source, name, label, request)}
        own = name if form.holds_many and not form.is_folder else ""
        names = {name: target.name or own}
        nodes = {names[name]: source.arrays[name]}
    else:
        source = (
            ome.named(_subset(source, wanted)) if ome.is_image(source) else _subset(source, wanted)
        )
        hows = _together(source, label, request, losses.warn)
        names, nodes = {n: n for n in hows}, dict(source.nodes)

    for name, how in hows.items():
        nodes[names[name]] = _arranged(
            source.arrays[name], how, f"{label}:{name}" if name else label
        )
    result = Dataset(source.format, nodes, source.version)
    if makes_image:
        (name,) = hows
        result = replace(
            result, nodes=ome.image(result.arrays[names[name]], version or 3, losses.warn)
        )
        names[name] = "0"
    elif isinstance(nodes.get(""), Group):
        result = result.updated(nexus.follow(source, hows, losses.warn))
        result = result.updated(
            ome.follow(source, result, hows, version if form.is_folder else None)
        )
    if form.keeps_attributes:
        _warn_of_axis_attributes(result, losses.warn)
    moves = tuple(
        Move(
            name,
            names[name],
            how if source.arrays[name].packed_shape is None else unchanged((None,)),
        )
        for name, how in hows.items()
    )
    complete = not request.extract and len(hows) == len(source.arrays)
    return Selection(_stored(result, request.storage, target), moves, complete)


def several_in_a_row(label: str) -> TposeError:
    """The error for `cat *.npy` and a target that is not `.npy`."""
    return TposeError(
        f"{label} holds several arrays in a row, which only a .npy target can take.",
        "Write to .npy, or give the files one by one with --stack or -t.",
    )


def only_array(dataset: Dataset, label: str) -> str:
    """The array that stands for a whole source."""
    arrays = dataset.arrays
    if len(arrays) == 1:
        return next(iter(arrays))
    coordinates = cf.coordinates(dataset)
    data = [name for name, info in arrays.items() if info.ndim > 1 and name not in coordinates]
    if len(data) == 1:
        return data[0]
    if not arrays:
        raise TposeError(f"{label} holds no arrays.", "Check that it is the right file.")
    shown = [f"{name} {arrays[name].shape}" for name in data or arrays]
    raise UsageError(
        f"{label} holds several arrays, and one is needed: {listing(shown)}.",
        f"Name one, as in {label}:{(data or list(arrays))[0]}.",
    )


def _is_lone(source: Dataset, form: Format) -> bool:
    """Whether the source is one array with nothing around it that the target should keep."""
    if not isinstance(source.nodes.get(""), Group):
        return True
    if len(source.arrays) > 1 or not form.is_folder or source.format.startswith(("zarr", "netcdf")):
        return False
    (name,) = source.arrays
    others = (node for path, node in source.nodes.items() if path != name)
    return all(isinstance(node, Group) and not node.attrs for node in others)


def _extracted(source: Dataset, globs: tuple[str, ...], label: str) -> list[str]:
    wanted: dict[str, None] = {}
    for glob in globs:
        found = matching(source, glob) or matching(source, f"{glob.rstrip('/')}/*")
        if not found:
            raise UsageError(
                f"--extract {glob} matches no array of {label}.",
                f"It has {listing([name or '/' for name in source.arrays])}.",
            )
        wanted |= dict.fromkeys(found)
    return list(wanted or source.arrays)


def _subset(source: Dataset, wanted: list[str]) -> Dataset:
    """The wanted arrays with their coordinates, groups and types."""
    if len(wanted) == len(source.arrays):
        return source
    kept, waiting = set[str](), set(wanted) | nexus.support(source, set(wanted))
    while waiting:
        kept.add(name := waiting.pop())
        waiting |= (cf.support(source, name) if name in source.arrays else set()) - kept
    kept |= {n for n, node in source.nodes.items() if getattr(node, "kind", "") == "named type"}
    links = (n for n, node in source.nodes.items() if isinstance(node, Extra) and node.points_to)
    kept |= {name for name in links if resolve(source, name) in kept}
    kept |= {group for name in kept for group in ancestors(name)}
    return replace(
        source, nodes={name: node for name, node in source.nodes.items() if name in kept}
    )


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
    if info.problem:
        raise _unreadable(info, subject)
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


def _unreadable(info: ArrayInfo, subject: str) -> TposeError:
    return TposeError(
        f"cannot read {subject}: {info.problem}.", "Choose other arrays with --extract or :NAME."
    )


def _arranged(info: ArrayInfo, how: Arrangement, subject: str) -> ArrayInfo:
    if info.problem:
        raise _unreadable(info, subject)
    if info.packed_shape is not None and how.moves:
        raise TposeError(
            f"{subject} has the type {info.type_name}, whose items may not be whole bytes.",
            "Leave it out of the order with a --rule that ends in =...",
        )
    return info.arranged(how)


def _warn_of_axis_attributes(dataset: Dataset, warn: Warn) -> None:
    suspects = [
        f"{key} of {name or 'the array'}"
        for name, info in dataset.arrays.items()
        for key, value in (info.attrs.items() if info.moved else ())
        if key not in _NOT_BY_AXIS and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
        if len(value) == info.ndim
    ]
    if suspects:
        warn(f"{listing(suspects)}: one entry for each axis, but left in the source's order.")


def _stored(dataset: Dataset, storage: Storage, target: Location) -> Dataset:
    for grid in filter(None, (storage.chunks, storage.shards)):
        grid.check(list(dataset.arrays.values()), str(target))
    nodes: dict[str, Node] = {n: storage.apply(i) for n, i in dataset.arrays.items()}
    return dataset.updated(nodes)
