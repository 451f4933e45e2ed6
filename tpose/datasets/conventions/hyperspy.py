"""HyperSpy: the groups `axis-0`, `axis-1`, ... beside a signal's `data` describe its axes.

To reverse `scan/data (3, 4)`, the groups `scan/axis-0` and `scan/axis-1` trade names, with all that
they hold. A signal whose groups cannot be renamed is left for the warning about unknown metadata.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tpose.core.model import Dataset, Extra, Group, Node, ancestors, join, leaf, parent
from tpose.datasets.conventions.protocol import Change, Convention

_DATA = "data"
_PLACE = "index_in_array"  # older versions repeat the group's number in this attribute


class HyperSpy(Convention):
    def needed(self, dataset: Dataset, paths: set[str]) -> set[str]:
        groups = {group for data, own in _signals(dataset) if data in paths for group in own}
        if not groups:
            return groups
        return {path for path in dataset.nodes if groups.intersection((path, *ancestors(path)))}

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups or not (signals := list(_signals(change.source))):
            return target
        linked = _linked(change.source)
        renamed: dict[str, str] = {}
        updated: dict[str, Node] = {}
        for data, groups in signals:
            how = change.hows[data]
            if how.added or (how.moves and linked.intersection(groups)):
                continue
            for place, axis in enumerate(how.permutation):
                group, length = groups[axis], target.arrays[data].shape[place]
                # The length differs from the recorded size after `--concat`.
                updated[group] = _with_numbers(target.nodes[group], {_PLACE: place, "size": length})
                renamed[group] = groups[place]
                change.settle(group, [None])
        change.paths.update({old: _moved(new, renamed) for old, new in change.paths.items()})
        nodes = target.updated(updated).nodes
        return replace(target, nodes={_moved(path, renamed): nodes[path] for path in nodes})

    def describes_axes(self, group: Dataset) -> bool:
        return any(data == _DATA for data, _ in _signals(group))


def _signals(dataset: Dataset) -> Iterator[tuple[str, list[str]]]:
    """Each signal's array, with the group of each of its axes."""
    for path, info in dataset.arrays.items():
        if leaf(path) == _DATA and info.ndim:
            groups = [join(parent(path), f"axis-{axis}") for axis in range(info.ndim)]
            if all(isinstance(dataset.nodes.get(group), Group) for group in groups):
                yield path, groups


def _linked(dataset: Dataset) -> set[str]:
    """The nodes that a link or a dimension scale refers to by path, and the groups above them."""
    paths = [node.points_to for node in dataset.nodes.values() if isinstance(node, Extra)]
    paths += [path for i in dataset.arrays.values() for axis in i.scales or () for path in axis]
    return {each for path in paths if path for each in (path, *ancestors(path))}


def _with_numbers(group: Node, numbers: dict[str, int]) -> Node:
    """The group with new values for those of these attributes that it has."""
    if not isinstance(group, Group):
        return group
    changed = {
        key: type(old)(number)
        for key, number in numbers.items()
        if isinstance(old := group.attrs.get(key), int | np.integer) and old != number
    }
    return replace(group, attrs={**group.attrs, **changed}) if changed else group


def _moved(path: str, renamed: dict[str, str]) -> str:
    """A node's path once the groups above it, or the node itself, have their new names."""
    steps = (*ancestors(path)[1:], path)
    return "/".join(leaf(renamed.get(step, step)) for step in steps)
