"""The common parts of formats that store each array as one uncompressed run in a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

import numpy as np

from tpose.arrays.contiguous import FileReader, StreamReader
from tpose.core.access import LazyArray
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Details, Extra, Group
from tpose.formats.base import Located, Losses, Source, own_footprints, scoped
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location

_HEADERS = {"nifti": "NIfTI", "mrc": "MRC"}  # by the prefix of their attributes


@frozen
class ByteRun(Details, Located):
    """Where an array's values lie in its file."""

    offset: int
    pitch: int = 0  # bytes from one index of the slowest axis to the next, if there are gaps

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        return FileReader(file, self.offset, info, self.pitch)


def file_source(
    location: Location,
    file: Bytes,
    dataset: Dataset,
    warnings: Iterable[str] = (),
    array: Callable[[ArrayInfo], LazyArray] | None = None,
) -> Source:
    """The arrays in one file. Unless `array` reads them, the details of each are a `ByteRun`."""
    dataset = scoped(dataset, location)
    arrays = dataset.arrays
    read = array or (lambda info: ByteRun.of(info).reader(file, info))

    def located(name: str) -> Located | None:
        is_direct = array is None and _is_at(file, location.path)  # `file` may be a spooled copy
        return ByteRun.of(arrays[name]) if is_direct else None

    return Source(
        location,
        dataset,
        array=lambda name: read(arrays[name]),
        footprints=lambda: own_footprints(location, dataset),
        fingerprint=file.fingerprint,
        close=file.close,
        warnings=list(warnings),
        located=located,
    )


def pipe_source(location: Location, pipe: File, dataset: Dataset) -> Source:
    """The one array whose values come next in a pipe."""
    pipe.widen_pipe()
    return file_source(
        location, pipe, dataset, array=lambda info: StreamReader(pipe, info, pipe.label)
    )


def _is_at(file: Bytes, path: str) -> bool:
    descriptor = file.local_descriptor()
    if file.is_remote:
        return file.label == Location(path).file_label
    try:
        return descriptor is not None and os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def is_unicode(text: str) -> bool:
    """Whether text is valid Unicode. Bytes that were not UTF-8 arrive as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def lose_attributes(lost: list[str], keys: Iterable[str], of: str) -> None:
    """Note lost attributes. Those that spell out a header are named once, as that header."""
    others = []
    for key in keys:
        prefix, _, field = key.partition("_")
        if field and prefix in _HEADERS:
            lost.append(f"the {_HEADERS[prefix]} header{of}")
        else:
            others.append(key)
    if others:
        lost.append(f"attributes{of} ({listing(others, 6)})")


def has_telling_fill(info: ArrayInfo) -> bool:
    """Whether a reader needs the fill value. Zero is the default, and NaN speaks for itself."""
    if not (info.fill and any(info.fill)):
        return False
    if info.dtype.kind == "f" and isinstance(info.fill, bytes):
        return not np.isnan(np.frombuffer(info.fill, info.dtype)).all()
    return True


def values_only(dataset: Dataset, format_name: str, losses: Losses, *, fortran: bool) -> Dataset:
    """The dataset's arrays with no metadata; what is dropped is added to `losses`."""
    arrays = {}
    for name, node in dataset.nodes.items():
        of = f" of {name}" if name and len(dataset.nodes) > 1 else ""
        if isinstance(node, Extra):
            losses.metadata.append(f"the {node.kind} {name}")
            continue
        lose_attributes(losses.metadata, node.attrs, of)
        if isinstance(node, Group):
            continue
        if node.dtype.hasobject:
            raise TposeError(
                f"{name or 'the array'} has items of variable length, "
                f"which {format_name} cannot hold.",
                "Write HDF5 or Zarr instead." if node.is_text else "Write HDF5 instead.",
            )
        if any(node.names) and not node.named_by_user:
            losses.metadata.append(f"axis names{of}")
        if has_telling_fill(node) and "_FillValue" not in node.attrs:
            losses.metadata.append(f"the fill value{of}")
        if "enum" in node.marks:
            losses.metadata.append(f"enumeration names{of}")
        dtype: np.dtype = np.lib.format.drop_metadata(node.dtype)
        arrays[name] = ArrayInfo(
            node.shape, dtype, (None,) * node.ndim, fortran=fortran, packed_type=node.packed_type
        )
    return Dataset(format_name, arrays)
