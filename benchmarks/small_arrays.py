"""The shortest calls: `transpose` from 100 kB to 20 MB, and one sample of a view."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tpose
from benchmarks.harness import Bench, fastest, geometric_mean
from tpose.core import machine

Case = tuple[str, tuple[int, ...], tuple[int, ...]]

_USUAL: list[Case] = [
    ("u1", (3, 224, 224), (1, 2, 0)),
    ("u1", (480, 640, 3), (2, 0, 1)),
    ("f4", (160, 160), (1, 0)),
    ("f4", (256, 256), (1, 0)),
    ("f4", (3, 224, 224), (1, 2, 0)),
    ("f8", (300, 400), (1, 0)),
    ("f2", (128, 12, 64), (1, 0, 2)),
    ("f4", (2, 128, 12, 64), (0, 2, 1, 3)),
    ("f4", (8, 128, 12, 64), (0, 2, 1, 3)),
    ("f4", (128, 128, 3, 3), (2, 3, 1, 0)),
    ("i2", (128, 128, 128), (2, 1, 0)),
    ("f4", (32, 3, 224, 224), (0, 2, 3, 1)),
]
_SAMPLES = [("f4", (100_000, 16)), ("u1", (20_000, 28, 28)), ("u1", (200, 3, 224, 224))]


def _random_cases(count: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    while count:
        rank, dtype = int(rng.integers(2, 6)), str(rng.choice(["u1", "i2", "f4", "f8"]))
        items = 1e5 * 200 ** rng.random() / np.dtype(dtype).itemsize
        shape = tuple(max(2, round(items**share)) for share in rng.dirichlet([2] * rank))
        axes = rng.permutation(rank).tolist()
        if axes != sorted(axes) and 1e5 <= math.prod(shape) * np.dtype(dtype).itemsize <= 2e7:
            count -= 1
            yield dtype, shape, tuple(axes)


def _random(dtype: str, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).integers(0, 127, shape, "i1").astype(dtype)


def run(bench: Bench) -> None:
    """Every contender returns a new array."""
    cases = [*_USUAL, *_random_cases(12 if bench.quick else 60)]
    leads = [_transpose(bench, *case) for case in cases]
    name = "transpose of 100 kB to 20 MB: times the better of NumPy and PyTorch"
    bench.goal(name, geometric_mean(leads), least=2.5)
    bench.goal("the same, worst case", min(leads), least=0.9)
    worst = max(_sample(bench, *case) for case in _SAMPLES)
    bench.goal("one sample of a view of .npy: time over a memmap's copy", worst, most=8)


def _transpose(bench: Bench, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> float:
    array = _random(dtype, shape)
    threads = None if bench.threads == machine.cores() else bench.threads
    contenders: dict[str, Callable[[], Any]] = {
        "numpy": lambda: array.transpose(axes).copy(),
        "tpose": lambda: tpose.transpose(array, axes, threads=threads),
    }
    with contextlib.suppress(ImportError):
        import torch

        torch.set_num_threads(bench.threads)
        tensor = torch.from_numpy(array)
        contenders["torch"] = lambda: tensor.permute(axes).contiguous()
    in_a_row, times = max(4, min(100, int(4e7 / array.nbytes))), dict.fromkeys(contenders, math.inf)
    for name, function in [*contenders.items()] * 3:
        time.sleep(0.02)  # PyTorch's threads spin for some ms after a call, and would take a core
        times[name] = min(times[name], fastest({name: function}, in_a_row)[name])
    if not np.array_equal(contenders["tpose"](), array.transpose(axes)):
        raise AssertionError(f"wrong result for {dtype} {shape} {axes}")
    lead = min(seconds for name, seconds in times.items() if name != "tpose") / times["tpose"]
    figures = {f"{name}_us": 1e6 * seconds for name, seconds in times.items()}
    bench.row("transpose", f"{dtype} {shape} {axes}", kb=array.nbytes // 1000, **figures, lead=lead)
    return lead


def _sample(bench: Bench, dtype: str, shape: tuple[int, ...]) -> float:
    np.save(path := bench.folder / "samples.npy", _random(dtype, shape))
    mapped = np.load(path, mmap_mode="r")
    order = np.random.default_rng(0).integers(0, shape[0], 1000).tolist()

    def each(take: Callable[[int], Any]) -> None:
        for index in order:
            take(index)

    with tpose.open(path) as view:
        if not np.array_equal(view[order[0]], mapped[order[0]]):
            raise AssertionError(f"wrong sample of {dtype} {shape}")
        takes = {"memmap": lambda index: np.array(mapped[index]), "tpose": lambda i: view[i]}
        times = fastest({name: functools.partial(each, take) for name, take in takes.items()}, 5)
    figures = {f"{name}_us": 1e6 * seconds / len(order) for name, seconds in times.items()}
    bench.row("one sample", f"{dtype} {shape}", **figures)
    return times["tpose"] / times["memmap"]
