"""Pairs of formats against a script, sampled so that every reader and every writer has a turn."""

from __future__ import annotations

from benchmarks.harness import Bench, geometric_mean
from benchmarks.scripts import race

PAIRS = (
    ("npz", "safetensors"),
    ("MRC", "TIFF"),
    ("safetensors", "npy"),
    ("HDF5", "MRC"),
    ("NIfTI", "HDF5"),
    ("TIFF", "npz"),
    ("FITS", "NIfTI"),
    ("npy", "FITS"),
    ("netCDF-3", "ENVI"),
    ("ENVI", "Zarr Blosc"),
    ("MATLAB", "npy"),
    ("HDF5 LZF", "HDF5 LZF"),  # a target has LZF only where its source does
    ("MATLAB deflated", "npy"),
    ("npz deflated", "npy"),
    ("NIfTI gzipped", "Zarr zstd"),
    ("Zarr Blosc", "NIfTI gzipped"),
    ("Zarr zstd", "netCDF-4 zlib"),
    ("netCDF-4 zlib", "TIFF Deflate"),
    ("TIFF PackBits", "HDF5 gzip"),
    ("HDF5 gzip", "npz deflated"),
)


def run(bench: Bench) -> None:
    """Each job has 64 MiB."""
    pairs = PAIRS[: 8 if bench.quick else None]
    speeds = [race(bench, "pairs", *pair, 64 << 20).speed for pair in pairs]
    bench.goal("pairs of formats: mean speed over a script", geometric_mean(speeds), least=1.5)
    bench.goal("pairs of formats: least speed over a script", min(speeds), least=1)
