"""A year of small daily netCDF files to one record of time series, against NCO and xarray."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from benchmarks.harness import Bench, python

DAYS, GRID, VARIABLES = 366, (90, 180), ("tas", "pr", "psl")
ORDER = "lat,lon,time"

# It gets the options that xarray's guide gives for reading many files fast.
_XARRAY = """
import sys, warnings, xarray as xr
warnings.simplefilter("ignore")
record = xr.open_mfdataset(sys.argv[1], data_vars="minimal", coords="minimal", compat="override")
record = record.drop_encoding().transpose("lat", "lon", "time", ...)
for name in ("tas", "pr", "psl"):
    record[name] = record[name].astype("float32")
record.chunk(dict(lat=30, lon=30, time=-1)).to_zarr(sys.argv[2])
"""


def write_day(path: Path, day: int, grid: tuple[int, int], *, packed: bool) -> None:
    """A packed file has its own scale, offset and epoch, as ERA5's have."""
    rng = np.random.default_rng(day)
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({"Conventions": "CF-1.8", "title": "daily means", "history": f"day {day}"})
        for name, length in {"time": None, "lat": grid[0], "lon": grid[1], "nv": 2}.items():
            file.createDimension(name, length)
        time = file.createVariable("time", "f8", ["time"])
        time.setncatts({"standard_name": "time", "calendar": "standard", "bounds": "time_bnds"})
        time.units = f"days since {np.datetime64('2020-01-01') + day * packed}"
        start = 0 if packed else day
        time[:] = [start + 0.5]
        file.createVariable("time_bnds", "f8", ["time", "nv"])[:] = [[start, start + 1]]
        for name, length in zip(("lat", "lon"), grid, strict=True):
            axis = file.createVariable(name, "f4", [name])
            axis.setncatts({"units": "degrees", "long_name": name})
            axis[:] = np.arange(length) * 2
        for name in VARIABLES:
            kind, axes = "i2" if packed else "f4", ["time", "lat", "lon"]
            field = file.createVariable(name, kind, axes, zlib=True, complevel=1, fill_value=-32767)
            field.setncatts({"units": "K", "long_name": name})
            if packed:
                field.setncatts({"scale_factor": 0.002 + day / 1e6, "add_offset": 280 + day / 100})
            smooth = 280 + 20 * np.sin(np.arange(grid[0]) / 30)[:, None]
            field[:] = np.round(smooth + rng.normal(size=(1, *grid)), 2)


def write_year(folder: Path, days: int = DAYS, *, packed: bool) -> list[Path]:
    """The files in the order of their days. The names of packed ones are in no order."""
    folder.mkdir()
    numbers = np.random.default_rng(0).permutation(days) if packed else range(days)
    paths = [folder / f"{number:03}.nc" for number in numbers]
    for day, path in enumerate(paths):
        write_day(path, day, GRID, packed=packed)
    return paths


def check(target: Path, paths: list[Path]) -> None:
    """Compare some days with xarray's reading of their files, by bytes."""
    with xr.open_dataset(target, engine="zarr" if target.is_dir() else "netcdf4") as record:
        for day in (0, len(paths) // 3, len(paths) - 1):
            found, wanted = record.isel(time=day), xr.load_dataset(paths[day]).isel(time=0)
            same = found.psl.values.tobytes() == wanted.psl.values.astype("f4").tobytes()
            if not same or found.time != wanted.time or record.psl.dims != ("lat", "lon", "time"):
                raise AssertionError(f"{target} is wrong")


def against_nco(bench: Bench, paths: list[Path]) -> None:
    """Both write netCDF-4 with the sources' codec, and with the same chunks."""
    target, joined = bench.folder / "record.nc", bench.folder / "joined.nc"
    chunks = {"lat": 30, "lon": 30, "time": len(paths)}
    steps = [
        ["ncrcat", "-O", *paths, joined],
        ["ncpdq", "-a", ORDER, *(f"--cnk_dmn={k},{n}" for k, n in chunks.items()), joined, target],
    ]
    nco = ["sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]
    spelled = ",".join(f"{name}={size}" for name, size in chunks.items())
    ours = bench.tpose("--concat", "time", "-o", target, *paths, "-a", ORDER, "--chunks", spelled)
    times = bench.race(3, target, {"nco": nco, "tpose": ours})
    check(target, paths)
    bench.row("daily", "netCDF", **{f"{who}_s": usage.seconds for who, usage in times.items()})
    ratio = times["nco"].seconds / times["tpose"].seconds
    bench.goal("a year of daily files: times the speed of ncrcat with ncpdq", ratio, least=1.5)


def against_xarray(bench: Bench, paths: list[Path]) -> None:
    """Both unpack, sort and rebase, and write Zarr with zstd and the same chunks."""
    target, pattern = bench.folder / "record.zarr", paths[0].with_name("*.nc")
    ours = bench.tpose(
        "--concat", "time", "--sort", "--unpack", "float32", "-o", target, pattern, "-a", ORDER,
        "--chunks", "lat=30,lon=30,time=-1", "--compress", "zstd:3", "--memory", "256M",
    )  # fmt: skip
    times = bench.race(2, target, {"xarray": python(_XARRAY, pattern, target), "tpose": ours})
    check(target, paths)
    for who, usage in times.items():
        bench.row("daily", f"packed, to Zarr: {who}", **usage._asdict())
    ratio = times["xarray"].seconds / times["tpose"].seconds
    bench.goal("packed and unsorted: times the speed of xarray", ratio, least=3)
    bench.goal("the same: peak memory in MiB", times["tpose"].peak_mib, most=256)


def run(bench: Bench) -> None:
    """Each file has three fields of 90 by 180."""
    days = bench.scaled(DAYS)
    if shutil.which("ncrcat"):
        against_nco(bench, write_year(bench.folder / "plain", days, packed=False))
    else:
        print("NCO is not installed, so that comparison is skipped")
    against_xarray(bench, write_year(bench.folder / "packed", days, packed=True))
