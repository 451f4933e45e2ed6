import hdf5storage
import numpy as np
import pytest
import scipy.io

from tests.support import assert_same, random_array

REAL = np.arange(27.0).reshape(3, 3, 3)
ARRAYS = {
    "real": REAL,
    "single": (REAL + 1j / (REAL + 1)).astype("c8"),
    "logical": REAL % 4 == 1,
    "large": random_array((30, 40, 50), "i2"),
    "empty": np.zeros((0, 3, 5)),
}


@pytest.fixture(autouse=True)
def _saved(_in_empty_folder):
    content = {**ARRAYS, "matrix": np.eye(2, 3), "cell": np.array([REAL, "x"], object)}
    hdf5storage.savemat("in.mat", content, store_python_metadata=False)


@pytest.mark.parametrize("name", ARRAYS)
def test_the_result_is_matlabs_permute(command, name):
    assert str(ARRAYS[name].shape) in command("--info", f"in.mat:{name}").out
    assert not command(f"in.mat:{name}", "x.npy", "-a", "2,3,1", "--one-based", "--verify").err
    assert_same(np.load("x.npy"), ARRAYS[name].transpose(1, 2, 0))


@pytest.mark.parametrize(("axes", "shape"), [("2,1,3", (3, 2)), ("3,1,2", (1, 2, 3))])
def test_trailing_axes_of_length_one_are_implied(command, axes, shape):
    command("in.mat:matrix", "x.npy", "-a", axes, "--one-based")
    assert np.load("x.npy").shape == shape


def test_what_cannot_be_done(command, refused):
    scipy.io.savemat("old.mat", {"x": REAL})
    assert "-v7.3" in refused("old.mat", "x.npy")
    assert "--format hdf5" in refused("in.mat:real", "out.mat", status=2)
    assert "cell array" in refused("in.mat:cell", "x.npy")
    assert "cell array cell" in command("in.mat", "all.npz", "-a", "...").err
    assert sorted(np.load("all.npz")) == sorted([*ARRAYS, "matrix"])
