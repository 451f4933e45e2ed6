"""The keywords outside the standard that count pixels: IRAF's, SDSS's and those of cameras."""

from __future__ import annotations

import re

from tpose.core.positions import Binned, place_of
from tpose.metadata.fits.wcs import Moves, Wcs, moved_pixel, numeric

# Rectangles of the image itself, as in [1:2048,1:4096]. The other sections lie on the detector.
_SECTION = re.compile("(?:DATA|TRIM|BIAS)SEC[A-Z0-9]?")
_RECTANGLE = re.compile(r"\[\s*([0-9]{1,18}):([0-9]{1,18})\s*,\s*([0-9]{1,18}):([0-9]{1,18})\s*]")
# Keywords about axes 1 and 2, that no cut leaves true, and that only a plain crop leaves true.
_OF_PIXELS = re.compile("(?:CCD|DET|AMP|ORIG)SEC[A-Z0-9]?|[XY]BAYROFF|[XY]ORGSUBF|BAYERPAT")
_OF_DIRECTIONS = re.compile("ORIENTAT|ROWORDER|CCDSUM|[XY](?:BINNING|PIXSZ|PIXELSZ)")
_OF_SCALE = re.compile("(?:PIXSCALE?|SECPIX|PIXSIZE)[12]?|[XY]PIXSCAL")  # a flip leaves these true
_OF_SPECTRA = re.compile(
    "COEFF[01]|W0|WPC|NP[12]|ALTRPIX|ALTRVAL|DISPAXIS|APNUM[0-9]+|BANDID[0-9]+"
)
_OF_VALUES = re.compile("DATAM(?:IN|AX)")
PATTERNS = (_SECTION, _OF_PIXELS, _OF_DIRECTIONS, _OF_SCALE, _OF_SPECTRA, _OF_VALUES)


def follow_pixels(wcs: Wcs, moves: Moves) -> list[str]:
    """Mend a header that is not yet renumbered. Returns the keywords that are left out."""
    axes = (1, 2)[: wcs.rank]
    stale = {
        _OF_PIXELS: moves.changes(*axes),
        _OF_DIRECTIONS: moves.turns(*axes),
        _OF_SCALE: any(abs(moves.step(j)) != 1 or j in moves.regrouped for j in axes),
        _OF_VALUES: not moves.is_complete,
    }
    keys = [key for key in wcs.attrs if any(p.fullmatch(key) and on for p, on in stale.items())]
    if _keeps_mosaic(wcs, moves):
        keys = [key for key in keys if "BAY" not in key]
    left_out = wcs.remove(keys) + _with_new_physical_pixels(wcs, moves)
    if moves.changes(*axes):
        left_out += _with_new_sections(wcs, moves)
    return left_out + _with_new_spectra(wcs, moves)


def _keeps_mosaic(wcs: Wcs, moves: Moves) -> bool:
    """Whether the colours of a camera's filter, which repeat after two pixels, stay in place."""
    is_even = not (moves.start(1) % 2 or moves.start(2) % 2 or moves.turns(1, 2))
    # Some programs count the rows from the last one.
    return is_even and (2 not in moves.taken or wcs.text("ROWORDER") == "TOP-DOWN")


def _with_new_sections(wcs: Wcs, moves: Moves) -> list[str]:
    """A section keeps those of its pixels that the result has."""
    left_out = []
    for key in filter(_SECTION.fullmatch, list(wcs.attrs)):
        found, sides = _RECTANGLE.fullmatch(wcs.text(key)), {}
        for j in (1, 2) if found else ():
            assert found
            ends = [int(found[2 * j - 1]), int(found[2 * j])]
            if j in moves.taken:
                pixels = sorted(moved_pixel(end, moves.start(j), moves.step(j)) for end in ends)
                ends = [
                    max(1, int(-(-pixels[0] // 1))),
                    min(len(moves.taken[j]), int(pixels[1] // 1)),
                ]
            if (ends[0] <= ends[1] or j not in moves.taken) and j not in moves.regrouped:
                sides[moves.numbers.get(j)] = f"{ends[0]}:{ends[1]}"
        if sides.keys() == {1, 2}:
            wcs.attrs[key] = f"[{sides[1]},{sides[2]}]"
        else:
            left_out += wcs.remove([key])
    return left_out


def _with_new_spectra(wcs: Wcs, moves: Moves) -> list[str]:
    """Older keywords give the wavelength, or its logarithm, at the first pixel and per pixel."""
    attrs, left_out = wcs.attrs, []
    j = int(numeric(attrs.get("DISPAXIS"), 1))
    # Without DISPAXIS, readers take the spectrum to run along axis 1.
    is_found = j in moves.numbers and ("DISPAXIS" in attrs or moves.numbers[j] == 1)
    is_found = is_found and j not in moves.regrouped
    for first, step in ("COEFF0", "COEFF1"), ("W0", "WPC"):
        if is_found and first in attrs and (size := numeric(attrs.get(step), 0)):
            if j in moves.taken:
                attrs[first] = numeric(attrs[first], 0) + size * moves.start(j)
                attrs[step] = size * moves.step(j)
        elif moves.changes(j):
            left_out += wcs.remove([first, step])
    left_out += wcs.remove(["NP1", "NP2"]) if moves.changes(j) else []
    # These name the rows and the bands of IRAF's spectra.
    for root, axis in ("APNUM", 2), ("BANDID", 3):
        keys = [key for key in attrs if key.startswith(root) and _OF_SPECTRA.fullmatch(key)]
        if wcs.rank >= axis != moves.numbers.get(axis):
            left_out += wcs.remove(keys)
        elif axis in moves.taken:
            old, taken = {key: attrs.pop(key) for key in keys}, moves.taken[axis]
            left_out += keys if isinstance(taken, Binned) else []
            for key, value in () if isinstance(taken, Binned) else old.items():
                if (place := place_of(int(key.removeprefix(root)) - 1, taken)) is not None:
                    attrs[f"{root}{place + 1}"] = value
    if is_multispec(wcs) and moves.changes(*(1, 2)[: wcs.rank]):
        wcs.remove(key for key in list(attrs) if key.startswith("WAT"))
        wcs.primary.remove_axes((1, 2))
        left_out.append("the wavelengths in IRAF's WAT keywords")
    for spectral in wcs.primary.spectral_axes() if "ALTRPIX" in attrs else ():
        if spectral in moves.regrouped:
            left_out += wcs.remove(["ALTRPIX", "ALTRVAL"])
        elif spectral in moves.taken and "ALTRPIX" in attrs:  # AIPS's second reference pixel
            pixel = numeric(attrs["ALTRPIX"], 0)
            attrs["ALTRPIX"] = moved_pixel(pixel, moves.start(spectral), moves.step(spectral))
    return left_out


def is_multispec(wcs: Wcs) -> bool:
    """Whether each row has wavelengths of its own, in a text that runs through many cards."""
    return any("multispec" in wcs.text(key) for key in wcs.attrs if key.startswith("WAT"))


def _with_new_physical_pixels(wcs: Wcs, moves: Moves) -> list[str]:
    """IRAF's `pixel = LTM * physical + LTV` says where the array lies on its detector."""
    keywords = [each for each in wcs.keywords() if each.root in ("LTV", "LTM")]
    is_rotated = any(len(set(k.axes)) > 1 and numeric(wcs.attrs[str(k)], 0) for k in keywords)
    if moves.regrouped or (is_rotated and any(moves.step(j) != 1 for j in moves.taken)):
        return wcs.remove(keywords)
    for j in moves.taken if keywords else ():
        offset, scale = f"LTV{j}", f"LTM{j}_{j}"
        start, step = moves.start(j), moves.step(j)
        wcs.attrs[offset] = moved_pixel(numeric(wcs.attrs.get(offset), 0), start, step)
        wcs.attrs[scale] = numeric(wcs.attrs.get(scale), 0 if is_rotated else 1) / step
    return []
