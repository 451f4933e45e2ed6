"""Maps in GeoTIFF, ENVI, netCDF and Zarr, as GDAL, rioxarray and spectral read them."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401
import tifffile
import xarray as xr
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine, RPCTransformer
from spectral.io import envi

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::PendingDeprecationWarning"
)

CUBE = np.arange(3 * 6 * 7, dtype="i2").reshape(3, 6, 7)  # each value tells where it came from
NORTH_UP = Affine(30, 0, 500_000, 0, -20, 4_000_000)
ROTATED = Affine.translation(500_000, 4e6) * Affine.rotation(30) * Affine.scale(2, -2)
SCALES, NAMES = (0.5, 2.0, 4.0), ("blue", "a & <b>", "red")


def scene(path, transform=NORTH_UP, crs="EPSG:32633", values=CUBE, tags=None, **more):
    driver = {"driver": "ENVI"} if path.endswith("img") else {"interleave": "band"}
    count, height, width = values.shape
    with rasterio.open(
        path, "w", count=count, height=height, width=width, dtype=values.dtype, crs=crs,
        transform=transform, nodata=-9, **driver, **more,
    ) as file:  # fmt: skip
        file.write(values)
        file.update_tags(**tags or {})
        file.scales, file.offsets, file.descriptions = SCALES[:count], (1,) * count, NAMES[:count]
    Path(f"{path}.aux.xml").unlink(missing_ok=True)
    return path


def other_warnings(done):
    """All but the one that a scene's scales differ by band, which CF has no spelling for."""
    return [line for line in done.err.splitlines() if "differs by band" not in line]


def places(path):
    """The map coordinates of each value, and the CRS."""
    if path.endswith((".nc", ".zarr")):
        with xr.open_dataset(path, mask_and_scale=False) as file:
            data = file["data"].load()
        assert data.attrs["_FillValue"] == -9
        if "x" in data.coords:
            x, y = (data[name].broadcast_like(data).transpose(*data.dims).values for name in "xy")
            return dict(
                zip(data.values.flat, zip(x.flat, y.flat, strict=True), strict=True)
            ), data.rio.crs
        values, transform, crs = (
            data.transpose(..., "y", "x").values,
            data.rio.transform(),
            data.rio.crs,
        )
    else:
        with rasterio.open(path) as file:
            values, transform, crs = file.read(), file.transform, file.crs
            bands = values[:, 0, 0] // CUBE[0].size
            assert file.scales == tuple(SCALES[n] for n in bands) and file.nodata == -9
            assert file.descriptions == tuple(NAMES[n] for n in bands)
    if transform.is_identity:
        return None, None
    return {v: transform * (c + 0.5, r + 0.5) for (_, r, c), v in np.ndenumerate(values)}, crs


def assert_in_place(target, source):
    (after, crs), (before, expected) = places(target), places(source)
    assert crs == expected
    np.testing.assert_allclose(list(after.values()), [before[v] for v in after], rtol=0, atol=1e-6)


@pytest.mark.parametrize("target", ["out.tif", "out.img", "out.nc", "out.zarr"])
@pytest.mark.parametrize("source", ["in.tif", "in.img"])
@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED], ids=["north up", "rotated"])
def test_each_value_keeps_its_place_or_the_loss_is_named(command, transform, source, target):
    scene(source, transform)
    rng, name = random.Random(f"{source}{target}"), target.replace("img", "hdr")
    for number in range(5):
        cuts = [rng.choice([":", "1:", "::2", "::-1", "4:0:-2"]) for _ in range(3)]
        order = rng.choice(["0,1,2", "1,2,0", "0,2,1"])
        cuts, order = (cuts, order) if number else (["1:", "2:", "3:"], "0,1,2")
        done = command(source, name, "-f", "--slice", ",".join(cuts), "--axes", order)
        if "the place on the map" in done.err:
            assert number and target == "out.img" and (transform is ROTATED or order == "0,2,1")
            assert places(target) == (None, None)
        else:
            assert not other_warnings(done)
            assert_in_place(target, source)


@pytest.mark.parametrize("between", ["a.nc", "a.zarr", "a.h5", "a.hdr"])
@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED], ids=["north up", "rotated"])
def test_a_scene_comes_back(command, transform, between):
    assert not other_warnings(
        command(scene("in.tif", transform), between, "--axes", "...", "--verify")
    )
    assert not command(between, "out.tif", "--slice", ":,1:,2:", "--verify").err
    assert_in_place("out.tif", "in.tif")


@pytest.mark.parametrize("target", ["out.nc", "out.zarr", "out.nc:ndvi", "out.zarr:ndvi"])
def test_gdal_reads_the_map_of_netcdf_and_zarr(command, target):
    command(scene("in.tif", values=CUBE[:1]), target, "--axes", "...")
    path, _, name = target.partition(":")
    opened = f'ZARR:"{path}":/{name or "data"}' if "zarr" in path else path
    if "zarr" in path:  # this GDAL reads no chunk of Zarr 3's default codec
        command("in.tif", target.replace("out", "two"), "--axes", "...", "--zarr-format", "2")
        opened = opened.replace("out", "two")
    with rasterio.open(opened) as file:
        assert (file.transform, file.crs.to_epsg(), file.nodata) == (NORTH_UP, 32633, -9)
        assert np.array_equal(file.read(), CUBE[:1])


@pytest.mark.parametrize(
    "crs",
    [
        "EPSG:4326",
        "EPSG:2263",
        "EPSG:3413",
        "+proj=sinu +R=6371007.181",
        "+proj=aea +lat_0=22 +lon_0=-96 +lat_1=29.5 +lat_2=45.5 +datum=WGS84",
        "+proj=lcc +lat_0=40 +lon_0=9 +lat_1=30 +lat_2=60 +x_0=1000 +datum=WGS84 +units=us-ft",
        "+proj=stere +lat_0=-90 +lat_ts=-70 +lon_0=12 +datum=WGS84",
        "+proj=tmerc +lon_0=11 +k=0.9 +x_0=200 +ellps=intl",
    ],
)
def test_a_crs_crosses_all_formats(command, crs):
    scene("in.tif", Affine(0.5, 0, 10, 0, -0.25, 50), crs)
    for source, target in [("in.tif", "a.hdr"), ("a.hdr", "a.nc"), ("a.nc", "out.tif")]:
        assert not other_warnings(command(source, target, "--axes", "..."))
    for path in ("a.img", "a.nc", "out.tif"):
        assert places(path)[1].to_dict() == CRS.from_user_input(crs).to_dict()


@pytest.mark.parametrize("source", ["in.nc", "in.nc:tas"])
@pytest.mark.parametrize("target", ["out.tif", "out.hdr"])
def test_a_regular_grid_of_cf_becomes_a_raster(command, source, target):
    lat = ("lat", np.float32(40 + 0.1 * np.arange(6)), {"units": "degrees_north"})
    lon = ("lon", 10 + 0.5 * np.arange(7), {"units": "degrees_east"})
    attrs = {"scale_factor": 0.5, "_FillValue": np.int16(-9), "units": "K"}
    xr.Dataset({"tas": (("time", "lat", "lon"), CUBE, attrs)}, {"lat": lat, "lon": lon}).to_netcdf(
        "in.nc"
    )
    command(source, target, "--flip", "lat", "--range", "lon=11..")
    with rasterio.open(target.replace("hdr", "img")) as file:
        assert file.transform.almost_equals(Affine(0.5, 0, 10.75, 0, -0.1, 40.55), 1e-9)
        assert (file.crs.is_geographic, file.nodata, file.scales) == (True, -9, (0.5,) * 3)
        assert np.array_equal(file.read(), CUBE[:, ::-1, 2:])


def test_coordinates_count_and_not_the_tags_that_xarray_has_left_stale(command):
    command(scene("in.tif"), "a.nc", "--axes", "...")
    data = xr.load_dataset("a.nc", mask_and_scale=False)
    data.isel(x=slice(2, None)).to_netcdf("even.nc")
    data.isel(x=[0, 1, 4]).to_netcdf("uneven.nc")
    command("even.nc", "out.tif", "--axes", "...")
    assert_in_place("out.tif", "in.tif")
    assert "left out: x" in command("uneven.nc", "out.tif", "-f", "--axes", "...").err
    assert places("out.tif") == (None, None)


@pytest.mark.parametrize("source", ["in.tif", "in.img"])
def test_a_range_of_map_coordinates(command, refused, source):
    command(scene(source), "out.npy", "--range", "x=500040..500110", "--range", "y=..3999960")
    assert np.array_equal(np.load("out.npy"), CUBE[:, 2:, 1:4])
    assert "rotated" in refused(scene(source, ROTATED), "no.npy", "--range", "x=0..", status=2)


@pytest.mark.parametrize("between", ["a.hdr", "a.tif", "a.nc", "a.zarr"])
def test_wavelengths_cross_formats_and_take_a_range(command, between):
    fields = {"wavelength": [400, 500.5, 900], "wavelength units": "Nanometers"}
    fields["map info"] = ["UTM", 1, 1, 5e5, 4e6, 2, 2, 33, "North", "WGS-84"]
    envi.save_image("in.hdr", CUBE.transpose(1, 2, 0), metadata=fields)
    assert not command("in.hdr", between, "--axes", "...").err
    assert not command(between, "out.hdr", "--range", "wavelength=450..").err
    bands = envi.open("out.hdr").bands
    assert (bands.centers, bands.band_unit) == ([500.5, 900], "Nanometers")
    if between in ("a.nc", "a.zarr"):
        assert xr.load_dataset(between)["data"].wavelength.values.tolist() == [400, 500.5, 900]


@pytest.mark.parametrize("suffix", ["tif", "hdr", "nc"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_pieces_join_into_the_scene(command, suffix, axis):
    scene("in.tif")
    for name, cut in (("a", ":2"), ("b", "2:")):
        command("in.tif", f"{name}.{suffix}", "--slice", f"{axis}={cut}")
    command("--concat", axis, "-o", "out.tif", f"a.{suffix}", f"b.{suffix}", "--axes", "...")
    assert len(places("out.tif")[0]) == CUBE.size
    assert_in_place("out.tif", "in.tif")


@pytest.mark.parametrize("source", ["in.tif", "in.img"])
def test_unpacked_bands_have_no_scale_left(command, source):
    command(scene(source), "out.tif", "--unpack", "float32", "--axes", "...")
    with rasterio.open("out.tif") as file:
        assert (file.scales, file.offsets) == ((1,) * 3, (0,) * 3)
        assert np.array_equal(file.read(), CUBE * np.reshape(SCALES, (3, 1, 1)) + 1)


def test_pixels_that_are_points_stay_points(command):
    command(scene("in.tif", tags={"AREA_OR_POINT": "Point"}), "out.tif", "--slice", ":,::2,::-3")
    assert_in_place("out.tif", "in.tif")
    with rasterio.open("out.tif") as file:
        assert file.tags()["AREA_OR_POINT"] == "Point"


def test_a_cut_of_a_map_needs_no_pyproj():
    scene("in.tif"), scene("in.img")
    code = "import sys, tpose\nfor a, b in [('in.tif', 'b.tif'), ('in.hdr', 'b.hdr')]:\n"
    code += "  tpose.plan(a, b, slice=':,1:')\nassert 'pyproj' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_statistics_follow_their_bands_and_go_with_any_pixel(command):
    with rasterio.open(scene("in.tif"), "r+") as file:
        file.update_tags(3, STATISTICS_MEAN="5", sensor="c")
        file.update_tags(owner="us")
    for cut, band, tags in [("::-1", 1, {"STATISTICS_MEAN": "5"}), ("1:,1:", 2, {})]:
        command("in.tif", "out.tif", "-f", "--slice", cut)
        with rasterio.open("out.tif") as file:
            assert (file.tags(band), file.tags()["owner"]) == ({"sensor": "c", **tags}, "us")


@pytest.mark.parametrize("order", ["0,1,2", "0,2,1"])
def test_control_points_and_rpcs_stay_on_their_pixels(command, order):
    def terms(*first):
        return [*first, *[0] * (20 - len(first))]

    rpcs = RPC(
        0, 1, 50, 1, terms(1), terms(0, 0.1, -1), 3, 4, 10, 1, terms(1), terms(0, 1, 0.2), 3, 5
    )
    points = [GroundControlPoint(r + 0.5, c + 0.5, CUBE[0, r, c], 1) for r, c in [(1, 2), (5, 4)]]
    scene("in.tif", None, gcps=points, rpcs=rpcs)
    assert not command("in.tif", "out.tif", "--slice", ":,::-2,2:", "--axes", order).err
    with rasterio.open("out.tif") as file, RPCTransformer(rpcs) as before:
        values = file.read(1)
        for point in file.gcps[0]:
            assert values[int(point.row), int(point.col)] == point.x and point.row % 1 == 0.5
        with RPCTransformer(file.rpcs) as after:
            row, column = after.rowcol(*before.xy(3, 4), op=float)
        assert values[int(row), int(column)] == CUBE[0, 3, 4]
        assert np.allclose([row % 1, column % 1], 0.5, atol=0.1)


def test_a_mask_follows_its_picture(command):
    valid = CUBE[0] % 3 > 0
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(scene("in.tif"), "r+") as file:
        file.write_mask(valid)
    assert not command("in.tif", "out.tif", "--slice", ":,1:,::-1", "--axes", "2,1,0").err
    with rasterio.open("out.tif") as file:
        assert np.array_equal(file.read_masks(1) > 0, valid[1:, ::-1].T)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photograph_is_shown_the_same_way_up(command, orientation):
    from PIL import Image, ImageOps

    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite("in.tif", CUBE[0].astype("u1"), extratags=tags, metadata=None)
    assert not command("in.tif", "out.tif", "--slice", "::-1", "--axes", "1,0").err

    def shown(path):
        picture = Image.fromarray(tifffile.imread(path))
        with tifffile.TiffFile(path) as file:
            picture.getexif()[274] = int(file.pages[0].tags.valueof(274, 1))
        return np.array(ImageOps.exif_transpose(picture))

    assert np.array_equal(shown("out.tif"), shown("in.tif"))


@pytest.mark.parametrize(
    ("cut", "photometric", "extra"), [(":", 2, (0, 2)), (":3", 2, ()), ("2:", 1, (0, 2))]
)
def test_extra_samples_follow_a_cut(command, cut, photometric, extra):
    values = np.zeros((6, 7, 5), "u1")
    tifffile.imwrite("in.tif", values, photometric="rgb", extrasamples=(0, 2), metadata=None)
    said = command("in.tif", "out.tif", "--slice", f"1:,:,{cut}").err
    assert "the colours of the samples" in said if photometric == 1 else not said
    with tifffile.TiffFile("out.tif") as file:
        assert (file.pages[0].photometric, file.pages[0].extrasamples) == (photometric, extra)


def test_a_palette_of_four_bits_is_kept(command):
    colours = {n: (n * 10, 5, 200, 255) for n in range(16)}
    with rasterio.open("in.tif", "w", width=4, height=4, count=1, dtype="uint8", nbits=4) as file:
        file.write(np.arange(16, dtype="u1").reshape(1, 4, 4))
        file.write_colormap(1, colours)
    command("in.tif", "out.tif", "--axes", "1,0")
    with rasterio.open("out.tif") as file:
        assert colours.items() <= file.colormap(1).items()


def test_envi_lists_with_comments_or_gaps_and_points(command):
    envi.save_image("in.hdr", CUBE.transpose(1, 2, 0), interleave="bsq")
    with open("in.hdr", "a") as header:
        header.write("wavelength = {1, 2,\n; the next detector\n3}\nband names = {a, b}\n")
        header.write("geo points = {3.5, 2.5, 50, 10}\nx start = 11\n")
    assert "band names" in command("in.hdr", "out.hdr", "--slice", "1:,::-1,2:").err
    fields = envi.read_envi_header("out.hdr")
    assert (fields["wavelength"], fields["x start"]) == (["2", "3"], "13")
    assert "band names" not in fields
    assert list(map(float, fields["geo points"])) == [1.5, 5.5, 50, 10]


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED], ids=["north up", "rotated"])
def test_a_join_of_netcdf_files_keeps_the_geotransform(command, transform):
    grid = {"GeoTransform": " ".join(map(str, transform.to_gdal()))}
    data = (("t", "y", "x"), CUBE, {"grid_mapping": "crs"})
    xr.Dataset({"v": data, "crs": ((), 0, grid)}).to_netcdf("in.nc")
    assert not command("--concat", "t", "-o", "out.nc", "in.nc", "in.nc", "--slice", "y=1:").err
    found = xr.load_dataset("out.nc").crs.GeoTransform.split()
    assert Affine.from_gdal(*map(float, found)).almost_equals(transform * Affine.translation(0, 1))


def test_a_mosaic_keeps_its_tags_and_the_scales_of_its_bands(command):
    scene("in.tif", tags={"AREA_OR_POINT": "Point"})
    for name, cut in (("a.tif", "X=:2"), ("b.tif", "X=2:")):
        command("in.tif", name, "--slice", cut)
    assert not other_warnings(command("--concat", "X", "--sort", "-o", "both.nc", "b.tif", "a.tif"))
    command("both.nc", "out.tif")
    assert_in_place("out.tif", "in.tif")
    with rasterio.open("out.tif") as file:
        assert file.tags()["AREA_OR_POINT"] == "Point"


def test_bands_between_the_lines_move_out_of_the_page(command):
    command(scene("in.img"), "bil.hdr", "--axes", "line,band,sample")
    assert not command("bil.hdr", "out.tif").err
    assert_in_place("out.tif", "in.img")


def test_the_dots_per_inch_of_a_map_are_named_as_left_out(command):
    tags = {"TIFFTAG_XRESOLUTION": 300, "TIFFTAG_YRESOLUTION": 300, "TIFFTAG_RESOLUTIONUNIT": 2}
    assert "XResolution" in command(scene("in.tif", tags=tags), "out.tif", "--axes", "...").err
    assert_in_place("out.tif", "in.tif")


@pytest.mark.parametrize(
    ("field", "values"),
    [("band", ["B02", "B04", "B8A"]), ("band", [2, 3, 4]), ("time", [2000, 2005, 2010])],
)
def test_scenes_that_are_stacked_by_a_field_become_bands(command, field, values):
    for value, band in zip(values, CUBE, strict=True):
        scene(f"in_{value}.tif", values=band[None])
    command("--stack", "-o", "out.tif", f"in_{{{field}}}.tif")
    with rasterio.open("out.tif") as file:
        assert file.read().tolist() == CUBE.tolist()
        assert (file.transform, file.crs, file.nodata) == (NORTH_UP, "EPSG:32633", -9)
