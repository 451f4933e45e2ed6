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
