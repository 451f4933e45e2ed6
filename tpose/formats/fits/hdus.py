"""Finds the HDUs of a file, and checks each header against the file's length.

astropy parses the headers. The walk from one to the next is ours, because astropy's takes a cut
file for a shorter one, and reads a header that has lost its END card to the end of the file.
"""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from astropy.io import fits

from tpose.arrays.gzipped import Inflater
from tpose.core.errors import TposeError, UsageError, damaged
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK
from tpose.formats.base import Reading
from tpose.formats.probes import GZIP
from tpose.formats.volume import (
    check_header_limit,
    check_header_size,
    damaged_header,
    lacking_memory,
)
from tpose.storage.bytes import Bytes
from tpose.storage.files import spool

BLOCK = 2880
TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}  # by BITPIX

_CARD = 80
_PRINTABLE = bytes(byte if 32 <= byte < 127 else ord("?" if byte else " ") for byte in range(256))
_USABLE_NAME = re.compile(r"(?![0-9]+\Z)\w[\w.+ -]*")
_DEFAULT_NAMES = ("PRIMARY", "COMPRESSED_IMAGE")
_COUNTS = {"NAXIS": MAX_RANK, "ZNAXIS": MAX_RANK, "TFIELDS": 999}  # astropy loops over these
_PARSED = 4  # parsed cards take this many times the memory that other formats' headers do


@frozen
class Hdu:
    """One header with its data."""

    number: int
    header: Any
    start: int  # of the header
    offset: int  # of the data
    nbytes: int  # of the data, without padding

    @property
    def end(self) -> int:
        """Where the next HDU starts."""
        return self.offset + padded(self.nbytes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes in NumPy's order, so NAXIS1 comes last."""
        return tuple(self.header[f"NAXIS{j}"] for j in range(self.header["NAXIS"], 0, -1))

    @property
    def kind(self) -> str:
        """One of "image", "compressed", "groups" and "table"."""
        if not self.number:
            return "groups" if _has_groups(self.header) else "image"
        extension = str(value_of(self.header, "XTENSION")).strip()
        if extension in ("IMAGE", "IUEIMAGE"):
            return "image"
        return "compressed" if value_of(self.header, "ZIMAGE") is True else "table"

    @property
    def extname(self) -> str:
        """The value of EXTNAME, or "" if the header has none."""
        return str(value_of(self.header, "EXTNAME") or "").strip()


def value_of(header: Any, key: str) -> Any:
    """A card's value, or None if the header lacks it or it cannot be parsed."""
    try:
        return header.get(key)
    except fits.VerifyError:
        return None


def padded(nbytes: int) -> int:
    """Headers and data each fill whole blocks."""
    return nbytes + -nbytes % BLOCK


class Hdus:
    """An open FITS file. A gzipped one is inflated to a temporary file, which becomes `file`."""

    def __init__(self, file: Bytes, reading: Reading) -> None:
        self.stored = self.file = file
        if file.read_at(0, len(GZIP)) == GZIP:
            self.file = spool(Inflater(file).receive, reading.scratch, file.label)
        if self.file.read_at(0, 6) != b"SIMPLE":
            raise TposeError(f"{file.label} is not a FITS file.", "Choose another target.")
        self._reading, self._size = reading, self.file.size() or 0
        self.all: list[Hdu] = []
        header_bytes = 0
        with warnings.catch_warnings(action="ignore"):
            # Headers beyond the cap are only counted, so that the refusal can say what all need.
            for hdu in self._walk():
                header_bytes += hdu.offset - hdu.start
                check_header_limit(file.label, header_bytes)
                if not lacking_memory(header_bytes, reading, _PARSED):
                    self.all.append(hdu)
        check_header_size(file.label, header_bytes, reading, _PARSED)
        position, size = self.all[-1].end, self._size
        has_rest = any(self.file.read_at(position, BLOCK).strip(b"\0 "))
        self.spare_bytes = size - position if has_rest else 0

    def names(self) -> list[str]:
        """Each HDU's EXTNAME where no other HDU has the same; otherwise its number."""
        counts = Counter(hdu.extname.upper() for hdu in self.all)
        counts.update(dict.fromkeys(_DEFAULT_NAMES, 2))
        return [
            hdu.extname
            if counts[hdu.extname.upper()] == 1 and _USABLE_NAME.fullmatch(hdu.extname)
            else str(hdu.number)
            for hdu in self.all
        ]

    def find(self, name: str) -> int | None:
        """The number of the HDU that `3`, `SCI` or `SCI,2` stands for, in any letter case."""
        if re.fullmatch("[0-9]{1,9}", name):
            return int(name) if int(name) < len(self.all) else None
        wanted = re.sub(r"\s*,\s*", ",", name.strip().upper())
        found = {
            hdu.number: f"{hdu.extname},{value_of(hdu.header, 'EXTVER') or 1}" for hdu in self.all
        }
        found = {
            number: full
            for number, full in found.items()
            if wanted in (full.upper(), self.all[number].extname.upper())
        }
        if len(found) > 1:
            number, full = next(iter(found.items()))
            raise UsageError(
                f"{self.file.label} has {len(found)} HDUs named {name}: "
                f"{', '.join(map(str, list(found)[:12]))}.",
                f"Choose one by number or version, as in :{number} or :{full}.",
            )
        return next(iter(found), 0 if wanted == "PRIMARY" else None)

    def place_for(self, name: str) -> int:
        """The number of the HDU that an array of this name replaces, or else of a new last one."""
        number = self.find(name)
        if number is None and name.isdecimal() and name != str(len(self.all)):
            raise UsageError(
                f"{self.file.label} has no HDU {name}.",
                f"The next one is {len(self.all)}; or give a name, as in :SCI.",
            )
        return len(self.all) if number is None else number

    def close(self) -> None:
        """Release the file and its copy."""
        self.file.close()
        self.stored.close()

    def _walk(self) -> Iterator[Hdu]:
        hdu = self._hdu_at(0, 0)
        yield hdu
        while b"XTENSION".startswith(self.file.read_at(hdu.end, 8) or b"?"):
            hdu = self._hdu_at(hdu.end, hdu.number + 1)
            yield hdu

    def _hdu_at(self, start: int, number: int) -> Hdu:
        label, size, length = self.file.label, self._size, self._header_length(start, number)
        check_header_size(label, padded(length), self._reading, _PARSED)
        text = self.file.read_at(start, length).translate(_PRINTABLE).decode()
        try:
            header = fits.Header.fromstring(text)
            nbytes = _data_bytes(header)
        except (ValueError, KeyError, fits.VerifyError) as error:
            reason = f"in HDU {number}, {error.args[0]}".rstrip(".")
            raise damaged_header(label, "FITS", reason) from None
        offset = start + padded(length)
        if nbytes and offset + nbytes > size:
            raise damaged(
                f"{label} is truncated: HDU {number} needs {nbytes} bytes of data, and it has "
                f"{max(0, size - offset)}."
            )
        return Hdu(number, header, start, offset, nbytes)

    def _header_length(self, start: int, number: int) -> int:
        """The bytes of the cards up to and including END."""
        label, length = self.file.label, 0
        while block := self.file.read_at(start + length, BLOCK):
            check_header_limit(label, length + BLOCK)
            for at in range(0, len(block), _CARD):
                keyword = block[at : at + 8].translate(_PRINTABLE)
                if keyword == b"END     ":
                    return length + at + _CARD
                is_next_header = keyword == b"XTENSION" and length and not at
                if is_next_header or keyword.count(b"?") > 3 or block[at : at + 1] == b"\0":
                    raise damaged_header(label, "FITS", f"HDU {number} has no END card")
            length += len(block)
        raise damaged(
            f"{label} is truncated or damaged: the header of HDU {number} has no END card."
        )


def _has_groups(header: Any) -> bool:
    return value_of(header, "GROUPS") is True and value_of(header, "NAXIS1") == 0


def _data_bytes(header: Any) -> int:
    def count(key: str, default: int | None = None) -> int:
        value = header[key] if default is None else header.get(key, default)
        if type(value) is not int or value < 0:
            raise ValueError(f"{key} is {value!r}")
        return value

    if type(header["BITPIX"]) is not int or header["BITPIX"] not in TYPES:
        raise ValueError(f"BITPIX is {header['BITPIX']!r}")
    for key, most in _COUNTS.items():
        if count(key, 0) > most:
            raise ValueError(f"{key} is {header[key]}")
    rank = count("NAXIS")
    lengths = [count(f"NAXIS{j}") for j in range(1, rank + 1)][_has_groups(header) :]
    if math.prod(filter(None, lengths)) >= 2**60:
        raise ValueError("its axes are too long")
    items = math.prod(lengths) if rank else 0
    if "XTENSION" in header or _has_groups(header):
        items = (count("GCOUNT", 1) or 1) * (count("PCOUNT", 0) + items)
    return int(abs(header["BITPIX"]) // 8 * items)
