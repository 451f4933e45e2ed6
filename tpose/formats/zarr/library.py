"""Reading through zarr-python: a whole array for `--verify`, or one chunk that is in memory.

Import this module only where it is needed, since zarr-python takes a quarter of a second to load.
"""

from __future__ import annotations

import json
import math
import threading
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.dtype import VariableLengthBytes
from zarr.storage import MemoryStore

from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Box, Shape, corner, cut_on_grid, part
from tpose.core.damage import report_as_damaged
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.zarr.grid import regular
from tpose.storage.codecs import Data

# zarr-python makes a task of some kilobytes for each chunk of a call, and decodes many at once.
_CHUNKS_A_CALL, _BYTES_A_CALL = 256, 2 * MIB
_opening = threading.Lock()  # Python's warning filters are shared by all threads


def array_in_memory(document: dict[str, Any], chunks: dict[str, Any]) -> Any:
    """The array that a metadata document describes, whose store is the dictionary `chunks`."""
    version = document["zarr_format"]
    stored = {name: value for name, value in document.items() if name != "attributes"}
    if version == 2:
        stored.pop("node_type", None)
    name = "zarr.json" if version == 3 else ".zarray"
    chunks[name] = cpu.Buffer.from_bytes(json.dumps(stored).encode())
    return opened(MemoryStore(chunks), "", version)


def opened(store: Any, path: str, version: Any) -> Any:
    """An array in one of zarr-python's stores."""
    with _opening, warnings.catch_warnings(action="ignore"):
        return zarr.open_array(store, path=path, mode="r", zarr_format=version)


def scalar_document(info: ArrayInfo, fill: Any, version: Any) -> dict[str, Any]:
    """The document of one uncompressed item, which shows how zarr-python spells its type."""
    dtype, buffers = info.dtype, dict[str, Any]()
    zarr.create_array(
        MemoryStore(buffers),
        shape=(),
        dtype=(str if info.is_text else VariableLengthBytes()) if dtype.hasobject else dtype,
        fill_value=fill,
        compressors=None,
        zarr_format=version,
    )
    return dict(json.loads(buffers["zarr.json" if version == 3 else ".zarray"].to_bytes()))


def consolidate(store: Any, path: str, version: Any) -> None:
    """Bring the consolidated metadata of a group in an existing store up to date."""
    with warnings.catch_warnings(action="ignore"):  # it warns that Zarr 3 has no standard for this
        zarr.consolidate_metadata(store, path or None, zarr_format=version)


class OneChunk:
    """An array that is a single chunk of `shape`, through which one thread decodes chunks."""

    def __init__(self, document: dict[str, Any], shape: Shape) -> None:
        grid = {"chunk_grid": regular(shape)} if document["zarr_format"] == 3 else {"chunks": shape}
        self.shape = shape
        self._store: dict[str, Any] = {}
        self._array = array_in_memory(document | grid | {"shape": shape}, self._store)
        self._key = self._array.metadata.encode_chunk_key((0,) * len(shape))

    def read(self, data: Data, box: Box) -> Any:
        """The values in a part of the chunk whose bytes are `data`."""
        self._store[self._key] = cpu.Buffer.from_bytes(data)
        try:
            return self._array[box]
        finally:
            del self._store[self._key]


def deliver(values: Any, dtype: np.dtype[Any], out: Array, work: Workspace) -> None:
    """Copy what the library has returned into `out`, as items of `dtype`."""
    if out.dtype.hasobject:
        out[...] = values
    else:  # the library has swapped the bytes of a big-endian array in Zarr 3
        work.copy(out, np.asarray(values, dtype).view(out.dtype))


class LibraryReader(LazyArray):
    """zarr-python from the store to the values. It sets no limit on what a chunk decodes to.

    It therefore serves only to read again what `checked`, our reader of the same array, has read,
    or what tpose has written.
    """

    def __init__(self, array: Any, info: ArrayInfo, checked: LazyArray, label: str) -> None:
        self._array, self.info, self._checked, self._label = array, info, checked, label

    @cached_property
    def access(self) -> Access:
        access = self._checked.access
        return replace(access, working=access.working + 4 * _BYTES_A_CALL)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._checked.stored_boxes()

    def holds(self, box: Box) -> bool:
        return self._checked.holds(box)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        info, chunks = self.info, self.info.chunks or ()
        most_items = _BYTES_A_CALL // max(1, info.dtype.itemsize, self.access.item_bytes)
        items = min(_CHUNKS_A_CALL * math.prod(chunks), most_items)
        for piece in cut_on_grid(box, chunks, info.order, items):
            with report_as_damaged(self._label, f"the chunks at {corner(piece)}"):
                values = self._array[piece]
            deliver(values, info.dtype, part(out, piece, corner(box)), work)
