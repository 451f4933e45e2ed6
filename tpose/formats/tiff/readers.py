"""Reads a series whose pages are not one run of bytes: scattered, compressed, tiled or absent."""

from __future__ import annotations

import copy
import logging
import math
import sys
from collections.abc import Sequence

import numpy as np

from tpose.arrays.chunk_reader import Chunk, Chunked, Codec, ListedChunks
from tpose.arrays.chunked import fill_item
from tpose.arrays.contiguous import FileReader, contiguous_access
from tpose.arrays.mapped import mapped
from tpose.arrays.steps.layout import ByteSwap
from tpose.core import extras
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, relative
from tpose.core.errors import TposeError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.core.symptoms import Symptom
from tpose.formats.tiff.companions import member
from tpose.formats.tiff.opening import listening
from tpose.formats.tiff.pages import LENGTH, PAGE_RANK, Frame, Page
from tpose.storage.bytes import Bytes
from tpose.storage.fetching import OneFile

_PAGE_CALL, _SEGMENT_CALL = 10e-6, 40e-6  # seconds
_DECODE_BYTE = 4e-9  # seconds; LZW and Deflate are about equally slow
_TOGETHER = 256  # the most segments that are fetched at a time from a URL
_COPIES = 4  # of a segment: as stored, inflated, in native byte order, and in the file's
_FEWEST_BYTES = 64 * KIB  # thinner strips are read several at a time


class _Segments(Codec):
    """The strips or tiles of one page, which tifffile decodes. `errors` is what it has logged."""

    def __init__(
        self, info: ArrayInfo, frame: Frame, page: Page, label: str, errors: Sequence[str]
    ) -> None:
        super().__init__(info, None)
        self._frame, self._page, self._label, self._errors = frame, page, label, errors

    def limit(self) -> int:
        return sys.maxsize  # each was found to lie within the file

    def name(self, position: Shape) -> str:
        return "a strip or tile"

    def decode(self, chunk: Chunk, out: Array, work: Workspace) -> None:
        if chunk.data is None:
            out[...] = self.fill
            return
        coding = self._page.coding
        try:
            decoded, origin, _ = coding.decode(
                bytes(chunk.data),
                self._frame.segment_number(chunk.position, coding.segment),
                jpegtables=self._page.jpeg_tables,
                jpegheader=coding.jpeg_header,
            )
        except Exception as error:
            _require_imagecodecs(error, self._label)
            raise
        if self._errors:  # tifffile pads a segment that is too short, and only logs it
            raise ValueError(self._errors[0])
        # tifffile gives native byte order, and pads the tiles at the edges.
        wanted = decoded[None][relative(chunk.piece, origin)]
        out[...] = wanted.astype(self.info.dtype, copy=False).view(out.dtype)


def _require_imagecodecs(error: Exception, label: str) -> None:
    """tifffile asks for imagecodecs with exceptions of several classes, but always by name."""
    if Symptom.NEEDS_IMAGECODECS.shown_by(error) and not extras.is_installed("imagecodecs"):
        raise extras.missing("imagecodecs", f"the compression of {label}") from error


class PageReader(LazyArray):
    """Reads a series page by page, and a compressed page strip by strip or tile by tile."""

    def __init__(
        self,
        file: Bytes,
        info: ArrayInfo,
        frame: Frame,
        pages: Sequence[Page | None],
    ) -> None:
        self._file, self.info, self._frame, self._pages = file, info, frame, pages
        self._page = ArrayInfo(frame.page, info.dtype, (None,) * PAGE_RANK)
        self._is_second_opinion = False
        self._codings = {page.coding for page in pages if page and page.lengths is not None}
        self._segmented = {
            each.segment: replace(self._page, chunks=each.segment, fill=info.fill)
            for each in self._codings
        }
        for coding in self._codings:
            try:
                coding.decode(None, 0)  # an absent segment, which fails only for want of a codec
            except (ValueError, NotImplementedError) as error:
                _require_imagecodecs(error, file.label)
                raise TposeError(
                    f"tifffile cannot decode {file.label}: {brief(error)}.",
                    "Save it again with another compression, such as Deflate.",
                ) from error

    @property
    def access(self) -> Access:
        access = self._local_access()
        together = min(_TOGETHER, math.prod(self._frame.page) // math.prod(access.chunks or ()))
        return self._file.priced(access, gathered=max(1, together))

    def _local_access(self) -> Access:
        info = self.info
        if not self._codings:
            access = contiguous_access(info, writing=False)
            return replace(access, call_cost=access.call_cost + _PAGE_CALL)
        segment = list(max((coding.segment for coding in self._codings), key=math.prod))
        nbytes = math.prod(segment) * info.dtype.itemsize
        together = max(1, _FEWEST_BYTES // nbytes)
        segment[LENGTH] *= together
        chunks = self._frame.chunks(tuple(map(min, segment, self._frame.page)), info.ndim)
        working = _COPIES * nbytes + MIB
        return Access(info.order, _DECODE_BYTE, together * _SEGMENT_CALL, chunks, working=working)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        numbers, inner, values = self._frame.split(box, out)
        for place, number in np.ndenumerate(numbers):
            page = self._pages[number]
            if page is None:
                values[place] = fill_item(self.info)
            elif page.path is None:
                self._read_page(self._file, page, inner, values[place], work)
            else:  # a set may have more files than a process can keep open
                with member(self._file, page.path) as file:
                    self._read_page(file, page, inner, values[place], work)

    def second_opinion(self) -> LazyArray:
        other = copy.copy(self)
        other._is_second_opinion = True
        return other

    def _read_page(self, file: Bytes, page: Page, box: Box, out: Array, work: Workspace) -> None:
        if page.lengths is None:
            run: LazyArray = FileReader(file, int(page.offsets[0]), self._page)
            if page.coding.dtype != self.info.dtype:
                run = mapped(run, ByteSwap(self.info.dtype))
            (run.second_opinion() if self._is_second_opinion else run).read(box, out, work)
            return
        info = self._segmented[page.coding.segment]
        counts = tuple(map(ceil_div, info.shape, page.coding.segment))
        index = ListedChunks(counts, page.offsets, page.lengths, batches=True)
        with listening(logging.ERROR) as errors:
            codec = _Segments(info, self._frame, page, file.label, errors)
            Chunked(OneFile(file), index, codec, file.label).read(box, out, work)
