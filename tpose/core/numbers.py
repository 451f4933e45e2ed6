"""What the types of numbers can hold, alike for NumPy's own and for those of ml_dtypes."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.ml_floats import ML_TYPES, FloatLayout, is_ml_type, name_of, numeric

FLOAT32, FLOAT64 = np.dtype("f4"), np.dtype("f8")
_IEEE = {
    2: FloatLayout(2, 10, 15, 0x7BFF, 0x7E00),
    4: FloatLayout(4, 23, 127, 0x7F7F_FFFF, 0x7FC0_0000),
    8: FloatLayout(8, 52, 1023, 0x7FEF_FFFF_FFFF_FFFF, 0x7FF8_0000_0000_0000),
}


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is of real floating-point numbers, as bfloat16 is too."""
    return name_of(dtype) in ML_TYPES if is_ml_type(dtype) else dtype.kind == "f"


def is_real(dtype: np.dtype[Any]) -> bool:
    """Whether a type is of booleans, integers or floats, of at most 64 bits."""
    is_whole = dtype.kind in "biu" and not is_ml_type(dtype)
    return (is_whole or is_float(dtype)) and dtype.itemsize <= 8


def layout_of(dtype: np.dtype[Any]) -> FloatLayout:
    """The bits of any type for which `is_real` and `is_float` hold."""
    return ML_TYPES.get(name_of(dtype)) or _IEEE[dtype.itemsize]


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest finite value of a real type, as Python's numbers."""
    if is_float(dtype):
        own = layout_of(dtype)
        return -own.value(own.largest) if own.signed else own.value(0), own.value(own.largest)
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def as_item(number: Any, dtype: np.dtype[Any]) -> Any:
    """The item for a missing value: the nearest float, or the same integer. Or else None.

    The number may be the text of a header.
    """
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        if is_float(dtype):
            item = numeric(dtype).type(float(number))
            return item if np.isinf(item) == math.isinf(float(number)) else None
        whole = int(number) if str(number).strip().lstrip("-").isdecimal() else float(number)
        if dtype.kind in "iu" and int(whole) == whole:
            return dtype.type(int(whole))
    return None


def has_infinity(dtype: np.dtype[Any]) -> bool:
    """Whether a type has one. The "fn" in the name of a float8 type stands for "finite"."""
    return is_float(dtype) and "fn" not in name_of(dtype)


def holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether each value of one real type is a value of the other. float64 lacks some of int64."""
    (least, most), (own_least, own_most) = limits(wide), limits(narrow)
    if own_least < least or own_most > most:
        return False
    if not is_float(wide):
        return not is_float(narrow)
    info = layout_of(wide)
    if not is_float(narrow):
        return bool(own_most <= 2 << info.nmant)
    own = layout_of(narrow)
    is_as_fine = info.value(info.signed) <= own.value(own.signed)  # the least above zero
    return is_as_fine and own.nmant <= info.nmant and has_infinity(wide) >= has_infinity(narrow)


def is_among(items: Array, few: Any) -> Array:
    """`numpy.isin` for a few numbers. Its default way overflows on large uint64 in NumPy 2.0."""
    return np.isin(items, few, kind="sort")
