"""Decompression that stops at a limit, since a few stored bytes can stand for gigabytes.

Codecs are named and configured as in numcodecs. The exact size of the result need not be known.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tpose.core.sizes import KIB, MIB
from tpose.core.symptoms import Symptom

Data = Any  # anything with the buffer protocol, one byte an item

_STREAMED = ("gzip", "zlib", "bz2", "lzma")
COMPRESSORS = (*_STREAMED, "zstd", "blosc", "lz4")

# From RFC 8878, section 3.1.
_ZSTD_MAGIC, _ZSTD_SKIPPABLE = 0xFD2FB528, 0x184D2A50
_ZSTD_RLE_BLOCK, _ZSTD_COMPRESSED_BLOCK = 1, 2
_ZSTD_LARGEST_BLOCK = 128 * KIB

STEP = 256 * KIB
"""So many bytes stay in the level 2 cache between inflating, summing and copying."""


class Inflater:
    """The content of one Deflate stream, in zlib's framing or `bare`, as in a zip file.

    `stored(most)` gives the stream's next bytes. ISA-L does the work, thrice as fast as zlib.
    """

    def __init__(self, stored: Callable[[int], Data], *, bare: bool = False) -> None:
        from isal import igzip_lib

        framing = igzip_lib.DECOMP_DEFLATE if bare else igzip_lib.DECOMP_ZLIB
        self._stored, self._stream = stored, igzip_lib.IgzipDecompressor(framing)

    def read(self, most: int = STEP) -> bytes:
        """Up to `most` bytes. There are none only at the end, where zlib's checksum is tested."""
        stream, most = self._stream, min(most, STEP)
        while not stream.eof:
            is_hungry = stream.needs_input
            given = self._stored(min(most + KIB, STEP)) if is_hungry else b""
            if piece := stream.decompress(given, most):
                return piece
            if is_hungry and not (given or stream.eof):
                raise ValueError("its compressed stream breaks off")
        return b""


def largest_encoding(size: int) -> int:
    """More than any codec makes of `size` bytes, even of random ones."""
    return size + size // 4 + 256 * KIB


def inflate(name: str, settings: Mapping[str, Any], data: Data, limit: int) -> Data:
    """Undo one of `COMPRESSORS`. Raises ValueError rather than produce more than `limit` bytes."""
    too_large = ValueError(f"it holds more than {limit} bytes, which is too much for one chunk")
    if name in _STREAMED:
        result = bytearray()
        for piece in _pieces(name, settings, data):
            if len(result) + len(piece) > limit:
                raise too_large
            result += piece
        return result

    import numcodecs

    codec = numcodecs.get_codec({"id": name})
    if inflated_size(name, settings, data) > limit:
        if name != "zstd" or zstd_size(data)[1]:
            raise too_large
        try:  # the size was only an upper bound, so let the library try within the limit
            return codec.decode(data, np.empty(limit, np.uint8))
        except RuntimeError as error:  # numcodecs also raises if the buffer is not filled
            if not Symptom.BUFFER_NOT_FILLED.shown_by(error):
                raise
    return codec.decode(data)


def inflated_size(name: str, settings: Mapping[str, Any], data: Data) -> int:
    """An upper bound on what `inflate` would return, found without holding the result."""
    if name in _STREAMED:
        return sum(map(len, _pieces(name, settings, data)))
    if name == "zstd":
        return zstd_size(data)[0]
    return blosc_size(data) if name == "blosc" else int(struct.unpack_from("<I", data)[0])


def blosc_size(data: Data) -> int:
    """The decoded size that a Blosc header states."""
    flags, _, decoded, _, encoded = struct.unpack_from("<2B3I", data, 2)
    if encoded > len(data):  # the library trusts the header, and would read past the end
        raise ValueError("its Blosc header does not match its size")
    is_snappy, is_plain_copy = flags >> 5 == 2, flags & 2
    if is_snappy and not is_plain_copy:
        from numcodecs import blosc

        if "snappy" not in blosc.list_compressors():
            raise ImportError("numcodecs was built without Snappy")
    return int(decoded)


def zstd_size(data: Data) -> tuple[int, bool]:
    """The decoded size of all frames, and whether that is exact or only an upper bound.

    A frame that was written as a stream does not state its size, so its blocks are added up.
    """
    view, at, total, exact = memoryview(data), 0, 0, True

    def take(count: int) -> int:
        nonlocal at
        at += count
        if at > len(view):
            raise ValueError("it ends in the middle of a zstd frame")
        return int.from_bytes(view[at - count : at], "little")

    while at < len(view):
        magic = take(4)
        if magic & ~0xF == _ZSTD_SKIPPABLE:
            length = take(4)
            at += length
            continue
        if magic != _ZSTD_MAGIC:
            raise ValueError("it holds something other than zstd frames")
        flags = take(1)
        single_segment = flags >> 5 & 1
        take(1 - single_segment + (0, 1, 2, 4)[flags & 3])  # the window and the dictionary
        width = (single_segment, 2, 4, 8)[flags >> 6]
        stated = take(width) + (256 if width == 2 else 0)
        in_blocks, last = 0, 0
        while not last:
            header = take(3)
            last, kind, length = header & 1, header >> 1 & 3, header >> 3
            in_blocks += _ZSTD_LARGEST_BLOCK if kind == _ZSTD_COMPRESSED_BLOCK else length
            at += 1 if kind == _ZSTD_RLE_BLOCK else length
        take(4 if flags & 4 else 0)  # the checksum
        total += stated if width else in_blocks
        exact = exact and bool(width)
    return total, exact


def _pieces(name: str, settings: Mapping[str, Any], data: Data) -> Iterator[bytes]:
    """The decoded bytes, piece by piece. Members or streams that follow the first are included."""
    if name == "zlib":
        yield from iter(Inflater(io.BytesIO(data).read).read, b"")
        return
    with _opened(name, settings, io.BytesIO(data)) as stream:
        while piece := stream.read(MIB):
            yield piece


def _opened(name: str, settings: Mapping[str, Any], file: io.BytesIO) -> io.BufferedIOBase:
    if name == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=file)
    if name == "bz2":
        import bz2

        return bz2.BZ2File(file)
    import lzma

    container = settings.get("format", lzma.FORMAT_XZ)
    filters = settings.get("filters") if container == lzma.FORMAT_RAW else None
    return lzma.LZMAFile(file, format=container, filters=filters)
