"""The bytes of one file, wherever it lies. This is all that a format knows of its source."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tpose.core.access import LATENCY, WAITING, Access
from tpose.core.frozen import replace
from tpose.core.in_file import ends_early
from tpose.core.sizes import MIB

if TYPE_CHECKING:
    from tpose.storage.inflation import Data


class Bytes(Protocol):
    """Bytes that any thread may read at any offset. A method that has a body is optional."""

    label: str  # what messages call them
    is_remote: bool = False  # whether the files beside them are at URLs too

    def size(self) -> int | None:
        """The length, or None for a pipe or a device."""

    def fingerprint(self) -> str:
        """Text that changes when the bytes do."""

    def fingerprint_with(self, others: Collection[str]) -> str:
        """The fingerprint of these bytes and of the other files of their source, by label."""
        return self.fingerprint()

    def read_at(self, offset: int, count: int) -> bytes:
        """`count` bytes from `offset`, or fewer at the end."""

    def fetch(self, offset: int, count: int) -> Data:
        """As `read_at`, for values: nothing is read ahead, and nothing is kept."""
        return self.read_at(offset, count)

    def pieces(self, offset: int, count: int) -> Iterator[tuple[int, bytes]]:
        """`count` bytes from `offset`, a MiB at a time, each with the number of bytes before it."""
        for done in range(0, count, MIB):
            yield done, self.read_at(offset + done, min(MIB, count - done))

    def prefetch(self, offsets: Iterable[int], run: int) -> None:
        """Fetch runs that will be read soon, so that they do not wait for each other."""
        return

    def beside(self, names: Sequence[str]) -> Sequence[Bytes | None]:
        """Open the files of these names beside a file at a URL. An absent one gives None."""
        return [None] * len(names)

    def read_runs(self, memory: memoryview, offsets: Iterable[int], run: int) -> None:
        """Fill `memory` with `run` bytes from each of the `offsets`."""
        for number, offset in enumerate(offsets):
            if len(data := self.read_at(offset, run)) < run:
                raise ends_early(self.label)
            memory[number * run : (number + 1) * run] = data

    def stream(self) -> io.BufferedReader:
        """A file object for a library, at offset 0. Each has a position of its own."""
        return io.BufferedReader(Cursor(self))

    def local_descriptor(self) -> int | None:
        """A descriptor for compiled code to read from. Bytes behind a network have none."""
        return None

    def local_path(self, path: str) -> str:
        """For a library that opens only paths: where to find bytes that were opened at `path`."""
        return os.path.abspath(path)

    def is_at(self, path: str) -> bool:
        """Whether a path leads to these bytes. It may not, as after a rename or a `chdir`."""
        return False

    def priced(self, access: Access, gathered: int = 1) -> Access:
        """The costs of an array in these bytes, given its costs in a local file.

        `gathered` is as in `Access`.
        """
        if self.local_descriptor() is not None:
            return access
        return replace(behind_network(access), gathered=gathered)

    def start(self) -> int:
        """Where the content begins. Only standard input may be part-way into its file."""
        return 0

    def is_cached(self, offset: int, count: int) -> bool:
        """Whether a range is mostly in this machine's memory."""
        return False

    def close(self) -> None:
        """Release the bytes. It may be called twice."""
        return


class Cursor(io.RawIOBase):
    """A position in `Bytes`, as a file object."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._size, self.name = data, data.size() or 0, data.label
        self._position = 0

    def tell(self) -> int:
        return self._position

    def fileno(self) -> int:
        """tifffile looks for the other files of a set only beside a stream that has this."""
        descriptor = self._data.local_descriptor()
        return super().fileno() if descriptor is None else descriptor

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._size
        if offset < 0:  # zipfile expects the error that the system would give
            raise OSError("Invalid argument")
        self._position = offset
        return offset

    def readinto(self, memory: Any) -> int:
        count = max(0, min(len(memory), self._size - self._position))
        self._data.read_runs(memoryview(memory)[:count], (self._position,), count)
        self._position += count
        return count


def behind_network(access: Access) -> Access:
    """The costs of `access` for an array whose every read is a request to a server."""
    return replace(
        access,
        waiting=WAITING,
        call_cost=access.call_cost + LATENCY / WAITING,
        byte_cost=access.byte_cost + 5e-9,
        resident=access.resident + 24 * MIB,  # connections, and the client's threads
    )
