"""A reader of a contiguous array that is costly to open, such as a compressed member of a file.

Planning asks every array for its `Access`, and a dry run must not inflate any of them for that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from tpose.arrays.contiguous import contiguous_access
from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB


class LazyReader(Reader):
    """Calls `make` at the first read. `ordered` says that its reader will be a stream."""

    def __init__(self, info: ArrayInfo, ordered: bool, make: Callable[[], Reader]) -> None:
        self._access = contiguous_access(info, writing=False, ordered=ordered)
        self._make, self._lock = make, threading.Lock()
        self._reader: Reader | None = None

    @property
    def access(self) -> Access:
        return replace(self._access, working=4 * MIB)  # the decompressor's buffers

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with self._lock:
            self._reader = self._reader or self._make()
        self._reader.read(box, out, work)
