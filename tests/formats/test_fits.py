"""FITS files as astropy reads them: HDUs, types, tiles, and damage."""

import gzip
import re
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.io import fits

import tpose
from tests.formats.oracles import in_order, load_fits
from tests.formats.volumes import numbered
from tests.support import assert_same, random_array, tune


def write_exposure(path="in.fits"):
    table = fits.BinTableHDU.from_columns([fits.Column("x", "E", array=[1, 2])], name="STARS")
    hdus = [
        fits.PrimaryHDU(header=fits.Header({"TELESCOP": "HST"})),
        fits.ImageHDU(numbered((3, 4), "u2"), name="SCI", ver=1),
        fits.ImageHDU(name="ERR"),
        table,
        fits.ImageHDU(numbered((3, 4)), name="SCI", ver=2),
        fits.ImageHDU(numbered((3, 4), "u1"), name="MASK"),
    ]
    fits.HDUList(hdus).writeto(path, checksum=True)
    return hdus


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz"])
def test_every_hdu_keeps_its_place(command, suffix):
    hdus = write_exposure(f"in{suffix}")
    assert "STARS" in command(f"in{suffix}", f"out{suffix}", "-a", "1,0", "--verify").err
    with fits.open(f"out{suffix}", checksum=True) as file:
        file.verify("exception")
        assert [(each.name, each.ver) for each in file] == [(each.name, each.ver) for each in hdus]
        assert file[0].header["TELESCOP"] == "HST"
        assert file["STARS"].data["x"].tolist() == [1, 2]
        assert "CHECKSUM" not in file[1].header
    for number in (1, 4, 5):
        assert_same(load_fits(f"out{suffix}", number), in_order(hdus[number].data, "=").T)


def test_an_hdu_is_chosen_by_number_name_or_version(command, refused):
    write_exposure()
    for name, dtype in {"1": ">u2", "sci,2": ">f4", "5": "u1", "Mask": "u1"}.items():
        with tpose.open(f"in.fits:{name}") as view:
            assert_same(view[...], numbered((3, 4), dtype))
    assert ":1" in refused("in.fits:SCI", "out.npy", status=2)
    assert "1, 4, MASK" in refused("in.fits:STARS", "out.npy")
    command("in.fits", "part.fits", "--extract", "4", "-a", "1,0", "--verify")
    assert_same(load_fits("part.fits", "SCI"), numbered((3, 4)).T)


def test_a_named_array_is_added_to_a_file(command, refused):
    write_exposure("out.fits")
    np.save("in.npy", array := random_array((5, 6), "i2"))
    command("in.npy", "out.fits:FLAT", "-a", "1,0", "--verify")
    assert "-f" in refused("in.npy", "out.fits:mask")
    command("in.npy", "out.fits:MASK", "-f", "-a", "...")
    assert_same(load_fits("out.fits", 6), array.T)
    assert_same(load_fits("out.fits", 5), array)
    assert_same(load_fits("out.fits", 1), numbered((3, 4), "u2"))
    assert "next one is 7" in refused("in.npy", "out.fits:9", status=2)


def test_hdus_pass_through_hdf5(command):
    write_exposure()
    assert "STARS" in command("in.fits", "mid.h5", "-a", "1,0").err
    command("mid.h5", "out.fits", "-a", "...", "--verify")
    with fits.open("out.fits") as file:
        assert [each.name for each in file] == ["PRIMARY", "SCI", "ERR", "MASK", "SCI"]
    assert_same(load_fits("out.fits", ("SCI", 2)), numbered((3, 4)).T)


@pytest.mark.parametrize("dtype", ["i1", "u2", "u4", "u8"])
def test_the_other_signedness_is_marked_by_bzero(command, dtype):
    np.save("in.npy", array := random_array((4, 6, 5), dtype))
    command("in.npy", "a.fits", "-a", "a b c -> (c a) b", "--verify")
    assert_same(load_fits("a.fits"), expected := array.transpose(2, 0, 1).reshape(20, 6))
    command("a.fits", "b.npy", "--slice", "::-3", "--verify")
    assert_same(in_order(np.load("b.npy"), "="), expected[::-3])


def test_scale_and_blank_are_kept(command):
    image = fits.PrimaryHDU(numbered((3, 4), "i2"))
    image.header.update(BSCALE=0.5, BZERO=100, BLANK=7)
    image.writeto("in.fits")
    expected = fits.getdata("in.fits")
    assert np.isnan(expected).sum() == 1
    command("in.fits", "mid.zarr")
    command("mid.zarr", "out.fits", "-a", "...")
    np.testing.assert_array_equal(fits.getdata("out.fits"), expected.T)
    command("in.fits", "plain.fits", "--unpack", "float32")
    np.testing.assert_array_equal(load_fits("plain.fits"), expected)
    assert "BLANK" not in fits.getheader("plain.fits")

    with h5py.File("in.h5", "w") as file:
        file["x"] = numbered((3, 4), "u2") * 5000
        file["x"].attrs.update(scale_factor=2.0, _FillValue=np.uint16(55_000))
    assert "int32" in command("in.h5", "wide.fits", "--verify").err
    assert np.nanmax(fits.getdata("wide.fits")) == 100_000


def test_cards_keep_their_order_and_comments(command):
    header = fits.Header([("OBJECT", "M 13", "the target"), ("", "a heading"), ("UNSET", None)])
    header["HIERARCH ESO DET ID"], header["LONG"], header["PHASE"] = "ccd", "x" * 200, 1 + 2j
    header.add_history("one")
    header.add_history("two")
    fits.writeto("in.fits", numbered((3, 4)), header)
    assert "warning" not in command("in.fits", "out.fits").err
    assert repr(fits.getheader("out.fits")[-8:]) == repr(header)
    command("in.fits", "mid.zarr")
    command("mid.zarr", "back.fits")
    back = fits.getheader("back.fits")
    assert (back["ESO DET ID"], back["LONG"]) == ("ccd", "x" * 200)
    assert list(back["HISTORY"]) == ["one", "two"]


def test_attributes_stay_text(command):
    with h5py.File("in.h5", "w") as file:
        file["x"] = numbered((3, 4))
        file["x"].attrs.update(
            {"note": "it's / END".ljust(79) + "END", "a=b": 1, "NAXIS": 9, "END": 1, "accent": "é"}
            | {"exposure_time": 1.5, "units": "K", "lines": "a\nb", "crpix1": 2, "nan": np.nan}
        )
    said = command("in.h5", "out.fits", "-a", "...").err
    assert "cannot hold attributes" in said
    assert_same(load_fits("out.fits"), numbered((3, 4)))
    header = fits.getheader("out.fits")
    assert (header["NOTE"][-3:], header["exposure_time"], header["BUNIT"]) == ("END", 1.5, "K")
    assert not {"ACCENT", "LINES", "CRPIX1", "NAN"} & set(header)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"compression_type": "RICE_1"}),
        ("i4", {"compression_type": "GZIP_2", "tile_shape": (2, 7, 5)}),
        ("u1", {"compression_type": "PLIO_1"}),
        ("i2", {"compression_type": "HCOMPRESS_1", "tile_shape": (1, 16, 30)}),
        ("f4", {"quantize_method": 1, "dither_seed": 5}),
        ("f8", {"compression_type": "GZIP_1", "quantize_level": 0}),
    ],
)
def test_tiles_are_decoded(command, dtype, options):
    array = np.random.default_rng(0).normal(100, 20, (5, 32, 30)).astype(dtype)
    image = fits.CompImageHDU(array, fits.Header({"CTYPE3": "FREQ"}), **options)
    fits.HDUList([fits.PrimaryHDU(), image]).writeto("in.fits.fz")
    command("in.fits.fz", "out.fits", "-a", "1,2,freq", "--slice", "1=::-3", "--verify")
    assert_same(load_fits("out.fits", 1), load_fits("in.fits.fz", 1)[:, ::-3].transpose(1, 2, 0))
    assert fits.getheader("out.fits", 1)["CTYPE1"] == "FREQ"
    assert "ZIMAGE" not in fits.getheader("out.fits", 1, disable_image_compression=True)


def test_cut_and_damaged_files_are_refused(refused):
    write_exposure()
    data = Path("in.fits").read_bytes()
    cases = {
        data[:100]: "no END card",
        data[: 2 * 2880 + 10]: "truncated",
        data[: 3 * 2880 + 500]: "HDU 2",
        data.replace(b"END     ", b"        ", 2): "no END card",
        data.replace(b"NAXIS1  =                    4", b"NAXIS1  =          40000000000"): "needs",
        data.replace(
            b"BITPIX  =                   16", b"BITPIX  =                   17"
        ): "BITPIX",
        gzip.compress(data)[:-20]: "truncated",
    }
    for content, words in cases.items():
        Path("bad.fits").write_bytes(content)
        assert words in refused("bad.fits", "out.h5", "-a", "1,0")

    fits.CompImageHDU(numbered((50, 60), "i4"), compression_type="GZIP_1").writeto("tiles.fits")
    data = Path("tiles.fits").read_bytes()
    Path("bad.fits").write_bytes(data[:7000] + bytes(300) + data[7300:])
    assert "damaged" in refused("bad.fits", "out.npy")


def test_headers_beyond_the_cap_are_refused_with_what_all_of_them_need(command, refused):
    image = fits.ImageHDU(np.ones((2, 3), "u1")).header.tostring(padding=False)[:-80].encode()
    extension = (image.ljust(100 * 2880 - 80) + b"END".ljust(80)) + bytes(2880)
    Path("in.fits").write_bytes(fits.PrimaryHDU().header.tostring().encode() + 16 * extension)
    more = re.search(r"by (\d+)M", refused("in.fits:3", "out.npy", "-m", "100M"))[1]
    command("in.fits:3", "out.npy", "-m", f"{100 + int(more)}M")


def test_what_is_no_image_is_refused(refused):
    groups = fits.GroupData(np.zeros((2, 3, 4)), bitpix=-32, pardata=[[1, 2]], parnames=["UU"])
    fits.GroupsHDU(groups).writeto("uv.fits")
    assert "random groups" in refused("uv.fits", "out.npy")
    np.save("complex.npy", np.zeros((2, 2), "c8"))
    assert "complex64" in refused("complex.npy", "out.fits")


def test_a_missing_astropy_is_named(refused, monkeypatch):
    write_exposure()
    monkeypatch.setitem(sys.modules, "astropy", None)
    assert "'astropy>=7'" in refused("in.fits", "out.h5", "-a", "1,0")


@pytest.mark.parametrize("suffixes", [(".fits", ".fits"), (".fits", ".npy"), (".npy", ".fits")])
def test_signs_are_right_on_the_compiled_road_between_files(suffixes):
    tune(small_job=0)
    source, target = (name + suffix for name, suffix in zip("ab", suffixes, strict=True))
    array = random_array((90, 300, 200), ">u2")
    (np.save if source == "a.npy" else fits.writeto)(source, array)
    tpose.convert(source, target, (0, 2, 1), flip=1, threads=2)
    found = np.load(target) if target == "b.npy" else load_fits(target)
    assert_same(in_order(found, ">"), array[:, ::-1].transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("BZERO", "'abc'"),
        ("BZERO", "32x68"),
        ("BSCALE", "T"),
        ("BSCALE", ""),
        ("BSCALE", "1E999"),
        ("BLANK", "2.5"),
        ("ZNAXIS1", "4.5"),
        ("ZTILE1", "4.5"),
    ],
)
def test_a_keyword_that_decides_the_values_must_be_a_number(refused, key, text):
    image = (fits.CompImageHDU if key.startswith("Z") else fits.ImageHDU)(numbered((3, 4), "i2"))
    image.header.update(BSCALE=2, BZERO=3, BLANK=7)
    fits.HDUList([fits.PrimaryHDU(), image]).writeto("in.fits")
    whole = Path("in.fits").read_bytes()
    at = whole.index(f"{key:8}= ".encode()) + 10
    Path("in.fits").write_bytes(whole[:at] + text.rjust(20).encode() + whole[at + 20 :])
    assert f"{key} is not" in refused("in.fits", "out.npy")


@pytest.mark.parametrize("algorithm", ["RICE_1", "GZIP_1"])
@pytest.mark.parametrize("columns", [["ZZERO"], ["ZSCALE"], ["ZZERO", "ZSCALE"]])
def test_quantized_floats_without_their_scale_are_refused(refused, algorithm, columns):
    array = np.random.default_rng(0).normal(100, 20, (8, 30)).astype("f4")
    fits.CompImageHDU(array, compression_type=algorithm).writeto("in.fits")
    whole = Path("in.fits").read_bytes()
    for name in columns:
        whole = whole.replace(f"'{name}".encode(), f"'X{name[1:]}".encode())
    Path("in.fits").write_bytes(whole)
    assert columns[0] in refused("in.fits", "out.npy")
