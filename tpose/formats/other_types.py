"""The remedy for an array whose type a format lacks."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tpose.core.model import ArrayInfo
from tpose.core.numbers import holds_all, is_real
from tpose.core.options import DTYPE


def cast_or_write(
    info: ArrayInfo, name: str, formats: str, types: Iterable[str] = ("float32", "float64")
) -> str:
    """Offer the smallest of the format's `types` that holds every value, or else its widest float.

    `name` is empty for a lone array. `formats` are those that do have the array's type.
    """
    known = sorted(map(np.dtype, types), key=lambda each: (each.itemsize, each.kind == "f"))
    if is_real(info.dtype) and not info.packed_type:
        exact = [each for each in known if is_real(each) and holds_all(each, info.dtype)]
        offered = exact[:1] or [each for each in known if each.kind == "f" and is_real(each)][-1:]
    else:
        offered = [each for each in known if each.kind == info.dtype.kind == "c"][:1]
    if not offered:
        return f"Write {formats} instead."
    option = DTYPE(f"{name}={offered[0]}", quoted=True) if name else DTYPE(offered[0])
    return f"Cast it with {option}, or write {formats} instead."
