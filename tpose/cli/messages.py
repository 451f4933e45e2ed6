"""Text for people and for programs. What comes from a file is never taken as markup."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable

from tpose.core.errors import TposeError, os_errors, printable


def emit(text: str) -> None:
    """Write text to standard error as it is. A closed standard error does not fail the job."""
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(text: str) -> None:
    """One line on standard error."""
    emit(f"{printable(text)}\n")


def warn(warnings: Iterable[str]) -> None:
    """Print warnings, which are shown even with --quiet."""
    for text in warnings:
        say(f"tpose: warning: {text}")


def complain(*errors: TposeError) -> None:
    """Print each cause, then its remedy. Consecutive errors with one remedy share it."""
    for remedy, alike in itertools.groupby(errors, lambda error: error.remedy):
        for error in alike:
            say(f"tpose: {error.cause}")
        if remedy:
            say(remedy)


def show(lines: Iterable[str]) -> None:
    """Lines on standard output."""
    text = "".join(f"{printable(line)}\n" for line in lines)
    encoding = sys.stdout.encoding if sys.stdout else None
    with (
        os_errors("write standard output"),
        open(1, "w", encoding=encoding, errors="backslashreplace", closefd=False) as out,
    ):
        out.write(text)


def show_json(value: object) -> None:
    """One JSON document on standard output."""
    import json

    show(json.dumps(value, indent=2).splitlines())
