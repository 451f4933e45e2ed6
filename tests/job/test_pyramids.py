"""Pyramids, against TensorStore's `downsample`, ome-zarr-models and tifffile."""

import os
import shlex

import numpy as np
import pytest
import tifffile
import zarr
from ome_zarr_models import open_ome_zarr

import tpose
from tests.arrays.test_binned import downsampled, either_road, sample  # noqa: F401
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.support import assert_same, tune
from tpose.arrays import reducing

VOLUME = sample((9, 45, 70), "u2")
IMAGE = "--axes ZYX:ZYX --spacing z=2um,y=0.5um,x=0.5um"
PLANES = (1, 2, 2)


def pyramid(full, *bins, method="mean"):
    levels = [full]
    for sizes in bins:
        levels.append(downsampled(levels[-1], sizes, method))
    return levels


def datasets(path):
    group = zarr.open_group(path, mode="r")
    return group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]


def assert_levels(path, expected, series=0):
    if path.endswith(".tif"):
        with tifffile.TiffFile(path) as file:
            assert file.is_ome
            found = [level.asarray() for level in file.series[series].levels]
    else:
        open_ome_zarr(zarr.open_group(path, mode="r"))
        found = [zarr.open_array(f"{path}/{each['path']}")[...] for each in datasets(path)]
    assert [each.shape for each in found] == [each.shape for each in expected]
    for mine, theirs in zip(found, expected, strict=True):
        assert_same(mine, theirs)


@pytest.mark.parametrize(
    "options",
    ["", "--chunks 1,15,7", "--chunks 3,8,8 --shards 3,16,24", "--zarr-format 2 --chunks 4,16,-1"],
)
def test_coarse_axes_wait_for_the_finest(command, either_road, options):  # noqa: F811
    np.save("in.npy", VOLUME)
    result = command("in.npy", "a.ome.zarr", *f"{IMAGE} --levels 4 --verify -v {options}".split())
    assert_levels("a.ome.zarr", pyramid(VOLUME, PLANES, PLANES, (2, 2, 2)))
    scale, start = datasets("a.ome.zarr")[3]["coordinateTransformations"]
    assert (scale["scale"], start["translation"]) == ([4, 4, 4], [1, 1.75, 1.75])
    assert "warning" not in result.err
    assert "level 3" in result.err


@pytest.mark.parametrize("options", ["", "--compress gzip", "--chunks 1,16,32 --compress zstd"])
def test_ome_tiff_keeps_its_levels_in_each_page(command, either_road, options):  # noqa: F811
    np.save("in.npy", VOLUME)
    command("in.npy", "a.ome.tif", *f"{IMAGE} --levels 3 --verify {options}".split())
    assert_levels("a.ome.tif", pyramid(VOLUME, PLANES, PLANES))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("target", ["a.ome.zarr", "a.ome.tif"])
def test_blocks_split_no_bin(monkeypatch, passes, target):
    monkeypatch.setattr(reducing, "WORKING", 0)
    monkeypatch.setattr("tpose.engine.pyramid.TILE_BYTES", 1 << 14)
    big = np.resize(VOLUME, (301, 303, 11))
    np.save("in.npy", big)
    small_plans(passes, 1 << 20)
    chunks = (3, 75, 101) if "zarr" in target else None
    tpose.convert("in.npy", target, "XYZ:ZYX", levels=3, chunks=chunks, compress="none")
    sizes = (2, 2, 2) if chunks else PLANES
    assert_levels(target, pyramid(big.T, sizes, sizes))


def test_auto_ends_at_256_pixels_and_keeps_colours(command, either_road):  # noqa: F811
    photo = sample((300, 1025, 3), "u1")
    tifffile.imwrite("in.tif", photo, photometric="rgb")
    command("in.tif", "a.ome.tif", "--levels", "auto", "--verify")
    assert_levels("a.ome.tif", pyramid(photo, *[(2, 2, 1)] * 3))


def test_levels_follow_bins_casts_and_orders(command):
    np.save("in.npy", VOLUME)
    options = "-a ZYX:ZXY --bin Z=3 --dtype float32 --divide 7 --levels 2 --verify"
    command("in.npy", "a.ome.zarr", *options.split())
    full = downsampled(VOLUME, (3, 1, 1)).transpose(0, 2, 1) / np.float32(7)
    assert_levels("a.ome.zarr", pyramid(full, (2, 2, 2)))


def test_a_level_may_wait_in_scratch(command):
    big = np.resize(VOLUME, (4, 2048, 2048))
    np.save("in.npy", big)
    tune(resident_memory=lambda: 0, block_memory=40 << 20)
    command("in.npy", "a.ome.tif", *IMAGE.split(), "--levels", "3", "--memory", "40M")
    assert_levels("a.ome.tif", pyramid(big, PLANES, PLANES))


def with_labels(command, classes):
    np.save("in.npy", VOLUME)
    np.save("cells.npy", classes)
    command("in.npy", "a.ome.zarr", *IMAGE.split())
    command("cells.npy", "cells.ome.zarr", *IMAGE.split())
    zarr.open_group("a.ome.zarr").create_group(
        "labels", attributes={"ome": {"version": "0.5", "labels": ["cells"]}}
    )
    os.rename("cells.ome.zarr", "a.ome.zarr/labels/cells")
    group = zarr.open_group("a.ome.zarr/labels/cells")
    group.attrs["ome"] = group.attrs["ome"] | {"image-label": {}}


def test_labels_take_their_mode_and_a_binned_pyramid_is_made_anew(command):
    classes = sample(VOLUME.shape, "u4", few=True)
    with_labels(command, classes)
    command("a.ome.zarr", "b.ome.zarr", "--levels", "3", "--verify")
    assert_levels("b.ome.zarr/labels/cells", pyramid(classes, PLANES, PLANES, method="mode"))
    result = command("b.ome.zarr", "c.ome.zarr", "--bin", "z=-1", "--reduce", "max", "--verify")
    assert_levels("c.ome.zarr", pyramid(VOLUME.max(0), (2, 2), (2, 2)))
    assert "warning" not in result.err
    command("b.ome.zarr", "d.ome.zarr", "--bin", "y=2,x=2", "--levels", "2")
    expected = pyramid(classes, PLANES, PLANES, method="mode")[1:]
    assert_levels("d.ome.zarr/labels/cells", expected)


def slide():
    levels = [VOLUME[:2, :44, :64], VOLUME[:2, :44:2, :64:2], VOLUME[:2, :44:4, :64:4]]
    with tifffile.TiffWriter("in.ome.tif") as file:
        sizes = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        file.write(levels[0], subifds=2, metadata=sizes, tile=(16, 16), compression="zlib")
        for level in levels[1:]:
            file.write(level, subfiletype=1)
    return levels


@pytest.mark.parametrize("target", ["a.ome.zarr", "a.ome.tif"])
def test_a_source_brings_its_own_levels(command, target):
    levels = slide()
    result = command("in.ome.tif", target, "--axes", "C,X,Y", "--verify")
    assert_levels(target, [each.transpose(0, 2, 1) for each in levels])
    assert "warning" not in result.err
    command("in.ome.tif", f"cut{target}", "--slice", "Y=3:", "--verify")
    assert_levels(f"cut{target}", pyramid(levels[0][:, 3:], PLANES, PLANES))
    command("in.ome.tif", f"one{target}", "--levels", "1")
    assert_levels(f"one{target}", levels[:1])


def test_a_target_of_one_array_gets_the_full_level(command):
    levels = slide()
    assert "reduced resolutions" in command("in.ome.tif", "a.npy", "-a", "...").err
    command("in.ome.tif", "a.ome.zarr")
    command("a.ome.zarr", "b.npy", "-a", "...")
    assert_same(np.load("b.npy"), levels[0])
    command("a.ome.zarr", "b.ome.tif", "--verify")
    assert_levels("b.ome.tif", pyramid(levels[0], PLANES, PLANES))


def test_slices_are_stacked_into_a_pyramid_and_split_into_several(command):
    for number, plane in enumerate(VOLUME):
        tifffile.imwrite(f"z{number}.tif", plane)
    command("--stack", "-o", "a.ome.zarr", "z*.tif", *IMAGE.split(), "--levels", "2", "--verify")
    assert_levels("a.ome.zarr", pyramid(VOLUME, PLANES))
    command("a.ome.zarr", "p{}.ome.zarr", "--split", "z=5", "--levels", "3", "--verify")
    assert_levels("p1.ome.zarr", pyramid(VOLUME[5:], PLANES, PLANES))


def test_the_images_of_a_folder_get_levels(command):
    os.mkdir("in")
    tifffile.imwrite("in/a.ome.tif", VOLUME, metadata={"axes": "ZYX"})
    np.save("in/table.npy", VOLUME)
    command("-r", "in", "out", "--levels", "2")
    assert_levels("out/a.ome.tif", pyramid(VOLUME, PLANES))
    assert_same(np.load("out/table.npy"), VOLUME)


@pytest.mark.parametrize("target", ["all.ome.zarr", "all.ome.tif"])
def test_a_stack_of_pyramids_is_a_pyramid(command, target):
    np.save("in.npy", VOLUME)
    command("in.npy", "t{t}.ome.zarr", "-a", "TYX:TYX", "--levels", "3", "--split", "T")
    assert command("--stack", "t{t}.ome.zarr", "-o", target, "--verify").err == ""
    assert_levels(target, pyramid(VOLUME, PLANES, PLANES))
    assert "reduced resolutions" in command("--stack", "t{t}.ome.zarr", "-o", "all.h5").err


def test_steps_with_levels_are_appended(command):
    np.save("in.npy", VOLUME)
    for name in "a.ome.zarr", "b.ome.zarr":
        command("in.npy", name, "-a", "TYX:TYX", "--levels", "2")
    append = ["--append", "t", "-o", "a.ome.zarr"]
    command("b.ome.zarr", *append, "-f")
    assert_levels("a.ome.zarr", pyramid(np.concatenate([VOLUME, VOLUME]), PLANES))


@pytest.mark.parametrize("after", [0.4, 0.85])
def test_an_interrupted_pyramid_is_completed(after):
    big = np.resize(VOLUME, (16, 600, 600))
    np.save("in.npy", big)
    small_plans(1, 64 << 20)
    job = {"levels": 3, "chunks": (1, 100, 100), "compress": "none", "threads": 1}
    interrupt("in.npy", "a.ome.zarr", "CYX:CYX", after=after, **job)
    tpose.convert("in.npy", "a.ome.zarr", "CYX:CYX", resume=True, **job)
    assert_levels("a.ome.zarr", pyramid(big, PLANES, PLANES))


def test_absent_chunks_keep_their_fill_in_every_level():
    array = zarr.create_array(
        "in.zarr", shape=(4096, 4096), chunks=(512, 512), dtype="u1", fill_value=9
    )
    array[8:13, 8:13] = 1
    small_plans(1, 20 << 20)
    tpose.convert("in.zarr", "a.ome.zarr", "YX:YX", levels=3, chunks=(512, 512))
    assert_levels("a.ome.zarr", pyramid(array[...], (2, 2), (2, 2)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("a.zarr --levels 2", ".ome.zarr or .ome.tif"),
        ("a.tif --levels 2", ".ome.zarr or .ome.tif"),
        ("a.ome.zarr --levels 0", "not a number of levels"),
        ("a.ome.zarr --levels 12", "--levels 8 or fewer"),
    ],
)
def test_mistakes_are_refused(refused, options, words):
    np.save("in.npy", VOLUME)
    assert words in refused("in.npy", *shlex.split(options), "-a", "ZYX:ZYX", status=2)
