"""The CPU kernel: copies between two strided arrays at the speed of memory."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from array import array
from typing import TYPE_CHECKING

import numpy as np

from tpose.core.box import Array, Shape
from tpose.core.collapse import collapse
from tpose.kernels.cpu import fields

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from tpose.kernels.cpu.tables import Table

STREAM_BYTES = 2 << 20
"""A target this large would not stay in a core's own cache, so it is written around it."""

THREAD_BYTES = 1 << 20
"""The least work that repays waking a thread."""

_MOST_HELPERS = 255
_CACHE_BYTES = 4 << 20  # of tables, which are kept since shapes come again and again
_table_sizes: list[int] = []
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
    table = _table(target.shape, source.strides, target.strides, target.itemsize, stream, aligned)
    shared = array("q", [0] * fields.SHARED_LENGTH)
    shared[fields.THREADS] = threads = max(1, min(threads, target.nbytes // THREAD_BYTES))
    if threads == 1:
        _work(table, *addresses, shared)
        return

    # A helper that wakes late finds no tile left, and is not waited for. So helpers hold the
    # arrays through a list, which is emptied once they cannot touch them.
    arrays = [source, target]
    helpers = []
    done = 0
    try:
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
            for _ in range(threads - 1):
                helpers.append(_pool().submit(_work, table, *addresses, shared, arrays))
        done = _work(table, *addresses, shared)
    finally:
        if done < table.tiles:
            shared[fields.NEXT_TILE] = table.tiles
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
    arrays.clear()


@functools.cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MOST_HELPERS, "tpose-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


@functools.lru_cache(maxsize=1024)
def _table(
    shape: Shape, source: Shape, target: Shape, itemsize: int, stream: bool, aligned: bool
) -> Table:
    from tpose.kernels.cpu import native, tables, tiling

    copy = collapse(shape, source, target, itemsize)
    table = tables.Table(tiling.tile(copy, stream=stream, aligned=aligned), native.mover)
    _table_sizes.append(table.nbytes)
    if sum(_table_sizes) > _CACHE_BYTES:
        _table_sizes.clear()
        _table.cache_clear()
    return table


def _work(table: Table, source: int, target: int, shared: array[int], held: object = None) -> int:
    """Copy tiles until none is left to claim. Returns how many all threads have finished."""
    if not hasattr(_local, "driver"):
        from tpose.kernels.cpu import native

        _local.memory = np.empty(fields.WORK_BYTES + fields.LINE, np.uint8)
        _local.work = _local.memory.ctypes.data + -_local.memory.ctypes.data % fields.LINE
        _local.driver = native.driver()
    counters, is_caller = shared.buffer_info()[0], held is None
    while True:
        done: int = _local.driver(table.address, _local.work, source, target, counters, is_caller)
        if shared[fields.NEXT_TILE] >= table.tiles:
            return done
