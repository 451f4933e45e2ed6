"""Chunks that the compiled program handles, against the libraries and the per-chunk path."""

import json
import os
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs as z

import tpose
from tests.formats.oracles import load_zarr
from tests.support import assert_same, contents, random_array, tune
from tpose.formats.hdf5 import chunk_index
from tpose.kernels import batch
from tpose.kernels.batch import libraries
from tpose.storage import codecs

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE, CHUNKS, SHARDS = (21, 26, 35), (4, 5, 16), (8, 15, 32)


def sharded(inner=(), index=(z.BytesCodec(), z.Crc32cCodec()), location="end"):  # noqa: B008
    codec = z.ShardingCodec(
        chunk_shape=CHUNKS, codecs=inner or [z.BytesCodec(), z.ZstdCodec()],
        index_codecs=index, index_location=location,
    )  # fmt: skip
    return {"chunks": SHARDS, "serializer": codec, "compressors": None}


def version_2(compressor, **more):
    return {"zarr_format": 2, "compressors": compressor, **more}


ZARR = {
    "none": {"compressors": None},
    "zstd": {"compressors": z.ZstdCodec(checksum=True)},
    "gzip crc32c": {"compressors": [z.GzipCodec(), z.Crc32cCodec()]},
    "crc32c blosc": {"compressors": [z.Crc32cCodec(), z.BloscCodec(shuffle="bitshuffle")]},
    "transposed": {"filters": z.TransposeCodec(order=(2, 0, 1))},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "shards": sharded(),
    "plain shards": sharded([z.BytesCodec()], [z.BytesCodec()], "start"),
    "2 zlib shuffle": version_2(numcodecs.Zlib(), filters=[numcodecs.Shuffle(4)]),
    "2 lz4 Fortran": version_2(numcodecs.LZ4(), order="F"),
    "2 nested": version_2(numcodecs.Blosc(), chunk_key_encoding={"name": "v2", "separator": "/"}),
}
HDF5 = {
    "none": {},
    "gzip shuffle fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "zstd": {"shuffle": True, **hdf5plugin.Zstd()},
    "lz4 in blocks": dict(hdf5plugin.LZ4(nbytes=500)),
    "lzf": {"compression": "lzf", "shuffle": True},
    "blosc": dict(hdf5plugin.Blosc("zstd")),
}


@pytest.fixture(autouse=True)
def _compiled(_in_empty_folder):
    tune(small_job=0)


@pytest.fixture
def only_batches(monkeypatch):
    """Fails a test in which Python decodes or encodes any chunk."""

    def refuse(*_):
        raise AssertionError("a chunk was handled one by one")

    monkeypatch.setattr(codecs, "decode", refuse)
    monkeypatch.setattr("tpose.arrays.chunked.ChunkWriter.write", refuse)


def patchy(dtype="u4", shape=SHAPE):
    """Some chunks are all 7, some compress, and some do not."""
    values = random_array(shape, dtype)
    values[:, :13].view("u1")[...] &= 3
    values[4:16, :15, :32] = np.frombuffer(b"\7".ljust(values.itemsize, b"\0"), dtype)[0]
    return values


def save_zarr(options, values):
    zarr.create_array("in.zarr", data=values, fill_value=7, **{"chunks": CHUNKS, **options})
    return "in.zarr"


def save_hdf5(options, values):
    with h5py.File("in.h5", "w") as file:
        item = file.create_dataset("x", SHAPE, values.dtype, chunks=CHUNKS, fillvalue=7, **options)
        item[16:], item[:4] = values[16:], values[:4]  # out of order in the file
        item[4:16, 15:], item[4:16, :15, 32:] = values[4:16, 15:], values[4:16, :15, 32:]
    return "in.h5"


SOURCES = {f"zarr {name}": (save_zarr, each) for name, each in ZARR.items()}
SOURCES |= {f"hdf5 {name}": (save_hdf5, each) for name, each in HDF5.items()}
each_source = pytest.mark.parametrize(("save", "options"), SOURCES.values(), ids=SOURCES)


@each_source
def test_batches_read_the_stored_values(only_batches, tight, save, options):
    source = save(options, values := patchy())
    report = tpose.convert(source, "out.npy", "2,0,1")
    assert report.to_dict()["arrays"][0]["passes"][0]["chunks_read"] == "in batches"
    assert_same(np.load("out.npy"), values.transpose(2, 0, 1))
    tpose.convert(source, "part.npy", "2,0,1", slice="3:19,::-1,30:2:-1")
    assert_same(np.load("part.npy"), values[3:19, ::-1, 30:2:-1].transpose(2, 0, 1))


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd:5", "lz4", "blosc-zstd"])
@pytest.mark.parametrize("target", ["out.h5", "out.zarr", "shards.zarr"])
def test_batches_write_what_single_chunks_do(request, target, compress):
    source = save_hdf5({"fletcher32": True}, values := patchy())
    options = {"axes": "1,2,0", "chunks": (5, 16, 4), "compress": compress, "threads": 1}
    options |= {"shards": (15, 32, 8)} if "shards" in target else {}
    tune(small_job=1 << 60)
    tpose.convert(source, slow := f"slow-{target}", **options)
    tune(small_job=0)
    request.getfixturevalue("only_batches")
    tpose.convert(source, target, **options)
    if target == "out.h5":
        with h5py.File(target) as file, h5py.File(slow) as other:
            assert_same(file["x"][...], values.transpose(1, 2, 0))
            assert file["x"].id.get_num_chunks() == other["x"].id.get_num_chunks() < 6 * 3 * 6
            assert file["x"].id.get_storage_size() == other["x"].id.get_storage_size()
    else:
        assert_same(load_zarr(target), values.transpose(1, 2, 0))
        assert list(contents(target).values()) == list(contents(slow).values())


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_item_size(only_batches, seed):
    """A shuffle and a checksum of ours, between two of the library's."""
    rng = np.random.default_rng(seed)
    rank, dtype = 1 + seed % 4, ["u1", "i2", "f4", "f8", "c16", "V3"][seed % 6]
    shape = tuple(rng.integers(1, (3000, 60, 16, 9)[rank - 1], rank).tolist())
    first, second = (tuple(int(rng.integers(1, n + 1)) for n in shape) for _ in range(2))
    axes, values = rng.permutation(rank).tolist(), random_array(shape, dtype, seed)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=first, shuffle=True, fletcher32=True)
    tpose.convert("in.h5", "out.h5", axes, chunks=[second[axis] for axis in axes], threads=3)
    with h5py.File("out.h5") as file:
        assert (file["x"].shuffle, file["x"].fletcher32) == (True, True)
        assert_same(file["x"][...], values.transpose(axes))


@pytest.mark.parametrize("seed", range(8))
def test_narrow_chunks_under_a_cut(only_batches, monkeypatch, seed):
    """Their rows are too short to copy one by one, so they pass through slots both ways."""
    monkeypatch.setattr(batch, "PART_CHUNKS", (7, 2048)[seed % 2])
    rng, values = np.random.default_rng(seed), patchy("u2", (50, 17, 36))
    first, second = ((int(rng.integers(9, 40)), *rng.integers(1, 4, 2).tolist()) for _ in range(2))
    options = ({"shards": tuple(3 * n for n in first)}, version_2(None, order="F"), {})[seed % 3]
    first = first[::-1] if "order" in options else first
    zarr.create_array("in.zarr", data=values, chunks=first, fill_value=7, **options)
    tpose.convert("in.zarr", "out.h5", "1,0,2", slice="3:48,:0:-1,5:", chunks=second)
    with h5py.File("out.h5") as file:
        assert_same(next(iter(file.values()))[...], values[3:48, :0:-1, 5:].transpose(1, 0, 2))


@pytest.mark.parametrize("byte", [0, 1, 255])
def test_fletcher32_of_long_sums(only_batches, byte):
    values = np.full((3, 100_001), byte, "u1")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=values.shape, fletcher32=True)
    tpose.convert("in.h5", "out.npy")
    assert_same(np.load("out.npy"), values.T)


def test_more_chunks_than_one_batch_holds_on_many_threads(only_batches, tight):
    np.save("in.npy", values := random_array((600, 700), "u8"))
    tight(40 << 20)
    tpose.convert("in.npy", "a.zarr", "1,0", chunks=(3, 4), shards=(600, 400), threads=4)
    tpose.convert("a.zarr", "b.h5", "1,0", chunks=(5, 3), compress="lz4", threads=4)
    tpose.convert("b.h5", "c.npy", "1,0", threads=4)
    assert_same(np.load("c.npy"), values.T)
    assert_same(zarr.open_array("a.zarr")[590:610, 390:410], values.T[590:610, 390:410])


@each_source
def test_damage_has_the_same_outcome_on_both_roads(save, options):
    def outcome(small_job):
        tune(small_job=small_job)
        try:
            tpose.convert(source, "out.npy", "1,2,0", overwrite=True, threads=1)
        except tpose.TposeError as error:
            return str(error)
        return Path("out.npy").read_bytes()

    source, rng = save(options, patchy()), np.random.default_rng(0)
    if source == "in.h5":
        with h5py.File(source) as file:
            chunk = file["x"].id.get_chunk_info(1)
        path, start, size = Path(source), chunk.byte_offset, chunk.size
    else:
        files = (each for each in Path(source).rglob("*") if each.name[-1] == "0")
        path = min(each for each in files if each.is_file())
        start, size = 0, path.stat().st_size
    intact, outcomes = path.read_bytes(), {outcome(0)}
    for at in (0, 5, 13, int(rng.integers(size)), size - 9, size - 1):
        damaged = bytearray(intact)
        damaged[start + at] ^= 0x84
        path.write_bytes(damaged[: start + at] if at == size - 9 else damaged)
        outcomes.add(found := outcome(0))
        assert found == outcome(1 << 60)
    assert len(outcomes) > 1


def test_a_broken_link_is_not_taken_for_an_absent_chunk(refused):
    save_zarr({}, patchy())
    os.unlink("in.zarr/c/0/0/0")
    os.symlink("nowhere", "in.zarr/c/0/0/0")
    assert "c/0/0/0" in refused("in.zarr", "out.npy", "-a", "reverse")


def test_a_view_finds_chunks_under_another_spelling():
    values = np.tile(patchy(), (5, 5, 5))  # large enough for compiled code
    zarr.create_array("in.zarr", data=values, chunks=(40, 50, 60), zarr_format=2)
    for name in os.listdir("in.zarr"):
        if name[0] != ".":
            os.renames(f"in.zarr/{name}", f"in.zarr/{name.replace('.', '/')}")
    with tpose.open("in.zarr") as view:
        assert_same(view[...], values)
        assert_same(view[...], values)


def test_a_failed_write_names_its_cause(refused):
    np.save("in.npy", random_array((100, 200), "u8"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        assert "file too large" in refused("in.npy", "out.zarr", "-a", "1,0", "--chunks", "100,50")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_the_plan_says_how_chunks_are_handled(command, monkeypatch):
    def said(*arguments):
        options = ["-a", "reverse", "--compress", "gzip", "--dry-run", *arguments]
        text = command("in.zarr", "out.h5", *options).out
        return text if arguments else next(s for s in text.splitlines() if s.startswith("chunks"))

    save_zarr({}, values := patchy())
    assert said().endswith("read in batches, written in batches")
    monkeypatch.setitem(libraries._HOMES, "zstd", ("numcodecs.zstd", ("no_such_function",)))
    assert said().endswith("read one by one, written in batches")
    first = json.loads(said("--json"))["arrays"][0]["passes"][0]
    assert (first["chunks_read"], first["chunks_written"]) == ("one by one", "in batches")
    command("in.zarr", "out.npy", "-a", "reverse")
    assert_same(np.load("out.npy"), values.T)
    shutil.rmtree("in.zarr")
    save_zarr(version_2(numcodecs.BZ2()), values)
    assert "read one by one" in said()
    tune(small_job=1 << 20)
    assert said().endswith("written one by one")


@pytest.mark.skipif(sys.platform != "linux", reason="only known for the wheels for Linux")
def test_the_libraries_still_export_their_functions():
    assert libraries.fields_for(libraries._HOMES)
    assert libraries.functions_in("h5py.h5d", ("H5Dchunk_iter",))


def test_the_lock_that_we_take_is_the_one_that_h5py_takes():
    thread = threading.Thread(target=h5py.h5s.create_simple, args=((1,),))
    with chunk_index.phil:
        thread.start()
        thread.join(0.05)
        assert thread.is_alive()
    thread.join()
