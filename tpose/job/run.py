"""A job from top to bottom: prepare, preflight, write, verify, publish."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from tpose.core.errors import OneArrayError, TposeError, UsageError
from tpose.core.frozen import frozen
from tpose.core.model import ancestors, join
from tpose.core.options import OUTPUT
from tpose.datasets.select.result import select
from tpose.engine.progress import Listener, Meter
from tpose.formats.base import Losses, Source
from tpose.job.overlap import OverlapError
from tpose.job.preflight import Clearance, NeighbourError, preflight
from tpose.job.prepare import Job, Preparer, Task
from tpose.job.write import write
from tpose.publish.place import Place
from tpose.publish.staging import Staging
from tpose.publish.unstaged import DryStaging

Notice = Callable[[Place], object]
"""Is shown a target that is complete, just before it is published."""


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
    """Write one target, whole or not at all."""
    started, meter = time.perf_counter(), Meter(listener)
    warnings: list[str] = []
    staging = task.target.staging(task.options)
    with (
        contextlib.closing(task.open(meter.opening)) as source,
        _with_example(task, source),
        released(staging),
    ):
        job = preparer.prepare(task, source, _fingerprint(task, source))
        job, clearance = preflight(job, staging, warnings.append)
        job = write(job, clearance, meter)
        if task.options.verify:
            from tpose.job.verify import verify

            verify(job, clearance.place, meter)
        _publish(job, clearance, notice)
        if warnings:
            job = replace(job, warnings=(*job.warnings, *warnings))
        every_warning = tuple(dict.fromkeys([*job.warnings, *source.warnings]))
    return Outcome(job, time.perf_counter() - started, meter.resumed, every_warning)


def dry_run(task: Task, preparer: Preparer) -> Job:
    """The first two steps of `run`, with nothing written.

    An obstacle that the user can clear away, such as an existing target, becomes a warning.
    """
    warnings: list[str] = []
    with contextlib.closing(task.open()) as source, _with_example(task, source):
        job = preparer.prepare(task, source, fingerprint="")  # taking one may list a store
        try:
            staging = DryStaging(task.target.staging(task.options), task.target.label)
            preflight(job, staging, warnings.append)
        except TposeError as error:
            if isinstance(error, OverlapError | NeighbourError):
                raise
            warnings.append(f"{error.cause} {error.remedy}")
    return replace(job, warnings=(*job.warnings, *warnings))


@contextlib.contextmanager
def _with_example(task: Task, source: Source) -> Iterator[None]:
    """Ends the remedy of a `OneArrayError` with the source and the target that would work."""
    try:
        yield
    except OneArrayError as error:
        import shlex

        first, arrays = task.sources.locations[0], source.dataset.arrays
        if len(arrays) > 1:
            inside = (name for name in arrays if error.name in (name, *ancestors(name)))
            first = replace(first, name=join(first.name or "", next(inside, next(iter(arrays)))))
        target = error.plain_target or f"{task.target.location.file_label}:x"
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
    request, target = task.options.request, task.target

    def wanted() -> dict[str, tuple[range, ...]]:
        ignored = Losses([], lambda _: None)  # `prepare` reports them
        chosen = select(source, task.sources, request, target.format, target.location, ignored)
        arrays = source.dataset.arrays
        return {
            each.source: each.axis_map.positions(arrays[each.source].shape) for each in chosen.moves
        }

    if (request.cuts or request.extract) and not task.executor.shares_files:
        source.narrow(wanted)
    return source.fingerprint()


def _publish(job: Job, clearance: Clearance, notice: Notice | None) -> None:
    """Give the result the target's name, unless the source or the target's file has changed."""
    target, staging = job.task.target, clearance.staging
    # A resumed folder job trusts a recorded target, so its data must be on the disk first.
    if clearance.journal:
        staging.sync()
    if job.source.fingerprint() != job.fingerprint:
        raise TposeError(
            f"{job.source.label} changed while it was being read.",
            "Run again once nothing is writing to it.",
        )
    if target.container_fingerprint() != clearance.container_fingerprint:
        raise TposeError(
            f"{target.location.file_label} was changed while tpose was working.",
            "Run again once nothing else is writing to it.",
        )
    if notice:
        notice(clearance.place)
    around = target.format.publishing(target.location)
    staging.publish(
        clearance.place, target.location.name, around, replace=job.task.options.overwrite
    )


@contextlib.contextmanager
def released(staging: Staging) -> Iterator[None]:
    """Release the staging when the `with` block ends, whatever happens in that block."""
    try:
        yield
    finally:
        try:
            staging.release()
        except BaseException:  # a signal may interrupt the removal of a large store
            staging.release()
            raise
