"""Reads the values of a MAT-file of version 5 to 7. Compressed variables stream through the cap."""

from __future__ import annotations

import functools
from dataclasses import replace

from tpose.arrays.contiguous import FileReader, MappedReader, StreamReader
from tpose.arrays.deferred import LazyReader
from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, corner, cut_box, part, slab
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, Extra, opaque
from tpose.core.sizes import MIB
from tpose.formats.base import Reading, Source
from tpose.formats.file_source import FileSource
from tpose.formats.matlab.classes import pair_of, part_of
from tpose.formats.matlab.elements import Content, Part, Span, Variable, variables
from tpose.storage.files import File
from tpose.storage.locations import Location

_PIECE_ITEMS = MIB // 8  # widened or interleaved at one time, so that they stay in the cache


def open_source(location: Location, file: File, reading: Reading) -> Source:
    """See `Readable.open`."""
    with report_as_damaged(file.label, "its list of variables, or it is truncated"):
        nodes = variables(file)
    if isinstance(other := nodes.get(location.name or ""), Extra):
        raise TposeError(
            f"{location} is a {other.kind}, not an array.", "Save a full numeric array."
        )
    return _Source(location, file, Dataset("matlab", nodes), reading)


class _Source(FileSource):
    def __init__(self, location: Location, file: File, dataset: Dataset, reading: Reading) -> None:
        super().__init__(location, file, dataset)
        self._reading = reading
        # Only the latest is kept: the fields of a struct are read one after another.
        self._inflated = functools.lru_cache(maxsize=1)(self._inflate)

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        info = self.dataset.arrays[name]
        variable = Variable.of(info)
        any_order = by_library or variable.is_field or self._reading.in_any_order
        readers: list[Reader] = []
        for each in variable.parts:
            stored = replace(info, dtype=each.dtype)
            if variable.stream is None:
                readers.append(
                    (MappedReader if by_library else FileReader)(self._file, each.offset, stored)
                )
            else:
                make = self._spooled if any_order else self._streamed
                opening = functools.partial(make, variable.stream, each, stored)
                readers.append(LazyReader(stored, not any_order, opening))
        if [each.dtype for each in variable.parts] == [info.dtype]:
            return readers[0]
        return _Assembled(info, variable.parts, readers)

    def stored_bytes(self, name: str) -> int:
        info = self.dataset.arrays[name]
        variable = Variable.of(info)
        return variable.stream.length if variable.stream and not variable.is_field else info.nbytes

    def _streamed(self, stream: Span, values: Part, stored: ArrayInfo) -> Reader:
        content = Content(self._file, stream, compressed=True)

        def receive(memory: memoryview) -> int:
            with report_as_damaged(self._file.label, "a compressed variable"):
                content.skip_to(values.offset)
                count = content.receive(memory)
                if content.position == values.offset + stored.nbytes:
                    content.finish()
                return count

        return StreamReader(receive, stored, self._file.label)

    def _spooled(self, stream: Span, values: Part, stored: ArrayInfo) -> Reader:
        return FileReader(self._inflated(stream), values.offset, stored)

    def _inflate(self, stream: Span) -> File:
        """A temporary file with the content of a stream."""
        content = Content(self._file, stream, compressed=True)

        def receive(memory: memoryview) -> int:
            with report_as_damaged(self._file.label, "a compressed variable"):
                return content.receive(memory)

        inflated = File.filled(receive, self._reading.scratch)
        inflated.label = self._file.label
        return inflated

    def close(self) -> None:
        self._inflated.cache_clear()
        super().close()


class _Assembled(Reader):
    """Widens values to the type of their class, and interleaves real and imaginary parts."""

    def __init__(self, info: ArrayInfo, parts: tuple[Part, ...], readers: list[Reader]) -> None:
        self._info, self._parts, self._readers = info, parts, readers

    @property
    def access(self) -> Access:
        inner = self._readers[0].access
        return replace(inner, working=len(self._parts) * inner.working + 2 * MIB)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        info, real = self._info, part_of(self._info.dtype)
        fields = [out.view(info.dtype)]
        if real is not None:
            fields = [out.view(pair_of(real))[name] for name in ("real", "imag")]
        for piece in cut_box(
            box, slab(out.shape, info.order, _PIECE_ITEMS), corner(box), info.order
        ):
            for field, each, reader in zip(fields, self._parts, self._readers, strict=True):
                target = part(field, piece, corner(box))
                stored = work.array("stored part", target.shape, opaque(each.dtype), info.order)
                reader.read(piece, stored, work)
                target[...] = stored.view(each.dtype)
