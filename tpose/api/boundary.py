"""Gives a caller of the library errors that are also of Python's own classes."""

from __future__ import annotations

import contextlib
import errno
import logging
from collections.abc import Iterator

from tpose.core.environment import explained
from tpose.core.errors import ExistsError, MissingError, TposeError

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
def library_call() -> Iterator[None]:
    """Wrap a library call, so that its errors fit Python's own classes."""
    try:
        yield
    except TposeError as error:
        if (public := public_error(error)) is error:
            raise
        raise public.with_traceback(error.__traceback__) from error.__cause__
    except Exception as error:
        if cause := explained(error):
            raise cause from error
        raise


def public_error(error: TposeError) -> TposeError:
    """The error, of Python's own class too where one fits."""
    if isinstance(error, MissingError | ExistsError) and not isinstance(error, OSError):
        kind = SourceNotFoundError if isinstance(error, MissingError) else TargetExistsError
        return kind(error.cause, error.remedy, error.filename)
    return error
