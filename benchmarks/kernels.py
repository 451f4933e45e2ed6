"""The CPU kernel in memory, against a threaded memcpy and the array libraries."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tpose
from benchmarks.harness import Bench, fastest, geometric_mean, listed_cases
from tpose.core.sizes import ceil_div

_PEERS = ("numpy", "torch", "jax")
_TURNS = 3  # for every contender; the first also pays for compiling, where there is any
_CACHED = 20e6  # bytes up to which much of a copy stays in the last cache


def random_cases(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Rank 2 to 8, odd extents, every tuned item size, from cache-sized to 200 MB."""
    rng = np.random.default_rng(seed)
    while count:
        rank, dtype = int(rng.integers(2, 9)), str(rng.choice(["u1", "u2", "f4", "f8", "c16"]))
        items = 2e6 * 100 ** rng.random() / np.dtype(dtype).itemsize
        shape = [max(3, round(items**share) | 1) for share in rng.dirichlet([1.5] * rank)]
        axes = rng.permutation(rank).tolist()
        if axes != sorted(axes) and math.prod(shape) * np.dtype(dtype).itemsize <= 2e8:
            count -= 1
            yield {"set": "random", "dtype": dtype, "shape": shape, "axes": axes}


def run(bench: Bench) -> None:
    """Every figure is the memcpy's time over the contender's, so 1 is the speed of a copy."""
    cases = [*listed_cases(), *random_cases(60)][:: 6 if bench.quick else 1]
    sizes = [math.prod(case["shape"]) * np.dtype(case["dtype"]).itemsize for case in cases]
    # As NumPy allocates them: with glibc, a large array starts 16 bytes into a page.
    source = np.random.default_rng(0).integers(0, 256, max(sizes), np.uint8).copy()
    target = np.ones_like(source)
    rows = []
    with ThreadPoolExecutor(bench.threads) as pool:
        for case, size in zip(cases, sizes, strict=True):
            shares = _measure(bench, case, source[:size], target[:size], pool)
            name = case.get("name") or f"{case['dtype']} {case['shape']} {case['axes']}"
            bench.row(f"kernels: {case['set']}", name.replace(", ", ","), **shares)
            rows.append({"set": case["set"], "cached": size <= _CACHED, **shares})
    _summarise(bench, rows)

    small = np.random.default_rng(0).random((500, 524), np.float32)
    times = fastest({"tpose": lambda: tpose.transpose(small), "numpy": small.T.copy}, 300)
    bench.goal("1 MB in memory: times as fast as NumPy", times["numpy"] / times["tpose"], least=1)


def _measure(
    bench: Bench, case: dict[str, Any], source: Any, target: Any, pool: ThreadPoolExecutor
) -> dict[str, float]:
    axes, size = tuple(case["axes"]), np.dtype(case["dtype"]).itemsize
    kind = {1: "u1", 2: "i2", 4: "i4", 8: "i8", 16: "c16"}.get(size, f"V{size}")
    array = source.view(kind).reshape(case["shape"])
    out = target.view(kind).reshape(array.transpose(axes).shape)
    step = ceil_div(source.size, 4096 * bench.threads) * 4096
    parts = [slice(start, start + step) for start in range(0, source.size, step)]

    def memcpy() -> None:
        others = [pool.submit(np.copyto, target[part], source[part]) for part in parts[1:]]
        np.copyto(target[parts[0]], source[parts[0]])
        for other in others:
            other.result()

    def ours() -> None:
        tpose.transpose(array, axes, out=out, threads=bench.threads)

    contenders: dict[str, Callable[[], object]] = {"memcpy": memcpy, "tpose": ours}
    if array.dtype.kind != "V":
        contenders |= _libraries(array, out, axes, bench.threads)
    contenders["numpy"] = lambda: np.copyto(out, array.transpose(axes))
    ours()
    found = target.copy()
    times = fastest(contenders, _TURNS, in_a_row=8 if source.size <= _CACHED else 1)
    if not np.array_equal(found, target):  # NumPy was the last to write
        raise AssertionError(f"wrong result for {case}")
    shares = {name: times["memcpy"] / times[name] for name in times if name != "memcpy"}
    return {**shares, "memcpy_gb_s": source.size / times["memcpy"] / 1e9}


def _libraries(array: Any, out: Any, axes: Any, threads: int) -> dict[str, Callable[[], object]]:
    """PyTorch writes into memory that is already there, as tpose does; JAX cannot."""
    found: dict[str, Callable[[], object]] = {}
    with contextlib.suppress(ImportError):
        import torch

        torch.set_num_threads(threads)
        view, into = torch.from_numpy(array).permute(axes), torch.from_numpy(out)
        found["torch"] = lambda: into.copy_(view)
        found["torch_contiguous"] = view.contiguous
        found["tpose_allocating"] = lambda: tpose.transpose(array, axes, threads=threads)
    with contextlib.suppress(ImportError):
        import jax

        jax.config.update("jax_enable_x64", True)
        held, permute = jax.numpy.asarray(array), jax.jit(lambda x: x.transpose(axes))
        found["jax"] = lambda: permute(held).block_until_ready()
    return found


def _means(bench: Bench, name: str, rows: list[dict[str, Any]]) -> float:
    """Report every contender's mean, and return ours."""
    means = {
        who: geometric_mean(row[who] for row in rows if who in row)
        for who in ("tpose", *_PEERS, "memcpy_gb_s")
        if any(who in row for row in rows)
    }
    bench.row("kernels: geometric means", name, **means)
    return means["tpose"]


def _summarise(bench: Bench, rows: list[dict[str, Any]]) -> None:
    for name in dict.fromkeys(row["set"] for row in rows):
        mean = _means(bench, name, [row for row in rows if row["set"] == name])
        bench.goal(f"kernel, {name}: share of memcpy", mean, least=0.85)
    for name, cached in (("random, up to 20 MB", True), ("random, larger", False)):
        if chosen := [row for row in rows if (row["set"], row["cached"]) == ("random", cached)]:
            _means(bench, name, chosen)
    if listed := [row["tpose"] for row in rows if row["set"] != "random"]:
        bench.goal("kernel, worst listed case: share of memcpy", min(listed), least=0.5)
    leads = [row["tpose"] / max(row.get(peer, 0) for peer in _PEERS) for row in rows]
    bench.goal("kernel: times as fast as the best library", geometric_mean(leads), least=3)
    bench.goal("kernel, worst case: times as fast as the best library", min(leads), least=0.9)
    if fresh := [r["tpose_allocating"] / r["torch_contiguous"] for r in rows if "torch" in r]:
        name = "kernel, new result: times as fast as PyTorch's contiguous()"
        bench.goal(name, geometric_mean(fresh), least=3)
