"""Writes the HDUs of a FITS target: in place, or in order if the file is gzipped."""

from __future__ import annotations

from typing import Any

from astropy.io import fits

from tpose.arrays.contiguous import FileWriter, StreamWriter
from tpose.arrays.gzipped import Deflater
from tpose.arrays.mapped_writer import MappedWriter
from tpose.arrays.steps.signs import SignFlip
from tpose.core.access import Writer
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Extra, Node
from tpose.core.quantity import SCALING
from tpose.core.sizes import MIB
from tpose.formats.base import Reading, Sink
from tpose.formats.fits.adapt import Cards
from tpose.formats.fits.hdus import BLOCK, Hdu, Hdus, padded
from tpose.formats.fits.signs import sign_offset
from tpose.formats.fits.source import FromHdu
from tpose.formats.fits.tables import NewTable
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File


@frozen
class _Copy:
    """An HDU of another file, which is copied byte for byte, checksums and all."""

    file: Bytes
    hdu: Hdu


@frozen
class _Values:
    """The place of an array's values."""

    name: str
    nbytes: int


_Part = bytes | _Copy | _Values


class FitsSink(Sink):
    """The file is a row of parts. Unless it is gzipped, all but the values is written first."""

    def __init__(self, place: Place, dataset: Dataset) -> None:
        assert place.file is not None
        self._file, self._arrays, self._position = place.file, dataset.arrays, 0
        self._old: Hdus | None = None
        if place.existing_container is None:
            parts = _new_parts(dataset)
        else:
            self._old = Hdus(File.open(place.existing_container), Reading())
            parts = _added_parts(dataset, self._old)
        self._parts = iter(parts)
        compression = next(iter(self._arrays.values())).compression
        self._deflater = Deflater(self._file, compression.level) if compression else None
        self._offsets: dict[str, int] = {}
        if not compression:
            self._file.reserve(sum(map(_length, parts)))
            while values := self._write_until_values():
                self._offsets[values.name] = self._position
                self._position += values.nbytes

    def writer(self, name: str) -> Writer:
        info = self._arrays[name]
        if self._deflater:
            values = self._write_until_values()
            assert values and values.name == name
            stored: Writer = StreamWriter(self._deflater.send, info, b"")
        else:
            stored = FileWriter(self._file, self._offsets[name], info)
        if not sign_offset(dtype := info.dtype):
            return stored
        return MappedWriter(stored, info.order, None, SignFlip(dtype), dtype, dtype, info.order)

    def finish(self) -> None:
        if self._deflater:
            self._write_until_values()
            self._deflater.finish()

    def close(self) -> None:
        if self._old:
            self._old.close()

    def _write_until_values(self) -> _Values | None:
        for part in self._parts:
            if isinstance(part, _Values):
                return part
            if isinstance(part, bytes):
                self._send(part)
                continue
            for done, data in part.file.pieces(part.hdu.start, _length(part)):
                # The last HDU of a file may lack its padding.
                self._send(data.ljust(min(MIB, _length(part) - done), b"\0"))
        return None

    def _send(self, data: bytes) -> None:
        if self._deflater:
            self._deflater.send(data)
        else:
            self._file.write_at(self._position, data)
        self._position += len(data)


def _length(part: _Part) -> int:
    if isinstance(part, _Copy):
        return part.hdu.end - part.hdu.start
    return len(part) if isinstance(part, bytes) else part.nbytes


def _new_parts(dataset: Dataset) -> list[_Part]:
    return [
        part
        for number, (name, node) in enumerate(dataset.nodes.items())
        for part in _parts(name, node, is_primary=not number)
    ]


def _added_parts(dataset: Dataset, old: Hdus) -> list[_Part]:
    """The HDUs of an existing file, with the one array in place of its namesake or after all."""
    ((name, info),) = dataset.arrays.items()
    number = old.place_for(name)
    copies = [_Copy(old.file, hdu) for hdu in old.all]
    return [*copies[:number], *_parts(name, info, is_primary=not number), *copies[number + 1 :]]


def _parts(name: str, node: Node, *, is_primary: bool) -> list[_Part]:
    if table := NewTable.find(node):
        return [table.bytes]
    if isinstance(node, Extra):
        details = FromHdu.of(node)
        return [_Copy(details.file, details.hdu)]
    info = node if isinstance(node, ArrayInfo) else None
    cards = [fits.Card(*pair).image for pair in _structure(info, is_primary=is_primary).items()]
    text = "".join([*cards, *Cards.of(node).images, "END"])
    header = text.ljust(padded(len(text))).encode("ascii")
    if info is None:
        return [header]
    return [header, _Values(name, info.nbytes), bytes(-info.nbytes % BLOCK)]


def _structure(info: ArrayInfo | None, *, is_primary: bool) -> dict[str, Any]:
    """The cards that say how the data is stored, in the order that the standard demands."""
    cards: dict[str, Any] = {"SIMPLE": True} if is_primary else {"XTENSION": "IMAGE"}
    bits = 8 * info.dtype.itemsize * (-1 if info.dtype.kind == "f" else 1) if info else 8
    shape = info.shape if info else ()
    cards |= {"BITPIX": bits, "NAXIS": len(shape)}
    cards |= {f"NAXIS{j}": length for j, length in enumerate(reversed(shape), 1)}
    cards |= {"EXTEND": True} if is_primary else {"PCOUNT": 0, "GCOUNT": 1}
    if info is None:
        return cards
    offset = sign_offset(info.dtype)
    if offset:
        cards |= {"BSCALE": 1, "BZERO": offset}
    elif info.attrs.keys() & set(SCALING):
        cards["BSCALE"] = info.attrs.get("scale_factor", 1)
        cards["BZERO"] = info.attrs.get("add_offset", 0)
    if "_FillValue" in info.attrs:
        cards["BLANK"] = info.attrs["_FillValue"] - offset
    return cards
