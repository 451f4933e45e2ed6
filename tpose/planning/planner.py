"""Plans one array: one pass, or two through scratch, whichever is cheaper within the budget.

Take maps stored as chunks of (1, 721, 1440) that are to become time series in chunks of
(8760, 16, 16). A block must hold whole target chunks, so it spans all 8760 maps, and each block
decodes every map again. If many blocks are needed, two passes are cheaper: the first reads each map
once and writes uncompressed scratch, and the second reads long runs of that.

A shuffled axis has the same cure, since each of its blocks would read the whole source.

`costs.py` estimates the time of a block shape, and `search.py` looks for the cheapest.
"""

from __future__ import annotations

import functools
import math

from tpose.axes.permutation import Permutation
from tpose.core.access import POSITIONS_AT_ONCE, Access
from tpose.core.box import Shape, grown, slab, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.planning import costs, search
from tpose.planning.passes import Pass, Pieces

_PIECE = 2 * MIB  # stays in the cache between the kernel and the write
_LARGEST_PIECE = 16 * MIB  # bounds a thread's buffers where long runs call for large pieces
_SOURCE_RUN = 128  # bytes of each source row that a piece takes, so that no cache line is wasted
_TARGET_RUN = 256 * KIB  # a piece grows towards runs this long, which a disk writes at full speed
_DEALING_LANES = 4  # a shuffled block is read by one thread, so this many are kept in flight
_DEALT_CALLS = 2  # the interpreter's work for one such run, in calls to scratch
_DEALING_BYTES = 32  # for each position, while the two lists of a deal are worked out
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


class TooLittleMemoryError(Exception):
    """No plan fits. `needed` is a budget with which one would, if any would do."""

    def __init__(self, needed: int | None) -> None:
        super().__init__(needed)
        self.needed = needed


@functools.lru_cache(maxsize=256)
def plan_passes(
    shape: Shape,
    itemsize: int,
    permutation: Permutation,
    source: Access,
    target: Access,
    budget: Budget,
    model: costs.CostModel,
    blocks: tuple[Shape, ...] | None = None,
) -> tuple[Pass, ...]:
    """The passes for one array. `blocks` fixes each pass's block shape, for resumed work."""
    if 0 in shape or itemsize == 0:
        return ()
    back = permutation.inverse()
    target = replace(
        target,
        order=tuple(permutation[axis] for axis in target.order),
        chunks=back.apply(target.chunks) if target.chunks else None,
        shards=back.apply(target.shards) if target.shards else None,
    )

    def plan_within(memory: int) -> tuple[Pass, ...] | None:
        budgets = [replace(budget, memory=memory, wanted_block=None)]
        if budget.wanted_block:
            limit = min(budget.wanted_block, budget.largest_block or budget.wanted_block)
            budgets.insert(0, replace(budgets[0], largest_block=limit))
        while blocks and budgets[-1].threads > 1:  # resumed blocks may fit only with fewer threads
            budgets.append(replace(budgets[-1], threads=budgets[-1].threads // 2))
        plans = (
            _ArrayPlanner(shape, itemsize, source, target, each, model).plan(blocks)
            for each in budgets
        )
        return next(filter(None, plans), None)

    if passes := plan_within(budget.memory):
        return passes
    needed = max(budget.memory, MIB)
    while not plan_within(needed):
        needed += max(MIB, needed // 8)
        if needed > 1 << 70:  # the device's limit on a block, not memory, is what stands in the way
            raise TooLittleMemoryError(None)
    raise TooLittleMemoryError(needed)


@frozen
class _Shares:
    """How the budget of one pass is shared out."""

    threads: int
    piece: int  # the most items in a piece
    usual: int  # the items in a piece, unless long runs call for more
    fixed: int  # bytes that do not depend on the block
    block: int  # the most items in a block


@frozen
class _ArrayPlanner:
    """Searches for the passes of one array within one budget."""

    shape: Shape
    itemsize: int
    source: Access
    target: Access  # in the source's axes
    budget: Budget
    model: costs.CostModel

    @property
    def _item_memory(self) -> int:
        """The memory that an item takes."""
        return max(self.itemsize, self.source.item_bytes)

    @functools.cached_property
    def _dealt(self) -> int | None:
        """The axis whose list returns to its chunks most often. Two passes deal its rows."""
        visits = self.source.visits or ()
        listed = [axis for axis, times in enumerate(visits) if times > 1 and self.shape[axis] > 1]
        return max(listed, key=visits.__getitem__, default=None)

    @functools.cached_property
    def _dealt_parts(self) -> list[int]:
        """That axis, and any others that are parts of the same list."""
        if self._dealt is None or not (visits := self.source.visits):
            return []
        return [axis for axis, times in enumerate(visits) if times == visits[self._dealt]]

    @functools.cached_property
    def _first_source(self) -> Access:
        """The source as the first of two passes reads it. A dealt list is sorted by then."""
        if self._dealt is None:
            return self.source
        visits = (1 if n == self._dealt else v for n, v in enumerate(self.source.visits or ()))
        lists = _DEALING_BYTES * math.prod(self.shape[axis] for axis in self._dealt_parts)
        return replace(self.source, visits=tuple(visits), resident=self.source.resident + lists)

    @functools.cached_property
    def _scratch(self) -> Access:
        access = Access(self.target.order, self.model.scratch_byte, self.model.scratch_call)
        if self._dealt is None:
            return access
        order = sorted(self.source.order, key=lambda axis: axis not in self._dealt_parts)
        return replace(access, order=tuple(order))

    @functools.cached_property
    def _second_source(self) -> Access:
        """Scratch is read by a list too, if its rows are dealt."""
        if self._dealt is None:
            return self._scratch
        first = self._first_source
        return replace(self._scratch, working=first.working + 2 * _PIECE, resident=first.resident)

    @functools.cached_property
    def _first_pass_budget(self) -> _Shares:
        return self._share_budget(self._first_source, self._scratch)

    def plan(self, blocks: tuple[Shape, ...] | None) -> tuple[Pass, ...] | None:
        blocks = blocks or self._choose()
        if not blocks:
            return None
        if len(blocks) == 1:
            passes = [self._pass(self.source, self.target, blocks[0])]
        else:
            (first, second), dealt = blocks, self._dealt
            passes = [
                self._pass(self._first_source, self._scratch, first, None, second, dealt),
                self._pass(self._second_source, self.target, second, first, None, dealt),
            ]
        return None if None in passes else tuple(each for each in passes if each)

    def _choose(self) -> tuple[Shape, ...] | None:
        """The block shape of each pass: one shape or two, whichever is cheaper.

        None if none fits.
        """
        shape, source, target = self.shape, self.source, self.target
        shares = self._share_budget(source, target)
        if math.prod(shape) <= min(shares.block, _PIECE // self._item_memory):
            return (shape,)

        def one_pass(block: Shape) -> float:
            if source.ordered and target.ordered and not self._suits_both_pipes(block):
                return math.inf
            return self._cost(block, source) + self._storage(block, target)

        pipe = source if source.ordered else target
        single = None
        if self._dealt is not None and math.prod(shape) > shares.block:
            each = shares.block // min(self.budget.threads, _DEALING_LANES)
            single = self._best(target, source.chunks, pipe, one_pass, each)
        single = single or self._best(target, source.chunks, pipe, one_pass, shares.block)
        price = one_pass(single) if single else math.inf
        floor = self._storage(shape, source) + self._storage(shape, target)
        scratch = 2 * math.prod(shape) * self.itemsize * self.model.scratch_byte
        # Variable-length items are pointers, which cannot wait in a file.
        worth_trying = price > floor + scratch and not source.item_bytes
        if (
            worth_trying
            and (pair := self._two_passes())
            and scratch + self._two_pass_cost(*pair) < price
        ):
            return pair
        return (single,) if single and price < math.inf else None

    def _two_passes(self) -> tuple[Shape, Shape] | None:
        """Each pass's best block depends on the other's, so choose them in turn."""
        if self._dealt is not None:
            for lanes in range(min(self.budget.threads, _DEALING_LANES), 1, -1):
                if pair := self._two_blocks(lanes):
                    return pair
        return self._two_blocks(1)

    def _two_blocks(self, lanes: int) -> tuple[Shape, Shape] | None:
        source, target = replace(self._first_source, shards=None), self.target
        reading = self._first_pass_budget.block // lanes
        writing = self._share_budget(self._second_source, target).block // lanes
        first: Shape | None = grown(self._chunk_or_item(source), self.shape, source.order, reading)
        if first and self._dealt is not None:
            first = tuple(
                min(n, POSITIONS_AT_ONCE) if axis == self._dealt else n
                for axis, n in enumerate(first)
            )
        second = None
        for _ in range(2):
            if first:
                cost = functools.partial(self._two_pass_cost, first)
                second = self._best(target, None, target, cost, writing)
            if second:
                cost = functools.partial(self._two_pass_cost, second=second)
                first = self._best(source, None, source, cost, reading)
        return (first, second) if first and second else None

    def _two_pass_cost(self, first: Shape, second: Shape) -> float:
        """The cost of two passes with these blocks, without that of the scratch file's bytes."""
        shape, source, target = self.shape, self._first_source, self.target
        cell, order = tuple(map(min, first, second)), self._scratch.order
        piece = self._piece(source, self._scratch, cell, self._first_pass_budget)
        calls = costs.cells(shape, first, second) * (costs.runs(cell, piece, order) + 1)
        if (axis := self._dealt) is not None:  # each block takes a run from every group
            if first[axis] > POSITIONS_AT_ONCE:
                return math.inf
            across = with_item(first, axis, shape[axis])
            sweeps = costs.sweeps(shape, second)[axis]
            calls += (
                costs.cells(shape, across, second)
                * ceil_div(shape[axis], first[axis])
                * sweeps
                // ceil_div(shape[axis], second[axis])
                * _DEALT_CALLS
            )
        return (
            self._cost(first, source)
            + costs.cutting_cost(shape, first, piece, source.order)
            + calls * self.model.scratch_call
            + costs.cutting_cost(shape, second, cell, order)
            + self._cost(second, target)
        )

    def _cost(self, block: Shape, end: Access) -> float:
        return self._storage(block, end) + costs.holding_cost(self.shape, block, self._item_memory)

    def _storage(self, block: Shape, end: Access) -> float:
        return costs.storage_cost(self.shape, block, end, self.itemsize)

    def _chunk_or_item(self, end: Access) -> Shape:
        return end.chunks or (1,) * len(self.shape)

    def _best(
        self, end: Access, other: Shape | None, pipe: Access, cost: search.Cost, items: int
    ) -> Shape | None:
        """The best block that is aligned to `end`: to its shards if one fits, else its chunks."""
        grain, other = self._chunk_or_item(end), other or (1,) * len(self.shape)
        choices = list(map(search.sizes, self.shape, end.shards or grain, other))
        if pipe.ordered:
            return search.cheapest_slab(choices, pipe.order, cost, items)
        block = search.cheapest(choices, cost, items)
        if block is None and end.shards:
            choices = list(map(search.divisors, self.shape, grain, end.shards))
            block = search.cheapest(choices, cost, items)
        return block

    def _suits_both_pipes(self, block: Shape) -> bool:
        """Whether blocks that leave one pipe in order also enter the other in order."""
        source, target = (
            [axis for axis in end.order if self.shape[axis] > 1]
            for end in (self.source, self.target)
        )
        cut = sum(size < extent for size, extent in zip(block, self.shape, strict=True))
        return source[:cut] == target[:cut]

    def _share_budget(self, source: Access, target: Access) -> _Shares:
        """Share the memory of a pass between its threads' buffers and its blocks."""
        budget, item_memory = self.budget, self._item_memory
        memory = budget.memory - source.resident - target.resident
        # `working` covers a chunk's own buffers, but not the objects that its items point to.
        working = max(
            source.working,
            target.working + math.prod(self._chunk_or_item(target)) * source.item_bytes,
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
        return _Shares(
            threads, piece // item_memory, max(1, min(piece, _PIECE) // item_memory), fixed, block
        )

    def _copies(self, target: Access, threads: int, lanes: int) -> int:
        """How many times a block's size the pass holds in memory."""
        # A pipe takes a block in one piece, since only then can the kernel choose its own order.
        return lanes * self.budget.buffers + (threads if target.ordered else 0)

    def _pass(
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
        shape, shares = self.shape, self._share_budget(source, target)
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
        piece = block if target.ordered else self._piece(source, target, cell, shares)
        writes = Pieces(write_edges or shape, piece, target.order)

        block_bytes, blocks = math.prod(block) * self._item_memory, costs.count(shape, block)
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
            shares.piece * self._item_memory, dealt,
        )  # fmt: skip

    def _for_lists(self, reads: Pieces, source: Access, block: Shape, dealt: int | None) -> Pieces:
        """Longer pieces along listed axes, since only one read takes a chunk's rows together."""
        boundaries, piece = list(reads.boundaries), list(reads.shape)
        origin, sweeps = list(reads.origin or (0,) * len(block)), costs.sweeps(self.shape, block)
        for axis, visits in enumerate(source.visits or (1,) * len(block)):
            is_dealt = dealt is not None and axis in self._dealt_parts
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

    def _piece(self, source: Access, target: Access, cell: Shape, shares: _Shares) -> Shape:
        """The shape of a write: whole target chunks, with source rows that fill cache lines."""
        piece = list(map(min, self._chunk_or_item(target), cell))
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
