"""Holds a file to the fingerprint that it had at an earlier visit, without keeping it open."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from tpose.core.errors import changed_while_read
from tpose.storage.bytes import Bytes
from tpose.storage.fetching import in_flight
from tpose.storage.files import File, fingerprint_of
from tpose.storage.locations import Location


class Version(NamedTuple):
    """A source as it once was. Only one that `is_one_file` can be reopened or confirmed."""

    location: Location
    fingerprint: str

    def is_one_file(self) -> bool:
        """Whether the fingerprint is that of the file at the location, and of nothing else."""
        if not self.location.is_remote:
            return self.fingerprint == _fingerprint_at(self.location)
        from tpose.storage.bucket.file import is_fingerprint

        return is_fingerprint(self.fingerprint)

    def check(self, fingerprint: str | None) -> None:
        """Refuse a source that is no longer as it was."""
        if fingerprint != self.fingerprint:
            raise changed_while_read(self.location)

    @contextmanager
    def reopened(self) -> Iterator[Bytes]:
        """The file. At a URL that takes no request, since each answer names its version."""
        if self.location.is_remote:
            yield _at_url(self)
            return
        with closing(File.open(self.location.path)) as file:
            self.check(file.fingerprint())
            yield file


def confirm(versions: Iterable[Version]) -> None:
    """Refuse files that have changed. Servers are asked about many at a time."""
    remote = []
    for version in versions:
        if version.location.is_remote:
            remote.append(version)
        else:
            version.check(_fingerprint_at(version.location))
    in_flight(lambda version: version.check(_at_url(version).fingerprint()), remote)


def _at_url(version: Version) -> Bytes:
    from tpose.storage.bucket.file import RemoteFile

    return RemoteFile(version.location.path, None, version.fingerprint)


def _fingerprint_at(location: Location) -> str | None:
    try:
        return fingerprint_of(os.stat(location.path)) or None
    except (OSError, ValueError):  # the label of an array object may be no path at all
        return None
