"""Integers of the signedness that FITS lacks: uint16 is int16 with a BZERO of 32768.

A source takes the step `SignFlip`, and a target the writer below.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.steps.signs import SignFlip
from tpose.core.access import Inventory, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, cut_box, part, shape_of, slab
from tpose.core.in_file import InFile
from tpose.core.sizes import MIB

WORKING = MIB
"""The bytes that a thread flips and writes at a time, so that they stay in its cache."""

OFFSET_TYPES = {np.dtype("u1"): np.dtype("i1")} | {
    np.dtype(f">i{size}"): np.dtype(f">u{size}") for size in (2, 4, 8)
}
"""For each stored type of integer, the type that an offset turns it into."""


def sign_offset(dtype: np.dtype[Any]) -> int:
    """The BZERO that marks a type; 0 if FITS has the type itself."""
    if dtype.newbyteorder(">") not in OFFSET_TYPES.values():
        return 0
    return -128 if dtype.itemsize == 1 else 1 << (8 * dtype.itemsize - 1)


class SignFlippingWriter(Writer):
    """Takes values of `dtype`, for a writer of the stored integers, whose axes lie in `order`."""

    def __init__(self, writer: Writer, dtype: np.dtype[Any], order: Shape = ()) -> None:
        self._writer, self._dtype, self._bit, self._order = (
            writer,
            dtype,
            SignFlip(dtype).bit,
            order,
        )

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        start, order = corner(box), self._order or tuple(range(data.ndim))
        for piece in cut_box(box, slab(data.shape, order, WORKING // data.itemsize), start, order):
            stored = work.array("signs", shape_of(piece), data.dtype, order)
            work.copy(stored, part(data, piece, start))
            self._writer.write(piece, np.bitwise_xor(stored, self._bit, out=stored), work)

    def reshaped(self, shape: Shape, order: Shape) -> Writer | None:
        writer = self._writer.reshaped(shape, order)
        return SignFlippingWriter(writer, self._dtype, order) if writer else None

    def in_file(self) -> InFile | None:
        stored = self._writer.in_file()
        return SignFlip(self._dtype).in_file(stored) if stored else None

    def inventory(self, file_length: int | None) -> Inventory | None:
        return self._writer.inventory(file_length)
