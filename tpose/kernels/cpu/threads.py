"""Runs a table's tiles on the caller's thread and on helpers that sleep between copies.

Threads claim tiles from a counter in the compiled driver, and a copy is over when a second
counter says that all are done. So a helper that wakes late, or never, is not waited for. A
`ThreadPoolExecutor` would not do: Ctrl-C in `submit` can leave its locks held for good.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from array import array
from queue import SimpleQueue
from typing import Protocol

from tpose.core.access import allocate
from tpose.core.box import Array
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu import native
from tpose.kernels.cpu.tables import TileTable

_NAP = 1e-4  # seconds between polls of a helper that is slow with its last tiles
_ALONE = array("q", [field == f.THREADS for field in range(f.SHARED_LENGTH)])
_local = threading.local()


def working_memory() -> int:
    """The address of the memory that the driver works in on this thread."""
    try:
        work: int = _local.work
    except AttributeError:
        _local.memory = allocate(f.WORK_BYTES)
        _local.work = work = _local.memory.ctypes.data
    return work


def copy_alone(table: TileTable, source: int, target: int) -> None:
    """Copy between two addresses on the caller's thread."""
    shared, run, work = _ALONE[:], native.driver(), working_memory()
    while run(table.address, work, source, target, shared.buffer_info()[0], f.HELP) < table.tiles:
        pass


class SharedCopy:
    """One copy that several threads work on, between the given addresses of `arrays`."""

    def __init__(
        self, table: TileTable, arrays: tuple[Array, ...], source: int, target: int
    ) -> None:
        self._table, self._arrays, self._addresses = table, arrays, (source, target)
        self._shared = array("q", [0] * f.SHARED_LENGTH)

    def run(self, threads: int) -> None:
        """When this returns or raises, no thread touches the arrays any more."""
        self._shared[f.THREADS] = threads
        try:
            HELPERS.call(self, threads - 1)
            self._finish(f.LEAD)
        except BaseException:
            self._finish(f.CANCEL)
            raise
        self._arrays = ()  # a late helper still holds the copy, and must not keep them alive

    def help(self) -> None:
        """Copy tiles until none is left to claim."""
        while self._has_tiles_left():
            self._turn(f.HELP)

    def _finish(self, role: int) -> None:
        while self._turn(role) < self._table.tiles:
            if not self._has_tiles_left():
                time.sleep(_NAP)

    def _has_tiles_left(self) -> bool:
        return self._shared[f.NEXT_TILE] < self._table.tiles

    def _turn(self, role: int) -> int:
        """See `driver.run_tiles`."""
        shared = self._shared.buffer_info()[0]
        return native.driver()(
            self._table.address, working_memory(), *self._addresses, shared, role
        )


class Shared(Protocol):
    """Work that a helper can join, such as a `SharedCopy`."""

    def help(self) -> None:
        """Do what is left, and raise nothing."""


class Helpers:
    """The threads that help with copies. They start when they are first wanted."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as the child of a fork must."""
        self._copies: SimpleQueue[Shared] = SimpleQueue()
        self._count = 0

    def call(self, copy: Shared, wanted: int) -> None:
        """Offer a copy to `wanted` helpers, or to as many as the system lets us start."""
        if self._count < wanted:
            with contextlib.suppress(RuntimeError):
                while self._count < wanted:
                    threading.Thread(target=self._serve, name="tpose-kernel", daemon=True).start()
                    self._count += 1
        for _ in range(min(wanted, self._count)):
            self._copies.put(copy)

    def _serve(self) -> None:
        while True:
            self._copies.get().help()


HELPERS = Helpers()
os.register_at_fork(after_in_child=HELPERS.forget)
