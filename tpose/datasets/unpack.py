"""`--unpack`: a source whose packed arrays show as the floats that they stand for.

An array is packed if it has the attribute `scale_factor` or `add_offset`. Every format shows its
own scaling under these names of CF. The arithmetic (`arrays/steps/scaling.py`) is done in the type
that xarray uses, so the result has the bits of xarray's values cast to the type that was asked for.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.arrays.steps.scaling import Scaling
from tpose.core.box import Array
from tpose.core.errors import TposeError, brief
from tpose.core.model import ArrayInfo
from tpose.core.options import UNPACK
from tpose.datasets.steps import with_steps
from tpose.formats.base import Source

SCALING = ("scale_factor", "add_offset")
MISSING = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")
_FLAGS = ("flag_values", "flag_masks", "flag_meanings")

_FLOAT32, _FLOAT64 = np.dtype("f4"), np.dtype("f8")


def is_packed(info: ArrayInfo) -> bool:
    """Whether an array's values mean something else than they say."""
    return any(key in info.attrs for key in SCALING)


def numbers(value: object) -> Array | None:
    """An attribute as a row of numbers, or None if it is something else."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int | float | np.number | np.ndarray) for each in items):
        return None
    row = np.ravel(items)
    return row if row.dtype.kind in "iuf" else None


class Packing(Scaling):
    """The scaling that an array's attributes ask for, and what becomes of those attributes."""

    @classmethod
    def of(cls, info: ArrayInfo, result: np.dtype[Any], subject: str) -> Packing:
        """From the attributes of the array that messages call `subject`."""
        if info.dtype.kind not in "iuf":
            raise TposeError(
                f"{subject} has a scale or an offset, but its type is {info.type_label}.",
                f"Leave out {UNPACK}, or name another array after the file and a colon.",
            )
        scale, offset = (_one_number(info.attrs, key, subject) for key in SCALING)
        stored = _with_sign(info.dtype, info.attrs.get("_Unsigned"))
        missing: list[Any] = []
        for key in MISSING:
            if (values := numbers(info.attrs.get(key))) is not None:
                if key == "_FillValue" and stored != info.dtype:
                    values = _as_stored(values, info.dtype, stored)
                missing += [each for each in values if each == each and each not in missing]
        working = _working(stored, scale, offset)
        if stored.kind == "f" and not missing and any(key in info.attrs for key in MISSING):
            working = stored.newbyteorder("=")  # xarray leaves floats whose fill value is NaN
        return cls(stored, working, result, scale, offset, tuple(missing))

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        """The array once it is unpacked. No attribute describes the stored items any more."""
        attrs = {k: v for k, v in info.attrs.items() if k not in (*SCALING, *MISSING, "_Unsigned")}
        if any(key in attrs for key in RANGES):
            attrs = self._with_unpacked_ranges(attrs, info.dtype)
        if "flag_values" in attrs or "flag_masks" in attrs:
            attrs = self._with_unpacked_flags(attrs, info.dtype)
        return replace(super().describe(info), attrs=attrs)

    def _with_unpacked_flags(self, attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
        """Sea ice in hundredths may mark land as 254, which becomes 2.54. Floats have no bits."""
        values = numbers(attrs.get("flag_values"))
        if "flag_masks" in attrs or values is None:
            return {key: value for key, value in attrs.items() if key not in _FLAGS}
        if values.dtype.kind == "f" and dtype.kind != "f":  # they are unpacked already
            return attrs
        return attrs | {"flag_values": self._unmasked(values, dtype)}

    def _unmasked(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """The numbers of an attribute, unpacked. `dtype` is the type that the array declares."""
        if self.stored != dtype:
            values = _as_stored(values, dtype, self.stored)
        return replace(self, missing=()).scaled(values)

    def _with_unpacked_ranges(self, attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
        """Limits that are floats beside packed integers are in unpacked units already."""
        result = dict(attrs)
        packed = {
            key: limits
            for key in RANGES
            if (limits := numbers(attrs.get(key))) is not None
            if limits.dtype.kind != "f" or (dtype.kind == "f" and key != "actual_range")
        }
        for key in packed:
            del result[key]
        for key, limits in packed.items():
            values = self._unmasked(limits, dtype)
            if self.scale is not None and self.scale < 0:  # the least item is the greatest value
                values = values[::-1]
                key = {"valid_min": "valid_max", "valid_max": "valid_min"}.get(key, key)
            result[key] = values[0] if values.size == 1 else values
        return result


def _one_number(attrs: Mapping[str, Any], key: str, subject: str) -> Any:
    if key not in attrs:
        return None
    if (values := numbers(attrs[key])) is None or values.size != 1:
        raise TposeError(
            f"the {key} of {subject} is not one number: {brief(repr(attrs[key]), 60)}.",
            f"Correct that attribute, or leave out {UNPACK}.",
        )
    # A float from JSON stays Python's, so that NumPy takes it in the type of the arithmetic.
    return attrs[key] if type(attrs[key]) is float else values[0]


def _with_sign(dtype: np.dtype[Any], unsigned: object) -> np.dtype[Any]:
    """Classic netCDF has no unsigned types, and marks them with `_Unsigned`."""
    change = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, str(unsigned).lower()))
    return np.dtype(f"{dtype.byteorder}{change}{dtype.itemsize}") if change else dtype


def _as_stored(values: Array, declared: np.dtype[Any], stored: np.dtype[Any]) -> Array:
    """Numbers of the declared type with the sign that is meant: -1 as a byte is 255."""
    with np.errstate(all="ignore"):
        cast = values.astype(declared)
    return cast.view(stored) if (cast == values).all() else values


def _working(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    """CF gives the values the type of the scale and the offset. Otherwise float64 is safe."""
    if any(each is not None and np.result_type(each) != _FLOAT32 for each in (scale, offset)):
        return _FLOAT64
    wide_integers = stored.kind in "iu" and stored.itemsize == 4
    return _FLOAT64 if scale is None or (offset is not None and wide_integers) else _FLOAT32


def unpacked(source: Source, result: np.dtype[Any]) -> Source:
    """The source with its packed arrays as `result`. It is closed if that is refused."""
    return with_steps(
        source, lambda info, subject: Packing.of(info, result, subject) if is_packed(info) else None
    )
