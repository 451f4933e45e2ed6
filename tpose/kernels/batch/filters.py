"""Compiled: the filters around a compressor, which no library at hand exports."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled, u8

_FLETCHER_BLOCK = 1 << 16  # words whose sums cannot overflow
_NAN4, _NAN8 = 0x7FC << 20, 0x7FF8 << 48


@compiled
def shuffle(target: int, source: int, size: int, width: int) -> None:
    """Group the bytes of items of `width` bytes. What is left after the last item stays."""
    count = size // width
    for byte in range(width):
        plane, shift = u8(target + byte * count), 8 * byte
        # Whole items are loaded and narrowed, since LLVM vectorises that and not a stride.
        if width == 2:
            for item in range(count):
                plane[item] = np.uint32(c.u16(source)[item]) >> np.uint32(shift)
        elif width == 4:
            for item in range(count):
                plane[item] = c.u32(source)[item] >> np.uint32(shift)
        elif width == 8:
            for item in range(count):
                plane[item] = c.u64(source)[item] >> np.uint64(shift)
        else:
            for item in range(count):
                plane[item] = u8(source)[item * width + byte]
    _copy_rest(target, source, count * width, size)


@compiled
def unshuffle(target: int, source: int, size: int, width: int) -> None:
    """Undo `shuffle`."""
    count, planes = size // width, u8(source)
    if width == 2:
        for item in range(count):
            c.u16(target)[item] = planes[item] | planes[count + item] << 8
    elif width == 4:
        for item in range(count):
            c.u32(target)[item] = _four_bytes(source + item, count)
    elif width == 8:
        for item in range(count):
            high = _four_bytes(source + 4 * count + item, count)
            c.u64(target)[item] = _four_bytes(source + item, count) | high << 32
    else:
        for byte in range(width):
            for item in range(count):
                u8(target)[item * width + byte] = planes[byte * count + item]
    _copy_rest(target, source, count * width, size)


@compiled
def _four_bytes(first: int, step: int) -> int:
    at = u8(first)
    value: int = at[0] | at[step] << 8 | at[2 * step] << 16 | at[3 * step] << 24
    return value


@compiled
def _copy_rest(target: int, source: int, start: int, stop: int) -> None:
    for byte in range(start, stop):
        u8(target)[byte] = u8(source)[byte]


@compiled
def _load(items: int, index: int, width: int) -> int:
    if width == 1:
        return int(u8(items)[index] + 0)
    if width == 2:
        return int(c.u16(items)[index] + 0)
    return int(c.ints(items)[index] + 0 if width == 4 else c.words(items)[index])


@compiled
def store(items: int, index: int, width: int, value: int) -> None:
    """Set an item of 1, 2, 4 or 8 bytes to the low bits of `value`."""
    if width == 1:
        u8(items)[index] = value
    elif width == 2:
        c.u16(items)[index] = value
    elif width == 4:
        c.u32(items)[index] = value
    else:
        c.words(items)[index] = value


@compiled
def swap(target: int, source: int, size: int, width: int) -> None:
    """Reverse the bytes of each item."""
    for item in range(size // width):
        store(target, item, width, c.top_bits(c.swapped(_load(source, item, width)), 8 * width))


@compiled
def accumulate(target: int, source: int, count: int, width: int, step: int) -> None:
    """Undo TIFF's predictor in a row of `count` items: add to each the one `step` before it."""
    for first in range(step):
        total, item = 0, first
        while item < count:
            total = c.wrapping_sum(total, _load(source, item, width))
            store(target, item, width, total)
            item += step


@compiled
def unquantize(b: Any, stage: int, number: int, target: int, source: int, count: int) -> None:
    """The floats that the 32-bit integers of the FITS tile `number` stand for."""
    row, width, dither = b.stage_table + 24 * number, b.widths[stage], b.options[stage]
    scale, zero, blank = c.f64(row)[0], c.f64(row)[1], c.words(row)[2]
    if dither:  # astropy's own function, so that it rounds as astropy does on every processor
        c.call_unquantize(
            b.unquantize_i4r4 if width == 4 else b.unquantize_i4r8, number + b.levels[stage],
            source, count, c.words(row)[0], c.words(row)[1], dither, target, b.result,
        )  # fmt: skip
    for item in range(count):
        stored = c.ints(source)[item]
        if stored == blank:
            store(target, item, width, _NAN4 if width == 4 else _NAN8)
        elif not dither and width == 4:
            c.f32(target)[item] = stored * scale + zero
        elif not dither:
            c.f64(target)[item] = stored * scale + zero


@compiled
def fletcher32(data: int, size: int) -> int:
    """HDF5's checksum: two running sums of big-endian words, each folded to 16 bits."""
    low, high, words = 0, 0, size // 2
    for start in range(0, words, _FLETCHER_BLOCK):
        block, count = c.u16(data + 2 * start), min(_FLETCHER_BLOCK, words - start)
        total, weighted = 0, 0
        for number in range(count):
            stored = block[number]
            word = (stored & 0xFF) << 8 | stored >> 8
            total += word
            weighted += word * ((count - number) & 0xFFFFFFFF)
        high = _folded(high + count * low + weighted)
        low = _folded(low + total)
    if size % 2:
        low = _folded(low + (u8(data)[size - 1] << 8))
        high = _folded(high + low)
    return high << 16 | low


@compiled
def _folded(total: int) -> int:
    """Modulo 65535, except that only a sum of zero gives zero."""
    return (total - 1) % 0xFFFF + 1 if total else 0
