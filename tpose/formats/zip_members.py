"""Reads a member of a zip file with ISA-L, which inflates and sums thrice as fast as zipfile."""

from __future__ import annotations

import struct
import zipfile

from isal import igzip_lib, isal_zlib

from tpose.core.sizes import KIB
from tpose.storage.bytes import Bytes

METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_STEP = 256 * KIB  # stays in the level 2 cache between inflating, summing and copying


def data_offset(file: Bytes, member: zipfile.ZipInfo) -> int:
    """Where a member's data starts. Its local header's extra field is not the central one's."""
    lengths: tuple[int, int] = struct.unpack("<2H", file.read_at(member.header_offset + 26, 4))
    return member.header_offset + 30 + sum(lengths)


class MemberStream:
    """The content of a member with one of `METHODS`. Reading its last byte tests the checksum."""

    def __init__(self, file: Bytes, member: zipfile.ZipInfo) -> None:
        self._member = member
        self._stream = file.stream()
        self._stream.seek(data_offset(file, member))
        self._stored, self._left, self._checksum = member.compress_size, member.file_size, 0
        is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        self._inflater = igzip_lib.IgzipDecompressor() if is_deflated else None

    def readinto(self, memory: memoryview) -> int:
        """As `File.receive`. Any exception means that the member is damaged."""
        wanted, done = min(len(memory), self._left), 0
        while done < wanted:
            data = self._next(min(_STEP, wanted - done))
            memory[done : done + len(data)] = data
            self._checksum, done = isal_zlib.crc32(data, self._checksum), done + len(data)
        self._left -= done
        if not self._left and self._checksum != self._member.CRC:
            raise ValueError("its CRC-32 does not match")
        return done

    def _next(self, most: int) -> bytes:
        inflater = self._inflater
        if inflater and not inflater.needs_input:
            return inflater.decompress(b"", most)
        stored = self._stream.read(min(self._stored, _STEP if inflater else most))
        self._stored -= len(stored)
        data = inflater.decompress(stored, most) if inflater else stored
        if not (stored or data):
            raise ValueError("it breaks off")
        return data
