"""A folder job: each source goes to a target of its own, and one failure stops no other."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tpose import formats
from tpose.api.moving import Listener
from tpose.api.options import Options
from tpose.api.results import Plan, Progress, Report
from tpose.api.target import find_target, is_pipe, refuse_sources_as_targets
from tpose.core.errors import TposeError, UsageError, attempt, listing
from tpose.core.sizes import format_size
from tpose.formats.locations import Location

T = TypeVar("T", Plan, Report)


@dataclass(frozen=True)
class Batch(Generic[T]):
    """The plans or reports of a folder job."""

    results: tuple[T, ...]
    failures: tuple[tuple[str, TposeError], ...]  # by source
    skipped: tuple[str, ...]  # targets that `resume` found there

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of all files."""
        return tuple(dict.fromkeys(text for result in self.results for text in result.warnings))

    def to_dict(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        return {
            "files": [result.to_dict() for result in self.results],
            "failures": [{"source": name, "error": str(error)} for name, error in self.failures],
            "skipped": self.skipped,
        }

    def lines(self) -> list[str]:
        """Each plan's table."""
        return _tables(self.results)

    def __str__(self) -> str:
        results = self.results
        nbytes = sum(each.nbytes for each in results)
        summary = [
            f"{len(results)} {'file' if len(results) == 1 else 'files'}",
            format_size(nbytes),
        ]
        if self.skipped:
            summary.append(f"{len(self.skipped)} already there")
        if self.failures:
            summary.append(f"{len(self.failures)} failed")
        return "\n".join([*self.lines(), ", ".join(summary)])

    __repr__ = __str__


def _tables(results: Sequence[object]) -> list[str]:
    return [line for each in results if isinstance(each, Plan) for line in ("", *each.lines())][1:]


class FolderError(TposeError):
    """Some files of a folder job failed. `report` tells of all of them."""

    report: Any = None


def each_file(
    sources: Sequence[Location],
    folder: str,
    options: Options,
    job: Callable[[list[Location], Location, Options, Listener | None], T],
    listener: Listener | None,
    *,
    create: bool,
) -> Batch[T]:
    """Do `job` for each source."""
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
    if create and not Location(folder).is_remote:
        with attempt(f"create the folder {folder}"):
            os.makedirs(folder, exist_ok=True)

    results, failures, skipped = [], [], []
    listeners = _listeners(sources, listener)
    for source, target, watch in zip(sources, targets, listeners, strict=True):
        try:
            own = _with_format(source, target, options)
            if options.resume and find_target(target, own).stage(own).is_finished():
                skipped.append(str(target))
            else:
                results.append(job([source], target, own, watch))
        except TposeError as error:
            failures.append((str(source), error.with_traceback(None)))
    return Batch(tuple(results), tuple(failures), tuple(skipped))


def complete(batch: Batch[T]) -> Batch[T]:
    """The batch, unless a file failed."""
    if batch.failures:
        causes = listing([error.cause.rstrip(".") for _, error in batch.failures], 3)
        error = FolderError(
            f"{len(batch.failures)} of the files failed: {causes}.",
            "The others are done; this error's report attribute lists them all.",
        )
        error.report = batch
        raise error
    return batch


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
    if is_pipe(source):  # a look would take its start away
        return replace(options, format="raw" if options.reading.raw else "npy")
    with contextlib.closing(formats.open_source(source, options.reading)) as opened:
        found = opened.dataset.format
    return replace(options, format=formats.named("netcdf" if found == "netcdf3" else found))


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
