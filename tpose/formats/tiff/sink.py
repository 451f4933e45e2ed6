"""Writes TIFF: tifffile lays the file out, and the values are ours to put in.

Uncompressed values are one run of bytes behind the first header, and are written in place.
Compressed segments are finished in any order, so they wait in a temporary file until tifffile
takes them in the order of the pages.
"""

from __future__ import annotations

import functools
import io
import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tifffile

from tpose.arrays.chunked import chunked_access
from tpose.arrays.contiguous import FileWriter, contiguous_access
from tpose.core.access import Access, Workspace, Writer, as_bytes
from tpose.core.box import Array, Box, corner, cut_box, part, whole
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.formats.base import Sink
from tpose.formats.tiff.adapt import IMAGEJ, OME, PageLayout
from tpose.formats.tiff.pages import LENGTH
from tpose.publish.place import Place
from tpose.storage.files import Appender, File

if TYPE_CHECKING:
    from tpose.kernels import batch
    from tpose.storage import codecs

CLASSIC_LIMIT = 2**32 - 2**25  # bytes; the rest of what 32 bits can address is for descriptions
_IFD_BYTES = 512  # at most, in the file and in tifffile's memory, for each page
_BUFFER = 256 * KIB  # of small segments, which would otherwise take two system calls each
_SEGMENT_BYTES = 16  # an offset and a length


def _steps(info: ArrayInfo) -> list[codecs.Step]:
    codec = info.compression
    if codec is None or codec.name == "none":
        return []
    from tpose.storage import codecs

    level = codec.level or 0
    return [codecs.Deflate(level, "zlib") if codec.name == "gzip" else codecs.Zstd(level)]


def _segment_count(layout: PageLayout) -> int:
    frame = layout.frame
    each = map(ceil_div, frame.page, layout.segment) if layout.segment else frame.page[:1]
    return math.prod(frame.leading) * math.prod(each)


def _header_bytes(layout: PageLayout) -> int:
    return math.prod(layout.frame.leading) * _IFD_BYTES + _segment_count(layout) * _SEGMENT_BYTES


def _in_segments(info: ArrayInfo) -> ArrayInfo | None:
    """The array with its segments as chunks, if the compiled program can encode those."""
    layout = PageLayout.of(info)
    chunks = layout.frame.chunks(layout.segment or (), info.ndim)
    if info.dtype.kind == "b" or math.prod(chunks) != math.prod(layout.segment or ()):
        return None
    from tpose.arrays.batches import can_batch

    chunked = replace(info, chunks=chunks)
    return chunked if can_batch(chunked, _steps(info)) else None


def access(info: ArrayInfo) -> Access:
    """How an adapted array is written."""
    layout = PageLayout.of(info)
    if layout.segment is None:
        return replace(contiguous_access(info, writing=True), resident=_header_bytes(layout))
    found = chunked_access(info, _steps(info), writing=True)
    padded = math.prod(layout.segment) * info.dtype.itemsize
    resident = _segment_count(layout) * _SEGMENT_BYTES
    working = found.working + 3 * (padded - info.chunk_bytes)
    return replace(found, working=working, resident=resident, batched=bool(_in_segments(info)))


class _TargetFile(io.RawIOBase):
    """The target as tifffile's file, so that a failed write names the target."""

    def __init__(self, file: File) -> None:
        self._file, self._position, self._end = file, 0, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._end)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    seekable = writable = readable

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_at(
            self._position, min(len(buffer), max(0, self._end - self._position))
        )
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        memory = memoryview(data).cast("B")
        # tifffile makes room for values by writing a zero over the last one, which a resumed job
        # may have written already.
        if len(memory) != 1 or memory[0] or self._position >= (self._file.size() or 0):
            self._file.write_at(self._position, memory)
        self._position += len(memory)
        self._end = max(self._end, self._position)
        return len(memory)


class _SegmentWriter(Writer):
    """Encodes strips or tiles, and appends them to `spool`."""

    def __init__(self, info: ArrayInfo, spool: File) -> None:
        layout = PageLayout.of(info)
        self._frame, self._steps, self._spool = layout.frame, _steps(info), Appender(spool)
        self._segment = layout.segment or ()
        self._is_tiled, self._is_bilevel = "tile" in layout.keywords, info.dtype.kind == "b"
        self._places = np.zeros((_segment_count(layout), 2), np.int64)  # offset and length
        self._per_page = len(self._places) // math.prod(layout.frame.leading)
        self._chunked = _in_segments(info)

    @functools.cached_property
    def _batches(self) -> batch.Chunks:
        assert self._chunked is not None
        from tpose.arrays.batches import batches_of

        zero = np.zeros((), self._chunked.dtype)
        return batches_of(self._chunked, self._steps, zero, clipped=not self._is_tiled)

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        from tpose.kernels import batch

        if not (self._chunked and batch.runs_in(work)):
            self._write_each(box, data, work)
            return
        chunks = self._batches.chunks
        places = self._places.reshape(*map(ceil_div, self._chunked.shape, chunks), 2)
        for piece, values in self._batches.parts(box, data):
            if encoded := self._batches.encode(piece, values, work, sparse=False):
                sides = zip(piece, chunks, strict=True)
                cells = tuple(slice(s.start // n, ceil_div(s.stop, n)) for s, n in sides)
                places[cells] = np.add(encoded.places, (self._spool.append(encoded.data), 0))
            else:
                self._write_each(piece, values, work)

    def _write_each(self, box: Box, data: Array, work: Workspace) -> None:
        numbers, inner, values = self._frame.split(box, data)
        for piece in cut_box(inner, self._segment):
            index = tuple(s.start // n for s, n in zip(piece, self._segment, strict=True))
            number = self._frame.segment_number(index, self._segment)
            for place, page in np.ndenumerate(numbers):
                encoded = self._encoded(part(values[place], piece, corner(inner)), work)
                self._places[page * self._per_page + number] = (
                    self._spool.append(encoded),
                    len(encoded),
                )

    def _encoded(self, values: Array, work: Workspace) -> memoryview:
        if self._is_tiled and values.shape != self._segment:  # the last strip alone may be short
            segment = work.array("segment", self._segment, values.dtype)
            segment[...] = 0
            work.copy(segment[whole(values.shape)], values)
        else:
            segment = work.contiguous("segment", values)
        if self._is_bilevel:  # eight to a byte, and every row starts a new one
            segment = np.packbits(segment.reshape(segment.shape[LENGTH], -1), axis=1)
        from tpose.storage import codecs

        return codecs.encode(self._steps, as_bytes(segment), work)

    def segments(self) -> Iterator[bytes]:
        """All that were written, in the order of the file. Neighbours are read together."""
        offsets, lengths = self._places.T
        is_apart = (offsets[1:] != (offsets + lengths)[:-1]) | (np.diff(offsets // _BUFFER) != 0)
        for first, stop in itertools.pairwise([0, *np.flatnonzero(is_apart) + 1, len(offsets)]):
            run = lengths[first:stop].tolist()
            yield from map(
                io.BytesIO(self._spool.file.read_at(int(offsets[first]), sum(run))).read, run
            )


class _RunInSpool(FileWriter):
    """An uncompressed series in a file that has compressed ones too."""

    def __init__(self, info: ArrayInfo, spool: File) -> None:
        self._spool, self._start, self._nbytes = spool, spool.size() or 0, info.nbytes
        spool.truncate(self._start + info.nbytes)
        super().__init__(spool, self._start, info)

    def segments(self) -> Iterator[bytes]:
        """The values in pieces."""
        return (data for _, data in self._spool.pieces(self._start, self._nbytes))


class TiffSink(Sink):
    def __init__(self, place: Place, dataset: Dataset) -> None:
        assert place.file is not None
        self._file, self._arrays = place.file, dataset.arrays
        self._waiting: dict[str, _SegmentWriter | _RunInSpool] = {}
        self._spool: File | None = None
        if any(PageLayout.of(info).spooled for info in self._arrays.values()):
            self._spool = place.temporary()
            return
        self._starts = self._lay_out({}, sum(info.nbytes for info in self._arrays.values()))
        self._file.reserve(self._file.size() or 0)

    def writer(self, name: str) -> Writer:
        info = self._arrays[name]
        if self._spool is None:
            return FileWriter(self._file, self._starts[name], info)
        kind = _SegmentWriter if PageLayout.of(info).segment else _RunInSpool
        self._waiting[name] = kind(info, self._spool)
        return self._waiting[name]

    def finish(self) -> None:
        if self._spool:
            self._file.truncate(0)
            segments = {name: writer.segments() for name, writer in self._waiting.items()}
            self._lay_out(segments, self._spool.size() or 0)

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def _lay_out(self, segments: Mapping[str, Iterator[bytes]], nbytes: int) -> dict[str, int]:
        """Write the headers, and any `segments`. Returns where each array's values start."""
        first, layouts = (
            next(iter(self._arrays.values())),
            map(PageLayout.of, self._arrays.values()),
        )
        is_large = nbytes + sum(map(_header_bytes, layouts)) > CLASSIC_LIMIT
        flavour, starts = PageLayout.of(first).flavour, {}
        # ImageJ reads no BigTIFF. Its own large files have one header, and all planes behind it.
        one_header = is_large and flavour == IMAGEJ and not segments
        is_big_endian = any(info.dtype.str[0] == ">" for info in self._arrays.values())
        target = _TargetFile(self._file)
        with (
            warnings.catch_warnings(action="ignore"),  # of compressed ImageJ in BigTIFF
            io.BufferedRandom(target, _BUFFER) if segments else target as stream,
            tifffile.TiffWriter(
                stream,
                bigtiff=is_large and not one_header,
                byteorder=">" if is_big_endian else "<",
                imagej=flavour == IMAGEJ,
                ome=flavour == OME,
            ) as tiff,
        ):
            for name, info in self._arrays.items():
                found = tiff.write(
                    segments.get(name),
                    shape=info.shape,
                    dtype=info.dtype,
                    truncate=one_header,
                    align=4 * KIB if info.nbytes > MIB and not segments else None,
                    returnoffset=True,
                    **PageLayout.of(info).keywords,
                )
                starts[name] = found[0] if found else 0
        return starts
