"""A sparse array costs what it stores: in one pass or two, resumed, and verified."""

import h5py
import numpy as np
import pytest
import zarr

import tpose
from tests.faults.test_damaged_work import stop_after_pass
from tests.faults.victim import small_plans
from tests.support import assert_same, random_array
from tpose.core.box import cut_box, whole
from tpose.engine.units import Partition, Units
from tpose.storage.files import File

SIDE, CHUNK, FILL = 10**7, 200, 7
CORNERS = [(0, 0), (4_000_000, 200), (4_000_000, 400), (SIDE - CHUNK, 6_000_000)]


def save(path, shape, corners):
    """Random chunks at `corners`, which are returned by their boxes, and FILL elsewhere."""
    boxes = [np.s_[i : i + CHUNK, j : j + CHUNK] for i, j in corners]
    stored = [(box, random_array((CHUNK, CHUNK), "u4", seed)) for seed, box in enumerate(boxes)]
    layout = {"shape": shape, "chunks": (CHUNK, CHUNK), "dtype": "u4"}
    if path.endswith(".zarr"):
        array = zarr.create_array(path, fill_value=FILL, **layout)
    else:
        file = h5py.File(path, "w")
        array = file.create_dataset("x", fillvalue=FILL, **layout)
    for box, values in stored:
        array[box] = values
    if not path.endswith(".zarr"):
        file.close()
    return stored


def assert_transposed(array, stored):
    for box, values in stored:
        assert_same(array[box[::-1]], values.T)
    assert (array[CHUNK : 2 * CHUNK, :CHUNK] == FILL).all()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(("source", "target"), [("in.zarr", "out.h5"), ("in.h5:x", "out.zarr")])
def test_a_huge_shape_with_four_chunks(monkeypatch, source, target, passes):
    small_plans(passes, budget=32 << 20)
    stored, reserved, reserve = (
        save(source.partition(":")[0], (SIDE, SIDE), CORNERS),
        [],
        File.reserve,
    )
    monkeypatch.setattr(
        File, "reserve", lambda *given: (reserved.append(given[1]), reserve(*given))
    )
    seen = []
    options = {"chunks": "100,300", "verify": True, "progress": seen.append}
    assert tpose.convert(source, f"{target}:x", "1,0", **options).plan.passes == passes
    assert sum(reserved) < 256 << 20 and seen[-1].done == seen[-1].total
    if target == "out.zarr":
        assert_transposed(zarr.open_group(target)["x"], stored)
    else:
        with h5py.File(target) as file:
            assert_transposed(file["x"], stored)


@pytest.mark.parametrize("stopped_after", [1, 2])
def test_a_huge_shape_is_resumed(monkeypatch, stopped_after):
    small_plans(2, 16 << 20)
    stored, job = save("in.zarr", (SIDE, SIDE), CORNERS), ("in.zarr", "out.zarr", "1,0")
    stop_after_pass(monkeypatch, stopped_after, *job, chunks="100,300")
    assert 0 < tpose.convert(*job, chunks="100,300", resume=True, verify=True).resumed < 64 << 20
    assert_transposed(zarr.open_array("out.zarr"), stored)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("corners", [[], [(200, 1000), (1400, 0)]])
def test_blocks_that_scratch_leaves_out_reach_a_dense_target_as_fill(monkeypatch, corners, resume):
    small_plans(2)
    save("in.zarr", (2100, 1900), corners)
    assert tpose.convert("in.zarr", "out.npy", "1,0", resume=resume).plan.passes == 2
    assert_same(np.load("out.npy"), zarr.open_array("in.zarr")[...].T)


def test_verify_finds_a_stray_chunk_in_the_target(monkeypatch):
    from tpose.formats.zarr.sink import ZarrSink

    def finish_with_a_stray_chunk(sink, finish=ZarrSink.finish):
        finish(sink)
        zarr.open_array(".out.zarr.tpose-store")[5_000_000, 123] = 1

    save("in.zarr", (SIDE, SIDE), CORNERS)
    monkeypatch.setattr(ZarrSink, "finish", finish_with_a_stray_chunk)
    with pytest.raises(tpose.TposeError, match=r"at \(5000000, 123\)"):
        tpose.convert("in.zarr", "out.zarr", "1,0", chunks="keep", verify=True)


def test_the_units_that_boxes_touch():
    rng = np.random.default_rng(5)
    for _ in range(50):
        shape, step, chunks = (tuple(rng.integers(1, n, 3).tolist()) for n in (12, 6, 6))
        partition = Partition(shape, step, tuple(rng.permutation(3).tolist()))
        boxes, marked = (
            [b for b in cut_box(whole(shape), chunks) if rng.random() < 0.2],
            np.zeros(shape),
        )
        for box in boxes:
            marked[box] = 1
        every = enumerate(cut_box(whole(shape), step, order=partition.order))
        assert list(partition.touching(boxes)) == [n for n, box in every if marked[box].any()]


def test_sets_of_units_intersect_and_subtract():
    rng = np.random.default_rng(6)
    for _ in range(50):
        ours, theirs = (set(rng.integers(20, size=rng.integers(25)).tolist()) for _ in range(2))
        assert (Units.of(ours) & Units.of(theirs)).edges == Units.of(ours & theirs).edges
        assert (Units.of(ours) - Units.of(theirs)).edges == Units.of(ours - theirs).edges
