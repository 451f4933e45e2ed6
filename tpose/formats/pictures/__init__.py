"""PNG and JPEG files as sources, of shape (Y, X) or (Y, X, S). imagecodecs decodes them.

A picture is read as a viewer shows it: upright, and in the colours of its palette. `FILE:stored`
gives the rows and the numbers that the file holds, such as the classes of a segmentation mask.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.core import extras
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Opaque
from tpose.formats.base import Located, Readable, Reading, Source
from tpose.formats.file_source import file_source
from tpose.formats.pictures import headers
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location

MAX_PIXELS = 1 << 28  # a picture is decoded whole, and a file of a few bytes may claim any size
STORED = "stored"
_OPAQUE = Opaque()  # one for all, so that the pictures of a stack agree in it
# By EXIF's orientation, the steps along the stored rows and columns. From 5 on, they also swap.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}

# libpng remarks on every interlaced file that it has turned interlacing on by itself.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


@frozen
class _EncodedPicture(Located):
    """How to decode a file. The fields that it shares with `PictureHeader` are explained there."""

    start: int
    needed: bytes
    orientation: int
    shift: int  # undoes libpng's scaling of greys that have fewer than 8 bits

    @property
    def memory(self) -> int:
        return 192 + len(self.needed)

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        return _Reader(file, self, info)

    def decoded(self, file: Bytes) -> Array:
        """The whole picture. imagecodecs lets other threads run meanwhile."""
        import imagecodecs

        size = file.size() or 0
        if self.needed:
            data = self.needed + bytes(file.fetch(self.start, size - self.start))
            values: Array = imagecodecs.png_decode(data)
        else:
            data = bytes(file.fetch(0, size))
            if data.rfind(b"\xff\xd9", self.start) < 0:  # libjpeg would make up the rest
                raise ValueError("the file ends early")
            values = imagecodecs.jpeg8_decode(data)
            if values.shape[2:] == (4,):  # CMYK is stored inverted, as Photoshop began to do
                np.invert(values, out=values)
        if self.shift:
            values >>= self.shift
        rows, columns = _STEPS.get(self.orientation, (1, 1))
        values = values[::rows, ::columns]
        return values.swapaxes(0, 1) if self.orientation > 4 else values


class _Reader(LazyArray):
    """A picture is one chunk."""

    def __init__(self, file: Bytes, encoded: _EncodedPicture, info: ArrayInfo) -> None:
        self._file, self._encoded, self.info = file, encoded, info

    @property
    def access(self) -> Access:
        info = self.info
        # The file, the picture, and two bytes a sample for a progressive JPEG's coefficients.
        working = 3 * info.nbytes + max(info.nbytes, self._file.size() or 0)
        return self._file.priced(Access(info.order, 5e-9, 100e-6, info.shape, working=working))

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with report_as_damaged(self._file.label, "its pixels"):
            values = self._encoded.decoded(self._file)
            if values.ndim > self.info.ndim:  # the indices of a palette come as three equal samples
                values = values[..., 0]
            if values.shape != self.info.shape or values.itemsize != out.itemsize:
                raise ValueError(f"they have the shape {values.shape}, unlike its header")
        work.copy(out, values[box].view(out.dtype))


@frozen
class Pictures(Readable):
    name: str

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        extras.require("imagecodecs", f"the picture {file.label}")
        if location.name not in (None, STORED):
            raise UsageError(
                f"{file.label} holds one picture, which has no name.",
                f"Leave out :{location.name}, or write :{STORED} for its stored numbers.",
            )
        as_stored = location.name == STORED
        with report_as_damaged(file.label, "its header"):
            is_png = self.name == "png"
            header = headers.png(file, as_stored=as_stored) if is_png else headers.jpeg(file)
            if not header.height * header.width * header.samples:
                raise ValueError("it has no pixels")
        if header.height * header.width > MAX_PIXELS:
            raise TposeError(
                f"{file.label} has {header.height} by {header.width} pixels, and a picture may "
                f"have {MAX_PIXELS:,}, since it is decoded whole.",
                "Save it as a tiled TIFF, as with vips tiffsave FILE out.tif --tile --bigtiff.",
            )
        is_scaled = is_png and header.bits < 8 and not header.palette
        shift = 8 - header.bits if is_scaled and as_stored else 0
        orientation = 1 if as_stored else header.orientation
        encoded = _EncodedPicture(header.start, header.needed, orientation, shift)
        dataset = Dataset(self.name, {location.name or "": _described(header, as_stored)})
        warnings = [] if as_stored else list(_changes(header, is_scaled))
        if not is_png and header.samples == 4:
            warnings.append(f"the four samples of {file.label} are CMYK, which no target records.")
        source = file_source(
            location, file, dataset, warnings, lambda info: encoded.reader(file, info)
        )
        return replace(source, located=lambda _: encoded)


def _described(header: headers.PictureHeader, as_stored: bool) -> ArrayInfo:
    is_turned = header.orientation > 4 and not as_stored
    shape = (header.width, header.height) if is_turned else (header.height, header.width)
    extents = (*shape, header.samples) if header.samples > 1 else shape
    kinds = header.metadata | ({"palette"} if as_stored and header.palette else set())
    attrs: dict[str, Any] = dict.fromkeys(sorted(kinds), _OPAQUE)
    dtype = np.dtype("u2" if header.bits > 8 else "u1")
    return ArrayInfo(extents, dtype, tuple("YXS"[: len(extents)]), attrs, named_by_user=True)


def _changes(header: headers.PictureHeader, is_scaled: bool) -> Iterator[str]:
    """The warnings for changed values. They name no file, so a stack gets each only once."""
    stored = f"; FILE:{STORED} gives"
    if header.palette:
        yield f"a picture with a palette is read as its colours{stored} the indices."
    if is_scaled:
        yield f"greys of fewer than 8 bits are scaled to end at 255{stored} them unscaled."
    if header.orientation != 1:
        yield f"a picture is turned upright by its EXIF orientation{stored} it unturned."


PNG, JPEG = Pictures("png"), Pictures("jpeg")
