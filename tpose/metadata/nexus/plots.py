"""Reads the NXdata groups of a NeXus file: each has a signal, and fields that give it axes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Group, join, leaf, parent, resolve

INDICES = "_indices"  # ends the attribute that lists the signal's axes which a field spans
_ERRORS = "_errors"  # ends the name of a field's uncertainties
# These end the names of fields without which a field's values would be misread.
CORRECTIONS = ("_scaling_factor", "_offset", "_weights", "_mask")
AUXILIARY = "auxiliary_signals"
NO_AXIS = "."


@frozen
class Plot:
    """An NXdata group whose signal is in the dataset."""

    dataset: Dataset
    name: str
    group: Group
    signal: str  # its name in the group

    def path(self, field: str) -> str:
        """Where a field is stored. It is often a link to another group."""
        return resolve(self.dataset, join(self.name, field))

    @property
    def info(self) -> ArrayInfo:
        """The signal."""
        return self.dataset.arrays[self.path(self.signal)]

    @property
    def axes(self) -> list[str]:
        """The default coordinate of each axis of the signal."""
        return words(self.group.attrs.get("axes"))

    @property
    def indices(self) -> dict[str, Any]:
        """By field, the axes of the signal that it is declared to span."""
        attrs = self.group.attrs
        return {key.removesuffix(INDICES): attrs[key] for key in attrs if key.endswith(INDICES)}

    @property
    def signal_fields(self) -> list[str]:
        """The signal, and the fields that may have a value for each of its values."""
        signals = [self.signal, *words(self.group.attrs.get(AUXILIARY))]
        fields = [each for signal in signals for each in self._with_companions(signal)]
        return [*fields, "errors", "scaling_factor", "offset"]

    def _with_companions(self, field: str) -> list[str]:
        """A field's name, and the names that its errors and corrections would have."""
        info = self.dataset.arrays.get(self.path(field))
        named = words(info.attrs.get("uncertainties")) if info else []
        return [field, *named, *(field + suffix for suffix in (_ERRORS, *CORRECTIONS))]

    def families(self) -> Iterator[tuple[str, list[str]]]:
        """The signal and each axis field, with the paths of all that must have its shape."""
        families = {"signal": self.signal_fields}
        for field in (*self.axes, *self.indices):
            families[f"field {field}"] = self._with_companions(field)
        arrays = self.dataset.arrays
        for title, fields in families.items():
            paths = list(map(self.path, fields))
            if head := arrays.get(paths[0]):
                yield title, [p for p in paths if p in arrays and arrays[p].shape == head.shape]

    def spans(self) -> dict[str, list[int]]:
        """By axis field, the axes of the signal that its own axes lie along."""
        rank, found = self.info.ndim, dict[str, list[int]]()
        for axis, field in enumerate(self.axes[:rank]):
            found.setdefault(field, []).append(axis)
        for field, value in self.indices.items():
            if (numbers := axis_numbers(value, rank)) is not None:
                found[field] = numbers.ravel().tolist()
        return {
            field: axes
            for field, axes in (found or self._numbered_fields()).items()
            if (info := self.dataset.arrays.get(self.path(field))) and info.ndim == len(axes)
            if field not in (NO_AXIS, self.signal)
        }

    def _numbered_fields(self) -> dict[str, list[int]]:
        """The signal's axis for each field that is marked in the old way, as in `axis=1`.

        1 means the fastest axis, but some writers mean the first, so the field's length decides.
        """
        shape, found = self.info.shape, {}
        for name in (path for path in self.dataset.nodes if path and parent(path) == self.name):
            info = self.dataset.arrays.get(resolve(self.dataset, name))
            marks = list(map(str, np.ravel(info.attrs.get("axis", ())))) if info else []
            if info and info.ndim == 1 and marks in ([str(n + 1)] for n in range(len(shape))):
                either = (len(shape) - int(marks[0]), int(marks[0]) - 1)
                fitting = [axis for axis in either if info.shape[0] - shape[axis] in (0, 1)]
                found[leaf(name)] = fitting[:1]
        return found

    def shaped_like(self, field: str) -> list[str]:
        """The paths of an axis field, and of those of its companions that have its shape."""
        arrays, paths = self.dataset.arrays, list(map(self.path, self._with_companions(field)))
        return [p for p in paths if p in arrays and arrays[p].shape == arrays[paths[0]].shape]

    def has_edges(self, field: str, axes: list[int]) -> bool:
        """Whether a field gives the edges of bins: one value more than the signal along an axis."""
        lengths = zip(self.dataset.arrays[self.path(field)].shape, axes, strict=True)
        extra = {length - self.info.shape[axis] for length, axis in lengths}
        return 1 in extra and extra <= {0, 1}


def axis_numbers(value: Any, rank: int) -> Array | None:
    """An attribute as axis numbers of the signal, or None. Some writers store them as text."""
    if texts := words(value):
        if not all(re.fullmatch("[0-9]{1,3}", word) for word in texts):
            return None
        value = [int(word) for word in texts]
    numbers = np.array(value)
    valid = numbers.dtype.kind in "iu" and all(0 <= axis < rank for axis in numbers.flat)
    return numbers if valid else None


def words(value: Any) -> list[str]:
    """The entries of a list, or of one string in which older writers join them."""
    listed = re.split("[:,]", value.strip("[]")) if isinstance(value, str) else value
    return [str(word).strip() for word in listed] if isinstance(listed, list) else []


def plot_groups(dataset: Dataset) -> dict[str, Group]:
    """Every NXdata group, with a signal or without."""
    return {
        name: node
        for name, node in dataset.nodes.items()
        if isinstance(node, Group) and words(node.attrs.get("NX_class")) == ["NXdata"]
    }


def plots(dataset: Dataset) -> Iterator[Plot]:
    """The NXdata groups whose signal is in the dataset."""
    groups = plot_groups(dataset)
    fields = (name for name in dataset.nodes if name and parent(name) in groups)
    marked = {parent(name): leaf(name) for name in fields if _is_marked_signal(dataset, name)}
    for name, group in groups.items():
        named = words(group.attrs.get("signal"))
        signal = named[0] if named else marked.get(name)
        if signal and resolve(dataset, join(name, signal)) in dataset.arrays:
            yield Plot(dataset, name, group, signal)


def _is_marked_signal(dataset: Dataset, name: str) -> bool:
    """Whether a field has `signal=1`, as a number or as text, which older files use."""
    info = dataset.arrays.get(resolve(dataset, name))
    return info is not None and list(map(str, np.ravel(info.attrs.get("signal", 0)))) == ["1"]
