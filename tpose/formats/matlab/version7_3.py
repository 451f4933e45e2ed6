"""Reads a MAT-file of version 7.3: HDF5 whose arrays are shown with MATLAB's shapes and types."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.in_memory import InMemory
from tpose.arrays.indexed import indexed
from tpose.arrays.mapped import mapped
from tpose.arrays.steps.layout import Reinterpret
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import LazyArray
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_RANK, ArrayInfo, Dataset, Details, Extra, Group, Node, ancestors
from tpose.formats.base import Items, Reading, Source, own_footprints, scoped
from tpose.formats.hdf5.nodes import Hdf5Details
from tpose.formats.hdf5.source import OpenHdf5
from tpose.formats.matlab.classes import CLASSES, complex_of
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint
from tpose.storage.locations import Location


@frozen
class _Path(Details):
    """A variable's path in the HDF5 file."""

    path: str


def open_source(location: Location, file: Bytes, reading: Reading) -> Source:
    """See `Readable.open`."""
    # No target takes MATLAB's types as they are stored.
    inner = replace(reading, items=Items.CONVERTED, joined=False)
    stored = OpenHdf5(Location(location.path), file, inner).source()
    nodes: dict[str, Node] = {}
    try:
        for name, node in stored.dataset.nodes.items():
            inside = all(isinstance(nodes.get(group), Group) for group in ancestors(name))
            if inside and not name.startswith("#"):  # #refs# holds the contents of cells
                with report_as_damaged(file.label, name):
                    nodes[name] = _shown(name, node)
        if isinstance(other := nodes.get(location.name or ""), Extra):
            raise TposeError(
                f"{location} is a {other.kind}, not an array.", "Save a full numeric array."
            )
        dataset = scoped(Dataset("matlab", nodes), location)
    except BaseException:
        stored.close()
        raise

    def array(name: str) -> LazyArray:
        """MATLAB's arrays are in Fortran order, so HDF5 has their axes backward."""
        info = dataset.arrays[name]
        if not info.nbytes:  # what HDF5 holds of it is its extents
            return InMemory(b"", info)
        backward = AxisMap(Permutation(range(info.ndim)[::-1]), info.names)
        return mapped(indexed(stored.array(_Path.of(info).path), backward), Reinterpret(info))

    def footprints() -> tuple[Footprint, ...]:
        return own_footprints(location, dataset)

    return Source(location, dataset, array, footprints, stored.fingerprint, stored.close)


def _shown(name: str, node: Node) -> Node:
    if isinstance(node, Extra):
        return Extra(node.kind)
    kind = str(node.attrs.get("MATLAB_class", "struct" if isinstance(node, Group) else "double"))
    attrs: dict[str, Any] = {k: v for k, v in node.attrs.items() if not k.startswith("MATLAB_")}
    if isinstance(node, Group):
        sparse = "MATLAB_sparse" in node.attrs
        return Group(attrs) if kind == "struct" else Extra("sparse matrix" if sparse else kind)
    if kind not in CLASSES or node.dtype.hasobject:
        return Extra("cell array" if kind == "cell" or node.dtype.hasobject else f"{kind} object")
    if kind == "char":  # else it would pass for numbers
        attrs["MATLAB_class"] = kind
    dtype, shape = node.dtype, node.shape[::-1]
    if node.attrs.get("MATLAB_empty"):  # its values are its extents
        shape = tuple(map(int, Hdf5Details.of(node).open()[:MAX_RANK].ravel()))
        if 0 not in shape:
            raise ValueError("it is marked as empty, and is not")
        return ArrayInfo(
            shape, np.dtype(CLASSES[kind]), (None,) * len(shape), attrs, details=_Path(name)
        )
    if dtype.names == ("real", "imag") and dtype[0].kind == "f" and dtype[0] == dtype[1]:
        dtype = complex_of(dtype[0])
    elif kind == "logical" and dtype.itemsize == 1:
        dtype = np.dtype(bool)
    return ArrayInfo(
        shape,
        dtype,
        (None,) * len(shape),
        attrs,
        fortran=True,
        chunks=node.chunks[::-1] if node.chunks else None,
        compression=node.compression,
        details=_Path(name),
    )
