"""The compiled relay between contiguous files: its bytes, and its answers to failing calls."""

import ctypes
import errno
import os
import resource
import threading

import numpy as np
import pytest

import tpose
from tests.kernels.contract import random_cases, strided
from tests.support import PASSES, assert_same, contents, random_array
from tpose import kernels
from tpose.core.access import Workspace
from tpose.core.in_file import InFile
from tpose.engine.crew import Pace
from tpose.kernels.cpu import relay

CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, *[ctypes.c_int64] * 3, use_errno=True)
JOBS = {
    "straight through": ((900, 3, 50, 70), (0, 2, 3, 1), 64 << 20),
    "by large blocks": ((150, 420, 150), (2, 1, 0), 2 << 20),
}
each_job = pytest.mark.parametrize("job", JOBS)


@pytest.fixture
def source(job, tight):
    """Saves the job's array, and returns the result that it should give."""
    shape, axes, memory = JOBS[job]
    tight(memory, small_job=0, costs=PASSES[1], pace=Pace(tick=0.001))
    np.save("in.npy", values := random_array(shape, "u1"))
    return values.transpose(axes)


@pytest.fixture
def disturb(monkeypatch):
    """Puts `change(real, *arguments)` in the place of the relay's pread or pwrite."""
    kept, real = [], relay.system_calls()

    def install(name, change):
        number, calls = ("pread", "pwrite").index(name), list(real)
        kept.append(CALL(lambda *arguments: change(CALL(real[number]), *arguments)))
        calls[number] = ctypes.cast(kept[-1], ctypes.c_void_p).value
        monkeypatch.setattr(relay, "system_calls", lambda: calls)

    return install


def convert(job, **options):
    return tpose.convert("in.npy", "out.npy", JOBS[job][1], threads=2, **options)


def failing(number):
    ctypes.set_errno(number)
    return -1


def in_file(file, view, base):
    """Where a view of `base` lies in a file that holds the bytes of `base`."""
    offset = view.ctypes.data - base.ctypes.data
    return InFile(file.fileno(), file.name, offset, view.shape, view.strides, view.itemsize)


@pytest.mark.parametrize("ends", ["file to memory", "memory to file", "file to file"])
def test_any_strides_at_either_end(ends):
    for seed, (shape, axes, size) in enumerate(random_cases(60, seed=5, most=200_000)):
        rng, values = np.random.default_rng(seed), random_array(shape, f"V{size}", seed)
        view = (strided(values, rng) if seed % 2 else values).transpose(axes)
        found = np.zeros([n + (seed % 3 == 0) for n in view.shape], view.dtype)
        expected, index = found.copy(), tuple(map(slice, view.shape))
        flip = (slice(None, None, -1 if seed % 5 == 0 else 1),)
        expected[index][flip] = view
        values.tofile("source"), found.tofile("target")
        with open("source", "rb") as reading, open("target", "r+b") as writing:
            into = found[index][flip]
            relay.relay(
                in_file(writing, into, found) if ends.endswith("file") else into,
                in_file(reading, view, values) if ends.startswith("file") else view,
                Workspace(kernels.host_copy),
                limit=int(rng.choice([4096, 1 << 16, 1 << 20])),
            )
        if ends.endswith("file"):
            found = np.fromfile("target", found.dtype).reshape(found.shape)
        assert_same(found, expected)


@each_job
@pytest.mark.parametrize("name", ["pread", "pwrite"])
def test_calls_that_are_interrupted_or_do_only_a_part(job, source, disturb, name):
    calls = []

    def change(real, descriptor, memory, count, offset):
        calls.append(count)
        if len(calls) in (1, 5):
            return failing(errno.EINTR)
        return real(descriptor, memory, count - count // 3 if count > 999 else count, offset)

    disturb(name, change)
    convert(job)
    assert len(calls) > 10
    assert_same(np.load("out.npy"), source)


@each_job
@pytest.mark.parametrize(
    ("name", "number", "message"),
    [
        ("pread", errno.EIO, "cannot read in.npy: input/output"),
        ("pwrite", errno.ENOSPC, "cannot write out.npy: no space"),
    ],
)
def test_a_failing_disk_is_named(job, source, disturb, name, number, message):
    disturb(name, lambda real, *given: real(*given) if given[-1] < 2_000_000 else failing(number))
    with pytest.raises(tpose.TposeError, match=message):
        convert(job)
    assert list(contents()) == ["in.npy"]


@each_job
def test_a_source_that_is_cut_short_while_it_is_read(job, source, disturb):
    disturb("pread", lambda real, *given: (os.truncate("in.npy", 1_000_000), real(*given))[1])
    with pytest.raises(tpose.TposeError, match=r"in\.npy ends before its data does"):
        convert(job)
    assert list(contents()) == ["in.npy"]


@each_job
def test_the_reason_for_a_real_failure_reaches_the_message(job, source, monkeypatch):
    limits, calls = resource.getrlimit(resource.RLIMIT_FSIZE), relay.system_calls()

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
        return calls

    monkeypatch.setattr(relay, "system_calls", limited)
    try:
        with pytest.raises(tpose.TposeError, match="file too large"):
            convert(job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@each_job
def test_a_stopped_job_waits_for_a_stalled_write(job, source, disturb):
    stalled, stopped, under_way = threading.Event(), threading.Event(), []

    def slow(real, *given):
        under_way.append(given)
        if not stalled.is_set():
            stalled.set(), stopped.wait(10), threading.Event().wait(0.1)
        count = real(*given)
        under_way.remove(given)
        return count

    def stop(_):
        if stalled.is_set():
            stopped.set()
            raise KeyboardInterrupt

    disturb("pwrite", slow)
    with pytest.raises(KeyboardInterrupt):
        convert(job, progress=stop)
    assert not under_way and list(contents()) == ["in.npy"]


@each_job
def test_a_job_resumes_after_a_full_disk(job, source, disturb):
    written = []

    def filling(real, *given):
        written.append(given[2])
        return real(*given) if sum(written) < 8_000_000 else failing(errno.ENOSPC)

    disturb("pwrite", filling)
    with pytest.raises(tpose.TposeError, match="no space"):
        tpose.convert("in.npy", "out.npy", JOBS[job][1], threads=1, resume=True)
    disturb("pwrite", lambda real, *given: real(*given))
    assert convert(job, resume=True).resumed > 0
    assert_same(np.load("out.npy"), source)
