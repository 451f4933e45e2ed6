"""Compiled: takes one chunk through its stages, as `storage/codecs.py` does in Python.

Every decoder is told the exact size of its result, and has no more room than that. A chunk that
is damaged, or only unusual, makes the call fail, and Python then handles it and names the cause.
"""

from __future__ import annotations

from typing import Any

from tpose.kernels.batch import boxes, decoders, filters
from tpose.kernels.batch import fields as f
from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled, u8

_ZSTD_LEVEL, _ZSTD_CHECKSUM = 100, 201  # ZSTD_cParameter, in zstd.h
_BLOSC_HEADER = 16
_LZ4_HEADER = 16  # of the HDF5 filter: the size in all, of a block, and of the first stored block


@compiled
def open_context(b: Any, writing: bool) -> bool:
    """Make the compressor's state, which all chunks of the batch share."""
    for stage in range(b.stage_count):
        kind = b.kinds[stage]
        if kind == f.LZW:
            decoders.prepare_lzw(b.lzw_table)
        if kind == f.ZSTD:
            b.context = c.call(b.ZSTD_createCCtx if writing else b.ZSTD_createDCtx)
            if writing and b.context:
                c.call(b.ZSTD_CCtx_setParameter, b.context, _ZSTD_LEVEL, b.levels[stage])
                c.call(b.ZSTD_CCtx_setParameter, b.context, _ZSTD_CHECKSUM, b.options[stage])
            return bool(b.context)
        if kind <= f.GZIP:
            if writing:
                b.context = c.call(b.libdeflate_alloc_compressor, b.levels[stage])
            else:
                b.context = c.call(b.libdeflate_alloc_decompressor)
            return bool(b.context)
    return True


@compiled
def close_context(b: Any, writing: bool) -> None:
    """Free what `open_context` has made."""
    if b.context and b.ZSTD_freeCCtx:
        c.call(b.ZSTD_freeCCtx if writing else b.ZSTD_freeDCtx, b.context)
    elif b.context:
        free = b.libdeflate_free_compressor if writing else b.libdeflate_free_decompressor
        c.call(free, b.context)


@compiled
def decode(b: Any, data: int, size: int, skipped: int, place: int) -> int:
    """The address of the decoded chunk, or 0. If `place` is not 0, the last stage writes there."""
    for stage in range(b.stage_count - 1, -1, -1):
        if skipped >> stage & 1:
            continue
        kind = b.kinds[stage]
        if kind >= f.CRC32C:
            size -= 4
            if size <= 0 or _checksum(b, kind, data, size) != _number(data + size, 4, False):
                return 0
            continue
        wanted, is_last = b.plain_bytes, True
        for earlier in range(stage):
            if not skipped >> earlier & 1:
                wanted += 4 * (b.kinds[earlier] >= f.CRC32C)
                if b.kinds[earlier] == f.QUANTIZED:
                    wanted = wanted // b.itemsize * 4
                is_last = False
        into = place if place and is_last else _other_buffer(b, data)
        if not _undo(b, stage, data, size, into, wanted):
            return 0
        data, size = into, wanted
    return data if size == b.plain_bytes else 0


@compiled
def encode(b: Any, data: int, target: int) -> int:
    """Encode a chunk to `target`, which has room for `b.largest` bytes. The size, or 0."""
    size: int = b.plain_bytes
    last_move = -1  # checksums are appended where the bytes lie
    for stage in range(b.stage_count):
        if b.kinds[stage] < f.CRC32C:
            last_move = stage
    for stage in range(b.stage_count):
        kind = b.kinds[stage]
        into = target if stage >= last_move else _other_buffer(b, data)
        if kind >= f.CRC32C:
            if into != data:
                c.call(b.memcpy, into, data, size)
            _put_number(into + size, _checksum(b, kind, into, size), 4, False)
            size += 4
        else:
            size = _apply(b, stage, data, size, into, b.largest - 4 * f.MOST_STAGES)
            if size <= 0:
                return 0
        data = into
    if data != target:
        c.call(b.memcpy, target, data, size)
    return size


@compiled
def has_valid_crc32c(b: Any, data: int, size: int) -> bool:
    """Whether the four bytes after the data are its checksum."""
    return bool(_checksum(b, f.CRC32C, data, size) == _number(data + size, 4, False))


@compiled
def _other_buffer(b: Any, data: int) -> int:
    buffer: int = b.second_buffer if data == b.first_buffer else b.first_buffer
    return buffer


@compiled
def _undo(b: Any, stage: int, data: int, size: int, into: int, wanted: int) -> bool:
    """Whether a stage has made exactly `wanted` bytes."""
    kind = b.kinds[stage]
    if kind == f.ZSTD:
        return bool(c.call(b.ZSTD_decompressDCtx, b.context, into, wanted, data, size) == wanted)
    if kind <= f.GZIP:
        inflate = b.libdeflate_gzip_decompress_ex if kind else b.libdeflate_zlib_decompress_ex
        failed = c.call_int(inflate, b.context, data, size, into, wanted, b.result, 0)
        # libdeflate stops after one member of a gzip file, and more may follow.
        return not failed and (kind == f.ZLIB or c.words(b.result)[0] == size)
    if kind == f.BLOSC:
        # The library trusts the sizes in the header.
        if size < _BLOSC_HEADER or _number(data + 12, 4, False) > size:
            return False
        if _number(data + 4, 4, False) != wanted:
            return False
        return bool(c.call_int(b.blosc_decompress_ctx, data, into, wanted, 1) == wanted)
    if kind == f.LZ4:
        if size < 4 or _number(data, 4, False) != wanted:
            return False
        return bool(c.call_int(b.LZ4_decompress_safe, data + 4, into, size - 4, wanted) == wanted)
    if kind == f.BLOCKED_LZ4:
        return bool(_undo_blocked_lz4(b, data, size, into, wanted))
    if kind == f.LZF:
        return decoders.lzf(b, data, size, into, wanted)
    if kind == f.LZW:
        return decoders.lzw(b.lzw_table, data, size, into, wanted)
    if kind == f.PACKBITS:
        return decoders.packbits(b, data, size, into, wanted)
    if kind == f.RICE:
        return decoders.rice(data, size, into, wanted, b.widths[stage], b.levels[stage])
    return _undo_filter(b, stage, data, size, into, wanted)


@compiled
def _undo_filter(b: Any, stage: int, data: int, size: int, into: int, wanted: int) -> bool:
    kind, width, level = b.kinds[stage], b.widths[stage], b.levels[stage]
    row = level * width if kind == f.DELTA else level if kind == f.SHUFFLE and level else size
    if size != (wanted // width * 4 if kind == f.QUANTIZED else wanted) or size % row:
        return False
    for each in range(size // row):
        start = each * row
        if kind == f.SHUFFLE:
            filters.unshuffle(into + start, data + start, row, width)
        elif kind == f.DELTA:
            filters.accumulate(into + start, data + start, level, width, b.options[stage])
        elif kind == f.SWAP:
            filters.swap(into, data, size, width)
        else:
            number = boxes.number_of(b.index, b.counts, b.rank)
            filters.unquantize(b, stage, number, into, data, size // 4)
    return True


@compiled
def _undo_blocked_lz4(b: Any, data: int, size: int, into: int, wanted: int) -> bool:
    if size < _LZ4_HEADER or _number(data, 8, True) != wanted:
        return False
    step, at, end, done = _number(data + 8, 4, True), data + 12, data + size, 0
    while step and done < wanted and at + 4 <= end:
        plain, length = min(step, wanted - done), _number(at, 4, True)
        at += 4
        if at + length > end:
            return False
        if length == plain:
            c.call(b.memcpy, into + done, at, plain)
        elif c.call_int(b.LZ4_decompress_safe, at, into + done, length, plain) != plain:
            return False
        at += length
        done += plain
    return done == wanted


@compiled
def _apply(b: Any, stage: int, data: int, size: int, into: int, room: int) -> int:
    """The size of what a stage makes. It is not positive if the stage has failed."""
    kind, level, width = b.kinds[stage], b.levels[stage], b.widths[stage]
    made: int = size
    if kind == f.ZSTD:
        made = c.call(b.ZSTD_compress2, b.context, into, room, data, size)
    elif kind <= f.GZIP:
        deflate = b.libdeflate_gzip_compress if kind else b.libdeflate_zlib_compress
        made = c.call(deflate, b.context, data, size, into, room)
    elif kind == f.BLOSC:
        made = c.call_int(
            b.blosc_compress_ctx, level, b.options[stage], width, size, data, into,
            size + _BLOSC_HEADER, b.blosc_compressor, 0, 1,
        )  # fmt: skip
    elif kind == f.LZ4:
        _put_number(into, size, 4, False)
        made = c.call_int(b.LZ4_compress_fast, data, into + 4, size, room - 4, 1)
        made = made + 4 if made > 0 else 0
    elif kind == f.BLOCKED_LZ4:
        block = into + _LZ4_HEADER
        made = c.call_int(b.LZ4_compress_fast, data, block, size, room - _LZ4_HEADER, 1)
        if not 0 < made < size:  # a block of its full length is read as uncompressed
            c.call(b.memcpy, block, data, size)
            made = size
        _put_number(into, size, 8, True)
        _put_number(into + 8, size << 32 | made, 8, True)
        made += _LZ4_HEADER
    elif kind == f.LZF:
        made = c.call_int(b.lzf_compress, data, size, into, room)
    else:
        filters.shuffle(into, data, size, width)
    return made


@compiled
def _checksum(b: Any, kind: int, data: int, size: int) -> int:
    if kind == f.CRC32C:
        return int(c.call_int(b.crc32c_value, data, size) & 0xFFFFFFFF)
    return int(filters.fletcher32(data, size))


@compiled
def _number(address: int, length: int, big_endian: bool) -> int:
    """The unsigned number in `length` bytes."""
    value = 0
    for byte in range(length):
        value = value << 8 | u8(address)[byte if big_endian else length - 1 - byte]
    return value


@compiled
def _put_number(address: int, value: int, length: int, big_endian: bool) -> None:
    for byte in range(length):
        u8(address)[length - 1 - byte if big_endian else byte] = value >> 8 * byte
