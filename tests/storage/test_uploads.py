"""A target of one file in a bucket appears whole or not at all."""

import io
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest

import tpose
from tests.faults.s3_server import serving
from tests.support import TPOSE, assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LARGE, SMALL = random_array((1100, 2000), "u4"), random_array((4, 5, 6), "i2")  # two parts; none
TARGET, JOB = "s3://bucket/a.npy", ("--scratch", ".")


@pytest.fixture
def bucket(monkeypatch):
    np.save("large.npy", LARGE)
    np.save("small.npy", SMALL)
    with serving(monkeypatch) as server:
        yield server


def loaded(bucket, key="a.npy"):
    return np.load(io.BytesIO(bucket.objects[key]))


def test_a_file_is_uploaded_in_parts_and_replaced_only_on_request(bucket, command, refused):
    command("large.npy", TARGET, *JOB)
    assert {each.query.get("partNumber") for each in bucket.requests} == {None, "1", "2"}
    assert "already exists" in refused("small.npy", TARGET, *JOB)
    assert "already exists" in command("small.npy", TARGET, "--dry-run").err
    assert_same(loaded(bucket), LARGE.T)
    command(TARGET, TARGET, "-f", *JOB)
    assert_same(loaded(bucket), LARGE)
    assert "holds the source" in refused(TARGET, TARGET, "-f", "--slice", ":5", *JOB)
    assert "only be read" in refused("small.npy", f"{bucket.url}/bucket/b.npy", status=2)


def test_the_rest_of_a_file_is_never_lost(bucket, command, refused):
    with h5py.File("a.h5", "w") as file:
        file["x"], file["y"] = SMALL, SMALL
    bucket.objects["a.h5"] = before = Path("a.h5").read_bytes()
    assert "holds the source" in refused("s3://bucket/a.h5:x", "s3://bucket/a.h5", "-f")
    assert "be added" in refused("small.npy", "s3://bucket/a.h5:z", "-f", status=2)
    assert bucket.objects == {"a.h5": before}
    command("small.npy", "s3://bucket/b.h5:g/z", "--verify", *JOB)
    assert_same(h5py.File(io.BytesIO(bucket.objects["b.h5"]))["g/z"][...], SMALL.T)


@pytest.mark.parametrize("source", ["small.npy", "large.npy"])
def test_an_object_that_appears_meanwhile_stays(bucket, refused, source):
    def appear(request):
        if request.method != "GET":
            bucket.objects["a.npy"] = b"theirs"

    bucket.intercept = appear
    assert "appeared while" in refused(source, TARGET, *JOB)
    assert bucket.objects == {"a.npy": b"theirs"} and not bucket.parts


@pytest.mark.parametrize("step", ["1", "2", "completion"])
def test_a_failed_upload_leaves_nothing(bucket, refused, step):
    def fail(request):
        is_completion = request.method == "POST" and "uploadId" in request.query
        if step == ("completion" if is_completion else request.query.get("partNumber")):
            return 403, "AccessDenied"

    bucket.intercept = fail
    assert "AccessDenied" in refused("large.npy", TARGET, *JOB)
    assert not bucket.objects and not bucket.parts


def test_an_interrupted_upload_leaves_nothing_and_is_resumed(bucket, command):
    def interrupt(request):
        if request.query.get("partNumber") == "1":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(1)  # the upload must not end before the main thread has had its turn

    bucket.intercept = interrupt
    with pytest.raises(KeyboardInterrupt):
        tpose.convert("large.npy", TARGET, scratch=".", resume=True)
    assert not bucket.objects and not bucket.parts
    bucket.intercept = lambda _: None
    command("large.npy", TARGET, "--resume", *JOB)
    assert_same(loaded(bucket), LARGE.T)
    assert sorted(os.listdir()) == ["large.npy", "small.npy"]


@pytest.mark.parametrize(("at_the_end", "status"), [(False, 130), (True, 0)])
def test_a_signal_stops_the_command_until_the_last_request(bucket, at_the_end, status):
    def stop(request):
        is_last = request.method == "POST" and "uploadId" in request.query
        if is_last if at_the_end else request.query.get("partNumber") == "1":
            job.terminate()
            time.sleep(0.2 if at_the_end else 1)

    bucket.intercept = stop
    job = subprocess.Popen([*TPOSE, "large.npy", TARGET, *JOB], stderr=subprocess.DEVNULL)
    assert job.wait(60) == status
    assert ("a.npy" in bucket.objects, bool(bucket.parts)) == (at_the_end, False)


def test_a_resumed_folder_job_skips_what_it_has_uploaded(bucket, command):
    job = "small.npy", "large.npy", "-t", "s3://bucket/out", "--resume", *JOB
    command(*job)
    bucket.requests.clear()
    command(*job)
    assert {each.method for each in bucket.requests} == {"GET"}
    assert_same(loaded(bucket, "out/small.npy"), SMALL.T)


def test_sidecars_are_fetched_and_uploaded_with_their_file(bucket, command, refused):
    image = nibabel.Nifti1Image(random_array((4, 5, 6, 3), "i2"), np.eye(4))
    bucket.objects |= {"dwi.nii": image.to_bytes(), "dwi.bval": b"0 1000 2000\n"}
    job = f"{bucket.url}/bucket/dwi.nii?sig=x", "s3://bucket/cut.nii.gz", "--slice", "t=1:", *JOB
    command(*job)
    assert list(map(float, bucket.objects["cut.bval"].split())) == [1000, 2000]
    assert "cut.bval" in refused(*job, "-f")


@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_an_envi_pair_is_uploaded_with_its_header_last(bucket, command, refused, name):
    job = "small.npy", f"s3://bucket/{name}", "--format", "envi", "--axes", "1,2,0", *JOB
    for failing in "a.img", "a.hdr":
        bucket.intercept = lambda each, key=failing: (
            (403, "AccessDenied") if (each.method, each.key) == ("PUT", key) else None
        )
        assert failing in refused(*job)
        assert not bucket.objects
    bucket.intercept = lambda _: None
    for rival in "a.dat", "a.img.hdr":
        bucket.objects = {rival: b"ENVI\n"}
        assert rival in refused(*job)
    bucket.objects = {}
    command(*job, "--verify")
    assert list(before := dict(bucket.objects)) == ["a.img", "a.hdr"]
    assert "cannot replace" in refused(*job, "-f")
    assert bucket.objects == before
    command(*(each.replace("s3://bucket/", "") for each in job))
    assert before == {each: Path(each).read_bytes() for each in before}


@pytest.mark.parametrize("name", ["small", "large"])
def test_an_append_replaces_only_the_version_that_it_has_read(bucket, command, refused, name):
    old = np.load(f"{name}.npy")
    np.save("new.npy", new := old[:2] // 2)
    bucket.objects["a.npy"] = before = Path(f"{name}.npy").read_bytes()
    job = "--append", "0", "new.npy", *JOB, "-o"

    def change(request):
        if request.method == "PUT":
            bucket.objects["a.npy"] = b"another run's"

    bucket.intercept = change
    assert "was changed" in refused(*job, TARGET)
    assert bucket.objects == {"a.npy": b"another run's"} and not bucket.parts
    bucket.objects["a.npy"], bucket.intercept = before, lambda _: None
    command(*job, TARGET, "--verify")
    refused(*job, TARGET)
    assert_same(loaded(bucket), np.concatenate([old, new]))
    assert "one file on S3" in refused(*job, "s3://bucket/a.zarr", status=2)


def test_the_plan_gives_the_requests_and_the_bytes(bucket, command):
    bucket.objects["a.npy"] = Path("large.npy").read_bytes()
    plan = tpose.plan(TARGET, "out.npy", slice="100:900")
    assert "fetches" in str(plan) and plan.bytes_fetched == LARGE[100:900].nbytes
    bucket.requests.clear()
    tpose.convert(TARGET, "out.npy", slice="100:900")
    assert plan.requests <= len(bucket.requests) <= 2 * plan.requests + 3
    assert tpose.plan("large.npy", "out.npy").requests == 0
