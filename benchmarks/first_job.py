"""The first job after a wheel is installed, with an empty cache, against a script."""

from __future__ import annotations

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import Bench, check_npy, measure, python, remove

_ROOT = Path(__file__).parents[1]
_SHAPE, _CHUNKS = (256, 512, 256), (64, 64, 64)  # 128 MiB of float32

_NUMPY = """
import sys, numpy as np
np.save(sys.argv[2], np.ascontiguousarray(np.load(sys.argv[1]).T))
"""
_ZARR = """
import sys, zarr
source = zarr.open_array(sys.argv[1])
values = source[...].T
zarr.create_array(sys.argv[2], data=values, chunks=source.chunks)
"""


def install_wheel(folder: Path) -> Path:
    """Build a wheel as pip does for a git URL, and install it into the folder that is returned."""
    source, site = folder / "source", folder / "site"
    for name in ("tpose", "tools"):
        shutil.copytree(_ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(_ROOT / name, source)
    # A new environment would get the same numba as the build. This one may hold an older one.
    project = source / "pyproject.toml"
    pinned = f'\ndependencies = [\n    "numba=={version("numba")}",'
    project.write_text(project.read_text().replace("\ndependencies = [", pinned))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, source], check=True)
    return site


def run(bench: Bench) -> None:
    """The build takes most of the time."""
    race(bench, install_wheel(bench.folder))


def race(bench: Bench, site: Path) -> None:
    """Time whole processes of the installation in `site`."""
    values = np.random.default_rng(0).integers(0, 1000, _SHAPE, "i2").astype("f4")
    np.save(bench.folder / "in.npy", values)
    zarr.create_array(bench.folder / "in.zarr", data=values, chunks=_CHUNKS, overwrite=True)
    cache = bench.folder / "cache"
    settings = {"PYTHONPATH": str(site), "PYTHONSAFEPATH": "1", "TPOSE_CACHE_DIR": str(cache)}
    for suffix, script in ((".npy", _NUMPY), (".zarr", _ZARR)):
        source, target = bench.folder / f"in{suffix}", bench.folder / f"out{suffix}"
        ours = bench.tpose(source, target, "--quiet")
        commands = {"script": python(script, source, target), "first": ours, "later": ours}
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(2 if bench.quick else 5):
            remove(cache)
            for name, command in commands.items():
                remove(target)
                times[name].append(measure(command, **settings).seconds)
        if suffix == ".npy":
            check_npy(source, target, (2, 1, 0))
        elif not np.array_equal(zarr.open_array(target)[...], values.T):
            raise AssertionError(f"{target} is wrong")
        remove(target)
        script_s, first_s, later_s = map(min, times.values())
        bench.row("128 MiB reversed", suffix, script_s=script_s, first_s=first_s, later_s=later_s)
        bench.goal(f"first job, {suffix}: times as fast as a script", script_s / first_s, least=1)
        bench.goal(f"first job, {suffix}: seconds more than a later one", first_s - later_s, most=1)
