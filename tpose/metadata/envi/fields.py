"""The fields of an ENVI header that depend on the axes. Each is an attribute under its own name."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.model import ArrayInfo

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


def axis_called(info: ArrayInfo, name: str) -> int | None:
    """The axis with this name, if there is one."""
    return info.names.index(name) if name in info.names else None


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
