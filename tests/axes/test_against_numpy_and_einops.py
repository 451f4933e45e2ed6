"""Seeded random selections and patterns, through every format."""

import random

import numpy as np
import pytest

import tpose
from tests.axes.cases import random_index, random_pattern, rearranged, spelled
from tests.formats.oracles import ORACLES
from tests.support import assert_same, random_array


def random_job(rng, array):
    """The flags of a job, and its result."""
    flips = [axis for axis in range(array.ndim) if rng.random() < 0.2]
    index = random_index(rng, array.shape)
    flags = ["--slice", spelled(index)]
    # A flip reverses what the slice leaves, so it is the same as flipping the positions taken.
    positions = [each[index] for each in np.indices(array.shape)]
    for axis in flips:
        flags += ["--flip", axis]
        positions[axis] = positions[axis].min() + positions[axis].max() - positions[axis]
    expected = np.asarray(array[tuple(positions)])
    if rng.random() < 0.8:
        inline, plain, lengths = random_pattern(rng, expected.shape)
        flags += ["--axes", inline]
        expected = rearranged(expected, plain, lengths)
    return flags, expected


@pytest.mark.parametrize("kind", ORACLES)
def test_every_format_in_and_out(kind, command):
    rng, reading = random.Random(kind), ORACLES[kind]
    for number in range(3):
        rank = rng.randint(max(2, reading.least_rank), 3)
        shape = tuple(rng.choice([4, 6, 9, 12, 13]) for _ in range(rank))
        array = random_array(shape, "i2", number)
        writing = rng.choice(list(ORACLES.values()))
        source, target = f"in{number}{reading.suffix}", f"out{number}{writing.suffix}"
        reading.save(source, array)
        ranks = [3] if writing.least_rank == 3 else [2, 3, 4]  # as ENVI and MRC want
        jobs = (random_job(rng, array) for _ in range(100))
        flags, expected = next(job for job in jobs if job[1].ndim in ranks)
        named = f"{source}:data" if kind == "netcdf" else source  # else it stays a dataset
        command(named, target, *flags, *reading.flags(array), *writing.options)
        found = writing.read(target, reading.shown(expected))
        if writing.suffix == ".ome.tif":  # tifffile hides its axes of length 1
            found, expected = found.squeeze(), expected.squeeze()
        assert_same(found.astype("i2"), expected)  # FITS has only the other byte order


def test_slices_follow_numpy():
    rng, array = random.Random(0), random_array((5, 1, 7, 6), "u2")
    np.save("in.npy", array)
    for _ in range(60):
        index = random_index(rng, array.shape)
        given = rng.choice([index, spelled(index)])
        tpose.convert("in.npy", "out.npy", slice=given, overwrite=True, verify=True)
        assert_same(np.load("out.npy"), np.asarray(array[index]))


def test_patterns_follow_einops_in_files_in_views_and_in_memory():
    rng = random.Random(0)
    for number in range(60):
        array = random_array([rng.choice([1, 2, 6, 12]) for _ in range(rng.randint(0, 4))], "u2")
        inline, plain, lengths = random_pattern(rng, array.shape)
        expected = rearranged(array, plain, lengths)
        np.save("in.npy", np.asfortranarray(array) if number % 3 == 0 and array.ndim else array)
        tpose.convert("in.npy", "out.npy", inline, overwrite=True, verify=True)
        assert_same(np.load("out.npy"), expected)
        assert_same(tpose.transpose(array, inline), expected)
        with tpose.open("in.npy") as view:
            assert_same(np.asarray(view.transpose(inline)), expected)
