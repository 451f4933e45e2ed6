"""TIFF's resolution tags, which give the size of a pixel. A `page` is one of tifffile's."""

from __future__ import annotations

import math
from typing import Any

from tpose.core.placement import Sampling

_UNITS = {1: None, 2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_DEFAULT_DPI = (1, 72, 96)  # what programs write when they do not know


def pixel_sizes(page: Any) -> tuple[float | None, float | None]:
    """The height and the width of a pixel. The tags hold pixels per unit, as fractions."""
    sizes = []
    for code in (283, 282):
        value = page.tags.valueof(code)
        pixels, units = value[:2] if isinstance(value, tuple) and len(value) > 1 else (0, 0)
        sizes.append(units / pixels if pixels > 0 and units > 0 else None)
    return sizes[0], sizes[1]


def resolution(page: Any) -> tuple[Sampling | None, Sampling | None]:
    """The sampling along Y and X that the resolution tags give."""
    height, width = pixel_sizes(page)
    unit = _UNITS.get(page.resolutionunit)
    defaults = [1 / dpi for dpi in _DEFAULT_DPI]
    if not height or not width or (height == width in defaults and unit in (None, "inch")):
        return None, None
    return Sampling(height, unit), Sampling(width, unit)


def pixels_per_unit(size: float) -> tuple[int, int] | None:
    """The fraction for a resolution tag, or None if 32 bits cannot come near enough."""
    from fractions import Fraction

    smaller = Fraction(min(size, 1 / size)).limit_denominator(2**32 - 1)
    if not math.isclose(smaller, min(size, 1 / size), rel_tol=1e-7):
        return None
    pair = smaller.numerator, smaller.denominator
    return pair if size >= 1 else (pair[1], pair[0])
