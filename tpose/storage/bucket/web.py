"""Reads from a web server.

obstore cannot serve here: it refuses an answer without a length, and does not decode gzip.
"""

from __future__ import annotations

import urllib.request
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import urllib3
from urllib3.exceptions import ProtocolError, ReadTimeoutError

from tpose.core.sizes import MIB
from tpose.storage.bucket.ranges import part_of
from tpose.storage.fetching import IN_FLIGHT

_CONNECTIONS = IN_FLIGHT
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

    def get(self, key: str, start: int, count: int | None) -> bytearray:
        """As `Store.get`, but raises FileNotFoundError for a key that is absent."""
        retry = self._retry
        while True:
            try:
                return self._get(key, start, count)
            except (ProtocolError, ReadTimeoutError) as error:  # urllib3 retries no broken body
                retry = retry.increment("GET", error=error)
                retry.sleep()

    def _get(self, key: str, start: int, count: int | None) -> bytearray:
        if start or count:
            last = start + count - 1 if count else ""
            wanted = f"bytes={start}" if start < 0 else f"bytes={start}-{last}"
            answer = self._ask(key, {"Range": wanted})
            is_encoded = answer.headers.get("Content-Encoding", "identity") != "identity"
            if answer.status == 200:
                return _read(answer, start, count)
            if answer.status == 206 and not is_encoded:
                return _read(answer, 0, count)
            # The range was applied to the compressed form, of which a part cannot be decoded.
            answer.close()
        return _read(self._ask(key, {}), start, count)

    def _ask(self, key: str, headers: dict[str, str]) -> Any:
        url = self._url._replace(
            netloc=self._url.netloc.rpartition("@")[2],
            path=f"{self._url.path.rstrip('/')}/{quote(key)}",
        )
        answer = self._pool.request(
            "GET", url.geturl(), headers=self._headers | headers, preload_content=False
        )
        if answer.status == 200 or (headers and answer.status in (206, 416)):
            return answer
        body = _read(answer, 0, 4096).decode(errors="replace")
        if answer.status == 404:
            raise FileNotFoundError(key)
        raise OSError(f"status code: {answer.status} {answer.reason}: {body}")


def _login(url: str) -> str | None:
    """The user and password in a URL."""
    parts = urlsplit(url)
    return unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None


def _read(answer: Any, start: int, count: int | None) -> bytearray:
    """A part of an answer's decoded body."""
    pieces: Iterable[bytes] = answer.stream(MIB, decode_content=True)
    try:
        return part_of(pieces, start, count)
    finally:
        answer.close()  # drops the connection only if some of the body is still unread
        answer.release_conn()
