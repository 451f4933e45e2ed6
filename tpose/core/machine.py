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
    if resident := _statm(1):  # on Linux, the peak may be the parent's, from before exec
        return resident
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _statm(column: int) -> int:
    """One of the sizes that Linux gives for this process, or 0 on another system."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(256).split()[column]) * resource.getpagesize()
    return 0


def address_space() -> int:
    """The address space that this process has mapped."""
    return _statm(0)


def address_space_limit() -> int | None:
    """The limit that `ulimit -v` sets, if there is one."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def library_memory() -> int:
    """The part of the resident memory that is mapped from files: mostly the libraries' code."""
    return _statm(2)


def release_libraries() -> None:
    """Unmap the resident pages of the libraries' code, which come back when they are next used.

    A process that waits for a child thus leaves it half of its memory. Only Linux can do this.
    """
    import ctypes
    import mmap
    import re

    # A mapping of a library that is read-only and has no page of its own equals the file.
    unchanged = rb"(?m)^(\w+)-(\w+) r-[x-]p .*\.so\b.*\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    with contextlib.suppress(OSError):
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        for start, end in re.findall(unchanged, Path("/proc/self/smaps").read_bytes()):
            madvise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)
