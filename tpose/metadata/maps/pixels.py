"""Labels that count pixels and are no affine: ground control points, RPCs and an orientation."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.positions import Stride, stride_of

# For each value of TIFF's Orientation, where the next row and the next column are shown.
_DOWN, _RIGHT = 1, 2
_ORIENTATIONS = {
    1: (_DOWN, _RIGHT), 2: (_DOWN, -_RIGHT), 3: (-_DOWN, -_RIGHT), 4: (-_DOWN, _RIGHT),
    5: (_RIGHT, _DOWN), 6: (-_RIGHT, _DOWN), 7: (-_RIGHT, -_DOWN), 8: (_RIGHT, -_DOWN),
}  # fmt: skip
RPC_NUMBERS = 90  # five offsets, five scales, and four polynomials of twenty terms


@frozen
class PageChange:
    """What a job takes of a picture's rows and columns, and whether it exchanges the two."""

    rows: Stride
    columns: Stride
    is_exchanged: bool

    @classmethod
    def of(
        cls, info: ArrayInfo, axis_map: AxisMap, page: tuple[int, int] | None
    ) -> PageChange | None:
        """None if either axis is dropped, split, merged or taken by a list."""
        if page is None or not set(page) <= set(axis_map.sources):
            return None
        rows, columns = (stride_of(axis_map.positions(info.shape)[axis]) for axis in page)
        if rows is None or columns is None:
            return None
        return cls(rows, columns, axis_map.sources.index(page[0]) > axis_map.sources.index(page[1]))

    @property
    def is_nothing(self) -> bool:
        """Whether every pixel that is taken keeps its row and its column."""
        sides = (self.rows, self.columns)
        return not self.is_exchanged and all((at.start, at.step) == (0, 1) for at in sides)

    def points(self, table: Array, centre: float) -> Array:
        """A table whose rows begin with a column and a row. `centre` is the first pixel's."""
        new = np.array(table, float)
        for n, taken in enumerate((self.columns, self.rows)):
            new[:, n] = (new[:, n] - centre - taken.start) / taken.step + centre
        if self.is_exchanged:
            new[:, [0, 1]] = new[:, [1, 0]]
        return new

    def rpc(self, numbers: Array) -> Array:
        """Rational polynomial coefficients, which give `row = offset + scale * ratio`."""
        new = np.array(numbers, float)
        offsets, scales, ratios = new[0:2], new[5:7], new[10:].reshape(2, 2, 20)
        for n, taken in enumerate((self.rows, self.columns)):
            offsets[n] = (offsets[n] - taken.start) / taken.step
            scales[n] /= abs(taken.step)
            ratios[n, 0] *= np.sign(taken.step)
        for pair in (offsets, scales, ratios) if self.is_exchanged else ():
            pair[...] = pair[::-1].copy()
        return new

    def orientation(self, value: int) -> int | None:
        """The orientation under which the result is shown the same way up."""
        if value not in _ORIENTATIONS:
            return None
        pairs = zip(_ORIENTATIONS[value], (self.rows, self.columns), strict=True)
        ways = tuple(way if taken.step > 0 else -way for way, taken in pairs)
        ways = ways[::-1] if self.is_exchanged else ways
        return next(number for number, own in _ORIENTATIONS.items() if own == ways)


def numbers_of(value: Any) -> Array:
    """An attribute as a row of floats, which is empty if it is anything else."""
    try:
        return np.array(value if value is not None else (), float).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
