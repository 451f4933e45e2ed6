"""Reads attributes through HDF5's own functions.

A join describes thousands of files with dozens of attributes each. h5py wraps each attribute, its
type and its shape in objects, and works out the conversion anew, which takes several times as long
as HDF5 takes to read it. Here the identifiers stay integers, and the conversion is worked out once
for each stored type.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5p, h5s, h5t
from h5py._objects import phil

from tpose.core.encoding import decode_text, encode_text
from tpose.core.model import Opaque
from tpose.formats.hdf5.datatypes import MOST_TYPES, nested_types
from tpose.formats.hdf5.library import DEFAULT, bound

_open, _read, _close = bound("H5Aopen", "ipi"), bound("H5Aread", "iip"), bound("H5Aclose", "i")
_type_of, _close_type = bound("H5Aget_type", "i"), bound("H5Tclose", "i")
_space_of, _close_space = bound("H5Aget_space", "i"), bound("H5Sclose", "i")
_extents = bound("H5Sget_simple_extent_dims", "ipp")
_class_of_space = bound("H5Sget_simple_extent_type", "i")
_encode, _reclaim = bound("H5Tencode", "ipp"), bound("H5Dvlen_reclaim", "iiip")
_Extents, _Size, _UsualEncoding = ctypes.c_uint64 * 32, ctypes.c_size_t * 1, ctypes.c_char * 64


class _Conversion(NamedTuple):
    dtype: np.dtype[Any] | None  # None if h5py cannot convert the type
    memory_type: Any
    is_text: bool
    classes: tuple[int, ...]  # of the type, and of every type within it
    is_plain: bool = False  # whether the items are numbers, or strings of a fixed length
    lists_objects: bool = False  # whether each item is a sequence of references to objects


_conversions: dict[bytes, _Conversion] = {}  # by the type's encoding, which outlives its file


def _conversion(stored: Any) -> _Conversion:
    classes = tuple(part.get_class() for part in nested_types(stored))
    try:
        dtype = stored.dtype
        is_text = h5py.check_string_dtype(dtype.base) is not None
        is_plain = dtype.base.kind in "biufS"
        lists_objects = classes[0] == h5t.VLEN and stored.get_super() == h5t.STD_REF_OBJ
        return _Conversion(dtype, h5t.py_create(dtype), is_text, classes, is_plain, lists_objects)
    except (TypeError, ValueError, KeyError):
        return _Conversion(None, None, False, classes)


def _encoding(kind: int) -> bytes | None:
    buffer, size = _UsualEncoding(), _Size()
    size[0] = len(buffer)
    if _encode(kind, buffer, size) < 0:
        return None
    if size[0] > len(buffer):  # it has only told the size
        _encode(kind, buffer := ctypes.create_string_buffer(size[0]), size)
    return buffer.raw[: size[0]]


def _sequences(attribute: int, kind: int, space: int, count: int) -> list[bytes] | None:
    """The references of each of `count` sequences, as in memory, eight bytes for each."""
    pairs = (ctypes.c_size_t * (2 * count))()  # a length and a pointer, as in `hvl_t`
    if _read(attribute, kind, pairs) < 0:
        return None
    found = [ctypes.string_at(at, 8 * n) for n, at in zip(pairs[::2], pairs[1::2], strict=True)]
    _reclaim(kind, space, DEFAULT, pairs)
    return found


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

    __slots__ = ("_conversion", "_items", "_name", "_owner", "references", "shape")

    def __init__(self, identifier: Any, name: str) -> None:
        self._owner, self._name, self._items = identifier, encoded(name), None
        self.references: list[bytes] | None = None  # for DIMENSION_LIST; see `_sequences`
        with phil:
            attribute = _open(identifier.id, self._name, DEFAULT)
            kind, space = _type_of(attribute), _space_of(attribute)
            try:
                self._load(attribute, kind, space)
            finally:
                _close_space(space)
                _close_type(kind)
                _close(attribute)

    def _load(self, attribute: int, kind: int, space: int) -> None:
        rank = _extents(space, extents := _Extents(), None)
        if rank < 0 or (encoding := _encoding(kind)) is None:
            raise OSError(f"the attribute {decoded(self._name)} cannot be opened")
        if (conversion := _conversions.get(encoding)) is None:
            if len(_conversions) >= MOST_TYPES:
                _conversions.clear()
            stored = h5a.open(self._owner, self._name).get_type()
            conversion = _conversions[encoding] = _conversion(stored)
        self._conversion = conversion
        is_empty = not rank and _class_of_space(space) == h5s.NULL
        self.shape: tuple[int, ...] | None = None if is_empty else tuple(extents[:rank])
        if self.shape is not None and conversion.is_plain:
            items: Any = np.zeros(self.shape, conversion.dtype)
            if _read(attribute, conversion.memory_type.id, items.ctypes.data) >= 0:
                self._items = items
        elif conversion.lists_objects and rank == 1:
            self.references = _sequences(attribute, kind, space, extents[0])

    @property
    def classes(self) -> tuple[int, ...]:
        """HDF5's class of the type, and of every type within it."""
        return self._conversion.classes

    def items(self) -> Any:
        """The array that h5py reads."""
        if self._items is not None:
            return self._items
        values = np.zeros(self.shape or (), self._conversion.dtype)
        h5a.open(self._owner, self._name).read(values, self._conversion.memory_type)
        return values

    def value(self) -> Any:
        """As text, numbers or lists of them, which every format understands."""
        dtype, is_text = self._conversion.dtype, self._conversion.is_text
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
        attribute = h5a.open(self._owner, self._name)
        kind = attribute.get_type()
        if kind.is_variable_str() or self.shape is None:
            return None
        data = np.zeros(self.shape, f"V{kind.get_size()}")
        attribute.read(data, kind)
        return decoded(data.tobytes().replace(b"\0", b""))
