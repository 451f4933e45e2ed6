"""The processors that code is compiled for: this one, and the classes that a wheel has code for."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    """A processor, in LLVM's terms: for example "znver3" with the features "+avx2,-avx512f"."""

    name: str
    features: str

    def runs(self, other: Target) -> bool:
        """Whether this processor has every feature of one of `classes`."""
        return set(other.features.split(",")) <= {"", *self.features.split(",")}


# The levels of the x86-64 psABI. The driver also gains from PREFETCHW, which Haswell lacks.
_LEVEL_2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_LEVEL_3 = f"{_LEVEL_2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_LEVEL_4 = f"{_LEVEL_3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_X86_CLASSES = {
    "v4": Target("x86-64-v4", f"{_LEVEL_4},+prfchw"),
    "v3-prefetchw": Target("x86-64-v3", f"{_LEVEL_3},+prfchw"),
    "v3": Target("x86-64-v3", _LEVEL_3),
}


def architecture() -> str:
    """The instruction set of this process, such as "x86_64"."""
    return str(llvm.get_process_triple()).partition("-")[0]


def classes() -> dict[str, Target]:
    """Classes of processors of this architecture, the fastest first. The last runs on all."""
    return {**(_X86_CLASSES if architecture() == "x86_64" else {}), "any": Target("generic", "")}


@functools.cache
def host() -> Target:
    """This processor, with numba's own overrides."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name == "generic" else _host_features()
    return Target(name or llvm.get_host_cpu_name(), features)


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system; the name then implies them
        return ""


def target_machine(target: Target) -> Any:
    """LLVM's code generator for a processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    system = llvm.Target.from_triple(llvm.get_process_triple())
    return system.create_target_machine(*target, opt=3, codemodel="jitdefault", jit=True)


def machine_code(module: Any, target: Target, *, vectorize: bool = False) -> bytes:
    """An LLVM module as an object file. The module is optimised in place."""
    generator = target_machine(target)
    module.triple, module.data_layout = generator.triple, str(generator.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.slp_vectorization = vectorize, False
    passes = llvm.create_pass_builder(generator, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(generator.emit_object(module))
