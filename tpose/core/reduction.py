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

    def __str__(self) -> str:
        return f"binned by {'outer bounds' if self.method == 'outer' else self.method}"

    def result_type(self, declared: np.dtype[Any]) -> np.dtype[Any]:
        """The type of the binned array, if that of the stored array is `declared`."""
        return declared if self.result == self.source else self.result

    def fill(self, stored: bytes | str | None) -> bytes | str | None:
        """A fill value in the result's type."""
        if self.result == self.source or not isinstance(stored, bytes):
            return stored
        return np.frombuffer(stored, self.source).astype(self.result).tobytes()
