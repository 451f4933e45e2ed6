"""Translates errors and warnings for a caller of the library: flags become keywords."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tpose.api.batch import Batch
from tpose.api.keywords import SWITCHES
from tpose.api.reports import Report
from tpose.core.errors import ExistsError, MissingError, TposeError
from tpose.core.quoted import note_quoted, noting_quoted
from tpose.text.keywords import Respelling

LOGGER = logging.getLogger("tpose")
LOGGER.addHandler(logging.NullHandler())


# Inside tpose these errors are not OSErrors, because the handlers around system calls would catch
# them. They become OSErrors only here, on their way to the caller.
class SourceNotFoundError(MissingError, FileNotFoundError):
    """A source, or the folder of a target, does not exist."""

    errno = errno.ENOENT


class TargetExistsError(ExistsError, FileExistsError):
    """The target exists, and `overwrite=True` was not given."""

    errno = errno.EEXIST


@contextlib.contextmanager
def library_call(*arguments: object) -> Iterator[Respelling]:
    """Wrap a library call, so that its errors name keywords and fit Python's own classes.

    It yields the function that respells the call's warnings. `arguments` are the caller's own.
    """
    given = {text for argument in arguments for text in _strings(argument)}
    with noting_quoted() as quoted:
        note_quoted(given)
        respell = Respelling(SWITCHES, given, quoted)
        try:
            yield respell
        except TposeError as error:
            if (public := public_error(error, respell)) is error:
                raise
            raise public.with_traceback(error.__traceback__) from error.__cause__


def public_error(error: TposeError, respell: Respelling) -> TposeError:
    """The error with keywords for flags, and of Python's own class too, where one fits."""
    error.args = error.cause, error.remedy = respell(error.cause), respell(error.remedy)
    if isinstance(error, MissingError | ExistsError) and not isinstance(error, OSError):
        kind = SourceNotFoundError if isinstance(error, MissingError) else TargetExistsError
        return kind(error.cause, error.remedy, error.filename)
    return error


def respelled(result: Any, respell: Respelling) -> Any:
    """A plan, a report or a batch of them, with keywords for the flags in its messages."""
    if isinstance(result, Batch):
        results = tuple(respelled(each, respell) for each in result.results)
        failures = tuple((name, public_error(error, respell)) for name, error in result.failures)
        return replace(
            result,
            results=results,
            failures=failures,
            folder_warnings=tuple(map(respell, result.folder_warnings)),
        )
    if not result.warnings:
        return result
    if isinstance(result, Report):
        result = replace(result, plan=respelled(result.plan, respell))
    return replace(result, warnings=tuple(map(respell, result.warnings)))


def _strings(value: Any, depth: int = 2) -> Iterable[str]:
    """The text in an argument. An iterator is left alone, since reading it would use it up."""
    if isinstance(value, str | bytes | os.PathLike):
        return [os.fsdecode(value)]
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if depth and isinstance(items, list | tuple):
        return [text for item in items for text in _strings(item, depth - 1)]
    return []
