"""Reads a store whose server forbids some requests.

Without the right to list a bucket, S3 answers 403 for an absent key, just as it does for a key that
may not be read. Every store lacks some metadata keys (a Zarr 2 array has no `zarr.json`), so those
count as absent. A chunk that counted as absent would read as the fill value, which may be wrong, so
that needs `--forbidden-as-fill`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tpose.core.errors import TposeError
from tpose.core.model import Extra, join, leaf, parent
from tpose.core.options import FORBIDDEN_AS_FILL
from tpose.formats.base import Reading, Source
from tpose.formats.zarr.source import OpenZarr, ZarrDetails
from tpose.formats.zarr.survey import DOCUMENTS
from tpose.storage.bucket.failures import RequestError
from tpose.storage.bucket.store import Remote
from tpose.storage.locations import Location
from tpose.storage.stores import Entry, KeyFilter

_NODE_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")


def open_remote(location: Location, reading: Reading) -> Source:
    """Open a store in a bucket or on a web server."""
    store = _RemoteSourceStore(location, reading)
    try:
        source = OpenZarr(location, store).source()
    except TposeError:
        store.refuse_if_hidden(location.name or "")
        raise
    for node in source.dataset.nodes.values():
        if isinstance(node, Extra):  # an array that consolidated metadata names may be hidden
            store.refuse_if_hidden(ZarrDetails.of(node).key)
    return source


class _RemoteSourceStore(Remote):
    def __init__(self, location: Location, reading: Reading) -> None:
        super().__init__(location, reading.own.deferred_metadata if reading.own else None)
        self._forbidden_as_fill = reading.forbidden_as_fill
        self._forbidden_documents: dict[str, RequestError] = {}
        self._stored_documents: dict[str, set[str] | None] = {}  # by folder; None if not listable

    def get(self, key: str, start: int = 0, count: int | None = None) -> Any | None:
        try:
            return super().get(key, start, count)
        except RequestError as error:
            if not error.is_forbidden:
                raise
            if leaf(key) in DOCUMENTS:
                stored = self._documents_in(parent(key))
                if stored is None:
                    self._forbidden_documents[key] = error
                elif leaf(key) in stored:
                    raise
            elif not self._forbidden_as_fill:
                raise TposeError(
                    error.cause,
                    "Check your right to read it. A server that may not be listed also answers so "
                    f"for an absent chunk; to read such chunks as fill, add {FORBIDDEN_AS_FILL}.",
                ) from None
            return None

    def _documents_in(self, folder: str) -> set[str] | None:
        """S3 also answers 403 for an absent key if only some prefixes may be listed."""
        if folder not in self._stored_documents:
            children = self.children(folder)
            names = None if children is None else {name for name, _ in children}
            self._stored_documents[folder] = None if names is None else names & {*DOCUMENTS}
        return self._stored_documents[folder]

    def refuse_if_hidden(self, folder: str) -> None:
        """Fail if every document that could describe a folder was forbidden."""
        errors = [self._forbidden_documents.get(join(folder, name)) for name in _NODE_DOCUMENTS]
        if errors[0] and all(errors):
            raise TposeError(errors[0].cause, f"Check the path. {errors[0].remedy}") from None

    def children(self, key: str) -> list[tuple[str, bool]] | None:
        try:
            return super().children(key)
        except RequestError as error:
            if not error.is_forbidden:
                raise
            return None

    def listing(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        entries = super().listing(key, only)
        try:
            first = next(entries, None)
        except RequestError as error:
            if not error.is_forbidden:
                raise
            return
        if first is not None:
            yield first
            yield from entries  # a listing that breaks off must not pass for a whole one
