"""A contiguous array that is costly to open, such as a compressed member of a file.

Planning asks every array for its `Access`, and a dry run must not inflate any of them for that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from tpose.arrays.contiguous import contiguous_access
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB


class Deferred(LazyArray):
    """Calls `make(ordered)` at the first read. With `ordered`, that may give a stream."""

    def __init__(
        self, info: ArrayInfo, make: Callable[[bool], LazyArray], *, ordered: bool
    ) -> None:
        self.info, self._make, self._ordered = info, make, ordered
        self._lock = threading.Lock()
        self._made: LazyArray | None = None

    @property
    def access(self) -> Access:
        access = contiguous_access(self.info, writing=False, ordered=self._ordered)
        return replace(access, working=4 * MIB)  # the decompressor's buffers

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with self._lock:
            self._made = self._made or self._make(self._ordered)
        self._made.read(box, out, work)

    def second_opinion(self) -> LazyArray:
        return Deferred(self.info, lambda _: self._make(False).second_opinion(), ordered=False)
