"""Tile-compressed images, as fpack writes them. astropy decodes those that batches do not."""

from __future__ import annotations

import math
import re
import threading
import warnings
from typing import Any

from astropy.io import fits

from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, corner, cut_on_grid, part
from tpose.core.damage import report_as_damaged
from tpose.core.errors import damaged
from tpose.core.model import MAX_RANK, ArrayInfo
from tpose.core.sizes import MIB, ceil_div
from tpose.formats.fits.hdus import TYPES, Hdu, value_of
from tpose.formats.fits.heap import in_batches
from tpose.formats.volume import damaged_header
from tpose.storage.bytes import Bytes

_INTEGERS = re.compile("ZBITPIX|ZNAXIS[0-9]*|ZTILE[0-9]+|ZDITHER0|ZBLANK")
_BATCH = MIB  # decoded in one call to astropy, unless a tile is larger
_BYTE_COST, _TILE_COST = 5e-9, 60e-6  # seconds
_COPIES = 6  # of a batch: stored, decoded, dequantized through float64, and assembled


class TiledImages:
    """The compressed images of one file, which astropy opens when the first is asked for."""

    def __init__(self, file: Bytes) -> None:
        self._file, self._lock = file, threading.Lock()
        self._hdus: Any = None

    def header(self, hdu: Hdu) -> Any:
        """The header that the image had before it was compressed."""
        label = self._file.label
        for key in filter(_INTEGERS.fullmatch, hdu.header):
            if type(value_of(hdu.header, key)) is not int:
                raise damaged_header(label, "FITS", f"in HDU {hdu.number}, {key} is not an integer")
        is_dithered = str(value_of(hdu.header, "ZQUANTIZ")).startswith("SUBTRACTIVE_DITHER")
        if is_dithered and hdu.header.get("ZDITHER0", 1) < 1:
            raise damaged_header(label, "FITS", f"in HDU {hdu.number}, ZDITHER0 is not positive")
        with (
            report_as_damaged(label, f"the header of HDU {hdu.number}"),
            warnings.catch_warnings(action="ignore"),
        ):
            if self._hdus is None:
                stream = self._file.stream()
                # Not mapped, because mapped pages would count as resident memory.
                self._hdus = fits.open(stream, memmap=False, do_not_scale_image_data=True)
            image = self._hdus[hdu.number]
            shape, tile = image.shape, tuple(map(int, image.tile_shape))
            is_valid = image.header["BITPIX"] in TYPES and 0 < len(shape) <= MAX_RANK
            if not is_valid or min(*shape, *tile) < 1:
                raise damaged_header(label, "FITS", f"HDU {hdu.number} has no valid type or tiles")
            if (count := math.prod(map(ceil_div, shape, tile))) != hdu.shape[0]:
                raise damaged(
                    f"{label} is damaged: HDU {hdu.number} needs {count} tiles for shape {shape}, "
                    f"and it has {hdu.shape[0]}."
                )
            return image.header

    def reader(self, hdu: Hdu, info: ArrayInfo) -> LazyArray:
        """The stored values, or for quantized floats the values that they stand for."""
        reader = _TileReader(self._hdus[hdu.number], hdu, info, self._file.label, self._lock)
        return in_batches(reader, self._file, hdu, reader.access.chunks or ())

    def close(self) -> None:
        """Release astropy's view of the file."""
        if self._hdus is not None:
            self._hdus.close()


class _TileReader(LazyArray):
    def __init__(
        self, image: Any, hdu: Hdu, info: ArrayInfo, label: str, lock: threading.Lock
    ) -> None:
        self._image, self._hdu, self.info, self._label, self._lock = image, hdu, info, label, lock
        self._tile = tuple(map(min, map(int, image.tile_shape), info.shape))

    @property
    def access(self) -> Access:
        batch = max(_BATCH, math.prod(self._tile) * self.info.dtype.itemsize)
        # The lock lets one thread decode at a time, and astropy keeps the table of tiles.
        resident = _COPIES * batch + 3 * math.prod(self._hdu.shape)
        return Access(self.info.order, _BYTE_COST, _TILE_COST, self._tile, resident=resident)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        # Each call copies astropy's whole table of tiles, so it takes as much of the box as fits.
        for piece in cut_on_grid(box, self._tile, self.info.order, _BATCH // out.itemsize):
            with (
                self._lock,  # astropy seeks in the one file
                report_as_damaged(self._label, f"the tiles of HDU {self._hdu.number}"),
            ):
                values = self._image.section[piece]
                if not values.dtype.isnative:
                    values = values.byteswap()
                work.copy(part(out, piece, corner(box)), values.view(out.dtype))
