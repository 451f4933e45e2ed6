"""What the field's own readers show of a file. Nothing here uses tpose.

Every stored number is unique, so it is the key by which a value is found again in another file.
"""

import warnings
from dataclasses import dataclass, field
from xml.etree import ElementTree

import astropy.io.fits
import astropy.wcs
import gemmi
import h5py
import mrcfile
import nibabel
import numpy as np
import rasterio
import rioxarray  # noqa: F401 (it gives xarray's objects `.rio`)
import spectral
import tifffile
import xarray as xr
import zarr
from ome_zarr_models import open_ome_zarr

METRES = {
    **dict.fromkeys(("angstrom", "Angstrom", "A", "Å"), 1e-10),
    **dict.fromkeys(("nm", "nanometer", "nanometers", "Nanometers"), 1e-9),
    **dict.fromkeys(("um", "µm", "\\u00B5m", "micron", "micrometer", "Micrometers"), 1e-6),
    **dict.fromkeys(("mm", "millimeter"), 1e-3),
    **dict.fromkeys(("cm", "centimeter"), 1e-2),
    **dict.fromkeys(("m", "meter", "metre"), 1.0),
}
SECONDS = {"ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1, "second": 1, "d": 86400, "day": 86400}
HEADINGS = {
    "left-to-right": (1, 0, 0),
    "right-to-left": (-1, 0, 0),
    "posterior-to-anterior": (0, 1, 0),
    "anterior-to-posterior": (0, -1, 0),
    "inferior-to-superior": (0, 0, 1),
    "superior-to-inferior": (0, 0, -1),
}


@dataclass
class Seen:
    """One file as its readers show it."""

    stored: np.ndarray  # in the order of the file's axes
    labels: list = field(default_factory=list)  # (name, {stored number: its label})
    sizes: dict = field(default_factory=dict)  # axis: ("m" or "s", the distance between samples)
    positions: dict = field(default_factory=dict)  # axis: where each sample lies, in m or s
    headings: dict = field(default_factory=dict)  # axis: the way that it points in the body

    def label(self, name, values, stored=None):
        """Record a label. `stored` is for a reader that has its own order of axes."""
        stored = self.stored if stored is None else stored
        values = np.broadcast_to(values, stored.shape)
        pairs = zip(stored.ravel().tolist(), values.ravel().tolist(), strict=True)
        self.labels.append((name, dict(pairs)))

    def label_along(self, name, axis, values):
        others = [n for n in range(self.stored.ndim) if n != axis % self.stored.ndim]
        self.label(name, np.expand_dims(np.asarray(values), others))

    def ruler(self, axis, step, unit, origin=0):
        """Record a step, if it has a unit. An origin of 0 stands for none."""
        if not step or (factor := METRES.get(unit) or SECONDS.get(unit)) is None:
            return
        self.sizes[axis] = ("m" if unit in METRES else "s", abs(float(step)) * factor)
        if origin:
            self.positions[axis] = (origin + step * np.arange(self.stored.shape[axis])) * factor

    def quantity(self, scale, offset, missing, unit, stored=None):
        stored = self.stored if stored is None else stored
        if np.any(np.not_equal(scale, 1)) or np.any(np.not_equal(offset, 0)):
            self.label("value", stored * np.asarray(scale, float) + offset, stored)
        if missing is not None:
            self.label("missing", stored == missing, stored)
        if unit:
            self.label("unit", unit, stored)


def read(path):
    """Open a file of any format, with every reader that its users would take."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return next(reader for suffix, reader in READERS.items() if path.endswith(suffix))(path)


def _gdal(seen, path):
    with rasterio.open(path) as file:
        stored = file.read()
        scale, offset = (np.reshape(each, (-1, 1, 1)) for each in (file.scales, file.offsets))
        seen.quantity(scale, offset, file.nodata, file.units[0], stored)
        if not file.transform.is_identity:
            _, rows, columns = np.indices(stored.shape) + 0.5
            east, north = file.transform @ (columns, rows)
            seen.label("east", east, stored)
            seen.label("north", north, stored)
            if file.crs and not file.crs.to_wkt().startswith("LOCAL_CS"):
                seen.label("crs", file.crs.to_epsg(confidence_threshold=20), stored)
        tags = [file.tags(band) for band in file.indexes]
        if all("wavelength" in each for each in tags):
            lengths = [float(t["wavelength"]) * METRES[t["wavelength_units"]] for t in tags]
            seen.label("wavelength", np.reshape(lengths, (-1, 1, 1)), stored)


def _ome_xml(seen, axes, root):
    pixels, planes = root.find(".//{*}Pixels"), root.findall(".//{*}Plane")
    for axis, letter in enumerate(axes):
        keys = (f"PhysicalSize{letter}", f"Position{letter}", "um")
        size, place, usual = ("TimeIncrement", "DeltaT", "s") if letter == "T" else keys
        at = {int(p.get(f"The{letter}", 0)): float(p.get(place)) for p in planes if p.get(place)}
        unit = pixels.get(f"{size}Unit", usual)
        seen.ruler(axis, float(pixels.get(size, 0)), unit, at.get(0))
        if len(at) > 1:
            factor = (METRES | SECONDS)[planes[0].get(f"{place}Unit", usual)]
            seen.positions[axis] = np.array([at[n] for n in sorted(at)]) * factor
    if all(names := [each.get("Name") for each in pixels.findall("{*}Channel")]):
        seen.label_along("channel", max(axes.find("C"), 0), names)
    return seen


def _tiff(path):
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages[0]
        seen, axes = Seen(series.asarray()), series.axes
        if file.is_ome:
            return _ome_xml(seen, axes, ElementTree.fromstring(file.ome_metadata))
        plane = [
            n for n, letter in enumerate(page.axes, len(axes) - len(page.axes)) if letter != "S"
        ]
        steps = dict(zip(plane, (1 / each for each in page.resolution[::-1]), strict=True))
        if file.is_imagej:
            own = file.imagej_metadata
            if "Z" in axes:
                steps[axes.index("Z")] = own.get("spacing")
            for axis, step in steps.items():
                letter = axes[axis].lower()
                origin = -own.get(f"{letter}origin", 0) * (step or 0)
                seen.ruler(axis, step, own.get(f"{letter}unit", own.get("unit")), origin)
            if names := own.get("Labels"):
                seen.label("channel", np.reshape(names, (*seen.stored.shape[: plane[0]], 1, 1)))
            if "T" in axes:
                seen.ruler(axes.index("T"), own.get("finterval"), own.get("tunit", "s"))
        elif page.resolutionunit == tifffile.RESUNIT.CENTIMETER:
            for axis, step in steps.items():
                seen.ruler(axis, step, "cm")
    _gdal(seen, path)
    return seen


def _envi(path):
    image = spectral.open_image(path)
    seen, header = Seen(np.array(image.open_memmap(interleave="source"))), image.metadata
    if image.bands.centers:
        lengths = np.multiply(image.bands.centers, METRES[header["wavelength units"]])
        seen.label("wavelength", lengths, np.array(image.open_memmap()))
    if header.get("data units"):
        seen.label("unit", header["data units"])
    _gdal(seen, image.filename)
    return seen


def _nifti(path):
    image = nibabel.load(path)
    seen, header = Seen(np.array(image.dataobj.get_unscaled())), image.header
    seen.quantity(image.dataobj.slope, image.dataobj.inter, None, None)
    space, time = header.get_xyzt_units()
    for axis, step in enumerate(header.get_zooms()[:4]):
        if step == 1:  # NIfTI's default, since its axes share one unit and each needs a size
            continue
        seen.ruler(axis, step, *((space,) if axis < 3 else (time, float(header["toffset"]))))
    is_cell = (
        b"unit cell" in header["descrip"].item()
    )  # a crystal's cell, which has no left or right
    for affine, code in header.get_sform(coded=True), header.get_qform(coded=True):
        if code and not is_cell:
            places = np.indices(seen.stored.shape)[:3]
            world = np.tensordot(affine[:3, : len(places)], places, 1)
            for name, each, origin in zip(
                ("right", "front", "top"), world, affine[:3, 3], strict=True
            ):
                seen.label(name, (each + origin) * METRES[space])
            for axis, column in enumerate(affine[:3, : len(places)].T):
                seen.headings[axis] = column / np.linalg.norm(column)
    return seen


def _mrc(path):
    with mrcfile.open(path) as file:
        seen, header, sizes = Seen(np.array(file.data)), file.header, file.voxel_size.item()
    starts = header.nxstart, header.nystart, header.nzstart
    for n, world in enumerate((header.mapc - 1, header.mapr - 1, header.maps - 1)):
        if n < seen.stored.ndim:
            origin = header.origin.item()[world] or starts[n] * sizes[world]
            seen.ruler(seen.stored.ndim - 1 - n, sizes[world], "A", origin)
    if (
        any(starts) and seen.stored.ndim == 3
    ):  # gemmi puts the box into its cell by the starts alone
        crystal = gemmi.read_ccp4_map(path)
        corner = crystal.grid.unit_cell.orthogonalize(crystal.get_extent().minimum).tolist()
        for axis, each in zip((2, 1, 0), corner, strict=True):
            assert abs(seen.positions.get(axis, [0])[0] - each * 1e-10) < 1e-12
    return seen


def _fits(path):
    with astropy.io.fits.open(path, do_not_scale_image_data=True, memmap=False) as file:
        hdu = max(file, key=lambda each: each.header["NAXIS"])
        seen, header, wcs = Seen(hdu.data), hdu.header, astropy.wcs.WCS(hdu.header, file)
    get, rank = header.get, seen.stored.ndim
    seen.quantity(get("BSCALE", 1), get("BZERO", 0), get("BLANK"), get("BUNIT"))
    pixels = [*np.indices(seen.stored.shape)[::-1], *[0] * (wcs.naxis - rank)]
    for n, world in enumerate(wcs.all_pix2world(*pixels, 0)):
        kind, unit = wcs.wcs.ctype[n][:4].strip("-"), str(wcs.wcs.cunit[n])
        if kind in ("RA", "DEC", "FREQ"):
            seen.label(kind.lower(), world)
        elif kind == "WAVE":
            seen.label("wavelength", world)
        elif n < rank:
            seen.ruler(rank - 1 - n, wcs.pixel_scale_matrix[n, n], unit, world.flat[0])
    return seen


def _ome_zarr(path):
    group = zarr.open_group(path, mode="r")
    open_ome_zarr(group)  # raises unless the image is valid
    own = group.attrs.get("ome", group.attrs)
    image = own["multiscales"][0]
    level = image["datasets"][0]
    seen = Seen(group[level["path"]][...])
    moves = {each["type"]: each[each["type"]] for each in level["coordinateTransformations"]}
    for n, axis in enumerate(image["axes"]):
        origin = moves["translation"][n] if "translation" in moves else 0
        seen.ruler(n, moves["scale"][n], axis.get("unit"), origin)
        if "orientation" in axis:
            seen.headings[n] = np.array(HEADINGS[axis["orientation"]["value"]])
    if "omero" in own and all(names := [each.get("label") for each in own["omero"]["channels"]]):
        kinds = [axis.get("type") for axis in image["axes"]]
        seen.label_along("channel", kinds.index("channel") if names[1:] else 0, names)
    return seen


def _xarray(dataset):
    """`dataset` is not decoded yet."""
    name = max(
        (n for n in dataset if dataset[n].dtype.itemsize == 2), key=lambda n: dataset[n].ndim
    )
    array = xr.decode_cf(dataset, decode_coords="all", decode_timedelta=False)[name]
    seen = Seen(dataset[name].values)
    if "scale_factor" in array.encoding:
        seen.label("value", array.values)
    if "_FillValue" in array.encoding:
        seen.label("missing", np.isnan(array.values))
    if "units" in array.attrs:
        seen.label("unit", array.attrs["units"])
    space = [axis for axis, each in enumerate(array.dims) if each.lower() not in ("t", "c")]
    for axis, step in zip(space[::-1], array.attrs.get("element_size_um", [])[::-1], strict=False):
        seen.ruler(axis, step, "um")
    crs = array.rio.crs
    for key, coordinate in array.coords.items():
        values = coordinate.variable.set_dims(dict(array.sizes)).values
        unit, standard = coordinate.attrs.get("units"), coordinate.attrs.get("standard_name")
        if standard in ("longitude", "projection_x_coordinate"):
            seen.label("east", values)
            seen.label("crs", crs.to_epsg(confidence_threshold=20) if crs else 4326)
        elif standard in ("latitude", "projection_y_coordinate"):
            seen.label("north", values)
        elif values.dtype.kind == "M":
            seen.label("date", values.astype("M8[s]").astype(str))
        elif key == "wavelength":
            seen.label("wavelength", values * METRES[unit])
        elif key == "freq":
            seen.label("freq", values * {"Hz": 1}[unit])
        elif key in array.dims and (factor := METRES.get(unit) or SECONDS.get(unit)):
            seen.positions[array.dims.index(key)] = coordinate.values * factor
    mapping = array.coords.get(array.encoding.get("grid_mapping"))
    if mapping is not None and "GeoTransform" in mapping.attrs and {"x", "y"} <= {*array.dims}:
        transform = rasterio.Affine.from_gdal(*map(float, mapping.attrs["GeoTransform"].split()))
        places = np.indices(array.shape) + 0.5
        east, north = transform @ tuple(places[array.dims.index(each)] for each in "xy")
        seen.label("east", east)
        seen.label("north", north)
        seen.label("crs", crs.to_epsg(confidence_threshold=20))
    return seen


def _plain(value):
    """netCDF stores a number as a list of one, and text as bytes."""
    value = value[0] if np.shape(value) == (1,) else value
    return value.decode() if isinstance(value, bytes) else value


def _netcdf(path):
    return _xarray(xr.load_dataset(path, engine="netcdf4", decode_cf=False))


def _hdf5(path):
    with h5py.File(path) as file:
        arrays = {}
        for name, array in file.items():
            scales = [each[0].name[1:] if len(each) else each.label for each in array.dims]
            dims = [name] if array.is_scale else [s or f"axis {n}" for n, s in enumerate(scales)]
            attrs = {key: _plain(array.attrs[key]) for key in array.attrs if "_LIST" not in key}
            arrays[name] = (dims, array[...], attrs)
    return _xarray(xr.Dataset(arrays))


def _zarr(path):
    if isinstance(root := zarr.open(path, mode="r"), zarr.Array):
        names = root.metadata.dimension_names or [None] * root.ndim
        dims = [name or f"axis {axis}" for axis, name in enumerate(names)]
        return _xarray(xr.Dataset({"data": (dims, root[...], dict(root.attrs))}))
    return _xarray(xr.load_dataset(path, engine="zarr", decode_cf=False))


READERS = {  # by suffix, the longest first
    ".ome.zarr": _ome_zarr,
    ".ome.tif": _tiff,
    ".zarr": _zarr,
    ".tif": _tiff,
    ".nc": _netcdf,
    ".h5": _hdf5,
    ".hdr": _envi,
    ".nii": _nifti,
    ".mrc": _mrc,
    ".fits": _fits,
    ".npy": lambda path: Seen(np.load(path)),
}
