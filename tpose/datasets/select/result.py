"""Turns a source's dataset into the target's: which arrays go, under what names, in what order.

The conventions are imported only for a source that has metadata, so that a job on one plain array
starts sooner.
"""

from __future__ import annotations

import glob

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import KEEP
from tpose.core.errors import TposeError, UsageError, Warn, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset, Extra, Group, is_dimension, resolve
from tpose.core.options import AXES, COMPRESS, EXTRACT, FORMAT, MERGE, STACK, TARGET_FOLDER
from tpose.datasets.chunking import with_storage
from tpose.datasets.request import Request
from tpose.datasets.select.axis_maps import Arranger, check_new_names
from tpose.datasets.select.default_order import follows_target, in_nearest_order
from tpose.datasets.select.moves import (
    Move,
    Selection,
    as_intended,
    as_stored,
    measured,
    moved,
    with_made_arrays,
    with_value_steps,
)
from tpose.datasets.select.named_arrays import (
    check_has_arrays,
    extracted,
    only_array,
    subset,
)
from tpose.datasets.select.rules import Rule
from tpose.datasets.sources import Sources, has_no_metadata
from tpose.formats.base import Format, Losses, Source
from tpose.storage.locations import Location


@frozen
class _Context:
    """What is asked of the source that messages call `label`, and where the result goes."""

    label: str
    request: Request
    file_format: Format
    target: Location
    losses: Losses
    arranger: Arranger
    follows_target: bool  # whether the target's format decides the order


def select(
    opened: Source,
    sources: Sources,
    request: Request,
    file_format: Format,
    target: Location,
    losses: Losses,
) -> Selection:
    """Apply a request to the source that was `opened` from `sources`."""
    source, label = opened.dataset, opened.label
    wanted, context = _asked(opened, sources, request, file_format, target, losses)
    request = context.request
    if formats.traits(source).sequence and len(source.arrays) > 1:
        if not file_format.holds_sequence:
            raise several_in_a_row(label)
        moves = [Move(name, name, context.arranger.alone(source, name)) for name in source.arrays]
        result = moved(source, moves, source.nodes, label)
    elif _takes_all(source, wanted, context):
        moves, result = _whole(source, wanted, context)
        if sources.merge:
            result = _with_arrays_beside(result, moves, context)
    else:
        moves, result = _one_array(source, wanted, _new_name(source, context), context)
        result = _with_arrays_beside(result, moves, context)

    complete = not request.leaves_out and len(moves) == len(source.arrays)
    _warn_of_reversal(source, moves, context)
    moves = with_made_arrays(moves, result)
    if request.values:
        into_netcdf = formats.traits(replace(result, format=file_format.name)).dimensions
        moves, result = with_value_steps(
            source, moves, result, request, label, losses.warn, into_netcdf=into_netcdf
        )
    infos = {move.target: move.made or source.arrays[move.source] for move in moves}
    carried = tuple(as_stored(move, infos[move.target]) for move in moves)
    result = measured(result, moves, opened)
    origins = {move.target: (infos[move.target], move.axis_map) for move in carried}
    stored = with_storage(
        result, origins, request, str(target), always_chunked=file_format.always_chunked
    )
    return Selection(stored, carried, complete)


def arranged(
    opened: Source, sources: Sources, request: Request, file_format: Format, target: Location
) -> tuple[Dataset, dict[str, AxisMap], list[Rule]]:
    """The arrays that `select` would take, their maps, and the rules that gave them those."""
    ignored = Losses([], lambda _: None)
    wanted, context = _asked(opened, sources, request, file_format, target, ignored)
    source, arranger = opened.dataset, context.arranger
    if formats.traits(source).sequence and len(source.arrays) > 1:
        raise several_in_a_row(context.label)
    if _takes_all(source, wanted, context):
        taken = _with_nodes_around(source, wanted)
        axis_maps = arranger.together(taken, source)
    else:
        name = _the_array(source, wanted, context)
        taken = Dataset(source.format, {name: source.arrays[name]})
        axis_maps = {name: arranger.alone(source, name)}
    return taken, axis_maps, arranger.resolved(source)[0]


def _asked(
    opened: Source,
    sources: Sources,
    request: Request,
    file_format: Format,
    target: Location,
    losses: Losses,
) -> tuple[list[str], _Context]:
    """The arrays that are wanted, and all else that is asked."""
    source, label = opened.dataset, opened.label
    check_has_arrays(source, label)
    wanted = extracted(source, request.extract, label)
    is_default = follows_target(sources, request, file_format, target)
    if is_default or _only_stores(source, request):
        request = replace(request, order=KEEP)
    arranger = Arranger(request, opened, sources)
    context = _Context(label, request, file_format, target, losses, arranger, is_default)
    return wanted, context


def _takes_all(source: Dataset, wanted: list[str], context: _Context) -> bool:
    """Whether the target gets the wanted arrays with the groups around them, or just one array."""
    file_format = context.file_format
    if _path_in_new_target(source, context) is not None:
        return False
    if file_format.holds_series and source.format == file_format.name and len(wanted) > 1:
        return True
    return not context.target.name and file_format.holds_many and not _is_lone(source, file_format)


def _new_name(source: Dataset, context: _Context) -> str | None:
    """With no name from the target, one array keeps its own; in Zarr it becomes the root."""
    if (path := _path_in_new_target(source, context)) is not None:
        return path
    is_kept = context.file_format.holds_many and not context.file_format.has_root_array
    return context.target.name or (None if is_kept else "")


def _only_stores(source: Dataset, request: Request) -> bool:
    """Whether a job asks for other chunks or another codec for a dataset, and gives no order."""
    storage = request.storage
    is_asked = storage.chunks or storage.shards or COMPRESS in storage.given
    return bool(is_asked) and not request.all_rules and isinstance(source.nodes.get(""), Group)


def several_in_a_row(label: str) -> TposeError:
    """The error for `cat *.npy` and a target that is not `.npy`."""
    return TposeError(
        f"{label} holds several arrays in a row, which only a .npy target can take.",
        f"Write to .npy, or give the files one by one with {STACK} or {TARGET_FOLDER}.",
    )


def _path_in_new_target(source: Dataset, context: _Context) -> str | None:
    """Where the one array goes, if the name of a store asks for a convention around the array."""
    if not context.file_format.has_json_attributes:
        return None
    from tpose.metadata.ome.convention import path_in_new_image

    return path_in_new_image(source, context.file_format, context.target)


def _the_array(source: Dataset, wanted: list[str], context: _Context) -> str:
    """The array for a target that takes one. What the user has asked for is not passed over."""
    if len(wanted) == 1:
        return wanted[0]
    arrays, relations = source.arrays, source.relations
    besides = relations.coordinates | relations.cut_followers
    data = [p for p in wanted if p not in besides and not arrays[p].is_own_axis(p)]
    whole = "write a whole .npz, .h5 or .zarr"
    if str(context.target).lower().endswith(".bin"):  # as in pytorch_model.bin
        whole = f"add {FORMAT('pytorch')} to write a checkpoint and not bare values"
    if len(data) > 1 and context.arranger.sources.merge:
        raise UsageError(
            f"{context.target} takes one array, and {MERGE} gives {len(data)}: {listing(data)}.",
            f"Choose one, as in {EXTRACT(glob.escape(data[0]))}, or {whole}.",
        )
    name = only_array(subset(source, wanted), context.label, whole)
    if context.request.extract and (others := [path for path in data if path != name]):
        _warn_of_others(name, others, context)
    return name


def _warn_of_others(name: str, others: list[str], context: _Context) -> None:
    context.losses.warn(f"only {name} of {context.label} is written; left out: {listing(others)}.")


def _one_array(
    source: Dataset, wanted: list[str], new_name: str | None, context: _Context
) -> tuple[list[Move], Dataset]:
    """One array, without the groups around it."""
    is_bare = (
        has_no_metadata(source)
        and not context.file_format.has_json_attributes
        and not context.request.spacing
    )
    name = _the_array(source, wanted, context)
    _check_no_array_is_unread(source, name, context)
    axis_map = context.arranger.alone(source, name)
    if _has_steps(source, context) and not is_bare:
        from tpose.datasets.select.grids import with_grid

        opened, on_map = context.arranger.source, context.file_format.holds_maps
        source = with_grid(source, name, opened, context.arranger.sources, on_map=on_map)
    _note_left_out(source, name, context)
    if context.follows_target:
        info = source.arrays[name]
        axis_map = in_nearest_order(axis_map, info, context.file_format, context.target)
    moves = [Move(name, name if new_name is None else new_name, axis_map)]
    if is_bare:
        return moves, moved(source, moves, {}, context.label)
    return _with_metadata(source, moves, context, keeps_groups=False)


def _has_steps(source: Dataset, context: _Context) -> bool:
    """Whether the target has a step and an origin in place of an even coordinate."""
    return bool(context.file_format.keeps_geometry or _path_in_new_target(source, context))


def _with_arrays_beside(result: Dataset, moves: list[Move], context: _Context) -> Dataset:
    """The result with the coordinates that lie beside its arrays in their files; see `beside`."""
    opened, file_format, target = context.arranger.source, context.file_format, context.target
    if has_no_metadata(opened.dataset) or formats.traits(opened.dataset).file_sets:
        return result
    from tpose.datasets.select.beside import Beside

    def extract(
        file: Source, whole: Sources, request: Request, warn: Warn
    ) -> tuple[list[Move], Dataset]:
        wanted, own = _asked(file, whole, request, file_format, target, Losses([], warn))
        return _whole(file.dataset, wanted, own)

    has_steps, warn = _has_steps(opened.dataset, context), context.losses.warn
    beside = Beside(opened, file_format, target, warn, has_steps=has_steps, extract=extract)
    return beside.settled(result, moves, context.arranger.sources, context.request)


def _with_nodes_around(everything: Dataset, wanted: list[str]) -> Dataset:
    from tpose.metadata import conventions

    source = subset(everything, wanted)
    return conventions.only(source, source.nodes)  # an image may list levels that it lacks


def _whole(everything: Dataset, wanted: list[str], context: _Context) -> tuple[list[Move], Dataset]:
    """The wanted arrays with all the nodes around them. An order is for the arrays that it fits."""
    from tpose.metadata import conventions

    source = _with_nodes_around(everything, wanted)
    axis_maps = context.arranger.together(source, everything)
    is_changed = any(axis_map.changes for axis_map in axis_maps.values())
    if is_changed and (gone := conventions.left_out(source, axis_maps, context.losses.warn)):
        kept = {path for path in source.nodes if resolve(source, path) not in gone}
        source = conventions.only(source, kept)
    if any(axis_map.selects or axis_map.reshapes for axis_map in axis_maps.values()):
        check_new_names(source, axis_maps, context.label)
    moves = [Move(name, name, axis_maps[name]) for name in source.arrays]
    return _with_metadata(source, moves, context, keeps_groups=True)


def _with_metadata(
    source: Dataset, moves: list[Move], context: _Context, *, keeps_groups: bool
) -> tuple[list[Move], Dataset]:
    """The target's dataset, once the metadata of every convention has followed the arrays."""
    from tpose.datasets import coordinates
    from tpose.metadata import conventions
    from tpose.metadata.protocol import Change

    axis_maps = {move.source: move.axis_map for move in moves}
    opened = context.arranger.source
    if context.request.cuts:
        from tpose.datasets.select.longitudes import with_relabelled

        opened, source, made = with_relabelled(opened, source, axis_maps)
        moves = [replace(move, made=made.get(move.source)) for move in moves]
    change = Change(
        source,
        axis_maps=axis_maps,
        paths={move.source: move.target for move in moves},
        keeps_groups=keeps_groups,
        in_place=context.label == str(context.target),
        format=context.file_format,
        location=context.target,
        zarr_version=_zarr_version(source, context.request),
        warn=context.losses.warn,
        extremes=lambda path: coordinates.extremes(opened, path, axis_maps[path]),
        values=lambda path: coordinates.taken_values(opened, path, axis_maps[path]),
        whole=lambda path: coordinates.taken_values(opened, path),
    )
    result = moved(source, moves, source.nodes if keeps_groups else {}, context.label)
    if context.request.spacing:
        from tpose.datasets.spacing import with_spacing

        smaller = source.relations.cut_followers if keeps_groups else ()
        change, result = with_spacing(change, result, context.request, context.label, smaller)
    labelled = {
        move.target: as_intended(info, source.arrays[move.source])
        for move in moves
        if (info := result.arrays[move.target]).placement or info.quantity
    }
    result = conventions.follow(change, result)
    return [
        replace(move, target=change.paths[move.source], intended=labelled.get(move.target))
        for move in moves
    ], result


def _zarr_version(source: Dataset, request: Request) -> int:
    own = source.version if formats.traits(source).store else None
    return request.storage.zarr_format or own or 3


def _is_lone(source: Dataset, file_format: Format) -> bool:
    """Whether the source is one array with nothing around it that the target should keep."""
    if not isinstance(source.nodes.get(""), Group):
        return True
    traits = formats.traits(source)
    if (
        len(source.arrays) > 1
        or not file_format.has_root_array
        or traits.store
        or traits.dimensions
    ):
        return False
    (name,) = source.arrays
    others = (node for path, node in source.nodes.items() if path != name)
    return all(isinstance(node, Group) and not node.attrs for node in others)


def _check_no_array_is_unread(source: Dataset, name: str, context: _Context) -> None:
    """Refuse to choose an array for the user, if the main one may be in a file that is not read."""
    for path, node in source.nodes.items():
        if isinstance(node, Extra) and node.is_elsewhere and not context.request.extract:
            raise TposeError(
                f"{context.label} has a {node.kind} {path}, whose file is missing or in "
                "another folder, so its main array is not known.",
                f"Name the array that you want, as in {context.label}:{path} or "
                f"{context.label}:{name}.",
            )


def _note_left_out(source: Dataset, name: str, context: _Context) -> None:
    carried = source.relations.in_placements if context.file_format.keeps_geometry else ()
    losses = context.losses
    others = [other for other in source.arrays if other != name]
    if others and not context.request.extract:
        _warn_of_others(name, others, context)
    for path, node in source.nodes.items():
        if isinstance(node, Extra) and not is_dimension(node):
            losses.metadata.append(f"the {node.kind} {path}")
        elif isinstance(node, Group) and (
            keys := [k for k in node.attrs if (path, k) not in carried]
        ):
            losses.metadata.append(f"attributes of /{path} ({listing(keys, 6)})")


def _warn_of_reversal(source: Dataset, moves: list[Move], context: _Context) -> None:
    """Warn a user who changes the format and gives no order that the axes are reversed."""
    reversed_by_default = not context.request.all_rules and any(
        move.axis_map.moves for move in moves
    )
    if reversed_by_default and formats.written_as(source.format) != context.file_format.name:
        context.losses.warn(
            "the axes are reversed, since no order is given; to change only the format, add "
            f"{AXES('...')} (three dots)."
        )
