"""Turns attribute values into JSON that other readers of Zarr accept.

Python's `json` writes more than the standard allows: bare `NaN`, and halves of surrogate pairs.
TensorStore refuses an array whose document has either. The text is made in pieces, because a
table of two million floats would take over 300 MiB as Python objects and strings all at once.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpose.core.encoding import decode_text

_MAX_NESTING = 100  # Rust's usual parser stops at 128 levels, the document's own included
_PIECE_ITEMS = 16384
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnrepresentableError(Exception):
    """JSON has no form for a value."""


def escaped(text: str) -> str:
    r"""Spell out bytes that were not UTF-8, so that Latin-1's `°C` becomes the text `\xb0C`."""
    return text if text.isascii() else _SURROGATE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


@dataclass
class Converter:
    """Converts the value of one attribute, and records what it had to change."""

    finite_only: bool  # whether NaN and infinities become text, spelled as Zarr spells fill values
    escaped_text: bool = False
    quoted_numbers: bool = False
    rounded_numbers: bool = False

    def convert(self, value: Any) -> Any:
        """The value as `object_members` takes it. A NumPy array of numbers stays an array."""
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.ndim:
            return self.json_value(value)
        if value.dtype.kind == "f":
            value = self._as_doubles(value)
            self.quoted_numbers |= self.finite_only and not np.isfinite(value).all()
        return value

    def json_value(self, value: Any, depth: int = 0) -> Any:
        """The value in Python's own JSON types."""
        if isinstance(value, np.ndarray | np.generic):
            value = (self._as_doubles(value) if value.dtype.kind == "f" else value).tolist()
        if isinstance(value, bytes):
            value = decode_text(value)
        if isinstance(value, str):
            text = escaped(value)
            self.escaped_text |= text != value
            return text
        if isinstance(value, float):
            if math.isfinite(value) or not self.finite_only:
                return value
            self.quoted_numbers = True
            return json.dumps(value)
        if value is None or (isinstance(value, int) and abs(value) <= sys.float_info.max):
            return value
        if isinstance(value, list | tuple) and depth < _MAX_NESTING:
            return [self.json_value(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and depth < _MAX_NESTING:
            members = {
                self.json_value(str(k)): self.json_value(item, depth + 1)
                for k, item in value.items()
            }
            if len(members) == len(value):  # otherwise an escaped key has met one spelled that way
                return members
        raise UnrepresentableError

    def _as_doubles(self, value: Any) -> Any:
        if value.dtype.itemsize <= 8:
            return value
        with np.errstate(all="ignore"):
            doubles = value.astype(float)
        self.rounded_numbers |= not np.array_equal(doubles, value, equal_nan=True)
        return doubles


def object_members(attrs: Mapping[str, Any], indent: str, *, finite_only: bool) -> Iterator[str]:
    """The text between an object's braces, in short pieces, for values from `Converter.convert`."""
    for number, (key, value) in enumerate(attrs.items()):
        yield f"{',' if number else ''}{indent}{json.dumps(key)}: "
        if isinstance(value, np.ndarray):
            yield from _array_pieces(value, finite_only)
        elif isinstance(value, str):
            yield '"'
            for start in range(0, len(value), _PIECE_ITEMS):
                yield json.dumps(value[start : start + _PIECE_ITEMS])[1:-1]
            yield '"'
        else:
            for piece in json.JSONEncoder(indent=2 if indent else None).iterencode(value):
                yield piece.replace("\n", indent)


def _array_pieces(array: np.ndarray[Any, Any], finite_only: bool) -> Iterator[str]:
    """Nested lists, made from as many whole rows at a time as fit in one piece."""
    rows = _PIECE_ITEMS // max(1, math.prod(array.shape[1:]))
    yield "["
    for start in range(0, len(array), max(1, rows)):
        if start:
            yield ", "
        if not rows:
            yield from _array_pieces(array[start], finite_only)
            continue
        piece = array[start : start + rows]
        needs_quotes = finite_only and not np.isfinite(piece).all()
        yield json.dumps(Converter(True).json_value(piece) if needs_quotes else piece.tolist())[
            1:-1
        ]
    yield "]"
