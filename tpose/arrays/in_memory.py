"""A small array whose values are at hand."""

from __future__ import annotations

import numpy as np

from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import ArrayInfo


class InMemory(LazyArray):
    """`values` are the items in C order, or their bytes."""

    def __init__(self, values: bytes | Array, info: ArrayInfo) -> None:
        self._values, self.info = values, info

    @property
    def access(self) -> Access:
        return Access(tuple(range(self.info.ndim)), 0.2e-9, 10e-6, item_bytes=self.info.item_bytes)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if not out.size:
            return
        if isinstance(self._values, np.ndarray):
            out[...] = self._values.view(out.dtype)[box]
        else:
            out[...] = np.ndarray(self.info.shape, out.dtype, self._values)[box]
