"""Classic netCDF (CDF-1 and CDF-2), as a source. The values are read from their offsets.

The header is parsed here, following Unidata's "File Format Specifications". SciPy's reader does not
say where a variable lies or list its attributes, and it rejects files that netCDF-C reads: those
whose last padding bytes are missing, and those with records of 2 GiB or more.
"""

from __future__ import annotations

import io
import itertools
import math
from typing import Any

import numpy as np

from tpose.core.damage import report_as_damaged
from tpose.core.encoding import decode_text
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import MAX_RANK, ArrayInfo, Dataset, Group, Node
from tpose.formats.base import Readable, Reading, Source
from tpose.formats.file_source import ByteRun, file_source
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location

_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12  # the tags of the header's three kinds of list
_TYPES = {1: "i1", 2: "S1", 3: ">i2", 4: ">i4", 5: ">f4", 6: ">f8"}


class Netcdf3(Readable):
    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        if file.read_at(3, 1) == b"\x05":
            raise TposeError(
                f"{file.label} is netCDF with 64-bit data (CDF-5), which tpose does not read.",
                "Convert it first: nccopy -k nc4 IN.nc OUT.nc.",
            )
        if file.read_at(4, 4) == b"\xff" * 4:
            raise TposeError(
                f"{file.label} is streamed netCDF, which does not say how many records it has.",
                "Save it again as an ordinary file.",
            )
        with (
            report_as_damaged(file.label, "its header, or it is truncated"),
            file.stream() as stream,
        ):
            dataset = _Header(stream).dataset()
        return file_source(location, file, dataset)


class _Header:
    """Reads the fields of a header in order. A ValueError means that the file is damaged."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._size = stream, stream.seek(0, io.SEEK_END)
        stream.seek(0)

    def dataset(self) -> Dataset:
        """The file's variables. Those with records lie interleaved."""
        offset_bytes = {b"CDF\x01": 4, b"CDF\x02": 8}[self._bytes(4)]
        records = self._number()
        # A length of 0 marks the record dimension, which is unlimited.
        dimensions = [(self._name(), self._number() or None) for _ in self._list(_DIMENSIONS)]
        root = Group(self._attributes())
        variables: dict[str, ArrayInfo] = {}
        for _ in self._list(_VARIABLES):
            if not (name := self._name()) or name in variables:
                raise ValueError("a variable has no name of its own")
            variables[name] = self._variable(dimensions, records, offset_bytes)
        # Records interleave all the variables that have them. A lone variable is not padded.
        slabs = [_slab_bytes(info) for info in variables.values() if info.limits]
        pitch = slabs[0] if len(slabs) == 1 else sum(map(_padded, slabs))
        nodes: dict[str, Node] = {"": root}
        for name, info in variables.items():
            begin = ByteRun.of(info).offset
            end = begin + (
                (records - 1) * pitch + _slab_bytes(info) if info.limits else info.nbytes
            )
            if info.nbytes and (begin < self._stream.tell() or end > self._size):
                raise ValueError(f"the values of {name} do not lie within the file")
            nodes[name] = replace(info, details=ByteRun(begin, pitch if info.limits else 0))
        _check_apart(variables)
        return Dataset("netcdf3", nodes)

    def _variable(
        self, dimensions: list[tuple[str, int | None]], records: int, offset_bytes: int
    ) -> ArrayInfo:
        if (rank := self._number()) > MAX_RANK:
            raise ValueError(f"a variable has {rank} axes")
        axes = [dimensions[self._number()] for _ in range(rank)]
        limits = tuple(length for _, length in axes)
        if None in limits[1:]:
            raise ValueError("the record dimension is not the first axis of a variable")
        attrs, dtype = self._attributes(), self._type()
        self._number()  # The variable's size, which is redundant, and wrong from 4 GiB on.
        return ArrayInfo(
            tuple(length or records for length in limits),
            dtype,
            tuple(name for name, _ in axes),
            attrs,
            limits=limits if None in limits else None,
            details=ByteRun(self._number(offset_bytes)),
        )

    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in self._list(_ATTRIBUTES):
            name, dtype = self._name(), self._type()
            data = self._bytes(self._number() * dtype.itemsize)
            if dtype.kind == "S":
                found[name] = _text(data)
            else:
                values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
                found[name] = values[0] if values.size == 1 else values
        return found

    def _list(self, tag: int) -> range:
        """One step for each entry of the list that comes next."""
        found, count = self._number(), self._number()
        if count and found != tag:
            raise ValueError(f"a list has the tag {found} instead of {tag}")
        if count > self._size // 8:  # no entry is shorter
            raise ValueError(f"a list claims {count} entries")
        return range(count)

    def _type(self) -> np.dtype[Any]:
        if (code := self._number()) not in _TYPES:
            raise ValueError(f"{code} is not a type")
        return np.dtype(_TYPES[code])

    def _name(self) -> str:
        return _text(self._bytes(self._number()))

    def _number(self, width: int = 4) -> int:
        return int.from_bytes(self._bytes(width), "big")

    def _bytes(self, count: int) -> bytes:
        if self._stream.tell() + count > self._size:
            raise ValueError("the file ends within it")
        return self._stream.read(_padded(count))[:count]


def _check_apart(variables: dict[str, ArrayInfo]) -> None:
    """As netCDF-C does, refuse variables that overlap: an offset or a length is damaged."""
    runs = sorted(
        (ByteRun.of(info).offset, _slab_bytes(info) if info.limits else info.nbytes, name)
        for name, info in variables.items()
        if info.nbytes
    )
    for (begin, length, name), (following, _, other) in itertools.pairwise(runs):
        if begin + length > following:
            raise ValueError(f"the values of {name} overlap those of {other}")


def _padded(count: int) -> int:
    """Everything in the file is padded to a multiple of four bytes."""
    return count + -count % 4


def _slab_bytes(info: ArrayInfo) -> int:
    """The size of one record of a variable, without padding."""
    return math.prod(info.shape[1:]) * info.dtype.itemsize


def _text(data: bytes) -> str:
    """C programs often store NULs with a string, and netCDF4 shows none of them."""
    return decode_text(data.replace(b"\0", b""))


FORMAT = Netcdf3()
