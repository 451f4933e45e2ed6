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
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, corner, cut_box, part, slab
from tpose.core.sizes import MIB, ceil_div
from tpose.core.stage import Stage
from tpose.kernels import host_copy
from tpose.kernels.batch import fields as f
from tpose.kernels.batch import libraries, slots

LARGEST_CHUNK = 8 * MIB
"""The interpreter's share of a larger chunk is too small to matter."""

_PART_BYTES, PART_CHUNKS = 4 * MIB, 2048  # the most that is encoded, or held in slots, at a time
_BYTE = np.dtype(np.uint8)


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
    `clipped` chunks end where the array does, as TIFF's strips and FITS's tiles do.
    """

    def __init__(
        self,
        shape: Shape,
        chunks: Shape,
        order: Shape,
        fill: bytes,
        stages: Sequence[Stage],
        files: KeyedFiles | None = None,
        *,
        clipped: bool = False,
    ) -> None:
        self.chunks, self._order, rank = chunks, order, len(shape)
        self._constants: list[Array] = []  # the memory that `_template` points to
        self._template = b = f.Batch(**libraries.fields_for(each.name for each in stages) or {})
        b.rank, b.itemsize, b.fill = rank, len(fill), self._constant(fill)
        b.chunk_bytes = b.plain_bytes = math.prod(chunks) * len(fill)
        b.clipped, b.sides[:rank] = clipped, chunks
        # Deflate's fixed codes, which fast encoders use, take up to nine bits for a byte.
        # LZW takes up to twelve, and a code to clear its table now and then.
        is_lzw = any(stage.name == "lzw" for stage in stages)
        b.largest = b.chunk_bytes + b.chunk_bytes * (4 if is_lzw else 1) // 7 + 256
        b.shape[:rank], b.chunks[:rank], b.order[:rank] = shape, chunks, order
        b.counts[:rank] = tuple(map(ceil_div, shape, chunks))
        b.stage_count = len(stages)
        for number, stage in enumerate(stages):
            b.kinds[number], b.levels[number] = f.STAGE_NAMES.index(stage.name), stage.level
            b.widths[number], b.options[number] = stage.width, stage.option
            if stage.compressor:
                b.blosc_compressor = self._constant(stage.compressor.encode())
            if stage.table:
                b.stage_table = self._constant(stage.table)
        self._most_chunks = max(1, min(PART_CHUNKS, _PART_BYTES // b.chunk_bytes))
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
        """`data` has the shape of `box`, or is the array of its `Slots`."""
        b, rank = f.Batch.from_buffer_copy(self._template), len(box)
        b.start[:rank], b.stop[:rank] = corner(box), [side.stop for side in box]
        b.data = data.ctypes.data
        if data.ndim > rank:
            b.chunk_strides[:rank], b.strides[:rank] = data.strides[::2], data.strides[1::2]
        else:
            b.strides[:rank] = data.strides
            b.chunk_strides[:rank] = tuple(map(operator.mul, self.chunks, data.strides))
            within = map(operator.mod, corner(box), self.chunks)
            b.data -= sum(map(operator.mul, within, data.strides))
        for name, value in fields.items():
            setattr(b, name, value)
        return b if not data.size or load().run_batch(operation, ctypes.addressof(b)) else None

    def _read(self, operation: int, box: Box, out: Array, work: Workspace, **fields: int) -> bool:
        if not (out.size and slots.are_needed(out, self.chunks, self._order)):
            return self._run(operation, box, out, **fields) is not None
        # A read is the size of two pieces, and the plan has room for one of them here.
        half = ceil_div(math.prod(slots.chunks_touched(box, self.chunks)), 2)
        for piece, values in self.cut(box, out, min(half, self._most_chunks)):
            decoded = slots.Slots(piece, values, self.chunks, self._order, work)
            if self._run(operation, self._cover(piece), decoded.array, **fields) is None:
                return False
            decoded.scatter()
        return True

    def _cover(self, box: Box) -> Box:
        """A box rounded out to whole chunks, even beyond the array."""
        sides = zip(box, self.chunks, strict=True)
        return tuple([slice(s.start - s.start % n, s.stop + -s.stop % n) for s, n in sides])

    def cut(self, box: Box, data: Array, most: int) -> Iterator[tuple[Box, Array]]:
        """Cut a box, between chunks, into boxes that touch `most` chunks at most."""
        counts, order = slots.chunks_touched(box, self.chunks), self._order
        if math.prod(counts) <= most:
            yield box, data
            return
        step = tuple(map(operator.mul, slab(counts, order, most), self.chunks))
        for piece in cut_box(box, step, corner(self._cover(box)), order):
            yield piece, part(data, piece, corner(box))

    def read_files(self, box: Box, out: Array, work: Workspace, *, sparse: bool) -> bool:
        """Fill `out`, which has the shape of `box`. False if Python must do it instead."""
        return self._read(self._reading, box, out, work, sparse=sparse)

    def read_listed(
        self, box: Box, out: Array, work: Workspace, descriptor: int, table: Array, *, sparse: bool
    ) -> bool:
        """Fill `out` from one file. `table` has a row of `fields.ROW` for each stored chunk."""
        found = {"descriptor": descriptor, "table": table.ctypes.data, "table_rows": len(table)}
        return self._read(f.READ_LISTED, box, out, work, sparse=sparse, **found)

    def read_fetched(
        self,
        box: Box,
        out: Array,
        work: Workspace,
        stored: Sequence[tuple[int, Any, int]],
        *,
        sparse: bool,
    ) -> bool:
        """Fill `out` from memory. `stored` has each chunk's number, bytes and skipped stages."""
        held = [(number, np.frombuffer(data, _BYTE), mask) for number, data, mask in stored]
        rows = [(number, data.ctypes.data, data.size, mask) for number, data, mask in held]
        return self.read_listed(
            box, out, work, f.IN_MEMORY, np.array(rows, np.int64), sparse=sparse
        )

    def list_with(self, iterate: Callable[[int, int], int], count: int) -> Array | None:
        """The unsorted table of an HDF5 dataset with `count` chunks, or None if that has failed.

        `iterate(callback, argument)` calls `H5Dchunk_iter`.
        """
        b, table = f.Batch.from_buffer_copy(self._template), np.empty((count, f.ROW), np.int64)
        b.table, b.table_rows = table.ctypes.data, count
        return None if iterate(load().note_chunk, ctypes.addressof(b)) else table[: b.row_count]

    def parts(self, box: Box, data: Array) -> Iterator[tuple[Box, Array]]:
        """Cut a box that splits no chunk into boxes for `encode` or `write_files`."""
        return self.cut(box, data, self._most_chunks)

    def encode(self, box: Box, data: Array, work: Workspace, *, sparse: bool) -> Encoded | None:
        """The chunks of one of `parts`, valid until the next call. None if a codec fails."""
        places = np.empty((*map(ceil_div, data.shape, self.chunks), 2), np.int64)
        memory = work.array("encoded", [places.size // 2 * self._template.largest], _BYTE)
        into = {"encoded": memory.ctypes.data, "places": places.ctypes.data}
        b = self._run(f.ENCODE, box, self._in_long_runs(box, data, work), sparse=sparse, **into)
        return None if b is None else Encoded(memory.data[: b.encoded_bytes], places)

    def write_files(self, box: Box, data: Array, work: Workspace, *, sparse: bool) -> bool:
        """Write each chunk of one of `parts` to its file. False if Python must do it instead."""
        data = self._in_long_runs(box, data, work)
        return self._run(f.WRITE_FILES, box, data, sparse=sparse) is not None

    def _in_long_runs(self, box: Box, data: Array, work: Workspace) -> Array:
        if not (data.size and slots.are_needed(data, self.chunks, self._order)):
            return data
        gathered = slots.Slots(box, data, self.chunks, self._order, work)
        gathered.gather()
        return gathered.array


class _Program(NamedTuple):
    run_batch: Callable[[int, int], int]
    note_chunk: int


@functools.cache
def load() -> _Program:
    """Load the program, compiling it if need be."""
    from tpose.kernels.cpu import native
    from tpose.kernels.programs import BATCH

    run, note = (native.entry(BATCH, symbol) for symbol in _Program._fields)
    return _Program(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(run), note)
