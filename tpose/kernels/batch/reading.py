"""Compiled: fills a box from its chunks, which are files, parts of shards, or parts of one file.

Each function returns False as soon as anything is out of the ordinary.
"""

from __future__ import annotations

from typing import Any

from tpose.kernels.batch import boxes, files, stages
from tpose.kernels.batch import fields as f
from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled, words

WINDOW = 256 << 10  # bytes of one read; they stay in the level 2 cache until they are decoded
MOST_ROWS = 2048  # chunks that are sorted by their offset at a time
_GAP = 8 << 10  # unwanted bytes between two chunks that cost less than another call
_LAST_OFFSET = 1 << 62
_SEEK_END = 2


@compiled
def read_files(b: Any) -> bool:
    """Each chunk is a file."""
    boxes.restart(b.index, b.low, b.rank)
    while True:
        descriptor = files.open_to_read(b, b.index)
        if descriptor >= 0:
            size = c.call(b.pread, descriptor, b.stored, b.largest + 1, 0)
            c.call(b.close, descriptor)
            if not (0 < size <= b.largest and _deliver(b, b.stored, size, 0)):
                return False
        elif descriptor == files.FAILED or not _deliver_fill(b):
            return False
        if not boxes.advance(b.index, b.low, b.high, b.rank):
            return True


@compiled
def read_listed(b: Any) -> bool:
    """All chunks lie in one file, or in memory, and a table says where."""
    table = words(b.table)
    boxes.restart(b.cursor, b.low, b.rank)
    while True:
        number = boxes.number_of(b.cursor, b.counts, b.rank)
        low, high = 0, b.table_rows
        while low < high:
            middle = (low + high) // 2
            if table[f.ROW * middle] < number:
                low = middle + 1
            else:
                high = middle
        row = words(b.table + 8 * f.ROW * low)
        boxes.restart(b.index, b.cursor, b.rank)
        if low == b.table_rows or row[f.NUMBER] != number:
            if not _deliver_fill(b):
                return False
        else:
            # HDF5 may keep the chunks at the edge unfiltered, and only the library can tell.
            is_plain = b.stage_count and not b.clipped and row[f.SIZE] == b.chunk_bytes
            if is_plain and boxes.is_at_edge(b):
                return False
            if not _queue(b, number, row[f.OFFSET], row[f.SIZE], row[f.SKIPPED]):
                return False
        if not boxes.advance(b.cursor, b.low, b.high, b.rank):
            return bool(_read_queued(b))


@compiled
def read_shards(b: Any) -> bool:
    """Each shard is a file of chunks, with an index of their offsets and sizes."""
    for axis in range(b.rank):
        b.shard_low[axis] = b.low[axis] // b.per_shard[axis]
        b.shard_high[axis] = (b.high[axis] - 1) // b.per_shard[axis] + 1
    boxes.restart(b.shard, b.shard_low, b.rank)
    while True:
        b.descriptor = files.open_to_read(b, b.shard)
        is_read = b.descriptor != files.FAILED and _read_shard(b)
        if b.descriptor >= 0:
            c.call(b.close, b.descriptor)
        if not is_read:
            return False
        if not boxes.advance(b.shard, b.shard_low, b.shard_high, b.rank):
            return True


@compiled
def _read_shard(b: Any) -> bool:
    """The cursor counts chunks from the corner of the shard."""
    first, last = 0, 0
    for axis in range(b.rank):
        per_shard = b.per_shard[axis]
        b.cursor_low[axis] = max(0, b.low[axis] - b.shard[axis] * per_shard)
        b.cursor_high[axis] = min(per_shard, b.high[axis] - b.shard[axis] * per_shard)
        first = first * per_shard + b.cursor_low[axis]
        last = last * per_shard + b.cursor_high[axis] - 1
    if b.descriptor >= 0 and not _read_index(b, first, last):
        return False
    boxes.restart(b.cursor, b.cursor_low, b.rank)
    while True:
        for axis in range(b.rank):
            b.index[axis] = b.shard[axis] * b.per_shard[axis] + b.cursor[axis]
        entry = words(b.shard_index + 16 * boxes.number_of(b.cursor, b.per_shard, b.rank))
        if b.descriptor < 0:
            is_done = _deliver_fill(b)
        elif entry[0] == -1 and entry[1] == -1:
            _place_fill(b)
            is_done = True
        else:
            is_done = _queue(b, boxes.number_of(b.index, b.counts, b.rank), entry[0], entry[1], 0)
        if not is_done:
            return False
        if not boxes.advance(b.cursor, b.cursor_low, b.cursor_high, b.rank):
            return bool(_read_queued(b))


@compiled
def index_bytes(b: Any) -> int:
    """The size of a shard's index, without its checksum."""
    size = 16
    for axis in range(b.rank):
        size *= b.per_shard[axis]
    return size


@compiled
def _read_index(b: Any, first: int, last: int) -> bool:
    """Read the entries from `first` to `last`, or all if the checksum has not been tested yet."""
    size = index_bytes(b)
    length = size + 4 * b.index_has_checksum
    start = 0 if b.index_at_start else c.call(b.lseek, b.descriptor, 0, _SEEK_END) - length
    if start < 0:
        return False
    mark = 1 + boxes.number_of(b.shard, b.counts, b.rank)
    slot = words(b.checked + 8 * (mark % f.CHECKED_SLOTS))
    if slot[0] == mark:
        skip, length = 16 * first, 16 * (last + 1 - first)
        got = c.call(b.pread, b.descriptor, b.shard_index + skip, length, start + skip)
        return bool(got == length)
    if c.call(b.pread, b.descriptor, b.shard_index, length, start) != length:
        return False
    if b.index_has_checksum and not stages.has_valid_crc32c(b, b.shard_index, size):
        return False
    slot[0] = mark
    return True


@compiled
def _queue(b: Any, number: int, offset: int, size: int, skipped: int) -> bool:
    """Note a chunk of the open file, so that it is read together with its neighbours."""
    if not (0 <= offset < _LAST_OFFSET and 0 < size <= b.largest):
        return False
    row = words(b.rows + 8 * f.ROW * b.row_count)
    row[f.NUMBER], row[f.OFFSET], row[f.SIZE], row[f.SKIPPED] = number, offset, size, skipped
    b.row_count += 1
    return bool(b.row_count < MOST_ROWS or _read_queued(b))


@compiled
def _read_queued(b: Any) -> bool:
    count, b.row_count = b.row_count, 0
    if b.descriptor == f.IN_MEMORY:
        for each in range(count):
            row = words(b.rows + 8 * f.ROW * each)
            boxes.go_to(b, row[f.NUMBER])
            if not _deliver(b, row[f.OFFSET], row[f.SIZE], row[f.SKIPPED]):
                return False
        return True
    _sort_by_offset(b.rows, count)
    first = 0
    while first < count:
        start = end = words(b.rows)[f.ROW * first + f.OFFSET]
        last = first
        while last < count:
            row = words(b.rows + 8 * f.ROW * last)
            reach = row[f.OFFSET] + row[f.SIZE]
            if last > first and (row[f.OFFSET] > end + _GAP or reach > start + WINDOW):
                break
            end = max(end, reach)
            last += 1
        if c.call(b.pread, b.descriptor, b.stored, end - start, start) != end - start:
            return False
        for each in range(first, last):
            row = words(b.rows + 8 * f.ROW * each)
            boxes.go_to(b, row[f.NUMBER])
            if not _deliver(b, b.stored + row[f.OFFSET] - start, row[f.SIZE], row[f.SKIPPED]):
                return False
        first = last
    return True


@compiled
def _sort_by_offset(address: int, count: int) -> None:
    """Shell's sort, which needs no memory and is quick on rows that are mostly in order."""
    rows, gap = words(address), count
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        step = f.ROW * gap
        for later in range(step, f.ROW * count, f.ROW):
            at = later
            while at >= step and rows[at - step + f.OFFSET] > rows[at + f.OFFSET]:
                for word in range(at, at + f.ROW):
                    rows[word], rows[word - step] = rows[word - step], rows[word]
                at -= step


@compiled
def _deliver(b: Any, data: int, size: int, skipped: int) -> bool:
    """Decode the chunk at hand into the box."""
    boxes.measure(b)
    place = boxes.in_place(b)
    chunk = stages.decode(b, data, size, skipped, place)
    if chunk and chunk != place:
        boxes.copy(b, chunk, True)
    return bool(chunk)


@compiled
def _deliver_fill(b: Any) -> bool:
    """For a chunk that was not found, if the caller vouches that such a chunk is all fill."""
    if b.sparse:
        _place_fill(b)
    return bool(b.sparse)


@compiled
def _place_fill(b: Any) -> None:
    boxes.measure(b)
    boxes.fill(b, b.first_buffer)
    boxes.copy(b, b.first_buffer, True)
