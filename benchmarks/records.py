"""A synthetic climate record: smooth fields plus noise, stored one map a chunk."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import zarr

MAP = (181, 360)


def maps(first: int, count: int) -> Any:
    """The same values for a step, whichever call asks for it."""
    lat, lon = np.meshgrid(
        np.linspace(-1.57, 1.57, MAP[0]), np.linspace(0, 6.28, MAP[1]), indexing="ij"
    )
    fields = (
        273 + 30 * np.cos(lat) + 5 * np.sin(lon + step / 58)
        + np.random.default_rng(step).normal(0, 0.5, MAP)
        for step in range(first, first + count)
    )  # fmt: skip
    return np.array(list(fields), "f4")


def as_netcdf(path: Path, steps: int) -> Path:
    """gzip 4 with shuffle, and coordinates."""
    with netCDF4.Dataset(path, "w") as file:
        for name, length in zip(("time", "lat", "lon"), (steps, *MAP), strict=True):
            file.createDimension(name, length)
            file.createVariable(name, "f4", [name])[:] = np.arange(length)
        file.createVariable("tas", "f4", ("time", "lat", "lon"), "zlib", chunksizes=(1, *MAP))[
            :
        ] = maps(0, steps)
    return path


def as_zarr(path: Path, steps: int, repeats: int = 1) -> Path:
    """zstd 3. A longer record repeats the first."""
    codec = zarr.codecs.ZstdCodec(level=3)
    shape = (steps * repeats, *MAP)
    array = zarr.create_array(path, shape=shape, chunks=(1, *MAP), dtype="f4", compressors=codec)
    array[:steps] = maps(0, steps)
    for step in range(steps, steps * repeats):
        (path / f"c/{step}/0").mkdir(parents=True)
        (path / f"c/{step}/0/0").write_bytes((path / f"c/{step % steps}/0/0").read_bytes())
    return path


def check(location: str, steps: int, repeats: int = 1) -> None:
    """Compare a corner of every series, read by the format's own library, with what was made."""
    path, _, name = location.partition(":")
    if name:
        with netCDF4.Dataset(path) as file:
            found = np.asarray(file[name][160:, 340:])
    else:
        found = zarr.open_array(path, mode="r")[160:, 340:]
    expected = np.tile(maps(0, steps)[:, 160:, 340:].transpose(1, 2, 0), repeats)
    if found.tobytes() != expected.tobytes():
        raise AssertionError(f"{location} is wrong")
