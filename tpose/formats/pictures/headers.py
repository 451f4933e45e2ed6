"""What the header of a PNG or JPEG file says. Nothing is decoded."""

from __future__ import annotations

import contextlib
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from tpose.core.errors import TposeError
from tpose.storage.bytes import Bytes

_MOST_SEGMENTS = 10_000  # before the pixels
_SEGMENT_BYTES = 1 << 16  # the most that is read of one
_TAIL_BYTES = 80_000  # Pillow writes IDAT chunks of 64 KiB, and libpng of 8 KiB
_PALETTE = 3  # a colour type of PNG
_PNG_SAMPLES = {0: 1, 2: 3, _PALETTE: 3, 4: 2, 6: 4}
_PNG_METADATA = {
    b"eXIf": "EXIF",
    b"pHYs": "resolution",
    b"sCAL": "pixel size",
    b"pCAL": "calibration",
    b"iCCP": "colour profile",
    **dict.fromkeys((b"tEXt", b"zTXt", b"iTXt"), "text"),
}
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_METADATA = {
    b"Exif": "EXIF",
    b"http": "XMP",
    b"ICC_": "colour profile",
    b"MPF\0": "further pictures",
    b"Phot": "IPTC",
}


@dataclass
class PictureHeader:
    """A picture as imagecodecs decodes it."""

    height: int = 0
    width: int = 0
    samples: int = 0
    bits: int = 8
    orientation: int = 1  # EXIF's number, from 1 to 8
    metadata: set[str] = field(default_factory=set)  # the kinds that the file has
    start: int = 0  # where the compressed pixels begin
    palette: bytes = b""  # this and the next for PNG only
    needed: bytes = b""  # the signature, and the chunks before `start` that decoding needs


def png(file: Bytes, *, as_stored: bool) -> PictureHeader:
    """With `as_stored`, a palette is replaced by one in which each index stands for itself."""
    header, offset, chunks = PictureHeader(), 8, dict[bytes, bytes]()
    for _ in range(_MOST_SEGMENTS):
        length, kind = struct.unpack(">I4s", _read(file, offset, 8))
        if kind == b"IDAT":
            break
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"eXIf"):
            chunks[kind] = _read(file, offset + 8, min(length, _SEGMENT_BYTES))
            (checksum,) = struct.unpack(">I", _read(file, offset + 8 + length, 4))
            if length <= _SEGMENT_BYTES and zlib.crc32(kind + chunks[kind]) != checksum:
                raise ValueError(f"the checksum of {kind.decode()} is wrong")
        if kind in _PNG_METADATA:
            header.metadata.add(_PNG_METADATA[kind])
        offset += 12 + length
    if kind != b"IDAT" or b"IHDR" not in chunks:
        raise ValueError("it has no image")
    if (frames := int.from_bytes(chunks.pop(b"acTL", b"")[:4])) > 1:
        raise TposeError(
            f"{file.label} is an animated PNG of {frames} frames, and tpose reads single pictures.",
            "Save its frames as files of their own, as with ffmpeg -i FILE frame%04d.png.",
        )
    header.width, header.height, header.bits, colour = struct.unpack(">IIBB3x", chunks[b"IHDR"])
    header.orientation, header.start = _orientation(chunks.pop(b"eXIf", b"")), offset
    header.metadata.update(_after_pixels(file, offset))
    if colour == _PALETTE:
        header.palette = chunks[b"PLTE"]
    if as_stored and (header.palette or header.bits < 8):
        if chunks.pop(b"tRNS", None):
            header.metadata.add("transparency")
        if header.palette:
            chunks[b"PLTE"] = bytes(number // 3 for number in range(3 << min(header.bits, 8)))
        header.samples = 1
    else:
        header.samples = _PNG_SAMPLES[colour] + (b"tRNS" in chunks and colour <= _PALETTE)
    header.needed = file.read_at(0, 8) + b"".join(
        struct.pack(">I4s", len(data), name) + data + zlib.crc32(name + data).to_bytes(4)
        for name, data in chunks.items()
    )
    return header


def _after_pixels(file: Bytes, offset: int) -> Iterator[str]:
    """The kinds of metadata that follow the pixels, whose first IDAT chunk is at `offset`."""
    # Stepping over each of many IDAT chunks would take a read for each, so the last is sought.
    size = file.size() or 0
    tail = file.read_at(max(offset, size - _TAIL_BYTES), _TAIL_BYTES)
    if (found := tail.rfind(b"IDAT")) >= 4:
        end = found + 4 + int.from_bytes(tail[found - 4 : found])
        if tail[end + 8 : end + 12].isalpha():  # a chunk follows, so the word was no accident
            offset = size - len(tail) + end + 4
    while len(start := file.read_at(offset, 8)) == 8 and start[4:].isalpha():
        if start[4:] in _PNG_METADATA:
            yield _PNG_METADATA[start[4:]]
        offset += 12 + int.from_bytes(start[:4])


def jpeg(file: Bytes) -> PictureHeader:
    """Walk the segments up to the first scan."""
    header, offset = PictureHeader(), 2
    for _ in range(_MOST_SEGMENTS):
        mark, kind, length = struct.unpack(">BBH", _read(file, offset, 4))
        if mark != 0xFF or kind in (0, 0xFF):  # padding, which libjpeg passes over too
            offset += 1
            continue
        if kind == 0xDA:
            header.start = offset
            break
        if kind in _JPEG_FRAMES:
            frame = struct.unpack(">BHHB", _read(file, offset + 4, 6))
            header.bits, header.height, header.width, header.samples = frame
        elif kind == 0xFE:
            header.metadata.add("text")
        elif kind == 0xE0 and _has_density(file.read_at(offset + 4, 12)):
            header.metadata.add("resolution")
        elif kind > 0xE0 and (name := _JPEG_METADATA.get(file.read_at(offset + 4, 4))):
            if name == "EXIF" and name not in header.metadata:
                header.orientation = _orientation(_read(file, offset + 10, max(0, length - 8)))
            header.metadata.add(name)
        offset += 2 + length
    if not header.start:
        raise ValueError("it has no image")
    return header


def _has_density(jfif: bytes) -> bool:
    """Whether a JFIF segment says more than that pixels are square: a unit, or two densities."""
    return jfif.startswith(b"JFIF\0") and (any(jfif[7:8]) or jfif[8:10] != jfif[10:12])


def _read(file: Bytes, offset: int, count: int) -> bytes:
    if len(data := file.read_at(offset, count)) < count:
        raise ValueError("the file ends early")
    return data


def _orientation(exif: bytes) -> int:
    """EXIF is laid out as TIFF is. Viewers show a picture as it is stored if that is damaged."""
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for offset in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, offset)
            if tag == 0x112:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, offset + 8)
                return int(value) if 1 <= value <= 8 else 1
    return 1
