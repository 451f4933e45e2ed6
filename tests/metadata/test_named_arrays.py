"""An array that is taken out of its dataset, as by `a.nc:tas`, and the coordinates beside it."""

import netCDF4
import numpy as np
import pytest
import xarray as xr


def write(path, first_day=0):
    values = np.arange(2 * 4 * 3, dtype="f4").reshape(2, 4, 3) + first_day
    dataset = xr.Dataset(
        {
            "tas": (("time", "y", "x"), values, {"grid_mapping": "crs", "coordinates": "lat z"}),
            "pr": (("time", "y", "x"), -values),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
            "y_bnds": (("y", "nv"), np.arange(4.0)[:, None] + [0, 1]),
            "lat": (("y", "x"), np.arange(12.0).reshape(4, 3)),
            "z": ((), 2.0),
        },
        {
            "time": ("time", np.arange(2) + first_day, {"units": "days since 2000-01-01"}),
            "y": ("y", np.arange(4) + 0.5, {"bounds": "y_bnds"}),
            "x": ["a", "b", "c"],
        },
    )
    dataset.to_netcdf(path, unlimited_dims=["time"])
    return xr.load_dataset(path, decode_coords="all")


def references(path, name):
    with netCDF4.Dataset(path) as file:
        return {"grid_mapping", "coordinates"} & set(file[name].ncattrs())


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ("", {}),
        ("--axes 2,0,1", {}),
        ("--axes ... --flip y --slice x=1:", {"y": slice(None, None, -1), "x": slice(1, None)}),
        ("--axes ... --slice 1,:,::2", {"time": 1, "x": slice(None, None, 2)}),
        ("--axes ... --slice y=[3,0,1]", {"y": [3, 0, 1]}),
    ],
)
def test_coordinates_follow_a_named_array(command, options, taken):
    expected = write("a.nc").tas.isel(taken)
    assert "warning" not in command("a.nc:tas", "out.nc", *options.split(), "--verify").err
    found = xr.load_dataset("out.nc", decode_coords="all")
    assert list(found.data_vars) == ["tas"]
    xr.testing.assert_identical(found.tas.transpose(*expected.dims), expected)
    np.testing.assert_array_equal(found.y_bnds.mean("nv"), expected.y)


def test_a_named_array_is_appended_with_its_coordinates(command):
    expected = xr.concat([write("a.nc").tas, write("b.nc", 2).tas], "time")
    command("a.nc:tas", "out.nc", "--axes", "...")
    command("b.nc:tas", "-o", "out.nc", "--axes", "...", "--append", "time")
    xr.testing.assert_identical(xr.load_dataset("out.nc", decode_coords="all").tas, expected)


@pytest.mark.parametrize(
    "job",
    [
        "a.nc:tas out.npy",
        "a.nc:tas out.zarr",
        "a.nc:tas {}.nc --split y=2",
        "a.nc:tas out.nc:tas",
        "a.nc out.nc:tas --exclude pr",
        "--concat time a.nc:tas b.nc:tas -o out.nc",
        "--merge a.nc:tas a.nc:pr -o out.nc",
    ],
)
def test_coordinates_that_do_not_follow_are_named_and_not_referred_to(command, job):
    write("a.nc")
    write("b.nc", 2)
    err = command(*job.split(), "--axes", "...").err
    (line, *_) = (line for line in err.splitlines() if "left out" in line)
    assert all(name in line for name in ("crs", "lat", "time"))
    if "out.nc" in job:
        assert not references("out.nc", "tas")


def test_references_stay_where_the_target_has_the_arrays(command):
    write("a.nc")
    write("b.nc")
    assert "warning" not in command("a.nc:tas", "b.nc:new", "--axes", "x,y,time").err
    assert references("b.nc", "new") == {"grid_mapping", "coordinates"}


def test_the_remedy_brings_the_coordinates(command):
    expected = write("a.nc").tas
    assert "--extract tas in place of :tas" in command("a.nc:tas", "a.zarr", "--axes", "...").err
    command("a.nc", "b.zarr", "--axes", "...", "--extract", "tas")
    assert set(xr.open_zarr("b.zarr", decode_coords="all").tas.coords) == set(expected.coords)
