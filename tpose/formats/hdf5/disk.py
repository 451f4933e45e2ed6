"""The file object through which h5py writes a target.

HDF5 may crash after a write has failed, as on a full disk. So this object tells it that every write
succeeded, and raises the failure itself once the library has returned.
"""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

from h5py._objects import phil

from tpose.core.errors import TposeError, brief
from tpose.core.options import CHUNKS, COMPRESS
from tpose.core.sizes import KIB
from tpose.storage.files import File

_SHORT_WRITE = 64 * KIB  # copying a longer one takes more time than a system call of its own


class Disk(io.RawIOBase):
    """A file object for h5py. `checked` raises the first failure once h5py has returned."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.failure: TposeError | None = None
        self._turn = threading.Lock()  # held by the thread that is gathering
        self._gathered, self._gathered_end = bytearray(), 0

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            self._write_gathered()
            offset += self._file.size() or 0
        self._position = offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._write_gathered()
        data = self._file.read_at(self._position, len(buffer)).ljust(len(buffer), b"\0")
        memoryview(buffer).cast("B")[:] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        size = len(data)
        if self._position != self._gathered_end:
            self._write_gathered()
        if size < _SHORT_WRITE and self._turn.locked():
            self._gathered += data
            self._gathered_end = self._position + size
        else:
            self._write_gathered()
            with self._deferring_failure():
                self._file.write_at(self._position, memoryview(data).cast("B"))
        self._position += size
        return size

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Join short writes that follow each other. Meanwhile, no other thread may use the file.

        h5py's lock is held too, because before 3.16 `write_direct_chunk` does not take it.
        """
        with self._turn, phil:
            try:
                yield
            finally:
                self._write_gathered()

    def _write_gathered(self) -> None:
        if data := self._gathered:
            self._gathered = bytearray()
            with self._deferring_failure():
                self._file.write_at(self._gathered_end - len(data), memoryview(data))

    def truncate(self, size: int | None = None) -> int:
        self._write_gathered()
        with self._deferring_failure():
            self._file.truncate(size or 0)
        return size or 0

    @contextlib.contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        try:
            yield
        except TposeError as error:
            self.failure = self.failure or error

    @contextlib.contextmanager
    def checked(self, what: str) -> Iterator[None]:
        """Wrap calls to h5py, and raise any failed write afterwards. `what` is for messages."""
        try:
            yield
        except TposeError:
            raise
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            raise self.failure or TposeError(
                f"HDF5 cannot write {what} of {self._file.label}: {brief(error)}.",
                f"Try other {CHUNKS} or {COMPRESS}, or another format.",
            ) from error
        if self.failure:
            raise self.failure
