"""Zarr 2 and 3.

tpose reads and writes the usual metadata and codecs itself, because zarr-python takes a quarter of
a second to import and most of a millisecond for each chunk. That library has the odd cases and the
second opinion (`library.py`). Start at `source.py` and `sink.py`.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from tpose.arrays.batches import can_batch
from tpose.core.access import Access, Writer
from tpose.core.box import Box
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, UsageError, os_errors
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, ancestors, join
from tpose.core.options import CHUNKS, COMPRESS, SHARDS, ZARR_FORMAT
from tpose.formats import is_store
from tpose.formats.base import Losses, Reading, Sink, Source, StoreFormat
from tpose.formats.zarr.adapt import adapt
from tpose.formats.zarr.chunks import store_access
from tpose.formats.zarr.documents import Prepared
from tpose.formats.zarr.sink import ZarrSink, array_writer, fresh_consolidation
from tpose.formats.zarr.source import OpenZarr, is_consolidated, read_document
from tpose.formats.zips import zarr_root
from tpose.publish.growth import Growth
from tpose.publish.place import Place
from tpose.publish.protocol import Staging
from tpose.storage.bytes import Bytes
from tpose.storage.identity import is_folder
from tpose.storage.locations import Location
from tpose.storage.opening import open_store
from tpose.storage.options import Storage
from tpose.storage.stores import Folder, Store, WritableStore, Zipped


def writable_store(place: Place) -> WritableStore:
    """The store that a target is being built in."""
    if not Location(place.path).is_remote:
        return Folder(place.path, place.label, shared=place.shared)
    from tpose.storage.bucket.store import Remote

    return Remote(Location(place.path), scratch=place.spool, guard=place.ledger)


def _refuse_within_consolidated_group(target: Location) -> None:
    """Refuse a target folder inside a group whose consolidated metadata would go stale."""
    path = Path(os.path.realpath(target.path))
    for folder in path.parents:
        if not is_store(str(folder)):
            return
        store = Folder(str(folder), str(folder))
        document = read_document(store, "", str(folder))
        if document and is_consolidated(store, "", document):
            name = path.relative_to(folder) / (target.name or "")
            raise UsageError(
                f"{target} lies in {folder}, whose consolidated metadata would be left wrong.",
                f"Write to {folder}:{name}, which brings that up to date.",
            )


class Zarr(StoreFormat):
    name = "zarr"
    holds_many = True
    keeps_attributes = True
    follows_cf = True
    is_folder = True
    always_chunked = True
    has_root_array = True
    has_json_attributes = True
    options = (CHUNKS, SHARDS, COMPRESS, ZARR_FORMAT)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        store: Store
        if file is None and location.is_remote:
            from tpose.formats.zarr.remote_reading import open_remote

            return open_remote(location, reading)
        if file is None:
            store = open_store(location)
        else:
            with report_as_damaged(file.label, "its list of members"):
                store = Zipped(file, location.file_label, zarr_root(file) or "")
        return OpenZarr(location, store).source()

    def load_libraries(self) -> None:
        importlib.import_module("tpose.formats.zarr.library")

    def has_array(self, location: Location) -> bool:
        store, name = Folder(location.path, location.path), location.name or ""
        for path in (*ancestors(name), name):
            if not os.path.lexists(os.path.join(location.path, path)):
                return False
            document = read_document(store, path, location.path) or {}
            if document.get("node_type") != (wanted := "array" if path == name else "group"):
                raise TposeError(
                    f"/{path} in {location.path} is not a Zarr {wanted}, so it stays.",
                    "Choose another name, or another store.",
                )
        return True

    def publishing(self, location: Location) -> AbstractContextManager[object]:
        return fresh_consolidation(location)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        if not target.is_remote:
            _refuse_within_consolidated_group(target)
        version = storage.zarr_format or (dataset.version if dataset.format == "zarr" else None)
        existing = target.name and is_folder(target)
        if existing and (root := read_document(open_store(target), "", target.file_label)):
            if storage.zarr_format not in (None, root["zarr_format"]):
                raise UsageError(
                    f"{target.file_label} is Zarr {root['zarr_format']}, and so are its arrays.",
                    f"Leave out {ZARR_FORMAT}, or write a new store.",
                )
            version = root["zarr_format"]
            self.load_libraries()  # zarr-python renews the consolidated metadata of a store
        return adapt(dataset, version or 3, storage, losses, target.is_remote)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        prepared = Prepared.of(info)
        access = store_access(info, prepared.array_layout, prepared.remote, writing=True)
        batched = can_batch(info, prepared.array_layout.steps)
        return replace(access, chunks=info.chunks, sparse=info.fill is not None, batched=batched)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        if place.deferred_metadata is None:
            with os_errors(f"write {place.label}"):
                os.makedirs(place.path, exist_ok=True)
        return ZarrSink(writable_store(place), dataset, place)

    def is_container(self, path: str) -> bool:
        return is_store(path)

    def staging_in_bucket(self, location: Location, scratch_folder: str) -> Staging:
        from tpose.formats.zarr.remote_staging import RemoteStaging

        return RemoteStaging(location, scratch_folder)

    def check_shared(self, location: Location) -> None:
        if not location.is_remote:
            return
        from tpose.publish.bucket_claims import MARK

        if open_store(location).get(join(location.name or "", MARK)) is None:
            raise TposeError(
                f"{location} is not the same place there.",
                "Give every worker the same endpoint and credentials.",
            )

    def shared_writer(self, place: Place, name: str, info: ArrayInfo) -> Writer:
        return array_writer(writable_store(place), place, name, info)

    def grown(
        self, folder: str, old: Dataset, tails: Mapping[str, Box], before: Dataset, after: Dataset
    ) -> tuple[Dataset, dict[str, str], Growth]:
        from tpose.formats.zarr.growth import grown

        return grown(folder, old, tails, before, after)


FORMAT = Zarr()
