"""Shuffles, lists of positions and splits, against the plain job on the same file."""

from __future__ import annotations

import shlex
from pathlib import Path

import numpy as np

import tpose
from benchmarks.harness import Bench, python, remove

_CAP = 256
_SHUFFLES = (  # what a row is, its shape and type, and the job's order of axes
    ("images of 3 KB", (32, 32, 3), "u1", "0,3,1,2"),
    ("images of 150 KB", (224, 224, 3), "u1", "0,3,1,2"),
    ("embeddings of 512 B", (128,), "f4", "..."),
)
_PILLOW_LOOP = """
import glob, sys, numpy as np
from PIL import Image
paths = sorted(glob.glob(sys.argv[1]))
out = np.lib.format.open_memmap(sys.argv[2], "w+", "u1", (len(paths), 3, 375, 500))
for number, path in enumerate(paths):
    out[number] = np.asarray(Image.open(path)).transpose(2, 0, 1)
"""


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
    splits(bench, _compressible(bench.folder / "in.npy", nbytes, (224, 224, 3), "u1"))
    many_targets(bench)
    for suffix, count in {"jpg": 3000, "png": 600}.items():
        pictures(bench, suffix, count // (4 if bench.quick else 1))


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


def splits(bench: Bench, source: Path) -> None:
    """Pieces that lie apart, that interleave, and that are shuffled, against one target."""
    store, folder = bench.folder / "in.zarr", bench.folder / "pieces"
    tpose.convert(source, store, "...", compress="zstd", chunks="16,112,112,3")
    cases = {
        "two shares of .npy": (source, "", "0=train:90%,val:10%"),
        "the channels of .npy": (source, "", "C"),
        "the channels of Zarr": (store, "", "C"),
        "shuffled shares of Zarr": (store, "--shuffle 0", "0=train:90%,val:10%"),
    }
    for title, (own, more, split) in list(cases.items())[:: 2 if bench.quick else 1]:
        job = "--axes", "NHWC:NCHW", *more.split(), "--memory", f"{_CAP}M"
        commands = {
            "plain": bench.tpose(own, bench.folder / f"whole{own.suffix}", *job),
            "split": bench.tpose(own, folder / f"{{}}{own.suffix}", *job, "--split", split),
        }
        targets = {"plain": bench.folder / f"whole{own.suffix}", "split": folder}
        runs = 1 if bench.quick else 3
        plain, parted = (bench.race(runs, targets[n], {n: c})[n] for n, c in commands.items())
        first = folder / f"{'0' if split == 'C' else 'train'}{own.suffix}"
        with tpose.open(targets["plain"]) as whole, tpose.open(first) as piece:
            if piece[9].tobytes() != (whole[9, 0] if split == "C" else whole[9]).tobytes():
                raise AssertionError(f"{first} is wrong")
        bench.row("splits", title, plain_s=plain.seconds, **parted._asdict())
        bench.goal(f"{title}: time over the plain job", parted.seconds / plain.seconds, most=1.25)
        bench.goal(f"{title}: peak MiB under a cap of {_CAP}M", parted.peak_mib, most=_CAP)
        for each in targets.values():
            remove(each)
    remove(store)


def many_targets(bench: Bench) -> None:
    """Ten times the targets may take ten times as long, with a margin."""
    most, folder, usages = 2000 if bench.quick else 10_000, bench.folder / "pieces", []
    for count in (most // 10, most):
        np.save(source := bench.folder / "small.npy", np.zeros((count, 16, 16), "u1"))
        command = bench.tpose(source, folder / "{}.npy", "--split", 0, "--memory", f"{_CAP}M")
        usages += bench.race(1, folder, {"split": command}).values()
        bench.row("splits", f"{count} targets", **usages[-1]._asdict())
    bench.goal(f"{most} targets: time over a tenth", usages[1].seconds / usages[0].seconds, most=12)
    bench.goal(f"{most} targets: peak MiB under a cap of {_CAP}M", usages[1].peak_mib, most=_CAP)
    remove(folder)


def pictures(bench: Bench, suffix: str, count: int) -> None:
    """Crops of a photograph, of the usual size in ImageNet, stacked with their channels first."""
    from PIL import Image
    from skimage import data

    (folder := bench.folder / "pictures").mkdir()
    photo, paths = data.astronaut(), [folder / f"{n:05}.{suffix}" for n in range(count)]
    for number, path in enumerate(paths):
        if number < 16:
            Image.fromarray(photo[8 * number :][:375, :500]).save(path, quality=90)
        else:
            path.write_bytes(paths[number % 16].read_bytes())
    glob, target = folder / f"*.{suffix}", bench.folder / "out.npy"
    commands = {
        "a loop with Pillow": python(_PILLOW_LOOP, glob, target),
        "tpose": bench.tpose(
            "--stack", "-o", target, glob, "--axes", "NHWC:NCHW", "--memory", f"{_CAP}M"
        ),
    }
    usages, title = (
        bench.race(1 if bench.quick else 3, target, commands),
        f"{count} .{suffix} files",
    )
    for name, usage in usages.items():
        bench.row("pictures", f"{title}: {name}", **usage._asdict())
    ratio = usages["a loop with Pillow"].seconds / usages["tpose"].seconds
    bench.goal(f"{title}: speed over a loop with Pillow", ratio, least=1.5)
    expected = np.asarray(Image.open(paths[-1])).transpose(2, 0, 1)
    if not np.array_equal(np.load(target, mmap_mode="r")[-1], expected):
        raise AssertionError(f"{target} is wrong")
    remove(target)
    remove(folder)
