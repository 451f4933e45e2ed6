"""Recognises longitudes, and averages them across the jump at which they start again.

The mean of 179 and -179 is 180, and not 0.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from tpose.core.box import Array
from tpose.core.model import ArrayInfo, leaf
from tpose.core.positions import Binned, Positions, as_array, unbinned

# The units and the names by which CF's readers know them.
LONGITUDE, LATITUDE = r"degrees?_?e(ast)?|lon(gitude)?", r"degrees?_?n(orth)?|lat(itude)?"


def is_longitude(path: str, info: ArrayInfo) -> bool:
    """Whether an array's name, units or standard name say that it holds longitudes."""
    clues = (leaf(path), str(info.attrs.get("units")), str(info.attrs.get("standard_name")))
    return any(re.fullmatch(LONGITUDE, clue, re.IGNORECASE) for clue in clues)


def means_across_jumps(degrees: Array, positions: Sequence[Positions]) -> Array | None:
    """The mean of each bin, or None if no bin spans a jump. NaN takes no part."""
    taken = degrees.astype(float)[np.ix_(*(as_array(unbinned(each)) for each in positions))]
    sizes = [each.size if isinstance(each, Binned) else 1 for each in positions]

    def reduced(how: np.ufunc, values: Array) -> Array:
        for axis, size in enumerate(sizes):
            values = how.reduceat(values, np.arange(0, values.shape[axis], size), axis)
        return values

    # A jump is a step between neighbours: a bin may well be wider than half of the globe.
    unwrapped = taken.copy()
    for axis, size in enumerate(sizes):
        steps = np.diff(unwrapped, axis=axis, prepend=np.take(unwrapped, [0], axis))
        turns = np.cumsum(np.nan_to_num(np.round(steps / 360)), axis)
        first = np.arange(taken.shape[axis]) // size * size
        unwrapped -= 360 * (turns - np.take(turns, first, axis))
    if np.array_equal(unwrapped, taken, equal_nan=True):
        return None
    counts = reduced(np.add, np.isfinite(taken).astype(float))
    with np.errstate(invalid="ignore"):
        return np.asarray(reduced(np.add, np.nan_to_num(unwrapped)) / counts)
