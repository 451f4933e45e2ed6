"""Unites open sources: `tas.nc` and `pr.nc` become one dataset with `tas`, `pr`, `time` and `lat`.

A node that several sources have is taken from the first of them. No values pass through here, since
each array is still that of its own source.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from tpose import formats
from tpose.core.errors import TposeError, brief, listing
from tpose.core.frozen import replace
from tpose.core.model import (
    ArrayInfo,
    Dataset,
    Extra,
    Group,
    Node,
    ancestors,
    is_dimension,
    leaf,
    with_groups,
)
from tpose.core.options import RENAME
from tpose.datasets.compare.agreement import Pair
from tpose.datasets.join.inspection import COVERAGE
from tpose.datasets.naming import with_paths
from tpose.formats.base import Source
from tpose.metadata import conventions
from tpose.storage.fetching import visited
from tpose.storage.identity import Footprint, Role

BARE_ARRAYS = "npz"  # the format of a dataset whose sources each hold one array


def with_stem(source: Source) -> Source:
    """The source, in which a lone array that has no name is called like its file."""
    dataset = source.dataset
    if len(dataset.arrays) != 1 or not _is_nameless(old := next(iter(dataset.arrays)), dataset):
        return source
    name = source.location.file_name
    stem, known = formats.split_suffix(name)
    stem = (stem if known else os.path.splitext(name)[0]) or name
    others = {path: node for path, node in dataset.nodes.items() if path != old}
    renamed = replace(dataset, nodes={"": Group(), **others, stem: dataset.arrays[old]})
    return replace(with_paths(source, conventions.read(renamed), {stem: old}), is_bare=False)


def _is_nameless(path: str, dataset: Dataset) -> bool:
    """A number is only a place in the file, unless a group lists the array by it."""
    return not path or (path.isdigit() and not dataset.relations.listing_axes)


def merged(opened: Iterable[Source], check: Callable[[Sequence[Source]], None]) -> Source:
    """One source that owns all those which `opened` yields. `check` refuses any that disagree."""
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(contextlib.closing(each)) for each in opened]
        dataset, owners = _united(sources)
        check(sources)
        closing = stack.pop_all()

    def footprints() -> tuple[Footprint, ...]:
        every = (each for source in sources for each in source.footprints())
        return tuple(replace(f, role=Role.PART) if f.role is Role.WHOLE else f for f in every)

    def fingerprint() -> str:
        found = list(visited(sources[0].location, lambda each: each.fingerprint(), sources))
        digest = hashlib.sha256(repr(found).encode())
        # A store finds its warnings as it is listed.
        warnings[:] = dict.fromkeys(text for each in sources for text in each.warnings)
        return digest.hexdigest()

    def narrow(wanted: Callable[[], Mapping[str, Sequence[range]]]) -> None:
        """Arrays that several sources have were compared whole, so those sources stay whole."""
        if len(owners) == sum(len(each.dataset.arrays) for each in sources):
            found = wanted()
            for source in sources:
                own = {path: found[path] for path in source.dataset.arrays if path in found}
                if len(own) == len(source.dataset.arrays):
                    source.narrow(own.copy)

    warnings = list(dict.fromkeys(text for each in sources for text in each.warnings))
    return Source(
        sources[0].location,
        dataset,
        array=lambda path: owners[path].array(path),
        footprints=footprints,
        fingerprint=fingerprint,
        close=closing.close,
        warnings=warnings,
        stored_bytes=lambda path: owners[path].stored_bytes(path),
        narrow=narrow,
        joined_with=sum(1 + (each.joined_with or 0) for each in sources) - 1,
    )


def _united(sources: Sequence[Source]) -> tuple[Dataset, dict[str, Source]]:
    """The dataset of all, and the source of each of its arrays."""
    nodes: dict[str, Node] = {"": Group()}
    owners, varying = dict[str, Source](), dict[str, None]()
    for source in sources:
        for path, node in source.dataset.nodes.items():
            known, owner = nodes.get(path), owners.setdefault(path, source)
            if owner is source or is_dimension(known):
                nodes[path], owners[path] = node, source
            elif isinstance(known, Group) and isinstance(node, Group):
                nodes[path] = _group(path, known, node, owner, source, varying)
            elif not is_dimension(node) and not _are_alike(known, node):
                raise _clash(path, owner, source)
    for path in owners:
        if inner := next((g for g in ancestors(path) if isinstance(nodes.get(g), ArrayInfo)), None):
            raise _clash(inner, owners[inner], owners[path])
    if any(with_groups(each.dataset.nodes).keys() != each.dataset.nodes.keys() for each in sources):
        complete = nodes  # in a flat format, a slash is part of a name
    else:
        complete = with_groups(nodes)
    holders = (each.dataset for each in sources if _holds_many(each.dataset))
    model = next(holders, Dataset(BARE_ARRAYS, {}))
    notes = [note for each in sources for note in each.dataset.notes]
    if varying:
        notes.append(f"attributes vary ({listing(list(varying))}); the first of each is kept")
    dataset = replace(model, nodes=complete, is_joined=True, notes=tuple(dict.fromkeys(notes)))
    return conventions.read_again(dataset), {path: owners[path] for path in dataset.arrays}


def _holds_many(dataset: Dataset) -> bool:
    name = formats.written_as(dataset.format)
    return formats.load(name).holds_many


def _are_alike(known: Node | None, node: Node) -> bool:
    """Arrays are compared later. A file within a store is not compared, and so is never alike."""
    if isinstance(known, Extra) and isinstance(node, Extra):
        is_known = node.points_to is not None or node.kind == "named type"
        return is_known and (known.kind, known.points_to) == (node.kind, node.points_to)
    return isinstance(known, ArrayInfo) and isinstance(node, ArrayInfo)


def _group(
    path: str, known: Group, other: Group, owner: Source, source: Source, varying: dict[str, None]
) -> Group:
    """A group with the attributes of both. `varying` collects those that differ."""
    shared = known.attrs.keys() & other.attrs.keys()
    first, second = (Dataset("", {path: each}) for each in (known, other))
    pair = Pair(first, second, f"{owner.location} and {source.location}")
    settled = (known.attrs.keys() | other.attrs.keys()) - shared
    differing = pair.varying_attributes(path, path, settled)
    if differing and path in source.dataset.relations.listing_axes:
        raise pair.mismatch(
            f"both describe the arrays of /{path}, and differ in {listing(differing)}",
            f"Name the arrays that you want, as in {source.location.file_label}:NAME.",
        )
    varying |= dict.fromkeys(differing)
    attrs = {**known.attrs, **{k: v for k, v in other.attrs.items() if k not in shared}}
    for key in set(COVERAGE).intersection(differing):  # it would hold for one source only
        del attrs[key]
    return replace(known, attrs=attrs)


def _clash(path: str, owner: Source, source: Source) -> TposeError:
    return TposeError(
        f"{owner.location} and {source.location} have different things named {brief(path)}.",
        f"Convert one of them first, with {RENAME(brief(f'{path}={leaf(path)}2'))}.",
    )
