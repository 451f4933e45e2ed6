"""The GPU path against a device-to-device copy and other libraries.

    python -m benchmarks.gpu [kernels] [host] [files]

`kernels` times the device, `host` times the Python that queues a kernel, and `files` times whole
commands. The figures are saved after each row, so a run that is cut short loses nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tpose
from benchmarks.gpu_cases import Case, own_cases
from benchmarks.harness import Bench, check_npy, geometric_mean, listed_cases, random_npy
from tpose.core import machine
from tpose.core.sizes import MIB
from tpose.kernels.gpu.device import open_gpu

Call = Callable[[], object]

_SUITES = ("kernels", "host", "files")
_PEERS = ("cupy", "torch", "cutensor")
_KINDS = {1: "u1", 2: "i2", 4: "i4", 8: "i8", 16: "c16"}
_FLOATS = {2: "f2", 4: "f4", 8: "f8", 16: "c16"}  # cuTENSOR takes no integers
_BATCH = 5  # calls between two events, so that the time to launch one hides behind another
_IN_A_ROW = 200  # calls whose host time is taken together; the driver queues more without waiting
_WINDOWS, _WINDOW = 16, 4096  # of the result's items, which are held against NumPy


@dataclass
class _SavedBench(Bench):
    """Writes its findings to `path` whenever they grow."""

    path: Path = Path("gpu.json")

    def row(self, table: str, name: str, **values: Any) -> None:
        super().row(table, name, **values)
        self.save()

    def save(self) -> None:
        partial = self.path.with_suffix(".part")
        partial.write_text(json.dumps(self.results, indent=1))
        partial.replace(self.path)


def kernels(bench: Bench, title: str, cases: Sequence[Case]) -> None:
    """Each figure is a copy's time over the contender's, so 1 is the speed of a device copy."""
    gpu = open_gpu(0)
    cupy, most = gpu.cupy, max(case.nbytes for case in cases)
    cupy.get_default_memory_pool().free_all_blocks()
    if 4 * most > gpu.free_memory():
        bench.row(f"gpu kernels, {title}", "not run", reason="too little free device memory")
        return
    values = np.frombuffer(np.random.default_rng(0).bytes(most), np.uint8)
    buffers = [cupy.empty(most, "u1") for _ in range(3)]
    buffers[0].set(values)
    rows = []
    for case in cases:
        shares = _measure(cupy, case, values, *buffers, runs=2 if bench.quick else 7)
        rows.append({"group": case.group, "family": case.family, **shares})
        bench.row(f"gpu kernels, {title}", case.name, **rows[-1])
    _summarise(bench, title, rows)


def _measure(
    cupy: Any, case: Case, values: Any, source: Any, target: Any, expected: Any, runs: int
) -> dict[str, float]:
    shape, axes, size = case.shape, case.axes, np.dtype(case.dtype).itemsize
    if size not in _KINDS:  # a record is a last axis of words, for every contender
        word = math.gcd(size, 8)
        shape, axes, size = (*shape, size // word), (*axes, len(axes)), word
    whole = source[: case.nbytes].view(_KINDS[size]).reshape(shape)
    array = whole[case.index]
    view = array.transpose(axes)
    source, target, expected = (each[: view.nbytes] for each in (source, target, expected))
    out = target.view(view.dtype).reshape(view.shape)
    calls: dict[str, Call] = {
        "copy": lambda: cupy.copyto(target, source),  # cudaMemcpyAsync, since both are contiguous
        "cupy": lambda: cupy.copyto(out, view),
        "tpose": lambda: tpose.transpose(array, axes, out=out),
    }
    cupy.copyto(expected.view(view.dtype).reshape(view.shape), view)
    calls["copy"]()
    calls["tpose"]()
    on_host = np.ndarray(shape, view.dtype, values)[case.index].transpose(axes)
    if _differ(cupy, target, expected) or not _agrees_in_places(out, on_host):
        raise AssertionError(f"wrong result for {case.name}")
    if min(view.strides) >= 0:  # neither library has negative strides
        calls |= _torch(whole, case.index, axes, out)
    if not case.index:
        calls |= _cutensor(array, axes, out)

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
    return {**shares, "copy_gb_s": view.nbytes / best["copy"] / 1e9}


def _differ(cupy: Any, found: Any, expected: Any) -> bool:
    """Compare every byte, on the device."""
    flag = cupy.zeros(1, "i4")
    compare = cupy.ElementwiseKernel("T a, T b", "raw int32 flag", "if (a != b) flag[0] = 1")
    compare(found, expected, flag)
    return bool(flag.get()[0])


def _agrees_in_places(out: Any, expected: Any) -> bool:
    """Compare some windows, the first and the last among them, with NumPy's view."""
    starts = np.linspace(0, max(0, out.size - _WINDOW), _WINDOWS).astype(int).tolist()
    windows = (slice(start, start + _WINDOW) for start in starts)
    flat = out.reshape(-1)
    return all(flat[each].get().tobytes() == expected.flat[each].tobytes() for each in windows)


def _cuda_torch() -> Any:
    """PyTorch, if it is installed and has CUDA. Its default stream is CuPy's."""
    with contextlib.suppress(ImportError):
        import torch

        return torch if torch.cuda.is_available() else None
    return None


def _torch(whole: Any, index: Any, axes: tuple[int, ...], out: Any) -> dict[str, Call]:
    if (torch := _cuda_torch()) is None:
        return {}
    view, into = torch.from_dlpack(whole)[index].permute(axes), torch.from_dlpack(out)
    return {"torch": lambda: into.copy_(view)}


def _cutensor(array: Any, axes: tuple[int, ...], out: Any) -> dict[str, Call]:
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


def _summarise(bench: Bench, title: str, rows: list[dict[str, Any]]) -> None:
    # A source with gaps must load sectors that it half wants, so it cannot keep up with a copy.
    median = statistics.median(row["tpose"] for row in rows if row["family"] != "stepped")
    bench.goal(f"{title}: median share of a device copy", median, least=0.95)
    if narrow := [row["tpose"] for row in rows if row["family"] == "narrow"]:
        bench.goal(f"{title}: worst narrow case, share of a device copy", min(narrow), least=0.8)
    for peer in _PEERS:
        leads = [row["tpose"] / row[peer] for row in rows if peer in row]
        if leads and peer != "cutensor":
            bench.goal(f"{title}: times as fast as {peer}", geometric_mean(leads), least=1)
        lead = geometric_mean(leads) if leads else "not run"
        bench.row(f"gpu kernels, {title}: libraries", peer, cases=len(leads), times_as_fast=lead)


def host(bench: Bench) -> None:
    """Microseconds on the host for a call whose shapes have been seen before."""
    cupy, torch, ratios = open_gpu(0).cupy, _cuda_torch(), []
    for dtype, shape, axes, spelled in (
        ("f4", (128, 128), (1, 0), None),
        ("u1", (2, 3, 64, 64), (0, 2, 3, 1), "NCHW:NHWC"),
        ("f4", (5, 7, 6, 5, 3, 4), (4, 2, 5, 0, 3, 1), (4, 2, 5, 0, 3, 1)),
    ):
        array = cupy.zeros(shape, dtype)
        calls = _small_calls(cupy, torch, array, axes, spelled)
        best = dict.fromkeys(calls, math.inf)
        for _ in range(1 if bench.quick else 50):
            for name, call in calls.items():
                call()
                start, count = time.perf_counter(), 2 if bench.quick else _IN_A_ROW
                for _ in range(count):
                    call()
                best[name] = min(best[name], (time.perf_counter() - start) / count * 1e6)
                cupy.cuda.Device().synchronize()
        ratios.append(best["tpose"] / best["cupy_copyto"])
        bench.row("gpu host time, us", f"{dtype} {shape} {spelled}", **best, ratio=ratios[-1])
    bench.goal("host time of a repeated shape, over cupy.copyto's", max(ratios), most=2)


def _small_calls(cupy: Any, torch: Any, array: Any, axes: Any, spelled: Any) -> dict[str, Call]:
    """The libraries get their permuted views ready made; tpose starts from the axes each time."""
    view = array.transpose(axes)
    out, other = cupy.empty(view.shape, view.dtype), cupy.zeros(view.shape, view.dtype)
    calls: dict[str, Call] = {
        "tpose": lambda: tpose.transpose(array, spelled, out=out),
        "cupy_copyto": lambda: cupy.copyto(out, view),
        "cupy_memcpy": lambda: cupy.copyto(out, other),
        "tpose_new": lambda: tpose.transpose(array, spelled),
        "cupy_new": lambda: cupy.ascontiguousarray(view),
    }
    if torch is not None:
        tensor, into = torch.from_dlpack(array), torch.from_dlpack(out)
        permuted = tensor.permute(axes)
        calls["tpose_tensor"] = lambda: tpose.transpose(tensor, spelled, out=into)
        calls["torch_copy"] = lambda: into.copy_(permuted)
    return calls


def files(bench: Bench, nbytes: int) -> None:
    """Whole processes with a warm page cache, so CuPy's start-up counts."""
    source, target = bench.folder / "in.npy", bench.folder / "out.npy"
    side = math.isqrt(nbytes // 4)
    for name, shape, dtype, axes in (
        ("images, NCHW to NHWC", (max(1, nbytes // 150528), 3, 224, 224), "u1", (0, 2, 3, 1)),
        ("square matrix", (side, side), "f4", (1, 0)),
    )[: 1 if bench.quick else 2]:
        random_npy(source, shape, dtype)
        job = (source, target, "--axes", ",".join(map(str, axes)), "--memory", "2G")
        commands = {device: bench.tpose(*job, "--device", device) for device in ("cpu", "gpu")}
        usages = bench.race(1 if bench.quick else 3, target, commands)
        check_npy(source, target, axes)
        seconds = {f"{device}_s": usage.seconds for device, usage in usages.items()}
        peaks = {f"{device}_mib": usage.peak_mib for device, usage in usages.items()}
        bench.goal(f"{name}: peak MiB with --device gpu", usages["gpu"].peak_mib, most=2048)
        bench.row("gpu files", f"{nbytes / MIB:g} MiB, {name}", **seconds, **peaks)


def run(bench: Bench, suites: Sequence[str], sizes: Sequence[int]) -> None:
    """The chosen suites, after a row that names the card."""
    cupy, every = open_gpu(0).cupy, 6 if bench.quick else 1
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    cache = cupy.cuda.Device(0).attributes["L2CacheSize"]
    bench.row("gpu", card, l2_mib=cache / MIB, cupy=cupy.__version__)
    if "host" in suites:
        host(bench)
    if "kernels" in suites:
        for nbytes in sizes:
            kernels(bench, f"{nbytes / MIB:g} MiB", own_cases(nbytes)[:: every + bench.quick])
        listed = [
            Case(case["set"], case["dtype"], tuple(case["shape"]), tuple(case["axes"]))
            for case in listed_cases()[::every]
        ]
        if listed:
            kernels(bench, "listed cases", listed)
    if "files" in suites:
        files(bench, max(sizes))


def main() -> None:
    """Run, print the goals, and save every figure as JSON."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("suites", nargs="*", metavar="|".join(_SUITES), help="default: all")
    parser.add_argument("--quick", action="store_true", help="fewer cases and runs, for tuning")
    parser.add_argument("--mib", type=float, nargs="+", default=[1024, 128], help="array sizes")
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--folder", help="where the files go; about 3 GB are needed")
    parser.add_argument("--save", type=Path, default=Path(__file__).parent / "results/gpu.json")
    parser.add_argument(
        "--simulated", action="store_true", help="host time only, with no GPU: see docs/gpu.md"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(_SUITES):
        parser.error(f"there is no suite {unknown.pop()}; choose from {', '.join(_SUITES)}")
    if arguments.simulated:
        from tests.kernels.gpu import simulator

        if not simulator.is_possible():
            parser.error("the simulator needs CuPy 14.3 or later: make bench-gpu-simulated")
        simulator.install(instant=True)
        arguments.suites = ["host"]

    arguments.save.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = _SavedBench(Path(folder), arguments.threads, arguments.quick, path=arguments.save)
        try:
            run(bench, arguments.suites or _SUITES, [int(mib * MIB) for mib in arguments.mib])
        except tpose.TposeError as error:
            sys.exit(str(error))
    bench.save()
    print("\ngpu: goals")
    for goal in bench.results.get("goals", []):
        verdict = "met" if goal["met"] else "MISSED"
        print(f"  {goal['name']:72} {goal['value']:8.3g}  {goal['goal']:8} {verdict}")


if __name__ == "__main__":
    main()
