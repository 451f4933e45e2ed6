"""`--exclude` and `--rename`: a source that lacks some nodes, and has new names for others.

With `--exclude expver --rename valid_time=time`, the variable `t2m (valid_time, lat)` of a netCDF
file shows as `t2m (time, lat)`, its coordinate as `time`, and its attribute `coordinates` no longer
lists `expver`. This happens as each source is opened, so all other options see the result.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import (
    Dataset,
    Group,
    ancestors,
    is_dimension,
    join,
    leaf,
    parent,
    resolve,
    with_groups,
)
from tpose.core.options import EXCLUDE, RENAME
from tpose.core.renaming import Renaming
from tpose.datasets.select.rules import axis_names, has_name
from tpose.formats.base import Source
from tpose.metadata import conventions
from tpose.storage.identity import Footprint


@frozen
class Naming:
    """The globs of `--exclude`, and the two sides of each `--rename`, in their order."""

    excluded: tuple[str, ...]
    renamed: tuple[tuple[str, str], ...]
    must_match: bool = True  # False where a job has other sources, in which an option may match

    @property
    def texts(self) -> list[str]:
        """Each option as messages show it."""
        return [*map(EXCLUDE, self.excluded), *(_text(*pair) for pair in self.renamed)]


@frozen
class Named:
    """What a `Naming` makes of one dataset."""

    dataset: Dataset
    origins: Mapping[str, str]  # for each node, the path that it has in the file
    matched: frozenset[str]  # the `texts` of the options that changed it
    stranded: tuple[str, ...] = ()  # the links that went with a node, though no option names them


def parse_naming(exclude: Any, rename: Any) -> Naming:
    """From globs, and from "OLD=NEW", a list of those, or a mapping from old names to new ones."""
    pairs = rename.items() if hasattr(rename, "items") else map(_sides, _listed(rename))
    renamed = tuple((str(old).strip(), str(new).strip()) for old, new in pairs)
    for old, new in renamed:
        if not old or not new or new.count("*") > old.count("*"):
            raise UsageError(
                f"{_text(old, new)} does not give an old name and a new one, with no more * in the "
                "new.",
                f"Write it like {_text('valid_time', 'time')} or {_text('module.*', '*')}.",
            )
    return Naming(tuple(glob.strip() for glob in _listed(exclude)), renamed)


def _listed(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given or ()))


def _sides(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    return old, new


def _text(old: str, new: str) -> str:
    return RENAME(brief(f"{old}={new}"), quoted="*" in old)


def named(dataset: Dataset, naming: Naming, label: str) -> Named:
    """Leave nodes out, and then give each new name in turn."""
    matched, gone = set[str](), set[str]()
    for glob in naming.excluded:
        if found := {path for path in dataset.nodes if _is_excluded(dataset, path, glob)}:
            matched.add(EXCLUDE(glob))
            gone |= found
    stranded: list[str] = []
    if gone:  # what lies in a group goes with it, and so do the links to either
        places = ((path, {path, resolve(dataset, path)}) for path in dataset.nodes)
        kept = {p for p, own in places if gone.isdisjoint(own.union(*map(ancestors, own)))}
        others = (path for path in dataset.nodes if path not in kept)
        stranded = [path for path in others if gone.isdisjoint((path, *ancestors(path)))]
        dataset = conventions.only(dataset, kept)
    origins = {path: path for path in dataset.nodes}
    for old, new in naming.renamed:
        if renaming := _renaming(dataset, old, new, label):
            matched.add(_text(old, new))
            origins = {path: origins.get(was, was) for was, path in renaming.paths.items()}
            dataset = _renamed(renaming, _text(old, new), label)
    return Named(dataset, origins, frozenset(matched), tuple(stranded))


def _is_excluded(dataset: Dataset, path: str, glob: str) -> bool:
    return bool(path) and not is_dimension(dataset.nodes[path]) and has_name(path, glob.rstrip("/"))


def _renaming(dataset: Dataset, old: str, new: str, label: str) -> Renaming | None:
    """None if the old name matches nothing. A glob is for axes only if it matches no node."""
    nodes = {path: node for path, node in dataset.nodes.items() if not is_dimension(node)}
    rename, is_rooted = _substitution(old, new), old.startswith("/")
    moved = {path: to for path in filter(None, nodes) if (to := rename(path)) is not None}
    if is_rooted and not moved:  # but the names of a flat format may start with a slash
        rename = _substitution(old[1:], new.removeprefix("/"))
        moved = {path: to for path in filter(None, nodes) if (to := rename(path)) is not None}
    names = [] if moved and "*" in old else axis_names(dataset.arrays.values())
    axes = {name: to for name in names if (to := rename(name)) is not None}
    if not moved and not axes:
        return None
    coordinates = [path for path, info in dataset.arrays.items() if info.is_own_axis(path)]
    axes |= {leaf(path): leaf(moved[path]) for path in coordinates if path in moved}
    axes = {name: to for name, to in axes.items() if name != to}
    moved = {p: join(parent(p), axes[leaf(p)]) for p in coordinates if leaf(p) in axes} | moved
    paths: dict[str, str] = {}
    for path in nodes:  # parents come first
        group = parent(path)
        is_carried = path and paths.get(group, group) != group
        paths[path] = join(paths[group], leaf(path)) if is_carried else moved.get(path, path)
    taken = set(paths.values())
    for path in dataset.nodes.keys() - nodes.keys():
        to = join(paths.get(parent(path), parent(path)), leaf(path))
        if to not in taken and leaf(path).removesuffix(" (dimension)") not in axes:
            paths[path] = to
    paths = {path: paths[path] for path in dataset.nodes if path in paths}
    _check_distinct(dataset, paths, axes, _text(old, new), label)
    return Renaming(dataset, paths, axes)


def _substitution(old: str, new: str) -> Callable[[str], str | None]:
    """Each `*` on the right stands for what the `*` in that place on the left has matched."""
    pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
    first, *others = new.split("*")

    def substitute(name: str) -> str | None:
        if (match := pattern.fullmatch(name)) is None:
            return None
        return first + "".join(a + b for a, b in zip(match.groups(), others, strict=False))

    return substitute


def _check_distinct(
    dataset: Dataset, paths: Mapping[str, str], axes: Mapping[str, str], text: str, label: str
) -> None:
    def refuse(cause: str, remedy: str = "Choose another name.") -> UsageError:
        return UsageError(f"{text} would give {cause} in {label}.", remedy)

    owners: dict[str, str] = {}
    for path, new in paths.items():
        if path != new and ("" in new.lstrip("/").split("/") or "" in axes.values()):
            raise refuse(f"{brief(path)} a name that is empty, or has an empty part,")
        if owners.setdefault(new, path) != path:
            loser = path if new == path else owners[new]
            raise refuse(
                f"{brief(owners[new])} and {brief(path)} the one name {brief(new)}",
                f"Choose another name, or add {EXCLUDE(brief(loser))}.",
            )
    lengths: dict[tuple[str, str], int] = {}
    for path, info in dataset.arrays.items() if axes else ():
        names = [axes.get(name or "", name) for name in info.names]
        if len(set(names)) < len(set(info.names)):
            raise refuse(f"two axes of {brief(path or 'the array')} one name")
        for name, length in zip(names, info.shape, strict=True):
            is_new = name is not None and name in axes.values()
            if is_new and lengths.setdefault((parent(path), str(name)), length) != length:
                raise refuse(f"axes of different lengths the one name {brief(name)}")


def _renamed(renaming: Renaming, text: str, label: str) -> Dataset:
    before, dataset = renaming.dataset.nodes, renaming.result()
    if with_groups(before).keys() == before.keys():  # else the format is flat, and has no groups
        emptied = set(map(parent, before)) - set(map(parent, dataset.nodes))
        bare = {p for p in emptied if isinstance(g := dataset.nodes.get(p), Group) and not g.attrs}
        nodes = {path: node for path, node in dataset.nodes.items() if path not in bare}
        dataset = replace(dataset, nodes=with_groups(nodes))
    result = conventions.read(dataset)
    is_undone = any(info.names != dataset.arrays[p].names for p, info in result.arrays.items())
    if is_undone or renaming.dataset.relations.fixed_axes.intersection(renaming.axes):
        raise UsageError(
            f"{text} renames an axis whose name the metadata of {label} depends on.",
            "Leave that option out, and use the name that the axis has.",
        )
    return result


def with_naming(source: Source, naming: Naming) -> Source:
    """The source as the options name it. It is closed if they are refused."""
    try:
        found = named(source.dataset, naming, source.label)
        if naming.must_match:
            check_matched(naming, [(source.dataset, found.matched)], source.label)
        if source.dataset.arrays and not found.dataset.arrays:
            raise UsageError(
                f"{EXCLUDE} leaves out every array of {source.label}.", "Give a narrower glob."
            )
    except BaseException:
        source.close()
        raise
    links = f"left out too, as links to what {EXCLUDE} leaves out: {listing(list(found.stranded))}."
    source = replace(source, warnings=[*source.warnings, links]) if found.stranded else source
    return with_paths(source, found.dataset, found.origins)


def with_paths(source: Source, dataset: Dataset, origins: Mapping[str, str]) -> Source:
    """The source with another dataset, whose nodes it has at the paths in `origins`."""
    now = {old: new for new, old in origins.items()}

    def footprints() -> tuple[Footprint, ...]:
        """Those of excluded arrays stay, since the source still needs their files."""
        every = source.footprints()
        return tuple(replace(f, array=now[f.array]) if f.array in now else f for f in every)

    def narrow(wanted: Callable[[], Mapping[str, Sequence[range]]]) -> None:
        source.narrow(lambda: {origins[path]: taken for path, taken in wanted().items()})

    return replace(
        source,
        dataset=dataset,
        array=lambda path: source.array(origins[path]),
        located=lambda path: source.located(origins[path]),
        levels=lambda path: source.levels(origins[path]),
        stored_bytes=lambda path: source.stored_bytes(origins[path]),
        footprints=footprints,
        narrow=narrow,
    )


def check_matched(
    naming: Naming, found: Iterable[tuple[Dataset, frozenset[str]]], label: str
) -> None:
    """Refuse an option that matches in no dataset. It looks at no more of them than it must."""
    unmatched, names = naming.texts, list[str]()
    for dataset, matched in found:
        names = names or [*filter(None, dataset.arrays), *axis_names(dataset.arrays.values())]
        if not (unmatched := [text for text in unmatched if text not in matched]):
            return
    raise UsageError(
        f"{unmatched[0]} matches nothing in {label}.",
        f"Its arrays and axes are {listing(list(dict.fromkeys(names)), 30)}."
        if names
        else "It is one array with no names: leave the option out.",
    )
