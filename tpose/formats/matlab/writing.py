"""Writes a MAT-file of version 7.3: HDF5 behind a header, with each array's axes backward.

MATLAB's 2 x 3 x 4 array is in Fortran order, so it is the HDF5 dataset of shape (4, 3, 2). MATLAB
has no arrays of fewer than two axes, so a vector of length n is stored as a row, 1 x n.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.core.access import Access, Inventory, Workspace, Writer
from tpose.core.box import Array, Box, Shape
from tpose.core.errors import OneArrayError, TposeError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Details, Group, Node, with_groups
from tpose.formats import hdf5
from tpose.formats.adapting import cast_or_write, check_codec, values_only
from tpose.formats.base import Losses, Sink
from tpose.formats.hdf5.adapt import adapt as adapt_to_hdf5
from tpose.formats.hdf5.attributes import CString
from tpose.formats.hdf5.sink import Hdf5Sink
from tpose.formats.matlab.classes import CLASS_ATTRIBUTE, CLASSES, pair_of, part_of
from tpose.publish.place import Place
from tpose.storage.locations import Location
from tpose.storage.options import Storage

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")
_TEXT = b"MATLAB 7.3 MAT-file, Created by: tpose, HDF5 schema 1.00 ."
_HEADER = (_TEXT.ljust(116) + bytes(8) + b"\x00\x02IM").ljust(512, b"\0")
_INT_DECODE = {"logical": 1, "char": 2}  # how MATLAB is to read the stored integers


@frozen
class _InHdf5(Details):
    """The dataset that stores an array. That of an empty array holds its extents."""

    info: ArrayInfo


def adapt(dataset: Dataset, storage: Storage, target: Location, losses: Losses) -> Dataset:
    """See `Format.adapt`."""
    check_codec(storage, "MATLAB")
    unmarked = {
        name: info.without_attrs([CLASS_ATTRIBUTE]) for name, info in dataset.arrays.items()
    }
    stripped = values_only(dataset.updated(unmarked), "MATLAB", losses, fortran=True)
    nodes: dict[str, Node] = {}
    for name, info in stripped.arrays.items():
        path = name if target.name else _variable_name(name, dataset)
        if not all(map(_NAME.fullmatch, path.split("/"))):
            raise OneArrayError(
                f"MATLAB cannot hold a variable named {brief(path)!r}: its names are a letter and "
                "up to 62 more letters, digits or underscores.",
                "Convert that array alone, under a name of its own.",
                name,
            )
        own = _backward(dataset.arrays[name], info.dtype, path, name * (len(dataset.arrays) > 1))
        backward = Dataset("matlab", {path: own})
        stored = adapt_to_hdf5(backward, "hdf5", storage, losses).arrays[path]
        chunks = stored.chunks[: info.ndim][::-1] if stored.chunks and info.nbytes else None
        codec = stored.compression if chunks else None
        nodes[path] = replace(info, chunks=chunks, compression=codec, details=_InHdf5(stored))
    return Dataset("matlab", with_groups(nodes))


def _variable_name(name: str, dataset: Dataset) -> str:
    """FITS, TIFF and OME-Zarr number their arrays. MATLAB's `makeValidName` turns 1 into x1."""
    if name and not name.isdecimal():
        return name
    if len(dataset.arrays) == 1:
        return "data"
    return name if f"x{name}" in dataset.nodes else f"x{name}"


def _backward(info: ArrayInfo, dtype: np.dtype[Any], path: str, name: str) -> ArrayInfo:
    """The array as HDF5 is to hold it. `name` tells it from the source's other arrays."""
    real = part_of(dtype)
    item = dtype if real is None else real
    fitting = [kind for kind, code in CLASSES.items() if item.newbyteorder("=") == np.dtype(code)]
    if info.type_name or not fitting or (real is not None and real.kind == "b"):
        raise TposeError(
            f"MATLAB has no class for {path}, of type {brief(info.type_label)}.",
            cast_or_write(info, name, ".npy, HDF5 or Zarr"),
        )
    is_char = "char" in fitting and str(info.attrs.get(CLASS_ATTRIBUTE)) == "char"
    class_name = "char" if is_char else fitting[0]
    attrs: dict[str, Any] = {CLASS_ATTRIBUTE: CString(class_name.encode())}
    shape = _padded(info.shape[::-1], 1)
    if not info.nbytes:
        attrs["MATLAB_empty"] = np.uint8(1)
        return ArrayInfo((len(shape),), np.dtype("u8"), (None,), attrs)
    if class_name in _INT_DECODE:
        attrs["MATLAB_int_decode"] = np.int32(_INT_DECODE[class_name])
    return ArrayInfo(
        shape,
        np.dtype("u1") if dtype.kind == "b" else dtype if real is None else pair_of(real),
        (None,) * len(shape),
        attrs,
        chunks=_padded(info.chunks[::-1], 1) if info.chunks else None,
        compression=info.compression if info.ndim else None,
    )


def _padded(values: tuple[Any, ...], filler: Any) -> tuple[Any, ...]:
    return (*values, *[filler] * (2 - len(values)))


def resumes(info: ArrayInfo) -> bool:
    """See `Format.resumes`."""
    return hdf5.FORMAT.resumes(_InHdf5.of(info).info)


def access(info: ArrayInfo) -> Access:
    """See `Format.access`."""
    stored = hdf5.FORMAT.access(_InHdf5.of(info).info, piped=False)
    return replace(stored, order=info.order, chunks=info.chunks)


class MatlabSink(Sink):
    """Groups become structs."""

    def __init__(self, place: Place, dataset: Dataset) -> None:
        self._arrays = dataset.arrays
        struct = Group({CLASS_ATTRIBUTE: CString(b"struct")})
        nodes: dict[str, Node] = {name: struct if name else Group() for name in dataset.nodes}
        nodes |= {name: _InHdf5.of(info).info for name, info in self._arrays.items()}
        self._sink = Hdf5Sink(place, Dataset("hdf5", nodes), user_block=_HEADER)

    def writer(self, name: str) -> Writer:
        info, writer = self._arrays[name], self._sink.writer(name)
        if not info.nbytes:
            extents = np.array(_padded(info.shape[::-1], 1)[::-1], "u8")
            writer.write((slice(0, extents.size),), extents, Workspace(np.copyto))
        return _Backward(writer)

    def finish(self) -> None:
        self._sink.finish()

    def close(self) -> None:
        self._sink.close()


def _backward_box(box: Box) -> Box:
    return _padded(box[::-1], slice(0, 1))


class _Backward(Writer):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        self._writer.write(_backward_box(box), np.atleast_2d(data).T, work)

    def reshaped(self, shape: Shape, order: Shape) -> Writer | None:
        return self._writer.reshaped(shape, order)

    def inventory(self, file_length: int | None) -> Inventory | None:
        stored = self._writer.inventory(file_length)
        return None if stored is None else _BackwardInventory(stored)

    def close(self) -> None:
        self._writer.close()


class _BackwardInventory(Inventory):
    def __init__(self, stored: Inventory) -> None:
        self._stored = stored

    def has(self, box: Box) -> bool:
        return self._stored.has(_backward_box(box))

    def fingerprint(self, box: Box) -> int | None:
        return self._stored.fingerprint(_backward_box(box))
