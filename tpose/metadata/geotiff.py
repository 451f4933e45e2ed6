"""GeoTIFF's tags, which tie the pixel at (row, column) of a page to a place on a map.

They hold while Y and X stay as they are, and follow a crop or a step. After a flip or an exchange
they are left out with a warning, since few readers take a map that does not have north up.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.metadata.protocol import Change, Convention

_SCALE, _TIEPOINT, _KEYS = "ModelPixelScaleTag", "ModelTiepointTag", "GeoKeyDirectoryTag"
_TAGS = (
    _SCALE,
    _TIEPOINT,
    _KEYS,
    "ModelTransformationTag",
    "GeoDoubleParamsTag",
    "GeoAsciiParamsTag",
)
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2


class GeoTiff(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, info, axis_map in change.changed():
            if not any(tag in info.attrs for tag in _TAGS):
                continue
            change.settle(path, _TAGS)
            result = target.arrays[change.paths[path]]
            if (new := _followed(info, axis_map)) is None:
                change.warn("the GeoTIFF tags cannot follow Y and X, and are left out.")
                attrs = {key: value for key, value in result.attrs.items() if key not in _TAGS}
            else:
                attrs = {**result.attrs, **new}
            changed[change.paths[path]] = replace(result, attrs=attrs)
        return target.updated(changed) if changed else target


def _followed(info: ArrayInfo, axis_map: AxisMap) -> dict[str, Any] | None:
    """The tags that change, or None if they cannot follow."""
    if "Y" not in info.names or "X" not in info.names:
        return None
    axes = [info.names.index("Y"), info.names.index("X")]
    if [axis for axis in axis_map.sources if axis in axes] != axes:
        return None
    rows, columns = (axis_map.positions(info.shape)[axis] for axis in axes)
    if (rows.start, rows.step, columns.start, columns.step) == (0, 1, 0, 1):
        return {}
    try:
        width, height, depth = map(float, info.attrs[_SCALE])
        column, row, level, east, north, up = map(float, info.attrs[_TIEPOINT])
        keys = np.reshape(info.attrs.get(_KEYS, []), (-1, 4)).tolist()
    except (KeyError, TypeError, ValueError):
        return None
    if rows.step < 0 or columns.step < 0:
        return None
    # The tie point is a pixel's corner unless a key says otherwise, and the centres must stay.
    centre = 0 if [_RASTER_TYPE, 0, 1, _PIXEL_IS_POINT] in keys else 0.5
    east += (columns.start - column + centre * (1 - columns.step)) * width
    north -= (rows.start - row + centre * (1 - rows.step)) * height
    return {
        _SCALE: [width * columns.step, height * rows.step, depth],
        _TIEPOINT: [0.0, 0.0, level, east, north, up],
    }
