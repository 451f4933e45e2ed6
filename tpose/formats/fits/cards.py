"""Between header cards and attributes, through astropy.

Each keyword is an attribute of its own name. Cards that say how the data is stored are not: they
are written anew. From FITS to FITS, the source's cards also bring their comments and their order.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from astropy.io import fits

from tpose.core.encoding import decode_field
from tpose.metadata.fits.wcs import parse_keyword

_STRUCTURAL = re.compile(
    "SIMPLE|XTENSION|BITPIX|NAXIS[0-9]*|EXTEND|PCOUNT|GCOUNT|GROUPS|END|CONTINUE|ZIMAGE"
    "|BSCALE|BZERO|BLANK|CHECKSUM|DATASUM"
)
_COMMENTARY = ("COMMENT", "HISTORY")
# CFITSIO puts this citation of the format in every primary header.
_BOILERPLATE = ("FITS (Flexible Image Transport System) format is", "and Astrophysics', volume 376")
_RECORDS = re.compile("(?:D[PQ]|D2IM)[0-9]{1,2}[A-Z]?")  # these take a card for each field
_PLAIN_KEYWORD = re.compile("[A-Z0-9_-]{1,8}")
_LONG_KEYWORD = re.compile(r"[\w.-]+(?: [\w.-]+)*", re.ASCII)


def attributes(cards: Iterable[Any]) -> dict[str, Any]:
    """The values of the cards. Of several with one keyword the first counts, as in astropy."""
    attrs: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        for card in cards:
            key, value = _content(card)
            if not key or _STRUCTURAL.fullmatch(key) or value is None:
                continue
            if key == "COMMENT" and str(value).lstrip().startswith(_BOILERPLATE):
                continue
            if key in _COMMENTARY or _RECORDS.fullmatch(key):
                attrs.setdefault(key, []).append(str(value))
            else:
                attrs.setdefault(key, value)
    return attrs


def _content(card: Any) -> tuple[str, Any]:
    """The keyword, and the value or None if it is undefined, complex or cannot be parsed."""
    try:
        value = card.rawvalue
    except fits.VerifyError:
        try:
            card.verify("silentfix")
            value = card.rawvalue
        except (fits.VerifyError, ValueError):
            value = None
    is_plain = isinstance(value, bool | int | float | str)
    return card.rawkeyword or card.keyword, value if is_plain else None


def merged(
    attrs: Mapping[str, Any], source_cards: Sequence[Any], *, moved: bool
) -> tuple[list[str], list[str]]:
    """The text of the cards for `attrs`, and the attributes that no card can hold.

    Once axes have `moved`, the comment of a card such as CRVAL1 would speak of another axis.
    """
    before, waiting = attributes(source_cards), dict(attrs)
    changed = {
        key for key in before.keys() | attrs.keys() if not _same(attrs.get(key), before.get(key))
    }
    images: list[tuple[str, str]] = []
    lost: list[str] = []

    def add(key: str, comment: str = "") -> None:
        made = _images(key, waiting.pop(key), comment)
        images.extend((key, image) for image in made)
        lost.extend([] if made else [key])

    with warnings.catch_warnings(action="ignore"):
        for card in source_cards:
            key = _content(card)[0]
            keyword = parse_keyword(key)
            if _STRUCTURAL.fullmatch(key):
                continue
            if keyword and (moved or key not in attrs):
                if str(keyword) in waiting:
                    add(str(keyword))
            elif key not in changed:
                images.extend((key, image) for image in _image_of(card))
                waiting.pop(key, None)
            elif key in waiting:
                add(key, card.comment)
        for key in list(waiting):
            add(key)
    return _with_counts_first(images), lost


def _same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and first == second


def _image_of(card: Any) -> list[str]:
    """A card's text, or nothing if it is beyond repair."""
    try:
        return [card.image]
    except (fits.VerifyError, ValueError):
        return []


def _images(key: str, value: Any, comment: str) -> list[str]:
    """The cards for one attribute, or none if FITS cannot hold its name or its value."""
    upper = key.upper()
    if _STRUCTURAL.fullmatch(upper) or not _LONG_KEYWORD.fullmatch(key):
        return []
    if upper != key and parse_keyword(upper):  # it would become a coordinate that never followed
        return []
    values = np.array(value, object).ravel().tolist()
    values = [each.item() if isinstance(each, np.generic) else each for each in values]
    values = [decode_field(each) if isinstance(each, bytes) else each for each in values]
    if upper in _COMMENTARY:
        values = [line for each in values for line in str(each).splitlines() or [""]]
    elif len(values) != 1 and not _RECORDS.fullmatch(key):
        return []
    if not all(isinstance(each, bool | int | float | str) for each in values):
        return []
    keyword = upper if _PLAIN_KEYWORD.fullmatch(upper) else f"HIERARCH {key}"
    try:
        made = [fits.Card(keyword, each, comment or None).image for each in values]
        is_whole = upper in _COMMENTARY or all(
            not isinstance(each, str) or fits.Card.fromstring(image).rawvalue == each.rstrip()
            for each, image in zip(values, made, strict=True)
        )
    except (fits.VerifyError, ValueError):
        return []
    return made if is_whole else []


def _with_counts_first(images: list[tuple[str, str]]) -> list[str]:
    """The standard wants WCSAXES before the keywords that it counts."""
    first = next((n for n, (key, _) in enumerate(images) if parse_keyword(key)), len(images))
    rest = sorted(images[first:], key=lambda pair: not pair[0].startswith("WCSAXES"))
    return [image for _, image in images[:first] + rest]
