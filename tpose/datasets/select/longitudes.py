"""Ranges that cross the edge of longitudes which span the globe.

On longitudes from 0 to 359, `--range lon=-10..30` takes the positions 350 to 359 and 0 to 30, and
calls them -10 to 30. A step and an origin follow by themselves, since `Wrapped` positions count on
beyond the edge. A coordinate array and its bounds are relabelled here, before they are cut.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from tpose.arrays.in_memory import InMemory
from tpose.axes.axis_map import AxisMap
from tpose.core.access import LazyArray
from tpose.core.box import Array
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import replace
from tpose.core.made import Made
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import UNPACK
from tpose.core.placement import TOLERANCE
from tpose.core.positions import Wrapped
from tpose.datasets.coordinates import stored_coordinate, taken_values
from tpose.datasets.select.values import as_stored
from tpose.formats.base import Source

_TURN = 360


def around_the_globe(values: Array, start: Fraction, end: Fraction) -> range | Wrapped | None:
    """The positions from `start` eastwards to `end`. None unless the values span the globe."""
    if len(values) < 3:
        return None
    sign = 1 if values[-1] > values[0] else -1
    rising = sign * (values if values.dtype.kind == "f" else values.astype(np.int64))
    if not (period := _period(rising)):
        return None
    if start > end and sign > 0:
        end += _TURN * math.ceil((start - end) / _TURN)
    elif end == _TURN and rising[0] == 0 and start >= 0:  # 180..360 is a hemisphere, without 0
        return None if len(rising) == period or start else range(period)
    low, high = sorted((sign * start, sign * end))
    first, last = Fraction(str(rising[0])), Fraction(str(rising[-1]))
    if low <= first and last <= high and high - low > _TURN:  # wide ends that just mean all
        return range(period)
    (low_turns, low), (high_turns, high) = (divmod(each - first, _TURN) for each in (low, high))
    once = rising[:period]
    before = np.count_nonzero(once < as_stored(first + low, once, math.ceil))
    within = np.count_nonzero(once <= as_stored(first + high, once, math.floor))
    taken = range(low_turns * period + int(before), high_turns * period + int(within))[:period]
    if not taken or abs(low_turns) > _TURN:
        return None
    is_inside = taken.start >= 0 and taken.stop <= len(rising)
    return taken if is_inside else Wrapped(taken, period, sign * _TURN)


def _period(rising: Array) -> int | None:
    """The points in one turn, if the gap at the edge is like the others. More may repeat those."""
    exact = rising.astype(float)
    steps = np.diff(exact)
    if not (np.isfinite(exact).all() and steps.min() > 0):
        return None
    rounding = float(np.spacing(rising.dtype.type(_TURN))) if rising.dtype.kind == "f" else 0
    near = TOLERANCE * steps.min() + 2 * rounding
    period = int(np.count_nonzero(exact < exact[0] + _TURN - near))
    gap = exact[0] + _TURN - exact[period - 1]
    return period if steps.min() - near <= gap <= steps.max() + near else None


def with_relabelled(
    source: Source, dataset: Dataset, axis_maps: Mapping[str, AxisMap]
) -> tuple[Source, Dataset, dict[str, ArrayInfo]]:
    """The source and its dataset with the new longitudes and bounds, and those as made arrays."""
    wrapped = {
        path: taken
        for path, axis_map in axis_maps.items()
        for taken in axis_map.positions_read(dataset.arrays[path].shape)[:1]
        if isinstance(taken, Wrapped)
    }
    lone = (path for path in wrapped if dataset.arrays[path].ndim == 1)
    paths = [p for p in lone if (found := stored_coordinate(source, p)) and found.is_longitude]
    paths += [cells for path, cells in dataset.relations.bounds if path in paths]
    made = {p: _relabelled(source, p, dataset.arrays[p], wrapped[p]) for p in paths if p in wrapped}

    def array(path: str) -> LazyArray:
        info = made.get(path)
        return InMemory(Made.of(info).values, info) if info else source.array(path)

    nodes = {p: replace(info, details=dataset.arrays[p].details) for p, info in made.items()}
    return replace(source, array=array), dataset.updated(nodes), made


def _relabelled(source: Source, path: str, info: ArrayInfo, taken: Wrapped) -> ArrayInfo:
    if info.is_packed:
        raise UsageError(
            f"the longitudes {brief(path)} are packed, so they cannot be relabelled.",
            f"Add {UNPACK('float32')}.",
        )
    values = taken_values(source, path)
    new = (values[taken.array].T + taken.shifts).T
    if info.dtype.kind != "f" and (new.astype(info.dtype) != new).any():
        raise UsageError(
            f"the longitudes {brief(path)} have the type {info.type_label}, which cannot hold "
            f"{new.min()} to {new.max()}.",
            "Give the range with other ends, as in 350..30 for -10..30.",
        )
    values[taken.array] = new
    attrs = {**info.attrs, **_widened(info.attrs, new.min(), new.max())}
    changed = ", ".join(filter(None, [info.changed, "relabelled by 360 degrees"]))
    return replace(info, attrs=attrs, fortran=False, changed=changed, details=Made(values))


def _widened(attrs: Mapping[str, Any], least: Any, most: Any) -> dict[str, Any]:
    """The limits of valid values, which would make readers mask the new longitudes."""
    ends = {"valid_min": (least,), "valid_max": (most,), "valid_range": (least, most)}
    found = {}
    for key in ends.keys() & attrs.keys():
        old = np.array(attrs[key])
        if old.dtype.kind in "if" and old.size == len(ends[key]):
            new = old.reshape(-1).copy()
            if key != "valid_max":
                new[0] = min(new[0], math.floor(least))
            if key != "valid_min":
                new[-1] = max(new[-1], math.ceil(most))
            is_numpy = isinstance(attrs[key], np.ndarray | np.generic)
            found[key] = new.reshape(old.shape)[()] if is_numpy else new.reshape(old.shape).tolist()
    return found
