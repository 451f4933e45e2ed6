"""An append to a Zarr store costs the same, however long the store is."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks.harness import Bench, measure

SHORT, LONG, QUICK = 10, 100_000, 10_000  # steps, each with a chunk of its own
MAP, ADDED = (180, 360), 24


def steps(first: int, count: int) -> xr.Dataset:
    """Hourly maps."""
    values = np.random.default_rng(first).random((count, *MAP), "f4")
    time = "time", np.arange(first, first + count), {"units": "hours since 2000-01-01"}
    return xr.Dataset({"tas": (("time", "lat", "lon"), values)}, {"time": time})


def write_store(path: Path, length: int) -> None:
    """The maps are hard links to a few, so that a long store is quick to make."""
    encoding = {"tas": {"chunks": (1, *MAP)}, "time": {"chunks": (1,), "compressors": None}}
    steps(0, SHORT).to_zarr(path, zarr_format=2, encoding=encoding)
    for step in range(SHORT, length):
        os.link(path / f"tas/{step % SHORT}.0.0", path / f"tas/{step}.0.0")
        (path / f"time/{step}").write_bytes(np.int64(step).tobytes())
    copies = json.loads((path / ".zmetadata").read_text())
    for key in ("tas/.zarray", "time/.zarray"):
        copies["metadata"][key]["shape"][0] = length
        (path / key).write_text(json.dumps(copies["metadata"][key]))
    (path / ".zmetadata").write_text(json.dumps(copies))


def run(bench: Bench) -> None:
    """A day is added to each store in turn, three times."""
    lengths, source = (SHORT, QUICK if bench.quick else LONG), bench.folder / "day.nc"
    for length in lengths:
        write_store(bench.folder / f"{length}.zarr", length)
    os.sync()
    seconds: dict[int, list[float]] = {length: [] for length in lengths}
    for day in range(3):
        for length in lengths:
            new, target = steps(length + day * ADDED, ADDED), bench.folder / f"{length}.zarr"
            new.to_netcdf(source)
            command = bench.tpose("--append", "time", "-o", target, source, "--memory", "256M")
            seconds[length].append(measure(command).seconds)
            found = xr.open_dataset(target, engine="zarr", drop_variables="time").tas[-ADDED:]
            if not np.array_equal(found, new.tas):
                raise AssertionError(f"{target} is wrong")
    for length in lengths:
        bench.row("append", f"{ADDED} steps to {length:,}", seconds=min(seconds[length]))
    short, long = (min(seconds[length]) for length in lengths)
    bench.goal("an append to a long store, over one to a short store", long / short, most=1.25)
