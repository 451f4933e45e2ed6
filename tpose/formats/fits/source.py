"""A FITS file as a dataset: an image is an array, an HDU without data a group, a table an extra."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpose.arrays.contiguous import FileReader
from tpose.arrays.mapped import mapped
from tpose.arrays.steps.signs import SignFlip
from tpose.core.access import LazyArray
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, leaf
from tpose.formats.base import Located, Reading, Source, missing_array, own_footprints
from tpose.formats.file_source import ByteRun
from tpose.formats.fits.cards import attributes
from tpose.formats.fits.hdus import TYPES, Hdu, Hdus, value_of
from tpose.formats.fits.signs import OFFSET_TYPES, sign_offset
from tpose.formats.fits.tables import ParsedHdu
from tpose.formats.fits.tiles import TiledImages
from tpose.formats.volume import damaged_header
from tpose.metadata.fits.tables import KIND
from tpose.metadata.fits.wcs import Wcs, numeric
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location


@frozen
class FromHdu(ParsedHdu):
    """The HDU that a node was read from."""

    hdu: Hdu
    file: Bytes
    cards: tuple[Any, ...] = ()  # for a compressed image, those of the image and not of its table

    def content(self, most: int) -> bytes | None:
        length = self.hdu.end - self.hdu.start
        return None if length > most else self.file.read_at(self.hdu.start, length).ljust(length)


class OpenFits:
    """`file.fits:NAME` is an HDU's number, its EXTNAME, or its EXTNAME and EXTVER as in `SCI,2`."""

    def __init__(self, location: Location, file: Bytes, reading: Reading) -> None:
        self.location, self._hdus = location, Hdus(file, reading)
        self._tiled = TiledImages(self._hdus.file)
        try:
            self.dataset = Dataset("fits", self._nodes())
            if reading.own_arrays:  # the job knows its arrays by the names that it gave them
                names = [leaf(location.name)] if location.name else reading.own_arrays
                arrays = zip(names, self.dataset.arrays.values(), strict=True)
                self.dataset = Dataset("fits", dict(arrays))
        except BaseException:
            self._close()
            raise

    def source(self) -> Source:
        """The open file as a `Source`."""
        return Source(
            self.location,
            self.dataset,
            array=self._lazy_array,
            footprints=lambda: own_footprints(self.location, self.dataset),
            fingerprint=self._fingerprint,
            close=self._close,
            warnings=self._warnings(),
            located=self._located,
            stored_bytes=self._stored_bytes,
        )

    def _nodes(self) -> dict[str, Node]:
        pairs, wanted = (
            list(zip(self._hdus.names(), self._hdus.all, strict=True)),
            self.location.name,
        )
        if wanted is not None and (number := self._hdus.find(wanted)) is not None:
            name, hdu = pairs[number]
            if isinstance(node := self._node(hdu), ArrayInfo):
                return {name: node}
        nodes: dict[str, Node] = {"": Group()}
        for name, hdu in pairs:
            node = self._node(hdu)
            nodes["" if isinstance(node, Group) and not hdu.number else name] = node
        arrays = [name for name, node in nodes.items() if isinstance(node, ArrayInfo)]
        if not arrays:
            extras = [f"{n.kind} {name}" for name, n in nodes.items() if isinstance(n, Extra)]
            raise TposeError(
                f"{self._hdus.file.label} holds no image, only {listing(extras) or 'headers'}.",
                "Read it with astropy.io.fits, and save the array that you need as an image.",
            )
        if wanted is not None:
            raise missing_array(self.location, arrays)
        return nodes

    def _node(self, hdu: Hdu) -> Node:
        details = FromHdu(hdu, self._hdus.file)
        if hdu.kind in ("table", "groups"):
            return Extra(KIND if hdu.kind == "table" else "random groups", details)
        if hdu.kind == "compressed":
            self._check_quantization(hdu)
        header = self._tiled.header(hdu) if hdu.kind == "compressed" else hdu.header
        details = replace(details, cards=tuple(header.cards))
        attrs, shape = attributes(details.cards), replace(hdu, header=header).shape
        if not shape or 0 in shape:
            return Group(attrs, details)
        self._check_numbers(hdu, is_float=header["BITPIX"] < 0)
        dtype, packing = _item_type(header)
        if hdu.kind == "compressed":  # astropy decodes tiles to the machine's byte order
            dtype = dtype.newbyteorder("=")
        names = Wcs(attrs, len(shape)).names()
        return ArrayInfo(shape, dtype, names, attrs | packing, details=details)

    def _check_numbers(self, hdu: Hdu, *, is_float: bool) -> None:
        """Refuse keywords that decide the values and are no numbers. Floats have no BLANK."""
        for key in ("BSCALE", "BZERO") if is_float else ("BSCALE", "BZERO", "BLANK"):
            value = value_of(hdu.header, key)
            is_number = type(value) in (int, float) and math.isfinite(value)
            if key in hdu.header and not (is_number and (key != "BLANK" or value % 1 == 0)):
                kind = "an integer" if key == "BLANK" else "a number"
                reason = f"in HDU {hdu.number}, {key} is not {kind}"
                raise damaged_header(self._hdus.file.label, "FITS", reason)

    def _check_quantization(self, hdu: Hdu) -> None:
        """Without a scale or a zero, astropy gives the integers that floats were rounded to."""
        columns = (value_of(hdu.header, key) for key in hdu.header if key.startswith("TTYPE"))
        known = set(columns)  # astropy passes over keywords of these names
        missing = [key for key in ("ZSCALE", "ZZERO") if key not in known]
        # Only the GZIP algorithms can hold floats as they are.
        is_lossless = str(value_of(hdu.header, "ZCMPTYPE")).startswith(("GZIP", "NOCOMPRESS"))
        has_others = any(value_of(hdu.header, f"TFORM{n}") in ("1D", "D") for n in range(2, 7))
        is_quantized = len(missing) == 1 or has_others or not is_lossless
        if missing and is_quantized and numeric(value_of(hdu.header, "ZBITPIX"), 0) < 0:
            if all(key in hdu.header for key in missing):
                raise TposeError(
                    f"HDU {hdu.number} of {self._hdus.file.label} has {listing(missing)} as a "
                    "keyword, and tpose reads the scale of compressed floats only from a column.",
                    "Decompress the file with funpack first.",
                )
            reason = f"HDU {hdu.number} has quantized floats, and no {' or '.join(missing)}"
            raise damaged_header(self._hdus.file.label, "FITS", reason)

    def _warnings(self) -> list[str]:
        if not self._hdus.spare_bytes or self.location.name is not None:
            return []
        spare = self._hdus.spare_bytes
        return [
            f"{self._hdus.stored.label} ends with {spare} bytes that are no HDU; they are left out."
        ]

    def _lazy_array(self, name: str) -> LazyArray:
        info = self.dataset.arrays[name]
        hdu = FromHdu.of(info).hdu
        if hdu.kind == "compressed":
            reader = self._tiled.reader(hdu, info)
        else:
            reader = FileReader(self._hdus.file, hdu.offset, info)
        return mapped(reader, SignFlip(info.dtype)) if sign_offset(info.dtype) else reader

    def _located(self, name: str) -> Located | None:
        info = self.dataset.arrays[name]
        hdu, is_direct = FromHdu.of(info).hdu, self._hdus.file is self._hdus.stored
        is_bare = hdu.kind == "image" and not sign_offset(info.dtype)
        return ByteRun(hdu.offset) if is_direct and is_bare else None

    def _stored_bytes(self, name: str) -> int:
        return FromHdu.of(self.dataset.arrays[name]).hdu.nbytes

    def _fingerprint(self) -> str:
        return self._hdus.stored.fingerprint()

    def _close(self) -> None:
        self._tiled.close()
        self._hdus.close()


def _item_type(header: Any) -> tuple[np.dtype[Any], dict[str, Any]]:
    """The type of the items, and the CF attributes that say how they are packed."""
    dtype = np.dtype(TYPES[header["BITPIX"]])
    scale, zero = numeric(value_of(header, "BSCALE"), 1), numeric(value_of(header, "BZERO"), 0)
    blank, packing = value_of(header, "BLANK"), dict[str, Any]()
    has_blank = dtype.kind != "f" and blank is not None
    has_blank = has_blank and np.iinfo(dtype).min <= blank <= np.iinfo(dtype).max
    if scale == 1 and dtype in OFFSET_TYPES and zero == sign_offset(OFFSET_TYPES[dtype]):
        dtype = OFFSET_TYPES[dtype]
    elif (scale, zero) != (1, 0):
        packing = {"scale_factor": scale, "add_offset": zero}
    if has_blank:
        packing["_FillValue"] = dtype.type(int(blank) + sign_offset(dtype))
    return dtype, packing
