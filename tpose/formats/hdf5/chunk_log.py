"""A log of a resumable job's encoded chunks, kept beside the target.

An HDF5 file that was being written when its process was killed may be unreadable. So a resumed job
starts a new file, and replays the log into it.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Iterable, Iterator

from tpose.core.box import Shape
from tpose.storage.files import File


class ChunkLog:
    """Records of a checksum, a length, a chunk's index, and its bytes.

    A record with no bytes stands for a chunk that is all fill, and was left out of the file.
    """

    def __init__(self, path: str, rank: int) -> None:
        self._file = File.open(path, os.O_RDWR | os.O_CREAT, f"scratch in {os.path.dirname(path)}")
        self._head = struct.Struct(f"<{1 + rank}Q")
        self._end = 0
        self._lock = threading.Lock()

    def replay(self, largest: int) -> Iterator[tuple[Shape, bytes]]:
        """The records up to the first that is damaged or incomplete, where the log is cut off.

        No chunk takes more than `largest` bytes, so a damaged length is never acted upon.
        """
        fixed = 4 + self._head.size
        while len(start := self._file.read_at(self._end, fixed)) == fixed:
            length, *index = self._head.unpack(start[4:])
            if length > largest:
                break
            data = self._file.read_at(self._end + fixed, length)
            if self._checksum(start[4:], data) != start[:4]:
                break
            yield tuple(index), data
            self._end += fixed + length
        self._file.truncate(self._end)

    def add(self, chunks: Iterable[tuple[Shape, memoryview | None]]) -> None:
        """Append chunks, each with its index. Threads take turns, so no record follows a hole."""
        parts: list[bytes | memoryview] = []
        for index, data in chunks:
            head = self._head.pack(len(data or b""), *index)
            parts += [self._checksum(head, data or b""), head, data or b""]
        records = b"".join(parts)
        with self._lock:
            self._file.write_at(self._end, records)
            self._end += len(records)

    def _checksum(self, head: bytes, data: bytes | memoryview) -> bytes:
        import deflate  # only here, so that plain HDF5 files work on a machine that lacks it

        return struct.pack("<I", deflate.crc32(data, deflate.crc32(head)))

    def close(self) -> None:
        """Close the log's file."""
        self._file.close()
