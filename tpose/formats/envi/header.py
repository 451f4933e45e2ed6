"""Turns the fields of an ENVI header into an array's description, and back."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Details, Opaque
from tpose.core.numbers import as_item
from tpose.core.options import AXES
from tpose.core.placement import Placement, Sampling
from tpose.core.quantity import SCALING
from tpose.core.units import unit_name
from tpose.formats.adapting import bare_array, check_shape, wrong_type
from tpose.formats.base import Losses
from tpose.formats.envi.text import FRAMES, LAYOUT, header_text, parse, spelled
from tpose.metadata import conventions
from tpose.metadata.envi import convention, map_info, meaning
from tpose.metadata.envi.fields import (
    BAND,
    LINE,
    OF_EACH_BAND,
    SAMPLE,
    items_of,
    spectral_axis,
)
from tpose.metadata.fits import keywords
from tpose.metadata.geotiff import convention as geotiff
from tpose.metadata.geotiff import place
from tpose.metadata.maps import bands
from tpose.metadata.maps.grid import Grid, map_axes, named_page, off_the_map
from tpose.metadata.maps.pixels import RPC_NUMBERS, numbers_of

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
    info = ArrayInfo(shape, dtype, names, attrs)
    if (missing := as_item(attrs.get(_MISSING), info.dtype)) is not None:
        attrs["_FillValue"] = missing
        del attrs[_MISSING]
    return _with_geometry(info), _count(fields, "header offset", 0)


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


def _with_geometry(info: ArrayInfo) -> ArrayInfo:
    """`pixel size` becomes the array's geometry, so it is not kept as an attribute."""
    samplings = {}
    sizes = items_of(info.attrs.get("pixel size", ()))
    with contextlib.suppress(ValueError):
        width, height = map(float, sizes[:2])
        unit = unit_name(str(sizes[2]).rpartition("=")[2]) if sizes[2:] else None
        if 0 < width < math.inf and 0 < height < math.inf:
            samplings = {SAMPLE: Sampling(width, unit), LINE: Sampling(height, unit)}
            info = info.without_attrs(["pixel size"])
    if map_info.grid_in(info.attrs):
        return info
    geometry = tuple(samplings.get(name or "") for name in info.names)
    return replace(info, placement=Placement.aligned(geometry))


@frozen
class HeaderText(Details):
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
    info, kept = _with_meaning(info, roles, losses), {}
    for key, (name, value) in _fields(info, roles, lengths).items():
        text = spelled(name, value)
        if text is not None and name not in LAYOUT and (name not in fields or name == "file type"):
            fields[name], kept[key] = text, info.attrs.get(key)
    attrs = {key: value for key, value in kept.items() if key in info.attrs}
    said = [*attrs, *(SCALING if {meaning.GAINS, meaning.OFFSETS} & attrs.keys() else ())]
    info = replace(info, fill=None) if _MISSING in fields else info
    bare = bare_array(replace(dataset, nodes={"": info}), "ENVI", said, losses, fortran=False)
    header = header_text(fields)
    found = conventions.read(Dataset("envi", {"": described(parse(header), label)[0]})).arrays[""]
    # The header gives every axis that the array lacks a length of 1.
    sources = [found.names.index(role) for role in roles]
    positions = [range(length) for length in found.shape]
    return replace(
        bare,
        names=tuple(roles),
        attrs=attrs,
        placement=found.placement.taken(positions, sources) if found.placement else None,
        quantity=found.quantity.taken(positions, sources) if found.quantity else None,
        details=HeaderText(header),
    )


def _roles(info: ArrayInfo, label: str, losses: Losses) -> list[str]:
    """Which axis has the bands. Of the others, the first has the lines, whatever its name."""
    known = [
        next((role for role, words in _SYNONYMS.items() if (name or "").lower() in words), None)
        for name in info.names
    ]
    band = known.index(BAND) if known.count(BAND) == 1 else None
    if info.ndim == 3 and len(on_map := map_axes(info)) == 2:
        (band,) = {0, 1, 2}.difference(on_map)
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


def _with_meaning(info: ArrayInfo, roles: list[str], losses: Losses) -> ArrayInfo:
    """The array whose fields say its placement and its quantity, in place of TIFF's tags."""
    line, sample, band, spectral = (
        roles.index(role) if role in roles else None
        for role in (LINE, SAMPLE, BAND, spectral_axis(info))
    )
    info = geotiff.without_modelled(info)
    attrs = dict(info.attrs)
    if len(rpc := numbers_of(attrs.get(geotiff.RPC))) == 2 + RPC_NUMBERS:
        attrs[convention.RPC] = rpc[2:].tolist()
        del attrs[geotiff.RPC]
    # Under another name, nothing would make a tag or a FITS keyword follow a later cut.
    void = [*place.TAGS, geotiff.RPC, geotiff.ORIENTATION, geotiff.EXTRA_SAMPLES]
    void += filter(keywords.depends_on_axes, attrs)
    void += convention.OF_PIXELS if named_page(info) != (line, sample) else ()
    attrs |= {key: Opaque() for key in void if key in attrs}
    info = map_info.with_fields(replace(info, attrs=attrs), (line, sample))
    grid, written = Grid.of(info, (line, sample)), map_info.grid_in(info.attrs)
    if grid and written and grid.crs.definition and not written.crs.definition:
        losses.metadata.append("the CRS")
    if info.quantity and info.quantity.kind:  # the header would give the items the other sign
        info = replace(info, quantity=None)
    return off_the_map(meaning.with_fields(info, band, spectral, meaning.FIELDS))


def _fields(
    info: ArrayInfo, roles: list[str], lengths: dict[str, int]
) -> dict[str, tuple[str, Any]]:
    """For each attribute that may go into the header, its field's key and value."""
    fields = {key: (" ".join(key.lower().split(" ")), value) for key, value in info.attrs.items()}
    for key, (name, value) in list(fields.items()):
        count = lengths[BAND if name == "band names" else spectral_axis(info)]
        foreign = name == "file type" and any(word in str(value).lower() for word in _FOREIGN)
        if foreign or key in SCALING or (name in OF_EACH_BAND and len(items_of(value)) != count):
            del fields[key]
    missing = items_of(info.attrs.get("_FillValue", ()))
    if (item := bands.missing_item(info)) is not None or len(missing) == 1:
        fields["_FillValue"] = _MISSING, missing[0] if item is None else item.item()

    samplings = dict(zip(roles, info.geometry or (), strict=False))
    x, y = samplings.get(SAMPLE), samplings.get(LINE)
    if x and y and (y := y.converted(x.unit) if x.unit else y):
        units = [f"units={x.unit.capitalize()}s"] if x.unit else []
        fields["pixel size"] = "pixel size", [abs(x.step), abs(y.step), *units]
    return fields
