"""Against a real S3 server on loopback, whose buckets are folders that zarr-python can check."""

import contextlib
import functools
import http.server
import itertools
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from obstore import store as obstore

import tpose
from tests.datasets.climate import write_record
from tests.faults.test_resume import Stop, interrupt
from tests.faults.victim import small_plans, strike
from tests.formats.oracles import load_zarr
from tests.support import ROOT, assert_same, random_array
from tpose.formats.zarr.remote import Remote

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RCLONE = shutil.which("rclone") or shutil.which("rclone", path=ROOT / ".tools/bin")
KEY, SECRET = "test-key-4711", "test-secret-0815"
ARRAY, CHUNKS = random_array((80, 100, 120), "u4"), {"chunks": "20,40,50", "compress": "none"}


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        self.process = subprocess.Popen(
            [RCLONE, "serve", "s3", "s3", "--addr", f"127.0.0.1:{self.port}", "--config", "",
             "--auth-key", f"{KEY},{SECRET}"],
            stderr=subprocess.DEVNULL,
        )  # fmt: skip
        for _ in range(400):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.05)
        raise AssertionError("the S3 server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(monkeypatch):
    if not RCLONE:
        pytest.skip("rclone is not installed; .ci/run installs it")
    for name in [
        name for name in os.environ if name.upper().startswith("AWS_") or "PROXY" in name.upper()
    ]:
        monkeypatch.delenv(name)
    os.makedirs("s3/bucket")
    np.save("in.npy", ARRAY)
    running = Server()
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
    settings |= {
        "ENDPOINT_URL": f"http://127.0.0.1:{running.port}",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    running.start()
    yield running
    running.stop()


def stored():
    return [str(path) for path in Path("s3/bucket").rglob("*") if path.is_file()]


@pytest.mark.parametrize("options", [[], ["--shards", "40,80,100"], ["--zarr-format", "2"]])
def test_there_and_back(server, command, refused, options):
    command(
        "in.npy", "s3://bucket/a.zarr", "-a", "2,0,1", "--chunks", "20,40,50", "--verify", *options
    )
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.transpose(2, 0, 1))
    assert not [name for name in stored() if "tpose" in name]
    command("s3://bucket/a.zarr/", "s3://bucket/b.zarr", "-a", "1,2,0")
    command("s3://bucket/b.zarr", "back.npy", "-a", "...")
    assert_same(np.load("back.npy"), ARRAY)
    assert "already exists" in refused("in.npy", "s3://bucket/a.zarr", "-f")


def test_datasets_and_named_arrays(server, command):
    command(write_record("in.nc"), "s3://bucket/d.zarr", "-a", "...", "--verify")
    command("in.nc:count", "s3://bucket/d.zarr:turned", "--verify")
    wanted = xr.load_dataset("in.nc")
    found = xr.open_zarr("s3/bucket/d.zarr", consolidated=True).load()
    xr.testing.assert_identical(found, wanted.assign(turned=wanted["count"].T))
    assert "turned" in command("--info", "s3://bucket/d.zarr").out


def test_credentials_from_a_profile(server, command, monkeypatch):
    Path("credentials").write_text(
        f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.path.abspath("credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    command("in.npy", "s3://bucket/a.zarr")
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.T)


def test_refusals_never_show_credentials(server, refused, monkeypatch):
    assert "not a Zarr store" in refused("s3://bucket/none.zarr", "out.npy")
    assert "only Zarr" in refused("in.npy", "s3://bucket/a.npy", status=2)
    assert SECRET not in refused("in.npy", f"s3://{KEY}:{SECRET}@bucket/a.zarr", status=2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    message = refused("in.npy", "s3://bucket/a.zarr")
    assert "credentials" in message and KEY not in message and "wrong-secret" not in message


def test_an_unfinished_store_never_opens_and_can_be_resumed(server, monkeypatch):
    small_plans(monkeypatch.setattr, 1, budget=34 << 20)
    job = ("in.npy", "s3://bucket/a.zarr", "2,0,1")

    def second_run(_):
        with pytest.raises(tpose.TposeError, match="another run"):
            tpose.convert(*job, **CHUNKS)
        raise Stop

    with pytest.raises(Stop):
        tpose.convert(*job, progress=second_run, **CHUNKS)
    assert not stored()
    interrupt(*job, after=1, **CHUNKS)
    assert not any(name.endswith("zarr.json") for name in stored())
    assert not any(SECRET.encode() in Path(name).read_bytes() for name in stored())
    assert tpose.convert(*job, resume=True, **CHUNKS).resumed
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.transpose(2, 0, 1))


def test_a_killed_run_is_cleared_by_the_next(server):
    options = {"chunks": "10,20,25", "shards": "20,40,50", "compress": "none"}
    assert (
        strike("kill", 150, 1, "in.npy", "s3://bucket/a.zarr", "...", budget=60 << 20, **options)
        is None
    )
    assert len(stored()) > 1 and not any(name.endswith("zarr.json") for name in stored())
    tpose.convert("in.npy", "s3://bucket/a.zarr")
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.T)
    assert len(stored()) == 2


@pytest.mark.parametrize("in_time", [True, False])
def test_a_server_that_stops_and_comes_back(server, monkeypatch, in_time):
    job, put, puts = ("in.npy", "s3://bucket/a.zarr", "2,0,1"), Remote.put, iter(range(10**6))

    def stopping(*given):
        if next(puts) == 9:
            server.stop()
            if in_time:
                threading.Timer(0.3, server.start).start()
        put(*given)

    monkeypatch.setattr(Remote, "put", stopping)
    if not in_time:
        hasty = functools.partial(obstore.S3Store.from_url, retry_config={"max_retries": 0})
        with monkeypatch.context() as patch, pytest.raises(tpose.TposeError, match="cannot write"):
            patch.setattr(obstore.S3Store, "from_url", hasty)
            tpose.convert(*job, **CHUNKS)
        assert not any(name.endswith("zarr.json") for name in stored())
        server.stop()  # if one of its passing errors ended the run even sooner
        server.start()
        next(itertools.islice(puts, 9, None))
    tpose.convert(*job, **CHUNKS)
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.transpose(2, 0, 1))


@pytest.mark.parametrize("version", [2, 3])
def test_a_web_server_is_a_source_only(command, refused, monkeypatch, version):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    zarr.create_array("a.zarr", name="g/x", data=ARRAY[0], chunks=(30, 50), zarr_format=version)
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler
    ) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/a.zarr"
        command(f"{url}:g/x", "x.npy", "--verify")
        assert "consolidated" in refused(url, "out.h5")
        zarr.consolidate_metadata("a.zarr")
        command(url, "out.zarr")
        assert "only be read" in refused("x.npy", f"{url}/new.zarr", status=2)
        web.shutdown()
    assert_same(np.load("x.npy"), load_zarr("out.zarr", "g/x"))
    assert_same(np.load("x.npy"), ARRAY[0].T)
