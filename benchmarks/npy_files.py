"""Whole processes on `.npy` files with a warm cache, against `cp` plus NumPy's import."""

from __future__ import annotations

import sys

from benchmarks.harness import Bench, check_npy, python, random_npy

_ONE_LINER = """
import sys, numpy as np
axes = [int(axis) for axis in sys.argv[3].split(",")]
np.save(sys.argv[2], np.ascontiguousarray(np.load(sys.argv[1]).transpose(axes)))
"""
COPY = ["cp", "--reflink=never"] if sys.platform == "linux" else ["cp"]


def run(bench: Bench) -> None:
    """Every contender has the same number of turns, and its best one counts."""
    source, target = bench.folder / "in.npy", bench.folder / "out.npy"
    images, rows = bench.scaled(7168), bench.scaled(16384)
    for name, shape, dtype, axes, most in (
        ("1 GB of images, NCHW to NHWC", (images, 3, 224, 224), "u1", (0, 2, 3, 1), 1.0),
        ("1 GB square matrix", (rows, 16384), "f4", (1, 0), 1.4),
        ("small file", (8, 3, 32, 32), "u1", (0, 2, 3, 1), 2),
    ):
        random_npy(source, shape, dtype)
        spelled, small = ",".join(map(str, axes)), name == "small file"
        commands = {
            "cp": [*COPY, source, target],
            "import": python("import numpy"),
            "numpy": python(_ONE_LINER, source, target, spelled),
            "tpose": bench.tpose(source, target, "--axes", spelled),
        }
        times = bench.race(15 if small else 5, target, commands)
        check_npy(source, target, axes)
        seconds = {f"{who}_s": usage.seconds for who, usage in times.items()}
        peaks = {f"{who}_mib": times[who].peak_mib for who in ("tpose", "numpy")}
        bench.row(".npy files", name, **seconds, **peaks)
        floor = times["import"].seconds + (0 if small else times["cp"].seconds)
        against = "NumPy's import" if small else "cp plus NumPy's import"
        bench.goal(f"{name}: time over {against}", times["tpose"].seconds / floor, most=most)
