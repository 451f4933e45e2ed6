"""`--unpack`: a source whose packed arrays show as the floats that they stand for.

An array is packed if its `Quantity` has a scale or an offset, whichever header gave them. The
arithmetic (`arrays/steps/scaling.py`) is done in the type that xarray uses, so the result has the
bits of xarray's values cast to the type that was asked for. What is missing is what netCDF4 masks:
also the items outside the valid range, and those that netCDF has filled in as unwritten.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose import formats
from tpose.arrays.steps.scaling import Scaling
from tpose.core.box import Array
from tpose.core.errors import TposeError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.numbers import FLOAT32, FLOAT64
from tpose.core.options import UNPACK
from tpose.core.quantity import SCALING, PerPosition, Quantity
from tpose.datasets.default_fill import implied_missing
from tpose.datasets.steps import with_steps
from tpose.formats.base import Source
from tpose.metadata.cf.quantities import (
    FLAGS,
    MISSING,
    RANGES,
    UNSIGNED,
    as_meant,
    numbers,
    one_number,
    with_limits,
)


def is_packed(info: ArrayInfo) -> bool:
    """Whether the array has a scale or an offset, even one that cannot be used."""
    return info.is_packed or any(k in info.attrs for k in SCALING)


def values_of(info: ArrayInfo, items: Array) -> Array:
    """What the items of a coordinate stand for. Those of a packed one are NaN where missing."""
    if not (info.quantity and info.dtype.kind in "iuf"):
        return items
    items = items.view(info.quantity.item_type(info.dtype))
    if not info.quantity.is_packed:
        return items
    packing = Packing.of(info, FLOAT64)
    return replace(packing, result=packing.arithmetic, valid=(None, None)).scaled(items)


class Packing(Scaling):
    """The scaling that an array's quantity asks for, and what becomes of its attributes."""

    @classmethod
    def of(cls, info: ArrayInfo, result: np.dtype[Any], *, is_netcdf: bool = False) -> Packing:
        """For an array of numbers. One that is not packed only changes its type."""
        quantity = info.quantity or Quantity()
        stored, scale, offset = quantity.item_type(info.dtype), quantity.scale, quantity.offset
        missing, working = quantity.missing, _working(stored, scale, offset)
        if stored.kind == "f":  # 1e20 as a double means the float32 that is nearest to it
            with np.errstate(all="ignore"):
                missing = tuple(stored.type(each) for each in missing)
            if not missing and any(key in info.attrs for key in MISSING):
                working = stored.newbyteorder("=")  # xarray leaves floats whose fill value is NaN
        missing += tuple(_unwritten(info, is_netcdf).view(stored))
        valid = _valid(_packed_limits(info.attrs, info.dtype), info.dtype, stored)
        return cls(stored, working, result, scale, offset, missing, valid)

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        """The array once it is unpacked. No attribute describes the stored items any more."""
        if not info.attrs:  # a join describes each part again as it reads it
            return super().describe(info)
        from tpose.metadata.envi.meaning import PACKING  # every join imports this module
        from tpose.metadata.geotiff import gdal

        gone = {*SCALING, *MISSING, UNSIGNED, *PACKING}
        if any(isinstance(each, PerPosition) for each in (self.scale, self.offset)):
            gone |= {*RANGES, *FLAGS}
        attrs = {k: v for k, v in info.attrs.items() if k not in gone}
        if packed := _packed_limits(attrs, info.dtype):
            limits = {key: self._unmasked(each, info.dtype) for key, each in packed.items()}
            attrs = with_limits(attrs, limits, is_reversed=bool((self.scale or 0) < 0))
        if "flag_values" in attrs or "flag_masks" in attrs:
            attrs = self._with_unpacked_flags(attrs, info.dtype)
        return gdal.unpacked(replace(super().describe(info), attrs=attrs))

    def _with_unpacked_flags(self, attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
        """Sea ice in hundredths may mark land as 254, which becomes 2.54. Floats have no bits."""
        values = numbers(attrs.get("flag_values"))
        if "flag_masks" in attrs or values is None:
            return {key: value for key, value in attrs.items() if key not in FLAGS}
        if values.dtype.kind == "f" and dtype.kind != "f":  # they are unpacked already
            return attrs
        return attrs | {"flag_values": self._unmasked(values, dtype)}

    def _unmasked(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """The numbers of an attribute, unpacked. `dtype` is the type that the array declares."""
        everything = replace(self, missing=(), valid=(None, None))
        return everything.scaled(as_meant(values, dtype, self.stored))


def _packed_limits(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Array]:
    """The limits of the items. Floats beside packed integers are in unpacked units already."""
    return {
        key: limits
        for key in RANGES
        if key in attrs and (limits := numbers(attrs[key])) is not None
        if limits.dtype.kind != "f" or (dtype.kind == "f" and key != "actual_range")
    }


def valid_limits(info: ArrayInfo) -> tuple[Any, Any]:
    """The least and the greatest item that is not masked. None stands for no limit."""
    if info.dtype.kind not in "iuf":
        return None, None
    every = {key: row for key in RANGES if (row := numbers(info.attrs.get(key))) is not None}
    limits = _packed_limits(info.attrs, info.dtype) if is_packed(info) else every
    return _valid(limits, info.dtype, (info.quantity or Quantity()).item_type(info.dtype))


def _valid(
    given: Mapping[str, Array], dtype: np.dtype[Any], stored: np.dtype[Any]
) -> tuple[Any, Any]:
    """As in netCDF4, limits that the array's type cannot hold are passed over."""
    found: dict[str, tuple[Any, ...]] = {}
    for key, limits in given.items():
        meant = as_meant(limits, dtype, stored)
        with np.errstate(all="ignore"):
            if meant.size == (2 if key == "valid_range" else 1):
                found |= {key: tuple(meant)} if (meant.astype(stored) == meant).all() else {}
    least, most = found.get("valid_range") or (
        *found.get("valid_min", [None]),
        *found.get("valid_max", [None]),
    )
    # Some files give 0 to 65534 as the signed 0 and -2, which would leave no value at all.
    return (
        (None, None) if least is not None and most is not None and least > most else (least, most)
    )


def _unwritten(info: ArrayInfo, is_netcdf: bool) -> Array:
    """netCDF's default fill value, also in a store that has inherited it from a netCDF file."""
    item = np.array(implied_missing(info), info.dtype)
    return item if is_netcdf or info.fill == item.tobytes() else item[:0]


def _working(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    """CF gives the values the type of the scale and the offset. Otherwise float64 is safe."""
    given = [each for each in (scale, offset) if each is not None]
    if any(getattr(each, "dtype", None) != FLOAT32 for each in given):
        return FLOAT64
    wide_integers = stored.kind in "iu" and stored.itemsize == 4
    return FLOAT64 if scale is None or (offset is not None and wide_integers) else FLOAT32


def unpacked(source: Source, result: np.dtype[Any]) -> Source:
    """The source with its packed arrays as `result`. It is closed if that is refused."""
    from tpose.metadata.envi.meaning import with_divisor  # every join imports this module

    is_netcdf = formats.traits(source.dataset).dimensions

    def packing(info: ArrayInfo, subject: str) -> Packing | None:
        if not is_packed(info := with_divisor(info)):
            return None
        _check(info, subject)
        return Packing.of(info, result, is_netcdf=is_netcdf)

    return with_steps(source, packing)


def _check(info: ArrayInfo, subject: str) -> None:
    if info.dtype.kind not in "iuf":
        raise TposeError(
            f"{subject} has a scale or an offset, but its type is {info.type_label}.",
            f"Leave out {UNPACK}, or name another array after the file and a colon.",
        )
    for key in SCALING:
        if key in info.attrs and one_number(info.attrs[key]) is None:
            raise TposeError(
                f"the {key} of {subject} is not one number: {brief(repr(info.attrs[key]), 60)}.",
                f"Correct that attribute, or leave out {UNPACK}.",
            )
