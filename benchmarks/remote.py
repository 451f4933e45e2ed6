"""Sources on a server that takes 30 ms to answer, reversed into `.npy`, against the peers."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import tensorstore

from benchmarks import slow_server
from benchmarks.harness import Bench, check_view, measure, python, remove
from benchmarks.small_chunks import smooth_volume

_TENSORSTORE = """
import sys, numpy as np, tensorstore as ts
array = ts.open({"driver": "zarr3", "kvstore": sys.argv[1] + "/"}).result()
np.save(sys.argv[2], array.T.read(order="C").result())
"""
_H5PY = """
import sys, fsspec, h5py, numpy as np
with fsspec.open(sys.argv[1]) as stream, h5py.File(stream) as file:
    np.save(sys.argv[2], np.ascontiguousarray(file["data"][...].T))
"""


def run(bench: Bench) -> None:
    """Each job is timed as a whole process."""
    values, folder = smooth_volume(256 if bench.quick else 512), bench.folder
    os.environ["no_proxy"] = "127.0.0.1"
    with _serving(folder) as url:
        for name, chunk, shard in [("Zarr in shards", 16, 128), ("Zarr, a file a chunk", 32, None)]:
            _save_zarr(folder / "in.zarr", values, chunk, shard)
            _race(bench, name, url, "in.zarr", values, ("TensorStore", _TENSORSTORE, 1.1))
        with h5py.File(folder / "in.h5", "w") as file:
            file.create_dataset("data", data=values, chunks=(32,) * 3, compression=1, shuffle=True)
        _race(bench, "HDF5, gzip 1", url, "in.h5", values, ("h5py over fsspec", _H5PY, 2))


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[str]:
    command = [sys.executable, str(slow_server.__file__), str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def _save_zarr(path: Path, values: Any, chunk: int, shard: int | None) -> None:
    codecs: list[Any] = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
    if shard:
        inside = {"chunk_shape": [chunk] * 3, "codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": inside}]
    grid = {"name": "regular", "configuration": {"chunk_shape": [shard or chunk] * 3}}
    metadata = {"shape": values.shape, "data_type": "int16", "chunk_grid": grid, "codecs": codecs}
    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "context": {"file_io_sync": False}}
    tensorstore.open(spec | {"metadata": metadata}, create=True).result().write(values).result()


def _race(
    bench: Bench, name: str, url: str, source: str, values: Any, rival: tuple[str, str, float]
) -> None:
    (peer, script, least), target = rival, bench.folder / "out.npy"
    commands = {
        peer: python(script, f"{url}/{source}", target),
        "tpose": bench.tpose(f"{url}/{source}", target, "-a", "reverse"),
    }
    seconds: dict[str, float] = {}
    for who, command in [*commands.items()] * (2 if bench.quick else 3):
        remove(target)
        usage = measure(command)
        seconds[who] = min(seconds.get(who, usage.seconds), usage.seconds)
        with urllib.request.urlopen(f"{url}/count") as answer:
            requests, nbytes = map(int, answer.read().split())
        bench.row(name, who, **usage._asdict(), requests=requests, fetched_mb=nbytes / 1e6)
    check_view(values.T, target)
    bench.goal(f"{name}: times as fast as {peer}", seconds[peer] / seconds["tpose"], least=least)
    remove(target)
    remove(bench.folder / source)
