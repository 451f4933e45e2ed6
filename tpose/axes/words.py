"""Splits lists into their items, as people type them or paste them from a document."""

from __future__ import annotations

import re

from tpose.core.errors import UsageError
from tpose.core.options import ONE_BASED

MAX_TEXT = 10_000  # characters in the value of one option
REST, NEW = "...", "new"
ARROW = re.compile("->|:")  # between the two sides of a pattern

Token = int | str
"""An axis by its number, counted from 0, or by its name."""

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
# What word processors and web pages make of the characters that we read.
_TYPESET = str.maketrans({
    "\u2026": "...", "\u2212": "-", "\u2013": "-", "\u2192": "->", "\uff0c": ",",
    "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"',
})  # fmt: skip
_BRACKETED = re.compile(r"c?\((.*)\)|\[(.*)\]|\{(.*)\}", re.DOTALL)  # c(...) is R's
_NUMBERS_ONLY = re.compile(r"[-+0-9.,;\s]+")


def normalised(text: str) -> str:
    """Text with ASCII punctuation, and without the spaces and quotes around it."""
    return text.translate(_TYPESET).strip().strip("'\"")


def unbracketed(text: str) -> str:
    """A list without the brackets around it."""
    inside = _BRACKETED.fullmatch(text)
    return inside[inside.lastindex or 0].strip() if inside else text


def words(text: str) -> list[str]:
    """The items of a list as people type one: with commas or spaces, in brackets or not."""
    text = unbracketed(text.translate(_TYPESET).strip())
    if _NUMBERS_ONLY.fullmatch(text):  # no name can be cut in two, so any separator will do
        text = re.sub(r"\s*[,;]\s*|\s+", ",", text)
    # With commas, a name may hold spaces, and a gap between two commas is kept to be refused.
    parts = text.removesuffix(",").split(",") if "," in text else text.split()
    return [part.strip().strip("'\"") for part in parts]


def shape_words(text: str) -> list[str]:
    """The extents of a shape, which may also be written like 512x512."""
    return words(re.sub(r"(?<=[0-9])\s*[x\u00d7]\s*(?=[-0-9])", ",", text))


def token(word: str) -> Token:
    """A word as the number of an axis, if it is a number."""
    return int(word) if _NUMBER.fullmatch(word) else word


def from_one(axis: Token, text: str) -> Token:
    """An axis that the user has counted from 1, in the option that messages show as `text`."""
    if axis == 0:
        raise UsageError(
            f"{text} names axis 0, but with {ONE_BASED} the first axis is 1.",
            f"Count from 1, or leave out {ONE_BASED}.",
        )
    return axis - 1 if isinstance(axis, int) and axis > 0 else axis
