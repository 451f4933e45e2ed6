"""The contracts of `Bytes` and of chunk indexes, and what the one reader asks of a network."""

import shutil
import threading
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import tpose
from tests.faults.s3_server import serving
from tests.formats.oracles import ORACLES
from tests.support import assert_same, random_array, tune
from tpose import formats
from tpose.arrays.chunk_reader import Chunked, Codec, ListedChunks
from tpose.core.access import Workspace
from tpose.core.box import whole
from tpose.core.model import ArrayInfo, opaque
from tpose.formats.base import Reading
from tpose.kernels import host_copy
from tpose.storage import codecs
from tpose.storage.bytes import Bytes
from tpose.storage.fetching import OneFile, in_flight
from tpose.storage.files import File
from tpose.storage.locations import Location

SHAPE, CHUNKS, COUNTS = (60, 75), (16, 16), (4, 5)
BOXES = [whole(SHAPE), np.s_[17:18, 3:70], np.s_[5:60, 40:75], np.s_[59:60, 74:75]]
KERNELS = pytest.mark.parametrize("copy", [np.copyto, host_copy], ids=["python", "compiled"])


class Far(Bytes):
    """A file with only the methods that bytes must have, which notes each request."""

    def __init__(self, path):
        self.label, self._data, self.requests = path, Path(path).read_bytes(), []

    def size(self):
        return len(self._data)

    def fingerprint(self):
        return str(zlib.crc32(self._data))

    def read_at(self, offset, count):
        self.requests.append(count)
        return self._data[offset : offset + count]


EVERY_KIND_OF_BYTES = pytest.mark.parametrize("opened", [File.open, Far])


def patchy():
    """The chunk (1, 2) is all zeros, so that it need not be stored."""
    values = random_array(SHAPE, "u2")
    values[16:32, 32:48] = 0
    return values


def read(array, box, copy):
    out = np.empty([side.stop - side.start for side in box], opaque(array.info.dtype))
    array.read(box, out, Workspace(copy))
    return out.view(array.info.dtype)


def deflated(opened, values, damage=lambda data: data):
    padded, parts = np.pad(values, [(0, 4), (0, 5)]), []
    for row, column in np.ndindex(COUNTS):
        chunk = padded[16 * row :, 16 * column :][:16, :16]
        parts.append(zlib.compress(chunk.tobytes()) if chunk.any() else b"")
    Path("chunks").write_bytes(damage(b"".join(parts)))
    lengths, data = np.array([*map(len, parts)]), opened("chunks")
    index = ListedChunks(COUNTS, lengths.cumsum() - lengths, lengths, batches=True)
    info = ArrayInfo(SHAPE, values.dtype, (None, None), chunks=CHUNKS)
    return Chunked(OneFile(data), index, Codec(info, [codecs.Deflate(1, "zlib")]), "chunks"), data


@EVERY_KIND_OF_BYTES
def test_bytes(opened):
    Path("a").write_bytes(content := bytes(range(200)))
    data, memory = opened("a"), memoryview(bytearray(6))
    assert (data.size(), data.start()) == (200, 0)
    assert [data.read_at(at, 5) for at in (0, 198, 300)] == [content[:5], content[198:], b""]
    data.read_runs(memory, iter([50, 7]), 3)
    assert list(memory) == [50, 51, 52, 7, 8, 9]
    with pytest.raises(tpose.TposeError, match="a"):
        data.read_runs(memory, [197], 6)
    with data.stream() as one, data.stream() as other:
        one.seek(-2, 2)
        assert (other.read(2), one.read(), one.tell()) == (content[:2], content[-2:], 200)
    before = data.fingerprint()
    data.close()
    data.close()
    Path("a").write_bytes(content[1:])
    assert opened("a").fingerprint() != before


@pytest.mark.parametrize(
    "kind", [kind for kind, each in ORACLES.items() if each.suffix not in (".zarr", ".bin")]
)
def test_a_format_reads_any_kind_of_bytes(kind):
    oracle, values = ORACLES[kind], random_array((9, 8, 7))
    oracle.save(path := f"in{oracle.suffix}", values)
    near = formats.open_source(Location(path), Reading(spool=True))
    name = next(name for name, info in near.dataset.arrays.items() if info.ndim == 3)
    far = Far(path)
    file_format = formats.load(formats.split_suffix(path)[1] or near.dataset.format)
    source = file_format.open(Location(path), far, Reading(for_job=True, spool=True))
    array, box = source.array(name), np.s_[2:9, 1:5, 0:7]
    assert_same(read(array, box, np.copyto), read(near.array(name), box, np.copyto))
    assert_same(read(array.second_opinion(), box, np.copyto), oracle.shown(values)[box])
    assert far.requests
    source.close()
    near.close()


def _save_hdf5(values):
    with h5py.File("in", "w") as file:
        item = file.create_dataset("x", SHAPE, values.dtype, chunks=CHUNKS, compression="gzip")
        for box in np.s_[32:], np.s_[:16], np.s_[16:32, :32], np.s_[16:32, 48:]:
            item[box] = values[box]


INDEXES = {
    "zarr": lambda values: zarr.create_array("in", data=values, chunks=CHUNKS),
    "shards": lambda values: zarr.create_array("in", data=values, chunks=CHUNKS, shards=(32, 48)),
    "hdf5": _save_hdf5,
    "tiles": lambda values: tifffile.imwrite("in", values, tile=CHUNKS, compression="zlib"),
    "strips": lambda values: tifffile.imwrite("in", values, rowsperstrip=7, compression="zlib"),
}


@KERNELS
@pytest.mark.parametrize("for_job", [False, True])
@pytest.mark.parametrize("kind", INDEXES)
def test_every_index_finds_the_chunks_of_any_box(kind, for_job, copy):
    INDEXES[kind](values := patchy())
    source = formats.open_source(Location("in"), Reading(for_job=for_job))
    array = source.array(*source.dataset.arrays)
    for box in BOXES:
        assert_same(read(array, box, copy), values[box])
        assert array.holds(box)
    source.close()


@KERNELS
@EVERY_KIND_OF_BYTES
def test_listed_chunks_near_and_far(opened, copy, monkeypatch):
    array, _ = deflated(opened, values := patchy())
    if copy is host_copy:
        monkeypatch.delattr(codecs, "decode")
    for box in BOXES:
        assert_same(read(array, box, copy), values[box])


@KERNELS
@EVERY_KIND_OF_BYTES
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
def test_the_damaged_chunk_is_named(opened, copy, damage):
    array, _ = deflated(opened, patchy(), damage)
    with pytest.raises(tpose.TposeError, match=r"damaged: cannot decode chunk \(3, 4\)"):
        read(array, whole(SHAPE), copy)


@KERNELS
def test_neighbours_share_a_request(copy):
    array, far = deflated(Far, patchy())
    read(array, whole(SHAPE), copy)
    assert far.requests == [far.size()]


def test_requests_are_in_flight_together():
    everyone = threading.Barrier(8, timeout=20)
    assert in_flight(lambda n: (everyone.wait(), n)[1], range(8)) == [*range(8)]
    with pytest.raises(ZeroDivisionError):
        in_flight(lambda n: 1 / n, range(-20, 20))


@pytest.fixture(scope="module")
def sharded_store(tmp_path_factory):
    """Its values and its path. zarr-python takes seconds to write so many chunks."""
    values, path = random_array((1024, 1024), "u4"), tmp_path_factory.mktemp("sharded")
    zarr.create_array(path, data=values, chunks=(16, 16), shards=(512, 512))
    return values, path


@pytest.mark.parametrize("small_job", [0, 1 << 40], ids=["compiled", "python"])
@pytest.mark.parametrize(("cut", "share"), [(np.s_[:, :], 1.01), (np.s_[:, 32:48], 0.25)])
def test_a_sharded_store_takes_few_requests(monkeypatch, sharded_store, small_job, cut, share):
    tune(small_job=small_job)
    (values, path), ranges = sharded_store, []
    shutil.copytree(path, "a.zarr")

    def note(request):
        if "/c/" in request.key:
            first, last = request.headers["Range"].removeprefix("bytes=").split("-")
            ranges.append(int(last) + 1 - int(first) if first else 0)

    with serving(monkeypatch) as bucket:
        bucket.upload("a.zarr")
        bucket.intercept = note
        tpose.convert("s3://bucket/a.zarr", "out.npy", "1,0", slice=cut)
    assert_same(np.load("out.npy"), values[cut].T)
    assert len(ranges) <= (16 if share > 1 else 66)  # for 4 shards of 1024 chunks
    assert sum(ranges) <= share * sum(map(len, bucket.objects.values()))
