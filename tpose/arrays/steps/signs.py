"""Integers that are stored with the other signedness and an offset: uint16 as int16 plus 32768.

Adding that offset only flips the highest bit, so the values are still moved exactly.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.in_file import InFile
from tpose.core.model import ArrayInfo, opaque


@frozen
class SignFlip(ValueStep):
    """Flips the highest bit of each item, which gives integers of `dtype`."""

    dtype: np.dtype[Any]
    in_place = True

    @cached_property
    def bit(self) -> Array:
        """That bit in an opaque item, where the byte order of `dtype` puts it."""
        size = self.dtype.itemsize
        unsigned = np.dtype(f"u{size}").newbyteorder(self.dtype.byteorder)
        return np.array(1 << (8 * size - 1), unsigned).view(opaque(self.dtype))

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        return replace(info, dtype=self.dtype, fill=None)

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        bits = out.view(self.bit.dtype)
        np.bitwise_xor(bits, self.bit, out=bits)

    def in_file(self, stored: InFile) -> InFile:
        """Between two such files the flips cancel, so the stored bytes can go straight through."""
        return stored._replace(inverted=stored.inverted ^ int(self.bit))
