"""`convert` and `plan`: the command as functions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tpose import formats
from tpose.api.folder import Batch, complete, each_file
from tpose.api.job import Planner, Sources, prepare
from tpose.api.moving import Listener
from tpose.api.options import Options, parse_options
from tpose.api.results import Plan, Report
from tpose.api.run import run
from tpose.api.target import check_replacement, find_target, refuse_sources_as_targets
from tpose.core import machine
from tpose.core.errors import TposeError, UsageError
from tpose.formats.locations import Location


def convert(
    source: Any,
    target: Any = None,
    axes: Any = None,
    *,
    memory: int | str | None = None,
    chunks: Any = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Any,
) -> Any:
    """Permute the axes of the arrays at `source` into `target`, and return a report.

    The keywords are the command's options, with underscores for hyphens. `source` is a list with
    `stack`, `concat` or `target_folder`. `memory` caps what tpose adds to the process: 1G by
    default, less on a small machine. `progress` is called on this thread with a named tuple
    `(done, total, stage)`, in bytes.
    """
    if progress and not callable(progress):
        raise UsageError("progress is not a function.", "Give one that takes (done, total, stage).")
    options |= {"memory": memory, "chunks": chunks, "overwrite": overwrite}
    given = parse_options(axes, machine.resident_memory(), **options)
    result = convert_with(source, target, given, progress or None)
    return complete(result) if isinstance(result, Batch) else result


def plan(source: Any, target: Any = None, axes: Any = None, **options: Any) -> Any:
    """What `convert` would do with the same arguments. Nothing is written."""
    options.pop("progress", None)
    result = plan_with(source, target, parse_options(axes, machine.resident_memory(), **options))
    return complete(result) if isinstance(result, Batch) else result


def convert_with(
    source: Any, target: Any, options: Options, progress: Listener | None
) -> Report | Batch[Report]:
    """`convert`, with its options parsed."""
    sources, place = _locations(source, target, options)
    planner = Planner(1 if options.target_folder is None else len(sources))

    def one(
        sources: list[Location], place: Location, options: Options, progress: Listener | None
    ) -> Report:
        target = find_target(place, options)
        return run(Sources.of(sources, target, options), target, options, progress, planner)

    with _on_cluster(options) as options:
        if options.target_folder is None:
            return one(sources, place, options, progress)
        return each_file(sources, place.path, options, one, progress, create=True)


def plan_with(source: Any, target: Any, options: Options) -> Plan | Batch[Plan]:
    """`plan`, with its options parsed."""
    sources, place = _locations(source, target, options)
    with _on_cluster(options) as options:
        if options.target_folder is None:
            return _plan(sources, place, options, None)
        return each_file(sources, place.path, options, _plan, None, create=False)


@contextlib.contextmanager
def _on_cluster(options: Options) -> Iterator[Options]:
    if options.scheduler is None:
        yield options
        return
    from tpose.api.cluster import connected

    with connected(options.scheduler, options.gpu) as cluster:
        yield replace(options, cluster=cluster, threads=options.threads or cluster.threads)


def _plan(sources: list[Location], place: Location, options: Options, _: Listener | None) -> Plan:
    target = find_target(place, options)
    with contextlib.closing(Sources.of(sources, target, options).open()) as opened:
        result = prepare(opened, target, options).plan
    try:
        check_replacement(target, options)
        if place.is_remote:
            target.stage(options).check()
    except TposeError as error:
        return replace(result, warnings=(*result.warnings, f"{error.cause} {error.remedy}"))
    return result


def _locations(source: Any, target: Any, options: Options) -> tuple[list[Location], Location]:
    listed = isinstance(source, Iterable) and not isinstance(source, str | bytes | os.PathLike)
    given = list(source) if listed and not hasattr(source, "shape") else [source]
    sources = [formats.source_location(each) for each in given]
    if not sources or (len(sources) > 1 and not options.join and options.target_folder is None):
        raise UsageError(
            f"{len(sources)} sources are given for one target.",
            "Give one source, or join several with --stack or --concat, or use -t FOLDER.",
        )
    if (target is None) == (options.target_folder is None):
        raise UsageError("a job has one target, or one target folder.", "Give exactly one of them.")
    if options.target_folder is not None:
        return sources, Location(options.target_folder)
    place = formats.target_location(target, format_given=options.format is not None)
    if options.join:
        refuse_sources_as_targets(sources, [place])
    return sources, place
