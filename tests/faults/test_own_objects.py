"""A target in a bucket is published only with the job's own objects, whichever run wrote them."""

import json

import numpy as np
import pytest
from distributed import Client, LocalCluster

import tpose
from tests.faults.s3_server import serving
from tests.faults.test_damaged_work import stop_after_pass
from tests.formats.oracles import load_zarr
from tests.publish.test_rival_runs import LONG_SILENT
from tests.support import assert_same, random_array

ARRAY = random_array((40, 60), "u2")
JOB, CHUNKS = ("in.npy", "s3://bucket/a.zarr", (1, 0)), {"chunks": "20,20", "compress": "none"}
MARK, CHUNK = "a.zarr/.tpose-run", "a.zarr/c/0/0"
SILENT = json.dumps(LONG_SILENT).encode()


@pytest.fixture
def bucket(monkeypatch):
    np.save("in.npy", ARRAY)
    with serving(monkeypatch) as running:
        yield running


def replacing_a_chunk_at_the_end(bucket):
    def listen(progress):
        if progress.done == progress.total:
            bucket.objects[CHUNK] = bytes(800)

    return listen


def assert_published(bucket):
    assert_same(load_zarr(bucket.download() / "a.zarr"), ARRAY.T)
    assert not [key for key in bucket.objects if ".tpose" in key]


def test_a_chunk_that_was_replaced_between_two_runs_is_written_again(bucket, monkeypatch):
    stop_after_pass(monkeypatch, 1, *JOB, **CHUNKS)
    bucket.objects |= {CHUNK: bytes(800), MARK: SILENT}
    tpose.convert(*JOB, resume=True, **CHUNKS)
    assert_published(bucket)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_resumed_job_keeps_its_own_objects(bucket, monkeypatch, has_ledger):
    stop_after_pass(monkeypatch, 1, *JOB, **CHUNKS)
    bucket.objects[MARK] = SILENT
    if not has_ledger:
        del bucket.objects["a.zarr/.tpose-ledger"]
    assert tpose.convert(*JOB, resume=True, **CHUNKS).resumed == ARRAY.nbytes
    assert_published(bucket)


def test_a_resumed_job_remembers_that_an_earlier_run_was_taken_for_dead(bucket, monkeypatch):
    bucket.objects[MARK] = SILENT
    stop_after_pass(monkeypatch, 1, *JOB, **CHUNKS)
    bucket.objects["a.zarr/c/9/9"] = bytes(800)
    with pytest.raises(tpose.TposeError, match="seemed to have died"):
        tpose.convert(*JOB, resume=True, **CHUNKS)
    assert not bucket.objects


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cluster_job_knows_the_objects_of_its_workers(bucket):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=1, processes=False, protocol="tcp://", **options) as local,
        Client(local) as client,
    ):
        bucket.objects[MARK] = SILENT
        late = replacing_a_chunk_at_the_end(bucket)
        with pytest.raises(tpose.TposeError, match="seemed to have died"):
            tpose.convert(*JOB, scheduler=client, progress=late, **CHUNKS)
        bucket.objects[MARK] = SILENT
        tpose.convert(*JOB, scheduler=client, **CHUNKS)
    assert_published(bucket)
