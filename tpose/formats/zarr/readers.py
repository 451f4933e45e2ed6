"""The readers of a Zarr array that jobs and views use. Both fetch and decompress within limits."""

from __future__ import annotations

import itertools
import math
import sys
import threading
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from tpose.arrays.chunked import fill_item, item_bytes
from tpose.core.access import Access, LazyArray, Workspace, laid_out
from tpose.core.box import Array, Box, Shape, corner, part, relative
from tpose.core.damage import report_as_damaged
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.batches import batches_of, can_batch
from tpose.formats.zarr.chunks import per_shard, store_access
from tpose.formats.zarr.layout import SHARDING, ChunkLayout, named_codecs
from tpose.formats.zarr.library import LibraryReader, OneChunk, deliver
from tpose.formats.zarr.pipeline import Pipeline
from tpose.formats.zarr.shards import OversizedChunkError, StoredChunks
from tpose.kernels import batch
from tpose.storage import codecs
from tpose.storage.inflation import largest_encoding

_PLANNING_LIMIT = 8 * MIB  # the largest chunk of strings that is held before there is a plan
_REMOTE_SAMPLES = 32  # chunks of strings that are measured where each takes a request
_TASK_BYTES = 8 << 10  # what zarr-python holds for each chunk within a shard that it decodes


class _ChunksReader(LazyArray):
    def __init__(
        self,
        stored: StoredChunks,
        info: ArrayInfo,
        layout: ChunkLayout,
        label: str,
        document: dict[str, Any],
        array: Any,
    ) -> None:
        self._stored, self.info, self._layout, self._label = stored, info, layout, label
        self._document, self._array = document, array  # the latter is zarr-python's
        self._fill = fill_item(info)

    @abstractmethod
    def _read_chunk(self, index: Shape, within: Box, out: Array, work: Workspace) -> None:
        """Fill `out` with the part of a chunk that `within` names, counted from its corner."""

    def holds(self, box: Box) -> bool:
        return self._stored.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self._stored.boxes(self._label)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        start = corner(box)
        for index, piece, origin in self._stored.chunks_in(box):
            self._read_chunk(index, relative(piece, origin), part(out, piece, start), work)

    def second_opinion(self) -> LazyArray:
        info, layout, keys = self.info, self._layout, self._stored.keys
        mixed = MixedReader(self._stored, info, layout, self._label, self._document, self._array)
        # Whether zarr-python swaps the fields of big-endian records depends on its version.
        swapped_records = layout.big_endian and info.dtype.names
        library_is_right = keys.are_as_declared and keys.grid.is_regular and not swapped_records
        return LibraryReader(self._array, info, mixed, self._label) if library_is_right else mixed


class RawReader(_ChunksReader):
    """Decodes common codecs itself, since zarr-python spends most of a millisecond a chunk."""

    _known_batches: batch.Chunks | None = None

    @property
    def access(self) -> Access:
        access = store_access(self.info, self._layout, self._stored.keys.store.remote)
        return replace(access, batched=self._can_batch)

    @cached_property
    def _can_batch(self) -> bool:
        keys, layout = self._stored.keys, self._layout
        if self._stored.in_shards:
            usual_index = layout.index_type == "<u8" and len(layout.index_steps) <= 1
            if not (usual_index and can_batch(self.info, layout.index_steps)):
                return False
        is_usual = keys.are_local_files and keys.grid.is_regular
        return is_usual and can_batch(self.info, layout.steps)

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        batches = self._batches() if batch.runs_in(work) and self._can_batch else None
        sparse = self._stored.keys.are_surely_absent
        if not (batches and batches.read_files(box, out, work, sparse=sparse)):
            super().read(box, out, work)

    def _batches(self) -> batch.Chunks | None:
        """None until the spelling of the keys is known, which takes a listing or a first chunk."""
        if self._known_batches is None and (files := self._stored.keys.files()):
            info, layout = self.info, self._layout
            if self._stored.in_shards:
                has_checksum = bool(layout.index_steps)
                sharding = batch.Sharding(per_shard(info), layout.index_at_start, has_checksum)
                files = files._replace(sharding=sharding)
            steps = layout.steps or ()
            self._known_batches = batches_of(info, steps, self._fill, layout.order, files)
        return self._known_batches

    def _read_chunk(self, index: Shape, within: Box, out: Array, work: Workspace) -> None:
        shape = self._stored.shape(index)
        size = math.prod(shape) * out.itemsize
        with report_as_damaged(self._label, f"chunk {index}"):
            if (data := self._stored.get(index, largest_encoding(size))) is None:
                out[...] = self._fill
                return
            data = codecs.decode(self._layout.steps or (), data, size, work)
        work.copy(out, laid_out(data, shape, out.dtype, self._layout.order)[within])


class MixedReader(_ChunksReader):
    """Reads chunks with any other codecs: we decompress them, and zarr-python does the rest."""

    def __init__(
        self,
        stored: StoredChunks,
        info: ArrayInfo,
        layout: ChunkLayout,
        label: str,
        document: dict[str, Any],
        array: Any,
    ) -> None:
        super().__init__(stored, info, layout, label, document, array)
        self._dtype = info.dtype  # as the library is to return it
        if layout.big_endian and info.dtype.names:  # the bytes of such records pass unchanged
            document = document | {"codecs": _little_endian(document["codecs"])}
            self._dtype = info.dtype.newbyteorder("<")
        self._pipeline = Pipeline(document, info.dtype, in_shards=stored.in_shards)
        self._thread = threading.local()

    @cached_property
    def access(self) -> Access:
        info, shape, item_size = self.info, self._stored.largest, 0
        layout = replace(self._layout, order=info.order, steps=())
        base = store_access(info, layout, self._stored.keys.store.remote)
        size = self._pipeline.unwrapped_size(shape)
        if info.dtype.hasobject:
            largest = self._largest_chunk_of_strings()
            item_size = 4 * (largest // math.prod(shape) + sys.getsizeof("")) + 128
            if largest <= _PLANNING_LIMIT:  # long strings may lie together within a chunk
                item_size = max(item_size, item_bytes(self, info))
            size = math.prod(shape) * item_size // 2
        # The chunk as stored, unwrapped, filtered and returned, and the decompressor's own state.
        working = 5 * size + self._pipeline.inner_chunks(shape) * _TASK_BYTES + 8 * MIB
        return replace(
            base,
            chunks=shape or None,
            call_cost=base.call_cost + 500e-6,
            byte_cost=base.byte_cost + 3e-9,
            working=base.working + working,
            item_bytes=item_size,
        )

    def _largest_chunk_of_strings(self) -> int:
        """The decompressed size of the largest chunk, which the metadata does not tell.

        It is measured only for a job, which has listed the store. A view gets 0.
        """
        stored, largest = self._stored, 0
        if not stored.keys.survey:
            return 0
        boxes = stored.boxes(self._label) or ()
        indexes = (index for box in boxes for index, _, _ in stored.chunks_in(box))
        most = _REMOTE_SAMPLES if stored.keys.store.remote else None
        for index in itertools.islice(indexes, most):
            with report_as_damaged(self._label, f"chunk {index}"):
                try:
                    data, size = stored.get(index, 4 * _PLANNING_LIMIT), 0
                    if data is not None:
                        size = self._pipeline.measure(data, stored.shape(index), _PLANNING_LIMIT)
                except OversizedChunkError as error:
                    size = error.size * (4 if self._pipeline.wrappers else 1)  # as text compresses
            largest = max(largest, size)
        return largest

    def _read_chunk(self, index: Shape, within: Box, out: Array, work: Workspace) -> None:
        shape = self._stored.shape(index)
        limit = sys.maxsize // 2 if out.dtype.hasobject else self._pipeline.limit(shape)
        with report_as_damaged(self._label, f"chunk {index}"):
            if (data := self._stored.get(index, limit)) is None:
                out[...] = self._fill
                return
            data = self._pipeline.unwrap(data, shape, limit)
            values = self._decoder(shape).read(data, within)
        deliver(values, self._dtype, out, work)

    def _decoder(self, shape: Shape) -> OneChunk:
        decoder: OneChunk | None = getattr(self._thread, "decoder", None)
        if decoder is None or decoder.shape != shape:
            decoder = self._thread.decoder = OneChunk(self._pipeline.document, shape)
        return decoder


def _little_endian(listed: list[Any]) -> list[Any]:
    """A Zarr 3 list of codecs in which the `bytes` codec says little-endian."""
    changed = []
    for codec, (name, settings) in zip(listed, named_codecs(listed), strict=True):
        if name == "bytes":
            codec = {"name": name, "configuration": {"endian": "little"}}
        elif name == SHARDING:
            inner = {"codecs": _little_endian(settings["codecs"])}
            codec = {"name": name, "configuration": settings | inner}
        changed.append(codec)
    return changed
