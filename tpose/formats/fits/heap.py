"""Presents the tiles of a compressed image as chunks, for compiled batches.

The image is a binary table with a row for each tile. A row gives the tile's place in the heap
behind the table and, for floats, how they were rounded to integers (FITS 4.0, section 10.1).
"""

from __future__ import annotations

import ctypes
import itertools
import re
from typing import Any

import numpy as np

from tpose.arrays.chunk_reader import BatchesOrLibrary, Codec, ListedChunks
from tpose.core.access import LazyArray
from tpose.core.box import Array, Shape
from tpose.core.frozen import replace
from tpose.core.sizes import ceil_div
from tpose.core.stage import Stage
from tpose.formats.fits.hdus import Hdu, value_of
from tpose.kernels.batch import libraries
from tpose.storage.bytes import Bytes
from tpose.storage.codecs import InBatches

_FORM = re.compile(r"1?(?:(?P<number>[JD])|(?P<array>[PQ])(?P<item>[BIJKED])(?:\([0-9]*\))?)")
_FIELDS = {"J": ">i4", "D": ">f8", "P": "(2,)>i4", "Q": "(2,)>i8"}
_TILES, _UNROUNDED = "COMPRESSED_DATA", "GZIP_COMPRESSED_DATA"
_COLUMNS = {_TILES: "B", _UNROUNDED: "B", "ZSCALE": "D", "ZZERO": "D", "ZBLANK": "J"}
_DITHERS = {"NO_DITHER": 0, "SUBTRACTIVE_DITHER_1": 1, "SUBTRACTIVE_DITHER_2": 2}
_NO_BLANK = 1 << 32  # which no stored integer equals


def in_batches(reader: LazyArray, file: Bytes, hdu: Hdu, tile: Shape) -> LazyArray:
    """`reader` with batches, if the tiles are compressed with Rice or gzip in a usual way."""
    info, rows = reader.info, _rows(file, hdu)
    if rows is None or (stages := _stages(hdu.header, rows, info.dtype)) is None:
        return reader
    places, skipped = rows[_TILES].astype(np.int64), np.zeros(len(rows), np.int64)
    if _UNROUNDED in _names(rows) and "ZSCALE" in _names(rows):
        # Floats that could not be rounded, as in a constant tile, are gzipped as they are.
        is_unrounded = places[:, 0] == 0
        places[is_unrounded] = rows[_UNROUNDED][is_unrounded]
        stages = [Stage("swap", width=info.dtype.itemsize), Stage("gzip"), *stages]
        skipped = np.where(is_unrounded, ~0b11, 0b11)
    heap, (lengths, offsets) = hdu.header.get("THEAP", rows.nbytes), places.T
    if type(heap) is not int or not rows.nbytes <= heap <= hdu.nbytes or places.min() < 0:
        return reader
    if (lengths > hdu.nbytes - heap - offsets).any():
        return reader
    counts = tuple(map(ceil_div, info.shape, tile))
    index = ListedChunks(counts, hdu.offset + heap + offsets, lengths.copy(), skipped)
    codec = Codec(replace(info, chunks=tile), [InBatches(stage) for stage in stages])
    codec.clipped, codec.fills_absent = True, False
    return BatchesOrLibrary(file, index, codec, reader)


def _names(rows: Array) -> tuple[str, ...]:
    return rows.dtype.names or ()


def _rows(file: Bytes, hdu: Hdu) -> Array | None:
    """The table, or None if its columns are not the usual ones."""
    header, fields = hdu.header, {}
    for number in range(1, (value_of(header, "TFIELDS") or 0) + 1):
        name = str(value_of(header, f"TTYPE{number}"))
        form = _FORM.fullmatch(str(value_of(header, f"TFORM{number}")))
        if not form or f"TSCAL{number}" in header or f"TZERO{number}" in header:
            return None
        is_usual = _COLUMNS.get(name) == (form["item"] or form["number"])
        is_usual = is_usual and bool(form["array"]) == (_COLUMNS[name] == "B")
        if not is_usual and name != "UNCOMPRESSED_DATA":
            return None
        fields[name] = _FIELDS[form["array"] or form["number"]]
    row = np.dtype(list(fields.items()))
    if _TILES not in fields or hdu.shape[1:] != (row.itemsize,):
        return None
    return np.frombuffer(file.read_at(hdu.offset, hdu.shape[0] * row.itemsize), row)


def _stages(header: Any, rows: Array, dtype: np.dtype[Any]) -> list[Stage] | None:
    """What encoded a tile, or None if only astropy knows."""
    method, width, stages = value_of(header, "ZCMPTYPE"), dtype.itemsize, []
    if "ZSCALE" in _names(rows):
        if dtype.kind != "f" or (rounding := _rounding(header, rows, width)) is None:
            return None
        width, stages = 4, [rounding]
    elif "ZBLANK" in _names(rows) or (dtype.kind == "f" and {"ZBLANK", "BLANK"} & set(header)):
        return None
    if method in ("GZIP_1", "GZIP_2"):
        shuffle = [Stage("shuffle", width=width)] if method == "GZIP_2" else []
        return [*stages, Stage("swap", width=width), *shuffle, Stage("gzip")]
    block, stated = _setting(header, "BLOCKSIZE", 32), _setting(header, "BYTEPIX", 4)
    if method in ("RICE_1", "RICE_ONE") and block in (16, 32) and stated == width <= 4:
        return [*stages, Stage("rice", int(block), width)]
    return None


def _rounding(header: Any, rows: Array, width: int) -> Stage | None:
    dither = _DITHERS.get(str(header.get("ZQUANTIZ", "NO_DITHER")))
    seed, found = header.get("ZDITHER0", 0), libraries.fields_for(["quantized"])
    if dither is None or found is None or "ZZERO" not in _names(rows) or "BLANK" in header:
        return None
    blank = header.get("ZBLANK", _NO_BLANK)
    if (dither and not 0 < seed < 1 << 30) or abs(blank) > _NO_BLANK:
        return None
    # The library would fill its table of random numbers at first use, on several threads at once.
    ctypes.PYFUNCTYPE(ctypes.c_int)(found["fits_init_randoms"])()
    table = np.empty(len(rows), "f8, f8, i8")
    table["f0"], table["f1"] = rows["ZSCALE"], rows["ZZERO"]
    table["f2"] = rows["ZBLANK"] if "ZBLANK" in _names(rows) else blank
    return Stage("quantized", seed if dither else 0, width, dither, table=table.tobytes())


def _setting(header: Any, name: str, default: int) -> Any:
    """One of the compressor's settings, which are pairs of the keywords ZNAMEn and ZVALn."""
    for number in itertools.takewhile(lambda n: f"ZNAME{n}" in header, itertools.count(1)):
        if str(value_of(header, f"ZNAME{number}")).upper() == name:
            return value_of(header, f"ZVAL{number}")
    return default
