"""MRC as mrcfile reads it, before and after."""

import io
import random
import struct
from pathlib import Path

import gemmi
import mrcfile
import nibabel
import numpy as np
import pytest

import tpose
from tests.formats.volumes import indices, numbered, random_options
from tests.support import assert_same

SHAPE = (6, 7, 8)
IMOD_STAMP = 1146047817


def write_map(path="in.mrc", array=None, extended=None, spare=(), **fields):
    with mrcfile.new(path, numbered(SHAPE) if array is None else array) as file:
        file.voxel_size = (1.5, 2.0, 4.0)
        if extended is not None:
            file.set_extended_header(np.frombuffer(extended, "V1"))
        for name, value in fields.items():
            file.header[name] = value
    data = bytearray(Path(path).read_bytes())
    for offset, layout, *values in spare:
        struct.pack_into(layout, data, offset, *values)
    Path(path).write_bytes(data)


def read_map(path):
    with mrcfile.open(path) as file:
        return file.data.copy(), file.header.copy(), file.extended_header.tobytes()


def positions(header, index):
    """In angstroms, along each axis of the array."""
    axes = ["xyz"[header[name] - 1] for name in ("maps", "mapr", "mapc")]
    sizes = np.array([header.cella[axis] / header[f"m{axis}"] for axis in axes])
    start = np.array([header.nzstart, header.nystart, header.nxstart])
    return np.array([header.origin[axis] for axis in axes]) + (start + index) * sizes


PLACEMENTS = [
    {},
    {"origin": (10, -20, 30)},
    {"nxstart": -4, "nystart": 3, "nzstart": 6},
    {"nxstart": 2, "nzstart": -5, "mapc": 3, "mapr": 1, "maps": 2},
]


@pytest.mark.parametrize("seed", range(16))
def test_voxels_keep_their_positions_along_their_axes(command, seed):
    """The specimen is turned, and along a flipped axis it is mirrored where it lies."""
    write_map(**PLACEMENTS[seed % 4])
    options = random_options(random.Random(seed), SHAPE)
    if seed < 8:
        command("in.mrc", "out.mrc", *options, "--verify")
    else:
        command("in.mrc", stop := ("mid.h5", "mid.zarr")[seed // 12], *options)
        command(stop, "out.mrc", "--axes", "...")
    data, header, _ = read_map("out.mrc")
    old, new = indices(data, SHAPE)
    order = list(map(int, options[1].split(",")))
    was, now = positions(read_map("in.mrc")[1], old)[:, order], positions(header, new)
    np.testing.assert_allclose(np.sort(now, 0), np.sort(was, 0), atol=1e-4)
    assert mrcfile.validate("out.mrc", io.StringIO())
    assert order == [0, 1, 2] or seed % 4 == 3 or (header.mapc, header.mapr) == (1, 2)


@pytest.mark.parametrize(
    ("options", "mirrored"),
    [
        ("-a 1,0,2", True),
        ("-a 1,0,2 --flip 1", False),
        ("-a 1,2,0", False),
        ("--flip x", True),
        ("--slice ::-1,::-2", False),
    ],
)
def test_a_mirror_image_is_named(command, options, mirrored):
    write_map()
    assert ("mirror" in command("in.mrc", "out.mrc", *options.split()).err) == mirrored


def test_a_way_through_hdf5_and_back_changes_nothing(command):
    write_map(extended=b"X,Y,Z".ljust(80), exttyp=b"CCP4", ispg=19, **PLACEMENTS[3])
    assert "warning" not in command("in.mrc", "mid.h5", "--axes", "z,-x,y").err
    assert "warning" not in command("mid.h5", "out.mrc", "--axes", "y,-x,z").err
    assert Path("out.mrc").read_bytes() == Path("in.mrc").read_bytes()


def test_symmetry_holds_until_the_specimen_is_turned(command):
    cell = {"ispg": 4, "cellb": (90, 100, 90), "exttyp": b"CCP4", **PLACEMENTS[3]}
    write_map(extended=b"X,Y,Z".ljust(80), **cell)
    assert "symmetry" not in command("in.mrc", "a.mrc", "--axes", "z,y,x", "--slice", "1:").err
    _, header, records = read_map("a.mrc")
    assert (header.ispg, header.mapc, len(records)) == (4, 1, 80)
    assert header.cella == read_map("in.mrc")[1].cella
    assert "symmetry" in command("in.mrc", "b.mrc", "--axes", "y,-z,x").err
    _, header, records = read_map("b.mrc")
    assert (header.ispg, records, header.cellb.item()) == (1, b"", (90, 90, 80))


def crystal_positions(path, index):
    """In angstroms, as gemmi places the voxels with these indices of section, row and column."""
    found = gemmi.read_ccp4_map(path)
    axes = [found.header_i32(word) - 1 for word in (19, 18, 17)]
    start = [found.header_i32(word) for word in (7, 6, 5)]
    grid = [found.header_i32(word) for word in (8, 9, 10)]
    fractions = (index + start)[:, np.argsort(axes)] / grid
    return fractions @ np.array(found.grid.unit_cell.orth.mat.tolist()).T


@pytest.mark.parametrize("fields", [{}, PLACEMENTS[2], PLACEMENTS[3]])
@pytest.mark.parametrize("group", [1, 4])
def test_a_cropped_crystal_map_records_its_starts(command, fields, group):
    write_map(ispg=group, cellb=(90, 115, 90), **fields)
    command("in.mrc", "out.mrc", "--slice", "2:5,1:,3:7")
    data, header, _ = read_map("out.mrc")
    old, new = indices(data, SHAPE)
    was, now = crystal_positions("in.mrc", old), crystal_positions("out.mrc", new)
    np.testing.assert_allclose(now, was, atol=1e-4)
    assert (header.ispg, header.origin.item()) == (group, (0, 0, 0))


@pytest.mark.parametrize("seed", range(4))
def test_a_skewed_cell_reaches_the_affine_and_claims_no_anatomy(command, seed):
    write_map(cellb=(80, 115, 100), **PLACEMENTS[2 + seed % 2])
    command("in.mrc", "out.nii", *random_options(random.Random(seed), SHAPE))
    image = nibabel.load("out.nii")
    old, new = indices(image.get_fdata(), SHAPE)
    world = nibabel.affines.apply_affine(image.affine, new) * 1e4
    np.testing.assert_allclose(world, crystal_positions("in.mrc", old), atol=1e-3)
    assert "anatomical" not in command("out.nii", "out.npy", "--axes", "...").err


def test_a_turned_cell_keeps_its_distances(command):
    write_map(cellb=(80, 115, 100))
    command("in.mrc", "out.mrc", "--axes", "y,-x,z")
    old, new = indices(read_map("out.mrc")[0], SHAPE)
    places = crystal_positions("in.mrc", old), crystal_positions("out.mrc", new)
    np.testing.assert_allclose(*(np.linalg.norm(p - p[9], axis=1) for p in places), atol=1e-3)


def test_statistics_survive_a_permutation_but_not_a_cut(command):
    write_map()
    command("in.mrc", "a.mrc", "--axes", "1,2,0")
    assert read_map("a.mrc")[1].dmax == np.prod(SHAPE) - 1
    assert "dmin" in command("in.mrc", "b.mrc", "--slice", ":2").err
    assert "dmin" in command("--concat", "z", "in.mrc", "in.mrc", "-o", "c.mrc", "-a", "...").err
    for header in (read_map("b.mrc")[1], read_map("c.mrc")[1]):
        assert header.dmax < header.dmin and header.rms < 0
        assert header.cella.z / header.mz == 4


@pytest.mark.parametrize(
    ("kind", "layout", "size"), [(b"SERI", (2, 1), 2), (b"", (0, 32), 128), (b"FEI1", (0, 0), 768)]
)
def test_section_records_follow_their_sections(command, kind, layout, size):
    records = [struct.pack("<2i", size, n).ljust(size, b"\0") for n in range(SHAPE[0])]
    records = records if size > 2 else [bytes([n, 0]) for n in range(SHAPE[0])]
    write_map(extended=b"".join(records), exttyp=kind, ispg=0, spare=[(128, "<2h", *layout)])
    command("in.mrc", "a.st", "--slice", "4::-2", "--axes", "0,2,1")
    assert read_map("a.st")[2] == b"".join(records[4::-2])
    assert "extended header" in command("in.mrc", "b.mrc", "--axes", "1,2,0").err
    assert read_map("b.mrc")[2] == b""


def test_old_imod_files_have_unsigned_bytes_and_the_other_origin(command):
    array = numbered(SHAPE, "u1")
    stamp = [(152, "<2i", IMOD_STAMP, 0)]
    write_map(array=array.view("i1"), nversion=0, origin=(3, 0, 0), spare=stamp)
    command("in.mrc", "out.mrc", "--slice", "x=2:", "--verify")
    with tpose.open("out.mrc") as view:
        assert_same(view[...], array[..., 2:])
    assert read_map("out.mrc")[1].origin.x == 3 - 2 * 1.5


def test_types_are_kept_widened_or_refused(command, refused):
    np.save("bytes.npy", array := numbered(SHAPE, "u1"))
    assert "uint16" in command("bytes.npy", "bytes.mrc", "--verify").err
    assert_same(mrcfile.read("bytes.mrc"), array.astype("u2"))
    write_map(array=(big := numbered(SHAPE, ">i2")))
    command("in.mrc", "big.mrc", "--verify")
    assert_same(mrcfile.read("big.mrc"), big.T)
    np.save("double.npy", np.zeros((2, 2)))
    assert "float64" in refused("double.npy", "double.mrc")


@pytest.mark.parametrize("shape", [(4, 5), (1, 4, 5), (3, 1, 4, 5), (2, 3, 4, 5)])
def test_images_volumes_and_stacks_keep_their_rank(command, shape):
    np.save("in.npy", array := numbered(shape))
    command("in.npy", "a.mrcs", "--axes", "...", "--verify")
    command("a.mrcs", "b.mrc", "--verify")
    assert_same(mrcfile.read("a.mrcs"), array)
    assert_same(mrcfile.read("b.mrc"), array)
    assert mrcfile.validate("b.mrc", io.StringIO())


def test_a_file_from_before_the_map_stamp_is_read(command):
    write_map(mapc=0, mapr=0, maps=0, spare=[(208, "<3f", 30, 10, 20)])
    command("in.mrc", "out.mrc", "--axes", "...")
    data, header, _ = read_map("out.mrc")
    assert_same(data, numbered(SHAPE))
    assert header.origin.item() == (10, 20, 30)


def test_sizes_and_origins_pass_to_nifti_and_back(command):
    write_map(origin=(10, -20, 30))
    command("in.mrc", "out.nii", "--axes", "y,-z,x", "--slice", "x=1::2")
    image = nibabel.load("out.nii")
    old, new = indices(image.get_fdata(), SHAPE)
    assert image.header.get_xyzt_units()[0] == "micron"
    world = nibabel.affines.apply_affine(image.affine, new) * 1e4
    np.testing.assert_allclose(world, positions(read_map("in.mrc")[1], old)[:, ::-1], atol=1e-4)

    scan = nibabel.Nifti1Image(numbered(SHAPE), nibabel.affines.from_matvec(np.diag([1, 2, 3]), 4))
    scan.header.set_xyzt_units("micron")
    scan.to_filename("in.nii")
    command("in.nii", "mid.h5")
    command("mid.h5", "out.mrc", "--axes", "...")
    with mrcfile.open("out.mrc") as file:
        assert file.voxel_size.item() == (1e4, 2e4, 3e4)
        assert file.header.origin.item() == (4e4, 4e4, 4e4)


def test_cut_and_damaged_files_are_refused(refused):
    write_map("good.mrc")
    for length in (500, 1500):
        Path("cut.mrc").write_bytes(Path("good.mrc").read_bytes()[:length])
        assert "truncated" in refused("cut.mrc", "out.npy")
    cases = [(0, 2**30, "truncated"), (4, -1, "negative"), (12, 101, "4-bit"), (12, 7, "mode")]
    for number, (offset, value, word) in enumerate([*cases, (92, 2**30, "truncated")]):
        write_map(path := f"{number}.mrc", spare=[(offset, "<i", value)])
        assert word in refused(path, "out.npy")


@pytest.mark.parametrize("shape", [(ord("{"), 2, 2), (2, 1, 0x8B1F)])
def test_lengths_that_spell_another_signature(shape):
    write_map(array=numbered(shape))
    with tpose.open("in.mrc") as view:
        assert_same(view[...], numbered(shape))
