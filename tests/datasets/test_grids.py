"""Joins of joins: several `--concat`, paths with fields, and globs within a file."""

import itertools
import os

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import tpose
from tests.datasets.test_merging import read
from tests.support import assert_same, random_array


def forecasts():
    time = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]")
    step = np.array([0, 6], "m8[h]").astype("m8[ns]")
    values = np.random.default_rng(0).random((3, 2, 4))
    whole = xr.Dataset({"t": (("time", "step", "x"), values)}, {"time": time, "step": step})
    return whole.assign_coords(valid_time=whole.time + whole.step, x=[4.0, 3, 2, 1])


def test_forecasts_are_placed_by_their_scalar_coordinates(command, refused):
    whole, cells = forecasts(), list(itertools.product(range(3), range(2)))
    for name, (time, step) in zip("dfbeac", cells, strict=True):
        whole.isel(time=time, step=step).to_netcdf(f"{name}.nc")
    job = "--concat", "time", "--concat", "step", "?.nc", "--verify", "-o"
    assert not command(*job, "all.zarr").err
    xr.testing.assert_equal(read("all.zarr"), whole)
    os.rename("a.nc", "gone")
    assert "fill 5 of the 6 places" in refused(*job, "other.zarr")
    os.link("b.nc", "a.nc")
    assert "a.nc and b.nc both lie at time" in refused(*job, "other.zarr")


def test_tiles_of_unequal_size_are_placed_by_their_coordinates():
    whole = forecasts()[["t"]].drop_vars("valid_time")
    sides = itertools.product([slice(2, 3), slice(2)], [slice(1, 4), slice(1)])
    for number, (time, x) in enumerate(sides):
        whole.isel(time=time, x=x).to_netcdf(f"{number}.nc")
    tpose.convert("*.nc", "all.h5", "x,step,time", concat=["x", "time"], verify=True)
    xr.testing.assert_equal(read("all.h5"), whole.transpose())


@pytest.fixture
def planes():
    whole = random_array((3, 2, 2, 8, 40), "u2")
    for (t, time), (c, dye), z in itertools.product(
        enumerate([1, 2, 10]), enumerate(["dapi", "gfp"]), range(2)
    ):
        tifffile.imwrite(f"img_t{time}_{dye}_z{z:02}.tif", whole[t, c, z], compression="zlib")
    return whole


def test_fields_become_axes_and_name_the_channels(command, planes):
    command("--stack", "-o", "a.ome.zarr", "img_t{t}_{c}_z{z:02}.tif", "--verify")
    image = zarr.open_group("a.ome.zarr")
    assert_same(image["0"][:], planes)
    assert image["0"].metadata.dimension_names == ("t", "c", "z", "y", "x")
    assert [each["label"] for each in image.attrs["ome"]["omero"]["channels"]] == ["dapi", "gfp"]
    command("--stack", "-o", "a.ome.tif", "img_t{t}_{c}_z{z}.tif")
    with tifffile.TiffFile("a.ome.tif") as file:
        assert file.series[0].axes == "TCZYX"
        assert 'Name="gfp"' in file.ome_metadata
        assert_same(file.asarray(), planes)


@pytest.mark.parametrize("target", ["a.zarr", "a.nc"])
def test_the_values_of_fields_are_coordinates(command, planes, target):
    command("--stack", "-o", target, "img_t{t}_{dye}_z{z}.tif", "--range", "t=2..10", "--verify")
    found = read(target)
    assert (found.t.values.tolist(), found.dye.values.tolist()) == ([2, 10], ["dapi", "gfp"])
    assert_same(found.data.values, planes[1:])


def test_bad_fields_are_refused(refused, planes):
    pattern = "img_t{t}_{c}_z{z}.tif"
    assert "--stack" in refused(pattern, "a.zarr", status=2)
    assert "name of an axis" in refused("--stack", "-o", "a.zarr", "img_t{x}_gfp_z00.tif", status=2)
    assert "both lie at t=1" in refused("--stack", "-o", "a.zarr", "img_t{t}_gfp_*.tif")
    os.remove("img_t2_gfp_z01.tif")
    assert "none lies at t=2 and c=gfp and z=1" in refused("--stack", "-o", "a.zarr", pattern)


def test_a_grid_keeps_few_files_open(tight):
    whole = random_array((20, 3, 3, 4, 100), "u1")
    for cell in np.ndindex(whole.shape[:3]):
        np.savez_compressed("p_{}_{}_{}.npz".format(*cell), whole[cell])
    tight(1 << 14)
    counts = [len(os.listdir("/dev/fd"))]

    def watch(_):
        counts.append(len(os.listdir("/dev/fd")))

    options = {"stack": True, "verify": True, "progress": watch}
    tpose.convert("p_{a}_{b}_{c}.npz", "a.npy", (4, 3, 2, 1, 0), **options)
    assert_same(np.load("a.npy"), whole.T)
    assert max(counts) - counts[0] < 100
    assert len(os.listdir("/dev/fd")) <= counts[0] + 2


def test_a_glob_within_a_file_follows_external_links(command, refused):
    frames = random_array((6, 3, 4), "u2")
    with h5py.File("master.h5", "w") as master:
        master["entry/data/mask"] = frames[0]
        for place, number in enumerate([1, 2, 10]):
            with h5py.File(f"d{number}.h5", "w") as file:
                file["data"] = frames[2 * place : 2 * place + 2]
            master[f"entry/data/data_{number}"] = h5py.ExternalLink(f"d{number}.h5", "data")
    job = "--concat", "0", "master.h5:/entry/data/data_*", "-o"
    command(*job, "all.npy", "--verify")
    assert_same(np.load("all.npy"), frames)
    assert "nothing in master.h5 matches" in refused("master.h5:/entry/x*", "x.npy")
    os.remove("d2.h5")
    assert "data_2" in refused(*job, "less.npy")


def test_a_named_array_is_cut_by_the_coordinates_in_its_file(command):
    whole = forecasts().isel(x=[0, 1, 2])
    for a, b in np.ndindex(2, 2):
        (whole + 2 * a + b).to_netcdf(f"f_{a}_{b}.nc")
    command("--stack", "-o", "a.npy", "f_{a}_{b}.nc:t", "--range", "x=2..3")
    expected = whole.t.values[..., 1:] + 2 * np.arange(2).reshape(2, 1, 1, 1, 1)
    assert_same(np.load("a.npy"), expected + np.arange(2).reshape(2, 1, 1, 1))


def test_bare_arrays_get_the_coordinates_of_their_fields(command):
    for number in (10, 2):
        np.save(f"p{number}.npy", np.full(3, number))
    command("--stack", "-o", "a.zarr", "p{run}.npy", "--verify")
    assert zarr.open("a.zarr/run")[:].tolist() == zarr.open("a.zarr/data")[:, 0].tolist() == [2, 10]
