"""OME-XML's sizes, channels and planes.

OME has no origin. The stage position and the time of each plane stand for one: where they lie on
the grid of the voxel sizes they become the origin, and a target gets them from its origin again.
"""

from __future__ import annotations

import itertools
import re
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from tpose.core.model import Opaque
from tpose.core.placement import EXACT, Sampling
from tpose.core.units import unit_factor, unit_name
from tpose.metadata.imaging import CHANNELS, PLANES
from tpose.metadata.tiff.pages import DESCRIPTION, Found, Wanted, number

_SIZES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_POSITIONS = {"X": "PositionX", "Y": "PositionY", "Z": "PositionZ", "T": "DeltaT"}
_LENGTHS = ("pm", "\u00c5", "nm", "\u00b5m", "mm", "cm", "in", "m", "km")
_TIMES = ("ns", "\u00b5s", "ms", "s", "min", "h", "d")
_LENGTH_SYMBOLS: dict[str | None, str] = {unit_name(symbol): symbol for symbol in _LENGTHS}
_LENGTH_SYMBOLS[None] = "pixel"
_TIME_SYMBOLS: dict[str | None, str] = {unit_name(symbol): symbol for symbol in _TIMES}
_NO_UNIT = ("pixel", "reference frame")
# What tifffile writes, each with its unit if it has one.
_OF_CHANNELS = (
    "Name", "Color", "Fluor", "AcquisitionMode", "ContrastMethod", "IlluminationType", "NDFilter",
    "EmissionWavelength", "ExcitationWavelength", "PinholeSize", "PockelCellSetting",
)  # fmt: skip
_OF_PLANES = ("ExposureTime", *_POSITIONS.values())
_OF_IMAGES = {"AcquisitionDate": "AcquisitionDate", "Description": DESCRIPTION}
_NAME = "ImageName"
_DEFAULT_NAME = re.compile(r"(Image ?:?[0-9]*)?")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def images(root: Element) -> list[Element]:
    """The images that have planes, in the order of tifffile's series."""
    found = root.findall("{*}Image")
    return [image for image in found if image.find("{*}Pixels/{*}TiffData") is not None]


def read(root: Element, positions: list[Element], found: Found) -> None:
    """Add what the XML says about one image, or about one for each stage position along R.

    Micro-Manager gives all its positions the same sizes and channels.
    """
    image = positions[0]
    pixels = image.find("{*}Pixels")
    assert pixels is not None
    for letter, key in _SIZES.items():
        if step := number(pixels.get(key)):
            unit = pixels.get(f"{key}Unit", "s" if letter == "T" else "um")
            found.samplings[letter] = Sampling(step, None if unit in _NO_UNIT else unit_name(unit))
    channels = [_channel(each) for each in pixels.iterfind("{*}Channel")]
    if not found.add_table(CHANNELS, found.axes("C"), channels):
        found.attrs["OME Channel"] = Opaque()
    planes = [
        plane.attrib | {"TheR": str(position)}
        for position, each in enumerate(positions)
        for plane in each.iterfind("{*}Pixels/{*}Plane")
    ]
    if planes:
        _read_planes(planes, found)

    if not _DEFAULT_NAME.fullmatch(image.get("Name", "")) and len(positions) == 1:
        found.attrs[_NAME] = image.get("Name")
    for element in (*root, *image):
        tag = element.tag.rpartition("}")[2]
        if tag in _OF_IMAGES:
            found.attrs |= {_OF_IMAGES[tag]: element.text} if element.text else {}
        elif tag not in ("Image", "Pixels") and not tag.endswith("Ref"):
            found.attrs |= {f"OME {tag}": Opaque()} if len(element) or element.attrib else {}


def _channel(element: Element) -> dict[str, Any]:
    record = {k: v for k, v in element.attrib.items() if k not in ("ID", "SamplesPerPixel")}
    if (colour := number(record.pop("Color", None))) is not None:
        record["Color"] = f"{int(colour) % 2**32 >> 8:06X}"  # a signed number that spells RGBA
    return record


def _read_planes(planes: list[dict[str, str]], found: Found) -> None:
    axes = found.axes("TRZC")
    letters = [found.letters[axis] for axis in axes]
    by_index = {}
    for plane in planes:
        index = tuple(number(plane.get(f"The{letter}", 0)) for letter in letters)
        by_index[index] = {k: v for k, v in plane.items() if not k.startswith("The")}
    if len(by_index) < len(planes) or set(found.letters) - set("TRZCYXS"):
        found.attrs["OME Plane"] = Opaque()  # modulo axes, within which planes are not counted
        return
    indexes = list(itertools.product(*(range(found.shape[axis]) for axis in axes)))
    records = [by_index.get(index, {}) for index in indexes]
    for letter, key in _POSITIONS.items():
        if letter in found.letters and (sampling := found.samplings.get(letter)):
            steps = [index[letters.index(letter)] if letter in letters else 0 for index in indexes]
            if placed := _on_grid(sampling, records, key, steps):
                found.samplings[letter] = placed
                for record in records:
                    del record[key]
                    record.pop(f"{key}Unit", None)
    found.add_table(PLANES, axes, records)


def _on_grid(
    sampling: Sampling, records: list[dict[str, Any]], key: str, steps: list[int]
) -> Sampling | None:
    """The sampling with the origin and direction that put every plane at its position, if any."""
    values = [number(record.get(key)) for record in records]
    units = {record.get(f"{key}Unit", "s" if key == "DeltaT" else "pixel") for record in records}
    unit = units.pop()
    factor = unit_factor(None if unit in _NO_UNIT else unit_name(unit), sampling.unit)
    if units or factor is None or None in values:
        return None
    positions = np.array(values, float) * factor
    both = (Sampling(way * sampling.step, sampling.unit, positions.item(0)) for way in (1, -1))
    return next((each for each in both if each.fits(positions, EXACT, np.array(steps))), None)


def keywords(wanted: Wanted) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    metadata: dict[str, Any] = {"axes": wanted.letters}
    channels, planes = wanted.channels(), wanted.planes()
    wanted.lose_other_keys(channels, _OF_CHANNELS, "channels")
    wanted.lose_other_keys(planes, _OF_PLANES, "planes")
    if channels:
        metadata["Channel"] = list(map(_channel_keywords, channels))
        wanted.stores_channel_names = True
    planes = [{key: _text(value) for key, value in plane.items()} for plane in planes]
    # Each page has a position and a time of its own, so Z and T may run backwards.
    signed = zip(wanted.letters, wanted.info.geometry or (), strict=False)
    paged = {letter: each for letter, each in signed if each and letter in "TZ"}
    for letter, sampling in (wanted.samplings | paged).items():
        symbol = (_TIME_SYMBOLS if letter == "T" else _LENGTH_SYMBOLS).get(sampling.unit)
        if letter not in _SIZES or symbol is None:
            continue
        metadata |= {_SIZES[letter]: abs(sampling.step), f"{_SIZES[letter]}Unit": symbol}
        wanted.stored[letter] = sampling
        if sampling.origin or sampling.step < 0:
            planes = _placed(wanted, planes, letter, sampling, symbol)
    if any(planes):
        metadata["Plane"] = planes
    for key, attribute in (_OF_IMAGES | {"Name": _NAME}).items():
        if isinstance(wanted.attrs.get(attribute), str):
            metadata[key] = _text(wanted.attrs.pop(attribute))
    return {"metadata": metadata}


def _placed(
    wanted: Wanted, planes: list[dict[str, Any]], letter: str, sampling: Sampling, symbol: str
) -> list[dict[str, Any]]:
    """The planes with their positions along one axis. Measured positions are left as they are."""
    key, axes, axis = _POSITIONS[letter], wanted.page_axes, wanted.letters.index(letter)
    if any(key in plane for plane in planes):
        return planes
    indexes = list(itertools.product(*(range(wanted.info.shape[each]) for each in axes)))
    planes = planes or [{} for _ in indexes]
    for plane, index in zip(planes, indexes, strict=True):
        count = index[axes.index(axis)] if axis in axes else 0
        plane |= {key: sampling.origin + count * sampling.step, f"{key}Unit": symbol}
    return planes


def _channel_keywords(channel: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {key: _text(value) for key, value in channel.items()}
    if re.fullmatch("[0-9A-Fa-f]{6}", colour := result.pop("Color", "")):
        result["Color"] = int.from_bytes(bytes.fromhex(colour + "FF"), signed=True)
    return result


def _text(value: Any) -> str:
    """tifffile escapes markup, but not the characters that XML cannot hold at all."""
    return _NOT_XML.sub("\ufffd", str(value))
