"""Carries object references from a source to a target.

A reference holds an address in its own file. So it is turned into a path when it is read, and into
a new reference when it is written.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Any

import h5py
import numpy as np
from h5py import h5r

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import leaf
from tpose.formats.hdf5.datatypes import nested_types
from tpose.formats.hdf5.nodes import path_of


@frozen
class Reference:
    """Where a reference leads. Two are equal across files if they name the same object."""

    name: str | None
    path: str | None = field(default=None, compare=False)
    region: Any = field(default=None, compare=False)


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
    """Values from `file` with their references as paths."""

    def detach(reference: Any) -> Reference:
        try:
            item = file[reference]
        except (ValueError, KeyError):  # null, or its object was deleted
            return Reference(None)
        path = path_of(item, paths)
        is_region = isinstance(reference, h5py.RegionReference)
        region = h5r.get_region(reference, file.id) if is_region else None
        return Reference(leaf(path), path, region or None)

    return _mapped(values, h5py.Reference, detach)


class Linker:
    """Creates references in a target.

    `objects` opens the target's object for each source path. `moved` has the paths of the arrays
    whose axes move, to which a region reference cannot follow.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Callable[[], Any]] = {}
        self.moved: set[str] = set()

    def attached(self, values: Any, holder: str) -> Any:
        """The inverse of `detached`. `holder` is what messages call the values."""

        def attach(reference: Reference) -> Any:
            if reference.path is None:
                return None
            if reference.path not in self.objects:
                raise TposeError(
                    f"{holder} refers to {reference.path}, which is not part of the target.",
                    "Convert the whole file, or --extract that too.",
                )
            if reference.region and reference.path in self.moved:
                raise TposeError(
                    f"{holder} refers to a region of {reference.path}, whose axes would move.",
                    f"Keep that array as it is with --rule '{reference.path[1:]}=...'.",
                )
            item = self.objects[reference.path]()
            if reference.region:
                return h5r.create(item.id, b".", h5r.DATASET_REGION, reference.region)
            return item.ref

        return _mapped(values, Reference, attach)
