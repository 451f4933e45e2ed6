"""A Zarr store in a bucket or on a web server, through obstore."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zarr.storage import ObjectStore, WrapperStore

from tpose.core.errors import TposeError, UsageError
from tpose.core.model import join
from tpose.core.sizes import MIB
from tpose.formats.files import File
from tpose.formats.locations import Location
from tpose.formats.zarr.stores import WritableStore

_WEB, _BUCKETS = ("http", "https"), ("s3", "gs")


def _connect(location: Location) -> Any:
    scheme, _, rest = location.path.partition("://")
    if (scheme := scheme.lower()) not in (*_WEB, *_BUCKETS):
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
    if scheme in _WEB:
        return store.HTTPStore.from_url(f"{scheme}://{rest}", client_options={"allow_http": True})
    if "@" in rest.partition("/")[0]:
        raise UsageError(
            f"{location} is given with credentials in it.", "Put them in the environment."
        )
    if scheme == "gs":
        return store.GCSStore.from_url(f"gs://{rest}")
    options: dict[str, Any] = {"client_options": {"allow_http": True}}  # if an endpoint says so
    files = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), "~/.aws/config"
    profile = "AWS_PROFILE" in os.environ or any(
        os.path.exists(os.path.expanduser(f)) for f in files
    )
    if profile and not os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}:
        import boto3  # obstore reads the environment, but not these files
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session()
        options["credential_provider"] = Boto3CredentialProvider(session)
        endpoint = session.client("s3").meta.endpoint_url
        options |= {} if endpoint.endswith(".amazonaws.com") else {"endpoint": endpoint}
    return store.S3Store.from_url(f"s3://{rest}", **options)


class Remote(WritableStore):
    """`held` are documents that read as if they were stored, which they are not yet."""

    remote = True

    def __init__(
        self, location: Location, held: dict[str, bytes] | None = None, scratch: str | None = None
    ) -> None:
        self._label, self._scratch, self.held = location.file_label, scratch, held or {}
        self.read_only = location.path.partition("://")[0].lower() in _WEB
        with self.requesting("reach"):
            self.objects = _connect(location)

    @contextmanager
    def requesting(self, action: str, key: str = "") -> Iterator[None]:
        """Servers repeat keys and signatures in their errors, so only the kind is passed on."""
        try:
            yield
        except TposeError:
            raise
        except Exception as error:
            text = str(error)
            code = re.search(
                r"<Code>(\w{1,40})</Code>|status code:? ([45]\d\d[A-Za-z ]{0,30})", text
            )
            kind = type(error).__name__
            cause = (code[1] or code[2]).strip() if code else kind
            remedy = "Check the address, the region, the endpoint and the network, then run again."
            if re.search(
                "Permission|Unauth|Credential|Profile|Denied|Access|Signature", kind + cause
            ):
                remedy = "Check your credentials; for a public bucket, set AWS_SKIP_SIGNATURE=true."
            elif not code:
                cause = "no answer" if "request" in text.lower() else kind
            raise TposeError(
                f"cannot {action} {join(self._label, key)}: {cause}.", remedy
            ) from None

    def get(self, key: str, start: int = 0, count: int | None = None) -> Any | None:
        if key in self.held:
            return self.held[key]
        span: Any = (start, start + count) if count else {"offset": start} if start else None
        options = {"range": {"suffix": -start} if start < 0 else span} if span else {}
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
        prefix = f"{key}/" if key else ""
        below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
        return sorted({(name.partition("/")[0], "/" in name) for name in below if name})

    def listing(self, key: str) -> Iterator[tuple[str, int, object]]:
        with self.requesting("list", key):
            for batch in () if self.read_only else self.objects.list(key or None, chunk_size=1000):
                for each in batch:
                    yield each["path"], each["size"], each["e_tag"] or str(each["last_modified"])

    def for_library(self, key: str) -> tuple[Any, str]:
        store = _Asking(ObjectStore(self.objects, read_only=True))
        store.owner = self
        return store, key

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self.requesting("write", key):
            self.objects.put(key, data, use_multipart=len(data) > 256 * MIB)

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
