"""Joins keep every value in its place and its unit, as the field's own readers show them."""

import itertools

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import rasterio
import spectral
import xarray as xr
import zarr
from astropy.io import fits
from astropy.wcs import WCS
from rasterio.transform import Affine

import tpose
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
VALUES = np.arange(6 * 7 * 8, dtype="f4").reshape(6, 7, 8)
OBLIQUE = np.array([[1.6, -1.2, 0, 30], [1.2, 1.6, 0, -40], [0, 0, 3, 12], [0, 0, 0, 1]])


def write_scan(path, values=VALUES, affine=OBLIQUE, slope=None):
    image = nibabel.Nifti1Image(values, affine)
    image.header.set_slope_inter(slope, slope and 0)
    nibabel.save(image, path)
    return path


def read_scan(path):
    image = nibabel.load(path)
    return np.asarray(image.dataobj), image.affine


def write_map(path, values=VALUES, north=4e6, crs="EPSG:32633", nodata=-1):
    count, height, width = values.shape
    place = {"crs": crs, "transform": Affine(30, 0, 5e5, 0, -30, north), "nodata": nodata}
    shape = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.open(path, "w", interleave="band", **shape, **place) as file:
        file.write(values)
    return path


def read_map(path):
    with rasterio.open(path) as file:
        return file.read(), [*file.transform, file.crs.to_epsg(), file.nodata]


def write_scene(path, values=VALUES, waves=(400, 450, 520, 600, 900, 1500), unit="Nanometers"):
    fields = {"wavelength": list(waves), "wavelength units": unit}
    fields["map info"] = "{UTM, 1, 1, 600000, 4000000, 2, 2, 10, North, WGS-84}"
    spectral.envi.save_image(path, values.transpose(1, 2, 0), metadata=fields, interleave="bsq")
    return path


def read_scene(path):
    image = spectral.envi.open(path)
    corner = map(float, image.metadata["map info"][1:7])
    return np.array(image.open_memmap()), [*image.bands.centers, *corner]


def write_cube(path, values=VALUES, hertz=1.4e9, **more):
    cards = {"CTYPE1": "RA---SIN", "CRVAL1": 10.0, "CRPIX1": 4.0, "CDELT1": -0.01}
    cards |= {"CTYPE2": "DEC--SIN", "CRVAL2": 40.0, "CRPIX2": 3.0, "CDELT2": 0.01}
    cards |= {"CTYPE3": "FREQ", "CUNIT3": "Hz", "CRVAL3": hertz, "CRPIX3": 1.0, "CDELT3": 1e6}
    fits.writeto(path, values, fits.Header(cards | more))
    return path


def read_cube(path):
    values, header = fits.getdata(path, header=True)
    pixels = np.indices(values.shape).reshape(3, -1)[::-1].T
    return values, WCS(header).all_pix2world(pixels, 0)


def write_density(path):
    with mrcfile.new(path, VALUES) as file:
        file.voxel_size, file.header.origin = (1.5, 2, 2.5), (30, -8, 5)


def read_density(path):
    with mrcfile.open(path) as file:
        starts = np.array(file.nstart.item()) * file.voxel_size.item()
        return file.data.copy(), [*file.voxel_size.item(), *(starts + file.header.origin.item())]


def write_image(path):
    group = zarr.create_group(path)
    group.create_array("0", data=VALUES, dimension_names="zyx")
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    steps = [{"type": "scale", "scale": [2, 0.5, 0.25]}]
    steps.append({"type": "translation", "translation": [10, 0, -1]})
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [image]}


def read_image(path):
    group = zarr.open_group(path)
    steps = group.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    return group["0"][...], [step[step["type"]] for step in steps]


def write_record(path):
    time = ("time", [0, 1, 2, 5, 6, 9], {"units": "days since 2000-01-01"})
    axes = {"time": time, "lat": np.linspace(60, 0, 7), "lon": np.arange(8.0)}
    record = xr.Dataset({"v": (tuple(axes), VALUES)}, axes)
    record.to_zarr(path) if path.endswith("zarr") else record.to_netcdf(path)


def read_record(path):
    record = xr.load_dataset(path, decode_times=False)
    return record.v.values, np.concatenate([record[name] for name in record.v.dims])


KINDS = {
    "nii": (write_scan, read_scan, (0, 1, 2)),
    "tif": (write_map, read_map, (1, 2)),
    "hdr": (write_scene, read_scene, (0, 1, 2)),
    "fits": (write_cube, read_cube, (0, 1, 2)),
    "mrc": (write_density, read_density, (0, 1, 2)),
    "ome.zarr": (write_image, read_image, (0, 1, 2)),
    "nc": (write_record, read_record, (0, 1, 2)),
    "zarr": (write_record, read_record, (0,)),
}


@pytest.mark.parametrize(
    ("suffix", "axis"), [(suffix, axis) for suffix, kind in KINDS.items() for axis in kind[2]]
)
def test_pieces_in_any_order_give_the_file_again(suffix, axis):
    write, read, _ = KINDS[suffix]
    write(whole := f"whole.{suffix}")
    random, length = np.random.default_rng([axis, *suffix.encode()]), VALUES.shape[axis]
    edges = [0, *sorted(random.choice(range(1, length), 2, replace=False)), length]
    pieces = [f"{name}.{suffix}" for name in random.permutation(list("abc"))]
    for piece, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True):
        tpose.convert(whole, piece, slice=f"{axis}={start}:{stop}")
    report = tpose.convert(
        list(map(str, random.permutation(pieces))), f"again.{suffix}", concat=axis, sort=True
    )
    (values, place), (wanted, wanted_place) = read(f"again.{suffix}"), read(whole)
    assert_same(values, wanted)
    np.testing.assert_allclose(place, wanted_place, rtol=1e-9, atol=1e-5)
    assert not report.warnings


def moved(by):
    return OBLIQUE + np.pad([[by]], [(0, 3), (3, 0)])


@pytest.mark.parametrize(
    ("write", "suffix", "odd", "words"),
    [
        (write_scan, "nii", {"affine": OBLIQUE * [-1, 1, 1, 1]}, "direction along i"),
        (write_scan, "nii", {"affine": OBLIQUE * [1, 1, 2, 1]}, "voxel size along k"),
        (write_scan, "nii", {"affine": moved(0.01)}, "origin along x"),
        (write_map, "tif", {"crs": "EPSG:32610"}, "map projection"),
        (write_map, "tif", {"north": 4e6 + 0.1}, "origin along Y"),
        (write_scene, "hdr", {"waves": range(6)}, "wavelength"),
        (write_cube, "fits", {"hertz": 1.5e9}, "origin along"),
    ],
)
def test_sources_in_other_places_need_like_first(command, refused, write, suffix, odd, words):
    job = ("--stack", "-o", "o.h5", write(f"a.{suffix}"), write(f"b.{suffix}", **odd))
    message = refused(*job)
    assert f"a.{suffix} and b.{suffix}" in message and words in message
    assert "--like-first" in message
    command(*job, "--like-first")


def test_a_thousandth_of_a_voxel_is_no_difference():
    sources = [write_scan("a.nii"), write_scan("b.nii", affine=moved(1e-3))]
    assert not tpose.convert(sources, "o.nii", "1,2,3,0", stack=True).warnings
    np.testing.assert_allclose(read_scan("o.nii")[1], OBLIQUE, atol=1e-6)


def test_like_first_covers_no_unit_and_no_missing_value(refused):
    cubes = write_cube("a.fits", BUNIT="K"), write_cube("b.fits", BUNIT="Jy/beam")
    assert "the unit: K and Jy/beam" in refused("--stack", "--like-first", "-o", "o.h5", *cubes)
    maps = write_map("a.tif"), write_map("b.tif", nodata=0)
    assert "the missing value" in refused("--stack", "--like-first", "-o", "o.h5", *maps)


def planes(*gigahertz):
    return [write_cube(f"{n}.fits", VALUES[n : n + 1], 1e9 * f) for n, f in enumerate(gigahertz)]


def test_evenly_spaced_planes_get_their_step():
    tpose.convert(planes(1.2, 1.0, 1.1), "o.fits", concat=0, sort=True)
    values, world = read_cube("o.fits")
    assert_same(values, VALUES[[1, 2, 0]].astype(values.dtype))
    np.testing.assert_allclose(np.unique(world[:, 2]), [1.0e9, 1.1e9, 1.2e9])


@pytest.mark.parametrize("target", ["o.nc", "o.zarr", "o.h5"])
def test_uneven_planes_get_a_coordinate_array(command, refused, target):
    job = ("--concat", "0", *planes(1.0, 1.1, 1.5))
    assert "1.fits and 2.fits are not evenly spaced" in refused(*job, "-o", "o.fits")
    command(*job, "-o", target)
    found = xr.load_dataset(target, engine="zarr" if "zarr" in target else "netcdf4")
    np.testing.assert_allclose(found["freq"], [1.0e9, 1.1e9, 1.5e9])
    assert all(array.attrs.get("CTYPE3") != "FREQ" for array in found.values())
    command(*job, "-o", "o.fits", "--like-first")
    np.testing.assert_allclose(np.unique(read_cube("o.fits")[1][:, 2]), [1e9, 1.001e9, 1.002e9])


def test_maps_with_a_gap_keep_their_coordinates_and_their_crs():
    sources = [write_map("a.tif"), write_map("b.tif", north=3e6)]
    assert not tpose.convert(sources, "o.nc", concat=1).warnings
    found = xr.load_dataset("o.nc")
    rows = -15 - 30 * np.arange(7)
    np.testing.assert_array_equal(found.y, [*(4e6 + rows), *(3e6 + rows)])
    np.testing.assert_array_equal(found.x, 500015 + 30 * np.arange(8))
    assert rasterio.CRS.from_wkt(found.crs.crs_wkt).to_epsg() == 32633
    assert "GeoTransform" not in found.crs.attrs


def test_sources_without_an_origin_are_laid_end_to_end(refused):
    sizes = {"a.nii": 2, "b.nii": 2, "c.nii": 3}
    a, b, c = (write_scan(name, affine=np.diag([1, 1, size, 1])) for name, size in sizes.items())
    assert not tpose.convert([a, b], "o.nii", concat=2, sort=True).warnings
    np.testing.assert_array_equal(read_scan("o.nii")[1], np.diag([1, 1, 2, 1]))
    assert "voxel size along k" in refused("--concat", "2", "-o", "p.nii", a, c)


def write_pyramids(rows=None):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    for name in "ab":
        group, levels = zarr.create_group(f"{name}.ome.zarr"), []
        for size in (1, 2):
            group.create_array(str(size), data=VALUES[:rows:size, 0, ::size], dimension_names="yx")
            steps = {"scale": [size] * 2, "translation": [(size - 1) / 2] * 2}
            steps = [{"type": kind, kind: vector} for kind, vector in steps.items()]
            levels.append({"path": str(size), "coordinateTransformations": steps})
        group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}
    return levels


def test_a_level_that_would_drift_from_its_image_is_left_out():
    levels = write_pyramids(rows=5)
    report = tpose.convert("?.ome.zarr", "all.ome.zarr", concat="y", verify=True)
    whole = zarr.open_group("all.ome.zarr")
    assert "smaller levels 2" in report.warnings[0] and list(whole) == ["1"]
    assert whole.attrs["ome"]["multiscales"][0]["datasets"] == levels[:1]


def test_the_levels_of_a_pyramid_are_laid_end_to_end_together():
    levels = write_pyramids()
    tpose.convert("?.ome.zarr", "all.ome.zarr", concat="y")
    whole = zarr.open_group("all.ome.zarr")
    assert whole["2"].shape == (6, 4)
    assert whole.attrs["ome"]["multiscales"][0]["datasets"] == levels


def test_stacked_slices_become_a_volume_again():
    write_scan("whole.nii", affine=np.diag([2, 2, 3, 1]) + np.pad([[5]], [(2, 1), (3, 0)]))
    for k in range(3):
        tpose.convert("whole.nii", f"{2 - k}.nii", slice=f"2={2 * k}")
    tpose.convert("?.nii", "o.nii", "1,2,0", stack=True, sort=True)
    values, affine = read_scan("o.nii")
    assert_same(values, VALUES[..., :6:2])
    np.testing.assert_allclose(affine, read_scan("whole.nii")[1] * [1, 1, 2, 1])


def test_wavelengths_are_converted_and_sorted():
    write_scene("a.hdr", VALUES[:2], (1.001, 1.5), "Micrometers")
    write_scene("b.hdr", VALUES[2:4], (900, 950))
    tpose.convert(["a.hdr", "b.hdr"], "o.hdr", concat="band", sort=True)
    assert spectral.envi.open("o.hdr").bands.centers == [900, 950, 1001, 1500]


@pytest.mark.parametrize("slopes", [(None, 2.0), (2.0, None), (None, None, 0.5)])
def test_unpack_gives_an_unscaled_source_the_type_of_the_others(slopes):
    items = VALUES.astype("i2")
    paths = [write_scan(f"{n}.nii", items, slope=slope) for n, slope in enumerate(slopes)]
    tpose.convert(paths, "o.nii", "1,2,3,0", stack=True, unpack="float32", verify=True)
    assert_same(read_scan("o.nii")[0], np.stack([VALUES * (s or 1) for s in slopes], -1))


def forecast(path, day, steps, unit="hours"):
    dates = {"units": "hours since 2020-01-01"}
    hours, along = np.multiply(steps, 24 if unit == "days" else 1), ("step",) * np.ndim(steps)
    labels = {"time": ((), 24 * day, dates), "step": (along, steps, {"units": unit})}
    labels |= {"valid_time": (along, 24 * day + hours, dates), "lat": [1.0, 2.0], "height": 2.0}
    values = np.add.outer(100.0 * day + hours, [0, 0.5])
    xr.Dataset({"t": ((*along, "lat"), values)}, labels).to_netcdf(path)
    return path


@pytest.mark.parametrize(
    ("axis", "sources"),
    [
        ("time", [(0, [0, 24]), (1, [0, 24])]),
        ("time", [(0, [0, 24]), (1, [0, 1], "days")]),
        ("step", [(0, 0, "days"), (0, 7)]),
        ("step", [(0, [0, 6]), (1, [12, 18, 24])]),
        ("step", [(0, [0, 6]), (0, 12)]),
    ],
)
def test_forecasts_keep_their_coordinates(axis, sources):
    paths = [forecast(f"{n}.nc", *each) for n, each in enumerate(sources)]
    assert not tpose.convert(paths, "o.nc", concat=axis, verify=True).warnings
    parts = [xr.load_dataset(path, decode_timedelta=True) for path in paths]
    wanted = xr.concat(parts, axis, coords="different", compat="equals")
    xr.testing.assert_equal(xr.load_dataset("o.nc", decode_timedelta=True), wanted)


def test_coordinates_agree_within_the_rounding_of_float32():
    lat = 1000 + np.arange(3) / 1000
    for name, dtype in ("a", "f8"), ("b", "f4"):
        record = xr.Dataset({"v": ("lat", np.ones(3))}, {"lat": lat.astype(dtype)})
        record.assign_attrs(history=name).to_netcdf(f"{name}.nc")
    report = tpose.convert("?.nc", "o.zarr", stack=True)
    assert_same(xr.load_dataset("o.zarr").lat.values, lat)
    assert not report.warnings and "history" in str(report)


def test_grid_mappings_must_agree(refused):
    for name, code in ("a", 32633), ("b", 32610):
        tpose.convert(write_map(f"{name}.tif", crs=f"EPSG:{code}"), f"{name}.nc", "...")
    assert "map projection" in refused("--stack", "-o", "o.nc", "a.nc", "b.nc")


def test_a_stack_has_every_array_even_if_it_is_equal():
    for name in "ab":
        np.savez(name, image=VALUES, label=7)
    tpose.convert("?.npz", "both.h5", stack=True)
    with h5py.File("both.h5") as file:
        assert file["label"][:].tolist() == [7, 7] and file["image"].shape == (2, *VALUES.shape)


@pytest.mark.parametrize("target", ["all.nc", "all.zarr"])
def test_an_added_array_must_have_the_coordinates_that_are_there(command, refused, target):
    write_record(target)
    record = xr.load_dataset(target, decode_times=False).drop_encoding().rename(v="w")
    hours = ("time", 24 * record.time.values - 24, {"units": "hours since 2000-01-02"})
    record.assign_coords(time=hours).isel(lat=slice(None, None, -1)).to_netcdf("w.nc")
    record.assign_coords(lon=record.lon + 1).to_netcdf("east.nc")
    assert "--flip lat" in refused("w.nc:w", f"{target}:w", "-a", "...")
    command("w.nc:w", f"{target}:w", "--flip", "lat")
    assert "--rename lon=lon2" in refused("east.nc:w", f"{target}:e", "-a", "...")
    command("east.nc:w", f"{target}:e", "--rename", "lon=lon2")
    found = xr.load_dataset(target)
    assert_same(found.w.values, VALUES)
    assert found.e.dims == ("time", "lat", "lon2")


@pytest.mark.parametrize("option", [{"chunks": "time=2"}, {"compress": "none"}])
def test_a_dataset_that_is_only_stored_anew_keeps_its_order(option):
    write_record("in.nc")
    tpose.convert("in.nc", "o.zarr", **option)
    assert_same(read_record("o.zarr")[0], VALUES)
