"""Flips, slices, splits and merges: against a plain permutation, and against the usual tools."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import einops
import netCDF4
import numpy as np
import zarr

import tpose
from benchmarks import records
from benchmarks.harness import Bench, Command, check_view, fastest, python, random_npy

_CAP = 256
_PATCHES = "n c (h p=16) (w q=16) -> n (h w) (p q c)"
_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

Jobs = dict[str, tuple[str, Callable[[Any], Any]]]
"""For each name, the command's options, and NumPy's view of the result before any merge."""


def _in_patches(a: Any) -> Any:
    return a.reshape(-1, 3, 14, 16, 14, 16).transpose(0, 2, 4, 3, 5, 1)


_PLANES: Jobs = {
    "plain": ("-a 0,2,3,1", lambda a: a.transpose(_LAST)),
    "channels flipped": ("-a 0,2,3,1 --flip 1", lambda a: a[:, ::-1].transpose(_LAST)),
    "mirrored": ("-a 0,2,3,1 --flip 3", lambda a: a[..., ::-1].transpose(_LAST)),
    "every second column": ("-a 0,2,3,1 --slice 3=::2", lambda a: a[..., ::2].transpose(_LAST)),
    "cropped": (
        "-a 0,2,3,1 --slice 2=9:-9 --slice 3=9:-9",
        lambda a: a[..., 9:-9, 9:-9].transpose(_LAST),
    ),
    "patches": (f"-a '{_PATCHES}'", _in_patches),
}
_PIXELS: Jobs = {
    "plain": ("-a 0,3,1,2", lambda a: a.transpose(_FIRST)),
    "BGR to RGB": ("--flip 3", lambda a: a[..., ::-1]),
    "mirrored": ("-a 0,3,1,2 --flip 2", lambda a: a[:, :, ::-1].transpose(_FIRST)),
}
_MATRIX: Jobs = {
    "plain": ("-a 1,0", lambda a: a.T),
    "rotated": ("-a 1,0 --flip 1", lambda a: a[:, ::-1].T),
}

_DASK_PATCHES = """
import sys, dask.array, einops, numpy as np
source = dask.array.from_array(np.load(sys.argv[1], mmap_mode="r"), (128, -1, -1, -1), name=False)
pattern = "n c (h p) (w q) -> n (h w) (p q c)"
result = source.map_blocks(
    einops.rearrange, pattern, p=16, q=16,
    drop_axis=3, chunks=(128, 196, 768), meta=np.empty((0, 0, 0), "u1"),
)
result.store(np.lib.format.open_memmap(sys.argv[2], "w+", "u1", result.shape), lock=False)
"""
_XARRAY_DAYS = """
import sys, xarray
xarray.open_dataset(sys.argv[1]).isel(time=slice(100, 115)).to_netcdf(sys.argv[2])
"""
_DASK_DAYS = """
import sys, dask.array
dask.array.from_zarr(sys.argv[1])[100:115].to_zarr(sys.argv[2])
"""
_STEPS, _DAYS = 1500, slice(100, 115)


def run(bench: Bench) -> None:
    """Whole processes with a warm cache."""
    source, images, rows = bench.folder / "in.npy", bench.scaled(7168), bench.scaled(16384)
    against_plain(bench, "images, NHWC", random_npy(source, (images, 224, 224, 3), "u1"), _PIXELS)
    against_plain(bench, "square matrix", random_npy(source, (rows, 16384), "f4"), _MATRIX)
    against_plain(bench, "images, NCHW", random_npy(source, (images, 3, 224, 224), "u1"), _PLANES)
    patches_beside_dask(bench, source)
    bench.clear()
    a_hundredth(bench)


def _command(bench: Bench, source: Path, target: Path, options: str) -> Command:
    return bench.tpose(source, target, *shlex.split(options), "--memory", f"{_CAP}M")


def against_plain(bench: Bench, title: str, source: Path, jobs: Jobs) -> None:
    """Each job's time over that of the plain permutation of the same file."""
    target, values = bench.folder / "out.npy", np.load(source, mmap_mode="r")
    usages: dict[str, list[Any]] = {name: [] for name in jobs}
    for turn in bench.turns(1 if bench.quick else 3):
        for name, (options, view) in jobs.items():
            usages[name] += bench.race(
                1, target, {name: _command(bench, source, target, options)}
            ).values()
            if turn == 0:
                check_view(view(values), target)
    seconds = {name: min(usage.seconds for usage in usages[name]) for name in jobs}
    peaks = {name: max(usage.peak_mib for usage in usages[name]) for name in jobs}
    for name in jobs:
        ratio = seconds[name] / seconds["plain"]
        bench.row(f"1 GB: {title}", name, seconds=seconds[name], over_plain=ratio, mib=peaks[name])
    worst = max(seconds[name] for name in jobs if name != "plain") / seconds["plain"]
    bench.goal(f"{title}, worst job: time over a plain permutation", worst, most=1.5)
    bench.goal(f"{title}: peak MiB under a cap of {_CAP}M", max(peaks.values()), most=_CAP)


def patches_beside_dask(bench: Bench, source: Path) -> None:
    """Both write the same `.npy` file."""
    target = bench.folder / "out.npy"
    commands = {
        "tpose": _command(bench, source, target, f"-a '{_PATCHES}'"),
        "Dask with einops": python(_DASK_PATCHES, source, target),
    }
    for name, usage in bench.race(2, target, commands).items():
        bench.row("1 GB of images to patches", name, **usage._asdict())
    first = np.load(source, mmap_mode="r")[:9]
    expected = einops.rearrange(np.array(first), _PATCHES.replace("=16", ""), p=16, q=16)
    if not np.array_equal(np.load(target, mmap_mode="r")[:9], expected):
        raise AssertionError(f"{target} is wrong")


def a_hundredth(bench: Bench) -> None:
    """Fifteen maps of 1,500, from a store that has one map in each chunk."""
    folder, days = bench.folder, f"{_DAYS.start}:{_DAYS.stop}"
    netcdf, store = (
        records.as_netcdf(folder / "in.nc", bench.scaled(_STEPS)),
        records.as_zarr(folder / "in.zarr", bench.scaled(_STEPS)),
    )
    expected = records.maps(_DAYS.start, _DAYS.stop - _DAYS.start)

    target = folder / "out.nc"
    commands = {"xarray": python(_XARRAY_DAYS, netcdf, target)}
    if shutil.which("ncks"):
        commands["ncks"] = ["ncks", "-d", f"time,{_DAYS.start},{_DAYS.stop - 1}", netcdf, target]
    commands["tpose"] = _command(bench, netcdf, target, f"--slice time={days}")
    for name, usage in bench.race(3, target, commands).items():
        bench.row("a hundredth of a record", f"netCDF: {name}", **usage._asdict())
    with netCDF4.Dataset(target) as file:
        is_right = np.array_equal(file["tas"][:], expected)

    target = folder / "out.zarr"
    commands = {
        "Dask": python(_DASK_DAYS, store, target),
        "tpose": _command(bench, store, target, f"--slice 0={days}"),
    }
    for name, usage in bench.race(3, target, commands).items():
        bench.row("a hundredth of a record", f"Zarr: {name}", **usage._asdict())
    if not (is_right and np.array_equal(zarr.open_array(target)[:], expected)):
        raise AssertionError("the selected maps are wrong")

    # In this process, since start-up is most of what the small job takes as a command.
    def convert(index: str) -> Callable[[], object]:
        return lambda: tpose.convert(
            store, folder / f"{len(index)}.zarr", slice=index, overwrite=True, threads=bench.threads
        )

    times = fastest({"part": convert(f"0={days}"), "whole": convert("0=::-1")}, 2)
    bench.row("a hundredth of a record", "Zarr: tpose, start-up aside", **times)
    bench.goal(
        "a hundredth of a store: share of the whole's time",
        times["part"] / times["whole"],
        most=0.03,
    )
