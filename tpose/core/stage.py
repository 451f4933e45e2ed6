"""Describes a codec to the compiled program that handles chunks in batches."""

from __future__ import annotations

from typing import NamedTuple


class Stage(NamedTuple):
    """One stage of a pipeline, such as `Stage("zstd", 3)` or `Stage("shuffle", width=4)`.

    | `name` | `level` | `option` |
    |---|---|---|
    | zstd | its level | whether it adds a checksum |
    | blosc | its level | which shuffle it applies |
    | shuffle | the bytes of a row, if each is shuffled alone | |
    | delta | the items of a row | how many items back the predecessor of each is |
    | rice | the items of a block | |
    | quantized | FITS's ZDITHER0 | its way of dithering, or 0 |
    """

    name: str
    level: int = 0
    width: int = 1  # the bytes of an item
    option: int = 0
    compressor: str = ""  # within Blosc
    table: bytes = b""  # for quantized floats: the scale, the zero and the blank of each chunk
