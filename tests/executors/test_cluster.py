"""With a real scheduler and worker processes on loopback."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import tpose
from tests.datasets.climate import write_record
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.formats.oracles import ORACLES, load_zarr
from tests.job.test_pyramids import assert_levels, pyramid
from tests.support import assert_same, random_array, tpose_command
from tpose.executors import dask as cluster
from tpose.executors import worker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ARRAY, AXES = random_array((150, 150, 150), "u4"), (2, 0, 1)
CHUNKS = {"chunks": "10,30,50", "compress": "zstd:1"}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as local, Client(local) as each:
        yield each


def test_a_folder_tree_is_converted_by_the_workers(client, monkeypatch):
    os.makedirs("in/deep")
    np.save("in/deep/a.npy", ARRAY[:20])
    Path("in/notes.txt").write_text("copied here, not by a worker")
    monkeypatch.setattr("tpose.executors.local.run_pass", None)
    options = {"recursive": True, "format": "zarr", "verify": True, "resume": True}
    tpose.convert("in", "out", AXES, scheduler=client, **options)
    assert_same(load_zarr("out/deep/a.zarr"), ARRAY[:20].transpose(AXES))
    assert Path("out/notes.txt").read_text() == Path("in/notes.txt").read_text()
    assert len(tpose.convert("in", "out", AXES, scheduler=client, **options).skipped) == 2


def test_the_workers_deal_a_shuffle(client):
    small_plans(2, budget=20 << 20)
    ORACLES["hdf5 gzip"].save("in.h5", ARRAY)
    plan = tpose.convert("in.h5", "out.zarr", AXES, shuffle=0, scheduler=client, **CHUNKS).plan
    assert plan.arrays[0].passes[0].dealt == 0
    expected = ARRAY[np.random.default_rng(0).permutation(150)]
    assert_same(load_zarr("out.zarr"), expected.transpose(AXES))


def test_workers_bin_and_make_levels(client):
    np.save("in.npy", values := ARRAY[:20] >> 4)
    tpose.convert("in.npy", "a.ome.zarr", "ZYX:ZYX", bin="Z=2", levels=3, scheduler=client)
    assert_levels("a.ome.zarr", pyramid(values, (2, 1, 1), (2, 2, 2), (2, 2, 2))[1:])


def test_workers_cast_and_report_a_value_that_does_not_fit(client):
    np.save("in.npy", ARRAY[:40] >> 16)
    tpose.convert("in.npy", "out.zarr", AXES, dtype="f8", divide=3, scheduler=client, **CHUNKS)
    assert_same(load_zarr("out.zarr"), (ARRAY[:40] >> 16).transpose(AXES) / 3)
    with pytest.raises(tpose.TposeError, match="does not fit int16"):
        tpose.convert("in.npy", "short.zarr", AXES, dtype="i2", scheduler=client, **CHUNKS)
    assert not os.path.exists("short.zarr")


def test_the_files_of_a_tree_that_workers_cannot_write_are_converted_here(client):
    os.mkdir("in")
    np.save("in/a.npy", ARRAY[:2])
    tpose.convert("in/a.npy", "in/b.zarr", "...")
    (warning,) = tpose.convert("in", "out", AXES, recursive=True, scheduler=client).warnings
    assert "this machine converts in/a.npy;" in warning
    assert_same(np.load("out/a.npy"), ARRAY[:2].transpose(AXES))
    assert_same(load_zarr("out/b.zarr"), ARRAY[:2].transpose(AXES))


@pytest.mark.parametrize(
    ("kind", "passes"), [("npy", 2), ("hdf5 gzip", 1), ("zarr shards", 2), ("npz deflated", 1)]
)
def test_any_source_goes_to_zarr(client, monkeypatch, kind, passes):
    small_plans(passes, budget=6 << 20)
    ORACLES[kind].save(source := f"in{ORACLES[kind].suffix}", ARRAY)
    monkeypatch.setattr("tpose.executors.local.run_pass", None)  # nothing is moved here
    seen = []
    tpose.convert(
        source, "out.zarr", AXES, scheduler=client, verify=True, progress=seen.append, **CHUNKS
    )
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))
    assert len(seen) > 4 and seen[-1].done == seen[-1].total
    assert sorted(os.listdir()) == [source, "out.zarr"] and sorted(os.listdir("out.zarr")) == [
        "c",
        "zarr.json",
    ]


def test_a_joined_dataset_by_the_schedulers_address(client, command):
    days = [write_record(f"{n}.nc", 4 * n) for n in range(2)]
    job = ["--concat", "time", *days, "-a", "lat,lon,time"]
    command(*job, "-o", "there.zarr", "--scheduler", client.scheduler.address)
    command(*job, "-o", "here.zarr")
    xr.testing.assert_identical(xr.open_zarr("there.zarr").load(), xr.open_zarr("here.zarr").load())


def test_a_selection_that_is_split_and_merged(client):
    small_plans(2, budget=6 << 20)
    np.save("in.npy", ARRAY)
    pattern = "(a p=5) b c -> (c p) a b"
    tpose.convert("in.npy", "out.zarr", pattern, slice="5:, ::-1", scheduler=client, **CHUNKS)
    expected = ARRAY[5:, ::-1].reshape(29, 5, 150, 150).transpose(3, 1, 0, 2).reshape(750, 29, 150)
    assert_same(load_zarr("out.zarr"), expected)


def test_the_workers_write_each_piece_of_a_split(client):
    ORACLES["zarr 3"].save("in.zarr", ARRAY[:20])
    tpose.convert("in.zarr", "{}.zarr", AXES, split="1=a:25%,b:75%", scheduler=client, verify=True)
    assert_same(load_zarr("b.zarr"), ARRAY[5:20].transpose(AXES))


def test_the_command_in_a_process_that_has_no_client(client):
    np.save("in.npy", ARRAY)
    done = tpose_command("in.npy", "out.zarr", "--scheduler", client.scheduler.address)
    assert done.returncode == 0, done.stderr
    assert_same(load_zarr("out.zarr"), ARRAY.T)


def test_a_client_that_is_closed(client):
    np.save("in.npy", np.eye(3))
    closed = Client(client.scheduler.address, set_as_default=False)
    closed.close()
    with pytest.raises(tpose.TposeError, match="closed"):
        tpose.convert("in.npy", "out.zarr", scheduler=closed)


def test_work_begun_on_the_cluster_is_resumed_here(client, monkeypatch):
    small_plans(2)
    np.save("in.npy", ARRAY)
    interrupt("in.npy", "out.zarr", AXES, after=0.7, scheduler=client, **CHUNKS)
    assert (
        tpose.convert("in.npy", "out.zarr", AXES, resume=True, **CHUNKS).resumed > ARRAY.nbytes / 2
    )
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))


def test_a_task_that_runs_twice_does_no_harm(client, monkeypatch):
    small_plans(2)
    np.save("in.npy", ARRAY)
    submit, twins = client.submit, []
    monkeypatch.setattr(
        client, "submit", lambda *a, **k: twins.append(submit(*a, **k)) or submit(*a, **k)
    )
    tpose.convert("in.npy", "out.zarr", AXES, scheduler=client, shards="20,60,150", **CHUNKS)
    client.gather(twins, errors="skip")
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))
    assert sorted(os.listdir()) == ["in.npy", "out.zarr"]


def test_workers_are_checked_first(client, refused, monkeypatch):
    np.save("in.npy", np.eye(3))
    job = ["in.npy", "out.zarr", "--scheduler", client.scheduler.address]
    assert "only Zarr" in refused("in.npy", "out.npy", *job[2:], status=2)
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "__version__", "9.9")
        assert "this is tpose 9.9" in refused(*job)
    with monkeypatch.context() as patch:
        patch.setattr("tpose.storage.files.File.fingerprint", lambda _: "another file by that name")
        assert "not the same there" in refused(*job)
    with pytest.raises(tpose.TposeError, match="not the same folder"):
        worker.check(None, (str(Path("elsewhere/sign").absolute()),), None)


def test_a_worker_is_killed_in_mid_run(client, monkeypatch):
    small_plans(2)
    np.save("in.npy", ARRAY)
    victims = list(client.run(os.getpid).values())[:1]

    def listen(progress):
        if victims and progress.done > progress.total / 4:
            os.kill(victims.pop(), signal.SIGKILL)

    tpose.convert("in.npy", "out.zarr", AXES, scheduler=client, progress=listen, **CHUNKS)
    assert not victims
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(AXES))
