"""What GeoTIFF and ENVI list band by band, to and from an array's placement and quantity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.numbers import as_item
from tpose.core.placement import BAND_WIDTHS, CHANNEL_NAMES, Listed
from tpose.core.quantity import PerPosition, Quantity, uniform

WAVELENGTH = "wavelength"
SPECTRAL = (WAVELENGTH, BAND_WIDTHS)


def gathered(values: Sequence[Any], axis: int | None, neutral: Any) -> Any:
    """A field of a `Quantity`, from a value for each band. None if all are `neutral`."""
    if axis is not None and len(set(values)) > 1:
        return PerPosition(axis, tuple(values))
    return values[0] if values and values[0] != neutral else None


def spread(value: Any, axis: int | None, count: int) -> list[Any] | None:
    """A field of a `Quantity` for each band; None if it is absent or varies along another axis."""
    if not isinstance(value := uniform(value), PerPosition):
        return None if value is None else [value] * count
    return list(value.values) if value.axis == axis else None


def packing(info: ArrayInfo, axis: int | None) -> list[list[Any] | None]:
    """Each band's scale, offset and unit. If one of the numbers cannot be given, none is."""
    quantity, count = info.quantity or Quantity(), 1 if axis is None else info.shape[axis]
    fields = quantity.scale, quantity.offset, quantity.unit
    found = [spread(value, axis, count) for value in fields]
    is_lost = any(a is not None and b is None for a, b in zip(fields[:2], found, strict=False))
    return [None] * 3 if is_lost else found


def with_quantity(info: ArrayInfo, found: Quantity) -> ArrayInfo:
    """The array with what its quantity lacks. Values that a job has changed have their own."""
    old = info.quantity or Quantity()
    if info.changed or found == Quantity():
        return info
    packed = old if old.is_packed else found
    new = replace(old, unit=old.unit or found.unit, missing=old.missing or found.missing)
    new = replace(new, scale=packed.scale, offset=packed.offset)
    return replace(info, quantity=new)


def listed(info: ArrayInfo, axis: int | None, name: str) -> Listed | None:
    """The coordinate of this name with a value for each band. Any list of text has names."""
    count = 1 if axis is None else info.shape[axis]
    for each in info.lists:
        fits = (each.axis == axis or count == 1) and len(each.values) == count > 0
        if (
            fits
            and (CHANNEL_NAMES if isinstance(each.values[0], str) else each.name.lower()) == name
        ):
            return each
    return None


def missing_item(info: ArrayInfo) -> Any:
    """The one item that a header is to give for no data, if there is any."""
    return as_item(info.missing[0], info.dtype) if info.missing else None


def plural(unit: str) -> str:
    """A length as ENVI and GDAL spell it: "Nanometers". Any other unit stays as it is."""
    return f"{unit.capitalize()}s" if unit.endswith("meter") or unit == "angstrom" else unit
