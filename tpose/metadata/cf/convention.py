"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

from collections.abc import Container, Iterator

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn
from tpose.core.model import Dataset
from tpose.metadata.cf import cuts as cf_cuts
from tpose.metadata.cf.geotransform import follow_geotransforms
from tpose.metadata.cf.references import (
    BOUNDS,
    CONNECTIVITY,
    SUPPORT,
    axis_coordinates,
    bounds,
    describers,
    is_link,
    named_by,
    support,
)
from tpose.metadata.protocol import AxisLink, AxisMaps, Change, Convention

_BY_NAME = {*SUPPORT, "cell_methods"}


class CF(Convention):
    def coordinates(self, dataset: Dataset) -> set[str]:
        return describers(dataset)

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
                for other in axis_coordinates(dataset, path, axis):
                    if other != path and other in arrays and arrays[other].shape == (length,):
                        yield AxisLink(path, axis, other)
            for other in named_by(dataset, path, *BOUNDS):
                if arrays[other].shape[:-1] == info.shape:
                    yield from (AxisLink(path, n, other, n, False) for n in range(info.ndim))

    def pinned(self, dataset: Dataset) -> set[str]:
        """The arrays whose last axis counts vertices, or the characters of a string."""
        paths = _strings(dataset) | bounds(dataset) | _connectivities(dataset)
        return {path for path in paths if dataset.arrays[path].ndim}

    def with_companions(
        self, dataset: Dataset, axis_maps: AxisMaps, ruled: Container[str]
    ) -> AxisMaps:
        """Give bounds the order of their coordinate, unless a `--rule` names them."""
        result = dict(axis_maps)
        for name, info in dataset.arrays.items():
            for path in named_by(dataset, name, *BOUNDS):
                names = dataset.arrays[path].names
                if path not in ruled and names and names[:-1] == info.names:
                    result.pop(path, None)
                    if name in axis_maps:
                        result[path] = axis_maps[name].with_last_axis(names[-1])
        return result

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        regroups = any(axis_map.regrouped_axes for axis_map in axis_maps.values())
        return cf_cuts.left_out(dataset, axis_maps, warn) if regroups else set()

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path, info, _ in change.changed():  # CF refers to axes by name, in any order
            by_name = (key for key in info.attrs if is_link(key) or key in _BY_NAME)
            change.settle(path, (key for key in by_name if isinstance(info.attrs[key], str)))
        if change.keeps_groups:
            _check_vertices(change.source, change.axis_maps, change.warn)
            target = follow_geotransforms(change, target)
        return cf_cuts.follow_cuts(change, target)


def _linked(dataset: Dataset, name: str) -> set[str]:
    """An array's `support`, and the other arrays that it names."""
    attrs = dataset.arrays[name].attrs
    links = [key for key in attrs if is_link(key)]
    return support(dataset, name) | set(named_by(dataset, name, *links))


def _ragged_indexes(dataset: Dataset, names: Container[str]) -> set[str]:
    """The count and index variables of CF's ragged arrays, for the arrays in `names`."""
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


def _connectivities(dataset: Dataset) -> set[str]:
    """A mesh's connectivity tables, whose row axis must stay first unless the mesh names it."""
    return {
        path
        for name, info in dataset.arrays.items()
        for key in info.attrs
        if key.endswith(CONNECTIVITY) and f"{key.partition('_')[0]}_dimension" not in info.attrs
        for path in named_by(dataset, name, key)
    }


def _exchanges(axis_map: AxisMap, first: int, second: int) -> bool:
    """Whether a map puts the source's axis `second` before its axis `first`."""
    return [axis for axis in axis_map.sources if axis in (first, second)] == [second, first]


def _check_vertices(dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> None:
    """Warn if the two axes of four-cornered cells swap, since CF numbers corners by them."""
    for name in sorted(bounds(dataset) & set(axis_maps)):
        info = dataset.arrays[name]
        four_cornered = info.ndim > 2 and info.shape[-1] == 4
        if four_cornered and _exchanges(axis_maps[name], info.ndim - 3, info.ndim - 2):
            warn(
                f"the two axes of the cell corners in {name} have changed places, so CF would "
                "number corners 1 and 3 the other way round; the values are as they were."
            )
