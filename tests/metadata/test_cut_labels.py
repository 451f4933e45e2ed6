"""Labels follow a cut, a flip or a reshape, or a warning names them."""

import json

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.datasets.climate import write_record


def converted(source="in.h5", **keywords):
    """The result as an open file, and the warnings as one text."""
    target = f"out.{source.rpartition('.')[2]}"
    report = tpose.convert(source, target, overwrite=True, verify=True, **keywords)
    return h5py.File(target), " ".join(report.warnings)


def test_coordinates_of_a_merged_axis_are_left_out():
    values = np.arange(24.0).reshape(2, 3, 4)
    axes = {"time": [1, 2], "y": ("y", [5, 6, 7], {"bounds": "y_bnds"}), "x": np.arange(4)}
    axes |= {"area": (("y", "x"), values[0]), "y_bnds": (("y", "nv"), np.eye(3, 2))}
    xr.Dataset({"v": (("time", "y", "x"), values)}, axes).to_netcdf("in.nc")
    for pattern, kept in [("t y x -> t (y x)", set()), ("... y x -> ... (y x)", {"area"})]:
        report = tpose.convert("in.nc", "out.nc", pattern, overwrite=True)
        assert "x, y, y_bnds" in " ".join(report.warnings)
        with netCDF4.Dataset("out.nc") as file:
            assert set(file.variables) == {"v", "time", *kept}
            assert set(file.dimensions) - {"nv"} == {"time", "y_x"}
            assert file["v"].dimensions == ("time", "y_x")
            assert set(getattr(file["v"], "coordinates", "").split()) == kept
            np.testing.assert_array_equal(file["v"], values.reshape(2, 12))


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_a_series_is_split_and_its_coordinate_is_not(target):
    xr.Dataset({"v": ("time", np.arange(6))}, {"time": np.arange(6.0)}).to_netcdf("in.nc")
    assert "time" in tpose.convert("in.nc", target, "(day hour=3) -> hour day").warnings[0]
    with xr.open_dataset(target) as found:
        expected = xr.Dataset({"v": (("hour", "day"), np.arange(6).reshape(2, 3).T)})
        xr.testing.assert_identical(found, expected)


def test_a_coordinate_stays_for_the_arrays_that_keep_its_axis():
    write_record("in.nc")
    report = tpose.convert("in.nc", "out.nc", rule="tas=(a b=2) lat lon -> a b lat lon")
    assert "time, time_bnds: kept for other arrays" in report.warnings[0]
    with netCDF4.Dataset("out.nc") as file:
        assert file["tas"].dimensions == ("a", "b", "lat", "lon")
        assert file["wind"].dimensions[0] == "time" and file["time"].shape == (4,)


def test_a_flip_exchanges_the_bounds_of_each_cell():
    write_record("in.nc")
    file, warnings = converted("in.nc", axes="-lat")
    assert file["lat_bnds"][...].tolist() == [[7, 6], [5, 4], [3, 2], [1, 0]] and not warnings
    assert (np.diff(file["time_bnds"][...]) > 0).all()


def test_attributes_that_sum_up_an_axis_are_worked_out_again_or_left_out():
    ranges = {"actual_range": np.array([0, 3], "f4")}
    write_record("in.nc", lon=ranges, wind=ranges)
    with netCDF4.Dataset("in.nc", "a") as file:
        file.setncatts({
            "time_coverage_start": "2000-01-01", "time_coverage_end": "2000-01-05",
            "time_coverage_duration": "P4D", "time_coverage_resolution": "P1D",
            "geospatial_lon_min": np.float32(0), "geospatial_lon_max": "3",
            "geospatial_lon_resolution": 1.0, "geospatial_lat_max": 3.0,
        })  # fmt: skip
    report = tpose.convert("in.nc", "out.nc", slice="time=1:3,lon=2::-2")
    with netCDF4.Dataset("out.nc") as file:
        assert {k: v for k, v in vars(file).items() if k != "title"} == {
            "time_coverage_start": "2000-01-02T00:00:00Z", "time_coverage_resolution": "P1D",
            "time_coverage_end": "2000-01-04T00:00:00Z", "geospatial_lon_min": 0,
            "geospatial_lon_max": "2.0", "geospatial_lat_max": 3,
        }  # fmt: skip
        assert file["lon"].actual_range.tolist() == [0, 2]
        assert "actual_range" not in file["wind"].ncattrs()
    (warning,) = report.warnings
    for name in ("actual_range of wind", "time_coverage_duration", "geospatial_lon_resolution"):
        assert name in warning
    file, warnings = converted("in.nc", flip="lon")
    assert not warnings and "actual_range" in file["wind"].attrs


@pytest.mark.parametrize("index", [np.s_[1:, 2:], np.s_[::-1, 1::2], np.s_[4:0:-3, ::-1]])
def test_a_geotransform_keeps_each_pixel_in_its_place(index):
    def centres(matrix, shape):
        rows, columns = np.indices(shape) + 0.5
        return np.tensordot(np.reshape(matrix, (2, 3)), [np.ones(shape), columns, rows], 1)

    before = [500, 10, 1, 900, 2, -20]
    crs = ((), 0, {"GeoTransform": " ".join(map(str, before))})
    band = (("y", "x"), np.zeros((5, 6)), {"grid_mapping": "crs"})
    xr.Dataset({"band": band, "crs": crs}).to_netcdf("in.nc")
    file, warnings = converted("in.nc", slice=index)
    after = np.array(file["crs"].attrs["GeoTransform"].split(), float)
    np.testing.assert_allclose(
        centres(after, file["band"].shape), centres(before, (5, 6))[:, *index]
    )
    assert not warnings


def test_dimension_scales_are_cut_with_their_axes():
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.arange(16).reshape(4, 4)
        for axis, name in [(0, "depth"), (1, "energy"), (1, "wavelength")]:
            file[f"scales/{name}"] = np.arange(4) * len(name)
            file[f"scales/{name}"].make_scale(name)
            file["v"].dims[axis].attach_scale(file[f"scales/{name}"])
    file, warnings = converted(range="wavelength=10..20", slice="::-2")
    assert file["v"][...].tolist() == [[13, 14], [5, 6]] and not warnings
    found = [[scale[...].tolist() for scale in axis.values()] for axis in file["v"].dims]
    assert found == [[[15, 5]], [[6, 12], [10, 20]]]
    file.close()
    file, _ = converted(slice=":, 2")
    assert file["scales/energy"][()] == 12 and file["v"].dims[0][0].name == "/scales/depth"


def test_a_reference_to_a_region_of_a_cut_array_is_refused():
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.eye(4)
        file.attrs["spot"] = file["v"].regionref[:2]
    with pytest.raises(tpose.TposeError, match="region of /v"):
        converted(flip=0)


@pytest.fixture
def plot():
    with h5py.File("in.h5", "w") as file:
        group = file.create_group("plot")
        group["counts"] = group["counts_errors"] = np.arange(64).reshape(4, 4, 4)
        group["angle"], group["energy"], group["tof"] = (
            np.arange(4),
            np.arange(4) * 10,
            np.arange(5),
        )
        group["energy_errors"] = np.arange(4) / 10
        group.attrs.update(
            NX_class="NXdata", signal="counts", axes=["angle", "energy", "tof"],
            angle_indices=0, energy_indices=1, tof_indices=2, default_slice=[".", "2", "."],
        )  # fmt: skip


def test_nexus_fields_are_cut_with_their_signal(plot):
    file, warnings = converted(slice="1:, :, 2:0:-1", range="energy=10..30", axes="1,0,2")
    group = file["plot"]
    assert not warnings and group["counts"].shape == group["counts_errors"].shape == (3, 3, 2)
    found = [group[name][...].tolist() for name in [*group.attrs["axes"], "energy_errors"]]
    assert found == [[10, 20, 30], [1, 2, 3], [3, 2, 1], [0.1, 0.2, 0.3]]
    assert list(group.attrs["default_slice"]) == ["1", ".", "."]
    assert group.attrs["angle_indices"] == 1


def test_nexus_axes_that_are_dropped_or_regrouped(plot):
    file, warnings = converted(slice="1, :, ::2")
    group = file["plot"]
    assert list(group.attrs["axes"]) == ["energy", "."] and "plot/tof" in warnings
    assert group["angle"][()] == 1 and group["energy"].shape == (4,) and "tof" not in group
    assert {k: v for k, v in group.attrs.items() if "indices" in k} == {"energy_indices": 0}
    file.close()
    file, warnings = converted(rule="*counts=a e t -> t (a e)")
    group = file["plot"]
    assert set(group) == {"counts", "counts_errors", "tof"} and "plot/energy_errors" in warnings
    assert list(group.attrs["axes"]) == ["tof", "."] and group["counts_errors"].shape == (4, 16)
    assert {k: v for k, v in group.attrs.items() if "indices" in k} == {"tof_indices": 0}


def test_hyperspy_axes_take_the_offset_and_the_step():
    with h5py.File("in.h5", "w") as file:
        file["s/data"] = np.zeros((4, 4, 6))
        for axis, (name, size) in enumerate([("y", 4), ("x", 4), ("energy", 6)]):
            file.create_group(f"s/axis-{axis}").attrs.update(name=name, size=size)
        file["s/axis-1/axis"] = [1, 2, 4, 8]
        file["s/axis-2"].attrs.update(offset=100.0, scale=0.5)
    file, warnings = converted(slice="0, ::-1, 5:0:-2")
    assert set(file["s"]) == {"data", "axis-0", "axis-1"} and "s/axis-0" in warnings
    assert file["s/axis-0/axis"][...].tolist() == [8, 4, 2, 1]
    assert dict(file["s/axis-1"].attrs) == {
        "name": "energy",
        "size": 3,
        "offset": 102.5,
        "scale": -1,
    }
    file.close()
    file, warnings = converted(axes="y x e -> (y x) e")
    assert "s/axis-0, s/axis-1" in warnings and set(file["s"]) == {"data", "axis-0", "axis-1"}
    assert (file["s/axis-0"].attrs["size"], file["s/axis-1"].attrs["offset"]) == (16, 100)


def test_a_hyperspy_expression_follows_by_its_argument_or_is_refused(command, refused):
    with h5py.File("in.h5", "w") as file:
        file["s/data"] = np.zeros(6)
        file.create_group("s/axis-0").attrs.update(expression="1 / x", size=6)
    assert "--exclude 's/axis-*'" in refused("in.h5", "a.h5", "--slice", "2:", status=2)
    command("in.h5", "a.h5", "--slice", "2:", "--exclude", "s/axis-*")
    assert h5py.File("a.h5")["s/data"].shape == (4,)
    with h5py.File("in.h5", "a") as file:
        file.create_group("s/axis-0/x").attrs.update(offset=1.0, scale=2.0, size=6)
    file, warnings = converted(slice="2:")
    assert dict(file["s/axis-0/x"].attrs) == {"offset": 5, "scale": 2, "size": 4} and not warnings


def test_data_exchange_cuts_rows_of_the_darks_but_not_their_angles():
    with h5py.File("in.h5", "w") as file:
        file["implements"] = "exchange"
        file["exchange/data"], file["exchange/theta"] = np.zeros((9, 4, 5)), np.arange(9) * 20
        file["exchange/data_dark"] = np.zeros((2, 4, 5))
    file, warnings = converted(range="theta=60..120", slice=":, 1")
    assert not warnings and file["exchange/theta"][...].tolist() == [60, 80, 100, 120]
    assert (file["exchange/data"].shape, file["exchange/data_dark"].shape) == ((4, 5), (2, 5))
    assert file["exchange/data"].attrs["axes"] == "theta:x"
    file.close()
    assert converted(slice="4:")[0]["exchange/data_dark"].shape == (2, 4, 5)


TAGS = {"axes": [{"key": key, "resolution": 2} for key in "zyx"]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"element_size_um": [2, 0.5, 0.25]}, {"element_size_um": [6, 0.25]}),
        ({"axes": "z:y:x"}, {"axes": "z:x"}),
        (
            {"resolution": np.array([100, 4, 4], "u1"), "offset": [1000, 0, 8]},
            {"resolution": [300, 4], "offset": [1100, 16]},
        ),
        ({"voxel_size": [4, 5], "offset": [0, 0]}, {"voxel_size": [5], "offset": [10]}),
        ({"dimension_units": ["4 nm", "nm", "nm"]}, {"dimension_units": ["12 nm", "nm"]}),
        ({"dims": [7, 8, 9]}, {"dims": [2, 7]}),
        (
            {"axistags": json.dumps(TAGS)},
            {"axistags": {"axes": [{"key": "z", "resolution": 6}, TAGS["axes"][2]]}},
        ),
        (
            {
                "transform": json.dumps(
                    {"axes": list("zyx"), "scale": [2, 3, 4], "translate": [1] * 3}
                )
            },
            {"transform": {"axes": ["z", "x"], "scale": [6, 4], "translate": [3, 9]}},
        ),
    ],
    ids=lambda attrs: next(iter(attrs)),
)
def test_attributes_of_each_axis_follow_a_cut(before, after):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("v", (7, 8, 9), "u1").attrs.update(before)
    file, warnings = converted(slice="1::3, 4, 2:")
    found = {
        key: json.loads(value) if str(value).startswith("{") else np.asarray(value).tolist()
        for key, value in file["v"].attrs.items()
    }
    assert found == after and not warnings


def test_a_voxel_size_is_not_guessed_for_a_split_axis():
    with h5py.File("in.h5", "w") as file:
        attrs = {"element_size_um": [2, 1, 1], "axes": "zyx"}
        file.create_dataset("v", (6, 4, 4), "u1").attrs.update(attrs)
    file, warnings = converted(axes="(t z=3) y x -> t z y x")
    assert file["v"].attrs["axes"] == "tzyx" and "element_size_um" in warnings


@pytest.mark.parametrize(
    ("key", "value", "spoiled_by"),
    [
        ("channel_names", ["red", "green", "blue"], {"flip"}),
        ("bands", "red, green, blue", {"flip"}),
        ("timestamps", np.arange(10), {"head", "tail", "step"}),
        ("sample_rate", 30000.0, {"step"}),
        ("start_time", 12.5, {"tail", "flip"}),
        ("n_frames", 10, {"head", "tail", "step"}),
        ("add_offset", 3.0, set()),
        ("valid_range", [0, 5], set()),
        ("title", "three short words", set()),
        ("gain", 10, set()),
    ],
)
def test_unknown_attributes_that_depend_on_positions_are_named(key, value, spoiled_by):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("v", (10, 3), "u1").attrs[key] = value
    cuts = {"head": ":5", "tail": "5:", "step": "::2", "flip": ":, ::-1"}
    named = {
        name for name, cut in cuts.items() if tpose.plan("in.h5", "out.h5", slice=cut).warnings
    }
    assert named == spoiled_by


def test_an_array_that_may_be_a_coordinate_of_a_cut_axis_stops_the_job():
    with h5py.File("in.h5", "w") as file:
        file["spectra"], file["wavelength"] = np.zeros((3, 5)), np.arange(5)
    with pytest.raises(tpose.UsageError, match="axis of wavelength"):
        converted(slice=":, 1:")
