"""A small array whose values are at hand."""

from __future__ import annotations

import numpy as np

from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import ArrayInfo


class InMemory(LazyArray):
    """`values` are the bytes of the items in C order."""

    def __init__(self, values: bytes, info: ArrayInfo) -> None:
        self._values, self.info = values, info

    @property
    def access(self) -> Access:
        return Access(tuple(range(self.info.ndim)), 0.2e-9, 10e-6)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if out.size:
            out[...] = np.ndarray(self.info.shape, out.dtype, self._values)[box]
