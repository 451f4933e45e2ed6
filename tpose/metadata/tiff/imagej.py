"""ImageJ's metadata: a description of `key=value` lines, and a tag with labels, ranges and LUTs.

The resolution tags count pixels per unit, `spacing` is units per slice, and origins count pixels:
ImageJ puts pixel `i` at `(i - xorigin) * width`.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.core.model import Opaque
from tpose.core.options import SPACING
from tpose.core.placement import UNCALIBRATED, Sampling
from tpose.core.units import unit_name, unit_symbol
from tpose.metadata.imaging import CHANNELS, PLANES
from tpose.metadata.maps.pixels import numbers_of
from tpose.metadata.tiff.pages import COLOUR_MAP, DESCRIPTION, Found, Wanted, number
from tpose.metadata.tiff.resolution import pixel_sizes, pixels_per_unit, resolution

_ESCAPE = re.compile(r"\\u([0-9A-Fa-f]{4})")
_NO_UNIT = ("", "pixel", "pixels")
_INFO, _PROPERTIES, _CALIBRATION = "Info", "Properties", "ImageJ_value_calibration"
_CALIBRATION_KEY = re.compile(r"cf|c[0-9]{1,2}|vunit|zeroclip")  # from stored values to real ones
DISPLAY = ("mode", "loop", "fps")
_RAMP = np.arange(256) / 255


def read(metadata: dict[str, Any], page: Any, found: Found) -> None:
    """Add what `metadata`, as tifffile gives it, says about a series."""
    found.samplings = _samplings(metadata, page)
    channel_axes = found.axes("C")
    count = found.shape[channel_axes[0]] if channel_axes else 1
    channels: list[dict[str, Any]] = [{} for _ in range(count)]
    ranges: Any = metadata.get("Ranges") or (metadata.get("min"), metadata.get("max"))
    for channel, *limits in zip(channels, ranges[::2], ranges[1::2], strict=False):
        if None not in map(number, limits):
            channel["Range"] = list(map(float, limits))
    luts = metadata.get("LUTs", [])
    if page.colormap is not None and page.colormap.shape == (3, 256) and count == 1:
        luts = (page.colormap >> 8).astype("u1")
        found.attrs.pop(COLOUR_MAP, None)
    for channel, lut in zip(channels, luts if isinstance(luts, list) else [luts], strict=False):
        if lut.shape == (3, 256):
            channel["Color"] = lut[:, -1].tobytes().hex().upper()
            if (lut != _lut(channel)).any():
                channel["LUT"] = lut.tobytes().hex()
    found.add_table(CHANNELS, channel_axes, channels)

    labels = metadata.get("Labels", [])
    records = [{"Label": each} for each in ([labels] if isinstance(labels, str) else labels)]
    if not found.add_table(PLANES, found.axes("ITZC"), records):
        found.attrs["Labels"] = Opaque()
    found.attrs |= {key: metadata[key] for key in (_INFO, _PROPERTIES) if key in metadata}
    found.attrs |= {key: Opaque() for key in ("ROI", "Overlays", "Plot") if key in metadata}
    if values := {key: metadata[key] for key in metadata if _CALIBRATION_KEY.fullmatch(key)}:
        found.attrs[_CALIBRATION] = values


def _unit(text: Any) -> str | None:
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), str(text))
    return None if unescaped.strip().lower() in _NO_UNIT else unit_name(unescaped)


def _samplings(metadata: dict[str, Any], page: Any) -> dict[str, Sampling | None]:
    unit = _unit(metadata.get("unit", ""))
    in_tags = resolution(page)[1]
    if unit is None and in_tags:
        unit = in_tags.unit
    sizes = (number(metadata.get("spacing")), *pixel_sizes(page))
    found: dict[str, Sampling | None] = {}
    for letter, size in zip("zyx", sizes, strict=True):
        step = abs(size or 1.0)  # ImageJ leaves a size of 1 out
        origin = -(number(metadata.get(f"{letter}origin")) or 0) * step
        own = _unit(metadata[f"{letter}unit"]) if f"{letter}unit" in metadata else unit
        found[letter.upper()] = Sampling(step, own, origin or 0.0)
    if all(each == UNCALIBRATED for each in found.values()):
        found = {}
    if interval := number(metadata.get("finterval")):
        found["T"] = Sampling(abs(interval), _unit(metadata.get("tunit", "sec")))
    # A stack that is no hyperstack has the axis I, whose planes are `spacing` apart too.
    return found | {"I": found.get("Z") if "spacing" in metadata else None}


def _lut(channel: dict[str, Any]) -> np.ndarray[Any, Any] | None:
    """A channel's own LUT, or else a ramp from black to its colour."""
    if re.fullmatch("[0-9A-Fa-f]{1536}", own := str(channel.get("LUT"))):
        return np.frombuffer(bytes.fromhex(own), "u1").reshape(3, 256)
    if re.fullmatch("[0-9A-Fa-f]{6}", colour := str(channel.get("Color"))):
        return np.outer(list(bytes.fromhex(colour)), _RAMP).round(6).astype("u1")
    return None


def _escaped(value: Any) -> Any:
    """The description is lines of ASCII, in which ImageJ writes other characters as \\uXXXX."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[^ -~]", lambda match: f"\\u{min(ord(match[0]), 0xFFFD):04X}", value)


def keywords(wanted: Wanted, display: dict[str, Any]) -> dict[str, Any]:
    """For `TiffWriter.write`. `display` has the settings of an ImageJ source."""
    metadata = {"axes": wanted.letters, **{key: _escaped(display[key]) for key in display}}
    result = {"metadata": metadata, **_calibration(wanted, metadata)}
    channels, planes = wanted.channels(), wanted.planes()
    kept = ["Color", "LUT"]
    ranges = [numbers_of(channel.get("Range")) for channel in channels]
    limits = [
        float(n) for pair in ranges if len(pair) == 2 and np.isfinite(pair).all() for n in pair
    ]
    if limits and len(limits) == 2 * len(channels):
        metadata |= {"min": limits[0], "max": limits[1]}
        metadata |= {"Ranges": limits} if len(channels) > 1 else {}
        kept.append("Range")
    luts = [_lut(channel) for channel in channels]
    if len(luts) > 1 and any(lut is not None for lut in luts):
        metadata["LUTs"] = [_lut({"Color": "FFFFFF"}) if lut is None else lut for lut in luts]
        metadata.setdefault("mode", "composite")
    elif luts and luts[0] is not None:
        is_plain = "S" not in wanted.letters and wanted.info.dtype.kind != "i"
        if is_plain and len(wanted.page_axes) <= 1:  # tifffile allows no hyperstack a palette
            result["colormap"] = luts[0].astype("u2") * 257
        else:
            metadata["LUTs"] = luts

    if any("Label" in plane for plane in planes):
        metadata["Labels"] = [_text(plane.get("Label", "")) for plane in planes]
    elif any("Name" in channel for channel in channels):  # C is the last axis to count pages
        pages = int(np.prod([wanted.info.shape[axis] for axis in wanted.page_axes]))
        names = [_text(channel.get("Name", "")) for channel in channels]
        metadata["Labels"] = names * (pages // len(names))
        kept.append("Name")
        wanted.stores_channel_names = True
    wanted.lose_other_keys(channels, kept, "channels")
    wanted.lose_other_keys(planes, ["Label"], "planes")

    attrs = wanted.attrs
    if text_key := next((k for k in (_INFO, DESCRIPTION) if isinstance(attrs.get(k), str)), ""):
        metadata[_INFO] = _text(attrs.pop(text_key))
    if isinstance(attrs.get(_PROPERTIES), dict):
        metadata[_PROPERTIES] = {_text(k): _text(v) for k, v in attrs.pop(_PROPERTIES).items()}
    values = attrs.get(_CALIBRATION)
    if isinstance(values, dict) and all(map(_CALIBRATION_KEY.fullmatch, values)):
        metadata |= {key: _escaped(str(value)) for key, value in attrs.pop(_CALIBRATION).items()}
    return result


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()


def _calibration(wanted: Wanted, metadata: dict[str, Any]) -> dict[str, Any]:
    """Add sizes, units and origins to `metadata`, and return the keyword for the resolution."""
    known = wanted.samplings
    if "T" in known:
        time = known["T"]
        unit = "sec" if time.unit == "second" else unit_symbol(time.unit or "pixel")
        metadata |= {"finterval": time.step} | ({} if unit == "sec" else {"tunit": _escaped(unit)})
        wanted.stored["T"] = Sampling(time.step, time.unit)
    space = {letter: known[letter] for letter in "XYZ" if letter in known}
    if not space:
        return {}
    if unknown := [wanted.name(n) for n in wanted.letters if n in "ZYX" and n not in space]:
        wanted.losses.warn(
            f"the pixel sizes along {', '.join(unknown)} are unknown, and are recorded as 1; "
            f"{SPACING} gives them."
        )
    common = next(iter(space.values())).unit
    metadata["unit"] = _escaped(_spelled(common))
    fractions = {"X": (1, 1), "Y": (1, 1)}
    for letter in (letter for letter in "XYZ" if letter in wanted.letters):
        sampling = space.get(letter, UNCALIBRATED)
        sampling = (sampling.converted(common) if common else None) or sampling
        if letter == "Z":
            metadata["spacing"] = sampling.step
        elif fraction := pixels_per_unit(sampling.step):
            fractions[letter] = fraction
        else:
            sampling = UNCALIBRATED
        if sampling != UNCALIBRATED:
            wanted.stored[letter] = sampling
        if letter == "X":
            common, metadata["unit"] = sampling.unit, _escaped(_spelled(sampling.unit))
        elif sampling.unit != common:
            metadata[f"{letter.lower()}unit"] = _escaped(_spelled(sampling.unit))
        if sampling.origin:
            metadata[f"{letter.lower()}origin"] = -sampling.origin / sampling.step
    return {"resolution": (fractions["X"], fractions["Y"])}


def _spelled(unit: str | None) -> str:
    own = {None: "pixel", "angstrom": "\u00c5", "inch": "inch", "second": "sec"}
    return own.get(unit) or unit_symbol(unit or "")
