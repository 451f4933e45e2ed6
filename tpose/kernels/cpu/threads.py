"""Runs a table's tiles on the caller's thread and on helpers.

The caller offers its copy on a *board* in the compiled driver, and threads claim tiles there from
counters. So a helper that wakes late, or never, is not waited for. To wake one takes as long as to
copy 1 MB, so a helper watches the board for a moment after each copy, and then serves a loop of far
smaller ones too. A `ThreadPoolExecutor` would not do: Ctrl-C in `submit` can leave its locks held
for good.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from queue import SimpleQueue
from time import perf_counter
from typing import Protocol

from tpose.core import machine
from tpose.core.access import Copy, allocate
from tpose.core.box import Array
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu import native
from tpose.kernels.cpu.fields import DATA

_IN_A_ROW = 1e-4  # seconds between two copies, for which a helper would have stayed awake
_local = threading.local()

# The board is never freed, since a helper may still watch it while the interpreter shuts down.
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_board = (ctypes.c_int64 * f.BOARD_LENGTH).from_address(_libc.malloc(8 * f.BOARD_LENGTH))


def working_memory() -> int:
    """The address of the memory that the driver works in on this thread."""
    try:
        work: int = _local.work
    except AttributeError:
        _local.memory = allocate(f.WORK_BYTES)
        _local.memory.view("i8")[f.BOARD] = ctypes.addressof(_board)
        _local.work = work = _local.memory.ctypes.data
    return work


class Table(Protocol):
    """Tiles as the driver reads them: those of a copy, or the pieces of a cast."""

    @property
    def address(self) -> int:
        """Where they lie while this object lives."""


def prepared(table: Table, threads: int | None, *, most: int, worth_waking: int) -> Copy:
    """A copy on at most `threads` threads, or with None on one for each core.

    It has work for `most` threads, and for `worth_waking` if they sleep. It takes from its arrays
    only the addresses of their first items. When it returns or raises, no thread touches them.
    """
    run_tiles = native.driver()

    def alone(target: Array, source: Array) -> None:
        run_tiles(table.address, working_memory(), id(source) + DATA, id(target) + DATA, 0, 1)

    def shared(target: Array, source: Array) -> None:
        count, first = min(most, threads or HELPERS.cores), 0
        taken, into, work = id(source) + DATA, id(target) + DATA, working_memory()
        while True:
            if HELPERS.watching < count - 1:
                HELPERS.wake(count, worth_waking)
            if not (first := run_tiles(table.address, work, taken, into, first, count)):
                break
        HELPERS.last_copy = perf_counter()

    return alone if most < 2 else shared  # so few bytes take only one of the driver's turns


class Helpers:
    """The threads that help with copies. They start when they are first wanted."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as the child of a fork must."""
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._count = self.watching = 0  # those that watch the board include any on their way
        self.cores, self.last_copy = machine.cores(), -_IN_A_ROW

    def wake(self, threads: int, worth_waking: int) -> None:
        """Send helpers to the board, for `threads` in all if copies come in a row."""
        if perf_counter() - self.last_copy > _IN_A_ROW:
            threads = min(threads, worth_waking)
        if (missing := threads - 1 - self.watching) > 0:
            self._start(threads - 1)
            for _ in range(min(missing, self._count - self.watching)):
                self._calls.put(None)
                self.watching += 1
            self.cores = machine.cores()

    def _start(self, wanted: int) -> None:
        with contextlib.suppress(RuntimeError):
            while self._count < wanted:
                threading.Thread(target=self._serve, name="tpose-kernel", daemon=True).start()
                self._count += 1

    def _serve(self) -> None:
        while True:
            self._calls.get()
            native.watcher()(ctypes.addressof(_board), working_memory())
            self.watching -= 1


def _start_afresh() -> None:
    """Clear the board, which another thread may have held at a fork."""
    _board[:] = [0] * f.BOARD_LENGTH
    _board[f.YIELD] = ctypes.cast(_libc.sched_yield, ctypes.c_void_p).value or 0
    HELPERS.forget()


HELPERS = Helpers()
_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)
