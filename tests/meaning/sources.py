"""A labelled file of each kind, as the field's own libraries write it.

A writer gets the stored numbers of one box of the whole array, and the position at which that box
starts. So the pieces of a join lie where they were measured, and tpose has no part in them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import astropy.io.fits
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
from rasterio import Affine

MISSING = 107  # one of the stored numbers, which start at 100
CHANNELS = ["DAPI", "GFP", "RFP", "Cy5"]
NORTH_UP = Affine(30, 0, 500010, 0, -20, 4000020)


@dataclass(frozen=True)
class Kind:
    suffix: str
    shape: tuple
    write: Callable
    has_origins: bool = True  # so that a piece knows its place in a join

    def whole(self):
        return np.arange(100, 100 + np.prod(self.shape), dtype="i2").reshape(self.shape)


def _along(values, start, axis, first, step):
    return first + step * (start[axis] + np.arange(values.shape[axis], dtype=float))


def _packed(values, dims, coords):
    attrs = {
        "scale_factor": 0.5,
        "add_offset": 200.0,
        "_FillValue": np.int16(MISSING),
        "units": "K",
    }
    return xr.Dataset({"tas": (dims, values, attrs)}, coords)


def climate(path, values, start):
    axes = {
        "time": (10, 2, {"units": "days since 2020-01-01"}),
        "lat": (60, -2.5, {"units": "degrees_north", "standard_name": "latitude"}),
        "lon": (10, 1.25, {"units": "degrees_east", "standard_name": "longitude"}),
    }
    coords = {
        name: (name, _along(values, start, n, first, step), attrs)
        for n, (name, (first, step, attrs)) in enumerate(axes.items())
    }
    _packed(values, list(axes), coords).to_netcdf(path)


def projected(path, values, start):
    y, x = _along(values, start, 1, 4000010, -20), _along(values, start, 2, 500025, 30)
    lengths = ("wavelength", _along(values, start, 0, 450, 100), {"units": "nm"})
    dataset = _packed(values, ("wavelength", "y", "x"), {"wavelength": lengths, "y": y, "x": x})
    dataset = dataset.rio.write_crs(32633).rio.write_coordinate_system()
    dataset = dataset.rio.write_transform(NORTH_UP @ Affine.translation(start[2], start[1]))
    dataset.to_zarr(path, consolidated=False)


def geotiff(path, values, start, transform=NORTH_UP, gain=0.0):
    count, height, width = values.shape
    transform = transform @ Affine.translation(start[2], start[1])
    options = {"crs": "EPSG:32633", "transform": transform, "nodata": MISSING, "interleave": "band"}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype="int16", **options) as file:
        file.write(values)
        file.scales, file.offsets = _along(values, start, 0, 0.5, gain), [200] * count
        file.units = ["K"] * count


def envi(path, values, start):
    east, north = NORTH_UP @ (start[2], start[0])
    header = {
        "map info": ["UTM", 1, 1, east, north, 30, 20, 33, "North", "WGS-84", "units=Meters"],
        "wavelength": [[450, 550, 660, 850][start[1] + n] for n in range(values.shape[1])],
        "wavelength units": "Nanometers",
        "data gain values": list(_along(values, start, 1, 0.5, 0.125)),
        "data ignore value": MISSING,
    }
    spectral.envi.save_image(path, values.transpose(0, 2, 1), interleave="bil", metadata=header)


def nifti(path, values, start, turn=0.0):
    rotation = nibabel.eulerangles.euler2mat(turn, turn / 2)
    affine = nibabel.affines.from_matvec(rotation * [-2, 2.5, 3], [90.5, -126.25, -70])
    affine[:3, 3] += affine[:3, :3] @ start[:3]
    image = nibabel.Nifti1Image(values, affine)
    image.set_qform(affine, 1)
    image.header.set_xyzt_units("mm", "sec")
    image.header.set_slope_inter(0.5, 200)
    if values.ndim == 4:
        image.header["pixdim"][4], image.header["toffset"] = 1.5, 10 + 1.5 * start[3]
    image.to_filename(path)


def fits(path, values, start):
    hdu = astropy.io.fits.PrimaryHDU(values)
    axes = [
        ("RA---SIN", 150, -0.01, "deg"),
        ("DEC--SIN", 30, 0.02, "deg"),
        ("FREQ", 1.4e9, 1e7, "Hz"),
    ]
    for n, axis in enumerate(axes, 1):
        keys = [f"{key}{n}" for key in ("CTYPE", "CRVAL", "CDELT", "CUNIT", "CRPIX")]
        hdu.header.update(zip(keys, (*axis, 3.0 - start[-n]), strict=True))
    hdu.header.update(BSCALE=0.5, BZERO=200.0, BLANK=MISSING, BUNIT="K")
    hdu.writeto(path)


def mrc(path, values, start, crystal=False):
    sizes, corner = np.array([1.5, 2.0, 2.5]), np.add(start[::-1], (3, 5, 7))
    with mrcfile.new(path, values) as file:
        header = file.header
        if crystal:
            header.mx = header.my = header.mz = 24
            header.nxstart, header.nystart, header.nzstart = corner
        else:
            header.origin = tuple(corner * sizes + 0.25)
        file.voxel_size = tuple(sizes)


def ome_zarr(path, values, start):
    scale = [1.0, 2.0, 0.5, 0.25]
    translation = [0.0, *(10.0 * n + scale[n] * start[n] for n in (1, 2, 3))]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    moves = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    image = {
        "axes": [{"name": "c", "type": "channel"}, *axes],
        "datasets": [{"path": "0", "coordinateTransformations": moves}],
    }
    window = {"min": 0, "max": 999, "start": 0, "end": 999}
    names = CHANNELS[start[0] :][: len(values)]
    omero = {"channels": [{"label": name, "color": "FFFFFF", "window": window} for name in names]}
    own = {"version": "0.5", "multiscales": [image], "omero": omero}
    group = zarr.create_group(path, attributes={"ome": own})
    group.create_array("0", data=values, dimension_names=list("czyx"))


def ome_tiff(path, values, start):
    sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    names = CHANNELS[start[1] :][: values.shape[1]]
    metadata = {"axes": "ZCYX", "Channel": {"Name": names}, **sizes}
    tifffile.imwrite(path, values, photometric="minisblack", metadata=metadata)


def imagej(path, values, start):
    metadata = {"axes": "TZYX", "spacing": 2.0, "unit": "um", "finterval": 1.5}
    tifffile.imwrite(path, values, imagej=True, resolution=(4, 2), metadata=metadata)


def fiji(path, values, start):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values).attrs["element_size_um"] = [2.0, 0.5, 0.25]


ROTATED = NORTH_UP @ Affine.scale(1, 1.5) @ Affine.rotation(20)
KINDS = {
    "climate": Kind(".nc", (6, 7, 8), climate),
    "projected": Kind(".zarr", (4, 7, 8), projected),
    "geotiff": Kind(".tif", (4, 7, 8), geotiff),
    "rotated": Kind(".tif", (4, 7, 8), partial(geotiff, transform=ROTATED, gain=0.125)),
    "envi": Kind(".hdr", (7, 4, 8), envi),
    "bold": Kind(".nii", (6, 7, 8, 4), nifti),
    "oblique": Kind(".nii", (6, 7, 8), partial(nifti, turn=0.3)),
    "radio": Kind(".fits", (6, 7, 8), fits),
    "tomogram": Kind(".mrc", (6, 7, 8), mrc),
    "crystal": Kind(".mrc", (6, 7, 8), partial(mrc, crystal=True)),
    "ome-zarr": Kind(".ome.zarr", (4, 6, 7, 8), ome_zarr),
    "ome-tiff": Kind(".ome.tif", (6, 4, 7, 8), ome_tiff, has_origins=False),
    "imagej": Kind(".tif", (4, 6, 7, 8), imagej, has_origins=False),
    "fiji": Kind(".h5", (6, 7, 8), fiji, has_origins=False),
}
