"""Deflates one member of a zip file on every thread.

The array is cut into runs of about a MiB. Each is deflated alone and ends with a flush to a whole
byte, so the runs end to end are one stream. They are finished in any order, and wait in a
temporary file. zlib-ng and ISA-L do the work, since libdeflate cannot flush.
"""

from __future__ import annotations

import math
import zipfile
from contextlib import closing
from typing import IO, Any

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from tpose.arrays.chunked import chunks_in
from tpose.core.access import Access, Workspace, Writer, as_bytes
from tpose.core.box import Array, Box, Shape, corner, part, slab
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB, ceil_div
from tpose.formats.zip_members import MemberWriter
from tpose.storage.files import Appender, File

RUN_BYTES = MIB
"""Deflate looks back 32 KiB, so runs of this size lose little by starting afresh."""

_BYTE_COST, _RUN_COST = 15e-9, 100e-6  # seconds
_USUAL_LEVEL = 6  # NumPy's; a higher one asks for the smallest file
_RAW = -zlib_ng.MAX_WBITS  # no header and no checksum
_LAST_BLOCK = b"\3\0"  # an empty one
_WORDS = 4  # kept of each run: its offset and length in the spool, its checksum and its size


def _runs(info: ArrayInfo) -> tuple[Shape, Shape]:
    """The shape of a run, and how many there are along each axis."""
    shape = slab(info.shape, info.order, max(1, RUN_BYTES // info.dtype.itemsize))
    return shape, tuple(map(ceil_div, info.shape, shape))


def suits(info: ArrayInfo) -> bool:
    """Whether an array is deflated, and has more than one run."""
    return info.compression is not None and info.nbytes > RUN_BYTES


def access(info: ArrayInfo) -> Access:
    """How such an array is written."""
    shape, counts = _runs(info)
    working = 4 * max(RUN_BYTES, info.dtype.itemsize)
    resident = 8 * _WORDS * math.prod(counts) + working
    return Access(info.order, _BYTE_COST, _RUN_COST, shape, working=working, resident=resident)


def _flushed(library: Any, data: memoryview, level: int) -> bytes:
    stream = library.compressobj(level, wbits=_RAW)
    return bytes(stream.compress(data) + stream.flush(library.Z_SYNC_FLUSH))


def _deflated(data: memoryview, level: int) -> bytes:
    """On noisy values, ISA-L is as good as zlib-ng and ten times as fast. A sample tells."""
    if 0 < level <= _USUAL_LEVEL:
        fast, sample = _flushed(isal_zlib, data, 2), data[: ceil_div(len(data), 16)]
        expected = len(_flushed(zlib_ng, sample, level)) * len(data) / len(sample)
        if math.isclose(len(fast), expected, rel_tol=0.02):
            return fast
    return _flushed(zlib_ng, data, level)


class DeflatedMember(Writer):
    """A member that holds `head` and then an array. `spool` is an empty file."""

    def __init__(self, name: str, head: bytes, info: ArrayInfo, spool: File) -> None:
        self._name, self._order, self._spool = name, info.order, Appender(spool)
        level = info.compression.level if info.compression else None
        # At 4, our default, zlib-ng misses repeats that NumPy finds, and is little faster.
        self._level = 5 if level in (None, 4) else level
        self._shape, counts = _runs(info)
        self._places = np.zeros((*counts, _WORDS), np.int64)
        self._head = self._deflate(memoryview(head))

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        for index, piece, _ in chunks_in(box, self._shape):
            values = part(data, piece, corner(box)).transpose(self._order)
            self._places[index] = self._deflate(as_bytes(work.contiguous("runs", values)))

    def _deflate(self, data: memoryview) -> tuple[int, int, int, int]:
        deflated = _deflated(data, self._level)
        return self._spool.append(deflated), len(deflated), zlib_ng.crc32(data), len(data)

    def add_to(self, archive: zipfile.ZipFile, stream: IO[bytes]) -> None:
        """Append the member to `archive`, whose file is `stream`."""
        places = self._places.transpose(*self._order, -1).reshape(-1, _WORDS)
        with closing(MemberWriter(archive, stream, self._name, zipfile.ZIP_DEFLATED)) as member:
            for place in np.vstack([self._head, places]):
                offset, length, checksum, size = place.tolist()
                member.add(self._spool.file.read_at(offset, length), checksum, size)
            member.add(_LAST_BLOCK, 0, 0)
