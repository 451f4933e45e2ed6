"""Does what a command line asks, and shows the outcome."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from typing import Any

from tpose import formats
from tpose.api.jobs import convert_with, plan_with
from tpose.api.options import parse_options
from tpose.cli.messages import complain, say, show, show_json, warn
from tpose.cli.signals import finish_regardless
from tpose.core.errors import UsageError, listing
from tpose.formats.base import Reading
from tpose.job.options import Options

_NUMBERS = re.compile(r"[-0-9.,:()\[\]]*[0-9:][-0-9.,:()\[\]]*")


def act(
    *,
    paths: tuple[str, ...],
    output: str | None,
    info: bool,
    dry_run: bool,
    json: bool,
    quiet: bool,
    verbose: bool,
    progress: bool,
    **given: Any,
) -> int:
    """Run one command line, as `arguments.parse` has read it, and return the exit status."""
    # A repeatable option that was not typed is ().
    options = parse_options({key: value for key, value in given.items() if value != ()}, 0)
    if info:
        from tpose.cli.info import show_info

        return show_info(paths, options, json=json, verbose=verbose)
    sources, target = _ends(paths, output, options)
    if given["raw"]:
        warn(_ambiguous_type_warnings(given["raw"], options.reading))
    if json and not dry_run and target and _is_standard_output(target):
        raise UsageError(
            "--json and the array would share standard output.", "Leave out --json, or name a file."
        )
    visible = not quiet and not dry_run and (progress or sys.stderr.isatty())
    result: Any
    if dry_run:
        result = plan_with(sources, target, options)
    elif visible:
        from tpose.cli.progress import Display

        with contextlib.closing(Display()) as display:
            result = convert_with(sources, target, options, display, finish_regardless)
    else:
        result = convert_with(sources, target, options, None, finish_regardless)
    if json:
        show_json(result.to_dict())
    elif dry_run:
        show(result.lines(verbose=verbose))
    warn(result.warnings)
    failures = result.failures if options.recursive or options.target_folder is not None else ()
    complain(*(error for _, error in failures))
    if visible or (verbose and not dry_run and not quiet):
        for line in result.summary():
            say(line)
    return 1 if failures else 0


def _ends(
    paths: tuple[str, ...], output: str | None, options: Options
) -> tuple[tuple[str, ...], str | None]:
    """The sources and the target."""
    if options.combines and output is None:
        raise UsageError(
            "a job of several sources takes its target as an option, so that no source becomes it.",
            "Add -o TARGET.",
        )
    named = output is not None or options.target_folder is not None
    if len(paths) < (1 if named else 2):
        cause = f"{paths[0]} has no target." if paths else "no source is given."
        usage = "-r SOURCE_FOLDER TARGET_FOLDER" if options.recursive else "SOURCE TARGET"
        raise UsageError(cause, f"Write tpose {usage} --axes 0,2,3,1, or see tpose --help.")
    if len(paths) == 2 and not named:
        return paths[:1], paths[1]
    # Beside two paths, a word may be an axis name; among many sources, only numbers stand out.
    if stray := [word for word in paths if _is_stray(word, numbers_only=named)]:
        raise UsageError(
            f"{listing(stray, 5)}: no such file, and not part of an option.",
            "Write an order of axes after --axes, without spaces, as in --axes 0,2,3,1; "
            "put any other value that has spaces in quotes.",
        )
    if not named:
        import shlex

        last = shlex.quote(paths[-1])
        remedy = f"To join the sources, write --stack or --concat AXIS, and -o {last}; "
        remedy += "to convert each by itself, give -t FOLDER."
        if options.recursive:
            remedy = "With -r, give one source folder and one target folder."
        elif paths[-1].endswith("/") or not formats.split_suffix(paths[-1])[1]:
            remedy = f"To convert each source into that folder, write -t {last}."
        elif os.path.lexists(paths[-1]):  # it may well be the last match of a glob
            remedy = "For several sources, add -t FOLDER, or --stack -o TARGET."
        raise UsageError(f"{len(paths)} paths are given: {listing(list(paths), 5)}.", remedy)
    return paths, output


def _is_standard_output(target: str) -> bool:
    """Whether a target is standard output under any name, such as /dev/fd/1 or a link to it."""
    if target in ("-", "/dev/stdout"):
        return True
    try:
        status = os.stat(target)
        return os.path.samestat(status, os.fstat(1)) and not stat.S_ISCHR(status.st_mode)
    except (OSError, ValueError):
        return False


def _is_stray(word: str, *, numbers_only: bool) -> bool:
    """Whether a path is more likely a piece of an order of axes or of a shape."""
    likely = _NUMBERS.fullmatch(word) or (not numbers_only and re.fullmatch(r"\w[\w,:]*", word))
    return bool(likely) and not os.path.lexists(word)


def _ambiguous_type_warnings(raw: str, reading: Reading) -> list[str]:
    """Warn of `--raw u8`, which is 8 bits to Rust and ffmpeg but 8 bytes to NumPy.

    Only a shape with a -1 needs the warning, since the file's size refutes any other.
    """
    kind = raw.partition(":")[0].strip().lstrip("<>=|")
    meant = {"u8": "uint8", "i8": "int8", "f16": "float16"}.get(kind)
    if meant is None or reading.raw is None or -1 not in reading.raw.shape:
        return []
    return [f"{kind} is read as NumPy's {reading.raw.dtype.name}; if you mean {meant}, write that."]
