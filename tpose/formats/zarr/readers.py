"""A Zarr array as jobs and views read it: with our codecs, or with ours and zarr-python's."""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tpose.arrays.chunk_reader import Chunk, Chunked, Codec
from tpose.arrays.chunked import item_bytes
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import Array, Shape, relative
from tpose.core.damage import report_as_damaged
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.formats.zarr.chunks import store_access
from tpose.formats.zarr.layout import SHARDING, ChunkLayout, named_codecs
from tpose.formats.zarr.pipeline import Pipeline
from tpose.formats.zarr.shards import StoredChunks
from tpose.storage.fetching import OversizedChunkError, fetch

_PLANNING_LIMIT = 8 * MIB  # the largest chunk of strings that is held before there is a plan
_REMOTE_SAMPLES = 32  # chunks of strings that are measured where each takes a request
_TASK_BYTES = 8 << 10  # what zarr-python holds for each chunk within a shard that it decodes


class _OwnCodec(Codec):
    """Decodes common codecs itself, since zarr-python spends most of a millisecond a chunk."""

    def __init__(self, stored: StoredChunks, info: ArrayInfo, layout: ChunkLayout) -> None:
        super().__init__(info, layout.steps, layout.order)
        self._stored = stored

    def shape(self, position: Shape) -> Shape:
        return self._stored.shape(position)


class _MixedCodec(Codec):
    """For any other codecs: we decompress a chunk within limits, and zarr-python does the rest."""

    def __init__(
        self, stored: StoredChunks, info: ArrayInfo, layout: ChunkLayout, document: dict[str, Any]
    ) -> None:
        from tpose.formats.zarr import library  # now, so that the plan counts its memory

        super().__init__(info, None)
        self._library = library
        self._stored, self._dtype = stored, info.dtype  # as the library is to return it
        if layout.big_endian and info.dtype.names:  # the bytes of such records pass unchanged
            document = document | {"codecs": _little_endian(document["codecs"])}
            self._dtype = info.dtype.newbyteorder("<")
        self.pipeline = Pipeline(document, info.dtype, in_shards=stored.in_shards)
        self._thread = threading.local()

    def limit(self) -> int:
        return self._limit(self._stored.largest)

    def _limit(self, shape: Shape) -> int:
        return sys.maxsize // 2 if self.info.dtype.hasobject else self.pipeline.limit(shape)

    def decode(self, chunk: Chunk, out: Array, work: Workspace) -> None:
        if chunk.data is None:
            out[...] = self.fill
            return
        shape = self._stored.shape(chunk.position)
        decoder = getattr(self._thread, "decoder", None)
        if decoder is None or decoder.shape != shape:
            decoder = self._thread.decoder = self._library.OneChunk(self.pipeline.document, shape)
        data = self.pipeline.unwrap(chunk.data, shape, self._limit(shape))
        values = decoder.read(data, relative(chunk.piece, chunk.origin))
        self._library.deliver(values, self._dtype, out, work)


class ZarrArray(Chunked):
    """`opened` gives zarr-python's array, if any. With `mixed`, it helps to decode any codec."""

    def __init__(
        self,
        stored: StoredChunks,
        info: ArrayInfo,
        layout: ChunkLayout,
        label: str,
        document: dict[str, Any],
        opened: Callable[[], Any] | None,
        *,
        mixed: bool = False,
    ) -> None:
        self._stored, self._layout, self._document, self._opened = stored, layout, document, opened
        codec: Codec = _OwnCodec(stored, info, layout)
        if mixed or layout.steps is None or info.dtype.hasobject:
            codec = _MixedCodec(stored, info, layout, document)
        super().__init__(stored, stored, codec, label)

    def second_opinion(self) -> LazyArray:
        from tpose.formats.zarr.library import LibraryReader

        info, layout, keys = self.info, self._layout, self._stored.keys
        mixed = ZarrArray(
            self._stored, info, layout, self.label, self._document, self._opened, mixed=True
        )
        # Whether zarr-python swaps the fields of big-endian records depends on its version.
        swapped_records = layout.big_endian and info.dtype.names
        library_is_right = keys.are_as_declared and keys.grid.is_regular and not swapped_records
        if not (self._opened and library_is_right):
            return mixed
        return LibraryReader(self._opened(), info, mixed, self.label)

    def decoding_costs(self) -> Access:
        if isinstance(self.codec, _MixedCodec):
            return self._mixed_costs(self.codec.pipeline)
        return store_access(self.info, self._layout, remote=False)

    def _mixed_costs(self, pipeline: Pipeline) -> Access:
        info, shape, item_size = self.info, self._stored.largest, 0
        base = store_access(info, replace(self._layout, order=info.order, steps=()), remote=False)
        size = pipeline.unwrapped_size(shape)
        if info.dtype.hasobject:
            largest = self._largest_chunk_of_strings(pipeline)
            item_size = 4 * (largest // math.prod(shape) + sys.getsizeof("")) + 128
            if largest <= _PLANNING_LIMIT:  # long strings may lie together within a chunk
                item_size = max(item_size, item_bytes(self, info))
            size = math.prod(shape) * item_size // 2
        # The chunk as stored, unwrapped, filtered and returned, and the decompressor's own state.
        working = 5 * size + pipeline.inner_chunks(shape) * _TASK_BYTES + 8 * MIB
        return replace(
            base,
            chunks=shape or None,
            call_cost=base.call_cost + 500e-6,
            byte_cost=base.byte_cost + 3e-9,
            working=base.working + working,
            item_bytes=item_size,
        )

    def _largest_chunk_of_strings(self, pipeline: Pipeline) -> int:
        """The decompressed size of the largest chunk, which the metadata does not tell.

        It is measured only for a job, which has listed the store. A view gets 0.
        """
        stored, largest = self._stored, 0
        if not stored.keys.survey:
            return 0
        boxes = stored.stored_boxes() or ()
        indexes = (index for box in boxes for index, _, _ in stored.cells(box))
        most = _REMOTE_SAMPLES if stored.keys.store.remote else None
        for index in itertools.islice(indexes, most):
            with report_as_damaged(self.label, f"chunk {index}"):
                try:
                    (place,) = stored.locate(np.array([index], np.int64)).rows()
                    found, shape = fetch(stored, place, 4 * _PLANNING_LIMIT), stored.shape(index)
                    size = pipeline.measure(found[0], shape, _PLANNING_LIMIT) if found else 0
                except OversizedChunkError as error:
                    size = error.size * (4 if pipeline.wrappers else 1)  # as text compresses
            largest = max(largest, size)
        return largest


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
