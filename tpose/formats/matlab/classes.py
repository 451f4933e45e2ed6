"""MATLAB's classes of arrays, and the NumPy types that stand for them."""

from __future__ import annotations

from typing import Any

import numpy as np

CLASS_ATTRIBUTE = "MATLAB_class"
CLASSES = {
    "double": "f8", "single": "f4", "logical": "?",
    "uint8": "u1", "uint16": "u2", "uint32": "u4", "uint64": "u8",
    "int8": "i1", "int16": "i2", "int32": "i4", "int64": "i8",
    "char": "u2",  # UTF-16 code units, which keep `CLASS_ATTRIBUTE` so as not to pass for numbers
}  # fmt: skip


def pair_of(part: np.dtype[Any]) -> np.dtype[Any]:
    """The record in which MATLAB stores a complex number."""
    return np.dtype([("real", part), ("imag", part)])


def complex_of(part: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy has no complex integers, so those stay records."""
    return np.dtype(f"{part.byteorder}c{2 * part.itemsize}") if part.kind == "f" else pair_of(part)


def part_of(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The type of the real part, if `dtype` is complex."""
    if dtype.kind == "c":
        return np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")
    return dtype[0] if dtype.names and dtype == pair_of(dtype[0]) else None
