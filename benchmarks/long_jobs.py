"""What `--resume` costs and saves, a local Dask cluster, and the plan for 100 TB."""

from __future__ import annotations

import json
import os
import subprocess
import threading
import time
import tracemalloc

import psutil
import zarr
from distributed import Client, LocalCluster

import tpose
from benchmarks import records
from benchmarks.chunked import DASK
from benchmarks.harness import Bench, check_npy, random_npy, remove


def run(bench: Bench) -> None:
    """Run this module's benchmarks, one after another."""
    _resume(bench)
    _cluster(bench)
    _hundred_terabytes(bench)


def _resume(bench: Bench) -> None:
    source = random_npy(bench.folder / "in.npy", (bench.scaled(14336), 3, 224, 224), "u1")
    target = bench.folder / "out.npy"
    command = [str(word) for word in bench.tpose(source, target, "-a", "0,2,3,1", "-m", "256M")]
    synced = ["sh", "-c", '"$@" && sync', "sh", *command]
    times = bench.race(3, target, {"synced": synced, "resume": [*command, "--resume"]})
    ratio = times["resume"].seconds / times["synced"].seconds
    remove(target)
    with subprocess.Popen([*command, "--resume"]) as child:
        process, size = psutil.Process(child.pid), source.stat().st_size
        while (written := process.io_counters().write_chars) < size / 2:
            time.sleep(0.002)
        child.kill()
    report = json.loads(subprocess.check_output([*command, "--resume", "--json"]))
    check_npy(source, target, (0, 2, 3, 1))
    again = 1 - report["resumed"] / report["nbytes"]
    seconds = {f"{who}_s": usage.seconds for who, usage in times.items()}
    bench.row("resume", "2 GB of images", **seconds, killed_at=written / size, moved_again=again)
    bench.goal("--resume: time over a run that syncs its result", ratio, most=1.15)
    bench.goal("--resume: share moved after a kill at the half", again, most=0.6)
    remove(source)
    remove(target)


def _cluster(bench: Bench) -> None:
    """Each contender gets fresh workers, which have done their imports."""
    steps = bench.scaled(1460)
    source, target = records.as_zarr(bench.folder / "in.zarr", steps), bench.folder / "out.zarr"
    names = {"source": str(source), "target": str(target), "chunks": (16, 16, steps)}
    jobs = {
        "Dask": lambda _: exec(DASK, names),
        "tpose": lambda client: tpose.convert(
            source, target, "1,2,0", chunks=names["chunks"], scheduler=client, memory="256M"
        ),
    }
    found = {}
    for name, job in jobs.items():
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=bench.threads, **options) as cluster, Client(cluster) as client:
            client.run(exec, "import zarr, dask.array, tpose.executors.worker")
            workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
            peak, done, seconds = [0], threading.Event(), []
            sampler = threading.Thread(target=_sample, args=(workers, peak, done))
            sampler.start()
            for _ in range(2):
                remove(target)
                start = time.perf_counter()
                job(client)
                seconds.append(time.perf_counter() - start)
            done.set()
            sampler.join()
        records.check(str(target), steps)
        found[name] = min(seconds), peak[0] / 2**20
        bench.row("local cluster", name, seconds=found[name][0], workers_peak_mib=found[name][1])
    bench.goal(
        "cluster: times as fast as Dask's rechunk", found["Dask"][0] / found["tpose"][0], least=2
    )
    bench.goal("cluster: share of Dask's memory", found["tpose"][1] / found["Dask"][1], most=1)


def _sample(workers: list[psutil.Process], peak: list[int], done: threading.Event) -> None:
    while not done.wait(0.02):
        peak[0] = max(peak[0], sum(worker.memory_info().rss for worker in workers))


def _hundred_terabytes(bench: Bench) -> None:
    source, target = bench.folder / "huge.zarr", bench.folder / "series.zarr"
    zarr.create_array(source, shape=(964_500, 3600, 7200), chunks=(1, 1800, 1800), dtype="f4")
    start = time.perf_counter()
    plan = tpose.plan(source, target, "1,2,0", chunks="8,8,96450", memory="16G")
    seconds = time.perf_counter() - start
    tracemalloc.start()
    tpose.plan(source, target, "1,2,0", chunks="8,8,96450", memory="15G")
    extra = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(plan)
    bench.goal("100 TB: seconds to plan", seconds, most=1)
    bench.goal("100 TB: MB to plan", extra, most=100)
