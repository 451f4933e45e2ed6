"""Decides which units of a sparse array a job moves, so that it costs what is stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tpose.core.access import LazyArray
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.engine.transfer import Transfer
from tpose.engine.units import Partition, Units, stored_units

if TYPE_CHECKING:
    from tpose.engine.scratch import ScratchContents


def target_units(array: Transfer, reader: LazyArray) -> Units:
    """The units that the last pass must write.

    A unit with no stored source chunks is skipped if an unwritten region of the target reads as
    the same fill value.
    """
    last, source, target = array.passes[-1], _after_step(array), array.target
    target_fill = target.fill or bytes(target.dtype.itemsize)
    if array.halving and any(target_fill):  # the next level would get zeros for what is skipped
        return Units([0, last.units])
    if last.target.sparse and last.dealt is None and _fill(source, target.dtype) == target_fill:
        return stored_units(last, reader)
    return Units([0, last.units])


def scratch_contents(array: Transfer, reader: LazyArray) -> ScratchContents:
    """What the first of two passes writes."""
    from tpose.engine.scratch import ScratchContents

    first, source = array.passes[0], array.source if array.late_step else _after_step(array)
    if isinstance(fill := _fill(source, array.block_type), bytes):
        return ScratchContents(stored_units(first, reader), fill)
    return ScratchContents(Partition.of(first).every(), b"")


def _after_step(array: Transfer) -> ArrayInfo:
    """The source with the items that its step makes. It is sparse if its fill value follows."""
    if array.step is None:
        return array.source
    info = array.step.describe(array.source)
    return replace(info, chunks=None) if info.fill is None else info


def _fill(source: ArrayInfo, dtype: np.dtype[Any]) -> bytes | str | None:
    """The item that the source's absent chunks are full of, laid out as `dtype`.

    None if the source has no chunks, or if its items change by more than their byte order.
    """
    if not source.chunks:
        return None
    fill = source.fill or bytes(source.dtype.itemsize)
    if source.dtype == dtype:
        return fill
    swapped = source.dtype.kind in "iufc" and source.dtype.newbyteorder() == dtype
    if swapped and isinstance(fill, bytes):
        return np.frombuffer(fill, source.dtype).byteswap().tobytes()
    return None
