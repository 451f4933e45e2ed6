"""A set of chunk keys that stays small, since a target may have millions of chunks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np


class KeySet:
    """Holds a 64-bit hash for each key, where a Python set would take over 100 bytes."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self._hashes = np.fromiter(map(hash, keys), np.int64)
        self._hashes.sort()

    def __contains__(self, key: Hashable) -> bool:
        at = self._hashes.searchsorted(wanted := hash(key))
        return bool(at < self._hashes.size and self._hashes[at] == wanted)
