"""Gives the axes of an array the letters that ImageJ and OME know: T, Z, C, Y, X and S.

A page is always Y by X, with or without samples (S). So `(Z, Y, X)` with `--axes 1,0,2` is
`(Z, Y, X)` again in the target, where Z has the spacing that Y had.
"""

from __future__ import annotations

import itertools

from tpose.core.model import ArrayInfo
from tpose.metadata.imaging import Kind, axis_kinds

MOST_SAMPLES = 65535
_KINDS = {"T": Kind.TIME, "C": Kind.CHANNEL, "S": Kind.CHANNEL} | dict.fromkeys("ZYX", Kind.SPACE)
_USUAL = ("", "Z", "TZ", "TZC")  # for axes that nothing describes, by their number


def page_letters(info: ArrayInfo, *, planar: bool) -> str:
    """YX, YXS, or with `planar` also SYX: the letters of the last axes, which make a page."""
    if info.ndim < 3:
        return "YX"
    kinds = axis_kinds(info)[-3:]
    names = [(name or "").upper() for name in info.names[-3:]]
    is_colour = kinds[2] is Kind.CHANNEL and not {Kind.TIME, Kind.CHANNEL} & set(kinds[:2])
    if (names[2] == "S" or is_colour) and 1 < info.shape[-1] <= MOST_SAMPLES:
        return "YXS"
    return "SYX" if planar and names[0] == "S" and 1 < info.shape[-3] <= MOST_SAMPLES else "YX"


def letters_for(info: ArrayInfo, *, planar: bool) -> str | None:
    """The letters that suit the most axes, or None if there are too many or too few axes."""
    page = page_letters(info, planar=planar)
    count = info.ndim - len(page)
    if not 0 <= count <= 3:
        return None
    choices = [_USUAL[count], *map("".join, itertools.permutations("TZC", count))]
    return min((each + page for each in choices), key=lambda each: len(misnamed(info, each)))


def nearest_order(info: ArrayInfo) -> list[int]:
    """OME's pages are planes in space, so any other axis that is in the way goes before them."""
    letters, kinds = letters_for(info, planar=True), axis_kinds(info)
    wrong = [letters[axis] for axis in misnamed(info, letters)] if letters else []
    is_in_the_way = {"Y", "X"} & {*wrong} and kinds.count(Kind.SPACE) >= 2
    return sorted(range(info.ndim), key=lambda n: bool(is_in_the_way) and kinds[n] is Kind.SPACE)


def misnamed(info: ArrayInfo, letters: str) -> list[int]:
    """The axes whose letter says something else than their name or unit does."""
    pairs = enumerate(zip(axis_kinds(info), letters, strict=True))
    return [axis for axis, (kind, letter) in pairs if kind not in (_KINDS[letter], Kind.UNKNOWN)]


def suits_imagej(info: ArrayInfo, letters: str) -> bool:
    """ImageJ has one order and four types. As in its own reslice, time may lie within a page."""
    kinds = axis_kinds(info)
    if any(
        kinds[axis] is not Kind.OTHER and (kinds[axis], letters[axis] in "YX") != (Kind.TIME, True)
        for axis in misnamed(info, letters)
    ):
        return False
    if "S" in letters and (info.dtype.char != "B" or info.shape[-1] not in (3, 4)):
        return False
    return info.dtype.char in "BHhf" and list(letters) == sorted(letters, key="TZCYXS".index)
