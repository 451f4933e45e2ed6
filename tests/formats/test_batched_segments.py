"""The strips and tiles of TIFF and FITS in compiled batches, against the formats' libraries."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits

import tpose
from tests.support import assert_same, random_array, tune

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (3, 37, 50)


@pytest.fixture(autouse=True)
def _compiled(_in_empty_folder):
    tune(small_job=0)


@pytest.fixture
def only_batches(monkeypatch):
    """Fails a test in which a library decodes any values, or Python encodes any."""

    def refuse(*_):
        raise AssertionError("a segment was handled alone")

    monkeypatch.setattr("tpose.formats.tiff.readers.PageReader.read", refuse)
    monkeypatch.setattr("tpose.storage.codecs.encode", refuse)
    monkeypatch.setattr("tpose.formats.fits.tiles.cut_on_grid", refuse)


def patchy(shape, dtype):
    """Noise, small numbers and constant rows."""
    values = random_array(shape, dtype)
    values[:, :13] = np.random.default_rng(0).integers(0, 9, values[:, :13].shape)
    values[:, 20:26] = 7
    return values


def assert_reads(path, values):
    back = tuple(reversed(range(values.ndim)))
    tpose.convert(path, "whole.npy", back)
    assert_same(np.load("whole.npy"), values.transpose(back))
    tpose.convert(path, "cut.npy", slice="1:,3:36,5:49")
    assert_same(np.load("cut.npy"), values[1:, 3:36, 5:49])


@pytest.mark.parametrize("layout", [{"rowsperstrip": 5}, {"tile": (16, 32)}], ids=str)
@pytest.mark.parametrize(
    ("compression", "predictor", "dtype", "samples"),
    [
        ("lzw", None, "u2", ()),
        ("lzw", 2, "u1", (3,)),
        ("lzw", 2, ">i2", ()),
        ("zlib", 2, "u4", (3,)),
        ("zlib", 3, "f4", ()),
        ("zstd", 2, "i8", ()),
        ("zstd", 3, "f8", (3,)),
        ("zstd", 3, "f2", ()),
        ("packbits", None, ">f4", ()),
    ],
)
def test_tiff_is_read(only_batches, layout, compression, predictor, dtype, samples):
    values = patchy(SHAPE + samples, dtype)
    tifffile.imwrite(
        "in.tif", values, compression=compression, predictor=predictor, **layout,
        photometric="rgb" if samples else "minisblack",
    )  # fmt: skip
    assert_reads("in.tif", values)


def test_big_endian_floats_with_a_predictor_are_read_as_tifffile_reads_them(only_batches):
    values = np.random.default_rng(0).normal(size=SHAPE).astype(">f4")
    tifffile.imwrite("in.tif", values, compression="zlib", predictor=3, photometric="minisblack")
    assert_reads("in.tif", tifffile.imread("in.tif").astype(">f4"))


def test_separate_samples_and_lzw_that_fills_its_table(only_batches):
    values = patchy((3, 150, 200), "u2")
    tifffile.imwrite("in.tif", values, compression="lzw", photometric="rgb", planarconfig=2)
    assert_reads("in.tif", values)


@pytest.mark.parametrize("chunks", ["1,5,50", "1,16,32", "1,48,64", None])
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_tiff_is_written(only_batches, chunks, codec):
    values = patchy((50, 37, 5), "u2")
    np.save("in.npy", values)
    tpose.convert("in.npy", "out.tif", (2, 1, 0), chunks=chunks, compress=codec)
    assert_same(tifffile.imread("out.tif"), values.T)


def save_fits(values, **settings):
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(values, **settings)]).writeto("in.fits")
    found = fits.getdata("in.fits")
    return found.astype(found.dtype.newbyteorder("="))


@pytest.mark.parametrize("tile", [None, (2, 16, 33)])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [*(("RICE_1", each) for each in ("u1", "i2", "u2", "i4")), ("GZIP_1", "i2"), ("GZIP_2", "i4")],
)
def test_fits_integers_are_read(only_batches, tile, method, dtype):
    values = patchy(SHAPE, dtype)
    save_fits(values, compression_type=method, tile_shape=tile)
    assert_reads("in.fits", values)


@pytest.mark.parametrize("dither", [-1, 1, 2])
@pytest.mark.parametrize(
    ("method", "dtype", "tile"),
    [("RICE_1", "f4", None), ("RICE_1", "f8", (1, 6, 33)), ("GZIP_2", "f4", None)],
)
def test_fits_floats_are_read_as_astropy_reads_them(only_batches, dither, method, dtype, tile):
    values = np.random.default_rng(0).normal(5, 2, SHAPE).astype(dtype)
    values[:, 18:24], values[1, 5, 7:11], values[2, 9, 8] = 7, np.nan, 0  # 7 cannot be rounded
    settings = {"quantize_method": dither, "dither_seed": 9990, "tile_shape": tile}
    assert_reads("in.fits", save_fits(values, compression_type=method, **settings))


@pytest.mark.parametrize("compression", ["lzw", "packbits"])
def test_damage_gives_a_message_or_what_tifffile_reads(compression):
    path, settings = "in.tif", {"rowsperstrip": 9, "photometric": "minisblack"}
    tifffile.imwrite(path, patchy(SHAPE, "u2"), compression=compression, **settings)
    with tifffile.TiffFile(path) as tiff:
        start, length = tiff.pages[0].dataoffsets[0], sum(tiff.pages[0].databytecounts)
    good, rng, refused = Path(path).read_bytes(), np.random.default_rng(0), 0
    for _ in range(15):
        data = bytearray(good)
        data[start + rng.integers(length)] ^= rng.integers(1, 256)
        Path(path).write_bytes(data)
        refused += 1
        with contextlib.suppress(tpose.TposeError):
            tpose.convert(path, "out.npy", (2, 1, 0), overwrite=True)
            assert_same(np.load("out.npy"), tifffile.imread(path).T)
            refused -= 1
    assert refused < 15
