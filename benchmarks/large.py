"""Files many times the memory cap: the cap holds, and time grows with size."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Command, check_npy, measure, python, random_npy, remove
from benchmarks.npy_files import COPY

_CAP = 256

# What the system alone takes for a pass: a run from each row is read, then written, and so on.
_RUNS_ALONE = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
source, target = os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT)
rows, length, threads = map(int, sys.argv[3:])
size = os.fstat(source).st_size
os.posix_fallocate(target, 0, size)
pitch = size // rows
def copy(starts, count):
    for start in starts:
        os.posix_fadvise(source, start, count, os.POSIX_FADV_WILLNEED)
    for start in starts:
        os.pwrite(target, os.pread(source, count, start), start)
with ThreadPoolExecutor(threads) as pool:
    for first in range(0, pitch, length):
        starts, count = range(first, rows * pitch, pitch), min(length, pitch - first)
        parts = [starts[n : n + 32] for n in range(0, rows, 32)]
        list(pool.map(copy, parts, [count] * len(parts)))
"""


def run(bench: Bench) -> None:
    """Every axis is reversed. The source and the target take at most 4.1 GB together."""
    source, target = bench.folder / "in.npy", bench.folder / "out.npy"
    command = bench.tpose(source, target, "--axes", "reverse", "--memory", f"{_CAP}M")
    per_byte = []
    for side in (560, 700) if bench.quick else (800, 1000, 1270):
        bench.clear()
        random_npy(source, (side, side + 2, side + 4), "u1")
        size = source.stat().st_size
        times = bench.race(2, target, {"cp": [*COPY, source, target], "tpose": command})
        check_npy(source, target, (2, 1, 0))
        per_byte.append(times["tpose"].seconds / size)
        bench.row(
            f"reversed under a cap of {_CAP}M",
            f"{size / 1e9:.1f} GB, {size / _CAP / 2**20:.0f} times the cap",
            cp_s=times["cp"].seconds,
            tpose_s=times["tpose"].seconds,
            peak_mib=times["tpose"].peak_mib,
        )
    bench.goal("largest file over smallest: time per byte", per_byte[-1] / per_byte[0], most=1.5)
    remove(target)
    first = measure(command, TPOSE_CACHE_DIR=str(bench.folder / "empty-cache"))
    bench.goal(f"peak MiB under a cap of {_CAP}M, on a first run", first.peak_mib, most=_CAP)

    if hasattr(os, "posix_fadvise"):
        _from_disk(bench, source, target)


def _from_disk(bench: Bench, source: Path, target: Path) -> None:
    """An order that keeps the slowest axis has long runs; the reversal has short ones."""
    orders = {"long runs": (0, 2, 1), "reversed": (2, 1, 0)}
    commands, passes = {"cp": [*COPY, source, target]}, {}
    for name, axes in orders.items():
        spelled = ",".join(map(str, axes))
        commands[name] = [*bench.tpose(source, target, "--axes", spelled, "--memory", f"{_CAP}M")]
        _uncached(["true"], source, target)
        planned = subprocess.check_output([*map(str, commands[name]), "--dry-run", "--json"])
        passes[name] = json.loads(planned)["arrays"][0]["passes"]
    if len(passes["reversed"]) == 1:
        rows, _, width = np.load(source, mmap_mode="r").shape
        length = passes["reversed"][0]["block"][1] * width
        script = python(_RUNS_ALONE, source, target, rows, length, bench.threads)
        commands[f"its runs of {length // 1000} KB, copied unpermuted"] = script

    best = dict.fromkeys(commands, math.inf)
    for _ in range(1 if bench.quick else 3):
        for name, command in commands.items():
            best[name] = min(best[name], _uncached(command, source, target))
            if name in orders:
                check_npy(source, target, orders[name])
    for name, seconds in best.items():
        count = len(passes.get(name, [None]))
        bench.row("source not cached, result synced", name, seconds=seconds, passes=count)
        if name in orders:
            ratio = seconds / count / best["cp"]
            bench.goal(f"uncached, {name}: time for each pass over cp and sync", ratio, most=1.25)


def _uncached(command: Command, source: Path, target: Path) -> float:
    """Run while source and scratch are evicted again and again, as if memory were full."""
    remove(target)
    os.sync()
    _evict(source)
    done = threading.Event()

    def keep_evicting() -> None:
        while not done.wait(0.5):
            for path in (source, *_scratch_files(target.parent)):
                _evict(path)

    threading.Thread(target=keep_evicting).start()
    start = time.perf_counter()
    try:
        measure(command)
        os.sync()
    finally:
        done.set()
    return time.perf_counter() - start


def _evict(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _scratch_files(folder: Path) -> Iterator[Path]:
    """Scratch has no name, so it is found among the open files that lay in the folder."""
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # closed by now, or not ours
            # Linux calls such a file by a number sign and its inode.
            if os.readlink(link).startswith(f"{folder.resolve()}/#"):
                yield Path(link)
