"""Appends, grids and merges of every kind of source write no false label, and no wrong value."""

import itertools
import os
import random

import numpy as np
import pytest

import tpose
from tests.meaning.readers import READERS, read
from tests.meaning.sources import KINDS
from tests.meaning.test_labels_hold import attempt, compare_axes, compare_values  # noqa: F401


def write_tile(kind, path, spans):
    """`spans` has the positions that the file takes along some axes."""
    box = [slice(*spans.get(axis, (0, None))) for axis in range(len(kind.shape))]
    kind.write(path, kind.whole()[tuple(box)], [side.start for side in box])
    return path


def whole_of(kind):
    return read(write_tile(kind, f"whole{kind.suffix}", {}))


def check(before, target):
    after = read(target)
    compare_values(before, after)
    compare_axes(before, after)
    return after.stored


@pytest.mark.parametrize("name", KINDS)
def test_an_append_gives_what_a_join_gives(name, attempt):  # noqa: F811
    kind, rng, done = KINDS[name], random.Random(name), 0
    before, axes = whole_of(kind), range(len(kind.shape))
    for number, suffix in enumerate([".zarr", rng.choice([*READERS]), *[kind.suffix] * 2]):
        axis, other = rng.sample(axes, 2)
        spans = {"a": (0, 2), "b": (2, None)}
        old, new = (
            write_tile(kind, f"{k}{number}{kind.suffix}", {axis: s}) for k, s in spans.items()
        )
        options = rng.choice([[], ["--slice", f"{other}=1:"], ["--flip", other]])
        joined, grown = f"joined{number}{suffix}", f"grown{number}{suffix}"
        jobs = [
            ["--concat", axis, "-o", joined, old, new, *options],
            ["--concat", axis, "-o", grown, old, *options],
        ]
        if any(attempt(job) is None for job in jobs):
            continue
        if attempt(["--append", axis, "-o", grown, new, *options, "--verify"]) is None:
            assert suffix != kind.suffix or options, f"{new} is refused for {grown}"
            continue
        np.testing.assert_array_equal(check(before, grown), read(joined).stored)
        assert dict(read(grown).labels).keys() == dict(read(joined).labels).keys()
        assert attempt(["--append", axis, "-o", grown, new, *options]) is None
        done += 1
    assert done


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.has_origins])
def test_a_grid_of_tiles_is_the_whole(name, attempt):  # noqa: F811
    kind, rng = KINDS[name], random.Random(name)
    before, done = whole_of(kind), 0
    pairs = list(itertools.permutations(range(len(kind.shape)), 2))
    for number, axes in enumerate(rng.sample(pairs, len(pairs))):
        cells = list(itertools.product([(0, 2), (2, None)], repeat=2))
        os.mkdir(str(number))
        for place, cell in enumerate(rng.sample(cells, 4)):
            write_tile(kind, f"{number}/{place}{kind.suffix}", dict(zip(axes, cell, strict=True)))
        target, along = f"grid{number}{kind.suffix}", ["--concat", axes[0], "--concat", axes[1]]
        if attempt([*along, "-o", target, f"{number}/*{kind.suffix}", "--verify"]) is not None:
            np.testing.assert_array_equal(check(before, target), before.stored)
            if (done := done + 1) == 2:
                break
    assert done


@pytest.mark.parametrize("target", ["all.zarr", "all.h5", "all.npz"])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_source_is_merged_with_an_array(name, target, attempt):  # noqa: F811
    kind = KINDS[name]
    source = write_tile(kind, f"whole{kind.suffix}", {})
    np.save("extra.npy", np.arange(99))
    sources = [source, "extra.npy"][:: random.Random(name + target).choice([1, -1])]
    assert attempt(["--merge", "-o", target, *sources, "--verify"]) is not None
    arrays = tpose.plan(target, "copy.npz", "...").arrays
    found = {each.name: np.asarray(tpose.open(f"{target}:{each.name}")) for each in arrays}
    assert found["extra"].tolist() == list(range(99))
    assert any(np.array_equal(each, kind.whole()) for each in found.values())
