"""However odd a name or an attribute is, the target opens with the right values, or is refused."""

import json
import os
import struct
import warnings

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr
import zarr

import tpose

NUMBERS = np.arange(10, 22).reshape(3, 4)
ARRAYS = [NUMBERS.astype(dtype) for dtype in ("i2", "f4", ">i4", "S1", "S2")]
NAMES = [
    "x" * 255, "x" * 256, "\u00e9" * 200, "x" * 70_000, "caf\udce9", "\ud800", " a", "a b", "-a",
    "a\0b", "e\u0301", "_nc4_non_coord_a", "a/b", ".", "", "y", "dim_3", "g",
]  # fmt: skip
KEYS = [
    "_FillValue", "_FillValue", "_FillValue", "missing_value", "scale_factor", "add_offset",
    "valid_min", "valid_range", "units", "coordinates", "bounds", "_Unsigned", "_Encoding", "dtype",
    "CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "_Netcdf4Dimid",
    "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict", "note",
    "_QuantizeBitRoundNumberOfSignificantBits",
]  # fmt: skip
TEXTS = ["", "z", "abc", "\udcb0C", "a\0b", "DIMENSION_SCALE", "\u00e9" * 40_000]
VALUES = [
    *TEXTS,
    1,
    1.5,
    1e300,
    float("nan"),
    [],
    [1, 2],
    [0.5] * 9000,
    True,
    ["a", "b"],
    [[1], [2]],
]
JSON_VALUES = [None, {}, {"a": [1]}, 10**30, [1, "a"], "\ud800", [[]], [[1], [2, 3]], [2**63, -1]]


def as_bytes(text):
    return text.encode(errors="surrogateescape")


def save_zarr(name, axis, array, attrs, root):
    group = zarr.open_group("in.zarr", mode="w", zarr_format=2)
    group.create_group("g")
    group.create_array(name, data=array, fill_value=None)
    for folder, own in {"": root, name: {**attrs, "_ARRAY_DIMENSIONS": [axis, "x"]}}.items():
        with open(os.path.join("in.zarr", folder, ".zattrs"), "w") as file:
            json.dump(own, file)
    return "in.zarr"


def save_hdf5(name, axis, array, attrs, root):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file.create_group("g")
        data = file.create_dataset(as_bytes(name), data=array)
        h5py.h5ds.set_label(data.id, 0, as_bytes(axis))
        for owner, own in ((file, root), (data, attrs)):
            for key, value in own.items():
                owner.attrs[as_bytes(key)] = np.bytes_(as_bytes(value)) if value in TEXTS else value
    return "in.h5"


def save_classic(name, axis, array, attrs, root):
    def spelled(text):  # SciPy writes names as Latin-1
        return as_bytes(text).decode("latin1")

    with scipy.io.netcdf_file("in.nc", "w") as file:
        file.createDimension(spelled(axis), 3), file.createDimension("x", 4)
        variable = file.createVariable(spelled(name), array.dtype, (spelled(axis), "x"))
        variable[:] = array
        for owner, own in ((file, root), (variable, attrs)):
            for key, value in own.items():
                setattr(owner, spelled(key), as_bytes(value) if value in TEXTS else value)
    return "in.nc"


def save_npz(name, _axis, array, _attrs, _root):
    np.savez("in.npz", **{name: array})
    return "in.npz"


def generated_source(rng, save):
    """A source with one array and odd metadata; the first that its own library agrees to write."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def name_or(usual):
        return pick(NAMES) if rng.random() < (1 if save is save_npz else 0.15) else usual

    def attributes(count):
        values = VALUES + JSON_VALUES * (save is save_zarr)
        return {name_or(pick(KEYS)): pick(values) for _ in range(count)}

    while True:
        array = pick(ARRAYS)
        try:
            return array, save(name_or("v"), name_or("y"), array, attributes(3), attributes(1))
        except (
            ValueError,
            TypeError,
            OSError,
            RuntimeError,
            LookupError,
            ArithmeticError,
            struct.error,
        ):
            continue


def only_variable(group):
    """The path and the object of the one variable below a group of netCDF4's or h5netcdf's."""
    found = [("", variable) for variable in group.variables.values()]
    for name, inner in group.groups.items():
        found += [(name, variable) for variable in inner.variables.values()]
    (one,) = found
    return one


def assert_values(found, expected):
    found, expected = np.asarray(found), expected.tolist()
    if found.dtype.kind in "OU":  # netCDF's own strings
        found = np.array(
            [[x if isinstance(x, bytes) else x.encode() for x in row] for row in found]
        )
    assert found.tolist() == expected


def assert_opens_as_netcdf(expected):
    with netCDF4.Dataset("out.nc") as file:
        group, variable = only_variable(file)
        for owner in (file, variable):
            assert list(vars(owner)) == owner.ncattrs()
        variable.set_auto_chartostring(False)
        assert variable[...].shape == expected.shape  # with masks and scales applied
        variable.set_auto_maskandscale(False)
        assert_values(variable[...], expected)
    with h5netcdf.File("out.nc") as file:
        _, variable = only_variable(file)
        dict(file.attrs), dict(variable.attrs)  # raises if one cannot be read
        assert_values(variable[...], expected)
    for engine in ("netcdf4", "h5netcdf"):
        xr.load_dataset("out.nc", engine=engine, group=group or None)
        plain = xr.load_dataset("out.nc", engine=engine, group=group or None, decode_cf=False)
        (variable,) = plain.variables.values()
        assert_values(variable.values, expected)


def assert_opens_as_hdf5(expected):
    found = []

    def visit(_name, item):
        dict(item.attrs)  # raises if one cannot be read
        if isinstance(item, h5py.Dataset) and item.ndim == 2:
            assert [len(axis) for axis in item.dims] in ([0, 0], [1, 1])  # 1 if it is netCDF
            found.append(item[...])

    with h5py.File("out.h5") as file:
        visit("/", file)
        file.visititems(visit)
    (values,) = found
    assert_values(values, expected)


@pytest.mark.parametrize(
    ("save", "count"), [(save_zarr, 30), (save_hdf5, 30), (save_classic, 20), (save_npz, 15)]
)
def test_generated_metadata_leaves_the_target_readable(save, count):
    published = {"out.nc": 0, "out.h5": 0}
    warnings.simplefilter("ignore")  # the readers have much to say about these files
    for seed in range(count):
        array, source = generated_source(np.random.default_rng(seed), save)
        for target, check in {
            "out.nc": assert_opens_as_netcdf,
            "out.h5": assert_opens_as_hdf5,
        }.items():
            print("seed", seed, target)  # shown on failure
            try:
                tpose.convert(source, target, "1,0", overwrite=True)
            except tpose.TposeError as error:
                # Only a name is a reason to refuse; an attribute is left out with a warning.
                assert "name" in error.cause and "cannot write" not in error.cause
                continue
            check(array.T)
            published[target] += 1
    assert min(published.values()) > count // 5


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [("i2", 7.0, 7), ("f4", 1e20, np.float32(1e20)), ("S1", "z", b"z"), ("S3", "no", "no")],
)
def test_a_fill_value_takes_the_type_of_its_variable(dtype, given, expected):
    source = save_hdf5("v", "y", NUMBERS.astype(dtype), {"_FillValue": given}, {})
    tpose.convert(source, "out.nc", "1,0")
    with netCDF4.Dataset("out.nc") as file:
        fill = file["v"].getncattr("_FillValue")
        assert fill == expected and (dtype[0] == "S" or fill.dtype == dtype)


@pytest.mark.parametrize(
    ("key", "value"),
    [("_FillValue", 1.5), ("_FillValue", [1, 2]), ("scale_factor", "abc"), ("x" * 300, 1)],
)
def test_an_attribute_that_is_left_out_is_named(key, value):
    source = save_hdf5("v", "y", NUMBERS, {key: value, "units": "abc"}, {})
    warned = " ".join(tpose.convert(source, "out.nc", "...").warnings)
    assert key[:20] in warned
    with netCDF4.Dataset("out.nc") as file:
        assert vars(file["v"]) == {"units": "abc"}
    tpose.convert(source, "out.h5", "...")
    with h5py.File("out.h5") as file:
        assert key in file["v"].attrs


def test_large_integers_beside_floats_are_not_rounded():
    numbers = [2**60 + 1, 0.5]
    tpose.convert(save_zarr("v", "y", NUMBERS, {"ids": numbers}, {}), "out.h5", "...")
    with h5py.File("out.h5") as file:
        assert json.loads(file["v"].attrs["ids"]) == numbers


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_characters_after_a_nul_travel_as_netcdf4_shows_them(form):
    with netCDF4.Dataset("in.nc", "w", format=form) as file:
        file.createDimension("x", 2)
        file.createVariable("v", "i2", ("x",)).note = np.bytes_(b"ab\0cd")
    with netCDF4.Dataset("in.nc") as file:
        shown = file["v"].note
    tpose.convert("in.nc", "out.zarr", "...")
    assert zarr.open("out.zarr")["v"].attrs["note"] == shown


def test_strings_that_are_not_utf8_are_refused_for_netcdf(refused):
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.array([[b"caf\xe9", b"tea"]], h5py.string_dtype("ascii"))
    assert "not UTF-8" in refused("in.h5", "out.nc", "-a", "1,0")
