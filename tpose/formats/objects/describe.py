"""Finds what an array object knows about itself: its type, chunks, axis names and attributes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import ML_TYPES
from tpose.core.model import (
    TEXT,
    ArrayInfo,
    Dataset,
    Group,
    Names,
    Node,
    Opaque,
    ancestors,
    join,
    with_groups,
)
from tpose.core.tensors import of_tensor
from tpose.formats.objects.origins import check_depth, is_instance
from tpose.storage.locations import is_array_object

# HDF5's own bookkeeping for dimension scales and netCDF, which means nothing outside its file.
_STRUCTURAL = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Coordinates")
_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
# What xarray's encoding may hold that leaves the values as they are in memory.
_KEPT_ENCODING = ("coordinates", "bounds", "grid_mapping")


@frozen
class DescribedObject:
    """An object as a dataset."""

    dataset: Dataset
    values: Mapping[str, Any]  # for each array, something that takes a tuple of slices
    warnings: tuple[str, ...] = ()


def contents_of(array: Any, label: str, depth: int = 0) -> DescribedObject:
    """Describe an object. Our own views do so themselves."""
    if hasattr(array, "_contents"):
        info, warnings = array._contents()
        return DescribedObject(Dataset("array", {"": info}), {"": array}, warnings)
    if is_instance(array, "xarray", "DataArray", "Dataset"):
        return _of_xarray(array, label)
    if is_instance(array, "h5py", "Dataset"):
        return _of_h5py(array, label)
    if isinstance(array, Mapping):
        return _of_mapping(array, label, depth)
    if is_instance(array, "torch", "Tensor"):
        array = of_tensor(array, label)
    if isinstance(array, np.ma.MaskedArray):
        if np.ma.is_masked(array):
            raise UsageError(
                f"{label} has masked items, and its mask would be lost.",
                "Give array.filled(value), or array.data for the values under the mask.",
            )
        array = array.data
    info = _described(array, label)
    if is_instance(array, "zarr", "Array"):
        attrs = dict(info.attrs)
        names = attrs.pop(_XARRAY_NAMES, None) or getattr(array.metadata, "dimension_names", None)
        has_fill = not info.dtype.hasobject and array.fill_value is not None
        fill = np.array(array.fill_value, array.dtype).tobytes() if has_fill else None
        info = replace(info, names=_names(names, info.ndim), attrs=attrs, fill=fill)
    return DescribedObject(Dataset("array", {"": info}), {"": array})


def _of_mapping(given: Any, label: str, depth: int) -> DescribedObject:
    """As in a checkpoint, mappings within it are groups, and plain values are attributes."""
    check_depth(depth)
    is_npz = is_instance(given, "numpy.lib.npyio", "NpzFile")
    if (is_npz and not given.zip) or (is_instance(given, "h5py", "Group") and not given):
        raise UsageError(f"{label} is closed.", "Give the path of its file.")
    attrs = _attributes(getattr(given, "attrs", {}))
    nodes: dict[str, Node] = {"": Group(attrs)}
    values, warnings = dict[str, Any](), list[str]()
    for key, item in given.items():
        name = str(key)
        if not isinstance(key, str | int | np.integer) or {"", ".", ".."} & set(name.split("/")):
            raise UsageError(
                f"{label} has the key {brief(repr(key))}, which is no name for an array.",
                "Use names such as 'images' or 'train/images'.",
            )
        if isinstance(item, list | tuple):
            item = _of_list(item, f"{name} of {label}")
        elif is_instance(item, "xarray", "DataArray") and not item.coords:
            item = item.rename(None)
        if isinstance(item, np.generic) or not is_array_object(item):
            attrs |= _attributes({name: item})
            continue
        inner = contents_of(item, f"{name} of {label}", depth + 1)
        for path, node in inner.dataset.nodes.items():
            if nodes.setdefault(join(name, path), node) is not node:
                raise _named_twice(join(name, path), label)
        values |= {join(name, path): each for path, each in inner.values.items()}
        warnings += inner.warnings
    if clash := next((up for path in nodes for up in ancestors(path) if up in values), None):
        raise _named_twice(clash, label)
    if not values and not depth:
        raise UsageError(f"{label} holds no arrays.", "Give a mapping of names to arrays.")
    return DescribedObject(Dataset("mapping", with_groups(nodes)), values, tuple(warnings))


def _named_twice(path: str, label: str) -> UsageError:
    return UsageError(f"{label} has two things named {brief(path)}.", "Rename one of them.")


def _of_list(items: Any, label: str) -> Any:
    """A list of numbers or of strings, such as the labels of some images, is an array."""
    for kinds, dtype in ((str, object), (int | float | np.number | np.bool_, None)):
        if all(isinstance(each, kinds) for each in items):
            return np.array(items, dtype)
    raise UsageError(
        f"{label} is a list of other things than numbers or strings.",
        "Make it one array, as with numpy.stack, or a mapping.",
    )


def _described(array: Any, label: str) -> ArrayInfo:
    """What the usual attributes of an array say."""
    if not isinstance(array.dtype, np.dtype) or hasattr(array, "__cuda_array_interface__"):
        raise UsageError(
            f"{label} is not an array of a NumPy type in the host's memory.",
            "Give it as a NumPy array, as from tensor.cpu().numpy(), or use tpose.transpose.",
        )
    if not all(isinstance(extent, int | np.integer) for extent in array.shape):
        raise UsageError(
            f"{label} has the unknown shape {brief(array.shape)}.",
            "For a Dask array, call compute_chunk_sizes() first.",
        )
    shape, dtype = tuple(map(int, array.shape)), array.dtype
    if dtype.kind in "OT":
        dtype = TEXT  # the reader refuses any item that is not a string
    elif dtype.hasobject or (dtype.isbuiltin == 2 and dtype.name not in ML_TYPES):
        raise UsageError(
            f"{label} has the type {brief(dtype)}, which no file format holds.",
            "View it as plain integers, or convert it with astype.",
        )
    attrs = getattr(array, "attrs", None) or {}
    return ArrayInfo(
        shape,
        dtype,
        _names(getattr(array, "dims", None), len(shape)),
        _attributes({key: attrs[key] for key in attrs if key not in _STRUCTURAL}),
        chunks=_chunks(array, len(shape)),
    )


def _names(names: Any, rank: int) -> Names:
    fits = isinstance(names, tuple | list) and len(names) == rank
    return tuple(str(name) if name else None for name in names) if fits else (None,) * rank


def _chunks(array: Any, rank: int) -> tuple[int, ...] | None:
    """Dask lists the extent of every chunk along each axis, of which the largest counts."""
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) != rank or not rank:
        return None
    return tuple(max(1, int(np.max(extents))) for extents in chunks)


def _attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """A value that is not data, such as a reference, is one that no target can hold."""
    return {str(key): value if _is_data(value) else Opaque() for key, value in attrs.items()}


def _is_data(value: object, depth: int = 0) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_data([*value.values()], depth)
    if isinstance(value, list | tuple):
        return depth < 32 and all(_is_data(item, depth + 1) for item in value)
    return value is None or isinstance(value, str | bytes | int | float | np.generic | np.ndarray)


def _of_h5py(array: Any, label: str) -> DescribedObject:
    """A dataset of a file that is in memory or open for writing."""
    if not array or array.shape is None:
        raise UsageError(f"{label} is closed or has no shape.", "Give a dataset of an open file.")
    info = _described(array, label)
    texts = {
        key: value.tolist()
        for key, value in array.attrs.items()
        if key in info.attrs and isinstance(value, np.ndarray) and _is_data(value.tolist())
        if value.dtype.hasobject
    }
    fill = None if info.dtype.hasobject else np.array(array.fillvalue, array.dtype).tobytes()
    names = tuple(axis.label or None for axis in array.dims)
    info = replace(info, names=names, attrs={**info.attrs, **texts}, fill=fill)
    scales = [scale.name for axis in array.dims for scale in axis.values()]
    warnings = [f"the dimension scales of {label} are left out: {listing(scales)}."] * bool(scales)
    is_text = (array.dtype.metadata or {}).get("vlen") in (str, bytes)
    values = array.asstr(errors="surrogateescape") if is_text else array
    return DescribedObject(Dataset("array", {"": info}), {"": values}, tuple(warnings))


def _of_xarray(given: Any, label: str) -> DescribedObject:
    """The values are taken as xarray shows them, but for times, which are encoded as in CF."""
    if not hasattr(given, "data_vars"):
        if given.name in given.coords and given.variable.equals(given[given.name].variable):
            given = given.coords.to_dataset()  # such as `ds.lat`
        elif given.coords or given.name:
            name = given.name if given.name and given.name not in given.coords else "data"
            given = given.to_dataset(name=name)
        else:
            variable = _encoded(given.variable, label)
            return DescribedObject(
                Dataset("array", {"": _of_variable(variable, label)}), {"": variable}
            )
    nodes: dict[str, Node] = {"": Group(_attributes(given.attrs))}
    values = {}
    auxiliary = [name for name in given.coords if name not in given.dims]
    for name, encoded in _encoded_variables(given, label).items():
        if "/" in str(name):
            raise UsageError(
                f"{label} has the variable {brief(name)!r}, and in a file a slash means a group.",
                "Give it another name with rename.",
            )
        variable, info = given.variables[name], _of_variable(encoded, f"{name} of {label}")
        attrs = {
            key: variable.encoding[key] for key in _KEPT_ENCODING if variable.encoding.get(key)
        }
        own = [str(each) for each in auxiliary if set(given[each].dims) <= set(variable.dims)]
        attrs.pop("coordinates", None)
        if own and name in given.data_vars:
            attrs["coordinates"] = " ".join(own)
        nodes[str(name)], values[str(name)] = replace(info, attrs={**attrs, **info.attrs}), encoded
    return DescribedObject(Dataset("xarray", nodes), values)


def _encoded_variables(dataset: Any, label: str) -> dict[Any, Any]:
    """CF wants the bounds of a time in its units, so the two are encoded as one array."""
    for name, index in dataset.indexes.items():
        if index.nlevels > 1:
            raise UsageError(
                f"{label} has the MultiIndex {brief(name)}, which no file format holds.",
                f"Turn it into plain coordinates with reset_index({brief(name)!r}).",
            )
    variables = dict(dataset.variables)
    for name, time in dataset.variables.items():
        key = str(time.attrs.get("bounds") or time.encoding.get("bounds"))
        if key in variables and _has_times(time) and _has_times(bounds := variables[key]):
            both = np.concatenate([np.ravel(time.values), np.ravel(bounds.values)])
            together = sys.modules["xarray"].Variable("n", both, encoding=time.encoding)
            attrs = _encoded(together, f"{name} of {label}").attrs
            for each in (name, key):
                variables[each] = variables[each].copy(deep=False)
                variables[each].encoding |= {
                    k: attrs[k] for k in ("units", "calendar") if k in attrs
                }
    return {name: _encoded(each, f"{name} of {label}") for name, each in variables.items()}


def _has_times(variable: Any) -> bool:
    """Whether the items may be dates or durations. Those of cftime are objects."""
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "MmO"


def _encoded(variable: Any, label: str) -> Any:
    if not isinstance(variable.dtype, np.dtype):
        raise UsageError(
            f"{label} has pandas' type {brief(variable.dtype)}, which no file format holds.",
            "Replace it by numbers, strings or dates without a time zone, as with assign_coords.",
        )
    if not _has_times(variable):
        return variable
    coders = sys.modules["xarray"].coders
    return coders.CFTimedeltaCoder().encode(coders.CFDatetimeCoder().encode(variable))


def _of_variable(variable: Any, label: str) -> ArrayInfo:
    """A variable that is still on disk has its file's chunks in its encoding."""
    info = _described(variable, label)
    preferred = variable.encoding.get("preferred_chunks") or {}
    if info.chunks is None and info.ndim and set(variable.dims) <= set(preferred):
        info = replace(info, chunks=tuple(int(np.max(preferred[name])) for name in variable.dims))
    return info
