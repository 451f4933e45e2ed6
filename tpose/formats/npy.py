"""`.npy`: one array, or several in a row, in a file or a pipe."""

from __future__ import annotations

import os
from dataclasses import replace

from tpose.core.access import Access, Reader, Writer
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB
from tpose.core.storage import Storage
from tpose.formats.base import Format, Losses, Place, Reading, Sink, Source, scoped
from tpose.formats.contiguous import (
    FileReader,
    FileWriter,
    MappedReader,
    StreamReader,
    StreamWriter,
    contiguous_access,
)
from tpose.formats.files import File
from tpose.formats.locations import Location
from tpose.formats.npy_header import MAGIC, header_for, read_header, storable
from tpose.formats.plain import values_only


class Npy(Format):
    name = "npy"
    can_pipe = True
    options = ("--order",)

    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        assert file is not None
        if file.size() is not None:
            return _FileSource(location, file)
        if not (magic := file.take(len(MAGIC))):
            raise TposeError(f"{file.label} is empty.", "Check the program that writes it.")
        if magic != MAGIC:
            raise TposeError(
                f"{file.label} is a pipe, and does not start like a .npy array.",
                "Pipes carry .npy or, with --raw, bare values. Save other formats to a file.",
            )
        return _PipeSource(location, file)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        return as_npy(dataset, self.name, storage, losses)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True, ordered=piped)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return RowSink(place, dataset, {n: header_for(i) for n, i in dataset.arrays.items()})


def as_npy(dataset: Dataset, format_name: str, storage: Storage, losses: Losses) -> Dataset:
    """Each array as a `.npy` header can describe it."""
    plain = values_only(dataset, format_name, losses, fortran=storage.order == "F")
    changed = {}
    for name, info in plain.arrays.items():
        if info.type_name:
            losses.metadata.append(f"the type {info.type_name} (written as {info.dtype.str[1:]})")
        if info.type_name or info.dtype.names:
            changed[name] = replace(info, dtype=storable(info.dtype), type_name=None)
    return plain.updated(changed)


def truncated(label: str, info: ArrayInfo, present: int) -> TposeError:
    """The error for a header that claims more than the file holds."""
    return TposeError(
        f"{label} is truncated: shape {info.shape} of {info.type_label} needs {info.nbytes} "
        f"bytes of data, and it has {present}.",
        "Fetch it or save it again.",
    )


class _FileSource(Source):
    def __init__(self, location: Location, file: File) -> None:
        self.location, self._file = location, file
        size = file.size() or 0
        position = os.lseek(file.descriptor, 0, os.SEEK_CUR)
        found: list[tuple[ArrayInfo, int]] = []
        while position < size and file.read_at(position, len(MAGIC)) == MAGIC:
            os.lseek(file.descriptor, position + len(MAGIC), os.SEEK_SET)
            info, length = read_header(file.take, file.label)
            position += length + info.nbytes
            if position > size:
                raise truncated(file.label, info, size - position + info.nbytes)
            found.append((info, position - info.nbytes))
        if not found:
            raise TposeError(f"{file.label} is not a .npy array.", "Check what wrote it.")
        self._trailing = size - position
        names = [str(index) for index in range(len(found))] if len(found) > 1 else [""]
        nodes = {name: info for name, (info, _) in zip(names, found, strict=True)}
        self._offsets = {name: offset for name, (_, offset) in zip(names, found, strict=True)}
        self.dataset = scoped(Dataset("npy", nodes), location)

    @property
    def warnings(self) -> list[str]:
        return [_trailing(self._file.label, f"{self._trailing} bytes")] if self._trailing else []

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        info = self.dataset.arrays[name]
        return (MappedReader if plain else FileReader)(self._file, self._offsets[name], info)

    def stamp(self) -> str:
        return self._file.stamp()

    def close(self) -> None:
        self._file.close()


class _PipeSource(Source):
    """The array whose magic string has just been taken from a pipe."""

    def __init__(self, location: Location, file: File) -> None:
        self.location, self._file = location, file
        self._warnings: list[str] = []
        file.widen_pipe()
        self.dataset = Dataset("npy", {"": read_header(file.take, file.label)[0]})

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        return StreamReader(self._file.receive, self.dataset.arrays[name], self._file.label)

    def following(self) -> Source | None:
        magic = self._file.take(len(MAGIC))
        if magic == MAGIC:
            self.dataset = Dataset("npy", {"": read_header(self._file.take, self._file.label)[0]})
            return self
        if magic:
            self._warnings.append(_trailing(self._file.label, "bytes"))
        return None

    def stamp(self) -> str:
        return ""

    def close(self) -> None:
        self._file.close()


def _trailing(label: str, amount: str) -> str:
    return f"{label} ends with {amount} that are no array; they are left out."


class RowSink(Sink):
    """Arrays one after another, each behind its own header. It continues what the file holds."""

    def __init__(self, place: Place, dataset: Dataset, headers: dict[str, bytes]) -> None:
        assert place.file is not None
        self._file, self._piped = place.file, place.piped
        self._arrays, self._headers = dataset.arrays, headers
        self._starts: dict[str, int] = {}
        if not place.piped:
            end = 0 if place.resuming else self._file.size() or 0
            for name, info in self._arrays.items():
                self._starts[name] = end
                end += len(headers[name]) + info.nbytes
            if end > MIB:  # writing a small file gives it its length as quickly
                self._file.reserve(end)

    def writer(self, name: str) -> Writer:
        header, info = self._headers[name], self._arrays[name]
        if self._piped:
            return StreamWriter(self._file.send, info, header)
        self._file.write_at(self._starts[name], header)
        return FileWriter(self._file, self._starts[name] + len(header), info)


FORMAT = Npy()
