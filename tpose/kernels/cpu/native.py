"""Compiles the driver and the movers, keeps their machine code on disk, and loads it.

A warm start needs llvmlite's loader alone, which imports several times as fast as numba.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tpose.core import machine
from tpose.core.errors import TposeError, os_errors
from tpose.kernels.cpu import code_cache
from tpose.kernels.cpu.microtiles import Microtile

# A change to any of these modules invalidates the cached machine code.
_SOURCES = ("microtiles", "driver", "emit", "fields", "intrinsics", "movers", "native", "shuffles")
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
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(_in_driver("run_tiles"))


@functools.cache
def relay() -> Callable[[int, int], int]:
    """`driver.run_relay`, likewise. `ctypes.get_errno` gives the reason for a failure."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3, use_errno=True)(_in_driver("run_relay"))


def _in_driver(symbol: str) -> int:
    return _function("driver", symbol, lambda: _compile_in_child("tpose.kernels.cpu.driver"))


def program(module: str, sources: Iterable[Path], symbols: Iterable[str]) -> list[int]:
    """The addresses of functions of another numba program, compiled again if `sources` change.

    Like the driver, `python -m module FILE` must write the program's `machine_code` to FILE.
    """
    name = program_name(module, sources)
    return [_function(name, symbol, lambda: _compile_in_child(module)) for symbol in symbols]


def program_name(module: str, sources: Iterable[Path]) -> str:
    """The name of a `program` in the cache. The driver's is `driver`."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{module}-{digest[:16]}"


def is_compiled(name: str) -> bool:
    """Whether the code of this name can be had without starting the compiler."""
    return name in _loaded or _cached(name) is not None


def mover(microtile: Microtile) -> int:
    """The address of a mover."""

    def build() -> bytes:
        from tpose.kernels.cpu.movers import assembly

        return machine_code(llvm.parse_assembly(assembly(microtile)))

    return _function(microtile.name, "move", build)


def _compile_in_child(module: str) -> bytes:
    import subprocess
    import tempfile

    paths = [str(Path(__file__).parents[3]), *map(str, sys.path)]
    with os_errors("compile the CPU kernel"), tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "program.o")
        machine.release_libraries()  # the memory cap covers both processes
        child = subprocess.run(
            [sys.executable, "-P", "-m", "tpose.kernels.cpu.compiler", module, code],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **_CHILD_SETTINGS},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if child.returncode == 0:
            return code.read_bytes()
    if (limit := machine.address_space_limit()) is not None and limit < _COMPILER_ADDRESS_SPACE:
        from tpose.core.environment import too_little_address_space

        raise too_little_address_space(limit)
    reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TposeError(
        f"numba could not compile the CPU kernel: {reason or f'status {child.returncode}'}.",
        "Check that `python -c 'import numba'` works in this environment.",
    )


def _function(name: str, symbol: str, build: Callable[[], bytes]) -> int:
    with _lock:
        if name not in _loaded:
            if (code := _cached(name)) is None:
                code = build()
                if folder := _folder():
                    code_cache.store(folder / f"{name}.o", code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine
        return int(_loaded[name].get_function_address(symbol))


@functools.cache
def _cpu() -> tuple[str, str]:
    """The processor's name and features, with numba's own overrides."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name == "generic" else _host_features()
    return name or llvm.get_host_cpu_name(), features


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system; the name then implies them
        return ""


def _machine() -> Any:
    name, features = _cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)


def machine_code(module: Any, *, vectorize: bool = False) -> bytes:
    """An LLVM module, optimised and compiled for this processor."""
    target = _machine()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.slp_vectorization = vectorize, False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(target.emit_object(module))


@functools.cache
def _folder() -> Path | None:
    # llvmlite's version stands for numba's too: each numba release needs its own llvmlite.
    key = hashlib.sha256(repr((llvmlite.__version__, llvm.get_process_triple(), _cpu())).encode())
    for name in _SOURCES:
        key.update(Path(__file__).with_name(f"{name}.py").read_bytes())
    return code_cache.folder(key.hexdigest()[:24])


def _cached(name: str) -> bytes | None:
    folder = _folder()
    return code_cache.read(folder / f"{name}.o") if folder else None
