"""Headerless binary. The user supplies the type and shape."""

from __future__ import annotations

import math
import os
from dataclasses import replace

from tpose.core.access import Access, Reader
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB
from tpose.core.storage import Storage
from tpose.formats.base import Format, Losses, Place, Reading, Sink, Source, scoped
from tpose.formats.contiguous import FileReader, MappedReader, StreamReader, contiguous_access
from tpose.formats.files import File
from tpose.formats.locations import Location
from tpose.formats.npy import RowSink
from tpose.formats.plain import values_only


class Raw(Format):
    name = "raw"
    can_pipe = True
    options = ("--order",)

    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        assert file is not None and reading.raw is not None
        if file.size() is None and -1 in reading.raw.shape:  # its length is known only at its end
            file = file.spooled(reading.scratch)
        return _Source(location, file, reading.raw, reading.offset)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        return values_only(dataset, self.name, losses, fortran=storage.order == "F")

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True, ordered=piped)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return RowSink(place, dataset, dict.fromkeys(dataset.arrays, b""))


class _Source(Source):
    def __init__(self, location: Location, file: File, info: ArrayInfo, offset: int) -> None:
        self.location, self._file, self._offset = location, file, offset
        if (size := file.size()) is None:
            file.widen_pipe()
            while offset and (skipped := len(file.take(min(offset, MIB)))):
                offset -= skipped
        else:
            self._offset += os.lseek(file.descriptor, 0, os.SEEK_CUR)
            info = _fitted(info, size - self._offset, file.label, offset)
        self.dataset = scoped(Dataset("raw", {"": info}), location)

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        info = self.dataset.arrays[name]
        if self._file.size() is None:
            return StreamReader(self._file.receive, info, self._file.label)
        return (MappedReader if plain else FileReader)(self._file, self._offset, info)

    def following(self) -> Source | None:
        if self._file.size() is None and (more := len(self._file.take(MIB))):
            info = self.dataset.arrays[""]
            raise TposeError(
                f"{self._file.label} has at least {info.nbytes + more} bytes, but shape "
                f"{info.shape} of {info.type_label} takes {info.nbytes}.",
                "Check --raw; one extent may be -1.",
            )
        return None

    def stamp(self) -> str:
        return self._file.stamp()

    def close(self) -> None:
        self._file.close()


def _fitted(info: ArrayInfo, size: int, label: str, offset: int) -> ArrayInfo:
    """The layout with its -1 filled in, if the size fits exactly."""
    unit, free = abs(math.prod(info.shape)) * info.dtype.itemsize, -1 in info.shape
    if size == unit and not free:
        return info
    if free and unit and size > 0 and size % unit == 0:
        return replace(info, shape=tuple(size // unit if n == -1 else n for n in info.shape))
    after = f" after an offset of {offset}" if offset else ""
    wanted = (
        f"a multiple of {unit} ({max(0, size) % unit} are left over)" if free and unit else unit
    )
    raise TposeError(
        f"{label} has {max(0, size)} bytes{after}, but shape {info.shape} of {info.type_label} "
        f"takes {wanted}.",
        "Check the type and shape in --raw; --offset N skips a header.",
    )


FORMAT = Raw()
