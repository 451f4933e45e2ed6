"""The common parts of formats that store each array as one uncompressed run in a file."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np

from tpose.arrays.contiguous import FileReader, MappedReader
from tpose.core.access import Reader
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Details, Extra, Group
from tpose.formats.base import Located, Losses, Source, scoped
from tpose.storage.files import File
from tpose.storage.locations import Location


@frozen
class ByteRun(Details, Located):
    """Where an array's values lie in its file."""

    offset: int
    pitch: int = 0  # bytes from one index of the slowest axis to the next, if there are gaps

    def reader(self, file: File, info: ArrayInfo) -> Reader:
        return FileReader(file, self.offset, info, self.pitch)


class FileSource(Source):
    """Arrays in one file, whose details are each a `ByteRun`."""

    def __init__(
        self, location: Location, file: File, dataset: Dataset, warnings: Iterable[str] = ()
    ) -> None:
        self.location, self.dataset = location, scoped(dataset, location)
        self._file, self._warnings = file, list(warnings)

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        info = self.dataset.arrays[name]
        run = ByteRun.of(info)
        return self._reader_at(run.offset, run.pitch, info, by_library)

    def _reader_at(self, offset: int, pitch: int, info: ArrayInfo, by_library: bool) -> Reader:
        return (MappedReader if by_library else FileReader)(self._file, offset, info, pitch)

    def located(self, name: str) -> Located | None:
        # A subclass reads in a way of its own, and `file` may be a decompressed copy.
        is_direct = type(self) is FileSource and _is_at(self._file, self.location.path)
        return ByteRun.of(self.dataset.arrays[name]) if is_direct else None

    def fingerprint(self) -> str:
        return self._file.fingerprint()

    def close(self) -> None:
        self._file.close()


def _is_at(file: File, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.descriptor), os.stat(path))
    except OSError:
        return False


def is_unicode(text: str) -> bool:
    """Whether text is valid Unicode. Bytes that were not UTF-8 arrive as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def values_only(dataset: Dataset, format_name: str, losses: Losses, *, fortran: bool) -> Dataset:
    """The dataset's arrays with no metadata; what is dropped is added to `losses`."""
    arrays = {}
    for name, node in dataset.nodes.items():
        of = f" of {name}" if name and len(dataset.nodes) > 1 else ""
        if isinstance(node, Extra):
            losses.metadata.append(f"the {node.kind} {name}")
            continue
        if node.attrs:
            losses.metadata.append(f"attributes{of} ({listing(list(node.attrs), 6)})")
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
        if node.fill and any(node.fill) and "_FillValue" not in node.attrs:
            losses.metadata.append(f"the fill value{of}")
        if "enum" in node.marks:
            losses.metadata.append(f"enumeration names{of}")
        dtype: np.dtype = np.lib.format.drop_metadata(node.dtype)
        arrays[name] = ArrayInfo(
            node.shape, dtype, (None,) * node.ndim, fortran=fortran, type_name=node.type_name
        )
    return Dataset(format_name, arrays)
