"""Sorts the listing of an array's folder into chunks and *strays*: any other objects.

`keys.py` decides from the result how the chunks are spelled, and whether a stray may hold values.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterable

from tpose.core.box import Shape
from tpose.core.model import join, leaf, parent
from tpose.formats.zarr.grid import Grid
from tpose.formats.zarr.spelling import Spelling
from tpose.storage.stores import UNREADABLE

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # what file managers leave in any folder

_REMEMBERED = 1024  # key prefixes, and last numbers, that a survey recognises without parsing
_NAMED_STRAYS = 100  # strays whose names a survey keeps
_ONLY_NUMBERS = re.compile(r"c?[-_.,/\\ ]*[0-9][-_.,/\\ 0-9]*")  # such as 0_1, 00.01 or 0.1.0


class KeySurvey:
    """Sorts the objects in an array's folder into chunks and strays, in bounded memory."""

    def __init__(self, spellings: Iterable[Spelling], grid: Grid) -> None:
        self._patterns = {each: each.pattern(len(grid.shape)) for each in spellings}
        self._counts = grid.counts
        self.entries = 0
        self._rows: dict[str, Spelling] = {}  # the keys of chunks without their last number
        self._last_numbers = _numbers_below(min(_REMEMBERED, *grid.counts[-1:] or [0]))
        self.chunks: Counter[Spelling] = Counter()
        self.examples: dict[Spelling, str] = {}  # for spellings under which something is stored
        self.largest = 0  # the size of the largest chunk
        self.stored_bytes = 0
        self.beyond: list[str] = []  # the first chunk that lies outside the shape, if any
        self.strays: list[str] = []
        self.misfit: str | None = None  # a stray that can only be a chunk
        self.has_unreadable = False  # such as a broken link

    def parse(self, name: str) -> tuple[Spelling, Shape] | None:
        """The spelling and the index of a key, if it is a chunk's."""
        for spelling, pattern in self._patterns.items():
            if match := pattern.fullmatch(name):
                return spelling, tuple(map(int, match.groups()))
        return None

    def is_inside(self, index: Shape) -> bool:
        """Whether a chunk lies within the array's shape."""
        return all(map(operator.lt, index, self._counts))

    def chunk_named_in(self, stray: str) -> Shape | None:
        """The chunk that a stray is named after, as `0.1.gz` and `.0.1.icloud` are after (0, 1)."""
        name = join(parent(stray), leaf(stray).removeprefix("."))
        for pattern in self._patterns.values():
            if (match := pattern.match(name)) and name[match.end() :][:1] in (".", " ", "_", "~"):
                index = tuple(map(int, match.groups()))
                return index if self.is_inside(index) else None
        return None

    def add(self, name: str, size: int) -> None:
        """Take in one object, by its key within the array's folder."""
        self.entries += 1
        self.has_unreadable |= size == UNREADABLE
        self.stored_bytes += max(0, size)
        # Most keys differ from an earlier one only in their last number, and need no parsing.
        row = name.rstrip("0123456789")
        if (spelling := self._rows.get(row)) and name[len(row) :] in self._last_numbers:
            self.chunks[spelling] += 1
            self.largest = max(self.largest, size)
        elif found := self.parse(name):
            spelling, index = found
            if self.is_inside(index):
                self.chunks[spelling] += 1
                self.largest = max(self.largest, size)
                self.examples.setdefault(spelling, name)
                if len(self._rows) == _REMEMBERED:
                    self._rows.clear()
                self._rows[row] = spelling
            elif size:
                self.beyond = self.beyond or [name]
        elif size and not _holds_no_values(name):
            if len(self.strays) < _NAMED_STRAYS:
                self.strays.append(name)
            # A broken link named `c` stands where all the chunks should be.
            if _ONLY_NUMBERS.fullmatch(name) or (name == "c" and size == UNREADABLE):
                self.misfit = self.misfit or name


@functools.lru_cache(maxsize=64)
def _numbers_below(count: int) -> frozenset[str]:
    return frozenset(map(str, range(count)))


def _holds_no_values(name: str) -> bool:
    """Metadata, tpose's own work, and what file managers and locking libraries leave behind."""
    last = leaf(name)
    is_litter = last in LITTER or last.startswith("._") or last.endswith(".lock")
    return is_litter or name in DOCUMENTS or name.startswith(".ncz") or ".tpose-" in name
