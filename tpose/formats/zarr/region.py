"""The objects of a Zarr array that a selection touches, so that a listing can leave out the rest.

Listing a file takes a tenth of the time that converting a small chunk does, and a job lists its
source twice. Without this, a hundredth of a store would cost a fifth of the whole.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Collection, Mapping, Sequence

from tpose.core.box import Shape
from tpose.formats.zarr.spelling import Spelling
from tpose.storage.stores import KeyFilter

_MOST_LISTED = 100_000  # numbers along one axis that are kept one by one


class Region:
    """The chunks, or the shards, of shape `extents` that hold any of `positions`."""

    def __init__(self, spelling: Spelling, extents: Shape, positions: Sequence[range]) -> None:
        self._prefix = f"c{spelling.separator}" if spelling.prefixed else ""
        self._pattern = spelling.pattern(len(extents), with_folders=True)
        self._numbers = list(map(_touched, positions, extents))
        self.count = math.prod(map(len, self._numbers))
        self.left_out: str | None = None  # one of the keys that `wants` has refused

    def wants(self, name: str) -> bool:
        """False only for the key of an object outside the region, or a folder of such objects."""
        if match := self._pattern.fullmatch(name):
            for number, wanted in zip(match.groups(), self._numbers, strict=True):
                if number and int(number) not in wanted:
                    self.left_out = name
                    return False
        return True

    def resume_after(self, name: str) -> str:
        """As in `KeyFilter`. Only the first axis is considered."""
        match, wanted = self._pattern.fullmatch(name), self._numbers[0]
        if not match or int(match[1]) in wanted or len(wanted) > _MOST_LISTED:
            return name
        at = bisect.bisect(self._first_numbers, match[1])
        if at == len(self._first_numbers):
            return f"{self._prefix}:"  # which sorts after every digit
        # Just before the next wanted number: "12" is preceded by "11:", and "10" by "1/:".
        following = self._first_numbers[at]
        return max(name, f"{self._prefix}{following[:-1]}{chr(ord(following[-1]) - 1)}:")

    @functools.cached_property
    def _first_numbers(self) -> list[str]:
        return sorted(map(str, self._numbers[0]))


def _touched(taken: range, size: int) -> Collection[int]:
    """Along one axis. With `size` 10, positions 5 to 24 touch the objects 0, 1 and 2."""
    if not taken:
        return ()
    if abs(taken.step) > size and len(taken) <= _MOST_LISTED:
        return frozenset(position // size for position in taken)
    first, last = sorted((taken[0], taken[-1]))
    return range(first // size, last // size + 1)


class Regions(KeyFilter):
    """The regions of several arrays of a store, by the arrays' folders."""

    def __init__(self, regions: Mapping[str, Region]) -> None:
        self._regions = regions

    def wants(self, key: str) -> bool:
        region, start = self._find(key)
        return region is None or region.wants(key[start:])

    def resume_after(self, key: str) -> str:
        region, start = self._find(key)
        return key[:start] + region.resume_after(key[start:]) if region else key

    def _find(self, key: str) -> tuple[Region | None, int]:
        """The region of the array that holds a key, and where the key's name within it starts."""
        if "" in self._regions:
            return self._regions[""], 0
        end = key.find("/")
        while end >= 0 and key[:end] not in self._regions:
            end = key.find("/", end + 1)
        return (self._regions[key[:end]], end + 1) if end >= 0 else (None, 0)
