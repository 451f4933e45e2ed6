"""Reads an array's `Quantity` from CF's attributes, and writes a result's back to them.

NIfTI and FITS show their scaling under CF's names too. A scale for each band has no spelling in CF,
so such an array gets neither a scale nor a unit, and only its own header's attributes tell them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.numbers import as_item
from tpose.core.quantity import SCALING, PerPosition, Quantity, uniform

MISSING = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")
FLAGS = ("flag_values", "flag_masks", "flag_meanings")
UNSIGNED = "_Unsigned"
ATTRIBUTES = frozenset({"units", *SCALING, *MISSING, UNSIGNED})
# A lower and an upper limit, which change places under a negative factor.
_PAIRS = (
    ("valid_min", "valid_max"),
    ("actual_min", "actual_max"),
    ("data_min", "data_max"),
    ("DATAMIN", "DATAMAX"),
    ("nifti_cal_min", "nifti_cal_max"),
)
OPPOSITE = {**dict(_PAIRS), **{high: low for low, high in _PAIRS}}
_OTHER_SIGN = {("i", "true"): "u", ("u", "false"): "i"}


def numbers(value: object) -> Array | None:
    """An attribute as a row of numbers, or None if it is something else."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int | float | np.number | np.ndarray) for each in items):
        return None
    row = np.ravel(items)
    return row if row.dtype.kind in "iuf" else None


def one_number(value: object) -> Any:
    """An attribute as one number, or None if it is something else."""
    if value is None or (values := numbers(value)) is None or values.size != 1:
        return None
    # A float from JSON stays Python's, so that NumPy takes it in the type of the arithmetic.
    return value if type(value) is float else values[0]


def as_meant(values: Array, declared: np.dtype[Any], meant: np.dtype[Any]) -> Array:
    """Numbers of the declared type with the sign that is meant: -1 as a byte is 255."""
    if declared == meant:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(declared)
    return cast.view(meant) if (cast == values).all() else values


def with_limits(
    attrs: Mapping[str, Any], limits: Mapping[str, Array], *, is_reversed: bool
) -> dict[str, Any]:
    """The attributes with converted `limits`, which change places if the order `is_reversed`.

    For example, a `valid_min` of 2 that is multiplied by -1 is a `valid_max` of -2.
    """
    result = {k: v for k, v in attrs.items() if not (is_reversed and k in limits)}
    for key, values in limits.items():
        if is_reversed:
            key, values = OPPOSITE.get(key, key), values[::-1]
        items = values if key in RANGES else values.astype(float).tolist()  # CF wants its own type
        result[key] = items[0] if values.size == 1 else items
    return result


def of_attributes(info: ArrayInfo) -> Quantity:
    """What CF's attributes say. One that is not what CF asks for says nothing."""
    attrs, unit = info.attrs, info.attrs.get("units")
    kind = _OTHER_SIGN.get((info.dtype.kind, str(attrs.get(UNSIGNED)).lower()))
    meant, missing = Quantity(kind=kind).item_type(info.dtype), list[Any]()
    for key in MISSING:
        if key in attrs and (values := numbers(attrs[key])) is not None:
            values = as_meant(values, info.dtype, meant)
            missing += [each for each in values if each == each and each not in missing]
    scale, offset = (one_number(attrs.get(key)) for key in SCALING)
    unit = unit if isinstance(unit, str) and unit else None
    return Quantity(unit, scale, offset, tuple(missing), kind)


def read(info: ArrayInfo) -> ArrayInfo:
    """The array with the quantity of its attributes, and with what only the old one says."""
    found = of_attributes(info)
    if old := info.quantity:  # a join may have given it values for each position
        kept = {
            name: value
            for name, value in vars(old).items()
            if isinstance(value, PerPosition) or _is_absent(getattr(found, name))
        }
        found = replace(found, **kept)
    return info if found == (old or Quantity()) else replace(info, quantity=found)


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def written(info: ArrayInfo) -> ArrayInfo:
    """The array with CF's attributes for whatever of its quantity they do not say yet."""
    if not info.quantity or info.quantity == (said := of_attributes(info)):
        return info
    quantity, attrs = info.quantity, dict(info.attrs)
    wanted = [uniform(each) for each in (quantity.unit, quantity.scale, quantity.offset)]
    is_number = info.dtype.kind in "iuf"
    is_spelled = not any(isinstance(each, PerPosition) for each in wanted[1:])
    have = (said.unit, said.scale, said.offset)
    for key, new, old in zip(("units", *SCALING), wanted, have, strict=True):
        if isinstance(new, PerPosition) or not is_spelled or (quantity.is_packed and not is_number):
            attrs.pop(key, None)
        elif new is not None and (old is None or new != old):
            attrs[key] = float(new) if isinstance(new, int | np.integer) else new
    found = (as_item(each, info.dtype) for each in quantity.missing)  # -9999 is no unsigned byte
    if is_number and not said.missing and (items := [each for each in found if each is not None]):
        attrs |= {"_FillValue": items[0]} | (
            {"missing_value": np.array(items)} if items[1:] else {}
        )
    return replace(info, attrs=attrs)


def has_uneven_scale(info: ArrayInfo) -> bool:
    """Whether the scale or the offset differs between positions, as only some headers can say."""
    both = (info.quantity.scale, info.quantity.offset) if info.quantity else ()
    return any(isinstance(uniform(each), PerPosition) for each in both)
