"""Decides whether a target may be written, before any work is done."""

from __future__ import annotations

import os
import stat
import tempfile
from dataclasses import dataclass

from tpose import formats
from tpose.api.options import Options
from tpose.core.errors import TposeError, UsageError, attempt
from tpose.formats.base import Format
from tpose.formats.locations import Location


@dataclass(frozen=True)
class Target:
    """Where and how a job writes."""

    location: Location
    format: Format
    piped: bool

    @property
    def label(self) -> str:
        """Its name in messages."""
        return "standard output" if self.location.path == "-" else str(self.location)

    @property
    def folder(self) -> str | None:
        """The local folder that it lies in, if any."""
        if self.piped or self.location.is_remote:
            return None
        return os.path.dirname(self.location.path) or "."

    def scratch_folder(self, options: Options) -> str:
        """Where a second pass keeps its data."""
        return options.scratch or self.folder or tempfile.gettempdir()


def find_target(location: Location, options: Options) -> Target:
    """Settle a target's format, and refuse options that do not go with it."""
    piped = location.path == "-" or (not location.is_remote and _is_stream(location.path))
    form = formats.target_format(location, options.format, piped=piped)
    target = Target(location, form, piped)
    if piped and not form.can_pipe:
        raise UsageError(
            f"{form.name} cannot be written to a pipe.", "Name a file, or write .npy to the pipe."
        )
    if piped and options.verify:
        raise UsageError(
            f"{target.label} is a pipe, which --verify cannot read back.",
            "Write to a file, or leave out --verify.",
        )
    if location.name is not None and not form.holds_many:
        raise UsageError(
            f"{location} names an array, but {form.name} holds one array with no name.",
            f"Write to {location.file_label}.",
        )
    if unusable := [name for name in options.request.storage.given if name not in form.options]:
        raise UsageError(
            f"{unusable[0]} does not apply to {target.label}, which is {form.name}.",
            "Leave it out, or write another format.",
        )
    return target


def _is_stream(path: str) -> bool:
    if path in ("/dev/stdout", "/dev/fd/1"):  # even where the shell has pointed it at a file
        return True
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def check_replacement(target: Target, options: Options) -> None:
    """Refuse to replace what the user has not given up, or what is not ours to remove."""
    path = target.location.path
    if target.piped or not os.path.exists(path):
        return
    if os.path.isdir(path):
        raise TposeError(
            f"{target.label} is a folder, and tpose does not remove it.", "Choose another target."
        )
    if not options.overwrite:
        raise TposeError(f"{target.label} already exists.", "Add -f to replace it.")
    if not os.access(path, os.W_OK):
        raise TposeError(f"{target.label} is write-protected.", "Allow writing, or choose another.")


def check_overlap(target: Target, source: Location, *, complete: bool) -> None:
    """A source may be its own target only if the job carries all of it over."""
    if target.piped or not os.path.exists(target.location.path):
        return
    with attempt(f"read {source}"):
        status = os.fstat(0) if source.path == "-" else os.stat(source.path)
        same = os.path.samestat(status, os.stat(target.location.path))
    if same and not complete:
        raise TposeError(
            f"{target.label} is the source, and holds more than this job would write back.",
            "Choose another target.",
        )
