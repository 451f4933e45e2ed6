"""The fields of an ENVI header that depend on the axes. Each is an attribute under its own name."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.frozen import frozen
from tpose.core.geometry import Geometry, Sampling, unit_name
from tpose.core.model import ArrayInfo, Names

BAND, LINE, SAMPLE = "band", "line", "sample"

OF_EACH_BAND = (
    "band names", "bbl", "data gain values", "data offset values", "data reflectance gain values",
    "data reflectance offset values", "fwhm", "solar irradiance", "wavelength",
)  # fmt: skip
# Lists whose length says nothing, even where it equals the number of bands.
_OTHER_LISTS = (
    "class lookup", "class names", "default bands", "geo points", "map info", "pixel size",
    "projection info", "rpc info", "spectra names", "z plot range", "z plot titles",
)  # fmt: skip


def items_of(value: Any) -> list[Any]:
    """A list, as any format gives it back. netCDF gives a list of one item as that item."""
    items: list[Any] = np.array(value, object).ravel().tolist()
    return items


def spectral_axis(info: ArrayInfo) -> str:
    """The axis that has the wavelengths. In a spectral library, each line is one spectrum."""
    return SAMPLE if "spectral library" in str(info.attrs.get("file type", "")).lower() else BAND


def lists_along(info: ArrayInfo, name: str) -> list[str]:
    """The attributes that have one item for each position of the axis with this name."""
    if name not in info.names:
        return []
    length = info.shape[info.names.index(name)]
    if name != spectral_axis(info):
        fitting = ["spectra names"] if name == LINE and "spectra names" in info.attrs else []
    else:  # a list that the specification lacks counts unless its length may be that of the axes
        unknown = length > 4
        fitting = [
            k for k in info.attrs if k in OF_EACH_BAND or (unknown and k not in _OTHER_LISTS)
        ]
    return [key for key in fitting if len(items_of(info.attrs[key])) == length]


@frozen
class MapInfo:
    """`map info`: the pixel `reference` has the map coordinates `position`.

    Each pair is x, along the samples, and then y, along the lines. Pixel coordinates count from
    (1, 1), the upper left corner of the first pixel, and northings fall from line to line.
    """

    projection: Any
    reference: tuple[float, float]
    position: tuple[float, float]
    size: tuple[float, float]
    rest: tuple[Any, ...]  # zone, datum, units and rotation

    @classmethod
    def find(cls, info: ArrayInfo) -> MapInfo | None:
        """None if the attribute is absent or malformed."""
        items = items_of(info.attrs.get("map info", ()))
        try:
            x, y, east, north, width, height = numbers = list(map(float, items[1:7]))
        except (ValueError, TypeError):
            return None
        if not all(map(math.isfinite, numbers)):
            return None
        return cls(items[0], (x, y), (east, north), (width, height), tuple(items[7:]))

    def items(self) -> list[str]:
        """The attribute's value."""
        numbers = (*self.reference, *self.position, *self.size)
        texts = (repr(number).removesuffix(".0") for number in numbers)
        return [str(self.projection), *texts, *map(str, self.rest)]

    def _setting(self, key: str) -> str | None:
        pairs = (str(item).partition("=") for item in self.rest)
        return next((value.strip() for k, _, value in pairs if k.strip().lower() == key), None)

    @property
    def unit(self) -> str:
        """Of positions and sizes."""
        usual = "degree" if "lat/lon" in str(self.projection).lower() else "meter"
        return unit_name(self._setting("units") or usual).lower().replace("degrees", "degree")

    def samplings(self) -> dict[str, Sampling]:
        """By axis name. A rotated grid has sizes, but no origin along either axis."""
        is_rotated = bool((self._setting("rotation") or "").strip("0.+-"))
        found = {}
        for n, (name, sign) in enumerate([(SAMPLE, 1), (LINE, -1)]):
            step = sign * self.size[n]
            origin = self.position[n] + (1.5 - self.reference[n]) * step
            if step:
                found[name] = Sampling(step, self.unit, 0.0 if is_rotated else origin)
        return found

    def geometry(self, names: Names) -> Geometry | None:
        """For an array whose axes have these names."""
        found = tuple(self.samplings().get(name or "") for name in names)
        return found if any(found) else None

    def resized(self, x: Sampling | None, y: Sampling | None) -> MapInfo:
        """With the sizes that the user may have overridden, where their units suit the map."""
        given = (each.converted(self.unit) if each else None for each in (x, y))
        width, height = (
            math.copysign(new.step, old) if new else old
            for new, old in zip(given, self.size, strict=True)
        )
        return replace(self, size=(width, height))

    def taken(self, samples: range, lines: range) -> MapInfo:
        """For the image of only these pixels, each of which keeps its centre on the map."""
        pairs = zip(self.reference, (samples, lines), strict=True)
        x, y = ((at - 1.5 - taken.start) / taken.step + 1.5 for at, taken in pairs)
        size = self.size[0] * samples.step, self.size[1] * lines.step
        return replace(self, reference=(x, y), size=size)
