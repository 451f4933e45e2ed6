"""How the items of a bin become one item. `arrays/reducing.py` defines the arithmetic."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tpose.core.frozen import frozen

Method = Literal["mean", "sum", "min", "max", "mode", "outer"]
""""outer" is for the bounds of cells, of shape (..., 2): it gives those around the whole bin."""

METHODS: tuple[Method, ...] = ("mean", "sum", "min", "max", "mode")


@frozen
class Reduction:
    """The reduction of one array. NaN and the items that are `missing` take no part in it."""

    method: Method
    source: np.dtype[Any]  # as the items are meant: a date counts as int64
    result: np.dtype[Any]
    missing: tuple[Any, ...] = ()  # Python's numbers; a bin of nothing else gets the first
    subject: str = "the array"  # for messages
    asked: Method | None = None  # if it differs: under a negative scale, "max" takes the least item
    # Set if no attribute declares the missing value, which is netCDF's default fill: what a bin of
    # nothing else gets. No attribute of the result declares that either.
    implied: Any = None

    @property
    def of_values(self) -> Method:
        """What becomes of the values that the items stand for."""
        return self.asked or self.method

    def __str__(self) -> str:
        return f"binned to the {'outer bounds' if self.method == 'outer' else self.of_values}"

    @property
    def marks(self) -> tuple[Any, ...]:
        """What each missing value is in the result. A sum of integers might reach the old one."""
        if self.implied is not None:
            return (self.implied,)
        if self.method != "sum" or self.result.kind not in "iu":
            return self.missing
        ends = np.iinfo(self.result)
        return (ends.min or ends.max,) * len(self.missing)

    def fill(self, stored: bytes | str | None) -> bytes | None:
        """A fill value as the result has it."""
        if not isinstance(stored, bytes):
            return None
        item = np.frombuffer(stored, self.source)[0].item()
        marks = dict(zip(self.missing, self.marks, strict=True))
        return np.array(marks.get(item, item), self.result).tobytes()
