"""Two runs on one target, where locks are missing: neither publishes what the other has touched."""

import errno
import fcntl
import json
import os
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path

import numpy as np
import pytest

import tpose
from tests.faults.s3_server import serving
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans, strike
from tests.formats.oracles import load_hdf5, load_zarr
from tests.support import assert_same, random_array
from tpose.arrays.contiguous import FileReader
from tpose.formats.zarr import remote_staging
from tpose.publish import local_claims

FIRST, AXES = random_array((100, 100, 100), "u4"), (2, 0, 1)
SECOND = ~FIRST
CHUNKS = {"chunks": "20,50,50", "compress": "none"}
TARGETS = {"out.npy": (np.load, {}), "out.h5": (load_hdf5, CHUNKS), "out.zarr": (load_zarr, CHUNKS)}
IN_BUCKET, MARK = "s3://bucket/a.zarr", "a.zarr/.tpose-run"
LONG_SILENT = {"token": "0" * 24, "host": "another host", "pid": 1, "born": "1", "time": 1}


@pytest.fixture(autouse=True)
def _sources(_in_empty_folder):
    np.save("first.npy", FIRST)
    np.save("second.npy", SECOND)


@pytest.fixture
def no_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def bucket(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@contextmanager
def suspended(monkeypatch, *job, **options):
    """Starts a job and holds it at its first read. Gives a function that lets it run to its end."""
    inside, go_on, read = threading.Event(), threading.Event(), FileReader.read

    def held(*given):
        if not inside.is_set():
            inside.set()
            assert go_on.wait(30)
        read(*given)

    def finish():
        go_on.set()
        return run.exception()

    monkeypatch.setattr(FileReader, "read", held)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(copy_context().run, tpose.convert, *job, threads=1, **options)
        assert inside.wait(30)
        try:
            yield finish
        finally:
            go_on.set()


def once(action):
    """A listener for progress that acts at its first call."""
    pending = [action]
    return lambda _: pending.pop()() if pending else None


def fall_silent(target):
    """Makes the local claims look like those of a run on another host that stopped long ago."""
    for claim in Path(f".{target}.tpose-claims").iterdir():
        if not claim.suffix:
            claim.write_text(json.dumps(LONG_SILENT))
            os.utime(claim, (1, 1))


def assert_only(target, values):
    assert_same(TARGETS[target][0](target), values.transpose(AXES))
    assert sorted(os.listdir()) == ["first.npy", target, "second.npy"]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_without_locks_a_second_run_is_refused(no_locks, monkeypatch, target, resume):
    options = {**TARGETS[target][1], "resume": resume}
    with suspended(monkeypatch, "first.npy", target, AXES, **options) as finish:
        with pytest.raises(tpose.TposeError, match="another run"):
            tpose.convert("second.npy", target, AXES, overwrite=True, **options)
        assert finish() is None
    assert_only(target, FIRST)


@pytest.mark.parametrize("locks", ["none", "for one host only"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_run_that_was_taken_for_dead_wakes_up(no_locks, monkeypatch, target, locks):
    options, errors = {**TARGETS[target][1], "overwrite": True}, []
    if locks != "none":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with suspended(monkeypatch, "first.npy", target, AXES, **options) as finish:
        if locks == "none":
            fall_silent(target)
        wake = once(lambda: errors.append(finish()))
        tpose.convert("second.npy", target, AXES, progress=wake, **options)
    assert isinstance(errors[0], tpose.TposeError)
    assert_only(target, SECOND)


@pytest.mark.parametrize("target", TARGETS)
def test_a_silent_run_cannot_reach_the_work_that_is_resumed(no_locks, monkeypatch, target):
    small_plans(1)
    options = TARGETS[target][1]
    interrupt("first.npy", target, AXES, **options)
    os.mkdir(claims := f".{target}.tpose-claims")
    Path(claims, "0" * 24).touch()
    fall_silent(target)
    kept = [Path(f".{target}.tpose-part"), *Path(f".{target}.tpose-scratch").rglob("*")]
    still_open = [os.open(path, os.O_WRONLY) for path in kept if path.is_file()]

    def scribble():
        for descriptor in still_open:
            os.pwrite(descriptor, bytes(FIRST.nbytes), 0)

    report = tpose.convert(
        "first.npy", target, AXES, resume=True, progress=once(scribble), **options
    )
    scribble()
    for descriptor in still_open:
        os.close(descriptor)
    assert report.resumed
    assert_only(target, FIRST)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_a_killed_run_with_a_claim_is_cleared_or_resumed(no_locks, monkeypatch, target, resume):
    options = TARGETS[target][1]
    Path(f".{target}.tpose-part").touch()  # so that the run takes a claim
    strike("kill after a checkpoint", 0, 1, "first.npy", target, AXES, resume=True, **options)
    assert os.listdir(f".{target}.tpose-claims")
    small_plans(1)
    source = "first.npy" if resume else "second.npy"
    report = tpose.convert(source, target, AXES, resume=resume, overwrite=True, **options)
    assert bool(report.resumed) == resume
    assert_only(target, FIRST if resume else SECOND)


def test_a_run_on_another_host_keeps_its_claim_by_its_heartbeat(no_locks, monkeypatch):
    monkeypatch.setattr(local_claims, "BEAT_SECONDS", 0.01)
    with suspended(monkeypatch, "first.npy", "out.npy", AXES) as finish:
        fall_silent("out.npy")
        (claim,) = Path(".out.npy.tpose-claims").iterdir()
        assert any(threading.Event().wait(0.01) or claim.stat().st_mtime > 1 for _ in range(2000))
        with pytest.raises(tpose.TposeError, match="another run"):
            tpose.convert("second.npy", "out.npy", AXES)
        assert finish() is None
    assert_only("out.npy", FIRST)


def assert_in_bucket(bucket, values):
    assert_same(load_zarr(bucket.download() / "a.zarr"), values.transpose(AXES))
    assert not [key for key in bucket.objects if "tpose" in key]


@pytest.mark.parametrize("conditional", [True, False])
@pytest.mark.parametrize("leftovers", [True, False])
def test_of_two_runs_that_start_at_once_in_a_bucket_one_goes_on(bucket, conditional, leftovers):
    bucket.has_conditional_writes = conditional
    if leftovers:
        bucket.objects |= {MARK: json.dumps(LONG_SILENT).encode(), "a.zarr/c/9/9/9": b"old"}
    both, waiting = threading.Barrier(2, timeout=20), [1, 2]
    one_has_ended = threading.Event()

    def hold_the_first_writes(request):
        if request.method == "PUT" and waiting and waiting.pop():
            both.wait()
        elif request.method == "PUT" and "/c/" in request.key:
            # A loser that is slower than the winner's whole job would find a finished target.
            assert one_has_ended.wait(20)

    bucket.intercept = hold_the_first_writes
    with ThreadPoolExecutor(2) as pool:
        names = ("first.npy", "second.npy")
        runs = [
            pool.submit(copy_context().run, tpose.convert, name, IN_BUCKET, AXES, **CHUNKS)
            for name in names
        ]
        wait(runs, return_when=FIRST_COMPLETED)
        one_has_ended.set()
        errors = [run.exception() for run in runs]
    assert errors.count(None) == 1 and "another run" in str(errors)
    assert_in_bucket(bucket, SECOND if errors[0] else FIRST)
    assert "a.zarr/c/9/9/9" not in bucket.objects


def test_a_run_that_was_slow_to_take_over_leaves_the_finished_target_alone(bucket):
    bucket.objects[MARK] = json.dumps(LONG_SILENT).encode()
    overtake = once(lambda: tpose.convert("second.npy", IN_BUCKET, AXES, **CHUNKS))
    bucket.intercept = lambda request: request.method == "PUT" and overtake(None) and None
    with pytest.raises(tpose.TposeError, match="already exists"):
        tpose.convert("first.npy", IN_BUCKET, AXES, **CHUNKS)
    assert_in_bucket(bucket, SECOND)


@pytest.mark.parametrize("late", ["replaces a chunk", "adds a chunk", "deletes a chunk"])
def test_a_late_request_of_a_silent_run_is_never_published(bucket, late):
    bucket.objects[MARK] = json.dumps(LONG_SILENT).encode()

    def arrive(progress):
        if progress.done == progress.total and late == "deletes a chunk":
            bucket.objects.pop("a.zarr/c/0/0/0", None)
        elif progress.done == progress.total:
            bucket.objects[f"a.zarr/c/0/0/{9 * (late == 'adds a chunk')}"] = bytes(200_000)

    with pytest.raises(tpose.TposeError, match="seemed to have died"):
        tpose.convert("first.npy", IN_BUCKET, AXES, progress=arrive, resume=True, **CHUNKS)
    assert not bucket.objects


def test_a_silent_run_that_wakes_up_writes_nothing_to_the_bucket(bucket, monkeypatch):
    monkeypatch.setattr(remote_staging, "SILENCE_SECONDS", 0)
    with suspended(monkeypatch, "first.npy", IN_BUCKET, AXES, chunks="-1,-1,-1") as finish:
        # The held run still renews its mark, so editing the host there would not last.
        monkeypatch.setattr("tpose.publish.claims.host", lambda: os.urandom(8).hex())
        tpose.convert("second.npy", IN_BUCKET, AXES, shards="100,100,100", **CHUNKS)
        assert "another run" in str(finish())
    assert_in_bucket(bucket, SECOND)
