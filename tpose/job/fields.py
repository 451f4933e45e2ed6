"""The fields of a target's path, as in `out/{C}_z{Z:03}.tif`, and what fills them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from tpose import formats
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.options import SPLIT
from tpose.storage.locations import Location

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}:/]*)(?::([^{}]*))?\}")
# A noncharacter hides a field while the path is parsed, so that its colon names no array.
_MARK = "\ufdd0"
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]")
_LONGEST_NAME = 255  # bytes in one component of a path


class Field(NamedTuple):
    """`{Z:03}` has the name "Z" and the specification "03"."""

    name: str
    specification: str
    text: str


@frozen
class Template(Location):
    """A target with fields. It prints as it was typed."""

    fields: tuple[Field, ...] = ()
    marked: Location = Location("")

    def filled(self, values: Sequence[object]) -> Location:
        """The target that has one of these values in each field."""
        texts = map(self._text, self.fields, values)
        path, name = (
            each and re.sub(_MARK, lambda _: next(texts), each)
            for each in (self.marked.path, self.marked.name)
        )
        assert path is not None
        if not self.is_remote and max(map(len, os.fsencode(path).split(b"/"))) > _LONGEST_NAME:
            raise UsageError(
                f"a piece would be called {brief(path)}, which is too long for a file's name.",
                "Shorten its label, as with {C:.40}, or write {} for its number.",
            )
        return Location(path, name)

    def _text(self, field: Field, value: object) -> str:
        """A label comes from the source, so it must not lead to another folder."""
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
        if is_whole and not re.search(r"\.[0-9]|[eEfFgG%]$", field.specification):
            value = int(cast(float, value))  # a level of 85000.0 Pa is called 85000
        try:
            if re.search("[0-9]{4}", field.specification):
                raise ValueError("it is too wide")
            text = format(value, field.specification)
        except (ValueError, OverflowError) as error:
            raise UsageError(
                f"the field {field.text} cannot show {brief(value)!r}: {error}.",
                f"Give one of Python's format specifications, or write {{{field.name}}} alone.",
            ) from None
        if type(value) is str or "%" not in field.specification:  # `%Y/%m` asks for folders
            text = _UNSAFE.sub("_", text)
        text = re.sub("[?#%]", "_", text) if self.is_remote else text
        return "_" * max(1, len(text)) if text in ("", ".", "..", "-") else text


def target_location(given: object, *, format_given: bool, is_split: bool) -> Location:
    """Parse where a target is. That of a split is a `Template`."""
    text = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
    # Braces in the name of a folder that exists are no field.
    ends = (slash.end() for slash in re.finditer("/", text) if "{" in text[: slash.end()])
    start = max((end for end in ends if os.path.isdir(text[:end])), default=0)
    fields: list[Field] = []

    def hidden(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        fields.append(Field(found[1].strip(), found[2] or "", found[0]))
        return _MARK

    marked = text[:start] + _FIELD.sub(hidden, text[start:])
    location = formats.target_location(marked or given, format_given=format_given)
    if is_split and (not fields or _MARK in text):
        raise UsageError(
            f"{SPLIT} makes several targets, and {location} has no field for their names.",
            "Put {} or an axis's name in braces into it, as in 'part{}.npy' or '{C}.tif'.",
        )
    if not fields:
        return location
    typed = iter(field.text for field in fields)
    path = re.sub(_MARK, lambda _: next(typed), location.path)
    name = location.name and re.sub(_MARK, lambda _: next(typed), location.name)
    if not is_split:
        raise UsageError(
            f"{Location(path, name)} has the field {fields[0].text}, but nothing is split.",
            f"Add {SPLIT.usage}; or, for a name with braces, write each of them twice.",
        )
    return replace(Template(path, name), fields=tuple(fields), marked=location)
