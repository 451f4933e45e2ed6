"""Puts a CF variable on the map for a target that has a grid in place of coordinates."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from tpose.axes.axis_map import unchanged
from tpose.core.box import Array
from tpose.core.model import ArrayInfo, Dataset, join
from tpose.datasets.coordinates import stored_coordinate, taken_values
from tpose.datasets.select.ranges import whole_file
from tpose.datasets.sources import Sources
from tpose.formats.base import Source
from tpose.metadata.maps import cf
from tpose.metadata.maps.grid import map_rows

_LONGEST = 1 << 22  # values of a coordinate, which is read whole


def with_grid(dataset: Dataset, path: str, opened: Source, sources: Sources) -> Dataset:
    """The dataset whose array at `path` has its x and y as a placement, and no longer as arrays."""
    info = dataset.arrays[path]
    if info.ndim < 2 or not any(info.names):
        return dataset
    with contextlib.ExitStack() as stack:
        if beside := whole_file(sources):
            source = stack.enter_context(contextlib.closing(beside.open()))
            name, arrays = sources.locations[0].name or "", source.dataset.arrays
            own = name if name in arrays else join(name, path)
            if own not in arrays or arrays[own].shape != info.shape[-arrays[own].ndim :]:
                return dataset
            return dataset.updated({path: _like(info, _placed(source, own)[0])})
    placed, used = _placed(opened, path)
    nodes = {name: node for name, node in dataset.nodes.items() if name not in used}
    return replace(dataset, nodes=nodes | {path: placed})


def _like(info: ArrayInfo, found: ArrayInfo) -> ArrayInfo:
    """The array with the placement of `found`, before whose axes a stack may have put one."""
    if not found.placement or not map_rows(found):
        return info
    sources = [*[None] * (info.ndim - found.ndim), *range(found.ndim)]
    placement = found.placement.taken([range(length) for length in found.shape], sources)
    attrs = {key: value for key, value in info.attrs.items() if key not in cf.REFERENCES}
    return replace(info, placement=placement, attrs=attrs)


def _placed(source: Source, path: str) -> tuple[ArrayInfo, set[str]]:
    def values(own: str) -> Array | None:
        info = source.dataset.arrays[own]
        if info.problem or not 0 < info.shape[0] <= _LONGEST:
            return None
        if coordinate := stored_coordinate(source, own):
            return np.concatenate(list(coordinate.blocks()))
        return taken_values(source, own, unchanged(info.names)) if info.is_text else None

    return cf.placed(source.dataset, path, values)
