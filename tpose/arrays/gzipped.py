"""Reads and writes files that are one gzip stream, such as `.nii.gz`, a MiB at a time.

ISA-L does the work, since it inflates and deflates several times as fast as zlib.
"""

from __future__ import annotations

import zlib
from functools import partial
from typing import Any

from isal import igzip, isal_zlib

from tpose.arrays.contiguous import FileReader, StreamReader, contiguous_access, truncated
from tpose.arrays.deferred import INFLATING, Deferred
from tpose.core.access import LazyArray, Workspace
from tpose.core.box import Array, Box, shape_of
from tpose.core.damage import report_as_damaged
from tpose.core.errors import damaged
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.storage.bytes import Bytes
from tpose.storage.files import File, spool

LARGEST_RATIO = 1032
"""Deflate cannot turn one byte into more bytes than this."""

_ONE_CHUNK = 8 * MIB  # an array up to this size is inflated whole, and needs no temporary file
_BYTE_COST = 2e-9  # seconds to inflate a byte
_GZIP_FRAMING = zlib.MAX_WBITS | 16


class Inflater:
    """The content of a gzipped file, from start to end."""

    def __init__(self, file: Bytes) -> None:
        self._label = file.label
        self._stream = igzip.IGzipFile(fileobj=file.stream(), mode="rb")  # type: ignore[no-untyped-call]

    def receive(self, memory: memoryview) -> int:
        """As `File.receive`."""
        with report_as_damaged(self._label, "its gzip stream"):
            try:
                count: int = self._stream.readinto(memory)
            except EOFError:
                raise damaged(f"{self._label} is truncated: its gzip stream breaks off.") from None
        return count

    def skip(self, count: int | None = None) -> None:
        """Drop `count` bytes, or all that are left. The checksum is tested at the end."""
        memory = memoryview(bytearray(MIB))
        while count != 0 and (done := self.receive(memory[:count])):
            count = None if count is None else count - done


class GzippedReader(Deferred):
    """An array at `offset` in a gzipped file's content.

    If it must be read in `any_order`, the first read of a part inflates the whole array to a
    temporary file in `folder`.
    """

    def __init__(
        self, file: Bytes, offset: int, info: ArrayInfo, *, any_order: bool, folder: str | None
    ) -> None:
        def streamed(_: Workspace) -> LazyArray:
            return StreamReader(_Content(file, offset, info).receive, info, file.label)

        def spooled(_: Workspace) -> LazyArray:
            copy = spool(_Content(file, offset, info).receive, folder, file.label)
            return FileReader(copy, 0, info)

        # Read whole, it needs no temporary file, which a join of many would make many times.
        chunks = info.shape if any_order and 0 < info.nbytes <= _ONE_CHUNK else None
        access = contiguous_access(info, writing=False, ordered=not any_order)
        access = replace(access, byte_cost=_BYTE_COST, working=INFLATING, chunks=chunks)
        second = partial(GzippedReader, file, offset, info, any_order=True, folder=folder)
        super().__init__(info, access, spooled if any_order else streamed, second)
        self._streamed = streamed

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if self.opened is None and shape_of(box) == self.info.shape:
            self._streamed(work).read(box, out, work)  # as when many small files are stacked
        else:
            super().read(box, out, work)


class _Content:
    """The bytes of one array in a gzipped file. Reading the last of them tests the checksum."""

    def __init__(self, file: Bytes, offset: int, info: ArrayInfo) -> None:
        self._inflater, self._label, self.info = Inflater(file), file.label, info
        self._inflater.skip(offset)
        self._left = info.nbytes

    def receive(self, memory: memoryview) -> int:
        memory = memory[: self._left]
        count = self._inflater.receive(memory)
        self._left -= count
        if count < len(memory):
            raise truncated(self._label, self.info, self.info.nbytes - self._left)
        if count and not self._left:
            self._inflater.skip()
        return count


class Deflater:
    """Writes a file as one gzip member, which every reader takes. A `level` is one of zlib's."""

    def __init__(self, file: File, level: int | None) -> None:
        self._file, self._position = file, 0
        self._stream: Any = (
            isal_zlib.compressobj(wbits=_GZIP_FRAMING)
            if level is None
            else zlib.compressobj(level, wbits=_GZIP_FRAMING)
        )
        file.truncate(0)

    def send(self, data: bytes | memoryview) -> None:
        """As `File.send`."""
        for start in range(0, len(data), MIB):
            self._write(self._stream.compress(data[start : start + MIB]))

    def finish(self) -> None:
        """End the stream."""
        self._write(self._stream.flush())

    def _write(self, data: bytes) -> None:
        self._file.write_at(self._position, data)
        self._position += len(data)
