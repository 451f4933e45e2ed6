"""Rounds numbers to another type in NumPy: to the nearest, with ties to even."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.ml_floats import is_ml_type
from tpose.core.numbers import FLOAT32, FLOAT64, has_infinity, is_float, limits


def to_integers(values: Array, out: Array) -> Array:
    """Fill `out` with the nearest integers, and return which values lie beyond its type."""
    least, most = limits(out.dtype)
    if values.dtype.kind == "f":
        values = np.rint(values.astype(FLOAT64))
        low, high = values < least, values >= float(most + 1)
    else:
        values = values.astype("u1") if values.dtype.kind == "b" else values
        low, high = values < least, values > most
    out[...] = values
    out[low], out[high] = least, most
    beyond: Array = low | high
    return beyond


def to_floats(values: Array, out: Array, infinite: Array) -> Array:
    """Likewise for floats. ml_dtypes turns what is too large for some of its types into NaN."""
    if is_ml_type(out.dtype) and values.dtype != FLOAT32:
        values = _rounded_to_odd(values.astype(FLOAT64))
    out[...] = values
    beyond: Array = ~(np.isfinite(out) | np.isnan(values) | (infinite & has_infinity(out.dtype)))
    least, most = limits(out.dtype)
    out[beyond] = np.where(values[beyond] > 0, most, least)
    return beyond


def _rounded_to_odd(doubles: Array) -> Array:
    """A float32 that rounds to fewer bits as the double does. Older ml_dtypes round twice."""
    singles = doubles.astype(FLOAT32)
    bits, is_inexact = singles.view("u4"), (singles < doubles) | (singles > doubles)
    bits -= np.abs(singles) > np.abs(doubles)
    bits |= is_inexact
    return singles


def beside(missing: Any, values: Array) -> Array:
    """For values that have been rounded to the `missing` item, the nearest other items."""
    least, most = limits(missing.dtype)
    upwards = (missing == least) | ((values >= missing.item()) & (missing != most))
    if is_float(missing.dtype):
        return np.asarray(
            np.nextafter(missing, np.where(upwards, most, least).astype(missing.dtype))
        )
    sides = np.array([max(least, int(missing) - 1), min(most, int(missing) + 1)], missing.dtype)
    return np.asarray(sides[upwards.astype(int)])
