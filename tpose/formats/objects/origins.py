"""Finds the files behind an array object, so that a job never replaces one with a part of itself.

Libraries are looked up in `sys.modules`, since a caller who has such an object has imported them.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tpose.core.errors import UsageError
from tpose.core.model import MAX_DEPTH
from tpose.formats.probes import is_store
from tpose.storage.files import leads_to
from tpose.storage.locations import Location


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` for the classes of a library that may not be installed."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def stored_at(array: Any) -> Location | None:
    """The array's place in a local file, if the file certainly holds what the object shows."""
    if is_instance(array, "h5py", "Dataset", "Group") and array and array.name:
        file = array.file
        is_plain = file.mode == "r" and file.driver == "sec2" and not file.swmr_mode
        if is_plain and leads_to(file.filename, file.id.get_vfd_handle()):
            return Location(file.filename, array.name.strip("/") or None)
    if is_instance(array, "numpy.lib.npyio", "NpzFile") and array.zip:
        stream = array.zip.fp
        is_named = isinstance(stream, io.BufferedReader) and not isinstance(stream.name, int)
        if is_named and leads_to(stream.name, stream.fileno()):
            return Location(os.fsdecode(stream.name))
    is_zarr = is_instance(array, "zarr", "Array")
    if is_zarr and type(array.store) is sys.modules["zarr.storage"].LocalStore:
        root = str(array.store.root)
        if is_store(root):
            return Location(root, array.path or None)
        return Location(os.path.join(root, array.path))
    return None


def origins_of(array: Any, depth: int = 0) -> Iterator[Location]:
    """The places that an object's values come from, as far as the object tells."""
    if hasattr(array, "_origins"):  # a view from `tpose.open`
        yield from array._origins
    elif stored := stored_at(array):
        yield stored
    elif is_instance(array, "zarr", "Array"):
        yield from _in_store(array.store, array.path or None)
    elif is_instance(array, "h5py", "Dataset", "Group"):
        if array:
            yield Location(array.file.filename, (array.name or "").strip("/") or None)
    elif is_instance(array, "xarray", "DataArray", "Dataset"):
        yield from _behind_xarray(array)
    elif type(array).__module__.startswith("xarray."):  # one of its wrappers for lazy indexing
        yield from origins_of(getattr(array, "_array", None))  # as its Zarr backend calls it
        yield from origins_of(getattr(array, "array", None))
    elif is_instance(array, "dask.array", "Array"):
        # `from_array` and `from_zarr` keep what they wrap in a layer of its own.
        for name, layer in array.dask.layers.items():
            if name.startswith("original-"):
                yield from (origin for each in layer.values() for origin in origins_of(each))
    elif isinstance(array, np.memmap) and array.filename:
        yield Location(str(array.filename))
    elif isinstance(array, np.ndarray):
        yield from origins_of(array.base)
    elif isinstance(array, memoryview):
        yield from origins_of(array.obj)
    elif isinstance(array, Mapping) and not is_instance(array, "numpy.lib.npyio", "NpzFile"):
        check_depth(depth)
        for each in array.values():
            yield from origins_of(each, depth + 1)


def check_depth(depth: int) -> None:
    """Refuse mappings that lie too deep within each other."""
    if depth >= MAX_DEPTH:
        raise UsageError(
            f"the source has mappings more than {MAX_DEPTH} deep, or holds itself.",
            "Give a flat mapping of names to arrays.",
        )


def _in_store(store: Any, name: str | None) -> Iterator[Location]:
    if is_instance(store, "zarr.storage", "WrapperStore"):
        yield from _in_store(store._store, name)
    elif is_instance(store, "zarr.storage", "LocalStore"):
        yield Location(str(store.root), name)
    elif is_instance(store, "zarr.storage", "ZipStore"):
        yield Location(str(store.path))
    elif "file" in getattr(getattr(store, "fs", None), "protocol", ()):  # as Dask opens a path
        yield Location(store.path, name)


def _behind_xarray(array: Any) -> Iterator[Location]:
    """A variable may be renamed or come from a group, so its name says nothing of its node."""
    variables = [*array.variables.values()] if hasattr(array, "data_vars") else [array.variable]
    for variable in (*variables, *(each.variable for each in array.coords.values())):
        found = list(origins_of(variable._data))
        path = variable.encoding.get("source") or array.encoding.get("source")
        yield from found or ([Location(str(path))] if path else [])
