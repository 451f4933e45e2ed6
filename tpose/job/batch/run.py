"""A folder job from top to bottom: survey, refuse what cannot work, then take each file in turn."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tpose.core.errors import ExistsError, TposeError, UsageError, listing, os_errors
from tpose.core.options import FORMAT, OVERWRITE, RECURSIVE, RESUME, TARGET_FOLDER
from tpose.datasets.sources import Sources
from tpose.engine.progress import COMPILING, Listener, Progress
from tpose.executors.base import Executor
from tpose.formats.file_names import written_files
from tpose.job.batch import copying, indexes
from tpose.job.batch.finished import Receipts
from tpose.job.batch.garbage import Collector
from tpose.job.batch.outcome import FolderOutcome
from tpose.job.batch.steps import Conversion, Copy, Failure, Step, without_frames
from tpose.job.batch.survey import FolderSurvey
from tpose.job.batch.tree import source_tree
from tpose.job.batch.twins import Precedent
from tpose.job.options import Options, local_executor
from tpose.job.overlap import (
    files_of,
    refuse_read_targets,
    refuse_replaced_lists,
    refuse_shared_targets,
)
from tpose.job.prepare import Preparer
from tpose.job.target import Target
from tpose.job.task import Task
from tpose.publish.place import Notice
from tpose.storage.folders import listed_once
from tpose.storage.identity import Footprint
from tpose.storage.locations import Location

T = TypeVar("T")


@listed_once()
def each_file(
    sources: Sequence[Location],
    folder: Location,
    options: Options,
    executor: Executor,
    work: Callable[[Task, Listener | None, Preparer, Notice | None], T],
    repeated: Callable[[T, Conversion, float], T],
    listener: Listener | None,
    *,
    writes: bool,
) -> FolderOutcome[T]:
    """Do `work` for each file that is converted. Unless the job `writes`, nothing is copied.

    `repeated` gives the result for a twin (see `twins.py`), from that of the file before it and
    the seconds that the twin took.
    """
    survey, folders = _survey(sources, folder, options)
    steps, warnings = survey.steps, survey.warnings
    _check_targets(steps, folder, folders, options)
    for path in folders if writes and not folder.is_remote else ():
        with os_errors(f"create the folder {path}"):
            os.makedirs(path, exist_ok=True)

    results: list[T] = []
    failures, skipped, copied, not_on_cluster = [], [], [], []
    precedent: Precedent | None = None  # the job of the last result
    failed_targets: set[str] = set()
    preparer = Preparer(sum(isinstance(step, Conversion) for step in steps))
    bar = _Bar(listener, sum(map(_weight, steps)), len(steps))
    receipts, collector = Receipts(folder, options) if options.resume else None, Collector()
    for step in steps:
        bar.begin(_weight(step))
        collector.collect_if_grown()
        try:
            if isinstance(step, Failure):
                raise step.error
            if isinstance(step, Conversion):
                started = time.perf_counter()
                if precedent and precedent.follow(step):
                    results.append(repeated(results[-1], step, time.perf_counter() - started))
                    bar.copied(step.nbytes)
                    continue
                is_local = _is_beyond_cluster(step, executor)
                chosen = local_executor(options) if is_local else executor
                task = Task.of([step.source], step.target, step.options, chosen)
                receipt = receipts.of_conversion(task) if receipts else None
            else:
                indexes.check_shards(step, failed_targets)
                receipt = receipts.of_copy(step) if receipts else None
            notice = receipt.write if receipt else None
            if receipt and receipt.is_valid(tidy=writes):
                skipped.append(str(step.target))
            elif isinstance(step, Conversion):
                not_on_cluster += [str(step.source)] if is_local else []
                results.append(work(task, bar.converted if listener else None, preparer, notice))
                precedent = Precedent.of(preparer.latest) if writes and preparer.latest else None
            else:
                if writes:
                    copying.copy(step, options, bar.copied, notice)
                else:
                    _warn_if_in_the_way(step, options, warnings)
                copied.append(step)
        except TposeError as error:
            failed_targets.update(_targets(step))
            failures.append((str(step.source), _in_folder_job(error, step, options)))
    bar.finish()
    if not_on_cluster:
        warnings.append(
            "only Zarr can be written by a cluster, so this machine converts "
            f"{listing(not_on_cluster, 3)}; to use the workers, add {FORMAT('zarr')}."
        )
    return FolderOutcome(
        folder.file_label,
        writes,
        tuple(results),
        tuple(failures),
        tuple(skipped),
        tuple(copied),
        survey.matches.unruled,
        tuple(warnings),
    )


def _survey(
    sources: Sequence[Location], folder: Location, options: Options
) -> tuple[FolderSurvey, list[str]]:
    """What becomes of each file, and the folders of the target."""
    survey = FolderSurvey(folder.path, options)
    if not options.recursive:
        survey.add_sources(sources)
        return survey, [folder.path]
    if len(sources) > 1:
        raise UsageError(
            f"{RECURSIVE} takes one folder, and {len(sources)} sources are given.",
            f"Name the folder that holds them, or leave out {RECURSIVE}.",
        )
    tree = source_tree(sources[0], folder)
    survey.add_tree(tree)
    return survey, [os.path.join(folder.path, n) if n else folder.path for n in tree.folders]


def _is_beyond_cluster(step: Conversion, executor: Executor) -> bool:
    """Whether a target of `-r` is written locally, since a cluster can write only Zarr."""
    options = step.options
    if not (executor.shares_files and options.recursive):
        return False
    return not Target.find(step.target, options).is_store


def _check_targets(
    steps: Sequence[Step], folder: Location, folders: Sequence[str], options: Options
) -> None:
    """Refuse two sources with one target, and a target that would replace what the job reads."""
    if folder.is_remote and (copies := [step.source for step in steps if isinstance(step, Copy)]):
        raise UsageError(
            f"tpose only converts into a bucket, so {listing(copies, 3)} cannot be copied.",
            "Name the files to convert, "
            f"with {TARGET_FOLDER.usage} and {FORMAT('zarr')} in place of {RECURSIVE}.",
        )
    ends = [(str(step.source), Footprint.of(path)) for step in steps for path in _targets(step)]
    # Every target lies within one of the folders, so only a folder in a target's own place counts.
    paths = {each.path for _, each in ends}
    in_the_way = [("a folder of the source", Footprint.of(p)) for p in folders if p in paths]
    refuse_shared_targets([*in_the_way, *ends])
    # In a bucket, only a file is replaced, and each job guards its own source.
    if not folder.is_remote:
        refuse_read_targets(_read(steps), (each for _, each in ends))
        refuse_replaced_lists(options.request.list_files, (each for _, each in ends))


def _read(steps: Sequence[Step]) -> Iterator[Footprint]:
    """All that the steps read. It opens each source, so it is asked only if a target exists."""
    yield from files_of(_location(step.source) for step in steps)
    for step in steps:
        if isinstance(step, Conversion) and step.options.overwrite and not step.source.is_pipe:
            sources = Sources((step.source,), step.options.reading, None)
            # A source that cannot be opened fails in its turn.
            with contextlib.suppress(TposeError), contextlib.closing(sources.open()) as source:
                yield from source.footprints()


def _targets(step: Step) -> tuple[str, ...]:
    if isinstance(step, Conversion):
        return written_files(step.target.path, step.options.format)
    return (step.target,) if isinstance(step, Copy) else ()


def _location(place: Location | str) -> Location:
    return place if isinstance(place, Location) else Location(place)


def _warn_if_in_the_way(step: Copy, options: Options, warnings: list[str]) -> None:
    try:
        copying.check_replacement(step.source, step.target, options)
    except TposeError as error:
        warnings.append(f"{error.cause} {error.remedy}")


def _in_folder_job(error: TposeError, step: Step, options: Options) -> TposeError:
    """An error that names its file, and may be kept until the job ends."""
    if isinstance(error, ExistsError) and error.filename:
        cause = error.cause
        if options.resume:
            cause = f"{cause.removesuffix('.')}, and is not recorded as this job's result."
        remedy = (
            f"Add {OVERWRITE} to replace what exists; "
            f"{RESUME} skips only what it has itself finished."
        )
        return ExistsError(cause, remedy, error.filename)
    if not any(str(path) in error.cause for path in (step.source, *_targets(step))):
        error.cause = f"{step.source}: {error.cause}"
        error.args = error.cause, error.remedy
    return without_frames(error)


def _weight(step: Step) -> int:
    return 0 if isinstance(step, Failure) else step.nbytes


@dataclass
class _Bar:
    """One measure of progress for the whole job, in which each file has a share by its size."""

    listener: Listener | None
    total: int
    files: int
    number: int = 0  # of the current file
    start: int = 0  # of its share
    size: int = 0
    done: int = 0

    def begin(self, size: int) -> None:
        """Go on to the next file."""
        self.number += 1
        self.start += self.size
        self.size, self.done = size, self.start

    def converted(self, now: Progress) -> None:
        """The listener of a file's own job."""
        share = self.size * now.done // now.total if now.total else self.size
        self._reach(self.start + share, COMPILING if now.stage == COMPILING else "")

    def copied(self, nbytes: int) -> None:
        """Count the bytes of a copy."""
        self._reach(self.done + nbytes)

    def finish(self) -> None:
        """Reach the end, even if the last files were skipped or failed."""
        self.size = self.total - self.start
        self._reach(self.total)

    def _reach(self, done: int, stage: str = "") -> None:
        self.done = max(self.done, min(done, self.start + self.size))
        if self.listener:
            stage = stage or f"file {self.number}/{self.files}"
            self.listener(Progress(self.done, self.total, stage))
