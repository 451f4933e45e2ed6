"""Attributes as JSON, and xarray's two ways of recording axis names and missing values."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.encoding import encode_text
from tpose.core.model import ArrayInfo, leaf
from tpose.core.quantity import SCALING
from tpose.formats.zarr.json_text import Converter, UnrepresentableError

NAMES = "_ARRAY_DIMENSIONS"  # Zarr 2 only
UNLIMITED = "_nc_unlimited"  # a root group's unlimited dimensions; xarray hides names with _nc
MISSING = "_FillValue"  # in Zarr 2 it is the array's own fill value; in 3, an attribute
_OPERANDS = (*SCALING, "missing_value")  # xarray computes with these, so text is of no use


def without_nczarr(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop netCDF-C's own lists of axes and arrays, which it would trust even when stale."""
    return {key: value for key, value in attrs.items() if not key.lower().startswith("_nczarr_")}


def listed_names(attrs: Mapping[str, Any]) -> Any:
    """An array's axes as netCDF-C lists them, or else as xarray does."""
    record = attrs.get("_nczarr_array")
    paths = record.get("dimension_references") if isinstance(record, dict) else None
    if isinstance(paths, list) and paths:
        return [leaf(str(path)) for path in paths]
    return attrs.get(NAMES)


def to_json(attrs: Mapping[str, Any], owner: str, version: int) -> tuple[dict[str, Any], list[str]]:
    """The attributes that JSON can hold, and a phrase for each thing that it cannot.

    Zarr 2 keeps attributes in a file of their own, where a bare NaN does not harm the array.
    """
    kept: dict[str, Any] = {}
    lost = []
    for key, value in attrs.items():
        converter = Converter(finite_only=version == 3)
        name = converter.json_value(key)
        subject = f"the attribute {name} of /{owner}"
        try:
            converted = converter.convert(value)
        except UnrepresentableError:
            lost.append(subject)
            continue
        if (name != key and name in attrs) or (key in _OPERANDS and converter.quoted_numbers):
            lost.append(subject)
            continue
        kept[name] = converted
        if converter.escaped_text:
            lost.append(f"bytes that are not UTF-8 in {subject} (escaped)")
        if converter.quoted_numbers:
            lost.append(f"NaN or infinity in {subject} (written as text)")
        if converter.rounded_numbers or (key in SCALING and _is_narrow_float(value)):
            lost.append(f"the type of {subject} (it becomes float64)")
    return kept, lost


def _is_narrow_float(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy and value.dtype.kind == "f" and value.dtype.itemsize < 8


def stored_missing(info: ArrayInfo, version: int) -> Any:
    """The array's `_FillValue` attribute as it is written, or None if it must be left out.

    xarray fails to open a whole group if one such attribute does not suit its array's type. In
    Zarr 3 it accepts the attribute for numbers only.
    """
    value, kind = info.attrs.get(MISSING), info.dtype.kind
    if kind in "OU":
        return value if version == 2 and isinstance(value, str | bytes) else None
    if (item := missing_item(info.attrs, info.dtype)) is None:
        # An integer may be out of range on purpose, as 255 is for signed bytes with `_Unsigned`.
        whole = isinstance(value, int | np.integer) and abs(int(value)) < 2**64
        return value if kind in "iu" and whole else None
    if version == 2:
        return encode_missing(item) if kind == "c" else value
    return None if kind == "S" else encode_missing(item)


def decode_missing(value: Any, dtype: np.dtype[Any]) -> Any:
    """Zarr 3's `_FillValue` attribute as a value: floats and bytes are in base 64."""
    try:
        if isinstance(value, str) and dtype.kind == "f":
            return dtype.type(_decode_float(value))
        if isinstance(value, list) and len(value) == 2 and dtype.kind == "c":
            return dtype.type(complex(*map(_decode_float, value)))
        if isinstance(value, str) and dtype.kind == "S":
            return base64.b64decode(value)
    except (TypeError, ValueError, struct.error):
        pass
    return value


def _decode_float(text: str) -> float:
    return float(struct.unpack("<d", base64.b64decode(text))[0])


def encode_missing(item: Any) -> Any:
    """The inverse of `decode_missing`, for a NumPy number."""
    if isinstance(item, np.complexfloating):
        return [encode_missing(item.real), encode_missing(item.imag)]
    if isinstance(item, np.floating):
        return base64.b64encode(struct.pack("<d", item)).decode()
    return item.item()


def missing_item(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Any:
    """The declared missing value in the array's type, or None if there is no usable one."""
    value = attrs.get(MISSING)
    if dtype.kind == "S" and isinstance(value, str | bytes):
        try:
            text = encode_text(value) if isinstance(value, str) else value
        except UnicodeError:
            return None
        return np.bytes_(text) if len(text) <= dtype.itemsize else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    given = np.ravel(value if isinstance(value, int | float | np.generic | np.ndarray) else [])
    kinds = "biufc" if dtype.kind == "c" else "biuf"
    if dtype.kind not in kinds or given.size != 1 or given.dtype.kind not in kinds:
        return None
    with np.errstate(all="ignore"):
        item = given.astype(dtype)[0]
    if dtype.kind in "fc":  # rounding is usual, but an overflow would mask infinities
        return item if np.isfinite(item) == np.isfinite(given[0]) else None
    return item if item == given[0] else None
