"""What earlier runs, other programs and links do to the place where a target is built."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import tpose
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.formats.oracles import load_hdf5, load_zarr
from tests.support import assert_same, contents, random_array
from tpose.publish import staging

ARRAY, AXES = random_array((100, 100, 100), "u4"), (2, 0, 1)
CHUNKS = {"chunks": "10,20,50", "compress": "none"}


@pytest.fixture(autouse=True)
def _source(_in_empty_folder):
    np.save("in.npy", ARRAY)


def test_a_journal_is_not_trusted_once_its_data_was_deleted(monkeypatch):
    small_plans(1)
    np.save("out.npy", np.eye(2))
    interrupt("in.npy", "out.npy", AXES, overwrite=True)
    os.remove(".out.npy.tpose-part")
    with pytest.raises(tpose.TposeError, match="already exists"):
        tpose.convert("in.npy", "out.npy", AXES)
    tpose.convert("in.npy", "out.npy", AXES, overwrite=True, resume=True)
    assert_same(np.load("out.npy"), ARRAY.transpose(AXES))


@pytest.mark.parametrize(("target", "load"), [("out.zarr", load_zarr), ("out.h5", load_hdf5)])
def test_folders_that_rm_left_behind_lend_no_chunks_to_another_job(monkeypatch, target, load):
    small_plans(1)
    interrupt("in.npy", target, AXES, **CHUNKS)
    for path in filter(Path.is_file, Path().glob(".out.*")):
        path.unlink()
    np.save("in.npy", zeros := np.zeros_like(ARRAY))  # whose chunks are never written
    tpose.convert("in.npy", target, AXES, resume=True, **CHUNKS)
    assert_same(load(target), zeros)
    assert sorted(os.listdir()) == ["in.npy", target]


@pytest.mark.parametrize(("target", "load"), [("out.zarr", load_zarr), ("out.h5", load_hdf5)])
def test_kept_work_outlives_a_target_that_appears(target, load):
    def meddle(_):
        Path(target).touch()

    with pytest.raises(tpose.TposeError, match="appeared"):
        tpose.convert("in.npy", target, AXES, resume=True, progress=meddle, **CHUNKS)
    os.remove(target)
    assert tpose.convert("in.npy", target, AXES, resume=True, **CHUNKS).resumed == ARRAY.nbytes
    assert_same(load(target), ARRAY.transpose(AXES))


@pytest.mark.parametrize("target", ["out.zarr", "out.npz"])
def test_a_resumable_target_is_on_disk_before_it_counts_as_done(monkeypatch, target):
    calls = []
    for owner, name in ((os, "pwrite"), (staging.LocalStaging, "sync"), (staging.File, "sync")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, n=name, f=real: (calls.append(n), f(*a))[1])
    monkeypatch.setattr(staging.LocalStaging, "write_journal", lambda *_: None)
    tpose.convert("in.npy", target, AXES, resume=True)
    assert calls[-1] == "sync"


@pytest.mark.parametrize("existed", [True, False])
def test_arrays_that_another_program_saves_meanwhile_are_kept(existed):
    if existed:
        np.savez("out.npz", old=np.eye(2))

    def meddle(_):
        np.savez("theirs.npz", theirs=np.eye(3))
        os.replace("theirs.npz", "out.npz")

    with pytest.raises(tpose.TposeError, match="while tpose was working"):
        tpose.convert("in.npy", "out.npz:ours", overwrite=True, progress=meddle)
    assert list(np.load("out.npz")) == ["theirs"]


def test_an_interrupt_while_the_old_store_is_removed_leaves_nothing(monkeypatch):
    zarr.create_array("out.zarr", data=np.eye(2))
    remove = shutil.rmtree

    def interrupted(_):
        monkeypatch.setattr(shutil, "rmtree", remove)
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "rmtree", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tpose.convert("in.npy", "out.zarr", overwrite=True)
    assert sorted(os.listdir()) == ["in.npy", "out.zarr"]
    assert_same(load_zarr("out.zarr"), ARRAY.T)


def test_targets_with_one_path_on_two_machines_share_no_scratch():
    os.mkdir("scratch")
    first = staging.LocalStaging("out.npy", "out.npy").scratch("scratch")
    os.remove(".out.npy.tpose-scratch")  # the other machine has a disk of its own
    assert staging.LocalStaging("out.npy", "out.npy").scratch("scratch") != first


def test_space_is_checked_where_a_link_leads(monkeypatch):
    os.mkdir("large")
    os.symlink("large/out.npy", "out.npy")
    usage = shutil.disk_usage(".")
    full = usage._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage if "large" in path[-5:] else full)
    tpose.convert("in.npy", "out.npy")
    assert_same(np.load("large/out.npy"), ARRAY.T)


def test_a_mount_point_is_refused_before_the_work(refused, monkeypatch):
    os.mkdir("out.zarr")
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith("out.zarr"))
    assert "mount point" in refused("in.npy", "out.zarr")


@pytest.mark.parametrize(
    "job",
    [
        ["a.zarr/b.zarr/x", "a.zarr/b.zarr"],
        ["a.zarr:b.zarr", "a.zarr/b.zarr", "--extract", "x"],
        ["a.zarr", "a.zarr/b.zarr", "--extract", "b.zarr/x"],
    ],
)
def test_no_spelling_of_a_group_lets_its_other_arrays_go(refused, job):
    for name in ("b.zarr/x", "b.zarr/y"):
        zarr.create_array("a.zarr", name=name, data=np.eye(2))
    assert "more of it" in refused(*job, "-a", "1,0", "-f")


def test_a_target_may_lie_in_the_sources_folder():
    zarr.create_array("a.zarr", data=ARRAY[0])
    tpose.convert("a.zarr", "a.zarr/out.npy")
    assert_same(np.load("a.zarr/out.npy"), ARRAY[0].T)


def test_chunks_behind_a_linked_folder():
    zarr.create_array("a.zarr", data=ARRAY[0], chunks=(50, 50))
    os.rename("a.zarr/c", "elsewhere")
    os.symlink("../elsewhere", "a.zarr/c")
    os.symlink(".", "elsewhere/loop")
    tpose.convert("a.zarr", "good.npy")
    assert_same(np.load("good.npy"), ARRAY[0].T)
    with pytest.raises(tpose.TposeError, match="changed while"):
        tpose.convert("a.zarr", "out.npy", progress=lambda _: os.utime("elsewhere/0/0", (1, 1)))
    os.rename("elsewhere", "unmounted")
    with pytest.raises(tpose.TposeError, match="cannot read"):
        tpose.convert("a.zarr", "out.npy")


def test_a_damaged_member_of_a_zipped_store_gets_a_message():
    zarr.create_array("a.zarr", name="x", data=np.eye(2))
    Path("a.zarr/notes.txt").write_text("a" * 9)
    archive = Path(shutil.make_archive("a", "zip", "a.zarr"))
    archive.write_bytes(archive.read_bytes().replace(b"notes.txt", b"votes.txt", 1))
    before = contents()
    with pytest.raises(tpose.TposeError, match="damaged"):
        tpose.convert(archive, "out.zarr", "1,0")
    assert contents() == before
