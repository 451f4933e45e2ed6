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
| `DimensionNames = "time,lon,lat"`     | NASA's rainfall products                        |
| `dims`, `DIMENSION_LABELS`, and so on | copies of what a format or library calls names  |

A cut multiplies a voxel size by its step, and moves an origin to the first position that is taken.
A flip makes the scale of a `transform` negative. The other lists know no negative sizes, so they
keep their sizes and lose an `offset`, unless that is 0 along the flipped axis.

An attribute that cannot follow a split, a merge or a list is left out by name. One that does not
have the expected form, or that contradicts the array, is left to the warning of unknown metadata.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Node, join, parent, resolve
from tpose.core.positions import Binned, Positions, stride_of
from tpose.core.relations import Link, Relations
from tpose.core.renaming import Renaming
from tpose.metadata.entries import Entries, entries, from_json
from tpose.metadata.imaging import ListedName
from tpose.metadata.protocol import Change, Convention

_NAMES = ("axes", "axis_names", "dims", "dimension_names", "dimension_labels", "DimensionNames")
_NAMES_OF_FORMATS = ("DIMENSION_LABELS", "_ARRAY_DIMENSIONS")
_TAGS = "axistags"
_FIJI_SIZES = "element_size_um"
# The entry that an added axis gets, by attribute. These may leave out the channel axes.
_SIZES = {"resolution": 1, "voxel_size": 1}
_BESIDE_SIZES = {"offset": 0, "units": "", "types": "", "dimension_units": ""}
_TRANSFORM = {"scale": 1, "translate": 0, "units": ""}
_QUANTITY = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}(?:e[-+]?[0-9]{1,2})?)? ?([^\W\d]*)")
# Gives an entry's value after a cut, from the entry, the positions taken and its place in its list.
_Cut = Callable[[Any, Positions, int], Any]
_CHANNEL_MARK = "^"  # funlib's, as in c^
_NAME = re.compile(r"[^\W\d][\w^./ -]*|\.")


class AxisAttributes(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        """`axes = "theta:y:x"` names the axes, and the coordinates that lie beside the array."""
        arrays, links, named = dataset.arrays, [], dict[str, Node]()
        for path, info in arrays.items():
            if info.attrs and not any(info.names) and (names := _axis_names(info)):
                named[path] = replace(info, names=names, named_by_user=True)
            found = entries(info.attrs["axes"]) if "axes" in info.attrs else None
            for axis, name in enumerate(found.items if found and _labels(found, info.ndim) else ()):
                other = resolve(dataset, join(parent(path), str(name)))
                if other != path and other in arrays and arrays[other].shape == (info.shape[axis],):
                    links.append(Link(path, axis, other, is_coordinate=True))
        dataset = dataset.updated(named)
        holders = [p for p, info in arrays.items() if not info.attrs.keys().isdisjoint(_NAMES)]
        own = Relations(tuple(links), references=tuple((path, _rewritten) for path in holders))
        return dataset.related(own) if holders else dataset

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, info, axis_map in change.changed():
            attrs = {k: v for k, v in info.attrs.items() if (path, k) not in change.settled}
            if attrs and (followed := _followed(attrs, info, axis_map)):
                change.settle(path, followed)
                array = target.arrays[change.paths[path]]
                lost = [key for key, value in followed.items() if value is None]
                changed[change.paths[path]] = array.with_attrs(followed)
                if lost:
                    change.warn(
                        f"these attributes of {path or 'the array'} cannot follow its axes, and "
                        f"are left out: {listing(lost)}."
                    )
        target = target.updated(changed)
        return target if change.format.keeps_geometry else _without_listed_names(target)


def _without_listed_names(target: Dataset) -> Dataset:
    """The attributes have the names, so the target does not record them a second time."""
    changed: dict[str, Node] = {}
    for path, info in target.arrays.items():
        if any(isinstance(name, ListedName) for name in info.names):
            names = tuple(None if isinstance(name, ListedName) else name for name in info.names)
            changed[path] = replace(info, names=names)
    return target.updated(changed)


def _rewritten(renaming: Renaming, path: str) -> dict[str, Any]:
    """The lists of names that change, since an axis or the coordinate beside it is renamed."""
    attrs, changes = renaming.dataset.attrs_of(path), {}
    for key in attrs.keys() & set(_NAMES):
        if (found := entries(attrs[key])) and all(isinstance(name, str) for name in found.items):
            names = [
                renaming.axes.get(name) or renaming.within(parent(path), name) or name
                for name in found.items
            ]
            if names != found.items:
                changes[key] = found.spell(names)
    return changes


@frozen
class _Axes:
    """One array's axes. `labels` are their names, from the format or else from an attribute."""

    axis_map: AxisMap
    labels: Sequence[str]
    taken: tuple[Positions, ...]

    @property
    def rank(self) -> int:
        return len(self.taken)

    def neutral(self, entry: Any) -> list[Any]:
        """An entry for each new axis of the target. Nothing is known of a split or merged one."""
        stored = self.axis_map.part_sources
        is_new = (
            all(stored[part] is None for part in parts) for parts in self.axis_map.target_parts
        )
        return [entry if new else None for new in is_new]

    def whole(self, found: Entries, new: Sequence[Any], cut: _Cut | None = None) -> Any:
        """A list for all axes in the new order. `new` has an entry for each axis of the target."""
        if (
            len(found.items) != self.rank
            or (old := self._cut(found, range(self.rank), cut)) is None
        ):
            return None
        places = list(zip(self.axis_map.sources, new, strict=True))
        if any(axis is None and entry is None for axis, entry in places):
            return None
        return found.spell([entry if axis is None else old[axis] for axis, entry in places])

    def partial(
        self, found: Entries, covered: Sequence[int], new: Any = None, cut: _Cut | None = None
    ) -> Any:
        """A list for the `covered` axes alone. Added axes get an entry only if `new` is given."""
        if len(found.items) != len(covered) or set(covered) & set(self.axis_map.regrouped_axes):
            return None
        if (old := self._cut(found, covered, cut)) is None:
            return None
        places = zip(self.axis_map.sources, self.neutral(new), strict=True)
        items = (old.get(axis) if axis is not None else entry for axis, entry in places)
        kept = (axis in old for axis in self.axis_map.sources)
        return found.spell([i for i, own in zip(items, kept, strict=True) if own or i is not None])

    def _cut(self, found: Entries, axes: Sequence[int], cut: _Cut | None) -> dict[int, Any] | None:
        """The entry of each of these axes after the selection; None if one is not understood."""
        items = dict(zip(axes, found.items, strict=True))
        for number, axis in enumerate(axes):
            if cut and stride_of(self.taken[axis]) != (0, 1):
                items[axis] = cut(items[axis], self.taken[axis], number)
                if items[axis] is None and found.items[number] is not None:
                    return None
        return items


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _stretched(size: Any, taken: Positions, _number: int = 0) -> Any:
    """A voxel size, which may be text such as "4 nm", times the step."""
    if (stride := stride_of(taken)) is None:  # only an axis that has no size keeps its entry
        return None if size else size
    if _is_number(size):
        return size * abs(stride.step)
    if abs(stride.step) == 1 or not size:
        return size
    if not (isinstance(size, str) and (found := _QUANTITY.fullmatch(size))):
        return None
    return f"{float(found[1] or 1) * abs(stride.step):.15g} {found[2]}".strip()


def _directed(size: Any, taken: Positions, _number: int) -> Any:
    """A scale, whose sign is the direction of its axis."""
    stride = stride_of(taken)
    return size * stride.step if stride and _is_number(size) else _stretched(size, taken)


def _stretched_tag(tag: Any, taken: Positions, _number: int) -> Any:
    if not isinstance(tag, dict) or not _is_number(tag.get("resolution")):
        return tag
    return {**tag, "resolution": _stretched(tag["resolution"], taken) or 0}  # 0 is unknown


def _shifted_by(sizes: Sequence[Any], *, is_centre: bool = False) -> _Cut:
    """Moves an origin that is in the unit of `sizes`. It is a voxel's corner, or its centre."""

    def shifted(origin: Any, taken: Positions, number: int) -> Any:
        if number >= len(sizes) or not (_is_number(origin) and _is_number(sizes[number])):
            return None
        if (stride := stride_of(taken)) is None:
            return None
        if is_centre:
            return origin + stride.start * sizes[number]
        if stride.step < 0 and origin:
            return None
        lowest = min(stride.start, stride.start + (len(taken) - 1) * stride.step)
        if isinstance(taken, Binned):
            lowest = int(lowest - (abs(stride.step) - abs(stride.step) // taken.size) / 2)
        return origin + lowest * sizes[number]

    return shifted


def _name_lists(attrs: Mapping[str, Any], info: ArrayInfo) -> dict[str, Entries] | None:
    """The attributes with a name for each axis, or None if their order is in doubt."""
    lists = {key: entries(attrs[key]) for key in (*_NAMES, *_NAMES_OF_FORMATS) if key in attrs}
    lists |= {key: _inner(attrs[key], "axes") for key in (_TAGS, "transform") if key in attrs}
    named = {key: found for key, found in lists.items() if found and _labels(found, info.ndim)}
    orders = _orders(named, info)
    if any(one != other and sorted(one) == sorted(other) for one in orders for other in orders):
        return None  # some count from the fastest axis, as N5 does, and nothing says which
    if (lengths := _numbers(attrs.get("dimensions"))) and lengths.items != list(info.shape):
        return None  # N5's own lengths show that the other lists count from the fastest axis too
    return named


def _orders(named: Mapping[str, Entries], info: ArrayInfo) -> list[list[str]]:
    orders = [_labels(found, info.ndim) for found in named.values()]
    return [*orders, [str(name).lower() for name in info.names]] if all(info.names) else orders


def _axis_names(info: ArrayInfo) -> tuple[ListedName, ...]:
    """Names by which options can refer to the axes. A pattern may still give them others."""
    named = _name_lists(info.attrs, info)
    labels = _orders(named, info)[0] if named else []
    is_sound = len(set(labels)) == len(labels) and all(map(str.isidentifier, labels))
    return tuple(map(ListedName, labels)) if is_sound else ()


def _followed(attrs: Mapping[str, Any], info: ArrayInfo, axis_map: AxisMap) -> dict[str, Any]:
    """The new value of each attribute that is understood, or None where it cannot follow."""
    if (named := _name_lists(attrs, info)) is None:
        return {}
    orders = _orders(named, info)
    axes = _Axes(axis_map, orders[0] if orders else (), axis_map.positions(info.shape))
    new = {key: _names(found, axes) for key, found in named.items()}
    if "transform" in named:
        new["transform"] = _transform(attrs["transform"], new["transform"], axes)
    if (found := entries(attrs.get("dims"))) and found.items == list(info.shape):
        new["dims"] = found.spell(axis_map.target_shape(info.shape))
    # Where some axes have no entry, `voxel_sizes.py` works out which.
    if (found := _numbers(attrs.get(_FIJI_SIZES))) and len(found.items) == info.ndim:
        new[_FIJI_SIZES] = axes.partial(found, range(info.ndim), cut=_stretched)
    new |= _geometry(attrs, axes, has_names=new.get("axis_names") is not None)

    def is_understood(key: str) -> bool:
        found = _numbers(attrs[key])
        covered = _space_axes(axes, len(found.items)) if found else ()
        return key in named or bool(found and covered and len(found.items) == len(covered))

    return {key: value for key, value in new.items() if value is not None or is_understood(key)}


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
    are_names = all(isinstance(item, str) for item in found.items)
    case = str.lower if are_names and "".join(found.items).islower() else str
    new = [case(name) if name and are_names else None for name in axes.axis_map.names]
    return axes.whole(found, new, _stretched_tag)


def _transform(before: Any, with_new_axes: Any, axes: _Axes) -> Any:
    """COSEM's object, in which every list has an entry for each of its `axes`."""
    value, parts = with_new_axes, from_json(before)
    scale = parts.get("scale")
    shifted = _shifted_by(scale if isinstance(scale, list) else (), is_centre=True)
    cuts = {"scale": _directed, "translate": shifted}
    for key, part in parts.items():
        if value is not None and key != "axes" and isinstance(part, list):
            found = _inner(value, key)
            value = (
                axes.whole(found, axes.neutral(_TRANSFORM.get(key)), cuts.get(key))
                if found
                else None
            )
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
    sizes = next((found.items for key in _SIZES if (found := lists[key])), [])
    cuts: dict[str, _Cut] = dict.fromkeys((*_SIZES, "dimension_units"), _stretched)
    offsets = lists.get("offset")
    cuts["offset"] = _shifted_by(sizes if offsets and len(offsets.items) == len(sizes) else ())
    return {
        key: _physical(found, axes, neutral[key], cuts.get(key), has_names=has_names)
        for key, found in lists.items()
        if found and not found.delimited
    }


def _physical(
    found: Entries, axes: _Axes, neutral: Any, cut: _Cut | None, *, has_names: bool
) -> Any:
    """A list that may leave out the channel axes. Unless names mark those, they come first."""
    count = len(found.items)
    if count == axes.rank:
        return axes.whole(found, axes.neutral(neutral), cut)
    if has_names and any(_CHANNEL_MARK in label for label in axes.labels):
        unmarked = [axis for axis, label in enumerate(axes.labels) if _CHANNEL_MARK not in label]
        return axes.partial(found, unmarked, neutral, cut)
    last = range(axes.rank - count, axes.rank)
    is_covered = [axis in last for axis in axes.axis_map.sources]
    still_last = 0 < count < axes.rank and is_covered == sorted(is_covered)
    return axes.partial(found, last, cut=cut) if still_last else None
