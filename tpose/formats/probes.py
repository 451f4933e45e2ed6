"""Recognises formats by a file's first bytes, without importing their libraries."""

from __future__ import annotations

import contextlib
import math
import os
import re
import struct
import zlib
from collections.abc import Callable
from functools import cached_property

from tpose.storage.bytes import Bytes
from tpose.storage.locations import STORE_DOCUMENTS

GZIP = b"\x1f\x8b\x08"  # the magic number, and the method deflate
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SAMPLE_BYTES = 4096
_MRC_ITEM_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 6: 2, 12: 2}  # by mode


class Sample:
    """What a probe may look at: a regular file that is not empty."""

    def __init__(self, file: Bytes, size: int) -> None:
        self.file, self.size = file, size
        self.start = file.read_at(file.start(), _SAMPLE_BYTES)

    @cached_property
    def content(self) -> bytes:
        """The first bytes, inflated if the file is gzipped."""
        if not self.start.startswith(GZIP):
            return self.start
        # In small steps, so that what precedes any damage still shows the format.
        stream, rest, content = zlib.decompressobj(zlib.MAX_WBITS | 16), self.start, b""
        with contextlib.suppress(zlib.error):
            while len(content) < _SAMPLE_BYTES and (piece := stream.decompress(rest, 64)):
                content, rest = content + piece, stream.unconsumed_tail
        return content


Probe = Callable[[Sample], bool]


def starts_with(*signatures: bytes) -> Probe:
    """The probe of a format whose files begin with one of these signatures."""
    return lambda sample: sample.start.startswith(signatures)


def is_hdf5(sample: Sample) -> bool:
    """HDF5 begins at 0 or, after a user block, at 512 times a power of two."""
    if sample.start.startswith(_HDF5):
        return True
    offsets = [1 << bit for bit in range(9, sample.size.bit_length())]
    sample.file.prefetch(offsets, len(_HDF5))
    return any(sample.file.read_at(offset, len(_HDF5)) == _HDF5 for offset in offsets)


def is_store(path: str) -> bool:
    """Whether a local folder is one source, a Zarr store, and not a folder of sources."""
    return any(os.path.isfile(os.path.join(path, n)) for n in STORE_DOCUMENTS)


def is_zip(sample: Sample) -> bool:
    """A zip file begins with its first member or, if it has none, with its directory's end."""
    return sample.start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_pytorch(sample: Sample) -> bool:
    """A zip file with `data.pkl` in its one folder. A `.npz` file is told by its first name."""
    first = sample.start[30 : 30 + int.from_bytes(sample.start[26:28], "little")]
    if not is_zip(sample) or b"/" not in first or first.endswith(b".npy"):
        return False
    from tpose.formats.zips import open_zip, pickle_member

    with open_zip(sample.file) as archive:
        return pickle_member(archive) is not None


def is_zipped_zarr(sample: Sample) -> bool:
    """A zip file that has a Zarr metadata document among its members."""
    if not is_zip(sample):
        return False
    from tpose.formats.zips import zarr_root

    return zarr_root(sample.file) is not None


def is_safetensors(sample: Sample) -> bool:
    """A header length in eight bytes, then a JSON object. The suffix excuses a damaged length."""
    if sample.start.startswith(_HDF5):
        return False
    has_length = sample.start[5:8] == bytes(3) or sample.file.label.endswith(".safetensors")
    return has_length and sample.start[8:64].lstrip().startswith(b"{")


def is_nifti(sample: Sample) -> bool:
    """The header's length in either byte order, and the magic string of version 1 or 2."""
    content = sample.content
    lengths = {int.from_bytes(content[:4], "little"), int.from_bytes(content[:4], "big")}
    if 540 in lengths:
        return content[4:8] in (b"n+2\0", b"ni2\0")
    is_cut = len(content) < 348 and ".nii" in sample.file.label.lower()
    return 348 in lengths and (is_cut or content[344:348] in (b"n+1\0", b"ni1\0"))


def is_fits(sample: Sample) -> bool:
    """The first card of the primary header."""
    return sample.content.startswith(b"SIMPLE  =")


def is_mrc(sample: Sample) -> bool:
    """The word MAP at byte 208. Older files lack it, and are known by a header that adds up."""
    content = sample.content
    if len(content) < 212:
        return False
    for order in "<>":
        *lengths, mode = struct.unpack_from(f"{order}4i", content)
        (extended,) = struct.unpack_from(f"{order}i", content, 92)
        if content[208:211] == b"MAP" and 0 <= mode < 256:
            return True
        if min(lengths) <= 0 or mode not in _MRC_ITEM_BYTES or extended < 0:
            continue
        size = 1024 + extended + math.prod(lengths) * _MRC_ITEM_BYTES[mode]
        axes = sorted(struct.unpack_from(f"{order}3i", content, 64))
        if size == sample.size or axes == [1, 2, 3]:
            return True
    return False


def is_matlab(sample: Sample) -> bool:
    """MATLAB's own words or, from other programs, version 5 with its mark of the byte order."""
    marked = (
        sample.start[124:128] in (b"\x00\x01IM", b"\x01\x00MI")
        and b"MAT-file" in sample.start[:116]
    )
    return marked or sample.start.startswith(b"MATLAB ")


def is_jpeg(sample: Sample) -> bool:
    """The start of an image, and one of the segments that may come first."""
    return re.match(rb"\xff\xd8\xff[\xc0-\xc4\xdb\xe0-\xef\xfe]", sample.start) is not None


def is_grib(sample: Sample) -> bool:
    """A message of edition 1 or 2. The short text of a WMO bulletin may come before it."""
    return re.match(rb"[\0-\x7f]{0,128}?GRIB(?s:...)[\1\2]", sample.start) is not None


def is_envi(sample: Sample) -> bool:
    """A header, or a file that has one beside it."""
    from tpose.formats.envi import pairing

    return pairing.is_header(sample.start) or pairing.has_header(sample.file)
