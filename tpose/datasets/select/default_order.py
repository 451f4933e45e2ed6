"""The order of a job that gives none, if its target is an image of another kind than its source.

`tpose stack.tif stack.ome.zarr` means to change the format. So the axes are not reversed: they keep
their order, or take the nearest that the target allows, as TZCYX becomes TCZYX.
"""

from __future__ import annotations

import itertools
import os

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.model import ArrayInfo
from tpose.datasets.request import Request
from tpose.datasets.sources import Sources
from tpose.formats.base import Format
from tpose.storage.locations import Location

_IMAGE_STORE = ".ome.zarr"


def follows_target(
    sources: Sources, request: Request, file_format: Format, target: Location
) -> bool:
    """Whether the target's format decides the order. It does with `--slice` alone, too."""
    if request.rules or (request.order and request.order.typed):
        return False
    suffix = _suffix(target)
    is_image = file_format.keeps_geometry or (suffix == _IMAGE_STORE and not target.name)
    return is_image and (sources.join is not None or suffix != _suffix(sources.locations[0]))


def in_nearest_order(
    selection: AxisMap, info: ArrayInfo, file_format: Format, target: Location
) -> AxisMap:
    """The map that makes a selection from an array, and then gives it an order that is allowed."""
    result = selection.apply(info)
    if file_format.keeps_geometry:
        order = file_format.nearest_order(result, target)
    else:
        from tpose.metadata.ome import levels, multiscales

        order = multiscales.nearest_order(levels.new_axes(result))
    if not order or list(order) == list(range(result.ndim)):
        return selection
    added = itertools.count(result.ndim)
    parts = [next(added) if axis is None else axis for axis in order]
    names = tuple(None if axis is None else result.names[axis] for axis in order)
    return AxisMap(Permutation(parts), names, len(parts) - result.ndim).after(selection)


def _suffix(location: Location) -> str:
    path = location.file_label.rstrip("/").lower()
    return path[len(formats.split_suffix(path)[0]) :] or os.path.splitext(path)[1]
