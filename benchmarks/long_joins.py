"""Joins of up to 10,000 files: time in proportion, inside the cap."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import tifffile
import xarray as xr

from benchmarks.daily import ORDER, write_day
from benchmarks.harness import Bench, python

COUNTS = (2_000, 10_000)
PLANES = 3_000

_TIFFFILE = """
import glob, sys, numpy as np, tifffile
np.save(sys.argv[2], np.stack([tifffile.imread(path) for path in sorted(glob.glob(sys.argv[1]))]))
"""


def write_days(folder: Path, counts: list[int]) -> None:
    """Copies of one packed file, each with another time: netCDF4 would take minutes."""
    template, mark = folder / "template.nc", np.float64(0.5).tobytes()
    write_day(template, 0, (30, 60), packed=True)
    content = template.read_bytes()
    assert content.count(mark) == 1  # the time, which no checksum covers
    for count in counts:
        (folder / str(count)).mkdir()
    for day in range(counts[-1]):
        path = folder / f"{counts[-1]}/{day * 7919 % counts[-1]}.nc"
        path.write_bytes(content.replace(mark, np.float64(day + 0.5).tobytes()))
        if day < counts[0]:
            os.link(path, folder / f"{counts[0]}/{path.name}")


def join_days(bench: Bench, counts: list[int]) -> None:
    """They are sorted and unpacked, and go to time series in Zarr."""
    target, per_file = bench.folder / "record.zarr", []
    for count in counts:
        command = bench.tpose(
            "--concat", "time", "--sort", "--unpack", "float32", "-o", target,
            bench.folder / f"{count}/*.nc", "-a", ORDER, "--memory", "256M",
        )  # fmt: skip
        usage = bench.race(1, target, {"tpose": command})["tpose"]
        found = xr.open_zarr(target, decode_times=False)
        wanted = xr.load_dataset(bench.folder / "template.nc").psl.values[0].astype("f4")
        if (found.time != np.arange(count) + 0.5).any() or (found.psl[..., -1] != wanted).any():
            raise AssertionError(f"{target} is wrong")
        bench.row("long joins", f"{count:,} netCDF files", **usage._asdict())
        per_file.append(usage.seconds / count)
    bench.goal("five times the files: time per file", per_file[1] / per_file[0], most=1.25)
    bench.goal(f"{counts[-1]:,} files: peak memory in MiB", usage.peak_mib, most=256)


def write_planes(folder: Path, count: int) -> None:
    """As a microscope saves them, one to a file."""
    (folder / "planes").mkdir()
    plane = np.random.default_rng(0).integers(0, 4096, (256, 256), "u2")
    for number in range(count):
        tifffile.imwrite(folder / f"planes/{number:04}.tif", plane + number)


def stack_planes(bench: Bench, count: int) -> None:
    """Against reading them all into memory."""
    pattern, target = bench.folder / "planes/*.tif", bench.folder / "stack.npy"
    ours = bench.tpose("--stack", "-o", target, pattern, "-a", "ZYX:ZYX", "--memory", "256M")
    times = bench.race(3, target, {"tifffile": python(_TIFFFILE, pattern, target), "tpose": ours})
    last = tifffile.imread(pattern.with_name(f"{count - 1:04}.tif"))
    if not np.array_equal(np.load(target, mmap_mode="r")[-1], last):
        raise AssertionError(f"{target} is wrong")
    for who, usage in times.items():
        bench.row("long joins", f"{count:,} TIFF planes: {who}", **usage._asdict())
    ratio = times["tifffile"].seconds / times["tpose"].seconds
    bench.goal(f"{count:,} TIFF planes: times the speed of a tifffile loop", ratio, least=1)


def run(bench: Bench) -> None:
    """Small files, so that the time goes into opening them."""
    write_days(bench.folder, counts := [*map(bench.scaled, COUNTS)])
    join_days(bench, counts)
    bench.clear()
    write_planes(bench.folder, planes := bench.scaled(PLANES))
    stack_planes(bench, planes)
