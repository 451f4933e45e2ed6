"""Chunked formats and whole datasets through the GPU, read back by their own libraries."""

import h5py
import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array
from tpose.core.sizes import KIB
from tpose.kernels.gpu import streaming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def oracles():
    """Each format's own library. A machine that is borrowed for its GPU may lack them."""
    return pytest.importorskip("tests.formats.oracles").ORACLES


@pytest.fixture
def moved(monkeypatch):
    """The size of each block that the device has permuted."""
    sizes, permute = [], streaming.GpuLane.permute

    def watched(lane, block):
        result = permute(lane, block)
        if result is not block:
            sizes.append(block.nbytes)
        return result

    monkeypatch.setattr(streaming.GpuLane, "permute", watched)
    return sizes


@pytest.mark.parametrize(("source", "result"), [("u1", "f4"), ("f4", "f2")])
def test_the_device_permutes_the_narrower_items_of_a_cast(cupy, moved, source, result):
    np.save("in.npy", array := random_array((19, 23, 29), "u1").astype(source))
    expected = (array / np.float32(255)).astype(result).transpose(2, 0, 1)
    options = {"divide": 255, "dtype": result, "device": "gpu"}
    tpose.convert("in.npy", "out.npy", "2,0,1", **options)
    assert_same(np.load("out.npy"), expected)
    assert sum(moved) == min(array.nbytes, expected.nbytes)
    assert_same(tpose.transpose(array, "2,0,1", **options), expected)


def test_lists_and_a_shuffle(cupy, moved):
    np.save("in.npy", array := random_array((19, 23, 29), "f4"))
    tpose.convert("in.npy", "out.npy", "2,0,1", slice="2=[5,0,5,9]", shuffle=0, device="gpu")
    expected = array[np.random.default_rng(0).permutation(19)][..., [5, 0, 5, 9]]
    assert_same(np.load("out.npy"), expected.transpose(2, 0, 1))
    assert sum(moved) == expected.nbytes


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("hdf5", "hdf5 gzip"),
        ("hdf5 gzip", "zarr shards"),
        ("zarr 2", "hdf5 zstd"),
        ("zarr shards", "zarr 3"),
        ("zarr 3", "hdf5"),
    ],
)
def test_a_verified_file_job_between_formats(cupy, oracles, moved, command, before, after):
    source, target = oracles[before], oracles[after]
    array = random_array((19, 23, 29), "f4")
    source.save(f"in{source.suffix}", array)
    paths = f"in{source.suffix}", f"out{target.suffix}"
    command(*paths, "-a", "1,2,0", "--device", "gpu", "-j", 2, "--verify", *target.options)
    assert_same(target.load(paths[1]), array.transpose(1, 2, 0))
    assert sum(moved) == array.nbytes


def test_the_pieces_of_a_split_are_permuted_on_the_device(cupy, moved, command):
    np.save("in.npy", array := random_array((19, 23, 29), "f4"))
    command("in.npy", "{}.npy", "-a", "1,2,0", "--split", "0=12", "--device", "gpu", "--verify")
    assert_same(np.load("1.npy"), array.transpose(1, 2, 0)[12:])
    assert sum(moved) == array.nbytes


def test_a_file_job_on_plain_hdf5(cupy, moved, command):
    array = random_array((19, 23, 29), "f4")
    with h5py.File("in.h5", "w") as file:
        file["values"] = array
    command("in.h5", "out.h5", "-a", "1,2,0", "--device", "gpu", "--verify")
    with h5py.File("out.h5") as file:
        assert_same(file["values"][...], array.transpose(1, 2, 0))
    assert sum(moved) == array.nbytes


@pytest.mark.parametrize(("target", "kind"), [("out.h5", "hdf5"), ("out.zarr", "zarr 3")])
def test_a_file_job_in_two_passes(cupy, oracles, moved, tight, target, kind):
    import zarr

    maps = random_array((96, 64, 64), "f4")
    zarr.create_array("in.zarr", data=maps, chunks=(1, 64, 64), compressors=None)
    tight(600 * KIB)
    report = tpose.convert(
        "in.zarr",
        target,
        "1,2,0",
        chunks="8,8,-1",
        compress="none",
        device="gpu",
        threads=2,
        verify=True,
    )
    assert len(report.plan.arrays[0].passes) == 2
    assert_same(oracles[kind].load(target), maps.transpose(1, 2, 0))
    assert len(moved) > 1 and sum(moved) >= maps.nbytes


def test_a_file_job_on_a_dataset_with_strings_and_absent_chunks(cupy, moved):
    words = np.array([["a", "bb", "ccc"], ["", "\u00e9", "f"]], object)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("words", data=words, dtype=h5py.string_dtype())
        file.create_dataset("sparse", (60, 80), ">i2", chunks=(10, 10), fillvalue=-1)[5:15, :7] = 3
        file["row"] = np.arange(5)
    tpose.convert("in.h5", "out.h5", "1,0", device="gpu", verify=True)
    with h5py.File("in.h5") as old, h5py.File("out.h5") as new:
        assert new["words"].asstr()[...].tolist() == words.T.tolist()
        for name in ("sparse", "row"):
            assert_same(new[name][...], old[name][...].T)
    assert moved


def test_verify_catches_a_file_job_that_the_device_got_wrong(machine, refused, monkeypatch):
    np.save("in.npy", random_array((30, 40), "i4"))
    monkeypatch.setattr(machine.cupy.cuda.Event, "synchronize", lambda self: None)
    assert "--verify found" in refused("in.npy", "out.h5", "--device", "gpu", "--verify")
    machine.discard_queued_work()
