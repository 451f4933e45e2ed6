"""Each format, written and read by its own library. A new format adds one row to `ORACLES`."""

import gzip
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5netcdf.legacyapi
import h5py
import hdf5plugin
import hdf5storage
import mrcfile
import netCDF4
import nibabel
import numpy as np
import safetensors.numpy
import scipy.io
import tifffile
import zarr
from astropy.io import fits
from spectral.io import envi

from tests.formats import checkpoints


class Oracle(NamedTuple):
    suffix: str
    save: Callable
    load: Callable
    options: tuple = ()  # that make tpose write the same kind
    headerless: bool = False  # `load` gives bare bytes, and tpose must be told the type and shape
    holds: Callable = lambda array: True  # False for a shape or a type that tpose must refuse
    big_endian: bool = False  # whether tpose shows its arrays so, however they were saved
    least_rank: int = 0  # an array of fewer axes gets more, of length 1

    def shown(self, array):
        """What tpose makes of a file that `array` was saved in."""
        return in_order(array, ">") if self.big_endian else array

    def read(self, path, like):
        """What a file holds. `like` gives a headerless file its type and shape."""
        found = self.load(path)
        return found.view(like.dtype).reshape(like.shape) if self.headerless else found

    def keywords(self, array):
        """What the library needs to open a file that holds `array`."""
        shape = ",".join(map(str, array.shape))
        return {"raw": f"{array.dtype.str}:{shape}"} if self.headerless else {}

    def flags(self, array):
        """The same for the command."""
        return [f"--{name}={value}" for name, value in self.keywords(array).items()]


def in_order(array, byte_order):
    """The same items bit for bit, in this byte order."""
    dtype = array.dtype.newbyteorder(byte_order)
    return array if dtype == array.dtype else array.byteswap().view(dtype)


def thirds(array):
    return tuple(max(1, n // 3) for n in array.shape)


def _hdf5(**options):
    def save(path, array):
        stored = {"chunks": thirds(array), **options} if options and array.size > 1 else {}
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=array, **stored)

    return save


def load_hdf5(path, name="data"):
    with h5py.File(path) as file:
        return file[name][...]


def _zarr(version, sharded=False, **options):
    def save(path, array):
        shards = tuple(2 * n for n in thirds(array)) if sharded and array.ndim else None
        zarr.create_array(
            path, data=array, chunks=thirds(array), shards=shards, zarr_format=version,
            config={"write_empty_chunks": True}, **options,
        )  # fmt: skip

    return save


def load_zarr(path, name=None):
    return np.asarray(zarr.open_array(path, path=name or "", mode="r")[...])


def _save_netcdf(path, array):
    with h5netcdf.legacyapi.Dataset(path, "w") as file:
        names = [f"axis{n}" for n in range(array.ndim)]
        for name, length in zip(names, array.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("data", array.dtype, names)[...] = array


def load_netcdf(path, name="data"):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        return np.asarray(file[name][...])


def _load_npz(path):
    with np.load(path) as file:
        return file["data"]


def _load_checkpoint(path):
    found = checkpoints.load(path)
    return found["data"] if isinstance(found, dict) else found


def _nifti(image):
    def save(path, array):
        image(array, None, dtype=array.dtype).to_filename(path)

    return save


def load_nifti(path):
    return np.array(nibabel.load(path, mmap=False).dataobj.get_unscaled())


def _is_volume(array):
    return array.ndim > 0 and array.size > 0


def _save_mrc(path, array):
    with warnings.catch_warnings(action="ignore"):  # about the NaNs in random bytes
        mrcfile.new(path, array).close()
    if path.endswith(".gz"):  # mrcfile's own level, 9, takes seconds
        Path(path).write_bytes(gzip.compress(Path(path).read_bytes(), 1))


def _save_fits(path, array):
    fits.writeto(path, array, fits.Header({"EXTNAME": "data"}))


def load_fits(path, hdu=None):
    """In the machine's byte order, since FITS has only the other one."""
    with fits.open(path, memmap=False) as file:
        file.verify("exception")
        data = next(each.data for each in file if each.size) if hdu is None else file[hdu].data
    return in_order(data, "=")


def _is_map(array):
    return array.ndim > 1 and array.size > 0 and array.dtype != "u8"


def _tiff(**options):
    def save(path, array):
        tifffile.imwrite(path, array, photometric="minisblack", **options)

    return save


def _is_image(array):
    return array.ndim > 1 and array.size > 0


def _is_ome_image(array):
    return _is_image(array) and array.dtype != "u8"


def _save_envi(path, array):
    envi.save_image(path, np.atleast_3d(array.T).transpose(1, 0, 2), interleave="bsq")


def _load_envi(path):
    return np.array(envi.open(path).open_memmap(interleave="source"))


def _save_matlab(path, array):
    hdf5storage.savemat(path, {"data": array}, store_python_metadata=False)


def _load_matlab(path):
    return hdf5storage.loadmat(path)["data"]


ORACLES = {
    "npy": Oracle(".npy", np.save, np.load),
    "raw": Oracle(
        ".bin",
        lambda path, array: array.tofile(path),
        lambda path: np.fromfile(path, "u1"),
        headerless=True,
    ),
    "hdf5": Oracle(".h5", _hdf5(), load_hdf5),
    "hdf5 gzip": Oracle(
        ".h5", _hdf5(compression="gzip", shuffle=True), load_hdf5, ("--compress", "gzip")
    ),
    "hdf5 zstd": Oracle(
        ".h5", _hdf5(**hdf5plugin.Zstd()), load_hdf5, ("--compress", "zstd", "--chunks", "1K")
    ),
    "netcdf": Oracle(".nc", _save_netcdf, load_netcdf),
    "zarr 2": Oracle(
        ".zarr", _zarr(2, order="F"), load_zarr, ("--zarr-format", "2", "--chunks", "1K")
    ),
    "zarr 3": Oracle(".zarr", _zarr(3), load_zarr),
    "zarr shards": Oracle(
        ".zarr",
        _zarr(3, True),
        load_zarr,
        ("--zarr-format", "3", "--chunks", "600B", "--shards", "4K"),
    ),
    "npz": Oracle(".npz", lambda path, array: np.savez(path, data=array), _load_npz),
    "npz deflated": Oracle(
        ".npz", lambda p, a: np.savez_compressed(p, data=a), _load_npz, ("--compress", "gzip")
    ),
    "safetensors": Oracle(
        ".safetensors",
        lambda path, array: safetensors.numpy.save_file({"data": array}, path),
        lambda path: safetensors.numpy.load_file(path)["data"],
    ),
    "pytorch": Oracle(".pt", checkpoints.save, _load_checkpoint),
    "tiff": Oracle(".tif", _tiff(), tifffile.imread, holds=_is_image),
    "tiff tiles": Oracle(
        ".tiff",
        _tiff(tile=(32, 48), compression="zlib"),
        tifffile.imread,
        ("--compress", "gzip"),
        holds=_is_image,
    ),
    "ome-tiff": Oracle(".ome.tif", _tiff(bigtiff=True), tifffile.imread, holds=_is_ome_image),
    "nifti": Oracle(".nii", _nifti(nibabel.Nifti1Image), load_nifti, holds=_is_volume),
    "nifti 2 gzipped": Oracle(".nii.gz", _nifti(nibabel.Nifti2Image), load_nifti, holds=_is_volume),
    "mrc": Oracle(".mrc", _save_mrc, mrcfile.read, holds=_is_map),
    "mrc gzipped": Oracle(".map.gz", _save_mrc, mrcfile.read, holds=_is_map),
    "fits": Oracle(".fits", _save_fits, load_fits, holds=_is_volume, big_endian=True),
    "envi": Oracle(".hdr", _save_envi, _load_envi, holds=_is_volume, least_rank=3),
    "matlab": Oracle(".mat", _save_matlab, _load_matlab, least_rank=2),
    "matlab 7": Oracle(
        ".mat",
        lambda path, array: scipy.io.savemat(path, {"data": array}, do_compression=True),
        _load_matlab,
        ("--compress", "gzip"),
        least_rank=2,
    ),
}
