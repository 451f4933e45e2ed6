"""Files many times the memory cap: the cap holds, and time grows with size."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Command, check_npy, measure, random_npy, remove
from benchmarks.npy_files import COPY

_CAP = 256


def run(bench: Bench) -> None:
    """Every axis is reversed. The largest file has more than 2**32 items."""
    source, target = bench.folder / "in.npy", bench.folder / "out.npy"
    command = bench.tpose(source, target, "--axes", "reverse", "--memory", f"{_CAP}M")
    per_byte = []
    for side in (800, 1100) if bench.quick else (800, 1270, 1751):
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
        copy = min(_uncached([*COPY, source, target], source, target) for _ in range(2))
        _uncached(["true"], source, target)
        planned = subprocess.check_output([*map(str, command), "--dry-run", "--json"])
        passes = json.loads(planned)["passes"]
        ours = min(_uncached(command, source, target) for _ in range(2))
        bench.row(
            "source not cached, result synced", "largest", cp_s=copy, tpose_s=ours, passes=passes
        )
        bench.goal("uncached: time for each pass over cp and sync", ours / passes / copy, most=1.25)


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
