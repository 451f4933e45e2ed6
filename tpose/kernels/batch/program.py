"""Compiled: the program's entry points."""

from __future__ import annotations

from typing import Any

from tpose.core.model import MAX_RANK
from tpose.kernels.batch import boxes, decoders, files, reading, stages
from tpose.kernels.batch import fields as f
from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled, words

_LONGEST_KEY = 20 * MAX_RANK


def run_batch(operation: int, address: int) -> int:
    """Do one of the operations in `fields` for the box of a `Batch`. 0 means that it has failed."""
    b, writing = c.batch_at(address), operation >= f.ENCODE
    for axis in range(b.rank):
        b.low[axis] = b.start[axis] // b.chunks[axis]
        b.high[axis] = (b.stop[axis] - 1) // b.chunks[axis] + 1
    memory = _allocate(b, operation)
    is_done = False
    if memory and stages.open_context(b, writing):
        if writing:
            is_done = _write(b, operation == f.WRITE_FILES)
        elif operation == f.READ_FILES:
            is_done = reading.read_files(b)
        elif operation == f.READ_SHARDS:
            is_done = reading.read_shards(b)
        else:
            is_done = reading.read_listed(b)
    stages.close_context(b, writing)
    c.call(b.free, memory)
    return int(is_done)


def note_chunk(corner: int, skipped: int, offset: int, size: int, address: int) -> int:
    """The callback of HDF5's `H5Dchunk_iter`: adds a row to the table of a `Batch`."""
    b = c.batch_at(address)
    for axis in range(b.rank):
        b.index[axis] = words(corner)[axis] // b.chunks[axis]
        if not 0 <= b.index[axis] < b.counts[axis]:  # it lies beyond an array that has shrunk
            return 0
    if b.row_count == b.table_rows:
        return 1
    row = words(b.table + 8 * f.ROW * b.row_count)
    row[f.NUMBER] = boxes.number_of(b.index, b.counts, b.rank)
    row[f.OFFSET], row[f.SIZE], row[f.SKIPPED] = offset, size, skipped & 0xFFFFFFFF
    b.row_count += 1
    return 0


@compiled
def _allocate(b: Any, operation: int) -> int:
    """All buffers in one allocation. Those that a pipeline never touches take no memory."""
    chunk = (b.largest + 64) & -64
    memory: int = c.call(
        b.malloc,
        2 * chunk + max(chunk, reading.WINDOW) + 8 * f.ROW * reading.MOST_ROWS + 128
        + decoders.LZW_TABLE_BYTES + b.prefix_length + _LONGEST_KEY
        + (reading.index_bytes(b) + 8 if operation == f.READ_SHARDS else 0),
    )  # fmt: skip
    if memory:
        b.first_buffer = (memory + 63) & -64
        b.second_buffer = b.first_buffer + chunk
        b.stored = b.second_buffer + chunk
        b.rows = b.stored + max(chunk, reading.WINDOW)
        b.result = b.rows + 8 * f.ROW * reading.MOST_ROWS
        b.lzw_table = b.result + 8
        b.path = b.lzw_table + decoders.LZW_TABLE_BYTES
        b.shard_index = (b.path + b.prefix_length + _LONGEST_KEY + 7) & -8
        c.call(b.memcpy, b.path, b.prefix, b.prefix_length)
    return memory


@compiled
def _write(b: Any, to_files: bool) -> bool:
    """Encode the chunks of the box in C order, to a file each or end to end at `b.encoded`."""
    boxes.restart(b.index, b.low, b.rank)
    place = b.places
    while True:
        boxes.measure(b)
        chunk = boxes.in_place(b)
        if not chunk:
            chunk = b.first_buffer
            if not boxes.is_whole(b):  # chunks at the edge are stored at full size
                boxes.fill(b, chunk)
            boxes.copy(b, chunk, False)
        offset, size = -1, -1  # as a shard's index marks a chunk that is left out
        if not (b.sparse and boxes.is_all_fill(b, chunk)):
            offset = b.encoded_bytes
            size = stages.encode(b, chunk, b.stored if to_files else b.encoded + offset)
            if size == 0 or (to_files and not files.write(b, b.index, b.stored, size)):
                return False
            b.encoded_bytes += size
        if not to_files:
            words(place)[0], words(place)[1] = offset, size
            place += 16
        if not boxes.advance(b.index, b.low, b.high, b.rank):
            return True


ENTRIES = run_batch, note_chunk
