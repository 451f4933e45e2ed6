"""The CF conventions of netCDF and xarray: coordinates, bounds, and axes that must stay last."""

from __future__ import annotations

from collections.abc import Iterator

from tpose.core.errors import Warn, listing
from tpose.core.model import Dataset
from tpose.core.options import UNPACK
from tpose.core.relations import Link, Relations
from tpose.metadata.cf import quantities
from tpose.metadata.cf.references import (
    BOUNDS,
    CONNECTIVITY,
    SUPPORT,
    axis_coordinates,
    bounds,
    is_link,
    named_by,
    rewritten,
)
from tpose.metadata.protocol import AxisMaps, Change, Convention, JoinedAxes

_BY_NAME = {*SUPPORT, "cell_methods", "MemoryOrder"}


class CF(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        arrays = dataset.arrays
        links, cells = list[Link](), list[tuple[str, str]]()
        supports, named = list[tuple[str, str]](), list[tuple[str, str]]()
        for path, info in arrays.items():
            for axis, length in enumerate(info.shape):
                for other in axis_coordinates(dataset, path, axis):
                    supports.append((path, other))
                    if other != path and other in arrays and arrays[other].shape == (length,):
                        links.append(Link(path, axis, other, is_coordinate=True))
            for key in info.attrs:
                if key in SUPPORT or is_link(key):
                    pairs = [(path, other) for other in named_by(dataset, path, key)]
                    (supports if key in SUPPORT else named).extend(pairs)
                    cells += pairs if key in BOUNDS else ()
        for path, other in cells:
            if arrays[other].shape[:-1] == arrays[path].shape:
                links += [Link(path, n, other, n) for n in range(arrays[path].ndim)]
        pinned = _strings(dataset) | (bounds(dataset) if cells else set())
        pinned |= _connectivities(dataset) if named else set()
        holders = (path for path, node in dataset.nodes.items() if getattr(node, "attrs", None))
        said = (path for path in arrays if not quantities.ATTRIBUTES.isdisjoint(arrays[path].attrs))
        return dataset.updated({path: quantities.read(arrays[path]) for path in said}).related(
            Relations(
                links=tuple(links),
                bounds=tuple(cells),
                needs=(*supports, *named, *_ragged_indexes(dataset)),
                references=tuple((path, rewritten) for path in holders),
                describers=frozenset(other for path, other in supports if other != path),
                pinned=frozenset(path for path in pinned if arrays[path].ndim),
            )
        )

    def join(self, first: Dataset, axes: JoinedAxes) -> None:
        from tpose.metadata.cf import ragged

        ragged.check_join(first, axes)

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        if not any(axis_map.regrouped_axes for axis_map in axis_maps.values()):
            return set()
        from tpose.metadata.cf import cuts

        return cuts.left_out(dataset, axis_maps, warn)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path, info, axis_map in change.changed():  # CF refers to axes by name, in any order
            by_name = (key for key in info.attrs if is_link(key) or key in _BY_NAME)
            change.settle(path, (key for key in by_name if isinstance(info.attrs[key], str)))
            if axis_map.moves and "MemoryOrder" in info.attrs:
                from tpose.metadata.cf.staggering import with_memory_order

                new = change.paths[path]
                target = target.updated({new: with_memory_order(info, target.arrays[new])})
            left = target.arrays[change.paths[path]].quantity if axis_map.reshapes else None
            if info.is_packed and left and not left.is_packed:
                change.warn(
                    f"the scale and offset of {path or 'the array'} vary along an axis that is "
                    f"split or merged, and are left out; to apply them, add {UNPACK('float32')}."
                )
        on_maps = ("grid_mapping" in info.attrs for info in change.source.arrays.values())
        if change.keeps_groups and any(on_maps):
            from tpose.metadata.cf.geotransform import follow_geotransforms

            target = follow_geotransforms(change, target)
        if change.format.follows_cf:
            target = target.updated({p: quantities.written(a) for p, a in target.arrays.items()})
            arrays = target.arrays.items()
            if uneven := [p or "the array" for p, a in arrays if quantities.has_uneven_scale(a)]:
                change.warn(
                    f"the scale or offset of {listing(uneven)} differs by band, which CF cannot "
                    f"say, so xarray shows the packed numbers; for their values, add "
                    f"{UNPACK('float32')}."
                )
        if not any(each.selects or each.reshapes for each in change.axis_maps.values()):
            return target
        from tpose.metadata.cf import cuts

        return cuts.follow_cuts(change, target)


def _ragged_indexes(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Each array along the samples of a ragged array, with the count or index variable."""
    arrays = dataset.arrays
    for index, own in arrays.items():
        axes = set(filter(None, own.names)) if "instance_dimension" in own.attrs else set()
        if "sample_dimension" in own.attrs:
            axes.add(str(own.attrs["sample_dimension"]))
        if axes:
            yield from ((p, index) for p, info in arrays.items() if axes.intersection(info.names))


def _strings(dataset: Dataset) -> set[str]:
    """The arrays of single characters whose last axis spells a string.

    As in xarray, an axis that numbers have too is no string's length: `base (variant, sample)`
    beside `depth (variant, sample)` holds one letter for each sample.
    """
    arrays = dataset.arrays
    if not any(info.dtype.kind == "S" for info in arrays.values()):
        return set()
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
