"""The objects below one URL, in a bucket or on a web server."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from tpose.core.errors import TposeError
from tpose.core.model import join
from tpose.core.sizes import MIB
from tpose.core.symptoms import Symptom
from tpose.storage.bucket.clients import WEB, connect, scheme_of
from tpose.storage.bucket.failures import EXPIRED, STALLED, RequestError, explained
from tpose.storage.bucket.ranges import Answer, copied, part_of
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.stores import Entry, KeyFilter, WritableStore, names_below

T = TypeVar("T")

# obstore's own ten retries are over in seconds. That suits a wrong address, but not an outage.
LONG_RETRIES = {"max_retries": 1000, "retry_timeout": timedelta(minutes=3)}
# obstore retries no answer with status 400. These are the seconds before each of our own retries.
RETRY_PAUSES = (0, 0.1, 0.2, 0.5, 1, 2, 4)
reached_stores: set[str] = set()  # the stores that this process has reached


class Guard(Protocol):
    """Watches the writes to a target that is being built."""

    def before_write(self) -> None:
        """Fail if the run may no longer write."""

    def after_write(self, key: str, e_tag: str | None) -> None:
        """Note an object that the run has stored."""


class Remote(WritableStore):
    """A store in a bucket or on a web server.

    `deferred` has the metadata documents of an unpublished target. They read as if they were
    stored, but are uploaded only when the target is published.
    """

    remote = True

    def __init__(
        self,
        location: Location,
        deferred: dict[str, bytes] | None = None,
        scratch: str | None = None,
        guard: Guard | None = None,
    ) -> None:
        self._location, self._label = location, location.file_label
        self._scratch, self.deferred, self._guard = scratch, deferred or {}, guard
        self.read_only = scheme_of(location) in WEB
        self._retries_long = self._label in reached_stores
        self._connecting = threading.Lock()
        self.objects: Any = None
        self._replace_client(None)

    def _replace_client(self, outdated: Any) -> None:
        """Connect anew, unless another thread has just done so."""
        with self._connecting, self._explaining("reach"):
            if self.objects is outdated:
                self.objects = connect(self._location, LONG_RETRIES if self._retries_long else None)

    @contextlib.contextmanager
    def _explaining(self, action: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except (TposeError, MemoryError):
            raise
        except Exception as error:
            shown = key.partition("?")[0] if self.read_only else key  # a query may be a signature
            request = f"{action} {join(self._label, shown)}"
            raise explained(error, request, scheme_of(self._location)) from None

    def request(self, action: str, key: str, call: Callable[[Any], T]) -> T:
        """Call `call` with the client, and retry after a stall or expired credentials."""
        pauses = iter(RETRY_PAUSES)
        while True:
            objects = self.objects
            try:
                with self._explaining(action, key):
                    result = call(objects)
                break
            except RequestError as error:
                if error.code not in (STALLED, *EXPIRED) or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)
                if error.code in EXPIRED:  # another program may have renewed the profile
                    self._replace_client(objects)
        if not self._retries_long:
            self._retries_long = True
            reached_stores.add(self._label)
            self._replace_client(self.objects)
        return result

    def get(self, key: str, start: int = 0, count: int | None = None) -> Any | None:
        if key in self.deferred:
            return self.deferred[key]

        def read(objects: Any) -> Any | None:
            try:
                if self.read_only:
                    return objects.get(key, start, count)
                return _fetch(objects, key, start, count)
            except FileNotFoundError:
                return None

        return self.request("read", key, read)

    def part(self, key: str, start: int, count: int) -> Answer | None:
        """A range of a file, or None if the server serves no ranges. See `root_of` for the key."""

        def read(objects: Any) -> Answer | None:
            if self.read_only:
                return objects.part(key, start, count)  # type: ignore[no-any-return]
            return _part(objects, key, start, count)

        return self._of_file(key, read)

    def download(self, key: str, file: File) -> Answer:
        """Copy all of a file to `file`."""

        def copy(objects: Any) -> Answer:
            if self.read_only:
                return objects.download(key, file)  # type: ignore[no-any-return]
            found = objects.get(key)
            version = _version(found.meta)
            return copied(found.stream(min_chunk_size=MIB), file, version)

        return self._of_file(key, copy)

    def _of_file(self, key: str, call: Callable[[Any], T]) -> T:
        """As `request`, but an absent file raises FileNotFoundError."""

        def attempt(objects: Any) -> list[T]:
            try:
                return [call(objects)]
            except FileNotFoundError:
                return []

        for result in self.request("read", key, attempt):
            return result
        raise FileNotFoundError

    def children(self, key: str) -> list[tuple[str, bool]] | None:
        if self.read_only:
            return None
        found = self.request("list", key, lambda objects: objects.list_with_delimiter(key or None))
        paths = [*(f"{path}/" for path in found["common_prefixes"]), *self.deferred]
        paths += [each["path"] for each in found["objects"]]
        return names_below(key, paths)

    def listing(self, key: str, only: KeyFilter | None = None) -> Iterator[Entry]:
        """Without folder markers: the empty objects named `folder/` that consoles make.

        obstore drops the final slash, so a marker is known by the keys below it, which come next.
        """
        if self.read_only:
            return
        for each, following in itertools.pairwise(
            itertools.chain(self._objects_below(key, only), [None])
        ):
            assert each is not None
            path = each["path"]
            is_folder = path == key or (following and following["path"].startswith(f"{path}/"))
            if (each["size"] or not is_folder) and (only is None or only.wants(path)):
                yield path, each["size"], each["e_tag"] or str(each["last_modified"])

    def _objects_below(self, key: str, only: KeyFilter | None = None) -> Iterator[dict[str, Any]]:
        batches: Any = None
        last: str | None = None

        def next_batch(objects: Any) -> Any:
            nonlocal batches
            current, batches = batches, None  # after a failure, a new listing goes on from `last`
            if current is None:
                current = iter(objects.list(key or None, offset=last, chunk_size=1000))
            batch = next(current, None)
            batches = current
            return batch

        while batch := self.request("list", key, next_batch):
            last = batch[-1]["path"]
            if only and (later := only.resume_after(batch[-1]["path"])) != last:
                last, batches = later, None
            yield from batch

    def for_library(self, key: str) -> tuple[Any, str]:
        from tpose.storage.bucket.for_zarr import ZarrAdapter

        return ZarrAdapter(self), key

    def _write(self, key: str, send: Callable[[Any], Any]) -> None:
        def guarded(objects: Any) -> Any:
            if self._guard:
                self._guard.before_write()
            return send(objects)

        result = self.request("write", key, guarded)
        if self._guard:
            self._guard.after_write(key, result["e_tag"])

    def put(self, key: str, data: bytes | memoryview) -> None:
        is_large = len(data) > 256 * MIB
        self._write(key, lambda objects: objects.put(key, data, use_multipart=is_large))

    def begin(self, key: str) -> File:
        return File.temporary(self._scratch)

    def end(self, key: str, file: File) -> None:
        # S3 takes at most 10,000 parts, of 5 MiB or more.
        part = max(5 * MIB, (file.size() or 0) // 9000)

        def upload(objects: Any) -> Any:
            with open(file.descriptor, "rb", closefd=False) as content:
                content.seek(0)
                return objects.put(key, content, chunk_size=part, max_concurrency=1)

        self._write(key, upload)
        file.close()

    def delete(self, keys: list[str]) -> None:
        """Remove objects. Of several, all must exist, since some servers stop at an absent key."""

        def remove(objects: Any) -> None:
            try:
                objects.delete(keys)
            except FileNotFoundError:
                if len(keys) > 1:
                    raise

        self.request("clear", "", remove)


def _version(meta: dict[str, Any]) -> str:
    return str(meta["e_tag"] or meta["last_modified"])


def _part(objects: Any, key: str, start: int, count: int) -> Answer | None:
    try:
        found = objects.get(key, options={"range": (start, start + count)})
    except Exception as error:
        if Symptom.RANGE_PAST_END.shown_by(error) or Symptom.NO_RANGES.shown_by(error):
            return None  # an empty file has no ranges either
        raise
    meta = found.meta
    return Answer(memoryview(found.bytes()), meta["size"], _version(meta))


def _fetch(objects: Any, key: str, start: int, count: int | None) -> Any:
    """A part of an object in a bucket."""
    options: dict[str, Any] = {}
    if start < 0:
        options["range"] = {"suffix": -start}
    elif count:
        options["range"] = start, start + count
    elif start:
        options["range"] = {"offset": start}
    try:
        return memoryview(objects.get(key, options=options).bytes())
    except Exception as error:
        if Symptom.RANGE_PAST_END.shown_by(error):  # it ends before that
            return b""
        if not Symptom.NO_RANGES.shown_by(error):
            raise
    # The server serves no ranges. Reading up to the part is slow, but takes little memory.
    return part_of(objects.get(key).stream(min_chunk_size=MIB), start, count)
