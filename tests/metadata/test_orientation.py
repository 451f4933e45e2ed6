"""Left stays left between NIfTI and OME-Zarr, and no other format brings an orientation back."""

import itertools
import random

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from nibabel.affines import apply_affine, from_matvec

import tpose
from tests.formats.test_nifti import SFORM
from tests.formats.volumes import indices, numbered, random_options
from tests.meaning.readers import HEADINGS
from tests.metadata.test_ome import validated

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (4, 5, 6)


def save_scan(affine, shape=SHAPE):
    scan = nibabel.Nifti1Image(numbered(shape), affine)
    scan.header.set_xyzt_units("mm", "sec")
    scan.to_filename("in.nii")


def entry_of(path):
    return zarr.open_group(path).attrs["ome"]["multiscales"][0]


def affine_of(path):
    """The affine that an image's orientations, scales and translations make."""
    entry = entry_of(path)
    ways = np.transpose([HEADINGS[axis["orientation"]["value"]] for axis in entry["axes"]])
    steps = {s["type"]: s[s["type"]] for s in entry["datasets"][0]["coordinateTransformations"]}
    assert min(steps["scale"]) > 0
    return from_matvec(ways * steps["scale"], ways @ steps.get("translation", [0, 0, 0]))


def assert_same_places(values, affine, before):
    old, new = indices(values, SHAPE)
    np.testing.assert_allclose(apply_affine(affine, new), apply_affine(before, old), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_orientation_passes_both_ways(command, seed):
    rng = random.Random(seed)
    turn = np.eye(3)[list(rng.choice(list(itertools.permutations(range(3)))))]
    before = from_matvec(turn * [rng.choice([-1, 1]) * n for n in (1, 2, 3)], [10, -20, 30])
    save_scan(before)
    assert not command("in.nii", "a.ome.zarr", *random_options(rng, SHAPE)).err
    assert [axis.name for axis in validated("a.ome.zarr").axes] == list("zyx")
    level = zarr.open_array("a.ome.zarr/0")
    assert_same_places(level[...], affine_of("a.ome.zarr"), before)
    level.attrs.put({})  # so that only OME's own metadata says where the voxels are
    assert not command("a.ome.zarr", "b.ome.zarr", *random_options(rng, level.shape)).err
    values = zarr.open_array("b.ome.zarr/0")[...]
    assert_same_places(values, affine_of("b.ome.zarr"), before)
    command("b.ome.zarr", "out.nii", *random_options(rng, values.shape))
    scan = nibabel.load("out.nii")
    for affine in (scan.get_sform(), scan.get_qform()):
        assert_same_places(scan.get_fdata(), affine, before)


def test_an_oblique_scan_gets_no_orientation_and_keeps_its_affine(command):
    save_scan(SFORM)
    assert "oblique" in command("in.nii", "a.ome.zarr", "--axes", "k,-j,i").err
    assert not any("orientation" in axis for axis in entry_of("a.ome.zarr")["axes"])
    command("a.ome.zarr", "b.ome.zarr", "--slice", "1:,::-2")
    command("b.ome.zarr", "out.nii")
    scan = nibabel.load("out.nii")
    assert_same_places(scan.get_fdata(), scan.affine, SFORM)


def test_a_flip_reverses_an_orientation_that_no_scan_has(command):
    save_scan(np.eye(4))
    command("in.nii", "a.ome.zarr")
    zarr.open_array("a.ome.zarr/0").attrs.put({})
    root, entry = zarr.open_group("a.ome.zarr"), entry_of("a.ome.zarr")
    entry["axes"][0]["orientation"]["value"] = "rostral-to-caudal"
    root.attrs["ome"] = {"version": "0.5", "multiscales": [entry]}
    command("a.ome.zarr", "b.ome.zarr", "--flip", "z")
    assert entry_of("b.ome.zarr")["axes"][0]["orientation"]["value"] == "caudal-to-rostral"


@pytest.mark.parametrize("middle", ["mid.ome.tif", "mid.tif", "mid.mrc"])
@pytest.mark.parametrize("affine", [from_matvec(np.diag([-2, 2, 2]), [9, 8, 7]), SFORM])
def test_a_format_without_orientation_does_not_bring_one_back(command, middle, affine):
    save_scan(affine)
    assert "anatomical orientation" in command("in.nii", middle).err
    command(middle, "out.nii")
    header = nibabel.load("out.nii").header
    assert header["sform_code"] == header["qform_code"] == 0
    per_millimetre = {"mm": 1, "micron": 1000}[header.get_xyzt_units()[0]]
    sizes = nibabel.affines.voxel_sizes(affine) * per_millimetre
    np.testing.assert_allclose(header.get_zooms(), sizes, rtol=1e-5)


@pytest.mark.parametrize("middle", ["mid.ome.tif", "mid.tif"])
def test_an_origin_in_mrc_does_not_turn_a_scan_into_a_cell(command, middle):
    save_scan(from_matvec(np.diag([-2, 2, 2]), [9, 8, 7]))
    command("in.nii", middle)
    command(middle, "mid.mrc")
    assert "origin" in command("mid.mrc", "out.nii", "--slice", "1:").err
    header = nibabel.load("out.nii").header
    assert header["sform_code"] == header["qform_code"] == 0


def test_time_that_runs_backwards_loses_its_step():
    metadata = {"axes": "TYX", "finterval": 0.5, "unit": "um"}
    tifffile.imwrite("in.tif", numbered(SHAPE), imagej=True, resolution=(4, 4), metadata=metadata)
    for target in ("out.tif", "out.ome.zarr"):
        assert "along T" in str(tpose.convert("in.tif", target, flip="T").warnings)
    assert "finterval" not in tifffile.tiffcomment("out.tif")
    assert entry_of("out.ome.zarr")["axes"][0] == {"name": "t", "type": "time"}
