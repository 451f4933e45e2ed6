"""Decides whether the arrays of two sources can be parts of one."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.core.access import LazyArray, Workspace, as_bytes
from tpose.core.box import Array, cut_box, shape_of, slab, whole
from tpose.core.errors import TposeError, brief, listing
from tpose.core.frozen import frozen
from tpose.core.geometry import Geometry, Sampling
from tpose.core.model import ArrayInfo, Dataset, Group, Opaque, leaf, opaque
from tpose.core.options import EXTRACT, UNPACK
from tpose.core.sizes import MIB
from tpose.datasets.join.fitting import fitted_info, matching
from tpose.datasets.join.times import TimeEncoding
from tpose.datasets.unpack import MISSING, SCALING, is_packed
from tpose.kernels import reference

# With any of these different, equal numbers in two files would mean different things.
_PACKING = (*SCALING, *MISSING, "_Unsigned")
_MEANING = ("units", "calendar", *_PACKING)
_NUMBERS = (np.ndarray, np.number, int, float)
_SINGLE = (str, type(None), np.number)
LEAVE_OUT = "Leave the odd file out, or make the files agree first."


@frozen
class Pair:
    """The first source and another one. `label` names both."""

    first: Dataset
    other: Dataset
    label: str

    def mismatch(self, cause: str, remedy: str = LEAVE_OUT) -> TposeError:
        """The error for sources that cannot be joined."""
        return TposeError(f"{self.label} {cause}.", remedy)

    def differ(
        self, what: str, name: str, mine: object, theirs: object, remedy: str = LEAVE_OUT
    ) -> TposeError:
        """The error for a difference between two arrays."""
        cause = f"differ in {what}{_of(name)}: {brief(mine)} and {brief(theirs)}"
        return self.mismatch(cause, remedy)

    def check_names(self, needed: Container[str] | None) -> None:
        """Refuse sources that do not have the same arrays, or not both the `needed` ones."""
        odd = self.first.arrays.keys() ^ self.other.arrays.keys()
        if lacking := sorted(name for name in odd if needed is None or name in needed):
            remedy = f"Leave the odd file out, or choose the arrays that all have with {EXTRACT}."
            raise self.mismatch(f"do not both have {listing(lacking)}", remedy)

    def fitted(
        self, name: str, first: ArrayInfo, other: ArrayInfo, axis: int | None, *, lacks_axis: bool
    ) -> tuple[ArrayInfo, AxisMap]:
        """The other source's array in the axes of `first`, which is joined along `axis`."""
        if problem := first.problem or other.problem:
            raise self.mismatch(f"cannot both be read: {problem}")
        stored = self.first.arrays[name]
        if first.ndim != other.ndim + lacks_axis:
            raise self.differ("the shape", name, stored.shape, other.shape)
        if (axes := matching(first.names, other.names, axis if lacks_axis else None)) is None:
            raise self.differ("the axes", name, stored.names, other.names)
        return fitted_info(other, axes, first.names), axes

    def check_shape(self, name: str, first: ArrayInfo, other: ArrayInfo, axis: int | None) -> None:
        """Refuse arrays whose lengths differ along any axis but `axis`."""
        if _fixed_extents(first, axis) != _fixed_extents(other, axis):
            stored = self.first.arrays[name].shape
            lacking = first.ndim - len(stored)
            raise self.differ("the shape", name, stored, other.shape[lacking:])

    def check_items(self, name: str, first: ArrayInfo, other: ArrayInfo, *, joined: bool) -> None:
        """Refuse arrays whose items do not mean the same.

        Strings may differ in width. So may the numbers of an array that is not `joined`, such as a
        latitude in float32 and in float64, since its values are compared.
        """
        packed = is_packed(first) or is_packed(other)
        remedy = f"Add {UNPACK('float32')}, which unpacks each on its own." if packed else LEAVE_OUT
        convertible = all(map(is_unicode, (first, other)))
        convertible |= not joined and not packed and all(map(_is_number, (first, other)))
        if not convertible and _item_type(first) != _item_type(other):
            unchanged = first if other.changed else other
            if (first.changed or other.changed) and unchanged.dtype.str[1:] in ("f4", "f8"):
                remedy = f"Use {UNPACK(unchanged.dtype.name)}."
            raise self.differ("the type", name, _type_label(first), _type_label(other), remedy)
        for key in _MEANING:
            if key not in first.attrs and key not in other.attrs:
                continue
            mine, theirs = _meaning(first, key), _meaning(other, key)
            if not _same(mine, theirs):
                remedy = remedy if key in _PACKING else LEAVE_OUT
                raise self.differ(f"the attribute {key}", name, mine, theirs, remedy)
        # In netCDF and xarray only `_FillValue` has a meaning; any other fill is just storage.
        storage_only = any(first.names) or not first.ndim or first.changed or other.changed
        if (
            storage_only
            or (convertible and first.dtype != other.dtype)
            or _fill(first) == _fill(other)
        ):
            return
        if not any(formats.traits(each).dimensions for each in (self.first, self.other)):
            raise self.mismatch(f"differ in the fill value{_of(name)}")

    def check_times(self, name: str, first: TimeEncoding, other: TimeEncoding) -> None:
        """Refuse times that cannot be brought to the same units."""
        if not first.shares_dates_with(other):
            raise self.differ("the attribute calendar", name, first.calendar, other.calendar)
        if first.units != other.units and not (first.scale and other.scale):
            remedy = "Only fixed units, up to weeks, since a date can be converted; rewrite them."
            raise self.differ("the attribute units", name, first.units, other.units, remedy)

    def varying_attributes(self, name: str, other_name: str, settled: Container[str]) -> list[str]:
        """The attributes of a node that differ, but for the `settled`, as a message names them."""
        mine = getattr(self.first.nodes.get(name), "attrs", {})
        theirs = getattr(self.other.nodes.get(other_name), "attrs", {})
        keys = (key for key in mine.keys() | theirs.keys() if key not in settled)
        varying = [key for key in keys if not _same(mine.get(key), theirs.get(key))]
        return [key + _of(name) for key in sorted(varying)]

    def varying_group_attributes(self) -> list[str]:
        """The same for all groups."""
        groups = (name for name, node in self.first.nodes.items() if isinstance(node, Group))
        return [each for name in groups for each in self.varying_attributes(name, name, ())]


def pieces(reader: LazyArray) -> Iterator[Array]:
    """An array's opaque items in C order, a few MiB at a time."""
    info = reader.info
    work, held = Workspace(reference.copy), info.dtype.itemsize
    if info.dtype.hasobject:
        held = max(held, reader.access.item_bytes)
    items, every = 4 * MIB // max(1, held), whole(info.shape)
    is_one_piece = 0 < math.prod(info.shape) <= items
    for box in (
        [every] if is_one_piece else cut_box(every, slab(info.shape, range(info.ndim), items))
    ):
        values = work.array("piece", shape_of(box), opaque(info.dtype))
        reader.read(box, values, work)
        yield values


def digest(reader: LazyArray, dtype: np.dtype[Any]) -> bytes | None:
    """Equal for arrays with equal values, taken as `dtype`. None if that cannot hold them."""
    info, result = reader.info, hashlib.blake2b()
    for values in pieces(reader):
        if is_unicode(info) or info.dtype.hasobject:
            items = (
                values.flat if info.dtype.hasobject else values.view(info.dtype).ravel().tolist()
            )
            result.update("".join(map(repr, items)).encode())
        elif info.dtype == dtype:
            result.update(as_bytes(values))
        elif (converted := _exactly(values.view(info.dtype), dtype)) is not None:
            result.update(as_bytes(converted))
        else:
            return None
    return result.digest()


def _exactly(values: Array, dtype: np.dtype[Any]) -> Array | None:
    """The values in another type or byte order, or None if any of them would change."""
    if values.dtype.newbyteorder() == dtype:
        return values.byteswap(inplace=True)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        # The comparison finds a changed sign, and the way back finds digits that were lost.
        is_same = (converted == values) & (converted.astype(values.dtype) == values)
    return converted if (is_same | ((values != values) & (converted != converted))).all() else None


def is_unicode(info: ArrayInfo) -> bool:
    """Whether the items are strings, of a fixed width or of any length."""
    return info.is_text or info.dtype.kind == "U"


def _is_number(info: ArrayInfo) -> bool:
    return info.dtype.kind in "iuf" and not (info.type_name or info.marks)


def _meaning(info: ArrayInfo, key: str) -> Any:
    """NaN is missing whether or not an attribute says so."""
    value = info.attrs.get(key)
    is_nan = key in MISSING and isinstance(value, (float, np.floating)) and value != value
    return None if is_nan else value


def geometry_difference(
    name: str, first: ArrayInfo, other: Geometry | None, axis: int | None, start: int
) -> str | None:
    """Says how voxel sizes or origins differ. Along `axis`, the other part comes at `start`."""
    if first.geometry == other:
        return None
    nothing = (None,) * first.ndim
    for number, pair in enumerate(zip(first.geometry or nothing, other or nothing, strict=True)):
        if difference := _sampling_difference(*pair, start if number == axis else 0):
            along = first.names[number] or f"axis {number}"
            return f"differ in the {difference[0]}{_of(name)} along {along}: {difference[1]}"
    return None


def _sampling_difference(
    mine: Sampling | None, theirs: Sampling | None, start: int
) -> tuple[str, str] | None:
    """A part may go on where those before it end, or count from the same origin as the first."""

    def shown(*values: tuple[float, str | None] | None) -> str:
        texts = (f"{each[0]:g} {each[1] or ''}".strip() if each else "none" for each in values)
        return " and ".join(texts)

    same = theirs.converted(mine.unit) if mine and theirs and mine.unit else theirs
    if mine is None and theirs is None:
        return None
    if not (mine and same and same.unit == mine.unit and _is_close(mine.step, same.step, mine)):
        steps = ((each.step, each.unit) if each else None for each in (mine, theirs))
        return "voxel size", shown(*steps)
    if not any(_is_close(mine.origin + at * mine.step, same.origin, mine) for at in (0, start)):
        return "origin", shown((mine.origin, mine.unit), (same.origin, same.unit))
    return None


def _is_close(first: float, second: float, sampling: Sampling) -> bool:
    """Many formats keep voxel sizes as float32."""
    return abs(first - second) <= 1e-6 * max(abs(first), abs(sampling.step))


def _of(name: str) -> str:
    return f" of {leaf(name)}" if name else ""


def _fixed_extents(info: ArrayInfo, free_axis: int | None) -> list[int | None]:
    return [None if axis == free_axis else extent for axis, extent in enumerate(info.shape)]


def _is_big_endian(info: ArrayInfo) -> bool:
    """Whether items are big-endian. Records never count, so their fields must match exactly."""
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
    if type(first) is type(second) and isinstance(first, _SINGLE) and first == second:
        return True
    if isinstance(first, _NUMBERS) and isinstance(second, _NUMBERS):
        mine, theirs = np.ravel(first).tolist(), np.ravel(second).tolist()
        return len(mine) == len(theirs) and all(map(_same_number, mine, theirs))
    return isinstance(first, Opaque) or repr(first) == repr(second)


def _same_number(first: complex, second: complex) -> bool:
    both_nan = first != first and second != second
    return first == second or both_nan
