"""A pixel has the same world coordinates before and after, as astropy.wcs computes them."""

import random
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS, DistortionLookupTable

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
    fits.writeto("in.fits", numbered(shape), fits.Header(keywords), overwrite=True)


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
    assert "warning" not in command("in.fits", "out.fits", "-a", "1,0", "--slice", "::-2,1:").err
    with tpose.open("out.fits") as view:
        assert view.names == ("ra", "dec")
    assert_same_sky("out.fits")
    command("out.fits", "again.fits", "-a", "1,0", "--slice", "::2,::-1")
    assert_same_sky("again.fits")
    assert "TPV" in command("in.fits", "cube.fits", "-a", "dec,ra,new").err
    after = fits.getheader("cube.fits")
    assert not WCS(after).has_celestial and not after["PV*"]


def test_what_cannot_follow_is_named_and_left_out(command):
    stale = {"DETSEC": "[1:8,1:7]", "BAYERPAT": "RGGB", "DATAMAX": 9.0, "W0": 1.0, "WPC": 2.0}
    write_cube(HEADERS["plain"] | stale | {"A_ORDER": 2})
    said = command("in.fits", "out.fits", "-a", "dec,ra,freq", "--slice", "freq=1:").err
    assert all(word in said for word in (*stale, "SIP"))
    after = fits.getheader("out.fits")
    assert not {*stale, "A_ORDER"} & set(after) and not WCS(after).has_celestial

    write_cube(HEADERS["plain"])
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
    assert image.header.get_zooms() == (0.25, 0.5, 4)
    command("b.nii", "c.fits", "-a", "reverse")
    wcs = WCS(fits.getheader("c.fits"))
    assert list(map(str, wcs.wcs.cunit)) == ["um"] * 3
    assert np.diag(wcs.pixel_scale_matrix).tolist() == [0.25, 0.5, 4]


def test_spacing_overrides_the_header(command):
    write_cube(HEADERS["crota"])
    command("in.fits", "out.fits", "--spacing", "ra=0.2,freq=1e6", "--slice", "freq=::2")
    wcs = WCS(fits.getheader("out.fits"))
    sizes = np.linalg.norm(wcs.pixel_scale_matrix, axis=0)
    np.testing.assert_allclose(sizes, [0.2, 0.25, 2e6])


def test_a_step_in_a_unit_of_another_kind_is_refused(refused):
    write_cube(HEADERS["plain"])
    assert "Hz" in refused("in.fits", "out.fits", "--spacing", "freq=2um", status=2)


def test_a_header_that_nothing_changes_keeps_its_spelling(command):
    write_cube(HEADERS["crota"] | {"PC003003": 1, "BUNIT": "K", "CRPIX3": 7})
    assert "warning" not in command("in.fits", "out.fits", "-a", "...").err
    before, after = (fits.getheader(name) for name in ("in.fits", "out.fits"))
    assert repr(after[7:]) == repr(before[6:])


@pytest.mark.parametrize("kind", ["WAVE-LOG", "WAVE-F2W"])
def test_a_curved_axis_follows_and_gives_no_step_to_other_formats(command, kind):
    write_cube({"CTYPE3": kind, "CRVAL3": 5e-7, "CDELT3": 1e-8, "CTYPE1": "P", "CTYPE2": "Q"})
    command("in.fits", "out.fits", "--slice", "wave=::-2", "-a", "1,0,2")
    assert_same_sky("out.fits")
    command("in.fits", "out.nii", "-a", "...")
    assert nibabel.load("out.nii").header.get_zooms() == (1, 1, 1)


def test_a_name_alone_gives_no_coordinate(command):
    with h5py.File("in.h5", "w") as file:
        file["x"] = numbered((3, 4))
        file["x"].dims[0].label = "freq"
    command("in.h5", "out.fits", "-a", "...")
    assert not WCS(fits.getheader("out.fits")).has_spectral
    with tpose.open("out.fits") as view:
        assert view.names[0] == "freq"


def test_older_wavelengths_and_sections_follow(command):
    older = {"COEFF0": 3.5, "COEFF1": 0.25, "W0": 100.0, "WPC": 2.0, "APNUM3": "third"}
    write_cube(older | {"DATASEC": "[3:8,1:7]", "BIASSEC": "[1:1,1:7]"}, (7, 8))
    assert "BIASSEC" in command("in.fits", "out.fits", "--slice", "2:,::-2").err
    after = fits.getheader("out.fits")
    assert [after[key] for key in ("COEFF0", "COEFF1", "W0", "WPC")] == [5.25, -0.5, 114, -4]
    assert (after["DATASEC"], after["APNUM1"], "BIASSEC" in after) == ("[1:3,1:5]", "third", False)


def test_the_wavelengths_of_multispec_do_not_go_stale(command):
    write_cube({"CTYPE1": "MULTISPE", "WAT0_001": "system=multispec", "WAT2_001": "spec1"}, (7, 8))
    assert "WAT" in command("in.fits", "out.fits", "--slice", "2:").err
    assert not fits.getheader("out.fits")["WAT*"]


def write_with_lookups():
    wcs = WCS(fits.Header(SKY | {"CDELT1": -0.1, "CDELT2": 0.1}))
    values = np.random.default_rng(0).random((2, 7, 8), "f4")
    wcs.cpdis1, wcs.cpdis2 = (DistortionLookupTable(v, (1, 1), (0, 0), (2, 2)) for v in values)
    hdus = wcs.to_fits()
    hdus[0].data = numbered((7, 8))
    hdus.writeto("in.fits")


def write_with_plate():
    plate = {"PLTRAH": 3, "PLTRAM": 20, "PLTRAS": 0.0, "PLTDECSN": "+", "PLTDECD": 30}
    plate |= {"PLTDECM": 0, "PLTDECS": 0.0, "XPIXELSZ": 25.0, "YPIXELSZ": 25.0}
    plate |= {"CNPIX1": 100, "CNPIX2": 200} | {f"PPO{n}": 1e3 * (n % 3 == 0) for n in range(1, 7)}
    terms = dict.fromkeys(range(1, 14), 0.0) | {1: 67.0, 2: 0.1, 4: 0.01}
    write_cube(plate | {f"AMD{a}{n}": term for a in "XY" for n, term in terms.items()}, (7, 8))


@pytest.mark.parametrize("write", [write_with_lookups, write_with_plate])
def test_a_distortion_follows_a_crop_and_otherwise_takes_the_sky_with_it(command, write):
    write()
    assert "warning" not in command("in.fits", "crop.fits", "--slice", "2:,3:").err
    with fits.open("in.fits") as before, fits.open("crop.fits") as after:
        expected = WCS(before[0].header, before).all_pix2world([[3, 2], [6, 5]], 0)
        found = WCS(after[0].header, after).all_pix2world([[0, 0], [3, 3]], 0)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert "sky" in command("in.fits", "flip.fits", "--flip", "1").err
    assert not WCS(fits.getheader("flip.fits")).has_celestial


def write_with_beams(path="in.fits"):
    header = HEADERS["stokes"] | {"CASAMBM": True, "BUNIT": "Jy/beam"}
    pol, chan = np.indices((2, 6)).reshape(2, -1)
    columns = {"BMAJ": ("E", 10 * pol + chan), "CHAN": ("J", chan), "POL": ("J", pol)}
    beams = fits.BinTableHDU.from_columns(
        [fits.Column(name, kind, array=values) for name, (kind, values) in columns.items()],
        fits.Header({"NCHAN": 6, "NPOL": 2}),
        name="BEAMS",
    )
    fits.HDUList([fits.PrimaryHDU(numbered((2, *SHAPE)), fits.Header(header)), beams]).writeto(path)


def test_beams_follow_their_channels_and_polarisations(command):
    write_with_beams()
    said = command("in.fits", "out.fits", "--slice", "freq=::-2", "--slice", "stokes=1").err
    assert "warning" not in said
    beams, header = fits.getdata("out.fits", "BEAMS", header=True)
    assert beams.tolist() == [[15, 0, 0], [13, 1, 0], [11, 2, 0]]
    assert (header["NCHAN"], header["NPOL"]) == (3, 1)
    assert "BEAMS" in command("in.fits", "flat.fits", "-a", "s f d r -> (s f) d r").err
    assert "CASAMBM" not in fits.getheader("flat.fits")


WAVES = np.array([1, 2, 4, 8, 9, 20]) * 1e-7


def write_with_table():
    header = {"CTYPE3": "WAVE-TAB", "CUNIT3": "m", "PS3_0": "WCS-TAB", "PS3_1": "W"}
    column = fits.Column("W", "6D", "m", dim="(1,6)", array=WAVES.reshape(1, 6, 1))
    image = fits.PrimaryHDU(numbered(SHAPE), fits.Header(header | {"CRPIX3": 1.0, "CRVAL3": 1.0}))
    fits.HDUList([image, fits.BinTableHDU.from_columns([column], name="WCS-TAB")]).writeto(
        "in.fits"
    )


def waves(path):
    with fits.open(path) as file:
        pixels = [[0, 0, n] for n in range(file[0].shape[0])]
        return WCS(file[0].header, file).all_pix2world(pixels, 0)[:, 2]


def test_an_axis_that_is_looked_up_follows(command):
    write_with_table()
    assert "warning" not in command("in.fits", "out.fits", "--slice", "wave=::-2").err
    np.testing.assert_allclose(waves("out.fits"), WAVES[::-2])
    assert "CTYPE3" in command("in.fits:0", "alone.fits", "-a", "...").err
    assert "PS3_0" not in fits.getheader("alone.fits")


def cut_and_join(command, axis, cuts, *more):
    """Cut in.fits into pieces, and join them from the last to the first."""
    for number, cut in enumerate(cuts):
        command("in.fits", f"p{number}.fits", "--slice", f"{axis}={cut}")
    pieces = [f"p{number}.fits" for number in range(len(cuts))][::-1]
    return command("--concat", axis, "--sort", "-o", "out.fits", *pieces, *more).err


@pytest.mark.parametrize("axis", ["freq", "dec"])
@pytest.mark.parametrize("kind", ["plain", "crota", "cd", "stokes"])
def test_pieces_are_joined_to_the_whole(command, kind, axis):
    write_cube(HEADERS[kind] | (ALTERNATE | {"LTV2": 3.0} if kind != "stokes" else {}))
    assert "warning" not in cut_and_join(command, axis, [":2", "2:3", "3:"])
    np.testing.assert_array_equal(fits.getdata("out.fits"), numbered(SHAPE))
    assert_same_sky("out.fits")
    if kind != "stokes":
        assert_same_sky("out.fits", "A")


@pytest.mark.parametrize("way", [("--concat", "freq"), ("--stack",)])
def test_planes_make_an_axis_of_their_frequencies(command, way):
    write_cube(HEADERS["stokes"])
    for n in (1, 3, 5):
        command("in.fits", f"p{n}.fits", "--slice", f"freq={n}" + f":{n + 1}" * (len(way) > 1))
    command(*way, "-o", "out.fits", "p1.fits", "p3.fits", "p5.fits")
    assert_same_sky("out.fits")
    assert fits.getheader("out.fits")["CTYPE3"] == "FREQ"


def test_equal_frames_are_stacked_beside_their_frequency(command):
    write_cube(HEADERS["plain"], SHAPE[1:])
    command("--stack", "-o", "out.fits", "in.fits", "in.fits")
    found = world(fits.getheader("out.fits"), np.array([[0, 0, 0], [1, 0, 0]]), " ")
    assert found["FREQ"].tolist() == [1.002e9] * 2


def test_beams_and_lookups_are_joined(command):
    write_with_table()
    assert "warning" not in cut_and_join(command, "wave", [":2", "4:"])
    np.testing.assert_allclose(waves("out.fits"), WAVES[[0, 1, 4, 5]])
    for path in Path().glob("*.fits"):
        path.unlink()
    write_with_beams()
    assert "warning" not in cut_and_join(command, "freq", [":2", "2:"])
    assert fits.getdata("out.fits", "BEAMS").tolist() == fits.getdata("in.fits", "BEAMS").tolist()


@pytest.mark.parametrize(
    "other",
    [{"CRVAL1": 51.0}, {"RADESYS": "FK4"}, {"SPECSYS": "LSRK"}, {"BUNIT": "K"}, {"CRVAL3": 2e9}],
)
def test_cubes_that_disagree_are_not_joined(refused, other):
    header = HEADERS["plain"] | {"BUNIT": "Jy", "SPECSYS": "BARYCENT"}
    write_cube(header)
    fits.writeto("b.fits", numbered(SHAPE), fits.Header(header | {"CRPIX3": -6.0} | other))
    assert "b.fits" in refused("--concat", "freq", "-o", "out.fits", "in.fits", "b.fits")


def test_what_holds_for_one_source_only_is_left_out_of_a_join(command):
    own = {"BMAJ": 1.0, "BMIN": 1.0, "DATAMAX": 5.0, "CTYPE3A": "V", "CRVAL3A": 1.0}
    write_cube(HEADERS["plain"] | own)
    other = HEADERS["plain"] | own | {"CRPIX3": -6.0, "BMAJ": 2.0, "DATAMAX": 7.0}
    fits.writeto("b.fits", numbered(SHAPE), fits.Header(other))
    said = command("--concat", "freq", "-o", "out.fits", "in.fits", "b.fits").err
    after = fits.getheader("out.fits")
    assert all(key in said and key not in after for key in ("BMAJ", "BMIN", "CRVAL3A"))
    assert after["DATAMAX"] == 7


def test_uneven_channels_become_a_coordinate_and_leave_no_step(command):
    write_cube(HEADERS["plain"])
    for name, cut in ("a.fits", "freq=:2"), ("b.fits", "freq=4:"):
        command("in.fits", name, "--slice", cut)
    command("--concat", "freq", "-o", "out.h5", "a.fits", "b.fits")
    with h5py.File("out.h5") as file:
        assert file["freq"][:].tolist() == [1.002e9, 1.004e9, 1.010e9, 1.012e9]
        assert "CDELT3" not in file["0"].attrs


def test_a_range_takes_frequencies_and_never_the_offsets_of_a_projection(command, refused):
    write_cube(HEADERS["plain"] | {"SPECSYS": "LSRK"})
    command("in.fits", "out.fits", "--range", "freq=1.003e9..1.007e9")
    np.testing.assert_array_equal(fits.getdata("out.fits"), numbered(SHAPE)[1:3])
    assert "projected" in refused("in.fits", "sky.fits", "--range", "ra=0..1", status=2)


def test_a_join_does_not_keep_one_source_s_lookup_distortion(command):
    write_with_lookups()
    assert "sky" in command("--stack", "-o", "out.fits", "in.fits", "in.fits").err
    assert not WCS(fits.getheader("out.fits")).has_celestial


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--flip 0 --slice 1=2:", ["PIXSCALE", "SATURATE"]),
        ("--slice ::2,::2", ["SATURATE"]),
        ("--bin 0=2,1=2 --reduce sum", []),
        ("--divide 30 --axes ...", ["PIXSCALE"]),
    ],
)
def test_a_cameras_keywords_stay_only_while_they_are_true(command, options, kept):
    cards = {"PIXSCALE": 0.5, "SATURATE": 60000}
    fits.writeto("in.fits", np.ones((4, 6), "f4"), fits.Header(cards))
    warnings = command("in.fits", "out.fits", *options.split()).err
    assert [key for key in cards if key in fits.getheader("out.fits")] == kept
    assert [key for key in cards if key not in warnings] == kept
