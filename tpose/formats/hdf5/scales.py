"""Attaches a target's dimension scales, and makes the dimensions that netCDF needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from h5py import h5ds

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, ancestors, leaf, parent
from tpose.formats.hdf5.dimensions import NOT_COORDINATE
from tpose.formats.hdf5.nodes import (
    DIMENSION_ID,
    DIMENSION_IDS,
    DIMENSION_MARK,
    Hdf5Details,
    encoded,
)

ScalesByAxis = dict[str | None, list[Any]]
"""h5py's datasets, by the name of the axis that they belong to."""


class Scales:
    """Attaches scales in a file whose datasets all exist. `opened` gives a node's h5py object."""

    def __init__(self, file: Any, dataset: Dataset, opened: Callable[[str], Any]) -> None:
        self._file, self._dataset, self._opened = file, dataset, opened
        self._netcdf = dataset.format == "netcdf"
        self._next_id = 0

    def attach_all(self, former: ScalesByAxis, *, adding: bool) -> None:
        """Attach the scales of every array, and create the dimensions that netCDF lacks.

        `former` has the scales of an array that is being replaced, which the new array inherits.
        `adding` says that the file has other arrays, and perhaps dimensions, already.
        """
        if self._netcdf:
            if adding:
                self._file.visititems(self._note_id)
            self._number_scales()
        for name, info in self._dataset.arrays.items():
            if self._netcdf or any(info.names) or any(info.scales or ()):
                self._attach(name, info, former)

    def _attach(self, name: str, info: ArrayInfo, former: ScalesByAxis) -> None:
        item = self._opened(name)
        scales = [self._scales_of(name, info, axis, former) for axis in range(info.ndim)]
        is_scale = h5ds.is_scale(item.id)
        if is_scale and scales:
            scales[0] = [item]
            old = leaf(details.path) if (details := Hdf5Details.find(info)) else leaf(name)
            if old != leaf(name) and h5ds.get_scale_name(item.id) == encoded(old):
                item.make_scale(leaf(name))  # a scale that has been renamed
        if not self._netcdf:
            _label(item, info, scales)
        elif scales:  # each axis has exactly one dimension
            scales = [s[:1] or [self._dimension(name, info, axis)] for axis, s in enumerate(scales)]
            ids = [dimension.attrs[DIMENSION_ID] for (dimension,) in scales]
            item.attrs[DIMENSION_IDS] = np.array(ids, "i4").ravel()
        if not is_scale:  # HDF5 lets no scale have scales of its own
            for axis, attached in enumerate(scales):
                for scale in attached:
                    h5ds.attach_scale(item.id, scale.id, axis)

    def _scales_of(
        self, holder: str, info: ArrayInfo, axis: int, former: ScalesByAxis
    ) -> list[Any]:
        """An axis's scales that came along with it, and those that it inherits."""
        details = Hdf5Details.find(info)
        names = info.scales[axis] if info.scales and details else ()
        if self._netcdf and details and not details.netcdf:
            names = tuple(n for n in names if self._can_be_dimension(n, holder, info.shape[axis]))
        own = [self._opened(name) for name in names if name in self._dataset.nodes]
        inherited = former.get(info.names[axis], ())
        return own + [scale for scale in inherited if len(scale) == info.shape[axis]]

    def _can_be_dimension(self, scale: str, holder: str, length: int) -> bool:
        """Whether a scale has its axis's length, and lies in the array's group or one above."""
        info = self._dataset.arrays.get(scale)
        return info is not None and info.shape == (length,) and parent(scale) in ancestors(holder)

    def _note_id(self, _name: str, item: Any) -> None:
        if DIMENSION_ID in item.attrs:
            self._next_id = max(self._next_id, int(np.max(item.attrs[DIMENSION_ID])) + 1)

    def _number(self, scale: Any) -> Any:
        scale.attrs[DIMENSION_ID] = np.int32(self._next_id)
        self._next_id += 1
        return scale

    def _number_scales(self) -> None:
        """Number the dimensions in the source's order with no gaps, or netCDF-C mixes them up."""
        old_ids: dict[str, float] = {}  # those that had none come last
        for name, node in self._dataset.nodes.items():
            details = Hdf5Details.find(node)
            if details and details.is_scale:
                old_ids[name] = math.inf if details.dimension_id is None else details.dimension_id
            elif isinstance(node, ArrayInfo) and node.is_own_axis(name):
                self._opened(name).make_scale(leaf(name))
                old_ids[name] = math.inf
        for name in sorted(old_ids, key=old_ids.__getitem__):
            self._number(self._opened(name))

    def _dimension(self, holder: str, info: ArrayInfo, axis: int) -> Any:
        """The nearest dimension of this axis's name, or a new one in the array's own group."""
        name, length = dimension_name(info, axis), info.shape[axis]
        own_group = self._file[encoded(f"/{parent(holder)}")]
        found = self._nearest(holder, name)
        if found is not None and (found.shape[0] == length or found.maxshape[0] is None):
            return found if DIMENSION_ID in found.attrs else self._number(found)
        if found is not None and found.parent == own_group:
            raise TposeError(
                f"axis {name} of {holder} has length {length}, but the dimension of that "
                f"name has length {found.shape[0]}; netCDF needs them equal.",
                "Write HDF5 or Zarr, or put the array in another group.",
            )
        if encoded(name) in own_group:
            own_group.move(encoded(name), encoded(NOT_COORDINATE + name))
        # In netCDF only an unlimited dimension can be empty.
        unlimited = not length or (info.limits and info.limits[axis] is None)
        growth = {"maxshape": (None,), "chunks": (1,)} if unlimited else {}
        scale = own_group.create_dataset(
            encoded(name), (length,), ">f4", track_order=True, **growth
        )
        scale.make_scale(f"{DIMENSION_MARK}{length:10d}")
        return self._number(scale)

    def _nearest(self, holder: str, name: str) -> Any:
        for group in reversed(ancestors(holder)):
            found = self._file[encoded(f"/{group}")].get(encoded(name))
            if isinstance(found, h5py.Dataset) and h5ds.is_scale(found.id):
                return found
        return None


def _label(item: Any, info: ArrayInfo, scales: list[list[Any]]) -> None:
    """Store the axis names as dimension labels, except those that an attached scale gives."""
    details = Hdf5Details.find(info)
    for axis, name in enumerate(info.names):
        if name and (not scales[axis] or (details and name in details.labels)):
            h5ds.set_label(item.id, axis, encoded(name))


def dimension_name(info: ArrayInfo, axis: int) -> str:
    """An axis's name in netCDF. Unnamed axes of length 4 are called dim_4, dim_4_2 and so on."""
    if name := info.names[axis]:
        return name
    length = info.shape[axis]
    twins = sum(info.shape[other] == length and not info.names[other] for other in range(axis))
    return f"dim_{length}_{twins + 1}" if twins else f"dim_{length}"
