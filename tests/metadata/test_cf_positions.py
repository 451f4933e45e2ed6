"""Ragged arrays, gathered points, meshes and staggered grids keep their meaning under cuts."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import tpose

CODES, COUNTS = np.array([10, 20, 30, 40]), [1, 2, 0, 3]


def cut(dataset, selection, target="out.nc"):
    dataset.to_netcdf("in.nc")
    report = tpose.convert("in.nc", target, slice=selection, verify=True)
    return xr.load_dataset(target), report


def stations(**table):
    """Each observation holds the code of its station."""
    return xr.Dataset({"code": ("station", CODES), "owner": ("obs", CODES.repeat(COUNTS)), **table})


@pytest.mark.parametrize(
    ("selection", "observations"),
    [
        *[("station=::-1", 6), ("station=1:", 5), ("station=2::-1", 3), ("station=1", 2)],
        *[
            ("station=::3", 4),
            ("station=::-2", 5),
            ("obs=2:", 4),
            ("obs=::2", 3),
            ("obs=::-1", 6),
            ("station=1:,obs=2:5", 3),
        ],
    ],
)
@pytest.mark.parametrize("is_indexed", [False, True])
def test_each_observation_stays_with_its_station(selection, observations, is_indexed):
    if is_indexed:
        table = ("obs", np.arange(4).repeat(COUNTS), {"instance_dimension": "station"})
    else:
        table = ("station", COUNTS, {"sample_dimension": "obs"})
    found, report = cut(stations(table=table), selection, "out.zarr" if is_indexed else "out.nc")
    codes, table = np.ravel(found.code), np.ravel(found.table)
    assert (codes[table] if is_indexed else codes.repeat(table)).tolist() == [*found.owner.values]
    assert found.owner.size == observations and not report.warnings


def test_observations_that_leave_their_station_are_refused(refused, command):
    stations(table=("station", COUNTS, {"sample_dimension": "obs"})).to_netcdf("in.nc")
    assert "--slice station=0:1" in refused(
        "in.nc", "o.nc", "--slice", "station=:2,obs=2:", status=2
    )
    command("in.nc", "o.nc", "--slice", "station=0:1")
    assert xr.load_dataset("o.nc").owner.values.tolist() == [10]


@pytest.mark.parametrize("selection", ["lat=1:", "lat=::-1", "lon=::-1", "lat=2", "land=1::2"])
def test_gathered_points_keep_their_place(selection):
    lat, lon, land = np.array([10, 20, 30]), np.arange(4), np.array([1, 2, 5, 8, 11])
    axes = {"lat": lat, "lon": lon, "land": ("land", land, {"compress": "lat lon"})}
    source = xr.Dataset({"v": ("land", (lat[:, None] + lon).ravel()[land])}, axes)
    found, _ = cut(source, selection)
    grid = np.ravel(found.lat)[:, None] + found.lon.values
    assert grid.ravel()[found.land].tolist() == found.v.values.tolist()
    assert found.land.compress == ("lon" if selection == "lat=2" else "lat lon")


def test_the_faces_of_a_mesh_keep_their_nodes():
    mesh = {"node_coordinates": "x", "face_node_connectivity": "faces"}
    faces = (("face", "corner"), [[1, 2, 3], [2, 3, 4]], {"start_index": 1})
    source = xr.Dataset({"mesh": ((), 0, mesh), "x": ("node", CODES), "faces": faces})
    found, report = cut(source, "node=::-1")
    assert found.x.values[found.faces - 1].tolist() == [[10, 20, 30], [20, 30, 40]]
    assert report.changed == {"faces": "renumbered"}
    with pytest.raises(tpose.TposeError, match="positions that are not"):
        tpose.convert("in.nc", "other.nc", slice="node=1:")


def test_shapes_keep_their_parts_and_nodes():
    names = {"node_coordinates": "x", "node_count": "nodes", "part_node_count": "parts"}
    arrays = {"x": ("node", np.arange(9)), "nodes": ("basin", [3, 6]), "parts": ("part", [3, 2, 4])}
    found, _ = cut(xr.Dataset({"shapes": ((), 0, names), **arrays}), "basin=1:")
    assert (found.x.values.tolist(), found.parts.values.tolist()) == ([*range(3, 9)], [2, 4])


def grid(**first_and_length):
    """An array along each dimension, which holds the positions of its points."""
    pairs = first_and_length.items()
    return xr.Dataset({f"at_{name}": (name, np.arange(n) + first) for name, (first, n) in pairs})


@pytest.mark.parametrize("taken", ["2:5", "::-1", "4:0:-1", "3"])
@pytest.mark.parametrize("name", ["west_east", "xi_rho", "xi_u", "s_rho", "face"])
def test_staggered_points_stay_between_each_other(name, taken):
    source = grid(
        west_east=(0.5, 6),
        west_east_stag=(0, 7),
        s_rho=(0.5, 6),
        s_w=(0, 7),
        xi_rho=(0, 7),
        xi_v=(0, 7),
        xi_u=(0.5, 6),
        xi_psi=(0.5, 6),
        face=(0.5, 6),
        node=(0, 7),
    )
    topology = {"cf_role": "grid_topology", "face_dimensions": "face: node (padding: none)"}
    found, _ = cut(source.assign(grid=((), 0, topology)), f"{name}={taken}")
    pairs = [("west_east", "west_east_stag"), ("s_rho", "s_w"), ("face", "node")]
    for pair in [*pairs, ("xi_u", "xi_rho"), ("xi_psi", "xi_v")]:
        inner, outer = (np.ravel(found[f"at_{each}"]) for each in pair)
        if outer.size == 1:
            inner, outer = outer, inner
        assert inner.tolist() == ((outer[1:] + outer[:-1]) / 2).tolist()
    assert found.at_xi_rho.values.tolist() == found.at_xi_v.values.tolist()
    assert found.at_xi_u.values.tolist() == found.at_xi_psi.values.tolist()


def test_wrf_attributes_describe_the_cut_grid(refused, command):
    source = grid(west_east=(0.5, 6), west_east_stag=(0, 7), south_north=(0.5, 2))
    source["T"] = (("south_north", "west_east"), np.zeros((2, 6)), {"MemoryOrder": "XY "})
    sizes = {"WEST-EAST_GRID_DIMENSION": 7, "WEST-EAST_PATCH_END_UNSTAG": 6}
    source.assign_attrs(sizes, DX=3.0, CEN_LON=9.0, STAND_LON=8.0).to_netcdf("in.nc")
    assert "Cut west_east_stag too" in refused(
        "in.nc", "o.nc", "--slice", "west_east=::2", status=2
    )
    both = "west_east=::2,west_east_stag=::2"
    said = command("in.nc", "o.nc", "--slice", both, "--axes", "west_east,south_north").err
    with netCDF4.Dataset("o.nc") as file:
        assert vars(file) == dict(zip(sizes, [4, 3], strict=True)) | {"DX": 6, "STAND_LON": 8}
        assert file["T"].MemoryOrder == "YX " and "CEN_LON" in said


@pytest.mark.parametrize("axis", ["station", "obs"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_join_never_makes_counts_or_indexes_false(command, refused, axis, is_indexed):
    if is_indexed:
        table = ("obs", np.arange(4).repeat(COUNTS), {"instance_dimension": "station"})
    else:
        table = ("station", COUNTS, {"sample_dimension": "obs"})
    for name in ("a.nc", "b.nc"):
        stations(table=table).to_netcdf(name)
    job = ("a.nc", "b.nc", "--concat", axis, "-o", "out.nc")
    if is_indexed and axis == "obs":
        command(*job)
        found = xr.load_dataset("out.nc")
        assert found.code.values[found.table].tolist() == 2 * [*CODES.repeat(COUNTS)]
    else:
        assert "--exclude table" in refused(*job, status=2)
        command(*job, "--exclude", "table")
