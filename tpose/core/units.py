"""Units of length and of time: their names, their abbreviations and the factors between them."""

from __future__ import annotations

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


def is_length(unit: str | None) -> bool:
    """Whether a name that `unit_name` gives is that of a length."""
    return unit in _LENGTHS


def is_time(unit: str | None) -> bool:
    """Whether it is that of a time."""
    return unit in _TIMES
