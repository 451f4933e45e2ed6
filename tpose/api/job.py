"""Plans a job: from an open source and a target to the passes of each array."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tpose import formats, kernels
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Plan
from tpose.api.target import Target, check_overlap, is_pipe
from tpose.core import machine
from tpose.core.access import Reader
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import MIB, format_size
from tpose.datasets.joined import Join, JoinedSource
from tpose.datasets.selection import select
from tpose.datasets.views import presented
from tpose.formats.base import Losses, Reading, Source
from tpose.formats.locations import Location
from tpose.planning.planner import Budget, TooLittleMemoryError, plan_passes

_SLACK = 20 * MIB  # the progress bar, threads' stacks, and what the allocator keeps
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


@dataclass(frozen=True)
class Sources:
    """All that it takes to open a job's source, here or on another machine."""

    locations: tuple[Location, ...]
    reading: Reading
    join: Join | None

    @classmethod
    def of(cls, locations: list[Location], target: Target, options: Options) -> Sources:
        """The sources, read as this target needs them."""
        reading = replace(
            options.reading,
            target_format=target.format.name,
            joined=options.join is not None,
            spool=options.verify,
            scratch=options.scratch or target.folder,
        )
        return cls(tuple(locations), reading, options.join)

    def open(self) -> Source:
        """Open it."""
        if self.join:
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


def prepare(source: Source, target: Target, options: Options) -> Job:
    """Plan everything, and write nothing."""
    label, form, warnings = source.label, target.format, list(source.warnings)
    losses = Losses([], warnings.append)
    selection = select(source.dataset, label, options.request, form, target.location, losses)
    dataset = form.adapt(selection.dataset, options.request.storage, target.location, losses)
    if losses.metadata:
        lost = listing(list(dict.fromkeys(losses.metadata)), 20)
        warnings.append(f"{target.label} cannot hold {lost}.")
    complete = selection.complete and not source.warnings and not losses.metadata
    others = {move.source: tuple(source.other_files(move.source)) for move in selection.moves}
    check_overlap(target, source.location, set().union(*others.values()), complete=complete)

    root = next(iter(dataset.arrays), "")  # a format may have had to name a lone array
    moves = [m if m.target in dataset.arrays else replace(m, target=root) for m in selection.moves]
    pairs = [
        (move, source.dataset.arrays[move.source], dataset.arrays[move.target]) for move in moves
    ]
    ends = [
        (
            array_reader(source, move.source, before, after).access,
            form.access(after, piped=target.piped),
        )
        for move, before, after in pairs
    ]
    nbytes = sum(after.nbytes for _, _, after in pairs)
    plain_copy = all(
        move.how.permutation.is_identity and reading.order == writing.order and not writing.chunks
        for (move, _, _), (reading, writing) in zip(pairs, ends, strict=True)
    )
    backend = kernels.backend(options.gpu, compiled=nbytes >= kernels.SMALL_JOB and not plain_copy)
    fixed = _in_use(options)
    if options.gpu is None and backend.reserve > max(0, options.memory - fixed - _WORTHWHILE):
        enough = _as_option(fixed + backend.reserve + 4 * _WORTHWHILE)
        warnings.append(f"the cap leaves no room for the fast kernel; --memory {enough} would.")
        backend = kernels.backend(None, compiled=False)
    fixed += backend.reserve
    budget = Budget(
        options.memory - fixed,
        options.threads,
        backend.buffers,
        backend.lanes,
        backend.largest_block,
    )

    arrays, shortages = [], []
    for (move, before, after), (reading, writing) in zip(pairs, ends, strict=True):
        shape, permutation = before.shape + (1,) * move.how.added, move.how.permutation
        try:
            passes = plan_passes(shape, after.dtype.itemsize, permutation, reading, writing, budget)
        except TooLittleMemoryError as error:
            shortages.append((error.needed, move.source, before, after))
            continue
        arrays.append(
            ArrayPlan(
                move.source, move.target, before, after, permutation, passes, others[move.source]
            )
        )
    if shortages:
        raise _too_small(
            label, options, fixed, *max(shortages, key=lambda each: each[0] or math.inf)
        )

    peak = fixed + max((each.memory for array in arrays for each in array.passes), default=0)
    device = "cpu" if options.gpu is None else f"gpu:{options.gpu}"
    plan = Plan(
        label, target.label, form.name, tuple(arrays), device,
        options.threads, peak, options.memory, tuple(warnings),
    )  # fmt: skip
    return Job(plan, source, target, dataset, backend, budget, options)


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
    because = f", where one chunk is {' and '.join(chunks)}" if chunks else ""
    enough = _as_option(fixed + needed + _SLACK + _WORTHWHILE)
    smaller = ", or smaller --chunks" * (ends[1].chunk_bytes > ends[0].chunk_bytes + MIB)
    return TposeError(
        f"a memory cap of {format_size(options.memory)} is too small for {subject}{because}.",
        f"Use --memory {enough} or more{smaller}.",
    )
