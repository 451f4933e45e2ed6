"""A job from top to bottom: prepare, preflight, write, verify, publish."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tpose.core.errors import (
    OneArrayError,
    TposeError,
    UsageError,
    changed_meanwhile,
    changed_while_read,
    os_errors,
)
from tpose.core.frozen import frozen, replace
from tpose.core.model import ancestors, join
from tpose.core.options import OUTPUT
from tpose.core.positions import span_of
from tpose.datasets.select.result import select
from tpose.engine.progress import Listener, Meter
from tpose.formats.base import Losses, Source
from tpose.job.overlap import OverlapError, SharedTargetError
from tpose.job.preflight import Clearance, NeighbourError, clear, preflight
from tpose.job.prepare import Preparer
from tpose.job.task import Job, Output, Task
from tpose.job.write import bytes_to_move, write
from tpose.publish.place import Notice
from tpose.publish.protocol import Added, released
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.job.batch.finished import Receipt


# The source must be found unchanged before any target is published, which may take a listing of a
# store. So targets wait for that in batches, and each holds an open file while it waits.
_BATCH = 32
# A value that does not fit its new type must leave nothing published, so more targets wait then.
LARGE_BATCH = 1024
# Between the first batch and the last, those listings take at most this share of the time.
_SHARE_OF_CHECKS = 0.1


@frozen
class Outcome:
    """What a job did."""

    job: Job
    seconds: float
    resumed: int  # bytes, over all passes, that an earlier run had moved
    warnings: tuple[str, ...]  # the job's own, and those that reading the source has added


def run(
    task: Task, listener: Listener | None, preparer: Preparer, notice: Notice | None = None
) -> Outcome:
    """Write each target, whole or not at all. The source is opened once."""
    started, meter = time.perf_counter(), Meter(listener)
    warnings: list[str] = []
    _recover(task, writes=True)
    with (
        contextlib.closing(task.open(meter.opening)) as source,
        _with_example(task, source),
        contextlib.ExitStack() as scratch,
    ):
        job = _prepared(task, source, preparer, _fingerprint(task, source))
        receipts = _receipts(job)
        pending = _pending(job, receipts, tidy=True)
        preflight(job, pending, warnings.append)
        meter.total = _bytes_to_move(job, job.outputs)
        meter.resumed = meter.total - _bytes_to_move(job, pending) if receipts else 0
        written = {output.target.location: output for output in job.outputs}
        for first in job.first_passes.values():
            scratch.callback(first.close)
        next_check = 0.0
        may_fail = any(array.step and array.step.may_fail for array in job.arrays)
        batches = list(_batches(pending, _most_held(pending) if may_fail else _BATCH))
        if may_fail and len(pending) == len(job.outputs):  # or else an earlier run has done that
            _rehearse(job, [output for batch in batches[1:] for output in batch], meter)
        for number, batch in enumerate(batches):
            with contextlib.ExitStack() as stagings:
                built = [_build(job, output, stagings, meter) for output in batch]
                if (now := time.perf_counter()) >= next_check or batch[-1] is pending[-1]:
                    check_source(job.source, job.fingerprint)
                    next_check = now + (time.perf_counter() - now) / _SHARE_OF_CHECKS
                if not number:
                    _withdraw_indexes(pending)
                for output, clearance in built:
                    notices: list[Notice] = []
                    if receipts:
                        notices.append(receipts[output.target.location].write)
                    if notice and output.target is pending[-1].target:
                        notices.append(notice)
                    _publish(job, output, clearance, notices)
                    written[output.target.location] = output
        job = _warned(replace(job, outputs=tuple(written.values())), warnings)
        every_warning = tuple(dict.fromkeys([*job.warnings, *source.warnings]))
    return Outcome(job, time.perf_counter() - started, meter.resumed, every_warning)


def dry_run(task: Task, preparer: Preparer) -> Job:
    """The first two steps of `run`, with nothing written.

    An obstacle that the user can clear away, such as an existing target, becomes a warning.
    """
    warnings: list[str] = []
    _recover(task, writes=False)
    with contextlib.closing(task.open()) as source, _with_example(task, source):
        # Taking a fingerprint may list a store, and only receipts need one.
        job = _prepared(task, source, preparer, source.fingerprint() if _has_receipts(task) else "")
        pending = _pending(job, _receipts(job), tidy=False)
        try:
            preflight(job, pending, warnings.append)
            for output in pending:
                from tpose.publish.unstaged import DryStaging

                target = output.target
                clear(job, output, DryStaging(target.staging(task.options), target.label))
        except TposeError as error:
            if isinstance(error, OverlapError | SharedTargetError | NeighbourError):
                raise
            warnings.append(f"{error.cause} {error.remedy}")
    return _warned(job, warnings)


def _recover(task: Task, *, writes: bool) -> None:
    if task.options.append:
        from tpose.job.append import recover

        recover(task.destinations[0].target, writes=writes)


def _prepared(task: Task, source: Source, preparer: Preparer, fingerprint: str) -> Job:
    if task.options.splits:
        from tpose.job.split import divided

        task, source = divided(task, source)
    return preparer.prepare(task, source, fingerprint)


def _bytes_to_move(job: Job, outputs: Sequence[Output]) -> int:
    own = sum(bytes_to_move(job, output) for output in outputs)
    if not job.first_passes:
        return own
    from tpose.job.windows import bytes_of_windows

    return own + bytes_of_windows(job, outputs)


def _withdraw_indexes(outputs: Sequence[Output]) -> None:
    """While shards are being replaced, an old index would list a mixture of old and new ones."""
    for target in (each.target for each in outputs if each.is_index and each.target.folder):
        with os_errors(f"replace {target.label}"), contextlib.suppress(FileNotFoundError):
            os.remove(target.path)


def _warned(job: Job, warnings: Sequence[str]) -> Job:
    if not warnings:
        return job
    first, *others = job.outputs
    return replace(job, outputs=(replace(first, warnings=(*first.warnings, *warnings)), *others))


def _has_receipts(task: Task) -> bool:
    return task.options.resume and task.has_several_targets


def _receipts(job: Job) -> dict[Location, Receipt]:
    """A resumable job of several targets records the finished ones, as a folder job does."""
    if not _has_receipts(job.task):
        return {}
    from tpose.job.batch.finished import receipts_of_outputs

    return receipts_of_outputs(job)


def _pending(job: Job, receipts: dict[Location, Receipt], *, tidy: bool) -> list[Output]:
    """The outputs that no earlier run of this job has published."""
    finished = {location for location, receipt in receipts.items() if receipt.is_valid(tidy=tidy)}
    return [output for output in job.outputs if output.target.location not in finished]


def _batches(outputs: Sequence[Output], most: int) -> Iterator[list[Output]]:
    """Two arrays of one file share its lock, so they are never in one batch."""
    batch: dict[str, Output] = {}
    for output in outputs:
        if len(batch) == most or output.target.path in batch:
            yield list(batch.values())
            batch = {}
        batch[output.target.path] = output
    if batch:
        yield list(batch.values())


def _most_held(outputs: Sequence[Output]) -> int:
    """How many targets can wait. In a bucket, each would hold a lease and a copy in scratch."""
    import resource

    if any(output.target.location.is_remote for output in outputs):
        return _BATCH
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return LARGE_BATCH if files < 0 else max(_BATCH, min(LARGE_BATCH, files // 2))


def _rehearse(job: Job, outputs: Sequence[Output], meter: Meter) -> None:
    """Build targets and discard them, so that a cast fails before the first batch is published."""
    if not outputs:
        return
    own = job.task.options
    options = replace(own, resume=False, overwrite=own.overwrite or own.resume, verify=False)
    job = replace(job, task=replace(job.task, options=options))
    meter.total += _bytes_to_move(job, outputs)
    for output in outputs:
        with contextlib.ExitStack() as stagings:
            _build(job, output, stagings, meter)


def _build(
    job: Job, planned: Output, stagings: contextlib.ExitStack, meter: Meter
) -> tuple[Output, Clearance]:
    """Lock, write and verify one target, whose staging is released with `stagings`."""
    target, options = planned.target, job.task.options
    if job.task.has_several_targets and target.folder:
        with os_errors(f"create the folder {target.folder}"):
            os.makedirs(target.folder, exist_ok=True)
    staging = target.staging(options)
    stagings.enter_context(released(staging))
    output, clearance = clear(job, planned, staging)
    if output is not planned:
        meter.total += bytes_to_move(job, output) - bytes_to_move(job, planned)
    moved = output
    if job.first_passes:
        from tpose.job.windows import through_windows

        job, moved = through_windows(job, output, clearance, meter)
    moved = write(job, moved, clearance, meter)
    if options.verify:
        from tpose.job.verify import verify

        verify(job, moved, clearance.place, meter)
    if clearance.journal:  # a receipt vouches for a target, so its data must be on the disk first
        staging.sync()
    return output if job.first_passes else moved, clearance


@contextlib.contextmanager
def _with_example(task: Task, source: Source) -> Iterator[None]:
    """Ends the remedy of a `OneArrayError` with the source and the target that would work."""
    try:
        yield
    except OneArrayError as error:
        import shlex

        first, arrays = task.sources.locations[0], source.dataset.arrays
        if len(arrays) > 1 or "" in source.dataset.relations.listing_axes:
            inside = (name for name in arrays if error.name in (name, *ancestors(name)))
            first = replace(first, name=join(first.name or "", next(inside, next(iter(arrays)))))
        target = error.plain_target or f"{task.destinations[0].target.location.file_label}:x"
        ends = (
            [str(first), "...", str(OUTPUT), target] if task.sources.join else [str(first), target]
        )
        remedy = f"{error.remedy.removesuffix('.')}, as in {shlex.join(ends)}."
        kind = UsageError if isinstance(error, UsageError) else TposeError
        raise kind(error.cause, remedy) from None


def _fingerprint(task: Task, source: Source) -> str:
    """Fingerprint the part of the source that the job reads.

    Listing only the selected chunks of a large store is much quicker. A Dask job fingerprints the
    whole source, because its workers compare that with what they see.
    """
    request, target = task.destinations[0].request, task.destinations[0].target

    def wanted() -> dict[str, tuple[range, ...]]:
        ignored = Losses([], lambda _: None)  # `prepare` reports them
        chosen = select(source, task.sources, request, target.format, target.location, ignored)
        arrays = source.dataset.arrays
        return {
            each.source: tuple(map(span_of, each.axis_map.positions(arrays[each.source].shape)))
            for each in chosen.moves
            if not each.made
        }

    if (
        not task.has_several_targets
        and (request.cuts or request.leaves_out)
        and not task.executor.shares_files
    ):
        source.narrow(wanted)
    return source.fingerprint()


def check_source(source: Source, fingerprint: str) -> None:
    """Refuse to publish what was read from a source that no longer has its fingerprint."""
    if source.fingerprint() != fingerprint:
        raise changed_while_read(source.label)


def _publish(job: Job, output: Output, clearance: Clearance, notices: Sequence[Notice]) -> None:
    """Give the result the target's name, unless the file that it is added to has changed."""
    target, staging = output.target, clearance.staging
    if target.container_fingerprint() != clearance.container_fingerprint:
        raise changed_meanwhile(target.location.file_label)
    for notice in notices:
        notice(clearance.place)
    name = target.location.name
    added = Added(name, target.format.publishing(target.location)) if name else None
    staging.publish(clearance.place, added, replace=job.task.options.overwrite)
