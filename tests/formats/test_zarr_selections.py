"""A job that takes a part of a large store lists only that part, and still misses no chunk."""

import os
from pathlib import Path

import numpy as np
import pytest
import zarr

import tpose
from tests.faults.s3_server import serving
from tests.support import assert_same, random_array
from tpose.formats.zarr.region import Region
from tpose.formats.zarr.spelling import Spelling
from tpose.storage.stores import Folder

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = random_array((240, 10), "u2")
SPELLINGS = [Spelling(prefixed, separator) for prefixed in (True, False) for separator in "/."]


def store(spelling=SPELLINGS[0], values=VALUES, path="in.zarr"):
    """One chunk for every two items. The files are written directly, which is quicker."""
    encoding = {"name": "default" if spelling.prefixed else "v2", "separator": spelling.separator}
    zarr.create_array(
        path, shape=values.shape, dtype="u2", chunks=(1, 2), compressors=None, fill_value=7,
        chunk_key_encoding=encoding,
    )  # fmt: skip
    for row, column in np.ndindex(len(values), 5):
        file = Path(path, spelling((row, column)))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(values[row, 2 * column :][:2].tobytes())


@pytest.fixture
def listed(monkeypatch):
    keys, entries = set(), Folder.entries

    def noting(*arguments):
        for entry in entries(*arguments):
            keys.add(entry[0])
            yield entry

    monkeypatch.setattr(Folder, "entries", noting)
    return keys


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda spelling: spelling((1, 2)))
def test_only_the_selected_chunks_are_listed(listed, either_chunk_path, spelling):
    store(spelling)
    os.unlink(f"in.zarr/{spelling((110, 2))}")
    expected = VALUES.copy()
    expected[110, 4:6] = 7
    tpose.convert("in.zarr", "out.zarr", "1,0", slice="210:9:-100,3:5", chunks=(1, 1))
    chunks = {spelling((row, column)) for row in (210, 110, 10) for column in (1, 2)}
    assert listed == chunks - {spelling((110, 2))} | {"zarr.json"}
    assert_same(zarr.open_array("out.zarr")[...], expected[210:9:-100, 3:5].T)


def test_an_array_that_is_not_extracted_is_not_listed(listed):
    zarr.create_group("in.zarr").create_array("small", data=VALUES[:2])
    store(path="in.zarr/large")
    tpose.convert("in.zarr", "out.npy", "1,0", extract="small")
    assert {key for key in listed if key.startswith("large")} == {"large/zarr.json"}
    assert_same(np.load("out.npy"), VALUES[:2].T)


def test_chunks_under_another_spelling_are_still_noticed():
    store()
    for column in range(5):
        os.rename(f"in.zarr/c/5/{column}", f"in.zarr/5.{column}")
    with pytest.raises(tpose.TposeError, match="two spellings"):
        tpose.convert("in.zarr", "out.npy", "1,0", slice="5:6")


def test_a_change_to_a_selected_chunk_is_noticed():
    def touching(row):
        return lambda _: os.utime(f"in.zarr/c/{row}/0", (1, 1))

    store()
    tpose.convert("in.zarr", "out.npy", "1,0", slice="5:9", progress=touching(9))
    with pytest.raises(tpose.TposeError, match="changed while"):
        tpose.convert("in.zarr", "new.npy", "1,0", slice="5:9", progress=touching(8))


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda spelling: spelling((1, 2)))
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_sorted_listing_skips_no_wanted_key(spelling, ndim):
    keys = sorted(spelling(index) for index in np.ndindex((130, 2)[:ndim]))
    for taken in (range(0), range(10, 11), range(20, 21), range(9, 102), range(0, 130, 20)):
        region = Region(spelling, (1,) * ndim, (taken, range(2))[:ndim])
        wanted = list(filter(region.wants, keys))
        assert len(wanted) == region.count
        for key in keys:
            later = region.resume_after(key)
            assert later >= key
            assert not [each for each in wanted if key < each <= later]


def test_the_listing_of_a_bucket_skips_ahead(monkeypatch):
    store()
    starts = []
    with serving(monkeypatch) as server:
        server.upload("in.zarr")
        server.intercept = lambda request: starts.append(request.query.get("start-after"))
        tpose.convert("s3://bucket/in.zarr", "out.npy", "1,0", slice="97:99")
    assert_same(np.load("out.npy"), VALUES[97:99].T)
    assert "in.zarr/c/96:" in starts
