"""Keeps GDAL's `GeoTransform` true when a map is cut, flipped, exchanged or joined.

Beside coordinates, its six numbers are for the axes called x and y, wherever those lie. They go
when they cannot follow, and the coordinates then say it all. Without coordinates they are the
array's placement, and are for the rows and the columns as those lie in the array.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.positions import stride_of
from tpose.metadata.cf import references
from tpose.metadata.maps.crs import Crs
from tpose.metadata.maps.grid import Grid, map_axes, map_rows, named_page
from tpose.metadata.maps.pixels import numbers_of
from tpose.metadata.protocol import Change, JoinedAxes, JoinedMetadata

TRANSFORM = "GeoTransform"
ROWS, COLUMNS = ("y", "lat", "latitude"), ("x", "lon", "longitude")  # their usual names


def mapping_of(dataset: Dataset, path: str) -> str | None:
    """The grid mapping variable of an array."""
    return next(references.named_by(dataset, path, "grid_mapping"), None)


def page_of(info: ArrayInfo) -> tuple[int, int]:
    """The axes of the rows and the columns, in the array's order."""
    return named_page(info) or (info.ndim - 2, info.ndim - 1)


def has_coordinates(dataset: Dataset, path: str) -> bool:
    """Whether the rows or the columns of a map have a coordinate array."""
    page = page_of(dataset.arrays[path])
    found = (own for axis in page for own in references.axis_coordinates(dataset, path, axis))
    return any(own in dataset.arrays for own in found)


def transform_in(attrs: Mapping[str, Any]) -> tuple[float, ...] | None:
    """The six numbers, if the attribute has them."""
    value = attrs.get(TRANSFORM)
    numbers = numbers_of(value.replace(",", " ").split() if isinstance(value, str) else value)
    return tuple(numbers.tolist()) if len(numbers) == 6 else None


def transform_text(numbers: Iterable[float]) -> str:
    """The attribute as GDAL writes it."""
    return " ".join(map(repr, numbers))


def _users(dataset: Dataset) -> dict[str, list[str]]:
    """For each grid mapping that has the numbers, the maps that refer to it."""
    found: dict[str, list[str]] = {}
    for holder, info in dataset.arrays.items():
        if info.ndim > 1 and "grid_mapping" in info.attrs:
            for path in references.named_by(dataset, holder, "grid_mapping"):
                if transform_in(dataset.arrays[path].attrs):
                    found.setdefault(path, []).append(holder)
    return found


def _with_transform(info: ArrayInfo, numbers: tuple[float, ...] | None) -> ArrayInfo:
    old, attrs = info.attrs.get(TRANSFORM, ""), dict(info.attrs)
    if numbers is None:
        attrs.pop(TRANSFORM, None)
    elif numbers != transform_in(attrs):
        as_numbers = np.array(numbers) if isinstance(old, np.ndarray) else list(numbers)
        attrs[TRANSFORM] = transform_text(numbers) if isinstance(old, str) else as_numbers
    return replace(info, attrs=attrs)


def follow_geotransforms(change: Change, target: Dataset) -> Dataset:
    """The target with new numbers, or with none where its maps no longer agree on them."""
    changed: dict[str, Node] = {}
    for path, holders in _users(change.source).items():
        change.settle(path, [TRANSFORM])
        numbers = transform_in(change.source.arrays[path].attrs) or ()
        found = {_followed(change, holder, target, numbers) for holder in holders}
        mapping = target.arrays[change.paths[path]]
        agreed = found.pop() if len(found) == 1 else None
        changed[change.paths[path]] = _with_transform(mapping, agreed)
    return target.updated(changed)


def _followed(
    change: Change, path: str, target: Dataset, numbers: tuple[float, ...]
) -> tuple[float, ...] | None:
    info, result = change.source.arrays[path], target.arrays[change.paths[path]]
    page, axis_map = page_of(info), change.axis_maps[path]
    if not map_rows(info) or has_coordinates(change.source, path):
        if [axis for axis in axis_map.sources if axis in page] != list(page):
            return None
        is_x_first = (info.names[page[0]] or "").lower() in COLUMNS
        down, across = page[::-1] if is_x_first else page
        taken = axis_map.positions(info.shape)
        if all(stride_of(taken[axis]) == (0, 1) for axis in page):
            return numbers
        placed = Grid(numbers, Crs(), None).given_to(replace(info, placement=None), (down, across))
        new_page = axis_map.sources.index(down), axis_map.sources.index(across)
        grid = Grid.of(axis_map.apply(placed), new_page)
    else:
        grid = Grid.of(result, page_of(result)) if len(map_axes(result)) == 2 else None
    return grid.transform if grid else None


class JoinedTransforms(JoinedMetadata):
    """The numbers of a source are no part of what the sources must agree in.

    Their coordinates or their placements are. Maps that are joined along their rows or columns
    keep the numbers only where those are the placement, from which they are written again.
    """

    def __init__(self, mappings: Iterable[str], kept: Mapping[str, Any]) -> None:
        self._mappings, self._kept = list(mappings), kept

    @classmethod
    def of(cls, first: Dataset, axes: JoinedAxes) -> JoinedTransforms | None:
        """None if no grid mapping has the numbers."""
        users = _users(first)
        void = {
            mapping
            for mapping, paths in users.items()
            for path in paths
            if axes.get(path) in page_of(first.arrays[path]) and has_coordinates(first, path)
        }
        kept = {path: first.arrays[path].attrs[TRANSFORM] for path in users if path not in void}
        return cls(users, kept) if users else None

    def add(self, dataset: Dataset) -> None:
        pass

    def hidden(self, dataset: Dataset) -> Dataset:
        return _without(dataset, self._mappings)

    def joined(self, first: Dataset) -> Dataset:
        present = ((path, info) for path, info in first.arrays.items() if path in self._kept)
        return first.updated(
            {p: info.with_attrs({TRANSFORM: self._kept[p]}) for p, info in present}
        )


def _without(dataset: Dataset, mappings: list[str]) -> Dataset:
    present = filter(dataset.arrays.__contains__, mappings)
    return dataset.updated({path: _with_transform(dataset.arrays[path], None) for path in present})
