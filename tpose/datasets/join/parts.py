"""The part of an array in one source, and the three ways to read it.

Opening and describing a file can take longer than reading its part. So the one visit that checks a
source also keeps the values of a tiny part, or where in the file a larger one lies. Only a part
with neither has its source opened again.
"""

from __future__ import annotations

import functools
import hashlib
import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.in_memory import InMemory
from tpose.core.access import LazyArray
from tpose.core.box import Shape
from tpose.core.model import ArrayInfo, Names
from tpose.datasets.compare.times import TimeEncoding
from tpose.formats.base import Located, Source
from tpose.storage.locations import Location
from tpose.storage.versions import Version, confirm

MOST_OPEN = 16


class PartStorage(NamedTuple):
    """How a part is stored, as in `ArrayInfo`. Thousands of parts share a few of these."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    names: Names
    fortran: bool
    chunks: Shape | None

    @classmethod
    def of(cls, name: str, info: ArrayInfo) -> PartStorage:
        """That of an array of a source."""
        return cls(name, info.shape, info.dtype, info.names, info.fortran, info.chunks)

    @property
    def info(self) -> ArrayInfo:
        """The part as an array without attributes."""
        return _bare_info(self)


@functools.lru_cache(maxsize=256)
def _bare_info(layout: PartStorage) -> ArrayInfo:
    _, shape, dtype, names, fortran, chunks = layout
    return ArrayInfo(shape, dtype, names, fortran=fortran, chunks=chunks)


class Part(NamedTuple):
    """An array's part in one source."""

    layout: PartStorage
    kept: bytes | Located | None  # its values in C order, or where they lie
    time: TimeEncoding | None
    is_sparse: bool = False  # whether some of its chunks are absent
    valid: tuple[Any, Any] = (None, None)  # the limits outside which its source masks items


@dataclass
class _Open:
    source: Source
    users: int = 0
    readers: dict[tuple[str, bool], LazyArray] = field(default_factory=dict)


class Visit(NamedTuple):
    """A source as it was first seen."""

    location: Location
    fingerprint: str
    is_one_file: bool  # whether the status of the file at its path gives that fingerprint
    file_set: str | None  # this and the next as in `Source`
    index_memory: tuple[int, int]

    @classmethod
    def of(cls, location: Location, source: Source) -> Visit:
        """Call before any values are read."""
        fingerprint = source.fingerprint()
        is_one_file = Version(location, fingerprint).is_one_file()
        return cls(location, fingerprint, is_one_file, source.file_set, source.index_memory())

    @property
    def version(self) -> Version:
        """What the source is compared with."""
        return Version(self.location, self.fingerprint)


class OpenSources:
    """Keeps the most recently used sources open, and notices if any source changes.

    A source is compared with its visit whenever it is opened, when it is closed to make room, and
    at the end of the job.
    """

    def __init__(
        self,
        visits: Sequence[Visit],
        open_one: Callable[[Location], Source],
        most_open: int,
        *,
        is_fresh: bool,
    ) -> None:
        self.visits, self._open_one, self._most_open = visits, open_one, most_open
        self._open: dict[int, _Open] = {}  # least recently used first
        self._lock = threading.Lock()
        self._read_here: set[int] = set()
        self._just_visited = is_fresh

    def index_memory(self, count: int) -> int:
        """The most that the indexes take while `count` sources are open and another is opened."""
        held, opening = zip(*(visit.index_memory for visit in self.visits), strict=True)
        return int(sum(heapq.nlargest(count + 1, held)) + max(opening)) if count else 0

    def reader(self, number: int, part: Part, second: bool) -> AbstractContextManager[LazyArray]:
        """A part as it is stored, or its `second` opinion, which kept values were read from."""
        if isinstance(part.kept, bytes):
            return nullcontext(InMemory(part.kept, part.layout.info))
        if part.kept is None or second or not self.visits[number].is_one_file:
            return self._from_source(number, part.layout.name, second)
        return self._from_file(number, part.kept, part.layout.info)

    @contextmanager
    def _from_file(self, number: int, located: Located, info: ArrayInfo) -> Iterator[LazyArray]:
        with self.visits[number].version.reopened() as file:
            yield located.reader(file, info)

    @contextmanager
    def _from_source(self, number: int, name: str, second: bool) -> Iterator[LazyArray]:
        with self._lock:
            entry = self._open.pop(number) if number in self._open else self._reopen(number)
            self._open[number] = entry
            self._read_here.add(number)
            if (name, second) not in entry.readers:  # arrays are read in turn, so one is enough
                array = entry.source.array(name)
                entry.readers = {(name, second): array.second_opinion() if second else array}
            reader = entry.readers[name, second]
            idle = [key for key, each in self._open.items() if not each.users and key != number]
            for key in idle[: max(0, len(self._open) - self._most_open)]:
                with closing(self._open.pop(key).source) as source:
                    self.visits[key].version.check(source.fingerprint())
            entry.users += 1
        try:
            yield reader
        finally:
            with self._lock:
                entry.users -= 1

    def _reopen(self, number: int) -> _Open:
        visit = self.visits[number]
        source = self._open_one(visit.location)
        try:
            visit.version.check(source.fingerprint())
        except BaseException:
            source.close()
            raise
        return _Open(source)

    def fingerprint(self, first: str | None) -> str:
        """One fingerprint for all sources. `first` is the present one of the first, if open."""
        now = {number: entry.source.fingerprint() for number, entry in self._open.items()}
        if first and first != self.visits[0].fingerprint:
            now[0] = first
        files: list[Version] = []
        for number, visit in enumerate(() if self._just_visited else self.visits):
            if number in now:
                continue
            if visit.is_one_file:
                files.append(visit.version)
            elif number not in self._read_here:  # on a cluster, the workers do the reading
                self._reopen(number).source.close()
        confirm(files)
        self._just_visited = False
        fingerprints = [now.get(n, visit.fingerprint) for n, visit in enumerate(self.visits)]
        return hashlib.sha256(repr(fingerprints).encode()).hexdigest()

    def close(self) -> None:
        """Close all that are open."""
        while self._open:
            self._open.popitem()[1].source.close()
