"""`--unpack`: a source whose packed arrays show as the floats that they stand for.

An array is packed if it has the attribute `scale_factor` or `add_offset`. Every format shows its
own scaling under these names of CF. With a scale of 0.5, an offset of 270 and a `_FillValue` of -1,
the int16 values [0, 3, -1] become [270.0, 271.5, NaN].

The arithmetic is done in the type and in the order that xarray uses, so that the result has the
same bits as xarray's values cast to the type that was asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, cut_box, slab, whole
from tpose.core.errors import TposeError, brief
from tpose.core.model import ArrayInfo, Node, opaque
from tpose.core.options import UNPACK
from tpose.core.sizes import MIB
from tpose.formats.base import Located, Source
from tpose.storage.files import File
from tpose.storage.identity import Footprint

SCALING = ("scale_factor", "add_offset")
MISSING = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")
_FLAGS = ("flag_values", "flag_masks", "flag_meanings")

_PIECE = 1 << 16  # items that stay in the cache between the steps of the arithmetic
_FLOAT32, _FLOAT64 = np.dtype("f4"), np.dtype("f8")


def is_packed(info: ArrayInfo) -> bool:
    """Whether an array's values mean something else than they say."""
    return any(key in info.attrs for key in SCALING)


def numbers(value: object) -> Array | None:
    """An attribute as a row of numbers, or None if it is something else."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int | float | np.number | np.ndarray) for each in items):
        return None
    row = np.ravel(items)
    return row if row.dtype.kind in "iuf" else None


@dataclass(frozen=True, slots=True)
class Packing:
    """How to get from an array's stored items to its values."""

    stored: np.dtype[Any]  # with the sign that `_Unsigned` gives it
    working: np.dtype[Any]  # of the arithmetic
    result: np.dtype[Any]
    scale: Any  # a number, or None
    offset: Any
    missing: tuple[Any, ...]

    @classmethod
    def of(cls, info: ArrayInfo, result: np.dtype[Any], subject: str) -> Packing:
        """From the attributes of the array that messages call `subject`."""
        if info.dtype.kind not in "iuf":
            raise TposeError(
                f"{subject} has a scale or an offset, but its type is {info.type_label}.",
                f"Leave out {UNPACK}, or name another array after the file and a colon.",
            )
        scale, offset = (_one_number(info.attrs, key, subject) for key in SCALING)
        stored = _with_sign(info.dtype, info.attrs.get("_Unsigned"))
        missing: list[Any] = []
        for key in MISSING:
            if (values := numbers(info.attrs.get(key))) is not None:
                if key == "_FillValue" and stored != info.dtype:
                    values = _as_stored(values, info.dtype, stored)
                missing += [each for each in values if each == each and each not in missing]
        working = _working(stored, scale, offset)
        if stored.kind == "f" and not missing and any(key in info.attrs for key in MISSING):
            working = stored.newbyteorder("=")  # xarray leaves floats whose fill value is NaN
        return cls(stored, working, result, scale, offset, tuple(missing))

    def apply(self, items: Array, out: Array, work: Workspace) -> None:
        """Unpack `items`, of the stored type, into `out`. NumPy releases the interpreter lock."""
        values = out
        if self.working != self.result:
            values = work.array("unpacked", items.shape, self.working)
        with np.errstate(all="ignore"):
            np.copyto(values, items, casting="unsafe")
            masks = [items == each for each in self.missing]
            if self.working.itemsize <= items.itemsize:  # xarray compares them after rounding
                masks += [values == each for each in self.missing]
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
            if values is not out:
                np.copyto(out, values, casting="unsafe")
            for mask in masks:
                np.copyto(out, np.nan, where=mask)

    def unpacked(self, items: Array) -> Array:
        """A few items, unpacked."""
        out = np.empty(items.shape, self.result)
        self.apply(items, out, Workspace(np.copyto))
        return out

    def described(self, info: ArrayInfo) -> ArrayInfo:
        """The array once it is unpacked. No attribute describes the stored items any more."""
        attrs = {k: v for k, v in info.attrs.items() if k not in (*SCALING, *MISSING, "_Unsigned")}
        if any(key in attrs for key in RANGES):
            attrs = self._with_unpacked_ranges(attrs, info.dtype)
        if "flag_values" in attrs or "flag_masks" in attrs:
            attrs = self._with_unpacked_flags(attrs, info.dtype)
        fill = None
        if info.chunks and isinstance(info.fill, bytes):
            is_missing = np.frombuffer(info.fill, self.stored)[0] in self.missing
            fill = np.array(np.nan, self.result).tobytes() if is_missing else None
        return replace(
            info,
            dtype=self.result,
            attrs=attrs,
            fill=fill,
            stored_type=None,
            details=info.details.retyped() if info.details else None,
            changed=f"unpacked to {self.result}",
        )

    def _with_unpacked_flags(self, attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
        """Sea ice in hundredths may mark land as 254, which becomes 2.54. Floats have no bits."""
        values = numbers(attrs.get("flag_values"))
        if "flag_masks" in attrs or values is None:
            return {key: value for key, value in attrs.items() if key not in _FLAGS}
        if values.dtype.kind == "f" and dtype.kind != "f":  # they are unpacked already
            return attrs
        return attrs | {"flag_values": self._unmasked(values, dtype)}

    def _unmasked(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """The numbers of an attribute, unpacked. `dtype` is the type that the array declares."""
        if self.stored != dtype:
            values = _as_stored(values, dtype, self.stored)
        return replace(self, missing=()).unpacked(values)

    def _with_unpacked_ranges(self, attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
        """Limits that are floats beside packed integers are in unpacked units already."""
        result = dict(attrs)
        packed = {
            key: limits
            for key in RANGES
            if (limits := numbers(attrs.get(key))) is not None
            if limits.dtype.kind != "f" or (dtype.kind == "f" and key != "actual_range")
        }
        for key in packed:
            del result[key]
        for key, limits in packed.items():
            values = self._unmasked(limits, dtype)
            if self.scale is not None and self.scale < 0:  # the least item is the greatest value
                values = values[::-1]
                key = {"valid_min": "valid_max", "valid_max": "valid_min"}.get(key, key)
            result[key] = values[0] if values.size == 1 else values
        return result


def _one_number(attrs: Mapping[str, Any], key: str, subject: str) -> Any:
    if key not in attrs:
        return None
    if (values := numbers(attrs[key])) is None or values.size != 1:
        raise TposeError(
            f"the {key} of {subject} is not one number: {brief(repr(attrs[key]), 60)}.",
            f"Correct that attribute, or leave out {UNPACK}.",
        )
    # A float from JSON stays Python's, so that NumPy takes it in the type of the arithmetic.
    return attrs[key] if type(attrs[key]) is float else values[0]


def _with_sign(dtype: np.dtype[Any], unsigned: object) -> np.dtype[Any]:
    """Classic netCDF has no unsigned types, and marks them with `_Unsigned`."""
    change = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, str(unsigned).lower()))
    return np.dtype(f"{dtype.byteorder}{change}{dtype.itemsize}") if change else dtype


def _as_stored(values: Array, declared: np.dtype[Any], stored: np.dtype[Any]) -> Array:
    """Numbers of the declared type with the sign that is meant: -1 as a byte is 255."""
    with np.errstate(all="ignore"):
        cast = values.astype(declared)
    return cast.view(stored) if (cast == values).all() else values


def _working(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    """CF gives the values the type of the scale and the offset. Otherwise float64 is safe."""
    if any(each is not None and np.result_type(each) != _FLOAT32 for each in (scale, offset)):
        return _FLOAT64
    wide_integers = stored.kind in "iu" and stored.itemsize == 4
    return _FLOAT64 if scale is None or (offset is not None and wide_integers) else _FLOAT32


class _UnpackingReader(Reader):
    """`sparse` says that the absent chunks of the stored array read as NaN."""

    def __init__(self, reader: Reader, packing: Packing, *, sparse: bool) -> None:
        self._reader, self._packing, self._sparse = reader, packing, sparse
        self._access = reader.access

    @property
    def access(self) -> Access:
        inner, packing = self._access, self._packing
        shrunk = packing.stored.itemsize / packing.result.itemsize
        # The stored items of one call, which takes about 2 MiB of the result or one chunk.
        held = max(int(2 * MIB * shrunk), math.prod(inner.chunks or ()) * packing.stored.itemsize)
        return replace(
            inner,
            byte_cost=inner.byte_cost * shrunk + 0.5e-9,
            working=inner.working + held + 17 * _PIECE,
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        packing, order = self._packing, self._access.order
        stored = work.array("packed", out.shape, opaque(packing.stored), order)
        self._reader.read(box, stored, work)
        items = stored.view(packing.stored).transpose(order)
        values = out.view(packing.result).transpose(order)
        if items.size <= _PIECE:
            packing.apply(items, values, work)
            return
        for piece in cut_box(whole(items.shape), slab(items.shape, range(items.ndim), _PIECE)):
            packing.apply(items[piece], values[piece], work)

    def holds(self, box: Box) -> bool:
        return not self._sparse or self._reader.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._reader.stored_boxes() if self._sparse else None


@dataclass(frozen=True, slots=True)
class _LocatedPacked(Located):
    stored: Located
    packing: Packing

    @property
    def memory(self) -> int:
        return self.stored.memory + 320

    def reader(self, file: File, info: ArrayInfo) -> Reader:
        stored = self.stored.reader(file, replace(info, dtype=self.packing.stored))
        return _UnpackingReader(stored, self.packing, sparse=False)


class _UnpackedSource(Source):
    def __init__(self, source: Source, packings: Mapping[str, Packing]) -> None:
        self.location, self._source, self._packings = source.location, source, packings
        arrays = source.dataset.arrays
        nodes: dict[str, Node] = {n: each.described(arrays[n]) for n, each in packings.items()}
        self.dataset = source.dataset.updated(nodes)

    @property
    def label(self) -> str:
        return self._source.label

    @property
    def warnings(self) -> list[str]:
        return self._source.warnings

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        reader = self._source.reader(name, by_library=by_library)
        if name not in self._packings:
            return reader
        sparse = self.dataset.arrays[name].fill is not None
        return _UnpackingReader(reader, self._packings[name], sparse=sparse)

    def located(self, name: str) -> Located | None:
        stored = self._source.located(name)
        if stored is None or name not in self._packings:
            return stored
        return _LocatedPacked(stored, self._packings[name])

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        return self._source.footprints

    @property
    def file_set(self) -> str | None:
        return self._source.file_set

    def index_memory(self) -> tuple[int, int]:
        return self._source.index_memory()

    def stored_bytes(self, name: str) -> int:
        stored = self._source.stored_bytes(name)
        if packing := self._packings.get(name):
            return stored * packing.result.itemsize // packing.stored.itemsize
        return stored

    def narrow(self, wanted: Callable[[], Mapping[str, Sequence[range]]]) -> None:
        self._source.narrow(wanted)

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def close(self) -> None:
        self._source.close()


def unpacked(source: Source, result: np.dtype[Any]) -> Source:
    """The source with its packed arrays as `result`. It is closed if that is refused."""
    try:
        packings = {
            name: Packing.of(info, result, f"{source.label}:{name}" if name else source.label)
            for name, info in source.dataset.arrays.items()
            if is_packed(info)
        }
        return _UnpackedSource(source, packings) if packings else source
    except BaseException:
        source.close()
        raise
