"""HyperSpy: the groups `axis-0`, `axis-1`, ... beside a signal's `data` describe its axes.

To reverse `scan/data (3, 4)`, the groups `scan/axis-0` and `scan/axis-1` trade names, with all that
they hold. A cut moves an axis's `offset` and stretches its `scale`, and the group of an axis that
an integer drops goes with it. HyperSpy needs a group for each axis, so a new axis gets a plain one.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from tpose.axes.names import axis_label
from tpose.core.errors import UsageError, Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import (
    Dataset,
    Extra,
    Group,
    Node,
    ancestors,
    join,
    leaf,
    parent,
)
from tpose.core.options import EXCLUDE
from tpose.core.placement import Sampling
from tpose.core.positions import Positions, coordinates_at, stride_of
from tpose.core.relations import Link, Relations
from tpose.metadata.entries import entries
from tpose.metadata.protocol import AxisMaps, Change, Convention

_DATA = "data"
_VALUES = "axis"  # of an axis that is not uniform, as an array or an attribute
_ARGUMENT = "x"  # the evenly spaced axis that an `expression` is a function of
_MOST_VALUES = 8000  # of float64 in an attribute, which HDF5 limits to 64 KiB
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
        """The arrays within the group of an axis that is dropped, split or merged."""
        dropped = {
            group
            for data, groups in _signals(dataset)
            for axis, group in enumerate(groups)
            if axis not in axis_maps[data].sources
        }
        if dropped:
            warn(f"left out, as their axes are dropped or regrouped: {listing(sorted(dropped))}.")
        return {path for path in dataset.arrays if dropped.intersection(ancestors(path))}

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups or not (signals := list(_signals(change.source))):
            return target
        linked, dropped = _linked(change.source), set[str]()
        renamed: dict[str, str] = {}
        updated: dict[str, Node] = {}
        added: dict[str, Node] = {}
        for data, groups in signals:
            axis_map, shape = change.axis_maps[data], change.source.arrays[data].shape
            if axis_map.moves and (fixed := linked.intersection(groups)):
                raise _refusal(min(fixed), "is the target of a link", data)
            for place, length in enumerate(axis_map.target_shape(shape)):
                if axis_map.sources[place] is None:
                    plain = {"name": axis_label(axis_map.names, place), "size": length}
                    plain |= {
                        "offset": 0.0,
                        "scale": 1.0,
                        "navigate": place < len(axis_map.names) - 1,
                    }
                    added[_group_of(data, place)] = Group(plain)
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
                    attrs |= _calibration(node, shape[axis], taken, group, data)
                if "expression" in node.attrs and taken != range(shape[axis]):
                    inner = target.nodes.get(join(group, _ARGUMENT))
                    if not (
                        isinstance(inner, Group) and "scale" in inner.attrs and stride_of(taken)
                    ):
                        raise _refusal(group, "gives its axis by an expression", data)
                    own = _calibration(inner, shape[axis], taken, group, data) | _numbers(
                        inner, {"size": len(taken)}
                    )
                    updated[join(group, _ARGUMENT)] = inner.with_attrs(own)
                    change.settle(join(group, _ARGUMENT), [None])
                updated[group] = node.with_attrs(attrs)
                renamed[group] = _group_of(data, place)
        change.paths.update({old: _moved(new, renamed) for old, new in change.paths.items()})
        nodes = target.updated(updated).nodes
        kept = (path for path in nodes if not dropped.intersection((path, *ancestors(path))))
        return replace(target, nodes={_moved(path, renamed): nodes[path] for path in kept} | added)


def _signals(dataset: Dataset) -> Iterator[tuple[str, list[str]]]:
    """Each signal's array, with the group of each of its axes."""
    for path, info in dataset.arrays.items():
        if leaf(path) == _DATA and info.ndim:
            groups = [_group_of(path, axis) for axis in range(info.ndim)]
            if all(isinstance(dataset.nodes.get(group), Group) for group in groups):
                yield path, groups


def _group_of(data: str, axis: int) -> str:
    return join(parent(data), f"axis-{axis}")


def _linked(dataset: Dataset) -> set[str]:
    """The nodes that a link or a dimension scale refers to by path, and the groups above them."""
    paths = [node.points_to for node in dataset.nodes.values() if isinstance(node, Extra)]
    paths += [path for i in dataset.arrays.values() for axis in i.scales or () for path in axis]
    return {each for path in paths if path for each in (path, *ancestors(path))}


def _refusal(group: str, reason: str, data: str) -> UsageError:
    groups = join(parent(data), "axis-*")
    return UsageError(
        f"{group} {reason}, and cannot follow the axes of {data}.",
        f"Leave out the groups of the axes, with {EXCLUDE(groups, quoted=True)}.",
    )


def _numbers(group: Group, numbers: dict[str, int]) -> dict[str, Any]:
    """New values for those of these attributes that the group has."""
    return {
        key: type(old)(number)
        for key, number in numbers.items()
        if isinstance(old := group.attrs.get(key), int | np.integer) and old != number
    }


def _calibration(
    group: Group, length: int, taken: Positions, path: str, data: str
) -> dict[str, Any]:
    """The attributes that place the positions of a cut axis. The value None removes one."""
    offset, scale, values = (group.attrs.get(key) for key in ("offset", "scale", _VALUES))
    if "expression" in group.attrs:
        return {}
    if isinstance(offset, Real) and isinstance(scale, Real):
        if new := Sampling(float(scale), origin=float(offset)).taken(taken):
            return {"offset": np.float64(new.origin), "scale": np.float64(new.step)}
        listed = coordinates_at((float(offset) + np.arange(length) * float(scale)).tolist(), taken)
        if len(taken) > _MOST_VALUES:
            raise _refusal(path, f"would have to list more than {_MOST_VALUES} values", data)
        kind = {"_type": "DataAxis"} if "_type" in group.attrs else {}
        return {"offset": None, "scale": None, "size": None, _VALUES: np.array(listed), **kind}
    if (found := entries(values)) and not found.delimited and len(found.items) == length:
        if (listed := coordinates_at(found.items, taken)) is None:
            raise _refusal(path, "names each of its positions", data)
        return {_VALUES: found.spell(listed)}
    return {}


def _moved(path: str, renamed: dict[str, str]) -> str:
    """A node's path once the groups above it, or the node itself, have their new names."""
    steps = (*ancestors(path)[1:], path)
    return "/".join(leaf(renamed.get(step, step)) for step in steps)
