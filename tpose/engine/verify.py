"""Compares a finished target with its source, by a road that shares little with the engine's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpose.core.access import Reader, Workspace
from tpose.core.box import Array, Box, Shape, corner, grown, part, shape_of, slab, tiles, whole
from tpose.core.permutation import Permutation
from tpose.core.sizes import MIB
from tpose.kernels import reference


def first_difference(
    source: Reader,
    target: Reader,
    shape: Shape,
    dtype: np.dtype[Any],
    permutation: Permutation,
    memory: int,
    watch: Callable[[int], None],
) -> Shape | None:
    """The target's index of an item that differs, or None if all are equal."""
    if 0 in shape or dtype.itemsize == 0:
        return None
    held = max(dtype.itemsize, source.access.item_bytes)
    spare = memory - max(source.access.working, target.access.working)
    work = Workspace(reference.copy)
    for box in tiles(whole(shape), _box(source, target, shape, permutation, spare // (3 * held))):
        moved = permutation.apply(box)
        expected = _load(source, box, "source", dtype, work).transpose(permutation.axes)
        found = _load(target, moved, "target", dtype, work)
        step = _cube(found.shape, MIB // 4 // held)  # stays in the cache, whatever the strides
        for piece in tiles(moved, step, corner(moved)):
            wanted = work.contiguous("expected", part(expected, piece, corner(moved)))
            stored = work.contiguous("found", part(found, piece, corner(moved)))
            if (index := _differs(wanted, stored)) is not None:
                return tuple(start + int(i) for start, i in zip(corner(piece), index, strict=True))
        watch(found.nbytes)
    return None


def _box(
    source: Reader, target: Reader, shape: Shape, permutation: Permutation, items: int
) -> Shape:
    """Grow the longest runs on both sides in turn, with no regard for the plan."""
    orders = source.access.order, tuple(permutation[axis] for axis in target.access.order)
    chunks = target.access.chunks
    grain = permutation.inverse().apply(chunks) if chunks else (1,) * len(shape)
    box = grown(grain, shape, (), 1)
    source_chunk = map(min, source.access.chunks or box, shape)
    for limit in (tuple(map(max, box, source_chunk)), shape):
        while True:
            before = box
            for order in orders:
                box = grown(box, limit, order, min(items, 2 * math.prod(box)))
            if box == before:
                break
    return box


def _cube(shape: Shape, items: int) -> Shape:
    sides = list(shape)
    while math.prod(sides) > max(1, items):
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    return tuple(sides)


def _load(reader: Reader, box: Box, slot: str, dtype: np.dtype[Any], work: Workspace) -> Array:
    access = reader.access
    values = work.array(slot, shape_of(box), dtype, access.order)
    items = max(1, 4 * MIB // max(dtype.itemsize, access.item_bytes))
    if access.chunks:
        pieces = tiles(box, grown(access.chunks, [side.stop for side in box], access.order, items))
    else:
        pieces = tiles(box, slab(values.shape, access.order, items), corner(box))
    for piece in pieces:
        reader.read(piece, part(values, piece, corner(box)), work)
    return values


def _differs(expected: Array, found: Array) -> tuple[Any, ...] | None:
    if expected.dtype.hasobject:
        equal = np.array(list(map(_same, expected.flat, found.flat)))
    else:
        equal = (expected == found).reshape(-1)  # opaque items, so by bytes
    return None if equal.all() else np.unravel_index(equal.argmin(), expected.shape)


def _same(first: Any, second: Any) -> bool:
    """Variable-length items: text, sequences, or records that hold them."""
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, str | bytes):
        return bool(first == second)
    if isinstance(first, np.ndarray) and first.dtype.hasobject:
        return _same(tuple(first.astype(object).flat), tuple(second.astype(object).flat))
    if isinstance(first, np.ndarray | np.generic | float | complex):  # a NaN equals nothing
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return bool(first == second)
