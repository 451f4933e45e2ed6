"""What the types of numbers can hold, alike for NumPy's own and for those of ml_dtypes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpose.core.model import is_ml_type

FLOAT32, FLOAT64 = np.dtype("f4"), np.dtype("f8")


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is of real floating-point numbers, as bfloat16 is too."""
    return "float" in dtype.name if is_ml_type(dtype) else dtype.kind == "f"


def is_real(dtype: np.dtype[Any]) -> bool:
    """Whether a type is of booleans, integers or floats, of at most 64 bits."""
    is_whole = dtype.kind in "biu" and not is_ml_type(dtype)
    return (is_whole or is_float(dtype)) and dtype.itemsize <= 8


def float_info(dtype: np.dtype[Any]) -> Any:
    """`numpy.finfo`, for any float."""
    if not is_ml_type(dtype):
        return np.finfo(dtype.type)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest finite value of a real type, as Python's numbers."""
    if is_float(dtype):
        info = float_info(dtype)
        return float(info.min), float(info.max)
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def as_item(number: Any, dtype: np.dtype[Any]) -> Any:
    """The item for a missing value: the nearest float, or the same integer. Or else None."""
    number = number.item() if isinstance(number, np.generic) else number
    least, most = limits(dtype)
    if not is_float(dtype):
        return dtype.type(int(number)) if least <= number <= most and number % 1 == 0 else None
    with np.errstate(over="ignore"):
        item = dtype.type(number)
    return item if np.isinf(item) == math.isinf(number) else None


def has_infinity(dtype: np.dtype[Any]) -> bool:
    """Whether a type has one. The "fn" in the name of a float8 type stands for "finite"."""
    return is_float(dtype) and "fn" not in dtype.name


def holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether each value of one real type is a value of the other. float64 lacks some of int64."""
    (least, most), (own_least, own_most) = limits(wide), limits(narrow)
    if own_least < least or own_most > most:
        return False
    if not is_float(wide):
        return not is_float(narrow)
    info = float_info(wide)
    if not is_float(narrow):
        return bool(own_most <= 2 << info.nmant)
    own = float_info(narrow)
    is_as_fine = float(info.smallest_subnormal) <= float(own.smallest_subnormal)
    return is_as_fine and own.nmant <= info.nmant and has_infinity(wide) >= has_infinity(narrow)
