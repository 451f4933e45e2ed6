"""HDF5's datatypes: what they hold, their types in NumPy, and their copies for a target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import h5py
import numpy as np
from h5py import h5t

from tpose.core.model import TEXT

T = TypeVar("T")
MOST_TYPES = 256  # in a cache


def cached_by_type(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of an HDF5 type by the type's encoding, which outlives its file."""
    known: dict[bytes, T] = {}

    @functools.wraps(function)
    def cached(kind: Any) -> T:
        if (result := known.get(encoding := kind.encode())) is None:
            if len(known) >= MOST_TYPES:
                known.clear()
            result = known[encoding] = function(kind)
        return result

    return cached


def nested_types(kind: Any) -> Iterator[Any]:
    """A type, and every type within it."""
    yield kind
    if kind.get_class() in (h5t.VLEN, h5t.ARRAY):
        yield from nested_types(kind.get_super())
    elif kind.get_class() == h5t.COMPOUND:
        for number in range(kind.get_nmembers()):
            yield from nested_types(kind.get_member_type(number))


def is_pointer(kind: Any) -> bool:
    """Whether an item stands for something that is stored elsewhere in its file."""
    if kind.get_class() == h5t.STRING:
        return bool(kind.is_variable_str())
    return kind.get_class() in (h5t.VLEN, h5t.REFERENCE)


def has_pointers(kind: Any) -> bool:
    """Whether a type holds a string of any length, a sequence or a reference, at any depth."""
    return any(map(is_pointer, nested_types(kind)))


def can_be_filled(kind: Any) -> bool:
    """Whether a new dataset of this type can be given its source's fill value.

    A reference has nothing to lead to yet. And if a sequence holds pointers, all filled items share
    what those lead to, which HDF5 frees when the first item is written.
    """
    return not any(
        part.get_class() == h5t.REFERENCE
        or (part.get_class() == h5t.VLEN and has_pointers(part.get_super()))
        for part in nested_types(kind)
    )


def portable_copy(kind: Any) -> Any:
    """An equal type, in the oldest encoding that can express it.

    A type remembers the version of the file format that it was read from, and a plain copy would
    bring that along: one boolean attribute could put a target out of reach of older readers.
    """
    if kind.get_class() == h5t.ENUM:
        base = kind.get_super()
        if base.get_size() == 8 and base.get_sign() == h5t.SGN_NONE:
            return kind.copy()  # h5py passes a member's value as a signed 64-bit number
        copy = h5t.enum_create(base)
        for number in range(kind.get_nmembers()):
            copy.enum_insert(kind.get_member_name(number), kind.get_member_value(number))
    elif kind.get_class() == h5t.COMPOUND:
        copy = h5t.create(h5t.COMPOUND, kind.get_size())
        for number in range(kind.get_nmembers()):
            member = portable_copy(kind.get_member_type(number))
            copy.insert(kind.get_member_name(number), kind.get_member_offset(number), member)
    elif kind.get_class() == h5t.ARRAY:
        copy = h5t.array_create(portable_copy(kind.get_super()), kind.get_array_dims())
    elif kind.get_class() == h5t.VLEN:
        copy = h5t.vlen_create(portable_copy(kind.get_super()))
    else:
        return kind.copy()
    return copy if copy == kind else kind.copy()


def has_padded_strings(kind: Any) -> bool:
    """Whether a fixed-length string can end before bytes that are not zero.

    HDF5 shows b"ab\\0xy" of a NUL-terminated type, and b"ab   " of a space-padded one, as b"ab".
    """
    if kind.get_class() != h5t.STRING or kind.is_variable_str():
        return False
    if kind.get_strpad() == h5t.STR_NULLTERM:
        return bool(kind.get_size() > 1)
    return bool(kind.get_strpad() == h5t.STR_SPACEPAD)


@cached_by_type
def item_types(stored: Any) -> dict[bool, tuple[np.dtype[Any], bool, str | None]]:
    """NumPy's type for a stored one, whether its layout is exact, and what h5py cannot do.

    The key says whether the items are wanted `verbatim`, for an HDF5 target, or converted.
    """
    return {False: (*_type(stored, False), _problem(stored)), True: (*_type(stored, True), None)}


def _problem(stored: Any) -> str | None:
    """Why h5py cannot read values of this type correctly, or None."""
    for base in (part.get_super() for part in nested_types(stored) if part.get_class() == h5t.VLEN):
        numeric = base.get_class() in (h5t.INTEGER, h5t.FLOAT) and base.get_size() > 1
        if numeric and base.get_order() == h5t.ORDER_BE:
            return "h5py misreads its variable-length sequences of big-endian numbers"
    dtype = _type(stored, False)[0]
    is_converted = bool(dtype.hasobject or dtype.names)
    if any(map(_is_beyond_h5py, nested_types(stored))) if is_converted else has_pointers(stored):
        return "h5py cannot convert its items, so only an HDF5 target can take them"
    return None


def _is_beyond_h5py(field: Any) -> bool:
    """Whether a field is a sequence of records with pointers, or opaque with a foreign tag."""
    if field.get_class() == h5t.VLEN:
        return field.get_super().get_class() == h5t.COMPOUND and has_pointers(field.get_super())
    return field.get_class() == h5t.OPAQUE and not _type(field, False)[1]


def _type(stored: Any, verbatim: bool) -> tuple[np.dtype[Any], bool]:
    """The type of the items that a reader gives, and whether the file lays them out so."""
    if verbatim and stored.get_class() != h5t.STRING and has_pointers(stored):
        return np.dtype(object), False  # see `stored_items.py`
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return np.dtype(f"V{stored.get_size()}"), False
    if dtype.hasobject and not dtype.subdtype:
        return (TEXT if h5py.check_string_dtype(dtype) else dtype), False
    if dtype.kind == "S":  # NumPy pads with zeros, as all of HDF5's strings do but Fortran's
        exact = stored.get_strpad() != h5t.STR_SPACEPAD
    else:
        exact = not dtype.hasobject and bool(stored == h5t.py_create(dtype, logical=True))
    if verbatim and not exact and (dtype.kind != "S"):
        return np.dtype(f"V{stored.get_size()}"), False
    return (np.dtype([("value", dtype)]) if dtype.subdtype else dtype), exact
