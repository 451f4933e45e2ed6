"""Attributes of an array that are known to have one entry for each axis, in the array's order.

| Attribute                             | Written by                                      |
|---------------------------------------|-------------------------------------------------|
| `axes = "theta:y:x"`                  | Data Exchange, older NeXus                      |
| `axistags`, JSON text                 | VIGRA, ilastik                                  |
| `element_size_um`                     | Fiji, ilastik                                   |
| `resolution`, `offset`                | gunpowder, daisy                                |
| `axes`, `resolution`, `units`         | N5 tools, Neuroglancer                          |
| `voxel_size`, `axis_names`, `units`   | funlib.persistence                              |
| `transform = {"axes": ..., ...}`      | COSEM                                           |
| `dimension_units`                     | for Neuroglancer                                |
| `dims`, `DIMENSION_LABELS`, and so on | copies of what a format or library calls names  |

An attribute that does not have the expected form, or that contradicts the array, is left as it is.
The warning about unknown metadata then names it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpose.axes.axis_map import AxisMap
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.datasets.conventions.entries import Entries, entries, from_json
from tpose.datasets.conventions.protocol import Change, Convention

_NAMES = ("axes", "axis_names", "dims", "dimension_names", "dimension_labels")
_NAMES_OF_FORMATS = ("DIMENSION_LABELS", "_ARRAY_DIMENSIONS")
_TAGS = "axistags"
_FIJI_SIZES = "element_size_um"
# The entry that an added axis gets, by attribute. These may leave out the channel axes.
_SIZES = {"resolution": 1, "voxel_size": 1}
_BESIDE_SIZES = {"offset": 0, "units": "", "types": "", "dimension_units": ""}
_TRANSFORM = {"scale": 1, "translate": 0, "units": ""}
_CHANNEL_MARK = "^"  # funlib's, as in c^
_NAME = re.compile(r"[^\W\d][\w^./ -]*|\.")


class AxisAttributes(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, info, how in change.moved():
            attrs = {k: v for k, v in info.attrs.items() if (path, k) not in change.settled}
            if attrs and (followed := _followed(attrs, info, how)):
                change.settle(path, followed)
                array = target.arrays[change.paths[path]]
                changed[change.paths[path]] = replace(array, attrs={**array.attrs, **followed})
        return target.updated(changed)


@dataclass(frozen=True)
class _Axes:
    """One array's axes. `labels` are their names, from the format or else from an attribute."""

    how: AxisMap
    labels: Sequence[str]

    @property
    def rank(self) -> int:
        return len(self.how.permutation) - self.how.added

    def whole(self, found: Entries, new: Sequence[Any]) -> Any:
        """A list for all axes in the new order. `new` has an entry for each axis of the target."""
        if len(found.items) != self.rank:
            return None
        places = zip(self.how.permutation, new, strict=True)
        items = [found.items[axis] if axis < self.rank else added for axis, added in places]
        complete = all(
            new[n] is not None for n, a in enumerate(self.how.permutation) if a >= self.rank
        )
        return found.spell(items) if complete else None

    def partial(self, found: Entries, covered: Sequence[int], new: Any = None) -> Any:
        """A list for the `covered` axes alone. Added axes get an entry only if `new` is given."""
        if len(found.items) != len(covered):
            return None
        by_axis = dict(zip(covered, found.items, strict=True))
        if new is not None:
            by_axis |= dict.fromkeys(range(self.rank, len(self.how.permutation)), new)
        return found.spell([by_axis[axis] for axis in self.how.permutation if axis in by_axis])


def _followed(attrs: Mapping[str, Any], info: ArrayInfo, how: AxisMap) -> dict[str, Any]:
    """The new value of each attribute that can follow the axes."""
    lists = {key: entries(attrs[key]) for key in (*_NAMES, *_NAMES_OF_FORMATS) if key in attrs}
    lists |= {key: _inner(attrs[key], "axes") for key in (_TAGS, "transform") if key in attrs}
    named = {key: found for key, found in lists.items() if found and _labels(found, info.ndim)}
    orders = [_labels(found, info.ndim) for found in named.values()]
    if all(info.names):
        orders.append([str(name).lower() for name in info.names])
    if any(one != other and sorted(one) == sorted(other) for one in orders for other in orders):
        return {}  # some count from the fastest axis, as N5 does, and nothing says which
    if (lengths := _numbers(attrs.get("dimensions"))) and lengths.items != list(info.shape):
        return {}  # N5's own list of lengths shows that the others count from the fastest axis too
    axes = _Axes(how, orders[0] if orders else ())
    new = {key: _names(found, axes) for key, found in named.items()}
    if "transform" in named:
        new["transform"] = _transform(attrs["transform"], new["transform"], axes)
    if (found := lists.get("dims")) and found.items == list(info.shape):
        new["dims"] = axes.whole(found, [1] * len(how.permutation))
    if found := _numbers(attrs.get(_FIJI_SIZES)):
        new[_FIJI_SIZES] = axes.partial(found, _space_axes(axes, len(found.items)))
    new |= _geometry(attrs, axes, has_names=new.get("axis_names") is not None)
    return {key: value for key, value in new.items() if value is not None}


def _inner(value: Any, key: str) -> Entries | None:
    """The list under `key` in an object, which may be JSON text."""
    parsed = from_json(value)
    if not isinstance(parsed, dict) or not isinstance(parsed.get(key), list):
        return None

    def spell(items: Sequence[Any]) -> Any:
        result = {**parsed, key: list(items)}
        return json.dumps(result, indent=2) if isinstance(value, str) else result

    return Entries(parsed[key], spell)


def _labels(found: Entries, rank: int) -> list[str]:
    """The names in lower case, or nothing unless there is a name for each axis."""
    names: list[Any] = [
        item.get("key", item.get("name")) if isinstance(item, dict) else item
        for item in found.items
    ]
    if len(names) != rank or not all(isinstance(name, str) for name in names):
        return []
    if found.delimited and not all(map(_NAME.fullmatch, names)):
        return []
    letters = found.delimited and found.spell(["ab"]) is None
    if letters and not set("".join(names).lower()) <= set("xyztcnhwdsbqijk"):
        return []  # a word such as "lat" that happens to have a letter for each axis
    return [name.lower() for name in names]


def _names(found: Entries, axes: _Axes) -> Any:
    """An added axis needs a name, and cannot be described as fully as an object describes one."""
    plain = all(isinstance(item, str) for item in found.items)
    case = str.lower if plain and "".join(found.items).islower() else str
    return axes.whole(found, [case(name) if name and plain else None for name in axes.how.names])


def _transform(before: Any, with_new_axes: Any, axes: _Axes) -> Any:
    """COSEM's object, in which every list has an entry for each of its `axes`."""
    value = with_new_axes
    for key, part in from_json(before).items():
        if value is not None and key != "axes" and isinstance(part, list):
            found = _inner(value, key)
            value = found and axes.whole(found, [_TRANSFORM.get(key)] * len(axes.how.permutation))
    return value


def _numbers(value: Any) -> Entries | None:
    found = entries(value)
    return found if found and all(isinstance(n, int | float) for n in found.items) else None


def _space_axes(axes: _Axes, count: int) -> Sequence[int]:
    if count == axes.rank:
        return range(count)
    return [axis for axis, label in enumerate(axes.labels) if label in ("z", "y", "x")]


def _geometry(attrs: Mapping[str, Any], axes: _Axes, *, has_names: bool) -> dict[str, Any]:
    """Voxel sizes, and the lists that go with them.

    Alone, an `offset` or a list of `units` may as well belong to the bands or columns of an array.
    """
    lists = {key: _numbers(attrs.get(key)) for key in _SIZES}
    beside = _BESIDE_SIZES if has_names or any(lists.values()) else ("dimension_units",)
    lists |= {key: entries(attrs.get(key)) for key in beside}
    neutral = _SIZES | _BESIDE_SIZES
    return {
        key: _physical(found, axes, neutral[key], has_names=has_names)
        for key, found in lists.items()
        if found and not found.delimited
    }


def _physical(found: Entries, axes: _Axes, neutral: Any, *, has_names: bool) -> Any:
    """A list that may leave out the channel axes. Unless names mark those, they come first."""
    count, order = len(found.items), axes.how.permutation.axes
    if count == axes.rank:
        return axes.whole(found, [neutral] * len(order))
    if has_names and any(_CHANNEL_MARK in label for label in axes.labels):
        unmarked = [axis for axis, label in enumerate(axes.labels) if _CHANNEL_MARK not in label]
        return axes.partial(found, unmarked, neutral)
    last = range(axes.rank - count, axes.rank)
    return axes.partial(found, last) if count and set(order[-count:]) == set(last) else None
