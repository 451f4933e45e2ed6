"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping

from tpose.core.arrangement import Arrangement
from tpose.core.model import Dataset, ancestors
from tpose.formats.base import Warn

_BOUNDS = ("bounds", "climatology")
_SUPPORT = ("coordinates", "grid_mapping", "cell_measures", "formula_terms", *_BOUNDS)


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
            is_term = word.endswith(":") and attribute != "grid_mapping"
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


def pinned(dataset: Dataset) -> set[str]:
    """The arrays whose last axis counts vertices, or the characters of a string."""
    arrays = dataset.arrays
    strings = {n for n, info in arrays.items() if info.dtype == "S1" and any(info.names[-1:])}
    return {name for name in strings | _bounds(dataset) if arrays[name].ndim}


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
