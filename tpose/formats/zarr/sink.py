"""Writes a Zarr store: chunks first and metadata last, so that half a store never opens."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tpose.core.access import Writer
from tpose.core.errors import os_errors
from tpose.core.model import ArrayInfo, Dataset, Extra, ancestors, join
from tpose.core.sizes import MIB
from tpose.formats.base import Sink
from tpose.formats.zarr.chunks import RawWriter
from tpose.formats.zarr.consolidated import consolidated
from tpose.formats.zarr.documents import Prepared, document_pieces
from tpose.formats.zarr.file_names import check_distinct, check_spelling
from tpose.formats.zarr.inventory import inventory
from tpose.formats.zarr.source import ZarrDetails, is_consolidated, read_document
from tpose.formats.zarr.survey import DOCUMENTS
from tpose.publish.place import Place
from tpose.storage.folders import remove
from tpose.storage.locations import Location
from tpose.storage.stores import PARTIAL, Folder, Store, WritableStore


def array_writer(store: WritableStore, place: Place, name: str, info: ArrayInfo) -> Writer:
    """The writer of one adapted array."""
    prepared, kept = Prepared.of(info), inventory(store, place, name, info)
    return RawWriter(store, name, prepared.spell, info, prepared.array_layout, kept)


class ZarrSink(Sink):
    def __init__(self, store: WritableStore, dataset: Dataset, place: Place) -> None:
        self._store, self._dataset, self._place = store, dataset, place
        self._prepared: dict[str, Prepared] = {
            name: Prepared.of(node)
            for name, node in dataset.nodes.items()
            if not isinstance(node, Extra)
        }
        if not store.remote:
            check_distinct(self._keys(), place.path, place.label)
            if place.existing_container:
                for name in dataset.arrays:
                    check_spelling(name, place.existing_container)

    def _keys(self) -> Iterator[str]:
        """The paths that the store will have, but for those of chunks."""
        for name, node in self._dataset.nodes.items():
            if isinstance(node, Extra):
                yield from (copy for _, copy in _files(name, node))
            elif isinstance(node, ArrayInfo):
                yield name
            else:
                yield from (join(name, document) for document in DOCUMENTS)

    def writer(self, name: str) -> Writer:
        return array_writer(self._store, self._place, name, self._dataset.arrays[name])

    def finish(self) -> None:
        for name, node in self._dataset.nodes.items():
            if isinstance(node, Extra):
                self._copy(name, node)
        documents = self._documents()
        # The deepest first, and in each folder the document that makes it a node last.
        keys = sorted(documents, key=lambda key: (-key.count("/"), not key.endswith(".zattrs")))
        for key in keys:
            self._write(key, document_pieces(documents[key], self._prepared, self._dataset.version))
        if self._place.deferred_metadata is None:
            remove(os.path.join(self._place.path, PARTIAL))

    def _write(self, key: str, pieces: Iterable[str]) -> None:
        if self._place.deferred_metadata is not None:
            self._place.deferred_metadata[key] = b"".join(_batches(pieces))
        else:
            self._put(key, _batches(pieces))

    def _put(self, key: str, parts: Iterable[bytes]) -> None:
        with contextlib.closing(self._store.begin(key)) as file:
            done = 0
            for data in parts:
                file.write_at(done, data)
                done += len(data)
            self._store.end(key, file)

    def _documents(self) -> dict[str, bytes]:
        """All the metadata by key, with the consolidated copies, and with placeholders in it."""
        prepared = self._prepared
        documents = {
            join(name, file): text
            for name, each in prepared.items()
            for file, text in each.documents.items()
        }
        groups = (name for name, each in prepared.items() if each.consolidated)
        return documents | dict(consolidated(documents, g, self._dataset.version) for g in groups)

    def _copy(self, name: str, node: Extra) -> None:
        """Files that lie in a store without being part of Zarr, such as OME-XML."""
        for key, copy in _files(name, node):
            self._put(copy, _contents(ZarrDetails.of(node).store, key))


def _files(name: str, node: Extra) -> Iterator[tuple[str, str]]:
    """The key of each of a node's files in the source, and its key in the target."""
    source, top = ZarrDetails.of(node).store, ZarrDetails.of(node).key
    for key in [key for key, _, _ in source.listing(top)] if node.kind == "folder" else [top]:
        if ".." not in key.split("/"):  # only a zip file can have such a name
            yield key, name + key.removeprefix(top)


def _contents(store: Store, key: str) -> Iterator[bytes]:
    done = 0
    while data := store.get(key, done, 8 * MIB):
        yield data
        done += len(data)


def _batches(pieces: Iterable[str]) -> Iterator[bytes]:
    """Short pieces of text, joined into writes of about 1 MiB."""
    batch = bytearray()
    for piece in pieces:
        batch += piece.encode()
        if len(batch) >= MIB:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)


@contextlib.contextmanager
def fresh_consolidation(location: Location) -> Iterator[None]:
    """Remove the consolidated metadata above an array, and rebuild it after the `with` block.

    Readers prefer that copy to the array's own metadata, so it must never be stale.
    """
    store, label, dropped = Folder(location.path, location.path), location.path, []
    try:
        with os_errors(f"write {label}"):
            for group in ancestors(location.name or ""):
                document = read_document(store, group, label)
                if not document or not is_consolidated(store, group, document):
                    continue
                dropped.append((group, document["zarr_format"]))
                _drop_consolidated(store, location.path, group, document)
        yield
    finally:
        with os_errors(f"write {label}"):
            for group, version in reversed(dropped):
                from tpose.formats.zarr.library import consolidate

                consolidate(location.path, group, version)


def _drop_consolidated(store: Folder, root: str, group: str, document: dict[str, Any]) -> None:
    if document["zarr_format"] == 2:
        os.unlink(os.path.join(root, group, ".zmetadata"))
        return
    del document["consolidated_metadata"]
    new = join(group, ".zarr.json.new")
    store.put(new, json.dumps(document, indent=2).encode())
    os.replace(os.path.join(root, new), os.path.join(root, group, "zarr.json"))
