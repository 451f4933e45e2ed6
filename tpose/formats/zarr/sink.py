"""Writes a Zarr store: chunks first and metadata last, so that half a store never opens."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

import zarr
from zarr.core.buffer import cpu
from zarr.storage import MemoryStore

from tpose.core.access import Writer
from tpose.core.errors import attempt
from tpose.core.model import ArrayInfo, Dataset, Extra, ancestors, join
from tpose.core.sizes import MIB
from tpose.formats.base import Place, Sink
from tpose.formats.locations import Location
from tpose.formats.staging import remove
from tpose.formats.zarr.chunks import RawWriter
from tpose.formats.zarr.source import is_consolidated, read_document
from tpose.formats.zarr.stores import PARTIAL, Folder, WritableStore


def array_writer(store: WritableStore, name: str, info: ArrayInfo) -> Writer:
    """The writer of one adapted array."""
    key, sparse = info.origin.metadata.encode_chunk_key, info.fill is not None
    return RawWriter(store, lambda i: join(name, key(i)), info, info.origin.layout, sparse=sparse)


class ZarrSink(Sink):
    def __init__(self, store: WritableStore, dataset: Dataset, place: Place) -> None:
        self._store, self._dataset, self._place = store, dataset, place

    def writer(self, name: str) -> Writer:
        return array_writer(self._store, name, self._dataset.arrays[name])

    def finish(self) -> None:
        documents: dict[str, Any] = {}
        for name, node in self._dataset.nodes.items():
            if isinstance(node, Extra):
                self._copy(name, node)
            else:
                found = node.origin.documents.items()
                documents |= {join(name, k): cpu.Buffer.from_bytes(text) for k, text in found}
        for name, node in reversed(list(self._dataset.nodes.items())):
            if not isinstance(node, Extra) and node.origin.consolidated:
                consolidate(MemoryStore(documents), name, self._dataset.version)
        # The deepest first, and in each folder the document that makes it a node last.
        for key in sorted(documents, key=lambda k: (-k.count("/"), not k.endswith(".zattrs"))):
            if self._place.held is None:
                self._store.put(key, documents[key].to_bytes())
            else:
                self._place.held[key] = documents[key].to_bytes()
        if self._place.held is None:
            remove(os.path.join(self._place.path, PARTIAL))

    def _copy(self, name: str, node: Extra) -> None:
        """Files that lie in a store without being part of Zarr, such as OME-XML."""
        source, top = node.origin.store, node.origin.key
        for key in [key for key, _, _ in source.listing(top)] if node.kind == "folder" else [top]:
            if ".." in key.split("/"):  # only a zip file can have such a name
                continue
            with contextlib.closing(self._store.begin(name + key.removeprefix(top))) as file:
                done = 0
                while data := source.get(key, done, 8 * MIB):
                    file.write_at(done, data)
                    done += len(data)
                self._store.end(name + key.removeprefix(top), file)


def consolidate(store: Any, path: str, version: Any) -> None:
    """Write a group's copy of all the metadata below it."""
    with warnings.catch_warnings(action="ignore"):  # that Zarr 3 has no standard for it yet
        zarr.consolidate_metadata(store, path or None, zarr_format=version)


@contextlib.contextmanager
def fresh_consolidation(location: Location) -> Iterator[None]:
    """A stale copy of the metadata would win over the new array's, so have none for the moment."""
    store, label, dropped = Folder(location.path, location.path), location.path, []
    try:
        with attempt(f"write {label}"):
            for group in ancestors(location.name or ""):
                document = read_document(store, group, label)
                if not document or not is_consolidated(store, group, document):
                    continue
                dropped.append((group, document["zarr_format"]))
                folder = os.path.join(location.path, group)
                if document["zarr_format"] == 2:
                    os.unlink(os.path.join(folder, ".zmetadata"))
                else:
                    del document["consolidated_metadata"]
                    store.put(
                        join(group, ".zarr.json.new"), json.dumps(document, indent=2).encode()
                    )
                    os.replace(
                        os.path.join(folder, ".zarr.json.new"), os.path.join(folder, "zarr.json")
                    )
        yield
    finally:
        with attempt(f"write {label}"):
            for group, version in reversed(dropped):
                consolidate(location.path, group, version)
