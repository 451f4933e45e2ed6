"""Measures the parts of a job that threads cannot share: the interpreter lock, and a file's lock.

A profiling timer interrupts whichever thread is running, and a compiled signal handler asks
Python whether that thread holds the lock. Threads cannot share such time, so by Amdahl's law a
share of 5 % allows 20 times the speed of one thread, however many cores there are.
h5py's lock and the scheduler's are held around Python code, so they are within that share.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

_INTERVAL = 1e-3  # seconds of processor time; the system may round it up to its own tick
_COUNTS = np.zeros(2, np.int64)  # samples without the lock, and with it
_COUNTERS = Path("/proc/self/io")


@functools.cache
def _handler() -> Any:
    check = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    holds_lock = ctypes.CFUNCTYPE(ctypes.c_int)(check)
    counts = _COUNTS.ctypes.data

    @numba.extending.intrinsic
    def count(_typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            one = context.get_constant(numba.int64, 1)
            pointer = builder.inttoptr(arguments[0], one.type.as_pointer())
            builder.atomic_rmw("add", pointer, one, "monotonic")

        return numba.void(numba.int64), generate

    @numba.cfunc("void(int32)")
    def sample(_signal: int) -> None:
        count(counts + 8 * (holds_lock() != 0))

    return sample


def lock_share(function: Callable[[], object], samples: int) -> float:
    """Call `function` until that many samples are taken, and return the share with the lock."""
    install = ctypes.CDLL(None).signal
    install.argtypes = [ctypes.c_int, ctypes.c_void_p]
    install(signal.SIGPROF, _handler().address)
    _COUNTS[:] = 0
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)
    try:
        while _COUNTS.sum() < samples:
            function()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return float(_COUNTS[1] / _COUNTS.sum())


def writing_seconds(function: Callable[[], object], path: Path) -> float:
    """The time of bare writes to one new file, as many and as long as those of `function`.

    ext4 and XFS let only one thread at a time write to a file through the page cache. The writes
    are counted by Linux, and elsewhere the result is 0.
    """
    if not _COUNTERS.exists():
        return 0.0
    before = _writes()
    function()
    calls, nbytes = (_writes() - before).tolist()
    run = bytes(nbytes // calls)
    offsets = (np.random.default_rng(0).permutation(calls) * len(run)).tolist()
    return min(_write(path, run, offsets) for _ in range(3))


def _write(path: Path, run: bytes, offsets: list[int]) -> float:
    with path.open("wb") as file:
        path.unlink()
        os.posix_fallocate(file.fileno(), 0, len(run) * len(offsets))
        start = time.perf_counter()
        for offset in offsets:
            os.pwrite(file.fileno(), run, offset)
        return time.perf_counter() - start


def _writes() -> Any:
    counters = dict(line.split(": ") for line in _COUNTERS.read_text().splitlines())
    return np.array([int(counters["syscw"]), int(counters["wchar"])])


def projected(share: float, cores: int) -> float:
    """Times the speed of one thread, if threads could share all work but `share` of it."""
    return 1 / (share + (1 - share) / cores)
