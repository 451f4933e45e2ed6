"""Chunks as other programs encode them, and chunks that hold far more than they should."""

import bz2
import gzip
import json
import os
import struct
import tracemalloc
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs as z

import tpose
from tests.support import assert_same, random_array
from tpose.core.damage import report_as_damaged
from tpose.storage import codecs

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("either_chunk_path")]

VALUES = random_array((20, 30), "u4")
DELTA = [numcodecs.Delta("u4")]  # a filter that only zarr-python can undo
COMPRESSORS = [
    numcodecs.Zstd(1), numcodecs.GZip(1), numcodecs.Zlib(1), numcodecs.Blosc(), numcodecs.LZ4(),
    numcodecs.BZ2(1), numcodecs.LZMA(preset=0),
]  # fmt: skip
LARGE = 24 << 20
ZSTD = numcodecs.Zstd(1).encode


def name_of(codec):
    return codec.codec_id


def streamed(data):
    """A zstd frame of raw blocks that does not state its size."""
    blocks = [data[at : at + 1000] for at in range(0, len(data), 1000)]
    headers = [len(block) << 3 | (n == len(blocks) - 1) for n, block in enumerate(blocks)]
    body = (header.to_bytes(3, "little") + b for header, b in zip(headers, blocks, strict=True))
    return b"\x28\xb5\x2f\xfd\x00\x58" + b"".join(body)


def without_size(frame):
    """A single-segment frame of at most 255 bytes, as if it had been written as a stream."""
    assert frame[4] == 0x20
    return frame[:4] + b"\x00\x58" + frame[6:]


def one_chunk(compressor, filters=None):
    """Writes a store, and returns its chunk before compression."""
    zarr.create_array(
        "in.zarr", data=VALUES, chunks=VALUES.shape, compressors=compressor, filters=filters,
        zarr_format=2,
    )  # fmt: skip
    return bytes(compressor.decode(Path("in.zarr/0.0").read_bytes()))


def peak_of_refusal(match, **options):
    tracemalloc.start()
    try:
        with pytest.raises(tpose.TposeError, match=match):
            tpose.convert("in.zarr", "out.zarr", **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("filters", [None, DELTA], ids=["ours", "library"])
@pytest.mark.parametrize(
    ("compressor", "encode"),
    [
        (numcodecs.GZip(), lambda d: gzip.compress(d[:900]) + gzip.compress(d[900:])),
        (numcodecs.GZip(), lambda d: gzip.compress(b"") + gzip.compress(d) + gzip.compress(b"")),
        (numcodecs.BZ2(), lambda d: bz2.compress(d[:900]) + bz2.compress(d[900:])),
        (numcodecs.Zstd(), lambda d: ZSTD(d[:100]) + b"\x53\x2a\x4d\x18\1\0\0\0x" + ZSTD(d[100:])),
        (numcodecs.Zstd(), lambda d: streamed(d[:1500]) + ZSTD(d[1500:])),
    ],
)
def test_a_chunk_of_several_members(compressor, encode, filters):
    Path("in.zarr/0.0").write_bytes(encode(one_chunk(compressor, filters)))
    tpose.convert("in.zarr", "out.npy", verify=True)
    assert_same(np.load("out.npy"), VALUES.T)


def test_a_zstd_stream_of_many_small_blocks():
    zarr.create_array(
        "in.zarr", shape=(50, 50), dtype="u1", chunks=(50, 50), compressors=numcodecs.Zstd(),
        filters=[numcodecs.Delta("u1")], zarr_format=2,
    )  # fmt: skip
    Path("in.zarr/0.0").write_bytes(without_size(ZSTD(b"\1\2" * 125)) * 10)
    tpose.convert("in.zarr", "out.npy")
    assert_same(np.load("out.npy"), zarr.open_array("in.zarr")[...].T)


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=name_of)
@pytest.mark.parametrize("filters", [None, DELTA], ids=["ours", "library"])
def test_a_chunk_never_decodes_to_more_than_its_size(compressor, filters):
    plain = one_chunk(compressor, filters)
    tpose.convert("in.zarr", "out.npy")
    assert_same(np.load("out.npy"), VALUES.T)
    Path("in.zarr/0.0").write_bytes(compressor.encode(plain[:-4]))
    peak_of_refusal("damaged")
    Path("in.zarr/0.0").write_bytes(compressor.encode(bytes(LARGE)))
    assert peak_of_refusal("damaged") < LARGE / 2
    os.truncate("in.zarr/0.0", LARGE)
    assert peak_of_refusal("damaged") < LARGE / 2


@pytest.mark.parametrize("nested", [False, True])
def test_a_shard_never_gives_more_than_a_chunk(nested):
    unchecked = {"chunk_shape": (20, 30), "index_codecs": [z.BytesCodec()]}
    codec = z.ShardingCodec(codecs=[z.BytesCodec(), z.ZstdCodec()], **unchecked)
    codec = z.ShardingCodec(codecs=[codec], **unchecked) if nested else codec
    zarr.create_array("in.zarr", data=VALUES, chunks=(20, 30), serializer=codec, compressors=None)
    tpose.convert("in.zarr", "out.npy", verify=True)
    assert_same(np.load("out.npy"), VALUES.T)
    for data in (ZSTD(bytes(LARGE)), bytes(LARGE)):
        for _ in range(1 + nested):
            data += struct.pack("<2Q", 0, len(data))
        Path("in.zarr/c/0/0").write_bytes(data)
        assert peak_of_refusal("damaged") < LARGE / 2


@pytest.mark.parametrize("compressor", COMPRESSORS[:3], ids=name_of)
def test_a_chunk_of_strings_that_passes_the_cap_is_refused_before_it_is_decoded(compressor):
    strings = np.full((40, 2), "a", object)
    options = {"chunks": (1, 2), "compressors": compressor, "zarr_format": 2}
    zarr.create_array("in.zarr", shape=(40, 2), dtype=str, **options)[...] = strings
    strings[17, 1] = "b" * LARGE
    zarr.open_array("in.zarr")[17] = strings[17]
    assert peak_of_refusal("memory=", memory="32M") < LARGE / 2
    Path("in.zarr/17.0").write_bytes(compressor.encode(struct.pack("<I", 1 << 30)))
    assert peak_of_refusal("strings instead of 2") < LARGE / 2


@pytest.mark.parametrize("compressor", [None, "numcodecs.bz2"])
def test_big_endian_records_keep_their_values(compressor):
    little = np.dtype([("a", "<i4"), ("b", "u1"), ("c", "<f8")])
    records = np.array([[(n, n, n / 3) for n in range(row, row + 3)] for row in (1, 4)], little)
    fill = records[0, 1]
    zarr.create_array("in.zarr", shape=(4, 3), chunks=(2, 3), dtype=little, fill_value=fill)
    document = json.loads(Path("in.zarr/zarr.json").read_text())
    document["codecs"] = [{"name": "bytes", "configuration": {"endian": "big"}}]
    data = records.astype(little.newbyteorder(">")).tobytes()
    if compressor:
        document["codecs"].append({"name": compressor, "configuration": {}})
        data = bz2.compress(data)
    Path("in.zarr/zarr.json").write_text(json.dumps(document))
    os.makedirs("in.zarr/c/0")
    Path("in.zarr/c/0/0").write_bytes(data)
    expected = np.concatenate([records, np.full((2, 3), fill)]).T.tolist()
    tpose.convert("in.zarr", "out.npy", verify=True)
    assert np.load("out.npy").tolist() == expected
    tpose.convert("in.zarr", "out.zarr", "1,0", zarr_format=2, verify=True)
    assert zarr.open_array("out.zarr")[...].tolist() == expected


def test_fletcher32_of_early_hdf5(refused):
    def rewrite(order):
        with h5py.File("in.h5", "r+") as file:
            checksum = bytes(chunk[-4:][n] for n in order)
            file["x"].id.write_direct_chunk((0, 0), chunk[:-4] + checksum)

    with h5py.File("in.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, chunks=VALUES.shape, fletcher32=True)
        _, chunk = array.id.read_direct_chunk((0, 0))
    rewrite((1, 0, 3, 2))
    tpose.convert("in.h5", "out.npy", verify=True)
    assert_same(np.load("out.npy"), VALUES.T)
    rewrite((3, 2, 1, 0))
    assert "checksum does not match" in refused("in.h5", "new.npy")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "ran out of memory"),
        (ModuleNotFoundError("No module named 'zfpy'"), "library that is missing.*zfpy"),
        (numcodecs.errors.UnknownCodecError("pcodec"), "library that is missing.*pcodec"),
    ],
)
def test_what_the_machine_lacks_is_not_called_damage(error, cause):
    with (
        pytest.raises(tpose.TposeError, match=cause) as failure,
        report_as_damaged("a.zarr", "chunk (0,)"),
    ):
        raise error
    assert "damaged" not in str(failure.value)


def test_the_tables_of_zstd_are_counted_inside_blosc_too():
    """At its level 9, Blosc runs zstd at level 22, which takes 16 MiB for a block of 1 MiB."""
    assert codecs.Blosc("zstd", 9).memory(1 << 20, True) > 18 << 20
    assert codecs.Blosc("zstd", 9).memory(1 << 20, False) < 6 << 20
