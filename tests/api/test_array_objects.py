"""Array objects as sources of `convert`."""

import dask.array
import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr

import tpose
from tests.support import PADDED, assert_same, contents, random_array

SHAPE, CHUNKS = (13, 22, 17), (4, 5, 17)
LABELLED = xr.DataArray(np.eye(2), {"a": [1, 2], "b": [3, 4]})


def memmap(values):
    np.save("in.npy", values)
    return np.load("in.npy", mmap_mode="r")


def hdf5(values, mode):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=CHUNKS)
    return h5py.File("in.h5", mode)["x"]


def view(values):
    np.save("in.npy", values.view(f"V{values.itemsize}").T.copy().view(values.dtype))
    return tpose.open("in.npy").T


OBJECTS = {
    "ndarray": lambda values: values,
    "strided": lambda values: np.repeat(values[::-1], 2, axis=1)[::-1, ::2],
    "fortran": np.asfortranarray,
    "memmap": memmap,
    "h5py": lambda values: hdf5(values, "r"),
    "h5py open for writing": lambda values: hdf5(values, "r+"),
    "zarr": lambda values: zarr.create_array("in.zarr", data=values, chunks=CHUNKS),
    "zarr in memory": lambda values: zarr.create_array({}, data=values, chunks=CHUNKS),
    "dask": lambda values: dask.array.from_array(values, ((6, 7), (2, 20), 17)),
    "xarray": xr.DataArray,
    "view": view,
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_every_kind_of_object_arrives_bit_for_bit(kind):
    values = random_array(SHAPE, "f4")
    source = OBJECTS[kind](values)
    tpose.convert(source, "whole.npy", (2, 0, 1), verify=True)
    tpose.convert(source, "out.zarr", (2, 0, 1))
    assert_same(np.load("whole.npy"), values.transpose(2, 0, 1))
    assert_same(zarr.open_array("out.zarr")[...], values.transpose(2, 0, 1))


@pytest.mark.parametrize("dtype", [PADDED, ">i2", "S3", "U2", "M8[s]", "c16"])
@pytest.mark.parametrize("kind", ["ndarray", "memmap", "view"])
def test_types_keep_their_bytes_in_small_blocks(tight, kind, dtype):
    values = random_array(SHAPE, dtype)
    source = OBJECTS[kind](values)
    tight(16 << 10 if kind == "ndarray" else 4 * values.nbytes)
    tpose.convert(source, "out.npy", (1, 2, 0))
    assert_same(np.load("out.npy"), values.transpose(1, 2, 0))


def test_a_lazy_array_is_asked_for_pieces_only():
    class Lazy:
        shape, dtype, chunks, largest = (64, 512, 1024), np.dtype("u1"), (1, 512, 1024), 0

        def __getitem__(self, box):
            piece = np.broadcast_to(np.arange(64, dtype="u1")[:, None, None], self.shape)[box]
            self.largest = max(self.largest, piece.nbytes)
            return piece

    tpose.convert(lazy := Lazy(), "out.npy", (1, 0, 2))
    assert lazy.largest <= 8 << 20
    assert np.array_equal(np.load("out.npy"), lazy[...].transpose(1, 0, 2))


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_changes_to_a_memmap_are_read_and_kept(mode):
    np.save("in.npy", np.zeros((40, 300, 1000), "u1"))
    mapped = np.load("in.npy", mmap_mode=mode)
    mapped[::3, 7] = 9
    expected = np.array(mapped)
    tpose.convert(mapped[1:, ::-1], "out.npy", (1, 0, 2))
    assert_same(np.load("out.npy"), expected[1:, ::-1].transpose(1, 0, 2))
    assert_same(np.array(mapped), expected)


def test_chunks_names_and_attributes_come_along():
    values = random_array(SHAPE, "u2")
    stored = hdf5(values, "r+")
    stored.attrs.update(units="K", flags=["a", "b"])
    for axis, name in zip(stored.dims, "tyx", strict=True):
        axis.label = name
    attrs = {"units": "K", "flags": ["a", "b"]}
    in_memory = zarr.create_array(
        {}, data=values, chunks=CHUNKS, dimension_names=tuple("tyx"), attributes=attrs
    )
    lazy = xr.DataArray(values, dims=tuple("tyx"), attrs=attrs).chunk({"t": 4, "y": 5})
    for source in (stored, in_memory, lazy):
        tpose.convert(source, "out.zarr", "t,x,y", overwrite=True)
        out = zarr.open_array("out.zarr")
        assert (out.chunks, out.metadata.dimension_names) == ((4, 17, 5), ("t", "x", "y"))
        assert dict(out.attrs) == attrs


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_the_coordinates_of_an_xarray_object_come_along(target, calendar):
    times = xr.date_range("2020-02-27", periods=4, freq="36h", calendar=calendar)
    coords = {"time": times, "site": ["a", "bc"], "height": ("site", [2.0, 10.0]), "run": 3}
    array = xr.DataArray(
        np.arange(8.0).reshape(4, 2), coords, ("time", "site"), "t", {"units": "K"}
    )
    for source in (array, array.to_dataset().assign_attrs(title="x")):
        tpose.convert(source, target, "site,time", overwrite=True)
        with xr.open_dataset(target) as found:
            xr.testing.assert_identical(found["t"], array.T)
            assert found.attrs == ({} if source is array else {"title": "x"})


def test_a_list_of_arrays_is_stacked():
    frames = [random_array((5, 6), seed=seed) for seed in range(3)]
    tpose.convert(frames, "out.npy", (1, 2, 0), stack=True)
    assert_same(np.load("out.npy"), np.stack(frames, -1))


def test_strings_and_bfloat16_keep_their_values():
    for dtype in (object, np.dtypes.StringDType()):
        texts = np.array([["a", "b\u00e9"], ["", "dd"]], dtype)
        tpose.convert(texts, "out.h5:x", (1, 0), overwrite=True)
        with h5py.File("out.h5") as file:
            assert file["x"].asstr()[...].tolist() == texts.T.tolist()
    weights = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    tpose.convert(weights, "out.safetensors:w", (1, 0))
    assert_same(safetensors.numpy.load_file("out.safetensors")["w"], weights.T)


def test_a_turned_view_names_the_attributes_that_may_be_stale():
    with h5py.File("in.h5", "w") as file:
        file["x"] = np.zeros((2, 3, 4))
        file["x"].attrs["voxel_size"] = [1, 2, 3]
    with tpose.open("in.h5:x") as stored:
        assert "voxel_size" in tpose.convert(stored.T, "out.zarr", "...").warnings[0]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (np.ma.masked_equal(np.eye(2), 0), {}, "mask would be lost"),
        (np.array([[1, None]]), {}, "not strings"),
        (dask.array.ones(4)[dask.array.ones(4) > 0], {}, "compute_chunk_sizes"),
        (dask.array.ones(4).map_blocks(np.float32, dtype="f8"), {}, "that it declares"),
        (dask.array.ma.masked_equal(dask.array.eye(2), 0), {}, "mask would be lost"),
        (LABELLED.stack(z=["a", "b"]), {}, "reset_index"),
        (LABELLED.groupby_bins("a", 2).sum(), {}, "a_bins of the DataArray has pandas' type"),
        (LABELLED.rename("m/s"), {}, "rename"),
        (xr.DataTree(), {}, "not an array"),
        (zarr.create_group({}), {}, "not an array"),
        (np.eye(2), {"resume": True}, "resume=True needs a source in a file"),
    ],
)
def test_what_cannot_be_written_truthfully_is_refused(source, options, words):
    with pytest.raises(tpose.TposeError, match=words):
        tpose.convert(source, "out.zarr", "...", **options)
    assert not contents()


def store(values):
    zarr.create_group("in.zarr").create_array("x", data=values)
    return "in.zarr"


def netcdf(values):
    xr.Dataset({"x": (("a", "b"), values)}).to_netcdf("in.nc")
    return "in.nc"


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (lambda values: memmap(values)[:2], "in.npy"),
        (lambda values: np.asarray(memmap(values))[:2], "in.npy"),
        (lambda values: tpose.open(store(values)), "in.zarr"),
        (lambda values: tpose.open(store(values)), "in.zarr:x"),
        (lambda values: tpose.open(f"{netcdf(values)}:x"), "in.nc:x"),
        (lambda values: tpose.open(netcdf(values)), "in.nc:x"),
        (lambda values: dask.array.from_zarr(store(values), "x")[1:], "in.zarr"),
        (lambda values: xr.merge([xr.open_dataset(netcdf(values)).x]), "in.nc"),
        (lambda values: xr.open_dataset(netcdf(values)).x, "in.nc:x"),
    ],
)
def test_a_part_of_an_object_never_replaces_the_file_behind_it(source, target):
    source = source(np.eye(4))
    before = contents()
    with pytest.raises(tpose.TposeError, match="holds the source"):
        tpose.convert(source, target, slice=":1", overwrite=True)
    with pytest.raises(tpose.TposeError, match="one of the sources"):
        tpose.convert([source, source], target, "...", concat=0, overwrite=True)
    assert contents() == before


def test_a_part_of_a_view_may_go_beside_its_array():
    tpose.convert(tpose.open(store(np.eye(4))), "in.zarr:y", slice=":1", overwrite=True)
    assert [zarr.open("in.zarr")[name].shape for name in "xy"] == [(4, 4), (1, 4)]


def test_an_xarray_array_keeps_its_name_and_a_coordinate_is_a_source_too():
    named = xr.DataArray(np.eye(2), dims=("a", "b"), name="x")
    lat = xr.Dataset(coords={"lat": [3.0, 2.0]}).lat
    for source in (named, lat):
        tpose.convert(source, "out.nc", "...", overwrite=True)
        xr.testing.assert_identical(xr.load_dataset("out.nc")[source.name], source)


def test_the_bounds_of_an_xarray_time_get_its_units():
    edges = np.array(["2020-01-01", "2020-02-01", "2020-03-01"], "M8[s]")
    bounds = np.stack([edges[:-1], edges[1:]], 1)
    time = ("time", edges[:-1] + np.diff(edges) // 2, {"bounds": "edges"})
    source = xr.Dataset({"edges": (("time", "nv"), bounds)}, {"time": time})
    tpose.convert(source, "out.nc", "...")
    stored = xr.load_dataset("out.nc", decode_times=False)
    dates = xr.coding.times.decode_cf_datetime(stored.edges.values, stored.time.units)
    assert (dates == bounds).all()


def test_the_ends_of_a_range_may_come_from_xarray():
    days = np.arange("2020-01-01", "2020-01-09", dtype="M8[D]").astype("M8[ns]")
    source = xr.DataArray(np.eye(8), {"time": days, "lat": np.linspace(0.1, 0.8, 8, dtype="f4")})
    ends = {"time": (source.time[2], source.time.max()), "lat": source.lat[2]}
    tpose.convert(source, "out.npy", range=ends)
    assert_same(np.load("out.npy"), np.eye(8)[2:, 2:3])


@pytest.mark.parametrize("empty", [{"slice": {}}, {"slice": ()}, {"flip": []}, {"range": {}}])
def test_an_empty_selection_keeps_the_order(empty):
    assert tpose.plan(np.ones((2, 3)), "out.npy", **empty).arrays[0].target.shape == (2, 3)
