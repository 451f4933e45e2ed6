"""Where a job writes, and in which format."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tpose import formats
from tpose.core.errors import TposeError, UsageError, os_errors
from tpose.core.frozen import frozen, replace
from tpose.core.options import ORDER, RESUME, VERIFY
from tpose.core.sidecar import path_beside
from tpose.formats.base import Format, PairFormat, StoreFormat
from tpose.formats.sidecars import KINDS
from tpose.job.options import Options
from tpose.publish.protocol import Staging
from tpose.publish.replacing import link_followed
from tpose.publish.staging import LocalStaging
from tpose.storage.identity import Footprint
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.publish.growth import Growth


@frozen
class Target:
    """The location and the format of a job's result."""

    location: Location
    format: Format
    piped: bool
    path: str  # with a link resolved
    pair: tuple[str, str] | None = None  # the header and the data file, in a format that has two
    growth: Growth | None = None  # for a store that an append extends in place

    @classmethod
    def find(cls, location: Location, options: Options) -> Target:
        """Settle a target's format, and refuse options that do not go with it."""
        piped = location.is_pipe
        file_format = formats.target_format(location, options.format, piped=piped)
        target = cls(location, file_format, piped, link_followed(location.path))
        if piped and not file_format.can_pipe:
            raise UsageError(
                f"{file_format.name} cannot be written to a pipe.",
                "Name a file, or write .npy to the pipe.",
            )
        if piped and (options.verify or options.resume):
            option = VERIFY if options.verify else RESUME
            raise UsageError(
                f"{target.label} is a pipe, which {option} cannot go back in.",
                f"Write to a file, or leave out {option}.",
            )
        if location.name is not None and not file_format.holds_many:
            raise UsageError(
                f"{location} names an array, but {file_format.name} holds one array with no name.",
                f"Write to {location.file_label}.",
            )
        given = options.request.storage.given
        if unusable := [each for each in given if each not in file_format.options]:
            other = ".npy" if unusable[0] is ORDER else ".zarr"
            raise UsageError(
                f"{unusable[0]} does not apply to {target.label}, which is {file_format.name}.",
                f"Leave it out, or write a format that has it, such as {other}.",
            )
        if target.is_uploaded and location.name and target.exists:
            raise UsageError(
                f"{location.file_label} exists, and no array can be added to a file in a bucket.",
                "Choose another target, or add the array to a local copy.",
            )
        if isinstance(file_format, PairFormat):
            header, data = map(link_followed, file_format.files(location.path))
            return replace(target, path=data, pair=(header, data))
        return target

    @property
    def label(self) -> str:
        """The target's name in messages."""
        return "standard output" if self.location.path == "-" else str(self.location)

    @property
    def folder(self) -> str | None:
        """The local folder that holds the target, if any."""
        if self.piped or self.location.is_remote:
            return None
        return os.path.dirname(self.path) or "."

    @property
    def is_store(self) -> bool:
        """Whether it is a folder of independent objects, which can be added to in place."""
        return self.format.is_folder

    @property
    def is_uploaded(self) -> bool:
        """Whether the target is one file in a bucket, which is built in scratch."""
        return self.location.is_remote and not self.is_store

    @property
    def exists(self) -> bool:
        """Whether a file or a local store is there. An empty folder does not count as a store."""
        if self.is_uploaded:
            from tpose.publish.uploads import is_there

            return any(is_there(Location(each)) for each in self.pair or [self.location.path])
        if self.pair:
            return any(map(os.path.exists, self.pair))
        if not os.access(path := self.location.path, os.F_OK):
            return False
        with os_errors(f"read {path}"):
            return not (self.is_store and os.path.isdir(path) and not os.listdir(path))

    @property
    def existing_container(self) -> str | None:
        """The existing file or store that a named array is added to."""
        return self.location.path if self.location.name and self.exists else None

    @property
    def copied_container(self) -> str | None:
        """The existing file that is copied, so that a named array can be added to the copy."""
        return None if self.is_store else self.existing_container

    @property
    def files(self) -> tuple[Footprint, ...]:
        """The files or the store that the target is, or is a part of."""
        return (
            () if self.piped else tuple(map(Footprint.of, self.pair or (self.location.file_label,)))
        )

    @property
    def sidecars(self) -> dict[str, str]:
        """By pattern, the paths at which readers look for files that describe the target."""
        patterns = () if self.piped else KINDS.get(self.format.name, ())
        paths = {each: path_beside(self.location.path, each) for each in patterns}
        return {each: path for each, path in paths.items() if path != self.location.path}

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        """Where the target will be. A named array is only that node of its file."""
        location = self.location
        if location.name is None:
            return self.files
        if self.is_store:
            return (Footprint.of(f"{location.file_label}/{location.name}"),)
        node = self.exists and self.node(location.name)
        return (Footprint.at(replace(location, name=node or location.name)),)

    def replaced(self) -> tuple[Footprint, ...]:
        """All that publishing the target would destroy. A store in a bucket is never replaced."""
        name = self.location.name
        if not self.exists or (name and not self.is_store and not self.node(name)):
            return ()
        return tuple(each for each in self.footprints if each.exists)

    def node(self, name: str) -> str | None:
        """See `Format.node`."""
        try:
            return self.format.node(Location(self.location.path, name))
        except TposeError:  # preflight refuses a target that cannot be read
            return None

    def container_fingerprint(self) -> object:
        """Inode, size and mtime of the file that the array is added to.

        A store gives only its path, since other jobs may add arrays to it at the same time.
        """
        if (path := self.copied_container) is None:
            return self.existing_container
        with os_errors(f"read {path}"):
            status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def staging(self, options: Options) -> Staging:
        """The staging in which the target is built. Nothing is locked or written yet."""
        if self.piped:
            from tpose.publish.unstaged import PipeStaging

            return PipeStaging(self.location.path, self.label)
        if self.location.is_remote and isinstance(self.format, StoreFormat):
            return self.format.staging_in_bucket(self.location, self.scratch_folder(options))
        if self.is_uploaded:
            from tpose.publish.uploads import PairUploadStaging, UploadStaging

            scratch = self.scratch_folder(options)
            if self.pair:
                return PairUploadStaging(*self.pair, scratch)
            return UploadStaging(self.location, scratch, self.sidecars, grows=bool(options.append))
        if self.growth:
            from tpose.publish.growth import GrowthStaging

            return GrowthStaging(self.path, self.label, self.growth)
        if self.pair:
            from tpose.publish.pairs import PairStaging

            return PairStaging(*self.pair, self.label)
        if sidecars := self.sidecars:
            from tpose.publish.pairs import SidecarStaging

            return SidecarStaging(self.path, self.label, sidecars)
        return LocalStaging(self.path, self.label)

    def scratch_folder(self, options: Options) -> str:
        """Where a second pass keeps its data."""
        import tempfile

        return options.scratch or self.folder or tempfile.gettempdir()


def nearest_folder(folder: str) -> str:
    """The folder or its closest ancestor that exists. A target's may not have been made yet."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(os.path.abspath(folder))
    return folder
