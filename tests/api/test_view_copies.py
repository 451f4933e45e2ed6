"""A copied or pickled view opens its file again, and notices if the file has changed."""

import copy
import os
import pickle
import subprocess

import numpy as np
import pytest

import tpose
from tests.formats.oracles import ORACLES
from tests.support import assert_same, random_array

COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda view: pickle.loads(pickle.dumps(view)),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
@pytest.mark.parametrize("kind", ["npy", "hdf5 gzip", "zarr shards", "npz deflated"])
def test_a_copy_outlives_its_original(kind, copier, monkeypatch):
    oracle, array = ORACLES[kind], random_array((4, 5, 6))
    oracle.save(f"train{oracle.suffix}", array)
    oracle.save(other := os.path.abspath(f"val{oracle.suffix}"), np.zeros_like(array))
    with tpose.open(f"train{oracle.suffix}") as view:
        monkeypatch.chdir("/")
        copied = copier(view.transpose("CHW:HWNC"))
    with tpose.open(other), copied:  # the other file takes the original's descriptor
        assert copied.names == ("H", "W", "N", "C")
        assert_same(copied[...], array.transpose(1, 2, 0)[:, :, None])


@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr 3"])
def test_a_copy_notices_that_the_file_has_changed(kind):
    oracle = ORACLES[kind]
    oracle.save(path := f"a{oracle.suffix}", random_array((6, 6)))
    with tpose.open(path) as view:
        pickled = pickle.dumps(view)
    tpose.convert(path, path, "1,0", overwrite=True)
    with pytest.raises(tpose.TposeError, match="has changed"):
        pickle.loads(pickled)


def test_a_closed_view_says_so():
    np.save("a.npy", np.eye(3))
    with tpose.open("a.npy") as view:
        pass
    for use in (lambda: view[0], lambda: copy.deepcopy(view)):
        with pytest.raises(tpose.TposeError, match="is closed"):
            use()


def test_a_view_of_a_pipe_is_shared_but_not_opened_again():
    np.save("a.npy", array := random_array((3, 4)))
    with (
        subprocess.Popen(["cat", "a.npy"], stdout=subprocess.PIPE) as feeder,
        tpose.open(f"/dev/fd/{feeder.stdout.fileno()}") as view,
    ):
        assert_same(copy.copy(view)[...], array)
        with pytest.raises(tpose.TposeError, match="is a pipe"):
            pickle.dumps(view)
