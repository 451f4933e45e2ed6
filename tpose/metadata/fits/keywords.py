"""Makes the keywords of one FITS header follow the axes. `metadata/fits/wcs.py` explains them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Shape
from tpose.core.errors import Warn, listing
from tpose.core.frozen import frozen
from tpose.metadata.fits.polynomials import follow_sky_polynomials
from tpose.metadata.fits.wcs import Description, Wcs, moved_pixel, numeric, parse_keyword

_COUNT = re.compile("WCSAXES[A-Z]?")
_SIP = re.compile("(A|B)(P?)_(?:([0-9]{1,2})_([0-9]{1,2})|ORDER|DMAX)")
# Distortions that are tables or plate solutions over the source's pixels.
_DISTORTION = re.compile(
    "(?:C[PQ]DIS|C[PQ]ERR|D[PQ]|D2IM|D2IMDIS|D2IMERR)[0-9]{1,2}[A-Z]?|AXISCORR|D2IMERR|DVERR"
    "|(?:AMD[XY]|AMDRE[XY]|CNPIX|PPO)[0-9]{1,2}|PLTRA[HMS]|PLTDEC(?:SN|[DMS])|[XY]PIXELSZ"
)
# Keywords about axes 1 and 2, that no cut leaves true, and that only a plain crop leaves true.
_OF_PIXELS = re.compile("(?:DATA|TRIM|BIAS|CCD|DET|AMP)SEC[A-Z0-9]?|BAYERPAT|[XY]BAYROFF")
_OF_DIRECTIONS = re.compile("ORIENTAT|ROWORDER|CCDSUM|[XY](?:BINNING|PIXSZ)")
_OF_VALUES = ("DATAMIN", "DATAMAX")
_OTHERS = ("DISPAXIS", "ALTRPIX", "NAXIS")


def depends_on_axes(key: str) -> bool:
    """Whether `follow` may change or remove this keyword."""
    patterns = (_COUNT, _SIP, _DISTORTION, _OF_PIXELS, _OF_DIRECTIONS)
    is_listed = key in (*_OF_VALUES, *_OTHERS) or any(each.fullmatch(key) for each in patterns)
    return is_listed or parse_keyword(key) is not None


@frozen
class Moves:
    """An `AxisMap` in the axis numbers of FITS."""

    taken: Mapping[int, range]  # for each axis that is cut or flipped
    numbers: Mapping[int, int]  # the new number of each axis that stays whole
    regrouped: frozenset[int]  # the axes that are split or merged
    shape: Shape  # the target's
    is_complete: bool

    @classmethod
    def of(cls, axis_map: AxisMap, shape: Shape) -> Moves:
        """For a source's array of this shape."""
        rank, new_rank = len(shape), len(axis_map.sources)
        pairs = enumerate(zip(axis_map.positions(shape), shape, strict=True))
        taken = {rank - axis: each for axis, (each, n) in pairs if each and each != range(n)}
        numbers = {
            rank - a: new_rank - at for at, a in enumerate(axis_map.sources) if a is not None
        }
        parts = {rank - axis for axis in axis_map.part_sources if axis is not None}
        regrouped = frozenset(parts - numbers.keys())
        return cls(
            taken, numbers, regrouped, axis_map.target_shape(shape), axis_map.is_complete(shape)
        )

    def step(self, j: int) -> int:
        """How many old pixels one new pixel advances."""
        return self.taken[j].step if j in self.taken else 1


def follow(wcs: Wcs, moves: Moves, warn: Warn) -> dict[str, Any]:
    """The attributes of the target. `wcs` is used up."""
    left_out = _without_stale(wcs, moves)
    for description in wcs.descriptions():
        description.rotation_to_matrix()
        left_out += _without_regrouped(wcs, description, moves)
        if any(numeric(wcs.attrs[str(each)], 0) for each in description.keywords("CROTA")):
            warn("CROTA rotates axes that are not those of the sky, and cannot follow them.")
        types = (description.axis_type(each.axes[0]) for each in description.keywords("CTYPE"))
        if any(each.endswith("-TAB") for each in types):
            warn("a -TAB axis takes its coordinates from a table, which must stay with the result.")
    left_out += _with_new_sip(wcs, moves) + _with_new_physical_pixels(wcs, moves)
    for description in wcs.descriptions():
        for j, taken in moves.taken.items():
            if j not in moves.regrouped:
                description.resample(j, taken.start, taken.step)
    for j in moves.taken.keys() & Description(wcs, "").spectral_axes():
        if "ALTRPIX" in wcs.attrs:  # AIPS gives the spectral axis a second reference pixel
            pixel, taken = numeric(wcs.attrs["ALTRPIX"], 0), moves.taken[j]
            wcs.attrs["ALTRPIX"] = moved_pixel(pixel, taken.start, taken.step)
    wcs = Wcs(_renumbered(wcs, moves, left_out), len(moves.shape))
    left_out += follow_sky_polynomials(wcs, warn)
    if left_out:
        warn(f"these keywords cannot follow the axes, and are left out: {listing(left_out, 16)}.")
    return wcs.attrs


def _removed(wcs: Wcs, keys: list[str]) -> list[str]:
    for key in keys:
        del wcs.attrs[key]
    return keys


def _without_stale(wcs: Wcs, moves: Moves) -> list[str]:
    is_turned = any(moves.numbers.get(j) != j or moves.step(j) != 1 for j in (1, 2)[: wcs.rank])
    is_changed = is_turned or bool(moves.taken.keys() & {1, 2})
    has_spectra = any("multispec" in str(v) for k, v in wcs.attrs.items() if k.startswith("WAT"))

    def is_stale(key: str) -> bool:
        return bool(
            (is_changed and (_DISTORTION.fullmatch(key) or _OF_PIXELS.fullmatch(key)))
            or (is_turned and (_OF_DIRECTIONS.fullmatch(key) or (has_spectra and key[:3] == "WAT")))
            or (key in _OF_VALUES and not moves.is_complete)
        )

    return _removed(wcs, list(filter(is_stale, wcs.attrs)))


def _without_regrouped(wcs: Wcs, description: Description, moves: Moves) -> list[str]:
    """A split or merged axis has no coordinates, and nor has any axis that is coupled to it."""
    lost = set(moves.regrouped)
    while more := set().union(*map(description.coupled, lost)) - lost:
        lost |= more
    return _removed(wcs, [str(each) for each in description.keywords() if lost & set(each.axes)])


def _with_new_sip(wcs: Wcs, moves: Moves) -> list[str]:
    """SIP is a polynomial in the offsets (u, v) from CRPIX, and the old u is `step` new ones."""
    terms = {key: found for key in wcs.attrs if (found := _SIP.fullmatch(key))}
    values = {key: wcs.attrs.pop(key) for key in terms}
    if terms and {moves.numbers.get(1), moves.numbers.get(2)} != {1, 2}:
        for key, value in wcs.attrs.items():
            if key.startswith("CTYPE") and isinstance(value, str):
                wcs.attrs[key] = value.removesuffix("-SIP")
        return ["the SIP distortion"]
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
    return []


def _with_new_physical_pixels(wcs: Wcs, moves: Moves) -> list[str]:
    """IRAF's `pixel = LTM * physical + LTV` says where the array lies on its detector."""
    keywords = [each for each in wcs.keywords() if each.root in ("LTV", "LTM")]
    is_rotated = any(len(set(k.axes)) > 1 and numeric(wcs.attrs[str(k)], 0) for k in keywords)
    if moves.regrouped or (is_rotated and any(moves.step(j) != 1 for j in moves.taken)):
        return _removed(wcs, list(map(str, keywords)))
    for j, taken in moves.taken.items() if keywords else ():
        offset, scale = f"LTV{j}", f"LTM{j}_{j}"
        wcs.attrs[offset] = moved_pixel(numeric(wcs.attrs.get(offset), 0), taken.start, taken.step)
        wcs.attrs[scale] = numeric(wcs.attrs.get(scale), 0 if is_rotated else 1) / taken.step
    return []


def _renumbered(wcs: Wcs, moves: Moves, left_out: list[str]) -> dict[str, Any]:
    """An axis that the array has lost goes last, where the standard lets it keep its position."""
    rank, numbers = len(moves.shape), dict(moves.numbers)
    described = {j for each in wcs.descriptions() for k in each.keywords() for j in k.axes}
    for j in sorted(described - numbers.keys()):
        numbers[j] = max([rank, *numbers.values()]) + 1

    attrs: dict[str, Any] = {}
    for key, value in wcs.attrs.items():
        if (keyword := parse_keyword(key)) is None:
            attrs[key] = value
        elif all(j in numbers for j in keyword.axes):
            keyword = keyword._replace(axes=tuple(numbers[j] for j in keyword.axes))
            if keyword.root not in ("NPIX", "NAXIS"):
                attrs[str(keyword)] = value
            elif keyword.axes[0] <= rank:
                attrs[str(keyword)] = moves.shape[rank - keyword.axes[0]]
    if "NAXIS" in attrs:
        attrs["NAXIS"] = rank
    if (j := int(numeric(attrs.get("DISPAXIS"), 0))) in numbers:
        attrs["DISPAXIS"] = numbers[j]
    elif j:
        del attrs["DISPAXIS"]
        left_out.append("DISPAXIS")
    return _completed(Wcs(attrs, rank))


def _completed(wcs: Wcs) -> dict[str, Any]:
    """The attributes with a WCSAXES that covers every keyword, and with no singular matrix."""
    counts = {key[7:]: key for key in wcs.attrs if _COUNT.fullmatch(key)}
    for description in wcs.descriptions():
        key = counts.pop(description.letter, f"WCSAXES{description.letter}")
        highest = max(j for each in description.keywords() for j in each.axes)
        stated = int(numeric(wcs.attrs.get(key), 0))
        count = max(highest, min(stated, wcs.rank) if stated else wcs.rank)
        if stated or highest > wcs.rank:
            wcs.attrs[key] = count
        if matrix := description.keywords("CD"):
            for j in set(range(1, count + 1)) - {j for each in matrix for j in each.axes}:
                wcs.attrs[description.key("CD", j, j)] = 1.0
    _removed(wcs, list(counts.values()))
    return wcs.attrs
