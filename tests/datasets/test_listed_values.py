"""`--range` with lists, the nearest value and longitudes that wrap, against xarray and rasterio."""

import netCDF4
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr

import tpose

STATIONS = ["Halifax", "New York, NY", "Oslo", "Troms\u00f8"]


def record(lon=None):
    lon = np.arange(0, 360, 10, dtype="f4") if lon is None else lon
    coordinates = {
        "time": xr.date_range("2020-01-30", periods=5),
        "level": ("level", np.array([850, 1000, 500, 200.1], "f4")),
        "lat": [60.0, 50, 40],
        "lon": ("lon", lon, {"units": "degrees_east", "bounds": "cells", "valid_range": [0, 360]}),
    }
    values = np.arange(60.0 * len(lon)).reshape(5, 4, 3, -1)
    arrays = {"t": (list(coordinates), values), "cells": (("lon", "two"), lon[:, None] + [-5, 5])}
    whole = xr.Dataset(arrays, coordinates, {"geospatial_lon_min": -5.0})
    whole.to_netcdf("in.nc")
    return whole


def cut(given, target="out.nc", **more):
    report = tpose.convert("in.nc", target, range=given, verify=True, overwrite=True, **more)
    assert not report.warnings
    return xr.load_dataset(target)


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        ("level=[200.1,850,500,850]", {"level": [200.1, 850, 500, 850]}),
        ("level=[500 850], lat=[50]", {"level": [500, 850], "lat": [50]}),
        ({"level": "[500, 850]"}, {"level": [500, 850]}),
        ("time=[2020-02-03,2020-01]", {"time": ["2020-02-03", "2020-01-30", "2020-01-31"]}),
        ({"time": str(["2020-02-02"])}, {"time": ["2020-02-02"]}),
        ("lon=[20,-10,0]", {"lon": [20, 350, 0]}),
    ],
)
def test_lists_of_values(given, labels):
    expected = record().sel(labels)
    xr.testing.assert_equal(cut(given).t, expected.t)


@pytest.mark.parametrize(
    ("axis", "value"),
    [("lat", 48.85), ("lat", 45), ("lat", -90), ("lon", 15), ("time", "2020-02-01T13")],
)
def test_the_nearest_value(axis, value):
    expected = record().sel({axis: value}, method="nearest")
    xr.testing.assert_equal(cut(f"{axis}=near:{value}").t, expected.t)


def test_the_nearest_longitude_may_lie_across_the_edge():
    record()
    assert cut("lon=near:358").lon == 0


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("level=[850,499]", "nearest is 500"),
        ("level=[high]", "no number or date"),
        ("level=[]", "selects nothing"),
        ("level=850,500", "'level=[850,500]'"),
        ("time=[2021]", "nearest is 2020-02-03"),
    ],
)
def test_values_that_the_coordinate_lacks(refused, given, words):
    record()
    assert words in refused("in.nc", "out.nc", "--range", given, status=2)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("name", ["station", "station_name"])
def test_names_of_stations(refused, kind, name):
    source = xr.Dataset({"t": ("station", [1.0, 2, 3, 4])}, {name: ("station", STATIONS)})
    source.to_netcdf("in.nc", format=kind)
    for axis in {"station", name}:
        found = cut(f'{axis}=[Troms\u00f8, "New York, NY",halifax]')
        xr.testing.assert_equal(found, source.isel(station=[3, 1, 0]))
    assert cut("station=Oslo").t.values.tolist() == [3]
    assert "Halifax" in refused("in.nc", "o.nc", "--range", "station=[Oslo,Rome]", status=2)


def test_names_of_channels():
    image, names = np.arange(48, dtype="u1").reshape(4, 3, 4), ["DAPI", "GFP", "488", "RFP"]
    tifffile.imwrite(
        "in.ome.tif",
        image,
        photometric="minisblack",
        metadata={"axes": "CYX", "Channel": {"Name": names}},
    )
    tpose.convert("in.ome.tif", "out.ome.tif", range="c=[RFP,DAPI,488]")
    with tifffile.TiffFile("out.ome.tif") as file:
        channels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"]
        assert [str(each["Name"]) for each in channels] == ["RFP", "DAPI", "488"]
        assert (file.asarray() == image[[3, 0, 2]]).all()


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ((0, 360, 10), "-10..30", (-10, 31, 10)),
        ((0, 360, 10), "350..30", (350, 391, 10)),
        ((0, 360, 10), "-180..180", (-180, 180, 10)),
        ((0, 360, 10), "-45..-15", (-40, -19, 10)),
        ((0, 360, 10), "180..360", (180, 351, 10)),
        ((0, 361, 10), "-20..20", (-20, 21, 10)),
        ((0, 361, 10), "0..360", (0, 351, 10)),
        ((350, -1, -10), "-20..10", (10, -21, -10)),
    ],
)
def test_longitudes_wrap(stored, given, expected):
    source, lon = record(np.arange(*stored, dtype="f4")), np.arange(*expected)
    found = cut(f"lon={given}")
    assert found.lon.values.tolist() == lon.tolist()
    assert (found.t.values == source.t.sel(lon=lon % 360).values).all()
    assert (found.cells.values == lon[:, None] + [-5, 5]).all() or stored[2] < 0
    assert found.geospatial_lon_min == lon.min() - 5
    with netCDF4.Dataset("out.nc") as file:
        assert not np.ma.is_masked(file["lon"][:])


def test_wrapped_longitudes_are_cut_flipped_and_joined():
    source = record()
    found = cut("lon=-30..30", "out.zarr", slice="lon=::2", flip="lon")
    assert found.cells.values.tolist() == [[35, 25], [15, 5], [-5, -15], [-25, -35]]
    source.isel(time=[0, 1]).to_netcdf("a.nc")
    source.isel(time=[2, 3, 4]).to_netcdf("b.nc")
    tpose.convert(["a.nc", "b.nc"], "joined.nc", concat="time", range="lon=-10..10")
    assert xr.load_dataset("joined.nc").lon.values.tolist() == [-10, 0, 10]


def test_a_global_map_keeps_its_grid_across_the_edge():
    values = np.arange(72, dtype="u1").reshape(1, 2, 36)
    grid = {"crs": "EPSG:4326", "transform": rasterio.Affine(10, 0, -180, 0, -10, 50)}
    with rasterio.open("in.tif", "w", "GTiff", 36, 2, 1, dtype="uint8", **grid) as file:
        file.write(values)
    assert not tpose.convert("in.tif", "out.tif", range="x=160..-160").warnings
    with rasterio.open("out.tif") as file:
        assert tuple(file.bounds) == (160, 30, 200, 50) and file.crs == grid["crs"]
        assert (file.read() == values[..., [34, 35, 0, 1]]).all()


def test_regional_longitudes_do_not_wrap(refused):
    record(np.arange(0, 200, 10, dtype="f4"))
    assert "not around the globe" in refused("in.nc", "o.nc", "--range", "lon=190..10", status=2)
