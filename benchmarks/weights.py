"""Checkpoints against their own libraries, and a raw file against the same array as `.npy`."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np
import safetensors.numpy

import tpose
from benchmarks.harness import Bench, python, random_npy, remove

_LIBRARY = """
import sys, numpy as np, safetensors.numpy as st
tensors = st.load_file(sys.argv[1])
st.save_file({name: np.ascontiguousarray(t.T) for name, t in tensors.items()}, sys.argv[2])
"""
_PYTORCH = """
import sys, torch, safetensors.torch as st
tensors = torch.load(sys.argv[1], weights_only=True)
turn = (lambda t: t.T.contiguous()) if sys.argv[3] == "1,0" else (lambda t: t)
st.save_file({name: turn(t) for name, t in tensors.items()}, sys.argv[2])
"""


def run(bench: Bench) -> None:
    """Run each comparison on 1 GB."""
    source, target = bench.folder / "in.safetensors", bench.folder / "out.safetensors"
    rng, shapes = np.random.default_rng(0), [(2048, 2048), (2048, 5632), (5632, 2048), (256, 2048)]
    tensors = {
        f"{n}.weight": rng.integers(0, 2**16, shapes[n % 4], "u2").view("f2")
        for n in range(bench.scaled(72))
    }
    safetensors.numpy.save_file(tensors, source)
    commands = {
        "library": python(_LIBRARY, source, target),
        "tpose": bench.tpose(source, target, "-a", "1,0"),
    }
    times = bench.race(3, target, commands)
    for name, found in safetensors.numpy.load_file(target).items():
        if found[::7].tobytes() != tensors[name].T[::7].tobytes():
            raise AssertionError(f"{name} is wrong")
    for name, usage in times.items():
        bench.row("1 GB of safetensors", name, **usage._asdict())
    ours, theirs = times["tpose"], times["library"]
    bench.goal("safetensors: times as fast as its library", theirs.seconds / ours.seconds, least=2)
    bench.goal(
        "safetensors: share of its library's memory", ours.peak_mib / theirs.peak_mib, most=0.25
    )
    if importlib.util.find_spec("torch"):
        tpose.convert(source, checkpoint := bench.folder / "in.pt", "...")
        pytorch(bench, checkpoint, target)
        remove(checkpoint)
    remove(source)
    remove(target)

    source, bare = (
        random_npy(bench.folder / "in.npy", (bench.scaled(1_300_000), 385), "i2"),
        bench.folder / "in.bin",
    )
    np.load(source, mmap_mode="r").tofile(bare)
    target = bench.folder / "out.npy"
    commands = {
        "npy": bench.tpose(source, target),
        "raw": bench.tpose(bare, target, "--raw", "i2:-1,385"),
    }
    times = bench.race(5, target, commands)
    if not np.array_equal(
        np.load(target, mmap_mode="r")[-1], np.load(source, mmap_mode="r")[:, -1]
    ):
        raise AssertionError(f"{target} is wrong")
    bench.row(
        "1 GB probe recording", "tpose", **{f"{who}_s": u.seconds for who, u in times.items()}
    )
    bench.goal("raw: time over .npy", times["raw"].seconds / times["npy"].seconds, most=1.1)


def pytorch(bench: Bench, source: Path, target: Path) -> None:
    """Whole processes, so PyTorch's time includes its import."""
    for title, axes in {"as it is": "...", "each matrix turned": "1,0"}.items():
        commands = {
            "torch.load and save_file": python(_PYTORCH, source, target, axes),
            "tpose": bench.tpose(source, target, "-a", axes, "--memory", "256M"),
        }
        theirs, ours = bench.race(1 if bench.quick else 3, target, commands).values()
        for name, usage in zip(commands, (theirs, ours), strict=True):
            bench.row("1 GB from PyTorch to safetensors", f"{title}: {name}", **usage._asdict())
        bench.goal(f"PyTorch, {title}: times as fast", theirs.seconds / ours.seconds, least=2)
