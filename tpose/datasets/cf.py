"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tpose.core.arrangement import Arrangement
from tpose.core.model import Dataset, ancestors, join
from tpose.formats.base import Warn

_BOUNDS = ("bounds", "climatology")
_SUPPORT = ("coordinates", "grid_mapping", "cell_measures", "formula_terms", *_BOUNDS)


def _find(dataset: Dataset, holder: str, word: str) -> str | None:
    """The array that `holder` means by a name: the nearest one, from its own group upward."""
    paths = [word[1:]] if word[:1] == "/" else [join(g, word) for g in reversed(ancestors(holder))]
    return next((path for path in paths if path in dataset.arrays), None)


def _named_by(dataset: Dataset, holder: str, attributes: tuple[str, ...]) -> Iterator[str]:
    values = map(dataset.nodes[holder].attrs.get, attributes)  # type: ignore[union-attr]
    words = (word for value in values if isinstance(value, str) for word in value.split())
    return filter(None, (_find(dataset, holder, word.rstrip(":")) for word in words))


def support(dataset: Dataset, name: str) -> set[str]:
    """The nodes that give an array's axes their meaning: its dimensions, coordinates and bounds."""
    info = dataset.arrays[name]
    found = {scale for axis in info.scales or () for scale in axis}
    for axis in filter(None, info.names):
        if (path := _find(dataset, name, axis)) and dataset.arrays[path].names[:1] == (axis,):
            found.add(path)
    return found | set(_named_by(dataset, name, _SUPPORT))


def coordinates(dataset: Dataset) -> set[str]:
    """The arrays that only describe others."""
    return {path for name in dataset.arrays for path in support(dataset, name) if path != name}


def _bounds(dataset: Dataset) -> set[str]:
    return {path for name in dataset.arrays for path in _named_by(dataset, name, _BOUNDS)}


def pinned(dataset: Dataset) -> set[str]:
    """The arrays whose last axis counts vertices, or the characters of a string."""
    arrays = dataset.arrays
    strings = {n for n, info in arrays.items() if info.dtype == "S1" and any(info.names[-1:])}
    return {name for name in strings | _bounds(dataset) if arrays[name].ndim}


def check_vertices(dataset: Dataset, hows: Mapping[str, Arrangement], warn: Warn) -> None:
    """CF numbers the four corners of a cell by the order of its two axes."""
    for name in sorted(_bounds(dataset) & set(hows)):
        shape, axes = dataset.arrays[name].shape, hows[name].permutation.axes
        if (
            len(shape) > 2
            and shape[-1] == 4
            and axes.index(len(shape) - 3) > axes.index(len(shape) - 2)
        ):
            warn(
                f"the two axes of the cell corners in {name} have changed places, so CF would "
                "number corners 1 and 3 the other way round; the values are as they were."
            )
