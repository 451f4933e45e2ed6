"""A small S3 server on loopback whose answers a test can change. It has one bucket, in memory."""

import hashlib
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tpose.storage.bucket import store as remote


class Bucket(ThreadingHTTPServer):
    """`intercept(request)` runs before each answer, and may return (status, S3's error code)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.parts = {}, {}
        self.may_list = self.has_conditional_writes = self.has_ranges = True
        self.page = 1000  # the most entries in one answer to a listing
        self.requests, self.sent = [], 0
        self.intercept = lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def upload(self, folder):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.objects[path.as_posix()] = path.read_bytes()

    def download(self):
        """The objects as files in a folder, for zarr-python to read."""
        for key, data in self.objects.items():
            if not key.endswith("/"):
                Path("bucket", key).parent.mkdir(parents=True, exist_ok=True)
                Path("bucket", key).write_bytes(data)
        return Path("bucket")


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _element(name, **fields):
    inner = "".join(f"<{field}>{escape(str(value))}</{field}>" for field, value in fields.items())
    return f"<{name}>{inner}</{name}>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def _answer(self, status, body=b"", headers=()):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent += len(body)
        with suppress(ConnectionError):  # a client may hang up on what it does not want
            self.wfile.write(body)

    def _refuse(self, status, code):
        self._answer(status, _element("Error", Code=code, Message="Refused."))

    def _serve(self):
        url = urlsplit(self.path)
        request = SimpleNamespace(
            method=self.command,
            key=unquote(url.path).removeprefix("/bucket").removeprefix("/"),
            query=dict(parse_qsl(url.query, keep_blank_values=True)),
            headers=self.headers,
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        self.server.requests.append(request)
        if refusal := self.server.intercept(request):
            self._refuse(*refusal)
        elif "list-type" in request.query:
            self._list(request.query)
        else:
            getattr(self, f"_{self.command.lower()}")(request)

    do_GET = do_PUT = do_POST = do_DELETE = _serve

    def _get(self, request):
        if (data := self.server.objects.get(request.key)) is None:
            absent = (404, "NoSuchKey") if self.server.may_list else (403, "AccessDenied")
            return self._refuse(*absent)
        if "Range" not in self.headers or not self.server.has_ranges:
            return self._answer(200, data, {"ETag": _tag(data)})
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        stop = min(int(last) + 1, len(data)) if first and last else len(data)
        if start >= len(data):
            return self._refuse(416, "InvalidRange")
        headers = {"ETag": _tag(data), "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        self._answer(206, data[start:stop], headers)

    def _is_taken(self, request):
        if version := self.headers.get("If-Match"):
            return version != _tag(self.server.objects.get(request.key, b""))
        conditional = self.server.has_conditional_writes and "If-None-Match" in self.headers
        return conditional and request.key in self.server.objects

    def _put(self, request):
        if self._is_taken(request):
            return self._refuse(412, "PreconditionFailed")
        if "uploadId" in request.query:
            parts = self.server.parts[request.query["uploadId"]]
            parts[int(request.query["partNumber"])] = request.body
        else:
            self.server.objects[request.key] = request.body
        self._answer(200, headers={"ETag": _tag(request.body)})

    def _post(self, request):
        if "uploads" in request.query:
            self.server.parts[upload := os.urandom(8).hex()] = {}
            return self._answer(200, _element("InitiateMultipartUploadResult", UploadId=upload))
        if "uploadId" in request.query:
            if self._is_taken(request):
                return self._refuse(412, "PreconditionFailed")
            parts = self.server.parts.pop(request.query["uploadId"])
            data = self.server.objects[request.key] = b"".join(map(parts.get, sorted(parts)))
            return self._answer(200, _element("CompleteMultipartUploadResult", ETag=_tag(data)))
        keys = [key.text for key in ElementTree.fromstring(request.body).iterfind(".//{*}Key")]
        for key in keys:
            self.server.objects.pop(key, None)
        deleted = "".join(_element("Deleted", Key=key) for key in keys)
        self._answer(200, f"<DeleteResult>{deleted}</DeleteResult>")

    def _delete(self, request):
        if "uploadId" not in request.query:
            self.server.objects.pop(request.key, None)
        self.server.parts.pop(request.query.get("uploadId"), None)
        self._answer(204)

    def _list(self, query):
        if not self.server.may_list:
            return self._refuse(403, "AccessDenied")
        prefix, entries = query.get("prefix", ""), {}
        for key, data in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix) or key <= query.get("start-after", ""):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                entries[f"{name}/"] = _element("CommonPrefixes", Prefix=f"{prefix}{name}/")
            else:
                fields = {"Size": len(data), "LastModified": "2020-01-01T00:00:00Z"}
                entries[key] = _element("Contents", Key=key, ETag=_tag(data), **fields)
        names = [name for name in entries if name > query.get("continuation-token", "")]
        shown = [entries[name] for name in names[: self.server.page]]
        if len(names) > len(shown):
            shown.append(f"<NextContinuationToken>{names[len(shown) - 1]}</NextContinuationToken>")
        self._answer(200, f"<ListBucketResult>{''.join(shown)}</ListBucketResult>")


@contextmanager
def serving(monkeypatch):
    """A running `Bucket`, which is the only place that the environment leads to."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GOOGLE_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "reached_stores", set())
    with Bucket() as bucket:
        settings = {
            "ACCESS_KEY_ID": "test-key",
            "SECRET_ACCESS_KEY": "test-secret",
            "REGION": "us-east-1",
            "ENDPOINT_URL": bucket.url,
            "EC2_METADATA_DISABLED": "true",
            "SHARED_CREDENTIALS_FILE": os.path.abspath("credentials"),
            "CONFIG_FILE": os.path.abspath("config"),
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
