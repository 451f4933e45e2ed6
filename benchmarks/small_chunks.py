"""A volume in chunks of 8 to 64 KiB, reversed: against the peers, on two threads, and the lock."""

from __future__ import annotations

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore

import tpose
from benchmarks.harness import Bench, Command, python, remove, stored_size
from benchmarks.lock_share import lock_share, projected, writing_seconds

_TENSORSTORE = """
import json, sys, tensorstore as ts
old, new = map(json.loads, sys.argv[1:])
ts.open(new, create=True).result().write(ts.open(old).result().read().result().T).result()
"""
_H5PY = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1]) as file:
    np.save(sys.argv[2], np.ascontiguousarray(file["data"][...].T))
"""
_H5PY_TO_HDF5 = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1]) as old, h5py.File(sys.argv[2], "w") as new:
    values, chunks = np.ascontiguousarray(old["data"][...].T), old["data"].chunks[::-1]
    new.create_dataset("data", data=values, chunks=chunks, compression=1, shuffle=True)
"""


@dataclass(frozen=True)
class _Job:
    name: str
    source: Path
    target: Path
    options: dict[str, str]
    peer: str
    peer_command: Command
    least: float | None = None  # the goal, in times the peer's speed


def run(bench: Bench) -> None:
    """Each job is timed as a whole process, and then within this one, where start-up is over."""
    values = smooth_volume(256 if bench.quick else 512)
    _check_the_meter(bench)
    makers = [
        lambda: _zarr_job(bench, values, 16, 128, least=1.5),
        lambda: _zarr_job(bench, values, 32, 128, least=1.5),
        lambda: _zarr_job(bench, values, 32, None),
        lambda: _hdf5_job(bench, values.reshape(-1, 1024, 1024), (1, 4, 1024), ".npy", least=2.5),
        lambda: _hdf5_job(bench, values, (32, 32, 32), ".npy", least=2.5),
        lambda: _hdf5_job(bench, values, (16, 16, 16), ".h5"),
    ]
    for make in makers:
        job = make()
        _against_peer(bench, job, values)
        _on_threads(bench, job)
        remove(job.source)


def smooth_volume(side: int) -> Any:
    """Smooth, with five bits of noise, so that it compresses to about half."""
    rng, axis = np.random.default_rng(0), np.linspace(0, 6, side, dtype="f4")
    planes = (
        1000 + 500 * np.sin(z + axis[:, None]) * np.cos(axis) + rng.integers(0, 32, (side, side))
        for z in axis
    )
    return np.array([plane.astype("i2") for plane in planes])


def _spec(path: Path, **more: Any) -> dict[str, Any]:
    store = {"driver": "file", "path": str(path)}
    return {"driver": "zarr3", "kvstore": store, "context": {"file_io_sync": False}, **more}


def _zarr_job(
    bench: Bench, values: Any, chunk: int, shard: int | None, least: float | None = None
) -> _Job:
    source, target = bench.folder / "in.zarr", bench.folder / "out.zarr"
    codecs: list[Any] = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
    name, options = f"Zarr, zstd 1, {chunk}³ chunks", {"chunks": f"{chunk},{chunk},{chunk}"}
    if shard:
        index = [{"name": "bytes"}, {"name": "crc32c"}]
        inside = {"chunk_shape": [chunk] * 3, "codecs": codecs, "index_codecs": index}
        codecs = [{"name": "sharding_indexed", "configuration": inside}]
        name, options["shards"] = f"{name} in {shard}³ shards", f"{shard},{shard},{shard}"
    grid = {"name": "regular", "configuration": {"chunk_shape": [shard or chunk] * 3}}
    metadata = {"shape": values.shape, "data_type": "int16", "chunk_grid": grid, "codecs": codecs}
    tensorstore.open(_spec(source, metadata=metadata), create=True).result().write(values).result()
    specs = json.dumps(_spec(source)), json.dumps(_spec(target, metadata=metadata))
    return _Job(name, source, target, options, "TensorStore", python(_TENSORSTORE, *specs), least)


def _hdf5_job(
    bench: Bench, values: Any, chunks: tuple[int, ...], suffix: str, least: float | None = None
) -> _Job:
    source, target = bench.folder / "in.h5", bench.folder / f"out{suffix}"
    with h5py.File(source, "w") as file:
        file.create_dataset("data", data=values, chunks=chunks, compression=1, shuffle=True)
    script, options = (_H5PY, {}) if suffix == ".npy" else (_H5PY_TO_HDF5, {"chunks": "keep"})
    name = f"HDF5, gzip 1 + shuffle, chunks {chunks}, to {suffix}"
    return _Job(name, source, target, options, "h5py", python(script, source, target), least)


def _against_peer(bench: Bench, job: _Job, values: Any) -> None:
    flags = [f"--{name}={value}" for name, value in job.options.items()]
    ours = bench.tpose(job.source, job.target, "-a", "reverse", *flags)
    usages = bench.race(3, job.target, {job.peer: job.peer_command, "tpose": ours})
    found = _load(job.target).T
    if not np.array_equal(found, values.reshape(found.shape)):
        raise AssertionError(f"{job.target} is wrong")
    for name, usage in usages.items():
        bench.row(job.name, name, **usage._asdict())
    ratio = usages[job.peer].seconds / usages["tpose"].seconds
    bench.row(job.name, "result", output_mb=stored_size(job.target) / 1e6, times_peer=ratio)
    if job.least:
        bench.goal(f"{job.name}: times as fast as {job.peer}", ratio, least=job.least)


def _load(path: Path) -> Any:
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["data"][...]
    if path.suffix == ".npy":
        return np.load(path)
    return tensorstore.open(_spec(path)).result().read().result()


def _on_threads(bench: Bench, job: _Job) -> None:
    def seconds(threads: int) -> float:
        remove(job.target)
        start = time.perf_counter()
        tpose.convert(job.source, job.target, "reverse", threads=threads, **job.options)
        return time.perf_counter() - start

    def fresh_target() -> None:
        target = job.target.with_stem(f"sampled-{time.perf_counter_ns()}")
        tpose.convert(job.source, target, "reverse", threads=1, **job.options)

    turns = [(seconds(1), seconds(2)) for _ in bench.turns(3)]
    one, two = map(min, zip(*turns, strict=True))
    share = lock_share(fresh_target, 200 if bench.quick else 2000)
    writing = 0.0  # the files of a store each have a lock of their own
    if job.target.is_file():
        writing = writing_seconds(fresh_target, bench.folder / "probe") / one
    for path in [job.target, *bench.folder.glob("sampled-*")]:
        remove(path)
    bench.row(job.name, "without start-up", one_thread=one, two_threads=two)
    bench.row(job.name, "serial shares", interpreter_lock=share, file_lock=writing)
    speeds = {f"{cores}_cores": projected(share + writing, cores) for cores in (16, 64)}
    bench.row(job.name, "projected speed over one thread", **speeds)
    if job.least:
        bench.goal(f"{job.name}: two threads over one", one / two, least=1.7)
        bench.goal(f"{job.name}: share with the lock held", share, most=0.05)


def _check_the_meter(bench: Bench) -> None:
    """On another thread, as a job's work is: a Python loop holds the lock, and hashing does not."""
    data = bytes(1 << 24)
    controls = {"a Python loop": lambda: sum(range(10**6)), "hashing": lambda: hashlib.sha1(data)}
    with ThreadPoolExecutor(1) as pool:
        for name, work in controls.items():
            share = lock_share(lambda work=work: pool.submit(work).result(), 100)
            bench.row("controls of the lock's share", name, lock_share=share)
