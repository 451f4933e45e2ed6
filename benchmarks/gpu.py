"""The GPU kernels against a device-to-device copy and other libraries, and whole files."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tpose
from benchmarks.harness import Bench, check_npy, geometric_mean, listed_cases, random_npy
from tpose.core import machine
from tpose.core.collapse import collapse, dense_strides
from tpose.kernels.gpu.device import open_gpu

Call = Callable[[], object]

_PEERS = ("cupy", "torch", "cutensor")
_KINDS = {1: "u1", 2: "i2", 4: "i4", 8: "i8", 16: "c16"}
_FLOATS = {2: "f2", 4: "f4", 8: "f8", 16: "c16"}  # cuTENSOR takes no integers
_PAST_CACHE = 16  # times the L2 cache
_BATCH = 5  # calls between two events, so that the time to launch one hides behind another


def run(bench: Bench) -> None:
    """Kernels, then files."""
    kernels(bench, listed_cases()[:: 6 if bench.quick else 1])
    files(bench)


def kernels(bench: Bench, cases: list[dict[str, Any]]) -> None:
    """Every figure is the copy's time over the contender's, so 1 is the speed of a copy."""
    gpu = open_gpu(0)
    cupy = gpu.cupy
    cache = cupy.cuda.Device(0).attributes["L2CacheSize"]
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    bench.row("gpu", card, l2_mib=cache / 2**20)
    if not cases:
        return
    wanted = min(_PAST_CACHE * cache, gpu.free_memory() // 8)
    sizes = {"listed": cases, "scaled": [_scaled(case, wanted) for case in cases]}
    most = max(map(_nbytes, sizes["scaled"]))
    source = cupy.asarray(np.random.default_rng(0).integers(0, 256, most, np.uint8))
    target = cupy.empty((most,), "u1")
    for size, chosen in sizes.items():
        rows = []
        for case in chosen:
            nbytes = _nbytes(case)
            shares = _measure(cupy, case, source[:nbytes], target[:nbytes], 3 if bench.quick else 7)
            name = case.get("name") or f"{case['dtype']} {case['shape']} {case['axes']}"
            rows.append({"family": _family(case), **shares})
            bench.row(f"gpu kernels, {size}: {case['set']}", name.replace(", ", ","), **rows[-1])
        _summarise(bench, size, rows)


def files(bench: Bench) -> None:
    """Whole processes with a warm cache, so CuPy's start-up counts."""
    source, target = bench.folder / "in.npy", bench.folder / "out.npy"
    for name, shape, dtype, axes in (
        ("1 GB of images, NCHW to NHWC", (7168, 3, 224, 224), "u1", (0, 2, 3, 1)),
        ("1 GB square matrix", (16384, 16384), "f4", (1, 0)),
    ):
        random_npy(source, shape, dtype)
        job = (source, target, "--axes", ",".join(map(str, axes)), "--memory", "2G")
        commands = {device: bench.tpose(*job, "--device", device) for device in ("cpu", "gpu")}
        usages = bench.race(3, target, commands)
        check_npy(source, target, axes)
        seconds = {f"{device}_s": usage.seconds for device, usage in usages.items()}
        peaks = {f"{device}_mib": usage.peak_mib for device, usage in usages.items()}
        bench.row("gpu files", name, **seconds, **peaks)
        bench.goal(f"{name}: peak MiB with --device gpu", usages["gpu"].peak_mib, most=2048)


def _nbytes(case: dict[str, Any]) -> int:
    return math.prod(case["shape"]) * np.dtype(case["dtype"]).itemsize


def _scaled(case: dict[str, Any], nbytes: int) -> dict[str, Any]:
    """With its longest axis grown by an odd factor, which keeps its family and alignment."""
    shape = list(case["shape"])
    shape[shape.index(max(shape))] *= -(-nbytes // _nbytes(case)) | 1
    return {**case, "shape": shape}


def _family(case: dict[str, Any]) -> str:
    shape, size = case["shape"], np.dtype(case["dtype"]).itemsize
    strides = (dense_strides(shape, order, size) for order in (range(len(shape)), case["axes"]))
    return collapse(shape, *strides, size).family


def _measure(
    cupy: Any, case: dict[str, Any], source: Any, target: Any, runs: int
) -> dict[str, float]:
    shape, axes, size = tuple(case["shape"]), tuple(case["axes"]), np.dtype(case["dtype"]).itemsize
    if size not in _KINDS:  # a record is a last axis of words, for every contender
        word = math.gcd(size, 8)
        shape, axes, size = (*shape, size // word), (*axes, len(axes)), word
    array = source.view(_KINDS[size]).reshape(shape)
    view = array.transpose(axes)
    out = target.view(_KINDS[size]).reshape(view.shape)
    calls: dict[str, Call] = {
        "copy": lambda: cupy.copyto(target, source),  # cudaMemcpyAsync, since both are contiguous
        "cupy": lambda: cupy.copyto(out, view),
        "tpose": lambda: tpose.transpose(array, axes, out=out),
    }
    calls["cupy"]()
    expected = target.get()
    calls["copy"]()
    calls["tpose"]()
    if not np.array_equal(target.get(), expected):
        raise AssertionError(f"wrong result for {case}")
    calls |= _torch(array, out, axes) | _cutensor(array, out, axes)

    best = dict.fromkeys(calls, math.inf)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    for _ in range(runs):
        for name, call in calls.items():
            call()  # keeps the device busy while the first timed call is launched
            start.record()
            for _ in range(_BATCH):
                call()
            end.record()
            end.synchronize()
            best[name] = min(best[name], cupy.cuda.get_elapsed_time(start, end) / _BATCH / 1e3)
    shares = {name: best["copy"] / best[name] for name in best if name != "copy"}
    return {**shares, "copy_gb_s": source.nbytes / best["copy"] / 1e9}


def _torch(array: Any, out: Any, axes: tuple[int, ...]) -> dict[str, Call]:
    """Its default stream is CuPy's, so the same events time it."""
    with contextlib.suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            view, into = torch.from_dlpack(array).permute(axes), torch.from_dlpack(out)
            return {"torch": lambda: into.copy_(view)}
    return {}


def _cutensor(array: Any, out: Any, axes: tuple[int, ...]) -> dict[str, Call]:
    """CuPy exposes its permutation as `1 * array + 0 * out`."""
    if array.itemsize not in _FLOATS:
        return {}
    with contextlib.suppress(Exception):  # it is absent, or does not take this type or rank
        from cupyx import cutensor

        a, c = (each.view(_FLOATS[array.itemsize]) for each in (array, out))
        modes = tuple(range(len(axes)))

        def call() -> None:
            cutensor.elementwise_binary(1, a, modes, 0, c, axes, out=c)

        call()
        return {"cutensor": call}
    return {}


def _summarise(bench: Bench, size: str, rows: list[dict[str, Any]]) -> None:
    median = statistics.median(row["tpose"] for row in rows)
    bench.goal(f"{size}: median share of a device copy", median, least=0.9)
    if narrow := [row["tpose"] for row in rows if row["family"] == "narrow"]:
        bench.goal(f"{size}: worst narrow case, share of a device copy", min(narrow), least=0.7)
    for peer in _PEERS:
        leads = [row["tpose"] / row[peer] for row in rows if peer in row]
        found = {
            "cases": len(leads),
            "times_as_fast": geometric_mean(leads) if leads else "not run",
        }
        bench.row(f"gpu kernels, {size}: against libraries", peer, **found)
        if leads and peer != "cutensor":
            bench.goal(f"{size}: times as fast as {peer}", geometric_mean(leads), least=1)


def main() -> None:
    """Run, print the goals, and save every figure as JSON."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--quick", action="store_true", help="fewer cases and runs, for tuning")
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--folder", help="where the files go; about 3 GB are needed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments.threads, arguments.quick)
        try:
            run(bench)
        except tpose.TposeError as error:
            sys.exit(str(error))
    print("\ngpu: goals")
    for goal in bench.results["goals"]:
        verdict = "met" if goal["met"] else "MISSED"
        print(f"  {goal['name']:72} {goal['value']:8.3g}  {goal['goal']:8} {verdict}")
    results = Path(__file__).parent / "results"
    results.mkdir(exist_ok=True)
    name = f"gpu{'-quick' * arguments.quick}.json"
    (results / name).write_text(json.dumps(bench.results, indent=1))


if __name__ == "__main__":
    main()
