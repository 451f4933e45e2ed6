"""Turns packed items into the floats that they stand for.

With a scale of 0.5, an offset of 270 and the missing value -1, the int16 items [0, 3, -1] become
[270.0, 271.5, NaN]. The arithmetic is done in the order that xarray uses, and gives its bits.
This is the one place that applies a scale.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.quantity import PerPosition, Quantity

_PIECE = 1 << 16  # items that stay in the cache between the steps of the arithmetic


@frozen
class Scaling(ValueStep):
    """`items * scale + offset`, with NaN for the items that are `missing` or not `valid`."""

    stored: np.dtype[Any]  # as the items are meant, which may differ from their array's in sign
    arithmetic: np.dtype[Any]
    result: np.dtype[Any]
    scale: Any  # a number, a `PerPosition` or None
    offset: Any
    missing: tuple[Any, ...]
    valid: tuple[Any, Any] = (None, None)  # the least and the greatest item that has a value

    most_items = _PIECE
    byte_cost = 0.5e-9
    working = 17 * _PIECE

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        unit = info.quantity.unit if info.quantity else None
        return replace(
            info,
            dtype=self.result,
            fill=np.array(np.nan, self.result).tobytes() if self.keeps_fill(info) else None,
            quantity=Quantity(unit) if unit else None,
            stored_type=None,
            details=info.details.retyped() if info.details else None,
            changed=f"unpacked to {self.result}",
        )

    def keeps_fill(self, info: ArrayInfo) -> bool:
        if not (info.chunks and isinstance(info.fill, bytes)):
            return False
        return np.frombuffer(info.fill, self.stored)[0] in self.missing

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        scale, offset = (
            np.array(each.values)[at.along(each.axis)] if isinstance(each, PerPosition) else each
            for each in (self.scale, self.offset)
        )
        self._scale(items.view(self.stored), out, scale, offset, work)

    def scaled(self, items: Array) -> Array:
        """The values of a few numbers of any type, if one scale and one offset hold for all."""
        out = np.empty(items.shape, self.result)
        self._scale(items, out, self.scale, self.offset, Workspace(np.copyto))
        return out

    def _scale(self, items: Array, out: Array, scale: Any, offset: Any, work: Workspace) -> None:
        """NumPy releases the interpreter lock in each of these calls."""
        values = out
        if self.arithmetic != self.result:
            values = work.array("unpacked", items.shape, self.arithmetic)
        with np.errstate(all="ignore"):
            np.copyto(values, items, casting="unsafe")
            masks = [items == each for each in self.missing]
            if self.arithmetic.itemsize <= items.itemsize:  # xarray compares them after rounding
                masks += [values == each for each in self.missing]
            for is_beyond, limit in zip((np.less, np.greater), self.valid, strict=True):
                masks += [] if limit is None else [is_beyond(items, limit)]
            if scale is not None:
                values *= scale
            if offset is not None:
                values += offset
            if values is not out:
                np.copyto(out, values, casting="unsafe")
            for mask in masks:
                np.copyto(out, np.nan, where=mask)
