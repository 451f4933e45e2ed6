"""A job of several outputs, which are cut from one source that is opened once."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import tpose
from tests.support import assert_same, contents, random_array
from tpose import formats
from tpose.api.options import parse_options
from tpose.api.reports import plan_of, report_of
from tpose.job.options import local_executor
from tpose.job.prepare import Preparer
from tpose.job.run import dry_run, run
from tpose.job.task import Task

ARRAY = random_array((100, 6, 5), "i4")


@pytest.fixture(autouse=True)
def _source():
    np.save("in.npy", ARRAY)


def task_for(targets, source="in.npy", **given):
    """Target n gets the plane n, transposed."""

    def options(**more):
        return parse_options({"memory": "8G", **given, **more}, 0)

    wanted = [
        (
            formats.target_location(target, format_given=False),
            options(slice=str(number), axes="reverse").request,
        )
        for number, target in enumerate(targets)
    ]
    whole = replace(options(), threads=1)
    return Task.of_several([formats.source_location(source)], wanted, whole, local_executor(whole))


def convert(targets, listener=None, **given):
    return report_of(run(task_for(targets, **given), listener, Preparer()))


def assert_planes(targets):
    for number, target in enumerate(targets):
        with tpose.open(target) as found:
            assert_same(found[...].squeeze(), ARRAY[number].T)


@pytest.mark.parametrize("name", ["{0}/{0}.npy", "{}.zarr", "{}.hdr", "a.h5:x{}", "a.zarr:x{}"])
def test_each_output_gets_its_part(name):
    targets, seen = [f"out/{name.format(number)}" for number in range(3)], []
    plan = plan_of(dry_run(task_for(targets), Preparer()))
    assert (plan.target, plan.nbytes) == (f"{targets[0]} and 2 more", ARRAY[:3].nbytes)
    assert not plan.warnings and not os.path.exists("out")
    assert convert(targets, seen.append, verify=True).nbytes == ARRAY[:3].nbytes
    assert_planes(targets)
    assert not [path for path in contents() if ".tpose" in path]
    assert {each.total for each in seen} == {seen[-1].done}


def test_the_source_is_opened_once_and_few_targets_are_open(monkeypatch):
    opened, counts, open_source = [], [len(os.listdir("/dev/fd"))], formats.open_source
    monkeypatch.setattr(formats, "open_source", lambda *a: opened.append(a) or open_source(*a))
    targets = [f"{number}.npy" for number in range(100)]
    convert(targets, lambda _: counts.append(len(os.listdir("/dev/fd"))))
    assert len(opened) == 1 and max(counts) - counts[0] < 50
    assert_planes(targets)


@pytest.mark.parametrize(
    ("last", "overwrite", "cause"),
    [
        ("old.npy", False, "already exists"),
        ("in.npy", True, "holds the source"),
        ("./a.npy", True, "both be written"),
        ("a.npy/b.npy", True, "both be written"),
        ("b.h5", True, "differ in format"),
    ],
)
def test_a_fault_of_the_last_target_stops_the_job_before_any_work(last, overwrite, cause):
    np.save("old.npy", ARRAY[0])
    before, targets = contents(), ["a.npy", *(f"{number}.npy" for number in range(40)), last]
    with pytest.raises(tpose.TposeError, match=cause):
        convert(targets, overwrite=overwrite)
    assert contents() == before


def test_the_space_of_all_outputs_is_summed(monkeypatch):
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("x", (4, 1024, 1024), "u1")
    free = SimpleNamespace(total=1 << 30, free=3 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(tpose.TposeError, match="the targets"):
        convert([f"{number}/a.npy" for number in range(4)], source="large.h5")
    assert not os.path.exists("0")


def test_a_source_that_changes_publishes_nothing_more():
    with pytest.raises(tpose.TposeError, match="changed while"):
        convert(["a.npy", "b.npy"], lambda _: os.utime("in.npy", (1, 1)))
    assert list(contents()) == ["in.npy"]


def test_a_resumed_job_skips_only_the_targets_that_it_has_finished():
    def stop_late(now):
        if now.done > now.total * 0.9:
            raise KeyboardInterrupt

    targets = [f"out/{number}.npy" for number in range(40)]
    with pytest.raises(KeyboardInterrupt):
        convert(targets, stop_late, resume=True)
    published = {path: os.stat(path).st_ino for path in targets if os.path.exists(path)}
    assert 0 < len(published) < len(targets)
    assert convert(targets, resume=True).resumed >= len(published) * ARRAY[0].nbytes
    assert_planes(targets)
    assert all(os.stat(path).st_ino == inode for path, inode in published.items())
    with pytest.raises(tpose.TposeError, match="already exists"):
        convert(targets[::-1], resume=True)
