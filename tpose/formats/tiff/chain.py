"""Checks the chain of image file directories (IFDs), one for each page, before tifffile reads it.

tifffile takes a chain that leads out of the file for a shorter one, passes over a tag that it
cannot read, and follows a long cycle for ever. The first two would turn a damaged file into
another array, so the chain is walked here first.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.storage.bytes import Bytes

PAGES = "pages"
"""`in.tif:pages` is the file's own pages as one stack, whatever its description makes of them."""

_MOST_TAGS = 4096  # in one IFD, as in tifffile
_SEGMENT_OFFSETS = (273, 324)  # StripOffsets and TileOffsets
# Without one of these tags, the file would be read as another array.
_NEEDED = {
    258: "BitsPerSample", 259: "Compression", 266: "FillOrder", 270: "ImageDescription",
    273: "StripOffsets", 277: "SamplesPerPixel", 279: "StripByteCounts",
    284: "PlanarConfiguration", 317: "Predictor", 324: "TileOffsets", 325: "TileByteCounts",
    339: "SampleFormat", 347: "JPEGTables",
}  # fmt: skip
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 6: 1, 7: 1, 8: 2, 9: 4, 13: 4, 16: 8, 17: 8, 18: 8}
_OF_LAYOUT = {256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 322, 323, 339}
HEADER_BYTES = 8


@frozen
class Chain:
    """The size of a file's index."""

    pages: int
    segments: int  # strips or tiles of the first page


def damaged(label: str, cause: str) -> TposeError:
    """The error for a file that holds less than its headers claim."""
    return TposeError(f"{label} is truncated or damaged: {cause}.", "Fetch it or save it again.")


class _Directories:
    """The IFDs of a file. A chain that does not end inside the file is refused."""

    def __init__(self, file: Bytes) -> None:
        self._file, self.size, start = file, file.size() or 0, file.read_at(0, 16)
        order = ">" if start.startswith(b"MM") else "<"
        is_big = b"+" in start[2:4]
        self._count = struct.Struct(order + ("Q" if is_big else "H"))
        self.pointer = struct.Struct(order + ("Q" if is_big else "I"))
        self.entry = struct.Struct(order + ("HHQQ" if is_big else "HHII"))
        if len(start) < 2 * self.pointer.size:
            raise damaged(file.label, "it ends within its header")
        (self._first,) = self.pointer.unpack_from(start, self.pointer.size)

    def __iter__(self) -> Iterator[bytes]:
        """The entries of each IFD: a tag's code, type, count, and value or the value's place."""
        file, size, count, pointer = self._file, self.size, self._count, self.pointer
        offset, pages, landmark = self._first, 0, None
        while offset:
            data = file.read_at(offset, 1024) if offset < size else b""
            tags = count.unpack_from(data)[0] if len(data) >= count.size else 0
            end = count.size + tags * self.entry.size
            if not 0 < tags <= _MOST_TAGS or offset + end + pointer.size > size:
                cause = f"page {pages} should start at byte {offset} of {size}, and is not there"
                raise damaged(file.label, cause)
            if len(data) < end + pointer.size:
                data = file.read_at(offset, end + pointer.size)
            yield data[count.size : end]
            pages += 1
            if pages.bit_count() == 1:  # Brent's way to find a cycle in constant memory
                landmark = offset
            (offset,) = pointer.unpack_from(data, end)
            if offset == landmark:
                raise damaged(file.label, "its pages form a cycle")


def walk(file: Bytes) -> Chain:
    """Count the pages, and check the tags of the first."""
    ifds, segments = _Directories(file), 0
    pages = iter(ifds)
    if (first := next(pages, None)) is None:
        raise damaged(file.label, "it has no pages")
    for code, kind, items, place in ifds.entry.iter_unpack(first):
        nbytes = items * _TYPE_SIZES.get(kind, 0)
        is_inside = nbytes <= ifds.pointer.size or HEADER_BYTES <= place <= ifds.size - nbytes
        if code in _NEEDED and not (is_inside and kind in _TYPE_SIZES):
            raise damaged(file.label, f"its tag {_NEEDED[code]} cannot be read")
        segments = items if code in _SEGMENT_OFFSETS else segments
    return Chain(1 + sum(1 for _ in pages), segments)


def are_alike(file: Bytes) -> bool:
    """Whether all pages have one shape, type and codec. tifffile asks only four of them."""
    ifds = _Directories(file)

    def layout(entries: bytes) -> list[tuple[int, int | bytes]]:
        found: list[tuple[int, int | bytes]] = []
        for code, kind, items, value in ifds.entry.iter_unpack(entries):
            if code in _OF_LAYOUT:
                is_inline = items * _TYPE_SIZES.get(kind, 0) <= ifds.pointer.size
                found.append((code, value if is_inline else file.read_at(min(value, ifds.size), 2)))
        return found

    layouts = map(layout, ifds)
    first = next(layouts)
    return all(each == first for each in layouts)
