"""Arrays that are costly to open, since they must first be inflated or decoded to a file.

Planning asks every array for its `Access`, and a dry run must not open any of them for that.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import partial

from tpose.arrays.contiguous import FileReader, FileWriter, contiguous_access
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, cut_on_grid, shape_of, whole
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, opaque
from tpose.core.sizes import MIB
from tpose.storage.files import File

INFLATING = 4 * MIB
"""The memory that a decompressor's buffers take."""

_DECODED_BYTES, _DECODED_CHUNKS = 4 * MIB, 256  # the most that `decoded` reads at a time


class Deferred(LazyArray):
    """The array that `make` makes for the first read. `second` gives its second opinion."""

    def __init__(
        self,
        info: ArrayInfo,
        access: Access,
        make: Callable[[Workspace], LazyArray],
        second: Callable[[], LazyArray] | None = None,
    ) -> None:
        self.info, self._access, self._make, self._second = info, access, make, second
        self._lock = threading.Lock()
        self.opened: LazyArray | None = None

    @property
    def access(self) -> Access:
        return self._access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        with self._lock:
            self.opened = self.opened or self._make(work)
        self.opened.read(box, out, work)

    def second_opinion(self) -> LazyArray:
        return self._second() if self._second else self


def inflated(info: ArrayInfo, make: Callable[[bool], LazyArray], *, ordered: bool) -> LazyArray:
    """A compressed member of a file. `make(True)` may give a stream, and `make(False)` may not."""
    access = replace(contiguous_access(info, writing=False), working=INFLATING)
    second = partial(Deferred, info, access, lambda _: make(False).second_opinion())
    return Deferred(info, replace(access, ordered=ordered), lambda _: make(ordered), second)


def decoded(stored: LazyArray, folder: str | None) -> LazyArray:
    """A chunked array, which its first read copies to an uncompressed file in `folder`.

    `--verify` reads a shuffle from that copy, since it would otherwise decode a chunk for each row.
    """
    info, own = replace(stored.info, fortran=False), stored.access

    def copy(work: Workspace) -> LazyArray:
        file, chunks = File.temporary(folder), own.chunks or ()
        file.reserve(info.nbytes)
        writer = FileWriter(file, 0, info)
        items = min(_DECODED_BYTES // info.dtype.itemsize, _DECODED_CHUNKS * math.prod(chunks))
        for box in cut_on_grid(whole(info.shape), chunks, info.order, items, own.origin):
            with work.borrowed(shape_of(box), opaque(info.dtype), info.order) as values:
                stored.read(box, values, work)
                writer.write(box, values, work)
        return FileReader(file, 0, info)

    plain = contiguous_access(info, writing=False)
    return Deferred(info, replace(plain, working=own.working, resident=own.resident), copy)
