"""NIfTI as nibabel reads it, before and after."""

import gzip
import random
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from nibabel.nifti1 import Nifti1Extension

import tpose
from tests.formats.oracles import load_nifti
from tests.formats.volumes import indices, numbered, random_options
from tests.support import assert_same, random_array

SHAPE = (5, 6, 7, 4)
QFORM = from_matvec(euler2mat(0.3, -0.2, 0.5) @ np.diag([-2, 3, 4.5]), [10, -20, 30])
SFORM = from_matvec(np.array([[1, 0.1, 0], [0, 1, 0.2], [0, 0, 1]]) @ QFORM[:3, :3], [1, 2, 3])


def write_scan(path="in.nii", shape=SHAPE, kind=nibabel.Nifti1Image, **fields):
    image = kind(numbered(shape), None)
    image.set_qform(QFORM, "scanner")
    image.set_sform(SFORM, "mni")
    header = image.header
    header.set_xyzt_units("mm", "sec")
    header.set_dim_info(freq=0, phase=1, slice=2)
    header["pixdim"][4], header["toffset"], header["descrip"] = 2.5, 7, b"caf\xe9 <b>"
    for name, value in fields.items():
        header[name] = value
    image.to_filename(path)
    return nibabel.load(path)


def assert_same_places(before, path):
    after = nibabel.load(path)
    old, new = indices(after.get_fdata(), before.shape)
    new = np.pad(new, [(0, 0), (0, 3)])[:, :3]
    for form in ("get_qform", "get_sform"):
        (was, code), (now, new_code) = (getattr(each, form)(coded=True) for each in (before, after))
        assert new_code == code
        np.testing.assert_allclose(apply_affine(now, new), apply_affine(was, old[:, :3]), atol=2e-3)
    return after


def patched(path, offset, layout, *values):
    data = bytearray(Path(path).read_bytes())
    struct.pack_into(layout, data, offset, *values)
    Path(path).write_bytes(data)


@pytest.mark.parametrize("seed", range(12))
def test_a_voxel_keeps_its_world_coordinates(command, seed):
    before = write_scan(kind=(nibabel.Nifti1Image, nibabel.Nifti2Image)[seed % 2])
    command("in.nii", "out.nii.gz", *random_options(random.Random(seed), SHAPE, 3), "--verify")
    after = assert_same_places(before, "out.nii.gz")
    assert type(after) is type(before)
    assert after.header["descrip"] == before.header["descrip"]
    times = 7 + 2.5 * indices(after.get_fdata(), SHAPE)[0][: after.shape[3], 3]
    step, first = after.header["pixdim"][4], after.header["toffset"]
    if times[0] > times[-1]:  # NIfTI cannot say that time runs backwards
        assert (*after.header.get_xyzt_units(), step, first) == ("mm", "unknown", 1, 0)
    else:
        assert after.header.get_xyzt_units() == ("mm", "sec")
        assert [first + step * t for t in range(after.shape[3])] == times.tolist()


@pytest.mark.parametrize("stop", ["mid.h5", "mid.zarr", "mid.nc"])
def test_the_header_follows_through_other_formats(command, stop):
    before, rng = write_scan(), random.Random(stop)
    said = command("in.nii", stop, *random_options(rng, SHAPE)).err
    assert "warning" not in said or stop == "mid.nc"  # netCDF flattens the matrices
    with tpose.open(stop) as view:
        shape = view.shape
    command(stop, "again.zarr", *random_options(rng, shape))
    command("again.zarr", "out.nii", "--axes", "k,i,j,t")
    assert assert_same_places(before, "out.nii").header.get_dim_info() == (1, 2, 0)


def test_a_copy_keeps_every_field(command):
    before = write_scan(slice_code=3, slice_duration=0.1, cal_max=9, intent_code=3, intent_p1=12)
    before.header.extensions.append(Nifti1Extension(6, b"a comment"))
    before.to_filename("with.nii")
    assert "warning" not in command("with.nii", "out.nii", "--axes", "...").err
    assert Path("out.nii").read_bytes() == Path("with.nii").read_bytes()


@pytest.mark.parametrize("options", [["--slice", "j=2"], ["--slice", "i=3,t=1", "-a", "1,0"]])
def test_a_plane_keeps_its_place(command, options):
    before = write_scan(shape=SHAPE[:3] if len(options) == 2 else SHAPE)
    command("in.nii", "out.nii", *options)
    assert assert_same_places(before, "out.nii").ndim == 2


@pytest.mark.parametrize("code", range(1, 7))
def test_slices_keep_their_times(command, code):
    before = write_scan(slice_code=code, slice_duration=0.25, slice_start=1, slice_end=4)
    command("in.nii", "out.nii", "--axes", "-k,j,i,t")
    after = nibabel.load("out.nii").header
    assert after.get_dim_info() == (2, 1, 0)
    assert after.get_slice_times() == before.header.get_slice_times()[::-1]
    assert "slice timing" in command("in.nii", "cut.nii", "--slice", "k=1:").err
    assert nibabel.load("cut.nii").header["slice_code"] == 0


@pytest.mark.parametrize("options", [[], ["--axes", "t,i,j,k"], ["--slice", "k=2"]])
def test_time_must_stay_fourth_and_the_remedy_works(command, refused, options):
    before = write_scan()
    remedy = refused("in.nii", "out.nii", *options).split("--axes ")[-1].split(";")[0]
    command("in.nii", "out.nii", *(options if "--slice" in options else []), "--axes", remedy)
    assert_same_places(before, "out.nii")


def test_volumes_stack_into_a_series(command, refused):
    before = write_scan("a.nii.gz", SHAPE[:3])
    write_scan("b.nii.gz", SHAPE[:3])
    stack = ("--stack", "a.nii.gz", "b.nii.gz", "-o", "out.nii")
    assert "--axes i,j,k,..." in refused(*stack, "--axes", "...")
    command(*stack, "--axes", "i,j,k,...")
    assert assert_same_places(before, "out.nii").shape == (*SHAPE[:3], 2)


def test_what_cannot_follow_is_named(command):
    before = write_scan(intent_code=1007)
    before.header.extensions.extend([Nifti1Extension(4, b"<AFNI/>"), Nifti1Extension(44, b"{}")])
    before.to_filename("dwi.nii.gz")
    said = command("dwi.nii.gz", "out.nii", "--flip", "i,t").err
    assert all(word in said for word in ("AFNI", "code 44", "vectors", "along t"))
    assert nibabel.load("out.nii").header["intent_code"] == 0
    assert nibabel.load("out.nii").header.extensions.get_codes() == [44]
    assert "orientation" in command("in.nii", "flat.nii", "-a", "i j k t -> (i j k) t").err
    assert nibabel.load("flat.nii").header["sform_code"] == 0


@pytest.mark.parametrize(("cut", "code"), [("i=1:", 1007), ("u=:2", 0), ("u=::-1", 0)])
def test_vectors_stay_vectors_while_they_keep_their_components(command, cut, code):
    write_scan(shape=(3, 4, 5, 1, 3), intent_code=1007)
    assert ("intent" in command("in.nii", "out.nii", "--slice", cut).err) == (not code)
    assert nibabel.load("out.nii").header["intent_code"] == code


def test_spacing_stretches_both_affines(command):
    before = write_scan()
    command("in.nii", "out.nii", "--spacing", f"i={2 * np.linalg.norm(SFORM[:3, 0])}")
    after = nibabel.load("out.nii")
    for form in ("get_sform", "get_qform"):
        stretched = getattr(before, form)() @ np.diag([2, 1, 1, 1])
        np.testing.assert_allclose(getattr(after, form)(), stretched, atol=1e-4)


def test_cifti_is_read_plainly_and_only_copied(command, refused):
    image = nibabel.Nifti2Image(numbered((1, 1, 1, 1, 3, 4)), None)
    image.header["intent_code"] = 3001
    image.header.extensions.append(Nifti1Extension(32, b"<CIFTI/>"))
    image.to_filename("in.dconn.nii")
    command("in.dconn.nii", "copy.nii", "--axes", "...")
    assert b"<CIFTI/>" in Path("copy.nii").read_bytes()
    assert "CIFTI" in refused("in.dconn.nii", "out.nii", "--swap", "4,5")
    assert "CIFTI" in command("in.dconn.nii", "out.h5").err


def test_scale_and_byte_order_are_kept(command):
    header = nibabel.Nifti1Header(endianness=">")
    nibabel.Nifti1Image(numbered((3, 4, 5), ">i2"), QFORM, header, dtype=">i2").to_filename("a.nii")
    patched("a.nii", 112, ">2f", 0.5, -3)
    command("a.nii", "mid.h5")
    command("mid.h5", "out.nii", "--axes", "k,i,j")
    expected = numbered((3, 4, 5), ">i2").transpose(2, 0, 1)
    assert_same(load_nifti("out.nii"), expected)
    np.testing.assert_array_equal(nibabel.load("out.nii").get_fdata(), expected * 0.5 - 3)
    command("a.nii", "plain.nii", "--unpack", "float32")
    assert_same(load_nifti("plain.nii"), numbered((3, 4, 5)) * 0.5 - 3)
    assert "--unpack" in command("a.nii", "out.npy").err


def test_unusual_types_and_long_axes_convert_or_are_refused(command, refused):
    np.save("rgb.npy", rgb := random_array((3, 4, 5), [(band, "u1") for band in "RGB"]))
    command("rgb.npy", "rgb.nii", "--verify")
    assert_same(load_nifti("rgb.nii"), rgb)
    np.save("long.npy", long := random_array((40_000, 2), "u1"))
    command("long.npy", "long.nii", "--axes", "...")
    assert isinstance(nibabel.load("long.nii"), nibabel.Nifti2Image)
    assert_same(load_nifti("long.nii"), long)
    np.save("half.npy", np.zeros((2, 2), "f2"))
    assert "float16" in refused("half.npy", "half.nii")
    assert "out.nii.gz" in refused(
        "long.npy", "out.nii", "-a", "1,0", "--compress", "gzip", status=2
    )
    command("long.npy", "best.nii.gz", "-a", "1,0", "--compress", "gzip:9")
    assert_same(load_nifti("best.nii.gz"), long.T)


def test_gzip_of_several_members_is_read(command):
    write_scan()
    data = Path("in.nii").read_bytes()
    Path("in.nii.gz").write_bytes(gzip.compress(data[:999]) + gzip.compress(data[999:]))
    command("in.nii.gz", "out.npy", "--slice", "t=::2")
    assert_same(np.load("out.npy"), numbered(SHAPE)[..., ::2])


def test_cut_and_damaged_files_are_refused(refused):
    write_scan()
    data = Path("in.nii").read_bytes()
    packed = gzip.compress(data)
    wrong_sum = packed[:-8] + bytes(4) + packed[-4:]
    for content in (data[:200], data[:-1], packed[:-30], gzip.compress(data[:-1]), wrong_sum):
        Path("bad.nii").write_bytes(content)
        assert "again" in refused("bad.nii", "out.npy", "--slice", "t=0")
    for offset, layout, value, word in [
        (40, "<h", 9, "dim"),
        (70, "<h", 77, "datatype"),
        (108, "<f", 1e12, "truncated"),
        (344, "4s", b"ni1", "nib-convert"),
    ]:
        Path("bad.nii").write_bytes(data)
        patched("bad.nii", offset, layout, value)
        assert word in refused("bad.nii", "out.npy")
    patched("in.nii", 42, "<3h", 30_000, 30_000, 30_000)
    Path("huge.nii.gz").write_bytes(gzip.compress(Path("in.nii").read_bytes()))
    assert "gzip cannot hold" in refused("huge.nii.gz", "out.npy")
