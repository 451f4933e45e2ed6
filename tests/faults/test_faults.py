"""After any fault the source and the old target are whole, and a rerun gives the right bytes."""

import math
import os
import shutil
import threading
from contextvars import copy_context

import numpy as np
import pytest

import tpose
from tests.faults.victim import small_plans, strike
from tests.formats.oracles import ORACLES, Oracle
from tests.support import assert_same, contents, random_array, raw
from tpose.arrays.contiguous import FileReader

AXES, ARRAY = (2, 0, 1), random_array((100, 100, 100), "u4")
OLD = np.eye(3, dtype="u4")
_RAW = Oracle(".bin", lambda path, a: a.tofile(path), lambda path: np.fromfile(path, "u4"))
_CHUNKED = {"chunks": "10,20,50", "compress": "zstd:1"}
TARGETS = {
    "npy": (ORACLES["npy"], {}),
    "raw": (_RAW, {}),
    "hdf5": (ORACLES["hdf5"], {}),
    "hdf5 chunks": (ORACLES["hdf5"], _CHUNKED),
    "netcdf": (ORACLES["netcdf"], {}),
    "zarr": (ORACLES["zarr 3"], _CHUNKED),
    "zarr shards": (ORACLES["zarr 3"], {**_CHUNKED, "shards": "20,40,100"}),
    "npz": (ORACLES["npz"], {}),
    "safetensors": (ORACLES["safetensors"], {}),
}


@pytest.fixture(autouse=True)
def _source(_in_empty_folder):
    np.save("in.npy", ARRAY)
    os.mkdir("scratch")
    yield
    assert_same(np.load("in.npy"), ARRAY)


def reset(oracle):
    target = f"out{oracle.suffix}"
    shutil.rmtree(target, ignore_errors=True)
    oracle.save(target, OLD)
    return target


@pytest.mark.parametrize("resume", [False, True], ids=["plain", "resume"])
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.long
def test_kill_at_random_moments(kind, resume, monkeypatch):
    (oracle, storage), rng = TARGETS[kind], np.random.default_rng(7)
    new, resumed = raw(ARRAY.transpose(AXES)), 0
    for passes in (2, 1) if kind in ("npy", "hdf5 chunks", "zarr") else (1 + resume,):
        options = {
            **storage,
            "overwrite": True,
            "resume": resume,
            "scratch": "scratch",
            "threads": 2,
        }
        calls = strike("kill", math.inf, passes, "in.npy", reset(oracle), AXES, **options)
        moments = [*rng.integers(calls, size=2), calls - rng.integers(1, 9)]
        last = ("kill after a checkpoint", 0) if resume else ("kill", calls * 4 // 5)
        for fault, at in [*(("kill", at) for at in moments), last]:
            strike(fault, at, passes, "in.npy", target := reset(oracle), AXES, **options)
            assert raw(oracle.load(target)) in (raw(OLD), new)
            small_plans(passes)
            resumed += tpose.convert("in.npy", target, AXES, **options | {"threads": 1}).resumed
            assert raw(oracle.load(target)) == new
            assert sorted(os.listdir()) == ["in.npy", target, "scratch"] and not os.listdir(
                "scratch"
            )
    assert bool(resumed) == resume


@pytest.mark.parametrize("fault", ["full disk", "read error"])
@pytest.mark.parametrize("kind", ["npy", "hdf5 chunks", "zarr shards"])
def test_failing_disks_in_either_pass(kind, fault):
    oracle, storage = TARGETS[kind]
    options = {**storage, "overwrite": True, "scratch": "scratch"}
    calls = strike(fault, math.inf, 2, "in.npy", reset(oracle), AXES, **options)
    target, messages = reset(oracle), []
    before = contents()
    for at in (*np.linspace(0, calls - 1, 6).astype(int), 3):
        messages.append(strike(fault, at, 2, "in.npy", target, AXES, **options))
        assert contents() == before
    assert all(("no space" if fault == "full disk" else "input/output") in m for m in messages)
    assert any("scratch" in m for m in messages) and not all(
        "scratch" in m.split(":")[0] for m in messages
    )
    calls = strike(fault, math.inf, 2, "in.npy", target, AXES, **options, resume=True)
    assert isinstance(
        strike(fault, calls * 2 // 3, 2, "in.npy", reset(oracle), AXES, **options, resume=True), str
    )
    assert_same(oracle.load(target), OLD)
    tpose.convert("in.npy", target, AXES, **options, resume=True)
    assert_same(oracle.load(target), ARRAY.transpose(AXES))


@pytest.mark.parametrize("kind", ["hdf5 gzip", "zarr 3", "npz"])
def test_a_source_that_changes_during_the_run(kind):
    oracle = ORACLES[kind]
    oracle.save(source := f"moving{oracle.suffix}", ARRAY[:9])
    touched = f"{source}/c/0/0/0" if kind == "zarr 3" else source
    with pytest.raises(tpose.TposeError, match="changed while"):
        tpose.convert(source, "out.npy", progress=lambda _: os.utime(touched, ns=(1, 1)))
    assert not os.path.exists("out.npy")


@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr"])
def test_two_runs_aimed_at_one_target(kind, monkeypatch):
    oracle, storage = TARGETS[kind]
    target, inside, go_on, read = (
        reset(oracle),
        threading.Event(),
        threading.Event(),
        FileReader.read,
    )
    monkeypatch.setattr(
        FileReader, "read", lambda *given: (inside.set(), go_on.wait(), read(*given))
    )
    options = {**storage, "overwrite": True}
    first = threading.Thread(
        target=copy_context().run, args=(tpose.convert, "in.npy", target, AXES), kwargs=options
    )
    first.start()
    inside.wait()
    second = strike("kill", math.inf, 1, "in.npy", target, "...", **options)
    go_on.set()
    first.join()
    assert "another run" in second
    assert_same(oracle.load(target), ARRAY.transpose(AXES))
