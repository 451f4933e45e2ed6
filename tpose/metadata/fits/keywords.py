"""Makes the keywords of one FITS header follow the axes. `metadata/fits/wcs.py` explains them.

The keywords are changed where they stand, and not written anew from the placement, so that a header
keeps its spelling, and its alternates and distortions stay in step with the primary description.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tpose.core.box import Shape
from tpose.metadata.fits import distortions, pixels
from tpose.metadata.fits.wcs import Moves, Wcs, numeric, parse_keyword

_COUNT = re.compile("WCSAXES[A-Z]?")
_DEPENDENT = re.compile(
    "|".join(["NAXIS", *(e.pattern for e in (_COUNT, *distortions.PATTERNS, *pixels.PATTERNS))])
)


def depends_on_axes(key: str) -> bool:
    """Whether `follow` may change or remove this keyword."""
    return bool(_DEPENDENT.fullmatch(key) or parse_keyword(key))


def follow(wcs: Wcs, moves: Moves) -> tuple[Wcs, list[str]]:
    """The header of the result, and what it leaves out. `wcs` is used up."""
    left_out = pixels.follow_pixels(wcs, moves) + distortions.follow_distortions(wcs, moves)
    if (j := int(numeric(wcs.attrs.get("DISPAXIS"), 0))) and j not in moves.numbers:
        left_out += wcs.remove(["DISPAXIS"])
    for description in wcs.descriptions():
        description.rotation_to_matrix()
        left_out += description.remove_axes(moves.regrouped)
        for j in sorted(moves.taken.keys() - moves.regrouped):
            description.resample(j, moves.start(j), moves.step(j))
    wcs = _renumbered(wcs, moves)
    distortions.restore_longitude(wcs)
    return wcs, left_out


def renumbered(wcs: Wcs, shape: Shape, numbers: Mapping[int, int]) -> Wcs:
    """The header of an array of this shape, whose axes have only got these new numbers."""
    return _renumbered(wcs, Moves({}, numbers, frozenset(), shape, is_complete=True))


def _renumbered(wcs: Wcs, moves: Moves) -> Wcs:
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
    return _completed(Wcs(attrs, rank))


def _completed(wcs: Wcs) -> Wcs:
    """The header with a WCSAXES that covers every keyword, and with no singular matrix."""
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
    wcs.remove(counts.values())
    return wcs
