"""TPV, TNX and ZPX: distortions that are polynomials in the offsets on the sky.

SCAMP and IRAF write them for wide-field cameras. They come after the linear part of a description,
so cuts and flips leave them true. But WCSLIB takes their first variable from world axis 1 and their
second from world axis 2, whatever CTYPE says, so they cannot be renumbered like other keywords.
"""

from __future__ import annotations

from tpose.core.errors import Warn
from tpose.metadata.fits.wcs import Description, Keyword, Wcs

_OF_PIXEL_AXES = ("CRPIX", "LTV", "LTM", "NPIX", "NAXIS")
_EXCHANGED = {1: 2, 2: 1}


def follow_sky_polynomials(wcs: Wcs, warn: Warn) -> list[str]:
    """Mend the descriptions of a header that has been renumbered. Returns what is left out."""
    left_out = []
    for description in wcs.descriptions():
        sky = description.sky_axes()
        if sky == (1, 2) or not (name := description.sky_polynomial()):
            continue
        if sky == (2, 1):
            _exchange_world_axes(wcs, description)
            warn(
                f"the {name} distortion needs the longitude in CTYPE1, so the sky's axes keep "
                "their numbers and names, and the matrix exchanges them."
            )
            continue
        for keyword in _keywords(wcs, description):
            if keyword.root in ("PV", "WAT") and keyword.axes[0] in sky:
                del wcs.attrs[str(keyword)]
        for j in sky:
            wcs.attrs[description.key("CTYPE", j)] = description.axis_type(j)[:5] + "TAN"
        left_out.append(f"the {name} distortion")
    return left_out


def _keywords(wcs: Wcs, description: Description) -> list[Keyword]:
    """With IRAF's WAT keywords, which hold the coefficients of TNX and ZPX."""
    return [each for each in wcs.keywords() if each.letter == description.letter]


def _exchange_world_axes(wcs: Wcs, description: Description) -> None:
    """The rows 1 and 2 of the matrix trade places, and its columns stay with the pixels."""
    if description.keywords("PC") or not description.keywords("CD"):
        for i, j in ((1, 1), (1, 2), (2, 1), (2, 2)):  # the default of PC would not move
            wcs.attrs.setdefault(description.key("PC", i, j), float(i == j))
    values = {
        each: wcs.attrs.pop(str(each))
        for each in _keywords(wcs, description)
        if each.root not in _OF_PIXEL_AXES and each.axes[0] in _EXCHANGED
    }
    for each, value in values.items():
        wcs.attrs[str(each._replace(axes=(_EXCHANGED[each.axes[0]], *each.axes[1:])))] = value
