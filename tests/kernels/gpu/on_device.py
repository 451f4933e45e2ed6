"""Everything that needs a GPU, in one command that installs nothing and ends within ten minutes.

    python3 -m tests.kernels.gpu.on_device [--results FOLDER] [STEP ...]

The most telling steps come first. A step that fails or runs out of time does not stop the others.
The folder gets `log.txt`, `summary.json` and the benchmark's figures, all written as they come.
If time runs out, a second run of the same code goes on with the steps that are left.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
TESTS = "tests/kernels/gpu"
PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
UNFINISHED = "unfinished: no time was left; run the same command again to go on"
SANITIZER_REFUSES = b"Device not supported"  # as under gVisor

# Proves that CuPy, the driver and the compiler work, and records what they are.
FIRST_KERNEL = """
import platform, numpy, tpose
from tpose.kernels.gpu.device import import_cupy, open_gpu
try:
    print("Python", platform.python_version(), "NumPy", numpy.__version__)
    print("CuPy", import_cupy().__version__)
    runtime = open_gpu(0).runtime
    print(runtime.getDeviceCount(), "x", runtime.getDeviceProperties(0)["name"].decode())
    print("CUDA driver", runtime.driverGetVersion(), "runtime", runtime.runtimeGetVersion())
    print(tpose.transpose(numpy.arange(6).reshape(2, 3), device="gpu").tolist())
except tpose.TposeError as error:
    raise SystemExit(error)
"""


class Step(NamedTuple):
    name: str
    seconds: int  # the most that it may take
    command: list | None  # None if a tool is missing


def plan(results, sanitizer, benchmark_options):
    def tests(*modules):
        return [*PYTEST, *(f"{TESTS}/test_gpu_{module}.py" for module in modules)]

    def sanitized(tool, *chosen):
        # CuPy probes for device attributes with calls that fail, so API errors are not counted.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        return [sanitizer, *options, *tests("contract"), *chosen] if sanitizer else None

    def benchmark(*suites):
        saved = results / f"{suites[-1]}.json"
        return [
            sys.executable,
            "-m",
            "benchmarks.gpu",
            *suites,
            "--save",
            saved,
            *benchmark_options,
        ]

    elsewhere = [f"--ignore={TESTS}/test_gpu_{module}.py" for module in ("contract", "large")]
    return [
        Step("device", 60, [sys.executable, "-c", FIRST_KERNEL]),
        Step("contract", 90, tests("contract")),
        Step("tests", 120, [*PYTEST, TESTS, *elsewhere]),
        Step("speed", 180, benchmark("host", "kernels")),
        Step("memcheck", 90, sanitized("memcheck", "-k", "not family")),
        Step("racecheck", 60, sanitized("racecheck", "-k", "every_variant")),
        Step("synccheck", 45, sanitized("synccheck", "-k", "every_variant")),
        Step("large", 90, tests("large")),
        Step("files", 90, benchmark("files")),
    ]


def run(command, seconds, log):
    """Run a command, copying its output to ours and to the log. Gives the outcome in a word."""
    environment = {
        **os.environ,
        "TPOSE_TEST_GPU": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else is installed has no say
    }
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that its children can be ended with it
    )

    def copy_output():
        with process.stdout:
            while data := process.stdout.read1():
                for file in (log, sys.stdout.buffer):
                    file.write(data)
                    file.flush()

    copying = threading.Thread(target=copy_output)
    copying.start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        copying.join()


def code_digest():
    """Changes with any file that the steps run."""
    folders = ("tpose", TESTS, "benchmarks")
    paths = sorted(path for each in folders for path in (ROOT / each).rglob("*.*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".cu"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def earlier_steps(steps, results, code):
    """The steps that an unfinished run of this code has ended. After a finished run, none."""
    path = results / "summary.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    found = saved.get("steps", {}) if saved.get("code") == code else {}
    ended = {name: each for name, each in found.items() if each["outcome"] != UNFINISHED}
    had_no_device = "device" in ended and ended["device"]["outcome"] != "passed"
    return {} if had_no_device or all(step.name in ended for step in steps) else ended


def outcome_of(step, seconds, log):
    """Run a step for its own time, or for the `seconds` that are left if those are fewer."""
    if step.command is None:
        return "skipped: compute-sanitizer is missing; it comes with the CUDA toolkit"
    if seconds <= 0:
        return UNFINISHED
    start = log.tell()
    outcome = run(step.command, min(step.seconds, seconds), log)
    if outcome != "passed" and SANITIZER_REFUSES in Path(log.name).read_bytes()[start:]:
        return "skipped: compute-sanitizer does not support this device"
    return UNFINISHED if outcome == "out of time" and seconds < step.seconds else outcome


def run_all(steps, results, seconds, code):
    """Gives whether every step has passed or was skipped, in this run or the one before."""
    deadline, summary = time.monotonic() + seconds, earlier_steps(steps, results, code)
    results.mkdir(parents=True, exist_ok=True)
    with (results / "log.txt").open("ab" if summary else "wb", buffering=0) as log:
        for step in [each for each in steps if each.name not in summary]:
            start, heading = time.monotonic(), f"\n=== {step.name} ===\n"
            print(heading, end="", flush=True)
            log.write(heading.encode())
            outcome = outcome_of(step, deadline - start, log)
            summary[step.name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
            saved = json.dumps({"code": code, "steps": summary}, indent=1)
            (results / "summary.json").write_text(saved)
            if step.name == "device" and outcome != "passed":
                break  # every other step would fail in the same way
    print(f"\nSaved in {results}")
    for name, found in summary.items():
        print(f"  {name:10} {found['seconds']:6.1f} s  {found['outcome']}")
    return all(found["outcome"].startswith(("passed", "skipped")) for found in summary.values())


def main():
    toolkit = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/local/cuda/bin"
    parser = argparse.ArgumentParser("python3 -m tests.kernels.gpu.on_device")
    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/gpu")
    parser.add_argument("--seconds", type=float, default=570, help="for all steps together")
    parser.add_argument("--sanitizer", default=shutil.which("compute-sanitizer", path=toolkit))
    parser.add_argument("--small", action="store_true", help="benchmark a few tiny arrays only")
    arguments = parser.parse_args()
    results = arguments.results.resolve()
    steps = plan(results, arguments.sanitizer, ["--quick", "--mib", "0.125"] * arguments.small)
    names = [step.name for step in steps]
    if unknown := set(arguments.steps) - set(names):
        parser.error(f"there is no step {unknown.pop()}; choose from {', '.join(names)}")
    chosen = [step for step in steps if step.name in (arguments.steps or names)]
    sys.exit(0 if run_all(chosen, results, arguments.seconds, code_digest()) else 1)


if __name__ == "__main__":
    main()
