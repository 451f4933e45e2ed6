"""Turns the fields of an ENVI header into an array's description, and back."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, brief
from tpose.core.frozen import frozen
from tpose.core.geometry import Sampling, unit_name
from tpose.core.model import ArrayInfo, Dataset, Details
from tpose.core.options import AXES
from tpose.core.placement import Placement
from tpose.formats.base import Losses
from tpose.formats.envi.text import FRAMES, LAYOUT, header_text, spelled
from tpose.formats.volume import bare_array, check_shape, packing, wrong_type
from tpose.metadata.envi.fields import (
    BAND,
    LINE,
    OF_EACH_BAND,
    SAMPLE,
    MapInfo,
    items_of,
    spectral_axis,
)

_TYPES = {
    1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 6: "c8", 9: "c16", 12: "u2", 13: "u4", 14: "i8",
    15: "u8",
}  # fmt: skip
_CODES = {np.dtype(kind): code for code, kind in _TYPES.items()}
_INTERLEAVES = {
    "bsq": (BAND, LINE, SAMPLE),
    "bil": (LINE, BAND, SAMPLE),
    "bip": (LINE, SAMPLE, BAND),
}
_STANDARD, _MISSING = "ENVI Standard", "data ignore value"
_FOREIGN = ("tiff", "meta", "hdf", "jpeg", "nitf", "netcdf")  # in `file type`: no bare values
# What other formats call the axes. Only the place of the bands decides the interleave.
_SYNONYMS = {
    BAND: ("band", "bands", "c", "channel", "channels", "s", "wavelength", "freq", "wave"),
    LINE: ("line", "lines", "y", "h", "row", "lat", "latitude"),
    SAMPLE: ("sample", "samples", "x", "w", "column", "lon", "longitude"),
}


def described(fields: dict[str, Any], label: str) -> tuple[ArrayInfo, int]:
    """The array, and its offset in the data file. A ValueError means that a field is wrong."""
    kind = str(fields.get("file type", _STANDARD))
    framed = any(any(items_of(fields.get(key, 0))) for key in FRAMES)
    if framed or any(word in kind.lower() for word in _FOREIGN):
        reason = "has bytes of its own around each frame" if framed else f"is {brief(kind)}"
        raise TposeError(
            f"the data file of {label} {reason}, and not bare values.",
            "Name the data file itself if it is TIFF or HDF5; else export it as ENVI Standard.",
        )
    names = _INTERLEAVES.get(str(fields.get("interleave", "bsq")).lower())
    if names is None:
        raise ValueError(f"interleave is {fields['interleave']}, and not bsq, bil or bip")
    if (code := _count(fields, "data type")) not in _TYPES:
        raise ValueError(f"data type {code} is not known")
    if (byte_order := _count(fields, "byte order", 0)) > 1:
        raise ValueError(f"byte order is {byte_order}, and not 0 or 1")
    dtype = np.dtype("<>"[byte_order] + _TYPES[code])
    shape = tuple(_count(fields, f"{name}s") for name in names)
    if "interleave" not in fields and shape[0] > 1:
        raise lacking(label, "interleave", "bsq, bil or bip")
    if "byte order" not in fields and dtype.itemsize > 1:
        raise lacking(label, "byte order", "0 for little-endian values, or 1 for big-endian")
    attrs = {key: value for key, value in fields.items() if key not in LAYOUT}
    if kind.lower() == _STANDARD.lower():
        attrs.pop("file type", None)
    if (missing := _as_item(attrs.get(_MISSING), dtype)) is not None:
        attrs["_FillValue"] = missing
        del attrs[_MISSING]
    return _with_geometry(ArrayInfo(shape, dtype, names, attrs)), _count(fields, "header offset", 0)


def lacking(label: str, key: str, values: str) -> TposeError:
    """The error for a header without a field that decides the values."""
    return TposeError(
        f"{label} gives no {key}, so it may be cut short, and its values could be read wrongly.",
        f"Fetch it again, or add the line '{key} = ' with {values}.",
    )


def _count(fields: dict[str, Any], key: str, default: int | None = None) -> int:
    if (value := fields.get(key, default)) is None:
        raise ValueError(f"it has no field {key}")
    if not str(value).isascii() or not str(value).isdigit() or len(str(value)) > 18:
        raise ValueError(f"{key} is {value}, and not a count")
    return int(value)


def _as_item(value: Any, dtype: np.dtype[Any]) -> Any:
    """A header's number in the array's type, or None if no item can have that value."""
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        if value is not None and dtype.kind == "f":
            return dtype.type(float(value))
        if dtype.kind in "iu" and int(value) == value:
            return dtype.type(int(value))
    return None


def _with_geometry(info: ArrayInfo) -> ArrayInfo:
    """`pixel size` says nothing that geometry does not, and so is no attribute."""
    found = MapInfo.find(info)
    samplings = found.samplings() if found else {}
    sizes = items_of(info.attrs.get("pixel size", ()))
    with contextlib.suppress(ValueError):
        width, height = map(float, sizes[:2])
        unit = unit_name(str(sizes[2]).rpartition("=")[2]) if sizes[2:] else None
        if 0 < width < math.inf and 0 < height < math.inf:
            samplings = samplings or {SAMPLE: Sampling(width, unit), LINE: Sampling(height, unit)}
            info = replace(info, attrs={k: v for k, v in info.attrs.items() if k != "pixel size"})
    geometry = tuple(samplings.get(name or "") for name in info.names)
    return replace(info, placement=Placement.aligned(geometry))


@frozen
class Prepared(Details):
    """The header of a target."""

    text: bytes


def adapt(dataset: Dataset, label: str, losses: Losses) -> ArrayInfo:
    """The dataset's one array, with its header."""
    (info,) = dataset.arrays.values()
    check_shape("ENVI", info, range(1, 4))
    code = _CODES.get(info.dtype.newbyteorder("="))
    if code is None or info.type_name:
        raise wrong_type("ENVI", info, map(str, _CODES))
    roles = _roles(info, label, losses)
    lengths = dict.fromkeys(_SYNONYMS, 1) | dict(zip(roles, info.shape, strict=True))
    fitting = (k for k, names in _INTERLEAVES.items() if [n for n in names if n in roles] == roles)
    fields = {f"{name}s": str(lengths[name]) for name in (SAMPLE, LINE, BAND)}
    fields |= {"header offset": "0", "file type": _STANDARD, "data type": str(code)}
    fields |= {"interleave": next(fitting), "byte order": str(int(info.dtype.str[0] == ">"))}
    kept = {}
    for key, (name, value) in _fields(info, roles, lengths, losses).items():
        text = spelled(name, value)
        if text is not None and name not in LAYOUT and (name not in fields or name == "file type"):
            fields[name], kept[key] = text, info.attrs.get(key)
    attrs = {key: value for key, value in kept.items() if key in info.attrs}
    bare = bare_array(dataset, "ENVI", attrs, losses, fortran=False)
    return replace(bare, names=tuple(roles), attrs=attrs, details=Prepared(header_text(fields)))


def _roles(info: ArrayInfo, label: str, losses: Losses) -> list[str]:
    """Which axis has the bands. Of the others, the first has the lines, whatever its name."""
    known = [
        next((role for role, words in _SYNONYMS.items() if (name or "").lower() in words), None)
        for name in info.names
    ]
    band = known.index(BAND) if known.count(BAND) == 1 else None
    if band is None and info.ndim == 3:
        band = known.index(None) if known.count(None) == 1 else 0
        if known.count(None) != 1:
            losses.warn(
                f"no axis is named band, so the first is taken for the bands of {label}. "
                "To choose, name the axes, "
                f"as in {AXES('line sample band -> line sample band', quoted=True)}."
            )
    others = [role for axis, role in enumerate(known) if axis != band]
    roles = [LINE, SAMPLE][: len(others)] if others != [SAMPLE] else [SAMPLE]
    if band is not None:
        roles.insert(band, BAND)
    return roles


def _fields(
    info: ArrayInfo, roles: list[str], lengths: dict[str, int], losses: Losses
) -> dict[str, tuple[str, Any]]:
    """For each attribute that may go into the header, its field's key and value."""
    fields = {key: (" ".join(key.lower().split(" ")), value) for key, value in info.attrs.items()}
    for key, (name, value) in list(fields.items()):
        count = lengths[BAND if name == "band names" else spectral_axis(info)]
        foreign = name == "file type" and any(word in str(value).lower() for word in _FOREIGN)
        if foreign or (name in OF_EACH_BAND and len(items_of(value)) != count):
            del fields[key]
    if len(missing := items_of(info.attrs.get("_FillValue", ()))) == 1:
        fields["_FillValue"] = _MISSING, missing[0]
    per_band = {"scale_factor": "data gain values", "add_offset": "data offset values"}
    fields |= {key: (per_band[key], [n] * lengths[BAND]) for key, n in packing(info).items()}

    samplings = dict(zip(roles, info.geometry or (), strict=False))
    found, x, y = MapInfo.find(info), samplings.get(SAMPLE), samplings.get(LINE)
    unit = found.unit if found else x.unit if x else None
    x, y = (each.converted(unit) if each and unit else each for each in (x, y))
    if x and y and found:
        fields["map info"] = "map info", found.resized(x, y).items()
    elif x and y:
        units = [f"units={unit.capitalize()}s"] if unit else []
        fields["pixel size"] = "pixel size", [abs(x.step), abs(y.step), *units]
    if samplings.get(BAND) or (any(samplings.values()) and not (found or (x and y))):
        losses.metadata.append("some voxel sizes")
    elif not found and any(each and (each.origin or each.step < 0) for each in (x, y)):
        losses.metadata.append("the origins and directions of the axes")
    return fields
