"""Turns a source's dataset into the target's: which arrays go, under what names, in what order.

The conventions are imported only for a source that has metadata, so that a job on one plain array
starts sooner.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tpose import formats
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap, unchanged
from tpose.axes.parse import NEW, REVERSE, Order
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.datasets.choice import check_has_arrays, check_readable, extracted, only_array, subset
from tpose.datasets.rules import Rule, arrange_all
from tpose.formats.base import Format, Losses
from tpose.storage.locations import Location
from tpose.storage.options import Storage


@dataclass(frozen=True)
class Request:
    """The options that shape the result."""

    order: Order | None
    storage: Storage
    rules: tuple[Rule, ...] = ()
    extract: tuple[str, ...] = ()
    needs_order: bool = False  # whether even a lone array gets no default
    # A resumed job keeps the default chunks and shards that it began with: those in its journal,
    # by target array, or else those of the first release, whose journals do not list them.
    resumed_chunks: Mapping[str, tuple[Shape | None, Shape | None]] | None = None
    first_release_chunks: bool = False

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """The rules, and then `--axes` as one for any array."""
        return (*self.rules, Rule(None, self.order)) if self.order else self.rules


@dataclass(frozen=True)
class Move:
    """One array's way from the source to the target."""

    source: str
    target: str
    how: AxisMap


@dataclass(frozen=True)
class Selection:
    """The target's dataset, before its format has had its say."""

    dataset: Dataset
    moves: tuple[Move, ...]
    complete: bool  # whether it carries all that the source has


@dataclass(frozen=True)
class _Job:
    """What is asked of the source that messages call `label`, and where the result goes."""

    label: str
    request: Request
    form: Format
    target: Location
    losses: Losses


def select(
    source: Dataset,
    label: str,
    request: Request,
    form: Format,
    target: Location,
    losses: Losses,
    item_bytes: Callable[[str], int],
) -> Selection:
    """Apply a request to the dataset of the source called `label`.

    `item_bytes` measures a source array of variable-length items, whose chunks depend on that.
    """
    check_has_arrays(source, label)
    wanted = extracted(source, request.extract, label)
    job = _Job(label, request, form, target, losses)
    if formats.traits(source).sequence and len(source.arrays) > 1:
        if not form.holds_sequence:
            raise several_in_a_row(label)
        moves = [Move(name, name, _alone(source, name, label, request)) for name in source.arrays]
        result = _moved(source, moves, source.nodes, label)
    elif (path := _path_in_new_target(source, job)) is not None:
        moves, result = _one_array(source, wanted, path, job)
    elif target.name or not form.holds_many or _is_lone(source, form):
        # With no name from the target, it keeps its own; in Zarr it becomes the root.
        new_name = target.name or (None if form.holds_many and not form.is_folder else "")
        moves, result = _one_array(source, wanted, new_name, job)
    else:
        moves, result = _whole(source, wanted, job)

    complete = not request.extract and len(moves) == len(source.arrays)
    carried = tuple(_as_stored(move, source.arrays[move.source]) for move in moves)
    result = _measured(result, moves, item_bytes)
    return Selection(_stored(result, source, carried, job), carried, complete)


def several_in_a_row(label: str) -> TposeError:
    """The error for `cat *.npy` and a target that is not `.npy`."""
    return TposeError(
        f"{label} holds several arrays in a row, which only a .npy target can take.",
        "Write to .npy, or give the files one by one with --stack or -t.",
    )


def _has_no_metadata(source: Dataset) -> bool:
    """Whether the source is one bare array, as in a `.npy` file, with no groups around it."""
    bare = not any(a.attrs or a.geometry or any(a.names) for a in source.arrays.values())
    return bare and len(source.nodes) == 1 and not formats.traits(source).store


def _path_in_new_target(source: Dataset, job: _Job) -> str | None:
    """Where the one array goes, if the name of a store asks for a convention around the array."""
    if not job.form.is_folder:
        return None
    from tpose.datasets import conventions

    return conventions.path_in_new_target(source, job.form, job.target)


def _one_array(
    source: Dataset, wanted: list[str], new_name: str | None, job: _Job
) -> tuple[list[Move], Dataset]:
    """One array, without the groups around it."""
    plain = _has_no_metadata(source) and not job.form.is_folder
    if not plain:
        from tpose.datasets import conventions

        source = conventions.with_names(source)
    name = wanted[0] if len(wanted) == 1 else only_array(subset(source, wanted), job.label)
    _note_left_out(source, name, job.label, job.losses, quiet=bool(job.request.extract))
    how = _alone(source, name, job.label, job.request)
    moves = [Move(name, name if new_name is None else new_name, how)]
    if plain:
        return moves, _moved(source, moves, {}, job.label)
    return _with_metadata(source, moves, job, keeps_groups=False)


def _whole(everything: Dataset, wanted: list[str], job: _Job) -> tuple[list[Move], Dataset]:
    """The wanted arrays with all the nodes around them. An order is for the arrays that it fits."""
    from tpose.datasets import conventions

    label, rules = job.label, job.request.all_rules
    source = conventions.trimmed(subset(everything, wanted))
    followers = conventions.followers(source)
    if len(source.arrays) == 1:
        hows = {name: _alone(source, name, label, job.request) for name in source.arrays}
        ruled: set[str] = set()
    elif rules:
        # An array that `--extract` has left out may be what shows that an axis is free to move.
        pinned = conventions.pinned(source) & conventions.pinned(everything)
        hows, ruled = arrange_all(source, rules, label, pinned, followers)
    else:
        raise _no_order(label)
    found = conventions.with_companions(source, hows, ruled)
    moves = [
        Move(name, name, found.get(name) or unchanged(info.names))
        for name, info in source.arrays.items()
    ]
    return _with_metadata(source, moves, job, keeps_groups=True)


def _with_metadata(
    source: Dataset, moves: list[Move], job: _Job, *, keeps_groups: bool
) -> tuple[list[Move], Dataset]:
    """The target's dataset, once the metadata of every convention has followed the arrays."""
    from tpose.datasets import conventions
    from tpose.datasets.conventions.protocol import Change

    change = Change(
        source,
        hows={move.source: move.how for move in moves},
        paths={move.source: move.target for move in moves},
        keeps_groups=keeps_groups,
        in_place=job.label == str(job.target),
        format=job.form,
        location=job.target,
        zarr_version=_zarr_version(source, job.request),
        warn=job.losses.warn,
    )
    result = _moved(source, moves, source.nodes if keeps_groups else {}, job.label)
    result = conventions.follow(change, result)
    return [replace(move, target=change.paths[move.source]) for move in moves], result


def _zarr_version(source: Dataset, request: Request) -> int:
    own = source.version if formats.traits(source).store else None
    return request.storage.zarr_format or own or 3


def _is_lone(source: Dataset, form: Format) -> bool:
    """Whether the source is one array with nothing around it that the target should keep."""
    if not isinstance(source.nodes.get(""), Group):
        return True
    traits = formats.traits(source)
    if len(source.arrays) > 1 or not form.is_folder or traits.store or traits.dimensions:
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


def _alone(source: Dataset, name: str, label: str, request: Request) -> AxisMap:
    """One array by itself must fit the order that is given."""
    info, order = source.arrays[name], request.order
    if request.rules:
        return _by_rules(source, name, label, request)
    if order is None and (request.storage.given or request.needs_order):
        raise _no_order(label)
    if order and formats.traits(source).trailing_axes:
        order = _with_trailing_axes(order, info.ndim)
    subject = label if not name or label.endswith(name) else f"{label}:{name}"
    check_readable(info, subject)
    names = info.names if info.packed_shape is None else None
    return arrange(order or REVERSE, info.true_shape, names, subject)


def _by_rules(source: Dataset, name: str, label: str, request: Request) -> AxisMap:
    """What the rules would do to one array if the whole source were converted."""
    hows: Mapping[str, AxisMap]
    if _has_no_metadata(source):
        hows, _ = arrange_all(source, request.all_rules, label)
    else:
        from tpose.datasets import conventions

        hows, ruled = arrange_all(source, request.all_rules, label, conventions.pinned(source))
        hows = conventions.with_companions(source, hows, ruled)
    return hows.get(name) or unchanged(source.arrays[name].names)


def _with_trailing_axes(order: Order, rank: int) -> Order:
    """In MATLAB every array has any number of last axes of length 1."""
    if order.inverse or order.rank is None or sorted(order.numbers) != list(range(order.rank)):
        return order
    tokens = [NEW if isinstance(t, int) and t >= rank else t for t in order.tokens or ()]
    while order.rank > rank and tokens[-1] == NEW:
        tokens.pop()
    return replace(order, tokens=tuple(tokens))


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
        nodes[move.target] = move.how.apply(info)
    return replace(source, nodes=nodes)


def _as_stored(move: Move, info: ArrayInfo) -> Move:
    """Packed items are copied as one row of bytes."""
    return move if info.packed_shape is None else replace(move, how=unchanged((None,)))


def _measured(result: Dataset, moves: list[Move], item_bytes: Callable[[str], int]) -> Dataset:
    arrays = result.arrays
    measured: dict[str, Node] = {
        move.target: replace(arrays[move.target], item_bytes=item_bytes(move.source))
        for move in moves
        if arrays[move.target].dtype.hasobject
    }
    return result.updated(measured)


def _stored(result: Dataset, source: Dataset, moves: Sequence[Move], job: _Job) -> Dataset:
    """The result with the chunks, shards and codec of each array."""
    request = job.request
    for grid in filter(None, (request.storage.chunks, request.storage.shards)):
        grid.check(list(result.arrays.values()), str(job.target))
    inheriting = {
        move.target
        for move in moves
        if not request.first_release_chunks and _suits_result(source.arrays[move.source], move.how)
    }
    nodes: dict[str, Node] = {}
    for name, info in result.arrays.items():
        info = request.storage.apply(info, inherits=not info.moved or name in inheriting)
        if request.resumed_chunks and name in request.resumed_chunks:
            chunks, shards = request.resumed_chunks[name]
            info = replace(info, chunks=chunks, shards=shards)
        nodes[name] = info
    return result.updated(nodes)


def _suits_result(info: ArrayInfo, how: AxisMap) -> bool:
    """Whether the source's chunks, permuted, are a good default for the target.

    They are if the first axis stays first, so that one image a chunk stays one image a chunk, and
    if they are near-cubes, which suit any order.
    """
    if not info.chunks or not how.permutation:
        return False
    sides = [size for size, extent in zip(info.chunks, info.shape, strict=True) if extent > 1]
    return how.permutation[0] == 0 or max(sides, default=1) <= 4 * min(sides, default=1)
