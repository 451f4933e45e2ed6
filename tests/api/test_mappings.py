"""Mappings of arrays as sources, `info`, and views in the workers of a data loader."""

import io
import json
import multiprocessing

import h5py
import numpy as np
import pytest
import zarr

import tpose
from tests.datasets.climate import write_record
from tests.support import assert_same, random_array

IMAGES, LABELS = random_array((4, 5, 6, 3), "u1"), np.arange(4)


def check(source):
    tpose.convert(source, "out.zarr", "NHWC:NCHW", slice={"N": [3, 1]}, verify=True, overwrite=True)
    found = zarr.open_group("out.zarr")
    assert_same(found["images"][...], IMAGES[[3, 1]].transpose(0, 3, 1, 2))
    assert_same(found["labels"][...], LABELS[[3, 1]])
    return found


def test_a_mapping_has_arrays_groups_and_attributes():
    source = {"images": IMAGES, "labels": [0, 1, 2, 3], "epoch": 7, "more": {"a/b": np.eye(2)}}
    found = check(source)
    assert found.attrs["epoch"] == 7
    assert_same(found["more/a/b"][...], np.eye(2))


@pytest.mark.parametrize("place", ["in.npz", io.BytesIO()], ids=["file", "memory"])
def test_an_npz_file(place):
    np.savez(place, images=IMAGES, labels=LABELS)
    with np.load(place if place == "in.npz" else io.BytesIO(place.getvalue())) as source:
        check(source)
    with pytest.raises(tpose.UsageError, match="closed"):
        check(source)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("group", ["/", "train"])
def test_an_h5py_group(mode, group):
    with h5py.File("in.h5", "w") as file:
        file.require_group(group).update(images=IMAGES, labels=LABELS)
        file[group].attrs["title"] = "cats"
    with h5py.File("in.h5", mode) as file:
        assert check(file[group]).attrs["title"] == "cats"


def test_the_file_behind_a_member_is_not_replaced():
    np.save("a.npy", IMAGES)
    with pytest.raises(tpose.TposeError):
        tpose.convert({"a": np.load("a.npy", "r")[:2]}, "a.npy", "...", overwrite=True)
    assert_same(np.load("a.npy"), IMAGES)


def test_odd_mappings_are_refused():
    circle = {}
    circle["a"] = circle
    odd = [{}, {"a": "a.npy"}, {"../a": LABELS}, {1: LABELS, "1": LABELS}, {"a": [LABELS]}]
    for source in [*odd, {"a": LABELS, "a/b": LABELS}, circle]:
        with pytest.raises(tpose.UsageError):
            tpose.convert(source, "out.h5", "...")


def test_info_is_what_the_command_prints(command):
    write_record("a.nc", 0)
    assert tpose.info("a.nc") == json.loads(command("--info", "--json", "a.nc").out)
    assert tpose.info({"x": IMAGES})["arrays"][0]["shape"] == [4, 5, 6, 3]
    with pytest.raises(FileNotFoundError):
        tpose.info("absent.nc")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.zarr", "a.tif"])
def test_a_view_that_has_been_read_survives_a_fork(name):
    tpose.convert(IMAGES, name, "...", compress=None if name == "a.npy" else "gzip")
    view = tpose.open(name).transpose("NHWC:NCHW")

    def read():
        for number in range(4):
            assert_same(view[number], IMAGES[number].transpose(2, 0, 1))

    read()
    workers = [multiprocessing.get_context("fork").Process(target=read, daemon=True) for _ in "ab"]
    for each in workers:
        each.start()
    for each in workers:
        each.join(60)
    assert [each.exitcode for each in workers] == [0, 0]
