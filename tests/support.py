"""Helpers that the tests share."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from tpose.job.tuning import TUNING
from tpose.planning.costs import CostModel

ROOT = Path(__file__).parents[1]
TPOSE = [sys.executable, "-m", "tpose"]
CORPUS = Path(os.environ.get("TPOSE_SHARED") or ROOT.parent / "shared") / "corpus"
IMAGING_CORPUS = CORPUS.with_name("corpus-imaging")

PADDED = np.dtype([("a", "u1"), ("b", ">f4"), ("c", "<i2")], align=True)
# Cost models under which a job that does not fit in memory takes this many passes.
PASSES = {1: CostModel(1.0, 1.0), 2: CostModel(-1e-6, 0.0)}


def random_array(shape, dtype="f4", seed=0):
    """Random bytes, so NaN payloads and padding are covered too."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, bytearray(data))


def raw(array):
    """Every byte of an array in C order. `tobytes` alone skips the padding of strided records."""
    array = np.asarray(array)
    return array.view(f"V{array.itemsize}").tobytes() if array.itemsize else b""


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    same = raw(found) == raw(expected)  # apart, so that pytest does not diff megabytes of bytes
    assert same


def tpose_command(*arguments, **options):
    """Run the command in a process of its own."""
    done = subprocess.run([*TPOSE, *map(str, arguments)], capture_output=True, **options)
    done.stderr = done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def contents(folder="."):
    """Every file below a folder, hidden ones too, with its bytes."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(path): path.read_bytes() if path.is_file() else None for path in paths}


def tune(**changes):
    """Change the tuning of the jobs that this thread starts, until the next test."""
    TUNING.set(replace(TUNING.get(), **changes))
