"""Reads the first and the last value of each coordinate, for `--info`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB
from tpose.formats.base import Source

_LARGEST_CHUNK = 64 * MIB  # to decode for the sake of one value


@frozen
class Extent:
    """The two ends of a coordinate, unpacked, as `--range` takes them."""

    ends: tuple[Any, Any]
    dates: tuple[str, str] | None = None  # where the numbers count time


def extents(source: Source, warn: Warn) -> dict[str, Extent]:
    """The extent of each coordinate that has one axis, or none."""
    found = {}
    for path in [] if source.location.is_pipe else _coordinates(source.dataset):
        info = source.dataset.arrays[path]
        is_showable = info.dtype.kind in "biufmMSU" and not (info.type_name or info.problem)
        if info.ndim < 2 and info.nbytes and is_showable and info.chunk_bytes <= _LARGEST_CHUNK:
            try:
                found[path] = _extent(source, path, info)
            except TposeError as error:
                warn(error.cause)
    return found


def _coordinates(dataset: Dataset) -> list[str]:
    own = {path for path, info in dataset.arrays.items() if info.is_own_axis(path)}
    if len(dataset.arrays) > 1:
        from tpose.datasets.select.shared_axes import SharedAxes

        own |= set(filter(SharedAxes(dataset).describes, dataset.arrays))
    return [path for path in dataset.arrays if path in own]


def _extent(source: Source, path: str, info: ArrayInfo) -> Extent:
    from tpose.datasets.coordinates import values_in
    from tpose.datasets.unpack import values_of
    from tpose.metadata.cf.dates import calendar_of

    ends = (tuple(slice(end * (n - 1), end * (n - 1) + 1) for n in info.shape) for end in (0, 1))
    array = source.array(path)
    values = np.concatenate([values_in(array, box) for box in ends], None, dtype=info.dtype)
    if info.dtype.kind not in "iuf":
        return Extent((values[0], values[1]))
    values = values_of(info, values)
    calendar = calendar_of(info)
    first, last = (calendar.show(value) if calendar else None for value in values)
    return Extent((values[0], values[1]), (first, last) if first and last else None)
