"""The CPU kernel: copies between two strided arrays at the speed of memory."""

from __future__ import annotations

import functools
import sys
import threading

import numpy as np

from tpose.core.box import Array
from tpose.core.collapse import collapse
from tpose.kernels.cpu import fields
from tpose.kernels.cpu.tiling import Tiling, tile

STREAM_BYTES = 8 << 20
"""A target this large would not stay in the cache, so it is written around it."""

THREAD_BYTES = 2 << 20
"""The least work that repays starting a thread."""

_local = threading.local()


def memory_to_come() -> int:
    """Resident memory that LLVM will still take: to compile a mover and, once, to load."""
    return (28 if f"{__name__}.native" in sys.modules else 84) << 20


def load() -> None:
    """Load the driver now, compiling it if this is the machine's first run."""
    from tpose.kernels.cpu import native

    native.driver()


def copy(
    target: Array,
    source: Array,
    threads: int = 1,
    stream: bool | None = None,
) -> None:
    """Copy the bytes of each item. The arrays have one shape and item size, and do not overlap."""
    if target.nbytes == 0:
        return
    if stream is None:
        stream = target.nbytes >= STREAM_BYTES
    addresses = source.ctypes.data, target.ctypes.data
    aligned = addresses[1] % fields.LINE == 0
    tiling = _tiling(target.shape, source.strides, target.strides, target.itemsize, stream, aligned)
    threads = min(threads, target.nbytes // THREAD_BYTES, tiling.tiles)
    if threads <= 1:
        _run(tiling, *addresses, 0, tiling.tiles)
        return

    # Several shares a thread, so that one slowed by a neighbour does not hold up the rest.
    shares = min(tiling.tiles, 8 * threads, target.nbytes // THREAD_BYTES)
    waiting = list(range(shares))[::-1]

    def work(_alive: object = (source, target)) -> None:
        while True:
            try:
                share = waiting.pop()
            except IndexError:
                return
            first, last = (tiling.tiles * edge // shares for edge in (share, share + 1))
            _run(tiling, *addresses, first, last)

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()


@functools.lru_cache(maxsize=256)
def _tiling(
    shape: tuple[int, ...],
    source: tuple[int, ...],
    target: tuple[int, ...],
    itemsize: int,
    stream: bool,
    aligned: bool,
) -> Tiling:
    from tpose.kernels.cpu import native

    tiling = tile(collapse(shape, source, target, itemsize), stream=stream, aligned=aligned)
    if tiling.mover:
        tiling.table[fields.MOVER] = native.mover(*tiling.mover)
    return tiling


def _run(tiling: Tiling, source: int, target: int, first: int, last: int) -> None:
    if not hasattr(_local, "driver"):
        from tpose.kernels.cpu import native

        _local.memory = np.empty(fields.WORK_BYTES + fields.LINE, np.uint8)
        _local.work = _local.memory.ctypes.data + -_local.memory.ctypes.data % fields.LINE
        _local.driver = native.driver()
    _local.driver(tiling.table.buffer_info()[0], _local.work, source, target, first, last)
