"""Warns of metadata that seems to describe a changed array's axes, but that no convention knows.

Such metadata may be an attribute of the array, of a group around it or of a group beside it, or a
node beside the array, such as `spacing (3,)` or the series `dim1`, `dim2`, `dim3`.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator

from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, ancestors, leaf, parent, resolve
from tpose.metadata.protocol import Change, Convention
from tpose.metadata.unknown.clues import Permuted, describes_axes, is_about_axes
from tpose.metadata.unknown.position_clues import Cropped

_NUMBERED = re.compile(r"(axis|ax|dim|dimension)[-_ ]?[0-9]{1,2}", re.IGNORECASE)
_Settled = Container[tuple[str, str | None]]


class Unknown(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        moved = {
            path: Permuted.of(info, axis_map)
            for path, info, axis_map in change.moved()
            if info.ndim
        }
        found: list[str] = []
        if change.format.keeps_attributes:
            for path, array in moved.items():
                found += _attributes(change.source, path, [array], change.settled, own=True)
        if change.keeps_groups and moved:
            attributes = change.format.keeps_attributes
            found += _around(change.source, moved, change.settled, attributes=attributes)
        if found := list(dict.fromkeys(found)):
            change.warn(
                f"{listing(found, 40)}: may describe the axes, but left in the source's order."
            )
        named = set(found)
        if spoiled := [each for each in dict.fromkeys(_spoiled(change)) if each not in named]:
            change.warn(
                f"{listing(spoiled, 40)}: may describe positions along the axes, but left as they "
                "are in the source."
            )
        return target


def _spoiled(change: Change) -> Iterator[str]:
    """The attributes that seem to depend on positions that a job cuts or flips."""
    source, settled = change.source, change.settled
    cut = {
        p: found for p, info, axis_map in change.changed() if (found := Cropped.of(info, axis_map))
    }
    below: dict[str, set[Cropped]] = {}
    for path, array in cut.items() if change.keeps_groups else ():
        for group in ancestors(path):
            below.setdefault(group, set()).add(array)
    holders = [(p, p or "the array", {array}) for p, array in cut.items()]
    holders += [(group, f"the group /{group}", arrays) for group, arrays in below.items()]
    for path, holder, arrays in holders if change.format.keeps_attributes else ():
        for key, value in source.attrs_of(path).items():
            if (path, key) not in settled and any(each.spoils(key, value) for each in arrays):
                yield f"{key} of {holder}"


def suspects_around(dataset: Dataset, path: str) -> list[str]:
    """What seems to describe the axes of one array from outside, whatever their new order."""
    array = Permuted.of(dataset.arrays[path], None)
    return list(dict.fromkeys(_around(dataset, {path: array}, (), attributes=True)))


def _attributes(
    dataset: Dataset, path: str, arrays: Iterable[Permuted], settled: _Settled, *, own: bool
) -> Iterator[str]:
    holder = (path or "the array") if own else f"the group /{path}"
    for key, value in dataset.attrs_of(path).items():
        unsettled = (path, key) not in settled
        if unsettled and any(describes_axes(key, value, each, own=own) for each in arrays):
            yield f"{key} of {holder}"


def _around(
    dataset: Dataset, moved: dict[str, Permuted], settled: _Settled, *, attributes: bool
) -> Iterator[str]:
    """The suspects in the groups that hold the moved arrays, under any of their paths."""
    links = (path for path, node in dataset.nodes.items() if isinstance(node, Extra))
    places = moved | {path: moved[to] for path in links if (to := resolve(dataset, path)) in moved}
    below: dict[str, set[Permuted]] = {}
    within: dict[str, set[Permuted]] = {}
    for path, array in places.items():
        within.setdefault(parent(path), set()).add(array)
        for group in ancestors(path):
            below.setdefault(group, set()).add(array)
    if attributes:
        for group, arrays in below.items():
            yield from _attributes(dataset, group, arrays, settled, own=False)

    # A group with data of its own describes that data, and a coordinate follows its axis by name.
    with_data = {g for path, i in dataset.arrays.items() if i.ndim > 1 for g in ancestors(path)}
    dimensions = {name for info in dataset.arrays.values() for name in info.names}
    scales = {path for i in dataset.arrays.values() for axis in i.scales or () for path in axis}
    numbered: dict[str, list[str]] = {}
    for path, node in dataset.nodes.items():
        beside = within.get(parent(path))
        if not path or not beside or path in places or path in with_data or path in scales:
            continue
        if (path, None) in settled or leaf(path) in dimensions:
            continue
        if _NUMBERED.fullmatch(leaf(path)):
            numbered.setdefault(parent(path), []).append(path)
        elif isinstance(node, Group) and is_about_axes(leaf(path), strongly=True):
            yield f"the group /{path}"
        elif isinstance(node, Group) and attributes:
            yield from _attributes(dataset, path, beside, settled, own=False)
        elif isinstance(node, ArrayInfo) and _is_list_of_axes(leaf(path), node, beside):
            yield f"the array {path}"
    yield from (path for paths in numbered.values() if len(paths) > 1 for path in paths)


def _is_list_of_axes(name: str, info: ArrayInfo, beside: Iterable[Permuted]) -> bool:
    """Such as `spacing (3,)`, `affine (4, 4)` or the text `axes`, beside an array of three axes."""
    if not is_about_axes(name):
        return False
    if info.shape in ((), (1,)):
        return (info.is_text or info.dtype.kind in "SU") and is_about_axes(name, strongly=True)
    ranks = {len(array.shape) for array in beside}
    return any(info.shape in ((r,), (1, r), (r, 1), (r + 1, r + 1)) for r in ranks)
