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


def test_strings_and_bfloat16():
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
        (np.eye(2), {"resume": True}, "resume=True needs a source in a file"),
    ],
)
def test_what_cannot_be_written_truthfully_is_refused(source, options, words):
    with pytest.raises(tpose.TposeError, match=words):
        tpose.convert(source, "out.zarr", "...", **options)
    assert not contents()


def test_a_part_of_a_memmap_never_replaces_its_file():
    with pytest.raises(tpose.TposeError, match="holds the source"):
        tpose.convert(memmap(np.eye(4))[:2], "in.npy", overwrite=True)
