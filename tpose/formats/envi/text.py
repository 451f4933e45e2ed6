"""The text of an ENVI header: lines of `key = value`, where a value in braces is a list."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.encoding import decode_field, encode_text
from tpose.metadata.envi.fields import OF_EACH_BAND, items_of

FRAMES = ("major frame offsets", "minor frame offsets")
LAYOUT = (
    "samples", "lines", "bands", "header offset", "data type", "interleave", "byte order",
    "data file", "file compression", *FRAMES,
)  # fmt: skip
_PROSE = ("description", "coordinate system string")  # in braces, but with commas of their own
_OPENING = re.compile(r"[\w ]+=\s*\{")  # the first line of a field in braces
_LONGEST_LINE = 9_999  # bytes; GDAL reads no further than a line that is longer
_USUAL_LINE = 1_000  # characters; a longer list gets a line for each item
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,17})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]{1,3})?")
_KEY = re.compile(r"[^\s={};](?:[^\r\n={}]*[^\s={}])?")


def parse(content: bytes) -> dict[str, Any]:
    """The fields, by their keys in lower case. A ValueError means that the header is damaged."""
    lines = iter(re.split(r"\r\n?|\n", content.decode("utf-8-sig", "surrogateescape")))
    fields: dict[str, Any] = {}
    for line in lines:
        written, equals, value = line.partition("=")
        key, value = " ".join(written.lower().split()), value.strip()
        if not (key and equals) or key.startswith(";"):
            continue
        if not value.startswith("{"):
            if key in LAYOUT and str(fields.get(key, value)).lower() != value.lower():
                raise ValueError(f"{key} is both {fields[key]} and {value}")
            fields[key] = _number(value)
            continue
        parts = [value[1:]]
        while "}" not in parts[-1]:
            if (more := next(lines, None)) is None or _OPENING.match(more):
                raise ValueError(f"the value of {key} has no closing brace")
            if key in _PROSE or not more.lstrip().startswith(";"):
                parts.append(more)
        fields[key] = _braced(key, "\n".join(parts).rpartition("}")[0].strip())
    last = _unended_line(content)
    if last and "=" not in last and not last.startswith(";") and not last.endswith("}"):
        raise ValueError(f"it ends within a line, at {last!r}")
    return fields


def _unended_line(content: bytes) -> str:
    return decode_field(re.split(b"[\r\n]", content)[-1]).strip(" \t\0\x1a").lower()


def may_be_cut(content: bytes) -> bool:
    """Whether the header ends in a number of its layout, such as `header offset = 51` for 512."""
    return _unended_line(content).partition("=")[0].strip() in LAYOUT


def _braced(key: str, text: str) -> Any:
    if key in _PROSE:
        return text
    items = [" ".join(item.split()) for item in text.removesuffix(",").split(",")] if text else []
    numbers = [_number(item) for item in items]
    if key.endswith("names") or any(isinstance(number, str) for number in numbers):
        return items
    return numbers if all(isinstance(n, int) for n in numbers) else list(map(float, numbers))


def _number(text: str) -> int | float | str:
    if not (found := _NUMBER.fullmatch(text)):
        return text
    return float(text) if any(found.groups()) else int(text)


def spelled(key: str, value: Any) -> str | None:
    """A field's value as a header has it, or None if it would not read back as the same text."""
    if not _KEY.fullmatch(key):
        return None
    items = items_of(value)
    if not all(isinstance(item, str | int | float | np.number) for item in items):
        return None
    texts = list(map(str, items))
    if any(re.search("[{}\r\0\ud800-\udc7f\udd00-\udfff]", text) for text in texts):
        return None
    is_single = np.ndim(np.array(value, object)) == 0 and key not in OF_EACH_BAND
    if is_single and key in _PROSE:
        whole = f"{{{texts[0]}}}"
    elif any("\n" in text or ("," in text and not is_single) for text in texts):
        return None
    elif is_single:
        whole = texts[0]
    else:
        comma = ", " if sum(map(len, texts)) + 2 * len(texts) <= _USUAL_LINE else ",\n "
        whole = f"{{{comma.join(texts)}}}"
    lines = encode_text(f"{key} = {whole}").split(b"\n")
    return whole if max(map(len, lines)) < _LONGEST_LINE else None


def header_text(fields: Mapping[str, str]) -> bytes:
    """A header of fields that are `spelled` already."""
    lines = ["ENVI", *(f"{key} = {value}" for key, value in fields.items()), ""]
    return encode_text("\n".join(lines))
