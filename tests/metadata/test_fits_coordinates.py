"""A pixel has the same world coordinates before and after, as astropy.wcs computes them."""

import random

import nibabel
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

import tpose
from tests.formats.volumes import indices, numbered, random_options

pytestmark = pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")

SHAPE = (6, 7, 8)
SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 50.0, "CRVAL2": 30.0, "CRPIX1": 3.5}
SKY |= {"CRPIX2": -2.0}
CUBE = SKY | {"CTYPE3": "FREQ", "CUNIT3": "Hz", "CRVAL3": 1e9}
SIZES = {"CDELT1": -0.1, "CDELT2": 0.25, "CDELT3": 2e6}
HEADERS = {
    "plain": CUBE | SIZES,
    "crota": CUBE | SIZES | {"CROTA2": 25.0},
    "pc": CUBE | SIZES | {"PC1_2": 0.3, "PC2_1": -0.2, "PC2_2": 0.9, "PC3_1": 0.1},
    "old pc": CUBE | SIZES | {"PC001002": 0.3, "PC02_01": -0.2},
    "cd": CUBE | {"CD1_1": -0.1, "CD1_2": 0.02, "CD2_1": 0.03, "CD2_2": 0.2, "CD3_3": 2e6},
    "partial cd": CUBE | {"CD1_1": -0.1, "CD2_2": 0.2},
    "pv": CUBE | SIZES | {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "PV2_1": 0.2, "PV2_2": 0.4},
    "stokes": {"WCSAXES": 4} | CUBE | SIZES | {"CTYPE4": "STOKES", "CRVAL4": 2.0, "CRPIX4": 1.0},
}
ALTERNATE = {"CTYPE1A": "P", "CTYPE2A": "Q", "CTYPE3A": "R", "CRPIX2A": 2.0, "PC1_3A": 0.5}


def write_cube(keywords, shape=SHAPE):
    fits.writeto("in.fits", numbered(shape), fits.Header(keywords))


def world(header, index, key):
    """The coordinates of some pixels, by the type of each axis."""
    wcs = WCS(header, key=key)
    pixels = np.pad(index[:, ::-1], [(0, 0), (0, wcs.naxis - index.shape[1])])
    return dict(zip(wcs.wcs.ctype, wcs.all_pix2world(pixels, 0).T, strict=True))


def assert_same_sky(path, key=" "):
    before, (data, after) = fits.getheader("in.fits"), fits.getdata(path, header=True)
    old, new = indices(data, fits.getdata("in.fits").shape)
    was, now = world(before, old, key), world(after, new, key)
    for name, expected in was.items():
        np.testing.assert_allclose(now[name], expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", HEADERS)
def test_a_pixel_keeps_its_world_coordinates(command, kind, seed):
    write_cube(HEADERS[kind] | (ALTERNATE if kind != "stokes" else {}))
    options = random_options(random.Random(f"{kind}{seed}"), SHAPE)
    if seed:
        stop = ("mid.h5", "mid.zarr")[seed - 1]
        assert "warning" not in command("in.fits", stop, *options).err
        command(stop, "out.fits", "--axes", "1,2,0", "--flip", "2")
    else:
        assert "warning" not in command("in.fits", "out.fits", *options).err
    assert_same_sky("out.fits")
    if kind != "stokes":
        assert_same_sky("out.fits", "A")


@pytest.mark.parametrize("kind", ["crota", "cd", "stokes"])
@pytest.mark.parametrize("options", ["--slice freq=2", "--slice dec=3 -a ra,new,freq"])
def test_an_axis_that_is_dropped_keeps_its_coordinate(command, kind, options):
    write_cube(HEADERS[kind])
    command("in.fits", "out.fits", *options.split())
    assert_same_sky("out.fits")


@pytest.mark.parametrize("seed", range(4))
def test_sip_and_physical_pixels_follow(command, seed):
    sip = {"A_ORDER": 2, "B_ORDER": 3, "A_2_0": 1e-2, "A_1_1": 2e-2, "B_0_2": 3e-2, "B_2_1": 1e-3}
    sip |= {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "CD1_1": -0.1, "CD2_2": 0.2}
    write_cube(SKY | sip | {"LTV1": 19.0, "LTM2_2": 0.5, "DISPAXIS": 1}, (7, 8))
    options = random_options(random.Random(seed), (7, 8))
    options[1] = ("0,1", "1,0")[seed % 2]
    assert "warning" not in command("in.fits", "out.fits", *options).err
    assert_same_sky("out.fits")
    data, after = fits.getdata("out.fits", header=True)
    old, new = indices(data, (7, 8))
    j = after["DISPAXIS"]
    physical = (new[:, -j] + 1 - after.get(f"LTV{j}", 0)) / after.get(f"LTM{j}_{j}", 1)
    np.testing.assert_allclose(physical, old[:, -1] + 1 - 19, atol=1e-9)


@pytest.mark.parametrize("projection", ["TPV", "TAN"])
@pytest.mark.parametrize("matrix", [{"CD1_1": -0.1, "CD1_2": 0.02, "CD2_2": 0.2}, {"CDELT1": -0.1}])
def test_a_polynomial_on_the_sky_follows_or_is_named(command, projection, matrix):
    terms = {"PV1_1": 1.0, "PV1_4": 0.02, "PV1_5": -0.01, "PV2_1": 1.0, "PV2_6": 0.03}
    terms |= {"CTYPE1": f"RA---{projection}", "CTYPE2": f"DEC--{projection}"}
    write_cube(SKY | matrix | terms, (7, 8))
    assert "TPV" in command("in.fits", "out.fits", "-a", "1,0", "--slice", "::-2,1:").err
    assert_same_sky("out.fits")
    command("out.fits", "again.fits", "-a", "1,0", "--slice", "::2,::-1")
    assert_same_sky("again.fits")
    assert "TPV" in command("in.fits", "cube.fits", "-a", "dec,ra,new").err
    after = fits.getheader("cube.fits")
    assert (after["CTYPE2"], list(after["PV*"])) == ("RA---TAN", [])


def test_what_cannot_follow_is_named_and_left_out(command):
    stale = {"CPDIS1": "Lookup", "DATASEC": "[1:8,1:7]", "BAYERPAT": "RGGB", "DATAMAX": 9.0}
    header = fits.Header(HEADERS["plain"] | stale | {"A_ORDER": 2, "CASAMBM": True})
    beams = fits.BinTableHDU.from_columns([fits.Column("BMAJ", "E", array=[1] * 6)], name="BEAMS")
    fits.HDUList([fits.PrimaryHDU(numbered(SHAPE), header), beams]).writeto("in.fits")
    said = command("in.fits", "out.fits", "-a", "dec,ra,freq", "--slice", "freq=1:").err
    assert all(word in said for word in (*stale, "SIP", "BEAMS"))
    with fits.open("out.fits") as file:
        assert len(file) == 1 and not {*stale, "A_ORDER", "CASAMBM"} & set(file[0].header)
    command("in.fits", "crop.fits", "--slice", "ra=1:")
    assert len(fits.getdata("crop.fits", "BEAMS")) == 6

    assert "CTYPE1" in command("in.fits", "rows.fits", "-a", "freq dec ra -> freq (dec ra)").err
    after = fits.getheader("rows.fits")
    assert (after["CTYPE2"], after["CDELT2"], "CRVAL1" in after) == ("FREQ", 2e6, False)


def test_an_hdu_without_data_follows_its_image(command):
    constant = fits.Header(SKY | {"NPIX1": 8, "NPIX2": 7, "PIXVALUE": 0.0})
    image = fits.PrimaryHDU(numbered((7, 8)), fits.Header(SKY))
    fits.HDUList([image, fits.ImageHDU(None, constant)]).writeto("in.fits")
    command("in.fits", "out.fits", "-a", "1,0", "--slice", "2:")
    first, second = (fits.getheader("out.fits", number) for number in range(2))
    assert (second["NPIX1"], second["NPIX2"]) == (5, 8)
    assert all(first[key] == second[key] for key in SKY)


def test_axes_are_named_from_ctype():
    write_cube({"CTYPE1": "GLON-CAR", "CTYPE2": "VELO-LSR", "CTYPE3": "SOLAR-X"})
    with tpose.open("in.fits") as view:
        assert view.names == ("solar_x", "velo", "glon")


def test_sizes_pass_to_and_from_other_formats(command):
    np.save("in.npy", numbered(SHAPE))
    command("in.npy", "a.fits", "-a", "zyx:zyx", "--spacing", "z=2um,y=0.5um,x=0.25um")
    command("a.fits", "b.nii", "--slice", "0=1::2", "-a", "reverse")
    image = nibabel.load("b.nii")
    np.testing.assert_array_equal(image.affine[:3], np.c_[np.diag([0.25, 0.5, 4]), [0, 0, 2]])
    command("b.nii", "c.fits")
    wcs = WCS(fits.getheader("c.fits"))
    assert list(map(str, wcs.wcs.cunit)) == ["um"] * 3
    assert wcs.all_pix2world([[1, 1, 1]], 0).tolist() == [[0.25, 0.5, 6]]


def test_spacing_overrides_the_header(command):
    write_cube(HEADERS["crota"])
    command("in.fits", "out.fits", "--spacing", "ra=0.2,freq=1e6", "--slice", "freq=::2")
    wcs = WCS(fits.getheader("out.fits"))
    sizes = np.linalg.norm(wcs.pixel_scale_matrix, axis=0)
    np.testing.assert_allclose(sizes, [0.2, 0.25, 2e6])
