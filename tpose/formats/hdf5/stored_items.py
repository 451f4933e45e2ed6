"""Carries items that hold strings of any length, sequences or references between HDF5 files.

h5py converts every field of such an item to a NumPy type and back, which cuts the last letter off
a string that fills its field, and misreads big-endian sequences. So these items are read in their
stored type, in which HDF5 gives a C pointer for each part of variable length. Only the pointers
are replaced: a record {int32, char *} becomes `StoredItem(its 16 bytes, (b"roof",))`.
"""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from h5py import h5s, h5t

from tpose.core.box import Array, Shape
from tpose.core.encoding import encode_text
from tpose.core.frozen import frozen
from tpose.formats.hdf5 import library
from tpose.formats.hdf5.datatypes import cached_by_type, has_pointers
from tpose.formats.hdf5.references import Form, Linker, Reference, form_of, parsed

_POINTER, _SEQUENCE = struct.Struct("P"), struct.Struct("NP")  # char *, and hvl_t


@frozen
class StoredItem:
    """One item, or all of one sequence. Two are equal if they hold the same bits."""

    plain: bytes  # as stored, with zeros for pointers and padding
    pointed: tuple[Any, ...]  # for each pointer: bytes or None, `StoredItem`, or a `Reference`

    def references(self) -> Iterator[Reference]:
        """The references at any depth."""
        for value in self.pointed:
            if isinstance(value, StoredItem):
                yield from value.references()
            elif isinstance(value, Reference):
                yield value

    def __sizeof__(self) -> int:
        return 128 + sum(map(sys.getsizeof, (self.plain, *self.pointed)))


class _Null(str):
    __slots__ = ()


NULL = _Null()
"""A null pointer in an array of text. It equals "", and only an HDF5 target tells the two apart."""


class _Layout(NamedTuple):
    size: int
    mask: Array | None  # 255 for each byte of an item that holds a value; None if all do
    # The offset of each pointer, and what it leads to: None stands for a string.
    pointers: list[tuple[int, _Layout | Form | None]]


def _leaves(kind: Any, offset: int) -> Iterator[tuple[int, Any]]:
    """The fields of a type with their offsets, through records and arrays."""
    if kind.get_class() == h5t.COMPOUND:
        for number in range(kind.get_nmembers()):
            start = offset + kind.get_member_offset(number)
            yield from _leaves(kind.get_member_type(number), start)
    elif kind.get_class() == h5t.ARRAY and (has_pointers(kind) or kind.detect_class(h5t.COMPOUND)):
        base = kind.get_super()
        for number in range(math.prod(kind.get_array_dims())):
            yield from _leaves(base, offset + number * base.get_size())
    else:
        yield offset, kind


@cached_by_type
def _layout(kind: Any) -> _Layout:
    mask = np.zeros(kind.get_size(), np.uint8)
    pointers: list[tuple[int, _Layout | Form | None]] = []
    for offset, field in _leaves(kind, 0):
        if field.get_class() == h5t.VLEN:
            pointers.append((offset, _layout(field.get_super())))
        elif field.get_class() == h5t.REFERENCE:
            pointers.append((offset, form_of(field)))
        elif has_pointers(field):
            pointers.append((offset, None))
        else:
            mask[offset : offset + field.get_size()] = 255
    return _Layout(len(mask), None if mask.all() else mask, pointers)


def read(
    kind: Any, shape: Shape, into: Callable[[Array], object], owner: Any, paths: dict[Any, str]
) -> Array:
    """The items that `into` puts into a buffer. References lead into the file of `owner`."""
    layout, count = _layout(kind), math.prod(shape)

    def plain(data: bytes, layout: _Layout) -> bytes:
        if layout.mask is None:
            return data
        return (np.frombuffer(data, np.uint8).reshape(-1, layout.size) & layout.mask).tobytes()

    def pointed(data: bytes, at: int, to: _Layout | Form | None) -> Any:
        if to is None:
            return ctypes.c_char_p(_POINTER.unpack_from(data, at)[0]).value
        if isinstance(to, Form):
            return parsed(to, data[at : at + to.value], owner, paths)
        length, address = _SEQUENCE.unpack_from(data, at)
        inner = bytes((ctypes.c_char * (length * to.size)).from_address(address)) if length else b""
        starts = range(0, len(inner), to.size) if to.pointers else ()
        found = [pointed(inner, start + at, each) for start in starts for at, each in to.pointers]
        return StoredItem(plain(inner, to), tuple(found))

    buffer = np.zeros(count * layout.size, np.uint8)
    into(buffer)
    try:
        data = buffer.tobytes()
        masked, size = plain(data, layout), layout.size
        items = (
            StoredItem(
                masked[start : start + size],
                tuple([pointed(data, start + at, to) for at, to in layout.pointers]),
            )
            for start in range(0, len(data), size)
        )
        return np.fromiter(items, object, count).reshape(shape)
    finally:
        library.call("H5Dvlen_reclaim", kind, h5s.create_simple((count,)), library.DEFAULT, buffer)


def nulls(item: Any, shape: Shape, spaces: tuple[Any, Any]) -> Array:
    """Which strings of a dataset's selection are null pointers, which h5py gives as empty ones."""
    kind, pointers = item.get_type(), np.zeros(shape, np.uintp)
    library.call("H5Dread", item, kind, *spaces, library.DEFAULT, pointers)
    found = np.asarray(pointers == 0)
    space = h5s.create_simple((pointers.size,))
    library.call("H5Dvlen_reclaim", kind, space, library.DEFAULT, pointers)
    return found


def of_text(text: str) -> StoredItem:
    """A string, or `NULL`, as an item for `packed`."""
    return StoredItem(bytes(_POINTER.size), (None if text is NULL else encode_text(text),))


def of_attribute(attribute: Any, owner: Any, paths: dict[Any, str]) -> Array:
    """The items of an attribute of `owner`, which is a low-level identifier."""
    kind, shape = attribute.get_type(), attribute.shape
    return read(
        kind, shape, lambda out: library.call("H5Aread", attribute, kind, out), owner, paths
    )


def fill_value(item: Any, paths: dict[Any, str]) -> Array:
    """The fill value of the dataset with the low-level identifier `item`, as a `StoredItem`."""
    kind, creation = item.get_type(), item.get_create_plist()
    return read(
        kind, (), lambda out: library.call("H5Pget_fill_value", creation, kind, out), item, paths
    )


@contextmanager
def packed(kind: Any, items: Sequence[StoredItem], linker: Linker, holder: str) -> Iterator[Array]:
    """A buffer for HDF5 to write, whose pointers hold within the context.

    `holder` is what messages call the items.
    """
    alive: list[Any] = []
    to_destroy: list[Array] = []

    def address(data: bytearray) -> int:
        alive.append(pinned := (ctypes.c_char * len(data)).from_buffer(data))
        return ctypes.addressof(pinned)

    def with_pointers(plain: bytes, pointed: Sequence[Any], layout: _Layout) -> bytearray:
        data = bytearray(plain)
        for number, value in enumerate(pointed):
            item, place = divmod(number, len(layout.pointers))
            at, to = layout.pointers[place]
            at += item * layout.size
            if isinstance(to, Form):
                if (made := linker.created(value, to, holder)) is not None:
                    data[at : at + to.value] = made.tobytes()
                    if to is Form.ANY:
                        to_destroy.append(made)
            elif to is not None and value.plain:
                inner = with_pointers(value.plain, value.pointed, to)
                _SEQUENCE.pack_into(data, at, len(inner) // to.size, address(inner))
            elif to is None and value is not None:
                _POINTER.pack_into(data, at, address(bytearray(value + b"\0")))
        return data

    try:
        plain = b"".join([item.plain for item in items])
        pointed = [value for item in items for value in item.pointed]
        yield np.frombuffer(with_pointers(plain, pointed, _layout(kind)), np.uint8)
    finally:
        for reference in to_destroy:
            library.call("H5Rdestroy", reference)
