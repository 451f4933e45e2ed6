"""Builds the table that drives the `packed` kernel.

Every tile of a launch has the same shape, so one table serves them all. For each slot (one step of
one thread) it gives the offset of a word to load and of a word to store. For each unit of those
words it gives the cell of shared memory through which the unit passes from its load to its store.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tpose.core.box import Array, Shape
from tpose.core.sizes import ceil_div
from tpose.kernels.gpu.banks import assign_banks
from tpose.kernels.gpu.boxes import Side
from tpose.kernels.gpu.variants import Variant

_BANK_ROW = 128  # bytes that shared memory serves at once: 32 banks of 4


class KernelTable(NamedTuple):
    """`Table` in `kernels.cu`, and what it asks of the kernel."""

    data: bytes
    aligned: bool  # every offset is a multiple of four bytes, and every stored word is whole
    far: bool  # an offset needs more than 32 bits


class _Words(NamedTuple):
    """One side of a tile, cut into words."""

    offsets: Array  # by slot: bytes from the tile's lowest address
    left: Array  # by slot: the bytes from the word to the end of its run; 0 if unused
    first: Array  # by slot: whether a run starts here
    # Which part of which word holds each unit of the tile, as `part * slots + slot`. The units come
    # in C order, and are followed by the places that hold none.
    lanes: Array


def build_table(source: Side, target: Side, sizes: Shape, variant: Variant) -> KernelTable:
    """The table for tiles of `sizes`."""
    slots, word = variant.slots, variant.word
    loads, stores = (_cut(side, sizes, variant) for side in (source, target))

    # Each unit is put in the row of banks that belongs to its load's warp, in the bank that
    # `assign_banks` picks, and is taken from there by the thread that stores it.
    taken_by = np.empty_like(loads.lanes)
    taken_by[loads.lanes] = stores.lanes
    width = _BANK_ROW // word
    part, slot = np.divmod(np.arange(taken_by.size), slots)
    put = slot // width * _BANK_ROW + assign_banks(taken_by, width) * word + part * variant.unit
    take = np.empty_like(put)
    take[taken_by] = put

    edges = np.zeros((variant.threads, 8), np.uint8)
    flags = np.minimum(loads.left, 4) | np.minimum(stores.left, 5) << 3 | stores.first << 6
    edges[:, : variant.steps] = flags.reshape(variant.steps, -1).T
    offsets = np.stack([loads.offsets, stores.offsets])
    far = bool(offsets.max() >= 1 << 31)
    fields = edges, offsets.astype(np.int64 if far else np.int32), (put | take << 16).astype("u4")
    # A load may take more bytes than it needs, but a store may not.
    aligned = not (offsets % 4).any() and not (stores.left % 4).any()
    return KernelTable(b"".join(field.tobytes() for field in fields), aligned, far)


def _cut(side: Side, sizes: Shape, variant: Variant) -> _Words:
    """List the tile's units by their addresses on one side, and group them into words."""
    units, places, count = np.zeros(1, np.int64), np.zeros(1, np.int64), 1
    weights = np.cumprod((1, *sizes[:0:-1]))[::-1]
    for axis in side.order:
        steps = np.arange(sizes[axis])[:, None]
        positions = steps[::-1] if side.strides[axis] < 0 else steps
        units = (positions * weights[axis] + units).ravel()
        places = (steps * abs(side.strides[axis]) + places).ravel()
        count *= sizes[axis]

    run, parts, in_word = side.run(sizes), variant.parts, variant.word // side.spacing
    number, within = np.divmod(np.arange(count), run)
    slot = number * ceil_div(run, in_word) + within // in_word
    part = within % in_word * (side.spacing // side.unit)
    offsets, left, first = np.zeros((3, variant.slots), np.int64)
    leads = part == 0
    offsets[slot[leads]] = places[leads]
    left[slot[leads]] = (run - 1 - within[leads]) * side.spacing + side.unit
    first[slot[within == 0]] = 1

    lanes, unused = np.empty(count, np.int64), np.ones(variant.slots * parts, bool)
    lanes[units] = part * variant.slots + slot
    unused[lanes] = False
    return _Words(offsets, left, first, np.concatenate([lanes, np.flatnonzero(unused)]))
