"""Chunked formats and whole datasets through the GPU, read back by their own libraries."""

import h5py
import numpy as np
import pytest
import zarr

import tpose
from tests.formats.oracles import ORACLES, load_hdf5, load_zarr
from tests.support import assert_same, random_array
from tpose.core.sizes import KIB
from tpose.kernels.gpu import streaming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
def test_a_verified_file_job_between_formats(cupy, moved, command, before, after):
    source, target = ORACLES[before], ORACLES[after]
    array = random_array((19, 23, 29), "f4")
    source.save(f"in{source.suffix}", array)
    paths = f"in{source.suffix}", f"out{target.suffix}"
    command(*paths, "-a", "1,2,0", "--device", "gpu", "-j", 2, "--verify", *target.options)
    assert_same(target.load(paths[1]), array.transpose(1, 2, 0))
    assert sum(moved) == array.nbytes


@pytest.mark.parametrize(("target", "load"), [("out.h5", load_hdf5), ("out.zarr", load_zarr)])
def test_a_file_job_in_two_passes(cupy, moved, tight, target, load):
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
    assert_same(load(target), maps.transpose(1, 2, 0))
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
    ORACLES["zarr 3"].save("in.zarr", random_array((30, 40), "i4"))
    monkeypatch.setattr(machine.cupy.cuda.Event, "synchronize", lambda self: None)
    assert "--verify found" in refused("in.zarr", "out.h5", "--device", "gpu", "--verify")
