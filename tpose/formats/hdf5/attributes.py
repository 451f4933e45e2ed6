"""Writes attributes. Unchanged ones from an HDF5 source are copied with their stored type."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t

from tpose.core.model import Opaque
from tpose.formats.hdf5 import library, stored_items
from tpose.formats.hdf5.datatypes import has_pointers, portable_copy
from tpose.formats.hdf5.nodes import (
    NETCDF_MARKS,
    REBUILT,
    Hdf5Details,
    decoded,
    encoded,
    is_encodable,
)
from tpose.formats.hdf5.references import Linker

# CF requires these to have the type of their variable, which a source in JSON does not record.
_LIKE_THE_VARIABLE = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}
_LIKE_THE_VARIABLE |= {"flag_values", "flag_masks"}
# Readers assume that these are as the libraries write them, and crash on anything else.
_RESERVED = {*REBUILT, *NETCDF_MARKS, "DIMENSION_LABELS"}
_LONGEST_NAME = 65_000  # bytes; the length is stored in 16 bits
MAX_RANK = 32  # of a dataset, and of an attribute


class CString(bytes):
    """Text for a NUL-terminated type of just its length. h5py's own strings are NUL-padded."""


def write_attributes(
    item: Any,
    attrs: Mapping[str, Any],
    details: Hdf5Details | None,
    linker: Linker,
    *,
    netcdf: bool,
) -> None:
    """Give `item` its attributes, in the source's order."""
    waiting = dict(attrs)
    if details and (details.attrs or details.hidden):
        source = details.open()
        types_fit = details.netcdf or not netcdf  # netCDF has fewer attribute types than HDF5
        for name in map(decoded, source.attrs):
            unchanged = name in waiting and waiting[name] is details.attrs.get(name)
            if name in details.hidden or (unchanged and types_fit):
                _copy(source, item, name, linker, details)
                waiting.pop(name, None)
    for name, value in waiting.items():
        if isinstance(value, CString):
            kind = h5t.C_S1.copy()
            kind.set_size(len(value))
            attribute = h5a.create(item.id, encoded(name), kind, h5s.create(h5s.SCALAR))
            attribute.write(np.array(bytes(value)), kind)
        elif not isinstance(value, Opaque):
            like = getattr(item, "dtype", None) if name in _LIKE_THE_VARIABLE else None
            item.attrs[encoded(name)] = _storable(value, like, netcdf)


def can_store(name: str, value: Any, *, from_hdf5: bool) -> bool:
    """Whether HDF5 can hold an attribute's name, and would not take it for one of its own.

    `from_hdf5` says that the attribute goes from one plain HDF5 file to another.
    """
    if from_hdf5:
        return name not in _RESERVED
    if not name or not is_encodable(name) or len(encoded(name)) > _LONGEST_NAME:
        return False
    marks_scale = name == "CLASS" and isinstance(value, str) and value == "DIMENSION_SCALE"
    return not marks_scale and name not in _RESERVED


def needs_json(value: Any) -> bool:
    """Whether HDF5 has no type for a value, so that it is stored as JSON text."""
    if isinstance(value, Opaque | np.ndarray | np.generic | bytes):
        return False
    try:
        items = np.array(value, object).ravel().tolist()
        if all(isinstance(item, str) and is_encodable(item) for item in items):
            return np.array(value, object).ndim > MAX_RANK
        array = np.array(value)
    except (ValueError, RuntimeError):  # ragged, or nested too deep
        return True
    if array.dtype.kind not in "biuf" or array.ndim > MAX_RANK:
        return True
    # Beside a float, or beside an integer of the other sign, a large integer would be rounded.
    pairs = zip(items, array.ravel().tolist(), strict=True)
    return any(isinstance(item, int) and item != stored for item, stored in pairs)


def _storable(value: Any, like: np.dtype[Any] | None, netcdf: bool) -> Any:
    """A value as h5py should store it. It gets the type `like`, if that changes no number."""
    value = json.dumps(value) if needs_json(value) else value
    if isinstance(value, str):
        if not netcdf or not value.isascii():  # as netCDF4 does; h5netcdf garbles other chars
            return np.array(encoded(value), h5py.string_dtype())
        return np.bytes_(encoded(value)) if value else h5py.Empty("S1")
    array = np.asarray(value)
    if array.dtype.kind == "U":
        texts = array.ravel() if netcdf else array  # netCDF's attributes have one axis
        return np.frompyfunc(encoded, 1, 1)(texts).astype(h5py.string_dtype())
    if like is not None and like.kind in "iuf" and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            cast = array.astype(like.newbyteorder("="))
        array = cast if np.array_equal(cast, array, equal_nan=True) else array
    if netcdf and array.dtype.kind != "S":
        # netCDF-C cannot open a file with an enumeration that has no name.
        array = array.ravel().view("i1" if array.dtype.kind == "b" else array.dtype.str)
    return array


def _copy(source: Any, target: Any, name: str, linker: Linker, details: Hdf5Details) -> None:
    old = h5a.open(source.id, encoded(name))
    stored, space = portable_copy(old.get_type()), old.get_space()
    new = h5a.create(target.id, encoded(name), stored, space)
    if space.get_simple_extent_type() == h5s.NULL or not space.get_simple_extent_npoints():
        return
    if has_pointers(stored):
        items = stored_items.of_attribute(old, source.id, details.paths).ravel().tolist()
        holder = f"the attribute {name} of {details.path}"
        with stored_items.packed(stored, items, linker, holder) as buffer:
            library.call("H5Awrite", new, stored, buffer)
    else:
        old.read(values := np.zeros(old.shape, f"V{stored.get_size()}"), stored)
        new.write(values, stored)
