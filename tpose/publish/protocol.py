"""The steps by which a job locks, builds and publishes a target, wherever that target lies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tpose.publish.place import Place


class Added(NamedTuple):
    """The array of a target such as `a.zarr:x`, which leaves the other arrays as they are."""

    name: str
    around: AbstractContextManager[object]  # in which the format updates the store's own metadata


class Staging(Protocol):
    """The lock on one target, and the temporary files in which that target is built.

    A job calls `lock`, then `place`, writes to the place, and calls `publish`. It calls `release`
    in any case.
    """

    def check(self) -> object:
        """Raise any lasting error that `lock` would raise, but write nothing: for a dry run."""
        return None

    def is_finished(self) -> bool:
        """Whether the target has been published."""

    def lock(self) -> None:
        """Take the lock, or fail at once."""

    def confirm_lock(self) -> None:
        """Fail if another run has taken the lock."""
        return

    def clear(self) -> None:
        """Remove what earlier runs left."""

    def place(self, *, folder: bool, base: str | None) -> Place:
        """Where the sink writes. `base` is an existing target whose other arrays are kept."""

    def scratch(self, folder: str) -> str:
        """Create a scratch folder within `folder`. It is removed with the other temporary files."""

    def sync(self) -> None:
        """Make the place and the scratch folder durable."""

    def read_journal(self) -> bytes | None:
        """What an earlier run recorded, if its work is still there."""

    def write_journal(self, content: bytes) -> None:
        """Replace the journal. While there is one, `release` keeps everything."""

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        """Give the place the target's name, atomically where the storage allows."""

    def release(self) -> None:
        """Give up the lock, and remove the temporary files unless a journal keeps them."""


@contextlib.contextmanager
def released(staging: Staging) -> Iterator[None]:
    """Release the staging when the `with` block ends, whatever happens in that block."""
    try:
        yield
    finally:
        try:
            staging.release()
        except BaseException:  # a signal may interrupt the removal of a large store
            staging.release()
            raise
