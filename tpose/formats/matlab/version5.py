"""Reads the values of a MAT-file of version 5 to 7. Compressed variables stream through the cap."""

from __future__ import annotations

import functools

import numpy as np

from tpose.arrays.contiguous import FileReader, StreamReader
from tpose.arrays.deferred import inflated
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, corner, cut_box, part, slab
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, opaque
from tpose.core.sizes import MIB
from tpose.formats.base import Reading, Source
from tpose.formats.file_source import file_source
from tpose.formats.matlab.classes import pair_of, part_of
from tpose.formats.matlab.elements import ByteSpan, Content, StoredPart, Variable, variables
from tpose.storage.bytes import Bytes
from tpose.storage.files import File, spool
from tpose.storage.locations import Location

_PIECE_ITEMS = MIB // 8  # widened or interleaved at one time, so that they stay in the cache


def open_source(location: Location, file: Bytes, reading: Reading) -> Source:
    """See `Readable.open`."""
    with report_as_damaged(file.label, "its list of variables, or it is truncated"):
        nodes = variables(file)
    if isinstance(other := nodes.get(location.name or ""), Extra):
        raise TposeError(
            f"{location} is a {other.kind}, not an array.", "Save a full numeric array."
        )
    values = _Variables(file, reading)
    source = file_source(location, file, Dataset("matlab", nodes), array=values.array)

    def stored_bytes(name: str) -> int | None:
        variable = Variable.of(source.dataset.arrays[name])
        return variable.stream.length if variable.stream and not variable.is_field else None

    return replace(source, stored_bytes=stored_bytes, close=values.close)


class _Variables:
    """Makes the arrays of one file."""

    def __init__(self, file: Bytes, reading: Reading) -> None:
        self._file, self._reading = file, reading
        # Only the latest is kept: the fields of a struct are read one after another.
        self._inflated = functools.lru_cache(maxsize=1)(self._inflate)

    def array(self, info: ArrayInfo) -> LazyArray:
        variable = Variable.of(info)
        ordered = not (variable.is_field or self._reading.in_any_order)
        parts: list[LazyArray] = []
        for each in variable.parts:
            stored = replace(info, dtype=each.dtype)
            if variable.stream is None:
                parts.append(FileReader(self._file, each.offset, stored))
            else:
                make = functools.partial(self._inflating, variable.stream, each, stored)
                parts.append(inflated(stored, make, ordered=ordered))
        is_as_stored = [each.dtype for each in variable.parts] == [info.dtype]
        return parts[0] if is_as_stored else _Assembled(info, parts, self._file.label)

    def _inflating(
        self, stream: ByteSpan, values: StoredPart, stored: ArrayInfo, ordered: bool
    ) -> LazyArray:
        if not ordered:
            return FileReader(self._inflated(stream), values.offset, stored)
        content = Content(self._file, stream, compressed=True)

        def receive(memory: memoryview) -> int:
            with report_as_damaged(self._file.label, "a compressed variable"):
                content.skip_to(values.offset)
                count = content.receive(memory)
                if content.position == values.offset + stored.nbytes:
                    content.finish()
                return count

        return StreamReader(receive, stored, self._file.label)

    def _inflate(self, stream: ByteSpan) -> File:
        """A temporary file with the content of a stream."""
        content = Content(self._file, stream, compressed=True)
        receive = report_as_damaged(self._file.label, "a compressed variable")(content.receive)
        return spool(receive, self._reading.scratch, self._file.label)

    def close(self) -> None:
        self._inflated.cache_clear()
        self._file.close()


class _Assembled(LazyArray):
    """Widens values to the type of their class, and interleaves real and imaginary parts."""

    def __init__(self, info: ArrayInfo, readers: list[LazyArray], label: str) -> None:
        self.info, self._readers, self._label = info, readers, label

    @property
    def access(self) -> Access:
        inner = self._readers[0].access
        return replace(inner, working=len(self._readers) * inner.working + 2 * MIB)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        info, real = self.info, part_of(self.info.dtype)
        fields = [out.view(info.dtype)]
        if real is not None:
            fields = [out.view(pair_of(real))[name] for name in ("real", "imag")]
        for piece in cut_box(
            box, slab(out.shape, info.order, _PIECE_ITEMS), corner(box), info.order
        ):
            for field, reader in zip(fields, self._readers, strict=True):
                target, dtype = part(field, piece, corner(box)), reader.info.dtype
                stored = work.array("stored part", target.shape, opaque(dtype), info.order)
                reader.read(piece, stored, work)
                with report_as_damaged(self._label, "a variable"):
                    _assign(target, stored.view(dtype))

    def second_opinion(self) -> LazyArray:
        return _Assembled(self.info, [each.second_opinion() for each in self._readers], self._label)


def _assign(target: Array, values: Array) -> None:
    """A class may be narrower than the stored type, if it holds every value."""
    # Doubles are often stored in fewer bytes. A logical takes any number but 0 for true.
    is_widened = target.dtype.kind == "f" and values.itemsize < target.itemsize
    with np.errstate(all="ignore"):
        target[...] = values
        if is_widened or target.dtype.kind == "b":
            return
        is_same = np.array_equal(target.astype(values.dtype), values, equal_nan=True)
    if not (is_same and np.array_equal(target < 0, values < 0)):
        raise ValueError(f"it has stored values that {target.dtype.name} cannot hold")
