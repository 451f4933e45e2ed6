"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

import posixpath
from collections.abc import Container, Iterator

from tpose.axes.axis_map import AxisMap
from tpose.core.model import Dataset, ancestors
from tpose.datasets.conventions.protocol import AxisLink, AxisMaps, Change, Convention
from tpose.formats.base import Warn

_BOUNDS = ("bounds", "climatology")
_SUPPORT = ("coordinates", "grid_mapping", "cell_measures", "formula_terms", *_BOUNDS)
# Attributes that name more arrays: quality flags, gathered axes, tie points, geometries and meshes.
_LINKS = {"ancillary_variables", "quantization", "compress", "coordinate_interpolation"}
_LINKS |= {"tie_point_mapping", "interpolation_parameters", "bounds_tie_points"}
_LINKS |= {"geometry", "nodes", "node_count", "part_node_count", "interior_ring"}
_LINKS |= {"mesh", "location_index_set"}
_CONNECTIVITY = "_connectivity"
_BY_NAME = {*_SUPPORT, "cell_methods"}
_KEYED_BY_ARRAY = ("grid_mapping", "coordinate_interpolation")


class CF(Convention):
    def coordinates(self, dataset: Dataset) -> set[str]:
        """The arrays that only describe others."""
        return {path for name in dataset.arrays for path in _support(dataset, name) if path != name}

    def needed(self, dataset: Dataset, paths: set[str]) -> set[str]:
        found, waiting = set[str](), set(paths)
        while waiting:
            found.add(path := waiting.pop())
            if path in dataset.arrays:
                waiting |= _linked(dataset, path) - found
        return found | _ragged_indexes(dataset, found)

    def axis_links(self, dataset: Dataset) -> Iterator[AxisLink]:
        """Coordinate variables, dimension scales, and the bounds of coordinates."""
        arrays = dataset.arrays
        for path, info in arrays.items():
            for axis, length in enumerate(info.shape):
                for other in _axis_coordinates(dataset, path, axis):
                    if other != path and other in arrays and arrays[other].shape == (length,):
                        yield AxisLink(path, axis, other)
            for other in _named_by(dataset, path, *_BOUNDS):
                if arrays[other].shape[:-1] == info.shape:
                    yield from (AxisLink(path, n, other, n, False) for n in range(info.ndim))

    def pinned(self, dataset: Dataset) -> set[str]:
        """The arrays whose last axis counts vertices, or the characters of a string."""
        paths = _strings(dataset) | _bounds(dataset) | _connectivities(dataset)
        return {path for path in paths if dataset.arrays[path].ndim}

    def with_companions(self, dataset: Dataset, hows: AxisMaps, ruled: Container[str]) -> AxisMaps:
        """Bounds have their coordinate's axes in its order, unless they are `ruled` by name."""
        result = dict(hows)
        for name, info in dataset.arrays.items():
            for path in _named_by(dataset, name, *_BOUNDS):
                names = dataset.arrays[path].names
                if path not in ruled and names and names[:-1] == info.names:
                    result.pop(path, None)
                    if name in hows:
                        result[path] = hows[name].with_last_axis(names[-1])
        return result

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path, info, _ in change.moved():  # CF refers to axes by name, in any order
            by_name = (key for key in info.attrs if _is_link(key) or key in _BY_NAME)
            change.settle(path, (key for key in by_name if isinstance(info.attrs[key], str)))
        if change.keeps_groups:
            _check_vertices(change.source, change.hows, change.warn)
            _check_geotransforms(change)
        return target


def _find(dataset: Dataset, holder: str, word: str) -> str | None:
    """The array that `holder` means by a name or a path: the nearest, from its own group upward."""
    for group in reversed(ancestors(holder)):
        path = posixpath.normpath(posixpath.join(f"/{group}", word)).lstrip("/")
        if path in dataset.arrays:
            return path
    return None


def _named_by(dataset: Dataset, holder: str, *attributes: str) -> Iterator[str]:
    """The arrays that some attributes of `holder` list."""
    for attribute in attributes:
        value = dataset.arrays[holder].attrs.get(attribute)
        for word in value.split() if isinstance(value, str) else ():
            # In "area: cell_area" the first word is a term, but in "crs: x y" it is an array.
            is_term = word.endswith(":") and attribute not in _KEYED_BY_ARRAY
            if not is_term and (path := _find(dataset, holder, word.rstrip(":"))):
                yield path


def _support(dataset: Dataset, name: str) -> set[str]:
    """The nodes that give an array's axes their meaning: its dimensions, coordinates and bounds."""
    axes = range(dataset.arrays[name].ndim)
    found = {path for axis in axes for path in _axis_coordinates(dataset, name, axis)}
    return found | set(_named_by(dataset, name, *_SUPPORT))


def _axis_coordinates(dataset: Dataset, holder: str, axis: int) -> Iterator[str]:
    """The coordinate variable of an axis, and then the nodes that are attached to it as scales."""
    info = dataset.arrays[holder]
    name = info.names[axis]
    if (
        name
        and (path := _find(dataset, holder, name))
        and dataset.arrays[path].names[:1] == (name,)
    ):
        yield path
    yield from info.scales[axis] if info.scales else ()


def _is_link(key: str) -> bool:
    return key in _LINKS or key.endswith(("_coordinates", _CONNECTIVITY))


def _linked(dataset: Dataset, name: str) -> set[str]:
    """An array's `_support`, and the other arrays that it names."""
    attrs = dataset.arrays[name].attrs
    links = [key for key in attrs if _is_link(key)]
    return _support(dataset, name) | set(_named_by(dataset, name, *links))


def _ragged_indexes(dataset: Dataset, names: Container[str]) -> set[str]:
    """The counts and indexes that say which feature each sample of the named arrays belongs to."""
    arrays = dataset.arrays
    axes = {axis for name, info in arrays.items() if name in names for axis in info.names if axis}
    return {
        name
        for name, info in arrays.items()
        if str(info.attrs.get("sample_dimension")) in axes
        or ("instance_dimension" in info.attrs and axes.intersection(info.names))
    }


def _strings(dataset: Dataset) -> set[str]:
    """The arrays of single characters whose last axis spells a string.

    As in xarray, an axis that numbers have too is no string's length: `base (variant, sample)`
    beside `depth (variant, sample)` holds one letter for each sample.
    """
    arrays = dataset.arrays
    shared = {
        axis
        for info in arrays.values()
        if info.dtype != "S1"
        for axis in zip(info.names, info.shape, strict=True)
    }
    return {
        path
        for path, info in arrays.items()
        if info.dtype == "S1" and any(info.names[-1:])
        if (info.names[-1], info.shape[-1]) not in shared
    }


def _bounds(dataset: Dataset) -> set[str]:
    """The arrays that hold cells' vertices, and those terms of their formulas that do."""
    arrays = dataset.arrays
    named = {path for name in arrays for path in _named_by(dataset, name, *_BOUNDS)}
    return named | {
        term
        for name in named
        for term in _named_by(dataset, name, "formula_terms")
        if any(arrays[name].names[-1:]) and arrays[term].names[-1:] == arrays[name].names[-1:]
    }


def _connectivities(dataset: Dataset) -> set[str]:
    """A mesh's tables have a row for each face or edge, unless the mesh names that axis."""
    return {
        path
        for name, info in dataset.arrays.items()
        for key in info.attrs
        if key.endswith(_CONNECTIVITY) and f"{key.partition('_')[0]}_dimension" not in info.attrs
        for path in _named_by(dataset, name, key)
    }


def _exchanges(how: AxisMap, first: int, second: int) -> bool:
    return [axis for axis in how.sources if axis in (first, second)] == [second, first]


def _check_vertices(dataset: Dataset, hows: AxisMaps, warn: Warn) -> None:
    """CF numbers the four corners of a cell by the order of its two axes."""
    for name in sorted(_bounds(dataset) & set(hows)):
        info = dataset.arrays[name]
        four_cornered = info.ndim > 2 and info.shape[-1] == 4
        if four_cornered and _exchanges(hows[name], info.ndim - 3, info.ndim - 2):
            warn(
                f"the two axes of the cell corners in {name} have changed places, so CF would "
                "number corners 1 and 3 the other way round; the values are as they were."
            )


def _check_geotransforms(change: Change) -> None:
    """GDAL adds a matrix to the grid mapping, which takes column and row numbers to the map."""
    stale: dict[str, None] = {}
    for name, info, how in change.moved():
        if info.ndim > 1 and _exchanges(how, info.ndim - 2, info.ndim - 1):
            stale |= dict.fromkeys(_named_by(change.source, name, "grid_mapping"))
    for path in stale:
        if "GeoTransform" in change.source.arrays[path].attrs:
            change.warn(f"GeoTransform of {path} is for the source's order of rows and columns.")
