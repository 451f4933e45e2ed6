"""Presents the strips or tiles of a series as the chunks of one array, for compiled batches."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tpose.arrays.chunk_reader import BatchesOrLibrary, Codec, ListedChunks
from tpose.core.access import LazyArray
from tpose.core.frozen import replace
from tpose.core.sizes import ceil_div
from tpose.formats.tiff.pages import Frame, Page
from tpose.storage.bytes import Bytes
from tpose.storage.codecs import InBatches


def in_batches(
    reader: LazyArray, file: Bytes, frame: Frame, pages: Sequence[Page | None]
) -> LazyArray:
    """`reader` with batches, if all pages lie in `file` and are encoded in one usual way."""
    info, first = reader.info, pages[0]
    if first is None or first.coding.stages is None or first.coding.dtype != info.dtype:
        return reader
    coding, chunks = first.coding, frame.chunks(first.coding.segment, info.ndim)
    per_page = math.prod(map(ceil_div, frame.page, coding.segment))
    offsets, lengths = [], []
    for page in pages:
        if page is None or page.path or page.lengths is None or not page.coding.is_like(coding):
            return reader
        offsets.append(page.offsets[:per_page])
        lengths.append(page.lengths[:per_page])
    if math.prod(chunks) != math.prod(coding.segment):  # tiles are wider than an axis of length 1
        return reader
    counts = tuple(map(ceil_div, info.shape, chunks))
    index = ListedChunks(counts, np.concatenate(offsets), np.concatenate(lengths))
    steps = [InBatches(stage) for stage in first.coding.stages]
    codec = Codec(replace(info, chunks=chunks), steps, tuple(range(info.ndim)))
    codec.clipped = not coding.is_tiled
    return BatchesOrLibrary(file, index, codec, reader)
