"""Compiled: opens and creates the files of a Zarr array, which are named by their index."""

from __future__ import annotations

from typing import Any

from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled, u8

ABSENT, FAILED = -1, -2  # instead of a descriptor

_SLASH, _ZERO = ord("/"), ord("0")


@compiled
def open_to_read(b: Any, index: Any) -> int:
    """A descriptor, or ABSENT, or FAILED."""
    _spell(b, index)
    descriptor: int = c.call_open(b.open, b.path, b.read_flags)
    if descriptor >= 0:
        return descriptor
    return ABSENT if _is_missing(b) else FAILED


@compiled
def write(b: Any, index: Any, data: int, size: int) -> bool:
    """Create or replace a file, and the folders above it. False if that has failed."""
    length = _spell(b, index)
    descriptor = c.call_open(b.open, b.path, b.write_flags, 0o666)
    if descriptor < 0 and _is_missing(b):
        _make_folders(b, length)
        descriptor = c.call_open(b.open, b.path, b.write_flags, 0o666)
    if descriptor < 0:
        return False
    written = c.call(b.write, descriptor, data, size)
    # Network file systems report a failed write when the file is closed.
    return bool(c.call_int(b.close, descriptor) == 0 and written == size)


@compiled
def _is_missing(b: Any) -> bool:
    return bool(c.ints(c.call(b.errno_address))[0] == b.no_such_file)


@compiled
def _make_folders(b: Any, length: int) -> None:
    """From the deepest folder that exists. Another thread may be making the same ones."""
    path, end = u8(b.path), length - 1
    while end > b.root_length and (path[end] != _SLASH or not _make_folder(b, end)):
        end -= 1
    for later in range(end + 1, length):
        if path[later] == _SLASH:
            _make_folder(b, later)


@compiled
def _make_folder(b: Any, end: int) -> bool:
    """Make the folder that the path names up to `end`. False if its parent is missing."""
    u8(b.path)[end] = 0
    has_parent = c.call_int(b.mkdir, b.path, 0o777) == 0 or not _is_missing(b)
    u8(b.path)[end] = _SLASH
    return has_parent


@compiled
def _spell(b: Any, index: Any) -> int:
    """Write an index after the prefix in `b.path`, and return the path's length."""
    path = u8(b.path)
    end: int = b.prefix_length
    for axis in range(b.rank):
        digits, rest = 1, index[axis] // 10
        while rest:
            digits, rest = digits + 1, rest // 10
        rest = index[axis]
        for digit in range(digits - 1, -1, -1):
            path[end + digit] = _ZERO + rest % 10
            rest //= 10
        path[end + digits] = b.separator
        end += digits + 1
    path[end - 1] = 0
    return end - 1
