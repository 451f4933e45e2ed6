"""Timing, peak memory, and the tables that every benchmark reports in."""

from __future__ import annotations

import json
import math
import mmap
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TPOSE = [sys.executable, "-m", "tpose"]
SHARED = Path(os.environ.get("TPOSE_SHARED") or Path(__file__).parents[2] / "shared")

# A child inherits its parent's peak memory, so a small process stands between us and the command.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""

# As a user's shell has it. Libraries that the suites import add to it, as netCDF4 does its plugins.
_ENVIRONMENT = {**os.environ, "no_proxy": "127.0.0.1"}

SETTLED = 2 << 30  # the memory that a turn of a full run finds at hand
_RACE_SECONDS = 10  # so that slow peers do not make the whole benchmark take hours

Command = Sequence[Any]


class Usage(NamedTuple):
    """What one process took."""

    seconds: float
    peak_mib: float


@dataclass
class Bench:
    """One run's settings and findings."""

    folder: Path
    threads: int
    quick: bool
    results: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def row(self, table: str, name: str, **values: Any) -> None:
        """Record and print one measurement."""
        if table not in self.results:
            print(f"\n{table}")
        self.results.setdefault(table, []).append({"name": name, **values})
        shown = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())
        print(f"  {name:52} {'  '.join(shown)}", flush=True)

    def goal(self, name: str, value: float, *, least: float = 0, most: float = math.inf) -> None:
        """Record a figure against its goal."""
        goal = f">= {least:g}" if least else f"<= {most:g}"
        met = bool(least <= value <= most)
        self.results.setdefault("goals", []).append(
            {"name": name, "value": float(value), "goal": goal, "met": met}
        )

    def scaled(self, count: int) -> int:
        """A length or a number of files. A quick run takes an eighth."""
        return count // 8 if self.quick else count

    def turns(self, most: int) -> Iterator[int]:
        """Count the turns of a race: two, and then more while it has been short."""
        start = time.perf_counter()
        for turn in range(min(most, 2) if self.quick else most):
            if turn < 2 or time.perf_counter() - start < _RACE_SECONDS:
                yield turn

    def race(self, runs: int, target: Path, commands: dict[str, Command]) -> dict[str, Usage]:
        """Each command's best of up to `runs` turns. The last command's result is kept."""
        found: dict[str, list[Usage]] = {name: [] for name in commands}
        for _ in self.turns(runs):
            for name, command in commands.items():
                remove(target)
                settle(self.scaled(SETTLED))
                found[name].append(measure(command))
        return {
            name: Usage(min(u.seconds for u in usages), max(u.peak_mib for u in usages))
            for name, usages in found.items()
        }

    def clear(self) -> None:
        """Remove the files of the cases so far."""
        for path in self.folder.iterdir():
            remove(path)

    def tpose(self, *arguments: Any) -> Command:
        """The command line that runs tpose on this run's threads."""
        return [*TPOSE, *arguments, "--threads", self.threads]


def processor() -> str:
    """The processor's name, which belongs beside every figure."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor()


def python(code: str, *arguments: Any) -> Command:
    """The command line that runs a Python script."""
    return [sys.executable, "-c", code, *arguments]


def settle(nbytes: int) -> None:
    """Give each turn the same start: nothing waits for the disk, and free memory is at hand.

    A virtual machine may return free memory to its host within seconds, and its next use then
    takes several times as long. That would fall on whichever contender follows a frugal one.
    """
    os.sync()
    np.empty(nbytes, np.uint8)[:: mmap.PAGESIZE] = 0


def measure(command: Command, **environment: str) -> Usage:
    """Run a whole process."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        env={**_ENVIRONMENT, **environment},
        stdout=subprocess.PIPE,
        check=True,
    )
    seconds, peak = done.stdout.split()[-2:]
    return Usage(float(seconds), int(peak) / 2**20)


def fastest(
    functions: dict[str, Callable[[], object]], runs: int, in_a_row: int = 1
) -> dict[str, float]:
    """The best time of each function, taken in turn so that noise falls on all alike.

    Data that fits the cache needs calls `in_a_row`, or each would meet the cache as its rival
    left it: a kernel that writes around the cache would slow the memcpy that it is held against.
    """
    best = dict.fromkeys(functions, math.inf)
    for _ in range(runs):
        for name, function in functions.items():
            for _ in range(in_a_row):
                start = time.perf_counter()
                function()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def geometric_mean(values: Iterable[float]) -> float:
    """The geometric mean, which is the right average for ratios."""
    return float(np.exp(np.mean(np.log(list(values)))))


def listed_cases() -> list[dict[str, Any]]:
    """The shared list of shapes, if it is there."""
    path = SHARED / "bench-cases.json"
    if not path.exists():
        print(f"{path} is missing, so its cases are skipped; TPOSE_SHARED names its folder")
        return []
    cases: list[dict[str, Any]] = json.loads(path.read_text())["cases"]
    return cases


def stored_size(path: Path) -> int:
    """The bytes in a file or a store."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def remove(path: Path) -> None:
    """Remove a file or a store, if it is there."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def random_npy(path: Path, shape: tuple[int, ...], dtype: str) -> Path:
    """A file of random bytes, of any size."""
    rng = np.random.default_rng(0)
    left = math.prod(shape) * np.dtype(dtype).itemsize
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        while left:
            left -= file.write(rng.bit_generator.random_raw(1 << 21).view("u1")[:left].data)
    return path


def check_npy(source: Path, target: Path, axes: Sequence[int]) -> None:
    """Check the result of a permutation."""
    expected = np.load(source, mmap_mode="r").transpose(axes)
    if np.load(target, mmap_mode="r").shape != expected.shape:
        raise AssertionError(f"{target} has the wrong shape")
    check_view(expected, target)


def check_view(expected: Any, target: Path) -> None:
    """Compare a million scattered items and the last one with NumPy's view, by bytes."""
    found = np.load(target, mmap_mode="r").reshape(expected.shape)
    rng = np.random.default_rng(1)
    index = tuple(np.append(rng.integers(0, n, 10**6), n - 1) for n in expected.shape)
    if found[index].tobytes() != expected[index].tobytes():
        raise AssertionError(f"{target} is wrong")
