"""The slow, obvious kernel: NumPy's own element-by-element copy, on plain bytes."""

from __future__ import annotations

from tpose.core.box import Array
from tpose.core.model import opaque


def copy(target: Array, source: Array) -> None:
    """Copy each item, padding included."""
    if source.dtype.hasobject:
        target[...] = source
    elif source.itemsize:
        kind = opaque(source.dtype)
        target.view(kind)[...] = source.view(kind)
