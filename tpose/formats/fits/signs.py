"""Integers of the signedness that FITS lacks: uint16 is int16 with a BZERO of 32768.

The values of a source and of a target both pass the step `SignFlip`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

OFFSET_TYPES = {np.dtype("u1"): np.dtype("i1")} | {
    np.dtype(f">i{size}"): np.dtype(f">u{size}") for size in (2, 4, 8)
}
"""For each stored type of integer, the type that an offset turns it into."""


def sign_offset(dtype: np.dtype[Any]) -> int:
    """The BZERO that marks a type; 0 if FITS has the type itself."""
    if dtype.newbyteorder(">") not in OFFSET_TYPES.values():
        return 0
    return -128 if dtype.itemsize == 1 else 1 << (8 * dtype.itemsize - 1)
