"""TIFF stacks of 1 GB, against the same job on `.npy` and against loops over tifffile."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tifffile
import zarr

from benchmarks.harness import Bench, measure, python, random_npy, remove

SHAPE = (512, 1024, 1024)
_MEMMAP_LOOP = """
import sys, tifffile
turned = tifffile.memmap(sys.argv[1], mode="r").transpose([int(n) for n in sys.argv[3].split(",")])
out = tifffile.memmap(sys.argv[2], shape=turned.shape, dtype=turned.dtype, photometric="minisblack")
for number, plane in enumerate(turned):
    out[number] = plane
"""
_STACKING_LOOP = """
import glob, sys, tifffile, zarr
paths = sorted(glob.glob(sys.argv[1]))
first = tifffile.imread(paths[0])
layout = {"shape": (len(paths), *first.shape), "chunks": (1, *first.shape)}
out = zarr.create_array(sys.argv[2], **layout, dtype=first.dtype, compressors=None)
for number, path in enumerate(paths):
    out[number] = tifffile.imread(path)
"""
_CAP = ("--memory", "256M")


def run(bench: Bench) -> None:
    """Whole processes with a warm cache. Every contender's best turn counts."""
    array = random_npy(bench.folder / "in.npy", (bench.scaled(SHAPE[0]), *SHAPE[1:]), "u2")
    values, stack = np.load(array, mmap_mode="r"), bench.folder / "in.tif"
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(stack, values, imagej=True, resolution=(2, 2), metadata=metadata)
    for axes in ((1, 0, 2), (2, 0, 1)):
        _reslice(bench, array, stack, axes)
    remove(stack)
    _stack_planes(bench, values)


def _reslice(bench: Bench, array: Path, stack: Path, axes: tuple[int, ...]) -> None:
    target, order = bench.folder / "out.tif", ",".join(map(str, axes))
    commands = {
        "numpy": python("import numpy"),
        "tifffile": python("import tifffile"),
        "npy": bench.tpose(array, target, "--axes", order, "--format", "npy"),
        "loop": python(_MEMMAP_LOOP, stack, target, order),
        "tpose": bench.tpose(stack, target, "--axes", order),
    }
    times = bench.race(3, target, commands)
    found, expected = tifffile.memmap(target, mode="r"), np.load(array, mmap_mode="r")
    if not np.array_equal(found[::97], expected.transpose(axes)[::97]):
        raise AssertionError(f"{target} is wrong")
    del found
    remove(target)
    capped = measure(bench.tpose(stack, target, "--axes", order, *_CAP))
    remove(target)
    seconds = {who: usage.seconds for who, usage in times.items()}
    name = f"reslice {order}"
    figures = {f"{who}_s": time for who, time in seconds.items()}
    bench.row("TIFF", name, **figures, capped_s=capped.seconds, capped_mib=capped.peak_mib)
    own = seconds["tpose"] - max(0, seconds["tifffile"] - seconds["numpy"])
    bench.goal(f"{name}: time over .npy, tifffile's import aside", own / seconds["npy"], most=1.25)
    bench.goal(f"{name}: speed over a memmap loop", seconds["loop"] / seconds["tpose"], least=2)
    bench.goal(f"{name}: peak MiB under --memory 256M", capped.peak_mib, most=256)


def _stack_planes(bench: Bench, values: np.ndarray) -> None:
    planes, folder = values.reshape(-1, 512, 512), bench.folder / "slices"
    folder.mkdir()
    for number, plane in enumerate(planes):
        tifffile.imwrite(folder / f"{number:04}.tif", plane)
    sources, target = folder / "*.tif", bench.folder / "volume.ome.zarr"
    sizes = ("--axes", "ZYX:ZYX", "--spacing", "z=2um,y=0.5um,x=0.5um", "--compress", "none")
    commands = {
        "loop": python(_STACKING_LOOP, sources, target),
        "tpose": bench.tpose("--stack", "-o", target, sources, *sizes, *_CAP),
    }
    times = bench.race(3, target, commands)
    if not np.array_equal(zarr.open_array(target / "0")[::97], planes[::97]):
        raise AssertionError(f"{target} is wrong")
    name = f"{len(planes)} planes to OME-Zarr"
    figures = {f"{who}_s": usage.seconds for who, usage in times.items()}
    bench.row("TIFF", name, **figures, capped_mib=times["tpose"].peak_mib)
    ratio = times["loop"].seconds / times["tpose"].seconds
    bench.goal(f"{name}: speed over tifffile and zarr-python", ratio, least=2)
    bench.goal(f"{name}: peak MiB under --memory 256M", times["tpose"].peak_mib, most=256)
