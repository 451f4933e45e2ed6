"""The names and attributes that HDF5 can store, but that stop a reader of netCDF.

Each rule was observed with netCDF-C, netCDF4, h5netcdf or xarray. A name that breaks one is
refused. An attribute that breaks one is left out, and a warning names it.
"""

from __future__ import annotations

import codecs
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.access import Workspace, Writer
from tpose.core.box import Array, Box
from tpose.core.encoding import decode_text, is_unicode
from tpose.core.errors import OneArrayError, TposeError, brief
from tpose.core.model import ArrayInfo, Group, Node, join, leaf, parent
from tpose.core.quantity import SCALING
from tpose.formats.hdf5.attributes import needs_json
from tpose.formats.hdf5.dimensions import NOT_COORDINATE
from tpose.formats.hdf5.nodes import encoded
from tpose.formats.hdf5.scales import dimension_name

_LONGEST_NAME = 255  # bytes. NC_MAX_NAME is 256, but netCDF-C does not terminate a name that long.
_ONE_VALUE = ("_FillValue", "valid_min", "valid_max", "_Unsigned", "dtype")
_TEXT = ("coordinates", "bounds", "calendar", "_Encoding")
_OF_SCALES = ("CLASS", "NAME")  # netCDF takes these for the marks of a dimension


def check_netcdf_names(nodes: Mapping[str, Node], *, from_netcdf: bool) -> None:
    """Refuse a group, array or axis whose name netCDF cannot show."""
    arrays = {name: node for name, node in nodes.items() if isinstance(node, ArrayInfo)}
    axes = {axis for info in arrays.values() for axis in info.names}
    for name, node in nodes.items():
        if not name or not isinstance(node, ArrayInfo | Group):
            continue
        own = leaf(name)
        # An array that only shares its name with an axis is stored under a longer one.
        aside = isinstance(node, ArrayInfo) and own in axes and node.names != (own,)
        fault = _name_fault(own, len(NOT_COORDINATE) if aside else 0)
        if fault or own.startswith(NOT_COORDINATE):
            raise OneArrayError(
                f"netCDF cannot hold an array or group named {brief(own, 60)!r}, "
                f"since the name {fault or 'starts with a prefix that netCDF reserves'}.",
                "Write HDF5, or convert an array alone under another name.",
                name,
            )
    for name, info in arrays.items():
        for axis in (dimension_name(info, number) for number in range(info.ndim)):
            fault = _name_fault(axis, 0)
            if "/" in axis or axis == ".":
                fault = "has a / in it, or is a lone dot"
            if not from_netcdf and isinstance(nodes.get(join(parent(name), axis)), Group):
                fault = "is that of a group beside the array"
            if fault:
                raise TposeError(
                    f"netCDF cannot hold the axis {brief(axis, 60)!r} of {name}, "
                    f"since the name {fault}.",
                    "Write HDF5 or Zarr instead.",
                )


class Utf8Writer(Writer):
    """Refuses strings that are not UTF-8, since one of them makes netCDF4 reject the array."""

    def __init__(self, writer: Writer, name: str) -> None:
        self._writer, self._name = writer, name

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        if not all(map(is_unicode, data.flat)):
            raise TposeError(
                f"{self._name} has a string that is not UTF-8, which netCDF cannot hold.",
                "Write HDF5 instead.",
            )
        self._writer.write(box, data, work)


def _name_fault(name: str, prefix: int) -> str | None:
    """What is wrong with a name, in words that follow "the name"."""
    if not is_unicode(name):
        return "is not UTF-8"
    if len(name.encode()) + prefix > _LONGEST_NAME:
        return f"is longer than {_LONGEST_NAME - prefix} bytes"
    if name[0] <= " " or name[0] == "\x7f" or "\0" in name:
        return "starts with a space or has a control character"
    return None


def netcdf_attribute(key: str, value: Any, node: Node, *, from_netcdf: bool) -> tuple[bool, Any]:
    """Whether readers of netCDF can take an attribute of `node`, and the value to store."""
    # netCDF-C lists a name as it is stored, and then looks for the name in its composed form.
    if _name_fault(key, 0) or not unicodedata.is_normalized("NFC", key):
        return False, value
    # netCDF-C passes over an attribute that holds floats of another size than 4 or 8 bytes.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f":
        if value.dtype.itemsize > 8:
            return False, value
        value = value.astype("f4") if value.dtype.itemsize == 2 else value
    if not isinstance(node, ArrayInfo):
        return key != "coordinates" or isinstance(value, str), value
    if key == "_FillValue" and not from_netcdf:
        fill = _typed_fill(value, node)
        return fill is not None, fill
    return _suits_array(key, value, node, from_netcdf), value


def _suits_array(key: str, value: Any, info: ArrayInfo, from_netcdf: bool) -> bool:
    if key in SCALING:
        return _is_one(value, "iuf") and info.dtype.kind in "iuf"
    if key.startswith("_Quantize"):  # netCDF-C reads these into one int, whatever they hold
        return _is_one(value, "iu")
    if key in _ONE_VALUE:
        return needs_json(value) or np.size(value) == 1
    if key in _TEXT and not isinstance(value, str):
        return False
    if key == "_Encoding":  # xarray decodes every array that has one
        return _is_encoding(value) and (info.dtype == "S1" or (from_netcdf and info.is_text))
    return from_netcdf or key not in _OF_SCALES


def _is_one(value: Any, kinds: str) -> bool:
    """Whether a value is one number of one of NumPy's kinds."""
    return not needs_json(value) and np.size(value) == 1 and np.asarray(value).dtype.kind in kinds


def _is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
    except (LookupError, ValueError):
        return False
    return True


def _typed_fill(value: Any, info: ArrayInfo) -> Any:
    """`_FillValue` as one item of the array's type, or None if it is no such item."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if info.dtype.kind not in "iuf":
        if needs_json(value) or not isinstance(value, str | bytes):
            return None
        data = encoded(value) if isinstance(value, str) else value
        if info.is_text:
            text = decode_text(data)
            return np.array([text]) if is_unicode(text) else None  # a list is stored as strings
        return np.array(data, "S1") if len(data) <= 1 else None
    if not _is_one(value, "biuf"):
        return None
    given = np.ravel(value)[0]
    with np.errstate(all="ignore"):
        fill = given.astype(info.dtype.newbyteorder("="))
    if info.dtype.kind == "f":  # 1e20 as a double means the float32 that is nearest to it
        return fill if np.isfinite(fill) == np.isfinite(given) else None
    return fill if fill.item() == given.item() else None
