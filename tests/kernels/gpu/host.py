"""Builds the CUDA source for the host with `shim.h`, and runs the real launches on it."""

import ctypes
import fcntl
import functools
import hashlib
import mmap
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tpose.kernels.gpu import geometry, variants
from tpose.kernels.gpu.nest import NEST

COMPILER = (shutil.which("g++") or shutil.which("clang++")) if sys.platform == "linux" else None
CACHE = Path(__file__).parents[3] / "build" / "gpu-tests"  # files are named by their source's hash
# The fibers jump between stacks, which the checked longjmp and shadow stacks would refuse.
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
TRAFFIC = [(name, "i8") for name in ("requests", "bytes", "sectors")]
RUN = np.dtype(
    [(name, "i8") for name in ("first_block", "blocks", "threads", "counting")]
    + [("bounds", "u8", (2, 2))]
    + [(name, "i8") for name in ("outside", "misaligned", "diverged")]
    + [("loads", TRAFFIC), ("stores", TRAFFIC), ("shared_accesses", "i8"), ("shared_passes", "i8")]
)
PROCESSORS = 2  # few, so that each block of `packed` moves several tiles


class HostKernels:
    """The given variants of a source text, compiled once for all workers."""

    def __init__(self, templates, chosen):
        shim = (Path(__file__).parent / "shim.h").read_text()
        text = shim + templates + "".join(each.instance for each in chosen) + "SHIM_ENTRY\n"
        CACHE.mkdir(parents=True, exist_ok=True)
        path = CACHE / f"kernels-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = [COMPILER, *FLAGS, "-x", "c++", "-", "-o", path.with_suffix(".part")]
                done = subprocess.run(command, input=text, text=True, capture_output=True)
                assert done.returncode == 0, done.stderr
                path.with_suffix(".part").rename(path)
        self.library = ctypes.CDLL(str(path))
        self.lock = threading.Lock()  # the shim has one set of fibers
        assert self.library.nest_bytes() == NEST.itemsize

    def launch(self, name, blocks, threads, arguments, bounds, run=None):
        """`arguments` are three addresses and a nest. Counts add up in `run`."""
        run = np.zeros((), RUN) if run is None else run
        run["blocks"], run["threads"], run["bounds"] = blocks, threads, bounds
        *addresses, nest = arguments
        with self.lock:
            self.library.launch(
                ctypes.c_void_p(run.ctypes.data),
                getattr(self.library, name),
                *map(ctypes.c_void_p, [*addresses, nest.ctypes.data]),
            )
        for fault in ("outside", "misaligned", "diverged"):
            assert not run[fault], f"{name}: {run[fault]} accesses or warps {fault}"

    def run(self, launch, target, source, run=None, processors=PROCESSORS):
        """One launch of a copy. It may read the rest of the source's first and last words."""
        low, high = byte_bounds(source)
        table = np.frombuffer(launch.table, np.uint8).copy()
        addresses = source.ctypes.data + launch.source, target.ctypes.data + launch.target
        self.launch(
            launch.variant.name,
            launch.grid(processors),
            launch.variant.threads,
            (*addresses, table.ctypes.data, launch.nest),
            [(low & ~3, (high + 3) & ~3), byte_bounds(target)],
            run,
        )

    def copy(self, target, source, run=None):
        """The kernel contract's call."""
        for launch in launches_for(target, source):
            self.run(launch, target, source, run)


@functools.cache
def all_kernels():
    return HostKernels(variants.templates(), variants.VARIANTS)


def sparse_memory(nbytes):
    """Zeros, of which only the pages that are touched take memory."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)


def launches_for(target, source):
    residues = (array.ctypes.data % geometry.WIDEST for array in (source, target))
    return geometry.launches(
        source.shape, source.strides, target.strides, source.itemsize, *residues
    )
