"""Compiles every program into the package. The build of a wheel runs this module on its copy."""

from __future__ import annotations

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from tpose.core import machine
from tpose.kernels.cpu import native, targets
from tpose.kernels.programs import PROGRAMS, Program


def _build(program: Program) -> None:
    classes = targets.classes()
    codes = native.compile_in_child(program, list(classes.values()))
    for name, code in zip(classes, codes, strict=True):
        native.shipped_path(program, name).write_bytes(code)


if __name__ == "__main__":
    # numba's own output must hold nothing that is particular to the processor that builds.
    os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    shutil.rmtree(native.SHIPPED, ignore_errors=True)
    native.SHIPPED.mkdir()
    with ThreadPoolExecutor(machine.cores()) as pool:
        list(pool.map(_build, PROGRAMS.values()))
