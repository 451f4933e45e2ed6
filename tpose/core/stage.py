"""Describes a codec to the compiled program that handles chunks in batches."""

from __future__ import annotations

from typing import NamedTuple


class Stage(NamedTuple):
    """One stage of a pipeline, such as `Stage("zstd", 3)` or `Stage("shuffle", width=4)`."""

    name: str
    level: int = 0
    width: int = 1  # the bytes of an item, for a shuffle
    option: int = 0  # whether zstd adds a checksum, or which shuffle Blosc applies
    compressor: str = ""  # within Blosc
