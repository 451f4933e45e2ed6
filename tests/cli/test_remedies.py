"""A remedy shows the user's own names, and works when it is typed."""

import shlex

import h5py
import numpy as np
import pytest

import tpose


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("g/zarr.json", "out.zarr"),
        ("2 theta/counts", "out.mat"),
        ("__metadata__", "out.safetensors"),
        ("g/_nc4_non_coord_counts", "out.nc"),
    ],
)
def test_an_array_with_an_awkward_name_is_converted_alone(command, refused, name, target):
    with h5py.File("my data.h5", "w") as file:
        file["A"], file[name] = np.zeros((2, 2)), np.tri(3)
    example = refused("my data.h5", target, "-a", "1,0").rpartition("as in ")[2]
    ends = shlex.split(example.removesuffix(".\n"))
    assert ends == [f"my data.h5:{name}", f"{target}:x"]
    command(*ends, "-a", "1,0")
    with tpose.open(ends[1]) as view:
        assert np.array_equal(view[...], np.tri(3).T)
