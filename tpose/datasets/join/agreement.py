"""Decides whether the arrays of two sources can be parts of one."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpose import formats
from tpose.core.access import Reader, Workspace, as_bytes
from tpose.core.box import shape_of, slab, tiles, whole
from tpose.core.errors import TposeError, brief, listing
from tpose.core.model import ArrayInfo, Dataset, Group, Opaque, leaf, opaque
from tpose.core.sizes import MIB
from tpose.kernels import reference

# With any of these different, equal numbers in two files would mean different things.
_MEANING = (
    "units",
    "calendar",
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
)
_NUMBERS = (np.ndarray, np.number, int, float)


@dataclass(frozen=True)
class Pair:
    """The first source and another one. `label` names both."""

    first: Dataset
    other: Dataset
    label: str

    def mismatch(self, cause: str) -> TposeError:
        """The error for sources that cannot be joined."""
        return TposeError(
            f"{self.label} {cause}.", "Leave the odd file out, or make the files agree first."
        )

    def check_names(self) -> None:
        """Refuse sources that do not have the same arrays."""
        if odd := sorted(self.first.arrays.keys() ^ self.other.arrays.keys()):
            raise self.mismatch(f"do not both have {listing(odd)}")

    def check_array(self, name: str, other_name: str, free_axis: int | None) -> None:
        """Refuse arrays that cannot be one. Their lengths may differ along `free_axis`."""
        first, other = self.first.arrays[name], self.other.arrays[other_name]

        def differ(what: str, mine: object, theirs: object) -> TposeError:
            return self.mismatch(f"differ in {what}{_of(name)}: {brief(mine)} and {brief(theirs)}")

        if problem := first.problem or other.problem:
            raise self.mismatch(f"cannot both be read: {problem}")
        if _fixed_extents(first, free_axis) != _fixed_extents(other, free_axis):
            raise differ("the shape", first.shape, other.shape)
        if _item_type(first) != _item_type(other):
            raise differ("the type", _type_label(first), _type_label(other))
        if first.names != other.names:
            raise differ("the axes", first.names, other.names)
        for key in _MEANING:
            if not _same(first.attrs.get(key), other.attrs.get(key)):
                raise differ(f"the attribute {key}", first.attrs.get(key), other.attrs.get(key))
        # In netCDF and xarray only `_FillValue` has a meaning; any other fill is just storage.
        netcdf = any(formats.traits(each).dimensions for each in (self.first, self.other))
        storage_only = netcdf or any(first.names) or not first.ndim
        if not storage_only and _fill(first) != _fill(other):
            raise self.mismatch(f"differ in the fill value{_of(name)}")

    def varying_attributes(self, name: str, other_name: str) -> list[str]:
        """The attributes of a node that differ, as a message names them."""
        mine = getattr(self.first.nodes.get(name), "attrs", {})
        theirs = getattr(self.other.nodes.get(other_name), "attrs", {})
        keys = sorted(mine.keys() | theirs.keys())
        return [key + _of(name) for key in keys if not _same(mine.get(key), theirs.get(key))]

    def varying_group_attributes(self) -> list[str]:
        """The same for all groups."""
        groups = (name for name, node in self.first.nodes.items() if isinstance(node, Group))
        return [each for name in groups for each in self.varying_attributes(name, name)]


def digest(reader: Reader, info: ArrayInfo) -> bytes:
    """Equal for arrays with equal values. It holds a few MiB at a time."""
    result, work = hashlib.blake2b(), Workspace(reference.copy)
    items = 8 * MIB // max(1, info.dtype.itemsize, reader.access.item_bytes)
    for box in tiles(whole(info.shape), slab(info.shape, range(info.ndim), items)):
        values = work.array("digest", shape_of(box), opaque(info.dtype))
        reader.read(box, values, work)
        result.update(repr(values.tolist()).encode() if info.dtype.hasobject else as_bytes(values))
    return result.digest()


def _of(name: str) -> str:
    return f" of {leaf(name)}" if name else ""


def _fixed_extents(info: ArrayInfo, free_axis: int | None) -> list[int | None]:
    return [None if axis == free_axis else extent for axis, extent in enumerate(info.shape)]


def _is_big_endian(info: ArrayInfo) -> bool:
    """Records never count as such, so theirs must be the same byte order, field by field."""
    return info.dtype.str.startswith(">")


def _item_type(info: ArrayInfo) -> tuple[Any, ...]:
    """All that gives an item's bytes their meaning, but for their order."""
    dtype = info.dtype.newbyteorder("<") if _is_big_endian(info) else info.dtype
    marks = {"h5py_encoding": "ascii", **info.marks}  # only HDF5 says so of plain bytes
    return dtype, info.type_name, info.stored_type, marks


def _type_label(info: ArrayInfo) -> str:
    return f"{info.type_label} {info.marks.get('enum', '')}".strip()


def _fill(info: ArrayInfo) -> bytes | str:
    """The fill value, little-endian."""
    if isinstance(info.fill, bytes) and _is_big_endian(info):
        return np.frombuffer(info.fill, info.dtype).byteswap().tobytes()
    return info.fill or bytes(info.dtype.itemsize)


def _same(first: Any, second: Any) -> bool:
    """Whether two attributes agree. Numbers may differ in type, since JSON has only two."""
    if isinstance(first, _NUMBERS) and isinstance(second, _NUMBERS):
        mine, theirs = np.ravel(first).tolist(), np.ravel(second).tolist()
        return len(mine) == len(theirs) and all(map(_same_number, mine, theirs))
    return isinstance(first, Opaque) or repr(first) == repr(second)


def _same_number(first: complex, second: complex) -> bool:
    both_nan = first != first and second != second
    return first == second or both_nan
