import json
import os
from types import SimpleNamespace

import pytest

from tests.support import CORPUS, contents, tune
from tpose import cli
from tpose.job import tuning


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
