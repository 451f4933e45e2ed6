"""Takes an attribute apart into one entry for each axis, and puts it together in the same spelling.

`["z", "y", "x"]`, `"z:y:x"`, `"(z, y, x)"`, `"zyx"` and the JSON text `'["z", "y", "x"]'` all have
three entries.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpose.core.frozen import frozen

_LONGEST_DELIMITED = 2000  # characters; longer text is prose or data
_DELIMITERS = ":,;|"


@frozen
class Entries:
    """The entries of an attribute. `spell` makes a value like the original from other entries."""

    items: list[Any]
    spell: Callable[[Sequence[Any]], Any]
    delimited: bool = False  # whether the value is text other than JSON


def from_json(value: Any) -> Any:
    """The list or object that JSON text holds. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def entries(value: Any) -> Entries | None:
    """The entries of a list, an array of one axis, or text; None for any other value."""
    if isinstance(value, list):
        return Entries(value, list)
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return Entries(value.tolist(), functools.partial(_as_array, value.dtype))
    if not isinstance(value, str):
        return None
    parsed = from_json(value)
    if isinstance(parsed, list):
        return Entries(parsed, lambda items: json.dumps(list(items)))
    if parsed is not value or len(value) > _LONGEST_DELIMITED:
        return None
    return _delimited(value)


def _as_array(dtype: np.dtype[Any], items: Sequence[Any]) -> Any:
    """Entries in the original's type, or in a wider one if they have outgrown that."""
    if not len(items) or dtype.kind not in "iuSU":
        return np.array(items, dtype)
    wide = np.array(items)
    narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow, wide) else wide


def _delimited(text: str) -> Entries:
    inner = text.strip().lstrip("([").rstrip(")]").strip()
    before, _, after = text.partition(inner) if inner else (text, "", "")
    delimiter = next((each for each in _DELIMITERS if each in inner), None)
    gap = re.search(rf" ?{re.escape(delimiter)} *" if delimiter else r"\s+", inner)
    # Without any gap, each letter is an axis, as in NCHW.
    words = [word.strip() for word in inner.split(delimiter)] if gap else list(inner)
    quote = words[0][:1] if gap else ""
    if quote not in ("'", '"') or not all(w.startswith(quote) and w.endswith(quote) for w in words):
        quote = ""

    def spell(items: Sequence[Any]) -> str | None:
        if not gap and any(len(str(item)) != 1 for item in items):
            return None
        return before + (gap[0] if gap else "").join(f"{quote}{i}{quote}" for i in items) + after

    return Entries([word.strip(quote) if quote else word for word in words], spell, delimited=True)
