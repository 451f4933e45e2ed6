"""Reads from a web server.

urllib3 takes any answer. obstore needs a third of the processor's time for a request, but refuses
an answer without a length and decodes no gzip. So it reads a store's keys until it meets either.
"""

from __future__ import annotations

import contextlib
import functools
import re
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import urllib3
from urllib3.exceptions import ProtocolError, ReadTimeoutError

from tpose.core.sizes import MIB
from tpose.storage.bucket.ranges import Answer, copied, part_of
from tpose.storage.fetching import IN_FLIGHT
from tpose.storage.files import File

T = TypeVar("T")

_CONNECTIONS = IN_FLIGHT
_FEW = 16  # requests that do not repay loading obstore
_TIMEOUT = urllib3.Timeout(connect=5, read=30)
_TRANSIENT = (408, 429, 500, 502, 503, 504)
# Retries for a few seconds, and for about three minutes, as for a bucket.
_FEW_RETRIES, _MANY_RETRIES = 5, 18


class WebClient:
    """The values below one URL. It may be used by several threads."""

    def __init__(self, url: str, *, outlasts_outages: bool) -> None:
        self._url = urlsplit(url)
        self._headers = urllib3.make_headers(basic_auth=_login(url))
        self._retry = urllib3.Retry(
            _MANY_RETRIES if outlasts_outages else _FEW_RETRIES,
            status_forcelist=_TRANSIENT,
            backoff_factor=0.1,
            backoff_max=15,
            raise_on_status=False,
        )
        options: dict[str, Any] = {
            "maxsize": _CONNECTIONS,
            "timeout": _TIMEOUT,
            "retries": self._retry,
        }
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self._url.scheme) or proxies.get("all")
        if proxy and not urllib.request.proxy_bypass(self._url.hostname or ""):
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            login = urllib3.make_headers(proxy_basic_auth=_login(proxy))
            self._pool: Any = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
        else:
            self._pool = urllib3.PoolManager(**options)
        self._is_plain = not (proxy or self._url.query or self._headers)
        self._asked = 0

    @functools.cached_property
    def _quick(self) -> Any:
        from obstore.store import HTTPStore

        options: Any = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return HTTPStore.from_url(self._url.geturl(), **options)

    def get(self, key: str, start: int, count: int | None) -> Any:
        """As `Store.get`, but raises FileNotFoundError for a key that is absent."""
        self._asked += 1
        if self._is_plain and self._asked > _FEW and count and start >= 0:
            try:
                found = self._quick.get(key, options={"range": (start, start + count)})
                if found.attributes.get("Content-Encoding", "identity") == "identity":
                    return memoryview(found.bytes())
            except FileNotFoundError:
                raise
            except Exception:  # urllib3 repeats the request, and explains any failure
                pass
            self._is_plain = False
        path = f"{self._url.path.rstrip('/')}/{quote(key)}"
        target = f"{path}?{self._url.query}" if self._url.query else path
        return self._retried(lambda: self._get(target, start, count))

    def part(self, rest: str, start: int, count: int) -> Answer | None:
        """As `Remote.part`. `rest` is sent as it is, since a signature covers its spelling."""

        def attempt() -> Answer | None:
            answer = self._ask(f"/{rest}", {"Range": f"bytes={start}-{start + count - 1}"})
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
            with _body(answer) as pieces:
                if answer.status != 206 or _is_encoded(answer) or not sent or int(sent[1]) != start:
                    return None
                return Answer(part_of(pieces, 0, count), int(sent[2]), _version(answer))

        return self._retried(attempt)

    def download(self, rest: str, file: File) -> Answer:
        """As `Remote.download`."""

        def attempt() -> Answer:
            with _body(answer := self._ask(f"/{rest}", {})) as pieces:
                return copied(pieces, file, _version(answer))

        return self._retried(attempt)

    def _retried(self, attempt: Callable[[], T]) -> T:
        retry = self._retry
        while True:
            try:
                return attempt()
            except (ProtocolError, ReadTimeoutError) as error:  # urllib3 retries no broken body
                retry = retry.increment("GET", error=error)
                retry.sleep()

    def _get(self, target: str, start: int, count: int | None) -> bytearray:
        if start or count:
            last = start + count - 1 if count else ""
            wanted = f"bytes={start}" if start < 0 else f"bytes={start}-{last}"
            answer = self._ask(target, {"Range": wanted})
            if answer.status == 200:
                return _read(answer, start, count)
            if answer.status == 206 and not _is_encoded(answer):
                return _read(answer, 0, count)
            # The range was applied to the compressed form, of which a part cannot be decoded.
            answer.close()
        return _read(self._ask(target, {}), start, count)

    def _ask(self, target: str, headers: dict[str, str]) -> Any:
        url = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}{target}"
        answer = self._pool.request(
            "GET", url, headers=self._headers | headers, preload_content=False
        )
        if answer.status == 200 or (headers and answer.status in (206, 416)):
            return answer
        body = _read(answer, 0, 4096).decode(errors="replace")
        if answer.status == 404:
            raise FileNotFoundError
        raise OSError(f"status code: {answer.status} {answer.reason}: {body}")


def _login(url: str) -> str | None:
    """The user and password in a URL."""
    parts = urlsplit(url)
    return unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None


def _read(answer: Any, start: int, count: int | None) -> bytearray:
    """A part of an answer's decoded body."""
    with _body(answer) as pieces:
        return part_of(pieces, start, count)


def _is_encoded(answer: Any) -> bool:
    return bool(answer.headers.get("Content-Encoding", "identity") != "identity")


def _version(answer: Any) -> str:
    return str(answer.headers.get("ETag") or answer.headers.get("Last-Modified", ""))


@contextlib.contextmanager
def _body(answer: Any) -> Iterator[Iterable[bytes]]:
    try:
        yield answer.stream(MIB, decode_content=True)
    finally:
        answer.close()  # drops the connection only if some of the body is still unread
        answer.release_conn()
