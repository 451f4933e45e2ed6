import errno
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import TPOSE, assert_same, contents, random_array, tpose_command


@pytest.fixture
def stalled():
    """A run that has begun to replace out.npy, and waits for the rest of its input."""
    np.save("in.npy", random_array((900, 900)))
    np.save("out.npy", np.eye(2))
    before = contents()
    with subprocess.Popen(
        [*TPOSE, "-", "out.npy", "-f"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdin.write(before["in.npy"][:-100])  # returns once the run has read most of it
        child.stdin.flush()
        deadline = time.monotonic() + 30
        while not os.path.exists(".out.npy.tpose-part") and time.monotonic() < deadline:
            time.sleep(0.01)
        yield child, before
        child.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_everything_as_it_was(stalled, number):
    child, before = stalled
    child.send_signal(number)
    assert (child.wait(), child.stderr.read()) == (130, b"tpose: interrupted.\n")
    assert contents() == before


def test_a_second_run_fails_and_a_killed_one_is_cleared(stalled, refused, command):
    child, before = stalled
    done = tpose_command("in.npy", "out.npy", "-f")
    assert done.returncode == 1 and "another run" in done.stderr
    child.kill()
    child.wait()
    assert Path("out.npy").read_bytes() == before["out.npy"]
    command("in.npy", "out.npy", "-f")
    assert_same(np.load("out.npy"), np.load("in.npy").T)
    assert list(contents()) == ["in.npy", "out.npy"]


def test_a_write_that_fails_keeps_the_old_target():
    np.save("in.npy", random_array((300, 300)))
    np.save("out.npy", np.eye(2))
    before = contents()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (360_100, 360_100))

    done = tpose_command("in.npy", "out.npy", "-f", preexec_fn=limit)
    assert done.returncode == 1 and "too large" in done.stderr and contents() == before


def test_a_disk_that_fills_midway(refused, monkeypatch):
    np.save("in.npy", random_array((1500, 1500)))
    write = os.pwrite

    def filling(descriptor, data, offset):
        if offset > 5_000_000:
            raise OSError(errno.ENOSPC, "full")
        return write(descriptor, data[:100_000], offset)

    monkeypatch.setattr(os, "pwrite", filling)
    assert "no space left" in refused("in.npy", "out.npy")


def test_space_is_checked_first(refused, monkeypatch):
    np.save("in.npy", random_array((1000, 1000)))
    usage = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "3.81 MiB is needed" in refused("in.npy", "out.npy")


def test_the_new_file_is_on_disk_before_it_replaces_the_old(command, monkeypatch):
    np.save("a.npy", np.eye(2))
    calls = []
    for name in ("fsync", "rename"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, n=name, f=real: (calls.append(n), f(*a))[1])
    command("a.npy", "a.npy", "-f")
    assert calls == ["fsync", "rename", "fsync"]


def test_a_folder_is_never_replaced(refused):
    np.save("in.npy", np.eye(2))
    os.makedirs("out.npy/photos")
    assert "folder" in refused("in.npy", "out.npy", "-f")
