"""Against a real S3 server on loopback, whose buckets are folders that zarr-python can check."""

import contextlib
import http.server
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster

import tpose
from tests.datasets.climate import write_record
from tests.faults.test_resume import Stop, interrupt
from tests.faults.victim import small_plans, strike
from tests.formats.oracles import ORACLES, load_zarr
from tests.support import ROOT, TPOSE, assert_same, random_array
from tpose.formats.zarr import remote_staging
from tpose.storage.bucket import store as remote
from tpose.storage.bucket.store import Remote

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RCLONE = shutil.which("rclone") or shutil.which("rclone", path=ROOT / ".tools/bin")
KEY, SECRET = "test-key-4711", "test-secret-0815"
ARRAY, CHUNKS = random_array((80, 100, 120), "u4"), {"chunks": "20,40,50", "compress": "none"}


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.keys = f"http://127.0.0.1:{self.port}", ["--auth-key", f"{KEY},{SECRET}"]

    def start(self):
        self.process = subprocess.Popen(
            [RCLONE, "serve", "s3", "s3", "--addr", f"127.0.0.1:{self.port}", "--config", "",
             *self.keys],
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
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GOOGLE_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "reached_stores", set())
    # When objects arrive side by side, rclone may go on serving one at the size that it had half
    # way. The tests on `s3_server.py` cover uploads that overlap.
    put, one_at_a_time = Remote.put, threading.RLock()

    def put_alone(*arguments):
        with one_at_a_time:
            put(*arguments)

    monkeypatch.setattr(Remote, "put", put_alone)
    os.makedirs("s3/bucket")
    np.save("in.npy", ARRAY)
    running = Server()
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
    settings |= {
        "ENDPOINT_URL": running.url,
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
def test_an_array_goes_to_a_bucket_and_back(server, command, refused, options):
    command(
        "in.npy", "s3://bucket/a.zarr", "-a", "2,0,1", "--chunks", "20,40,50", "--verify", *options
    )
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.transpose(2, 0, 1))
    assert not [name for name in stored() if "tpose" in name]
    command("s3://bucket/a.zarr/", "s3://bucket/b.zarr", "-a", "1,2,0")
    command("s3://bucket/b.zarr", "back.npy", "-a", "...")
    assert_same(np.load("back.npy"), ARRAY)
    assert "already exists" in refused("in.npy", "s3://bucket/a.zarr", "-f")


@pytest.mark.parametrize(
    "name", [name for name in ORACLES if "zarr" not in name and name != "envi"]
)
def test_every_format_of_one_file_goes_to_a_bucket_and_back(server, command, name):
    oracle, values = ORACLES[name], random_array((30, 40, 50), "i2")
    np.save("in.npy", values)
    url, job = f"s3://bucket/out/a{oracle.suffix}", ["--verify", "--scratch", ".", *oracle.options]
    command("in.npy", url, "-a", "2,0,1", *job)
    wanted = values.transpose(2, 0, 1)
    (path,) = stored()
    assert path == f"s3/bucket/out/a{oracle.suffix}"
    assert_same(oracle.read(path, wanted), wanted)
    tpose.convert(url, "back.npy", "1,2,0", **oracle.keywords(wanted))
    assert np.array_equal(np.load("back.npy"), values)
    assert sorted(os.listdir()) == ["back.npy", "in.npy", "s3"]


def test_datasets_and_named_arrays(server, command):
    command(write_record("in.nc"), "s3://bucket/d.zarr", "-a", "...", "--verify")
    command("in.nc:count", "s3://bucket/d.zarr:turned", "--verify")
    wanted = xr.load_dataset("in.nc")
    found = xr.open_zarr("s3/bucket/d.zarr", consolidated=True).load()
    xr.testing.assert_identical(found, wanted.assign(turned=wanted["count"].T))
    assert "turned" in command("--info", "s3://bucket/d.zarr").out


def test_keys_are_taken_as_they_are_written(server, command):
    names = ["a b", "température", "x#1", "50%25", "[k]"]
    np.savez("in.npz", **dict.fromkeys(names, ARRAY[0]))
    command("in.npz", "s3://bucket/run#1/a%20b.zarr", "-a", "1,0")
    command("s3://bucket/run#1/a%20b.zarr", "back.npz", "-a", "1,0")
    for name in names:
        assert_same(load_zarr("s3/bucket/run#1/a%20b.zarr", name), ARRAY[0].T)
        assert_same(np.load("back.npz")[name], ARRAY[0])


def test_google_storage_by_the_part_of_its_interface_that_s3_shares(server, command, monkeypatch):
    server.stop()
    server.keys = []
    server.start()
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    account |= {"gcs_base_url": server.url, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("ALL_PROXY", server.url)  # so that nothing can leave the machine
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    storage = ["--chunks", "20,40,50", "--shards", "40,80,100"]
    command("in.npy", "gs://bucket/in here/a.zarr:g/x", "-a", "2,0,1", "--verify", *storage)
    assert_same(load_zarr("s3/bucket/in here/a.zarr", "g/x"), ARRAY.transpose(2, 0, 1))
    assert not [name for name in stored() if "tpose" in name]
    command("gs://bucket/in here/a.zarr", "gs://bucket/a.npy", "-a", "...", "--scratch", ".")
    command("gs://bucket/a.npy", "back.npy", "-a", "1,2,0")
    assert_same(np.load("back.npy"), ARRAY)


def test_a_folder_job_skips_what_a_bucket_has(server):
    job = {"target_folder": "s3://bucket/out", "format": "zarr", "resume": True}
    assert tpose.convert(["in.npy"], **job).skipped == ()
    assert tpose.convert(["in.npy"], **job).skipped == ("s3://bucket/out/in.zarr",)
    with pytest.raises(tpose.TposeError, match="already exists"):
        tpose.convert(["in.npy"], axes="...", **job)


def test_a_suspended_run_keeps_its_target(server, monkeypatch):
    job = ["-", "s3://bucket/a.zarr"]
    content = Path("in.npy").read_bytes()
    with subprocess.Popen([*TPOSE, *job], stdin=subprocess.PIPE) as first:
        first.stdin.write(content[:-9])  # returns once the run has read most of it
        first.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(remote_staging, "SILENCE_SECONDS", 0 if os.path.exists("/proc") else 60)
        try:
            with pytest.raises(tpose.TposeError, match="another run"):
                tpose.convert("in.npy", job[1], "...")
            with pytest.raises(tpose.TposeError, match="unfinished target"):
                tpose.convert("in.npy", f"{job[1]}:x")
        finally:
            first.send_signal(signal.SIGCONT)
        first.stdin.write(content[-9:])
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.T)


def test_a_store_that_is_half_cleared_does_not_open(server, monkeypatch):
    put, delete = Remote.put, Remote.delete

    def interrupted(store, key, data):
        put(store, key, data)
        if key == "zarr.json":
            raise Stop

    def failing(store, keys):
        delete(store, keys[:1])
        raise tpose.TposeError("the server is gone.")

    monkeypatch.setattr(Remote, "put", interrupted)
    monkeypatch.setattr(Remote, "delete", failing)
    with pytest.raises(Stop):
        tpose.convert("in.npy", "s3://bucket/a.zarr", "...", **CHUNKS)
    assert not any(name.endswith("zarr.json") for name in stored())


def test_workers_must_reach_the_same_bucket(server, monkeypatch):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=1, **options) as local, Client(local) as client:
        tpose.convert("in.npy", "s3://bucket/in.h5", "...", compress="gzip", scratch=".")
        tpose.convert("s3://bucket/in.h5", "s3://bucket/h.zarr:x", "2,1,0", scheduler=client)
        assert_same(load_zarr("s3/bucket/h.zarr", "x"), ARRAY.T)
        tpose.convert("in.npy", "s3://bucket/a.zarr", scheduler=client)
        assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.T)
        os.makedirs("other/s3/bucket")
        monkeypatch.chdir("other")
        other = Server()
        other.start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.url)  # the worker keeps the first
        try:
            with pytest.raises(tpose.TposeError, match="not the same place"):
                tpose.convert("../in.npy", "s3://bucket/b.zarr", scheduler=client)
        finally:
            other.stop()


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


def test_a_pair_is_uploaded_and_a_file_is_appended_to(server, command):
    command("in.npy", "s3://bucket/a.hdr", "-a", "...")
    command("s3://bucket/a.hdr", "s3://bucket/a.npy", "-a", "...")
    np.save("new.npy", new := ARRAY[:2] // 2)
    command("--append", "0", "-o", "s3://bucket/a.npy", "new.npy")
    assert_same(np.load("s3/bucket/a.npy"), np.concatenate([ARRAY, new]))
    assert sorted(os.listdir("s3/bucket")) == ["a.hdr", "a.img", "a.npy"]


def test_refusals_never_show_credentials(server, refused, monkeypatch):
    assert "not a Zarr store" in refused("s3://bucket/none.zarr", "out.npy")
    assert SECRET not in refused("in.npy", f"s3://{KEY}:{SECRET}@bucket/a.zarr", status=2)
    assert "half" not in refused("in.npy", f"s3://{KEY}:half/half@bucket/a.zarr", status=2)
    assert "not a bucket" in refused("in.npy", "s3://bucket/../a.zarr", status=2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    message = refused("in.npy", "s3://bucket/a.zarr")
    assert "credentials" in message and KEY not in message and "wrong-secret" not in message


def test_the_time_for_a_request_is_set_in_the_environment(server, refused, monkeypatch):
    monkeypatch.setattr(remote, "reached_stores", {"s3://bucket/a.zarr"})
    monkeypatch.setattr(remote, "LONG_RETRIES", {"max_retries": 0})
    monkeypatch.setenv("AWS_TIMEOUT", "50ms")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        started = time.monotonic()
        assert "AWS_TIMEOUT" in refused("s3://bucket/a.zarr", "out.npy")
    assert time.monotonic() - started < 20


def test_an_unfinished_store_never_opens_and_can_be_resumed(server, monkeypatch):
    small_plans(1, budget=34 << 20)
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
                threading.Timer(1, server.start).start()
        put(*given)

    monkeypatch.setattr(Remote, "put", stopping)
    if not in_time:
        with monkeypatch.context() as patch, pytest.raises(tpose.TposeError, match="cannot write"):
            patch.setattr(remote, "LONG_RETRIES", {"max_retries": 0})
            tpose.convert(*job, **CHUNKS)
        assert not any(name.endswith("zarr.json") for name in stored())
        server.stop()  # if one of its passing errors ended the run even sooner
        server.start()
        next(itertools.islice(puts, 9, None))
    tpose.convert(*job, **CHUNKS)
    assert_same(load_zarr("s3/bucket/a.zarr"), ARRAY.transpose(2, 0, 1))


@pytest.mark.parametrize("version", [2, 3])
def test_a_web_server_is_a_source_only(command, refused, monkeypatch, version):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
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
