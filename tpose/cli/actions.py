"""Does what a command line asks, and shows the outcome."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from tpose import formats
from tpose.api.convert import convert_with, plan_with
from tpose.api.folder import Batch
from tpose.api.options import parse_options
from tpose.cli.messages import complain, say, show, show_json, warn
from tpose.cli.progress import Display
from tpose.core.errors import TposeError, UsageError, listing
from tpose.formats.base import Reading


def act(
    *,
    paths: tuple[str, ...],
    axes: str | None,
    output: str | None,
    info: bool,
    dry_run: bool,
    json: bool,
    quiet: bool,
    progress: bool,
    **given: Any,
) -> int:
    """Returns the exit status."""
    options = parse_options(axes, 0, **given)
    if info:
        return _info(paths, options.reading, json=json)
    if options.join and output is None:
        raise UsageError(
            "--stack and --concat take their target as an option, so that no source becomes it.",
            "Add -o TARGET.",
        )
    sources, target = paths, output
    if output is None and options.target_folder is None:
        if len(paths) != 2:
            raise _wrong_paths(paths)
        sources, target = paths[:1], paths[1]
    if json and not dry_run and target in ("-", "/dev/stdout"):
        raise UsageError(
            "--json and the array would share standard output.", "Leave out --json, or name a file."
        )
    visible = not quiet and not dry_run and (progress or sys.stderr.isatty())
    result: Any
    if dry_run:
        result = plan_with(sources, target, options)
    else:
        with contextlib.closing(Display()) as display:
            result = convert_with(sources, target, options, display if visible else None)
    if json:
        show_json(result.to_dict())
    elif dry_run:
        show(result.lines())
    warn(result.warnings)
    failures = result.failures if isinstance(result, Batch) else ()
    for _, error in failures:
        complain(error)
    if visible:
        say(str(result))
    return 1 if failures else 0


def _wrong_paths(paths: tuple[str, ...]) -> UsageError:
    if len(paths) < 2:
        cause = f"{paths[0]} has no target." if paths else "no source and target are given."
        return UsageError(cause, "Write tpose SOURCE TARGET --axes 0,2,3,1, or see tpose --help.")
    remedy = (
        "Give one source and one target; for several sources, add -t FOLDER, or --stack -o TARGET."
    )
    if all(word.strip("(),[]").lstrip("-").isdigit() for word in paths[-1:]):
        remedy = "Write an order of axes without spaces, as in --axes 0,2,3,1, or in quotes."
    return UsageError(f"{len(paths)} paths are given: {listing(list(paths), 5)}.", remedy)


def _info(paths: tuple[str, ...], reading: Reading, *, json: bool) -> int:
    from tpose.cli.info import as_dict, as_tree

    if not paths:
        raise UsageError("--info has no source.", "Write tpose --info SOURCE.")
    documents, status = [], 0
    for path in paths:
        try:
            location = formats.source_location(path)
            with contextlib.closing(formats.open_source(location, reading)) as source:
                dataset, warnings = source.dataset, source.warnings
        except TposeError as error:
            complain(error)
            status = 1
            continue
        documents.append(as_dict(str(location), dataset)) if json else show(
            as_tree(str(location), dataset)
        )
        warn(warnings)
    if documents:
        show_json(documents if len(paths) > 1 else documents[0])
    return status
