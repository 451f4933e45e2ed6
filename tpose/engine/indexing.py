"""Turns a NumPy index into the positions that `gather.py` reads for a view."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.gather import Picks
from tpose.core.box import Array, Shape
from tpose.core.errors import TposeError, brief


class _IndexError(TposeError, IndexError):
    """An index that NumPy would refuse too."""


def split_key(key: tuple[Any, ...], shape: Shape) -> tuple[list[Picks], tuple[Any, ...]]:
    """The positions to read along each axis, and the key that NumPy then applies to them."""
    used = sum(item is not None and item is not ... for item in key)
    if used > len(shape) or sum(item is ... for item in key) > 1:
        raise _IndexError(f"too many indices for shape {shape}.", "Give one for each axis at most.")
    picks: list[Picks] = []
    rest: list[Any] = []
    for item in key:
        if item is ...:
            picks += map(range, shape[len(picks) : len(picks) + len(shape) - used])
        elif isinstance(item, slice):
            wanted = range(*item.indices(shape[len(picks)]))
            picks.append(wanted[:: 1 if wanted.step > 0 else -1])
            item = slice(None, None, 1 if wanted.step > 0 else -1)
        elif item is not None:
            positions = _positions(item, shape[len(picks)])
            unique, places = np.unique(positions, return_inverse=True)
            picks.append(unique)
            item = places.reshape(positions.shape) if positions.ndim else 0
        rest.append(item)
    return [*picks, *map(range, shape[len(picks) :])], tuple(rest)


def _positions(item: Any, extent: int) -> Array:
    given = np.asarray(item)
    if given.dtype == bool and given.shape == (extent,):
        return np.flatnonzero(given)
    if given.size and (
        given.dtype.kind not in "iu" or given.min() < -extent or given.max() >= extent
    ):
        raise _IndexError(
            f"{brief(item)} is not an index of an axis of length {extent}.",
            "Use whole numbers within the axis, slices, or a mask of its length.",
        )
    return np.asarray(given.astype(np.int64) % max(1, extent))
