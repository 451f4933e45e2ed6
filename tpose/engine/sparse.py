"""Decides which units of a sparse array a job moves, so that it costs what is stored."""

from __future__ import annotations

import numpy as np

from tpose.core.access import LazyArray
from tpose.core.model import ArrayInfo
from tpose.engine.scratch import ScratchContents
from tpose.engine.units import Partition, Units, stored_units
from tpose.planning.passes import Pass


def target_units(last: Pass, reader: LazyArray, source: ArrayInfo, target: ArrayInfo) -> Units:
    """The units that the last pass must write.

    A unit with no stored source chunks is skipped if an unwritten region of the target reads as
    the same fill value.
    """
    target_fill = target.fill or bytes(target.dtype.itemsize)
    if last.target.sparse and last.dealt is None and _fill(source, target) == target_fill:
        return stored_units(last, reader)
    return Units([0, last.units])


def scratch_contents(
    first: Pass, reader: LazyArray, source: ArrayInfo, target: ArrayInfo
) -> ScratchContents:
    """What the first of two passes writes."""
    if isinstance(fill := _fill(source, target), bytes):
        return ScratchContents(stored_units(first, reader), fill)
    return ScratchContents(Partition.of(first).every(), b"")


def _fill(source: ArrayInfo, target: ArrayInfo) -> bytes | str | None:
    """The item that the source's absent chunks are full of, laid out as the target's items.

    None if the source has no chunks, or if its items change by more than their byte order.
    """
    if not source.chunks:
        return None
    fill = source.fill or bytes(source.dtype.itemsize)
    if source.dtype == target.dtype:
        return fill
    swapped = source.dtype.kind in "iufc" and source.dtype.newbyteorder() == target.dtype
    if swapped and isinstance(fill, bytes):
        return np.frombuffer(fill, source.dtype).byteswap().tobytes()
    return None
