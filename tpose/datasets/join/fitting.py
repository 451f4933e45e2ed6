"""Presents a part with the axes and the type of the whole array.

A part `(lon, lat)` of the array `(time, lat, lon)` has the axis order `(None, 1, 0)`: for each axis
of the whole, its own axis, or None for the joined axis if it lacks that.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tpose.arrays.views import Swapped, repacked
from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import TEXT, ArrayInfo, Names

T = TypeVar("T")
AxisOrder = tuple[int | None, ...]


def axis_order(whole: Names, own: Names, lacking: int | None) -> AxisOrder | None:
    """Matches axes by name where all have one, and otherwise by place. None if they differ."""
    wanted = [name for axis, name in enumerate(whole) if axis != lacking]
    order: list[int | None]
    if list(own) == wanted:
        order = list(range(len(own)))
    elif all(own) and len(set(own)) == len(own) == len(wanted) and set(own) == set(wanted):
        order = [own.index(name) for name in wanted]
    else:
        return None
    if lacking is not None:
        order.insert(lacking, None)
    return tuple(order)


def follow(values: tuple[T, ...], order: AxisOrder, new: T) -> tuple[T, ...]:
    """One value for each axis of a part, in the order of the whole."""
    return tuple([new if axis is None else values[axis] for axis in order])


def fitted_info(info: ArrayInfo, order: AxisOrder, names: Names) -> ArrayInfo:
    """The description of a part with the axes of the whole, which are called `names`."""
    if order == tuple(range(info.ndim)):
        return info
    return replace(
        info,
        shape=follow(info.shape, order, 1),
        names=names,
        fortran=False,
        chunks=follow(info.chunks, order, 1) if info.chunks else None,
        shards=follow(info.shards, order, 1) if info.shards else None,
        limits=follow(info.limits, order, 1) if info.limits else None,
        scales=follow(info.scales, order, ()) if info.scales else None,
        placement=info.placement and info.placement.taken(list(map(range, info.shape)), order),
        quantity=info.quantity and info.quantity.taken(list(map(range, info.shape)), order),
    )


def with_new_axis(info: ArrayInfo, name: str | None) -> ArrayInfo:
    """The array with a first axis of length 1."""
    return fitted_info(info, (None, *range(info.ndim)), (name, *info.names))


def fitted_reader(reader: Reader, own: ArrayInfo, order: AxisOrder, dtype: np.dtype[Any]) -> Reader:
    """A part's values in the axes of the whole, whose `dtype` may be wider for strings."""
    if order != tuple(range(own.ndim)):
        reader = _Reordered(reader, order)
    if own.dtype == dtype:
        return reader
    return (
        repacked(reader, own.dtype, dtype) if own.dtype.kind == "U" else Swapped(reader, own.dtype)
    )


def with_widest_strings(info: ArrayInfo, types: Collection[np.dtype[Any]]) -> ArrayInfo:
    """The array with a type that holds the strings of all its parts, which have these `types`."""
    if info.dtype.kind != "U":
        return info
    if any(each.hasobject for each in types):
        dtype = TEXT
    elif (dtype := max(types, key=lambda each: each.itemsize)).itemsize == info.dtype.itemsize:
        return info
    return replace(
        info, dtype=dtype, fill=None, details=info.details.retyped() if info.details else None
    )


class _Reordered(Reader):
    def __init__(self, reader: Reader, order: AxisOrder) -> None:
        self._reader, self._order = reader, order
        self._new = [axis for axis, own in enumerate(order) if own is None]
        self._places = [order.index(own) for own in range(len(order) - len(self._new))]

    @property
    def access(self) -> Access:
        inner = self._reader.access
        return replace(
            inner,
            order=(*self._new, *(self._places[own] for own in inner.order)),
            chunks=follow(inner.chunks, self._order, 1) if inner.chunks else None,
            shards=None,
            origin=follow(inner.origin, self._order, 0) if inner.origin else None,
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        own = out.transpose(*self._new, *self._places)
        self._reader.read(
            tuple([box[axis] for axis in self._places]), own[0, ...] if self._new else own, work
        )
