"""Many small files, and many small arrays in one file."""

from __future__ import annotations

import h5py
import numpy as np

from benchmarks.harness import Bench, check_npy, python

_LOOP = """
import os, sys, numpy as np
os.mkdir(sys.argv[1])
for path in sys.argv[2:]:
    values = np.ascontiguousarray(np.load(path).transpose(0, 2, 3, 1))
    np.save(os.path.join(sys.argv[1], os.path.basename(path)), values)
"""


def run(bench: Bench) -> None:
    """Each array is a batch of eight small pictures."""
    batch = np.random.default_rng(0).integers(0, 256, (8, 3, 32, 32), "u1")
    sources, target = [bench.folder / f"{n}.npy" for n in range(2000)], bench.folder / "out"
    for source in sources:
        np.save(source, batch)
    ours = bench.tpose("-t", target, *sources, "-a", "NCHW:NHWC")
    times = bench.race(5, target, {"numpy": python(_LOOP, target, *sources), "tpose": ours})
    check_npy(sources[-1], target / sources[-1].name, (0, 2, 3, 1))
    bench.row("many", "2,000 files", **{f"{who}_s": usage.seconds for who, usage in times.items()})
    ratio = times["tpose"].seconds / times["numpy"].seconds
    bench.goal("2,000 small files: time over a NumPy loop", ratio, most=1.5)

    source, target, per_array = bench.folder / "in.h5", bench.folder / "out.h5", []
    for count in map(bench.scaled, (1000, 4000)):
        with h5py.File(source, "w") as file:
            file.update({f"array{number}": batch for number in range(count)})
        command = bench.tpose(source, target, "-a", "0,2,3,1")
        usage = bench.race(2, target, {"tpose": command})["tpose"]
        with h5py.File(target) as file:
            if not np.array_equal(file[f"array{count - 1}"], batch.transpose(0, 2, 3, 1)):
                raise AssertionError(f"{target} is wrong")
        bench.row("many", f"{count:,} arrays in one HDF5 file", **usage._asdict())
        per_array.append(usage.seconds / count)
    bench.goal("four times the arrays: time per array", per_array[1] / per_array[0], most=1.25)
