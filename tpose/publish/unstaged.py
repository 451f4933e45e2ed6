"""The staging of jobs that have nothing to lock or to publish: dry runs, and pipes."""

from __future__ import annotations

import os

from tpose.core.errors import UsageError
from tpose.publish.place import Place
from tpose.publish.protocol import Added, Staging
from tpose.storage.files import File


class _NoStaging(Staging):
    """Locks, keeps and publishes nothing."""

    def is_finished(self) -> bool:
        return False

    def lock(self) -> None:
        pass

    def clear(self) -> None:
        pass

    def scratch(self, folder: str) -> str:
        return folder

    def sync(self) -> None:
        pass

    def read_journal(self) -> bytes | None:
        return None

    def write_journal(self, content: bytes) -> None:
        pass

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        pass

    def release(self) -> None:
        pass


class DryStaging(_NoStaging):
    """Stands in for `staging` in a dry run: it refuses what `staging` would, and writes nothing."""

    def __init__(self, staging: Staging, label: str) -> None:
        self._staging, self._label = staging, label

    def lock(self) -> None:
        self._staging.check()

    def place(self, *, folder: bool, base: str | None) -> Place:
        return Place(os.devnull, self._label, existing_container=base)


class PipeStaging(_NoStaging):
    """Opens the pipe when its place is asked for."""

    def __init__(self, path: str, label: str) -> None:
        self._path, self._label = path, label
        self._file: File | None = None

    def place(self, *, folder: bool, base: str | None) -> Place:
        path = "-" if self._path in ("/dev/stdout", "/dev/fd/1") else self._path
        self._file = File.open(path, os.O_WRONLY, self._label)
        if os.isatty(self._file.descriptor):
            raise UsageError(
                f"{self._label} is a terminal, and array data is not written to one.",
                "Redirect it, or name a file.",
            )
        self._file.widen_pipe()
        return Place(self._path, self._label, self._file, piped=True)

    def release(self) -> None:
        if self._file:
            self._file.close()
