"""A Zarr store in a bucket or on a web server, through obstore."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from zarr.storage import ObjectStore, WrapperStore

from tpose.core.errors import TposeError, UsageError
from tpose.core.model import join
from tpose.core.sizes import MIB
from tpose.formats.files import File
from tpose.formats.locations import Location
from tpose.formats.zarr.stores import WritableStore, names_below

_WEB, _BUCKETS = ("http", "https"), ("s3", "gs")
# obstore's own ten retries are over in seconds. That suits a wrong address, but not an outage.
_PATIENT = {"max_retries": 1000, "retry_timeout": timedelta(minutes=3)}
_answered: set[str] = set()  # the stores that this process has reached


def _scheme(location: Location) -> str:
    return location.path.partition("://")[0].lower()


def _connect(location: Location, *, patient: bool) -> Any:
    scheme, rest = _scheme(location), location.path.partition("://")[2]
    if scheme not in (*_WEB, *_BUCKETS):
        raise UsageError(
            f"{location} is not a kind of URL that tpose knows.", "Use s3, gs or https."
        )
    try:
        from obstore import store
    except ImportError:
        raise TposeError(
            f"{location} is in an object store, and that needs obstore.",
            "Install tpose's cloud extra: pip install '.[cloud]' in a clone.",
        ) from None
    options: dict[str, Any] = {"retry_config": _PATIENT} if patient else {}
    if scheme in _WEB:
        url = f"{scheme}://{rest}"
        return store.HTTPStore.from_url(url, client_options={"allow_http": True}, **options)
    if location.file_label != location.path:
        raise UsageError(
            f"{location} is given with credentials or a query in it.",
            "Put credentials and settings in the environment.",
        )
    # As for the providers' own tools, the rest is a key and no URL: # and % stand for themselves.
    bucket, _, prefix = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or (
        prefix and {"", ".", ".."} & set(prefix.split("/"))
    ):
        raise UsageError(
            f"{location} is not a bucket and a path in it.",
            f"Write it like {scheme}://bucket/a.zarr.",
        )
    if scheme == "gs":
        return store.GCSStore(bucket, prefix=prefix or None, **options)
    # For an endpoint that says so. As a client option it would displace the environment's.
    options["allow_http"] = True
    return store.S3Store(bucket, prefix=prefix or None, **options, **_aws_profile())


def _aws_profile() -> dict[str, Any]:
    """obstore reads the environment, but not AWS's files."""
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    has_files = any(os.path.exists(os.path.expanduser(path)) for path in files)
    in_environment = os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
    if in_environment or not (has_files or "AWS_PROFILE" in os.environ):
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    options: dict[str, Any] = {"credential_provider": Boto3CredentialProvider(session)}
    endpoint = session.client("s3").meta.endpoint_url
    if not endpoint.endswith(".amazonaws.com"):
        options["endpoint"] = endpoint
    return options


def _explained(error: Exception, scheme: str) -> tuple[str, str]:
    """A cause and a remedy. Servers repeat keys and signatures, so only the kind is passed on."""
    text, kind = str(error), type(error).__name__
    code = re.search(r"<Code>(\w{1,40})</Code>|status code:? ([45]\d\d[A-Za-z ]{0,30})", text)
    cause = (code[1] or code[2]).strip() if code else kind
    provider = "GOOGLE" if scheme == "gs" else "AWS"
    if re.search("Permission|Unauth|Credential|Profile|Denied|Access|Signature", kind + cause):
        if scheme in _WEB:
            return cause, "Check the address, and any signature in it."
        public = f"for a public bucket, set {provider}_SKIP_SIGNATURE=true"
        return cause, f"Check your credentials; {public}."
    if not code and "TimedOut" in text and scheme in _BUCKETS:
        return "it timed out", f"Check the network; if it is slow, set {provider}_TIMEOUT=10m."
    if not code and "request" in text.lower():
        cause = "no answer"
    return cause, "Check the address, the region, the endpoint and the network, then run again."


class Remote(WritableStore):
    """`held` are documents that read as if they were stored, which they are not yet."""

    remote = True

    def __init__(
        self, location: Location, held: dict[str, bytes] | None = None, scratch: str | None = None
    ) -> None:
        self._location, self._label = location, location.file_label
        self._scratch, self.held = scratch, held or {}
        self.read_only = _scheme(location) in _WEB
        self._patient = self._label in _answered
        with self.requesting("reach"):
            self.objects = _connect(location, patient=self._patient)

    @contextmanager
    def requesting(self, action: str, key: str = "") -> Iterator[None]:
        """Surrounds every use of `objects`."""
        try:
            yield
        except TposeError:
            raise
        except Exception as error:
            cause, remedy = _explained(error, _scheme(self._location))
            raise TposeError(
                f"cannot {action} {join(self._label, key)}: {cause}.", remedy
            ) from None
        if not self._patient and action != "reach":
            self._become_patient()

    def _become_patient(self) -> None:
        self._patient = True
        _answered.add(self._label)
        with self.requesting("reach"):
            self.objects = _connect(self._location, patient=True)

    def get(self, key: str, start: int = 0, count: int | None = None) -> Any | None:
        if key in self.held:
            return self.held[key]
        options: dict[str, Any] = {}
        if start < 0:
            options["range"] = {"suffix": -start}
        elif count:
            options["range"] = start, start + count
        elif start:
            options["range"] = {"offset": start}
        with self.requesting("read", key):
            try:
                return memoryview(self.objects.get(key, options=options).bytes())
            except FileNotFoundError:
                return None
            except Exception as error:
                if "416 Range" in str(error):  # it ends before that
                    return b""
                if "NotPartial" not in str(error):
                    raise
            return self._skimmed(key, start, count)

    def _skimmed(self, key: str, start: int, count: int | None) -> bytearray:
        """A part of an object from a server that serves no ranges: slow, but in bounded memory."""
        answer, kept, passed = self.objects.get(key), bytearray(), 0
        size = answer.meta["size"]
        start = max(0, size + start) if start < 0 else start
        end = size if count is None else start + count
        for data in answer.stream(min_chunk_size=MIB):
            kept += memoryview(data)[max(0, start - passed) : end - passed]
            if (passed := passed + len(data)) >= end:
                break
        return kept

    def children(self, key: str) -> list[tuple[str, bool]] | None:
        if self.read_only:
            return None
        with self.requesting("list", key):
            found = self.objects.list_with_delimiter(key or None)
        paths = [*(f"{path}/" for path in found["common_prefixes"]), *self.held]
        paths += [each["path"] for each in found["objects"]]
        return names_below(key, paths)

    def listing(self, key: str) -> Iterator[tuple[str, int, object]]:
        if self.read_only:
            return
        with self.requesting("list", key):
            for batch in self.objects.list(key or None, chunk_size=1000):
                for each in batch:
                    yield each["path"], each["size"], each["e_tag"] or str(each["last_modified"])

    def for_library(self, key: str) -> tuple[Any, str]:
        store = _Asking(ObjectStore(self.objects, read_only=True))
        store.owner = self
        return store, key

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self.requesting("write", key):
            self.objects.put(key, data, use_multipart=len(data) > 256 * MIB)

    def create(self, key: str, data: bytes) -> None:
        """Set a value unless there is one: atomically, where the server has the means."""
        with self.requesting("write", key):
            try:  # without patience, since a server that lacks them may answer as if it were down
                _connect(self._location, patient=False).put(key, data, mode="create")
            except Exception:
                if self.get(key) is None:
                    self.put(key, data)

    def begin(self, key: str) -> File:
        return File.temporary(self._scratch)

    def end(self, key: str, file: File) -> None:
        part = max(5 * MIB, (file.size() or 0) // 9000)  # S3's least part, and its most parts
        with self.requesting("write", key), open(file.descriptor, "rb", closefd=False) as content:
            self.objects.put(key, content, chunk_size=part, max_concurrency=1)
        file.close()

    def delete(self, keys: list[str]) -> None:
        """Remove objects that exist."""
        with self.requesting("clear"):
            self.objects.delete(keys)


class _Asking(WrapperStore[Any]):
    """The library's view of a `Remote`: its held documents, and its discreet errors."""

    owner: Remote

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        suffix, end = getattr(byte_range, "suffix", 0), getattr(byte_range, "end", None)
        start = getattr(byte_range, "start", getattr(byte_range, "offset", -suffix))
        data = await asyncio.to_thread(self.owner.get, key, start, end and end - start)
        return None if data is None else prototype.buffer.from_bytes(data)
