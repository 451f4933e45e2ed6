"""Maps to time series in compressed HDF5, netCDF and Zarr, against the usual tools."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks import records
from benchmarks.harness import Bench, Command, Usage, measure, python, remove, stored_size
from tpose.core.access import Workspace
from tpose.kernels import host_copy
from tpose.storage import codecs

_STEPS = 1460
_REPEATS = 4  # of the long record, whose source, scratch and target take 4 GB together
_HEAD = "import sys, numpy as np; source, target = sys.argv[1:]; chunks = (16, 16, {})\n"
_H5PY = """
import h5py
with h5py.File(source) as old, h5py.File(target, "w") as new:
    values = np.ascontiguousarray(old["tas"][...].transpose(1, 2, 0))
    new.create_dataset("tas", data=values, chunks=chunks, compression=4, shuffle=True)
"""
_XARRAY = """
import xarray
stored = {"tas": {"chunksizes": chunks, "zlib": True, "complevel": 4, "shuffle": True}}
xarray.open_dataset(source).transpose("lat", "lon", "time").to_netcdf(target, encoding=stored)
"""
_NEW_ZARR = """
import zarr
new = zarr.create_array(
    target, shape=(181, 360, chunks[2]), chunks=chunks, dtype="f4",
    compressors=zarr.codecs.ZstdCodec(level=3),
)
"""
_ZARRS = f"""
import zarr
zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
{_NEW_ZARR}
new[...] = np.ascontiguousarray(zarr.open_array(source)[...].transpose(1, 2, 0))
"""
DASK = f"""
import dask.array
{_NEW_ZARR}
dask.array.from_zarr(source).transpose(1, 2, 0).rechunk(chunks).store(new, lock=False)
"""
_TENSORSTORE = """
import tensorstore as ts
def spec(path, **more):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": path},
            "context": {"file_io_sync": False}, **more}
old = ts.open(spec(source)).result()
metadata = {"shape": [181, 360, chunks[2]], "data_type": "float32",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "codecs": [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 3}}]}
new = ts.open(spec(target, metadata=metadata), create=True).result()
new.write(old.read().result().transpose(1, 2, 0)).result()
"""


def script(bench: Bench, code: str, source: Path, target: Path) -> Command:
    """The command line that runs a peer's script."""
    return python(_HEAD.format(bench.scaled(_STEPS)) + code, source, target)


def run(bench: Bench) -> None:
    """Time tpose and its peers as whole processes, with the same chunks and codec."""
    _hdf5(bench, steps := bench.scaled(_STEPS))
    bench.clear()
    seconds = _zarr(bench, steps)
    bench.clear()
    if not bench.quick:
        _longer(bench, seconds)
        bench.clear()
    _many_chunks(bench)


def _compare(
    bench: Bench, table: str, target: Path, commands: dict[str, Command], floor: Callable[[], float]
) -> dict[str, float]:
    """Time the contenders and the codec floor in turn. tpose runs last, and its result is kept."""
    usages: dict[str, list[Usage]] = {name: [] for name in commands}
    floors, sizes = [], {}
    for _ in bench.turns(1 if bench.quick else 4):
        floors.append(floor())
        for name, command in commands.items():
            usages[name].append(bench.race(1, target, {name: command})[name])
            sizes[name] = stored_size(target)
    seconds = {"floor": min(floors)}
    for name, found in usages.items():
        seconds[name], peak = min(found)
        bench.row(table, name, seconds=seconds[name], peak_mib=peak, output_mb=sizes[name] / 1e6)
    bench.row("codecs and imports alone", table, seconds=seconds["floor"])
    least = min(size for name, size in sizes.items() if not name.startswith("tpose"))
    bench.goal(f"{table}: output size over the smallest peer's", sizes["tpose"] / least, most=1.03)
    return seconds


def _hdf5(bench: Bench, steps: int) -> None:
    source, target = records.as_netcdf(bench.folder / "in.nc", steps), bench.folder / "out.nc"
    commands = {
        "h5py": script(bench, _H5PY, source, target),
        "xarray": script(bench, _XARRAY, source, target),
    }
    if shutil.which("ncpdq"):
        cuts = [f"--cnk_dmn={cut}" for cut in ("lat,16", "lon,16", f"time,{steps}")]
        commands["ncpdq"] = ["ncpdq", "-4", "-L4", "-a", "lat,lon,time", *cuts, source, target]
    options = ["--axes", "lat,lon,time", "--chunks", f"16,16,{steps}"]
    commands["tpose, one array"] = bench.tpose(
        f"{source}:tas", target, "--format", "hdf5", *options
    )
    commands["tpose"] = bench.tpose(source, target, *options)
    floor = _codec_floor(bench, [codecs.Shuffle(4), codecs.Deflate(4, "zlib")], "h5py, deflate")
    times = _compare(bench, "gzip 4 + shuffle", target, commands, floor)
    records.check(f"{target}:tas", steps)
    for name, ours, peer in (("HDF5", "tpose, one array", "h5py"), ("netCDF", "tpose", "xarray")):
        best = min(times[peer], times.get("ncpdq", times[peer]))
        bench.goal(f"{name}: times as fast as ncpdq and {peer}", best / times[ours], least=2.5)
    bench.goal("HDF5: time over codecs plus imports", times["tpose"] / times["floor"], most=1.25)


def _zarr(bench: Bench, steps: int) -> float:
    source, target = records.as_zarr(bench.folder / "in.zarr", steps), bench.folder / "out.zarr"
    peers = {"TensorStore": _TENSORSTORE, "zarrs": _ZARRS, "Dask": DASK}
    commands = {name: script(bench, code, source, target) for name, code in peers.items()}
    commands["tpose"] = bench.tpose(source, target, "-a", "1,2,0", "--chunks", f"16,16,{steps}")
    floor = _codec_floor(bench, [codecs.Zstd(3)], "numcodecs")
    times = _compare(bench, "zstd 3", target, commands, floor)
    records.check(str(target), steps)
    best = min(times[name] for name in peers)
    bench.goal("Zarr: times as fast as the best peer", best / times["tpose"], least=1.6)
    bench.goal("Zarr: time over codecs plus imports", times["tpose"] / times["floor"], most=1.25)
    return times["tpose"]


def _codec_floor(bench: Bench, steps: list[codecs.Step], imports: str) -> Callable[[], float]:
    """Times decoding every source chunk and encoding every target chunk, plus the imports."""
    values = records.maps(0, bench.scaled(_STEPS))
    padded = np.pad(values.transpose(1, 2, 0), [(0, 11), (0, 8), (0, 0)])
    series = [
        padded[y : y + 16, x : x + 16].tobytes()
        for y in range(0, 181, 16)
        for x in range(0, 360, 16)
    ]
    stored = [bytes(codecs.encode(steps, each.tobytes(), Workspace(host_copy))) for each in values]

    def timed(function: Callable[[Any, Workspace], object], items: list[bytes]) -> float:
        def share(first: int) -> None:
            work = Workspace(host_copy)
            for item in items[first :: bench.threads]:
                function(item, work)

        start = time.perf_counter()
        with ThreadPoolExecutor(bench.threads) as pool:
            list(pool.map(share, range(bench.threads)))
        return time.perf_counter() - start

    def floor() -> float:
        decode = timed(lambda d, w: codecs.decode(steps, d, values[0].nbytes, w), stored)
        encode = timed(lambda d, w: codecs.encode(steps, d, w), series)
        return decode + encode + measure(python(f"import numpy, {imports}")).seconds

    return floor


def _longer(bench: Bench, short_seconds: float) -> None:
    source, target = (
        records.as_zarr(bench.folder / "long.zarr", _STEPS, _REPEATS),
        bench.folder / "out.zarr",
    )
    command = bench.tpose(source, target, "-a", "1,2,0", "--chunks", "16,16,-1", "-m", "256M")
    usage = bench.race(1, target, {"tpose": command})["tpose"]
    records.check(str(target), _STEPS, _REPEATS)
    bench.row(f"{_REPEATS} times as long, under a cap of 256M", "tpose", **usage._asdict())
    bench.goal("long record: peak MiB under a cap of 256M", usage.peak_mib, most=256)
    bench.goal(
        "long record: time per byte over the short one's",
        usage.seconds / _REPEATS / short_seconds,
        most=2,
    )


def _many_chunks(bench: Bench) -> None:
    source, target, per_chunk = bench.folder / "small.zarr", bench.folder / "out.zarr", []
    for rows in (10, 100) if bench.quick else (100, 1000):
        values = np.random.default_rng(0).integers(1, 99, (rows * 16, 1600), "i4")
        np.save(plain := bench.folder / "small.npy", values)
        remove(source)
        measure(bench.tpose(plain, source, "-a", "...", "--chunks", "16,16"))
        command = bench.tpose(source, target, "-a", "1,0", "--chunks", "keep")
        usage = bench.race(1, target, {"tpose": command})["tpose"]
        if not np.array_equal(zarr.open_array(target)[-99:, -99:], values.T[-99:, -99:]):
            raise AssertionError(f"{target} is wrong")
        bench.row("small chunks", f"{rows * 100:,}", **usage._asdict())
        per_chunk.append(usage.seconds / rows)
    bench.goal("ten times the chunks: time per chunk", per_chunk[1] / per_chunk[0], most=1.25)
