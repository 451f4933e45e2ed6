"""bfloat16 and the float8 types, and the stand-ins that arrays have for them within tpose.

Users get the types of ml_dtypes. But its release 0.7 takes a second to import, since NumPy compares
each of the ufunc promoters that it registers with all earlier ones. To move items, or to cast them
in a compiled loop, needs only the type's name and layout. So a description holds a `stand_in`,
which is raw bytes under that name, and `numeric` gives the real type where NumPy must see values.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np


class FloatLayout(NamedTuple):
    """The bits of a float. A *code* is those of a number without its sign."""

    size: int
    nmant: int  # bits of the fraction, as in `numpy.finfo`
    bias: int
    largest: int  # the code of the greatest finite number
    nan: int  # the code of the usual NaN; where that is the sign bit, there is no -0
    signed: bool = True  # the one type without a sign has no zero either

    def value(self, code: int) -> float:
        """The finite number that a code stands for."""
        exponent, fraction = divmod(code, 1 << self.nmant)
        if exponent == 0 and self.signed:
            return math.ldexp(fraction, 1 - self.bias - self.nmant)
        return math.ldexp(fraction + (1 << self.nmant), exponent - self.bias - self.nmant)


ML_TYPES = {
    "bfloat16": FloatLayout(2, 7, 127, 0x7F7F, 0x7FC0),
    "float8_e4m3fn": FloatLayout(1, 3, 7, 0x7E, 0x7F),
    "float8_e5m2": FloatLayout(1, 2, 15, 0x7B, 0x7E),
    "float8_e8m0fnu": FloatLayout(1, 0, 127, 0xFE, 0xFF, signed=False),
    "float8_e4m3fnuz": FloatLayout(1, 3, 8, 0x7F, 0x80),
    "float8_e5m2fnuz": FloatLayout(1, 2, 16, 0x7F, 0x80),
}
# NumPy tells raw bytes of one size apart only by the names of their fields.
_STAND_INS = {
    name: np.dtype([(f"ml_dtypes.{name}", f"V{each.size}")]) for name, each in ML_TYPES.items()
}
_NAMES = {dtype: name for name, dtype in _STAND_INS.items()}
# What the frameworks call them. NumPy would read "f16" as a float of 16 bytes.
_OTHER_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def stand_in(name: str) -> np.dtype[Any]:
    """The stand-in for one of `ML_TYPES`."""
    return _STAND_INS[name]


def for_numpy(name: str) -> np.dtype[Any] | str:
    """A type's name as a user gives it, in a form that `numpy.dtype` takes without ml_dtypes."""
    name = _OTHER_NAMES.get(name, name)
    return _STAND_INS.get(name, name)


def described(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A user's type as descriptions hold it: the reverse of `numeric`."""
    return _STAND_INS.get(dtype.name, dtype) if is_ml_type(dtype) and dtype.isnative else dtype


def numeric(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of ml_dtypes for a stand-in, which imports that library. Any other type stays."""
    if dtype not in _NAMES:
        return dtype
    import ml_dtypes

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _NAMES[dtype]))
    return found


def is_ml_type(dtype: np.dtype[Any]) -> bool:
    """Whether a type is one of ml_dtypes', or a stand-in. Its `kind` and `str` then say nothing."""
    return dtype.type.__module__ == "ml_dtypes" or (dtype.names is not None and dtype in _NAMES)


def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, also for a stand-in."""
    return _NAMES.get(dtype) or dtype.name
