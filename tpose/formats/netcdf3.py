"""Classic netCDF, as a source. SciPy parses the header; the values are read from their offsets."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tpose.core.access import Reader
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, Group, Node
from tpose.formats.base import Readable, Reading, Source, scoped
from tpose.formats.chunked import decoding
from tpose.formats.contiguous import FileReader, MappedReader
from tpose.formats.files import File
from tpose.formats.locations import Location


class Netcdf3(Readable):
    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        assert file is not None
        if file.read_at(3, 1) == b"\x05":
            raise TposeError(
                f"{file.label} is netCDF with 64-bit data (CDF-5), which tpose does not read.",
                "Convert it first: nccopy -k nc4 IN.nc OUT.nc.",
            )
        return _Source(location, file)


class _Source(Source):
    def __init__(self, location: Location, file: File) -> None:
        try:
            from scipy.io import netcdf_file
        except ImportError:
            raise TposeError(
                f"{file.label} is classic netCDF, and reading that needs SciPy.",
                "Install it: pip install scipy, or tpose's netcdf3 extra.",
            ) from None
        self.location, self._file = location, file
        with (
            decoding(file.label, "its header, or it is truncated"),
            warnings.catch_warnings(action="ignore"),
            netcdf_file(open(file.descriptor, "rb", closefd=False), mmap=True) as classic,
        ):
            # `_attributes` is SciPy's only list of them; xarray relies on it too.
            nodes: dict[str, Node] = {"": Group(_attributes(classic._attributes))}
            for name, variable in classic.variables.items():
                nodes[_text(name)] = _describe(variable, classic.dimensions)
        self.dataset = scoped(Dataset("netcdf3", nodes), location)

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        info = self.dataset.arrays[name]
        offset, pitch = info.origin
        return (MappedReader if plain else FileReader)(self._file, offset, info, pitch)

    def stamp(self) -> str:
        return self._file.stamp()

    def close(self) -> None:
        self._file.close()


def _text(name: str) -> str:
    """SciPy decodes names as Latin-1, but they are UTF-8."""
    return name.encode("latin1").decode(errors="surrogateescape")


def _attributes(found: dict[str, Any]) -> dict[str, Any]:
    return {
        _text(name): value.decode(errors="surrogateescape")
        if isinstance(value, bytes)
        else value.astype(value.dtype.newbyteorder("="))
        for name, value in found.items()
    }


def _describe(variable: Any, dimensions: dict[str, int | None]) -> ArrayInfo:
    data = whole = variable.data  # a view of the mapped file
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    limits = tuple(dimensions[name] for name in variable.dimensions)
    return ArrayInfo(
        data.shape,
        np.dtype(data.dtype.str),
        tuple(map(_text, variable.dimensions)),
        _attributes(variable._attributes),
        limits=limits if None in limits else None,
        # The records of all variables are interleaved.
        origin=(data.ctypes.data - whole.ctypes.data, data.strides[0] if None in limits else 0),
    )


FORMAT = Netcdf3()
