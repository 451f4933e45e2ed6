"""Units, and the step and the origin of one axis: all that simple formats know of a placement.

A microscope stack of shape (40, 512, 512) with planes 2 um apart and pixels of 0.5 um has

    (Sampling(2, "micrometer"), Sampling(0.5, "micrometer"), Sampling(0.5, "micrometer"))

and `--slice 10::2` turns the first of these into `Sampling(4, "micrometer", origin=20)`.
An array's samplings are derived from its `Placement`, which can also hold a rotation.
"""

from __future__ import annotations

from tpose.core.frozen import frozen, replace
from tpose.core.positions import Positions, stride_of

# Units have the names of UDUNITS-2, as in OME-Zarr. These are their sizes in metres and seconds.
_LENGTHS = {
    "picometer": 1e-12,
    "angstrom": 1e-10,
    "nanometer": 1e-9,
    "micrometer": 1e-6,
    "millimeter": 1e-3,
    "centimeter": 1e-2,
    "inch": 0.0254,
    "meter": 1.0,
    "kilometer": 1e3,
}
_TIMES = {
    "nanosecond": 1e-9,
    "microsecond": 1e-6,
    "millisecond": 1e-3,
    "second": 1.0,
    "minute": 60.0,
    "hour": 3600.0,
    "day": 86400.0,
}
_SPELLINGS = {
    "picometer": ("pm",),
    "angstrom": ("A", "\u00c5", "\u212b", "Angstrom"),
    "nanometer": ("nm",),
    "micrometer": ("um", "\u00b5m", "\u03bcm", "micron", "microns", "\\u00B5m"),
    "millimeter": ("mm",),
    "centimeter": ("cm",),
    "inch": ("in",),
    "meter": ("m",),
    "kilometer": ("km",),
    "nanosecond": ("ns",),
    "microsecond": ("us", "\u00b5s", "\u03bcs", "usec"),
    "millisecond": ("ms", "msec"),
    "second": ("s", "sec"),
    "minute": ("min",),
    "hour": ("h", "hr"),
    "day": ("d",),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


def unit_name(text: str) -> str:
    """The name of a unit that may be abbreviated, as "um" is. An unknown unit stays as it is."""
    text = text.strip()
    word = text.lower().removesuffix("s").replace("metre", "meter")
    return _NAMES.get(text) or (word if word in _SPELLINGS else text)


def unit_symbol(name: str) -> str:
    """The usual abbreviation of a unit, in ASCII."""
    return _SPELLINGS.get(name, (name,))[0]


def unit_factor(old: str | None, new: str | None) -> float | None:
    """What turns a number in one unit into another, or None if they measure different things."""
    if old == new:
        return 1.0
    for sizes in (_LENGTHS, _TIMES):
        if old in sizes and new in sizes:
            # Rounded, so that 0.5 um is 500 nm and not 499.99999999999994.
            return float(f"{sizes[old] / sizes[new]:.15g}")
    return None


@frozen
class Sampling:
    """Along one axis, the centre of sample `i` lies at `origin + i * step`."""

    step: float  # negative once the axis is flipped
    unit: str | None = None  # as `unit_name` gives it
    origin: float = 0.0

    @property
    def is_length(self) -> bool:
        """Whether the unit is one of length."""
        return self.unit in _LENGTHS

    @property
    def is_time(self) -> bool:
        """Whether the unit is one of time."""
        return self.unit in _TIMES

    def taken(self, positions: Positions) -> Sampling | None:
        """The sampling of the axis that holds only these positions; None if they are uneven."""
        if (stride := stride_of(positions)) is None:
            return None
        origin = self.origin + stride.start * self.step
        return replace(self, step=self.step * stride.step, origin=origin)

    def converted(self, unit: str) -> Sampling | None:
        """The same sampling in another unit, or None if that unit measures something else."""
        factor = unit_factor(self.unit, unit)
        return None if factor is None else Sampling(self.step * factor, unit, self.origin * factor)


Geometry = tuple[Sampling | None, ...]
"""The sampling of each axis, or None for an axis that has none, such as a channel axis."""
