"""The record of the objects that a job has written to a bucket.

A bucket has no lock, so a run that was taken for dead may still add, replace or remove an object
of the target. The ledger tells the job's own objects from any others by their ETags. It gathers the
writes of all Dask workers, and is stored beside the journal, so that it also covers earlier runs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tpose.core.box import Array
from tpose.storage.stores import Entry


class Ledger:
    """`entries` has 16 bytes for each write: a hash of the key, and one of the key with its ETag.

    `before_write` fails if the run may no longer write. Any thread may note a write.
    """

    def __init__(self, before_write: Callable[[], None] = lambda: None) -> None:
        self.before_write = before_write
        self.entries = bytearray()

    def after_write(self, key: str, e_tag: object) -> None:
        """Note an object that the job has stored. Without an ETag, only its key is known."""
        self.entries.extend(_hash(key) + _hash(key, e_tag))

    def own(self, listing: Iterable[Entry]) -> Iterator[Entry]:
        """Those of the listed objects that are as the job has written them."""
        written = np.sort(self._columns()[1])

        def is_written(digest: bytes) -> bool:
            at = written.searchsorted(np.frombuffer(digest, written.dtype)[0])
            return written[at : at + 1].tobytes() == digest

        for key, size, e_tag in listing:
            if is_written(_hash(key, e_tag)) or is_written(_hash(key)):
                yield key, size, e_tag

    def agrees_with(self, listing: Iterable[Entry]) -> bool:
        """Whether no object has been added, replaced or removed by anyone else."""
        listed = 0

        def counted() -> Iterator[Entry]:
            nonlocal listed
            for entry in listing:
                listed += 1
                yield entry

        own = sum(1 for _ in self.own(counted()))
        return own == listed == len(np.unique(self._columns()[0]))

    def _columns(self) -> Array:
        return np.frombuffer(bytes(self.entries), np.uint64).reshape(-1, 2).T


def _hash(key: str, e_tag: object = None) -> bytes:
    text = ascii((key, str(e_tag or "").strip('"')))
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
