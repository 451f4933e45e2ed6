"""The list of compiled programs, which the build of a wheel walks and `cpu.native` loads from.

A program is a module of numba code. Its `ENTRIES` are the functions that it exports, which take
and return 64-bit integers. It may need nothing from numba's runtime, so it allocates no arrays.
"""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    """Modules are named from `tpose.kernels` on."""

    name: str
    module: str
    imports: tuple[str, ...]  # the other modules whose change calls for new machine code
    vectorize: bool = True  # whether LLVM may turn its loops into vector instructions
    # Whether numba optimises each function within each of its callers, at thrice the time.
    optimize_each: bool = False

    @property
    def sources(self) -> tuple[str, ...]:
        """All the modules that the program is made of."""
        return self.module, *self.imports, "intrinsic"


DRIVER = Program(
    "driver",
    "cpu.driver",
    ("cpu.emit", "cpu.fields", "cpu.intrinsics", "cpu.movers"),
    vectorize=False,
    optimize_each=True,
)
BATCH = Program(
    "batch",
    "batch.program",
    (
        "batch.boxes",
        "batch.decoders",
        "batch.fields",
        "batch.files",
        "batch.filters",
        "batch.intrinsics",
        "batch.reading",
        "batch.stages",
    ),
)
PROGRAMS = {each.name: each for each in (DRIVER, BATCH)}


@functools.cache
def versioned_name(program: Program) -> str:
    """A name for the program's machine code that changes whenever its source does."""
    modules = *program.sources, "cpu.compiler", "cpu.targets"
    return f"{program.name}-{digest(repr(program), modules)}"


def digest(text: str, modules: tuple[str, ...]) -> str:
    """A hash of some text and of the source of these modules."""
    found = hashlib.sha256(text.encode())
    for module in modules:
        found.update(Path(__file__).parent.joinpath(f"{module.replace('.', '/')}.py").read_bytes())
    return found.hexdigest()[:24]
