"""Jobs as their users type them, whose results are opened with the field's own readers."""

import json
import shlex

import astropy.io.fits
import h5py
import nibabel
import numpy as np
import pytest
import rasterio
import spectral
import xarray as xr
import zarr

from tests.meaning.readers import read
from tests.meaning.sources import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CUBE = np.arange(4 * 3 * 5, dtype="i2").reshape(4, 5, 3)  # line, sample, band


def source(name):
    kind = KINDS[name]
    kind.write(f"in{kind.suffix}", kind.whole(), [0] * len(kind.shape))
    return f"in{kind.suffix}"


def flight_line(interleave):
    header = {"wavelength": [450, 550, 660], "wavelength units": "Nanometers"}
    spectral.envi.save_image("in.hdr", CUBE, interleave=interleave, metadata=header)
    return "in.hdr"


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
def test_a_scene_on_no_map_has_its_bands_in_a_tiff(command, interleave):
    assert not command(flight_line(interleave), "out.tif").err
    with rasterio.open("out.tif") as file:
        assert np.array_equal(file.read(), CUBE.transpose(2, 0, 1))
        assert [file.tags(band)["wavelength"] for band in file.indexes] == ["450", "550", "660"]


def test_wavelengths_that_come_back_from_netcdf_are_not_said_to_be_left_out(command):
    command(flight_line("bil"), "a.nc", "--axes", "...")
    assert not command("a.nc", "out.hdr", "--slice", "band=1:").err
    assert spectral.open_image("out.hdr").bands.centers == [550, 660]


@pytest.mark.parametrize("name", ["in.nc", "in.nc:scan"])
def test_even_coordinates_of_space_become_voxel_sizes(command, name):
    steps = {"z": [10, 12, 14, 16], "y": 5 + 0.5 * np.arange(5), "x": [1, 2, 4]}
    coords = {axis: (axis, values, {"units": "um"}) for axis, values in steps.items()}
    xr.Dataset({"scan": (("z", "y", "x"), CUBE)}, coords).to_netcdf("in.nc")
    assert "along x are unknown" in command(name, "out.ome.zarr", "--slice", "z=1::2").err
    positions = read("out.ome.zarr").positions
    assert positions.keys() == {0, 1}
    np.testing.assert_allclose([*positions[0], *positions[1]], np.r_[12, 16, steps["y"]] * 1e-6)


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_in_hdf5_follows_a_later_cut(command, version):
    command(source("ome-zarr"), "a.ome.zarr", "--axes", "...", "--zarr-format", version)
    if version == 2:
        zarr.open_group("a.ome.zarr").attrs["bioformats2raw.layout"] = 3
    command("a.ome.zarr", "a.h5", "--axes", "...")
    command("a.h5", "b.h5", "--slice", "c=2:,z=3:")
    with h5py.File("b.h5") as file:
        text = file.attrs["omero" if version == 2 else "ome"]
    channels = json.loads(text).get("omero", json.loads(text))["channels"]
    assert [each["label"] for each in channels] == ["RFP", "Cy5"]
    command("b.h5", "b.ome.zarr")
    np.testing.assert_allclose(read("b.ome.zarr").positions[1], [16e-6, 18e-6, 20e-6])


def test_a_scale_that_all_bands_share_reaches_nifti(command):
    assert "scale and offset" not in command(source("geotiff"), "out.nii").err
    assert np.array_equal(nibabel.load("out.nii").get_fdata(), KINDS["geotiff"].whole() / 2 + 200)


def test_numbers_that_lose_their_scale_in_fits_have_no_unit(command):
    assert "the unit" in command(source("rotated"), "out.fits").err
    assert "BUNIT" not in astropy.io.fits.getheader("out.fits")


def test_envi_keeps_no_sky_that_a_later_cut_would_falsify(command):
    assert "the place on the sky" in command(source("radio"), "out.hdr").err
    assert "crpix1" not in spectral.open_image("out.hdr").metadata


def test_one_plane_of_cubes_that_are_joined_with_a_gap_keeps_its_frequency(command):
    kind = KINDS["radio"]
    for first in (0, 4):
        kind.write(f"{first}.fits", kind.whole()[first : first + 2], [first, 0, 0])
    command("--concat", "freq", "-o", "a.h5", "0.fits", "4.fits", "--slice", "freq=2")
    command("a.h5", "out.fits")
    assert set(dict(read("out.fits").labels)["freq"].values()) == {1.42e9}


def test_the_remedy_for_a_scalar_in_fits_works(command, refused):
    remedy = refused(source("projected"), "out.fits").split("as with ")[1].split(";")[0]
    command("in.zarr", "out.fits", *shlex.split(remedy))
    assert np.array_equal(read("out.fits").stored, KINDS["projected"].whole())


@pytest.mark.parametrize(
    ("name", "target"), [("climate", "out.fits"), ("bold", "out.nc"), ("ome-tiff", "out.h5")]
)
def test_a_job_that_loses_nothing_says_nothing(command, name, target):
    assert not command(source(name), target, "--axes", "...").err
