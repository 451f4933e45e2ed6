"""Cuts by the names of the parts of a split axis, against NumPy's reshape and indexing."""

import random

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import tpose
from tests.axes.cases import random_slice
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array

PATTERN = "(t z=5 c=3) y (x p=4) -> c t (y p) z x"


def expected(array, cuts):
    parts = array.reshape(-1, 5, 3, array.shape[1], array.shape[2] // 4, 4)
    cut = parts[tuple(cuts.get(name, slice(None)) for name in "tzcyxp")].transpose(2, 0, 3, 5, 1, 4)
    return cut.reshape(*cut.shape[:2], -1, *cut.shape[4:])


@pytest.mark.parametrize("source", ["in.npy", "in.npz", "in.h5", "in.zarr"])
def test_random_cuts_of_parts(source):
    rng, array = random.Random(source), random_array((60, 6, 28), "u2").copy()
    array[:20] = array[37:51, :, 9:] = 0  # so that the store is sparse
    np.save("in.npy", array)
    np.savez_compressed("in.npz", array)
    zarr.create_array("in.zarr", data=array, chunks=(7, 6, 9))
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("v", data=array, chunks=(2, 4, 5))
    for _ in range(12):
        lengths = {"t": 4, "z": 5, "c": 3, "x": 7, "p": 4}
        cuts = {n: random_slice(rng, lengths[n]) for n in rng.sample(list(lengths), 2)}
        step = rng.choice([1, -1])
        chunks = tuple(rng.randint(2, 9) for _ in range(5))
        flip = [0] * (step < 0)
        tpose.convert(
            source, "out.zarr", PATTERN, slice=cuts, flip=flip, chunks=chunks, overwrite=True,
            verify=True,
        )  # fmt: skip
        assert_same(load_zarr("out.zarr"), expected(array[::step], cuts))


@pytest.mark.parametrize("passes", [1, 2])
def test_a_journal_tells_two_cuts_of_a_part_apart(passes):
    array = random_array((120, 130, 140), "u4")
    np.save("in.npy", array)
    small_plans(passes)
    job = {"axes": PATTERN, "chunks": "1,4,100,4,20", "compress": "none"}
    interrupt("in.npy", "out.zarr", slice="z=1:", **job)
    with pytest.raises(tpose.TposeError, match="cannot resume"):
        tpose.convert("in.npy", "out.zarr", slice="z=:4", resume=True, **job)
    assert tpose.convert("in.npy", "out.zarr", slice="z=1:", resume=True, **job).resumed
    assert_same(load_zarr("out.zarr"), expected(array, {"z": slice(1, None)}))


def test_labels_lose_the_same_frames_without_being_split(command):
    frames, labels = random_array((30, 2, 2)), np.arange(60).reshape(30, 2)
    np.savez("in.npz", frames=frames, labels=labels)
    pattern = "(t z=5 c=3) y x -> t c z y x"
    command("in.npz", "out.npz", "-a", pattern, "--slice", "z=3:0:-2,c=1")
    with np.load("out.npz") as found:
        assert_same(found["frames"], frames.reshape(2, 5, 3, 2, 2)[:, 3:0:-2, 1])
        assert_same(found["labels"], labels.reshape(2, 5, 3, 2)[:, 3:0:-2, 1].reshape(4, 2))


def test_a_cut_part_is_no_whole_source(refused):
    np.save("in.npy", np.ones((30, 2, 4)))
    assert "holds the source" in refused("in.npy", "in.npy", "-f", "-a", PATTERN, "--slice", "z=:2")


def test_the_planes_of_a_tiff_follow_a_flipped_part():
    labels = [f"frame {number}" for number in range(6)]
    metadata = {"axes": "TYX", "Labels": labels}
    tifffile.imwrite("in.tif", np.zeros((6, 4, 4), "u1"), imagej=True, metadata=metadata)
    tpose.convert("in.tif", "out.tif", "(t z=3) y x -> t z y x", flip="z")
    with tifffile.TiffFile("out.tif") as file:
        assert file.imagej_metadata["Labels"] == [labels[n] for n in (2, 1, 0, 5, 4, 3)]
