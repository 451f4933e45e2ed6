"""Carries object references from a source to a target.

A reference holds an address in its own file. So it is turned into a path when it is read, and into
a new reference when it is written.
"""

from __future__ import annotations

import contextlib
import enum
import sys
from collections.abc import Callable
from dataclasses import field
from typing import Any

import h5py
import numpy as np
from h5py import h5i, h5r, h5s, h5t

from tpose.core.box import Array
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import leaf
from tpose.core.options import EXTRACT, RULE
from tpose.formats.hdf5 import library
from tpose.formats.hdf5.datatypes import nested_types
from tpose.formats.hdf5.links import identity, path_of

_TO_REGION, _TO_ATTRIBUTE = 3, 4  # H5R_DATASET_REGION2 and H5R_ATTR


class Form(enum.Enum):
    """The kinds of reference, by their size in memory."""

    OBJECT = 8
    REGION = 12
    ANY = 64  # since HDF5 1.12; h5py does not know it


def form_of(kind: Any) -> Form:
    """The form of a reference type."""
    if kind == h5t.STD_REF_OBJ:
        return Form.OBJECT
    return Form.REGION if kind == h5t.STD_REF_DSETREG else Form.ANY


@frozen
class Reference:
    """Where a reference leads. Two are equal across files if they name the same object."""

    name: str | None
    path: str | None = field(default=None, compare=False, repr=False)
    region: Any = field(default=None, compare=False, repr=False)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with every `kind` in it changed, however deep in records and sequences."""
    if isinstance(value, kind):
        return change(value)
    if not isinstance(value, np.ndarray | np.void) or not value.dtype.hasobject:
        return value
    array = np.array(value)
    for part in array.dtype.names or np.ndindex(array.shape):  # its fields, or else its items
        array[part] = _mapped(array[part], kind, change)
    return array


def has_references(stored: Any) -> bool:
    """Whether an HDF5 type contains a reference at any depth."""
    return any(part.get_class() == h5py.h5t.REFERENCE for part in nested_types(stored))


def detached(values: Any, file: Any, paths: dict[Any, str]) -> Any:
    """Values as h5py has read them from `file`, with their references as paths."""

    def detach(reference: Any) -> Reference:
        try:
            item = file[reference]
        except (ValueError, KeyError):  # null, or its object was deleted
            return Reference(None)
        path = path_of(item.id, paths)
        is_region = isinstance(reference, h5py.RegionReference)
        region = h5r.get_region(reference, file.id) if is_region else None
        return Reference(leaf(path), path, region or None)

    return _mapped(values, h5py.Reference, detach)


def parsed(form: Form, data: bytes, owner: Any, paths: dict[Any, str]) -> Reference:
    """Where the reference `data` leads. `owner` is a low-level identifier in its file."""
    if form is Form.OBJECT:  # it holds the address by which the walk knows the object
        address = int.from_bytes(data, sys.byteorder)
        if known := paths.get((identity(owner)[0], (address, 0))):
            return Reference(leaf(known), known)
    raw, default, region = np.frombuffer(data, np.uint8).copy(), library.DEFAULT, None
    if not raw.any():
        return Reference(None)
    with contextlib.suppress(OSError):  # its object was deleted
        if form is Form.ANY:
            if (which := library.call("H5Rget_type", raw)) == _TO_ATTRIBUTE:
                raise TposeError(
                    f"{path_of(owner, paths)} refers to an attribute, which tpose cannot carry.",
                    f"Convert the other arrays with {EXTRACT}.",
                )
            item = library.call("H5Ropen_object", raw, default, default)
            if which == _TO_REGION:
                region = library.call("H5Ropen_region", raw, default, default)
        else:
            which = h5r.OBJECT if form is Form.OBJECT else h5r.DATASET_REGION
            item = library.call("H5Rdereference2", owner, default, which, raw)
            if form is Form.REGION:
                region = library.call("H5Rget_region", owner, which, raw)
        path = path_of(h5i.wrap_identifier(item), paths)
        return Reference(leaf(path), path, h5s.SpaceID(region) if region else None)
    return Reference(None)


class Linker:
    """Creates references in a target.

    `objects` opens the target's object for each source path. `moved` has the paths of the arrays
    whose axes move, to which a region reference cannot follow.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Callable[[], Any]] = {}
        self.moved: set[str] = set()

    def created(self, reference: Reference, form: Form, holder: str) -> Array | None:
        """The inverse of `parsed`; None for a null reference. `holder` is for messages."""
        if reference.path is None:
            return None
        if reference.path not in self.objects:
            raise TposeError(
                f"{holder} refers to {reference.path}, which is not part of the target.",
                f"Convert the whole file, or {EXTRACT} that too.",
            )
        if (region := reference.region) and reference.path in self.moved:
            raise TposeError(
                f"{holder} refers to a region of {reference.path}, whose axes would move.",
                f"Keep that array as it is with {RULE(f'{reference.path[1:]}=...', quoted=True)}.",
            )
        item, raw = self.objects[reference.path]().id, np.zeros(form.value, np.uint8)
        if form is not Form.ANY:
            which = h5r.DATASET_REGION if region else h5r.OBJECT
            library.call("H5Rcreate", raw, item, b".", which, region or -1)
        elif region:
            library.call("H5Rcreate_region", item, b".", region, library.DEFAULT, raw)
        else:
            library.call("H5Rcreate_object", item, b".", library.DEFAULT, raw)
        return raw
