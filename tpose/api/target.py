"""Decides whether a target may be written, before any work is done."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tpose import formats
from tpose.api.options import Options
from tpose.core.errors import TposeError, UsageError, attempt, listing
from tpose.core.model import leaf, parent
from tpose.formats.base import Format, Reading, Warn
from tpose.formats.locations import Location
from tpose.formats.staging import Stage, Staging


@dataclass(frozen=True)
class Target:
    """Where and how a job writes."""

    location: Location
    format: Format
    piped: bool
    path: str  # where a link leads, since it is written through, as by cp

    @property
    def label(self) -> str:
        """Its name in messages."""
        return "standard output" if self.location.path == "-" else str(self.location)

    @property
    def folder(self) -> str | None:
        """The local folder that it lies in, if any."""
        if self.piped or self.location.is_remote:
            return None
        return os.path.dirname(self.path) or "."

    @property
    def exists(self) -> bool:
        """Whether a local file or store is there. An empty folder is room for a store."""
        if not os.access(path := self.location.path, os.F_OK):
            return False
        with attempt(f"read {path}"):
            return not (self.format.is_folder and os.path.isdir(path) and not os.listdir(path))

    @property
    def base(self) -> str | None:
        """The existing file or store that a named array joins."""
        return self.location.path if self.location.name and self.exists else None

    def base_stamp(self) -> object:
        """Changes when what a named array joins does. A store is joined as it then is."""
        if self.base is None or self.format.is_folder:
            return self.base
        with attempt(f"read {self.base}"):
            status = os.stat(self.base)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def stage(self, options: Options) -> Staging:
        """Where it is built."""
        if not self.location.is_remote:
            return Stage(self.path, self.label)
        from tpose.formats.zarr.remote_staging import RemoteStage

        return RemoteStage(self.location, self.scratch_folder(options))

    def scratch_folder(self, options: Options) -> str:
        """Where a second pass keeps its data."""
        import tempfile

        return options.scratch or self.folder or tempfile.gettempdir()


def find_target(location: Location, options: Options) -> Target:
    """Settle a target's format, and refuse options that do not go with it."""
    piped = is_pipe(location)
    form = formats.target_format(location, options.format, piped=piped)
    path = os.path.realpath(location.path) if os.path.islink(location.path) else location.path
    target = Target(location, form, piped, path)
    if piped and not form.can_pipe:
        raise UsageError(
            f"{form.name} cannot be written to a pipe.", "Name a file, or write .npy to the pipe."
        )
    if piped and (options.verify or options.resume):
        option = "--verify" if options.verify else "--resume"
        raise UsageError(
            f"{target.label} is a pipe, which {option} cannot go back in.",
            f"Write to a file, or leave out {option}.",
        )
    if (location.is_remote or options.scheduler is not None) and not form.is_folder:
        way = "to an object store" if location.is_remote else "by a cluster"
        raise UsageError(
            f"only Zarr can be written {way}, and {location} is {form.name}.", "End it with .zarr."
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


def is_pipe(location: Location) -> bool:
    """Whether it can be read or written only once."""
    # Standard output counts even where the shell has pointed it at a file.
    if location.path in ("-", "/dev/stdout", "/dev/fd/1"):
        return True
    try:
        mode = os.stat(location.path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def refuse_sources_as_targets(sources: Sequence[Location], targets: Sequence[Location]) -> None:
    """With several sources, a glob may have caught an earlier result."""
    existing = {os.path.realpath(t.path): t for t in targets if os.path.exists(t.path)}
    for source in sources if existing else ():
        real = os.path.realpath(source.path)
        for path in (real, *map(str, Path(real).parents)):
            if path in existing:
                raise UsageError(
                    f"the target {existing[path]} is one of the sources, or holds {source}.",
                    "Choose another target, or leave it out of the sources.",
                )


def check_replacement(target: Target, options: Options) -> None:
    """Refuse to replace what the user has not given up, or what is not ours to remove."""
    path, form = target.location.path, target.format
    if form.is_folder and os.path.ismount(target.path):
        raise TposeError(
            f"{path} is a mount point, so a store that is built beside it cannot be moved there.",
            f"Write to a folder within it, as in {os.path.join(path, 'out.zarr')}.",
        )
    if target.piped or not target.exists:
        return
    if os.path.isdir(path) and not (form.is_folder and formats.is_zarr_store(path)):
        kind = "a folder that is not a Zarr store" if form.is_folder else "a folder"
        raise TposeError(
            f"{path} is {kind}, and tpose does not remove it.", "Choose another target."
        )
    if form.is_folder and not os.path.isdir(path):
        raise TposeError(
            f"{path} is a file, not a Zarr store.", "Remove it, or choose another name."
        )
    taken = target.location.name is None or form.has_array(target.location)
    if taken and not options.overwrite:
        raise TposeError(f"{target.label} already exists.", "Add -f to replace it.")
    if not os.access(path, os.W_OK):
        raise TposeError(f"{path} is write-protected.", "Allow writing, or choose another target.")


def check_neighbours(target: Target, warn: Warn) -> None:
    """Refuse to turn one array of a group that describes its axes; warn if it only seems to."""
    name = target.location.name
    if not (name and target.base and target.format.keeps_attributes):
        return
    from tpose.datasets import conventions

    try:
        source = formats.open_source(Location(target.base, parent(name) or None), Reading())
    except TposeError:  # no such group yet, or what `check_replacement` will report
        return
    with contextlib.closing(source):
        group = source.dataset
    if leaf(name) in group.nodes and conventions.describes_axes(group):
        raise UsageError(
            f"the group around {target.label} describes its axes, and would be left wrong.",
            f"Convert the whole file, with --rule '{name}=ORDER', so that the rest follows.",
        )
    if suspects := conventions.left_stale(group, leaf(name)):
        warn(
            f"within /{parent(name)}, {listing(suspects, 40)}: may describe the axes of "
            f"{leaf(name)}, but left as before."
        )


def check_overlap(
    target: Target, source: Location, others: Iterable[str], *, complete: bool
) -> None:
    """A target may replace its source, or a file behind it, only if nothing is left behind."""
    if target.piped or source.is_remote or not target.exists:
        return
    loses = _store_loses if os.path.isdir(target.path) else _file_loses
    if loses(target.location, source, others, complete):
        unnamed = source.name and not target.location.name
        other_way = f", or name the array, as in {source}" if unnamed else ""
        raise TposeError(
            f"{target.label} holds the source, and more of it than this job would write back.",
            f"Choose another target{other_way}.",
        )


def _file_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    if target.name is not None:  # the rest of the file is kept
        return source.name == target.name and not complete and _is_same(source.path, target.path)
    if any(_is_same(path, target.path) for path in others):
        return True
    return _is_same(source.path, target.path) and not (complete and source.name is None)


def _store_loses(target: Location, source: Location, others: Iterable[str], complete: bool) -> bool:
    """A name in a store is a folder in it, so either spelling comes to the same."""
    replaced, read = _resolved(target), _resolved(source)
    paths = [read, *(Path(os.path.realpath(path)) for path in others)]
    if any(_is_same(folder, replaced) for path in paths for folder in path.parents):
        return True
    # A target with a name is one array, which the user has given up.
    holders = [replaced] if target.name else [replaced, *replaced.parents]
    return not complete and any(_is_same(read, folder) for folder in holders)


def _resolved(location: Location) -> Path:
    return Path(os.path.realpath(os.path.join(location.path, location.name or "")))


def _is_same(first: str | Path, second: str | Path) -> bool:
    try:
        return os.path.samestat(os.fstat(0) if first == "-" else os.stat(first), os.stat(second))
    except OSError:
        return False
