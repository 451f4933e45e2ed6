"""The target as HDF5 sees it. A failed write is kept from HDF5, which may crash after one."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from tpose.core.errors import TposeError, brief
from tpose.storage.files import File


class Disk(io.RawIOBase):
    """A file object for h5py. `checked` raises the first failure once h5py has returned."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.failure: TposeError | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.size() or 0
        self._position = offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_at(self._position, len(buffer)).ljust(len(buffer), b"\0")
        memoryview(buffer).cast("B")[:] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        with self._holding_failure():
            self._file.write_at(self._position, memoryview(data).cast("B"))
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._holding_failure():
            self._file.truncate(size or 0)
        return size or 0

    @contextlib.contextmanager
    def _holding_failure(self) -> Iterator[None]:
        try:
            yield
        except TposeError as error:
            self.failure = self.failure or error

    @contextlib.contextmanager
    def checked(self, what: str) -> Iterator[None]:
        """Surrounds calls to h5py."""
        try:
            yield
        except TposeError:
            raise
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            raise self.failure or TposeError(
                f"HDF5 cannot write {what} of {self._file.label}: {brief(error)}.",
                "Try other --chunks or --compress, or another format.",
            ) from error
        if self.failure:
            raise self.failure
