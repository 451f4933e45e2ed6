"""`--merge`, and a checkpoint's index as a source."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
from safetensors.numpy import load_file, save_file

import tpose
from tests.support import assert_same, random_array

LAT = [10.0, 20.0, 30.0]


def variable(name, days, lat=LAT, seed=0, **coords):
    values = np.random.default_rng([seed, abs(days[0]), len(name)]).random((len(days), len(lat)))
    time = np.datetime64("2020-01-01", "ns") + np.array(days) * np.timedelta64(1, "D")
    data = {name: (("time", "lat"), values.astype("f4"))}
    return xr.Dataset(data, {"time": time, "lat": lat, **coords})


def read(path):
    with xr.open_dataset(path, engine="zarr" if path.endswith(".zarr") else None) as dataset:
        return dataset.load()


@pytest.mark.parametrize("target", ["all.zarr", "all.nc"])
@pytest.mark.parametrize("forms", [("nc", "nc"), ("nc", "zarr"), ("zarr", "nc")])
def test_variables_become_one_dataset(command, forms, target):
    parts = [variable("tas", [0, 1]), variable("pr", [0, 1]).transpose()]
    parts[1].time.encoding["units"] = "hours since 2019-12-31"
    paths = [f"{name}.{form}" for name, form in zip("ab", forms, strict=True)]
    for part, path in zip(parts, paths, strict=True):
        part.to_netcdf(path) if path.endswith("nc") else part.to_zarr(path, zarr_format=2)
    assert not command("--merge", "-o", target, *paths, "--verify").err
    xr.testing.assert_identical(read(target), xr.merge(parts))


@pytest.mark.parametrize("target", ["all.npz", "all.h5", "all.zarr", "all.safetensors", "all.nc"])
def test_arrays_without_a_name_take_their_stem(command, target):
    images, labels = random_array((5, 4, 3, 2), "u1"), random_array((5,), "i8")
    np.save("images.npy", images)
    np.save("labels.npy", labels)
    options = "--axes", "NHWC:NCHW", "--slice", "N=1:4", "--rename", "labels=y", "--verify"
    command("--merge", "-o", target, "images.npy", "labels.npy", *options)
    assert_same(np.asarray(tpose.open(f"{target}:images")), images[1:4].transpose(0, 3, 1, 2))
    assert_same(np.asarray(tpose.open(f"{target}:y")), labels[1:4])


def test_files_of_one_variable_are_sorted_and_joined_first(command):
    os.mkdir("in")
    parts = [variable("tas", days) for days in ([2, 3], [0, 1])]
    parts += [variable("pr", days) for days in ([3], [0, 1, 2])]
    parts.append(xr.Dataset({"orog": ("lat", [1.0, 2, 3])}, {"lat": LAT}))
    for number, part in enumerate(parts):
        part.to_netcdf(f"in/{number}.nc")
    expected = xr.combine_by_coords(parts, data_vars="minimal").sel(lat=slice(15, 35))
    job = "--merge", "--concat", "time", "in/*.nc", "--range", "lat=15..35", "--verify"
    command(*job, "--axes", "lat,time", "-o", "all.zarr")
    xr.testing.assert_identical(read("all.zarr"), expected.transpose("lat", "time"))
    command(*job, "--extract", "pr", "-o", "pr.nc")
    xr.testing.assert_identical(read("pr.nc"), expected[["pr"]])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (variable("pr", [0, 1], lat=[10.0, 20.0, 31.0]), "the values of lat"),
        (variable("pr", [1, 2]), "the values of time"),
        (variable("pr", [0, 1, 2]), "the shape of time"),
        (variable("tas", [0, 1], seed=1), "the values of tas"),
        (variable("pr", [0, 1], height=10.0), "the values of height"),
        (xr.Dataset({"mask": ("lat", [1, 0])}), "the length of lat"),
    ],
)
def test_what_several_sources_have_must_agree(refused, other, cause):
    variable("tas", [0, 1], height=2.0).to_netcdf("a.nc")
    other.to_netcdf("b.nc")
    assert f"a.nc and b.nc differ in {cause}" in refused("--merge", "-o", "c.nc", "a.nc", "b.nc")


def test_a_named_array_is_compared_by_the_coordinates_in_its_file(command, refused):
    variable("tas", [0, 1]).to_netcdf("a.nc")
    variable("pr", [0, 1], lat=LAT[::-1]).to_netcdf("b.nc")
    for first in ("a.nc", "a.nc:tas"):
        assert "values of lat" in refused("--merge", "-o", "c.nc", first, "b.nc:pr")
    command("--merge", "-o", "c.nc", "a.nc", "b.nc", "--like-first")
    assert read("c.nc").lat.values.tolist() == LAT
    assert "values of lat" in refused("--merge", "-o", "d.nc", "a.nc", "b.nc", "--extract", "pr")


def test_axes_of_one_name_have_one_step(command, refused):
    for name, size in ("a", 0.5), ("b", 0.5), ("c", 2.0):
        sizes = {"axes": "YX", "PhysicalSizeX": size, "PhysicalSizeY": size}
        tifffile.imwrite(f"{name}.ome.tif", np.zeros((5, 6), "u1"), metadata=sizes)
    assert "voxel size along" in refused("--merge", "-o", "x.h5", "a.ome.tif", "c.ome.tif")
    command("--merge", "-o", "x.h5", "a.ome.tif", "b.ome.tif")
    with h5py.File("x.h5") as file:
        assert file["a"].shape == file["b"].shape == (5, 6)


@pytest.fixture
def checkpoint():
    os.mkdir("m")
    tensors = {f"l{n}.weight": random_array((2, 3), seed=n) for n in range(4)}
    shard_of = {name: f"part{n // 3}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        own = {name: each for name, each in tensors.items() if shard_of[name] == shard}
        save_file(own, f"m/{shard}", {"format": "pt"})
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return tensors


def test_an_index_stands_for_its_shards(command, checkpoint):
    index = "m/model.safetensors.index.json"
    command(index, "one.safetensors", "--rule", "*.weight=1,0", "--exclude", "l3.*", "--verify")
    found = load_file("one.safetensors")
    assert sorted(found) == ["l0.weight", "l1.weight", "l2.weight"]
    for name, tensor in found.items():
        assert_same(tensor, checkpoint[name].T)
    command(f"{index}:l3.weight", "last.npy")
    assert_same(np.load("last.npy"), checkpoint["l3.weight"].T)
    assert len(json.loads(command("--info", "--json", index).out)["arrays"]) == 4


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"weight_map": {"l0.weight": "../m/part0.safetensors"}}, "not within its folder"),
        ({"weight_map": {"l0.weight": "/part0.safetensors"}}, "not within its folder"),
        ({"weight_map": {"l0.weight": "a\0"}}, "not within its folder"),
        ({"weight_map": {"l3.weight": "part0.safetensors"}}, "their shards lack: l3.weight"),
        ({"weight_map": {"l0.weight": "gone.safetensors"}}, "gone.safetensors"),
        ({"weight_map": {"l0.weight": 3}}, "not a checkpoint's index"),
        ({"weight_map": []}, "not a checkpoint's index"),
        ([], "not a checkpoint's index"),
    ],
)
def test_a_damaged_index_is_refused(refused, checkpoint, index, cause):
    Path("m/bad.index.json").write_text(json.dumps(index))
    assert cause in refused("m/bad.index.json", "one.safetensors", "--axes", "...")


def test_named_arrays_are_cut_by_the_coordinates_of_their_own_files(command):
    pr = variable("pr", [0, 1, 2]).transpose()
    variable("tas", [0, 1, 2]).to_netcdf("a.nc")
    pr.to_netcdf("b.nc")
    command("--merge", "-o", "c.npz", "b.nc:pr", "a.nc:tas", "--range", "lat=15..35")
    found = np.load("c.npz")
    assert_same(found["pr"], pr.pr.values[1:])
    assert_same(found["tas"], variable("tas", [0, 1, 2]).tas.values[:, 1:])


def test_a_source_whose_arrays_are_all_excluded_takes_no_part(command, refused):
    arrays = {name: random_array((4, n), "u1") for n, name in enumerate(("a", "b", "masks"), 1)}
    for name, array in arrays.items():
        np.save(name, array)
    job = ("--merge", "-o", "all.npz", "*.npy", "--exclude")
    assert "every array" in refused(*job, "*", status=2)
    command(*job, "a", "--rename", "masks=m", "--verify")
    assert sorted(np.load("all.npz")) == ["b", "m"]
    assert_same(np.load("all.npz")["m"], arrays["masks"])


@pytest.mark.parametrize(
    ("option", "join"), [("--concat=0", np.concatenate), ("--stack", np.stack)]
)
def test_shards_without_names_are_joined_once_they_have_one(command, refused, option, join):
    parts = {"x": random_array((2, 4, 3), "u1"), "y": np.arange(8).reshape(2, 4)}
    for name, both in parts.items():
        for number, part in enumerate(both):
            np.save(f"{name}_{number}", part)
    job = ("--merge", option, "-o", "all.npz", "*.npy")
    assert "--rename 'x_*=x'" in refused(*job, status=2)
    command(*job, "--rename", "x_*=x", "--rename", "y_*=y")
    for name, both in parts.items():
        assert_same(np.load("all.npz")[name], join(list(both)))


@pytest.mark.parametrize("target", ["out.npy", "out.tif", "out.h5:x", "out.ome.zarr"])
def test_a_target_of_one_array_needs_a_choice(command, refused, target):
    images = random_array((4, 5, 6), "u1")
    np.save("images.npy", images)
    np.save("labels.npy", np.arange(4))
    job = ("--merge", "-o", target, "images.npy", "labels.npy", "--axes", "ZYX:ZYX")
    assert "--extract images" in refused(*job, status=2)
    assert "images, labels" in refused(*job, "--extract", "*", status=2)
    command(*job, "--extract", "images")
    command(target + "/0" * target.endswith(".zarr"), "back.npy", "--axes", "...")
    assert_same(np.load("back.npy"), images)


def test_an_extracted_array_that_the_target_cannot_take_is_named(command):
    np.savez("in.npz", images=np.zeros((4, 5)), labels=np.arange(4))
    assert "left out: labels" in command("in.npz", "out.npy", "--extract", "*", "-a", "...").err


def test_a_split_of_merged_arrays_is_named_by_the_coordinate_in_their_files(command):
    variable("tas", [0]).mean("lat").to_netcdf("a.nc")
    variable("pr", [0]).to_netcdf("b.nc")
    command("--merge", "-o", "at{lat}.npz", "a.nc:tas", "b.nc:pr", "--split", "lat")
    assert sorted(path.name for path in Path().glob("*.npz")) == [f"at{lat:g}.npz" for lat in LAT]
