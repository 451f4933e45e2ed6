"""Takes a part of a value from a server that sends all of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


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
