"""Stages a target of one file in a bucket: it is built in scratch, and then uploaded in parts.

An object appears only when its last part is there, so a reader sees the old file or the new one.
Without `-f`, S3 is told to refuse the upload if the key has been taken meanwhile. A failed or
interrupted upload is aborted, since a bucket charges for parts that no listing shows.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tpose.core.errors import ExistsError, TposeError, UsageError, listing, os_errors
from tpose.core.frozen import replace
from tpose.core.options import SCRATCH
from tpose.core.sidecar import Sidecar
from tpose.core.sizes import MIB, ceil_div
from tpose.publish.pairs import HEADER, write_sidecar
from tpose.publish.place import Place
from tpose.publish.protocol import Added
from tpose.publish.replacing import appeared
from tpose.publish.staging import LocalStaging
from tpose.storage.bucket.clients import boto_client, scheme_of
from tpose.storage.bucket.failures import RequestError
from tpose.storage.bucket.file import existing, server_of
from tpose.storage.files import File
from tpose.storage.locations import Location

_PART, _MOST_PARTS, _AT_ONCE = 8 * MIB, 10_000, 8


def is_there(location: Location) -> bool:
    """Whether an object exists, whatever it holds."""
    server, key = server_of(location)
    if server.read_only:
        raise UsageError(f"{location} can only be read.", "Write to a bucket or a folder.")
    try:
        server.part(key, 0, 1)
    except FileNotFoundError:
        return False
    return True


class UploadStaging(LocalStaging):
    """`sidecars` has, by pattern, the URLs at which readers look for files that describe it.

    A file that `grows` replaces only the version that was there when it was locked. Otherwise the
    later of two appends would drop the steps of the earlier one.
    """

    def __init__(
        self, location: Location, scratch: str, sidecars: Mapping[str, str], *, grows: bool = False
    ) -> None:
        self._location, self._sidecars = Location(location.path), sidecars
        self._grows, self._version = grows, ""
        digest = hashlib.sha256(os.fsencode(location.path)).hexdigest()  # the same for each run
        self._private = os.path.join(scratch, f".tpose-upload-{os.getuid()}-{digest[:24]}")
        self._server = server_of(self._location)  # all requests share it while it is held
        self._ending = threading.Event()  # set with the request that makes the object appear
        super().__init__(os.path.join(self._private, "file"), str(location))

    def is_finished(self) -> bool:
        return is_there(self._location)

    def check(self) -> None:
        """Several objects cannot be replaced at once, so an old sidecar would be left untrue."""
        if found := list(filter(None, existing(list(map(Location, self._sidecars.values()))))):
            raise ExistsError(
                f"readers would take {listing([each.label for each in found])} to describe "
                f"{self._label}, and a bucket cannot replace them together.",
                "Remove that first, or choose a target with another name before the suffix.",
            )

    def lock(self) -> None:
        self.check()
        with os_errors(f"write scratch in {os.path.dirname(self._private)}"):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._private, 0o700)  # other users share the temporary folder
            if os.lstat(self._private).st_uid != os.getuid():
                raise TposeError(
                    f"{self._private} belongs to another user.", f"Give another {SCRATCH}."
                )
        super().lock()
        if self._grows:
            server, key = self._server
            with os_errors(f"read {self._label}"):
                self._version = found.version if (found := server.part(key, 0, 1)) else "unknown"

    def place(self, *, folder: bool, base: str | None) -> Place:
        place = super().place(folder=folder, base=base)
        return replace(place, is_committed=self._ending.is_set)

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        """If one upload fails, the objects of those before it are removed."""
        self.confirm_lock()
        *first, last = self._uploads(place)
        beside: list[Location] = []
        try:
            for path, location in first:
                _upload(path, location, threading.Event(), replace=False)
                beside.append(location)
            _upload(*last, self._ending, replace=replace, version=self._version)
        except BaseException:
            with contextlib.suppress(TposeError):
                for server, key in map(server_of, beside):
                    server.delete([key])
            raise
        with os_errors(f"clear scratch in {self._private}"):
            self._remove_other_files()  # with no journal, `release` keeps nothing

    def _uploads(self, place: Place) -> Iterator[tuple[str, Location]]:
        """Each local file and its URL. Sidecars go first, so that the file never lacks them."""
        for number, (pattern, sidecar) in enumerate(place.sidecars.items()):
            if sidecar:
                yield self._written(sidecar, number), Location(self._sidecars[pattern])
        yield place.path, self._location

    def _written(self, sidecar: Sidecar, number: int) -> str:
        path = os.path.join(self.scratch(self._private), f"sidecar-{number}")
        with contextlib.closing(File.create(path)) as file:
            write_sidecar(sidecar, file)
        return path

    def release(self) -> None:
        super().release()
        with contextlib.suppress(OSError):  # it holds kept work, or that of another run
            os.rmdir(self._private)


class PairUploadStaging(UploadStaging):
    """A data file and its header. The header goes last, since readers know the pair by it."""

    def __init__(self, header: str, data: str, scratch: str) -> None:
        self._data = Location(data)
        super().__init__(Location(header), scratch, {})

    def check(self) -> None:
        for each in filter(is_there, (self._location, self._data)):
            raise ExistsError(
                f"{each} exists, and a bucket cannot replace a header and its data together.",
                f"Remove {self._location} and {self._data} first, or choose another target.",
            )

    def place(self, *, folder: bool, base: str | None) -> Place:
        return replace(super().place(folder=folder, base=base), deferred_metadata={})

    def _uploads(self, place: Place) -> Iterator[tuple[str, Location]]:
        assert place.deferred_metadata is not None
        header = Sidecar(HEADER, HEADER, self._label, place.deferred_metadata[HEADER])
        yield place.path, self._data
        yield self._written(header, 0), self._location


def _upload(
    path: str, location: Location, ending: threading.Event, *, replace: bool, version: str = ""
) -> None:
    server, key = server_of(location)
    is_s3, bucket = scheme_of(location) == "s3", location.path.split("/")[2]
    condition = {"IfMatch": version} if version else {} if replace else {"IfNoneMatch": "*"}

    def send(objects: Any) -> None:
        if is_s3:
            _to_s3(boto_client(location), path, bucket, key, ending, condition)
        elif os.path.getsize(path) <= _PART:
            objects.put(
                key, b"".join(_pieces(path, ending)), mode="overwrite" if replace else "create"
            )
        else:
            part = max(_PART, ceil_div(os.path.getsize(path), _MOST_PARTS))
            objects.put(key, _pieces(path, ending), chunk_size=part, max_concurrency=1)

    try:
        if replace or not is_there(location):  # not every server knows conditional writes
            server.request("write", key, send)
            return
    except RequestError as error:
        if error.status != 412:
            raise
    if version:
        raise TposeError(f"{location} was changed while tpose was working.", "Run again.")
    raise appeared(location)


def _pieces(path: str, ending: threading.Event) -> Iterator[bytes]:
    """Python runs between them, so a signal ends the upload, which obstore then aborts."""
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(MIB), b"")
    ending.set()


def _to_s3(
    client: Any,
    path: str,
    bucket: str,
    key: str,
    ending: threading.Event,
    condition: dict[str, str],
) -> None:
    """obstore sets no condition on an upload in parts, and aborts none whose last part fails."""
    from botocore.exceptions import ClientError
    from s3transfer.manager import TransferConfig, TransferManager

    def before_the_end(params: dict[str, Any], **_: object) -> None:
        ending.set()
        params.update(condition)

    for call in "PutObject", "CompleteMultipartUpload":
        client.meta.events.register(f"provide-client-params.s3.{call}", before_the_end)
    config = TransferConfig(_PART, _PART, max_request_concurrency=_AT_ONCE)
    try:
        with contextlib.closing(client), TransferManager(client, config) as manager:
            manager.upload(path, bucket, key).result()  # parts are streamed from the disk
    except ClientError as error:  # in the words that `explained` reads
        status, code = error.response["ResponseMetadata"], error.response["Error"].get("Code")
        raise OSError(f"status code: {status['HTTPStatusCode']}: <Code>{code}</Code>") from None
