"""Labels that only some files have: each follows, or is left out by name and only once."""

import json
import re
import shlex

import h5py
import nibabel
import numpy as np
import pytest
import spectral
import tifffile
import zarr
from astropy.io import fits
from astropy.wcs import WCS, DistortionLookupTable

CUBE = np.arange(2 * 4 * 6, dtype="i2").reshape(2, 4, 6)


def write_scene(fields):
    CUBE.tofile("in.img")
    with open("in.hdr", "w") as header:
        header.write(
            "ENVI\nsamples = 6\nlines = 4\nbands = 2\nheader offset = 0\ndata type = 2\n"
            f"interleave = bsq\nbyte order = 0\n{fields}\n"
        )


@pytest.mark.parametrize("between", ["m.h5", "m.mrc", "m.ome.tif"])
def test_an_uneven_axis_never_comes_back_with_a_size(command, between):
    image = nibabel.Nifti1Image(CUBE, np.diag([2, 3, 4, 1]))
    image.header.set_xyzt_units("mm")
    image.to_filename("in.nii")
    command("in.nii", between, "--axes", "...", "--slice", "2=[0,1,3]")
    assert "spacing" in command(between, "back.nii", "--axes", "...").err
    assert nibabel.load("back.nii").header.get_xyzt_units()[0] == "unknown"


def test_a_lost_header_is_named_once(command):
    nibabel.Nifti1Image(CUBE, np.diag([2, 3, 4, 1])).to_filename("in.nii")
    err = command("in.nii", "out.npy", "--axes", "...").err
    assert err.count("the NIfTI header") == 1 and "nifti_" not in err


def test_a_fill_of_nan_needs_no_warning(command):
    zarr.create_array("in.zarr", data=CUBE.astype("f4"), fill_value=np.nan)
    assert "fill" not in command("in.zarr", "out.tif", "--axes", "...").err
    np.testing.assert_array_equal(tifffile.imread("out.tif"), CUBE)


def test_scales_by_band_are_named_where_xarray_will_not_apply_them(command):
    write_scene("data gain values = {2, 3}")
    assert "--unpack float32" in command("in.img", "a.nc", "--axes", "...").err
    assert "warning" not in command("in.img", "b.h5", "--axes", "...", "--unpack", "float32").err
    with h5py.File("b.h5") as file:
        np.testing.assert_array_equal(file["data"], CUBE * [[[2]], [[3]]])


def test_unpacking_applies_the_reflectance_scale_factor(command):
    write_scene("reflectance scale factor = 4")
    command("in.img", "out.hdr", "--axes", "...", "--unpack", "float32")
    np.testing.assert_array_equal(
        np.asarray(spectral.open_image("out.hdr").load()), CUBE.transpose(1, 2, 0) / 4
    )
    with open("out.hdr") as header:
        assert "reflectance" not in header.read()


def test_a_flip_turns_a_transform_and_leaves_out_an_offset(command):
    transform = {"axes": ["z", "y", "x"], "scale": [1, 2, 3], "translate": [10, 20, 30]}
    attrs = {"transform": transform, "resolution": [1, 2, 3], "offset": [10, 20, 30]}
    zarr.create_array("in.zarr", data=CUBE, attributes=attrs)
    assert "offset" in command("in.zarr", "out.zarr", "--axes", "...", "--flip", "2").err
    turned = transform | {"scale": [1, 2, -3], "translate": [10, 20, 45]}
    assert dict(zarr.open_array("out.zarr").attrs) == {"transform": turned, "resolution": [1, 2, 3]}


def test_lookup_tables_go_with_their_distortion(command):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = "RA---TAN", "DEC--TAN"
    wcs.cpdis1 = wcs.cpdis2 = DistortionLookupTable(np.ones((3, 3), "f4"), (1, 1), (1, 1), (2, 2))
    hdus = wcs.to_fits()
    hdus[0].data = CUBE[0]
    hdus.writeto("in.fits")
    assert command("in.fits", "out.fits", "--axes", "1,0").err.count("sky") == 1
    with fits.open("out.fits") as found:
        assert [each.name for each in found] == ["PRIMARY"]


def test_images_whose_pixels_are_centred_on_halves_are_joined(command):
    moves = [{"type": "scale", "scale": [2, 2]}, {"type": "translation", "translation": [1, 1]}]
    image = {
        "axes": [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"],
        "datasets": [{"path": "0", "coordinateTransformations": moves}],
    }
    for name, plane in zip("ab", CUBE, strict=True):
        ome = {"version": "0.5", "multiscales": [image]}
        group = zarr.create_group(f"{name}.ome.zarr", attributes={"ome": ome})
        group.create_array("0", data=plane, dimension_names=("y", "x"))
    command("--concat", "y", "a.ome.zarr", "b.ome.zarr", "-o", "c.ome.zarr", "--axes", "...")
    np.testing.assert_array_equal(zarr.open_array("c.ome.zarr/0"), CUBE.reshape(8, 6))
    with open("c.ome.zarr/zarr.json") as file:
        (found,) = json.load(file)["attributes"]["ome"]["multiscales"]
    assert found["datasets"][0]["coordinateTransformations"] == moves


@pytest.mark.parametrize(("cut", "taken"), [("1:3", slice(1, 3)), ("2", 2)])
def test_the_remedy_for_a_cut_by_number_has_the_rules(command, cut, taken):
    other = np.arange(4)
    job = ("in.npz", "out.npz", "--axes", "...", "--slice")
    np.savez("in.npz", x=CUBE, other=other)
    err = command(*job, f"1={cut}", status=2).err
    rules, name = re.search(r"If it is, add (.*?)(?:, and write (\w+) .*)?; if not", err).groups()
    command(*job, f"{name or 1}={cut}", *shlex.split(rules))
    with np.load("out.npz") as found:
        np.testing.assert_array_equal(found["x"], CUBE[:, taken])
        np.testing.assert_array_equal(found["other"], other[taken])
