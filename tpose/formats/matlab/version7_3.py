"""Reads a MAT-file of version 7.3: HDF5 whose arrays are shown with MATLAB's shapes and types."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK, ArrayInfo, Dataset, Details, Extra, Group, Node, ancestors
from tpose.formats.base import Reading, Source, scoped
from tpose.formats.hdf5.nodes import Hdf5Details
from tpose.formats.hdf5.source import Hdf5Source
from tpose.formats.matlab.classes import CLASSES
from tpose.storage.files import File
from tpose.storage.locations import Location


@frozen
class _Path(Details):
    """A variable's path in the HDF5 file."""

    path: str


def open_source(location: Location, file: File, reading: Reading) -> Source:
    """See `Readable.open`."""
    # No target takes MATLAB's types as they are stored, so every job reads them as for .npy.
    inner = replace(reading, target_format="npy" if reading.target_format else None, joined=False)
    return _Source(location, Hdf5Source(Location(location.path), file, inner))


class _Source(Source):
    def __init__(self, location: Location, stored: Hdf5Source) -> None:
        self.location, self._stored = location, stored
        nodes: dict[str, Node] = {}
        try:
            for name, node in stored.dataset.nodes.items():
                inside = all(isinstance(nodes.get(group), Group) for group in ancestors(name))
                if inside and not name.startswith("#"):  # #refs# holds the contents of cells
                    with report_as_damaged(location.path, name):
                        nodes[name] = _shown(name, node)
            if isinstance(other := nodes.get(location.name or ""), Extra):
                raise TposeError(
                    f"{location} is a {other.kind}, not an array.", "Save a full numeric array."
                )
            self.dataset = scoped(Dataset("matlab", nodes), location)
        except BaseException:
            stored.close()
            raise

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        path = _Path.of(self.dataset.arrays[name]).path
        zero_fill = not any(self._stored.dataset.arrays[path].fill or b"")
        return _Reversed(self._stored.reader(path, by_library=by_library), zero_fill)

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def close(self) -> None:
        self._stored.close()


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
        dtype = np.dtype(f"{dtype[0].byteorder}c{dtype.itemsize}")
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


class _Reversed(Reader):
    """MATLAB's arrays are in Fortran order, so HDF5 has their axes backward."""

    def __init__(self, reader: Reader, zero_fill: bool) -> None:
        self._reader = reader
        self._zero_fill = zero_fill  # MATLAB declares no fill value, so only zeros can be skipped

    @property
    def access(self) -> Access:
        inner = self._reader.access
        return replace(
            inner, order=inner.order[::-1], chunks=inner.chunks[::-1] if inner.chunks else None
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._reader.read(box[::-1], out.T, work)

    def holds(self, box: Box) -> bool:
        return not self._zero_fill or self._reader.holds(box[::-1])

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes = self._reader.stored_boxes() if self._zero_fill else None
        return None if boxes is None else (box[::-1] for box in boxes)
