"""Reads an array whose parts lie in many files, with only a few of them open at a time."""

from __future__ import annotations

import bisect
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tpose.core.access import Access, Reader, Workspace
from tpose.core.box import Array, Box
from tpose.core.errors import TposeError
from tpose.core.sizes import MIB
from tpose.datasets.views import Swapped
from tpose.formats.base import Source
from tpose.storage.locations import Location

_MOST_OPEN = 16
_REOPEN_CHUNKED, _REOPEN_PLAIN = 1e-3, 100e-6  # seconds


class Part(NamedTuple):
    """An array's part in one source."""

    name: str
    swapped: bool  # whether its byte order is not the first part's

    def reader(self, source: Source, *, plain: bool = False) -> Reader:
        """Its values, in the first part's byte order."""
        reader = source.reader(self.name, plain=plain)
        return Swapped(reader, source.dataset.arrays[self.name].dtype) if self.swapped else reader


@dataclass
class _Open:
    source: Source
    users: int = 0
    readers: dict[tuple[Part, bool], Reader] = field(default_factory=dict)


class OpenSources:
    """Keeps the most recently used sources open, and notices if any source changes.

    `fingerprints` holds each source's fingerprint from when it was first seen. A source is compared
    with its fingerprint when it is opened again, and when it is closed to make room.
    """

    def __init__(
        self, locations: Sequence[Location], open_one: Callable[[Location], Source]
    ) -> None:
        self._locations, self._open_one = locations, open_one
        self._open: dict[int, _Open] = {}  # least recently used first
        self._lock = threading.Lock()
        self.fingerprints: list[str] = []
        self._read_here: set[int] = set()
        self._just_admitted = True

    @contextmanager
    def reader(self, number: int, part: Part, plain: bool) -> Iterator[Reader]:
        """A reader whose file stays open for the time being."""
        with self._lock:
            entry = self._open.pop(number) if number in self._open else self._reopen(number)
            self._open[number] = entry
            self._read_here.add(number)
            if (part, plain) not in entry.readers:  # arrays are read in turn, so one is enough
                entry.readers = {(part, plain): part.reader(entry.source, plain=plain)}
            reader = entry.readers[part, plain]
            idle = [key for key, each in self._open.items() if not each.users and key != number]
            for key in idle[: max(0, len(self._open) - _MOST_OPEN)]:
                with closing(self._open.pop(key).source) as source:
                    self.check(key, source)
            entry.users += 1
        try:
            yield reader
        finally:
            with self._lock:
                entry.users -= 1

    def check(self, number: int, source: Source) -> None:
        """Refuse a source that is no longer as it was first seen."""
        if source.fingerprint() != self.fingerprints[number]:
            raise TposeError(
                f"{self._locations[number]} changed while it was being read.",
                "Run again once nothing is writing to it.",
            )

    def _reopen(self, number: int) -> _Open:
        source = self._open_one(self._locations[number])
        try:
            self.check(number, source)
        except BaseException:
            source.close()
            raise
        return _Open(source)

    def fingerprint(self, first: str) -> str:
        """One fingerprint for all sources. `first` is the present one of the first source."""
        now = {number: entry.source.fingerprint() for number, entry in self._open.items()}
        if first != self.fingerprints[0]:
            now[0] = first
        if not self._just_admitted:
            # On a cluster the workers do the reading, so nothing here has seen these since.
            for number in set(range(len(self.fingerprints))) - self._read_here:
                self._reopen(number).source.close()
        self._just_admitted = False
        fingerprints = (
            now.get(number, fingerprint) for number, fingerprint in enumerate(self.fingerprints)
        )
        return hashlib.sha256(repr(list(fingerprints)).encode()).hexdigest()

    def close(self) -> None:
        """Close all that are open."""
        while self._open:
            self._open.popitem()[1].source.close()


class PartsReader(Reader):
    """Part `n` spans `edges[n]` to `edges[n + 1]` of `axis`; with no axis, of a new first one."""

    def __init__(
        self,
        sources: OpenSources,
        parts: Sequence[Part],
        edges: Sequence[int],
        axis: int | None,
        access: Access,
        *,
        plain: bool,
    ) -> None:
        self._sources, self._parts, self._edges = sources, parts, edges
        self._axis, self._access, self._plain = axis, access, plain

    @property
    def access(self) -> Access:
        inner, chunks = self._access, self._access.chunks
        if self._axis is None:
            inner = replace(inner, order=(0, *(axis + 1 for axis in inner.order)))
            chunks = chunks and (1, *chunks)
        elif chunks:
            longest = max(1, min(chunks[self._axis], self._edges[1]))
            chunks = (*chunks[: self._axis], longest, *chunks[self._axis + 1 :])
        reopening = _REOPEN_CHUNKED if chunks else _REOPEN_PLAIN
        return replace(
            inner,
            chunks=chunks,
            shards=None,
            call_cost=inner.call_cost + (reopening if len(self._parts) > _MOST_OPEN else 0),
            resident=min(len(self._parts), _MOST_OPEN) * (inner.resident + MIB),
        )

    def read(self, box: Box, out: Array, work: Workspace) -> None:
        axis, edges = self._axis or 0, self._edges
        side = box[axis]
        first, end = bisect.bisect(edges, side.start) - 1, bisect.bisect_left(edges, side.stop)
        for number in range(first, end):
            start, stop = max(side.start, edges[number]), min(side.stop, edges[number + 1])
            if start == stop:
                continue
            into = out[(*[slice(None)] * axis, slice(start - side.start, stop - side.start))]
            own = slice(start - edges[number], stop - edges[number])
            with self._sources.reader(number, self._parts[number], self._plain) as reader:
                if self._axis is None:
                    reader.read(box[1:], into[0, ...], work)
                else:
                    reader.read((*box[:axis], own, *box[axis + 1 :]), into, work)
