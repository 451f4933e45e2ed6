"""`.npy`: one array, or several in a row, in a file or a pipe."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tpose.arrays.contiguous import (
    FileWriter,
    StreamWriter,
    contiguous_access,
    truncated,
)
from tpose.core.access import Access, Writer
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import ORDER, RAW
from tpose.core.sizes import MIB
from tpose.formats.adapting import values_only
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.formats.file_source import ByteRun, file_source, pipe_source
from tpose.formats.npy_header import MAGIC, header_for, read_header, storable
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage

_USUAL_HEADER = 128  # bytes; only records and very long shapes need more


class Npy(Format):
    name = "npy"
    can_pipe = True
    holds_sequence = True
    options = (ORDER,)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        if not isinstance(file, File) or file.size() is not None:
            return _open_file(location, file)
        if not (magic := file.take(len(MAGIC))):
            raise TposeError(f"{file.label} is empty.", "Check the program that writes it.")
        if magic != MAGIC:
            raise TposeError(
                f"{file.label} is a pipe, and does not start like a .npy array.",
                f"Pipes carry .npy or, with {RAW}, bare values. Save other formats to a file.",
            )
        return _open_pipe(location, file, [])

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        return as_npy(dataset, self.name, storage, losses)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True, ordered=piped)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        headers = {name: header_for(info) for name, info in dataset.arrays.items()}
        return SequenceSink(place, dataset, headers)


def as_npy(dataset: Dataset, format_name: str, storage: Storage, losses: Losses) -> Dataset:
    """Each array as a `.npy` header can describe it."""
    stripped = values_only(dataset, format_name, losses, fortran=storage.order == "F")
    changed = {}
    for name, info in stripped.arrays.items():
        if info.type_name == "bfloat16":  # tpose knows its code again, but `numpy.load` does not
            if dataset.format not in ("npy", "npz"):
                losses.metadata.append("the type bfloat16 (written as V2)")
        elif info.type_name:
            plain = info.dtype if info.packed_type else np.dtype(f"V{info.dtype.itemsize}")
            losses.metadata.append(f"the type {info.type_name} (written as {plain.str[1:]})")
            changed[name] = replace(info, dtype=plain, packed_type=None)
        elif info.dtype.names:
            changed[name] = replace(info, dtype=storable(info.dtype))
    return stripped.updated(changed)


def trailing(label: str, amount: str) -> str:
    """The warning for what follows the last array."""
    return f"{label} ends with {amount} that are no array; they are left out."


def _open_file(location: Location, file: Bytes) -> Source:
    size = file.size() or 0
    position = file.start()
    found: list[ArrayInfo] = []
    while position < size and (take := _bytes_from(file, position))(len(MAGIC)) == MAGIC:
        info, length = read_header(take, file.label)
        offset = position + length
        position = offset + info.nbytes
        if position > size:
            raise truncated(file.label, info, size - offset)
        found.append(replace(info, details=ByteRun(offset)))
    if not found:
        raise TposeError(f"{file.label} is not a .npy array.", "Check what wrote it.")
    names = map(str, range(len(found))) if len(found) > 1 else [""]
    dataset = Dataset("npy", dict(zip(names, found, strict=True)))
    warnings = [trailing(file.label, f"{size - position} bytes")] if position < size else []
    source = file_source(location, file, dataset, warnings)
    return replace(source, is_bare=True, may_have_twins=True)


def _bytes_from(file: Bytes, position: int) -> Callable[[int], bytes]:
    """Gives the next so many bytes on each call. One read serves all of a usual header."""
    ahead, taken = file.read_at(position, _USUAL_HEADER), 0

    def take(count: int) -> bytes:
        nonlocal taken
        start, taken = taken, taken + count
        return ahead[start:taken] if taken <= len(ahead) else file.read_at(position + start, count)

    return take


def _open_pipe(location: Location, pipe: File, warnings: list[str]) -> Source:
    """The array whose magic string has just been taken. All in the pipe share their `warnings`."""
    info, _ = read_header(pipe.take, pipe.label)

    def following() -> Source | None:
        magic = pipe.take(len(MAGIC))
        if magic == MAGIC:
            return _open_pipe(location, pipe, warnings)
        if magic:
            warnings.append(trailing(pipe.label, "bytes"))
        return None

    source = pipe_source(location, pipe, Dataset("npy", {"": info}))
    return replace(source, warnings=warnings, following=following)


class SequenceSink(Sink):
    """Writes arrays one after another, each after its header, at the end of the file."""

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
            return StreamWriter(self._file, info, header)
        self._file.write_at(self._starts[name], header)
        return FileWriter(self._file, self._starts[name] + len(header), info)


FORMAT = Npy()
