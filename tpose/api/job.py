"""Plans a job: from an open source and a target to the passes of each array."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tpose import formats, kernels
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Plan
from tpose.api.target import Target, check_neighbours, check_overlap, is_pipe
from tpose.core import machine
from tpose.core.access import Reader
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB, format_size
from tpose.datasets.select import select
from tpose.datasets.views import presented
from tpose.formats.base import Losses, Reading, Source
from tpose.formats.locations import Location
from tpose.planning.planner import Budget, TooLittleMemoryError, plan_passes

if TYPE_CHECKING:
    from tpose.datasets.join.axes import Join

_SLACK = 20 * MIB  # the progress bar, threads' stacks, and what the allocator keeps
_WORKER_IMPORTS = 48 * MIB  # h5py, zarr and the codecs
_WORTHWHILE = 8 * MIB  # with less than this for blocks, the compiled kernel gains nothing


@dataclass(frozen=True)
class Job:
    """A plan, with what it takes to run it."""

    plan: Plan
    source: Source
    target: Target
    dataset: Dataset  # the target's
    backend: kernels.Backend
    budget: Budget
    options: Options

    @property
    def scratch_folder(self) -> str:
        """Where a second pass keeps its data."""
        return self.target.scratch_folder(self.options)


@dataclass(frozen=True)
class Sources:
    """All that it takes to open a job's source, here or on another machine."""

    locations: tuple[Location, ...]
    reading: Reading
    join: Join | None

    @classmethod
    def of(cls, locations: list[Location], target: Target, options: Options) -> Sources:
        """The sources, read as this target needs them."""
        again = options.resume or options.scheduler is not None
        if again and any(map(is_pipe, locations)):
            raise UsageError(
                "the source is a pipe, which --resume and --scheduler cannot read again.",
                "Save it to a file first.",
            )
        reading = replace(
            options.reading,
            target_format=target.format.name,
            joined=options.join is not None,
            spool=options.verify or again,
            scratch=options.scratch or target.folder,
            # On a cluster the cap is that of each worker, and does not bind this process.
            memory=options.memory - _in_use(options) if options.scheduler is None else None,
        )
        return cls(tuple(locations), reading, options.join)

    def absolute(self) -> Sources:
        """The same from any working folder."""
        locations = tuple(
            each if each.is_remote else replace(each, path=os.path.abspath(each.path))
            for each in self.locations
        )
        scratch = self.reading.scratch and os.path.abspath(self.reading.scratch)
        return Sources(locations, replace(self.reading, scratch=scratch), self.join)

    def open(self) -> Source:
        """Open it."""
        if self.join:
            from tpose.datasets.join.source import JoinedSource

            return JoinedSource(self.locations, self._open_part, self.join)
        return formats.open_source(self.locations[0], self.reading)

    def _open_part(self, location: Location) -> Source:
        if is_pipe(location):
            raise UsageError(
                f"{location} is a pipe, and sources that are joined are read more than once.",
                "Save it to a file first.",
            )
        return formats.open_source(location, self.reading)


def array_reader(
    source: Source, name: str, before: ArrayInfo, after: ArrayInfo, *, plain: bool = False
) -> Reader:
    """A source array with the axes and the byte layout that its target needs."""
    reader = source.reader(name, plain=plain)
    return presented(reader, after.ndim - before.ndim, before.dtype, after.dtype)


def prepare(
    source: Source,
    target: Target,
    options: Options,
    grids: Mapping[str, tuple[Shape, ...]] | None = None,
    alike: int = 1,
) -> Job:
    """Plan everything, and write nothing. `grids` are the blocks of arrays that were begun.

    `alike` is how many such jobs the process expects, among which loading the kernel is shared.
    """
    warnings = list(source.warnings)
    dataset, arrays = _describe(source, target, options, warnings)
    ends = [
        (
            array_reader(source, array.name, array.source, array.target).access,
            target.format.access(array.target, piped=target.piped),
        )
        for array in arrays
    ]
    plain_copy = all(
        array.permutation.is_identity and reading.order == writing.order and not writing.chunks
        for array, (reading, writing) in zip(arrays, ends, strict=True)
    )
    large = sum(array.target.nbytes for array in arrays) * alike >= kernels.SMALL_JOB
    backend, budget = _resources(options, large and not plain_copy, warnings)
    fixed = options.memory - budget.memory

    planned, shortages = [], []
    for array, (reading, writing) in zip(arrays, ends, strict=True):
        begun = (grids or {}).get(array.target_name)
        own = budget if begun else _array_budget(budget, array.target, options)
        job = array.expanded, array.target.dtype.itemsize, array.permutation, reading, writing
        try:
            planned.append(replace(array, passes=plan_passes(*job, own, begun)))
        except TooLittleMemoryError as error:
            shortages.append((error.needed and error.needed + budget.memory - own.memory, array))
        if options.verify and (least := _memory_to_verify(source, array)) > budget.memory:
            shortages.append((least, array))
    if shortages:
        needed, array = max(shortages, key=lambda each: each[0] or math.inf)
        if large and not plain_copy and options.gpu is None and not options.cluster:
            # A larger cap loads the compiled kernel, even if this one had no room for it.
            fixed += kernels.backend(None, compiled=True).reserve - backend.reserve
        raise _too_small(
            source.label, options, fixed, needed, array.name, array.source, array.target
        )

    peak = fixed + max((each.memory for array in planned for each in array.passes), default=0)
    device = "cpu" if options.gpu is None else f"gpu:{options.gpu}"
    device += f" on {options.cluster.workers} workers" if options.cluster else ""
    plan = Plan(
        source.label, target.label, target.format.name, tuple(planned), device,
        options.threads, peak, options.memory, tuple(warnings),
    )  # fmt: skip
    return Job(plan, source, target, dataset, backend, budget, options)


class Planner:
    """Plans one job after another. The `.npy` files of a folder are mostly alike, and share one."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._last: Job | None = None
        self._kind: object = None

    def prepare(self, source: Source, target: Target, options: Options) -> Job:
        """As the function of that name."""
        last, kind = self._last, _kind_of(source, target) if self._jobs > 1 else None
        if last is None or kind is None or kind != self._kind or last.plan.warnings:
            self._last, self._kind = prepare(source, target, options, alike=self._jobs), kind
            return self._last
        plan = replace(last.plan, source=source.label, target=target.label)
        return Job(plan, source, target, last.dataset, last.backend, last.budget, options)


def _kind_of(source: Source, target: Target) -> object:
    """All that decides a plan, or None where more does: a store's name may ask for OME-Zarr."""
    if source.dataset.format != "npy" or source.warnings or target.format.is_folder:
        return None
    return source.dataset, is_pipe(source.location), target.format, target.piped


def _describe(
    source: Source, target: Target, options: Options, warnings: list[str]
) -> tuple[Dataset, list[ArrayPlan]]:
    """The target's dataset, and each array's plan but for its passes."""
    form, request, losses = target.format, options.request, Losses([], warnings.append)

    def item_bytes(name: str) -> int:
        return source.reader(name).access.item_bytes

    selection = select(
        source.dataset, source.label, request, form, target.location, losses, item_bytes
    )
    dataset = form.adapt(selection.dataset, request.storage, target.location, losses)
    if losses.metadata:
        lost = listing(list(dict.fromkeys(losses.metadata)), 20)
        warnings.append(f"{target.label} cannot hold {lost}.")
    arrays = []
    for move in selection.moves:
        # A format may have had to give a lone array a name.
        name = move.target if move.target in dataset.arrays else next(iter(dataset.arrays))
        infos = source.dataset.arrays[move.source], dataset.arrays[name]
        others = tuple(source.other_files(move.source))
        arrays.append(ArrayPlan(move.source, name, *infos, move.how.permutation, (), others))
    if arrays[0].target.moved:
        check_neighbours(target, warnings.append)
    complete = selection.complete and not source.warnings and not losses.metadata
    behind = {path for array in arrays for path in array.other_files}
    check_overlap(target, source.location, behind, complete=complete)
    return dataset, arrays


def _resources(
    options: Options, compiled: bool, warnings: list[str]
) -> tuple[kernels.Backend, Budget]:
    """The back end, and what is left of the cap for blocks."""
    needs: kernels.Backend | kernels.Needs
    if options.cluster:
        backend, needs = kernels.backend(None, compiled=False), options.cluster.backend
        fixed = _WORKER_IMPORTS + _SLACK
    else:
        backend, fixed = kernels.backend(options.gpu, compiled=compiled), _in_use(options)
        if options.gpu is None and backend.reserve > max(0, options.memory - fixed - _WORTHWHILE):
            enough = _as_option(fixed + backend.reserve + 4 * _WORTHWHILE)
            warnings.append(f"the cap leaves no room for the fast kernel; --memory {enough} would.")
            backend = kernels.backend(None, compiled=False)
        needs = backend
    memory = options.memory - fixed - needs.reserve
    return backend, Budget(memory, options.threads, needs.buffers, needs.lanes, needs.largest_block)


def _array_budget(budget: Budget, target: ArrayInfo, options: Options) -> Budget:
    if options.resume:  # so that the same blocks still fit a run that starts out a little larger
        budget = replace(budget, memory=budget.memory - min(16 * MIB, max(0, budget.memory) // 4))
    if options.cluster:  # so that every worker gets some
        share = max(target.nbytes // (2 * options.cluster.workers), 32 * MIB, target.chunk_bytes)
        budget = replace(budget, wanted_block=share)
    return budget


def _memory_to_verify(source: Source, array: ArrayPlan) -> int:
    from tpose.engine.verify import least_memory

    reader = array_reader(source, array.name, array.source, array.target, plain=True)
    target = array.target
    return least_memory(array.expanded, target.dtype.itemsize, reader.access, target.chunks)


def _in_use(options: Options) -> int:
    """What already counts against the cap, rounded so that a dry run and a run agree."""
    used = max(0, machine.resident_memory() - options.baseline)
    if options.baseline:  # the library draws no bar, and may be given a cap of a few MiB
        return used // MIB * MIB + min(_SLACK, options.memory // 8)
    return -(-used // (8 * MIB)) * 8 * MIB + _SLACK


def _as_option(nbytes: int) -> str:
    return f"{-(-nbytes // (16 * MIB)) * 16}M"


def _too_small(
    label: str, options: Options, fixed: int, needed: int | None, name: str, *ends: ArrayInfo
) -> TposeError:
    subject = f"{label}:{name}" if name and not label.endswith(name) else label
    if needed is None:
        return TposeError(
            f"the GPU has too little free memory for one chunk of {subject}.",
            "Free some of it, give smaller --chunks, or use --device cpu.",
        )
    chunks = [
        f"{format_size(end.chunk_bytes)} in the {side}"
        for end, side in zip(ends, ("source", "target"), strict=True)
        if end.chunk_bytes > MIB
    ]
    subject += " with --verify" if options.verify else ""
    because = f", where one chunk is {' and '.join(chunks)}" if chunks else ""
    enough = _as_option(fixed + needed + _SLACK + _WORTHWHILE)
    smaller = ", or smaller --chunks" if ends[1].chunk_bytes > ends[0].chunk_bytes + MIB else ""
    return TposeError(
        f"a memory cap of {format_size(options.memory)} is too small for {subject}{because}.",
        f"Use --memory {enough} or more{smaller}.",
    )
