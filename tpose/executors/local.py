"""Runs passes on threads of this process."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tpose import kernels
from tpose.core import machine
from tpose.core.errors import Warn
from tpose.core.frozen import frozen
from tpose.core.options import MEMORY
from tpose.core.sizes import MIB, ceil_div, memory_option
from tpose.engine.crew import Pace, Watch
from tpose.engine.scheduler import run_pass
from tpose.executors.base import SLACK, Assignment, Executor, PassWork, Resources, Session
from tpose.planning.fitting import Budget

_LEAST_FOR_BLOCKS = 8 * MIB  # with less left for blocks, the compiled kernel gains nothing
# A folder job asks for the memory in use before each file, and small files barely change it.
_REMEASURE_SECONDS = 0.005


@dataclass(eq=False, repr=False)
class LocalExecutor(Executor):
    """Runs passes on threads of this process.

    `baseline` is the resident memory that does not count against `cap`: what a program held before
    it called the library. It is 0 for the command.
    """

    gpu: int | None
    threads: int
    cap: int
    baseline: int
    resident_memory: Callable[[], int]
    pace: Pace
    shares_files = False

    def __post_init__(self) -> None:
        self.device = kernels.device_name(self.gpu)
        self._metadata_memory, self._measured_at = 0, -math.inf

    def memory_for_metadata(self) -> int:
        if (now := time.monotonic()) - self._measured_at > _REMEASURE_SECONDS:
            self._metadata_memory, self._measured_at = self.cap - self._in_use(), now
        return self._metadata_memory

    def resources(self, wants_kernel: bool, warn: Warn, *, batches: bool) -> Resources:
        backend, in_use = kernels.backend(self.gpu, compiled=wants_kernel), self._in_use()
        compiled, forgone = wants_kernel, 0
        if self.gpu is None and backend.reserve > max(0, self.cap - in_use - _LEAST_FOR_BLOCKS):
            enough = memory_option(in_use + backend.reserve + 4 * _LEAST_FOR_BLOCKS)
            warn(f"the cap leaves no room for the fast kernel; {MEMORY(enough)} would.")
            compiled, forgone = False, backend.reserve
            backend = kernels.backend(None, compiled=False)
        elif compiled and (needed := self._cap_to_compile(batches)):
            warn(
                "the cap leaves no room to compile the fast kernel; "
                f"one run with {MEMORY(memory_option(needed))} would."
            )
            compiled, forgone, in_use = False, backend.reserve, self._in_use()
            backend = kernels.backend(self.gpu, compiled=False)
        overhead = in_use + backend.reserve
        limits = backend.buffers, backend.lanes, backend.largest_block
        return Resources(
            Budget(self.cap - overhead, self.threads, *limits), overhead, compiled, forgone
        )

    def _cap_to_compile(self, batches: bool) -> int | None:
        """The cap that the compiler's process would need, if it must run and this cap is less."""
        kept = self.resident_memory() - self.baseline - machine.library_memory()
        needed = max(0, kept) + kernels.COMPILER_MEMORY
        if needed <= self.cap or not kernels.needs_compiler(batches=batches):
            return None
        machine.release_libraries()  # LLVM, which was loaded only to name the processor
        return needed + _LEAST_FOR_BLOCKS

    def _in_use(self) -> int:
        """The memory in use under the cap, rounded so that a dry run and a run agree."""
        used = max(0, self.resident_memory() - self.baseline)
        if self.baseline:  # the library draws no bar, and may be given a cap of a few MiB
            return used // MIB * MIB + min(SLACK, self.cap // 8)
        return ceil_div(used, 8 * MIB) * 8 * MIB + SLACK

    @contextlib.contextmanager
    def session(self, assignment: Assignment) -> Iterator[Session]:
        backend = kernels.backend(self.gpu, compiled=assignment.resources.compiled)
        passes = [each for array in assignment.arrays for each in array.passes]
        batches = any(each.source.batched or each.target.batched for each in passes)
        if assignment.resources.compiled and kernels.needs_compiler(batches=batches):
            assignment.compiling()
        backend.prepare(max((each.lanes * each.block_bytes for each in passes), default=0))
        if batches:
            from tpose.kernels import batch

            batch.load()  # a first run compiles here, before any block takes memory
        yield _Session(backend, self.pace, assignment.durable)


@frozen
class _Session(Session):
    backend: kernels.Backend
    pace: Pace
    durable: bool

    def run_pass(self, work: PassWork, units: Iterator[int], watch: Watch) -> None:
        def sealing(moved: int, finished: list[int]) -> None:
            if self.durable and work.scratch and work.index == 0:
                for unit in finished:
                    work.scratch.seal(unit)
            watch(moved, finished)

        run_pass(work.array.passes[work.index], work.route, self.backend, units, sealing, self.pace)
