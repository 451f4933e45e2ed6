"""Data behind external links, as in a detector's master file."""

import os

import h5py
import numpy as np
import pytest
import zarr

import tpose

FRAMES = np.arange(24, dtype="u2").reshape(2, 3, 4)


def write_master(path, to):
    with h5py.File(path, "w") as file:
        file["mask"], file["frames"] = np.zeros((3, 4), "u4"), h5py.ExternalLink(to, "/entry/data")


def write_frames(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("entry/data", data=FRAMES, chunks=(1, 3, 4), compression="gzip")
        file["entry/angle"], file["entry/alias"] = [0.5, 1.5], h5py.SoftLink("/entry/data")
        file["entry/angle"].make_scale("angle")
        file["entry/data"].dims[0].attach_scale(file["entry/angle"])
        file["entry/again"] = h5py.ExternalLink(os.path.basename(path), "/entry")


@pytest.mark.parametrize("absolute", [False, True])
def test_frames_beside_the_master_file_are_data(command, refused, absolute):
    os.mkdir("run")
    write_frames("run/frames.h5")
    write_master("run/master.h5", os.path.abspath("run/frames.h5") if absolute else "frames.h5")
    assert "frames.h5" in command("run/master.h5", "out.zarr", "-a", "1,2,0", "-n").out
    command("run/master.h5", "out.zarr", "-a", "1,2,0", "--verify")
    command("run/master.h5", "out.h5", "-a", "1,2,0", "--verify", "--extract", "*")
    with h5py.File("out.h5") as file:
        assert file["frames"][...].tolist() == FRAMES.transpose(1, 2, 0).tolist()
    assert zarr.open_group("out.zarr")["frames"][...].tolist() == FRAMES.transpose(1, 2, 0).tolist()
    for options in ((), ("--extract", "*")):
        refused("run/master.h5", "run/frames.h5", "-a", "...", "-f", *options)


def test_a_link_stays_a_link_in_hdf5(command, refused):
    os.mkdir("run")
    write_frames("run/frames.h5")
    write_master("run/master.h5", "frames.h5")
    assert "stay links" in command("run/master.h5", "out.h5", "-a", "1,0", "--verify").err
    command("-r", "run", "copy", "-a", "1,2,0")
    for path in ("out.h5", "copy/master.h5"):
        with h5py.File(path) as file:
            assert file.get("frames", getlink=True).filename == "frames.h5"
    with h5py.File("copy/master.h5") as file:
        assert file["frames"][...].tolist() == FRAMES.transpose(1, 2, 0).tolist()
    with h5py.File("run/master.h5", "a") as file:
        del file["mask"]
    assert "--extract '*'" in refused("run/master.h5", "bare.h5")


def test_a_linked_group_comes_with_its_scales_and_links():
    write_frames("frames.h5")
    with h5py.File("master.h5", "w") as file:
        file["run"] = h5py.ExternalLink("frames.h5", "/entry")
    assert tpose.convert("master.h5", "out.h5", "1,2,0", extract="*", verify=True).warnings == ()
    os.remove("frames.h5")
    with h5py.File("out.h5") as file:
        assert file["run/again/alias"] == file["run/data"]
        assert file["run/data"].dims[2][0][...].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("to", ["../private.h5", "{}/private.h5", "detour.h5", "pipe"])
def test_a_link_out_of_the_folder_is_not_followed(to):
    os.mkdir("run")
    os.mkfifo("run/pipe")
    write_frames("private.h5")
    with h5py.File("run/detour.h5", "w") as file:
        file["entry"] = h5py.ExternalLink("../private.h5", "/entry")
    write_master("run/master.h5", to.format(os.getcwd()))
    assert "link to" in tpose.convert("run/master.h5", "out.zarr", "...").warnings[0]
    assert list(zarr.open_group("out.zarr")) == ["mask"]


def test_the_mask_is_not_taken_for_frames_that_are_missing(command, refused):
    write_master("master.h5", "frames.h5")
    assert "master.h5:frames" in refused("master.h5", "out.npy")
    command("master.h5:mask", "out.npy")
