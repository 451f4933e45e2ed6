"""The summary of a Micro-Manager acquisition, which has its calibration if no OME-XML does."""

from __future__ import annotations

from typing import Any

from tpose.core.placement import Sampling
from tpose.metadata.imaging import CHANNELS
from tpose.metadata.tiff.pages import Found, number

_STEPS = {
    "X": ("PixelSize_um", "micrometer"),
    "Y": ("PixelSize_um", "micrometer"),
    "Z": ("z-step_um", "micrometer"),
    "T": ("Interval_ms", "millisecond"),
}


def read(summary: dict[str, Any], found: Found) -> None:
    """Add the steps and the channel names that are not known yet. A step of 0 is unknown."""
    for letter, (key, unit) in _STEPS.items():
        if not found.samplings.get(letter) and (step := number(summary.get(key))):
            found.samplings[letter] = Sampling(step, unit)
    names = summary.get("ChNames")
    if CHANNELS not in found.attrs and isinstance(names, list):
        found.add_table(CHANNELS, found.axes("C"), [{"Name": str(name)} for name in names])
