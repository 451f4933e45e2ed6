"""Reads and writes all the chunks of a box in one compiled call, without the interpreter lock.

Python spends about 100 µs on a chunk, which is more than a codec takes for 32 KiB, and threads
cannot share that work. So a call here opens the files, reads neighbouring chunks together, decodes
them and copies them into the box, or does the reverse.

The compiled program handles only the ordinary case. At a damaged chunk, a failed system call or
an unusual encoding it gives up, and the caller repeats the box one chunk at a time. Every message
and every special case therefore exists once, in Python.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, corner, cut_box, grown, part, shape_of
from tpose.core.sizes import MIB, ceil_div
from tpose.core.stage import Stage
from tpose.kernels import host_copy
from tpose.kernels.batch import fields as f
from tpose.kernels.batch import libraries

LARGEST_CHUNK = 8 * MIB
"""The interpreter's share of a larger chunk is too small to matter."""

_ENCODED_BYTES, _ENCODED_CHUNKS = 2 * MIB, 2048  # the most in one call of `encode`
_SOURCES = ("boxes", "fields", "files", "filters", "intrinsics", "program", "reading", "stages")


class Sharding(NamedTuple):
    """How chunks lie in shards, whose index holds little-endian numbers."""

    per_shard: Shape  # a shard's shape in chunks
    index_at_start: bool
    index_has_checksum: bool


class KeyedFiles(NamedTuple):
    """Files named by their index. The values "a.zarr", "c/" and "/" give a.zarr/c/3/14."""

    root: str
    prefix: str
    separator: str
    sharding: Sharding | None = None  # for reading files that are shards


class Encoded(NamedTuple):
    """The chunks of a box in C order. `places` has an offset into `data` and a size for each.

    Both are -1 for a chunk that is all fill and is left out.
    """

    data: memoryview
    places: Array

    def chunks(self) -> list[memoryview | None]:
        """The bytes of each chunk, or None for one that is left out."""
        places = self.places.reshape(-1, 2).tolist()
        return [self.data[at : at + size] if size > 0 else None for at, size in places]


def runs_in(work: Workspace) -> bool:
    """Whether a thread's job is large enough, and has the memory, to load compiled code."""
    return work.copy is host_copy


def serves(shape: Shape, chunks: Shape, itemsize: int, stages: Sequence[Stage]) -> bool:
    """Whether the chunks of such an array can be handled in batches on this machine."""
    return (
        bool(chunks)
        and 0 < math.prod(chunks) * itemsize <= LARGEST_CHUNK
        and 0 < math.prod(shape) < 1 << 62
        and len(stages) <= f.MOST_STAGES
        and libraries.fields_for(stage.name for stage in stages) is not None
    )


class Chunks:
    """The chunks of an array that `serves` accepts. Any thread may call.

    `order` lists a chunk's axes from the slowest, and `fill` is the bytes of one item. With
    `sparse`, a chunk that is not found is all fill, and a chunk that is all fill is not written.
    """

    def __init__(
        self,
        shape: Shape,
        chunks: Shape,
        order: Shape,
        fill: bytes,
        stages: Sequence[Stage],
        files: KeyedFiles | None = None,
    ) -> None:
        self.chunks, rank = chunks, len(shape)
        self._constants: list[Array] = []  # the memory that `_template` points to
        self._template = b = f.Batch(**libraries.fields_for(each.name for each in stages) or {})
        b.rank, b.itemsize, b.fill = rank, len(fill), self._constant(fill)
        b.chunk_bytes = math.prod(chunks) * len(fill)
        # Deflate's fixed codes, which fast encoders use, take up to nine bits for a byte.
        b.largest = b.chunk_bytes + b.chunk_bytes // 7 + 256
        b.shape[:rank], b.chunks[:rank], b.order[:rank] = shape, chunks, order
        b.counts[:rank] = tuple(map(ceil_div, shape, chunks))
        b.stage_count = len(stages)
        for number, stage in enumerate(stages):
            b.kinds[number], b.levels[number] = f.STAGE_NAMES.index(stage.name), stage.level
            b.widths[number], b.options[number] = stage.width, stage.option
            if stage.compressor:
                b.blosc_compressor = self._constant(stage.compressor.encode())
        self._most_encoded = max(1, min(_ENCODED_CHUNKS, _ENCODED_BYTES // b.chunk_bytes))
        self._reading = f.READ_SHARDS if files and files.sharding else f.READ_FILES
        self.has_files = files is not None
        if files:
            self._locate(files)

    def _locate(self, files: KeyedFiles) -> None:
        b, prefix = self._template, os.fsencode(f"{files.root}/{files.prefix}")
        b.prefix, b.prefix_length = self._constant(prefix), len(prefix)
        b.root_length, b.separator = len(os.fsencode(files.root)), ord(files.separator)
        if files.sharding:
            b.per_shard[: b.rank], b.index_at_start, b.index_has_checksum = files.sharding
            b.checked = self._constant(bytes(8 * f.CHECKED_SLOTS))
            b.crc32c_value = (libraries.fields_for(["crc32c"]) or {}).get("crc32c_value", 0)

    def _constant(self, data: bytes) -> int:
        """The address of a copy of `data` with a NUL after it."""
        self._constants.append(np.frombuffer(bytearray(data + b"\0"), np.uint8))
        return self._constants[-1].ctypes.data

    def _run(self, operation: int, box: Box, data: Array, **fields: int) -> f.Batch | None:
        b, rank = f.Batch.from_buffer_copy(self._template), len(box)
        b.start[:rank] = [side.start for side in box]
        b.stop[:rank] = [side.stop for side in box]
        b.strides[:rank], b.data = data.strides, data.ctypes.data
        for name, value in fields.items():
            setattr(b, name, value)
        return b if not data.size or load().run_batch(operation, ctypes.addressof(b)) else None

    def read_files(self, box: Box, out: Array, *, sparse: bool) -> bool:
        """Fill `out`, which has the shape of `box`. False if Python must do it instead."""
        return self._run(self._reading, box, out, sparse=sparse) is not None

    def read_listed(
        self, box: Box, out: Array, descriptor: int, table: Array, *, sparse: bool
    ) -> bool:
        """Fill `out` from one file. `table` has a row of `fields.ROW` for each stored chunk."""
        found = {"descriptor": descriptor, "table": table.ctypes.data, "table_rows": len(table)}
        return self._run(f.READ_LISTED, box, out, sparse=sparse, **found) is not None

    def list_with(self, iterate: Callable[[int, int], int], count: int) -> Array | None:
        """The unsorted table of an HDF5 dataset with `count` chunks, or None if that has failed.

        `iterate(callback, argument)` calls `H5Dchunk_iter`.
        """
        b, table = f.Batch.from_buffer_copy(self._template), np.empty((count, f.ROW), np.int64)
        b.table, b.table_rows = table.ctypes.data, count
        return None if iterate(load().note_chunk, ctypes.addressof(b)) else table[: b.row_count]

    def parts(self, box: Box, data: Array, work: Workspace) -> Iterator[tuple[Box, Array]]:
        """Cut a box that splits no chunk into boxes for `encode` or `write_files`."""
        counts = tuple(map(ceil_div, shape_of(box), self.chunks))
        if math.prod(counts) <= self._most_encoded:
            yield box, _with_rows(data, work)
            return
        counts = grown([1] * len(box), counts, range(len(box)), self._most_encoded)
        step = [count * size for count, size in zip(counts, self.chunks, strict=True)]
        for piece in cut_box(box, step, start := corner(box)):
            yield piece, _with_rows(part(data, piece, start), work)

    def encode(self, box: Box, data: Array, *, sparse: bool) -> Encoded | None:
        """The chunks of one of `parts`, or None if a codec has failed."""
        places = np.empty((*map(ceil_div, data.shape, self.chunks), 2), np.int64)
        memory = np.empty(places.size // 2 * self._template.largest, np.uint8)
        into = {"encoded": memory.ctypes.data, "places": places.ctypes.data}
        b = self._run(f.ENCODE, box, data, sparse=sparse, **into)
        return None if b is None else Encoded(memory.data[: b.encoded_bytes], places)

    def write_files(self, box: Box, data: Array, *, sparse: bool) -> bool:
        """Write each chunk of one of `parts` to its file. False if Python must do it instead."""
        return self._run(f.WRITE_FILES, box, data, sparse=sparse) is not None


def _with_rows(data: Array, work: Workspace) -> Array:
    """The program copies rows quickly, and leaves a transposition to the kernel."""
    return data if data.strides[-1] == data.itemsize else work.contiguous("batch", data)


class _Program(NamedTuple):
    run_batch: Callable[[int, int], int]
    note_chunk: int


@functools.cache
def load() -> _Program:
    """Load the program, compiling it if this is the machine's first run."""
    from tpose.kernels.cpu import native

    sources = [Path(__file__).with_name(f"{name}.py") for name in _SOURCES]
    run, note = native.program(f"{__name__}.program", sources, _Program._fields)
    return _Program(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(run), note)
