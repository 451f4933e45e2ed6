"""`--split` and `--max-size`: several targets from one reading of the source."""

import collections
import itertools
import json
import os
import random
import shlex
from pathlib import Path

import einops
import h5py
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray as xr
import zarr

import tpose
from tests.formats import checkpoints
from tests.formats.oracles import ORACLES, in_order
from tests.support import PASSES, assert_same, contents, random_array, tpose_command, tune
from tpose.datasets.split import portions
from tpose.job import first_pass, run

ARRAY = random_array((12, 6, 10), "i4")


@pytest.fixture(params=["straight", "through scratch"])
def either_way(request, monkeypatch):
    """Runs a test again with a first pass for every array, however small, and many windows."""
    if request.param == "through scratch":
        monkeypatch.setattr(first_pass, "LEAST_WASTE", 0)
        monkeypatch.setattr(first_pass, "LEAST_WINDOW", 0)
        tune(costs=PASSES[2])
    return request.param


def chunked(array=ARRAY, chunks=(4, 4, 5), **more):
    zarr.create_array("in.zarr", data=array, chunks=chunks, **more)
    return "in.zarr"


@pytest.mark.parametrize("oracle", ORACLES.values(), ids=ORACLES)
def test_every_format_is_split_and_holds_a_piece(command, oracle, either_way):
    oracle.save(source := f"in{oracle.suffix}", array := random_array((4, 5, 6)))
    job = "-a", "1,2,0", "--split", "0=3", "--verify", *oracle.flags(array), *oracle.options
    command(source, f"out/{{}}{oracle.suffix}", *job)
    for number, piece in enumerate(np.split(array.transpose(1, 2, 0), [3])):
        assert_same(in_order(oracle.read(f"out/{number}{oracle.suffix}", piece), "="), piece)


PATTERNS = ["a b c -> c a b", "(p a) b c -> b p c a", "a (b p) c -> p (a b) c", "a b c -> (c a) b"]
PATTERNS += ["(a p) b (c q) -> q a (b p) c", "a b c -> b 1 a c"]
CUTS = {
    "...": ({}, np.s_[...]),
    "flip": ({"flip": "0,2"}, np.s_[::-1, :, ::-1]),
    "slice": ({"slice": "1::3,2:"}, np.s_[1::3, 2:]),
    "list": ({"slice": "0=[7,1,1,4]"}, np.s_[[7, 1, 1, 4]]),
    "shuffle": ({"shuffle": 0}, np.random.default_rng(0).permutation(12)),
}


@pytest.mark.parametrize("seed", range(30))
def test_a_piece_is_a_cut_of_the_whole_result(seed, either_way):
    rng, pattern = random.Random(seed), PATTERNS[seed % len(PATTERNS)]
    options, index = CUTS[list(CUTS)[seed // len(PATTERNS)]]
    source = chunked() if rng.random() < 0.6 else np.save("in.npy", ARRAY) or "in.npy"
    lengths = {name: 2 for name in "pq" if name in pattern}
    whole = einops.rearrange(ARRAY[index], pattern, **lengths)
    axes = rng.sample(range(whole.ndim), rng.randint(1, 2))
    # A run along a merged axis must hold whole runs of the faster part, so it is half the axis.
    sizes = {n: rng.choice([None, max(1, whole.shape[n] // 2)]) for n in axes}
    sizes = {
        n: size or None if n == axes[0] or whole.shape[n] < 9 else whole.shape[n] // 2
        for n, size in sizes.items()
    }
    order = pattern.replace(" p)", " p=2)", 1).replace("(p ", "(p=2 ").replace(" q)", " q=2)", 1)
    target = rng.choice(["{}.npy", "{}.zarr"])
    tpose.convert(source, f"out/{target}", order, split=sizes, verify=True, **options)
    along = [
        [slice(at, at + size) if size else at for at in range(0, whole.shape[n], size or 1)]
        for n, size in sizes.items()
    ]
    for number, takes in enumerate(itertools.product(*along)):
        key = tuple(
            dict(zip(sizes, takes, strict=True)).get(n, slice(None)) for n in range(whole.ndim)
        )
        with tpose.open(f"out/{target.format(number)}") as found:
            assert_same(np.asarray(found[...]), np.asarray(whole[key]))
    assert len(os.listdir("out")) == number + 1


def test_a_data_set_is_shuffled_and_shared_with_its_labels(command, either_way):
    images, labels, classes = random_array((25, 4, 5, 3), "u1"), np.arange(25), np.arange(7)
    np.savez("in.npz", images=images, labels=labels, classes=classes)
    job = "-a", "NHWC:NCHW", "--shuffle", 0, "--split", "0=train:90%,val:10%", "--verify"
    assert not command("in.npz", "{}.npz", *job).err
    order = np.random.default_rng(0).permutation(25)
    for name, rows in {"train": order[:22], "val": order[22:]}.items():
        with np.load(f"{name}.npz") as found:
            assert_same(found["images"], images[rows].transpose(0, 3, 1, 2))
            assert_same(found["labels"], labels[rows])
            assert_same(found["classes"], classes)


def test_a_fused_projection_is_split_by_named_lengths(command, refused):
    fused = {"weight": random_array((49, 3), "f4"), "bias": random_array((49,), "f4")}
    safetensors.numpy.save_file(fused, "qkv.safetensors")
    job = "qkv.safetensors", "{}.safetensors", "--split"
    assert "add up to 48, but the axis has 49" in refused(*job, "0=q:32,k:8,v:8", status=2)
    refused(*job, "0=q:50%,k:8", status=2)
    command(*job, "0=q:1, k:8, v:40", "--verify")
    for name, rows in {"q": np.s_[:1], "k": np.s_[1:9], "v": np.s_[9:]}.items():
        for key, found in safetensors.numpy.load_file(f"{name}.safetensors").items():
            assert_same(found, fused[key][rows])


def test_an_array_that_may_have_the_axis_stops_the_job_and_both_remedies_work(command, refused):
    np.savez("in.npz", images=ARRAY, widths=np.arange(10))
    remedy = refused("in.npz", "{}.npz", "--split", "2=5", status=2)
    follows, stays = (part.split(" for no")[0] for part in remedy.split("add ")[1:])
    for options, expected in {follows.split(";")[0]: range(5, 10), stays: range(10)}.items():
        command("in.npz", "{}.npz", "-f", "--split", "2=5", *shlex.split(options))
        with np.load("1.npz") as found:
            assert list(found["widths"]) == list(expected) and found["images"].shape == (12, 6, 5)


def test_a_part_of_a_pattern_is_split_and_other_arrays_go_whole(either_way):
    tensors = {"q_proj.w": ARRAY[:, :, 0].copy(), "o_proj.w": ARRAY[0], "norm": np.ones(12, "f4")}
    safetensors.numpy.save_file(tensors, "in.safetensors")
    rules = ["*q_proj*=(tp=2 o) i -> tp o i", "*o_proj*=o (tp=2 i) -> tp o i"]
    assert not tpose.convert("in.safetensors", "{tp}.safetensors", rule=rules, split="tp").warnings
    for rank in range(2):
        found = safetensors.numpy.load_file(f"{rank}.safetensors")
        assert_same(found["q_proj.w"], np.split(tensors["q_proj.w"], 2)[rank])
        assert_same(found["o_proj.w"], np.split(tensors["o_proj.w"], 2, 1)[rank])
        assert_same(found["norm"], tensors["norm"])


def test_the_labels_of_frames_follow_a_part_of_their_axis():
    np.savez("in.npz", frames=ARRAY, labels=np.arange(12))
    tpose.convert("in.npz", "{z}.npz", "(t z=3) y x -> t z y x", split="z", verify=True)
    with np.load("1.npz") as found:
        assert_same(found["frames"], ARRAY[1::3])
        assert list(found["labels"]) == [1, 4, 7, 10]


def climate(calendar="360_day", **coordinates):
    time = xr.date_range("2019-12-01", periods=12, freq="10D", calendar=calendar, use_cftime=True)
    made = xr.Dataset(
        {"tas": (("time", "level", "x"), ARRAY), "orog": ("x", np.arange(10.0))},
        {"time": time, "level": np.array([850, 30.1, 5, 4, 3, 2], "f4"), **coordinates},
    )
    made.to_netcdf("in.nc")
    return xr.load_dataset("in.nc")


@pytest.mark.parametrize("calendar", ["360_day", "standard"])
@pytest.mark.parametrize(("period", "spelled"), [("year", "%Y"), ("month", "%Y-%m"), ("day", "%F")])
@pytest.mark.parametrize("flip", [None, "time"])
def test_periods_are_those_of_the_calendar(calendar, period, spelled, flip):
    whole = climate(calendar)
    whole = whole.isel(time=slice(None, None, -1)) if flip else whole
    report = tpose.convert("in.nc", "out/{time}.nc", split={"time": period}, flip=flip)
    groups = dict(iter(whole.groupby(whole.time.dt.strftime(spelled.replace("%F", "%Y-%m-%d")))))
    assert sorted(os.listdir("out")) == [f"{name}.nc" for name in groups] and not report.warnings
    for name, expected in groups.items():
        xr.testing.assert_identical(xr.load_dataset(f"out/{name}.nc"), expected)


def test_fields_show_coordinates_and_a_split_axis_leaves_a_scalar():
    whole = climate()
    options = {"slice": "time=2:4,level=:2", "split": ["time", "level"]}
    tpose.convert("in.nc", "{time:%Y/%m}/{time}_{level}.zarr", **options)
    assert sorted(os.listdir("2020/01")) == ["2020-01-01_30.1.zarr", "2020-01-01_850.zarr"]
    found = xr.load_dataset("2019/12/2019-12-21_30.1.zarr", engine="zarr")
    xr.testing.assert_identical(found, whole.isel(time=2, level=1))
    tpose.convert("in.nc", "padded/{level:04}.nc", slice="level=:2", split="level")
    assert sorted(os.listdir("padded")) == ["0850.nc", "30.1.nc"]
    tpose.convert("in.nc:tas", "all.h5:{level:06.1f}", split="level")
    with h5py.File("all.h5") as file:
        assert_same(file["0030.1"][...], ARRAY[:, 1])


def test_channels_give_their_names_which_stay_one_component_of_the_path(command):
    names, stack = ["DAPI", "../../x", ".."], random_array((3, 2, 5, 6), "u2")
    metadata = {"axes": "CZYX", "Channel": {"Name": names}, "PhysicalSizeX": 0.5}
    tifffile.imwrite("in.ome.tif", stack, metadata=metadata, photometric="minisblack")
    command("in.ome.tif", "out/{c}/z{Z:03}.ome.tif", "--split", "C", "--split", "z")
    assert sorted(os.listdir("out")) == [".._.._x", "DAPI", "__"]
    with tifffile.TiffFile("out/DAPI/z001.ome.tif") as file:
        assert_same(file.asarray(), stack[0, 1])
        assert 'Name="DAPI"' in file.ome_metadata and 'PhysicalSizeX="0.5"' in file.ome_metadata


def test_a_list_to_subtract_is_for_the_axis_before_it_is_split(either_way):
    np.save("in.npy", images := random_array((4, 5, 3), "u1"))
    job = {"subtract": "C=[1,2,3]", "divide": "H=[1,2,4,8]", "split": {"C": None, "H": 3}}
    tpose.convert("in.npy", "{C}_{}.npy", "HWC:CHW", verify=True, **job)
    expected = (images - np.float32([1, 2, 3])) / np.float32([1, 2, 4, 8])[:, None, None]
    assert_same(np.load("2_1.npy"), expected[3:, :, 2])
    assert_same(np.load("1_0.npy"), expected[:3, :, 1])


@pytest.mark.parametrize(
    ("target", "split", "cause"),
    [
        ("{}.npy", None, "nothing is split"),
        ("a.npy", "0", "no field"),
        ("{C}.npy", "0", "names no axis that is split"),
        ("{0.real}.npy", "0", "names no axis that is split"),
        ("{0}.npy", "0,1", "two pieces"),
        ("{}.npy", "0=a:50%,a:50%", "two pieces"),
        ("{}.npy", "0,-3", "twice"),
        ("{}.npy", "3", "no axis of the result"),
        ("{}.npy", "C", "no axis of the result"),
        ("{}.npy", "0=0", "gives no length"),
        ("{}.npy", "0=a:0.9,b:0.1", "gives no length"),
        ("{}.npy", "0=a:80%,b:10%", "add up to 90%"),
        ("{}.npy", "0=a:1%,b:99%", "leaves a none"),
        ("{}.npy", "0=year", "needs dates"),
        ("{:s}.npy", "0", "cannot show"),
        ("{:300}.npy", "0", "too long"),
        ("{}.npy", "0,1,2", "the limit is 100"),
    ],
)
def test_a_bad_split_is_refused_before_any_work(refused, monkeypatch, target, split, cause):
    monkeypatch.setattr(portions, "MAX_TARGETS", 100)
    np.save("in.npy", ARRAY)
    assert cause in refused("in.npy", target, *(["--split", split] if split else []), status=2)


def test_braces_that_are_no_field_stay():
    np.save("in.npy", ARRAY)
    os.mkdir("{x}")
    tpose.convert("in.npy", "{x}/{{a}}.npy")
    tpose.convert("in.npy", "{x}/{{{}}}.npy", split={0: 12})
    assert sorted(os.listdir("{x}")) == ["{0}.npy", "{a}.npy"]


@pytest.mark.parametrize("more", [{}, {"shuffle": 0}, {"axes": "2,1,0"}])
def test_each_chunk_is_decoded_about_once(monkeypatch, more):
    monkeypatch.setattr(first_pass, "LEAST_WINDOW", 0)
    source = chunked(array := random_array((32, 128, 128), "i4") % 9, (8, 64, 64))
    plan = tpose.convert(
        source, "out/{}.npy", split=0, slice=":,:,:32" if "axes" in more else None, **more
    ).plan
    share = 2 if "axes" in more else 1
    decoded = sum(window.passes[0].bytes_read for window in plan.first_passes)
    assert decoded == array.nbytes // share and plan.passes == 2 and len(plan.targets) == 32
    assert sum(each.passes[0].bytes_read for each in plan.arrays) == plan.nbytes
    assert plan.scratch == plan.nbytes // (1 if more else 4)
    assert not tpose.plan(source, "{}.npy", split={0: 8}).first_passes


def test_a_pipe_is_split():
    np.save("in.npy", ARRAY)
    done = tpose_command("-", "{}.npy", "--split", "1=4", input=Path("in.npy").read_bytes())
    assert done.returncode == 0
    assert_same(np.load("1.npy"), ARRAY[:, 4:])


def test_a_plan_shows_the_first_piece_and_writes_nothing(command, either_way):
    job = chunked(), "out/{}.npy", "--split", 0, "-n"
    lines = command(*job).out.splitlines()
    assert "out/0.npy and 11 more" in lines[1] and len(lines) < 20 and not os.path.exists("out")
    assert json.loads(command(*job, "--json").out)["targets"][-1] == "out/11.npy"


def test_a_stopped_split_goes_on_and_its_progress_adds_up(either_way):
    def stop_late(now):
        if now.done > now.total * 0.95:
            raise KeyboardInterrupt

    job, seen = {"split": {0: None, 1: 2}, "resume": True, "verify": True}, []
    with pytest.raises(KeyboardInterrupt):
        tpose.convert(chunked(), "out/{}.npy", progress=stop_late, **job)
    first = os.stat("out/0.npy").st_ino
    assert tpose.convert("in.zarr", "out/{}.npy", progress=seen.append, **job).resumed
    assert os.stat("out/0.npy").st_ino == first and {now.total for now in seen} == {seen[-1].done}
    assert_same(np.array([np.load(f"out/{n}.npy") for n in range(36)]), ARRAY.reshape(36, 2, 10))


TENSORS = {
    name: random_array((n, 25), seed=n) for name, n in zip("abcde", (4, 6, 30, 2, 1), strict=True)
}


@pytest.mark.parametrize(
    ("suffix", "load"),
    [
        (".safetensors", safetensors.numpy.load_file),
        (".pt", checkpoints.load),
        (".npz", lambda p: dict(np.load(p))),
    ],
)
def test_shards_hold_whole_arrays_and_their_index_lists_them(command, suffix, load):
    np.savez("in.npz", **TENSORS)
    job = "in.npz", f"out/model{suffix}", "--max-size", "1KB", "-a", "1,0", "--verify", "--resume"
    for _ in range(2):
        assert not command(*job).err
    index = json.loads(Path(f"out/model{suffix}.index.json").read_text())
    files = [f"model-0000{number}-of-00003{suffix}" for number in (1, 1, 2, 3, 3)]
    assert index["weight_map"] == dict(zip(TENSORS, files, strict=True))
    assert index["metadata"]["total_size"] == 4300
    for name, file in index["weight_map"].items():
        found = load(f"out/{file}")
        assert len(found) == collections.Counter(files)[file]
        assert_same(found[name], TENSORS[name].T)


def test_no_index_or_file_is_left_to_be_loaded_in_place_of_the_new_ones(command, refused):
    safetensors.numpy.save_file(TENSORS, "in.safetensors")
    command("in.safetensors", "one/m.safetensors", "--max-size", "1M")
    command("in.safetensors", "many/m.safetensors", "--max-size", "1K")
    assert os.listdir("one") == ["m.safetensors"]
    for folder, size in {"one": "1K", "many": "1M"}.items():
        said = refused("in.safetensors", f"{folder}/m.safetensors", "-f", "--max-size", size)
        assert "there already" in said
    assert "-f" in refused("in.safetensors", "many/m.safetensors", "--max-size", "4100")
    index = "many/m.safetensors.index.json"
    assert "the source" in refused(index, "many/m.safetensors", "-f", "--max-size", "1K")
    assert "--split" in refused("in.safetensors", "m.h5", "--max-size", "1K", status=2)
    assert not [path for path in contents() if ".tpose" in path]


def test_each_piece_gets_shards_and_an_index_of_its_own(either_way):
    safetensors.numpy.save_file(TENSORS, "in.safetensors")
    rule = "*=o (tp=5 i) -> tp o i"
    tpose.convert("in.safetensors", "{tp}/m.safetensors", rule=rule, split="tp", max_size=200)
    with tpose.open("3/m-00002-of-00003.safetensors") as found:
        assert_same(found[...], TENSORS["c"][:, 15:20])
    assert all(len(os.listdir(str(rank))) == 4 for rank in range(5))


def test_what_has_positions_of_its_own_follows_as_it_follows_a_slice(command):
    """Bounds, staggered axes, the levels of a pyramid, and the files beside a scan."""
    wrf = xr.Dataset(
        {"T": (("z", "west_east"), ARRAY[0]), "U": (("z", "west_east_stag"), np.ones((6, 11)))},
        {"z": ("z", np.arange(6.0), {"bounds": "cells"}), "cells": (("z", "two"), np.ones((6, 2)))},
    )
    wrf.U.attrs["stagger"] = "X"
    wrf.to_zarr("wrf.zarr", consolidated=False)
    group, levels = zarr.create_group("in.ome.zarr"), []
    for n in range(2):
        group.create_array(str(n), data=ARRAY[:8, :: 2**n, :: 2**n], dimension_names=list("zyx"))
        scale = {"type": "scale", "scale": [1, 2**n, 2**n]}
        levels.append({"path": str(n), "coordinateTransformations": [scale]})
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}
    nibabel.Nifti1Image(ARRAY.reshape(3, 4, 10, 6), np.eye(4)).to_filename("dwi.nii")
    Path("dwi.bval").write_text("0 1 2 3 4 5\n")
    jobs = [("wrf.zarr", "west_east=5", "west_east=5:"), ("wrf.zarr", "z", "z=1")]
    jobs += [("in.ome.zarr", "z=4", "z=4:"), ("in.ome.zarr", "x=6", "x=6:")]
    jobs += [("in.ome.zarr", "z", "z=1"), ("dwi.nii", "3=2", "3=2:4")]
    for number, (source, split, cut) in enumerate(jobs):
        os.mkdir(f"{number}.cut")
        command(source, f"{number}.cut/{source}", "--slice", cut)
        command(source, f"{number}.{{}}/{source}", "--split", split, "--verify")
        found, expected = (contents(f"{number}.{each}") for each in (1, "cut"))
        assert list(found.values()) == list(expected.values()), split


@pytest.mark.parametrize("large_batch", [1024, 32], ids=["all held", "rehearsed"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_cast_that_fails_in_the_last_piece_publishes_none(
    monkeypatch, either_way, large_batch, resume
):
    monkeypatch.setattr(run, "LARGE_BATCH", large_batch)
    array = np.arange(36 * 4, dtype="i4").reshape(36, 4)
    array[-1, -1] = 300
    job, options = (chunked(array, (9, 4)), "out/{}.npy", "..."), {"split": 0, "resume": resume}
    with pytest.raises(tpose.TposeError, match="300"):
        tpose.convert(*job, dtype="u1", **options)
    assert not list(Path("out").glob("[!.]*"))
    tpose.convert(*job, dtype="i2", overwrite=True, split=0)
    assert_same(
        np.stack(
            [np.load(each) for each in sorted(Path("out").glob("[!.]*"), key=lambda p: int(p.stem))]
        ),
        array.astype("i2"),
    )


def test_targets_that_lose_the_same_share_one_warning():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=ARRAY).attrs["history"] = "measured"
    (warning,) = tpose.convert("in.h5", "{}.npy", "...", split=0).warnings
    assert warning.startswith("0.npy, 1.npy, 2.npy") and "9 more cannot hold" in warning
    tpose.convert("in.h5", "all/{}.h5", "...", split=0)
    (warning,) = tpose.convert("all", "out", format="npy", recursive=True).warnings
    assert "9 more cannot hold" in warning
