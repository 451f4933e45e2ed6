"""Reads attributes through h5py's low-level interface.

A join describes thousands of files with dozens of attributes each. `h5py.AttributeManager` works
out the conversion anew for each attribute, which takes most of its time. Here that is done once
for each stored type.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5p, h5t

from tpose.core.encoding import decode_text, encode_text
from tpose.core.model import Opaque
from tpose.formats.hdf5.datatypes import cached_by_type, nested_types


class _Conversion(NamedTuple):
    dtype: np.dtype[Any] | None  # None if h5py cannot convert the type
    memory_type: Any
    is_text: bool
    classes: tuple[int, ...]  # of the type, and of every type within it


@cached_by_type
def _conversion(stored: Any) -> _Conversion:
    classes = tuple(part.get_class() for part in nested_types(stored))
    try:
        dtype = stored.dtype
        is_text = h5py.check_string_dtype(dtype.base) is not None
        return _Conversion(dtype, h5t.py_create(dtype), is_text, classes)
    except (TypeError, ValueError, KeyError):
        return _Conversion(None, None, False, classes)


def decoded(name: str | bytes) -> str:
    """A name or a string as text, keeping bytes that are not UTF-8."""
    return decode_text(name) if isinstance(name, bytes) else name


def encoded(name: str) -> bytes:
    """The inverse of `decoded`."""
    return encode_text(name)


def attribute_sizes(identifier: Any, creation: Any) -> dict[str, int]:
    """The bytes in each attribute of an object, in the order in which h5py lists them."""
    sizes: dict[str, int] = {}

    def note(name: bytes, info: Any) -> None:
        sizes[decoded(name)] = info.data_size

    tracked = creation.get_attr_creation_order() & h5p.CRT_ORDER_TRACKED
    index = h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME
    h5a.iterate(identifier, note, index_type=index, info=True)
    return sizes


class StoredAttribute:
    """An attribute of the object with this low-level identifier."""

    __slots__ = ("_attribute", "_conversion", "shape")

    def __init__(self, identifier: Any, name: str) -> None:
        self._attribute = h5a.open(identifier, encoded(name))
        self._conversion = _conversion(self._attribute.get_type())
        self.shape: tuple[int, ...] | None = self._attribute.shape  # None if it holds nothing

    @property
    def classes(self) -> tuple[int, ...]:
        """HDF5's class of the type, and of every type within it."""
        return self._conversion.classes

    def items(self) -> Any:
        """The array that h5py reads."""
        values = np.zeros(self.shape or (), self._conversion.dtype)
        self._attribute.read(values, self._conversion.memory_type)
        return values

    def value(self) -> Any:
        """As text, numbers or lists of them, which every format understands."""
        dtype, _, is_text, _ = self._conversion
        if dtype is None:
            return Opaque()
        if self.shape is None:
            return "" if is_text else np.empty(0, dtype)
        if not is_text and dtype.base.kind not in "biuf":
            return Opaque()
        try:
            values = self.items()
        except (OSError, TypeError, ValueError, KeyError):
            return Opaque()
        if not values.ndim:
            return decoded(values.item()) if is_text else values[()]
        return np.frompyfunc(decoded, 1, 1)(values).tolist() if is_text else values

    def netcdf_text(self) -> str | None:
        """Characters as netCDF4 shows them: all but the NULs. None for another type.

        HDF5 would end the text at the first NUL.
        """
        kind = self._attribute.get_type()
        if kind.is_variable_str() or self.shape is None:
            return None
        data = np.zeros(self.shape, f"V{kind.get_size()}")
        self._attribute.read(data, kind)
        return decoded(data.tobytes().replace(b"\0", b""))
