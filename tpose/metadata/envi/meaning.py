"""The fields of an ENVI header that are an array's lists and its quantity, in both directions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container
from typing import Any

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.placement import CHANNEL_NAMES, Listed
from tpose.core.quantity import Quantity
from tpose.core.units import unit_factor, unit_name
from tpose.metadata.envi import map_info
from tpose.metadata.envi.fields import BAND, axis_called, items_of, spectral_axis
from tpose.metadata.maps import bands
from tpose.metadata.maps.grid import map_rows

GAINS, OFFSETS, UNIT = "data gain values", "data offset values", "data units"
DIVISOR = "reflectance scale factor"
PACKING = (GAINS, OFFSETS, DIVISOR)
_NAMES, _SPECTRAL_UNIT = "band names", "wavelength units"
FIELDS = (GAINS, OFFSETS, UNIT, _NAMES, *bands.SPECTRAL, _SPECTRAL_UNIT)


def _column(info: ArrayInfo, key: str, axis: int | None, kind: type) -> tuple[Any, ...]:
    """A list that has an item of this kind for each band, or else nothing."""
    items = items_of(info.attrs.get(key, ()))
    with contextlib.suppress(ValueError, TypeError):
        if len(items) == (1 if axis is None else info.shape[axis]):
            return tuple(map(kind, items))
    return ()


def _lists(info: ArrayInfo) -> dict[str, Listed]:
    band, spectral = axis_called(info, BAND), axis_called(info, spectral_axis(info))
    text = str(info.attrs.get(_SPECTRAL_UNIT, "unknown"))
    unit = None if text.lower() == "unknown" else unit_name(text)
    found = {
        k: Listed(k, unit, spectral, _column(info, k, spectral, float)) for k in bands.SPECTRAL
    }
    found[_NAMES] = Listed(CHANNEL_NAMES, None, band, _column(info, _NAMES, band, str))
    return {key: each for key, each in found.items() if each.values}


def read(info: ArrayInfo) -> ArrayInfo:
    """The array with the wavelengths, the band names and the quantity that its fields give."""
    axis, unit = axis_called(info, BAND), info.attrs.get(UNIT)
    scale, offset = (
        bands.gathered(_column(info, key, axis, float), axis, neutral)
        for key, neutral in ((GAINS, 1), (OFFSETS, 0))
    )
    quantity = Quantity(unit if isinstance(unit, str) else None, scale, offset)
    return bands.with_quantity(info.with_lists(_lists(info).values()), quantity)


def with_divisor(info: ArrayInfo) -> ArrayInfo:
    """The array with its reflectance scale factor as its scale, unless it has gains or offsets.

    Only `--unpack` asks for this. GDAL ignores the field, so other jobs copy it as it is.
    """
    quantity = info.quantity or Quantity()
    if DIVISOR not in info.attrs or quantity.is_packed:
        return info
    (divisor,) = _column(info, DIVISOR, None, float) or (1.0,)
    is_scaled = 0 < divisor < math.inf and divisor != 1
    return replace(info, quantity=replace(quantity, scale=1 / divisor)) if is_scaled else info


def modelled(info: ArrayInfo) -> set[str]:
    """The fields that the placement and the quantity repeat. A list that is too short is none."""
    own = {each.name for each in info.lists}
    found = {key for key in bands.SPECTRAL if key in own} | (
        {_NAMES} if CHANNEL_NAMES in own else set()
    )
    found |= {_SPECTRAL_UNIT} if found.intersection(bands.SPECTRAL) else set()
    axis = axis_called(info, BAND)
    found |= {key for key in (GAINS, OFFSETS) if info.is_packed or _column(info, key, axis, float)}
    found |= {UNIT} if isinstance(info.attrs.get(UNIT), str) else set()
    return found.union(map_info.FIELDS if map_rows(info) else ()).intersection(info.attrs)


def without_modelled(info: ArrayInfo) -> ArrayInfo:
    """The array without those fields."""
    return info.without_attrs(modelled(info))


def with_fields(
    info: ArrayInfo, band: int | None, spectral: int | None, keys: Container[str]
) -> ArrayInfo:
    """The array with these `keys` written from its lists and its quantity, where it has those."""
    scale, offset, units = bands.packing(info, band)
    fields: dict[str, Any] = {
        key: list(map(float, numbers))
        for key, numbers in ((GAINS, scale), (OFFSETS, offset))
        if numbers
    }
    if units and len(set(units)) == 1 and units[0] != info.attrs.get("units"):
        fields[UNIT] = units[0]
    if names := bands.listed(info, band, CHANNEL_NAMES):
        fields[_NAMES] = [name or f"Band {n}" for n, name in enumerate(names.values, 1)]
    spectra = [each for key in bands.SPECTRAL if (each := bands.listed(info, spectral, key))]
    for each in spectra:  # ENVI has one unit for both
        if factor := unit_factor(each.unit, unit := spectra[0].unit):
            fields[each.name.lower()] = [float(value) * factor for value in each.values]
        if unit and unit != unit_name(str(info.attrs.get(_SPECTRAL_UNIT))):
            fields[_SPECTRAL_UNIT] = bands.plural(unit)
    attrs = dict(info.attrs)
    for key, value in fields.items():
        old = items_of(attrs.get(key, ()))
        if key in keys and old != items_of(value):
            were_whole = old and all(isinstance(number, int) for number in old)
            is_whole = were_whole and all(isinstance(n, float) and n.is_integer() for n in value)
            attrs[key] = list(map(int, value)) if is_whole else value
    return replace(info, attrs=attrs)
