"""Frees what finished files have left in memory, which would count against the later ones' cap."""

from __future__ import annotations

import gc
import time

from tpose.core import machine
from tpose.core.sizes import MIB

# A collection takes some 30 ms, which is too long to spend on each of many small files.
_GROWTH = 4 * MIB
_PAUSE = 0.01  # seconds between two looks, in which Python makes far less garbage than that


class Collector:
    """Libraries leave a closed file's metadata in cycles, which Python collects by their count."""

    def __init__(self) -> None:
        self._resident = machine.resident_memory()
        self._next_look = 0.0

    def collect_if_grown(self) -> None:
        """Call this between two files."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _PAUSE
        if machine.resident_memory() > self._resident + _GROWTH:
            gc.collect()
            self._resident = machine.resident_memory()
