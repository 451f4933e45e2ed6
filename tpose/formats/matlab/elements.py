"""Finds the variables of a MAT-file of version 5 to 7, and where their values lie.

SciPy reads such files, but only a whole variable at a time, and it does not tell where the values
are. The layout is in MathWorks' "MAT-File Format": after a header of 128 bytes, each variable is a
tagged element, alone or within one zlib stream. A ValueError here means that the file is damaged.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.gzipped import LARGEST_RATIO
from tpose.core.encoding import decode_field
from tpose.core.frozen import frozen
from tpose.core.model import (
    MAX_DEPTH,
    MAX_RANK,
    ArrayInfo,
    Compression,
    Details,
    Extra,
    Group,
    Node,
    join,
)
from tpose.core.sizes import MIB
from tpose.formats.matlab.classes import CLASS_ATTRIBUTE, CLASSES, complex_of
from tpose.storage.bytes import Bytes
from tpose.storage.files import take
from tpose.storage.inflation import Inflater

_HEADER_BYTES, _TAG_BYTES = 128, 8
_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
_STORED_TYPES = {
    1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8",
    _UTF8: "u1", 17: "u2",
}  # fmt: skip
_STRUCT, _OPAQUE = 2, 17
_ARRAY_CLASSES = {
    4: "char", 6: "double", 7: "single", 8: "int8", 9: "uint8", 10: "int16", 11: "uint16",
    12: "int32", 13: "uint32", 14: "int64", 15: "uint64",
}  # fmt: skip
_OTHER_CLASSES = {1: "cell array", 2: "struct array", 5: "sparse matrix", 16: "function handle"}
_IS_COMPLEX, _IS_LOGICAL = 0x800, 0x200
_DEFLATED = Compression("gzip", 3)  # the file does not record its level
_LONGEST_FIELD = 4 * MIB  # of a name, a list of extents or a struct's list of field names


class ByteSpan(NamedTuple):
    """A run of bytes in the file."""

    offset: int
    length: int


class StoredPart(NamedTuple):
    """The real or the imaginary part, which may be stored in a narrower type than its class."""

    offset: int
    dtype: np.dtype[Any]


@frozen
class Variable(Details):
    """Offsets count within the file or, if there is a `stream`, within its inflated content."""

    parts: tuple[StoredPart, ...]
    stream: ByteSpan | None
    is_field: bool  # of a struct, whose other fields share the stream


class Content:
    """The bytes of one top-level element from start to end, inflated if it is `compressed`."""

    def __init__(self, file: Bytes, span: ByteSpan, *, compressed: bool) -> None:
        self._file, (self._next, length) = file, span
        self._end = self._next + length
        self._inflater = Inflater(self._stored) if compressed else None
        self.stream = span if compressed else None
        self.position = 0 if compressed else span.offset

    def receive(self, memory: memoryview) -> int:
        """As `File.receive`. The checksum of a stream is tested at its end."""
        done = 0
        while done < len(memory) and (piece := self._piece(min(len(memory) - done, MIB))):
            memory[done : done + len(piece)] = piece
            done += len(piece)
        self.position += done
        return done

    def _piece(self, most: int) -> bytes:
        return self._inflater.read(most) if self._inflater else self._stored(most)

    def _stored(self, most: int) -> bytes:
        data = self._file.read_at(self._next, min(most, self._end - self._next))
        self._next += len(data)
        return data

    def take(self, count: int) -> bytes:
        """Exactly `count` bytes."""
        if len(data := take(self.receive, count)) < count:
            raise ValueError("a variable ends early")
        return data

    def skip_to(self, position: int) -> None:
        """Go forward."""
        if self._inflater is None:
            self._next = self.position = min(position, self._end)
        while self.position < position:
            self.take(min(position - self.position, MIB))

    def finish(self) -> None:
        """Read what is left, so that the checksum is tested."""
        while self._piece(MIB):
            pass


def variables(file: Bytes) -> dict[str, Node]:
    """Every variable, and every field of a single struct, by its path."""
    order = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}.get(file.read_at(124, 4))
    if order is None:
        raise ValueError("its header names no known version")
    nodes: dict[str, Node] = {"": Group()}
    offset, size = _HEADER_BYTES, file.size() or 0
    while offset < size:
        kind, length = struct.unpack(f"{order}2I", file.read_at(offset, _TAG_BYTES))
        if kind not in (_MATRIX, _COMPRESSED):
            raise ValueError(f"there is no variable at byte {offset}")
        if (end := offset + _TAG_BYTES + length) > size:
            raise ValueError(f"a variable ends at byte {end}, and the file at {size}")
        start = offset + _TAG_BYTES if kind == _COMPRESSED else offset
        content = Content(file, ByteSpan(start, end - start), compressed=kind == _COMPRESSED)
        limit = length * LARGEST_RATIO if kind == _COMPRESSED else end
        # A variable that was saved again with -append replaces the earlier one.
        if found := dict(_Parser(content, order).matrix(limit, None)):
            if (name := next(iter(found))) in nodes:
                nodes = {k: v for k, v in nodes.items() if k.partition("/")[0] != name}
            nodes |= found
        offset = end
    return nodes


class _Parser:
    def __init__(self, content: Content, order: str) -> None:
        self._content, self._order = content, order
        self._next = content.position  # of the next tag; values are skipped only if need be

    def _tag(self, limit: int) -> tuple[int, int]:
        """The next element's type and length. One of up to four bytes shares its tag's room."""
        content = self._content
        content.skip_to(self._next)
        (word,) = struct.unpack(f"{self._order}I", content.take(4))
        if length := word >> 16:
            kind, self._next = word & 0xFFFF, content.position + 4
        else:
            kind, (length,) = word, struct.unpack(f"{self._order}I", content.take(4))
            self._next = content.position + length + -length % _TAG_BYTES
        if content.position + length > min(limit, self._next):
            raise ValueError("an element claims more bytes than its variable has")
        return kind, length

    def _field(self, limit: int) -> bytes:
        if (length := self._tag(limit)[1]) > _LONGEST_FIELD:
            raise ValueError(f"a name or a list of extents has {length} bytes")
        return self._content.take(length)

    def _numbers(self, limit: int) -> list[int]:
        return list(map(int, np.frombuffer(self._field(limit), f"{self._order}i4")))

    def matrix(self, limit: int, path: str | None) -> Iterator[tuple[str, Node]]:
        """The nodes of one array element. A field of a struct is given its `path`."""
        kind, length = self._tag(limit)
        if kind != _MATRIX:
            raise ValueError(f"an element of type {kind} stands where an array should")
        after, self._next = self._next, self._content.position
        if length:
            yield from self._nodes(self._next + length, path)
        elif path:
            yield path, ArrayInfo((0, 0), np.dtype("f8"), (None, None), details=_NO_VALUES)
        self._next = after

    def _nodes(self, end: int, path: str | None) -> Iterator[tuple[str, Node]]:
        flags = self._numbers(end)[0]
        code = flags & 0xFF
        shape = () if code == _OPAQUE else tuple(self._numbers(end))
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError("an array has an impossible shape")
        own_name = _name(self._field(end))
        if not (name := path or own_name):
            if _ARRAY_CLASSES.get(code) != "uint8":
                raise ValueError("a variable has no name")
            return  # the workspace of function handles and objects
        if code in _ARRAY_CLASSES:
            yield name, self._array(_ARRAY_CLASSES[code], flags, shape, end, path is not None)
        elif code == _STRUCT and math.prod(shape) == 1 and name.count("/") < MAX_DEPTH:
            yield name, Group()
            (width,), listed = self._numbers(end), self._field(end)
            fields = [_name(listed[at : at + width]) for at in range(0, len(listed), max(1, width))]
            if "" in fields or len(set(fields)) < len(fields):
                raise ValueError(f"a field of {name} has no name of its own")
            for field in fields:
                yield from self.matrix(end, join(name, field))
        else:
            yield name, Extra(_OTHER_CLASSES.get(code, "object"))

    def _array(
        self, class_name: str, flags: int, shape: tuple[int, ...], end: int, is_field: bool
    ) -> Node:
        parts = []
        for _ in range(2 if flags & _IS_COMPLEX else 1):
            kind, length = self._tag(end)
            stored = np.dtype(self._order + _STORED_TYPES.get(kind, "V1"))
            if stored.kind == "V" or length != math.prod(shape) * stored.itemsize:
                if class_name == "char":
                    return Extra("text with characters of several bytes")
                raise ValueError(f"an array of shape {shape} has {length} bytes of type {kind}")
            parts.append(StoredPart(self._content.position, stored))
        dtype = np.dtype(self._order + CLASSES["logical" if flags & _IS_LOGICAL else class_name])
        return ArrayInfo(
            shape,
            complex_of(dtype) if flags & _IS_COMPLEX else dtype,
            (None,) * len(shape),
            {CLASS_ATTRIBUTE: class_name} if class_name == "char" else {},
            fortran=True,
            compression=_DEFLATED if self._content.stream else None,
            details=Variable(tuple(parts), self._content.stream, is_field),
        )


_NO_VALUES = Variable((StoredPart(0, np.dtype("f8")),), None, is_field=True)


def _name(stored: bytes) -> str:
    name = decode_field(stored.partition(b"\0")[0])
    if "/" in name:
        raise ValueError("a name has a slash in it")
    return name
