"""Fetches stored chunks. Over a network, neighbours share a request and many are in flight."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from tpose.core.box import Array, Shape
from tpose.core.sizes import KIB, MIB
from tpose.storage.bytes import Bytes
from tpose.storage.inflation import Data
from tpose.storage.locations import Location

T = TypeVar("T")
R = TypeVar("R")

ABSENT, WHOLE = -1, -2
"""Lengths: of a chunk that was never written, and of one that is its object, if that exists."""

IN_FLIGHT = 64  # the most requests that a process waits for, and a quarter of that for one call
_turns = threading.BoundedSemaphore(IN_FLIGHT)
# Unwanted bytes are fetched to save a request: up to `_GAP` between two chunks, and in all no more
# than the wanted bytes or `_WASTE`, so that memory and traffic follow the selection.
_GAP, _WASTE = MIB, 64 * KIB

Place = tuple[Shape, int, int, int]
"""One row of `Places`."""

Fetched = tuple[Data, int]
"""A chunk's stored bytes, and a bit for each codec that was skipped when it was written."""


class Places(NamedTuple):
    """Where some chunks lie. Each array has 64-bit integers, and a row for each chunk."""

    key: Array  # the index of its object, such as a shard; no columns if there is one object
    offset: Array
    length: Array  # or ABSENT, or WHOLE
    skipped: Array

    def rows(self) -> Iterator[Place]:
        """The place of each chunk, in Python's integers."""
        keys = map(tuple, self.key.tolist())
        rest = self.offset.tolist(), self.length.tolist(), self.skipped.tolist()
        return zip(keys, *rest, strict=True)


class OversizedChunkError(ValueError):
    """A chunk is stored in more bytes than the limit. It takes at least `size` bytes."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"it is stored in more than {limit} bytes, too many for one chunk")
        self.size = size


class Objects(Protocol):
    """What holds an array's chunks: one file, or the objects of a store by their index."""

    remote: bool
    noun: str  # what a message calls one of them

    def part(self, key: Shape, offset: int, length: int) -> Data:
        """A range of an object, or as much of it as there is."""

    def whole(self, key: Shape, limit: int) -> Fetched | None:
        """An object that is one chunk, or None if it is absent. More than `limit` is an error."""

    def local_descriptor(self) -> int | None:
        """The descriptor of the one local file that holds all the chunks, if there is one."""
        return None


class OneFile(Objects):
    """Chunks that lie in one file."""

    noun = "file"

    def __init__(self, data: Bytes) -> None:
        self._data, self.remote = data, data.local_descriptor() is None

    def part(self, key: Shape, offset: int, length: int) -> Data:
        return self._data.fetch(offset, length)

    def whole(self, key: Shape, limit: int) -> Fetched | None:
        return self.part(key, 0, limit), 0

    def local_descriptor(self) -> int | None:
        return self._data.local_descriptor()


def fetch(objects: Objects, place: Place, limit: int) -> Fetched | None:
    """One chunk, or None if it was never written. No more than `limit` bytes are read."""
    key, offset, length, skipped = place
    if length < 0:
        return None if length == ABSENT else objects.whole(key, limit)
    if length > limit:
        raise OversizedChunkError(length, limit)
    data = objects.part(key, offset, length) if length else b""
    if len(data) != length:
        raise ValueError(f"its {objects.noun} is shorter than its index says")
    return data, skipped


def fetch_together(
    objects: Objects, places: Sequence[Place], limit: int
) -> list[Fetched | ValueError | None]:
    """As `fetch` for each place, in few requests. A damaged chunk gives its error."""
    found: list[Fetched | ValueError | None] = [None] * len(places)

    def request(members: list[int]) -> None:
        if len(members) == 1:
            try:
                found[members[0]] = fetch(objects, places[members[0]], limit)
            except ValueError as error:
                found[members[0]] = error
            return
        key, start, _, _ = places[members[0]]
        stop = max(places[n][1] + places[n][2] for n in members)
        data = memoryview(objects.part(key, start, stop - start))
        for number in members:
            _, offset, length, skipped = places[number]
            if offset + length - start <= len(data):
                found[number] = data[offset - start : offset - start + length], skipped
            else:
                request([number])  # which says what is wrong

    in_flight(request, _requests(places, limit))
    return found


def fetch_runs(objects: Objects, places: Places, limit: int) -> tuple[Array, list[Array]] | None:
    """As `fetch_together`, with no Python for each chunk, if all are sound parts of objects.

    It gives each stored chunk's address, and the buffers that must outlive the use of those.
    """
    is_range = (places.length > 0) & (places.length <= limit)
    if not (is_range | (places.length == ABSENT)).all():
        return None
    addresses = np.zeros_like(places.offset)

    def request(members: Array) -> Array | None:
        offsets, key = places.offset[members], tuple(places.key[members[0]].tolist())
        start, stop = int(offsets[0]), int((offsets + places.length[members]).max())
        data = np.frombuffer(objects.part(key, start, stop - start), np.uint8)
        addresses[members] = offsets - start + data.ctypes.data
        return data if len(data) == stop - start else None

    found = in_flight(request, _runs(places, np.flatnonzero(is_range)))
    buffers = [each for each in found if each is not None]
    return (addresses, buffers) if len(buffers) == len(found) else None


def _requests(places: Sequence[Place], limit: int) -> list[list[int]]:
    """For each request, the numbers of its places."""
    ranges = [n for n, place in enumerate(places) if 0 < place[2] <= limit]
    runs = (
        _runs(Places(*map(np.array, zip(*places, strict=True))), np.array(ranges)) if ranges else []
    )
    alone = (n for n, place in enumerate(places) if not 0 < place[2] <= limit)
    return [run.tolist() for run in runs] + [[n] for n in alone if places[n][2] != ABSENT]


def _runs(places: Places, numbers: Array) -> list[Array]:
    """Group these places by request, in order of offset. The smallest gaps are bridged first."""
    if not len(numbers):
        return []
    numbers = numbers[np.lexsort((places.offset[numbers], *places.key[numbers].T))]
    key, offset, length = places.key[numbers], places.offset[numbers], places.length[numbers]
    gaps = (offset[1:] - offset[:-1] - length[:-1]).clip(0, _GAP + 1)
    gaps[(key[1:] != key[:-1]).any(axis=1)] = _GAP + 1
    order = gaps.argsort(kind="stable")
    is_bridged = (gaps[order] <= _GAP) & (gaps[order].cumsum() <= max(_WASTE, length.sum()))
    return np.split(numbers, np.sort(order[~is_bridged]) + 1)


def visited(near: Location, visit: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
    """`visit` of each item, whose files lie where `near` does: in turn, or at once on a server."""
    return in_flight(visit, items) if near.is_remote else map(visit, items)


def in_flight(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`request` of each item, many at a time. After a failure, none is begun.

    The threads are daemons of this call. Those of a standard pool would hold up an interrupted
    process until a dead server answered, and would be missing in a forked one.
    """
    results: dict[int, R] = {}
    failures: list[BaseException] = []
    numbers = iter(range(len(items)))

    def serve() -> None:
        try:
            for number in numbers:
                with _turns:
                    if failures:
                        return
                    results[number] = request(items[number])
        except BaseException as error:
            failures.append(error)

    others = min(len(items), IN_FLIGHT // 4) - 1
    # The context says whether a message spells an option as a flag or as a keyword.
    contexts = [contextvars.copy_context() for _ in range(others)]
    threads = [threading.Thread(target=each.run, args=[serve], daemon=True) for each in contexts]
    for thread in threads:
        thread.start()
    serve()
    for thread in threads:
        if not failures:
            thread.join()
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(items))]
