"""Finds out which chunks or shards of an unfinished Zarr array are in its store."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from tpose.arrays.chunked import chunks_in
from tpose.core.access import Inventory
from tpose.core.box import Box
from tpose.core.errors import os_errors
from tpose.core.model import ArrayInfo, join
from tpose.formats.key_set import KeySet
from tpose.formats.zarr.documents import Prepared
from tpose.publish.place import Place
from tpose.storage.stores import Store


def inventory(store: Store, place: Place, name: str, info: ArrayInfo) -> Inventory:
    """The inventory of the adapted array `name`, which is being built in `place`."""
    return (_InBucket if store.remote else _InFolder)(store, place, name, info)


class _Objects:
    def __init__(self, store: Store, place: Place, name: str, info: ArrayInfo) -> None:
        self._store, self._place, self._name, self._info = store, place, name, info

    def _keys(self, box: Box) -> Iterator[str]:
        info = self._info
        for index, _, _ in chunks_in(box, info.shards or info.chunks or ()):
            yield join(self._name, Prepared.of(info).spell(index))


class _InFolder(_Objects, Inventory):
    def has(self, box: Box) -> bool:
        return all(map(self._size, self._keys(box)))

    def fingerprint(self, box: Box) -> int:
        return sum(map(self._size, self._keys(box)))

    def _size(self, key: str) -> int:
        with os_errors(f"write {self._place.label}"):
            try:
                return os.path.getsize(f"{self._place.path}/{key}")
            except FileNotFoundError:
                return 0


class _InBucket(_Objects, Inventory):
    """Asks one listing which objects exist and are the job's own. An object is never partial.

    It has no fingerprints, which would take a request for each chunk.
    """

    def has(self, box: Box) -> bool:
        return all(key in self._listed for key in self._keys(box))

    @functools.cached_property
    def _listed(self) -> KeySet:
        assert self._place.ledger
        listing = self._place.ledger.own(self._store.listing(self._name))
        return KeySet(key for key, size, _ in listing if size)
