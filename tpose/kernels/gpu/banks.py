"""Lays a tile out in shared memory so that no access to it has a bank conflict."""

from __future__ import annotations

import numpy as np

from tpose.core.box import Array


def assign_banks(taken_by: Array, width: int) -> Array:
    """A bank below `width`, a power of two, for each cell of shared memory.

    Cell `n` is written by lane `n` and read by lane `taken_by[n]`. Each `width` consecutive lanes
    make one access, and the cells of one access must lie in different banks.

    Take the accesses as vertices, and each cell as an edge from its write to its read. That is a
    regular bipartite graph, whose edges can be coloured with `width` colours (Kőnig's theorem).
    Each round fixes one more bit of the colours. It pairs up the edges of equal colour at every
    vertex, which links them into even cycles, and gives alternate edges of a cycle 0 and 1.
    """
    cells = np.arange(taken_by.size)
    banks = np.zeros_like(cells)
    for _ in range(width.bit_length() - 1):
        at_put, at_take = (_pairs(lanes // width * width + banks) for lanes in (cells, taken_by))
        # Edges two steps apart get the same bit. Pointer jumping labels each such half of a cycle
        # with its least cell, and the half with the greater label gets the 1.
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
