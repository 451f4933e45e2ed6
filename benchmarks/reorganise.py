"""Shuffles and lists of positions, against the plain job on the same file."""

from __future__ import annotations

import shlex
from pathlib import Path

import numpy as np

import tpose
from benchmarks.harness import Bench, remove

_CAP = 256
_SHUFFLES = (  # what a row is, its shape and type, and the job's order of axes
    ("images of 3 KB", (32, 32, 3), "u1", "0,3,1,2"),
    ("images of 150 KB", (224, 224, 3), "u1", "0,3,1,2"),
    ("embeddings of 512 B", (128,), "f4", "..."),
)


def run(bench: Bench) -> None:
    """Whole processes with a warm cache. The quick run has a quarter of the data, and one shape."""
    nbytes = 10**9 // (4 if bench.quick else 1)
    for title, row, dtype, axes in _SHUFFLES[: 1 if bench.quick else None]:
        source = _compressible(bench.folder / "in.npy", nbytes, row, dtype)
        shuffle(bench, f"{title}, .npy", source, axes)
        tpose.convert(
            source, store := bench.folder / "in.zarr", "...", compress="zstd", chunks="1M"
        )
        shuffle(bench, f"{title}, Zarr with zstd", store, axes)
        remove(store)
    channels(bench, _compressible(bench.folder / "in.npy", nbytes, (385,), "i2"))


def _compressible(path: Path, nbytes: int, row: tuple[int, ...], dtype: str) -> Path:
    """Bytes of four random bits, which a codec halves."""
    count = nbytes // (int(np.prod(row)) * np.dtype(dtype).itemsize)
    items = np.lib.format.open_memmap(path, "w+", dtype, (count, *row)).reshape(-1).view("u1")
    rng = np.random.default_rng(0)
    for start in range(0, len(items), 1 << 24):
        own = items[start : start + (1 << 24)]
        own[...] = np.frombuffer(rng.bytes(len(own)), "u1") & 15
    return path


def _race(bench: Bench, title: str, source: Path, plain: str, more: str) -> tuple[float, Path]:
    """The time of the job with `more` options over that of the plain one, and its result."""
    target = bench.folder / f"out{source.suffix}"
    commands = {
        name: bench.tpose(source, target, *shlex.split(options), "--memory", f"{_CAP}M")
        for name, options in {"plain": plain, "listed": f"{plain} {more}"}.items()
    }
    usages = bench.race(1 if bench.quick else 3, target, commands)
    for name, usage in usages.items():
        bench.row("lists of positions", f"{title}: {name}", **usage._asdict())
    bench.goal(f"{title}: peak MiB under a cap of {_CAP}M", usages["listed"].peak_mib, most=_CAP)
    return usages["listed"].seconds / usages["plain"].seconds, target


def shuffle(bench: Bench, title: str, source: Path, axes: str) -> None:
    """The target has the source's format."""
    ratio, target = _race(bench, title, source, f"--axes {axes}", "--shuffle 0")
    bench.goal(f"{title}: a shuffle's time over the plain job", ratio, most=2.5)
    with tpose.open(source) as before, tpose.open(target) as after:
        order = np.random.default_rng(0).permutation(len(before))
        for place in np.linspace(0, len(order) - 1, 20, dtype=int):
            if before.transpose(axes)[order[place]].tobytes() != after[place].tobytes():
                raise AssertionError(f"{target} is wrong")
    remove(target)


def channels(bench: Bench, source: Path) -> None:
    """A probe's channel map, on the fastest axis of a recording."""
    listed = np.random.default_rng(0).permutation(384)
    np.save(path := bench.folder / "map.npy", listed)
    _, target = _race(bench, "384 of 385 channels", source, "--axes 1,0", f"--slice 1=@{path}")
    expected = np.load(source, mmap_mode="r")[-999:, listed].T
    if not np.array_equal(np.load(target, mmap_mode="r")[:, -999:], expected):
        raise AssertionError(f"{target} is wrong")
