"""Which arrays share an axis that the file does not name."""

import re
import shlex

import h5py
import numpy as np
import pytest
import xarray as xr
from safetensors.numpy import load_file, save_file

import tpose
from tests.support import assert_same, random_array

IMAGES = random_array((6, 4, 5, 3), "u1")
LABELS, MASKS = np.arange(6), random_array((6, 4, 5), "u1", 1)
NCHW = (0, 3, 1, 2)


def remedies(message):
    """The options that make the arrays follow, and those that leave them as they are."""
    found = re.search("If it is, add (.*); if not, add (.*) for no change there", message)
    return shlex.split(found[1]), shlex.split(found[2])


@pytest.mark.parametrize(
    ("options", "other", "index", "of_images"),
    [
        ("-a NHWC:NCHW --flip W", MASKS, np.s_[:, :, ::-1], np.s_[:, :, ::-1]),
        ("-a NHWC:NCHW --slice H=1", MASKS, np.s_[:, 1], np.s_[:, 1]),
        ("-a NHWC:NCHW --slice W=1:3", MASKS[0], np.s_[:, 1:3], np.s_[:, :, 1:3]),
        ("-a NHWC:NCHW --flip 1", MASKS[0], np.s_[::-1], np.s_[:, ::-1]),
        ("-a NHWC:NCHW --flip C", np.arange(3), np.s_[::-1], np.s_[..., ::-1]),
        ("--rule images=NHWC:NCHW --slice N=:2", LABELS, np.s_[:2], np.s_[:2]),
        ("--flip 2", MASKS, np.s_[:, :, ::-1], np.s_[:, :, ::-1]),
        ("--flip 3 --one-based", MASKS, np.s_[:, :, ::-1], np.s_[:, :, ::-1]),
        ("--slice :,:,1:", np.arange(5), np.s_[1:], np.s_[:, :, 1:]),
        ("-a 0,3,1,2 --flip 3", np.arange(3), np.s_[::-1], np.s_[..., ::-1]),
        ("--slice 1=2", MASKS, np.s_[:, 2], np.s_[:, 2]),
        ("-a 0,3,1,2 --slice 1=:2", MASKS, np.s_[:, :2], np.s_[:, :2]),
    ],
)
def test_an_axis_that_may_be_shared_stops_the_job_and_both_remedies_work(
    command, refused, options, other, index, of_images
):
    np.savez("in.npz", images=IMAGES, other=other)
    follow, stay = remedies(refused("in.npz", "out.npz", *options.split(), status=2))
    images = IMAGES[of_images]
    if "NCHW" in options or "0,3,1,2" in options:
        images = np.moveaxis(images, -1, 1)
    for remedy, wanted in ((follow, other[index]), (stay, other)):
        assert "warning" not in command("in.npz", "out.npz", "-f", *options.split(), *remedy).err
        assert_same(np.load("out.npz")["images"], images)
        assert_same(np.load("out.npz")["other"], wanted)


@pytest.mark.parametrize("options", ["-a NHWC:NCHW --concat W", "-a ... --concat 2"])
def test_a_join_asks_the_same_question(command, refused, options):
    np.savez("in.npz", images=IMAGES, masks=MASKS)
    join = "-f", "-o", "out.npz", "in.npz", "in.npz", *options.split()
    follow, stay = remedies(refused(*join, status=2))
    for remedy, wanted in ((follow, np.concatenate([MASKS] * 2, 2)), (stay, MASKS)):
        command(*join, *remedy)
        assert_same(np.load("out.npz")["masks"], wanted)
        assert np.load("out.npz")["images"].size == 2 * IMAGES.size


def test_a_cut_that_takes_everything_asks_nothing():
    np.savez("in.npz", images=IMAGES, masks=MASKS)
    tpose.convert("in.npz", "out.npz", slice="1=:100")
    assert_same(np.load("out.npz")["masks"], MASKS)


def test_a_name_that_only_rules_give_reaches_only_their_arrays(command, refused):
    q, o, norm = random_array((8, 8), "f4"), random_array((8, 8), "f4", 1), np.arange(8.0)
    save_file({"q": q, "o": o, "norm": norm}, "in.safetensors")
    job = ["in.safetensors", "out.safetensors", "-f", "--slice", "tp=1"]
    job += ["--rule", "q=(tp=2 o) i -> (tp o) i", "--rule", "o=o (tp=2 i) -> o (tp i)"]
    for remedy, wanted in zip(remedies(refused(*job, status=2)), (norm[4:], norm), strict=True):
        command(*job, *remedy)
        found = load_file("out.safetensors")
        for name, values in {"q": q[4:], "o": o[:, 4:], "norm": wanted}.items():
            assert_same(found[name], values)


def test_reordered_rows_warn_of_no_other_array():
    save_file({"q": random_array((8, 8), "f4"), "norm": np.ones(8, "f4")}, "in.safetensors")
    rule = {"q": "(h two=2 d=2) i -> (h d two) i"}
    assert not tpose.convert("in.safetensors", "out.safetensors", rule=rule).warnings


def test_the_first_axis_is_guessed_unless_a_rule_keeps_the_array():
    np.savez("in.npz", images=IMAGES, labels=LABELS, table=LABELS)
    tpose.convert("in.npz", "out.npz", "NHWC:NCHW", slice="N=:2", rule="table=...")
    assert_same(np.load("out.npz")["labels"], LABELS[:2])
    assert_same(np.load("out.npz")["table"], LABELS)


@pytest.mark.parametrize("name", ["all.nc", "all.zarr"])
def test_a_new_name_goes_to_every_array_that_shares_the_axis(name):
    np.savez("in.npz", images=IMAGES, labels=LABELS, mean=np.arange(7))
    tpose.convert("in.npz", name, "NHWC:NCHW", zarr_format=2 if "zarr" in name else None)
    tpose.convert(name, "part.nc", slice="N=4:")
    found = xr.load_dataset("part.nc")
    assert found.labels.dims == ("N",)
    assert_same(found.labels.values, LABELS[4:])
    assert_same(found.images.values, IMAGES[4:].transpose(NCHW))


@pytest.mark.parametrize("cut", ["N=:2", "N=3"])
def test_a_rule_joins_an_unnamed_axis_to_a_recorded_name(command, refused, cut):
    with h5py.File("in.h5", "w") as file:
        file["images"], file["boxes"] = IMAGES, MASKS[:, 0, :2]
        file["images"].dims[0].label = "N"
    follow, _ = remedies(refused("in.h5", "out.h5", "--slice", cut, status=2))
    command("in.h5", "out.h5", "--slice", cut, *follow)
    index = slice(2) if ":" in cut else 3
    with h5py.File("out.h5") as file:
        assert_same(file["images"][...], IMAGES[index])
        assert_same(file["boxes"][...], MASKS[index, 0, :2])


def test_made_up_names_of_netcdf_count_as_none(command, refused):
    boxes = random_array((6, 4), "f4")
    np.savez("in.npz", images=IMAGES, boxes=boxes)
    tpose.convert("in.npz", "in.nc", "...")
    job = "in.nc", "out.nc", "-f", "--slice", "1=:2"
    for remedy, wanted in zip(
        remedies(refused(*job, status=2)), (boxes[:, :2], boxes), strict=True
    ):
        command(*job, *remedy)
        found = xr.load_dataset("out.nc")
        assert_same(found.images.values, IMAGES[:, :2])
        assert_same(found.boxes.values, wanted)


def test_a_list_in_brackets_is_ambiguous(command, refused):
    np.save("in.npy", IMAGES)
    message = refused("in.npy", "out.npy", "--slice", "[3, 1, 2]", status=2)
    command("in.npy", "out.npy", *re.search(r"write (\S+) (\S+); ", message).groups())
    assert_same(np.load("out.npy"), IMAGES[3, 1, 2])


@pytest.mark.parametrize("twice", ["-a 1,0 --axes 0,1", "-j 1 -j 2", "--chunks 1,1 --chunks 2,2"])
def test_an_option_that_takes_one_value_is_refused_twice(refused, twice):
    np.save("in.npy", MASKS[0])
    assert "takes one value" in refused("in.npy", "out.h5", *twice.split(), status=2)
