"""The record of a resumable job: what the job is, and which units are safely stored.

Version 1 is one JSON document, replaced whole:

    {"version": 1,
     "job": {"what it is called in messages": [digest, text to show], ...},
     "arrays": {"name": {"grids": [block of each pass], "done": [[first, end, ...] for each]}},
     "checksum": SHA-256 of the two above}
"""

from __future__ import annotations

import bisect
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tpose.core.box import Shape
from tpose.core.errors import TposeError, brief

VERSION = 1
_ANEW = "To start again instead, add -f and leave out --resume."


class Units:
    """A set of unit numbers, as the edges of its runs, which are few."""

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = list(edges)

    @classmethod
    def of(cls, units: Iterable[int]) -> Units:
        """The set of these."""
        found = cls()
        for unit in units:
            found.add(unit)
        return found

    def add(self, unit: int) -> None:
        """Add one."""
        at = bisect.bisect_right(self.edges, unit)
        if at % 2:
            return
        joins_before = at > 0 and self.edges[at - 1] == unit
        joins_after = at < len(self.edges) and self.edges[at] == unit + 1
        if joins_before and joins_after:
            del self.edges[at - 1 : at + 1]
        elif joins_before:
            self.edges[at - 1] = unit + 1
        elif joins_after:
            self.edges[at] = unit
        else:
            self.edges[at:at] = unit, unit + 1

    def __len__(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __iter__(self) -> Iterator[int]:
        for first, end in zip(self.edges[::2], self.edges[1::2], strict=True):
            yield from range(first, end)

    def missing(self, count: int) -> Iterator[int]:
        """The others below `count`, as they are now."""
        return iter(Units([0, *self.edges, count]))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Journal:
    """`job` maps each thing that must not change to its value and to how it is shown."""

    def __init__(self, job: Mapping[str, tuple[object, str]]) -> None:
        self._job = {name: [_digest(value), brief(shown)] for name, (value, shown) in job.items()}
        self.grids: dict[str, tuple[Shape, ...]] = {}
        self._done: dict[str, list[Units]] = {}

    def done(self, array: str, grids: Sequence[Shape]) -> list[Units]:
        """The finished units of each pass, to be added to."""
        self.grids.setdefault(array, tuple(grids))
        return self._done.setdefault(array, [Units() for _ in grids])

    def dump(self) -> bytes:
        """The document."""
        arrays = {
            name: {"grids": self.grids[name], "done": [units.edges for units in done]}
            for name, done in self._done.items()
        }
        checksum = _digest([self._job, arrays])
        document = {"version": VERSION, "job": self._job, "arrays": arrays, "checksum": checksum}
        return json.dumps(document).encode()

    def load(self, stored: bytes, label: str) -> None:
        """Take over an earlier run's work, if it was the same job."""
        try:
            document: Any = json.loads(stored)
            if document["version"] != VERSION:
                raise TposeError(
                    f"the work kept for {label} has a journal of version "
                    f"{brief(document['version'])}, and this tpose knows {VERSION}.",
                    f"Finish it with the tpose that began it. {_ANEW}",
                )
            job, arrays = document["job"], document["arrays"]
            if document["checksum"] != _digest([job, arrays]):
                raise ValueError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise TposeError(f"the journal kept for {label} is damaged.", _ANEW) from None
        for name, (digest, shown) in self._job.items():
            before, was = job.get(name, (digest, shown))
            if before != digest:
                change = f" was {was} and is now {shown}" if was != shown else " has changed"
                raise TposeError(
                    f"cannot resume {label}: {name}{change}.", f"Run it as before. {_ANEW}"
                )
        self.grids = {name: tuple(map(tuple, each["grids"])) for name, each in arrays.items()}
        self._done = {name: list(map(Units, each["done"])) for name, each in arrays.items()}
