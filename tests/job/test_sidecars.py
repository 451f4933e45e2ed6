"""The files beside a source follow its axes, and those beside a target are guarded."""

import itertools
import json
import os
import shutil
from pathlib import Path

import mrcfile
import nibabel
import numpy as np
import pytest
import rasterio
import safetensors.numpy
import tifffile

import tpose
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.support import random_array

SHAPE = (3, 4, 5, 4)
VECTORS = np.array([[0, 0.6, 0.36, -0.8], [0, 0.8, -0.48, 0], [0, 0, 0.8, 0.6]])
VALUES = [0, 1000, 2000, 3000]
FIELDS = {
    "Manufacturer": "Acme",
    "PhaseEncodingDirection": "j-",
    "SliceTiming": [0, 0.8, 0.2, 0.6, 0.4],
    "RepetitionTime": 2,
}


def write_scan(stem="dwi", first_step=2.0, suffix=".nii"):
    affine = np.array([[first_step, 0.1, 0, 5], [0, 3, 0, 6], [0, 0, 4, 7], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(np.arange(240, dtype="i2").reshape(SHAPE), affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = 2
    image.to_filename(stem + suffix)
    np.savetxt(f"{stem}.bvec", VECTORS)
    np.savetxt(f"{stem}.bval", [VALUES], "%d")
    Path(f"{stem}.json").write_text(json.dumps(FIELDS))


def in_the_world(stem):
    """The gradients in the scanner's coordinates, by the rule that FSL documents."""
    matrix = nibabel.load(f"{stem}.nii").affine[:3, :3]
    vectors = np.loadtxt(f"{stem}.bvec", ndmin=2)
    vectors[0] *= -1 if np.linalg.det(matrix) > 0 else 1
    return matrix / np.linalg.norm(matrix, axis=0) @ vectors


def fields(stem):
    return json.loads(Path(f"{stem}.json").read_text())


@pytest.mark.parametrize("first_step", [2.0, -2.0])
def test_gradients_keep_their_directions(command, first_step):
    write_scan(first_step=first_step)
    for number, order in enumerate(itertools.permutations("ijk")):
        axes = ",".join("-" * (number >> n & 1) + name for n, name in enumerate(order))
        said = command("dwi.nii", "out.nii", f"--axes={axes},t", "--slice", "t=1:", "-f").err
        assert "warning" not in said
        np.testing.assert_allclose(in_the_world("out"), in_the_world("dwi")[:, 1:], atol=1e-6)
        assert np.loadtxt("out.bval").tolist() == VALUES[1:]


def test_bids_fields_follow(command):
    write_scan()
    command("dwi.nii", "out.nii", "--axes=-j,-k,i,t", "--slice", "t=::2")
    assert fields("out") == {
        "Manufacturer": "Acme",
        "PhaseEncodingDirection": "i",
        "SliceEncodingDirection": "j",
        "SliceTiming": FIELDS["SliceTiming"][::-1],
        "RepetitionTime": 4,
    }
    Path("dwi.json").write_text(
        json.dumps({**FIELDS, "SliceEncodingDirection": "k-", "VolumeTiming": [0, 2, 5, 9]})
    )
    command("dwi.nii", "cut.nii", "--slice", "k=:2,t=1:3")
    assert (fields("cut")["SliceTiming"], fields("cut")["VolumeTiming"]) == ([0.6, 0.4], [2, 5])
    assert "VolumeTiming" in command("dwi.nii", "back.nii", "--flip", "t").err
    assert "VolumeTiming" not in fields("back")


def test_pieces_join_to_the_same_tables(command):
    write_scan()
    command("dwi.nii", "a.nii", "--slice", "t=:1")
    command("dwi.nii", "b.nii", "--slice", "t=1:")
    command("--concat", "t", "a.nii", "b.nii", "-o", "all.nii", "--axes", "...")
    np.testing.assert_array_equal(np.loadtxt("all.bvec"), VECTORS)
    assert (np.loadtxt("all.bval").tolist(), fields("all")) == (VALUES, FIELDS)
    for name in ("b", "a"):
        os.rename(f"{name}.bvec", "aside")
        said = command("--concat", "t", "a.nii", "b.nii", "-o", "all.nii", "--axes", "...", "-f")
        assert ".bvec: left out" in said.err and not os.path.exists("all.bvec")
        os.rename("aside", f"{name}.bvec")


def test_stacked_volumes_get_one_table(command):
    write_scan()
    for number in (0, 1):
        command("dwi.nii", f"{number}.nii", "--slice", f"t={number + 1}")
    command("--stack", "0.nii", "1.nii", "-o", "all.nii", "--axes", "i,j,k,...")
    np.testing.assert_array_equal(np.loadtxt("all.bvec"), VECTORS[:, 1:3])


def test_what_cannot_follow_is_named(command):
    write_scan()
    assert "dwi.bvec, dwi.bval" in command("dwi.nii", "a.npy", "--axes", "...").err
    Path("dwi.bval").write_text("0 1000")
    assert "2 entries for an axis of 4" in command("dwi.nii", "b.nii", "--flip", "t").err
    assert not os.path.exists("a.bvec") and not os.path.exists("b.bval")


def test_a_job_in_place_rewrites_them_or_is_refused(command, refused):
    write_scan()
    before = in_the_world("dwi")
    command("dwi.nii", "dwi.nii", "--axes", "k,j,-i,t", "-f")
    np.testing.assert_allclose(in_the_world("dwi"), before, atol=1e-6)
    command("dwi.nii", "dwi.nii.gz", "--axes", "...")
    assert "belongs to the source" in refused("dwi.nii.gz", "dwi.nii", "--flip", "j", "-f")
    Path("dwi.bval").write_text("0 1000")
    assert "dwi.bval" in refused("dwi.nii", "dwi.nii", "--flip", "j", "-f")


def test_files_beside_a_target_are_guarded(command, refused):
    write_scan()
    Path("out.bval").write_text("5")
    assert "out.bval already exists" in refused("dwi.nii", "out.nii", "--flip", "t")
    assert "out.bval" in "".join(
        vars(command("dwi.nii", "out.nii", "--flip=t", "--dry-run")).values()
    )
    command("dwi.nii", "out.nii", "--flip", "t", "-f")
    Path("out.json").write_text('{"mine": 1}')
    np.save("other.npy", np.zeros((2, 2, 2), "u1"))
    assert "removed" in command("other.npy", "out.nii", "--axes", "...", "-f").err
    assert sorted(name for name in os.listdir() if "out" in name) == ["out.json", "out.nii"]


def test_a_failed_publication_keeps_the_old_files(command, refused, monkeypatch):
    write_scan()
    command("dwi.nii", "out.nii", "--axes", "...")
    rename = os.rename

    def failing(source, target):
        if target == "out.nii":
            raise OSError(5, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing)
    assert "out.nii" in refused("dwi.nii", "out.nii", "--flip", "t", "-f")


def test_a_resumed_folder_job_notices_a_changed_sidecar(command):
    os.mkdir("in")
    write_scan("in/dwi")
    job = ("-r", "in", "out", "--slice", "t=2:", "--resume", "-f")
    command(*job)
    assert np.loadtxt("out/dwi.bval").tolist() == VALUES[2:]
    Path("in/dwi.bval").write_text("1 2 3 4")
    command(*job)
    assert np.loadtxt("out/dwi.bval").tolist() == [3, 4]


@pytest.mark.parametrize("count", [1, 2])
def test_work_that_was_begun_without_sidecars_is_resumed(count):
    """As a journal of 0.1.0 is, which read none."""
    small_plans(1)
    values, names = random_array((60, 100, 100, 4), "u4"), [f"{n}.nii" for n in range(count)]
    for name in names:
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(name)
    job, options = (names, "out.nii", "1,0,2,3"), {"concat": 3} if count > 1 else {}
    interrupt(*job, **options)
    for number in range(count):
        np.savetxt(f"{number}.bval", [VALUES], "%d")
    assert tpose.convert(*job, resume=True, verify=True, **options).resumed
    assert np.loadtxt("out.bval").tolist() == VALUES * count


def test_after_a_kill_no_sidecar_describes_the_wrong_scan(monkeypatch):
    """A copy of the folder from just before a rename is what a kill there would leave."""
    write_scan()
    os.mkdir("job")
    tpose.convert("dwi.nii", "job/out.nii", slice="t=:3")
    rename, left = os.rename, []

    def copy_and_rename(*given, **named):
        left.append(shutil.copytree("job", f"killed{len(left)}"))
        rename(*given, **named)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copy_and_rename)
        tpose.convert("dwi.nii", "job/out.nii", slice="t=2:", overwrite=True)
    assert len(left) > 4
    for folder in map(Path, left):
        wanted = {3: VALUES[:3], 2: VALUES[2:]}[nibabel.load(folder / "out.nii").shape[3]]
        table = folder / "out.bval"
        assert not table.exists() or np.loadtxt(table).tolist() == wanted
        tpose.convert("dwi.nii", folder / "out.nii", slice="t=1:", overwrite=True)
        assert np.loadtxt(table).tolist() == VALUES[1:]
        assert sorted(os.listdir(folder)) == sorted(os.listdir("job"))


def write_map(stem="map"):
    tifffile.imwrite(f"{stem}.tif", np.arange(48, dtype="u1").reshape(6, 8))
    Path(f"{stem}.tfw").write_text("30\r\n2\r\n1\r\n-30\r\n500015\r\n3999985\r\n")
    Path(f"{stem}.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))


def places(path, **options):
    with rasterio.open(path, **options) as file:
        values = file.read(1)
        return {int(values[at]): file.xy(*at) for at in np.ndindex(values.shape)}


@pytest.mark.parametrize("options", ["--slice=2:,3::2", "--axes=1,0", "--flip=0", "--slice=2:3"])
def test_a_world_file_keeps_each_pixel_in_its_place(command, options):
    os.mkdir("in")
    write_map("in/map")
    command("-r", "in", "out", options)
    before, after = places("in/map.tif"), places("out/map.tif", GEOREF_SOURCES="WORLDFILE")
    assert after == {value: before[value] for value in after} == places("out/map.tif")
    assert Path("out/map.prj").read_bytes() == Path("in/map.prj").read_bytes()


def test_tiles_with_world_files_join_in_their_place(command):
    write_map()
    command("map.tif", "a.tif", "--slice", "0=:2")
    command("map.tif", "b.tif", "--slice", "0=2:")
    command("--concat", "0", "a.tif", "b.tif", "-o", "all.tif")
    assert places("all.tif", GEOREF_SOURCES="WORLDFILE") == places("map.tif")
    Path("map.tfw").write_text("30\n0\n0\n-30\n500015\n3999985\n")  # ENVI holds no shear
    assert "tfw" not in command("map.tif", "map.hdr", "--axes", "...").err
    assert places("map.img") == places("map.tif")


def test_overviews_are_kept_only_if_nothing_changes(command):
    os.mkdir("in")
    write_map("in/map")
    tifffile.imwrite("in/map.tif.ovr", np.zeros((3, 4), "u1"))
    command("in/map.tif", "same.tif", "--axes", "...", "--compress", "gzip")
    assert Path("same.tif.ovr").read_bytes() == Path("in/map.tif.ovr").read_bytes()
    assert "map.tif.ovr: left out" in command("-r", "in", "out", "--flip", "0").err
    assert sorted(os.listdir("out")) == ["map.prj", "map.tfw", "map.tif"]


def test_tilt_angles_follow_their_sections(command):
    mrcfile.write("ts.mrc", np.zeros((3, 4, 5), "f4"))
    Path("ts.tlt").write_text(" -3.00\n 0.00\n 3.00\n")
    blocks = (f"[ZValue = {n}]\nTiltAngle = {3 * n - 3}\n\n" for n in range(3))
    Path("ts.mrc.mdoc").write_text("ImageSize = 5 4\n\n" + "".join(blocks))
    command("ts.mrc", "a.mrc", "--slice", "0=::-2")
    assert np.loadtxt("a.tlt").tolist() == [3, -3]
    assert Path("a.mrc.mdoc").read_text() == (
        "ImageSize = 5 4\n\n[ZValue = 0]\nTiltAngle = 3\n\n[ZValue = 1]\nTiltAngle = -3\n\n"
    )
    assert "mdoc: left out" in command("ts.mrc", "b.mrc", "--slice", "2=1:").err
    assert "ts.tlt" in command("ts.mrc", "c.mrc", "--axes", "1,0,2").err


def test_an_index_lists_the_shards_as_they_are_written(command):
    os.mkdir("model")
    shards = {"1.safetensors": ("a.w", "a.b"), "2.safetensors": ("head",), "3.safetensors": ("z",)}
    for shard, names in shards.items():
        safetensors.numpy.save_file({n: np.ones((2, 3), "f4") for n in names}, f"model/{shard}")
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    index = {"metadata": {"total_size": 96}, "weight_map": weight_map}
    Path("model/0.safetensors.index.json").write_text(json.dumps(index))
    Path("model/old.pt").write_bytes(b"\x80\x02}.")
    said = command("-r", "model", "out", "--exclude", "head", "--rename", "a.w=b.w").err
    assert "old.pt" in said and "index" not in said
    assert json.loads(Path("out/0.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 72},
        "weight_map": {"a.b": "1.safetensors", "b.w": "1.safetensors", "z": "3.safetensors"},
    }


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--bin k=2", []),
        ("--slice k=::2", ["SliceThickness"]),
        ("--slice k=1: --flip k --bin i=3", ["SliceThickness", "SpacingBetweenSlices"]),
    ],
)
def test_the_sizes_of_slices_stay_only_while_they_are_true(command, options, kept):
    write_scan()
    sizes = {"SliceThickness": 3, "SpacingBetweenSlices": 4}
    Path("dwi.json").write_text(json.dumps(sizes))
    warnings = command("dwi.nii", "out.nii", *options.split()).err
    assert list(fields("out")) == kept
    assert [key for key in sizes if key not in warnings] == kept


def test_an_append_that_would_lose_a_key_says_to_join(command):
    for stem in "a", "b":
        write_scan(stem)
        Path(f"{stem}.json").write_text(json.dumps({**FIELDS, "AcquisitionTime": stem}))
    with pytest.raises(tpose.TposeError, match=r"a\.json") as caught:
        tpose.convert(["b.nii"], "a.nii", append="t", overwrite=True)
    assert "concat" in caught.value.remedy
    command("--concat", "t", "-o", "both.nii", "a.nii", "b.nii")
    assert fields("both") == FIELDS
