"""`--append`, to stores that grow in place and to files that are replaced."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import tpose
from tests.datasets.test_merging import read, variable
from tests.faults.victim import small_plans
from tests.job.test_pyramids import IMAGE, PLANES, VOLUME, assert_levels, pyramid
from tests.support import TPOSE, assert_same, contents, random_array

pytestmark = pytest.mark.filterwarnings("ignore:.*(onsolidated|Zarr V3|Zarr format 3)")


def days(numbers):
    return xr.concat(
        [xr.merge([variable("tas", [n]), variable("pr", [n])]) for n in numbers], "time"
    )


STORES = {
    "version 2": {"zarr_format": 2},
    "version 3": {"zarr_format": 3},
    "version 2, not consolidated": {"zarr_format": 2, "consolidated": False},
    "version 3, not consolidated": {"zarr_format": 3, "consolidated": False},
    "sharded": {"zarr_format": 3},
}


def make_store(kind, path="all.zarr"):
    """Five days as xarray writes them, as time series whose last chunk is not full."""
    encoding = {"tas": {"chunks": (2, 2)}, "pr": {"chunks": (3, 3)}, "time": {"chunks": (4,)}}
    if kind == "sharded":
        encoding["tas"]["shards"] = (4, 4)
    days(range(5)).transpose().to_zarr(path, encoding=encoding, **STORES[kind])


def new_days(numbers=(7, 5, 6)):
    os.makedirs("new", exist_ok=True)
    for place, number in enumerate(numbers):
        days([number]).to_netcdf(f"new/{place}.nc")


JOB = "--append", "time", "--sort", "new/*.nc", "-o"


@pytest.mark.parametrize("kind", STORES)
def test_a_store_grows_in_place(command, refused, kind, either_chunk_path):
    make_store(kind)
    new_days()
    before = contents()
    assert "from 5 to 8" in command(*JOB, "all.zarr", "--dry-run").out
    assert contents() == before
    first = next(each for each in sorted(Path("all.zarr/pr").rglob("*0")) if each.is_file())
    inode = first.stat().st_ino
    assert not command(*JOB, "all.zarr", "--verify").err
    xr.testing.assert_identical(read("all.zarr"), days(range(8)).transpose())
    xr.testing.assert_equal(
        xr.open_zarr("all.zarr", consolidated=False), days(range(8)).transpose()
    )
    assert first.stat().st_ino == inode
    assert sorted(os.listdir()) == ["all.zarr", "new"]
    root = Path("all.zarr", "zarr.json")
    has_copy = Path("all.zarr/.zmetadata").exists() or (
        root.exists() and bool(json.loads(root.read_text()).get("consolidated_metadata"))
    )
    assert has_copy == STORES[kind].get("consolidated", True)
    assert "has time 5 days since 2020-01-01" in refused(*JOB, "all.zarr")


@pytest.mark.parametrize("target", ["all.zarr", "all.nc", "all.h5"])
def test_the_sources_are_merged_and_cut_first(command, target):
    os.mkdir("old")
    os.mkdir("new")
    for name in ("tas", "pr"):
        for day in range(4):
            variable(name, [day]).to_netcdf(f"{'old' if day < 2 else 'new'}/{name}{day}.nc")
    cuts = "--merge", "--sort", "--range", "lat=15..35", "--flip", "lat", "-o", target
    command("--concat", "time", "old/*.nc", *cuts, "--axes", "lat,time")
    assert not command("--append", "time", "new/*.nc", *cuts, "--verify", "--resume").err
    xr.testing.assert_equal(read(target), days(range(4)).isel(lat=[2, 1]).transpose())


@pytest.mark.parametrize(
    "target",
    [
        *(f"t.{suffix}" for suffix in ["npy", "npz", "zarr", "h5", "nc", "safetensors", "tif"]),
        "t.ome.tif",
        "t.mat",
        *(f"t.{suffix}" for suffix in ["ome.zarr", "nii", "nii.gz", "fits", "mrc", "hdr"]),
        "t.h5:/g/x",
        "t.zarr:/g/x",
    ],
)
@pytest.mark.parametrize("axis", [0, 2])
def test_every_format_takes_more_steps(command, refused, target, axis):
    whole = np.random.default_rng(axis).integers(0, 999, (6, 7, 8), "u2")
    for number, part in enumerate(np.split(whole, [3, 5], axis)):
        np.save(f"{number}.npy", part)
    order = "--axes", "zyx:zyx" if "ome" in target else "0,2,1"
    command("0.npy", target, *order)
    job = "--append", axis, "1.npy", "2.npy", *order, "-o", target
    command(*job, "--verify")
    found = np.asarray(tpose.open(target))
    np.testing.assert_array_equal(found, whole if "ome" in target else whole.transpose(0, 2, 1))
    assert "already" in refused(*job)


def test_equal_steps_without_a_coordinate_are_appended_on_request(command):
    np.save("a.npy", np.ones((2, 3)))
    np.savez("set.npz", a=np.ones((2, 3)))
    command("--append", "0", "a.npy", "-o", "set.npz", "-f")
    assert np.load("set.npz")["a"].shape == (4, 3)


def test_labels_grow_with_their_images():
    images, labels = random_array((5, 2, 3, 4), "u1"), np.arange(5)
    np.savez("a.npz", images=images[:3], labels=labels[:3])
    np.savez("b.npz", images=images[3:], labels=labels[3:])
    tpose.convert("a.npz", "set.zarr", "NHWC:NCHW", chunks={"N": 2})
    tpose.convert("b.npz", "set.zarr", "NHWC:NCHW", append="N")
    assert_same(zarr.open("set.zarr/images")[:], images.transpose(0, 3, 1, 2))
    assert_same(zarr.open("set.zarr/labels")[:], labels)


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_takes_more_times_and_channels(command, refused, version):
    whole = random_array((3, 3, 5, 6), "u2")
    for t, c in np.ndindex(3, 3):
        batch = "red" if c == 2 else "later" if t == 2 else ""
        tifffile.imwrite(f"{batch}t{t}_{'abc'[c]}.tif", whole[t, c])
    target = "-o", "a.ome.zarr", "--stack"
    command(*target, "t{t}_{c}.tif", "--zarr-format", version)
    command(*target, "--append", "t", "latert{t}_{c}.tif")
    command(*target, "--append", "c", "redt{t}_{c}.tif")
    image = zarr.open_group("a.ome.zarr")
    assert_same(image["0"][:], whole)
    channels = image.attrs.get("ome", image.attrs)["omero"]["channels"]
    assert [each["label"] for each in channels] == ["a", "b", "c"]
    assert "c already" in refused(*target, "--append", "c", "redt{t}_{c}.tif")


def test_an_image_that_has_the_times_already_is_not_offered_to_repeat_them(command, refused):
    whole = random_array((6, 2, 5, 6), "u2")
    metadata = {"axes": "TZYX", "TimeIncrement": 2}
    tifffile.imwrite("all.ome.tif", whole, metadata=metadata, photometric="minisblack")
    for name, times in {"a": "1:3", "b": "3:4", "c": "4:6"}.items():
        command("all.ome.tif", f"{name}.ome.zarr", "--slice", f"T={times}")
    for name in "bc":
        command("--append", "t", "-o", "a.ome.zarr", f"{name}.ome.zarr")
    for name, seconds in {"b": 6, "c": 8}.items():
        message = refused("--append", "t", "-o", "a.ome.zarr", f"{name}.ome.zarr")
        assert f"has t {seconds} second already" in message and "--like-first" not in message
    assert_same(zarr.open_group("a.ome.zarr")["0"][:], whole[1:])


def test_gradients_grow_with_their_scan(command):
    for name, count in ("a", 2), ("b", 1):
        values = np.full((2, 3, 4, count), count, "i2")
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"{name}.nii")
        Path(f"{name}.bval").write_text(" ".join([f"{count}000"] * count))
    command("--append", "3", "b.nii", "-o", "a.nii")
    assert nibabel.load("a.nii").get_fdata()[0, 0, 0].tolist() == [2, 2, 1]
    assert np.loadtxt("a.bval").tolist() == [2000, 2000, 1000]


def test_attributes_that_describe_all_steps_grow(command):
    def part(day, high):
        dataset = variable("tas", [day])
        dataset.tas.attrs["valid_max"] = high
        ends = dict.fromkeys(["time_coverage_start", "time_coverage_end"], f"2020-01-0{day + 1}")
        return dataset.assign_attrs(ends, title=f"day {day}")

    part(0, 1.0).to_zarr("all.zarr", zarr_format=2)
    part(1, 2.0).to_netcdf("b.nc")
    command("--append", "time", "b.nc", "-o", "all.zarr")
    found = read("all.zarr")
    assert found.tas.valid_max == 2
    assert [*map(found.attrs.get, sorted(found.attrs))] == ["2020-01-02", "2020-01-01", "day 0"]


def test_steps_of_fill_do_not_show_what_lay_beyond_the_shape():
    array = zarr.create_array("a.zarr", shape=(6,), chunks=(2,), dtype="i2", fill_value=0)
    array[:] = 7
    document = json.loads(Path("a.zarr/zarr.json").read_text())
    Path("a.zarr/zarr.json").write_text(json.dumps(document | {"shape": [1]}))
    tpose.convert(np.zeros(4, "i2"), "a.zarr", append=0)
    assert zarr.open("a.zarr")[:].tolist() == [7, 0, 0, 0, 0]


def test_the_old_chunks_are_not_read(command):
    days(range(40)).to_zarr("all.zarr", encoding={n: {"chunks": 1} for n in ("time",)} | {
        n: {"chunks": (1, 3)} for n in ("tas", "pr")}, zarr_format=2)  # fmt: skip
    for name in ("time/1", "tas/1.0", "pr/38.0"):
        Path("all.zarr", name).write_bytes(b"damaged")
    new_days([40])
    command(*JOB, "all.zarr", "--verify")
    assert_same(zarr.open("all.zarr/tas")[39:], days([39, 40]).tas.values)


def test_a_stopped_append_resumes_only_as_the_same_job():
    whole = random_array((60, 500, 500), "u1")
    tpose.convert(whole[:3], "a.zarr", "...", chunks=(2, 500, 500), compress="none")
    np.save("b.npy", whole[3:])
    small_plans(1, budget=12 << 20)

    def stop(progress):
        if progress.done > whole.nbytes / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tpose.convert("b.npy", "a.zarr", append=0, resume=True, progress=stop)
    assert_same(zarr.open("a.zarr")[:], whole[:3])
    with pytest.raises(tpose.TposeError, match="source's content"):
        tpose.convert("b.npy", "a.zarr", append=0, resume=True, flip=1)
    assert tpose.convert("b.npy", "a.zarr", append=0, resume=True, verify=True).resumed
    assert_same(zarr.open("a.zarr")[:], whole)


def test_a_region_across_the_edge_of_the_globe_is_cast_and_appended(command):
    def part(name, day):
        values = np.random.default_rng([day, len(name)]).random((1, 3, 12))
        time = "time", [day], {"units": "days since 2000-01-01"}
        lon = "lon", np.arange(0, 360, 30.0), {"units": "degrees_east"}
        coords = {"time": time, "plev": [100000, 85000, 50000], "lon": lon}
        return xr.Dataset({name: (("time", "plev", "lon"), values)}, coords)

    for name in ("ta", "hus"):
        for day in range(4):
            part(name, day).to_netcdf(f"{'old' if day < 2 else 'new'}_{name}{day}.nc")
    job = "--merge", "--range", "lon=-30..60", "--range", "plev=[50000,100000]", "-o", "eu.zarr"
    job = *job, "--dtype", "float32", "--sort", "--verify"
    command("--concat", "time", "old_*.nc", *job, "--axes", "lon,plev,time")
    assert not command("--append", "time", "new_*.nc", *job).err
    found = read("eu.zarr")
    assert found.lon.values.tolist() == [-30, 0, 30, 60]
    for name in ("ta", "hus"):
        whole = xr.concat([part(name, day) for day in range(4)], "time")[name]
        assert_same(found[name].values, whole[:, [2, 0], [11, 0, 1, 2]].values.T.astype("f4"))


@pytest.mark.parametrize("target", ["a.ome.zarr", "a.ome.tif"])
@pytest.mark.parametrize("source", ["in.npy", "b.ome.zarr", "b.ome.tif"])
def test_a_pyramid_grows_with_its_image(command, refused, source, target):
    np.save("in.npy", VOLUME)
    options = IMAGE.split()
    command("in.npy", target, *options, "--slice", ":4", "--levels", "3")
    if source != "in.npy":
        command("in.npy", source, *options, "--levels", "2")
    job = [source, "--append", "0", "-o", target, "--verify", *options * (source == "in.npy")]
    assert "which is 3" in refused(*job, "--slice", "4:6", "--levels", "2", status=2)
    assert "warning" not in command(*job, "--slice", "4:5", "--levels", "3").err
    command(*job, "--slice", "5:")
    assert_levels(target, pyramid(VOLUME, PLANES, PLANES))


def test_levels_grow_along_a_binned_axis_only_from_the_edge_of_a_pixel(command, refused):
    for name, planes in {"a": VOLUME[:4], "b": VOLUME[4:7], "c": VOLUME[7:]}.items():
        np.save(f"{name}.npy", planes)
    command("a.npy", "a.ome.zarr", "-a", "ZYX:ZYX", "--levels", "3")
    job = "--append", "Z", "-a", "ZYX:ZYX", "-o", "a.ome.zarr"
    command(*job, "b.npy")
    assert_levels("a.ome.zarr", pyramid(VOLUME[:7], (2, 2, 2), (2, 2, 2)))
    assert "end within a pixel" in refused(*job, "c.npy")


def test_a_wider_type_is_offered_a_cast(command, refused):
    packed = {"tas": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    for n in range(2):
        variable("tas", [n]).to_netcdf(f"{n}.nc", encoding=packed)
    command("0.nc", "a.zarr", "--unpack", "float32", "--axes", "...")
    job = "--append", "time", "1.nc", "-o", "a.zarr", "--unpack", "float64"
    assert "--dtype 'tas=float32'" in refused(*job)
    command(*job, "--dtype", "tas=float32")
    assert_same(read("a.zarr").tas.values[1:], read("1.nc").tas.values.astype("f4"))


def test_files_of_other_variables_are_offered_a_merge(refused):
    for name in "tas", "pr":
        variable(name, [0]).to_netcdf(f"{name}.nc")
    assert "add --merge" in refused("--concat", "time", "*.nc", "-o", "all.zarr")


HOUR = np.timedelta64(1, "h")


@pytest.mark.parametrize("target", ["all.zarr", "all.nc"])
@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (days([4, 5]), "has time 4"),
        (days([-1]), "does not follow the last time"),
        (days([6, 5, 7]), "not strictly monotonic"),
        (days([5]).assign_coords(lat=[1.0, 2, 3]), "values of lat"),
        (days([5]).astype("f8"), "the type"),
        (days([5])[["tas"]], "do not both have pr"),
        (days([5]).assign_coords(time=days([5]).time + HOUR), "would need the"),
    ],
)
def test_what_does_not_fit_is_refused(refused, target, new, cause):
    make_store("version 2") if target.endswith("zarr") else days(range(5)).to_netcdf(target)
    new.to_netcdf("b.nc")
    assert cause in refused("--append", "time", "b.nc", "-o", target)


def test_targets_and_options_that_cannot_be_appended_to(refused):
    make_store("version 3")
    new_days()
    assert "does not exist" in refused(*JOB, "none.zarr")
    assert "--chunks does not apply" in refused(*JOB, "all.zarr", "--chunks", "4M", status=2)
    job = "--append", "time", "new/0.nc:tas", "-o", "all.zarr:tas"
    assert "shares the axis" in refused(*job, status=2)
    assert "--append x names no" in refused("--append", "x", "new/0.nc", "-o", "all.zarr", status=2)
    zarr.create_array("f.zarr", data=np.ones((2, 3)), order="F", zarr_format=2)
    np.save("a.npy", np.zeros((1, 3)))
    assert "cannot grow in place" in refused("--append", "0", "a.npy", "-o", "f.zarr")
    with h5py.File("all.h5", "w") as file, h5py.File("link.h5", "w") as other:
        file["x"], other["x"] = np.ones((2, 3)), h5py.ExternalLink("all.h5", "x")
    assert "one of the sources" in refused("--append", "0", "link.h5", "-fo", "all.h5", status=2)


def check_readable(path, old, new):
    """The old steps or all of them, and even in an array by itself no step is fill."""
    found = read(path)
    xr.testing.assert_equal(found, new if found.sizes == new.sizes else old)
    for name in ("tas", "pr"):
        values = zarr.open_array(f"{path}/{name}")[:]
        assert_same(values, (new if values.shape == new[name].shape else old)[name].values)
    return found.sizes == new.sizes


def complete_again(folder, is_done, new):
    try:
        tpose.convert("new/*.nc", f"{folder}/all.zarr", append="time", sort=True)
    except tpose.TposeError as error:
        if not (is_done and "already" in str(error)):
            raise
    xr.testing.assert_equal(read(f"{folder}/all.zarr"), new)
    xr.testing.assert_equal(xr.open_zarr(f"{folder}/all.zarr", consolidated=False), new)


@pytest.mark.parametrize(
    "kind",
    [
        each
        if each == "version 3, not consolidated"
        else pytest.param(each, marks=pytest.mark.long)
        for each in STORES
    ],
)
def test_a_kill_before_any_change_to_the_disk_leaves_a_whole_store(monkeypatch, kind):
    """A copy of the folder at each moment is what a kill at that moment would leave."""
    make_store(kind, "now/all.zarr")
    new_days()
    moments = []

    def watched(call):
        def changed(*arguments, **keywords):
            if not moments or contents("now") != moments[-1]:
                moments.append(contents("now"))
            return call(*arguments, **keywords)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        tpose.convert("new/*.nc", "now/all.zarr", append="time", sort=True, threads=1)
    old, new = days(range(5)).transpose(), days(range(8)).transpose()
    assert sum("now/.all.zarr.tpose-append" in each for each in moments) >= 5
    seen = []
    for files in moments:
        visible = {key: data for key, data in files.items() if ".tpose-store" not in key}
        if visible in seen:
            continue
        seen.append(visible)
        shutil.rmtree("now")
        os.mkdir("now")
        for path, data in files.items():
            os.mkdir(path) if data is None else Path(path).write_bytes(data)
        complete_again("now", check_readable("now/all.zarr", old, new), new)
        assert not os.path.exists("now/.all.zarr.tpose-append")


def test_a_failure_while_the_shapes_change_is_undone(monkeypatch, command):
    make_store("version 3")
    new_days()
    rename, documents = os.rename, Path("all.zarr").rglob("zarr.json")
    before = {path: path.read_bytes() for path in documents}

    def failing(source, target):
        if target == "all.zarr/zarr.json":
            raise OSError(28, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing)
    command(*JOB, "all.zarr", status=1)
    assert {path: path.read_bytes() for path in before} == before
    assert sorted(os.listdir()) == ["all.zarr", "new"]


def test_an_intent_of_another_version_is_left_alone(command):
    make_store("version 3")
    new_days()
    Path(".all.zarr.tpose-append").write_text('{"version": 2, "edits": []}')
    assert "interrupted" in command(*JOB, "all.zarr", "-n", status=1).err
    assert "this version of tpose cannot read" in command(*JOB, "all.zarr", status=1).err
    assert read("all.zarr").sizes["time"] == 5


@pytest.mark.long
@pytest.mark.parametrize("kind", STORES)
def test_real_kills_at_random_moments(kind):
    new_days(range(5, 60))
    old, new = days(range(5)).transpose(), days(range(60)).transpose()
    chance = random.Random(kind)
    for attempt in range(6):
        make_store(kind, f"{attempt}/all.zarr")
        with subprocess.Popen([*TPOSE, *JOB, f"{attempt}/all.zarr"]) as process:
            mark = Path(f"{attempt}/.all.zarr.tpose-{'append' if attempt % 2 else 'store'}")
            while not mark.exists() and process.poll() is None:
                time.sleep(0.0002)
            time.sleep(chance.uniform(0, 0.005 if attempt % 2 else 0.1))
            process.send_signal(signal.SIGKILL)
        complete_again(attempt, check_readable(f"{attempt}/all.zarr", old, new), new)
