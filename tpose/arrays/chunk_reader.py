"""The one reader of chunked arrays. A format says where its chunks lie and how they are encoded.

| The chunks lie | Fetched by | Decoded by |
|---|---|---|
| in local files | the compiled program | the compiled program |
| behind a network | `fetch_runs` or `fetch_together` | the compiled program, from memory |
| anywhere, in a small job or an odd case | `fetch` or `fetch_together` | the `Codec`, one by one |
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from tpose.arrays.batches import batches_of, can_batch
from tpose.arrays.chunked import chunked_access, chunks_in, fill_item
from tpose.core.access import Access, LazyArray, Workspace, laid_out
from tpose.core.box import Array, Box, Shape, corner, part, relative
from tpose.core.damage import report_as_damaged
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB, ceil_div
from tpose.kernels import batch
from tpose.kernels.batch.fields import IN_MEMORY
from tpose.kernels.batch.slots import chunks_touched
from tpose.storage import codecs
from tpose.storage.bytes import Bytes, behind_network
from tpose.storage.codecs import Data, Step
from tpose.storage.fetching import (
    ABSENT,
    Fetched,
    Objects,
    OneFile,
    Place,
    Places,
    fetch,
    fetch_runs,
    fetch_together,
)
from tpose.storage.inflation import largest_encoding

_GROUP_BYTES, _GROUP_CHUNKS = 8 * MIB, 1024  # the most that is located and fetched at a time

Cell = tuple[Shape, Box, Shape]
"""A chunk's index, its common part with a box, and its first point."""


class ChunkIndex(Protocol):
    """Says where the chunks of one array lie. A method that has a body is optional."""

    def locate(self, indices: Array) -> Places:
        """The places of the chunks whose indices are the rows of `indices`."""

    def cells(self, box: Box, chunks: Shape) -> Iterator[Cell]:
        """The chunks that a box touches, in the best order for reading them."""
        return chunks_in(box, chunks)

    def suits_batches(self) -> bool:
        """Whether the grid is regular, and has enough chunks to repay setting up batches."""
        return True

    def files(self) -> tuple[batch.KeyedFiles, bool] | None:
        """Local files that the compiled program finds itself, and whether a missing one is fill."""
        return None

    def listing(self, batches: batch.Chunks) -> Array | None:
        """All stored chunks of one file, as `read_listed` takes them, if that is at hand."""
        return None

    def holds(self, box: Box) -> bool:
        """As `LazyArray.holds`."""
        return True

    def stored_boxes(self) -> Iterable[Box] | None:
        """As `LazyArray.stored_boxes`."""
        return None


class ListedChunks(ChunkIndex):
    """The offset and the length of each chunk of one file, in C order on a grid of `counts`.

    A length of 0 marks an absent chunk. `skipped` has a bit for each step that a chunk lacks.
    """

    def __init__(
        self,
        counts: Shape,
        offsets: Array,
        lengths: Array,
        skipped: Array | None = None,
        *,
        batches: bool = True,
    ) -> None:
        self._counts, self._offsets, self._lengths = counts, offsets, lengths
        self._skipped, self._batches = skipped, batches
        self.nbytes = offsets.nbytes * (2 if skipped is None else 3)

    def locate(self, indices: Array) -> Places:
        numbers = chunk_numbers(indices, self._counts)
        lengths = self._lengths[numbers]
        lengths[lengths == 0] = ABSENT
        skipped = np.zeros_like(lengths) if self._skipped is None else self._skipped[numbers]
        return Places(indices[:, :0], self._offsets[numbers], lengths, skipped)

    def suits_batches(self) -> bool:
        return self._batches


class Chunk(NamedTuple):
    """A chunk as it was fetched. `piece` is the part of the array that is wanted from it."""

    position: Shape  # its index on the grid
    piece: Box
    origin: Shape
    data: Data | None  # None if it was never written
    skipped: int


class Codec:
    """How chunks are encoded: by `steps`, from items whose axes lie in `order`.

    A subclass hands chunks to a format's library, in odd cases or in all. Batches are used
    wherever `steps` is not None and the compiled program knows each of them.
    """

    fills_absent = True  # whether `fill` is right for every chunk that was never written
    clipped = False  # whether batches find the chunks at the edge cut to the array

    def __init__(self, info: ArrayInfo, steps: Sequence[Step] | None, order: Shape = ()) -> None:
        self.info, self.steps, self.order = info, steps, order or info.order

    @cached_property
    def fill(self) -> Array:
        """The item that fills a chunk which was never written."""
        return fill_item(self.info)

    def limit(self) -> int:
        """The most bytes in which a chunk may be stored."""
        return largest_encoding(self.info.chunk_bytes)

    def shape(self, position: Shape) -> Shape:
        """The extents of a stored chunk."""
        return self.info.chunks or ()

    def name(self, position: Shape) -> str:
        """What a message calls a chunk."""
        return f"chunk {position}"

    def decode(self, chunk: Chunk, out: Array, work: Workspace) -> None:
        """Fill `out`, which has the shape of the chunk's piece. An exception means damage."""
        if chunk.data is None:
            out[...] = self.fill
            return
        shape, steps = self.shape(chunk.position), self.steps or ()
        if chunk.skipped:
            steps = [step for bit, step in enumerate(steps) if not chunk.skipped >> bit & 1]
        data = codecs.decode(steps, chunk.data, math.prod(shape) * out.itemsize, work)
        within = relative(chunk.piece, chunk.origin)
        work.copy(out, laid_out(data, shape, out.dtype, self.order)[within])


class Chunked(LazyArray):
    """The array `codec.info`, whose chunks lie in `objects` where `index` says."""

    def __init__(self, objects: Objects, index: ChunkIndex, codec: Codec, label: str) -> None:
        self.objects, self.index, self.codec, self.label = objects, index, codec, label
        self.info, self._chunks = codec.info, codec.info.chunks or ()
        self._group = max(1, min(_GROUP_CHUNKS, _GROUP_BYTES // max(1, self.info.chunk_bytes)))
        if objects.remote and self.info.dtype.hasobject:  # their size in bytes is not known
            self._group = 1
        self._known_batches: batch.Chunks | None = None

    def decoding_costs(self) -> Access:
        """The costs of one chunk at a time from a local disk."""
        return chunked_access(self.info, self.codec.steps or (), self.codec.order)

    @cached_property
    def access(self) -> Access:
        access = replace(self.decoding_costs(), batched=self._can_batch)
        if not self.objects.remote:
            return access
        return replace(behind_network(access), gathered=min(self._group, math.prod(self._counts)))

    def holds(self, box: Box) -> bool:
        return self.index.holds(box)

    def stored_boxes(self) -> Iterable[Box] | None:
        return self.index.stored_boxes()

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        if out.size and batch.runs_in(work) and self._can_batch:
            if self.objects.remote:
                self._read_far(box, out, work)
                return
            if self._read_near(box, out, work):
                return
        self._read_each(box, out, work)

    def _read_each(self, box: Box, out: Array, work: Workspace) -> None:
        cells = self.index.cells(box, self._chunks)
        while group := list(itertools.islice(cells, self._group)):
            indices = np.array([cell[0] for cell in group], np.int64)
            places = list(self.index.locate(indices).rows())
            self._decode(group, places, self._fetch_far(places), box, out, work)

    @cached_property
    def _counts(self) -> Shape:
        return tuple(map(ceil_div, self.info.shape, self._chunks))

    @cached_property
    def _can_batch(self) -> bool:
        return self.index.suits_batches() and can_batch(self.codec.info, self.codec.steps)

    def _batches(self, files: batch.KeyedFiles | None = None) -> batch.Chunks:
        if self._known_batches is None:
            codec = self.codec
            self._known_batches = batches_of(
                codec.info, codec.steps or (), codec.fill, codec.order, files, clipped=codec.clipped
            )
        return self._known_batches

    def _read_near(self, box: Box, out: Array, work: Workspace) -> bool:
        """Let the compiled program read local files. False if Python must do it instead."""
        if (descriptor := self.objects.local_descriptor()) is None:
            if (found := self.index.files()) is None:
                return False
            return self._batches(found[0]).read_files(box, out, work, sparse=found[1])
        batches, sparse = self._batches(), self.codec.fills_absent
        if (table := self.index.listing(batches)) is None:
            indices = _indices_in(box, self._chunks)
            places = self.index.locate(indices)
            table = np.column_stack([chunk_numbers(indices, self._counts), *places[1:]])
            table = table[places.length != ABSENT]
        return batches.read_listed(box, out, work, descriptor, table, sparse=sparse)

    def _read_far(self, box: Box, out: Array, work: Workspace) -> None:
        batches, sparse = self._batches(), self.codec.fills_absent
        for piece, values in batches.cut(box, out, self._group):
            indices = _indices_in(piece, self._chunks)
            found, numbers = self.index.locate(indices), chunk_numbers(indices, self._counts)
            if runs := fetch_runs(self.objects, found, self.codec.limit()):
                table = np.column_stack([numbers, runs[0], found.length, found.skipped])
                table = table[found.length != ABSENT]
                if batches.read_listed(piece, values, work, IN_MEMORY, table, sparse=sparse):
                    continue
            places, runs = list(found.rows()), None
            fetched = fetch_together(self.objects, places, self.codec.limit())
            numbered = zip(numbers.tolist(), fetched, strict=True)
            stored = [(number, *each) for number, each in numbered if isinstance(each, tuple)]
            is_damaged = any(isinstance(each, ValueError) for each in fetched)
            if is_damaged or not batches.read_fetched(piece, values, work, stored, sparse=sparse):
                self._decode(chunks_in(piece, self._chunks), places, fetched, piece, values, work)

    def _fetch_far(self, places: list[Place]) -> Sequence[Fetched | ValueError | None]:
        """Fetch chunks from behind a network. Local ones are read later, each in its turn."""
        is_far = self.objects.remote
        return fetch_together(self.objects, places, self.codec.limit()) if is_far else ()

    def _decode(
        self,
        cells: Iterable[Cell],
        places: Sequence[Place],
        fetched: Sequence[Fetched | ValueError | None],
        box: Box,
        out: Array,
        work: Workspace,
    ) -> None:
        codec, start, limit = self.codec, corner(box), self.codec.limit()
        for number, (position, piece, origin) in enumerate(cells):
            try:
                found = fetched[number] if fetched else fetch(self.objects, places[number], limit)
                if isinstance(found, ValueError):
                    raise found
                data, skipped = found or (None, 0)
                chunk = Chunk(position, piece, origin, data, skipped)
                codec.decode(chunk, part(out, piece, start), work)
            except Exception:  # entering the context for each chunk would take longer
                with report_as_damaged(self.label, codec.name(position)):
                    raise


class BatchesOrLibrary(Chunked):
    """Chunks that only batches decode. `library` reads small jobs and odd pieces, and names damage.

    `library` is the same array as the format's own library reads it.
    """

    def __init__(self, file: Bytes, index: ListedChunks, codec: Codec, library: LazyArray) -> None:
        super().__init__(OneFile(file), index, codec, file.label)
        tables = sum(len(step.stage.table) for step in codec.steps or ())
        self.info, self._library, self._resident = library.info, library, index.nbytes + 2 * tables

    @cached_property
    def access(self) -> Access:
        access = self._library.access
        gathered = min(self._group, math.prod(self._counts)) if self.objects.remote else 1
        return replace(
            access,
            resident=access.resident + self._resident,
            gathered=max(access.gathered, gathered),
            batched=self._can_batch,
        )

    def second_opinion(self) -> LazyArray:
        return self._library.second_opinion()

    def _read_each(self, box: Box, out: Array, work: Workspace) -> None:
        self._library.read(box, out, work)

    def _decode(
        self,
        cells: Iterable[Cell],
        places: Sequence[Place],
        fetched: Sequence[Fetched | ValueError | None],
        box: Box,
        out: Array,
        work: Workspace,
    ) -> None:
        self._library.read(box, out, work)


def chunk_numbers(indices: Array, counts: Shape) -> Array:
    """Each chunk's position in C order: on a grid of (3, 4), the chunk (2, 1) is number 9."""
    numbers: Array = indices.dot(_steps(counts))
    return numbers


@lru_cache(maxsize=16)
def _steps(counts: Shape) -> Array:
    return np.array([math.prod(counts[axis + 1 :]) for axis in range(len(counts))])


def _indices_in(box: Box, chunks: Shape) -> Array:
    """The indices of the chunks that a box touches, as rows in C order."""
    first = [side.start // size for side, size in zip(box, chunks, strict=True)]
    counts = chunks_touched(box, chunks)
    indices: Array = np.indices(counts, np.int64).reshape(len(box), -1).T + first
    return indices
