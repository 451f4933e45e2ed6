"""The text of an ENVI header: lines of `key = value`, where a value in braces is a list."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.metadata.envi.fields import OF_EACH_BAND, items_of

_PROSE = ("description", "coordinate system string")  # in braces, but with commas of their own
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
            fields[key] = _number(value)
            continue
        parts = [value[1:]]
        while "}" not in parts[-1]:
            if (more := next(lines, None)) is None:
                raise ValueError(f"the value of {key} has no closing brace")
            parts.append(more)
        fields[key] = _braced(key, "\n".join(parts).rpartition("}")[0].strip())
    return fields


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
        return f"{{{texts[0]}}}"
    if any("\n" in text or ("," in text and not is_single) for text in texts):
        return None
    return texts[0] if is_single else f"{{{', '.join(texts)}}}"


def header_text(fields: Mapping[str, str]) -> bytes:
    """A header of fields that are `spelled` already."""
    lines = ["ENVI", *(f"{key} = {value}" for key, value in fields.items()), ""]
    return "\n".join(lines).encode(errors="surrogateescape")
