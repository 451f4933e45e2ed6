"""Runs the chosen benchmarks, prints their goals, and saves every figure as JSON."""

from __future__ import annotations

import argparse
import compileall
import importlib
import json
import tempfile
import time
from pathlib import Path

import tpose
from benchmarks.harness import Bench, processor
from tpose.core import machine

SUITES = (
    "kernels",
    "small_arrays",
    "first_job",
    "npy_files",
    "rearrange",
    "reorganise",
    "large",
    "chunked",
    "small_chunks",
    "compressed",
    "pairs",
    "daily",
    "long_joins",
    "append",
    "many",
    "weights",
    "values",
    "tiff",
    "volumes",
    "long_jobs",
    "remote",
)
RESULTS = Path(__file__).parent / "results"


def main() -> None:
    """Parse the arguments and run."""
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="fewer runs, on an eighth of the data")
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--folder", help="where the files go; about 6 GB are needed")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    compileall.compile_dir(Path(tpose.__file__).parent, quiet=1)  # as an installation does
    RESULTS.mkdir(exist_ok=True)
    if arguments.quick:
        print("Most cases get an eighth of their data; titles and goals are those of a full run.")
    for suite in arguments.suites or SUITES:
        _run(suite, arguments.folder, arguments.threads, arguments.quick)


def _run(suite: str, parent: str | None, threads: int, quick: bool) -> None:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        bench = Bench(Path(folder), threads, quick)
        bench.row("machine", processor(), threads=bench.threads)
        importlib.import_module(f"benchmarks.{suite}").run(bench)
    print(f"\n{suite}, in {time.perf_counter() - start:.0f} s: goals")
    for goal in bench.results.get("goals", []):
        verdict = "met" if goal["met"] else "MISSED"
        print(f"  {goal['name']:72} {goal['value']:8.3g}  {goal['goal']:8} {verdict}", flush=True)
    (RESULTS / f"{suite}{'-quick' * quick}.json").write_text(json.dumps(bench.results, indent=1))


if __name__ == "__main__":
    main()
