"""Readers that present another reader's array in another byte layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.model import opaque
from tpose.core.sizes import MIB


def repacked(reader: Reader, have: np.dtype[Any], want: np.dtype[Any]) -> Reader:
    """`reader` with its items laid out as `want`."""
    # Plain bytes stand for a type that NumPy lacks, and there is nothing to convert.
    typeless = any(kind.kind == "V" and kind.names is None for kind in (have, want))
    if have != want and not typeless and not have.hasobject:
        return _Repacked(reader, have, want)
    return reader


class Swapped(Reader):
    """Gives values in the other byte order, by swapping them in the caller's buffer."""

    def __init__(self, reader: Reader, dtype: np.dtype[Any]) -> None:
        self._reader, self._dtype = reader, dtype

    @property
    def access(self) -> Access:
        return self._reader.access

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._reader.read(box, out, work)
        out.view(self._dtype).byteswap(inplace=True)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._reader.stored_boxes()


class _Repacked(Reader):
    """Swaps bytes, drops padding or decodes text, for a target that needs it."""

    def __init__(self, reader: Reader, have: np.dtype[Any], want: np.dtype[Any]) -> None:
        self._reader, self._have, self._want = reader, have, want

    @property
    def access(self) -> Access:
        inner = self._reader.access
        # Text is held as read, as decoded and as encoded, each in an object of its own.
        item_size = 3 * self._have.itemsize + 256 if self._want.hasobject else 0
        return replace(inner, working=3 * inner.working + 4 * MIB, item_bytes=item_size)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        stored = work.array("repacked", out.shape, opaque(self._have), self._reader.access.order)
        self._reader.read(box, stored, work)
        values = stored.view(self._have)
        if not self._want.hasobject:
            out.view(self._want)[...] = values
        elif self._have.kind == "S":
            # NumPy ignores `errors` unless it is given the encoding too.
            out[...] = np.strings.decode(values, "utf-8", "surrogateescape")
        else:
            out[...] = values

    def holds(self, box: Box) -> bool:
        return self._reader.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._reader.stored_boxes()
