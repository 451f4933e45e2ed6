import itertools
import math
import pickle

import numpy as np
import pytest

from tpose import Permutation
from tpose.core.access import Access
from tpose.core.box import cut_box, whole
from tpose.planning import costs, search
from tpose.planning.fitting import Budget
from tpose.planning.layouts import collapsed_form, layout_name
from tpose.planning.planner import TooLittleMemoryError, plan_passes

MIB = 1 << 20
MODEL = costs.CostModel()


def access(rank, **options):
    return Access(tuple(range(rank)), 1e-9, 1e-5, **options)


def blocks(each):
    return [box for unit in range(each.units) for box in each.blocks(unit)]


def random_plan(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    shape = tuple(int(n) for n in rng.integers(1, 14, rank))
    permutation = Permutation(rng.permutation(rank))

    def end(shape, target):
        kind = rng.choice(["file", "pipe", "chunks", "chunks", "shards"])
        if kind in ("file", "pipe"):
            return access(rank, ordered=kind == "pipe")
        chunks = tuple(int(rng.integers(1, min(n, 4) + 1)) for n in shape)
        shards = tuple(c * int(rng.integers(1, 5)) for c in chunks) if kind == "shards" else None
        return access(rank, chunks=chunks, shards=shards if target else None)

    ends = end(shape, False), end(permutation.apply(shape), True)
    budget = Budget(int(rng.integers(1, 40)) * MIB, int(rng.integers(1, 5)))
    try:
        return plan_passes(shape, 16384, permutation, *ends, budget, MODEL), budget
    except TooLittleMemoryError as error:
        budget = Budget(error.needed, budget.threads)
        return plan_passes(shape, 16384, permutation, *ends, budget, MODEL), budget


@pytest.mark.parametrize("batch", range(4))
def test_plans_cover_each_item_once_and_predict_their_bytes(batch):
    for seed in range(60 * batch, 60 * (batch + 1)):
        passes, budget = random_plan(seed)
        assert pickle.loads(pickle.dumps(passes)) == passes
        for each in passes:
            assert each.memory <= budget.memory and each.lanes >= 1
            for end, pieces, predicted in (
                (each.source, each.reads, each.bytes_read),
                (each.target, each.writes, each.bytes_written),
            ):
                positions = np.arange(math.prod(each.shape))
                positions = positions.reshape([each.shape[a] for a in end.order])
                stored = [
                    positions[tuple(piece[a] for a in end.order)].ravel()
                    for box in blocks(each)
                    for piece in pieces.of(box)
                ]
                visited = np.concatenate(stored)
                assert np.array_equal(
                    visited if end.ordered else np.sort(visited), positions.ravel()
                )
                touched = [
                    chunk
                    for box in blocks(each)
                    for piece in pieces.of(box)
                    for chunk in cut_box(piece, end.chunks or each.shape)
                ]
                items = len(touched) * math.prod(end.chunks) if end.chunks else positions.size
                assert predicted == items * each.itemsize
            if each.target.chunks:  # no chunk is split, and no shard is shared between units
                assert len(touched) == costs.count(each.shape, each.target.chunks)
                grid = each.target.shards or each.target.chunks
                assert costs.cells(each.shape, each.unit, grid) == costs.count(each.shape, grid)


def test_runs_are_counted_as_brute_force_counts_them():
    shape, order = (4, 5, 3), (2, 0, 1)
    positions = np.arange(60).reshape([shape[a] for a in order])
    for block in itertools.product(*(range(1, n + 1) for n in shape)):
        parts = (positions[tuple(box[a] for a in order)] for box in cut_box(whole(shape), block))
        assert costs.runs(shape, block, order) == sum(
            1 + np.count_nonzero(np.diff(part.ravel()) != 1) for part in parts
        )


def test_the_search_finds_nearly_the_least_rereading():
    rng = np.random.default_rng(3)
    for _ in range(25):
        shape = tuple(int(n) for n in rng.integers(10, 28, 3))
        source = tuple(int(rng.integers(1, n + 1)) for n in shape)
        items = int(rng.integers(20, 1500))

        def cost(block, shape=shape, source=source):
            return costs.cells(shape, block, source)

        every = itertools.product(*(range(1, n + 1) for n in shape))
        least = min(cost(block) for block in every if math.prod(block) <= items)
        found = search.cheapest(list(map(search.sizes, shape, (1, 1, 1), source)), cost, items)
        assert math.prod(found) <= items and cost(found) <= 1.2 * least


def climate(steps, memory):
    source, target = access(3, chunks=(1, 181, 360)), access(3, chunks=(16, 16, steps))
    return plan_passes(
        (steps, 181, 360), 4, Permutation((1, 2, 0)), source, target, Budget(memory, 2), MODEL
    )


def test_maps_to_series_take_one_pass_if_they_fit_and_two_if_rereading_costs_more():
    (only,) = climate(1460, 900 * MIB)
    first, second = climate(14600, 150 * MIB)
    assert only.bytes_read == 1460 * 181 * 360 * 4
    assert first.bytes_read == second.bytes_read == 14600 * 181 * 360 * 4


@pytest.mark.parametrize(
    ("shape", "itemsize"), [((4000, 4001, 4003), 1), ((300, 301, 302, 303), 2), ((90,) * 5, 4)]
)
def test_two_passes_move_rows_of_a_cache_line_or_more(shape, itemsize):
    disk = Access(tuple(range(len(shape))), 0.5e-9, 1e-4)
    reverse = Permutation(reversed(disk.order))
    first, second = plan_passes(shape, itemsize, reverse, disk, disk, Budget(100 * MIB, 2), MODEL)
    assert first.writes.shape[-1] * itemsize >= 64  # gathered from the source's fastest axis
    assert second.reads.shape[0] * itemsize >= 64  # scattered along the target's


def test_pipes_stream_when_they_can_and_spool_when_they_must():
    pipe, budget = access(3, ordered=True), Budget(64 * MIB, 2)
    assert (
        len(plan_passes((10**5, 3, 10**4), 1, Permutation((0, 2, 1)), pipe, pipe, budget, MODEL))
        == 1
    )
    assert (
        len(plan_passes((10**5, 3, 10**4), 1, Permutation((2, 1, 0)), pipe, pipe, budget, MODEL))
        == 2
    )


@pytest.mark.parametrize(
    ("shape", "axes", "layout", "collapsed", "kernel"),
    [
        ((8, 3, 32, 32), (0, 2, 3, 1), "NCHW to NHWC", (8, 3, 1024), "narrow"),
        ((8, 32, 32, 64), (0, 3, 1, 2), "NHWC to NCHW", (8, 1024, 64), "tile"),
        ((3, 32, 32), (1, 2, 0), "CHW to HWC", (3, 1024), "narrow"),
        ((1, 9, 9, 9, 3), (0, 4, 1, 2, 3), "NDHWC to NCDHW", (729, 3), "narrow"),
        ((8, 3, 100), (0, 2, 1), "NCW to NWC", (8, 3, 100), "narrow"),
        ((8, 9, 100), (1, 0, 2), None, (8, 9), "rows"),
        ((8, 9, 10), (2, 1, 0), None, (8, 9, 10), "general"),
        ((8, 1, 10), (1, 0, 2), None, (), "copy"),
        ((8, 0), (1, 0), None, (), "empty"),
    ],
)
def test_layouts_are_named_and_collapsed(shape, axes, layout, collapsed, kernel):
    order = tuple(range(len(shape)))
    form = collapsed_form(shape, 4, Permutation(axes), order, order)
    assert (layout_name(shape, Permutation(axes)), form.shape, form.kernel) == (
        layout,
        collapsed,
        kernel,
    )


def test_reversing_fortran_order_is_a_copy():
    assert (
        collapsed_form((4, 5, 6), 4, Permutation((2, 1, 0)), (2, 1, 0), (0, 1, 2)).kernel == "copy"
    )
