"""The command under awkward signals, redirections and systems."""

import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.support import TPOSE, contents, tpose_command
from tpose.core import extras

RUN_COMMAND = "import runpy; runpy.run_module('tpose', run_name='__main__')"


@pytest.fixture(autouse=True)
def _source():
    np.save("in.npy", np.eye(3))


@pytest.mark.parametrize(
    "trigger",
    [
        "weakref.finalize(set(), signal.raise_signal, signal.SIGINT)",
        "type('Doomed', (), {'__del__': lambda _: signal.raise_signal(signal.SIGHUP)})()",
    ],
    ids=["weak reference", "finalizer"],
)
def test_a_signal_stops_the_job_even_where_python_discards_exceptions(trigger):
    script = f"""
import os, signal, time, weakref
def first_write(*arguments, real=os.pwrite):
    os.pwrite = real
    {trigger}
    time.sleep(20)
os.pwrite = first_write
{RUN_COMMAND}"""
    done = subprocess.run(
        [sys.executable, "-c", script, "in.npy", "out.npy"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (130, "tpose: interrupted.\n")
    assert list(contents()) == ["in.npy"]


@pytest.mark.parametrize("target", ["-", "/dev/stdout", "/dev/fd/1", "link"])
def test_the_json_report_never_joins_the_data(target):
    os.symlink("/dev/stdout", "link")
    done = subprocess.run([*TPOSE, "in.npy", target, "--json"], capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"share standard output" in done.stderr


def test_the_report_and_the_data_may_both_be_discarded():
    subprocess.run([*TPOSE, "in.npy", os.devnull, "--json"], stdout=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("name", ["netcdf3"])
@pytest.mark.parametrize("target", [["out.nc"], ["-t", "out"]])
def test_a_format_that_is_only_read_is_refused(refused, name, target):
    assert "cannot write" in refused("in.npy", *target, "--format", name, status=2)


@pytest.mark.parametrize("use", [RUN_COMMAND, "import tpose; tpose.convert"])
def test_windows_is_sent_to_wsl(use):
    script = f"import runpy, signal, sys; del signal.SIGHUP; sys.platform = 'win32'; {use}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "WSL" in done.stderr.splitlines()[-1]
    assert use != RUN_COMMAND or len(done.stderr.splitlines()) == 1


def test_a_job_on_the_cpu_does_not_load_cupy_through_zarr():
    Path("cupy.py").write_text("open('cupy was loaded', 'w').close(); raise ImportError")
    np.save("in.npy", np.eye(3))
    path = os.pathsep.join([".", *sys.path])
    assert (
        tpose_command("in.npy", "out.zarr", env=os.environ | {"PYTHONPATH": path}).returncode == 0
    )
    assert not Path("cupy was loaded").exists()


def run_after(setup, *arguments):
    script = f"import resource, runpy, sys; {setup}; {RUN_COMMAND}"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("module", "extra", "job"),
    [
        ("obstore", "cloud", ["s3://bucket/a.zarr", "out.npy"]),
        ("urllib3", "cloud", ["http://127.0.0.1:1/a.zarr", "out.npy"]),
        ("distributed", "dask", ["in.npy", "out.zarr", "--scheduler", "tcp://127.0.0.1:1"]),
        ("astropy", "fits", ["in.npy", "out.fits"]),
    ],
)
def test_a_missing_package_is_named_with_a_command_that_installs_it(module, extra, job):
    done = run_after(f"sys.modules[{module!r}] = None", *job)
    cause, remedy = done.stderr.splitlines()
    assert done.returncode == 1 and f"needs {module}" in cause and f"{extra} extra" in remedy
    assert shlex.split(remedy.partition("with: ")[2])[-1] == extras.REQUIREMENTS[extra][-1]


def test_the_remedies_install_what_the_extras_do():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    declared = project["project"]["optional-dependencies"]
    assert {name: tuple(declared[name]) for name in extras.REQUIREMENTS} == extras.REQUIREMENTS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_limit_on_address_space_is_named():
    np.save("in.npy", np.zeros((3072, 3072), "u1"))  # enough to load the kernel
    limit = "resource.setrlimit(resource.RLIMIT_AS, (240 << 20, 240 << 20))"
    done = run_after(limit, "in.npy", "out.npy")
    cause, remedy = done.stderr.splitlines()
    assert done.returncode == 1 and "240 MiB on address space" in cause and "ulimit -v" in remedy
    assert os.listdir() == ["in.npy"]


def test_a_view_that_outlives_the_modules_is_closed_in_silence():
    script = (
        "import os, sys, tpose; os.view = tpose.open('in.npy'); os.all = [*sys.modules.values()]"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""
