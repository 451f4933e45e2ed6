"""A folder job: each source goes to a target of its own, and one failure stops no other."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tpose import formats
from tpose.core.errors import TposeError, UsageError, os_errors
from tpose.engine.progress import Listener, Progress
from tpose.executors.base import Executor
from tpose.job.options import Options
from tpose.job.overlap import refuse_sources_as_targets
from tpose.job.prepare import Preparer, Task
from tpose.job.target import Target
from tpose.storage.locations import Location

T = TypeVar("T")


@dataclass(frozen=True)
class FolderOutcome(Generic[T]):
    """What became of each file."""

    results: tuple[T, ...]
    failures: tuple[tuple[str, TposeError], ...]  # by source
    skipped: tuple[str, ...]  # targets that `resume` found there


def each_file(
    sources: Sequence[Location],
    place: Location,
    options: Options,
    executor: Executor,
    work: Callable[[Task, Listener | None, Preparer], T],
    listener: Listener | None,
    *,
    writes: bool,
) -> FolderOutcome[T]:
    """Do `work` for each source."""
    folder, preparer = place.path, Preparer(len(sources))
    targets = [_target(source, folder, options) for source in sources]
    seen: dict[Location, Location] = {}
    for source, target in zip(sources, targets, strict=True):
        if target in seen:
            raise UsageError(
                f"{seen[target]} and {source} would both be written to {target}.",
                "Rename one of them, or convert them into different folders.",
            )
        seen[target] = source
    refuse_sources_as_targets(sources, targets)
    if writes and not Location(folder).is_remote:
        with os_errors(f"create the folder {folder}"):
            os.makedirs(folder, exist_ok=True)

    results, failures, skipped = [], [], []
    listeners = _listeners(sources, listener)
    for source, target, watch in zip(sources, targets, listeners, strict=True):
        try:
            own = _with_format(source, target, options)
            if options.resume and Target.find(target, own).stage(own).is_finished():
                skipped.append(str(target))
            else:
                results.append(work(Task.of([source], target, own, executor), watch, preparer))
        except TposeError as error:
            failures.append((str(source), error.with_traceback(None)))
    return FolderOutcome(tuple(results), tuple(failures), tuple(skipped))


def _target(source: Location, folder: str, options: Options) -> Location:
    if source.path == "-":
        raise UsageError("standard input has no name to keep in a folder.", "Give it a target.")
    name = os.path.basename(source.file_label if source.is_remote else os.path.abspath(source.path))
    if options.format:
        stem, known = formats.split_suffix(name)
        name = name if known == options.format else stem + formats.usual_suffix(options.format)
    return Location(os.path.join(folder, name))


def _with_format(source: Location, target: Location, options: Options) -> Options:
    """A name that does not say its format keeps the source's."""
    if options.format or formats.split_suffix(target.path)[1]:
        return options
    if source.is_pipe:  # a look would take its start away
        return replace(options, format="raw" if options.reading.raw else "npy")
    with contextlib.closing(formats.open_source(source, options.reading)) as opened:
        found = opened.dataset.format
    return replace(options, format=formats.written_as(found))


def _listeners(sources: Sequence[Location], listener: Listener | None) -> Iterator[Listener | None]:
    """One bar for all files, each weighing its size on disk."""
    if listener is None:
        yield from [None] * len(sources)
        return
    sizes = [os.path.getsize(s.path) if os.path.isfile(s.path) else 1 << 20 for s in sources]
    before, total = 0, sum(sizes)
    for number, size in enumerate(sizes, 1):
        start = Progress(before, total, f"file {number}/{len(sizes)}")
        yield functools.partial(_tell_share, listener, start, size)
        before += size


def _tell_share(listener: Listener, start: Progress, size: int, now: Progress) -> None:
    share = size * now.done // now.total if now.total else size
    listener(start._replace(done=start.done + share))
