"""HyperSpy: the groups `axis-0`, `axis-1`, ... beside a signal's `data` describe its axes.

To reverse `scan/data (3, 4)`, the groups `scan/axis-0` and `scan/axis-1` trade names, with all that
they hold. A cut moves an axis's `offset` and stretches its `scale`, and the group of an axis that
an integer drops goes with it. A warning names the groups that cannot follow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn, listing
from tpose.core.geometry import Sampling
from tpose.core.model import Dataset, Extra, Group, Node, ancestors, join, leaf, parent
from tpose.core.relations import Link, Relations
from tpose.metadata.entries import entries
from tpose.metadata.protocol import AxisMaps, Change, Convention

_DATA = "data"
_VALUES = "axis"  # of an axis that is not uniform, as an array or an attribute
_PLACE = "index_in_array"  # older versions repeat the group's number in this attribute


class HyperSpy(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        if not (signals := dict(_signals(dataset))):
            return dataset
        arrays, owners = dataset.arrays, {g: data for data, own in signals.items() for g in own}
        links = (
            Link(data, axis, path, is_coordinate=True)
            for data, groups in signals.items()
            for axis, path in enumerate(join(group, _VALUES) for group in groups)
            if path in arrays and arrays[path].shape == (arrays[data].shape[axis],)
        )
        needs = (
            (owners[group], path)
            for path in dataset.nodes
            for group in (path, *ancestors(path))
            if group in owners
        )
        listing_axes = frozenset(map(parent, signals))
        return dataset.related(
            Relations(tuple(links), needs=tuple(needs), listing_axes=listing_axes)
        )

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        """The arrays within the group of an axis that an integer drops."""
        linked, dropped = _linked(dataset), set[str]()
        for data, groups in _signals(dataset):
            if _can_follow(axis_maps[data], groups, linked):
                dropped.update(
                    g for axis, g in enumerate(groups) if axis not in axis_maps[data].sources
                )
        if dropped:
            warn(f"left out, since their axes are dropped: {listing(sorted(dropped))}.")
        return {path for path in dataset.arrays if dropped.intersection(ancestors(path))}

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups or not (signals := list(_signals(change.source))):
            return target
        linked, dropped = _linked(change.source), set[str]()
        renamed: dict[str, str] = {}
        updated: dict[str, Node] = {}
        for data, groups in signals:
            axis_map, shape = change.axis_maps[data], change.source.arrays[data].shape
            if not _can_follow(axis_map, groups, linked):
                if axis_map.changes:
                    change.warn(f"{listing(groups)}: left as they are for the source's axes.")
                    for group in groups:
                        change.settle(group, [None])
                continue
            for axis, (group, taken) in enumerate(
                zip(groups, axis_map.positions(shape), strict=True)
            ):
                change.settle(group, [None])
                if axis not in axis_map.sources:
                    dropped.add(group)
                    continue
                node, place = target.nodes[group], axis_map.sources.index(axis)
                assert isinstance(node, Group)
                # The length also differs from the recorded size after `--concat`.
                attrs = _numbers(node, {_PLACE: place, "size": len(taken)})
                if taken != range(shape[axis]):
                    attrs |= _calibration(group, node, shape[axis], taken, change.warn)
                updated[group] = replace(node, attrs={**node.attrs, **attrs})
                renamed[group] = groups[place]
        change.paths.update({old: _moved(new, renamed) for old, new in change.paths.items()})
        nodes = target.updated(updated).nodes
        kept = (path for path in nodes if not dropped.intersection((path, *ancestors(path))))
        return replace(target, nodes={_moved(path, renamed): nodes[path] for path in kept})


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


def _can_follow(axis_map: AxisMap, groups: list[str], linked: set[str]) -> bool:
    """Whether each axis of the result has a group, and the groups are free to take new names."""
    return None not in axis_map.sources and not (axis_map.moves and linked.intersection(groups))


def _numbers(group: Group, numbers: dict[str, int]) -> dict[str, Any]:
    """New values for those of these attributes that the group has."""
    return {
        key: type(old)(number)
        for key, number in numbers.items()
        if isinstance(old := group.attrs.get(key), int | np.integer) and old != number
    }


def _calibration(path: str, group: Group, length: int, taken: range, warn: Warn) -> dict[str, Any]:
    """The attributes that place the positions of a cut axis."""
    offset, scale, values = (group.attrs.get(key) for key in ("offset", "scale", _VALUES))
    if "expression" in group.attrs:
        warn(f"{path} gives its axis by an expression, which is left as it is in the source.")
    elif isinstance(offset, Real) and isinstance(scale, Real):
        new = Sampling(float(scale), origin=float(offset)).taken(taken)
        return {"offset": np.float64(new.origin), "scale": np.float64(new.step)}
    elif (found := entries(values)) and not found.delimited and len(found.items) == length:
        return {_VALUES: found.spell([found.items[position] for position in taken])}
    return {}


def _moved(path: str, renamed: dict[str, str]) -> str:
    """A node's path once the groups above it, or the node itself, have their new names."""
    steps = (*ancestors(path)[1:], path)
    return "/".join(leaf(renamed.get(step, step)) for step in steps)
