"""Work that was kept for --resume may be damaged before the next run, which must redo that part."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import tpose
from tests.faults.victim import small_plans
from tests.formats.oracles import ORACLES, load_hdf5, load_zarr
from tests.support import assert_same, random_array
from tpose.engine import journal
from tpose.engine.kept import KeptTarget
from tpose.engine.scratch import Scratch
from tpose.executors import local
from tpose.publish.staging import LocalStaging

ARRAY, AXES = random_array((120, 120, 120), "u4"), (2, 0, 1)
CHUNKS = {"chunks": "20,30,60", "compress": "none"}
FIRST_DEFAULT = (60, 120, 120)


class Stop(Exception):
    pass


def stop_after_pass(monkeypatch, count, *arguments, **options):
    """Run a resumable job until `count` passes are done, and the journal has all their units."""
    passes, run_pass = [], local.run_pass

    def counted(*given):
        run_pass(*given)
        passes.append(given)
        if len(passes) == count:
            raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(local, "run_pass", counted)
        tpose.convert(*arguments, resume=True, **options)


def cut(path):
    os.truncate(path, path.stat().st_size * 9 // 10)


def empty(path):
    os.truncate(path, 0)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 9 // 10] ^= 4
    path.write_bytes(data)


def as_first_released(path):
    """Take from a journal what the first release did not record."""
    document = json.loads(path.read_text())
    for name, array in document["arrays"].items():
        document["arrays"][name] = {key: array[key] for key in ("grids", "done")}
    del document["chunks"]
    document["checksum"] = journal._digest([document["job"], document["arrays"]])
    path.write_text(json.dumps(document))


@pytest.fixture(autouse=True)
def _source(_in_empty_folder):
    np.save("in.npy", ARRAY)


@pytest.mark.parametrize("damage", [cut, flip])
def test_a_damaged_chunk_log(monkeypatch, damage):
    small_plans(1)
    stop_after_pass(monkeypatch, 1, "in.npy", "out.h5:data", AXES, **CHUNKS)
    damage(*Path(".out.h5.tpose-scratch").iterdir())
    report = tpose.convert("in.npy", "out.h5:data", AXES, resume=True, **CHUNKS)
    assert_same(load_hdf5("out.h5"), ARRAY.transpose(AXES))
    assert 0 < report.resumed < ARRAY.nbytes


@pytest.mark.parametrize("kind", ["npy", "safetensors"])
def test_a_part_file_that_was_cut_short(monkeypatch, kind):
    small_plans(1)
    job = "in.npy", f"out.{kind}", (0, 2, 1)
    stop_after_pass(monkeypatch, 1, *job)
    part = Path(f".out.{kind}.tpose-part")
    length = part.stat().st_size
    cut(part)

    def killed(*_):
        raise Stop

    # This run gives the file its length again, and ends before it has checked anything.
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(KeptTarget, "forget_lost", killed)
        tpose.convert(*job, resume=True)
    assert part.stat().st_size == length
    assert 0 < tpose.convert(*job, resume=True).resumed < ARRAY.nbytes
    assert_same(ORACLES[kind].load(f"out.{kind}"), ARRAY.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("damage", "storage", "old_journal"),
    [
        (os.unlink, {}, False),
        (cut, {}, False),
        (empty, {"shards": "40,60,60"}, False),
        (os.unlink, {"zarr_format": 2}, True),
        (empty, {}, True),
    ],
)
def test_a_store_that_lost_a_chunk(monkeypatch, damage, storage, old_journal):
    small_plans(1)
    stop_after_pass(monkeypatch, 1, "in.npy", "out.zarr", AXES, **CHUNKS, **storage)
    damage(max(filter(Path.is_file, Path(".out.zarr.tpose-store").rglob("*"))))
    if old_journal:
        as_first_released(Path(".out.zarr.tpose-journal"))
    report = tpose.convert("in.npy", "out.zarr", AXES, resume=True, **CHUNKS, **storage)
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))
    assert 0 < report.resumed < ARRAY.nbytes


@pytest.mark.parametrize("damage", [os.unlink, cut, flip])
def test_a_damaged_scratch_file(monkeypatch, damage):
    small_plans(2)
    stop_after_pass(monkeypatch, 1, "in.npy", "out.npy", AXES)
    damage(max(Path(".out.npy.tpose-scratch/0").iterdir()))
    assert 0 < tpose.convert("in.npy", "out.npy", AXES, resume=True).resumed < ARRAY.nbytes
    assert_same(np.load("out.npy"), ARRAY.transpose(AXES))


def test_scratch_without_checksums_is_still_used(monkeypatch):
    small_plans(2)
    monkeypatch.setattr(Scratch, "seal", lambda *_: None)
    stop_after_pass(monkeypatch, 1, "in.npy", "out.npy", AXES)
    as_first_released(Path(".out.npy.tpose-journal"))
    assert tpose.convert("in.npy", "out.npy", AXES, resume=True).resumed == ARRAY.nbytes
    assert_same(np.load("out.npy"), ARRAY.transpose(AXES))


@pytest.mark.parametrize(("target", "load"), [("out.h5:data", load_hdf5), ("out.zarr", load_zarr)])
def test_chunks_of_fill_are_not_taken_for_lost(monkeypatch, target, load):
    small_plans(1)
    array = ARRAY.copy()
    array[:, :60] = 0
    np.save("in.npy", array)
    stop_after_pass(monkeypatch, 1, "in.npy", target, AXES, **CHUNKS)
    assert tpose.convert("in.npy", target, AXES, resume=True, **CHUNKS).resumed == array.nbytes
    assert_same(load(target.partition(":")[0]), array.transpose(AXES))


def test_a_chunk_that_is_lost_after_its_scratch_was_cleared(monkeypatch):
    def killed(*_, **__):
        raise Stop

    small_plans(2)
    source = {"chunks": "1,120,120", "compress": "none"}
    tpose.convert("in.npy", "in.zarr", (0, 1, 2), **source)
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(LocalStaging, "publish", killed)
        tpose.convert("in.zarr", "out.zarr", AXES, resume=True, chunks="10,120,10")
    os.unlink(".out.zarr.tpose-store/c/0/0/0")
    assert (
        tpose.convert("in.zarr", "out.zarr", AXES, resume=True, chunks="10,120,10").plan.passes == 2
    )
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))


def test_a_first_release_journal_keeps_the_default_chunks_of_that_release(monkeypatch):
    tpose.convert("in.npy", "in.zarr", (0, 1, 2), chunks="30,30,30")
    # Today near-cubes are inherited. The first release took slabs of 4 MiB whenever an axis moved.
    stop_after_pass(monkeypatch, 1, "in.zarr", "out.zarr", AXES, chunks=FIRST_DEFAULT)
    as_first_released(Path(".out.zarr.tpose-journal"))
    report = tpose.convert("in.zarr", "out.zarr", AXES, resume=True)
    assert (report.resumed, report.plan.arrays[0].target.chunks) == (ARRAY.nbytes, FIRST_DEFAULT)
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))


def test_a_job_is_spelled_as_in_the_journals_of_released_versions(monkeypatch):
    """A journal holds digests of these names and texts, so a new spelling needs a migration."""
    options = {"slice": "0=10:50", "chunks": "20,30,60", "compress": "zstd:1"}
    stop_after_pass(monkeypatch, 1, "in.npy", "out.zarr", AXES, **options)
    job = json.loads(Path(".out.zarr.tpose-journal").read_text())["job"]
    released = {
        "the format": "zarr 3",
        "the list of arrays": ">",
        "the source's layout": "uint32 (120, 120, 120)",
        "--offset": "0",
        "the order of axes": "2,0,1 of the selection [10:50:1, :, :]",
        "--chunks": "(20, 30, 60)",
        "--shards": "None",
        "--compress": "zstd:1",
        "--order": "C",
    }
    for name, text in released.items():
        assert job[name] == [journal._digest([text]), text]
