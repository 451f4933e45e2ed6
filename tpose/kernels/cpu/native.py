"""Finds or makes the machine code of the programs and the movers, and loads it.

A wheel ships each program's code for a few classes of processor. Where none fits, as in an editable
install, a child process compiles the program, and its code is cached on disk like that of a mover.
Loading needs llvmlite alone, which imports several times as fast as numba.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tpose.core import machine
from tpose.core.errors import TposeError, os_errors
from tpose.kernels.cpu import code_cache, targets
from tpose.kernels.cpu.microtiles import Microtile
from tpose.kernels.programs import DRIVER, Program, digest, versioned_name

SHIPPED = Path(__file__).parents[1] / "machine_code"
"""The folder that the build of a wheel fills."""

# A change to any of these modules invalidates the cached code.
_GENERATORS = (
    "cpu.bin_fields",
    "cpu.bins",
    "cpu.cast_fields",
    "cpu.casts",
    "cpu.emit",
    "cpu.fields",
    "cpu.microtiles",
    "cpu.movers",
    "cpu.numbers",
    "cpu.shuffles",
    "cpu.targets",
)
_CHILD_SETTINGS = {"NUMBA_DISABLE_JIT": "0", "OPENBLAS_NUM_THREADS": "1"}
_COMPILER_ADDRESS_SPACE = 2 << 30  # with more, a limit is not why the compiler has failed
_lock = threading.Lock()
_loaded: dict[str, Any] = {}  # the engines, which own the memory of the loaded code

# A child that was forked in the middle of a compilation would wait for its end for ever.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def driver() -> Callable[[int, int, int, int, int, int], int]:
    """`driver.run_tiles`, which runs without the interpreter lock."""
    # ctypes converts an integer to a pointer in half the time that it takes for a `c_int64`.
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(entry(DRIVER, "run_tiles"))


@functools.cache
def watcher() -> Callable[[int, int], int]:
    """`driver.watch_board`, likewise."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(entry(DRIVER, "watch_board"))


@functools.cache
def relay() -> Callable[[int, int], int]:
    """`driver.run_relay`, likewise. `ctypes.get_errno` gives the reason for a failure."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3, use_errno=True)(entry(DRIVER, "run_relay"))


def entry(program: Program, symbol: str) -> int:
    """The address of one of a program's entries. The program is compiled first if need be."""

    def compiled() -> bytes:
        return compile_in_child(program, [targets.host()])[0]

    name = versioned_name(program)
    return _function(name, symbol, lambda: _shipped(program) or _kept(name, compiled))


def is_compiled(program: Program) -> bool:
    """Whether a program can be loaded without starting the compiler."""
    name = versioned_name(program)
    return name in _loaded or bool(_shipped(program) or _cached(name))


def mover(microtile: Microtile) -> int:
    """The address of a mover."""

    def assembly() -> str:
        from tpose.kernels.cpu import movers

        return movers.assembly(microtile)

    return generated(microtile.name, "move", assembly)


def generated(name: str, symbol: str, assembly: Callable[[], str]) -> int:
    """The address of a function that is generated as LLVM IR, by a module in `_GENERATORS`."""

    def compiled() -> bytes:
        return targets.machine_code(llvm.parse_assembly(assembly()), targets.host())

    return _function(name, symbol, lambda: _kept(name, compiled))


def compile_in_child(program: Program, wanted: Sequence[targets.Target]) -> list[bytes]:
    """A program's object file for each of these processors."""
    import subprocess
    import tempfile

    paths = os.pathsep.join([str(Path(__file__).parents[3]), *map(str, sys.path)])
    settings = {"PYTHONPATH": paths, "NUMBA_OPT": "3" if program.optimize_each else "0"}
    with os_errors("compile the CPU kernel"), tempfile.TemporaryDirectory() as folder:
        files = {os.path.join(folder, f"{number}.o"): each for number, each in enumerate(wanted)}
        outputs = [word for file, target in files.items() for word in (file, *target)]
        machine.release_libraries()  # the memory cap covers both processes
        child = subprocess.run(
            [sys.executable, "-P", "-m", "tpose.kernels.cpu.compiler", program.name, *outputs],
            env={**os.environ, **settings, **_CHILD_SETTINGS},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if child.returncode == 0:
            return [Path(file).read_bytes() for file in files]
    if (limit := machine.address_space_limit()) is not None and limit < _COMPILER_ADDRESS_SPACE:
        from tpose.core.environment import too_little_address_space

        raise too_little_address_space(limit)
    reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TposeError(
        f"numba could not compile the CPU kernel: {reason or f'status {child.returncode}'}.",
        "Check that `python -c 'import numba'` works in this environment.",
    )


def shipped_path(program: Program, processor_class: str) -> Path:
    """Where a wheel has a program's code for this system and this llvmlite, if it has any."""
    system = f"llvmlite{llvmlite.__version__}-{sys.platform}-{targets.architecture()}"
    return SHIPPED / f"{versioned_name(program)}-{system}-{processor_class}.o"


def _shipped(program: Program) -> bytes | None:
    best = next(name for name, each in targets.classes().items() if targets.host().runs(each))
    try:
        return shipped_path(program, best).read_bytes()
    except OSError:
        return None


def _function(name: str, symbol: str, code: Callable[[], bytes]) -> int:
    with _lock:
        if name not in _loaded:
            file, generator = code(), targets.target_machine(targets.host())
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), generator)
            engine.add_object_file(llvm.ObjectFileRef.from_data(file))
            engine.finalize_object()
            _loaded[name] = engine
        return int(_loaded[name].get_function_address(symbol))


def _kept(name: str, compiled: Callable[[], bytes]) -> bytes:
    """The code from the cache, where it is put if it has to be compiled."""
    if (code := _cached(name)) is None:
        code = compiled()
        if folder := _folder():
            code_cache.store(folder / f"{name}.o", code)
    return code


@functools.cache
def _folder() -> Path | None:
    # llvmlite's version stands for numba's too: each numba release needs its own llvmlite.
    system = llvmlite.__version__, llvm.get_process_triple(), targets.host()
    return code_cache.folder(digest(repr(system), _GENERATORS))


def _cached(name: str) -> bytes | None:
    folder = _folder()
    return code_cache.read(folder / f"{name}.o") if folder else None
