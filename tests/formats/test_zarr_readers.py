"""Whatever metadata a source has, the store that we publish opens in the other readers of Zarr."""

import json
import random
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr

import tpose
from benchmarks.harness import measure
from tests.support import TPOSE, assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore")

NAN, INFINITY = float("nan"), float("inf")
NUMBERS = [-999, 255, 1.5, 1e300, NAN, -INFINITY]
TYPED = [
    np.float32(0.1), np.int16(-1), np.array([1.0, NAN]), np.array([7], "i4"), np.bytes_(b" "),
    np.bytes_(b"\xb0C"), np.bytes_(b"missing"),
]  # fmt: skip
HDF5_ONLY = [
    np.longdouble(1) / 3, 1j, True, np.uint64(2**64 - 1), np.array([b"a", b"\xff"]), "µ\n\"",
    np.full((2, 2), INFINITY), np.zeros(2, "i2,f4"), h5py.Empty("f4"), np.zeros((2, 0)),
]  # fmt: skip
JSON_ONLY = [
    None, [], [3], "NaN", "\ud800", {"\0": "a"}, {"a": [1, {"\udcb0": NAN}]}, 10**400, ["y", 1, 2],
    json.loads("[" * 150 + "]" * 150),
]  # fmt: skip
KEYS = ["_FillValue", "_FillValue", "_ARRAY_DIMENSIONS", "note", "k" * 250, "größe"]


def attributes(rng, values, keys=KEYS):
    return {rng.choice(keys): rng.choice(values) for _ in range(rng.randrange(4))}


def arrays(rng, types):
    for name in ("a", "b", "c"):
        shape = rng.choice([(2, 3), (3, 3), (3, 4)])
        yield name, rng.choice(types), np.arange(np.prod(shape)).reshape(shape) + 1


def write_hdf5(rng):
    values, keys = NUMBERS + TYPED + HDF5_ONLY, [*KEYS, b"\xe9t\xe9", "k" * 2000]
    expected = {}
    with h5py.File("in.h5", "w") as file:
        file.attrs.update(attributes(rng, values, keys))
        for name, dtype, data in arrays(rng, ["u1", ">i2", "f2", "f4", "c8", "?", "S2"]):
            expected[name] = data = data.astype(dtype)
            fill = rng.choice([None, data.flat[0]])
            array = file.create_dataset(name, data=data, fillvalue=fill)
            array.attrs.update(attributes(rng, values, keys))
            for axis in array.dims:
                axis.label = rng.choice(["x", "x", "y", "", "", "dim_0", "n" * 300, b"\xb5m"])
        file["a"].dims[0].label = "y"
    return "in.h5", expected


def write_classic_netcdf(rng):
    expected = {}
    with netCDF4.Dataset("in.nc", "w", format="NETCDF3_CLASSIC") as file:
        for length in (2, 3, 4):
            file.createDimension(f"n{length}", length)
        for name, dtype, data in arrays(rng, ["i1", "i2", "f4", "f8", "S1"]):
            expected[name] = data = data.astype(dtype)
            array = file.createVariable(name, data.dtype, [f"n{n}" for n in data.shape])
            array[...] = data
            for key, value in attributes(rng, NUMBERS + TYPED).items():
                array.setncattr(key.replace("_Fill", "XFill"), value)
    # netCDF4 would have checked the type of a `_FillValue`, but other writers do not.
    Path("in.nc").write_bytes(Path("in.nc").read_bytes().replace(b"XFill", b"_Fill"))
    return "in.nc", expected


def write_zarr(rng):
    version, values, expected = rng.choice([2, 3]), NUMBERS + JSON_ONLY, {}
    keys = [*KEYS, "\udce9"]
    group = zarr.create_group("in.zarr", zarr_format=version)
    group.attrs.update(attributes(rng, values, keys))
    for name, dtype, data in arrays(rng, ["u1", "i8", "f4", "c16", "?", "S2", "U2", "m8[s]"]):
        expected[name] = data = data.astype(dtype)
        attrs, names = attributes(rng, values, keys), [f"n{n}" for n in data.shape]
        if version == 2:
            group.create_array(name, data=data, attributes=attrs | {"_ARRAY_DIMENSIONS": names})
        else:
            group.create_array(name, data=data, attributes=attrs, dimension_names=names)
    return "in.zarr", expected


def read_with_tensorstore(path, version):
    spec = {
        "driver": "zarr3" if version == 3 else "zarr",
        "kvstore": Path(path).absolute().as_uri(),
    }
    return tensorstore.open(spec).result().read().result()


def assert_same_values(found, expected):
    assert_same(found.astype(found.dtype.newbyteorder("=")), expected)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("write", [write_hdf5, write_classic_netcdf, write_zarr])
def test_generated_metadata_leaves_the_store_readable(write, seed):
    source, expected = write(random.Random(seed))
    for version in (2, 3):
        target = f"out{version}.zarr"
        tpose.convert(
            source, target, rule=[f"{name}=1,0" for name in expected], zarr_format=version
        )
        group = zarr.open_group(target, mode="r")
        stored, masked = xr.open_zarr(target, decode_cf=False), xr.open_zarr(target, chunks=None)
        for name, data in expected.items():
            data = data.T.astype(data.dtype.newbyteorder("="))
            assert_same_values(group[name][...], data)
            assert_same_values(stored[name].values, data)
            if data.dtype.kind in "biufc":  # TensorStore lacks zarr-python's other types
                assert_same_values(read_with_tensorstore(f"{target}/{name}", version), data)
                missing = np.isnan(masked[name].values.astype(complex))
                assert np.array_equal(masked[name].values[~missing], data[~missing])
                assert set(data[missing].tolist()) <= {1, 3, 7}  # the generated missing values
            else:
                masked[name].load()


def convert_attributes(attrs, version=3, dtype="f4"):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file.create_dataset("v", data=np.ones((2, 3), dtype)).attrs.update(attrs)
    report = tpose.convert("in.h5:v", "out.zarr", "1,0", zarr_format=version, overwrite=True)
    return dict(zarr.open_array("out.zarr").attrs), " ".join(report.warnings)


@pytest.mark.parametrize(
    ("key", "value", "written", "phrase"),
    [
        ("units", np.bytes_(b"\xb0C"), r"\xb0C", "not UTF-8 in the attribute units"),
        (
            "limit",
            np.array([0, 1, INFINITY]),
            [0, 1, "Infinity"],
            "infinity in the attribute limit",
        ),
        ("missing_value", NAN, None, "the attribute missing_value"),
        ("scale_factor", np.float32(0.5), 0.5, "the type of the attribute scale_factor"),
        ("add_offset", np.array([2], "f4"), [2], "the type of the attribute add_offset"),
        ("_FillValue", "none", None, "the attribute _FillValue"),
        ("_FillValue", 1e300, None, "the attribute _FillValue"),
    ],
)
def test_an_attribute_that_changes_is_named(key, value, written, phrase):
    attrs, warnings = convert_attributes({key: value})
    assert attrs.get(key) == written
    assert phrase in warnings


def test_attributes_that_json_holds_arrive_unchanged_and_without_a_warning():
    table = np.arange(60000).reshape(3, 1, 20000)
    given = {"scale_factor": 0.1, "text": 'é"\\u0000": "v"\n' * 3000, "limit": -INFINITY}
    attrs, warnings = convert_attributes(given | {"table": table, "rows": table.T}, version=2)
    assert attrs == given | {"table": table.tolist(), "rows": table.T.tolist()}
    assert not warnings


def test_a_fractional_missing_value_does_not_mask_integers():
    attrs, warnings = convert_attributes({"_FillValue": 1.5}, dtype="i2")
    assert not attrs and "_FillValue" in warnings


def test_the_missing_value_of_characters_becomes_the_fill_value():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("y", 2), file.createDimension("x", 3)
        file.createVariable("c", "S1", ("y", "x"), fill_value=b"?")[0] = [b"a", b"b", b"c"]
    assert "_FillValue" in tpose.convert("in.nc", "out.zarr", "x,y").warnings[0]
    assert zarr.open_array("out.zarr/c").fill_value == b"?"
    found = xr.open_zarr("out.zarr", concat_characters=False)["c"].values
    assert found.tolist() == [[b"a", b"?"], [b"b", b"?"], [b"c", b"?"]]


def test_an_axis_name_with_two_lengths_stays_with_its_coordinate():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a", data=np.ones((4, 9))).dims[1].label = "x"
        file.create_dataset("x", data=np.arange(6)).dims[0].label = "x"
    report = tpose.convert("in.h5", "out.zarr", rule=["a=1,0"])
    assert "x of /a is written as x_9" in report.warnings[0]
    assert dict(xr.open_zarr("out.zarr").sizes) == {"x_9": 9, "dim_1": 4, "x": 6}


@pytest.mark.parametrize(("version", "names"), [(2, ("x", "x")), (3, ("x", "x_2"))])
def test_a_repeated_axis_name_is_kept_where_every_reader_allows_it(version, names):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", 3)
        file.createVariable("v", "f4", ("x", "x"))[...] = 1
    report = tpose.convert("in.nc", "out.zarr", rule=["v=1,0"], zarr_format=version)
    assert xr.open_zarr("out.zarr")["v"].dims == names
    assert ("x_2" in " ".join(report.warnings)) == (version == 3)


@pytest.mark.parametrize("name", ["n" * 256, "é" * 128, b"\xe9t\xe9", ".tpose-partial"])
def test_a_name_that_cannot_be_a_folder_is_refused(refused, name):
    with h5py.File("in.h5", "w") as file:
        file[name] = file["other"] = np.eye(2)
    assert "cannot hold an array or group named" in refused("in.h5", "out.zarr", "-a", "1,0")


def test_opaque_items_are_not_put_in_shards(command, refused):
    np.save("in.npy", array := random_array((4, 6), "V3"))
    assert "drop --shards" in refused(
        "in.npy", "out.zarr", "-a", "1,0", "--chunks", "2,2", "--shards", "4,4"
    )
    command("in.npy", "out.zarr", "-a", "1,0", "--chunks", "2,2")
    assert_same(zarr.open_array("out.zarr")[...], array.T)


def test_a_large_attribute_is_written_inside_the_cap():
    table = np.random.default_rng(1).random(1_500_000, "f4")
    with h5py.File("in.h5", "w", libver="latest") as file:
        file.create_dataset("v", data=np.eye(2)).attrs["table"] = table
    assert measure([*TPOSE, "in.h5:v", "out.zarr", "-a", "1,0", "-m", "192M"]).peak_mib <= 192
    assert_same(np.array(zarr.open_array("out.zarr").attrs["table"], "f4"), table)


@pytest.mark.parametrize(("options", "size"), [([], 4 << 20), (["--chunks", "1M"], 1 << 20)])
@pytest.mark.parametrize("source", ["in.h5:s", "in.zarr"])
def test_chunks_of_long_strings_hold_few_of_them(command, source, options, size):
    texts = np.array([f"{n:20000}" for n in range(600)], object).reshape(30, 20)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("s", data=texts, dtype=h5py.string_dtype())
    zarr.create_array("in.zarr", shape=texts.shape, dtype=str, chunks=(2, 20))[...] = texts
    command(source, "out.zarr", "-a", "1,0", *options)
    found = zarr.open_array("out.zarr")
    assert size / 4 <= np.prod(found.chunks) * 20000 <= size
    assert found[...].tolist() == texts.T.tolist()
