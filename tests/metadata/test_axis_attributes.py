"""Attributes and groups that describe axes either follow them, or are named in a warning."""

import json

import h5py
import numpy as np
import pytest
import zarr

import tpose

VALUES = np.arange(60, dtype="u2").reshape(3, 4, 5)
ORDER = "1,2,0"  # not its own inverse, so a list that is permuted backwards is noticed


def tags(keys):
    return json.dumps({"axes": [{"key": key, "typeFlags": 2} for key in keys]}, indent=2)


def convert_hdf5(attrs, order=ORDER, values=VALUES):
    """The target array's attributes as plain values, and all the warnings as one text."""
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=values).attrs.update(attrs)
    warnings = tpose.convert("in.h5", "out.h5", order).warnings
    with h5py.File("out.h5") as file:
        found = {key: np.asarray(value).tolist() for key, value in file["x"].attrs.items()}
    return found, " ".join(warnings)


def convert_zarr(attrs, order=ORDER, values=VALUES, **options):
    zarr.create_array("in.zarr", data=values, attributes=attrs, **options)
    warnings = tpose.convert("in.zarr", "out.zarr", order).warnings
    return dict(zarr.open_array("out.zarr").attrs), " ".join(warnings)


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("axes", "theta:y:x", "y:x:theta"),
        ("axes", np.bytes_(b"theta:y:x"), "y:x:theta"),
        ("axes", "(z, y, x)", "(y, x, z)"),
        ("axes", "ZYX", "YXZ"),
        ("axes", '["z", "y", "x"]', '["y", "x", "z"]'),
        ("axes", ["z", "y", "x"], ["y", "x", "z"]),
        ("dims", "time lat lon", "lat lon time"),
        ("DimensionNames", "time,lon,lat", "lon,lat,time"),
        ("axistags", tags("zyx"), tags("yxz")),
        ("element_size_um", np.array([0.5, 0.25, 2], "f4"), [0.25, 2, 0.5]),
    ],
)
def test_a_known_attribute_follows_the_axes(key, before, after):
    found, warnings = convert_hdf5({key: before})
    value = found[key].decode() if isinstance(found[key], bytes) else found[key]
    assert (value, warnings) == (after, "")


def test_voxel_sizes_leave_out_the_channel_axis():
    attrs = {"axistags": tags("zyxc"), "element_size_um": [3.0, 2.0, 1.0]}
    found, warnings = convert_hdf5(attrs, "3,2,0,1", VALUES[..., None])
    assert found == {"axistags": tags("cxzy"), "element_size_um": [1, 3, 2]}
    assert not warnings


@pytest.mark.parametrize(
    ("shape", "order", "sizes"),
    [((2, 3, 4, 5), "czyx:xyzc", [1, 2, 3]), ((3, 4, 5, 2), "zyxc:cyxz", [2, 1, 3]),
     ((4, 5), "yx:xy", [1, 2])],
)  # fmt: skip
def test_a_pattern_says_which_axes_have_voxel_sizes(shape, order, sizes):
    found, warnings = convert_hdf5({"element_size_um": [3.0, 2.0, 1.0]}, order, np.zeros(shape))
    assert (found["element_size_um"], warnings) == (sizes, "")


def test_voxel_sizes_that_a_list_of_positions_ends_are_left_out_by_name():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=VALUES).attrs["element_size_um"] = [2.0, 1.0]
    (warning,) = tpose.convert("in.h5", "out.h5", "cyx:xyc", slice="y=[0,3,1]").warnings
    with h5py.File("out.h5") as file:
        assert "element_size_um" in warning and "element_size_um" not in file["x"].attrs


@pytest.mark.parametrize("attrs", [{"axes": "z:y:x"}, {"axistags": tags("zyx")}])
def test_an_order_can_use_the_names_that_an_attribute_lists(attrs):
    assert convert_hdf5(attrs, "y,x,z")[0].keys() == attrs.keys()
    with h5py.File("out.h5") as file:
        assert np.array_equal(file["x"], VALUES.transpose(1, 2, 0))


def test_sizes_along_a_merged_axis_are_left_out():
    attrs = {"element_size_um": [3.0, 2.0, 1.0], "resolution": [3, 2, 1]}
    found, warnings = convert_hdf5(attrs, "z y x -> (z y) x")
    assert not attrs.keys() & found.keys() and all(key in warnings for key in attrs)


def test_a_crop_has_no_origin_to_lose_where_only_sizes_are_recorded():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=VALUES).attrs["element_size_um"] = [0.5, 0.1, 0.2]
    assert not tpose.convert("in.h5", "out.h5", slice="1:,::-2").warnings
    with h5py.File("out.h5") as file:
        assert file["x"].attrs["element_size_um"].tolist() == [0.5, 0.2, 0.2]


def test_resolution_takes_offset_and_units_along():
    before = {"axes": [*"zyx"], "resolution": [40, 4, 8], "offset": [1, 2, 3], "units": [*"abc"]}
    after = {"axes": [*"yxz"], "resolution": [4, 8, 40], "offset": [2, 3, 1], "units": [*"bca"]}
    assert convert_zarr(before) == (after, "")


def test_a_transform_object_follows_as_a_whole():
    before = {"axes": [*"zyx"], "scale": [1, 2, 3], "translate": [4, 5, 6]}
    after = {"axes": [*"yxz"], "scale": [2, 3, 1], "translate": [5, 6, 4]}
    assert convert_zarr({"transform": before}) == ({"transform": after}, "")


def test_a_new_axis_gets_an_entry_or_ends_the_list():
    found, warnings = convert_zarr({"axes": "z:y:x", "resolution": [4, 2, 3]}, "2,new,0,1")
    assert found == {"resolution": [3, 1, 4, 2]}
    assert "left out: axes" in warnings
    assert "resolution" not in warnings


@pytest.mark.parametrize(
    ("more", "names"), [({"dimensions": [5, 4, 3]}, None), ({}, ["z", "y", "x"])]
)
def test_lists_that_count_from_the_fastest_axis_are_not_guessed_at(more, names):
    attrs = {"axes": [*"xyz"], "resolution": [4, 8, 40], **more}
    found, warnings = convert_zarr(attrs, dimension_names=names)
    assert found == attrs
    assert "axes of" in warnings
    assert "resolution of" in warnings


UNKNOWN = {
    "layout": "ZYX",
    "order_of_storage": "scan,detector,pulse",
    "note": "indexed as (z, y, x)",
    "spacing": "0.5 0.1 0.2",
    "calibration": [0.5, 0.1, 0.2],
    "original": "3x4x5",
    "meta": '{"acquisition": {"voxelSize": [1, 2, 3]}}',
    "places": '{"z": 0, "y": 1, "x": 2}',
    "channel_axis": 2,
    "cdelt1": 0.5,  # in capitals it would be a FITS keyword, and follow
    "affine": np.diag([1, 2, 3, 1]).tolist(),
    "axes": "y:x",
    "interleave": "bsq",
    "header": "<image><stored>z y x</stored></image>",
    "titles": "('two theta', 'y position', 'x position')",
    "settings": '{"binning": [1, 2, 4]}',
}
HARMLESS = {
    "units": "m s-1",
    "long_name": "wind along x, y, z",
    "date": "2024-03-05",
    "started": "12:30:45",
    "version": "1.2.3",
    "created": "2024-03-05T12:30:45Z",
    "doi": "https://doi.org/10.1000/182",
    "valid_range": [0, 100],
    "flag_values": [1, 2, 4],
    "flag_meanings": "good poor bad",
    "cell_methods": "time: lat: lon: mean",
    "n_dims": 3,
    "spacing_um": [2, 2, 2],
    "scale": 0.5,
    "sizes": '{"z": 3, "y": 4, "x": 5}',
}


@pytest.mark.parametrize("convert", [convert_hdf5, convert_zarr])
def test_other_attributes_are_kept_and_only_the_suspects_are_named(convert):
    found, warnings = convert(UNKNOWN | HARMLESS)
    assert found == UNKNOWN | HARMLESS
    assert [key for key in found if f"{key} of " in warnings and key in HARMLESS] == []
    assert [key for key in UNKNOWN if f"{key} of " not in warnings] == []


def test_nothing_is_stale_if_the_order_is_kept():
    assert convert_hdf5(UNKNOWN, "...") == (UNKNOWN, "")


def test_metadata_around_an_array_is_named():
    with h5py.File("in.h5", "w") as file:
        file["scan/image"], file["scan/spacing"] = VALUES, [1.0, 2.0, 3.0]
        file["scan/dim1"], file["scan/dim2"] = np.arange(3), np.arange(4)
        file["scan/exposures"] = [1.0, 2.0, 3.0]
        file.create_group("scan/axes")
        file.create_group("scan/setup").attrs["voxel_size"] = [1, 2, 3]
        file.attrs["dimension_order"] = "zyx"
    (warning,) = tpose.convert("in.h5", "out.h5", ORDER).warnings
    for name in ("spacing", "dim1", "dim2", "scan/axes", "voxel_size", "dimension_order"):
        assert name in warning
    assert "exposures" not in warning

    (warning,) = tpose.convert("in.h5:scan/image", "in.h5:scan/image", overwrite=True).warnings
    assert "spacing" in warning


def test_data_exchange_gains_the_attribute_that_another_order_needs():
    with h5py.File("in.h5", "w") as file:
        file["implements"] = "exchange"
        file["exchange/data"] = file["exchange/data_dark"] = VALUES
    assert not tpose.convert("in.h5", "out.h5", "1,0,2").warnings
    with h5py.File("out.h5") as file:
        assert file["exchange/data"].attrs["axes"] == "y:theta:x"
        assert file["exchange/data_dark"].attrs["axes"] == "y:theta_dark:x"


@pytest.fixture
def hyperspy():
    with h5py.File("in.h5", "w") as file:
        signal = file.create_group("Experiments/scan")
        signal["data"] = VALUES
        for place, name in enumerate(["y", "x", "energy"]):
            attrs = {"name": name, "size": 3 + place, "index_in_array": place}
            signal.create_group(f"axis-{place}").attrs.update(attrs)
        signal["axis-2/axis"] = [1.0, 2, 4, 8, 16]  # an axis whose steps are uneven


@pytest.mark.usefixtures("hyperspy")
@pytest.mark.parametrize("options", [{}, {"extract": "*/data"}])
@pytest.mark.parametrize("target", ["out.h5", "out.zarr"])
def test_hyperspy_groups_trade_names(target, options):
    assert not tpose.convert("in.h5", target, ORDER, verify=True, **options).warnings
    root = h5py.File(target) if target.endswith(".h5") else zarr.open_group(target)
    signal = root["Experiments/scan"]
    assert np.array_equal(signal["data"][:], VALUES.transpose(1, 2, 0))
    assert [dict(signal[f"axis-{place}"].attrs) for place in range(3)] == [
        {"name": "x", "size": 4, "index_in_array": 0},
        {"name": "energy", "size": 5, "index_in_array": 1},
        {"name": "y", "size": 3, "index_in_array": 2},
    ]
    assert signal["axis-1/axis"][:].tolist() == [1, 2, 4, 8, 16]
    assert "axis" not in signal["axis-2"]


@pytest.mark.usefixtures("hyperspy")
def test_hyperspy_has_a_group_for_each_axis(refused):
    tpose.convert("in.h5", "out.h5", "new,2,1,0")
    with h5py.File("out.h5") as file:
        groups = [file[f"Experiments/scan/axis-{axis}"].attrs for axis in range(4)]
        assert [each["size"] for each in groups] == [1, 5, 4, 3] and groups[1]["name"] == "energy"
    data = "in.h5:Experiments/scan/data"
    assert "whole file" in refused(data, data, "-f", status=2)


def test_a_level_that_leaves_its_image_keeps_its_voxel_sizes():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=VALUES).attrs["element_size_um"] = [0.5, 0.1, 0.2]
    tpose.convert("in.h5:x", "image.ome.zarr", "ZYX:ZYX")
    tpose.convert("image.ome.zarr:0", "out.h5:x", "y,z,x")
    with h5py.File("out.h5") as file:
        assert file["x"].attrs["element_size_um"].tolist() == [0.1, 0.5, 0.2]
    assert "spacing along" in " ".join(tpose.convert("image.ome.zarr:0", "out.npy").warnings)


@pytest.mark.parametrize("options", [{}, {"extract": ["base", "name"]}])
def test_characters_move_unless_their_last_axis_spells_a_string(options):
    letters = (VALUES[0] + 65).astype("u1").view("S1")
    group = zarr.open_group("in.zarr", zarr_format=2)
    for name, values, last in [
        ("base", letters, "sample"),
        ("depth", VALUES[0], "sample"),
        ("name", letters, "length"),
    ]:
        attrs = {"_ARRAY_DIMENSIONS": ["variant", last]}
        group.create_array(name, data=values, fill_value=None, attributes=attrs)
    tpose.convert("in.zarr", "out.zarr", "...,variant", **options)
    result = zarr.open_group("out.zarr")
    assert np.array_equal(result["base"][:], letters.T)
    assert np.array_equal(result["name"][:], letters)
