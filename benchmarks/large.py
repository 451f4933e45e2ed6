"""Files many times the memory cap: the cap holds, and time grows with size."""

from __future__ import annotations

import json
import os
import subprocess
import threading
import time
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
    """Run while the source's pages are evicted again and again, as if memory were full."""
    remove(target)
    os.sync()
    done = threading.Event()

    def evict() -> None:
        with source.open("rb") as file:
            while True:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                ready.set()
                if done.wait(0.5):
                    return

    ready = threading.Event()
    threading.Thread(target=evict).start()
    ready.wait()
    start = time.perf_counter()
    try:
        measure(command)
        os.sync()
    finally:
        done.set()
    return time.perf_counter() - start
