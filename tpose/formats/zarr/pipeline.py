"""Splits a chain of codecs in two, so that zarr-python never decompresses without a limit.

In `delta → bytes → bz2 → crc32c`, the last two are *wrappers*: they turn bytes into bytes, and are
undone here. What remains, `delta → bytes`, is left to zarr-python.
"""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from tpose.core.box import Shape
from tpose.formats.zarr.layout import SHARDING, Codec, layout_of, named_codecs
from tpose.formats.zarr.shards import ABSENT, decoded_index, index_range
from tpose.storage.codecs import Data
from tpose.storage.inflation import COMPRESSORS, inflate, inflated_size, largest_encoding

_NEVER_EXPANDING = (
    "shuffle", "base64", "adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3",
)  # fmt: skip
_AS_TEXT = ("json", "json2", "msgpack", "msgpack2")
_STRINGS = ("vlen-utf8", "vlen-bytes")


class Pipeline:
    """The codecs of one chunk. `document` is the array's metadata without the `wrappers`.

    With `in_shards`, the chunk lies in a shard, and its codecs are those inside the shard.
    """

    def __init__(self, document: dict[str, Any], dtype: np.dtype[Any], *, in_shards: bool) -> None:
        listed: list[Any]
        chain: list[Codec]
        if document["zarr_format"] == 2:
            listed = [*(document.get("filters") or ()), document.get("compressor")]
            listed = [codec for codec in listed if codec]
            chain = [(codec["id"], codec) for codec in listed]
        else:
            listed = document["codecs"]
            listed = named_codecs(listed)[0][1]["codecs"] if in_shards else listed
            chain = named_codecs(listed)
        kept = len(chain)
        while kept and chain[kept - 1][0] in (*COMPRESSORS, *_NEVER_EXPANDING):
            kept -= 1
        self._dtype = dtype
        self._rest: list[Codec] = chain[:kept]
        self.wrappers: list[Codec] = chain[kept:]
        if document["zarr_format"] == 2:
            self.document = document | {"filters": listed[:kept] or None, "compressor": None}
        else:
            self.document = document | {"codecs": listed[:kept]}
        self._inside: Pipeline | None = None
        if self._rest and self._rest[-1][0] == SHARDING:
            shard = self.document | {"codecs": [listed[kept - 1]]}
            self._shard_layout = layout_of(shard, dtype.itemsize)
            self._inside = Pipeline(shard, dtype, in_shards=True)

    def unwrapped_size(self, shape: Shape) -> int:
        """About the most bytes that a chunk of fixed-size items takes without its wrappers."""
        if self._inside:
            inner = self._inner_shape
            count = math.prod(shape) // math.prod(inner)
            return count * (self._inside.unwrapped_size(inner) + 128)  # headers and the index
        widest = self._dtype.itemsize
        for name, settings in self._rest:
            if name in _AS_TEXT:
                widest = 32 + 6 * widest
            elif isinstance(kind := settings.get("astype") or settings.get("encode_dtype"), str):
                widest = max(widest, np.dtype(kind).itemsize)
        return math.prod(shape) * widest

    def inner_chunks(self, shape: Shape) -> int:
        """How many chunks zarr-python decodes within one of ours, if that is itself a shard."""
        if not self._inside:
            return 1
        inner = self._inner_shape
        return math.prod(shape) // math.prod(inner) * self._inside.inner_chunks(inner)

    def limit(self, shape: Shape) -> int:
        """The most bytes that a chunk of fixed-size items takes at any stage."""
        size = self.unwrapped_size(shape)
        for name, _ in self.wrappers:
            size += size // 3 if name == "base64" else 0
        return largest_encoding(size)

    def unwrap(self, data: Data, shape: Shape, limit: int) -> Data:
        """Undo the wrappers of a chunk, and check what zarr-python would take on trust."""
        for codec in reversed(self.wrappers):
            data = _undone(codec, data, limit)
        if self._inside:
            inner = self._inner_shape
            inner_limit = limit if self._dtype.hasobject else self._inside.limit(inner)
            for chunk in self._chunks_of_shard(data, shape):
                self._inside.unwrap(chunk, inner, inner_limit)
        elif self._rest and self._rest[-1][0] in _STRINGS:
            (count,) = struct.unpack_from("<I", data)
            if count != math.prod(shape):
                raise ValueError(f"it holds {count} strings instead of {math.prod(shape)}")
        return data

    def measure(self, data: Data, shape: Shape, limit: int) -> int:
        """How large a chunk of strings is once unwrapped. No more than `limit` bytes are held."""
        for place, codec in reversed(list(enumerate(self.wrappers))):
            if codec[0] in COMPRESSORS:
                size = inflated_size(*codec, data)
                is_last = not any(name in COMPRESSORS for name, _ in self.wrappers[:place])
                if size > limit or (is_last and not self._inside):
                    return size
            data = _undone(codec, data, limit)
        if not self._inside:
            return len(data)
        chunks = self._chunks_of_shard(data, shape)
        return sum(self._inside.measure(chunk, self._inner_shape, limit) for chunk in chunks)

    @property
    def _inner_shape(self) -> Shape:
        return tuple(self._rest[-1][1]["chunk_shape"])

    def _chunks_of_shard(self, data: Data, shape: Shape) -> list[memoryview]:
        """For a shard within a shard, or one with codecs around it."""
        layout, view = self._shard_layout, memoryview(data)
        if layout.index_type is None:
            return []
        counts = (math.prod(shape) // math.prod(self._inner_shape),)
        start, length = index_range(counts, layout)
        table = decoded_index(view[start:][:length], counts, layout)
        return [view[at : at + size] for at, size in table.tolist() if at != ABSENT]


def _undone(codec: Codec, data: Data, limit: int) -> Data:
    name, settings = codec
    if name in COMPRESSORS:
        return inflate(name, settings, data, limit)
    import numcodecs

    decoded = numcodecs.get_codec({**settings, "id": name}).decode(np.frombuffer(data, np.uint8))
    return np.frombuffer(decoded, np.uint8)
