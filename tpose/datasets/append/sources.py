"""The sources of an append: first the target, and then the new steps with all options applied."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import fields

from tpose.arrays.in_memory import InMemory
from tpose.arrays.indexed import indexed
from tpose.core.access import LazyArray
from tpose.core.frozen import frozen, replace
from tpose.core.made import Made
from tpose.core.model import REDUCED, ArrayInfo, Dataset, Names, Node, Placeholder
from tpose.datasets.append.checks import check_alone, check_fits, check_is_new
from tpose.datasets.join import Opening
from tpose.datasets.join.axes import Join, roles
from tpose.datasets.join.source import OpenJoin
from tpose.datasets.request import Request
from tpose.datasets.select.moves import Move, Selection
from tpose.datasets.select.result import select
from tpose.datasets.select.rules import axis_names
from tpose.datasets.select.shared_axes import is_unnamed
from tpose.datasets.sources import Sources, opened
from tpose.formats.base import Format, Losses, Source
from tpose.metadata import conventions
from tpose.storage.locations import Location


@frozen
class Append:
    """What is appended to what."""

    new: Sources
    request: Request  # for the new sources
    along: Join  # its axis is one of the new sources
    target: Location
    format: Format
    may_repeat: bool  # whether steps without coordinates may equal the target's last ones


@frozen
class Extended(Source):
    """The target with the new steps."""

    old: Source = None  # type: ignore[assignment]  # `Appending` gives both
    new: Source = None  # type: ignore[assignment]


@frozen
class Appending(Sources):
    """Its `locations` are the target's and then those of the new sources."""

    append: Append = None  # type: ignore[assignment]  # `of` gives it

    @classmethod
    def of(cls, append: Append) -> Appending:
        """The sources of a job that writes them in their order, and selects nothing more."""
        new = append.new
        locations = (append.target, *new.locations)
        return cls(locations, new.reading, None, new.unpack, new.naming, append=append)

    def absolute(self) -> Sources:
        append = self.append
        return self.of(replace(append, new=append.new.absolute(), target=append.target.absolute()))

    def open(self, opening: Opening | None = None, cores: int = 1) -> Source:
        append, reading = self.append, replace(self.reading, raw=None, offset=0)
        with contextlib.ExitStack() as stack:
            old = stack.enter_context(contextlib.closing(opened(append.target, reading)))
            given = stack.enter_context(contextlib.closing(append.new.open(opening, cores)))
            new, axis = _with_levels(given, old, append)
            along = replace(
                append.along,
                axis=axis,
                labels=(),
                rules=tuple(rule for rule in append.request.rules if rule.order.keeps),
                extends=True,
                may_list=False,
            )
            if append.format.is_folder:  # a listing would cost more the longer the store is
                shapes = [info.shape for info in old.dataset.arrays.values()]
                old = replace(old, fingerprint=lambda: _digest(shapes))
            parts = {old.location: old, new.location: new}
            join = OpenJoin([*parts], lambda at: _borrowed(parts[at]), along, reading)
            whole = stack.enter_context(contextlib.closing(join)).source()
            growing = check_fits(old, new, whole.dataset)
            if append.target.name:
                with contextlib.closing(opened(replace(append.target, name=None), reading)) as file:
                    check_alone(old, growing, file.dataset)
            check_is_new(old, new, whole, growing, may_repeat=append.may_repeat)
            closing = stack.pop_all()
        path, number = next(iter(growing.items()))
        lengths = [each.dataset.arrays[path].shape[number] for each in (old, whole)]
        note = f"{old.label} grows along {axis} from {lengths[0]} to {lengths[1]}"
        notes = (note, *new.dataset.notes, *whole.dataset.notes)
        extended = replace(
            whole,
            dataset=replace(whole.dataset, notes=notes),
            footprints=lambda: (*given.footprints(), *old.footprints()),
            close=closing.close,
            joined_with=(given.joined_with or 0) + 1,
        )
        own = {each.name: getattr(extended, each.name) for each in fields(Source)}
        return Extended(**own, old=old, new=given)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _called(chosen: Selection, name: str) -> Selection:
    """The selection of one array that has no name, with a name for it."""
    dataset = replace(chosen.dataset, nodes={name: chosen.dataset.arrays[""]})
    return replace(chosen, dataset=dataset, moves=(replace(chosen.moves[0], target=name),))


def _borrowed(source: Source) -> Source:
    """A source that a join may open and close as often as it likes."""
    return replace(source, close=lambda: None, footprints=lambda: ())


def _with_levels(given: Source, old: Source, append: Append) -> tuple[Source, int | str]:
    """`_as_in_target`, with the pyramid that the target has. Other jobs import none of that."""
    request, both = append.request, (given.dataset, old.dataset)
    has_own = any(REDUCED in info.attrs for info in given.dataset.arrays.values())
    if not (request.levels or has_own or any(each.relations.cut_followers for each in both)):
        return _as_in_target(given, old.dataset, append)
    from tpose.datasets.append import levels

    levels.check_count(old, request.levels)
    new, axis = _as_in_target(levels.full_levels(given, old.dataset, request), old.dataset, append)
    return levels.with_target_levels(new, old.dataset), axis


def _as_in_target(given: Source, old: Dataset, append: Append) -> tuple[Source, int | str]:
    """What the job would write of its sources to a new target, and the axis to append along."""
    warnings = list(given.warnings)
    losses = Losses([], warnings.append)  # the target has no place for that metadata already
    chosen = select(given, append.new, append.request, append.format, append.target, losses)
    if len(old.arrays) == 1 and "" in chosen.dataset.arrays:  # the format has given it a name
        chosen = _called(chosen, *old.arrays)
    moves, scratch = {move.target: move for move in chosen.moves}, append.new.reading.scratch
    found = conventions.read(chosen.dataset).arrays
    is_lone = len(old.arrays) == len(moves) == 1
    by_place = append.format.keeps_geometry  # such a format has its own names for axes

    def array(path: str) -> LazyArray:
        move = moves[path]
        made = move.made
        stored = InMemory(Made.of(made).values, made) if made else given.array(move.source)
        return indexed(stored, move.axis_map, scratch, move.step)

    def described(path: str, move: Move) -> ArrayInfo:
        info, stored = found[path], move.made or given.dataset.arrays[move.source]
        known = next(iter(old.arrays.values())) if is_lone else old.arrays.get(path)
        changes = (str(each) for each in (info.changed, move.step) if each)
        return replace(
            info,
            changed=", ".join(changes) or None,
            names=_spelled(info.names, known.names, by_place=by_place) if known else info.names,
            chunks=move.axis_map.apply(stored).chunks,  # as they are read, not as they would be
            placement=chosen.dataset.arrays[path].placement or info.placement,
            sidecars=() if move.axis_map.changes else info.sidecars,
        )

    nodes: dict[str, Node] = {path: described(path, move) for path, move in moves.items()}
    dataset = replace(conventions.read(chosen.dataset).updated(nodes), notes=given.dataset.notes)
    # A resumed job must notice other cuts, which the join with the target hides from it.
    steps: list[object] = [(move.source, move.target, move.axis_map) for move in chosen.moves]
    steps += [move.step.identity for move in chosen.moves if move.step]
    new = Source(
        Location(given.label if given.joined_with else str(given.location)),
        dataset,
        array=array,
        footprints=given.footprints,
        fingerprint=lambda: _digest((given.fingerprint(), steps)),
        close=given.close,
        warnings=warnings,
    )
    return new, _axis_in_target(given, chosen, dataset, append)


def _spelled(own: Names, known: Names, *, by_place: bool) -> Names:
    """The target's names for the axes of a source: in any letter case, or else by their place."""
    spelling = {name.casefold(): name for name in known if name}
    names = tuple(name and spelling.get(name.casefold(), name) for name in own)
    if len(own) != len(known) or (all(names) and set(names) == set(known)):
        return names
    pairs = zip(names, known, strict=True)
    if by_place or all(a == b or _says_nothing(a) or _says_nothing(b) for a, b in pairs):
        return known
    return names


def _says_nothing(name: str | None) -> bool:
    return is_unnamed(name) or type(name) is Placeholder


def _axis_in_target(given: Source, chosen: Selection, new: Dataset, append: Append) -> int | str:
    """A name or a number is that of the sources' axis, wherever the order has put it."""
    along, source = replace(append.along, rules=append.request.all_rules), given.dataset
    assert along.axis is not None
    is_stacked = append.new.join and append.new.join.axis is None
    if is_stacked and along.axis not in (0, *axis_names(source.arrays.values())):
        return along.axis
    axes = roles(source, along, given.label).axes
    moves = (move for move in chosen.moves if not move.made and move.source in axes)
    for move in sorted(moves, key=lambda move: -new.arrays[move.target].ndim):
        if (own := axes[move.source]) is not None and own in move.axis_map.sources:
            axis = move.axis_map.sources.index(own)
            name = new.arrays[move.target].names[axis]
            return name if name and not is_unnamed(name) else axis
    return along.axis
