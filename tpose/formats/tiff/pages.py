"""Where the pages of a series lie, and how their bytes are decoded.

A page has five axes: separate samples, depth, length, width and contiguous samples. A series of
shape (T, Z, Y, X) is T * Z pages of shape (1, 1, Y, X, 1), each cut into strips or tiles, which
TIFF calls segments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpose.core.box import Array, Box, Shape
from tpose.core.frozen import frozen
from tpose.core.sizes import ceil_div
from tpose.core.stage import Stage
from tpose.formats.file_source import ByteRun
from tpose.formats.tiff.chain import HEADER_BYTES, damaged
from tpose.formats.tiff.opening import SEGMENT_BYTES
from tpose.storage.bytes import Bytes

PAGE_RANK = 5
LENGTH, WIDTH = 2, 3
_PAGE_BYTES, _DECODER_BYTES = 400, 16_000  # of Python objects
_COMPRESSORS = {
    1: [], 5: ["lzw"], 8: ["zlib"], 32946: ["zlib"], 32773: ["packbits"], 50000: ["zstd"],
}  # fmt: skip


@frozen
class Frame:
    """How the axes of a series make pages."""

    leading: Shape  # the lengths of the first axes, which count the pages
    page: Shape
    slots: tuple[int | None, ...]  # for each of a page's five axes, the axis of the series

    @classmethod
    def of(cls, shape: Shape, page: Shape) -> Frame | None:
        """None unless the series ends with the page's axes, those of length 1 aside."""
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        slots: list[int | None] = []
        for extent in reversed(page):
            if extent != 1 and (not axes or shape[axes[-1]] != extent):
                return None
            slots.insert(0, None if extent == 1 else axes.pop())
        return cls(shape[: axes[-1] + 1] if axes else (), page, tuple(slots))

    def split(self, box: Box, values: Array) -> tuple[Array, Box, Array]:
        """The numbers of a box's pages, its part of each, and `values` with a page's five axes."""
        numbers = np.zeros((), np.int64)
        for side, extent in zip(box, self.leading, strict=False):
            numbers = numbers[..., None] * extent + np.arange(side.start, side.stop)
        inner = tuple(slice(0, 1) if axis is None else box[axis] for axis in self.slots)
        return numbers, inner, values.reshape(*numbers.shape, *(s.stop - s.start for s in inner))

    def chunks(self, segment: Shape, rank: int) -> Shape:
        """The shape of a segment in the axes of the series."""
        extents = dict(zip(self.slots, segment, strict=True))
        return tuple(extents.get(axis, 1) for axis in range(rank))

    def segment_number(self, index: Shape, segment: Shape) -> int:
        """Where in its page's list the segment with this index is."""
        number = 0
        for position, extent, size in zip(index, self.page, segment, strict=True):
            number = number * ceil_div(extent, size) + position
        return number


def stored_type(page: Any) -> np.dtype[Any]:
    """A page's type in its file's byte order. tifffile's is native, and may be C's long long."""
    dtype: np.dtype[Any] = np.dtype(page.parent.byteorder + page.dtype.str[1:])
    return dtype


@frozen
class Coding:
    """How a page is stored. The files of a set may differ in this."""

    segment: Shape
    dtype: np.dtype[Any]  # in the file's byte order
    is_final: bool  # whether adjacent segments are the page's values as they are
    decode: Callable[..., Any]
    jpeg_header: bytes | None
    is_tiled: bool
    stages: tuple[Stage, ...] | None  # None if only tifffile can decode it

    @classmethod
    def of(cls, keyframe: Any) -> Coding:
        """The coding of one of tifffile's pages."""
        _, _, length, width, samples = keyframe.shaped
        segment = (1, 1, min(length, keyframe.rowsperstrip) or length, width, samples)
        if keyframe.is_tiled:
            segment = (1, keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth, samples)
        dtype = stored_type(keyframe)
        library = keyframe.is_final, keyframe.decode, keyframe.jpegheader
        return cls(segment, dtype, *library, keyframe.is_tiled, _stages(keyframe, segment, dtype))

    def is_like(self, other: Coding) -> bool:
        """Whether one compiled batch can decode the segments of both."""
        return self is other or all(
            getattr(self, name) == getattr(other, name)
            for name in ("segment", "dtype", "is_tiled", "stages")
        )


def _stages(keyframe: Any, segment: Shape, dtype: np.dtype[Any]) -> tuple[Stage, ...] | None:
    """What encoded a segment, starting from whole items in the file's byte order."""
    width, samples, is_big = dtype.itemsize, segment[-1], dtype.str[0] == ">"
    is_plain = keyframe.fillorder == 1 and not keyframe.is_subsampled and dtype.kind in "iuf"
    if not is_plain or keyframe.bitspersample != 8 * width or width > 8:
        return None
    if (names := _COMPRESSORS.get(keyframe.compression)) is None:
        return None
    row, swap = segment[WIDTH] * samples, [Stage("swap", width=width)]
    if keyframe.predictor == 1:
        stages = []
    elif keyframe.predictor == 2 and dtype.kind != "f":
        stages = [*swap * is_big, Stage("delta", row, width, samples), *swap * is_big]
    elif keyframe.predictor == 3 and dtype.kind == "f":  # planes of bytes, the highest first
        planes = Stage("shuffle", row * width, width), Stage("delta", row * width, 1, samples)
        stages = [*swap * (not is_big), *planes]
    else:
        return None
    return (*stages, *map(Stage, names))


class Page(NamedTuple):
    """One page. A page that is one run of final bytes has only the offset of that run."""

    path: str | None  # None for the source's own file
    coding: Coding
    offsets: Array
    lengths: Array | None
    jpeg_tables: bytes | None


def index_pages(
    series: Any, frame: Frame, file: Bytes, locate: Callable[[Any], tuple[str | None, int]]
) -> Sequence[Page | None]:
    """The pages of a series, with None for an absent one. `locate` gives a file's path and size."""
    codings: dict[int, Coding] = {}
    pages: list[Page | None] = []
    for number in range(math.prod(frame.leading)):
        try:
            page = series[number]
        except IndexError:
            cause = f"shape {series.shape} takes more than the {number} pages that it has"
            raise damaged(file.label, cause) from None
        if page is None:
            pages.append(None)
            continue
        keyframe = page.keyframe
        if (keyframe.shaped, keyframe.dtype) != (frame.page, series.dtype):
            raise damaged(file.label, f"page {number} has another shape or type than the first")
        if keyframe.hash not in codings:
            codings[keyframe.hash] = Coding.of(keyframe)
        path, size = locate(page.parent)
        found = _indexed(page, frame, codings[keyframe.hash], path, size)
        if found is None:
            cause = f"it does not hold all the data of plane {number}, of shape {keyframe.shape}"
            raise damaged(path or file.label, cause)
        pages.append(found)
    return pages


def index_bytes(pages: Sequence[Page | None]) -> int:
    """The memory that pages take. Each decoder also keeps one page as tifffile has it."""
    segments = {page.coding: len(page.offsets) for page in pages if page}
    own = sum(_PAGE_BYTES + 2 * page.offsets.nbytes for page in pages if page)
    return own + sum(_DECODER_BYTES + count * SEGMENT_BYTES for count in segments.values())


def evenly_spaced(frame: Frame, pages: Sequence[Page | None]) -> ByteRun | None:
    """Most writers put a header of one length between pages, which makes one strided array."""
    runs = [page for page in pages if page and page.path is None and page.lengths is None]
    if len(frame.leading) != 1 or len(runs) < len(pages):
        return None
    offsets = np.concatenate([page.offsets for page in runs])
    gaps, nbytes = np.diff(offsets), math.prod(frame.page) * runs[0].coding.dtype.itemsize
    is_even = gaps[0] >= nbytes and (gaps == gaps[0]).all()
    return ByteRun(int(offsets[0]), int(gaps[0])) if is_even else None


def _indexed(page: Any, frame: Frame, coding: Coding, path: str | None, size: int) -> Page | None:
    """None if a part of the page is not in its file of `size` bytes."""
    offsets, lengths = page.dataoffsets, page.databytecounts
    if not len(offsets) or len(offsets) != len(lengths) or max(*offsets, *lengths) > size:
        return None
    starts, counts = np.array(offsets, np.int64), np.array(lengths, np.int64)
    if min(offsets) < HEADER_BYTES or min(lengths) < 1:
        # A sparse file gives an absent segment neither an offset nor a length. Aperio's slides
        # may give it an offset.
        is_absent = (counts == 0) & ((starts == 0) | page.keyframe.is_svs)
        if not (is_absent | ((starts >= HEADER_BYTES) & (counts > 0))).all():
            return None
    adjacent = len(starts) == 1 or np.array_equal(starts[1:], (starts + counts)[:-1])
    if coding.is_final and adjacent and offsets[0] and lengths[0]:
        nbytes = math.prod(frame.page) * coding.dtype.itemsize
        whole = offsets[0] + nbytes <= size and sum(lengths) >= nbytes
        return Page(path, coding, starts[:1].copy(), None, None) if whole else None
    needed = math.prod(map(ceil_div, frame.page, coding.segment))
    if len(starts) < needed or (starts + counts).max() > size:
        return None
    return Page(path, coding, starts, counts, page.jpegtables)
