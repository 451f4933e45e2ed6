"""Classic netCDF, as a source. SciPy parses the header; the values are read from their offsets."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, Group, Node
from tpose.formats.base import Readable, Reading, Source
from tpose.formats.chunked import decoding
from tpose.formats.files import File
from tpose.formats.locations import Location
from tpose.formats.plain import FileSource

_MARK = "@"


class Netcdf3(Readable):
    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        assert file is not None
        if file.read_at(3, 1) == b"\x05":
            raise TposeError(
                f"{file.label} is netCDF with 64-bit data (CDF-5), which tpose does not read.",
                "Convert it first: nccopy -k nc4 IN.nc OUT.nc.",
            )
        if file.read_at(4, 4) == b"\xff" * 4:  # SciPy would find no records, and say nothing
            raise TposeError(
                f"{file.label} is streamed netCDF, which does not say how many records it has.",
                "Save it again as an ordinary file.",
            )
        return FileSource(location, file, _read(file))


def _read(file: File) -> Dataset:
    try:
        from scipy.io import netcdf_file
    except ImportError:
        raise TposeError(
            f"{file.label} is classic netCDF, and reading that needs SciPy.",
            "Install it: pip install scipy, or tpose's netcdf3 extra.",
        ) from None

    class Classic(netcdf_file):  # type: ignore[misc]
        """SciPy makes attributes Python ones, so an unmarked `data` would replace the values."""

        def _read_att_array(self) -> dict[str, Any]:
            return {_MARK + name: value for name, value in super()._read_att_array().items()}

    with (
        decoding(file.label, "its header, or it is truncated"),
        warnings.catch_warnings(action="ignore"),
        Classic(open(file.descriptor, "rb", closefd=False), mmap=True) as classic,
    ):
        nodes: dict[str, Node] = {"": Group(_attributes(classic))}
        for name, variable in classic.variables.items():
            nodes[_text(name)] = _describe(variable, classic.dimensions)
    return Dataset("netcdf3", nodes)


def _text(name: str) -> str:
    """SciPy decodes names as Latin-1, but they are UTF-8."""
    return name.encode("latin1").decode(errors="surrogateescape")


def _attributes(owner: Any) -> dict[str, Any]:
    attributes = {}
    for name, value in owner._attributes.items():  # SciPy's only list; xarray relies on it too
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        else:
            value = value.astype(value.dtype.newbyteorder("="))
        attributes[_text(name.removeprefix(_MARK))] = value
    return attributes


def _describe(variable: Any, dimensions: dict[str, int | None]) -> ArrayInfo:
    data = whole = variable.data  # a view of the mapped file
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    limits = tuple(dimensions[name] for name in variable.dimensions)
    return ArrayInfo(
        data.shape,
        np.dtype(data.dtype.str),
        tuple(map(_text, variable.dimensions)),
        _attributes(variable),
        limits=limits if None in limits else None,
        # The records of all variables are interleaved.
        origin=(data.ctypes.data - whole.ctypes.data, data.strides[0] if None in limits else 0),
    )


FORMAT = Netcdf3()
