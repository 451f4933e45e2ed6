import compileall
import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import CORPUS, ROOT, contents, tune
from tpose import cli
from tpose.job import tuning


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Compile once, before the workers start, what each process would otherwise compile anew."""
    # Under PYTHONDONTWRITEBYTECODE, each command in a process of its own would parse the package.
    compileall.compile_dir(ROOT / "tpose", quiet=2)
    scripts = [f"from tpose.kernels import {each}; {each}.load()" for each in ("cpu", "batch")]
    with ThreadPoolExecutor() as pool:  # if one fails, the tests that need it say why
        pool.map(lambda script: subprocess.run([sys.executable, "-c", script], cwd=ROOT), scripts)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests stay to the end, so the garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_COLOR", "1")
    tuning.TUNING.set(tuning.Tuning())


@pytest.fixture
def command(capfd):
    """Runs the command in this process, whose own memory is kept out of the cap."""
    tune(resident_memory=lambda: 32 << 20)

    def run(*arguments, status=0):
        capfd.readouterr()
        found = cli.run([os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
        out, err = capfd.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refused(command):
    """Runs a command that must fail with a cause and a remedy, and change no file."""

    def run(*arguments, status=1):
        before = contents()
        result = command(*arguments, status=status)
        assert contents() == before
        assert result.out == ""
        assert result.err.startswith("tpose: ")
        assert len(result.err.splitlines()) == 2, result.err
        return result.err

    return run


@pytest.fixture
def tight():
    """A function that sets the planner's budget, so that small arrays take many blocks."""
    return lambda nbytes, **more: tune(block_memory=nbytes, **more)


@pytest.fixture(params=["one by one", "in batches"])
def either_chunk_path(request):
    """Runs a test with chunks handled one by one in Python, and again in compiled batches."""
    tune(small_job=0 if request.param == "in batches" else 1 << 60)
    return request.param


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.exists():
        pytest.skip("the corpus is missing; TPOSE_SHARED names the folder that holds corpus/")
    return CORPUS


def pytest_generate_tests(metafunc):
    if "corpus_entry" in metafunc.fixturenames:
        manifest = CORPUS / "manifest.json"
        entries = json.loads(manifest.read_text()) if manifest.exists() else [{"file": "none"}]
        metafunc.parametrize("corpus_entry", entries, ids=[entry["file"] for entry in entries])
