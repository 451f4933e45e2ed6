import itertools
import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import tpose
from tests.faults.victim import small_plans, usual_plans
from tests.formats.oracles import load_hdf5, load_zarr
from tests.support import assert_same, random_array
from tpose.arrays.contiguous import FileReader
from tpose.engine.units import Units
from tpose.publish import staging

ARRAY = random_array((150, 150, 150), "u4")
JOB = ["in.npy", "out.zarr", "-a", "2,0,1", "--chunks", "10,30,50", "--compress", "none"]


class Stop(Exception):
    pass


def interrupt(*arguments, after=0.6, **options):
    def listen(progress):
        if progress.done >= after * progress.total:
            raise Stop

    with pytest.raises(Stop):
        tpose.convert(*arguments, resume=True, progress=listen, **options)


@pytest.fixture
def begun(monkeypatch):
    np.save("in.npy", ARRAY)
    small_plans(1)
    interrupt("in.npy", "out.zarr", "2,0,1", chunks="10,30,50", compress="none")
    usual_plans()
    assert not os.path.exists("out.zarr")


def test_finished_blocks_are_not_moved_again_under_another_cap(begun, command, monkeypatch):
    sizes, read = [], FileReader.read
    monkeypatch.setattr(
        FileReader, "read", lambda *given: sizes.append(given[2].nbytes) or read(*given)
    )
    report = json.loads(command(*JOB, "--resume", "-j", 3, "-m", "2G", "--json", "--verify").out)
    assert sum(sizes) == ARRAY.nbytes - report["resumed"] < 0.7 * ARRAY.nbytes
    assert_same(load_zarr("out.zarr"), ARRAY.transpose(2, 0, 1))
    assert sorted(os.listdir()) == ["in.npy", "out.zarr"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["-a", "1,2,0"], "the order of axes was 2,0,1 and is now 1,2,0"),
        (["--chunks", "10,30,30"], "--chunks was (10, 30, 50)"),
        (["--compress", "gzip"], "--compress was none"),
        (["--zarr-format", "2"], "zarr 3 and is now zarr 2"),
    ],
)
def test_a_changed_job_is_refused_and_the_work_is_kept(begun, refused, change, named):
    options = dict([*zip(JOB[2::2], JOB[3::2], strict=True), change])
    assert named in refused(*JOB[:2], *itertools.chain(*options.items()), "--resume", "-f")


def test_a_changed_source_or_journal_is_refused(begun, refused):
    shutil.copy2("in.npy", "other.npy")
    assert "other.npy" in refused("other.npy", *JOB[1:], "--resume")
    journal = Path(".out.zarr.tpose-journal")
    good = journal.read_text()
    for bad, cause in (
        (good[:-9], "damaged"),
        (good.replace("[[0,", "[[1,"), "damaged"),
        ('{"version": 2}', "version 2"),
    ):
        journal.write_text(bad)
        assert cause in refused(*JOB, "--resume")
    journal.write_text(good)
    os.utime("in.npy")
    assert "content has changed" in refused(*JOB, "--resume")


def test_kept_work_is_discarded_only_by_overwrite(begun, refused, command):
    assert "--resume" in refused(*JOB)
    assert json.loads(command(*JOB, "-f", "--json").out)["resumed"] == 0
    assert sorted(os.listdir()) == ["in.npy", "out.zarr"]


@pytest.mark.parametrize("storage", [{}, {"chunks": "10,30,50"}])
@pytest.mark.parametrize("cleaned", [False, True])
def test_hdf5_keeps_its_first_pass_and_its_chunks(monkeypatch, storage, cleaned):
    small_plans(2)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=ARRAY, chunks=(1, 150, 150) if storage else None)
    os.mkdir("scratch")
    interrupt(
        "in.h5", "out.h5", "1,2,0" if storage else "2,1,0", after=0.8, scratch="scratch", **storage
    )
    if cleaned:
        shutil.rmtree(*Path("scratch").iterdir())
    report = tpose.convert(
        "in.h5", "out.h5", "1,2,0" if storage else "2,1,0", resume=True, **storage
    )
    assert_same(load_hdf5("out.h5"), ARRAY.transpose((1, 2, 0) if storage else (2, 1, 0)))
    assert np.sign(report.resumed - ARRAY.nbytes) == (-1 if cleaned else bool(storage))
    assert not os.listdir("scratch")


def test_data_is_synced_before_it_is_recorded(monkeypatch):
    small_plans(1)
    np.save("in.npy", ARRAY)
    calls = []
    for name in ("sync", "write_journal"):
        real = getattr(staging.LocalStaging, name)
        monkeypatch.setattr(
            staging.LocalStaging, name, lambda *a, n=name, f=real: (f(*a), calls.append(n))
        )
    tpose.convert("in.npy", "out.npy", resume=True)
    assert len(calls) > 2 and calls == ["sync", "write_journal"] * (len(calls) // 2) + ["sync"]


def test_a_folder_job_skips_what_is_there_and_pipes_are_refused(command, refused):
    for name in ("a.npy", "b.npy"):
        np.save(name, np.eye(2))
    command("-t", "out", "a.npy", "--resume")
    report = json.loads(command("-t", "out", "a.npy", "b.npy", "--resume", "--json").out)
    assert (report["skipped"], len(report["files"])) == (["out/a.npy"], 1)
    assert "pipe" in refused("a.npy", "-", "--resume", status=2)
    assert "pipe" in refused("-", "c.npy", "--resume", status=2)


def test_units_are_a_set():
    rng, units, plain = np.random.default_rng(8), Units(), set()
    for unit in rng.integers(60, size=120).tolist():
        units.add(unit)
        plain.add(unit)
        assert list(units) == sorted(plain) and len(set(units.edges)) == len(units.edges)
        assert list(units.missing(60)) == sorted(set(range(60)) - plain)
