"""Steps that keep each value, and change only how its bytes are laid out or described."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.chunked import fill_item, has_same_fill
from tpose.arrays.mapped import Positions, ValueStep, mapped
from tpose.core.access import LazyArray, Workspace
from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import is_ml_type
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB


def repacked(array: LazyArray, dtype: np.dtype[Any]) -> LazyArray:
    """The array with its items laid out as `dtype`."""
    step = repacking(array.info.dtype, dtype)
    return mapped(array, step) if step else array


def repacking(have: np.dtype[Any], dtype: np.dtype[Any]) -> Repack | None:
    """The step that lays out items of `have` as `dtype`, unless their bytes stay as they are."""
    # A type that NumPy lacks is stored as plain bytes or as integers, with the same bits.
    typeless = any((t.kind == "V" and t.names is None) or is_ml_type(t) for t in (have, dtype))
    return None if have == dtype or typeless or have.hasobject else Repack(dtype)


@frozen
class Repack(ValueStep):
    """Copies each item to `dtype`, which swaps bytes, drops padding, or widens or decodes text."""

    dtype: np.dtype[Any]
    working = 2 * MIB

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        fill = None
        if info.fill:
            item = np.zeros(1, self.dtype)
            _assign(item, fill_item(info).reshape(1).view(info.dtype))
            fill = item[0] if self.dtype.hasobject else item.tobytes()
        return replace(info, dtype=self.dtype, fill=fill)

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        _assign(out, items)

    def keeps_fill(self, info: ArrayInfo) -> bool:
        return True


def _assign(out: Array, items: Array) -> None:
    if out.dtype.hasobject and items.dtype.kind == "S":
        # NumPy ignores `errors` unless it is given the encoding too.
        items = np.strings.decode(items, "utf-8", "surrogateescape")
    out[...] = items


@frozen
class ByteSwap(ValueStep):
    """Gives items the other byte order, that of `dtype`. The padding of records stays as it is."""

    dtype: np.dtype[Any]
    in_place = True

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        fill = fill_item(info).view(self.dtype).byteswap().tobytes() if info.fill else None
        return replace(info, dtype=self.dtype, fill=fill)

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        out.byteswap(inplace=True)

    def keeps_fill(self, info: ArrayInfo) -> bool:
        return True


@frozen
class Reinterpret(ValueStep):
    """Shows the same bytes under another description: pairs of floats as complex numbers."""

    info: ArrayInfo
    in_place = True

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        return self.info

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        """No bit changes."""

    def keeps_fill(self, info: ArrayInfo) -> bool:
        return has_same_fill(info, self.info)
