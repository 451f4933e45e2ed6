"""Readers that present another reader's array with more axes, or in another byte layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box, whole
from tpose.core.model import opaque
from tpose.core.sizes import MIB


def presented(reader: Reader, added: int, have: np.dtype[Any], want: np.dtype[Any]) -> Reader:
    """`reader` with `added` last axes of length 1, and its items laid out as `want`."""
    # Plain bytes stand for a type that NumPy lacks, and there is nothing to convert.
    typeless = any(kind.kind == "V" and kind.names is None for kind in (have, want))
    if have != want and not typeless and not have.hasobject:
        reader = _Repacked(reader, have, want)
    return _Expanded(reader, added) if added else reader


class Swapped(Reader):
    """The same values in the other byte order, swapped where they are read to."""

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


class _Expanded(Reader):
    def __init__(self, reader: Reader, added: int) -> None:
        self._reader, self._added = reader, added

    @property
    def access(self) -> Access:
        inner, ones = self._reader.access, (1,) * self._added
        rank = len(inner.order)
        return replace(
            inner,
            order=(*range(rank, rank + self._added), *inner.order),
            chunks=(inner.chunks and inner.chunks + ones) or None,
            shards=(inner.shards and inner.shards + ones) or None,
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        self._reader.read(box[: -self._added], out.squeeze(tuple(range(-self._added, 0))), work)

    def holds(self, box: Box) -> bool:
        return self._reader.holds(box[: -self._added])

    def stored_boxes(self) -> Iterable[Box] | None:
        boxes, added = self._reader.stored_boxes(), whole((1,) * self._added)
        return None if boxes is None else (box + added for box in boxes)


class _Repacked(Reader):
    """Swaps bytes, drops padding or decodes text, for a target that needs it."""

    def __init__(self, reader: Reader, have: np.dtype[Any], want: np.dtype[Any]) -> None:
        self._reader, self._have, self._want = reader, have, want

    @property
    def access(self) -> Access:
        inner = self._reader.access
        # Text is held as read, as decoded and as encoded, each in an object of its own.
        held = 3 * self._have.itemsize + 256 if self._want.hasobject else 0
        return replace(inner, working=3 * inner.working + 4 * MIB, item_bytes=held)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        stored = work.array("repacked", out.shape, opaque(self._have), self._reader.access.order)
        self._reader.read(box, stored, work)
        values = stored.view(self._have)
        if not self._want.hasobject:
            out.view(self._want)[...] = values
        elif self._have.kind == "S":
            out[...] = np.strings.decode(values, errors="surrogateescape")
        else:
            out[...] = values

    def holds(self, box: Box) -> bool:
        return self._reader.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._reader.stored_boxes()
