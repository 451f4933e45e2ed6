"""The child process that compiles a program, which takes numba's memory with it when it ends.

`python -m compiler PROGRAM FILE CPU FEATURES` writes an object file for one processor, and the last
three arguments may be repeated. The memory cap covers this process together with its parent, so it
keeps itself small.
"""

from __future__ import annotations

import importlib
import sys
import threading
import time
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tpose.core import machine
from tpose.kernels.cpu.targets import Target, machine_code
from tpose.kernels.programs import PROGRAMS, Program


def _linked(program: Program) -> Any:
    """An LLVM module that exports the program's entries under their own names, and nothing else."""
    import numba

    linked = llvm.parse_assembly("")
    for entry in importlib.import_module(f"tpose.kernels.{program.module}").ENTRIES:
        signature = numba.int64(*[numba.int64] * entry.__code__.co_argcount)
        function = numba.cfunc(signature, error_model="numpy")(entry)
        module = llvm.parse_assembly(function.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if value.name == function.native_name:
                value.name = entry.__name__
            elif not value.is_declaration:
                value.linkage = "internal"
        linked.link_in(module)
    return linked


def _keep_releasing() -> None:
    """Each stage of a compilation uses other parts of LLVM, and all would stay resident."""
    while True:
        time.sleep(0.1)
        machine.release_libraries()


def _main(name: str, *outputs: str) -> None:
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would import it, for BLAS
    threading.Thread(target=_keep_releasing, daemon=True).start()
    program = PROGRAMS[name]
    module = _linked(program)
    for at in range(0, len(outputs), 3):
        path, *target = outputs[at : at + 3]
        code = machine_code(module.clone(), Target(*target), vectorize=program.vectorize)
        Path(path).write_bytes(code)


if __name__ == "__main__":
    _main(*sys.argv[1:])
