"""Turns the failure of a library that reads a file into a message about that file."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from tpose.core.environment import explained
from tpose.core.errors import TposeError, brief
from tpose.core.options import MEMORY


@contextmanager
def report_as_damaged(label: str, what: str) -> Iterator[None]:
    """Report a failure as damage, since libraries signal damage with exceptions of every class.

    A lack of memory or of a library says nothing about the file, and is reported as what it is.
    """
    try:
        yield
    except TposeError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise TposeError(
                f"the system ran out of memory while decoding {what} of {label}.",
                f"Free some memory, raise its limit (ulimit -v), or give a smaller {MEMORY}.",
            ) from error
        if cause := explained(error):
            raise cause from error
        if _is_missing_library(error):
            raise TposeError(
                f"decoding {what} of {label} needs a library that is missing: {brief(error)}.",
                "Install that library beside tpose, then run again.",
            ) from error
        raise TposeError(
            f"{label} is damaged: cannot decode {what}: {brief(error) or type(error).__name__}.",
            "Restore it from a backup, or fetch it again.",
        ) from error


def _is_missing_library(error: Exception) -> bool:
    from numcodecs.errors import UnknownCodecError

    return isinstance(error, ImportError | UnknownCodecError)
