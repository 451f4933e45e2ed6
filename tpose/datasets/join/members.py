"""What a join has learnt so far about one of its arrays."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpose.core.model import ArrayInfo
from tpose.datasets.join.ordering import Span
from tpose.datasets.join.parts import Layout, Part
from tpose.datasets.join.times import TimeEncoding
from tpose.datasets.unpack import RANGES, numbers

_CHUNK_COPIES = 4  # that a thread may hold while it decodes one
_USUAL_COMPRESSION = 8


@dataclass
class Member:
    """An array of the first source.

    It has an `axis` if it may be joined, and a `digest` if it may be written once. With both, that
    depends on whether it `differs` between the sources.
    """

    name: str
    first: ArrayInfo  # with the joined axis, if that is new
    axis: int | None
    time: TimeEncoding | None = None
    digest: bytes | None = None
    differs: bool = False
    length: int = 0  # along `axis`, so far
    parts: list[Part] = field(default_factory=list)
    spans: list[Span | None] | None = None  # if it is the coordinate of the joined axis
    other_files: dict[str, None] = field(default_factory=dict)
    changed: str | None = None  # as in `ArrayInfo`, for any of its parts
    working: int = 0
    stored_bytes: int = 0
    _layouts: dict[object, Layout] = field(default_factory=dict)
    _ranges: dict[str, Any] | None = None

    def layout(self, name: str, info: ArrayInfo) -> Layout:
        """The layout of a part, which is one object for all parts that are alike."""
        key = name, info.shape, info.dtype, info.names, info.fortran, info.chunks
        if key not in self._layouts:
            bare = ArrayInfo(info.shape, info.dtype, info.names, {}, info.fortran, info.chunks)
            self._layouts[key] = Layout(name, bare)
        return self._layouts[key]

    def add(self, part: Part, info: ArrayInfo, length: int) -> None:
        """Take the next source's part, which `info` describes."""
        self.parts.append(self.parts[-1] if self.parts and self.parts[-1] == part else part)
        self.length += length
        self.changed = self.changed or info.changed
        self.working = max(self.working, _CHUNK_COPIES * info.chunk_bytes)
        self.stored_bytes += info.nbytes // _USUAL_COMPRESSION if info.chunks else info.nbytes
        if self._ranges is None:
            self._ranges = {key: info.attrs[key] for key in RANGES if key in info.attrs}
        elif self._ranges:
            both = ((key, value) for key, value in self._ranges.items() if key in info.attrs)
            self._ranges = {key: _widened(key, value, info.attrs[key]) for key, value in both}

    def with_ranges(self, info: ArrayInfo) -> ArrayInfo:
        """The array with limits that hold for all its parts.

        netCDF4 masks what lies outside `valid_range`, so the first source's must not be kept.
        """
        ranges = self._ranges or {}
        kept = (
            (key, value) for key, value in info.attrs.items() if key in ranges or key not in RANGES
        )
        return replace(info, attrs={key: ranges.get(key, value) for key, value in kept})


def _widened(key: str, known: Any, given: Any) -> Any:
    mine, theirs = numbers(known), numbers(given)
    if mine is None or theirs is None or not mine.size or np.array_equal(mine, theirs):
        return known
    both = np.concatenate([mine, theirs])
    ends = {"valid_min": both.min(), "valid_max": both.max()}
    return ends.get(key, np.array(list(ends.values())))
