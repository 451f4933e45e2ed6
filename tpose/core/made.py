"""Small arrays of a target that have no source, such as the coordinates of a GeoTIFF's columns.

Their values travel within their description, so any process that has the plan can write them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tpose.core.box import Array
from tpose.core.model import TEXT, ArrayInfo, Details, Names

LONE = "data"  # the name of a root array, once a group holds it and its coordinates
LONGEST = 1 << 22  # values of a coordinate that is made or read whole, and so held in memory


class Made(Details):
    """The values of an array that `made` has described."""

    def __init__(self, values: Array) -> None:
        self.values = values


def made(values: Array, names: Names, attrs: Mapping[str, Any]) -> ArrayInfo:
    """An array with these values. A convention adds it to a target, and the job writes it."""
    values = values.astype(TEXT if values.dtype.kind in "UO" else values.dtype, order="C")
    longest = max(map(len, values.flat), default=0) if values.dtype.hasobject else None
    item_bytes = 0 if longest is None else 64 + 4 * longest  # as Python holds a string
    details = Made(values)
    return ArrayInfo(
        values.shape, values.dtype, names, attrs, item_bytes=item_bytes, details=details
    )
