"""`--exclude` and `--rename`."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from safetensors.numpy import load_file, save_file

import tpose
from tests.support import assert_same, random_array


def weather(name="in.nc", day=0, time="valid_time", **more):
    about = {"cell_methods": f"{time}: mean (interval: 1 h)", "cell_measures": "area: area"}
    data = xr.Dataset(
        {
            "t2m": ((time, "lat", "x"), random_array((2, 3, 4), "i2", day), about),
            "area": (("lat", "x"), np.ones((3, 4))),
            "lat_bnds": (("lat", "nv"), np.arange(6.0).reshape(3, 2)),
        },
        {time: [2 * day, 2 * day + 1], "lat": ("lat", [1, 3, 5], {"bounds": "lat_bnds"}), **more},
    )
    data.to_netcdf(name)
    return data


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_an_axis_and_its_coordinate_are_renamed_together(command, target):
    data = weather(height=2.0)
    names = {"valid_time": "time", "lat_bnds": "edges", "height": "z", "x": "col", "area": "a"}
    renames = [word for pair in names.items() for word in ("--rename", "=".join(pair))]
    command("in.nc", target, *renames, "--slice", "time=1:", "--verify")
    wanted = data.rename(names).isel(time=slice(1, None))
    wanted.lat.attrs["bounds"] = "edges"
    wanted.t2m.attrs.update(cell_methods="time: mean (interval: 1 h)", cell_measures="area: a")
    xr.testing.assert_identical(xr.load_dataset(target), wanted)


def test_netcdf_has_no_trace_of_an_old_name():
    weather()
    tpose.convert("in.nc", "out.nc", rename={"lat": "y", "x": "col"})
    with netCDF4.Dataset("out.nc") as file:
        assert set(file.dimensions) == {"valid_time", "y", "col", "nv"}
    with h5py.File("out.nc") as file:
        assert file["t2m"].dims[1].keys() == ["y"]


@pytest.mark.parametrize("rename", ["column=x", "x=column"])
def test_a_new_name_can_make_an_array_the_coordinate_of_its_axis(rename):
    weather(column=("x", [7, 8, 9, 10]))
    name = rename.partition("=")[2]
    tpose.convert("in.nc", "out.nc", rename=rename, range=f"{name}=8..9")
    assert xr.load_dataset("out.nc").t2m.indexes[name].tolist() == [8, 9]


def test_what_is_excluded_is_no_longer_referred_to():
    data = weather(height=2.0, number=0)
    done = tpose.convert("in.nc", "out.nc", exclude=["number", "a*", "lat_bnds", "valid_time"])
    assert not done.warnings
    with netCDF4.Dataset("out.nc") as file:
        assert set(file.variables) == {"t2m", "lat", "height"}
        assert file["t2m"].coordinates == "height"
        assert file["t2m"].dimensions == data.t2m.dims
        assert {"bounds", "cell_measures"}.isdisjoint(file["lat"].ncattrs() + file["t2m"].ncattrs())


def test_a_formula_that_loses_a_term_goes():
    weather(a=("lat", [1, 2, 3]), b=("lat", [1, 2, 3]))
    with netCDF4.Dataset("in.nc", "a") as file:
        file["lat"].formula_terms = "a: a b: b"
    tpose.convert("in.nc", "out.nc", exclude="b")
    assert "formula_terms" not in xr.load_dataset("out.nc").lat.attrs


def test_sources_that_differ_in_names_are_joined(refused):
    first, second = weather("0.nc", time="time"), weather("1.nc", 1, expver=1)
    files = ["0.nc", "1.nc"]
    tpose.convert(files, "out.nc", concat="time", exclude="expver", rename="valid_time=time")
    found = xr.load_dataset("out.nc")
    assert_same(found.t2m.values, np.concatenate([first.t2m, second.t2m]))
    assert found.time.values.tolist() == [0, 1, 2, 3]
    join = "--concat", "time", "-o", "x.nc", *files, "--rename", "valid_time=time"
    assert "nope matches nothing" in refused(*join, "--exclude", "nope", status=2)


def test_globs_apply_in_turn_and_other_options_use_the_new_names():
    weight, bias = random_array((2, 3), "f4"), random_array((2,), "f4")
    tensors = {"module.fc.weight": weight, "module.fc.bias": bias, "optimiser.step": bias}
    save_file(tensors, "in.safetensors")
    tpose.convert(
        "in.safetensors", "out.safetensors", exclude="optimiser.*", rule="fc.kernel=1,0",
        rename=["module.*=*", "*.weight=*.kernel"], verify=True,
    )  # fmt: skip
    found = load_file("out.safetensors")
    assert found.keys() == {"fc.kernel", "fc.bias"}
    assert_same(found["fc.kernel"], weight.T)


def test_groups_take_their_nodes_and_links_along():
    values = random_array((2, 3), "i2")
    with h5py.File("in.h5", "w") as file:
        file["raw/a"], file["raw/b"], file["junk/c"] = values, values[0], values
        file["hard"], file["soft"] = file["raw/a"], h5py.SoftLink("/raw/a")
        file["to_junk"] = h5py.SoftLink("/junk/c")
    report = tpose.convert("in.h5", "out.h5", exclude="junk", rename=["raw=scan/0", "scan/0/b=b"])
    assert [each.endswith("leaves out: to_junk.") for each in report.warnings] == [True]
    with h5py.File("out.h5") as file:
        assert set(file) == {"scan", "b", "hard", "soft"}
        for name in ("scan/0/a", "hard", "soft"):
            assert_same(file[name][...], values)


def test_nexus_names_its_fields_anew():
    with h5py.File("in.nxs", "w") as file:
        plot = file.create_group("data")
        plot["counts"], plot["x"], plot["y"] = np.ones((2, 3)), [0, 1], [0, 1, 2]
        plot.attrs.update(NX_class="NXdata", signal="counts", axes=["x", "y"])
        plot.attrs.update(x_indices=0, y_indices=1)
        file.attrs["default"], plot["x"].attrs["target"] = "data", "/data/x"
    renames = ["data/counts=data/i", "data/x=data/q", "data=plot"]
    tpose.convert("in.nxs", "out.nxs", "1,0", exclude="data/y", rename=renames)
    with h5py.File("out.nxs") as file:
        found = {key: np.asarray(value).tolist() for key, value in file["plot"].attrs.items()}
        assert found == {"NX_class": "NXdata", "signal": "i", "axes": [".", "q"], "q_indices": 1}
        assert (file.attrs["default"], file["plot/q"].attrs["target"]) == ("plot", "/plot/q")


def test_an_image_lists_its_levels_anew():
    np.save("in.npy", values := random_array((2, 4, 6), "u1"))
    tpose.convert("in.npy", "in.ome.zarr", "CYX:CYX")
    tpose.convert("in.ome.zarr", "out.ome.zarr", rename=["0=s0", "c=stain"], slice="stain=1:")
    image = zarr.open_group("out.ome.zarr", mode="r")
    (entry,) = image.attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in entry["axes"]] == ["stain", "y", "x"]
    assert_same(image[entry["datasets"][0]["path"]][...], values[1:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--exclude nope", "matches nothing"),
        ("--exclude x", "matches nothing"),
        ("--rename nope=a", "matches nothing"),
        ("--exclude *", "every array"),
        ("--rename t2m=area", "the one name area"),
        ("--rename *=a", "the one name a"),
        ("--rename x=nv", "different lengths"),
        ("--rename x=lat", "two axes"),
        ("--rename t2m*=*", "empty"),
        ("--rename t2m", "an old name and a new one"),
        ("--rename t2m=*", "an old name and a new one"),
    ],
)
def test_names_that_match_nothing_or_clash_are_refused(refused, options, cause):
    weather()
    assert cause in refused("in.nc", "out.nc", *options.split(), status=2)


def test_a_source_is_replaced_after_a_renaming_but_not_by_a_part_of_itself(command):
    data = weather()
    with pytest.raises(tpose.TposeError):
        tpose.convert("in.nc", "in.nc", exclude="area", overwrite=True)
    command("in.nc", "in.nc", "-f", "--rename", "t2m=tas")
    assert_same(xr.load_dataset("in.nc").tas.values, data.t2m.values)


@pytest.mark.parametrize("sources", ["-r in out", "-t out in/a.npz in/b.npz"])
def test_in_a_folder_an_option_must_match_in_some_file(command, refused, sources):
    os.mkdir("in")
    np.savez("in/a.npz", old=np.eye(2, 3), junk=[1])
    np.savez("in/b.npz", other=np.eye(2, 3))
    assert "nope" in refused(*sources.split(), "--exclude", "nope", status=2)
    command(*sources.split(), "--rename", "old=new", "--exclude", "junk", "--rule", "new=1,0")
    assert {name: each.shape for name, each in np.load("out/a.npz").items()} == {"new": (3, 2)}
    assert np.load("out/b.npz")["other"].shape == (2, 3)


def test_an_attribute_that_lists_axes_follows():
    with h5py.File("in.h5", "w") as file:
        file["data"], file["theta"] = np.ones((2, 3)), [0, 90]
        file["data"].attrs["axes"] = "theta:x"
    tpose.convert("in.h5", "out.h5", rename="theta=angle")
    with h5py.File("out.h5") as file:
        assert file["data"].attrs["axes"] == "angle:x"


def test_an_axis_by_which_a_header_finds_its_map_keeps_its_name(refused):
    np.zeros((2, 4, 5), "u1").tofile("in.img")
    fields = "samples = 5", "lines = 4", "bands = 2", "data type = 1", "interleave = bsq"
    place = "map info = {UTM, 1, 1, 100, 200, 10, 10, 33, North, WGS-84}"
    with open("in.hdr", "w") as file:
        file.write("\n".join(["ENVI", *fields, place, ""]))
    assert "depends on" in refused("in.hdr", "out.h5", "--rename", "line=row", status=2)


def test_a_range_finds_the_coordinates_beside_a_renamed_array():
    data = weather()
    tpose.convert("in.nc:t2m", "out.npy", rename=["t2m=tas", "lat=y"], range="y=3..5")
    assert_same(np.load("out.npy"), data.t2m.values[:, 1:])
