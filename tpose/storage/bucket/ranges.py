"""Parts of values: as a server sends them, or taken from a server that sends all."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from tpose.storage.files import File


class Answer(NamedTuple):
    """A part of a file, and what the server says of the whole."""

    data: Any
    size: int
    version: str  # the ETag or, for want of one, the time of the last change


def copied(pieces: Iterable[Any], file: File, version: str) -> Answer:
    """Write a whole answer to `file`. If it has no version, a digest of its content serves."""
    digest, size = hashlib.sha256(), 0
    file.truncate(0)
    for piece in pieces:
        file.write_at(size, memoryview(piece))
        digest.update(b"" if version else piece)
        size += len(piece)
    return Answer(b"", size, version or digest.hexdigest())


def part_of(pieces: Iterable[Any], start: int, count: int | None) -> bytearray:
    """`count` bytes from `start`, which counts from the end if it is negative.

    No more is held than the part and one piece, and the total length need not be known.
    """
    kept, passed = bytearray(), 0
    for piece in pieces:
        kept += memoryview(piece)[max(0, start - passed) :]
        passed += len(piece)
        if start < 0:
            del kept[:start]
        elif count is not None and len(kept) > count:
            break
    if count is not None:
        del kept[count:]
    return kept
