"""Finds the axes of different arrays that are one and the same, so that they are cut together.

`temperature (time, lat)` shares its first axis with `time (time,)` by name, with a dimension scale
by attachment, and with a NeXus axis field by the attributes of their group.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property

from tpose.axes.names import match_name
from tpose.core.model import ArrayInfo, Dataset, leaf

AxisOf = tuple[str, int]
"""The path of an array, and the number of one of its axes."""

_MADE_UP = re.compile(r"(phony_)?dim_[0-9]+(_[0-9]+)?")


def is_unnamed(name: str | None) -> bool:
    """Whether an axis has no name, or one such as `dim_0` that a library has made up for it."""
    return not name or _MADE_UP.fullmatch(name) is not None


def has_names(info: ArrayInfo) -> bool:
    """Whether an array has a string for each position of its first axis, or a row of characters."""
    is_text = info.is_text or info.dtype.kind in "SU" or info.marks.get("vlen") is bytes
    return is_text and (info.ndim == 1 or (info.ndim == 2 and info.dtype == "S1"))


class SharedAxes:
    """Which axes of a dataset go together, and which arrays are their coordinates."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._linked: dict[AxisOf, list[AxisOf]] = {}
        self._coordinates: dict[AxisOf, str] = {}
        self._describers = dataset.relations.coordinates
        self._matches: dict[str, str | None] = {}
        self._named: dict[tuple[str, int], list[AxisOf]] = {}
        self._found: dict[AxisOf, list[AxisOf]] = {}
        for path, info in dataset.arrays.items():
            for axis, name in enumerate(info.names):
                if name and not is_unnamed(name):
                    self._named.setdefault((name, info.shape[axis]), []).append((path, axis))
        links = [link for link in dataset.relations.links if link.along is None]
        leaders = {link.array for link in links if not link.is_coordinate}
        self._companions = {link.companion for link in links} - leaders
        for link in links:
            one, other = (link.array, link.axis), (link.companion, link.companion_axis)
            self._linked.setdefault(one, []).append(other)
            self._linked.setdefault(other, []).append(one)
            if link.is_coordinate:
                self._coordinates.setdefault(one, link.companion)
                self._coordinates.setdefault(other, link.companion)

    def describes(self, path: str) -> bool:
        """Whether an array only describes or accompanies others, and so is cut along with them."""
        return path in self._describers or path in self._companions

    def is_linked(self, axis: AxisOf) -> bool:
        """Whether a convention says that an axis is that of another array."""
        return axis in self._linked

    def same_as(self, axes: Iterable[AxisOf]) -> list[AxisOf]:
        """These axes, and then all that are the same as one of them, the nearest first."""
        found = list(dict.fromkeys(axes))
        seen, names = set(found), set[tuple[str | None, int]]()
        for path, axis in found:  # it grows
            info, more = self._dataset.arrays[path], self._linked.get((path, axis), [])
            if (name := info.names[axis]) and (key := (name, info.shape[axis])) not in names:
                names.add(key)
                more = more + self._named.get(key, [])
            found += [each for each in dict.fromkeys(more) if each not in seen]
            seen.update(more)
        return found

    def coordinate(self, axis: AxisOf) -> str | None:
        """The array of one axis that gives the positions along `axis` their values."""
        if axis in self._coordinates:
            return self._coordinates[axis]
        path = axis[0]
        if self._dataset.arrays[path].is_own_axis(path):
            return path
        if axis not in self._found:
            self._found |= dict.fromkeys(same := self.same_as([axis]), same)
        return next(filter(None, map(self._coordinates.get, self._found[axis])), None)

    def names_along(self, axis: AxisOf) -> list[str]:
        """The arrays of text that label the positions along `axis`, such as `station_name`."""
        arrays = self._dataset.arrays
        paths = (path for path, own in self.same_as([axis]) if own == 0 and has_names(arrays[path]))
        return [path for path in paths if self._is_label(path)]

    def _is_label(self, path: str) -> bool:
        info = self._dataset.arrays[path]
        return path in self._describers or "cf_role" in info.attrs or info.names[0] == leaf(path)

    def coordinates_called(self, typed: str) -> list[str]:
        """The coordinates of one axis that have this name, such as a NeXus field `energy`."""
        if typed not in self._matches:
            self._matches[typed] = match_name(typed, self._by_name)
        return self._by_name.get(self._matches[typed] or "", [])

    def coordinate_names(self) -> list[str]:
        """The names by which `coordinates_called` finds anything."""
        return list(self._by_name)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path, info in self._dataset.arrays.items():
            if (path in self._describers and info.ndim == 1) or (
                has_names(info) and self._is_label(path)
            ):
                found.setdefault(leaf(path), []).append(path)
        return found
