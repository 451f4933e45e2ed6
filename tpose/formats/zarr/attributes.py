"""Attributes as JSON, and xarray's two ways of recording axis names and missing values."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.model import Opaque, leaf

NAMES = "_ARRAY_DIMENSIONS"  # Zarr 2 only
UNLIMITED = "_nc_unlimited"  # a root group's unlimited dimensions; xarray hides names with _nc
MISSING = "_FillValue"  # in Zarr 2 it is the array's own fill value; in 3, an attribute


def without_nczarr(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF-C keeps lists of its own of axes and arrays, and believes those above xarray's."""
    return {key: value for key, value in attrs.items() if not key.lower().startswith("_nczarr_")}


def listed_names(attrs: Mapping[str, Any]) -> Any:
    """An array's axes as netCDF-C lists them, or else as xarray does."""
    record = attrs.get("_nczarr_array")
    paths = record.get("dimension_references") if isinstance(record, dict) else None
    if isinstance(paths, list) and paths:
        return [leaf(str(path)) for path in paths]
    return attrs.get(NAMES)


def to_json(attrs: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The attributes that JSON can hold, and the names of the others."""
    kept = {name: _plain(value) for name, value in attrs.items() if not isinstance(value, Opaque)}
    return kept, [name for name in attrs if name not in kept]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, np.complexfloating):  # only a missing value is ever one
        return encode_missing(value)
    if isinstance(value, np.ndarray | np.generic):
        return (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    return value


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
    """The inverse of `decode_missing`."""
    if isinstance(item, np.complexfloating):
        return [encode_missing(item.real), encode_missing(item.imag)]
    if isinstance(item, np.floating):
        return base64.b64encode(struct.pack("<d", item)).decode()
    return base64.b64encode(item).decode() if isinstance(item, bytes) else _plain(item)


def missing_item(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Any:
    """The declared missing value in the array's type, or None if there is no usable one."""
    value = attrs.get(MISSING)
    if dtype.kind == "S" and isinstance(value, str | bytes):
        return np.bytes_(
            value.encode(errors="surrogateescape") if isinstance(value, str) else value
        )
    given = np.ravel(value if isinstance(value, int | float | np.generic | np.ndarray) else [])
    kinds = "biufc" if dtype.kind == "c" else "biuf"
    if dtype.kind not in kinds or given.size != 1 or given.dtype.kind not in kinds:
        return None
    with np.errstate(all="ignore"):
        item = given.astype(dtype)[0]
    return item if dtype.kind in "fc" or item == given[0] else None
