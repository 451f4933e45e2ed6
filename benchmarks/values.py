"""Casts, bins and pyramids, against the same jobs without them, and against NumPy and PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import ml_dtypes
import numpy as np
import safetensors.numpy
import tensorstore
import zarr

import tpose
from benchmarks.harness import Bench, check_view, fastest, python, random_npy, remove
from tpose.core.box import Array

_MEAN, _SPREAD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
_NUMPY = f"""
import sys, numpy as np
images = (np.load(sys.argv[1]) - np.float32({_MEAN})) / np.float32({_SPREAD})
np.save(sys.argv[2], np.ascontiguousarray(images.transpose(0, 3, 1, 2)))
"""
_PROJECTION = """
import sys, numpy as np
np.save(sys.argv[2], np.load(sys.argv[1]).max({axis}))
"""


def run(bench: Bench) -> None:
    """Run every comparison."""
    _images(bench)
    _one_image(bench)
    _weights(bench)
    _bins(bench)
    _projections(bench)
    _levels(bench)


def _images(bench: Bench) -> None:
    shape, folder = (400 if bench.quick else 1600, 224, 224, 3), bench.folder
    source = random_npy(folder / "u1.npy", shape, "u1")
    floats, target = random_npy(folder / "f4.npy", shape, "f4"), folder / "out.npy"
    numbers = "--subtract", f"C={list(_MEAN)}", "--divide", f"C={list(_SPREAD)}"
    commands = {
        **({} if bench.quick else {"NumPy": python(_NUMPY, source, target)}),
        "tpose, floats only permuted": bench.tpose(floats, target, "-a", "NHWC:NCHW"),
        "tpose": bench.tpose(source, target, "-a", "NHWC:NCHW", *numbers),
    }
    times = bench.race(5, target, commands)
    expected = (np.load(source) - np.float32(_MEAN)) / np.float32(_SPREAD)
    check_view(expected.transpose(0, 3, 1, 2), target)
    for name, usage in times.items():
        bench.row(f"{shape} of uint8 to normalised float32", name, **usage._asdict())
    ratio = times["tpose"].seconds / times["tpose, floats only permuted"].seconds
    bench.goal("normalised images: time over a plain permutation of the floats", ratio, most=1.1)
    for path in source, floats, target:
        remove(path)


def _one_image(bench: Bench) -> None:
    for shape in (224, 224, 3), (512, 512, 3), (1080, 1920, 3):
        times = fastest(_contenders(bench, shape), runs=20, in_a_row=5)
        bench.row(
            "one image in memory", str(shape), **{f"{k}_us": t * 1e6 for k, t in times.items()}
        )
        if "torch" in times:
            ratio = times["torch"] / times["tpose"]
            bench.goal(f"one image {shape}: times as fast as PyTorch", ratio, least=3)


def _contenders(bench: Bench, shape: tuple[int, ...]) -> dict[str, Callable[[], object]]:
    image = np.random.default_rng(0).integers(0, 256, shape, "u1")
    mean, spread = (np.array(each, "f4")[:, None, None] for each in (_MEAN, _SPREAD))
    found: dict[str, Callable[[], object]] = {
        "numpy": lambda: (image.transpose(2, 0, 1).astype("f4", "C") - mean) / spread,
        "tpose": lambda: tpose.transpose(
            image, "HWC:CHW", subtract={"C": _MEAN}, divide={"C": _SPREAD}, threads=bench.threads
        ),
    }
    if not np.array_equal(np.asarray(found["numpy"]()), np.asarray(found["tpose"]())):
        raise AssertionError(f"the image of shape {shape} is wrong")
    with contextlib.suppress(ImportError):
        import torch

        torch.set_num_threads(bench.threads)
        tensor, a, b = map(torch.from_numpy, (image, mean, spread))
        found["torch"] = lambda: (tensor.permute(2, 0, 1).contiguous().float() - a) / b
        found["torch_in_place"] = lambda: (
            tensor.permute(2, 0, 1).contiguous().float().sub_(a).div_(b)
        )
    return found


def _weights(bench: Bench) -> None:
    source, target = bench.folder / "in.safetensors", bench.folder / "out.safetensors"
    rng, shapes = np.random.default_rng(0), [(2048, 2048), (2048, 5632), (5632, 2048), (256, 2048)]
    tensors = {
        f"{n}.weight": rng.random(shapes[n % 4], "f4") for n in range(8 if bench.quick else 36)
    }
    safetensors.numpy.save_file(tensors, source)
    for what, order, axes in ("kept", "...", (0, 1)), ("transposed", "1,0", (1, 0)):
        job = bench.tpose(source, target, "-a", order)
        times = bench.race(5, target, {"no cast": job, "bfloat16": [*job, "--dtype", "bfloat16"]})
        for name, found in safetensors.numpy.load_file(target).items():
            expected = tensors[name].transpose(axes)[::7].astype(ml_dtypes.bfloat16)
            if found[::7].tobytes() != expected.tobytes():
                raise AssertionError(f"{name} is wrong")
        for name, usage in times.items():
            bench.row(f"float32 weights, {what}", name, **usage._asdict())
        ratio = times["bfloat16"].seconds / times["no cast"].seconds
        bench.goal(f"weights to bfloat16, {what}: time over the job without a cast", ratio, most=1)
    remove(source)
    remove(target)


def _halved(values: Array) -> Array:
    return np.asarray(tensorstore.downsample(tensorstore.array(values), [2, 2, 2], "mean"))


def _bins(bench: Bench) -> None:
    target = bench.folder / "out.npy"
    for dtype, depth in ("u1", 511), ("u2", 256), ("f4", 128):
        shape = depth // (4 if bench.quick else 1), 1000, 1030
        source = random_npy(bench.folder / "in.npy", shape, dtype)
        commands = {
            "permuted": bench.tpose(source, target, "-a", "1,0,2"),
            "binned": bench.tpose(source, target, "--bin", "0=2,1=2,2=2"),
        }
        times = bench.race(3, target, commands)
        expected = _halved(np.array(np.load(source, mmap_mode="r")[:8]))
        is_known = ~np.isnan(expected)  # random bits include NaN, which tpose passes over
        if not np.array_equal(np.load(target, mmap_mode="r")[:4][is_known], expected[is_known]):
            raise AssertionError(f"the bins of {dtype} are wrong")
        for name, usage in times.items():
            bench.row(f"{shape} of {dtype}, binned by 2", name, **usage._asdict())
        ratio = times["binned"].seconds / times["permuted"].seconds
        bench.goal(f"bins of {dtype}: time over a plain permutation", ratio, most=1)
        remove(source)
    remove(target)


def _projections(bench: Bench) -> None:
    shape, target = (32 if bench.quick else 128, 2048, 2000), bench.folder / "out.npy"
    source = random_npy(bench.folder / "in.npy", shape, "u2")
    for axis in range(3):
        commands = {
            "NumPy": python(_PROJECTION.format(axis=axis), source, target),
            "tpose": bench.tpose(source, target, "--bin", f"{axis}=-1", "--reduce", "max"),
        }
        times = bench.race(3, target, commands)
        check_view(np.load(source, mmap_mode="r").max(axis), target)
        for name, usage in times.items():
            bench.row(f"{shape} of u2, maximum along axis {axis}", name, **usage._asdict())
        if not bench.quick:  # a small job is mostly start-up
            ratio = times["tpose"].seconds / times["NumPy"].seconds
            bench.goal(f"projection along axis {axis}: time over NumPy", ratio, most=1)
    remove(source)
    remove(target)


def _levels(bench: Bench) -> None:
    source, target = bench.folder / "in.npy", bench.folder / "out.ome.zarr"
    rng, waves = np.random.default_rng(0), np.sin(np.arange(1024) / 50)
    volume = rng.integers(0, 64, (64 if bench.quick else 256, 1024, 1024), "u2")
    volume += (1000 + 500 * np.outer(waves, waves)).astype("u2")
    np.save(source, volume)
    expected = _halved(_halved(_halved(volume[:16])))
    del volume
    job = bench.tpose(source, target, "-a", "ZYX:ZYX", "--compress", "zstd:1")
    times = bench.race(3, target, {"one level": job, "four levels": [*job, "--levels", "4"]})
    if not np.array_equal(np.asarray(zarr.open_array(target / "3")[:2]), expected):
        raise AssertionError("the last level is wrong")
    for name, usage in times.items():
        bench.row("a volume to OME-Zarr, zstd 1", name, **usage._asdict())
    ratio = times["four levels"].seconds / times["one level"].seconds
    bench.goal("four levels: time over one level", ratio, most=1.3)
    remove(source)
    remove(target)
