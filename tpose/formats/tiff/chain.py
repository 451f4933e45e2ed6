"""Checks the chain of image file directories (IFDs), one for each page, before tifffile reads it.

tifffile takes a chain that leads out of the file for a shorter one, passes over a tag that it
cannot read, and follows a long cycle for ever. The first two would turn a damaged file into
another array, so the chain is walked here first.
"""

from __future__ import annotations

import struct

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.storage.files import File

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
_HEADER_BYTES = 8


@frozen
class Chain:
    """The size of a file's index."""

    pages: int
    segments: int  # strips or tiles of the first page


def damaged(label: str, cause: str) -> TposeError:
    """The error for a file that holds less than its headers claim."""
    return TposeError(f"{label} is truncated or damaged: {cause}.", "Fetch it or save it again.")


def walk(file: File) -> Chain:
    """Count the pages, and refuse a chain that does not end inside the file."""
    size, start = file.size() or 0, file.read_at(0, 16)
    order = ">" if start.startswith(b"MM") else "<"
    is_big = b"+" in start[2:4]
    count = struct.Struct(order + ("Q" if is_big else "H"))
    pointer = struct.Struct(order + ("Q" if is_big else "I"))
    entry = struct.Struct(order + ("HHQQ" if is_big else "HHII"))
    if len(start) < 2 * pointer.size:
        raise damaged(file.label, "it ends within its header")
    (offset,) = pointer.unpack_from(start, pointer.size)
    pages, segments, landmark = 0, 0, None
    while offset:
        data = file.read_at(offset, 1024) if offset < size else b""
        tags = count.unpack_from(data)[0] if len(data) >= count.size else 0
        end = count.size + tags * entry.size
        if not 0 < tags <= _MOST_TAGS or offset + end + pointer.size > size:
            cause = f"page {pages} should start at byte {offset} of {size}, and is not there"
            raise damaged(file.label, cause)
        if len(data) < end + pointer.size:
            data = file.read_at(offset, end + pointer.size)
        if not pages:
            for code, kind, items, place in entry.iter_unpack(data[count.size : end]):
                nbytes = items * _TYPE_SIZES.get(kind, 0)
                is_inside = nbytes <= pointer.size or _HEADER_BYTES <= place <= size - nbytes
                if code in _NEEDED and not (is_inside and kind in _TYPE_SIZES):
                    raise damaged(file.label, f"its tag {_NEEDED[code]} cannot be read")
                segments = items if code in _SEGMENT_OFFSETS else segments
        pages += 1
        if pages.bit_count() == 1:  # Brent's way to find a cycle in constant memory
            landmark = offset
        (offset,) = pointer.unpack_from(data, end)
        if offset == landmark:
            raise damaged(file.label, "its pages form a cycle")
    if not pages:
        raise damaged(file.label, "it has no pages")
    return Chain(pages, segments)
