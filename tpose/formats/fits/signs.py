"""Integers of the signedness that FITS lacks: uint16 is int16 with a BZERO of 32768.

Adding that offset only flips the highest bit, so the values are still moved exactly.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.access import Access, Inventory, Reader, View, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, cut_box, part, shape_of, slab
from tpose.core.in_file import InFile
from tpose.core.model import opaque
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


def _sign_bit(dtype: np.dtype[Any]) -> Array:
    return np.array(sign_offset(dtype), dtype).view(opaque(dtype))


def _marked(stored: InFile | None, bit: Array) -> InFile | None:
    """From FITS to FITS the two flips cancel, so the stored bytes can go from file to file."""
    return stored._replace(inverted=int(bit)) if stored else None


class SignFlippingReader(Reader):
    """The values of `dtype`, from a reader of the stored integers."""

    def __init__(self, reader: Reader, dtype: np.dtype[Any]) -> None:
        self._reader, self._dtype, self._bit = reader, dtype, _sign_bit(dtype)

    @property
    def access(self) -> Access:
        return self._reader.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._reader.read(box, out, work)
        np.bitwise_xor(out, self._bit, out=out)

    def in_file(self) -> InFile | None:
        return _marked(self._reader.in_file(), self._bit)

    def prefetch(self, box: Box) -> None:
        self._reader.prefetch(box)

    def strided(self, view: View) -> Reader | None:
        reader = self._reader.strided(view)
        return SignFlippingReader(reader, self._dtype) if reader else None


class SignFlippingWriter(Writer):
    """Takes values of `dtype`, for a writer of the stored integers, whose axes lie in `order`."""

    def __init__(self, writer: Writer, dtype: np.dtype[Any], order: Shape = ()) -> None:
        self._writer, self._dtype, self._bit, self._order = writer, dtype, _sign_bit(dtype), order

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
        return _marked(self._writer.in_file(), self._bit)

    def inventory(self, file_length: int | None) -> Inventory | None:
        return self._writer.inventory(file_length)
