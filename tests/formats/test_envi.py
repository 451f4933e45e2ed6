import gzip
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from spectral.io import envi

import tpose
from tests.formats.volumes import indices, numbered, random_options
from tests.support import assert_same, contents, random_array

ORDERS = {"bsq": "band,line,sample", "bil": "line,band,sample", "bip": "line,sample,band"}
CUBE = random_array((6, 7, 5), "i2")  # line, sample, band, as spectral shows every image
FIELDS = {
    "description": "two lines,\nwith a comma",
    "wavelength": [400.5, 500, 600, 700, 800],
    "band names": ["a b", "2", "c", "d", "e"],
    "smoothing": [1, 2, 3, 4, 5],
    "default bands": [5, 3, 1],
    "data ignore value": -9999,
    "map info": ["UTM", 1.5, 2, 353000, 3813000, 15, 20, 11, "North", "WGS-84"],
}


def save(path="in.hdr", array=CUBE, fields=FIELDS, **options):
    envi.save_image(path, array, metadata=dict(fields), **options)


def load(path):
    image = envi.open(path)
    return np.array(image.open_memmap(interleave="bip")), image.metadata


@pytest.mark.parametrize(("old", "new"), list(itertools.product(ORDERS, repeat=2)))
def test_the_interleave_follows_the_order_of_the_names(command, old, new):
    save(interleave=old, byteorder=1)
    assert not command("in.hdr", "out.hdr", "-a", ORDERS[new], "--verify").err
    (values, fields), (_, before) = load("out.hdr"), load("in.hdr")
    assert_same(values, CUBE.astype(">i2"))
    assert fields.pop("wavelength") == [str(float(n)) for n in before.pop("wavelength")]
    assert fields == {**before, "interleave": new}


@pytest.mark.parametrize("between", [None, "a.zarr", "a.h5", "a.nc"])
def test_lists_follow_the_bands_through_any_format(command, between):
    save()
    if between:
        command("in.hdr", between, "-a", "band,line,sample")
    order = "y,band,x" if between else ORDERS["bil"]
    command(between or "in.hdr", "out.hdr", "--slice", "band=::-2", "-a", order)
    values, fields = load("out.hdr")
    assert_same(values, CUBE[..., ::-2])
    assert fields["wavelength"] == ["800.0", "600.0", "400.5"]
    assert (fields["band names"], fields["smoothing"]) == (["e", "c", "a b"], ["5", "3", "1"])
    assert (fields["default bands"], fields["data ignore value"]) == (["1", "2", "3"], "-9999")
    assert fields["map info"] == list(map(str, FIELDS["map info"]))


def centres(fields, index):
    """The map coordinates of pixels (line, sample, band), by ENVI's definition of `map info`."""
    x, y, east, north, width, height = map(float, fields["map info"][1:7])
    return east + (index[:, 1] + 1.5 - x) * width, north - (index[:, 0] + 1.5 - y) * height


def test_a_pixel_keeps_its_place_on_the_map_or_a_warning_says_otherwise(command):
    save(array=numbered(CUBE.shape), interleave="bip")
    rng, kept = random.Random(3), 0
    for _ in range(40):
        options = random_options(rng, CUBE.shape)
        result = command("in.hdr", "out.hdr", "-f", *options)
        values, fields = load("out.hdr")
        old, new = indices(values, CUBE.shape)
        wavelengths = np.array(fields["wavelength"], float)
        assert np.array_equal(wavelengths[new[:, 2]], np.array(FIELDS["wavelength"])[old[:, 2]])
        assert ("map info" in fields) != ("the place on the map" in result.err)
        if "map info" in fields:
            kept += 1
            assert np.allclose(centres(fields, new), centres(FIELDS, old), rtol=0, atol=1e-6)
    assert 3 < kept < 37


@pytest.mark.parametrize("between", ["a.zarr", "a.h5", "a.ome.zarr"])
def test_the_map_keeps_its_geometry_in_other_formats(command, between):
    save(interleave="bsq")
    assert not command("in.hdr", between, "--spacing", "line=10m", "--slice", "sample=2:").err
    command(between, "out.hdr", "--range", "x=353045..", "-a", "1,2,0")
    values, fields = load("out.hdr")
    assert_same(values, CUBE[:, 3:])
    assert list(map(float, fields["map info"][1:7])) == [1, 1, 353037.5, 3813015, 15, 10]
    with tpose.open(f"{between}:{0 if 'ome' in between else 'data'}") as view:
        assert float(view.attrs["map info"][6]) == 10


def test_one_band_and_joined_bands(command):
    save()
    command("in.hdr", "one.hdr", "--slice", "band=1", "--verify")
    command("--concat", "band", "-o", "both.hdr", "in.hdr", "one.hdr", "-a", ORDERS["bip"])
    values, fields = load("both.hdr")
    assert_same(values, CUBE[..., [0, 1, 2, 3, 4, 1]])
    assert fields["band names"] == [*FIELDS["band names"], "2"]


def test_other_formats_give_their_bands_sizes_and_packing(command):
    attrs = {"scale_factor": 0.5, "bands": 9, "note": "x}\nbands = 1", "a=b": 1, "units": "K"}
    xr.Dataset({"t": (("y", "x", "time"), CUBE, attrs)}).to_netcdf("in.nc")
    lost = command("in.nc", "out.hdr", "-a", "y,time,x", "--spacing", "y=2m,x=3m").err
    values, fields = load("out.hdr")
    assert_same(values, CUBE)
    assert (fields["interleave"], fields["units"]) == ("bil", "K")
    assert fields["data gain values"] == ["0.5"] * 5
    assert fields["pixel size"] == ["3.0", "2.0", "units=Meters"]
    assert "bands, note, a=b" in lost
    np.save("in.npy", CUBE)
    assert "no axis is named band" in command("in.npy", "bare.hdr", "-a", "...").err


@pytest.mark.parametrize(
    ("header", "data"),
    [("a.hdr", "a"), ("a.img.hdr", "a.img"), ("A.HDR", "a.BIL"), ("a.v1.hdr", "a.v1.cube")],
)
def test_either_file_names_the_pair(command, header, data):
    save(interleave="bip")
    text = Path("in.hdr").read_bytes().replace(b"\n", b"\r\n").replace(b"= bip", b"= BIP ")
    Path(header).write_bytes(b"\xef\xbb\xbf" + text.replace(b"samples", b"; a = {\r\nSamples"))
    os.rename("in.img", data)
    Path("a.sta").write_bytes(b"statistics")
    for name in (header, data):
        command(name, "out.npy", "-f", "-a", "...")
        assert_same(np.load("out.npy"), CUBE)
    if not data.endswith("cube"):
        command(header, header, "-f", "-a", ORDERS["bsq"])
        assert Path(data).read_bytes() == CUBE.transpose(2, 0, 1).tobytes()


def test_a_gzipped_data_file(command):
    save(interleave="bip")
    Path("in.img").write_bytes(gzip.compress(Path("in.img").read_bytes()))
    Path("in.hdr").write_text(Path("in.hdr").read_text() + "file compression = 1\n")
    command("in.hdr", "out.hdr", "-a", ORDERS["bsq"], "--verify")
    assert_same(load("out.hdr")[0], CUBE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lines = 6", "lines = 7", "truncated"),
        ("lines = 6", "lines = -6", "not a count"),
        ("lines = 6", "", "no field lines"),
        ("data type = 2", "data type = 7", "data type 7"),
        ("interleave = bip", "interleave = x", "not bsq"),
        ("ENVI Standard", "TIFF", "not bare values"),
        ("}", "", "closing brace"),
        ("with a comma}", "", "closing brace"),
        ("lines = 6", "lines = 6\nlines = 3", "both 6 and 3"),
        ("interleave = bip", "", "no interleave"),
        ("byte order = 0", "", "no byte order"),
    ],
)
def test_a_damaged_header_is_refused(refused, old, new, words):
    save(interleave="bip")
    Path("in.hdr").write_text(Path("in.hdr").read_text().replace(old, new))
    assert words in refused("in.hdr", "out.npy")


def test_a_header_that_is_cut_anywhere_gives_the_right_values_or_none():
    layout = "samples = 7\nlines = 6\nbands = 5\ninterleave = bip\nbyte order = 1\n"
    Path("in.img").write_bytes(bytes(128) + CUBE.astype(">u2").tobytes())
    for rest in ("data type = 12\nheader offset = 128", "header offset = 128\ndata type = 12"):
        header = f"ENVI\n{layout}{rest}"
        for length in range(5, len(header)):
            Path("in.hdr").write_text(header[:length])
            with pytest.raises(tpose.TposeError):
                tpose.convert("in.hdr", "out.npy", "...")
        Path("in.hdr").write_text(header)
        with tpose.open("in.hdr") as view:
            assert_same(np.asarray(view), CUBE.astype(">u2"))


def test_gdal_reads_past_long_fields(command):
    rasterio = pytest.importorskip("rasterio")
    names = [f"Reflectance of band {n} at {380 + 5 * n} nanometers" for n in range(425)]
    fields = {"band names": names, "note": "x" * 10_000, "map info": FIELDS["map info"]}
    save(array=np.zeros((2, 3, 425), "u1"), fields=fields)
    assert "note" in command("in.hdr", "out.hdr", "-a", ORDERS["bsq"]).err
    assert load("out.hdr")[1]["band names"] == names
    with rasterio.open("out.img") as image:
        assert (list(image.descriptions), image.res) == (names, (15, 20))


def test_only_one_data_file_of_its_own_folder_counts(refused):
    save()
    Path("in.dat").write_bytes(Path("in.img").read_bytes())
    assert "Name the data file" in refused("in.hdr", "out.npy", status=2)
    os.mkdir("inner")
    Path("inner/in.hdr").write_text(Path("in.hdr").read_text() + "data file = ../in.img\n")
    assert "no data file" in refused("inner/in.hdr", "out.npy")


def test_neither_file_is_lost_to_a_target(refused):
    save()
    order = ("-a", ORDERS["bsq"])
    assert "holds the source" in refused("in.hdr", "in.img", "-f", "--format", "raw", *order)
    assert "holds the source" in refused("in.img", "in.hdr", "-f", "--slice", "band=:2")
    Path("out.img").write_bytes(b"mine")
    assert "out.img already exists" in refused("in.hdr", "out.hdr", *order)
    os.rename("out.img", "out.dat")
    assert "would take out.dat" in refused("in.hdr", "out.hdr", "-f", *order)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_header_never_describes_other_data(monkeypatch, renames, killed):
    save()
    save("out.hdr", older := random_array((2, 3, 4), "f4"), {})
    rename, count, at_the_kill = os.rename, itertools.count(), {}

    def failing(*paths):
        if next(count) == renames:
            at_the_kill.update(contents())
            raise OSError(5, "Input/output error")
        rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(tpose.TposeError):
        patch.setattr(os, "rename", failing)
        tpose.convert("in.hdr", "out.hdr", ORDERS["bsq"], overwrite=True)
    if killed:
        for path in contents():
            os.remove(path)
        for path, data in at_the_kill.items():
            Path(path).write_bytes(data)
    assert os.path.exists("out.hdr") == (renames == 0 or (renames == 1 and not killed))
    with pytest.raises(FileExistsError):  # a later run first puts the pair in order
        tpose.convert("in.hdr", "out.hdr", ORDERS["bsq"])
    assert_same(load("out.hdr")[0], CUBE if renames == 2 else older)
    assert sorted(os.listdir()) == ["in.hdr", "in.img", "out.hdr", "out.img"]


def test_a_tree_keeps_each_pair_together(command):
    os.mkdir("tree")
    save("tree/a.hdr", ext=".dat")
    np.save("tree/b.npy", np.eye(2, 3))
    command("-r", "tree", "turned", "-a", ORDERS["bsq"])
    assert sorted(os.listdir("turned")) == ["a.dat", "a.hdr", "b.npy"]
    assert load("turned/a.hdr")[1]["interleave"] == "bsq"
    command("-r", "tree", "copied", "-a", "1,0")
    assert sorted(os.listdir("copied")) == ["a.dat", "a.hdr", "b.npy"]


@pytest.mark.parametrize("target", ["out.hdr", "out.tif", "out.nc"])
@pytest.mark.parametrize("source", ["in.hdr", "in.tif", "in.nc"])
def test_the_widths_of_bands_end_in_a_bin(source, target):
    """Two bands of 10 nm side by side are not 10 nm wide."""
    fields = {"wavelength": [400, 410, 420, 430], "fwhm": [10] * 4, "wavelength units": "nm"}
    fields["map info"] = ["UTM", 1, 1, 500000, 4000000, 30, 30, 33, "North", "WGS-84"]
    envi.save_image("in.hdr", np.ones((2, 3, 4), "f4"), metadata=fields, interleave="bsq")
    if source != "in.hdr":
        tpose.convert("in.hdr", source, "...")
    axis = "S" if source == "in.tif" else "band"
    warnings = tpose.convert(source, target, "...", bin={axis: 2}).warnings
    assert any("fwhm" in text for text in warnings)
    assert b"fwhm" not in Path(target).read_bytes()
    if target != "out.hdr":
        tpose.convert(target, "out.hdr", "...")
    assert envi.open("out.hdr").bands.centers == [405, 425]
