"""Presents a part with the axes and the type of the whole array.

A part `(lon, lat)` of the array `(time, lat, lon)` gets an `AxisMap` that adds the joined axis and
exchanges the other two.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from tpose.arrays.indexed import indexed
from tpose.arrays.mapped import mapped
from tpose.arrays.steps.layout import ByteSwap, repacked
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import LazyArray
from tpose.core.frozen import replace
from tpose.core.model import TEXT, ArrayInfo, Names


@functools.lru_cache(maxsize=256)
def matching(whole: Names, own: Names, lacking: int | None) -> AxisMap | None:
    """Matches axes by name where all have one, and otherwise by place. None if they differ."""
    wanted = [name for axis, name in enumerate(whole) if axis != lacking]
    if list(own) == wanted:
        order = list(range(len(own)))
    elif all(own) and len(set(own)) == len(own) == len(wanted) and set(own) == set(wanted):
        order = [own.index(name) for name in wanted]
    else:
        return None
    if lacking is not None:
        order.insert(lacking, len(own))
    return AxisMap(Permutation(order), (None,) * len(order), len(order) - len(own))


def fitted_info(info: ArrayInfo, axes: AxisMap, names: Names) -> ArrayInfo:
    """The description of a part with the axes of the whole, which are called `names`."""
    if not axes.changes:
        return info
    # To the rest of the job, the whole is a source whose axes have not moved yet.
    return replace(
        axes.apply(info), names=names, moved=info.moved, named_by_user=info.named_by_user
    )


def with_new_axis(info: ArrayInfo, name: str | None) -> ArrayInfo:
    """The array with a first axis of length 1."""
    names = (name, *info.names)
    return fitted_info(info, new_first_axis(info.ndim), names)


def new_first_axis(rank: int) -> AxisMap:
    """The map that gives an array of this rank a first axis of length 1."""
    return AxisMap(Permutation([rank, *range(rank)]), (None,) * (rank + 1), 1)


def fitted(part: LazyArray, axes: AxisMap, dtype: np.dtype[Any]) -> LazyArray:
    """A part in the axes of the whole, whose `dtype` may be swapped, or wider for strings."""
    if part.info.dtype.kind == "U":
        part = repacked(part, dtype)
    elif part.info.dtype != dtype:
        part = mapped(part, ByteSwap(dtype))
    return indexed(part, axes)


def with_widest_strings(info: ArrayInfo, types: Collection[np.dtype[Any]]) -> ArrayInfo:
    """The array with a type that holds the strings of all its parts, which have these `types`."""
    if info.dtype.kind != "U":
        return info
    if any(each.hasobject for each in types):
        dtype = TEXT
    elif (dtype := max(types, key=lambda each: each.itemsize)).itemsize == info.dtype.itemsize:
        return info
    return info.retyped(dtype=dtype, fill=None)
