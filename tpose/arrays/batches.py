"""Connects the chunked formats to `kernels.batch`, which handles many chunks in one call."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence

from tpose.arrays.chunked import ChunkWriter
from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape
from tpose.core.model import ArrayInfo
from tpose.kernels import batch
from tpose.storage.codecs import Step


def can_batch(info: ArrayInfo, steps: Sequence[Step] | None) -> bool:
    """Whether the compiled program can handle an array's chunks on this machine."""
    if steps is None or info.dtype.hasobject:
        return False
    stages = [step.stage for step in steps]
    return batch.serves(info.shape, info.chunks or (), info.dtype.itemsize, stages)


def batches_of(
    info: ArrayInfo,
    steps: Sequence[Step],
    fill: Array,
    order: Shape = (),
    files: batch.KeyedFiles | None = None,
    *,
    clipped: bool = False,
) -> batch.Chunks:
    """The chunks of an array for which `can_batch` holds."""
    stages, order = [step.stage for step in steps], order or tuple(range(info.ndim))
    chunks = info.chunks or ()
    return batch.Chunks(info.shape, chunks, order, fill.tobytes(), stages, files, clipped=clipped)


class BatchWriter(ChunkWriter):
    """Encodes many chunks at a time where it can, and otherwise one by one."""

    @abstractmethod
    def store_batch(self, box: Box, encoded: batch.Encoded) -> None:
        """Keep the encoded chunks of a box."""

    def chunk_files(self) -> batch.KeyedFiles | None:
        """The files of the chunks, if the compiled program may write them itself."""
        return None

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        if not (batch.runs_in(work) and self._batches):
            super().write(box, data, work)
            return
        for piece, values in self._batches.parts(box, data):
            if self._batches.has_files:
                if self._batches.write_files(piece, values, work, sparse=self.sparse):
                    continue
            elif encoded := self._batches.encode(piece, values, work, sparse=self.sparse):
                self.store_batch(piece, encoded)
                continue
            super().write(piece, values, work)  # one chunk at a time, which reports any failure

    @functools.cached_property
    def _batches(self) -> batch.Chunks | None:
        if not can_batch(self.info, self.steps):
            return None
        return batches_of(self.info, self.steps, self.fill, files=self.chunk_files())
