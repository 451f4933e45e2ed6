"""The values of attributes, as text and as plain values for JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.errors import brief
from tpose.core.model import Opaque

_MOST_DEPTH = 32


def json_value(value: Any, most_items: int | None = None, depth: int = 0) -> Any:
    """A value in JSON's own types. NaN and the infinities, which JSON lacks, become strings."""
    if isinstance(value, np.ndarray):
        value = list(value[:most_items]) if value.ndim else value[()]
    if depth > _MOST_DEPTH or isinstance(value, Opaque):
        return "<not shown>"
    if isinstance(value, Mapping):
        return {str(key): json_value(each, most_items, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(each, most_items, depth + 1) for each in value[:most_items]]
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        number = float(str(value))  # so that a float32 of 0.1 is not 0.10000000149011612
        return number if math.isfinite(number) else json.dumps(number)
    if isinstance(value, np.bool_ | np.integer) and not isinstance(value, np.timedelta64):
        return value.item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, int) else str(value)


def shown(value: Any, limit: int | None) -> str:
    """A value on one line, cut to `limit` characters. Strings are in quotes."""
    if isinstance(value, float | np.floating):
        return str(value)
    text = json.dumps(json_value(value, limit), ensure_ascii=False)
    return text if limit is None else brief(text, limit)
