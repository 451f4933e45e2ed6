"""Plans one array: one pass, or two through scratch, whichever is cheaper within the budget.

Take maps stored as chunks of (1, 721, 1440) that are to become time series in chunks of
(8760, 16, 16). A block must hold whole target chunks, so it spans all 8760 maps, and each block
decodes every map again. If many blocks are needed, two passes are cheaper: the first reads each map
once and writes uncompressed scratch, and the second reads long runs of that.

A shuffled axis has the same cure, since each of its blocks would read the whole source.

`costs.py` estimates the time of a block shape, `search.py` looks for the cheapest, and `fitting.py`
turns it into a pass.
"""

from __future__ import annotations

import functools
import math

from tpose.axes.permutation import Permutation
from tpose.core.access import POSITIONS_AT_ONCE, Access
from tpose.core.box import Shape, grown, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.sizes import MIB, ceil_div
from tpose.planning import costs, search
from tpose.planning.fitting import PIECE, Budget, Fitting, Shares
from tpose.planning.passes import Pass

_DEALING_LANES = 4  # a shuffled block is read by one thread, so this many are kept in flight
_DEALT_CALLS = 2  # the interpreter's work for one such run, in calls to scratch
_DEALING_BYTES = 32  # for each position, while the two lists of a deal are worked out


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
class _ArrayPlanner:
    """Searches for the passes of one array within one budget."""

    shape: Shape
    itemsize: int
    source: Access
    target: Access  # in the source's axes
    budget: Budget
    model: costs.CostModel

    @functools.cached_property
    def _fit(self) -> Fitting:
        item_memory = max(self.itemsize, self.source.item_bytes)
        return Fitting(self.shape, self.itemsize, item_memory, self.budget, self._dealt_parts)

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
        return replace(self._scratch, working=first.working + 2 * PIECE, resident=first.resident)

    @functools.cached_property
    def _first_pass_budget(self) -> Shares:
        return self._fit.shares(self._first_source, self._scratch)

    def plan(self, blocks: tuple[Shape, ...] | None) -> tuple[Pass, ...] | None:
        blocks = blocks or self._choose()
        if not blocks:
            return None
        if len(blocks) == 1:
            passes = [self._fit.pass_of(self.source, self.target, blocks[0])]
        else:
            (first, second), dealt = blocks, self._dealt
            passes = [
                self._fit.pass_of(self._first_source, self._scratch, first, None, second, dealt),
                self._fit.pass_of(self._second_source, self.target, second, first, None, dealt),
            ]
        return None if None in passes else tuple(each for each in passes if each)

    def _choose(self) -> tuple[Shape, ...] | None:
        """The block shape of each pass: one shape or two, whichever is cheaper.

        None if none fits.
        """
        shape, source, target = self.shape, self.source, self.target
        shares = self._fit.shares(source, target)
        if math.prod(shape) <= min(shares.block, PIECE // self._fit.item_memory):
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
        writing = self._fit.shares(self._second_source, target).block // lanes
        first: Shape | None = grown(
            self._fit.chunk_or_item(source), self.shape, source.order, reading
        )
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
        piece = self._fit.written_piece(source, self._scratch, cell, self._first_pass_budget)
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
        return self._storage(block, end) + costs.holding_cost(
            self.shape, block, self._fit.item_memory
        )

    def _storage(self, block: Shape, end: Access) -> float:
        return costs.storage_cost(self.shape, block, end, self.itemsize)

    def _best(
        self, end: Access, other: Shape | None, pipe: Access, cost: search.Cost, items: int
    ) -> Shape | None:
        """The best block that is aligned to `end`: to its shards if one fits, else its chunks."""
        grain, other = self._fit.chunk_or_item(end), other or (1,) * len(self.shape)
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
