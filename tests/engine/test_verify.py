"""--verify finds any wrong item, and decodes no chunk more than a few times."""

import math
import os
import re

import numpy as np
import pytest
import zarr

import tpose
from tests.support import contents, random_array
from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray
from tpose.core.box import cut_box, whole
from tpose.engine import compare as verify


class Counting(LazyArray):
    """An array in memory that counts the items of each chunk that a read touches."""

    def __init__(self, values, chunks):
        self.values, self.chunks, self.decoded = values, chunks, 0

    @property
    def access(self):
        working = 5 * math.prod(self.chunks) * self.values.itemsize
        return Access(tuple(range(self.values.ndim)), 3e-9, 5e-4, self.chunks, working=working)

    def read(self, box, out, work):
        self.decoded += sum(math.prod(self.chunks) for _ in cut_box(box, self.chunks))
        out[...] = self.values[box]


def compare(source, target, axes, stored=None):
    """With the least memory that a job would be let through with."""
    shape, dtype, progress = source.values.shape, source.values.dtype, []
    memory = verify.least_memory(shape, dtype.itemsize, source.access, target.chunks)
    found = verify.first_difference(
        source, target, shape, dtype, Permutation(axes), memory, progress.append, lambda: stored
    )
    assert found is not None or sum(progress) == source.values.nbytes
    return found


@pytest.mark.parametrize(
    ("source_chunks", "target_chunks"),
    [
        ((1, 96, 96), (1, 96, 96)),
        ((48, 96, 96), (8, 8, 8)),
        ((8, 8, 8), (96, 96, 50)),
        ((96, 96, 96), (96, 96, 96)),
        ((96, 3, 5), (96, 7, 2)),
    ],
)
def test_awkward_chunks_are_decoded_a_few_times_at_most(source_chunks, target_chunks):
    values, axes = random_array((96, 96, 96), "V8"), (2, 0, 1)
    source = Counting(values, source_chunks)
    target = Counting(values.transpose(axes).copy(), target_chunks)
    assert compare(source, target, axes) is None
    assert max(source.decoded, target.decoded) <= 10 * values.size
    target.values[95, 17, 40] = target.values[0, 0, 0]
    assert compare(source, target, axes) == (95, 17, 40)


@pytest.mark.parametrize("digest_cost", [-1.0, 1.0], ids=["by digests", "directly"])
def test_random_sparse_and_dense_arrays(monkeypatch, digest_cost):
    monkeypatch.setattr(verify, "DIGEST_BYTE", digest_cost)
    monkeypatch.setattr(verify, "CACHED_BYTES", 64)
    rng = np.random.default_rng(3)
    for seed in range(40):
        shape = tuple(rng.integers(4, 12, rng.integers(1, 4)).tolist())
        axes = tuple(rng.permutation(len(shape)).tolist())
        chunks = [tuple(rng.integers(1, 6, len(shape)).tolist()) for _ in range(2)]
        values, boxes = np.zeros(shape, "V4"), list(cut_box(whole(shape), chunks[0]))
        stored = [boxes[at] for at in rng.integers(len(boxes), size=2)] if seed % 2 else boxes
        for box in stored:
            values[box] = random_array(shape, "V4", seed)[box]
        source = Counting(values, chunks[0])
        target = Counting(values.transpose(axes).copy(), chunks[1])
        assert compare(source, target, axes, stored) is None
        place = [int(rng.integers(side.start, side.stop)) for side in stored[-1]]
        wrong = tuple(place[axis] for axis in axes)
        target.values[wrong] = b"none"
        assert compare(source, target, axes, stored) == wrong


def test_fill_values_that_differ_are_found_where_nothing_is_stored():
    source, target = (Counting(np.full((600, 600), n, "u4").view("V4"), (9, 9)) for n in (0, 1))
    assert compare(source, target, (1, 0), []) == (0, 0)


def test_a_cap_too_small_to_verify_is_refused_at_the_start(command, refused):
    array = zarr.create_array("in.zarr", shape=(4, 2048, 2048), chunks=(2, 2048, 2048), dtype="f4")
    array[0, 0, 0] = 1
    job, before = ("in.zarr", "out.npy", "-a", "0,2,1"), contents()
    command(*job, "-m", "256M", "--dry-run")
    message = refused(*job, "-m", "256M", "--verify")
    assert "with --verify" in message and contents() == before
    command(*job, "--verify", "-m", re.search(r"--memory (\w+)", message)[1])
    assert np.load("out.npy", "r")[0, 0, 0] == 1


@pytest.mark.parametrize("shape", [(3, 0, 2), (0,)])
def test_an_empty_raw_target(shape):
    np.save("in.npy", np.zeros(shape, "i2"))
    assert tpose.convert("in.npy", "out.bin", verify=True).verified
    assert os.path.getsize("out.bin") == 0
