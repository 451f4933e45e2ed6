"""Dimension scales, and netCDF's dimensions on top of them: reading them, and rebuilding them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5ds

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, ancestors, join, leaf, parent
from tpose.formats.hdf5.nodes import DIMENSION_MARK, Origin, decoded, encoded, identity

NOT_COORDINATE = "_nc4_non_coord_"  # on disk, before a variable that only shares a dimension's name


def resolve(found: dict[str, Node], paths: dict[Any, str]) -> Dataset:
    """Give each array the names and scales of its axes, and show a netCDF file as netCDF does."""
    origins = {n: node.origin for n, node in found.items() if isinstance(node.origin, Origin)}
    file = next(iter(origins.values())).file
    netcdf = any(origin.dimension_id is not None for origin in origins.values())
    netcdf |= any(mark in file.attrs for mark in ("_NCProperties", "_nc3_strict"))
    netcdf |= any(isinstance(node, Extra) and node.kind == "dimension" for node in found.values())
    shown = {name: name for name in found}
    for name in found if netcdf else ():
        if leaf(name).startswith(NOT_COORDINATE):
            shown[name] = join(parent(name), leaf(name).removeprefix(NOT_COORDINATE))
            shown[shown[name]] = f"{shown[name]} (dimension)"
    by_path = {origin.path: shown[name] for name, origin in origins.items()}
    by_id = {o.dimension_id: o.path for o in origins.values() if o.dimension_id is not None}
    length = functools.cache(functools.partial(_length, file))
    for origin in origins.values():
        origin.netcdf = netcdf

    nodes: dict[str, Node] = {}
    for name, node in found.items():
        if netcdf and not isinstance(node, Extra):
            node = replace(node, attrs=_scalars(node.origin))
        if isinstance(node, ArrayInfo):
            axes = _scale_paths(node.origin, paths, by_id)
            own = [[node.origin.path]] if node.origin.is_scale and node.ndim == 1 else axes
            names = [n or (leaf(s[0]) if s else None) for n, s in zip(node.names, own, strict=True)]
            scales = tuple(tuple(by_path[p] for p in axis if p in by_path) for axis in axes)
            node.origin.outer_scales = [p for axis in axes for p in axis if p not in by_path]
            # A variable may be shorter than its unlimited dimension. It is padded with fill,
            # because netCDF-C scrambles such a variable once that axis is no longer its first.
            sides = zip(node.shape, own, node.limits or node.shape, strict=True)
            shape = [
                max(n, length(s[0])) if netcdf and s and most is None else n for n, s, most in sides
            ]
            node = replace(node, shape=tuple(shape), names=tuple(names), scales=scales)
        nodes[shown[name]] = node
    return Dataset("netcdf" if netcdf else "hdf5", nodes)


def _length(file: Any, path: str) -> int:
    """An unlimited dimension is as long as the longest variable along it."""
    scale = file[encoded(path)]
    lengths = [scale.shape[0]]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        with contextlib.suppress(KeyError, ValueError, IndexError):  # a variable that is gone
            lengths.append(file[reference].shape[axis])
    return int(max(lengths))


def _scalars(origin: Origin) -> dict[str, Any]:
    """netCDF stores a single value as a list of one."""
    for name, value in origin.attrs.items():
        if isinstance(value, np.ndarray | list) and np.shape(value) == (1,):
            origin.attrs[name] = value[0]
    return dict(origin.attrs)


def _scale_paths(origin: Origin, paths: dict[Any, str], by_id: dict[int, str]) -> list[list[str]]:
    item = origin.open()
    axes: list[list[str]] = [[] for _ in item.shape]
    if "DIMENSION_LIST" in item.attrs:
        for axis, references in zip(axes, item.attrs["DIMENSION_LIST"], strict=False):
            for reference in np.ravel(references):
                with contextlib.suppress(KeyError, ValueError, TypeError):  # a scale that is gone
                    scale = item.file[reference]
                    axis += filter(None, [paths.get(identity(scale)) or decoded(scale.name or "")])
    elif origin.is_scale and item.ndim > 1:  # HDF5 allows a scale no scales; netCDF lists ids
        for axis, number in zip(axes, item.attrs.get("_Netcdf4Coordinates", ()), strict=False):
            axis += [by_id[number]] if number in by_id else []
    return axes


class Dimensions:
    """Attaches the scales of a target whose datasets all exist."""

    def __init__(self, file: Any, dataset: Dataset, opened: Callable[[str], Any]) -> None:
        self._file, self._dataset, self._opened = file, dataset, opened
        self._netcdf = dataset.format == "netcdf"
        self._next_id = 0

    def attach_all(self, former: dict[str | None, list[Any]], *, adding: bool) -> None:
        """`adding` says that the file has other arrays, and perhaps dimensions, already.

        `former` are the scales of an array that is being replaced, by the name of their axis.
        """
        if self._netcdf:
            if adding:
                self._file.visititems(self._note_id)
            self._number_scales()
        for name, info in self._dataset.arrays.items():
            origin = info.origin if isinstance(info.origin, Origin) else None
            if not self._netcdf and not any(info.names) and not any(info.scales or ()):
                continue
            item = self._opened(name)
            scales = [
                [self._opened(scale) for scale in axis if scale in self._dataset.nodes]
                for axis in (origin and info.scales) or [()] * info.ndim
            ]
            for axis, called, extent in zip(scales, info.names, info.shape, strict=True):
                axis += [scale for scale in former.get(called, ()) if len(scale) == extent]
            if h5ds.is_scale(item.id) and info.ndim:
                scales[0] = [item]
            if self._netcdf:
                scales = [s[:1] or [self._dimension(name, info, n)] for n, s in enumerate(scales)]
                if ids := [axis[0].attrs["_Netcdf4Dimid"] for axis in scales]:
                    item.attrs["_Netcdf4Coordinates"] = np.array(ids, "i4").ravel()
            else:
                self._label(item, info, scales, origin.labels if origin else [])
            for number, axis in enumerate(() if h5ds.is_scale(item.id) else scales):
                for scale in axis:
                    h5ds.attach_scale(item.id, scale.id, number)

    def _label(
        self, item: Any, info: ArrayInfo, scales: list[list[Any]], labels: list[str]
    ) -> None:
        """Record the names, except those that only an attached scale gave."""
        for number, (name, axis) in enumerate(zip(info.names, scales, strict=True)):
            if name and (not axis or name in labels):
                h5ds.set_label(item.id, number, encoded(name))

    def _note_id(self, _name: str, item: Any) -> None:
        if "_Netcdf4Dimid" in item.attrs:
            self._next_id = max(self._next_id, int(np.max(item.attrs["_Netcdf4Dimid"])) + 1)

    def _number(self, scale: Any) -> Any:
        scale.attrs["_Netcdf4Dimid"] = np.int32(self._next_id)
        self._next_id += 1
        return scale

    def _number_scales(self) -> None:
        """Ids keep the source's order, with no gaps; netCDF-C would otherwise mix them up."""
        known = []
        for name, node in self._dataset.nodes.items():
            if isinstance(node.origin, Origin) and node.origin.is_scale:
                known.append(
                    (node.origin.dimension_id is None, node.origin.dimension_id or 0, name)
                )
            elif isinstance(node, ArrayInfo) and node.names == (leaf(name),):
                self._opened(name).make_scale(leaf(name))
                known.append((True, 0, name))
        for *_, name in sorted(known, key=lambda entry: entry[:2]):
            self._number(self._opened(name))

    def _dimension(self, holder: str, info: ArrayInfo, axis: int) -> Any:
        """The nearest dimension of this axis's name, or a new one in the array's own group."""
        length, unlimited = (
            info.shape[axis],
            bool(info.limits) and (info.limits or ())[axis] is None,
        )
        twins = sum(
            n == length and not name for n, name in zip(info.shape[:axis], info.names, strict=False)
        )
        name = info.names[axis] or f"dim_{length}" + f"_{twins + 1}" * bool(twins)
        own = self._file[encoded(f"/{parent(holder)}")]
        for group in reversed(ancestors(holder)):
            found = self._file[encoded(f"/{group}")].get(encoded(name))
            if isinstance(found, h5py.Dataset) and h5ds.is_scale(found.id):
                if found.shape[0] == length or found.maxshape[0] is None:
                    return found if "_Netcdf4Dimid" in found.attrs else self._number(found)
                if found.parent == own:
                    raise TposeError(
                        f"axis {name} of {holder} has length {length}, but the dimension of that "
                        f"name has length {found.shape[0]}; netCDF needs them equal.",
                        "Write HDF5 or Zarr, or put the array in another group.",
                    )
                break
        if encoded(name) in own:
            own.move(encoded(name), encoded(NOT_COORDINATE + name))
        growth = {"maxshape": (None,), "chunks": (1,)} if unlimited or not length else {}
        scale = own.create_dataset(encoded(name), (length,), ">f4", track_order=True, **growth)
        scale.make_scale(f"{DIMENSION_MARK}{length:10d}")
        return self._number(scale)
