"""Merges the permuted parts of an `AxisMap` into the target's axes.

Usually the writer is wrapped, and blocks are boxes of the parts. Such a block must hold whole
chunks of the target. If chunks of 1009 lie on an axis merged from (5000, 1000), the smallest such
box is (1009, 1000), and may not fit in memory. Then the source is merged instead
(`arrays/merged.py`), and blocks are boxes of the target.
"""

from __future__ import annotations

from tpose.arrays.merged import AxisMerge
from tpose.core.access import Inventory, Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, part, shape_of


def merging_writer(writer: Writer, merge: AxisMerge, order: Shape) -> Writer:
    """A writer that takes boxes of the parts. The target's axes lie in memory in `order`."""
    contiguous = writer.reshaped(merge.parts_shape, merge.parts_order(order))
    return contiguous or _MergingWriter(writer, merge)


class _MergingWriter(Writer):
    def __init__(self, writer: Writer, merge: AxisMerge) -> None:
        self._writer, self._merge = writer, merge

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        packed = work.contiguous("merged", data)
        for parts, target in self._merge.target_boxes(box):
            values = part(packed, parts, corner(box)).reshape(shape_of(target))
            self._writer.write(target, values, work)

    def inventory(self, file_length: int | None) -> Inventory | None:
        found = self._writer.inventory(file_length)
        return _MergedInventory(found, self._merge) if found else None


class _MergedInventory(Inventory):
    def __init__(self, inventory: Inventory, merge: AxisMerge) -> None:
        self._inventory, self._merge = inventory, merge

    def has(self, box: Box) -> bool:
        return all(self._inventory.has(target) for _, target in self._merge.target_boxes(box))

    def fingerprint(self, box: Box) -> int | None:
        total = 0
        for _, target in self._merge.target_boxes(box):
            if (found := self._inventory.fingerprint(target)) is None:
                return None
            total += found
        return total
