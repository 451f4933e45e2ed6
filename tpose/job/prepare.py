"""The first step of a job: selects the arrays, describes each output and plans the passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tpose.core.errors import UsageError, listing
from tpose.core.frozen import replace
from tpose.core.model import REDUCED, ArrayInfo, Dataset
from tpose.core.options import UNPACK
from tpose.core.placement import FRAME_LABELS
from tpose.datasets.select.result import select
from tpose.engine.transfer import Transfer
from tpose.formats.base import Losses, Source
from tpose.job.memory import ResumedBlocks, fit_passes
from tpose.job.options import Options
from tpose.job.sidecars import TargetSidecars, follow_sidecars
from tpose.job.target import Target
from tpose.job.task import Destination, Job, Output, Task
from tpose.storage.identity import outside

if TYPE_CHECKING:
    from tpose.job.first_pass import FirstPass
    from tpose.job.pyramids import Pyramids


def prepare(task: Task, source: Source, fingerprint: str, similar_jobs: int = 1) -> Job:
    """Plan the whole job, and write nothing. For `similar_jobs`, see `fit_passes`."""
    drawn_from = outside(source.footprints())
    # All are described before any is planned, so that the memory for blocks is what they leave.
    described = [_described(task, source, each, drawn_from) for each in task.destinations]
    if task.options.max_size is not None:
        described = [shard for each in described for shard in _shards(each, task.options)]
    similar_jobs *= len(described)
    job = Job(task, source, fingerprint, (), _first_passes(task, source, described))
    return replace(job, outputs=tuple(_planned(job, each, {}, similar_jobs) for each in described))


def _shards(whole: Output, options: Options) -> Iterator[Output]:
    from tpose.job.shards import shards

    for target, dataset, arrays in shards(whole.target, whole.dataset, whole.arrays, options):
        is_index = target.format is not whole.target.format
        yield replace(whole, target=target, dataset=dataset, arrays=arrays, is_index=is_index)


def _first_passes(task: Task, source: Source, outputs: Sequence[Output]) -> dict[str, FirstPass]:
    """Plan how a split reads each array once. The workers of a cluster each read for themselves."""
    pieces = [each.request.piece for each in task.destinations if each.request.piece]
    has_levels = any(array.level for output in outputs for array in output.arrays)
    if len(pieces) < 2 or task.executor.shares_files or has_levels:
        return {}
    from tpose.job.first_pass import TARGET, first_passes

    arrays = (array for output in outputs for array in output.arrays)
    found = first_passes(pieces, arrays, task.options.tuning.costs)
    for each in found.values():
        each.windows, each.resources = fit_passes(
            each.windows, source, TARGET, task.options, task.executor, lambda _: None,
            resumed_blocks={}, similar_jobs=1,
        )  # fmt: skip
    return found


def prepare_again(job: Job, output: Output, resumed_blocks: ResumedBlocks | None = None) -> Output:
    """Plan one output anew, after its request or the source's arrays have changed.

    A resumed job passes the block shapes from its journal as `resumed_blocks`, since the numbers of
    its finished units depend on them.
    """
    task, source, wanted = job.task, job.source, Destination(output.target, output.request)
    if task.options.max_size is None:  # a shard has no chunks that could change
        output = _described(task, source, wanted, outside(source.footprints()))
    return _planned(job, output, resumed_blocks or {}, len(job.outputs))


def _pyramids(task: Task, source: Source, wanted: Destination) -> Pyramids | None:
    """None if neither the request nor the source can have levels, so that nothing is imported."""
    dataset, request = source.dataset, wanted.request
    has_own = any(REDUCED in info.attrs for info in dataset.arrays.values())
    if not (request.levels or has_own or dataset.relations.cut_followers):
        return None
    from tpose.job.pyramids import Pyramids

    return Pyramids(source, request, wanted.target, task.options, task.executor.shares_files)


def _described(
    task: Task, source: Source, wanted: Destination, drawn_from: dict[str | None, list[str]]
) -> Output:
    """An output whose arrays have no passes yet."""
    target, request, warnings = wanted.target, wanted.request, list(source.warnings)
    if task.options.append and target.is_store:
        from tpose.job.append import tails

        target, dataset, arrays = tails(source, task.sources, task.destinations[0].target, request)
        return Output(target, request, dataset, arrays, False, tuple(warnings), TargetSidecars())
    losses, pyramids = Losses([], warnings.append), _pyramids(task, source, wanted)
    source = pyramids.full_levels() if pyramids else source
    try:
        selection = select(source, task.sources, request, target.format, target.location, losses)
    except UsageError as error:
        error.remedy = f"{error.remedy} {source.hint}".strip()
        raise
    if target.existing_container and not task.options.append:
        from tpose.datasets.compare.added import check_added

        check_added(source, task.sources, selection, target.location)
    selection = pyramids.listed(selection) if pyramids else selection
    dataset = target.format.adapt(selection.dataset, request.storage, target.location, losses)

    described, intended = [], {}
    # A format may have had to give arrays other names, as .npz does for an array that has none.
    renamed = (name for name in dataset.arrays if name not in selection.dataset.arrays)
    for move in selection.moves:
        name = move.target if move.target in dataset.arrays else next(renamed)
        infos = move.made or source.dataset.arrays[move.source], dataset.arrays[name]
        others = (*drawn_from.get(None, ()), *drawn_from.get(move.source, ()))
        array = Transfer(move.source, name, *infos, move.axis_map, other_files=others)
        described.append(replace(array, step=move.step) if move.step else array)
        if move.intended:
            intended[name] = move.intended
    if intended:
        _note_lost_labels(intended, dataset, target, losses)
    beside = follow_sidecars(source, target, described, intended, warnings.append)
    if task.options.append:
        from tpose.job.append import check_copy

        check_copy(source, losses.metadata, has_every_array=selection.complete)
    # A frame that could not follow the axes has been named already, with the cause.
    named = [each for each in FRAME_LABELS.values() if any(each in text for text in warnings)]
    if lost := [each for each in dict.fromkeys(losses.metadata) if each not in named]:
        warnings.append(f"{target.label} cannot hold {listing(lost, 20)}.")
    # A named target leaves the other arrays of its file where they are.
    leaves_the_rest = bool(target.location.name) and not source.location.name
    complete = leaves_the_rest or (
        selection.complete and not source.warnings and not losses.metadata
    )
    complete = complete and not task.sources.reading.offset  # no target gets the skipped bytes
    complete = complete and all(each.axes.is_complete(each.source.shape) for each in described)
    complete = complete and all(each.step.is_exact for each in described if each.step)
    if pyramids:
        dataset = pyramids.within(dataset, selection)
        described = list(pyramids.transfers(described, dataset))
        complete = complete and not pyramids.drops_levels
    return Output(target, request, dataset, tuple(described), complete, tuple(warnings), beside)


def _planned(job: Job, output: Output, resumed_blocks: ResumedBlocks, similar_jobs: int) -> Output:
    task, source, moved, warnings = job.task, job.source, output.arrays, list(output.warnings)
    if job.first_passes:
        from tpose.job.first_pass import redirected

        source, moved = redirected(job.first_passes, source, moved, output.request.piece)
    arrays, resources = fit_passes(
        moved, source, output.target, task.options, task.executor, warnings.append,
        resumed_blocks=resumed_blocks, similar_jobs=similar_jobs,
    )  # fmt: skip
    if job.first_passes:  # the plan and the journal say what is taken from the source itself
        pairs = zip(arrays, output.arrays, strict=True)
        arrays = tuple(replace(new, source=old.source, axes=old.axes) for new, old in pairs)
    return replace(output, arrays=arrays, planned_resources=resources, warnings=tuple(warnings))


def _note_lost_labels(
    intended: dict[str, ArrayInfo], stored: Dataset, target: Target, losses: Losses
) -> None:
    from tpose.metadata.losses import as_read, loses_scale, lost_labels

    found = as_read(stored, target.format)
    losses.metadata.extend(lost_labels(intended, found))
    unscaled = [n or "the array" for n, i in intended.items() if loses_scale(i, found.arrays[n])]
    if unscaled:
        losses.warn(
            f"{target.label} has no place for the scale and offset of {listing(unscaled)}, so it "
            f"gets the packed numbers; for the values that they stand for, add {UNPACK('float32')}."
        )


class Preparer:
    """Prepares the jobs of a folder, and reuses the last plan for a file that is just alike.

    A folder may hold thousands of small arrays of one shape, where planning each would take longer
    than moving it. Only sources without metadata share a plan.
    """

    def __init__(self, jobs: int = 1) -> None:
        self._jobs = jobs
        self._key: object = None
        self.latest: Job | None = None  # the job that was prepared last, if it has no metadata

    def prepare(self, task: Task, source: Source, fingerprint: str) -> Job:
        """Call the function `prepare`, unless the last plan fits this source too."""
        last, key = self.latest, _plan_key(task, source) if self._jobs > 1 else None
        if last and key is not None and key == self._key and not last.warnings:
            arrays = tuple(for_source(each, last.source, source) for each in last.arrays)
            output = replace(last.outputs[0], **vars(task.destinations[0]), arrays=arrays)
            self.latest = Job(task, source, fingerprint, (output,))
            return self.latest
        job = prepare(task, source, fingerprint, similar_jobs=self._jobs)
        # A job with metadata is not kept, since that would take memory from the next file.
        self.latest, self._key = None if key is None else job, key
        return job


def for_source(array: Transfer, planned: Source, source: Source) -> Transfer:
    """The plan that was made for one source, with the name of another in its messages."""
    if not array.step:
        return array
    subject = source.label + array.step.subject.removeprefix(planned.label)
    return replace(array, step=replace(array.step, subject=subject))


def _plan_key(task: Task, source: Source) -> object:
    """A value that is equal for jobs with equal plans, or None if the plan cannot be shared.

    A store is never shared, because its name matters too: `x.ome.zarr` asks for OME-Zarr, as
    `x.ome.tif` does for a TIFF that holds levels.
    """
    target, is_alone = task.destinations[0].target, not task.has_several_targets
    if not is_alone or not source.is_bare or source.warnings or target.is_store:
        return None
    ends = source.location.is_pipe, target.piped, target.format.holds_levels(target.location)
    return source.dataset, task.destinations[0].request, target.format, ends
