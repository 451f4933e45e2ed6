"""NeXus: an NXdata group's `axes`, `*_indices` and companions follow its signal."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.errors import UsageError
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, join, leaf, parent
from tpose.datasets.conventions.protocol import AxisMaps, Change, Convention
from tpose.datasets.links import resolve
from tpose.formats.base import Warn

_INDICES = "_indices"  # ends the attribute that lists the signal's axes which a field spans
_ERRORS = "_errors"  # ends the name of a field's uncertainties
# These end the names of fields without which a field's values would be misread.
_CORRECTIONS = ("_scaling_factor", "_offset", "_weights", "_mask")
_AUXILIARY = "auxiliary_signals"
_NO_AXIS = "."


@dataclass(frozen=True)
class _Plot:
    """An NXdata group whose signal is in the dataset."""

    dataset: Dataset
    name: str
    group: Group
    signal: str  # its name in the group

    def path(self, field: str) -> str:
        """Where a field is stored, which is often elsewhere."""
        return resolve(self.dataset, join(self.name, field))

    @property
    def info(self) -> ArrayInfo:
        """The signal."""
        return self.dataset.arrays[self.path(self.signal)]

    @property
    def axes(self) -> list[str]:
        """The default coordinate of each axis of the signal."""
        return _words(self.group.attrs.get("axes"))

    @property
    def indices(self) -> dict[str, Any]:
        """By field, the axes of the signal that it is declared to span."""
        attrs = self.group.attrs
        return {key.removesuffix(_INDICES): attrs[key] for key in attrs if key.endswith(_INDICES)}

    @property
    def signal_fields(self) -> list[str]:
        """The signal, and the fields that may have a value for each of its values."""
        signals = [self.signal, *_words(self.group.attrs.get(_AUXILIARY))]
        fields = [each for signal in signals for each in self._with_attendants(signal)]
        return [*fields, "errors", "scaling_factor", "offset"]

    def _with_attendants(self, field: str) -> list[str]:
        info = self.dataset.arrays.get(self.path(field))
        named = _words(info.attrs.get("uncertainties")) if info else []
        return [field, *named, *(field + suffix for suffix in (_ERRORS, *_CORRECTIONS))]

    def families(self) -> Iterator[tuple[str, list[str]]]:
        """The signal and each axis field, with the paths of all that must have its shape."""
        families = {"signal": self.signal_fields}
        for field in (*self.axes, *self.indices):
            families[f"field {field}"] = self._with_attendants(field)
        arrays = self.dataset.arrays
        for title, fields in families.items():
            paths = list(map(self.path, fields))
            if head := arrays.get(paths[0]):
                yield title, [p for p in paths if p in arrays and arrays[p].shape == head.shape]


class NeXus(Convention):
    def needed(self, dataset: Dataset, paths: set[str]) -> set[str]:
        """The axis fields and the corrections of the plots whose signal is among `paths`."""
        found: set[str] = set()
        for plot in _plots(dataset):
            if plot.path(plot.signal) in paths:
                fields = [plot.signal, *plot.axes, *plot.indices]
                corrections = [field + suffix for field in fields for suffix in _CORRECTIONS]
                found.update(map(plot.path, [*fields, *corrections, "scaling_factor", "offset"]))
        return found & dataset.arrays.keys()

    def with_companions(self, dataset: Dataset, hows: AxisMaps, ruled: Container[str]) -> AxisMaps:
        """Arrays that must have the shape of a signal, or of an axis field, take its order."""
        result = dict(hows)
        for plot in _plots(dataset):
            for title, paths in plot.families():
                moved = {
                    path: result[path] for path in paths if path in result and result[path].moves
                }
                if not moved:
                    continue
                if len({how.permutation for how in moved.values()}) > 1:
                    raise UsageError(
                        f"the {title} of {plot.name} and its companions are given "
                        "different orders.",
                        "Give its order alone; the others follow it.",
                    )
                how = next(iter(moved.values()))
                for path in paths:
                    if path not in moved:
                        result[path] = replace(
                            how, names=how.follow(dataset.arrays[path].names, None)
                        )
        return result

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """The NXdata groups, with attributes that suit the new orders."""
        if not change.keeps_groups:
            return target
        source, hows, warn = change.source, change.hows, change.warn
        changed: dict[str, Node] = {}
        for plot in _plots(source):
            how = hows[plot.path(plot.signal)]
            attrs = _with_present_signals(plot) | _new_indices(plot, hows, warn)
            if how.moves:
                attrs |= _new_lists(plot, how)
                _warn_of_what_stays(plot, warn)
            change.settle(plot.name, (key for key in attrs if _is_standard(key, plot)))
            for field in (*plot.axes, *plot.indices):
                change.settle(join(plot.name, field), [None])
            changed[plot.name] = replace(plot.group, attrs=attrs)
        for name in _groups(source).keys() - changed.keys():
            if any(how.moves and parent(field) == name for field, how in hows.items()):
                change.settle(name, getattr(source.nodes[name], "attrs", ()))
                warn(
                    f"the signal of {name} is in another file or left out, so it stays as it is, "
                    "unlike its fields."
                )
        return target.updated(changed)

    def describes_axes(self, group: Dataset) -> bool:
        return "" in _groups(group)


def _is_standard(key: str, plot: _Plot) -> bool:
    """Whether an attribute of the group is NeXus's own, and so is updated or warned of here."""
    own = ("axes", "default_slice", _AUXILIARY, f"{plot.signal}_axes")
    return key in own or key.endswith(_INDICES)


def _with_present_signals(plot: _Plot) -> dict[str, Any]:
    """The group's attributes. Every signal that it lists must exist."""
    attrs = dict(plot.group.attrs)
    listed = _words(attrs.get(_AUXILIARY))
    present = [field for field in listed if join(plot.name, field) in plot.dataset.nodes]
    if present != listed:
        attrs[_AUXILIARY] = present
        if not present:
            del attrs[_AUXILIARY]
    return attrs


def _warn_of_what_stays(plot: _Plot, warn: Warn) -> None:
    if _names_axes_on_fields(plot):
        warn(f"{plot.name} names its axes in NeXus's old way, on its fields; that is not updated.")
    if len(plot.axes) > plot.info.ndim:
        warn(f"axes of {plot.name} has more entries than the signal has axes, and is not updated.")
    if f"{plot.signal}_axes" in plot.group.attrs:
        warn(f"{plot.name} names its axes in {plot.signal}_axes, which is not updated.")
    for path in map(plot.path, plot.signal_fields):
        if isinstance(node := plot.dataset.nodes.get(path), Extra):
            warn(f"the {node.kind} {path} stays as it is, unlike the signal that it belongs to.")


def _new_lists(plot: _Plot, how: AxisMap) -> dict[str, Any]:
    """The attributes that have one entry for each axis of the signal."""
    lists, axes, rank = dict[str, Any](), plot.axes, plot.info.ndim
    if 0 < len(axes) <= rank:
        lists["axes"] = list(how.follow(axes + [_NO_AXIS] * (rank - len(axes)), _NO_AXIS))
    chosen = plot.group.attrs.get("default_slice", ())
    if rank and np.shape(chosen) == (rank,):
        entries = np.asarray(chosen).tolist()
        start = "0" if isinstance(entries[0], str) else 0
        lists["default_slice"] = list(how.follow(entries, start))
    return lists


def _new_indices(plot: _Plot, hows: AxisMaps, warn: Warn) -> dict[str, Any]:
    """The `*_indices` attributes that change. A field may have an order of its own."""
    how, rank, axes = hows[plot.path(plot.signal)], plot.info.ndim, plot.axes
    place = how.permutation.axes.index
    # Undeclared, they are a field's places in `axes`, which cannot say in what order it has them.
    implied = {
        field: [axis for axis, each in enumerate(axes) if each == field]
        for field in axes
        if field != _NO_AXIS and axes.count(field) > 1
    }
    changed = {}
    for field, value in (implied | plot.indices).items():
        spanned = _axis_numbers(value, rank)
        if spanned is None:
            warn(
                f"{field}{_INDICES} of {plot.name} does not list axes of the signal, "
                "and is left as it is."
            )
            continue
        places = [place(axis) for axis in spanned.flat]
        own = hows.get(plot.path(field))
        if own and len(own.permutation) - own.added == len(places):
            places = list(own.follow(places, place(rank) if how.added else 0))
        if places != spanned.ravel().tolist():
            scalar = not spanned.ndim and len(places) == 1
            changed[field + _INDICES] = np.array(places[0] if scalar else places, spanned.dtype)
    return changed


def _axis_numbers(value: Any, rank: int) -> Array | None:
    """An attribute as axes of the signal, if it is such. Some writers store them as text."""
    if words := _words(value):
        if not all(re.fullmatch("[0-9]{1,3}", word) for word in words):
            return None
        value = [int(word) for word in words]
    numbers = np.array(value)
    valid = numbers.dtype.kind in "iu" and all(0 <= axis < rank for axis in numbers.flat)
    return numbers if valid else None


def _names_axes_on_fields(plot: _Plot) -> bool:
    fields = (info for name, info in plot.dataset.arrays.items() if parent(name) == plot.name)
    return any("axis" in field.attrs for field in fields)


def _words(value: Any) -> list[str]:
    """The entries of a list, or of one string in which older writers join them."""
    listed = re.split("[:,]", value.strip("[]")) if isinstance(value, str) else value
    return [str(word).strip() for word in listed] if isinstance(listed, list) else []


def _groups(dataset: Dataset) -> dict[str, Group]:
    return {
        name: node
        for name, node in dataset.nodes.items()
        if isinstance(node, Group) and _words(node.attrs.get("NX_class")) == ["NXdata"]
    }


def _plots(dataset: Dataset) -> Iterator[_Plot]:
    groups = _groups(dataset)
    fields = (name for name in dataset.nodes if name and parent(name) in groups)
    marked = {parent(name): leaf(name) for name in fields if _is_marked_signal(dataset, name)}
    for name, group in groups.items():
        named = _words(group.attrs.get("signal"))
        signal = named[0] if named else marked.get(name)
        if signal and resolve(dataset, join(name, signal)) in dataset.arrays:
            yield _Plot(dataset, name, group, signal)


def _is_marked_signal(dataset: Dataset, name: str) -> bool:
    """Older files put `signal=1` on the field, as a number or as text."""
    info = dataset.arrays.get(resolve(dataset, name))
    return info is not None and list(map(str, np.ravel(info.attrs.get("signal", 0)))) == ["1"]
