"""Our NIfTI headers are nibabel's, field by field."""

import itertools

import nibabel
import numpy as np
import pytest

import tpose
from tpose.formats.nifti.layout import DATATYPES, LAYOUTS
from tpose.formats.nifti.qform import decomposed, rotation_of

IMAGES = {1: nibabel.Nifti1Image, 2: nibabel.Nifti2Image}


def affines():
    """Every way to lay the axes along the world's, half turns included, and some oblique ones."""
    rng = np.random.default_rng(0)
    signs = list(itertools.product((1, -1), repeat=3))
    turns = [np.eye(3)[list(o)] * s for o in itertools.permutations(range(3)) for s in signs]
    turns += [np.linalg.qr(rng.normal(size=(3, 3)))[0] * rng.choice(signs) for _ in range(50)]
    return [nibabel.affines.from_matvec(t * [0.5, 2.2, 3], rng.normal(size=3)) for t in turns]


@pytest.mark.parametrize("version", IMAGES)
def test_each_field_lies_where_nibabel_has_it(version):
    ours, theirs = LAYOUTS[version], IMAGES[version].header_class.template_dtype
    assert ours.itemsize == theirs.itemsize
    for name in set(ours.names) - {"unused", "magic"}:
        assert ours.fields[name] == theirs.fields[name], name
    assert all(nibabel.nifti1.data_type_codes.dtype[code] == t for code, t in DATATYPES.items())


@pytest.mark.parametrize("version", IMAGES)
def test_quaternions_mean_what_they_do_to_nibabel(version):
    header = IMAGES[version].header_class()
    for affine in affines():
        header.set_qform(affine, 1)
        stored = np.array([header[f"quatern_{part}"] for part in "bcd"])
        sizes = header["pixdim"][1:4] * [1, 1, header["pixdim"][0]]
        np.testing.assert_allclose(
            rotation_of(stored) * sizes, header.get_qform()[:3, :3], 0, 1e-12
        )
        quaternion, header["pixdim"][1:4], header["pixdim"][0] = decomposed(affine[:3, :3])
        header["quatern_b"], header["quatern_c"], header["quatern_d"] = quaternion
        np.testing.assert_allclose(header.get_qform(), affine, atol=1e-4)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("version", IMAGES)
def test_a_copy_keeps_every_field(version, order):
    header = IMAGES[version].header_class(endianness=order)
    header.set_data_dtype("i2")
    image = IMAGES[version](np.arange(24, dtype="i2").reshape(2, 3, 4), None, header)
    image.set_qform(affines()[-1], 1)
    image.set_sform(affines()[-2], 2)
    image.header.set_dim_info(1, 2, 0)
    image.to_filename("in.nii")
    tpose.convert("in.nii", "out.nii", (0, 1, 2))
    before, after = (nibabel.load(name).header for name in ("in.nii", "out.nii"))
    assert type(after) is type(before) and after.endianness == order
    for name, value in before.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(after[name], value, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(after[name], value, name)


@pytest.mark.filterwarnings("ignore:Using large vector")
@pytest.mark.parametrize("vertices", [40_000, 163_842])
def test_a_surface_of_freesurfer_has_its_true_length(vertices):
    values = np.arange(vertices, dtype="i4").reshape(-1, 1, 1)
    nibabel.Nifti1Image(values, np.eye(4)).to_filename("in.nii")
    tpose.convert("in.nii", "out.npy", (0, 1, 2))
    np.testing.assert_array_equal(np.load("out.npy"), values)
