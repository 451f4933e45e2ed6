"""Fits the passes of every array into the memory cap, or says which cap would do.

The executor says how much of the cap is left for blocks and codecs: the budget. Arrays are moved
one after another, so each may use the whole budget. If some do not fit, the refusal names the array
that needs most, so that the cap it suggests is enough for all of them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from tpose import formats
from tpose.core.access import Access
from tpose.core.box import Shape
from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import is_ml_type
from tpose.core.options import CHUNKS, DEVICE, MEMORY, VERIFY
from tpose.core.sizes import MIB, format_size, memory_option
from tpose.engine.transfer import Transfer
from tpose.executors.base import SLACK, Executor, Resources
from tpose.formats.base import Source
from tpose.job.options import Options
from tpose.job.target import Target
from tpose.kernels import SMALL_JOB
from tpose.planning.fitting import Budget
from tpose.planning.layouts import collapsed_form
from tpose.planning.planner import TooLittleMemoryError, plan_passes

ResumedBlocks = Mapping[str, tuple[Shape, ...]]
"""For each array that an earlier run began, the block shape of each pass."""

# Added to the cap that a refusal suggests, since the next run may start out a little larger.
_MARGIN = 8 * MIB
# Over the kernel's time, NumPy takes up to 4 ns for each run that it moves, and as long for this
# many bytes. So at `SMALL_JOB` it loses about the 45 ms that the kernel takes to load.
_BYTES_AS_A_RUN = 32
# Single items take about a sixth of that, unless the source's rows are a multiple of so many
# bytes: the items of a column then compete for a few sets of the cache.
_ITEMS_AS_A_RUN, _CLASHING_ROWS = 6, 128


@frozen
class _Ends:
    """An array, with the access patterns of its reader and its writer."""

    array: Transfer
    reading: Access
    writing: Access

    @classmethod
    def of(
        cls, array: Transfer, source: Source, target: Target, *, may_resume: bool = False
    ) -> _Ends:
        stored = target.format.access(array.target, piped=target.piped)
        reading = array.reading(array.reader(source, None).access)
        if (before := array.before) and before.halving and before.halving.waits:
            from tpose.engine.pyramid import Waiting

            waiting = Waiting(before.target, before.halving).access
            # After an interruption, the same blocks are binned from the source.
            resident = reading.resident + waiting.resident
            reading = replace(reading, resident=resident) if may_resume else waiting
        return cls(array, reading, array.writing(stored))

    @property
    def is_straight_copy(self) -> bool:
        """Whether the bytes keep their order, so that compiled code would gain nothing."""
        same_order = self.reading.order == self.writing.order
        chunked = self.writing.chunks or self.reading.batched
        return not (self.array.axes.changes or self.array.step) and same_order and not chunked

    def gain(self, *, is_only_job: bool) -> int:
        """What the array gains from compiled code, in the bytes of `Tuning.small_job`.

        Codecs, casts, cuts and most bins gain on every byte. A plain permutation gains mostly on
        each run of items that stay together: (64, 500, 520) by (1, 0, 2) has only 32,000 of those.
        """
        array, axes = self.array, self.array.axes
        nbytes = array.target.nbytes
        if axes.is_binned:
            share = self.reading.gain if is_only_job and not self.reading.batched else 1
            nbytes = max(nbytes, int(share * array.source.nbytes))
        if (step := array.step) and (is_ml_type(step.source) or is_ml_type(step.result)):
            nbytes += SMALL_JOB  # NumPy would need ml_dtypes, which takes longer to load
        computes = array.step or array.halving or array.before or axes.selects or axes.groups
        if computes or self.reading.batched or self.writing.batched or not is_only_job:
            return nbytes
        layout = array.block_permutation, self.reading.order, self.writing.order
        form = collapsed_form(array.shape, size := array.block_type.itemsize, *layout)
        runs = nbytes // max(1, form.itemsize)
        if form.itemsize == size and form.shape and form.shape[-1] * size % _CLASHING_ROWS:
            runs //= _ITEMS_AS_A_RUN
        return runs + nbytes // _BYTES_AS_A_RUN


def fit_passes(
    arrays: Sequence[Transfer],
    source: Source,
    target: Target,
    options: Options,
    executor: Executor,
    warn: Warn,
    *,
    resumed_blocks: ResumedBlocks,
    similar_jobs: int,
) -> tuple[tuple[Transfer, ...], Resources]:
    """Plan the passes of each array, and return the arrays with the resources that they share.

    `similar_jobs` is the number of files in a folder job. The compiled kernel is loaded once for
    all of them, so it pays even if each file is small.
    """
    ends = [_Ends.of(array, source, target, may_resume=options.resume) for array in arrays]
    is_command = not options.baseline  # a program may well call the library again
    gain = sum(each.gain(is_only_job=is_command and similar_jobs == 1) for each in ends)
    large = gain * similar_jobs >= options.tuning.small_job
    wants_kernel = large and not all(each.is_straight_copy for each in ends)
    batches = any(each.reading.batched or each.writing.batched for each in ends)
    if options.verify:
        formats.load(source.dataset.format).load_libraries()
        target.format.load_libraries()
    resources = executor.resources(wants_kernel, warn, batches=batches)
    if (memory := options.tuning.block_memory) is not None:
        resources = replace(resources, budget=replace(resources.budget, memory=memory))
    budget = resources.budget

    planned: list[Transfer] = []
    shortages: list[tuple[int | None, Transfer]] = []
    for each in ends:
        resumed = resumed_blocks.get(each.array.target_name)
        array_budget = budget if resumed else _array_budget(budget, each.array, options, executor)
        try:
            planned.append(
                _with_passes(each, source, target, options, array_budget, resumed, resources)
            )
        except TooLittleMemoryError as error:
            needed = error.needed + budget.memory - array_budget.memory if error.needed else None
            shortages.append((needed, each.array))
        if options.verify:
            from tpose.engine.verify import memory_to_verify

            if (needed := memory_to_verify(source, each.array)) > budget.memory:
                shortages.append((needed, each.array))
    if shortages:
        needed, array = max(shortages, key=lambda shortage: shortage[0] or math.inf)
        raise _too_small(source.label, array, options, resources, needed)
    return tuple(planned), resources


def _array_budget(budget: Budget, array: Transfer, options: Options, executor: Executor) -> Budget:
    memory = budget.memory
    # A resumed run must use the same blocks, and its process may start out a little larger.
    if options.resume:
        memory -= min(16 * MIB, max(0, memory) // 4)
    return replace(budget, memory=memory, wanted_block=executor.wanted_block(array.target))


def _with_passes(
    ends: _Ends,
    source: Source,
    target: Target,
    options: Options,
    budget: Budget,
    resumed: tuple[Shape, ...] | None,
    resources: Resources,
) -> Transfer:
    """Plan one array's passes. `resumed` has the block shapes that an earlier run used.

    Axes are merged by the writer if that fits the budget, and otherwise by the reader (see
    `engine/merging.py`). The rank of a resumed block tells which way the earlier run took.
    """

    def planned(ends: _Ends) -> Transfer:
        array = ends.array
        size = array.block_type.itemsize
        problem = array.shape, size, array.block_permutation
        sides = (
            _effective_access(ends.reading, size, resources),
            _effective_access(ends.writing, array.target.dtype.itemsize, resources),
        )
        passes = plan_passes(*problem, *sides, budget, options.tuning.costs, resumed)
        step = array.step if resources.compiled or not array.step else array.step.plain()
        return replace(array, passes=passes, step=step)

    if not ends.array.axes.groups:
        return planned(ends)
    if not resumed or len(resumed[0]) == len(ends.array.shape):
        with contextlib.suppress(*[] if resumed else [TooLittleMemoryError]):
            return planned(ends)
    return planned(_Ends.of(replace(ends.array, merged_on_reading=True), source, target))


def _effective_access(access: Access, itemsize: int, resources: Resources) -> Access:
    """Adjust an access to this job: chunks go in batches only if compiled code is loaded."""
    if not (access.batched and resources.compiled):
        return replace(access, batched=False)
    from tpose.arrays.chunked import batched_access

    return batched_access(access, itemsize)


def _too_small(
    label: str, array: Transfer, options: Options, resources: Resources, needed: int | None
) -> TposeError:
    """Build the refusal. `needed` is the budget that would do, or None if the GPU is the limit."""
    subject = f"{label}:{array.name}" if array.name and not label.endswith(array.name) else label
    if needed is None:
        return TposeError(
            f"the GPU has too little free memory for one chunk of {subject}.",
            f"Free some of it, give smaller {CHUNKS}, or use {DEVICE('cpu')}.",
        )
    sizes = {"source": array.source.chunk_bytes, "target": array.target.chunk_bytes}
    chunks = [f"{format_size(size)} in the {side}" for side, size in sizes.items() if size > MIB]
    subject += f" with {VERIFY}" if options.verify else ""
    because = f", where one chunk is {' and '.join(chunks)}" if chunks else ""
    # A larger cap loads the compiled kernel, even if this one had no room for it.
    enough = memory_option(resources.overhead + resources.forgone + needed + SLACK + _MARGIN)
    smaller = f", or smaller {CHUNKS}" if sizes["target"] > sizes["source"] + MIB else ""
    if array.axes.groups and options.request.storage.chunks:
        smaller = f", or give {CHUNKS} as a size, as in 1M, so that they suit the merged axes"
    return TposeError(
        f"a memory cap of {format_size(options.memory)} is too small for {subject}{because}.",
        f"Use {MEMORY(enough)} or more{smaller}.",
    )
