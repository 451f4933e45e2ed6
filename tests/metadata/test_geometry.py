"""A voxel keeps its place in the world, by the reading of each format's own library.

Every voxel's value is its number in the source, so a target shows where each of its voxels was.
"""

import itertools
import os
from xml.etree import ElementTree

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from astropy.io import fits
from astropy.wcs import WCS

import tpose
from tests.metadata.test_ome import validated
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE, SIZES, ORIGINS = (4, 6, 8), (2.0, 0.5, 0.25), (10.0, -3.0, 1.5)  # z, y, x in micrometres
NUMBERS = np.arange(np.prod(SHAPE), dtype="u2").reshape(SHAPE)
MICROMETRES = {"nanometer": 1e-3, "um": 1, "µm": 1, "micrometer": 1, "nm": 1e-3, "angstrom": 1e-4}
MICROMETRES |= {"mm": 1e3, "millimeter": 1e3, "\\u00C5": 1e-4, "Å": 1e-4}


def save_imagej(path):
    origins = {f"{n}origin": -o / s for n, o, s in zip("zyx", ORIGINS, SIZES, strict=True)}
    metadata = {"axes": "ZYX", "unit": "\\u00B5m", "spacing": SIZES[0], **origins}
    resolution = (1 / SIZES[2], 1 / SIZES[1])
    tifffile.imwrite(path, NUMBERS, imagej=True, resolution=resolution, metadata=metadata)


def save_ome_tiff(path):
    metadata = {"axes": "ZYX", "Plane": {}}
    for name, size, origin in zip("ZYX", SIZES, ORIGINS, strict=True):
        metadata[f"PhysicalSize{name}"] = size
        steps = np.arange(SHAPE[0]) * (name == "Z")
        metadata["Plane"][f"Position{name}"] = (1000 * (origin + steps * size)).tolist()
        metadata["Plane"][f"Position{name}Unit"] = ["nm"] * SHAPE[0]
    tifffile.imwrite(path, NUMBERS, photometric="minisblack", metadata=metadata)


def image(paths, axes="zyx", sizes=SIZES, origins=ORIGINS, halved="yx"):
    """The metadata of a pyramid. The image's own scale of 2 comes after those of its levels."""
    types = {"c": {"type": "channel"}, "t": {"type": "time", "unit": "second"}}
    levels = []
    for level, path in enumerate(paths):
        scale = [s / 2 * 2 ** (level * (n in halved)) for n, s in zip(axes, sizes, strict=True)]
        steps = [{"type": "scale", "scale": scale}]
        steps.append({"type": "translation", "translation": [o / 2 for o in origins]})
        levels.append({"path": path, "coordinateTransformations": steps})
    entry = {
        "axes": [
            {"name": n, **types.get(n, {"type": "space", "unit": "micrometer"})} for n in axes
        ],
        "datasets": levels,
        "coordinateTransformations": [{"type": "scale", "scale": [2] * len(axes)}],
    }
    return {"version": "0.5", "multiscales": [entry]}


def save_ome_zarr(path):
    root = zarr.create_group(path, attributes={"ome": image(["0"])})
    root.create_array("0", data=NUMBERS, dimension_names=list("zyx"))


def imagej_grid(path):
    with tifffile.TiffFile(path) as tiff:
        found, (across, down) = tiff.imagej_metadata, tiff.pages[0].resolution
        sizes = np.array([found["spacing"], 1 / down, 1 / across]) * MICROMETRES[found["unit"]]
        return tiff.asarray(), sizes, [-found.get(f"{n}origin", 0) for n in "zyx"] * sizes


def ome_tiff_grid(path):
    pixels = ElementTree.fromstring(tifffile.tiffcomment(path)).find(".//{*}Pixels")

    def length(element, key):
        return float(element.get(key, 0)) * MICROMETRES[element.get(f"{key}Unit", "um")]

    planes = pixels.findall("{*}Plane") or [pixels]
    sizes = [length(pixels, f"PhysicalSize{n}") for n in "ZYX"]
    if "PositionZ" in planes[0].attrib:
        sizes[0] = length(planes[1], "PositionZ") - length(planes[0], "PositionZ")
    return tifffile.imread(path), sizes, [length(planes[0], f"Position{n}") for n in "ZYX"]


def ome_zarr_grid(path, level=0, kind="Image"):
    entry = validated(path, kind)
    sizes, origins = np.ones(len(entry.axes)), np.zeros(len(entry.axes))
    for holder in (entry.datasets[level], entry):
        for step in holder.coordinateTransformations or ():
            factor = getattr(step, "scale", 1)
            sizes, origins = sizes * factor, origins * factor + getattr(step, "translation", 0)
    units = [MICROMETRES.get(axis.unit, 1) for axis in entry.axes]
    values = zarr.open_array(path, path=entry.datasets[level].path)[...]
    return values, sizes * units, origins * units


FORMATS = {
    ".tif": (save_imagej, imagej_grid),
    ".ome.tif": (save_ome_tiff, ome_tiff_grid),
    ".ome.zarr": (save_ome_zarr, ome_zarr_grid),
}


def assert_in_place(grid, order, shape=SHAPE, sizes=SIZES, origins=ORIGINS):
    values, steps, starts = grid
    before = np.unravel_index(values, shape)
    for axis, source in enumerate(order):
        now = starts[axis] + np.indices(values.shape)[axis] * steps[axis]
        assert np.allclose(now, origins[source] + before[source] * sizes[source], rtol=1e-6)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, repeat=2)))
def test_a_voxel_stays_where_it_was(source, target):
    FORMATS[source][0](f"in{source}")
    for order in ((1, 0, 2), (2, 0, 1)):
        key = np.s_[1:, 1::2, 2:7:3]
        report = tpose.convert(f"in{source}", f"out{target}", order, slice=key, overwrite=True)
        assert_same((grid := FORMATS[target][1](f"out{target}"))[0], NUMBERS[key].transpose(order))
        assert_in_place(grid, order)
        assert not report.warnings


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("axis", [0, 2])
def test_a_flip_mirrors_the_specimen_in_place(target, axis):
    save_imagej("in.tif")
    assert not tpose.convert("in.tif", f"out{target}", flip=axis).warnings
    values, sizes, origins = FORMATS[target][1](f"out{target}")
    if (target, axis) == (".ome.tif", 0):  # each plane has a position of its own
        assert_in_place((values, sizes, origins), (0, 1, 2))
    else:
        assert np.allclose([sizes, origins], [SIZES, ORIGINS])
    tpose.convert(f"out{target}", "back.tif", flip=axis)
    assert_in_place(imagej_grid("back.tif"), (0, 1, 2))


@pytest.mark.parametrize("target", FORMATS)
def test_scans_and_tomograms_keep_their_voxels(target):
    affine = np.diag([*SIZES, 1])
    affine[:3, 3] = ORIGINS
    scan = nibabel.Nifti1Image(NUMBERS, affine)
    scan.header.set_xyzt_units("mm")
    scan.to_filename("in.nii")
    tpose.convert("in.nii", f"scan{target}", "k,j,i", slice="j=1::2")
    in_micrometres = {"sizes": np.multiply(SIZES, 1e3), "origins": np.multiply(ORIGINS, 1e3)}
    assert_in_place(FORMATS[target][1](f"scan{target}"), (2, 1, 0), **in_micrometres)
    with mrcfile.new("in.mrc", NUMBERS) as tomogram:
        tomogram.voxel_size = tuple(1e4 * size for size in SIZES[::-1])
    tpose.convert("in.mrc", f"map{target}", "y,z,x")
    assert_in_place(FORMATS[target][1](f"map{target}"), (1, 0, 2), origins=(0, 0, 0))


def test_a_whole_image_takes_its_geometry_to_fits_and_hdf5():
    save_ome_zarr("in.ome.zarr")
    assert not tpose.convert("in.ome.zarr", "out.fits", "y,z,x", slice="1:,::-2").warnings
    values, header = fits.getdata("out.fits", 0, header=True)
    first, second = WCS(header).all_pix2world([[0, 0, 0], [1, 1, 1]], 0)[:, ::-1]
    assert_in_place((values, second - first, first), (1, 0, 2))
    tpose.convert("in.ome.zarr", "out.h5", "y,z,x")
    tpose.convert("out.h5", "back.ome.zarr", "z,y,x")
    assert_in_place(ome_zarr_grid("back.ome.zarr"), (0, 1, 2))


def test_a_hyperstack_is_told_the_order_that_ome_zarr_takes(command, refused):
    array = np.arange(2 * 3 * 2 * 4 * 5, dtype="u2").reshape(2, 3, 2, 4, 5)
    tifffile.imwrite("in.tif", array, imagej=True, metadata={"axes": "TZCYX"})
    assert "--axes T,C,Z,Y,X" in refused("in.tif", "out.ome.zarr", "-a", "...", status=2)
    command("in.tif", "out.ome.zarr", "-a", "T,C,Z,Y,X")
    assert_same(ome_zarr_grid("out.ome.zarr")[0], array.swapaxes(1, 2))


def test_an_image_becomes_a_scan_with_sizes_and_no_orientation():
    save_imagej("in.tif")
    assert "origin" in tpose.convert("in.tif", "out.nii", "X,Y,Z").warnings[0]
    header = nibabel.load("out.nii").header
    assert (header.get_zooms(), header.get_xyzt_units()[0]) == (SIZES[::-1], "micron")
    assert header["sform_code"] == header["qform_code"] == 0


def test_element_size_um_is_read_and_written(command):
    save_imagej("in.tif")
    assert not command("in.tif", "out.h5", "-a", "1,2,0").err
    with h5py.File("out.h5") as file:
        assert file["Z"][:].tolist() == [10, 12, 14, 16]
        assert file["data"].attrs["element_size_um"].tolist() == [0.5, 0.25, 2]
    assert "left out" not in command("out.h5", "back.tif", "-a", "2,0,1").err
    assert_in_place(imagej_grid("back.tif"), (0, 1, 2))
    command("out.h5", "more.h5", "--spacing", "z=7um")
    with h5py.File("more.h5") as file:
        assert file["data"].attrs["element_size_um"].tolist() == [0.5, 0.25, 7]


def test_time_in_a_page_keeps_its_unit(command):
    metadata = {"axes": "TYX", "finterval": 0.5, "unit": "um"}
    tifffile.imwrite("in.tif", NUMBERS, imagej=True, resolution=(4, 4), metadata=metadata)
    assert "axis T" in command("in.tif", "out.tif", "-a", "Y,T,X").err
    with tifffile.TiffFile("out.tif") as tiff:
        found = tiff.imagej_metadata
        assert (found["spacing"], found["yunit"], tiff.pages[0].resolution) == (0.25, "sec", (4, 2))


def test_planes_in_files_become_a_volume(command):
    os.mkdir("slices")
    for number, plane in enumerate(NUMBERS):
        tifffile.imwrite(f"slices/{number * 5}.tif", plane)
    spacing = ["--spacing", "z=2um,y=0.5um,x=0.25um"]
    assert not command("--stack", "-o", "v.ome.zarr", "slices/*.tif", "-a", "ZYX:ZYX", *spacing).err
    assert_in_place(ome_zarr_grid("v.ome.zarr"), (0, 1, 2), origins=(0, 0, 0))
    assert [axis.name for axis in validated("v.ome.zarr").axes] == list("zyx")


@pytest.mark.parametrize(
    ("axes", "spacing"),
    [
        ("ZYX:YZX", "z=2um, y=500nm, x=0.00025 mm"),
        ("a b c -> b a c", "a=2µm b=.5micron c=2.5e2nm"),
        ("1,0,2", {0: (2, "um"), "y": "0.5um", -1: "0.25um"}),
    ],
)
def test_spacing_is_by_the_sources_axes_and_comes_before_a_slice(axes, spacing):
    tifffile.imwrite("in.tif", NUMBERS, photometric="minisblack", metadata=None)
    tpose.convert("in.tif", "out.ome.tif", axes, spacing=spacing, slice="1::2")
    assert_in_place(ome_tiff_grid("out.ome.tif"), (1, 0, 2), origins=(0, 0, 0))


def test_spacing_overrides_one_size_and_keeps_the_order(command):
    save_imagej("in.tif")
    command("in.tif", "out.tif", "--spacing", "z=3")
    assert_in_place(imagej_grid("out.tif"), (0, 1, 2), sizes=(3, 0.5, 0.25))
    assert "the spacing along Z, Y, X" in command("in.tif", "out.npy", "--spacing", "z=3").err


@pytest.mark.parametrize(
    ("spacing", "message"),
    [
        ("2um", "z=2um"),
        ("", "z=2um"),
        ("z=0,5um", "no size"),
        ("z=-1um", "z=2um"),
        ("z=1e999", "no size"),
        ("z=2parsec", "nm, um"),
        ("t=2s", "axes (Z, Y, X)"),
        ("3=2um", "axes (Z, Y, X)"),
        ("z=1," * 5000, "z=2um"),
    ],
    ids=range(9),
)
def test_bad_spacing_is_refused(refused, spacing, message):
    save_imagej("in.tif")
    assert message in refused("in.tif", "out.tif", "--spacing", spacing, status=2)


def test_frames_are_split_into_an_image(command):
    with h5py.File("frames.h5", "w") as file:
        file["raw"] = frames = np.arange(30 * 4 * 6, dtype="u2").reshape(30, 4, 6)
    pattern = "(t z=5 c=2) y x -> t c z y x"
    command("frames.h5:/raw", "planes.ome.zarr", "-a", pattern, "--spacing", "z=2um,t=3s")
    values, sizes, _ = ome_zarr_grid("planes.ome.zarr")
    assert_same(values, frames.reshape(3, 5, 2, 4, 6).transpose(0, 2, 1, 3, 4))
    assert sizes.tolist() == [3, 1, 2, 1, 1]


def test_a_split_names_the_geometry_that_it_ends(command):
    save_imagej("in.tif")
    assert "along Z" in command("in.tif", "out.ome.zarr", "-a", "(t z=2) y x -> t z y x").err
    assert ome_zarr_grid("out.ome.zarr")[1].tolist() == [1, 1, 0.5, 0.25]


LEVELS = {
    "0": (3, 4, 12, 16),
    "1": (3, 4, 6, 8),
    "labels/a/0": (4, 12, 16),
    "labels/a/1": (4, 6, 8),
}


def save_pyramid():
    window = {"min": 0, "max": 9, "start": 0, "end": 9}
    channels = [{"label": name, "color": "FF0000", "window": window} for name in "rgb"]
    omero = {"omero": {"channels": channels, "rdefs": {"defaultZ": 3}}}
    metadata = image(["0", "1"], "czyx", (1, *SIZES), (0, *ORIGINS)) | omero
    root = zarr.create_group("in.ome.zarr", attributes={"ome": metadata})
    root.create_group("labels", attributes={"ome": {"version": "0.5", "labels": ["a"]}})
    root.create_group("labels/a", attributes={"ome": image(["0", "1"]) | {"image-label": {}}})
    for path, shape in LEVELS.items():
        values = np.arange(np.prod(shape), dtype="u2").reshape(shape)
        root.create_array(path, data=values, dimension_names=list("czyx"[-len(shape) :]))


def channel_names(path):
    channels = zarr.open_group(path).attrs["ome"]["omero"]["channels"]
    return "".join(channel["label"] for channel in channels)


@pytest.mark.parametrize(
    ("options", "order", "channels", "shape"),
    [
        ("--slice y=3:10,x=4::2 --swap y,x", "czxy", "rgb", (3, 4, 3, 4)),
        ("--slice 2:0:-1,1:,::-1", "czyx", "bg", (2, 3, 6, 8)),
        ("--slice c=1,z=2 --flip x", "yx", "g", (6, 8)),
        ("--slice y=5 -a c,x,z", "cxz", "rgb", (3, 8, 4)),
        ("--range x=2.5..3.3", "czyx", "rgb", (3, 4, 6, 2)),
    ],
)
def test_levels_labels_and_channels_follow_a_cut(command, options, order, channels, shape):
    save_pyramid()
    assert not command("in.ome.zarr", "out.ome.zarr", *options.split(), "--verify").err
    assert channel_names("out.ome.zarr") == channels
    assert zarr.open_array("out.ome.zarr/1").shape == shape
    space = ["zyx".index(name) for name in order if name != "c"]
    mirrored = "y" if "::-1" in options else "x" if "--flip" in options else None
    for level, sizes in enumerate((SIZES, (2, 1, 0.5))):
        lengths = LEVELS[f"labels/a/{level}"]
        labels = ome_zarr_grid("out.ome.zarr/labels/a", level, "ImageLabel")
        # A flip mirrors every level about the middle of the full one.
        flipped = np.array([name == mirrored for name in order if name != "c"])
        ends = np.take(2 * np.array(ORIGINS) + (np.array(LEVELS["0"][1:]) - 1) * SIZES, space)
        back = np.where(flipped, [-labels[1], ends - labels[2]], labels[1:])
        assert_in_place((labels[0], *back), space, lengths, sizes)
        assert min(labels[1]) > 0
        values, steps, starts = ome_zarr_grid("out.ome.zarr", level)
        assert_same(
            values[0] % np.prod(lengths, dtype="u2") if "c" in order else labels[0], labels[0]
        )
        assert np.allclose([steps[-len(space) :], starts[-len(space) :]], labels[1:])


def test_levels_follow_a_split_of_a_whole_axis_and_no_other(command):
    save_pyramid()
    warnings = command("in.ome.zarr", "a.ome.zarr", "-a", "c (t z=2) y x -> t c z y x").err
    assert "labels/a/0" in warnings and "along z" in warnings
    assert ome_zarr_grid("a.ome.zarr", 1)[0].shape == (2, 3, 2, 6, 8)
    assert channel_names("a.ome.zarr") == "rgb"
    warnings = command("in.ome.zarr", "b.ome.zarr", "-a", "c z (t y=4) x -> t c z y x").err
    assert "levels and labels 1" in warnings and len(validated("b.ome.zarr").datasets) == 1
    assert "channels" in command("in.ome.zarr", "c.ome.zarr", "-a", "c z y x -> (c z) y x").err
    assert "omero" not in zarr.open_group("c.ome.zarr").attrs["ome"]
    validated("c.ome.zarr")


def test_spacing_keeps_the_proportions_of_a_pyramid(command):
    save_pyramid()
    command("in.ome.zarr", "out.ome.zarr", "--spacing", "x=100nm")
    assert np.allclose(ome_zarr_grid("out.ome.zarr", 1)[1], [1, 2, 1, 0.2])
    assert np.allclose(ome_zarr_grid("out.ome.zarr/labels/a", 1, "ImageLabel")[1], [2, 1, 0.2])


def test_one_level_takes_its_channels_along(command):
    save_pyramid()
    command("in.ome.zarr:1", "out.ome.zarr", "--slice", "c=::-2,z=1:")
    assert channel_names("out.ome.zarr") == "br"
    assert zarr.open_group("out.ome.zarr").attrs["ome"]["omero"]["rdefs"] == {"defaultZ": 2}
    command("in.ome.zarr:1", "out.ome.tif", "--slice", "c=1:")
    assert 'Name="b"' in tifffile.tiffcomment("out.ome.tif")
