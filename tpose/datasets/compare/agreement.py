"""Decides whether the arrays of two sources can be parts of one."""

from __future__ import annotations

import glob
import hashlib
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from tpose import formats
from tpose.arrays.mapped import mapped
from tpose.axes.axis_map import AxisMap
from tpose.core.access import LazyArray, Workspace, as_bytes
from tpose.core.box import Array, cut_box, shape_of, slab, whole
from tpose.core.errors import TposeError, brief, listing
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Group, Opaque, leaf, opaque
from tpose.core.options import EXCLUDE, EXTRACT, LIKE_FIRST, MERGE, RENAME, UNPACK
from tpose.core.quantity import SCALING
from tpose.core.sizes import MIB
from tpose.datasets.compare import labels
from tpose.datasets.compare.fitting import fitted_info, matching
from tpose.datasets.compare.times import (
    DURATION,
    CalendarError,
    InexactError,
    Rebasing,
    TimeEncoding,
)
from tpose.datasets.unpack import is_packed
from tpose.kernels import reference
from tpose.metadata.cf.quantities import FLAGS, MISSING, numbers

# They give items their meaning too, and are not part of a `Quantity`.
_MEANING = ("calendar", *FLAGS)
_NUMBERS = (np.ndarray, np.number, int, float)
_COMPARED_AT_ONCE = 1 << 16
_SINGLE = (str, type(None), np.number)
LEAVE_OUT = "Leave the odd file out, or make the files agree first."


class UnscaledError(TposeError):
    """`--unpack` has made floats of an array in one source, but found no scale in another."""

    def __init__(self, error: TposeError, dtype: np.dtype[Any], names: set[str]) -> None:
        super().__init__(error.cause, error.remedy)
        self.types = dict.fromkeys(names, dtype)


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
        name = "" if name.isdigit() and len(self.first.arrays) == 1 else name  # only a place
        cause = f"differ in {what}{_of(name)}: {brief(mine)} and {brief(theirs)}"
        return self.mismatch(cause, remedy)

    def other_values(self, name: str, *, is_coordinate: bool) -> TposeError:
        """The error for an array that the result has only once."""
        remedy = f"Leave the odd file out, or the array with {EXCLUDE(glob.escape(name))}."
        if is_coordinate:
            remedy += f" {LIKE_FIRST} gives all sources the first one's coordinates."
        return self.mismatch(f"differ in the values of {name}, which is written once", remedy)

    def check_names(self, needed: Container[str] | None) -> None:
        """Refuse sources that do not have the same arrays, or not both the `needed` ones."""
        odd = self.first.arrays.keys() ^ self.other.arrays.keys()
        if lacking := sorted(name for name in odd if needed is None or name in needed):
            remedy = f"Leave the odd file out, or choose the arrays that all have with {EXTRACT}."
            if len({name in self.first.arrays for name in lacking}) > 1:
                remedy += (
                    f" If each file holds other variables, add {MERGE}; if only their names"
                    f" differ, {RENAME('OLD=NEW')}."
                )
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

    def check_place(self, name: str, first: ArrayInfo, other: ArrayInfo, axis: int | None) -> None:
        """Refuse arrays that lie in different places, but for their positions along `axis`."""
        try:
            labels.compare_placements(first, other, axis)
        except labels.DifferenceError as found:
            raise self.differ(found.what, name, found.mine, found.theirs, _elsewhere()) from None

    def check_projections(self, mappings: Iterable[str]) -> None:
        """Refuse sources whose grid mapping variables, as CF has them, are not of one CRS."""
        for name in mappings:
            both = [dict(each.arrays[name].attrs) for each in (self.first, self.other)]
            if self.varying_attributes(name, name, ()):
                from tpose.metadata.maps.cf import crs_in

                mine, theirs = map(crs_in, both)
                if mine != theirs and not mine.matches(theirs):
                    texts = mine.definition or "none", theirs.definition or "none"
                    raise self.differ("the map projection", name, *texts, _elsewhere())

    def check_items(self, name: str, first: ArrayInfo, other: ArrayInfo, axis: int | None) -> None:
        """Refuse arrays whose items do not mean the same.

        Strings may differ in width. So may the numbers of an array that is joined along no
        `axis`, such as a latitude in float32 and in float64, since its values are compared.
        """
        try:
            self._check_items(name, first, other, axis)
        except TposeError as error:
            if bool(first.changed) == bool(other.changed) or not all(
                map(is_number, (first, other))
            ):
                raise
            names = {name} if name in self.other.arrays else {name, *self.other.arrays}
            raise UnscaledError(error, (first if first.changed else other).dtype, names) from None

    def _check_items(self, name: str, first: ArrayInfo, other: ArrayInfo, axis: int | None) -> None:
        packed = is_packed(first) or is_packed(other)
        remedy = f"Add {UNPACK('float32')}, which unpacks each on its own." if packed else LEAVE_OUT
        convertible = all(map(is_unicode, (first, other)))
        convertible |= axis is None and not packed and all(map(is_number, (first, other)))
        if not convertible and _item_type(first) != _item_type(other):
            raise self.differ("the type", name, _type_label(first), _type_label(other), remedy)
        try:
            labels.compare_quantities(first, other, axis)
        except labels.DifferenceError as found:
            remedy = LEAVE_OUT if found.what == "the unit" else remedy
            raise self.differ(found.what, name, found.mine, found.theirs, remedy) from None
        for key in (*_MEANING, *SCALING, *MISSING):
            if key not in first.attrs and key not in other.attrs:
                continue
            both = first.attrs.get(key), other.attrs.get(key)
            is_text = key in _MEANING or any(e is not None and numbers(e) is None for e in both)
            if is_text and not _same(*both):
                raise self.differ(f"the attribute {key}", name, *both)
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
        if (first.calendar == DURATION) != (other.calendar == DURATION):
            raise self.differ("the unit", name, first.units, other.units)
        if not first.shares_dates_with(other):
            raise self.differ("the attribute calendar", name, first.calendar, other.calendar)
        if not other.converts_to(first):
            remedy = "Only fixed units, up to weeks, since a date can be converted; rewrite them."
            raise self.differ("the unit", name, first.units, other.units, remedy)

    def varying_attributes(self, name: str, other_name: str, settled: Container[str]) -> list[str]:
        """The attributes of a node that differ, but for the `settled`, as a message names them."""
        mine = self.first.attrs_of(name)
        theirs = self.other.attrs_of(other_name)
        keys = (key for key in mine.keys() | theirs.keys() if key not in settled)
        varying = [key for key in keys if not _same(mine.get(key), theirs.get(key))]
        return [key + _of(name) for key in sorted(varying)]

    def varying_group_attributes(self) -> list[str]:
        """The same for all groups."""
        groups = (name for name, node in self.first.nodes.items() if isinstance(node, Group))
        placed = self.first.relations.in_placements
        return [
            each
            for name in groups
            for each in self.varying_attributes(name, name, [k for at, k in placed if at == name])
        ]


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


def agree(
    mine: LazyArray, theirs: LazyArray, time: TimeEncoding | None, their_time: TimeEncoding | None
) -> bool:
    """Whether two coordinates of one shape have the same values or times, within the tolerance."""
    from tpose.datasets.coordinates import values_in

    if time and their_time and time != their_time:
        theirs = mapped(theirs, Rebasing(their_time, time, np.dtype(float)))
    work, shape = Workspace(reference.copy), mine.info.shape
    boxes = cut_box(whole(shape), slab(shape, range(len(shape)), _COMPARED_AT_ONCE))
    pairs = ((values_in(mine, box, work), values_in(theirs, box, work)) for box in boxes)
    try:
        return all(labels.coordinates_agree(*pair) for pair in pairs)
    except (InexactError, CalendarError):
        return False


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


def is_number(info: ArrayInfo) -> bool:
    """Whether the items are plain integers or floats."""
    return info.dtype.kind in "iuf" and not (info.type_name or info.marks)


def _elsewhere() -> str:
    return f"Leave the odd file out, or add {LIKE_FIRST} to give all the first one's coordinates."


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
