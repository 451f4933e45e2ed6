"""A strided array that lies in an open file: what a NumPy view is to memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from tpose.core.box import Box, Shape, corner, shape_of
from tpose.core.errors import TposeError


class InFile(NamedTuple):
    """`offset` is where the first item lies. Strides count bytes, and may be negative."""

    descriptor: int
    label: str  # the file's name in messages
    offset: int
    shape: Shape
    strides: Shape
    itemsize: int
    inverted: int = 0  # bits of each item that the file holds inverted, as FITS does with signs

    def part(self, box: Box) -> InFile:
        """The items of a box."""
        offset = self.offset + sum(map(operator.mul, corner(box), self.strides))
        return self._replace(offset=offset, shape=shape_of(box))

    def transpose(self, axes: Sequence[int]) -> InFile:
        """The same items with the axes in another order."""
        shape, strides = (tuple([each[n] for n in axes]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def ends_early(label: str) -> TposeError:
    """The error for a read that finds the end of the file where values should be."""
    return TposeError(
        f"{label} ends before its data does.",
        "It is damaged, or was changed while it was read: check it.",
    )
