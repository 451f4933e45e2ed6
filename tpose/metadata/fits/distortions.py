"""The distortions of the sky: polynomials, lookup tables and the plate solutions of the DSS.

Without its distortion a projection gives false positions. So where a distortion cannot follow the
axes, the coordinates of the sky are left out with it.

TPV, TNX and ZPX come after the linear part of a description, so cuts and flips leave them true. But
WCSLIB takes their first variable from world axis 1 and their second from world axis 2, whatever
CTYPE says, so they cannot be renumbered like other keywords.
"""

from __future__ import annotations

import re
from typing import Any

from tpose.core.placement import FRAME_LABELS
from tpose.metadata.fits.wcs import Description, Keyword, Moves, Wcs, numeric

_SIP = re.compile("(A|B)(P?)_(?:([0-9]{1,2})_([0-9]{1,2})|ORDER|DMAX)")
_LOOKUP = re.compile(
    "(?:C[PQ]DIS|C[PQ]ERR|D[PQ]|D2IM|D2IMDIS|D2IMERR)[0-9]{1,2}[A-Z]?|AXISCORR|D2IMERR|DVERR"
)
_PLATE = re.compile("(?:AMD[XY]|AMDRE[XY]|CNPIX|PPO)[0-9]{1,2}|PLTRA[HMS]|PLTDEC(?:SN|[DMS])")
PATTERNS = (_SIP, _LOOKUP, _PLATE)
LOOKUP_IMAGES = ("WCSDVARR", "D2IMARR")
"""The EXTNAME of the images that hold lookup tables. Their CRVAL is a pixel of the main image."""

_OF_PIXEL_AXES = ("CRPIX", "LTV", "LTM", "NPIX", "NAXIS")
_EXCHANGED = {1: 2, 2: 1}


def coefficients(wcs: Wcs) -> dict[str, Any]:
    """The keywords of distortions that two pieces of one image have in common."""
    keys = [key for key in wcs.attrs if _SIP.fullmatch(key) or _PLATE.fullmatch(key)]
    keys += [key for key in wcs.attrs if key.startswith("WAT") and wcs.primary.sky_polynomial()]
    return {key: wcs.attrs[key] for key in sorted(keys) if not re.search("CNPIX|DMAX", key)}


def has_lookup(wcs: Wcs) -> bool:
    """Whether the header refers to images that hold a distortion."""
    keys = filter(_LOOKUP.fullmatch, wcs.attrs)
    return "AXISCORR" in wcs.attrs or any(wcs.text(key).upper() == "LOOKUP" for key in keys)


def without_sky(wcs: Wcs, cause: str) -> list[str]:
    """Delete every distortion, and the coordinates that need one. Returns what is left out."""
    wcs.remove(key for key in list(wcs.attrs) if any(each.fullmatch(key) for each in PATTERNS))
    for description in wcs.descriptions():
        if sky := description.sky_axes():
            description.remove_axes(sky)
            wcs.remove(each for each in wcs.keywords() if each.root == "WAT")
    return [f"{FRAME_LABELS['sky']}, with its {cause}"]


def follow_distortions(wcs: Wcs, moves: Moves) -> list[str]:
    """Mend a header that is not yet renumbered. Returns what is left out."""
    axes = (1, 2)[: wcs.rank]
    stay_first = {moves.numbers.get(j) for j in axes} == set(axes) and not moves.regrouped & {1, 2}
    for description in wcs.descriptions():
        new = {moves.numbers.get(j) for j in description.sky_axes()}
        if (name := description.sky_polynomial()) and new != {1, 2}:
            return without_sky(wcs, f"{name} distortion")
    is_moved = moves.turns(*axes) if has_lookup(wcs) else moves.changes(*axes)
    if is_moved and any(map(_LOOKUP.fullmatch, wcs.attrs)):
        return without_sky(wcs, "distortion")
    if "AMDX1" in wcs.attrs or "PPO3" in wcs.attrs:
        if moves.turns(*axes):
            return without_sky(wcs, "plate solution")
        for j in moves.taken.keys() & set(axes):
            wcs.attrs[f"CNPIX{j}"] = numeric(wcs.attrs.get(f"CNPIX{j}"), 0) + moves.start(j)
    if any(map(_SIP.fullmatch, wcs.attrs)):
        if not stay_first:
            return without_sky(wcs, "SIP distortion")
        _follow_sip(wcs, moves)
    return []


def _follow_sip(wcs: Wcs, moves: Moves) -> None:
    """SIP is a polynomial in the offsets (u, v) from CRPIX, and the old u is `step` new ones."""
    terms = {key: found for key in wcs.attrs if (found := _SIP.fullmatch(key))}
    values = {key: wcs.attrs.pop(key) for key in terms}
    for key, found in terms.items():
        axis, inverse, *powers = found.groups()
        value, own_step = values[key], moves.step(1 if axis == "A" else 2)
        is_exchanged = moves.numbers[1] == 2
        if powers[0]:
            factor = moves.step(1) ** int(powers[0]) * moves.step(2) ** int(powers[1]) / own_step
            value, rest = numeric(value, 0) * factor, "_".join(powers[:: -1 if is_exchanged else 1])
        else:
            rest = key.partition("_")[2]
            value = numeric(value, 0) / abs(own_step) if rest == "DMAX" else value
        axis = "AB"["AB".index(axis) ^ is_exchanged]
        wcs.attrs[f"{axis}{inverse}_{rest}"] = value


def restore_longitude(wcs: Wcs) -> None:
    """In a header that has been renumbered, give a polynomial its longitude as world axis 1."""
    for description in wcs.descriptions():
        if description.sky_axes() == (2, 1) and description.sky_polynomial():
            _exchange_world_axes(wcs, description)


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
