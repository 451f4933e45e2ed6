"""What netCDF writes where no value was written. netCDF4 masks it, though no attribute names it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.model import ArrayInfo

# Bytes have no value to spare, so netCDF's own tools take none of them for missing.
_DEFAULTS = {
    "i2": -32767,
    "i4": -(2**31) + 1,
    "i8": -(2**63) + 2,
    "u2": 65535,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def default_fill(dtype: np.dtype[Any]) -> Any:
    """The item of a type, or None if it has none."""
    found = _DEFAULTS.get(dtype.str[1:])
    return None if found is None else dtype.type(found)


def implied_missing(info: ArrayInfo) -> tuple[Any, ...]:
    """The default fill of a netCDF variable, unless it has a `_FillValue`."""
    item = None if "_FillValue" in info.attrs else default_fill(info.dtype)
    return () if item is None else (item,)
