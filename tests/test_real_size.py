"""The main job, at a size that takes the compiled kernel and the paths for large files."""

import numpy as np
import pytest
import zarr

from tests.support import assert_same, random_array, tpose_command

SHAPE, AXES = (200, 3, 256, 256), (0, 2, 3, 1)  # 150 MiB of float32, from NCHW to NHWC


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("out.npy", []),
        ("out.npy", ["--memory", "200M", "--verify"]),
        ("out.zarr", ["--chunks", "4,256,256,3", "--shards", "32,256,256,3"]),
    ],
)
def test_a_large_npy_file_is_permuted_as_numpy_permutes_it(target, options):
    np.save("in.npy", array := random_array(SHAPE))
    done = tpose_command("in.npy", target, "--axes", ",".join(map(str, AXES)), *options)
    assert done.returncode == 0, done.stderr
    found = np.load(target) if target.endswith(".npy") else zarr.open_array(target)[...]
    assert_same(found, np.ascontiguousarray(array.transpose(AXES)))


@pytest.mark.long
def test_positions_past_32_bits_are_reached():
    """The source has holes for its zeros, and the target leaves them out, so both are small."""
    shape, rng = (1700, 1600, 1601), np.random.default_rng(0)
    source = np.lib.format.open_memmap("in.npy", "w+", "u1", shape)
    places = [(1699, 1599, 1600), (1690, 3, 7), *map(tuple, rng.integers(0, shape, (20, 3)))]
    for mark, place in enumerate(places, 1):
        source[place] = mark
    del source
    options = "--chunks", "128,128,128", "--compress", "zstd", "--memory", "512M"
    done = tpose_command("in.npy", "out.zarr", "--axes", "0,2,1", *options)
    assert done.returncode == 0, done.stderr
    found = zarr.open_array("out.zarr")
    assert [found[z, x, y] for z, y, x in places] == list(range(1, len(places) + 1))
    assert found.nchunks_initialized <= len(places)
