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
        for name, node in self._dataset.nodes.items():
            if isinstance(node, Extra):
                self._copy(name, node)
        documents = self._documents()
        # The deepest first, and in each folder the document that makes it a node last.
        keys = sorted(documents, key=lambda key: (-key.count("/"), not key.endswith(".zattrs")))
        if self._place.held is not None:
            self._place.held.update({key: documents[key] for key in keys})
            return
        for key in keys:
            self._store.put(key, documents[key])
        remove(os.path.join(self._place.path, PARTIAL))

    def _documents(self) -> dict[str, bytes]:
        """All the metadata by key, with the consolidated copies."""
        nodes = self._dataset.nodes.items()
        prepared = {name: node.origin for name, node in nodes if not isinstance(node, Extra)}
        held: dict[str, Any] = {
            join(name, file): cpu.Buffer.from_bytes(text)
            for name, each in prepared.items()
            for file, text in each.documents.items()
        }
        for name in reversed(prepared):
            if prepared[name].consolidated:
                consolidate(MemoryStore(held), name, self._dataset.version)
        return {key: buffer.to_bytes() for key, buffer in held.items()}

    def _copy(self, name: str, node: Extra) -> None:
        """Files that lie in a store without being part of Zarr, such as OME-XML."""
        source, top = node.origin.store, node.origin.key
        for key in [key for key, _, _ in source.listing(top)] if node.kind == "folder" else [top]:
            if ".." in key.split("/"):  # only a zip file can have such a name
                continue
            copy = name + key.removeprefix(top)
            with contextlib.closing(self._store.begin(copy)) as file:
                done = 0
                while data := source.get(key, done, 8 * MIB):
                    file.write_at(done, data)
                    done += len(data)
                self._store.end(copy, file)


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
                _drop_consolidated(store, location.path, group, document)
        yield
    finally:
        with attempt(f"write {label}"):
            for group, version in reversed(dropped):
                consolidate(location.path, group, version)


def _drop_consolidated(store: Folder, root: str, group: str, document: dict[str, Any]) -> None:
    if document["zarr_format"] == 2:
        os.unlink(os.path.join(root, group, ".zmetadata"))
        return
    del document["consolidated_metadata"]
    new = join(group, ".zarr.json.new")
    store.put(new, json.dumps(document, indent=2).encode())
    os.replace(os.path.join(root, new), os.path.join(root, group, "zarr.json"))
