"""Lays a tile out in shared memory so that no access to it has a bank conflict."""

from __future__ import annotations

import numpy as np

from tpose.core.box import Array


def assign_banks(taken_by: Array, width: int) -> Array:
    """A bank below `width`, a power of two, for each cell.

    Cell `n` is put by lane `n` and taken by lane `taken_by[n]`, and each `width` lanes in a row
    make one access. So cells are the edges of a regular bipartite graph between accesses, whose
    edges can always be coloured with `width` colours (Kőnig's theorem). Each round halves the
    colour classes: it pairs the edges at every vertex, and colours the cycles so made in turn.
    """
    cells = np.arange(taken_by.size)
    banks = np.zeros_like(cells)
    for _ in range(width.bit_length() - 1):
        at_put, at_take = (_pairs(lanes // width * width + banks) for lanes in (cells, taken_by))
        # Two steps along a cycle keep the colour. Label each half of a cycle by its least cell.
        onward, label = at_put[at_take], cells
        while not np.array_equal(label, lower := np.minimum(label, label[onward])):
            onward, label = onward[onward], lower
        banks = 2 * banks + (label > label[at_put])
    return banks


def _pairs(keys: Array) -> Array:
    """For each cell, another with the same key, which is paired with it in return."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    partner = np.empty_like(order)
    partner[order[0::2]], partner[order[1::2]] = order[1::2], order[0::2]
    return partner
