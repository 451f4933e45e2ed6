import itertools
import json
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import tpose
from tests.datasets.archives import day, load, save
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

SCALINGS = [
    {"scale_factor": np.float32(0.013), "add_offset": np.float32(273.15)},
    {"scale_factor": 0.013, "add_offset": 273.15},
    {"scale_factor": np.float32(-0.013), "add_offset": 273.15},
    {"scale_factor": np.float32(0.013)},
    {"add_offset": np.float32(0.1)},
    {"scale_factor": np.int16(3), "add_offset": np.int16(7)},
]


def packed_file(path, form, variables):
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("y", 16), file.createDimension("x", 16)
        for name, (values, attrs) in variables.items():
            attrs = dict(attrs)
            fill = attrs.pop("_FillValue", None)
            variable = file.createVariable(name, values.dtype, ("y", "x"), fill_value=fill)
            variable.set_auto_maskandscale(False)
            variable[...] = values
            variable.setncatts(attrs)


@pytest.mark.parametrize(
    ("form", "types", "result"),
    [("NETCDF4", "u1 i2 u4 i8 f4", "float32"), ("NETCDF3_CLASSIC", "i1 i2 i4 f8", "float64")],
)
def test_every_packing_has_the_bits_that_xarray_gives(form, types, result):
    rng, variables = np.random.default_rng(0), {}
    for number, (dtype, scaling) in enumerate(itertools.product(types.split(), SCALINGS)):
        values = rng.integers(-(2**31), 2**31, (16, 16)).astype(dtype)
        values[0, :3] = np.array([-1, 5, 6]).astype(dtype)
        marks = [{}, {"_FillValue": values[0, 0]}, {"missing_value": values[0, 1:3]}]
        marks.append(marks[1] | {"missing_value": values[0, 1]})
        attrs = scaling | marks[number % 4]
        if number % 5 < 2 and dtype[0] != "f":
            attrs["_Unsigned"] = "true" if dtype[0] == "i" else "false"
        variables[f"v{number}"] = values, attrs
    variables["plain"] = values, {"_FillValue": values[0, 0]}
    packed_file("in.nc", form, variables)
    report = tpose.convert("in.nc", "out.h5", "x,y", unpack=result)
    assert report.changed.keys() == variables.keys() - {"plain"}
    decoded = load("in.nc")
    with h5py.File("out.h5") as file:
        for name in report.changed:
            wanted, (stored, attrs) = decoded[name].values.astype(result), variables[name]
            if stored.itemsize > 1 and "_FillValue" not in attrs:
                # xarray misses netCDF's default fill.
                wanted[stored == netCDF4.default_fillvals[stored.dtype.str[1:]]] = np.nan
            assert_same(file[name][...], wanted.T)
            assert not file[name].attrs.keys() & variables[name][1].keys()
        assert np.array_equal(file["plain"], values.T) and "_FillValue" in file["plain"].attrs


@pytest.mark.parametrize("source", ["in.nc", "in.zarr"])
def test_floats_that_xarray_saved_have_the_bits_that_it_gives(source):
    """It gives them a _FillValue of NaN, and then does the arithmetic in their own type."""
    values, pairs = np.linspace(-99, 99, 50), itertools.product(["f4", "f8"], SCALINGS)
    variables = {f"v{n}": ("x", values.astype(t), attrs) for n, (t, attrs) in enumerate(pairs)}
    save(xr.Dataset(variables), source)
    tpose.convert(source, "out.nc", unpack="float64")
    found = load("out.nc")
    for name, wanted in load(source).items():
        assert_same(found[name].values, wanted.values.astype("f8"))


def test_limits_are_converted():
    values = np.arange(256).astype("i1").reshape(16, 16)
    packing = {"scale_factor": -0.5, "add_offset": 1.0}
    limits = {
        "range": {"valid_range": np.int8([2, -56]), "_Unsigned": "true"},
        "least": {"valid_min": np.int8(4)},
        "floats": {"actual_range": [1.5, 2.5]},
    }
    packed_file("in.nc", "NETCDF3_CLASSIC", {k: (values, packing | v) for k, v in limits.items()})
    tpose.convert("in.nc", "out.nc", unpack=np.float32, verify=True)
    found = load("out.nc")
    assert_same(found["range"].attrs["valid_range"], np.float32([-99, 0]))
    assert found["least"].attrs == {"valid_max": -1}
    assert found["floats"].attrs["actual_range"].tolist() == [1.5, 2.5]
    xr.testing.assert_equal(found.floats, load("in.nc").floats.astype("f4"))


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_all_that_netcdf4_masks_is_missing(form):
    values = np.arange(256).astype("i1").reshape(16, 16)
    wide = values.astype("i2") * 256 + 1  # holds -32767, the default fill
    variables = {
        "byte": (values, {}),
        "short": (wide, {}),
        "own_fill": (wide, {"_FillValue": np.int16(1)}),
        "missing": (wide, {"missing_value": np.int16([1, 257])}),
        "float": (np.where(values < 0, netCDF4.default_fillvals["f4"], values).astype("f4"), {}),
        "range": (wide, {"valid_range": np.int16([0, 999]), "valid_max": np.int16(5)}),
        "least": (wide, {"valid_min": np.int16(-300)}),
        "too_wide": (values, {"valid_max": np.int16(300)}),
        "unsigned": (wide, {"_Unsigned": "true", "valid_range": np.int16([2, -300])}),
    }
    scale = {"scale_factor": 0.5}
    packed_file("in.nc", form, {k: (v, attrs | scale) for k, (v, attrs) in variables.items()})
    with netCDF4.Dataset("in.nc", "a") as file:
        if form == "NETCDF4":
            file.createVariable("bytes", "u1", ("y", "x"))[...] = values.view("u1")
            file["bytes"].setncatts(scale)
    tpose.convert("in.nc", "out.h5", unpack="float64")
    with netCDF4.Dataset("in.nc") as before, h5py.File("out.h5") as after:
        for name, wanted in before.variables.items():
            np.testing.assert_array_equal(after[name][...], wanted[...].filled(np.nan), name)


def test_flags_name_the_unpacked_values():
    values = np.arange(256).astype("i1").reshape(16, 16)
    common = {"scale_factor": np.float32(0.01), "_Unsigned": "true", "flag_meanings": "pole land"}
    flags = {"ice": {"flag_values": values[-1, -2:]}, "bits": {"flag_masks": np.int8([1, 2])}}
    packed_file("in.nc", "NETCDF3_CLASSIC", {k: (values, common | v) for k, v in flags.items()})
    tpose.convert("in.nc", "out.nc", unpack="float32")
    found = load("out.nc")
    assert_same(found.ice.flag_values, load("in.nc").ice.values[-1, -2:])
    assert not found.bits.attrs


def test_a_large_array_is_unpacked_beneath_a_selection():
    save(day(0, 6, (200, 150)), "in.zarr", tas={"chunks": (4, 150, 150)})
    tpose.convert("in.zarr:tas", "out.npy", "2,0,1", slice="1:, ::-1", unpack="f4", verify=True)
    assert_same(
        np.load("out.npy"), load("in.zarr").tas.values[1:, ::-1].astype("f4").transpose(2, 0, 1)
    )


@pytest.mark.parametrize(("fill", "attrs", "absent"), [(4, {}, 2), (4, {"_FillValue": 4}, np.nan)])
def test_absent_chunks_are_unpacked_too(fill, attrs, absent):
    attrs = attrs | {"scale_factor": 0.5}
    array = zarr.create_array(
        "in.zarr", shape=(4, 6), chunks=(2, 2), dtype="i2", fill_value=fill, attributes=attrs
    )
    array[:2, :2] = 1
    tpose.convert("in.zarr", "out.zarr", "1,0", unpack="float64", verify=True)
    wanted = np.full((6, 4), absent, "f8")
    wanted[:2, :2] = 0.5
    assert_same(zarr.open_array("out.zarr")[...], wanted)


def test_each_band_has_its_own_scale():
    values = np.arange(24, dtype="<i2").reshape(2, 3, 4)
    values.tofile("in.img")
    fields = "samples = 4|lines = 3|bands = 2|data type = 2|interleave = bsq|byte order = 0"
    fields += "|data gain values = {0.5, 2}|data ignore value = 5"
    Path("in.hdr").write_text(f"ENVI|{fields}|".replace("|", "\n"))
    wanted = np.where(values == 5, np.nan, values * np.array([0.5, 2])[:, None, None])
    tpose.convert("in.hdr", "out.npy", "1,2,0", flip=0, unpack="float64", verify=True)
    assert_same(np.load("out.npy"), wanted[::-1].transpose(1, 2, 0))
    (warning,) = tpose.plan("in.hdr", "out.h5:v", "b y x -> (b y) x").warnings
    assert "scale and offset" in warning


def test_the_plan_and_the_summary_name_what_changes(command):
    save(day(0), "in.nc")
    assert "unpacked to float32" in command("-n", "in.nc", "o.nc", "--unpack", "float32").out
    result = command("in.nc", "o.nc", "--unpack", "float32", "--json", "--progress")
    assert json.loads(result.out)["changed"] == {"tas": "unpacked to float32"}
    assert "unpacked to float32" in result.err


def test_the_summary_says_if_there_is_nothing_to_unpack(command):
    np.save("in.npy", values := np.int16([[1, 2]]))
    assert "nothing to unpack" in command("in.npy", "o.npy", "--unpack", "f4", "--progress").err
    assert_same(np.load("o.npy"), values)


def test_a_target_without_attributes_suggests_unpacking(command):
    save(day(0), "in.nc")
    assert "add --unpack float32" in command("in.nc:tas", "a.npy", "-a", "...").err
    assert "--unpack" not in command("in.nc:tas", "b.npy", "--unpack", "float32").err
    assert "--unpack" not in command("in.nc:tas", "c.zarr", "-a", "...").err


def test_what_cannot_be_unpacked_is_refused(refused):
    with h5py.File("in.h5", "w") as file:
        file["x"] = np.ones((2, 2), "i2")
        file["x"].attrs["scale_factor"] = "0.5"
    assert "not one number" in refused("in.h5", "o.h5", "--unpack", "float32")
    assert "float32 or float64" in refused("in.h5", "o.h5", "--unpack", "int16", status=2)


def test_a_coordinate_of_plain_hdf5_stays_attached():
    with h5py.File("in.h5", "w") as file:
        file["x"], file["v"] = np.int16([1, 2]), np.ones((2, 3), "i2")
        file["x"].make_scale("x")
        file["v"].dims[0].attach_scale(file["x"])
        file["v"].attrs["scale_factor"] = file["x"].attrs["scale_factor"] = 0.5
    tpose.convert("in.h5", "out.h5", "1,0", unpack="float32")
    with h5py.File("out.h5") as file:
        assert file["v"].dims[1][0][...].tolist() == [0.5, 1]
