"""What this process may use of the machine, and what it uses now."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import sys
from pathlib import Path

from tpose.core.sizes import ceil_div


@functools.cache
def _cgroup_values(unified: str, controller: str, legacy: tuple[str, ...]) -> list[list[int]]:
    """The numbers in a limit file of each control group above this process, where one is set."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            root = Path("/sys/fs/cgroup", controller if controllers else "")
            for level in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # no file, or "max"
                    folder = root / level.relative_to("/")
                    texts = [
                        (folder / n).read_text() for n in (legacy if controllers else [unified])
                    ]
                    found.append([int(word) for word in " ".join(texts).split()])
    return [values for values in found if values and values[0] > 0]


def cores() -> int:
    """The cores that the process may run on, within its control group's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_values("cpu.max", "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([count or 1, *(ceil_div(quota, period) for quota, period in quotas)])


@functools.cache
def total_memory() -> int:
    """Physical memory, or the control group's limit where that is lower."""
    limits = _cgroup_values("memory.max", "memory", ("memory.limit_in_bytes",))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(values[0] for values in limits)])


def resident_memory() -> int:
    """The resident set size of this process, or its peak on a system that reports only that."""
    if sys.platform == "linux":  # there the peak may be the parent's, from before exec
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
