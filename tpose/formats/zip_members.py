"""Reads and writes members of a zip file. ISA-L and zlib-ng are thrice as fast as zipfile."""

from __future__ import annotations

import zipfile
from typing import IO

from isal import isal_zlib
from zlib_ng import zlib_ng

from tpose.formats.zips import data_offset
from tpose.storage.bytes import Bytes
from tpose.storage.inflation import STEP, Inflater

METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED


class MemberStream:
    """The content of a member with one of `METHODS`. Reading its last byte tests the checksum."""

    def __init__(self, file: Bytes, member: zipfile.ZipInfo) -> None:
        self._member = member
        self._stream = file.stream()
        self._stream.seek(data_offset(file, member))
        self._stored, self._left, self._checksum = member.compress_size, member.file_size, 0
        is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        self._inflater = Inflater(self._take, bare=True) if is_deflated else None

    def readinto(self, memory: memoryview) -> int:
        """As `File.receive`. Any exception means that the member is damaged."""
        wanted, done = min(len(memory), self._left), 0
        while done < wanted:
            data = self._next(memory[done : min(done + STEP, wanted)])
            self._checksum, done = isal_zlib.crc32(data, self._checksum), done + len(data)
        self._left -= done
        if not self._left and self._checksum != self._member.CRC:
            raise ValueError("its CRC-32 does not match")
        return done

    def _next(self, room: memoryview) -> memoryview:
        """Fill the start of `room`, and return that part."""
        if self._inflater:
            data = self._inflater.read(len(room))
            room[: (count := len(data))] = data
        else:
            self._stored -= (count := self._stream.readinto(room[: self._stored]))
        if not count:
            raise ValueError("it breaks off")
        return room[:count]

    def _take(self, most: int) -> bytes:
        data = self._stream.read(min(most, self._stored))
        self._stored -= len(data)
        return data


class MemberWriter:
    """A new member of `archive`, whose file is `stream`.

    zipfile takes neither deflated bytes nor a checksum. So the bytes go past it into the file, and
    the entry is corrected at the end.
    """

    def __init__(self, archive: zipfile.ZipFile, stream: IO[bytes], name: str, method: int) -> None:
        self._entry, self._stream, self._method = zipfile.ZipInfo(name), stream, method
        self._member = archive.open(self._entry, "w", force_zip64=True)
        self._checksum = self._size = self._stored = 0

    def write(self, content: memoryview) -> None:
        """Add bytes to a member that is not deflated."""
        self.add(content, zlib_ng.crc32(content), len(content))

    def add(self, stored: bytes | memoryview, checksum: int, size: int) -> None:
        """Add bytes as they are stored. `checksum` and `size` are those of their content."""
        self._stored += self._stream.write(stored)
        self._checksum = zlib_ng.crc32_combine(self._checksum, checksum, size)
        self._size += size

    def close(self) -> None:
        """End the member, unless it has ended."""
        if self._member.closed:
            return
        self._member.close()
        entry, end = self._entry, self._stream.tell()
        entry.compress_type, entry.CRC = self._method, self._checksum
        entry.file_size, entry.compress_size = self._size, self._stored
        self._stream.seek(entry.header_offset)
        self._stream.write(entry.FileHeader(zip64=True))
        self._stream.seek(end)
