import os
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import tpose
from tests.support import PASSES, assert_same, contents, random_array, tune
from tpose.arrays import contiguous
from tpose.arrays.contiguous import FileReader, FileWriter
from tpose.engine import compare as verify
from tpose.engine.crew import Pace
from tpose.planning import costs
from tpose.storage.files import File


@pytest.mark.parametrize("cached", [1 << 30, 0], ids=["side by side", "staggered"])
@pytest.mark.parametrize("most_passes", [2, 1])
def test_random_jobs_in_many_blocks(tight, most_passes, cached):
    tight(600_000, costs=PASSES[most_passes], pace=Pace(cached_block=cached))
    rng, passes = np.random.default_rng(4), set()
    for seed in range(25):
        rank, size = int(rng.integers(2, 6)), int(rng.choice([1, 2, 4, 8, 12]))
        shape = [max(2, round((3e6 / size) ** share)) for share in rng.dirichlet([3.0] * rank)]
        array, axes = random_array(shape, f"V{size}", seed), rng.permutation(rank)
        np.save("a.npy", np.asfortranarray(array) if seed % 3 == 0 else array)
        options = {"order": "CF"[seed % 2], "threads": 1 + seed % 4, "verify": seed % 5 == 0}
        report = tpose.convert("a.npy", "b.npy", axes, overwrite=True, **options)
        assert_same(np.load("b.npy"), array.transpose(axes))
        passes.add(report.plan.passes)
    assert max(passes) == most_passes
    assert list(contents()) == ["a.npy", "b.npy"]


def test_progress_is_monotonic_complete_and_on_the_calling_thread(tight):
    tight(1 << 20)
    np.save("a.npy", random_array((1500, 1500)))
    seen = []

    def listen(progress):
        seen.append((progress.done, progress.total, threading.get_ident()))

    tpose.convert("a.npy", "b.npy", verify=True, progress=listen)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] >= 2 * 9_000_000
    assert {thread for *_, thread in seen} == {threading.get_ident()}


def test_verify_catches_one_wrong_bit(monkeypatch):
    np.save("a.npy", random_array((5, 6, 7), "u1"))
    write = FileWriter.write

    def faulty(self, box, data, work):
        data[3, 2, 1] ^= 1
        write(self, box, data, work)

    monkeypatch.setattr(FileWriter, "write", faulty)
    with pytest.raises(tpose.TposeError, match=r"at \(3, 2, 1\)"):
        tpose.convert("a.npy", "b.npy", verify=True)
    assert list(contents()) == ["a.npy"]


def test_a_source_that_changes_is_not_published(monkeypatch):
    np.save("a.npy", np.eye(9))
    read = FileReader.read

    def meddling(self, box, out, work):
        read(self, box, out, work)
        with open("a.npy", "ab") as file:
            file.write(b"x")

    monkeypatch.setattr(FileReader, "read", meddling)
    with pytest.raises(tpose.TposeError, match="changed while"):
        tpose.convert("a.npy", "b.npy")
    assert list(contents()) == ["a.npy"]


def test_a_source_that_is_not_cached_is_read_in_longer_runs(monkeypatch):
    np.lib.format.open_memmap("a.npy", "w+", "u1", (40_000, 40_000))
    runs = []
    for cached in (True, False):
        monkeypatch.setattr(File, "is_cached", lambda *_, cached=cached: cached)
        first = tpose.plan("a.npy", "b.npy", memory="160M").arrays[0].passes[0]
        runs.append(costs.runs(first.shape, first.block, (0, 1)))
    assert runs[1] < runs[0]
    monkeypatch.setattr(contiguous, "WORTH_SAMPLING", 1)
    np.save("a.npy", array := random_array((50, 3000)))
    assert_same(tpose.open("a.npy")[:, 9:99], array[:, 9:99])


def test_verify_compares_the_numbers_in_variable_length_records_by_their_bits():
    fields = [("text", h5py.string_dtype()), ("real", "f4"), ("complex", "c8"), ("pair", "f4", 2)]
    records = np.zeros((2, 3), fields)
    records["text"] = "x"
    records["real"] = records["complex"] = records["pair"] = np.nan
    with h5py.File("a.h5", "w") as file:
        file["x"] = records
    tpose.convert("a.h5", "b.h5", "1,0", verify=True)
    with h5py.File("b.h5") as file:
        assert_same(file["x"]["real"], records["real"].T)
    assert not verify._same(("x", 0.0), ("x", -0.0))


@pytest.mark.parametrize("suffix", [".npy", ""])
def test_a_pipe_among_files_of_its_shape_is_read_in_order(tight, suffix):
    tight(1 << 20)
    np.save("a.npy", array := random_array((1500, 1500)))
    os.mkfifo(pipe := f"b{suffix}")
    content = Path("a.npy").read_bytes()
    threading.Thread(target=Path(pipe).write_bytes, args=(content,), daemon=True).start()
    batch = tpose.convert(["a.npy", pipe], target_folder="out", threads=2)
    assert batch.results[1].plan.arrays[0].passes[0].source.ordered
    assert_same(np.load(f"out/{pipe}"), array.T)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_limit_on_threads(tight, monkeypatch, allowed):
    tight(1 << 20)
    np.save("a.npy", array := random_array((700, 700)))
    start, started = threading.Thread.start, []

    def limited(thread):
        if sum(each.is_alive() for each in started) >= allowed:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    tune(costs=PASSES[1])
    if allowed:
        tpose.convert("a.npy", "b.npy", threads=3)
        assert_same(np.load("b.npy"), array.T)
    else:
        with pytest.raises(tpose.TposeError, match="cannot start a thread"):
            tpose.convert("a.npy", "b.npy", threads=3)


def test_an_interrupt_while_a_thread_starts_waits_for_its_write(tight, monkeypatch):
    tight(1 << 20)
    np.save("a.npy", random_array((700, 700)))
    start, writing, written = threading.Thread.start, threading.Event(), threading.Event()

    def slow_write(*_):
        writing.set()
        time.sleep(0.2)
        written.set()

    def interrupted(thread):
        start(thread)
        writing.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(contiguous.Extent, "write", slow_write)
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tpose.convert("a.npy", "b.npy", threads=1)
    assert written.is_set()
