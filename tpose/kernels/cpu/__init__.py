"""The CPU kernel: copies between two strided arrays at the speed of memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from tpose.core.box import Array, Shape
from tpose.kernels.cpu.fields import DATA, LINE

if TYPE_CHECKING:
    from tpose.core.access import Copy
    from tpose.kernels.cpu.tables import TileTable

STREAM_BYTES = 6 << 20
"""The least target that is written with non-temporal stores, which bypass the cache.

A smaller one is likely to be in the cache already. Ordinary stores are then half again as fast, and
the target's next reader finds it there.
"""

THREAD_BYTES = 1 << 20
"""The least work that repays waking a thread."""

SHARE_BYTES = 128 << 10
"""The least work for a thread that is awake."""

_LEVEL_2_BYTES = 1536 << 10  # about what a core of an Intel server has
_CACHE_BYTES = 4 << 20  # of tables, which are cached because the same shapes recur
_table_sizes: list[int] = []

# This reads an array's address in a fifth of the time of `array.ctypes.data`.
_word_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """Where an array's first item lies."""
    return _word_at(id(array) + DATA).value


def memory_to_come() -> int:
    """The resident memory that LLVM will still take: to load, and to compile a mover."""
    return (28 if f"{__name__}.native" in sys.modules else 84) << 20


def _stays_in_cache(nbytes: int) -> bool:
    """Whether a source and a target of `nbytes` each fit the level 3 cache with room to spare."""
    return 2.5 * nbytes <= _fast_level_3_bytes()


@functools.cache
def _fast_level_3_bytes() -> int:
    """The level 3 cache of a group of AMD's cores, which is twice as fast as memory; else 0.

    The cache of an Intel server is larger, but all cores share it, and one reads it little faster
    than memory.
    """
    with contextlib.suppress(OSError, ValueError), open("/proc/cpuinfo") as processor:
        if "AuthenticAMD" in processor.read(256):
            with open("/sys/devices/system/cpu/cpu0/cache/index3/size") as size:
                return int(size.read().strip().removesuffix("K")) << 10
    return 0


@functools.cache
def load() -> None:
    """Load the driver now, compiling it if need be."""
    from tpose.kernels.cpu import native

    native.driver()


def copy(
    target: Array,
    source: Array,
    threads: int | None = 1,
    stream: bool | None = None,
) -> None:
    """Copy the bytes of each item. The arrays have one shape and item size, and do not overlap.

    `threads` is the most to use, or None for every core. `stream` asks for non-temporal stores,
    which large targets get by default.
    """
    if target.nbytes:
        prepared(target, source, threads, stream)(target, source)


def prepared(target: Array, source: Array, threads: int | None, stream: bool | None = None) -> Copy:
    """`copy` with its planning done. Below `STREAM_BYTES`, it serves all arrays laid out alike."""
    nbytes = target.nbytes
    is_whole = stream is None  # the engine, which always says, copies pieces of large blocks
    if stream is None:
        stream = nbytes >= STREAM_BYTES and not _stays_in_cache(nbytes)
    phase = address(target) % LINE if stream else None
    tiles = table(
        target.shape, source.strides, target.strides, target.itemsize, stream, phase, is_whole
    )
    made: Copy = threads_module().prepared(
        tiles, threads, most=nbytes // SHARE_BYTES, worth_waking=nbytes // THREAD_BYTES
    )
    return made


@functools.cache
def threads_module() -> ModuleType:
    """Imported on first use, since that loads LLVM."""
    from tpose.kernels.cpu import threads

    return threads


@functools.lru_cache(maxsize=1024)
def table(
    shape: Shape,
    source: Shape,
    target: Shape,
    itemsize: int,
    stream: bool,
    phase: int | None,
    is_whole: bool = False,
) -> TileTable:
    """The tiles of a copy, as the driver reads them; see `tiling.tile`.

    A small copy that `is_whole`, and no piece of a larger one, is likely to be in the cache.
    """
    from tpose.kernels.cpu import native, tables, tiling

    nbytes = math.prod(shape) * itemsize
    is_far = nbytes > _LEVEL_2_BYTES and not _stays_in_cache(nbytes)
    tiles = tiling.tile(shape, source, target, itemsize, stream=stream, phase=phase, is_far=is_far)
    is_near = is_whole and not is_far and nbytes < STREAM_BYTES
    made = tables.TileTable(tiles, native.mover, is_near=is_near)
    _table_sizes.append(made.nbytes)
    if sum(_table_sizes) > _CACHE_BYTES:
        del _table_sizes[:-1]
        table.cache_clear()
    return made
