"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

import posixpath
from collections.abc import Container, Iterator, Mapping

from tpose.core.arrangement import Arrangement
from tpose.core.model import Dataset, ancestors
from tpose.core.permutation import Permutation
from tpose.formats.base import Warn

_BOUNDS = ("bounds", "climatology")
_SUPPORT = ("coordinates", "grid_mapping", "cell_measures", "formula_terms", *_BOUNDS)
# Attributes that name more arrays: quality flags, gathered axes, tie points, geometries and meshes.
_LINKS = {"ancillary_variables", "quantization", "compress", "coordinate_interpolation"}
_LINKS |= {"tie_point_mapping", "interpolation_parameters", "bounds_tie_points"}
_LINKS |= {"geometry", "nodes", "node_count", "part_node_count", "interior_ring"}
_LINKS |= {"mesh", "location_index_set"}
_CONNECTIVITY = "_connectivity"
_KEYED_BY_ARRAY = ("grid_mapping", "coordinate_interpolation")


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


def support(dataset: Dataset, name: str) -> set[str]:
    """The nodes that give an array's axes their meaning: its dimensions, coordinates and bounds."""
    info = dataset.arrays[name]
    found = {scale for axis in info.scales or () for scale in axis}
    for axis in filter(None, info.names):
        if (path := _find(dataset, name, axis)) and dataset.arrays[path].names[:1] == (axis,):
            found.add(path)
    return found | set(_named_by(dataset, name, *_SUPPORT))


def needed(dataset: Dataset, name: str) -> set[str]:
    """An array's `support`, and the other arrays that it names."""
    attrs = dataset.arrays[name].attrs
    links = [key for key in attrs if key in _LINKS or key.endswith(("_coordinates", _CONNECTIVITY))]
    return support(dataset, name) | set(_named_by(dataset, name, *links))


def ragged_indexes(dataset: Dataset, names: Container[str]) -> set[str]:
    """The counts and indexes that say which feature each sample of the named arrays belongs to."""
    arrays = dataset.arrays
    axes = {axis for name, info in arrays.items() if name in names for axis in info.names if axis}
    return {
        name
        for name, info in arrays.items()
        if str(info.attrs.get("sample_dimension")) in axes
        or ("instance_dimension" in info.attrs and axes.intersection(info.names))
    }


def coordinates(dataset: Dataset) -> set[str]:
    """The arrays that only describe others."""
    return {path for name in dataset.arrays for path in support(dataset, name) if path != name}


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


def pinned(dataset: Dataset) -> set[str]:
    """The arrays whose last axis counts vertices, or the characters of a string."""
    arrays = dataset.arrays
    strings = {n for n, info in arrays.items() if info.dtype == "S1" and any(info.names[-1:])}
    vertices = _bounds(dataset) | _connectivities(dataset)
    return {name for name in strings | vertices if arrays[name].ndim}


def with_bounds(
    dataset: Dataset, hows: Mapping[str, Arrangement], ruled: Container[str]
) -> dict[str, Arrangement]:
    """Bounds have their coordinate's axes in its order, unless they are `ruled` by name."""
    result = dict(hows)
    for name, info in dataset.arrays.items():
        for path in _named_by(dataset, name, *_BOUNDS):
            names = dataset.arrays[path].names
            if path not in ruled and names and names[:-1] == info.names:
                result.pop(path, None)
                if name in hows:
                    result[path] = with_last_axis(hows[name], names[-1])
    return result


def with_last_axis(how: Arrangement, name: str | None) -> Arrangement:
    """The same order for an array that has one more axis, which stays last."""
    last = len(how.permutation) - how.added
    axes = [axis if axis < last else axis + 1 for axis in how.permutation]  # new ones count last
    return Arrangement(Permutation([*axes, last]), (*how.names, name), how.added)


def check_vertices(dataset: Dataset, hows: Mapping[str, Arrangement], warn: Warn) -> None:
    """CF numbers the four corners of a cell by the order of its two axes."""
    for name in sorted(_bounds(dataset) & set(hows)):
        info, place = dataset.arrays[name], hows[name].permutation.axes.index
        four_cornered = info.ndim > 2 and info.shape[-1] == 4
        if four_cornered and place(info.ndim - 3) > place(info.ndim - 2):
            warn(
                f"the two axes of the cell corners in {name} have changed places, so CF would "
                "number corners 1 and 3 the other way round; the values are as they were."
            )
