"""What a job asks before it replaces a file or a store that it finds in its target's place."""

from __future__ import annotations

import os

from tpose.core.errors import ExistsError, TposeError
from tpose.core.options import OVERWRITE


def link_followed(path: str) -> str:
    """The path to write to. tpose writes through a link, as `cp` does."""
    return os.path.realpath(path) if os.path.islink(path) else path


def in_the_way(label: object, path: str | None, how: str = "already exists") -> ExistsError:
    """The error for a target that only `-f` may replace."""
    return ExistsError(f"{label} {how}.", f"Add {OVERWRITE} to replace it.", path)


def appeared(label: object, path: str | None = None) -> ExistsError:
    """The same, if the target was not there when the job began."""
    return in_the_way(label, path, "appeared while tpose was working")


def check_writable(path: str) -> None:
    """Refuse a write-protected target, which a rename would replace regardless."""
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise TposeError(
            f"{path} is write-protected.", "Allow writing with chmod u+w, or choose another target."
        )
