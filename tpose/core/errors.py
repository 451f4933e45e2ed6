"""The failures that tpose expects, each with a cause and a remedy."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from typing import Any

Warn = Callable[[str], None]
"""Takes the text of a warning."""


class TposeError(Exception):
    """Base of every expected failure. Its text gives the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}".rstrip()


class UsageError(TposeError, ValueError):
    """The request is wrong, rather than the files. It is a `ValueError` too."""


class OneArrayError(TposeError):
    """The remedy is to convert the array `name` alone, under another name or to `plain_target`.

    The code that finds the fault does not know the job's ends. The job completes the remedy with
    an example that has them.
    """

    def __init__(self, cause: str, remedy: str, name: str = "", plain_target: str = "") -> None:
        super().__init__(cause, remedy)
        self.name, self.plain_target = name, plain_target


class OneArrayUsageError(OneArrayError, UsageError):
    """The same, where the request is wrong."""


class _PathError(TposeError):
    def __init__(self, cause: str, remedy: str = "", filename: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.filename = filename

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy, self.filename)


class MissingError(_PathError):
    """A file or a store is not there. The library makes it a `FileNotFoundError` too."""


class ExistsError(_PathError):
    """A target is there already. The library makes it a `FileExistsError` too."""


class ClosedPipeError(TposeError):
    """The program that was reading the result has stopped."""


_REMEDIES = {
    errno.ENOENT: "Check the spelling of the path.",
    errno.ENOTDIR: "Check the spelling of the path.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.EACCES: "Check its permissions, or choose another place.",
    errno.EPERM: "Check its permissions, or choose another place.",
    errno.EROFS: "Choose a place that can be written.",
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some of your quota, or choose another disk.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or choose another file system.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENAMETOOLONG: "Use a shorter name.",
}


class os_errors:
    """Turns the system's errors into ours. `action` completes the words "cannot ..."."""

    __slots__ = ("_action",)  # a class is faster than `contextmanager`, for every read and write

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, BrokenPipeError):
            raise ClosedPipeError(f"cannot {self._action}: the pipe was closed.") from error
        if isinstance(error, OSError):
            reason = os.strerror(error.errno).lower() if error.errno else str(error)
            remedy = _REMEDIES.get(error.errno or 0, "Check the file and its disk, then try again.")
            cause = f"cannot {self._action}: {reason}."
            if error.errno == errno.ENOENT:
                if self._action.startswith("write "):
                    remedy = "Create its folder first, or check the spelling of the path."
                raise MissingError(cause, remedy, error.filename) from error
            raise TposeError(cause, remedy) from error


def busy(label: str) -> TposeError:
    """The error for a target that is locked."""
    return TposeError(
        f"another run of tpose is writing {label}.", "Wait for it to end, or choose another target."
    )


def changed_while_read(label: object) -> TposeError:
    """The error for a source that another program writes to."""
    return TposeError(
        f"{label} changed while it was being read.", "Run again once nothing is writing to it."
    )


def changed_meanwhile(label: str) -> TposeError:
    """The error for an existing target that another program has written to since it was read."""
    return TposeError(
        f"{label} was changed while tpose was working.",
        "Run again once nothing else is writing to it.",
    )


def damaged(cause: str) -> TposeError:
    """The error for a source that is cut short, or that contradicts itself."""
    return TposeError(cause, "Fetch it or save it again.")


def printable(text: str) -> str:
    """Text with its control characters escaped, so that a name cannot steer a terminal or a log."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(value: object, limit: int = 200) -> str:
    """A value from outside, cut to a length that suits a message."""
    text = str(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def listing(names: list[str], limit: int = 12) -> str:
    """Names joined for a message; a long list ends with the number left out."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(brief(name) for name in names[:limit]) + more


def merged_by_target(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Each text of these (target, text) once. Targets that cannot hold the same share a line."""
    found: dict[str, list[str]] = {}
    for target, text in warnings:
        if text.startswith(f"{target} cannot hold "):
            found.setdefault(text.removeprefix(target), []).append(target)
        else:
            found.setdefault(text, [])
    return [listing(targets, 3) + text for text, targets in found.items()]
