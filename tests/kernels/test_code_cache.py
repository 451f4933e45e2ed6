"""Machine code is kept only where nobody else can have put it."""

import os
from pathlib import Path

import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array
from tpose import kernels
from tpose.cli.progress import Display
from tpose.kernels.cpu import code_cache


@pytest.fixture
def home(monkeypatch):
    for name in ("TPOSE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    return Path("home").absolute()


def test_code_is_kept_in_a_new_private_folder_whatever_the_umask(home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    before = os.umask(0)
    try:
        path = code_cache.folder("key") / "a.o"
        code_cache.store(path, b"code")
    finally:
        os.umask(before)
    assert path.parent == home / ".cache/tpose/key" and code_cache.read(path) == b"code"
    path.chmod(0o666)
    assert code_cache.read(path) is None


@pytest.mark.parametrize("variable", ["TPOSE_CACHE_DIR", "HOME"])
def test_a_relative_folder_is_not_used(home, monkeypatch, variable):
    monkeypatch.setenv(variable, "relative")
    assert code_cache.folder("key") is None and not os.listdir()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("level", ["", "key"])
def test_a_folder_that_others_may_write_to_is_not_used(home, level, mode):
    (code_cache.folder("key").parent / level).chmod(mode)
    assert code_cache.folder("key") is None


def test_a_folder_of_another_user_is_not_used(home, monkeypatch):
    assert code_cache.folder("key")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert code_cache.folder("key") is None


def test_a_cap_without_room_for_the_compiler_does_without_the_kernel(monkeypatch):
    array = random_array((1500, 1500), "u4")
    np.save("in.npy", array)
    monkeypatch.setattr(kernels, "needs_compiler", lambda batches: True)
    report = tpose.convert("in.npy", "out.npy", memory="150M")
    assert "no room to compile" in str(report.warnings)
    assert_same(np.load("out.npy"), array.T)


@pytest.mark.parametrize("is_needed", [False, True])
@pytest.mark.parametrize("ends", [("in/a.npy", "out.npy"), ("in", "out")])
def test_progress_says_when_a_job_waits_for_the_compiler(monkeypatch, capfd, ends, is_needed):
    os.mkdir("in")
    np.save("in/a.npy", random_array((1500, 1500), "u4"))
    monkeypatch.setattr(kernels, "needs_compiler", lambda batches: is_needed)
    seen = []
    tpose.convert(*ends, (1, 0), recursive=ends[0] == "in", progress=seen.append)
    assert [each.done for each in seen if each.stage == "compiling"] == [0] * is_needed
    assert seen[-1].done == seen[-1].total and seen[-1].stage != "compiling"
    display = Display()
    for each in seen:
        display(each)
    assert capfd.readouterr().err.count("compiling the kernels") == is_needed
