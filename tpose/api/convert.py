"""`convert` and `plan`: the command as functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpose import formats
from tpose.api.job import prepare
from tpose.api.options import Options, parse_options
from tpose.api.results import Plan, Report
from tpose.api.run import Listener, run
from tpose.api.target import Target, check_replacement, find_target
from tpose.core import machine
from tpose.core.errors import TposeError, UsageError
from tpose.formats.base import Reading, Source


def convert(
    source: Any,
    target: Any,
    axes: Any = None,
    *,
    memory: int | str | None = None,
    chunks: Any = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Any,
) -> Report:
    """Permute the axes of the arrays at `source` into `target`, and return a report.

    The keywords are the command's options, with underscores for hyphens. `memory` caps what
    tpose adds to the process: 1G by default, less on a small machine. `progress` is called on
    this thread with a named tuple `(done, total, stage)`, in bytes.
    """
    if progress and not callable(progress):
        raise UsageError("progress is not a function.", "Give one that takes (done, total, stage).")
    baseline = machine.resident_memory()
    given = parse_options(
        axes, baseline, memory=memory, chunks=chunks, overwrite=overwrite, **options
    )
    return convert_with(source, target, given, progress or None)


def plan(source: Any, target: Any, axes: Any = None, **options: Any) -> Plan:
    """What `convert` would do with the same arguments. Nothing is written."""
    options.pop("progress", None)
    return plan_with(source, target, parse_options(axes, machine.resident_memory(), **options))


def convert_with(source: Any, target: Any, options: Options, progress: Listener | None) -> Report:
    """`convert`, with its options parsed."""
    return run(*_ends(source, target, options), options, progress)


def plan_with(source: Any, target: Any, options: Options) -> Plan:
    """`plan`, with its options parsed."""
    open_source, found = _ends(source, target, options)
    with contextlib.closing(open_source()) as opened:
        result = prepare(opened, found, options).plan
    try:
        check_replacement(found, options)
    except TposeError as error:
        return replace(result, warnings=(*result.warnings, f"{error.cause} {error.remedy}"))
    return result


def _ends(source: Any, target: Any, options: Options) -> tuple[Callable[[], Source], Target]:
    location = formats.target_location(target, format_given=options.format is not None)
    found = find_target(location, options)
    reading = Reading(found.format.name, spool=options.verify, scratch=options.scratch)
    return functools.partial(formats.open_source, formats.source_location(source), reading), found
