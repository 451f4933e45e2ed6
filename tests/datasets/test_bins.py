"""Jobs that bin, against xarray's `coarsen` and the reader of each format."""

import gzip
import os
import shlex

import mrcfile
import netCDF4
import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr

import tpose
from tests.arrays.test_binned import downsampled, either_road, sample  # noqa: F401
from tests.support import assert_same

VOLUME = sample((6, 10, 40), "u2")


def weather(days=range(7)):
    rng, days = np.random.default_rng(days[0]), np.array(days)
    tas = rng.integers(250, 300, (len(days), 4, 40)).astype("f4")
    tas[rng.random(tas.shape) < 0.3] = np.nan
    lat = np.array([30.0, 20, 10, 0])
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), tas, {"units": "K", "cell_methods": "area: mean"}),
            "lat_bnds": (("lat", "nv"), np.stack([lat + 5, lat - 5], 1)),
        },
        {
            "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "lat": ("lat", lat, {"bounds": "lat_bnds"}),
            "lon": np.arange(40),
        },
    )


@pytest.mark.parametrize("method", ["mean", "max", "min"])
@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_a_dataset_is_coarsened(command, either_road, method, target):  # noqa: F811
    weather().to_netcdf("in.nc", encoding={"tas": {"_FillValue": -999.0}})
    result = command("in.nc", target, "--bin=time=2,lat=2,lon=2", f"--reduce={method}", "--verify")
    bins = weather().drop_vars("lat_bnds").coarsen(time=2, lat=2, lon=2, boundary="pad")
    with xr.open_dataset(target, **{"consolidated": False} if "zarr" in target else {}) as found:
        xr.testing.assert_allclose(found.tas, getattr(bins, method)().tas)
        assert found.lat_bnds.values.tolist() == [[35, 15], [15, -5]]
        assert found.tas.cell_methods.startswith(f"area: mean time: lat: lon: {method}")
    assert "warning" not in result.err


def test_a_whole_axis_leaves_a_scalar_coordinate(command):
    weather().to_netcdf("in.nc")
    result = command("in.nc", "out.nc", "--bin", "lat=-1", "--axes", "lon,time", "-v", "--verify")
    with xr.open_dataset("out.nc") as found:
        np.testing.assert_allclose(found.tas, weather().tas.mean("lat").T, rtol=1e-6)
        assert (found.tas.lat.item(), found.lat_bnds.values.tolist()) == (15, [35, -5])
    assert "binned to the mean" in result.err


def test_flipped_cells_have_their_outer_bounds(command):
    weather().to_netcdf("in.nc")
    command("in.nc", "out.nc", "--flip", "lat", "--bin", "lat=3", "--verify")
    with xr.open_dataset("out.nc") as found:
        assert found.lat.values.tolist() == [10, 30]
        assert found.lat_bnds.values.tolist() == [[-5, 25], [25, 35]]


def counts(values, **attrs):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", len(values))
        variable = file.createVariable("n", "i2", ("x",), fill_value=attrs.pop("fill", None))
        variable[:] = values
        variable.setncatts(attrs)


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [
        ("--reduce sum", "i8", [4, None, 7, 4]),
        ("--reduce sum --dtype int16", "i2", [4, None, 7, 4]),
        ("--reduce mean", "i2", [3, None, 7, 3]),  # 2 would read as missing
        ("--reduce mode", "i2", [1, None, 7, 0]),
    ],
)
def test_missing_integers_take_no_part(command, either_road, options, dtype, expected):  # noqa: F811
    counts([1, 3, 2, 2, 2, 7, 4, 0] * 8, fill=2, valid_max=np.int16(7))
    command("in.nc", "out.nc", "--bin", "x=2", "--verify", *options.split())
    with netCDF4.Dataset("out.nc") as file:
        assert (file["n"].dtype, file["n"][:].tolist()) == (dtype, expected * 8)
        assert ("valid_max" in file["n"].ncattrs()) == ("sum" not in options)


def test_classes_take_their_mode(command):
    counts([1, 9, 9, 1, 1, 9], flag_values=np.int16([1, 9]), flag_meanings="sea ice")
    assert "mode" in command("in.nc", "out.nc", "--bin", "x=3", "-v").err
    with netCDF4.Dataset("out.nc") as file:
        assert file["n"][:].tolist() == [9, 1]


def test_packed_items_are_reduced_as_their_values(command, refused):
    counts([1, 3], scale_factor=-2.0)
    assert "--unpack" in refused("in.nc", "out.nc", "--bin", "x=2", "--reduce", "sum")
    command("in.nc", "out.nc", "--bin", "x=2", "--reduce", "max")
    with netCDF4.Dataset("out.nc") as file:
        assert file["n"][:].tolist() == [-2]


def test_text_is_left_out_or_refused(command, refused):
    stations = xr.Dataset({"t": ("s", [1.0, 3])}, {"name": ("s", ["Oslo", "Bern"])})
    stations.to_netcdf("in.nc")
    assert "cannot be binned: name" in command("in.nc", "out.nc", "--bin", "s=2").err
    with xr.open_dataset("out.nc") as found:
        assert (list(found.variables), found.t.item()) == (["t"], 2)
    stations.reset_coords().to_netcdf("data.nc")
    assert "--exclude 'name'" in refused("data.nc", "b.nc", "--bin", "s=2")
    command("data.nc", "b.nc", "--bin", "s=2", "--exclude", "name")


def test_a_tomogram_keeps_its_place(command):
    with mrcfile.new("in.rec", VOLUME) as file:
        file.voxel_size, file.header.origin = 2.0, (10, 20, 30)
    command("in.rec", "out.rec", "--bin", "z=2,y=2,x=4", "--verify")
    with mrcfile.open("out.rec") as file:
        assert_same(np.array(file.data), downsampled(VOLUME, (2, 2, 4)))
        assert file.voxel_size.tolist() == (8, 4, 4)
        assert file.header.origin.tolist() == (13, 21, 31)


def test_a_compressed_scan_keeps_its_place(command):
    affine = np.array([[0, 2.0, 0, 5], [-1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(VOLUME, affine), "in.nii.gz")
    command("in.nii.gz", "out.nii", "--bin", "0=2,2=4")
    found, bins = nibabel.load("out.nii"), np.diag([2.0, 1, 4, 1])
    bins[:3, 3] = 0.5, 0, 1.5
    np.testing.assert_array_equal(found.dataobj, downsampled(VOLUME, (2, 1, 4)))
    np.testing.assert_allclose(found.affine, affine @ bins)


def test_an_image_is_summed_along_a_whole_axis(command):
    np.save("in.npy", VOLUME)
    command("in.npy", "a.ome.zarr", "--axes", "ZYX:ZYX")
    command("a.ome.zarr", "b.ome.zarr", "--bin", "z=-1", "--reduce", "sum", "--verify")
    assert_same(zarr.open_array("b.ome.zarr/0")[...], VOLUME.sum(0, dtype="u8"))


@pytest.mark.parametrize("method", ["sum", "max"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_sum_outgrows_the_display_range(command, method, channels):
    ranges = {"min": 1.0, "max": 9.0} | ({"Ranges": (1.0, 9.0, 2.0, 8.0)} if channels > 1 else {})
    stack = np.ones((3, channels, 4, 5), "f4")
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZCYX", **ranges})
    options = ("--bin", "Z=3", "--reduce", method)
    assert ("display range" in command("in.tif", "out.tif", *options).err) == (method == "sum")
    with tifffile.TiffFile("out.tif") as file:
        kept = {key: value for key, value in file.imagej_metadata.items() if key in ranges}
    assert kept == ({} if method == "sum" else ranges)

    command("in.tif", "a.ome.zarr", "--axes", "C,Z,Y,X" if channels > 1 else "...")
    command("a.ome.zarr", "b.ome.zarr", *options)
    window = zarr.open_group("b.ome.zarr").attrs["ome"]["omero"]["channels"][0]["window"]
    assert (window["start"], window["end"]) == ((3, 27) if method == "sum" else (1, 9))


def test_a_stack_is_projected(command):
    tifffile.imwrite("in.tif", VOLUME, imagej=True, metadata={"axes": "ZYX"})
    result = command("in.tif", "out.tif", "--bin", "Z=-1", "--reduce", "max", "--verify")
    assert_same(tifffile.imread("out.tif"), VOLUME.max(0))
    assert "warning" not in result.err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--slice 0=[5,0,3] --bin 0=2", downsampled(VOLUME[[5, 0, 3]], (2, 1, 1))),
        ("--slice 0=[5,0,3] --bin 1=2", downsampled(VOLUME[[5, 0, 3]], (1, 2, 1))),
        ("-a ZYX:ZXY --bin Z=-1 --reduce min", VOLUME.min(0).T),
        ("--bin 1=2 --one-based --dtype float32", downsampled(VOLUME, (2, 1, 1)).astype("f4")),
        ("--bin 0=2 -a 'z y x -> (z y) x'", downsampled(VOLUME, (2, 1, 1)).reshape(30, 40)),
        (
            "--bin 2=2 -a 'z y (a b=5) -> z y a b'",
            downsampled(VOLUME, (1, 1, 2)).reshape(6, 10, 4, 5),
        ),
        ("--bin ' 0 = 2  2=-1 ' --reduce MAX", VOLUME.reshape(3, 2, 10, 40).max((1, 3))),
    ],
)
def test_bins_come_between_the_cuts_and_the_order(command, options, expected):
    np.save("in.npy", VOLUME)
    command("in.npy", "out.npy", *shlex.split(options), "--verify")
    assert_same(np.load("out.npy"), expected)


def test_bins_straddle_the_sources_of_a_join(command):
    for name, days in ("a.nc", range(3)), ("b.nc", range(3, 8)):
        weather(days).to_netcdf(name)
    command("a.nc", "b.nc", "--concat", "time", "-o", "out.nc", "--bin", "time=2", "--verify")
    both = xr.concat([weather(range(3)).tas, weather(range(3, 8)).tas], "time")
    with xr.open_dataset("out.nc") as found:
        xr.testing.assert_allclose(found.tas, both.coarsen(time=2).mean())


def test_appended_steps_are_binned(command):
    for name, days in ("a.nc", range(4)), ("b.nc", range(4, 8)):
        weather(days).to_netcdf(name)
    command("a.nc", "out.zarr", "--bin", "time=2,lon=4")
    command("b.nc", "--append", "time", "-o", "out.zarr", "--bin", "time=2,lon=4", "--verify")
    both = xr.concat([weather(range(4)).tas, weather(range(4, 8)).tas], "time")
    with xr.open_zarr("out.zarr", consolidated=False) as found:
        xr.testing.assert_allclose(found.tas, both.coarsen(time=2, lon=4).mean())


def test_a_split_has_a_target_for_each_bin(command):
    values = sample((7, 300, 400), "u2")
    zarr.create_array("in.zarr", data=values, chunks=(7, 100, 100))
    command("in.zarr", "{}.npy", "--bin", "0=2", "--reduce", "sum", "--split", "0", "--verify")
    for number in range(4):
        assert_same(np.load(f"{number}.npy"), values[2 * number :][:2].sum(0))


def test_a_folder_is_binned(command):
    os.mkdir("in")
    weather().to_netcdf("in/a.nc")
    with gzip.open("in/notes.gz", "wb") as file:
        file.write(b"text")
    command("-r", "in", "out", "--bin", "lon=4")
    with xr.open_dataset("out/a.nc") as found:
        xr.testing.assert_allclose(found.tas, weather().tas.coarsen(lon=4).mean())


def test_a_sparse_array_costs_what_is_stored():
    array = zarr.create_array("in.zarr", shape=(1 << 20, 1 << 20), chunks=(64, 64), dtype="u1")
    array[64:67, 64:66] = 8
    tpose.convert("in.zarr", "out.zarr", bin="0=2,1=2", verify=True)
    assert zarr.open("out.zarr")[31:35, 32].tolist() == [0, 8, 4, 0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--bin 2", "does not name the axis"),
        ("--bin 0=0", "no length of a bin"),
        ("--bin 0=1.5", "no length of a bin"),
        ("--bin z=2", "no axis"),
        ("--bin 0=2,0=3", "twice"),
        ("--bin 0=2 --slice 0=1", "one position"),
        ("--reduce max", "no --bin"),
        ("--bin 0=2 --reduce median", "mean, sum, min, max, mode"),
        ("--bin b=2 -a 'z y (a b=4) -> z y a b'", "in a second"),
    ],
)
def test_mistakes_are_refused(refused, options, words):
    np.save("in.npy", VOLUME)
    assert words in refused("in.npy", "out.npy", *shlex.split(options), status=2)


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_longitudes_are_averaged_across_their_jump(command, target):
    east = 171.0 + 4 * np.arange(5) + np.array([[0], [3], [6]])
    grid = xr.Dataset(
        {"sst": (("y", "x"), np.ones((3, 5)))},
        {"lon": (("y", "x"), (east + 180) % 360 - 180, {"units": "degrees_east"})},
    )
    grid.to_netcdf("in.nc")
    command("in.nc", target, "--bin", "y=2,x=2", "--axes", "x,y", "--verify")
    wanted = xr.DataArray(east, dims=("y", "x")).coarsen(y=2, x=2, boundary="pad").mean().T
    np.testing.assert_allclose(xr.load_dataset(target).lon.transpose("x", "y") % 360, wanted)


def test_a_bin_may_span_the_edge_of_a_wrapped_range(command):
    xr.Dataset({"v": ("lon", np.arange(36.0))}, {"lon": np.arange(0.0, 360, 10)}).to_netcdf("in.nc")
    command("in.nc", "out.nc", "--range", "lon=-10..20", "--bin", "lon=2")
    result = xr.load_dataset("out.nc")
    assert (result.lon.values.tolist(), result.v.values.tolist()) == ([-5, 15], [17.5, 1.5])


@pytest.mark.parametrize(
    ("bins", "area", "volume"), [("x=2", 2, 2), ("time=2", 1, 1), ("time=2,x=2", 2, None)]
)
def test_the_measures_of_cells_add_up_in_space(command, bins, area, volume):
    ones, axes = np.ones((2, 4), "f4"), ("time", "x")
    measures = {"cell_measures": "area: area volume: volume"}
    arrays = {"v": (axes, ones, measures), "area": ("x", ones[0]), "volume": (axes, ones)}
    xr.Dataset(arrays).to_netcdf("in.nc")
    warnings = command("in.nc", "out.nc", "--bin", bins, "--reduce", "max").err
    with xr.open_dataset("out.nc") as result:
        assert (result.area == area).all() and (result.v == 1).all()
        if volume:
            assert (result.volume == volume).all()
        else:
            assert "volume" in warnings and "volume" not in result
            assert result.v.cell_measures == "area: area"


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_unwritten_values_take_no_part_in_the_bins_of_a_coordinate(command, dtype):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", 6)
        file.createVariable("v", "f4", "x").coordinates = "lon"
        longitudes = file.createVariable("lon", dtype, "x")
        longitudes.units, longitudes[:3] = "degrees_east", [10, 20, 30]
    command("in.nc", "out.nc", "--bin", "x=2")
    with netCDF4.Dataset("out.nc") as file:
        assert np.ma.masked_invalid(file["lon"][:]).tolist() == [15, 30, None]
