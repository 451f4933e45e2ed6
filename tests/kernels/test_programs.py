"""The list of compiled programs, and the machine code that a wheel ships."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from benchmarks.first_job import install_wheel
from tests.support import ROOT, assert_same, random_array
from tpose.kernels.cpu import targets
from tpose.kernels.programs import PROGRAMS

KERNELS = ROOT / "tpose/kernels"


def path_of(module):
    return KERNELS / f"{module.replace('.', '/')}.py"


def imported_by(module):
    for node in ast.walk(ast.parse(path_of(module).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tpose.kernels."):
            base = node.module.removeprefix("tpose.kernels.")
            names = base, *(f"{base}.{alias.name}" for alias in node.names)
            yield from (name for name in names if path_of(name).exists())


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_lists_the_modules_that_it_is_made_of(program):
    """A change to one that is not listed would leave old machine code in use."""
    listed = set(program.sources)
    # The driver takes only the type of a mover from that module.
    used = {name for module in listed - {"cpu.movers"} for name in imported_by(module)}
    assert used and used <= listed


def test_code_for_a_class_runs_only_on_processors_that_have_all_its_features():
    *better, plain = targets.classes().values()
    assert targets.Target("unknown", "").runs(plain)
    for each in better:
        assert targets.Target("some", f"{each.features},+more").runs(each)
        assert not targets.Target("some", each.features.replace("+fma", "-fma")).runs(each)


_JOB = """
import json, llvmlite, sys, tpose
llvmlite.__version__ += sys.argv[2]
seen = []
tpose.convert("in.npy", sys.argv[1], progress=lambda progress: seen.append(progress.stage))
print(json.dumps([tpose.__file__, "compiling" in seen]))
"""


@pytest.mark.long
def test_a_wheel_compiles_no_program_unless_llvmlite_differs(tmp_path):
    site = install_wheel(tmp_path / "wheel")
    assert len(list(site.glob("tpose/kernels/machine_code/*.o"))) == len(PROGRAMS) * len(
        targets.classes()
    )
    np.save("in.npy", array := random_array((1500, 1500), "u4"))

    def compiles(target, *, llvmlite="", **settings):
        cache = Path(f"cache-{target}").absolute()
        settings |= {"PYTHONPATH": str(site), "TPOSE_CACHE_DIR": str(cache)}
        command = [sys.executable, "-c", _JOB, target, llvmlite]
        home, said = json.loads(subprocess.check_output(command, env={**os.environ, **settings}))
        assert Path(home).is_relative_to(site)
        assert said == any(list(cache.glob(f"*/{name}-*")) for name in PROGRAMS)
        assert_same(np.load(target) if ".npy" in target else zarr.open(target)[...], array.T)
        return said

    for name, each in targets.classes().items():
        if targets.host().runs(each):
            processor = {"NUMBA_CPU_NAME": each.name, "NUMBA_CPU_FEATURES": each.features}
            assert not compiles(f"{name}.zarr", **processor)
    assert not compiles("host.npy")
    assert compiles("other.npy", llvmlite=".1")
