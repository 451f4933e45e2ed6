"""Measures the share of a call's processor time during which the interpreter lock is held.

A profiling timer interrupts whichever thread is running, and a compiled signal handler asks
Python whether that thread holds the lock. Threads cannot share such time, so by Amdahl's law a
share of 5 % allows 20 times the speed of one thread, however many cores there are.
"""

from __future__ import annotations

import ctypes
import functools
import signal
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

_INTERVAL = 1e-3  # seconds of processor time; the system may round it up to its own tick
_COUNTS = np.zeros(2, np.int64)  # samples without the lock, and with it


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


def projected(share: float, cores: int) -> float:
    """Times the speed of one thread, if nothing but the lock kept threads from sharing the work."""
    return 1 / (share + (1 - share) / cores)
