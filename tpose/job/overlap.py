"""The one guard against a job that would destroy what it reads, or one target with another.

It compares footprints (see `storage/identity.py`): all that the sources read with all that the
targets would replace. They may overlap only in a job *in place*, which has one source and one
target, and is *complete*: the target gets every array, value and label that it replaces.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from tpose.core.errors import TposeError, UsageError
from tpose.core.frozen import replace
from tpose.formats.base import Source
from tpose.job.target import Target
from tpose.storage.identity import Footprint, Role, covers, overlaps
from tpose.storage.locations import Location, ObjectLocation


class OverlapError(TposeError):
    """Replacing the target would lose a part of the source."""


class SharedTargetError(UsageError):
    """Two targets of one job are the same, or one lies within the other."""


def guard(
    source: Source, arrays: Collection[str], targets: Sequence[Target], *, complete: bool
) -> None:
    """Refuse a job that takes these `arrays` of an open source, if a target would destroy data."""
    if len(targets) > 1:
        named = [(target.label, each) for target in targets for each in target.footprints]
        refuse_shared_targets(named)
    replaced = {each: target for target in targets for each in target.replaced()}
    if not replaced:
        return
    read = [each for each in source.footprints() if each.array is None or each.array in arrays]
    in_place = complete and len(targets) == 1
    own = [each for each in read if each.role in (Role.WHOLE, Role.PART)]
    if in_place and set(own) == set(replaced):
        return
    for first, second in overlaps(_resolved(read, replaced), replaced):
        if first.role in (Role.WHOLE, Role.PART) and not covers(second, first):
            continue  # the target is one node of the source's file, so the arrays decide
        if in_place and first.role is Role.ARRAY and _place(first) == _place(second):
            continue
        raise _would_lose(source.location, replaced[second], second)


def _resolved(read: Sequence[Footprint], replaced: dict[Footprint, Target]) -> Iterator[Footprint]:
    """Spell each node that is read from a target's file as the target's own node is spelled."""
    targets = {each.identity: target for each, target in replaced.items() if each.node}
    for each in read:
        target = targets.get(each.identity) if each.node else None
        yield (
            replace(each, node=target.node(each.node) or each.node)
            if target and each.node
            else each
        )


def _place(footprint: Footprint) -> object:
    return footprint.identity, footprint.node


def _would_lose(source: Location, target: Target, replaced: Footprint) -> OverlapError:
    is_in_one_file = source.name and not target.location.name and target.format.holds_many
    other_way = f", or name the array, as in {target.location}:{source.name}"
    return OverlapError(
        f"{replaced.path if target.pair else target.label} holds the source, "
        "and more of it than this job would write back.",
        f"Choose another target{other_way if is_in_one_file else ''}.",
    )


def refuse_read_targets(read: Iterable[Footprint], written: Iterable[Footprint]) -> None:
    """Refuse a target that is among several sources, as when a glob matches an earlier result.

    A join or a folder job is never in place, so this needs no plan, and comes before any work.
    """
    for source, target in overlaps(read, (each for each in written if each.exists)):
        relation = "holds" if covers(target, source) else "lies in"
        raise UsageError(
            f"the target {target.path} is one of the sources, or {relation} {source.path}.",
            "Choose another target, or leave it out of the sources.",
        )


def refuse_replaced_lists(paths: Sequence[str], written: Iterable[Footprint]) -> None:
    """Refuse a target that is, or holds, a file from which the job has read a list of positions."""
    if not paths:
        return
    for listed, target in overlaps(map(Footprint.of, paths), (f for f in written if f.exists)):
        raise OverlapError(
            f"the target {target.path} would replace {listed.path}, the job's list of positions.",
            "Choose another target.",
        )


def refuse_folders_inside(root: str, read: Iterable[Footprint], made: Iterable[Footprint]) -> None:
    """Refuse target folders within the tree at `root`, which a second run would read."""
    for target, source in overlaps(made, read):
        if covers(source, target):
            raise UsageError(
                f"the target {target.path} is the source {root}, or lies inside it.",
                "Choose a target folder outside the source.",
            )


def refuse_shared_targets(written: Sequence[tuple[str, Footprint]]) -> None:
    """Refuse two targets in one place, or one within another. Each comes with what it is for."""
    places = [each.by_name() for _, each in written]
    labels = {id(place): label for place, (label, _) in zip(places, written, strict=True)}
    for first, second in overlaps(places, places):
        if first is not second:
            raise SharedTargetError(
                f"{labels[id(first)]} and {labels[id(second)]} would both be written to "
                f"{first.path}.",
                "Rename one of them, or convert them into different folders.",
            )


def files_of(sources: Iterable[Location]) -> Iterator[Footprint]:
    """The files and stores that sources are known to read before they are opened."""
    for source in sources:
        for each in source.origins if isinstance(source, ObjectLocation) else (source,):
            yield Footprint.of(each.file_label)
