"""The tags of a page that are no part of its layout, as attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.encoding import decode_field
from tpose.core.model import Opaque
from tpose.metadata.geotiff.convention import EXTRA_SAMPLES, MASK, RGB, SUBFILE_TYPE
from tpose.metadata.tiff.pages import COLOUR_MAP
from tpose.metadata.tiff.resolution import resolution

_TEXT, _SHORT, _DOUBLE = 2, 3, 12
# The tags that a target gets again, with their codes and types.
_KEPT = {
    "DocumentName": (269, _TEXT),
    "Make": (271, _TEXT),
    "Model": (272, _TEXT),
    "PageName": (285, _TEXT),
    "DateTime": (306, _TEXT),
    "Artist": (315, _TEXT),
    "Copyright": (33432, _TEXT),
    "GDAL_METADATA": (42112, _TEXT),
    "GDAL_NODATA": (42113, _TEXT),
    "Orientation": (274, _SHORT),
    "RPCCoefficientTag": (50844, _DOUBLE),
    "ModelPixelScaleTag": (33550, _DOUBLE),
    "ModelTiepointTag": (33922, _DOUBLE),
    "ModelTransformationTag": (34264, _DOUBLE),
    "GeoKeyDirectoryTag": (34735, _SHORT),
    "GeoDoubleParamsTag": (34736, _DOUBLE),
    "GeoAsciiParamsTag": (34737, _TEXT),
}
_BY_CODE = {code: name for name, (code, _) in _KEPT.items()}
# These say how the values are stored or which program stored them, or are read in other ways.
_LAYOUT = {
    *range(254, 260), 262, 263, 266, 270, 273, 277, 278, 279, 280, 281, 282, 283, 284, 292, 293,
    296, 297, 305, 317, 320, 322, 323, 324, 325, 330, *range(338, 342), 347, *range(512, 522), 529,
    530, 531, 532, 32997, 32998, 50674, 50838, 50839,
}  # fmt: skip
_ORIENTATION, _TOP_LEFT = 274, 1
_EXTRA = {1: "ASSOCALPHA", 2: "UNASSALPHA"}  # whether the colours are multiplied by it, or not
_JPEG = (6, 7, 33007, 34892)

COLOURS = "PhotometricInterpretation"


def attributes(page: Any) -> dict[str, Any]:
    """A page's tags. One that a target cannot be given has no value, so that a warning names it."""
    attrs: dict[str, Any] = {}
    for tag in page.tags:
        if tag.code == _ORIENTATION and tag.value == _TOP_LEFT:
            continue
        if tag.code in _BY_CODE:
            value = tag.value
            is_text = isinstance(value, str | bytes)
            attrs[_BY_CODE[tag.code]] = text(value) if is_text else np.ravel(value).tolist()
        elif tag.code not in _LAYOUT:
            attrs[tag.name] = Opaque()
    if {"ModelPixelScaleTag", "ModelTransformationTag"} & attrs.keys() and any(resolution(page)):
        attrs |= dict.fromkeys(("XResolution", "YResolution"), Opaque())  # the map has their place
    if page.is_scanimage and page.software:  # ScanImage keeps all its settings there
        attrs["Software"] = page.software
    is_rgb = page.photometric == 2 or (page.photometric == 6 and page.compression in _JPEG)
    if page.is_mask:
        attrs[SUBFILE_TYPE] = MASK
    elif 262 in page.tags and page.photometric not in (1, 3) and not is_rgb:
        attrs[COLOURS] = str(getattr(page.photometric, "name", page.photometric))
    extra = [_EXTRA.get(each, "UNSPECIFIED") for each in page.extrasamples]
    is_usual = extra in ([], ["UNASSALPHA"]) if is_rgb else not any(page.extrasamples)
    if not is_usual:  # the usual ones are what a target gets by itself
        colours = RGB if is_rgb else ("UNSPECIFIED",) * (page.samplesperpixel - len(extra))
        attrs[EXTRA_SAMPLES] = [*colours, *extra]
    if page.photometric == 3 and page.colormap is not None:
        attrs[COLOUR_MAP] = page.colormap.tolist()
    return attrs


def sample_meanings(value: Any, samples: int) -> list[str] | None:
    """The attribute `ExtraSamples`, if it fits. A text alone is for a fourth sample, after RGB."""
    listed = [*RGB, value] if isinstance(value, str) else np.array(value, object).ravel().tolist()
    return listed if len(listed) == samples and all(isinstance(n, str) for n in listed) else None


def text(value: str | bytes) -> str:
    """tifffile gives bytes for text that is neither UTF-8 nor Windows-1252."""
    return value if isinstance(value, str) else decode_field(value)


def extra_tags(attrs: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """By attribute, the tags that tifffile is to add to the first page."""
    tags: dict[str, tuple[Any, ...]] = {}
    for name, (code, kind) in _KEPT.items():
        value = attrs.get(name)
        if kind == _TEXT:
            if isinstance(value, str):
                tags[name] = (code, kind, 0, value.encode(errors="replace"), True)
        elif (items := numbers(value, "u2" if kind == _SHORT else "f8")) is not None:
            tags[name] = (code, kind, items.size, items.ravel().tolist(), True)
    return tags


def numbers(value: Any, dtype: str) -> np.ndarray[Any, Any] | None:
    """An attribute as an array of `dtype`, or None if it is anything else."""
    try:
        found = np.asarray(value)
    except ValueError:
        return None
    if found.dtype.kind not in "iuf" or not found.size or not np.isfinite(found).all():
        return None
    with np.errstate(all="ignore"):
        converted = found.astype(dtype)
    return converted if np.array_equal(converted, found) else None
