"""Compiled: the decoders of TIFF's LZW and PackBits, of FITS's Rice, and of h5py's LZF.

The libraries' own functions do not serve. cfitsio's Rice decoder reads beyond its input, and
astropy's build of it needs the interpreter lock to report damage. imagecodecs is optional, and
h5py's LZF copies one byte at a time.

Each function reads only the `size` bytes at `data`, writes only the `wanted` bytes at `into`, and
says whether it has made all of them.
"""

from __future__ import annotations

from typing import Any

from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.filters import store
from tpose.kernels.batch.intrinsics import compiled, u8, words

_CLEAR, _END, _FIRST_FREE, _CODES = 256, 257, 258, 4096
_GOOD_BITS = 57  # in a word that starts at any bit of a byte
_WIDE = 32  # bytes that a wide copy may read or write where a single one is wanted
_STRINGS = _CODES + 1024  # libtiff lets an encoder be this late with clearing the table
LZW_TABLE_BYTES = 8 * (_STRINGS + 1) + _CLEAR + 16


@compiled
def _bits_at(data: int, size: int, bit: int) -> int:
    """A word whose first `_GOOD_BITS` are those from `bit` on. Beyond the data, they are zero."""
    first, word = bit >> 3, 0
    if first + 8 <= size:
        word = c.swapped(c.load8(data + first))
    else:
        for byte in range(first, size):
            word |= u8(data)[byte] << 56 - 8 * (byte - first)
    return word << (bit & 7)


@compiled
def prepare_lzw(table: int) -> None:
    """Point each of the first 256 codes at a byte of its own value."""
    values = table + 8 * (_STRINGS + 1)
    for code in range(_CLEAR):
        u8(values)[code] = code
        words(table)[code] = values + code
    words(table)[_CLEAR] = values + _CLEAR


@compiled
def lzw(table: int, data: int, size: int, into: int, wanted: int) -> bool:
    """A code stands for an earlier string and the byte after it, which the output already holds.

    So the table keeps only the address at which each string was written.
    """
    starts, end = words(table), into + wanted
    bit, width, free = 0, 9, _FIRST_FREE
    if c.top_bits(_bits_at(data, size, 0), width) != _CLEAR:  # as in the LZW of before TIFF 6
        return False
    while into < end:
        code = c.top_bits(_bits_at(data, size, bit), width)
        bit += width
        if bit > 8 * size or code >= free or code == _END or free == _STRINGS:
            return False
        if code == _CLEAR:
            width, free = 9, _FIRST_FREE
            continue
        starts[free] = into
        start = starts[code]
        last = starts[code + 1] - start - (code < _CLEAR)
        if into + last + 16 < end:
            c.copy16(into, start)
            done = 16
            while done < last:
                c.copy16(into + done, start + done)
                done += 16
        elif into + last < end:
            for byte in range(last):
                u8(into)[byte] = u8(start)[byte]
        else:
            return False
        u8(into)[last] = u8(start)[last]  # it may be the first byte of this very string
        into += last + 1
        free += 1
        if free == 1 << width and free < _CODES:
            width += 1
    return True


@compiled
def packbits(b: Any, data: int, size: int, into: int, wanted: int) -> bool:
    """A byte n is followed by n + 1 bytes or, above 128, by one that stands for 257 - n."""
    at, done = 0, 0
    while at < size:
        head = u8(data)[at] + 0
        count, stored = (head + 1, head + 1) if head < 128 else (257 - head, 1)
        at += 1
        if head == 128:
            continue
        if at + stored > size or done + count > wanted:
            return False
        if head < 128:
            c.call(b.memcpy, into + done, data + at, count)
        else:
            c.call(b.memset, into + done, u8(data)[at], count)
        at += stored
        done += count
    return done == wanted


@compiled
def lzf(b: Any, data: int, size: int, into: int, wanted: int) -> bool:
    """A byte n below 32 is followed by n + 1 bytes. Any other begins a repeat of earlier output.

    Its three high bits give the length, to which a further byte is added if all are set. Its low
    bits and the next byte give the distance.
    """
    start, end, stop = into, into + wanted, data + size
    while data + 1 < stop:
        head = u8(data)[0] + 0
        if head < 32:
            count, source = head + 1, data + 1
            data = source + count
            is_clear = source + _WIDE <= stop
        else:
            is_long = int(head >= 7 << 5)
            if data + is_long + 1 == stop:
                return False
            count = (head >> 5) + 2 + is_long * u8(data)[1]
            source = into - ((head & 31) << 8) - u8(data)[1 + is_long] - 1
            data += 2 + is_long
            if source < start:
                return False
            is_clear = source + min(count, 16) <= into
        if data > stop or into + count > end:
            return False
        if is_clear and into + count + _WIDE <= end:
            c.copy16(into, source)
            done = 16
            while done < count:
                c.copy16(into + done, source + done)
                done += 16
        elif source + 1 == into:
            c.call(b.memset, into, u8(source)[0], count)
        else:
            _repeat(source, into, count, end if head >= 32 else into)
        into += count
    return data == stop and into == end


@compiled
def _repeat(source: int, into: int, count: int, end: int) -> None:
    """Copy bytes that may overlap their own copy. There is room to write up to `end`."""
    stop = into + count
    while into < stop and into + 16 <= end:
        c.copy16(into, source)
        if into - source < 16:  # only so many bytes were right, and the pattern has doubled
            into += into - source
        else:
            into, source = into + 16, source + 16
    for byte in range(stop - into):
        u8(into)[byte] = u8(source)[byte]


@compiled
def rice(data: int, size: int, into: int, wanted: int, width: int, block: int) -> bool:
    """The first item of `width` bytes, then blocks of differences (FITS 4.0, section 10.4.1).

    A block starts with the number of low bits that are stored as they are. The high bits of each
    difference are given as that many zeros and a one.
    """
    head_bits, all_bits = (3, 6) if width == 1 else (4, 14) if width == 2 else (5, 25)
    count, bit, done = wanted // width, 8 * width, 0
    value = c.top_bits(_bits_at(data, size, 0), bit)
    while done < count and bit < 8 * size:
        low_bits = c.top_bits(_bits_at(data, size, bit), head_bits) - 1
        bit += head_bits
        if low_bits > all_bits:
            return False
        stop = min(done + block, count)
        if low_bits < 0 or low_bits == all_bits:  # no differences at all, or whole ones
            length = 0 if low_bits < 0 else 8 * width
            for item in range(done, stop):
                folded = c.top_bits(_bits_at(data, size, bit), length) if length else 0
                value += (folded >> 1) ^ -(folded & 1)
                store(into, item, width, value)
                bit += length
            done = stop
        # One word serves as many items as it nearly always holds, so the branch is predictable.
        group = 8 if low_bits < 4 else 4 if low_bits < 11 else 2
        while done < stop:
            word, high = _bits_at(data, size, bit), -1
            while not c.top_bits(word, 32):
                high, bit = high + 32, bit + 32
                if bit > 8 * size:
                    return False
                word = _bits_at(data, size, bit)
            last, limit = min(done + group, stop), bit + _GOOD_BITS
            while done < last:
                zeros = c.leading_zeros(word)
                length = zeros + 1 + low_bits
                if bit + length > limit:
                    break
                folded = ((high + zeros << low_bits) + c.top_bits(word, length)) & 0xFFFFFFFF
                value += (folded >> 1) ^ -(folded & 1)
                store(into, done, width, value)
                word, bit, high, done = word << length, bit + length, -1, done + 1
    return done == count and (bit + 7) >> 3 == size
