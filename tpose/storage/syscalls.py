"""System calls that Python lacks, or that differ between systems and between builds of Python.

Which names `os` and `fcntl` have is settled when Python is compiled. conda-forge compiles against
old system headers, so its Python lacks calls that the system has. The C library is asked for those.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import sys
from collections.abc import Iterable

# macOS refuses a read or a write of 2 GiB or more, where Linux would do a part of it.
LARGEST_TRANSFER = 1 << 30

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_RWF_NOWAIT, _F_SETPIPE_SZ, _AT_FDCWD = 8, 1031, -100  # Linux's values
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP


@functools.cache
def libc() -> ctypes.CDLL:
    """The C library of this process."""
    return ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    """The failure of this thread's last call to `libc()`."""
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def limited_preadv(descriptor: int, buffers: tuple[memoryview], offset: int, /) -> int:
    """`os.preadv` for a buffer of any length, and for a Python that was built for macOS 10."""
    memory = buffers[0][:LARGEST_TRANSFER]
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, (memory,), offset)
    data = os.pread(descriptor, min(len(memory), 1 << 20), offset)  # a small copy, for the cap
    memory[: len(data)] = data
    return len(data)


def limited_pwrite(descriptor: int, memory: memoryview, offset: int, /) -> int:
    """`os.pwrite` for a buffer of any length."""
    return os.pwrite(descriptor, memory[:LARGEST_TRANSFER], offset)


def waits_for_disk(descriptor: int, offset: int) -> bool:
    """Whether a byte of a file is known to be missing from the page cache."""
    if sys.platform != "linux" or not hasattr(libc(), "preadv2"):
        return False
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)  # a struct iovec
    count = libc().preadv2(descriptor, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT)
    return bool(count < 0 and ctypes.get_errno() == errno.EAGAIN)


def will_need(descriptor: int, offsets: Iterable[int], run: int) -> None:
    """Start to fetch runs of a file into the page cache, where the system has the means."""
    if hasattr(os, "posix_fadvise") and hasattr(os, "POSIX_FADV_WILLNEED"):
        with contextlib.suppress(OSError):
            for offset in offsets:
                os.posix_fadvise(descriptor, offset, run, os.POSIX_FADV_WILLNEED)


def allocate(descriptor: int, size: int) -> bool:
    """Reserve disk space for a file's first `size` bytes. False if the file system cannot.

    `os.posix_fallocate` will not do: on such a file system, glibc writes a byte to every block.
    """
    if sys.platform != "linux":
        return False
    while libc().fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        error = last_error()
        if error.errno in _UNSUPPORTED:
            return False
        if error.errno != errno.EINTR:
            raise error
    return True


def set_pipe_size(descriptor: int, size: int) -> None:
    """Set the size of a pipe's buffer, which only Linux can."""
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, _F_SETPIPE_SZ, size)


def sync_file(descriptor: int) -> None:
    """Make a file durable. On macOS, `fsync` alone leaves the data in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # network file systems do not support it
                raise
    os.fsync(descriptor)


def sync_file_system(descriptor: int) -> None:
    """Make durable all that was written to the file system on which an open folder lies."""
    if sys.platform == "linux":
        if libc().syncfs(descriptor):
            raise last_error()
    else:
        os.sync()
        sync_file(descriptor)  # empties the drive's cache, for every file on the drive


def exchange(first: str, second: str) -> bool:
    """Swap two folders atomically. False if the system cannot."""
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(libc(), "renameat2"):
        return bool(libc().renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0)
    return hasattr(libc(), "renamex_np") and bool(libc().renamex_np(one, other, _EXCHANGE) == 0)
