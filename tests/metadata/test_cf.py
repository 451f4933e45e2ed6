"""What the CF conventions and the netCDF format ask of a result."""

import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.datasets.climate import write_record
from tests.support import assert_same, random_array


@pytest.mark.parametrize(("axes", "order"), [("1,0", "ij"), ("1,0,2", "ji"), ("i,j", "ij")])
def test_bounds_take_the_order_of_their_coordinate(axes, order):
    source = xr.Dataset(
        {
            "v": (("t", "j", "i"), random_array((3, 3, 3), "i4")),
            "lat": (("j", "i"), np.tri(3), {"bounds": "corners"}),
            "corners": (("j", "i", "nv"), random_array((3, 3, 4), "i4")),
        }
    )
    source.to_netcdf("in.nc")
    tpose.convert("in.nc", "out.nc", axes)
    result = xr.load_dataset("out.nc")
    assert result["lat"].dims == tuple(order)
    xr.testing.assert_identical(result["corners"], source["corners"].transpose(*order, "nv"))


@pytest.mark.parametrize("declared", [False, True])
def test_a_mesh_keeps_its_faces_first_unless_it_names_their_axis(declared):
    mesh = {"cf_role": "mesh_topology", "face_node_connectivity": "nodes"}
    mesh |= {"face_dimension": "face"} if declared else {}
    xr.Dataset(
        {
            "mesh": ((), 0, mesh),
            "nodes": (("face", "corner"), np.arange(9).reshape(3, 3)),
            "depth": (("t", "face"), np.tri(3), {"mesh": "mesh"}),
        }
    ).to_netcdf("in.nc")
    tpose.convert("in.nc", "out.nc", "1,0", extract="depth")
    result = xr.load_dataset("out.nc")
    assert result["depth"].dims == ("face", "t")
    assert result["nodes"].dims == (("corner", "face") if declared else ("face", "corner"))


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ({"ancillary_variables": "a"}, {"a": {}}),
        ({"quantization": "a"}, {"a": {}}),
        (
            {"coordinate_interpolation": "a: b"},
            {"a": {}, "b": {"tie_point_mapping": "x: c"}, "c": {}},
        ),
        ({"geometry": "a"}, {"a": {"node_coordinates": "b", "node_count": "c"}, "b": {}, "c": {}}),
        ({}, {"x": {"compress": "a b"}, "a": {}, "b": {}}),
        ({}, {"a": {"sample_dimension": "x"}}),
        ({}, {"a": {"sample_dimension": "x"}, "b": {"sample_dimension": "a"}}),
    ],
)
def test_an_extracted_variable_brings_what_it_cannot_be_read_without(own, others):
    with netCDF4.Dataset("in.nc", "w") as file:
        for name in {"t", "x", "unrelated", *others}:
            file.createDimension(name, 2)
        file.createVariable("v", "f4", ("t", "x")).setncatts(own)
        for name, attrs in (others | {"unrelated": {}}).items():
            file.createVariable(name, "i4", (name,)).setncatts(attrs)
    tpose.convert("in.nc", "out.nc", "x,t", extract="v")
    with netCDF4.Dataset("out.nc") as file:
        assert set(file.variables) == {"v", *others}


@pytest.mark.parametrize(("axes", "model"), [("lon,lat", "_CLASSIC"), ("lat,lon,time", "")])
def test_a_file_claims_the_classic_model_only_while_it_fits(axes, model):
    tpose.convert(write_record("in.nc", form="NETCDF4_CLASSIC"), "out.nc", axes)
    if shutil.which("nccopy"):
        subprocess.run(["nccopy", "out.nc", "copy.nc"], check=True)
    with netCDF4.Dataset("out.nc") as file:
        assert file.data_model == f"NETCDF4{model}"


def test_links_that_netcdf_cannot_have_are_left_out_by_name():
    cube = random_array((3, 3, 3), "i4")
    with h5py.File("in.h5", "w") as file:
        file["g/a"], group = cube, file.create_group("h")
        odd = {"hard": file["g/a"], "soft": h5py.SoftLink("/g/a"), "loop": group}
        odd |= {"far": h5py.ExternalLink("gone.h5", "/a"), "null": h5py.Empty("f4")}
        group.update(odd)
    (warning,) = tpose.convert("in.h5", "out.nc", "1,2,0").warnings
    assert all(f"h/{name}" in warning for name in odd)
    with netCDF4.Dataset("out.nc") as file:
        assert_same(file["g/a"][...].data, cube.transpose(1, 2, 0))


def test_a_scale_that_cannot_be_a_dimension_of_an_array_is_not_made_one():
    with h5py.File("in.h5", "w") as file:
        file["g/a"], file["axes/y"], file["edges"] = np.eye(2, 3), np.arange(2), np.arange(4)
        for axis, name in enumerate(["axes/y", "edges"]):
            file[name].make_scale()
            file["g/a"].dims[axis].attach_scale(file[name])
    tpose.convert("in.h5", "out.nc", "1,0")
    with netCDF4.Dataset("out.nc") as file:
        assert file["g/a"].dimensions == ("edges", "y")
        assert_same(file["g/a"][...].data, np.eye(3, 2))


def test_chunks_by_name_are_for_the_data_and_a_dataset_keeps_its_order():
    write_record("in.nc")
    tpose.convert("in.nc", "out.zarr", chunks="time=1")
    found, source = xr.open_zarr("out.zarr"), xr.load_dataset("in.nc")
    assert found.tas.dims == source.tas.dims and found.tas.encoding["chunks"][0] == 1
    assert found.time.encoding["chunks"] >= source.time.shape


@pytest.mark.parametrize("axes", ["y,x,time", "..."])
def test_the_series_of_a_small_grid_are_not_cut_into_tiny_chunks(axes):
    source = xr.Dataset({"v": (("time", "y", "x"), np.zeros((300, 2, 2), "f4"))})
    source.to_netcdf("in.nc", encoding={"v": {"chunksizes": (1, 2, 2)}})
    tpose.convert("in.nc", "out.zarr", axes)
    assert sorted(xr.open_zarr("out.zarr").v.encoding["chunks"]) == [2, 2, 300]
