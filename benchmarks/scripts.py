"""The script that a user would write for each format and codec, and a race against it."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Bench, measure, python, remove, settle, stored_size


class Kind(NamedTuple):
    """A format with a codec. `load` is an expression of `path`, and `save` stores `a` there."""

    suffix: str
    imports: str
    load: str
    save: str
    writing: tuple[str, ...] = ()  # the options that make tpose write the same
    dtype: str = "i2"


def _tiff(settings: str, *writing: str, dtype: str = "i2") -> Kind:
    save = f"tifffile.imwrite(path, a, photometric='minisblack', {settings})"
    return Kind(".tif", "import tifffile", "tifffile.imread(path)", save, writing, dtype)


def _fits(hdus: str, dtype: str = "i2") -> Kind:
    save = f"fits.HDUList([{hdus}]).writeto(path)"
    return Kind(".fits", "from astropy.io import fits", "fits.getdata(path)", save, dtype=dtype)


def _hdf5(settings: str, *writing: str) -> Kind:
    save = f"with h5py.File(path, 'w') as f: f.create_dataset('data', data=a, {settings})"
    return Kind(".h5", "import h5py", "h5py.File(path)['data'][...]", save, writing)


def _zarr(settings: str, *writing: str) -> Kind:
    save = f"zarr.create_array(path, data=a, chunks=(32, 64, 64), {settings})"
    load, chunks = "zarr.open_array(path)[...]", ("--chunks", "32,64,64")
    return Kind(".zarr", "import zarr", load, save, (*chunks, *writing))


def _netcdf(version: str, settings: str, *writing: str) -> Kind:
    save = f"""with netCDF4.Dataset(path, 'w', format='{version}') as f:
    for name, length in zip('zyx', a.shape): f.createDimension(name, length)
    f.createVariable('data', a.dtype.str[1:], tuple('zyx'), {settings})[...] = a"""
    load = "np.asarray(netCDF4.Dataset(path)['data'][...])"
    return Kind(".nc", "import netCDF4", load, save, writing)


def _nifti(suffix: str) -> Kind:
    load = "np.asarray(nibabel.load(path).dataobj)"
    return Kind(
        suffix, "import nibabel", load, "nibabel.Nifti1Image(a, np.eye(4)).to_filename(path)"
    )


def _npz(save: str, codec: str, dtype: str = "i2") -> Kind:
    load, writing = "np.load(path)['data']", ("--compress", codec)
    return Kind(".npz", "", load, f"np.{save}(path, data=a)", writing, dtype)


def _matlab(settings: str) -> Kind:
    save = f"scipy.io.savemat(path, dict(data=a), {settings})"
    return Kind(".mat", "import scipy.io", "scipy.io.loadmat(path)['data']", save)


_NONE, _RICE = ("--compress", "none"), "fits.PrimaryHDU(), fits.CompImageHDU(a{})"
KINDS = {
    "npy": Kind(".npy", "", "np.load(path)", "np.save(path, a)"),
    "npz": _npz("savez", "none"),
    "npz deflated": _npz("savez_compressed", "gzip"),
    "npz deflated floats": _npz("savez_compressed", "gzip", "f4"),
    "safetensors": Kind(
        ".safetensors",
        "from safetensors.numpy import load_file, save_file",
        "load_file(path)['data']",
        "save_file(dict(data=a), path)",
    ),
    "HDF5": _hdf5(""),
    "HDF5 gzip": _hdf5(
        "chunks=(8, 64, 64), compression='gzip', shuffle=True", "--compress", "gzip"
    ),
    "HDF5 LZF": _hdf5("chunks=(8, 64, 64), compression='lzf', shuffle=True"),
    "netCDF-4 zlib": _netcdf("NETCDF4", "zlib=True", "--compress", "gzip"),
    "netCDF-3": _netcdf("NETCDF3_64BIT_OFFSET", ""),
    "Zarr zstd": _zarr("", "--compress", "zstd"),
    "Zarr Blosc": _zarr("compressors=zarr.codecs.BloscCodec(cname='lz4')", "--compress", "blosc"),
    "TIFF": _tiff("", *_NONE),
    "TIFF LZW strips": _tiff("compression='lzw', rowsperstrip=8"),
    "TIFF LZW predictor": _tiff("compression='lzw', predictor=2, rowsperstrip=8"),
    "TIFF PackBits": _tiff("compression='packbits', rowsperstrip=8"),
    "TIFF Deflate": _tiff("compression='zlib'", "--compress", "gzip"),
    "TIFF Deflate rows": _tiff(
        "compression='zlib', rowsperstrip=1", "--compress", "gzip", "--chunks", "1,1,-1"
    ),
    "TIFF Deflate float tiles": _tiff("compression='zlib', predictor=3, tile=(64, 64)", dtype="f4"),
    "TIFF zstd tiles": _tiff(
        "compression='zstd', tile=(64, 64)", "--compress", "zstd", "--chunks", "1,64,64"
    ),
    "FITS": _fits("fits.PrimaryHDU(a)"),
    "FITS Rice": _fits(_RICE.format(", tile_shape=(1, 8, a.shape[2])")),
    "FITS Rice floats": _fits(
        _RICE.format(", tile_shape=(1, 8, a.shape[2]), quantize_method=1"), "f4"
    ),
    "NIfTI": _nifti(".nii"),
    "NIfTI gzipped": _nifti(".nii.gz"),
    "MRC": Kind(".mrc", "import mrcfile", "mrcfile.read(path)", "mrcfile.write(path, a)"),
    "ENVI": Kind(
        ".hdr",
        "from spectral import envi",
        "envi.open(path).open_memmap(interleave='source')",
        "envi.save_image(path, a, interleave='bip', force=True)",
    ),
    "MATLAB": _matlab(""),
    "MATLAB deflated": _matlab("do_compression=True"),
}


def picture(nbytes: int, dtype: str) -> np.ndarray:
    """Smooth planes with noise, which compress about as well as a camera's."""
    planes = nbytes // np.dtype(dtype).itemsize // (500 * 520)
    rng, (y, x) = np.random.default_rng(0), np.ogrid[:500, :520]
    plane = (300 + 200 * np.sin(y / 40) * np.cos(x / 30)).astype("f4")
    return (plane + 6 * rng.standard_normal((planes, 500, 520), "f4")).astype(dtype)


def _run(kind: Kind, code: str, path: Path, values: Any = None) -> dict[str, Any]:
    names = {"np": np, "path": str(path), "a": values}
    with warnings.catch_warnings(action="ignore"):
        exec(f"{kind.imports}\n{code}", names)
    return names


class Result(NamedTuple):
    """tpose's speed, and the size of its target, each over the script's."""

    speed: float
    size: float


def race(bench: Bench, table: str, source: str, target: str, nbytes: int) -> Result:
    """Swap the first two axes of an array, as whole processes with a warm cache."""
    reads, writes, folder = KINDS[source], KINDS[target], bench.folder / "pair"
    folder.mkdir()
    given, made = folder / f"in{reads.suffix}", folder / "out" / f"out{writes.suffix}"
    _run(reads, reads.save, given, picture(nbytes, max(reads.dtype, writes.dtype, key="i2".__ne__)))
    script = "\n".join([
        "import sys, numpy as np", reads.imports, writes.imports,
        "path = sys.argv[1]", f"a = np.ascontiguousarray(({reads.load}).transpose(1, 0, 2))",
        "path = sys.argv[2]", writes.save,
    ])  # fmt: skip
    named = f"{made}:data" if writes.suffix in (".npz", ".safetensors", ".h5", ".nc") else made
    options = *writes.writing, "--axes", "1,0,2", "--quiet"
    commands = python(script, given, made), bench.tpose(given, named, *options)
    seconds, sizes = [np.inf, np.inf], [0, 0]
    for _ in bench.turns(1 if bench.quick else 3):
        for turn, command in enumerate(commands):
            remove(made.parent)
            made.parent.mkdir()
            settle(4 * nbytes)
            seconds[turn] = min(seconds[turn], measure(command).seconds)
            sizes[turn] = stored_size(made.parent)
    expected = _run(reads, f"a = {reads.load}", given)["a"].transpose(1, 0, 2)
    if not np.array_equal(_run(writes, f"a = {writes.load}", made)["a"], expected):
        raise AssertionError(f"{target} from {source} is wrong")
    remove(folder)
    result = Result(seconds[0] / seconds[1], sizes[1] / sizes[0])
    figures = {"script_s": seconds[0], "tpose_s": seconds[1], **result._asdict()}
    bench.row(table, f"{source} to {target}", **figures)
    return result
