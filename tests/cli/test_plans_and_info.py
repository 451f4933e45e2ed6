"""What `--info`, `--dry-run` and the summary tell a user."""

import json
import os
import re
import shlex

import h5py
import numpy as np
import pytest
import safetensors.numpy

import tpose
from tests.datasets.climate import write_record
from tests.support import assert_same, random_array


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def rows(table):
    """The cells of each row, by its first cell."""
    cells = (re.split(" {2,}", line) for line in table.splitlines())
    return {first: rest for first, *rest in cells}


@pytest.fixture
def resnet():
    shapes = {"conv1.weight": (8, 3, 7, 7), "fc.weight": (10, 16), "bn1.weight": (8,)}
    shapes |= {f"layer1.{n}.conv{k}.weight": (8, 8, 3, 3) for n in range(3) for k in (1, 2)}
    shapes["layer2.0.downsample.0.weight"] = (16, 8, 1, 1)
    tensors = {name: random_array(shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, "in.safetensors")
    return tensors


def test_info_shows_units_scales_and_the_ends_of_coordinates(command):
    write_record("in.nc", first_day=59, lat={"scale_factor": 0.5, "add_offset": 10.0})
    shown = command("--info", "in.nc").out
    for fact in ('units = "K"', "scale_factor = 0.5", "_FillValue = -1", "values: 10.0 .. 11.5"):
        assert fact in shown
    assert "values: 59.0 .. 62.0 (2000-02-29 .. 2000-03-03)" in shown
    document = strict_json(command("--info", "in.nc", "--json").out)
    arrays = {array["name"]: array for array in document["arrays"]}
    assert arrays["tas"]["attributes"] == list(arrays["tas"]["attribute_values"])
    assert arrays["wind"]["attribute_values"]["_FillValue"] == "NaN"
    assert (arrays["time"]["ends"], arrays["tas"]["ends"]) == ([59, 62], None)
    assert arrays["time"]["end_dates"] == ["2000-02-29T00:00:00", "2000-03-03T00:00:00"]
    assert document["groups"][0]["attribute_values"] == {"title": "a r\u00e9cord"}


def test_info_takes_any_attribute_and_cuts_what_is_long(command):
    with h5py.File("in.h5", "w", track_order=True) as file:
        attrs = file.create_dataset("x", data=np.eye(2), track_order=True).attrs
        attrs.update(
            escape="\x1b[2J\n",
            many=np.arange(5000),
            latin=np.bytes_(b"\xe9"),
            none=h5py.Empty("f4"),
            record=np.array([(1, 2.5)], "i2,f4"),
            reference=file.ref,
            wave=1j,
            tenth=np.float32(0.1),
        )
        attrs.update({f"a{number}": number for number in range(40)}, units="m")
    shown = command("--info", "in.h5").out
    assert "\x1b" not in shown and max(map(len, shown.splitlines())) < 160
    assert 'units = "m"' in shown and "a39 =" not in shown and "tenth = 0.1\n" in shown
    assert all(text in command("--info", "-v", "in.h5").out for text in ("a39 = 39", "4999]"))
    (array,) = strict_json(command("--info", "in.h5", "--json").out)["arrays"]
    assert array["attribute_values"]["many"] == list(range(5000))


@pytest.mark.parametrize("target", ["out.ome.zarr", "out.ome.tif"])
def test_info_shows_voxel_sizes(command, target):
    np.save("in.npy", np.zeros((4, 5, 6), "u2"))
    job = ("in.npy", target, "-a", "zyx:zyx", "--spacing", "z=2um,y=0.5um,x=0.25um")
    command(*job)
    assert "spacing: z 2 um, y 0.5 um, x 0.25 um" in command("--info", target).out.lower()
    (array,) = strict_json(command("--info", target, "--json").out)["arrays"]
    assert array["spacing"][2] == {"step": 0.25, "unit": "micrometer", "origin": 0}


def test_info_of_a_folder_tree(command, refused):
    os.makedirs("in/deep")
    np.save("in/deep/a.npy", np.eye(2))
    assert "add -r" in refused("--info", "in") and "add -r" in refused("in", "out", status=2)
    assert command("--info", "-r", "in").out.startswith("in/deep/a.npy [npy]  (2, 2)")


def test_the_plan_of_a_dataset_is_one_table_of_alike_arrays(command, resnet):
    job = ("in.safetensors", "out.safetensors", "--rule", "*.weight=OIHW:HWIO", "-n")
    table = command(*job).out
    expected = ["float32", "(8, 8, 3, 3)", "(3, 3, 8, 8)", "-", "1", "axes 2,3,1,0"]
    assert rows(table)["layer1.*.conv*.weight (6)"] == expected
    assert rows(table)["in all"][0].startswith("10 arrays, 1 pass") and "kernel" not in table
    assert command(*job, "-v").out.count("kernel") == len(resnet)


def test_arrays_that_a_rule_has_missed_are_named(resnet):
    report = tpose.convert("in.safetensors", "a.safetensors", rule="*conv*.weight=OIHW:HWIO")
    assert report.plan.unruled == ("layer2.0.downsample.0.weight",)
    assert all("no rule takes 1 array" in str(each) for each in (report, report.plan))
    on_purpose = ["*downsample*=...", "*conv*.weight=OIHW:HWIO"]
    assert tpose.plan("in.safetensors", "b.safetensors", rule=on_purpose).unruled == ()
    report = tpose.convert("in.safetensors", "b.safetensors", rule="*.weight=OIHW:HWIO")
    assert "no rule" not in str(report)
    for name, found in safetensors.numpy.load_file("b.safetensors").items():
        assert_same(found, resnet[name].transpose(2, 3, 1, 0) if found.ndim == 4 else resnet[name])


@pytest.mark.parametrize(
    ("axes", "note", "is_guess"),
    [
        ("0,2,3,1", " (perhaps NCHW to NHWC; a guess, since the axes have no names)", True),
        ("NCHW:NHWC", " (NCHW to NHWC)", False),
        ("TZYX:TYXZ", "", True),
    ],
)
def test_a_layout_that_nothing_names_is_a_guess(axes, note, is_guess):
    np.save("in.npy", np.zeros((2, 3, 4, 5)))
    plan = tpose.plan("in.npy", "out.npy", axes)
    assert rows(str(plan))["axes"] == [f"0,2,3,1{note}"]
    (array,) = plan.to_dict()["arrays"]
    assert (array["layout"], array["layout_is_guess"]) == ("NCHW to NHWC", is_guess)


def test_a_new_axis_is_not_guessed_to_be_a_channel():
    np.save("in.npy", np.zeros((2, 3, 4, 5)))
    assert tpose.plan("in.npy", "out.npy", "0,new,...").to_dict()["arrays"][0]["layout"] is None


def test_slices_flips_splits_and_merges_are_described(command):
    np.save("in.npy", np.zeros((9, 5, 3, 8)))
    job = ("in.npy", "out.npy", "--slice", "7:2:-2,4", "--flip", "2")
    job += ("-a", "n c (w p=2) -> n w (p c)")
    table = rows(command(*job, "-n").out)
    assert table["takes"] == ["axis 0=7:2:-2, axis 1=4, axis 2 flipped"]
    assert table["axes"] == ["3 3 (4 2) -> 3 4 (2 3)"]
    (array,) = json.loads(command(*job, "--json").out)["arrays"]
    assert array["steps"] == ["sliced", "flipped", "split", "permuted", "merged"]
    assert array["selection"][0] == {"start": 7, "step": -2, "count": 3}
    assert array["split"] == [[3], [], [3], [4, 2]]
    assert (array["axes"], array["merge"]) == ([0, 2, 3, 1], [1, 1, 2])


def test_the_summary_names_the_arrays_that_are_cut_along(command):
    np.savez("in.npz", images=np.zeros((6, 4, 4, 3)), labels=np.arange(6), classes=np.arange(2))
    summary = command("in.npz", "out.npz", "-a", "NHWC:NCHW", "--slice", ":2", "-v").err
    assert "1 sliced and permuted (images), 1 sliced (labels), 1 copied" in summary


@pytest.mark.parametrize(
    ("arguments", "remedy", "mended"),
    [
        ("a.npy b.npy out/", "-t out/", "a.npy b.npy {}"),
        ("a.npy b.npy out.npy -a ...", "-o out.npy", "a.npy b.npy --stack {} -a ..."),
        ("a.npy out.npy -a ... --compress zstd", ".zarr", "a.npy out{} -a ... --compress zstd"),
        ("a.npy out.npy --slice :1, ::2", "in quotes", "a.npy out.npy --slice ':1, ::2'"),
    ],
)
def test_a_remedy_works(command, refused, arguments, remedy, mended):
    for name in "ab":
        np.save(name, np.eye(2))
    assert remedy in refused(*arguments.split(), status=2).splitlines()[1]
    command(*shlex.split(mended.format(remedy)))


def test_a_rule_of_the_wrong_rank_shows_the_arrays_that_it_names(refused, resnet):
    for target in (["out.safetensors"], ["-t", "out"]):
        remedy = refused("in.safetensors", *target, "--rule", "fc*=0,2,1", status=2).splitlines()[1]
        assert "fc.weight shape (10, 16)" in remedy and "conv" not in remedy
