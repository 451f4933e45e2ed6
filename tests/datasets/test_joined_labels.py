"""`--concat` by number on datasets whose axes have no names."""

import h5py
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.support import assert_same, random_array


def save(lengths, **makers):
    """One file for each length. A maker takes that length and a seed."""
    parts = [
        {name: make(length, seed) for name, make in makers.items()}
        for seed, length in enumerate(lengths)
    ]
    for number, part in enumerate(parts):
        np.savez(f"{number}.npz", **part)
    whole = {name: np.concatenate([part[name] for part in parts]) for name in makers}
    return [f"{number}.npz" for number in range(len(parts))], whole


def samples(*shape, dtype="u1"):
    return lambda length, seed: random_array((length, *shape), dtype, seed)


def constant(*shape):
    return lambda *_: random_array(shape, "f4")


@pytest.mark.parametrize("lengths", [(5, 5), (5, 2, 7), (0, 4), (4, 0, 4)])
@pytest.mark.parametrize("axis", [0, -4, "N"])
def test_whatever_is_as_long_as_the_images_is_joined(lengths, axis):
    files, whole = save(
        lengths, images=samples(6, 8, 3), masks=samples(6, 8, 1), labels=samples(dtype="i8"),
        boxes=samples(4, dtype="f4"), mean=constant(3),
    )  # fmt: skip
    assert not tpose.convert(files, "out.npz", "NHWC:NCHW", concat=axis, verify=True).warnings
    with np.load("out.npz") as found:
        for name in ("images", "masks"):
            assert_same(found[name], whole[name].transpose(0, 3, 1, 2))
        for name in ("labels", "boxes"):
            assert_same(found[name], whole[name])
        assert_same(found["mean"], whole["mean"][:3])


def test_labels_that_differ_only_in_the_last_source_are_joined():
    files, whole = save(
        (4, 4, 4), images=samples(2, 3), labels=lambda length, seed: np.full(length, seed // 2)
    )
    assert not tpose.convert(files, "out.npz", "0,2,1", concat=0).warnings
    assert_same(np.load("out.npz")["labels"], whole["labels"])


def test_a_table_that_matches_the_first_source_by_chance_is_written_once():
    files, whole = save((3, 5), images=samples(2, 3), mean=constant(3))
    assert not tpose.convert(files, "out.npz", "0,2,1", concat=0).warnings
    assert_same(np.load("out.npz")["mean"], whole["mean"][:3])


def test_equal_labels_are_joined_unless_their_rule_keeps_them():
    files, whole = save((4, 4), images=samples(2, 3), labels=constant(4))
    assert not tpose.convert(files, "out.npz", "0,2,1", concat=0).warnings
    assert_same(np.load("out.npz")["labels"], whole["labels"])
    tpose.convert(files, "once.npz", "0,2,1", concat=0, rule="labels=...")
    assert_same(np.load("once.npz")["labels"], whole["labels"][:4])


def test_labels_of_another_length_are_refused(refused):
    files, _ = save((4, 4), images=samples(2, 3), labels=lambda n, seed: np.arange(n - seed))
    message = refused("--concat", 0, "-o", "out.npz", *files, "-a", "0,2,1")
    assert "in 1.npz its length is 3, and that of images is 4" in message


def test_only_the_first_axis_is_shared(refused):
    files, _ = save((4, 4), images=samples(4, 3), labels=samples())
    join = "--concat", 1, "-o", "out.npz", *files, "-a", "0,2,1"
    assert "axis of labels" in refused(*join, status=2)
    assert "values of labels" in refused(*join, "--rule", "labels=...")


def test_each_split_has_labels_of_its_own():
    def fewer(make):
        return lambda length, seed: make(length - 2, seed)

    files, whole = save(
        (5, 6), x_train=samples(2, 3), y_train=samples(), x_test=fewer(samples(2, 3)),
        y_test=fewer(samples()),
    )  # fmt: skip
    tpose.convert(files, "out.h5", "...", concat=0)
    with h5py.File("out.h5") as file:
        for name, values in whole.items():
            assert_same(file[name][...], values)


def test_a_number_stands_for_the_name_that_all_arrays_give_it(refused):
    for number, other in enumerate(["time", "time", "run"]):
        values = random_array((2, 3), "i2", number)
        variables = {"u": (("time", "x"), values), "v": ((other, "x"), values[::-1])}
        xr.Dataset(variables, {"time": [2 * number, 2 * number + 1]}).to_netcdf(f"{number}.nc")
    tpose.convert(["0.nc", "1.nc"], "out.nc", "1,0", concat=0)
    wanted = xr.concat([xr.load_dataset(f"{number}.nc") for number in (0, 1)], "time")
    xr.testing.assert_identical(xr.load_dataset("out.nc"), wanted.transpose())
    message = refused("--concat", 0, "-o", "odd.nc", "2.nc", "2.nc", "-a", "1,0", status=2)
    assert "--concat time" in message
