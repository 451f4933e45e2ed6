"""Fits a pass into a budget: its threads, its blocks in flight, and the pieces of a block.

A sixteenth of the budget at most goes to each of the threads' two sets of pieces. Their codecs take
what the ends ask for, and the rest holds blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tpose.core.access import Access
from tpose.core.box import Shape, grown, slab
from tpose.core.frozen import frozen
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.planning import costs
from tpose.planning.passes import Pass, Pieces

PIECE = 2 * MIB  # stays in the cache between the kernel and the write
_LARGEST_PIECE = 16 * MIB  # bounds a thread's buffers where long runs call for large pieces
_SOURCE_RUN = 128  # bytes of each source row that a piece takes, so that no cache line is wasted
_TARGET_RUN = 256 * KIB  # a piece grows towards runs this long, which a disk writes at full speed
_UNEVEN_CHUNKS = 16  # in a piece of a sorted list, which may decode the two at its ends again


@frozen
class Budget:
    """What a plan may use, beyond the interpreter and its libraries."""

    memory: int
    threads: int
    buffers: int = 1  # copies of a block that the back end holds
    lanes: int = 1  # blocks that the back end wants in flight
    largest_block: int | None = None
    wanted_block: int | None = None  # a limit on blocks that gives way if one chunk is larger


@frozen
class Shares:
    """How the budget of one pass is shared out."""

    threads: int
    piece: int  # the most items in a piece
    usual: int  # the items in a piece, unless long runs call for more
    fixed: int  # bytes that do not depend on the block
    block: int  # the most items in a block


@frozen
class Fitting:
    """The passes that an array may have within one budget. Both ends are in the source's axes."""

    shape: Shape
    itemsize: int
    item_memory: int  # the bytes that an item takes, with any object that it points to
    budget: Budget
    dealt_parts: Sequence[int]  # the axes of a list whose rows two passes would deal

    def chunk_or_item(self, end: Access) -> Shape:
        """The least that an end can read or write."""
        return end.chunks or (1,) * len(self.shape)

    def shares(self, source: Access, target: Access) -> Shares:
        """Share the memory of a pass between its threads' buffers and its blocks."""
        budget, item_memory = self.budget, self.item_memory
        memory = budget.memory - source.resident - target.resident
        # `working` covers a chunk's own buffers, but not the objects that its items point to.
        working = max(
            source.working,
            target.working + math.prod(self.chunk_or_item(target)) * source.item_bytes,
        )
        least = working + 2 * max(item_memory, 64 * KIB)
        wanted = max(budget.threads, source.waiting, target.waiting)
        threads = max(1, min(2 if target.ordered else wanted, wanted, memory // (2 * least)))
        # Two pieces: one permuted, and one where a reader or writer packs a strided part.
        piece = max(item_memory, min(_LARGEST_PIECE, memory // (16 * threads)))
        fixed = threads * (working + 2 * piece)
        block = (memory - fixed) // (self._copies(target, threads, budget.lanes) * item_memory)
        block = min(block, (budget.largest_block or budget.memory) // item_memory)
        fixed += source.resident + target.resident
        return Shares(
            threads, piece // item_memory, max(1, min(piece, PIECE) // item_memory), fixed, block
        )

    def _copies(self, target: Access, threads: int, lanes: int) -> int:
        """How many times a block's size the pass holds in memory."""
        # A pipe takes a block in one piece, since only then can the kernel choose its own order.
        return lanes * self.budget.buffers + (threads if target.ordered else 0)

    def pass_of(
        self,
        source: Access,
        target: Access,
        block: Shape,
        read_edges: Shape | None = None,
        write_edges: Shape | None = None,
        dealt: int | None = None,
    ) -> Pass | None:
        """The pass with this block, or None if the block does not fit the budget.

        Beside scratch, `read_edges` or `write_edges` is the other pass's block shape.
        """
        shape, shares = self.shape, self.shares(source, target)
        if math.prod(block) > shares.block:
            return None
        usual = max(1, shares.usual // source.reduces)  # so that threads share even a small result
        if source.chunks:
            per_call = usual * (1 + source.batched)  # a batch needs no buffer of that size
            group, cover = source.chunks, self._cover(block, source.chunks)
            if source.waiting:  # what is fetched, with its gaps, takes the room of one piece
                per_call = min(shares.piece // 2, source.gathered * math.prod(group))
                shard = self._cover(source.shards or group, group)  # whose chunks are neighbours
                group = grown(group, tuple(map(min, shard, cover)), source.order, per_call)
            group = grown(group, cover, source.order, per_call)
            reads = Pieces(group, group, source.order, source.origin)
        else:
            cell = tuple(map(min, block, read_edges or shape))
            reads = Pieces(read_edges or shape, slab(cell, source.order, usual), source.order)
        if source.visits or source.uneven or dealt is not None:
            reads = self._for_lists(reads, source, block, dealt)
        write_edges = write_edges or target.shards  # so that few shards are open at a time
        cell = tuple(map(min, block, write_edges or shape))
        piece = block if target.ordered else self.written_piece(source, target, cell, shares)
        writes = Pieces(write_edges or shape, piece, target.order)

        block_bytes, blocks = math.prod(block) * self.item_memory, costs.count(shape, block)
        calls = max(costs.count(shape, reads.shape), costs.count(shape, piece), blocks)
        threads = min(shares.threads, calls)
        spare = self.budget.memory - shares.fixed - self._copies(target, threads, 0) * block_bytes
        lanes = min(max(threads, self.budget.lanes), blocks)
        lanes = min(lanes, spare // (block_bytes * self.budget.buffers))
        # Such blocks keep every thread busy, unless each is one piece; two overlap I/O.
        if block_bytes > _LARGEST_PIECE and dealt is None:
            lanes = min(lanes, max(2, self.budget.lanes))
        threads = max(threads, min(lanes, shares.threads))
        memory = shares.fixed + self._copies(target, threads, lanes) * block_bytes
        unit = tuple(map(max, block, map(min, target.shards or block, shape)))
        return Pass(
            shape, self.itemsize, source, target, block, unit, reads, writes,
            lanes, threads, math.prod(block) * self.itemsize, memory,
            shares.piece * self.item_memory, dealt,
        )  # fmt: skip

    def _for_lists(self, reads: Pieces, source: Access, block: Shape, dealt: int | None) -> Pieces:
        """Longer pieces along listed axes, since only one read takes a chunk's rows together."""
        boundaries, piece = list(reads.boundaries), list(reads.shape)
        origin, sweeps = list(reads.origin or (0,) * len(block)), costs.sweeps(self.shape, block)
        for axis, visits in enumerate(source.visits or (1,) * len(block)):
            is_dealt = dealt is not None and axis in self.dealt_parts
            if is_dealt or (visits > 1 and (source.chunks or visits > sweeps[axis])):
                piece[axis] = block[axis]
            elif axis in source.uneven and source.chunks:
                piece[axis] = max(piece[axis], _UNEVEN_CHUNKS * source.chunks[axis])
            else:
                continue
            boundaries[axis], origin[axis] = self.shape[axis], 0
        return Pieces(tuple(boundaries), tuple(piece), reads.order, tuple(origin))

    def _cover(self, block: Shape, chunks: Shape) -> Shape:
        """A block rounded up to whole chunks."""
        return tuple(
            ceil_div(size, chunk) * chunk for size, chunk in zip(block, chunks, strict=True)
        )

    def written_piece(self, source: Access, target: Access, cell: Shape, shares: Shares) -> Shape:
        """The shape of a write: whole target chunks, with source rows that fill cache lines."""
        piece = list(map(min, self.chunk_or_item(target), cell))
        run, usual, most = self.itemsize, shares.usual, shares.piece
        for axis in reversed(source.order):
            fitting = max(1, most // math.prod(piece))
            wanted = ceil_div(_SOURCE_RUN, run * piece[axis])
            piece[axis] = min(cell[axis], piece[axis] * min(fitting, wanted))
            run *= piece[axis]
            if run >= _SOURCE_RUN or piece[axis] < cell[axis]:
                break
        if target.chunks:
            share = min(most, 2 * usual) if target.batched else usual // 4
            return grown(piece, cell, target.order, 1 if target.waiting else share)
        trial = grown(piece, cell, target.order, usual)
        run = math.prod(cell) // costs.runs(cell, trial, target.order) * self.itemsize
        return grown(piece, cell, target.order, min(most, usual * max(1, _TARGET_RUN // run)))
