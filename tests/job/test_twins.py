"""Files that share a header skip its interpretation; those that only seem to share one do not."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import tpose
from tests.support import assert_same
from tpose import formats
from tpose.publish.staging import LocalStaging

PLANES = np.random.default_rng(0).integers(0, 4096, (8, 20, 30), "u2")
NAMES = [f"{number}.npy" for number in range(len(PLANES))]


@pytest.fixture
def opened(monkeypatch):
    """The paths of the files whose headers are interpreted."""
    paths, open_source = [], formats.open_source

    def noted(location, reading):
        paths.append(location.path)
        return open_source(location, reading)

    monkeypatch.setattr(formats, "open_source", noted)
    return paths


def save_planes(suffix=".npy", **options):
    names = [name.replace(".npy", suffix) for name in NAMES]
    for name, plane in zip(names, PLANES, strict=True):
        (np.save if suffix == ".npy" else tifffile.imwrite)(name, plane, **options)
    return names


@pytest.mark.parametrize("suffix", [".npy", ".tif"])
def test_a_stack_of_twins_interprets_two_headers(command, opened, suffix):
    names = save_planes(suffix)
    command("--stack", "-o", "out.npy", *names, "-a", "1,2,0")
    assert opened == names[:2]
    assert_same(np.load("out.npy"), PLANES.transpose(1, 2, 0))
    command("--stack", "-o", "verified.npy", *names, "-a", "...", "--verify")


def test_a_file_of_the_same_size_with_another_header_is_no_twin(command, refused):
    np.save(save_planes()[5], PLANES[5].astype(">u2"))
    command("--stack", "-o", "out.npy", *NAMES, "-a", "...")
    assert_same(np.load("out.npy"), PLANES)
    np.save(NAMES[5], PLANES[5].T.copy())
    assert "5.npy differ in the shape" in refused("--stack", "-o", "x.npy", *NAMES, "-a", "...")


def test_planes_with_another_pixel_size_or_a_sidecar_are_no_twins(refused):
    names = save_planes(".tif", resolution=(4, 4), resolutionunit="CENTIMETER")
    Path("6.tfw").write_text("1\n0\n0\n-1\n500\n600\n")
    assert "6.tif differ" in refused("--stack", "-o", "out.h5", *names, "-a", "...")
    os.remove("6.tfw")
    tifffile.imwrite("5.tif", PLANES[5], resolution=(2, 2), resolutionunit="CENTIMETER")
    assert "5.tif differ" in refused("--stack", "-o", "out.h5", *names, "-a", "...")


@pytest.mark.parametrize("options", [{}, {"format": "hdf5"}, {"slice": "3:9,::-2"}])
def test_a_folder_of_twins_is_planned_once(opened, options):
    batch = tpose.convert(save_planes(), axes="1,0", target_folder="out", **options)
    assert opened == NAMES[:1]
    assert [report.plan.source for report in batch.results] == NAMES
    for report, plane in zip(batch.results, PLANES, strict=True):
        (path,) = report.plan.targets
        if "format" in options:
            with h5py.File(path) as file:
                (found,) = (array[...] for array in file.values())
        else:
            found = np.load(path)
        assert_same(found, (plane[3:9, ::-2] if "slice" in options else plane).T)
    assert len(os.listdir("out")) == len(NAMES)


def test_odd_files_among_twins_take_the_usual_way(command):
    save_planes()
    os.mkdir("out")
    Path("out/2.npy").write_text("kept")
    np.save("4.npy", PLANES[4].reshape(30, 20))
    os.truncate("6.npy", 200)
    with pytest.raises(tpose.TposeError) as caught:
        tpose.convert(NAMES, axes="1,0", target_folder="out")
    assert [name for name, _ in caught.value.report.failures] == ["2.npy", "6.npy"]
    assert Path("out/2.npy").read_text() == "kept"
    assert_same(np.load("out/4.npy"), PLANES[4].reshape(30, 20).T)
    for number in 3, 5, 7:
        assert_same(np.load(f"out/{number}.npy"), PLANES[number].T)


def test_a_twin_that_changes_while_it_is_read_gets_no_target(monkeypatch):
    save_planes()
    place = LocalStaging.place

    def touching(staging, **given):
        found = place(staging, **given)
        if found.label.endswith("3.npy"):
            os.utime("3.npy", ns=(1, 1))
        return found

    monkeypatch.setattr(LocalStaging, "place", touching)
    with pytest.raises(tpose.TposeError, match=r"3\.npy changed while it was being read"):
        tpose.convert(NAMES, axes="1,0", target_folder="out")
    assert sorted(os.listdir("out")) == [name for name in NAMES if name != "3.npy"]


def test_a_value_that_cannot_be_cast_is_blamed_on_its_own_file():
    for number, name in enumerate(NAMES):
        np.save(name, np.full((2, 3), 300 if number == 5 else 1, "u2"))
    with pytest.raises(tpose.TposeError) as caught:
        tpose.convert(NAMES, axes="1,0", target_folder="out", dtype="uint8")
    ((name, error),) = caught.value.report.failures
    assert name == "5.npy"
    assert "0.npy" not in str(error)


def test_only_the_targets_that_are_named_so_are_ome_tiff():
    names = ["a.npy", "b.ome.npy", "c.npy"]
    for name in names:
        np.save(name, PLANES[0])
    tpose.convert(names, axes="1,0", target_folder="out", format="tiff")
    for name in names:
        with tifffile.TiffFile(f"out/{name.replace('.npy', '.tif')}") as file:
            assert file.is_ome == (".ome" in name)
