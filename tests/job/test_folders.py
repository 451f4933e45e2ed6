"""Folder jobs: `-r`, and rules that are judged over all the files of `-r` and `-t`."""

import gc
import json
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import spectral
import tifffile
import zarr
from einops import rearrange

import tpose
from tests.datasets.climate import write_record
from tests.formats.test_tiff_sources import write_set
from tests.support import assert_same, contents, random_array
from tpose.storage.files import File

RULE = "*q_proj.weight=(h two=2 d=4) i -> (h d two) i"
IMAGES = random_array((2, 3, 4, 5), "u2")


def write(path, content=b"text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        Path(path).write_bytes(content)
    else:
        with open(path, "wb") as file:
            np.save(file, content)


def files(folder):
    return {os.path.relpath(path, folder): data for path, data in contents(folder).items()}


def results(folder):
    return {name: data for name, data in files(folder).items() if ".tpose-finished" not in name}


@pytest.fixture
def checkpoint():
    """Three shards as a model hub's cache has them: links to blobs. One has no q_proj."""
    shards = [["embed.weight"], ["0.q_proj.weight", "0.k_proj.weight"], ["1.q_proj.weight"]]
    tensors, index = {}, {}
    os.makedirs("blobs")
    write("model/config.json", b'{"hidden_size": 16}')
    write("model/training_args.bin", b"\x80\x02 pickled")
    for number, names in enumerate(shards, 1):
        shard = {name: random_array((16, 6), "f2", seed=len(name) + number) for name in names}
        safetensors.numpy.save_file(shard, f"blobs/{number}", {"format": "pt"})
        os.symlink(f"../blobs/{number}", f"model/model-{number}.safetensors")
        tensors |= shard
        index |= dict.fromkeys(names, f"model-{number}.safetensors")
    write("model/model.safetensors.index.json", json.dumps({"weight_map": index}).encode())
    return tensors


@pytest.fixture
def tree():
    write("in/a.npy", IMAGES)
    write("in/deep/er/b.npy", IMAGES[::-1])
    write("in/labels.npy", np.arange(2))
    write("in/.hidden")
    os.mkdir("in/empty")
    zarr.create_array("in/deep/c.zarr", data=IMAGES)
    zarr.create_array("in/table.zarr", data=np.eye(3), chunks=(1, 3))


def test_a_sharded_checkpoint_loads_through_its_index(command, checkpoint):
    summary = command("-r", "model/", "out/", "--rule", RULE, "--verify", "--progress").err
    index = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == checkpoint.keys()
    for name, file in index.items():
        expected = checkpoint[name]
        if "q_proj" in name:
            expected = rearrange(expected, "(h two d) i -> (h d two) i", two=2, d=4)
        with safetensors.safe_open(f"out/{file}", "np") as shard:
            assert_same(shard.get_tensor(name), expected)
            assert shard.metadata() == {"format": "pt"}
    before, after = files("model"), files("out")
    assert after.keys() == before.keys() and not any(p.is_symlink() for p in Path("out").iterdir())
    changed = [name for name in after if after[name] != before[name]]
    assert changed == ["model-2.safetensors", "model-3.safetensors"]
    assert "fits 1 array file: model/model-1.safetensors\n" in summary
    assert "model/model-1.safetensors:embed.weight" in summary and "0.k_proj.weight" in summary


@pytest.mark.parametrize("job", ["-r model out", "-t out model/*.safetensors"])
def test_rules_are_judged_over_the_whole_job(command, refused, checkpoint, job):
    rules = ["--rule", "embed.*=1,0", "--rule", "1.*=1,0"]
    assert "v_proj=1,0 matches no" in refused(
        *job.split(), *rules, "--rule", "*v_proj=1,0", status=2
    )
    command(*job.split(), *rules)
    for path in Path("out").glob("*.safetensors"):
        for name, found in safetensors.numpy.load_file(path).items():
            assert_same(found, checkpoint[name] if name[0] == "0" else checkpoint[name].T)


def test_a_length_that_does_not_divide_fails_and_is_not_copied(command, checkpoint):
    command("-r", "model", "out", "--rule", "*q_proj.weight=(h d=5) i -> (d h) i", status=1)
    assert [path.name for path in Path("out").glob("*.safetensors")] == ["model-1.safetensors"]


def test_with_t_a_file_that_the_order_does_not_fit_still_fails(command, tree):
    assert "labels.npy" in command("-t", "out", "in/*.npy", "-a", "0,2,3,1", status=1).err
    assert os.listdir("out") == ["a.npy"]


def test_a_tree_keeps_its_paths_and_a_store_is_one_source(tree):
    Path("in/.hidden").chmod(0o700)
    seen = []
    batch = tpose.convert("in", "new/out", "NCHW:NHWC", recursive=True, progress=seen.append)
    assert_same(np.load("new/out/a.npy"), IMAGES.transpose(0, 2, 3, 1))
    assert_same(np.load("new/out/deep/er/b.npy"), IMAGES[::-1].transpose(0, 2, 3, 1))
    assert_same(zarr.open_array("new/out/deep/c.zarr")[:], IMAGES.transpose(0, 2, 3, 1))
    assert files("new/out/table.zarr") == files("in/table.zarr") and os.path.isdir("new/out/empty")
    assert os.stat("new/out/.hidden").st_mode & 0o777 == 0o700
    copied = {each.source: each.holds_arrays for each in batch.copied}
    assert copied == {"in/.hidden": False, "in/labels.npy": True, "in/table.zarr": True}
    done = [each.done for each in seen]
    assert done == sorted(done) and {each.total for each in seen} == {done[-1]}
    assert seen[-1].stage == "file 6/6" and len(set(done)) > 5


def test_format_changes_the_suffixes_and_no_order_keeps_the_axes(command, tree):
    command("-r", "in", "out", "--format", "h5")
    found = {name for name, data in files("out").items() if data is not None}
    assert found == {".hidden", "a.h5", "labels.h5", "table.h5", "deep/c.h5", "deep/er/b.h5"}
    with h5py.File("out/deep/c.h5") as file:
        assert_same(file["data"][:], IMAGES)


def test_a_file_keeps_the_format_that_it_was_read_in(command, tree):
    safetensors.numpy.save_file({"x": IMAGES}, "in/model.st")
    write("in/images.bin", IMAGES)
    with zarr.storage.ZipStore("in/packed.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=IMAGES)
    with zipfile.ZipFile("in/notes.docx", "w") as document:
        document.writestr("a.xml", "<a/>")
    shutil.copytree("in/deep", "in/.git/lfs")
    assert command("-r", "in", "out", "-a", "3,2,1,0").err == ""
    assert_same(safetensors.numpy.load_file("out/model.st")["x"], IMAGES.T)
    assert_same(np.load("out/images.bin"), IMAGES.T)
    assert_same(zarr.open_array("out/packed.zarr")[:], IMAGES.T)
    assert files("out")["notes.docx"] == files("in")["notes.docx"]
    assert files("out/.git") == files("in/.git")


def test_raw_is_for_the_files_with_a_raw_suffix(command):
    write("in/probe.bin", IMAGES.tobytes())
    write("in/probe.meta", b"0123456789")
    command("-r", "in", "out", "--raw", "u2:-1,5", "-a", "1,0")
    assert files("out") == {
        "probe.bin": IMAGES.reshape(-1, 5).T.tobytes(),
        "probe.meta": b"0123456789",
    }


def test_bad_files_fail_and_the_rest_is_done(command, tree):
    write("in/bad.npy")
    write("in/cut.bin", Path("in/a.npy").read_bytes()[:-1])
    os.symlink("nowhere", "in/broken.txt")
    os.mkfifo("in/pipe")
    result = command("-r", "in", "out", "-a", "0,2,3,1", "--json", status=1)
    failures = json.loads(result.out)["failures"]
    assert [each["source"] for each in failures] == ["in/bad.npy", "in/broken.txt"]
    assert "in/pipe" in result.err and "in/cut.bin is truncated" in result.err
    assert "in/broken.txt is a link to nowhere" in result.err
    assert {"a.npy", "cut.bin"} <= {*os.listdir("out")} and "bad.npy" not in os.listdir("out")


def test_a_stopped_job_leaves_whole_files_and_resumes(command, tree):
    def stop(progress):
        if progress.stage == "file 4/6":  # in the middle of the store that is copied
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tpose.convert("in", "out", "0,2,3,1", recursive=True, resume=True, progress=stop)
    finished = {name for name, data in results("out").items() if data is not None}
    assert finished == {".hidden", "a.npy", "labels.npy"}
    inodes = [os.stat(f"out/{name}").st_ino for name in finished]
    job = ("-r", "in", "out", "-a", "0,2,3,1")
    assert len(json.loads(command(*job, "--resume", "--json").out)["skipped"]) == 3
    assert inodes == [os.stat(f"out/{name}").st_ino for name in finished]
    command("-r", "in", "once", "-a", "0,2,3,1")
    assert results("out") == files("once")
    again = command(*job, status=1).err.splitlines()
    assert len(again) == 7 and "-f to replace" in again[-1]
    write("in/.hidden", b"new")
    command(*job, "-f")
    assert results("out") == files("once") | {".hidden": b"new"}


def test_a_dry_run_writes_nothing_and_groups_the_files(command, tree):
    before = contents()
    lines = command("-nr", "in", "out", "-a", "0,2,3,1").out.splitlines()
    assert contents() == before
    assert "3 files to convert" in lines[1] and "3 to copy" in lines[1]
    assert any(line.startswith("a.npy, deep/er/b.npy ") for line in lines)
    assert lines[-1].endswith("in/labels.npy, in/table.zarr")


@pytest.mark.parametrize(
    ("arguments", "link", "hint"),
    [
        ("in in/out", None, "inside"),
        ("in in -f", None, "inside"),
        ("in alias/out", ("in/deep", "alias"), "inside"),
        ("in out -f", ("../in/deep", "out/deep"), "inside"),
        ("in out/sub", ("../out", "in/back"), "inside"),
        ("in out -f", ("../in/a.npy", "out/labels.npy"), "one of the sources"),
        ("in out", ("..", "in/deep/up"), "loop of links"),
        ("in out", ("self", "in/self"), "loop of links"),
        ("in out --format zarr", ("a.npy", "in/table.npy"), "both be written"),
        ("in out -a 1,0,2", None, "in/a.npy shape (2, 3, 4, 5)"),
        ("in out --flip lat", None, "--flip lat matches no"),
        ("in/a.npy out", None, "Leave out -r"),
        ("in/table.zarr out", None, "Leave out -r"),
        ("in in/a.npy", None, "not a folder"),
        ("in -o out --stack", None, "different jobs"),
        ("in s3://bucket/out --format zarr", None, "cannot be copied"),
    ],
)
def test_refusals_at_the_start(command, tree, arguments, link, hint):
    os.mkdir("out")
    if link:
        os.symlink(*link)
    before = sorted(os.walk("."))
    assert hint in command("-r", *arguments.split(), status=2).err
    assert sorted(os.walk(".")) == before


def test_a_missing_folder_and_one_without_arrays(refused):
    with pytest.raises(FileNotFoundError):
        tpose.convert("in", "out", recursive=True)
    write("in/a.txt")
    assert "no file with arrays" in refused("-r", "in", "out")


def test_names_cut_and_order_the_files_that_have_them(command):
    os.mkdir("in")
    write_record("in/day.nc")
    zarr.create_array("in/mask.zarr", data=IMAGES[0, 0], dimension_names=["lat", "x"])
    write("in/other.npy", IMAGES)
    command("-r", "in", "out", "-a", "lat,lon,time", "--flip", "lat")
    with netCDF4.Dataset("in/day.nc") as before, netCDF4.Dataset("out/day.nc") as after:
        assert np.array_equal(after["tas"][:], before["tas"][:, ::-1].transpose(1, 2, 0))
    assert_same(zarr.open_array("out/mask.zarr")[:], IMAGES[0, 0, ::-1])
    assert files("out")["other.npy"] == files("in")["other.npy"]


def test_the_order_is_for_what_an_index_leaves(command, tree):
    command("-r", "in", "out", "--slice", "1", "-a", "1,2,0")
    assert_same(np.load("out/a.npy"), IMAGES[1].transpose(1, 2, 0))
    assert_same(np.load("out/labels.npy"), np.arange(2))


def test_packed_files_are_unpacked_though_no_rule_fits_them(checkpoint):
    write_record("model/day.nc")
    batch = tpose.convert("model", "out", rule=RULE, unpack="float32", recursive=True)
    with netCDF4.Dataset("out/day.nc") as file:
        assert file["tas"].dtype == "f4"
    assert "unpacked to float32 (day.nc:tas" in str(batch)


def test_extract_is_judged_over_the_tree(command, checkpoint):
    assert "model-1" in command("-r", "model", "out", "--extract", "*q_proj*").err
    assert list(safetensors.numpy.load_file("out/model-2.safetensors")) == ["0.q_proj.weight"]


def test_verify_finds_a_copy_that_differs(command, tree, monkeypatch):
    write_at = File.write_at

    def spoil(file, offset, data):
        write_at(file, offset, b"TEXT" if bytes(data) == b"text" else data)

    monkeypatch.setattr(File, "write_at", spoil)
    assert "copy of in/.hidden differs" in command("-r", "in", "out", "--verify", status=1).err
    assert not any(name.startswith(".") for name in os.listdir("out"))


@pytest.mark.parametrize("job", ["-r in out", "-t out in/*"])
def test_an_imaging_suffix_does_not_decide_the_format(command, job):
    os.mkdir("in")
    names = [f"model.{suffix}" for suffix in ("st", "tif", "ome.tif", "nii.gz", "fit", "map")]
    for name in names:
        safetensors.numpy.save_file({"x": IMAGES}, f"in/{name}")
    command(*job.split(), "-a", "3,2,1,0")
    for name in names:
        assert_same(safetensors.numpy.load_file(f"out/{name}")["x"], IMAGES.T)


@pytest.mark.parametrize("job", ["-r in out", "-t out in/*", "-t out in/*.dat"])
def test_a_pair_of_files_is_one_source(command, job):
    os.mkdir("in")
    spectral.envi.save_image("in/scene.hdr", IMAGES[0], interleave="bip", ext=".dat")
    command(*job.split(), "-a", "band,line,sample")
    assert sorted(os.listdir("out")) == ["scene.dat", "scene.hdr"]
    image = spectral.envi.open("out/scene.hdr")
    assert image.metadata["interleave"] == "bsq"
    assert_same(np.asarray(image.open_memmap()), IMAGES[0])


@pytest.mark.parametrize("companion", [None, "0.companion.ome"])
@pytest.mark.parametrize("job", ["-r in out", "-t out in/*", "-t out in/* --format ome-tiff"])
def test_an_ome_tiff_set_is_one_source(command, monkeypatch, job, companion):
    os.mkdir("in")
    with monkeypatch.context() as inside:
        inside.chdir("in")
        array = write_set(companion=companion)
    assert "in/b.ome.tif" in command(*job.split(), "--flip", "y").err
    assert os.listdir("out") == ["a.ome.tif"]
    assert_same(tifffile.imread("out/a.ome.tif"), array[..., ::-1, :])
    write("in/c.npy", np.eye(2))
    command("-r", "in", "copies", "-a", "1,0")
    assert files("copies") == files("in")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--format", "zarr"], "left out, since the shards that it lists get another format"),
        (["--extract", "*q_proj*"], None),
        (["--rule", RULE], None),
    ],
)
def test_an_index_that_no_longer_holds_is_rewritten_or_named(command, checkpoint, options, words):
    write("model/other.index.json", b"[1]")
    err = command("-r", "model", "out", *options).err
    assert err.count("index.json") == bool(words) and (words or "") in err


def test_a_copy_that_maps_converted_files_gets_a_warning(command):
    os.mkdir("in")
    layout = h5py.VirtualLayout((1, 4, 4), "f8")
    with h5py.File("in/frame.h5", "w") as file:
        file["x"] = np.tri(4)
    layout[0] = h5py.VirtualSource("frame.h5", "x", (4, 4))
    with h5py.File("in/master.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    err = command("-r", "in", "out", "-a", "1,0").err
    assert "out/master.h5 is copied" in err and "in/frame.h5" in err
    assert not command("-r", "in", "other", "-a", "0,2,1").err


def test_an_order_that_fits_only_the_labels_of_an_image_does_not_fit_it(command, corpus):
    shutil.copytree(corpus / "zarr/ome_v05.zarr", "in/image.zarr")
    write("in/a.npy", IMAGES[0])
    command("-r", "in", "out", "-a", "1,0,2")
    assert files("out/image.zarr") == files("in/image.zarr")


def test_a_data_file_may_not_take_the_name_of_a_copy(refused):
    write("in/a.npy", IMAGES[0])
    write("in/a.img")
    assert "both be written" in refused("-r", "in", "out", "--format", "envi", "-f", status=2)


def test_errors_and_warnings_name_their_files(command):
    write("in/a.npy", IMAGES[0])
    write("in/b.npy", IMAGES[0])
    write("in/c.npy", np.zeros([1] * 33))
    lines = command("-t", "out", "in/*", "--format", "h5", status=1).err.splitlines()
    assert lines[0].startswith("tpose: warning: in/a.npy, in/b.npy: the axes are reversed")
    assert lines[1].startswith("tpose: in/c.npy: ")


def write_envi(header, suffix=".img"):
    Path(header).parent.mkdir(exist_ok=True)
    spectral.envi.save_image(header, IMAGES[0], interleave="bip", ext=suffix)


@pytest.mark.parametrize("suffix", [".img", ".dat", ".cube"])
def test_files_that_only_share_a_stem_with_a_header_are_copied(command, suffix):
    write_envi("in/scene.hdr", suffix)
    others = {"scene.raw" if suffix != ".cube" else "scene.txt": b"x", "scene.png": bytes(999)}
    for name, content in others.items():
        write(f"in/{name}", content)
    for again in ([], ["-f"]):
        assert command("-r", "in", "out", "-a", "band,line,sample", *again).err == ""
        assert files("out").keys() == files("in").keys()
        assert others.items() <= files("out").items()
        assert files("out")[f"scene{suffix}"] == IMAGES[0].transpose(2, 0, 1).tobytes()
    err = command("-t", "named", "in/*", "-a", "band,line,sample", status=1).err
    assert all(name in err for name in others)


@pytest.mark.parametrize("options", [[], ["--extract", "x"]])
def test_every_file_is_converted_copied_or_named(command, monkeypatch, options):
    write_envi("in/good.hdr")
    write("in/broken.hdr", b"ENVI\nsamples = 2\n")
    write("in/broken.img")
    write("in/header.txt", b"ENVI\nsamples = 2\n")
    write("in/.a.npy.tpose-part")
    np.savez("in/a.npz", x=IMAGES)
    zarr.create_array("in/table.zarr", data=np.eye(3))
    os.mkfifo("in/table.zarr/pipe")
    with monkeypatch.context() as inside:
        inside.chdir("in")
        write_set()
    err = command("-r", "in", "out", "-a", "3,2,1,0", *options, status=1).err
    missing = set(os.listdir("in")) - set(os.listdir("out"))
    assert [name for name in missing if f"in/{name}" not in err] == []
    assert options or "in/table.zarr/pipe" in err


@pytest.fixture
def mixed():
    """A file, a store and a pair to convert, and a file and a store to copy."""
    write("in/a.npy", IMAGES[0])
    zarr.create_array("in/b.zarr", data=IMAGES[0])
    write_envi("in/c.hdr")
    write("in/d.txt")
    zarr.create_array("in/e.zarr", data=np.eye(2))


def resumed(axes="1,0,2", source="in", **options):
    batch = tpose.convert(source, "out", axes, recursive=True, resume=True, **options)
    return sorted(os.path.basename(name)[0] for name in batch.skipped)


def test_resume_skips_only_what_the_same_job_has_finished(mixed):
    assert resumed() == []
    assert resumed(overwrite=True, threads=1, memory="1G") == list("abcde")
    before = contents()
    for other in [{"axes": "2,1,0"}, {"slice": ":1"}]:
        with pytest.raises(tpose.TposeError, match=r"3 of the files .* not recorded"):
            resumed(**other)
    assert contents() == before
    assert resumed("2,1,0", overwrite=True) == list("de")
    assert_same(np.load("out/a.npy"), IMAGES[0].T)
    shutil.copytree("in", "twin")
    assert resumed("2,1,0", "twin", overwrite=True) == []


@pytest.mark.parametrize("side", ["in", "out"])
def test_resume_notices_a_changed_source_or_target(mixed, side):
    resumed()
    for name in ("a.npy", "b.zarr/c/0/0/0", "c.img", "d.txt", "e.zarr/c/0/0"):
        os.utime(f"{side}/{name}", (1, 1))
    assert resumed(overwrite=True) == []
    for receipt in Path("out/.tpose-finished").iterdir():
        receipt.write_bytes(receipt.read_bytes()[:-9])
    assert resumed(overwrite=True) == []
    assert resumed() == list("abcde")


@pytest.mark.parametrize("replacing", [False, True])
def test_a_folder_job_resumes_from_a_kill_at_any_rename(mixed, monkeypatch, replacing):
    tpose.convert("in", "once", "1,0,2", recursive=True)
    if replacing:
        resumed("2,1,0")
    rename, states = os.rename, []

    def keep_state():
        states.append(shutil.copytree("out", f"state{len(states)}"))

    def watched(old, new):
        published = not os.path.basename(new).startswith(".") or "header" in new
        if published:
            keep_state()
        rename(old, new)
        if published:
            keep_state()

    with monkeypatch.context() as patched:
        patched.setattr(os, "rename", watched)
        resumed(overwrite=replacing)
    assert len(states) >= 8
    for state in states:
        shutil.rmtree("out")
        os.rename(state, "out")
        resumed(overwrite=replacing)
        assert results("out") == files("once")


def test_finished_and_failed_files_leave_no_metadata_in_memory():
    os.mkdir("in")
    for number in range(12):
        array = np.zeros((2, 3 + number % 2))
        safetensors.numpy.save_file({"x": array}, f"in/{number}.safetensors", {"k": "v" * 10**6})
    held = []

    def measure(progress):
        if progress.stage in ("file 3/12", "file 11/12"):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        with pytest.raises(tpose.TposeError, match="6 of the files failed"):
            tpose.convert("in", "out", "a (b c=3) -> c a b", recursive=True, progress=measure)
    finally:
        tracemalloc.stop()
    assert held[-1] - held[0] < 10**6


def test_a_folder_is_not_listed_again_for_each_envi_image(command, monkeypatch):
    os.mkdir("out")
    for number in range(20):
        write_envi(f"in/scene.{number}.hdr")
    listdir, listed = os.listdir, []
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for again in ([], ["-f"]):
        command("-r", "in", "out", "-a", "1,0,2", *again)
    assert len(listed) <= 8
