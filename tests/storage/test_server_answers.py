"""What S3 and web servers answer besides plain success, from servers on loopback."""

import gzip
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import zarr

import tpose
from tests.faults.s3_server import serving
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array
from tpose.storage.bucket import store as remote
from tpose.storage.bucket.ranges import part_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ARRAY, STORE = random_array((40, 60), "u4"), "s3://bucket/a.zarr"


@pytest.fixture
def bucket(monkeypatch):
    np.save("in.npy", ARRAY)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0, 0))
    with serving(monkeypatch) as server:
        yield server


@pytest.mark.parametrize("shards", [None, "2000,1000"])
def test_every_kind_of_request_is_retried_after_a_timeout(bucket, shards):
    values, seen = random_array((1000, 2000), "u4"), Counter()  # a shard takes two parts
    np.save("in.npy", values)

    def stall_once(request):
        kind = request.method, request.key, *sorted(request.query)
        seen[kind] += 1
        return (400, "RequestTimeout") if seen[kind] == 1 else None

    bucket.intercept = stall_once
    tpose.convert(
        "in.npy", STORE, "1,0", chunks="1000,500", shards=shards, compress="none", verify=True
    )
    assert_same(load_zarr(bucket.download() / "a.zarr"), values.T)
    assert any("partNumber" in kind for kind in seen) == bool(shards)


def test_renewed_credentials_are_loaded_from_the_profile(bucket, monkeypatch):
    def log_in(token):
        keys = "aws_access_key_id=test-key\naws_secret_access_key=test-secret"
        Path("credentials").write_text(f"[default]\n{keys}\naws_session_token={token}\n")

    def expire_at_the_chunks(request):
        if "/c/" in request.key and request.headers["x-amz-security-token"] == "old":
            with renewing:
                if not renewed:
                    log_in("new")
                    renewed.append(True)
            return 400, "ExpiredToken"

    renewing, renewed = threading.Lock(), []
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    log_in("old")
    bucket.intercept = expire_at_the_chunks
    tpose.convert("in.npy", STORE, "1,0", chunks="20,20")
    assert renewed
    assert_same(load_zarr(bucket.download() / "a.zarr"), ARRAY.T)


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (400, "ExpiredToken", "Renew your credentials"),
        (400, "RequestTimeout", "Check the network"),
        (400, "AuthorizationHeaderMalformed", "the region"),
        (403, "SignatureDoesNotMatch", "Check your credentials"),
        (403, "RequestTimeTooSkewed", "clock"),
        (403, "AccessDenied", "Check your credentials"),
    ],
)
def test_the_error_code_is_shown(bucket, refused, status, code, remedy):
    bucket.intercept = lambda _: (status, code)
    for job in (["in.npy", STORE], [STORE, "out.npy", "--forbidden-as-fill"]):
        message = refused(*job)
        assert code in message and remedy in message


def test_a_folder_marker_is_no_content(bucket, refused):
    bucket.objects |= {"a.zarr/": b"", "b.zarr/": b"", "b.zarr/x/": b"", "c.zarr/empty": b""}
    tpose.convert("in.npy", STORE, verify=True)
    tpose.convert("in.npy", "s3://bucket/b.zarr:x")
    assert_same(load_zarr(bucket.download() / "a.zarr"), ARRAY.T)
    assert_same(load_zarr("bucket/b.zarr", "x"), ARRAY.T)
    assert "already exists" in refused("in.npy", "s3://bucket/c.zarr")
    bucket.objects |= {"a.zarr/c/": b"", "a.zarr/c/0/": b""}
    tpose.convert(STORE, "back.npy")
    assert_same(np.load("back.npy"), ARRAY)


@pytest.mark.parametrize("version", [2, 3])
def test_a_bucket_that_may_not_be_listed(bucket, command, refused, version):
    zarr.create_array("a.zarr", name="g/x", data=ARRAY, chunks=(20, 30), zarr_format=version)
    bucket.upload("a.zarr")
    bucket.may_list = False
    command(f"{STORE}:g/x", "x.npy", "--verify")
    assert_same(np.load("x.npy"), ARRAY.T)
    assert "consolidated" in refused(STORE, "out.zarr")
    assert "AccessDenied" in refused("s3://bucket/none.zarr", "out.npy")
    assert "AccessDenied" in refused("in.npy", "s3://bucket/new.zarr")
    zarr.consolidate_metadata("a.zarr")
    bucket.upload("a.zarr")
    command(STORE, "out.zarr", "-a", "1,0")
    assert_same(load_zarr("out.zarr", "g/x"), ARRAY.T)
    del bucket.objects["a.zarr/g/x/" + {2: ".zarray", 3: "zarr.json"}[version]]
    assert "AccessDenied" in refused(STORE, "hidden.zarr", "-a", "1,0")


@pytest.mark.parametrize("shards", [None, (20, 30)])
def test_a_forbidden_chunk_is_fill_only_on_the_users_word(bucket, command, refused, shards):
    values = ARRAY.copy()
    values[20:, 30:] = 7
    zarr.create_array("a.zarr", data=values, chunks=(10, 30), shards=shards, fill_value=7)
    bucket.upload("a.zarr")
    bucket.may_list = False
    assert "--forbidden-as-fill" in refused(STORE, "out.npy")
    command(STORE, "out.npy", "--forbidden-as-fill", "--verify")
    assert_same(np.load("out.npy"), values.T)
    assert_same(np.asarray(tpose.open(STORE, forbidden_as_fill=True)), values)


def test_forbidden_attributes_that_a_listing_shows_are_not_dropped(bucket, refused):
    zarr.create_array("a.zarr", data=ARRAY, zarr_format=2, attributes={"units": "K"})
    bucket.upload("a.zarr")
    bucket.intercept = lambda request: ".zattrs" in request.key and (403, "AccessDenied")
    assert ".zattrs: AccessDenied" in refused(STORE, "out.zarr")


class _Web(BaseHTTPRequestHandler):
    """Serves the current folder in the ways that `server.ways` names."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        ways, url = self.server.ways, urlsplit(self.path)
        path, status, headers = Path(unquote(url.path[1:])), 200, {}
        if not path.is_file() or url.query != "signature=1":
            return self.send_error(403 if "forbids" in ways else 404)
        body = path.read_bytes()
        if "gzip" in ways:
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if "ranges" in ways and "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start = int(first) if first else max(0, len(body) - int(last))
            stop = min(int(last) + 1, len(body)) if first and last else len(body)
            if start >= len(body):
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            status, body = 206, body[start:stop]
        if "length" in ways:
            headers["Content-Length"] = len(body)
        elif "closes" in ways:
            headers["Connection"] = "close"
        else:
            headers["Transfer-Encoding"] = "chunked"
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def web_server(monkeypatch, ways):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Web) as server:
        server.ways = ways
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/a.zarr?signature=1"
        finally:
            server.shutdown()


@pytest.mark.parametrize("shards", [None, (20, 60)])
@pytest.mark.parametrize(
    "ways", ["", "closes", "ranges", "gzip", "gzip length", "gzip ranges", "gzip ranges length"]
)
def test_web_servers_that_give_no_length_or_compress(monkeypatch, ways, shards):
    values = ARRAY % 4
    values[20:] = 0  # these chunks are absent
    zarr.create_array("a.zarr", data=values, chunks=(10, 30), shards=shards, compressors=None)
    with web_server(monkeypatch, ways) as url:
        tpose.convert(url, "out.npy", verify=True)
    assert_same(np.load("out.npy"), values.T)


@pytest.mark.parametrize("ways", ["forbids", "forbids length"])
def test_a_web_server_that_forbids_what_is_absent(monkeypatch, command, refused, ways):
    values = np.concatenate([ARRAY, 0 * ARRAY])
    zarr.create_array("a.zarr", data=values, chunks=ARRAY.shape, zarr_format=2)
    with web_server(monkeypatch, ways) as url:
        message = refused(url, "out.npy")
        assert "--forbidden-as-fill" in message and "signature=" not in message
        command(url, "out.npy", "--forbidden-as-fill")
    assert_same(np.load("out.npy"), values.T)


def test_any_part_of_a_value_that_comes_in_pieces():
    data = bytes(range(10))
    pieces = [data[:3], data[3:4], data[4:]]
    for start in range(-12, 12):
        for count in (None, *range(1, 12)):
            assert part_of(pieces, start, count) == data[start:][:count]
